"""Decides, at the first call of a pass, whether a plan for a Gluon kernel stands.

Gluon is experimental, so a Triton that we have not tested might compile our kernels to something else. There, each
must first give what the portable kernels give, for the same operands. Products in 8 bits have a list of their own.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from attnfuse.ir.fp8 import working
from attnfuse.kernels import direct, families
from attnfuse.kernels.families import Declined
from attnfuse.kernels.fitting import Task, first_call
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.steps import Steps

Outcome = tuple[
    list[Tensor], Steps | None
]  # of a first call: its results, and the steps unless the next must decide again
TESTED = "3.6", "3.8"  # on a GPU
TESTED_IN_FP8 = ("3.6",)
_FP8_EPS = 2.0**-4
_ROUNDINGS = 4  # of a result's largest element, by which two kernels may differ
_NOISE = 1e-4  # of the largest of all results: where terms cancel, nothing but their rounding is left
_verdicts: dict[tuple, bool] = {}


def begin(task: Task, portable: Callable[[], Task], tensors: Sequence[Tensor]) -> Outcome:
    """`portable` gives the same task with plans of that family.

    A kernel is checked once in a process for each mask or score program, dtype, head size and tile. The check draws no
    random numbers and writes none of the caller's tensors. A first call that gives only zeros or NaN proves nothing, so
    the next one is checked. After a disagreement in 16 bits, no unchecked Gluon kernel runs again.
    """
    if all(plan.family == "portable" for plan in task.plans.values()):
        return first_call(task, tensors)
    has_values = INTERPRETED or tensors[0].is_cuda  # or the kernels are only being compiled
    tested = TESTED_IN_FP8 if _in_fp8(task) else TESTED
    with suppress(Declined):
        if direct.RELEASE in tested or not has_values or _verdicts.get(_variant(task)):
            return first_call(task, tensors)
        # One fault speaks against the compiler. In 8 bits it may lie in large operands, which are rounded coarsely.
        if _variant(task) not in _verdicts and all(right or in_fp8 for (in_fp8, *_), right in _verdicts.items()):
            return _on_trial(task, portable(), tensors)
    return first_call(portable(), tensors)


def _in_fp8(task: Task) -> bool:
    return any(plan.fp8 for plan in task.plans.values())


def _variant(task: Task) -> tuple:
    """What tells kernels apart. The lengths do not."""
    q, _, v = task.factors
    plans = ((part, plan.block_q, plan.block_kv, plan.splits > 1, plan.fp8) for part, plan in task.plans.items())
    return _in_fp8(task), task.call.attention, q.dtype, q.shape[-1], v.shape[-1], *plans


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _values(task: Task, results: list[Tensor]) -> list[Tensor]:
    """Of a forward's statistics, only the first plane means the same in all kernels."""
    return [*results[:-1], results[-1].chunk(4)[0]] if "forward" in task.plans and task.call.gradients else results


def _on_trial(task: Task, portable: Task, tensors: Sequence[Tensor]) -> Outcome:
    if _capturing(tensors[0]):
        families.warn_of_gluon("cannot be checked while a CUDA graph is captured, and no earlier call has checked it")
        return first_call(portable, tensors)[0], None
    expected = _values(task, first_call(portable, tensors)[0])
    with families.declining():
        results, steps = first_call(task, tensors)
    gaps, sizes = _compare(_values(task, results), expected)
    dtype = torch.finfo(working(tensors[0].dtype))
    eps = _FP8_EPS if _in_fp8(task) else dtype.eps
    for gap, size in zip(gaps, sizes, strict=True):
        if not gap <= _ROUNDINGS * eps * (size + dtype.tiny) + _NOISE * max(sizes):
            _verdicts[_variant(task)] = False
            cause = ", as rounding large logits to 8 bits can make it" * _in_fp8(task)
            families.warn_of_gluon(
                f"disagrees with the portable one, by {gap:.3g} in values of up to {size:.3g}{cause}"
            )
            raise Declined
    if not sizes[0]:  # zeros prove nothing
        return results, None
    _verdicts[_variant(task)] = True
    return results, steps


def _compare(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[list[float]]:
    """The largest difference and the largest element of each, where the `expected` one is finite."""
    rows = [
        torch.stack([x.abs().masked_fill_(~b.isfinite(), 0).amax().float() for x in (a - b, b)])
        for a, b in zip(found, expected, strict=True)
        if b.numel()
    ]
    return torch.stack(rows, 1).tolist()
