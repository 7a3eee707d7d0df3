"""Finds steps that fit the GPU, where a plan asks more of it than the cost model foresaw.

Only the compiler knows what a kernel takes. One that is too large fails before it starts, and the pass begins again
with a smaller plan. That is safe, as a pass writes only buffers of its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from attnfuse.ir.call import Call
from attnfuse.ir.plan import SMALLEST_TILE, Plans, padded
from attnfuse.ir.view import View
from attnfuse.kernels.common import SMALL
from attnfuse.kernels.launch import TooLarge
from attnfuse.kernels.steps import Steps


class Task(NamedTuple):
    """A forward or a backward. Among its `plans`, "rest" is the most that the kernels may take that seldom run."""

    call: Call
    factors: Sequence[View]  # q, k and v
    plans: Plans
    steps: Callable[[Plans, int], Steps]  # for some plans, and the most channels of v that are taken at a time


def first_call(task: Task, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Steps]:
    """Its results, and the steps for later calls. Where not even the smallest tiles fit, v is cut in pieces."""
    plans, widest = task.plans, padded(task.factors[2].shape[-1])
    while True:
        steps = task.steps(plans, widest)
        try:
            return steps.run(*tensors), steps
        except TooLarge as error:
            if plan := plans.get(error.part, SMALL).smaller():
                plans = {**plans, error.part: plan}
            elif (widest := widest // 2) < SMALLEST_TILE:
                raise
