"""Prices for the copies that a kernel saves by working in place."""

from attnfuse.cost_model.cost import FREE, Cost
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem

_LISTING = 60  # bytes of traffic for each entry, or as much time


def _copy(size: int, launches: int, device: Device) -> Cost:
    time = 2 * size / device.bandwidth / 1e6 + launches * device.follow
    return Cost(around=time, host=launches * Host.POINTWISE * device.is_gpu)


def _kv_bytes(problem: Problem) -> int:
    return problem.items * problem.keys * (problem.channels + problem.value_channels) * problem.itemsize


def join_gradients(problem: Problem, device: Device) -> Cost:
    """Copying dq, dk and dv into the gradient of a packed buffer."""
    q = problem.items * problem.group * problem.queries * problem.channels * problem.itemsize
    return _copy(q + _kv_bytes(problem), 1, device)


def realign(size: int, device: Device, compiled: bool = True) -> Cost:
    """Padding the rows of a mask or a bias of this many bytes. Eager PyTorch fills it, and then copies by elements."""
    return FREE if not size else _copy(size, 1, device) if compiled else _copy(3 * size, 2, device)


def join_channels(problem: Problem, device: Device) -> Cost:
    """Building k from two pieces. The source may build q so too, but that is not known."""
    return _copy(problem.items * problem.keys * problem.channels * problem.itemsize, 1, device)


def scatter_picks(size: int, device: Device) -> Cost:
    """Writing picks into a mask of this many elements."""
    return _copy(size // 2, 2, device)


def list_keys(entries: int, device: Device) -> Cost:
    """Sorting so many, in rows, and moving the distinct ones to the front. An estimate."""
    return _copy(_LISTING * entries, 8, device)


def gather(problem: Problem, device: Device) -> Cost:
    """Copying k and v out of a cache, hidden keys included."""
    shared = problem.latent * problem.items * problem.keys * problem.value_channels * problem.itemsize
    read = problem.kv_itemsize / problem.itemsize
    return _copy(round((_kv_bytes(problem) - shared) * (1 + read) / 2), 2, device)
