"""Prices for the copies that a kernel saves by working in place."""

from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting


def _copy(size: int, launches: int, device: Device, setting: Setting) -> float:
    return setting.cost(2 * size / device.bandwidth / 1e6 + launches * device.launch, launches * device.host_pointwise)


def _kv_bytes(problem: Problem) -> int:
    return problem.items * problem.keys * (problem.channels + problem.value_channels) * problem.itemsize


def join_gradients(problem: Problem, device: Device, setting: Setting) -> float:
    """Copying dq, dk and dv into the gradient of a packed buffer."""
    q = problem.items * problem.group * problem.queries * problem.channels * problem.itemsize
    return _copy(q + _kv_bytes(problem), 1, device, setting)


def gather(problem: Problem, device: Device, setting: Setting) -> float:
    """Copying k and v out of a cache, hidden keys included."""
    return _copy(_kv_bytes(problem), 2, device, setting)
