"""Prices for the copies that a kernel saves by working in place."""

from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Pins


def _copy(size: int, launches: int, device: Device, pins: Pins) -> float:
    time = 2 * size / device.bandwidth / 1e6 + launches * device.follow
    return device.pace(time, launches * Host.POINTWISE, pins) if device.is_gpu else time


def _kv_bytes(problem: Problem) -> int:
    return problem.items * problem.keys * (problem.channels + problem.value_channels) * problem.itemsize


def join_gradients(problem: Problem, device: Device, pins: Pins) -> float:
    """Copying dq, dk and dv into the gradient of a packed buffer."""
    q = problem.items * problem.group * problem.queries * problem.channels * problem.itemsize
    return _copy(q + _kv_bytes(problem), 1, device, pins)


def realign(size: int, device: Device, pins: Pins) -> float:
    """Padding the rows of a mask or a bias of this many bytes."""
    return _copy(size, 1, device, pins) if size else 0.0


def join_channels(problem: Problem, device: Device, pins: Pins) -> float:
    """Building k from two pieces. The source may build q so too, but that is not known."""
    return _copy(problem.items * problem.keys * problem.channels * problem.itemsize, 1, device, pins)


def gather(problem: Problem, device: Device, pins: Pins) -> float:
    """Copying k and v out of a cache, hidden keys included."""
    shared = problem.latent * problem.items * problem.keys * problem.value_channels * problem.itemsize
    return _copy(_kv_bytes(problem) - shared, 2, device, pins)
