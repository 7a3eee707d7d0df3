"""How a Gluon kernel is compiled and started, and how many programs a persistent one gets."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from attnfuse.ir.plan import Plan
from attnfuse.kernels.families import Declined, declining
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.static import Static
from attnfuse.kernels.steps import Steps

REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
_FETCHING, _COPYING = 24, 56  # the least of a producer that drives the copy engine, and of one that copies rows
_INTERPRETED_PROGRAMS = 2
_carve_out = torch._C._get_sm_carveout_experimental
_failed: set[tuple] = set()  # Triton keeps no failure, and each new shape would wait seconds for it again


class GluonLaunch(Launch):
    def _compile(self, *tensors: Any) -> None:
        variant = self.kernel, *self.fixed[-2:]  # its generated function and its `Static`
        if variant in _failed:
            raise Declined
        try:
            with declining():
                super()._compile(*tensors)
        except Declined:
            _failed.add(variant)
            raise


class _Persistent(GluonLaunch):
    """It leaves alone the multiprocessors that PyTorch sets aside for other kernels, at the time of each call."""

    multiprocessors = resident = 1

    def grid_now(self) -> tuple:
        return min(self.grid[0], max(self.multiprocessors - (_carve_out() or 0), 1) * self.resident), 1, 1

    def direct(self) -> tuple[Callable[..., None], dict] | None:
        if (found := super().direct()) is None:
            return None
        whole, maps = found
        beside = cache(lambda _: Launch.direct(self.resized(self.grid_now(), self.tensors, self.fixed))[0])  # type: ignore[index]
        return lambda *args: (beside(count) if (count := _carve_out()) else whole)(*args), maps


@cache
def _multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _INTERPRETED_PROGRAMS


def room(steps: Steps, plan: Plan) -> int:
    """How many programs the GPU runs at once."""
    return _multiprocessors(steps.device) * plan.resident


def launch(steps: Steps, kernel: Any, tickets: int, tensors: tuple, fixed: tuple, static: Static, plan: Plan) -> None:
    consumers, least = plan.warps // 4, _COPYING if static.layout.cached else _FETCHING
    at_launch = REGISTERS // (plan.resident * (consumers + 1)) // 8 * 8
    registers = min((at_launch * (consumers + 1) - least) // consumers // 8 * 8, 240)
    spare = at_launch * (consumers + 1) - registers * consumers
    static = static.having(tma=True, stages=plan.stages, buffers=plan.buffers, registers=registers, spare=spare)
    made = _Persistent(kernel, min(tickets, room(steps, plan)), tensors, (*fixed, static), registers=at_launch)
    made.multiprocessors, made.resident = _multiprocessors(steps.device), plan.resident
    steps.launch(made)
