"""Decides, at a launcher's first call, whether a plan for a Gluon kernel stands.

Gluon is experimental, so a Triton that we have not tested might compile our kernels to something else. There, each
must first give what the portable kernels give, for the same operands.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from attnfuse.kernels import common, direct
from attnfuse.kernels.common import Declined
from attnfuse.kernels.fitting import Backward, Forward, Run, first_call
from attnfuse.kernels.program import INTERPRETED

Task = Forward | Backward
TESTED = "3.6", "3.8"  # on a GPU
_ROUNDINGS = 4  # of a result's largest element, by which two kernels may differ
_NOISE = 1e-4  # of the largest of all results: where terms cancel, nothing but their rounding is left
_verdicts: dict[tuple, bool] = {}


def begin(plan: Callable[[bool], Task], args: tuple) -> tuple[Any, Run | None]:
    """The result of a first call, and the launcher for later ones, unless those must decide again.

    `plan` takes whether a Gluon kernel may serve.
    """
    task = plan(True)
    if not task.gluon:
        return first_call(task, args)
    has_values = INTERPRETED or task.operands(*args)[0].is_cuda  # or the kernels are only being compiled
    with suppress(Declined):
        if direct.RELEASE in TESTED or not has_values or _verdicts.get(_variant(task, args)):
            return first_call(task, args)
        if all(_verdicts.values()):  # one fault speaks against the compiler
            return _on_trial(task, plan(False), args)
    return first_call(plan(False), args)


def _variant(task: Task, args: tuple) -> tuple:
    """What tells kernels apart. The lengths do not."""
    q, v = task.operands(*args)
    plans = (plan and (plan.block_q, plan.block_kv, plan.splits > 1) for plan in task.plans.values())
    return task.attention, q.dtype, q.shape[-1], v.shape[-1], *plans


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _on_trial(task: Task, portable: Task, args: tuple) -> tuple[Any, Run | None]:
    q = task.operands(*args)[0]
    if _capturing(q):
        common.warn_of_gluon("cannot be checked while a CUDA graph is captured, and no earlier call has checked it")
        return first_call(portable, args)[0], None
    others = task.elsewhere(*args)
    expected = task.values(first_call(portable, others)[0], *others)
    with common.declining():
        result, run = first_call(task, args)
    gaps, sizes = _compare(task.values(result, *args), expected)
    dtype = torch.finfo(q.dtype)
    for gap, size in zip(gaps, sizes, strict=True):
        if not gap <= _ROUNDINGS * dtype.eps * (size + dtype.tiny) + _NOISE * max(sizes):
            _verdicts[_variant(task, args)] = False
            common.warn_of_gluon(f"disagrees with the portable one, by {gap:.3g} in values of up to {size:.3g}")
            raise Declined
    if not sizes[0]:  # zeros prove nothing
        return result, None
    _verdicts[_variant(task, args)] = True
    return result, run


def _compare(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[list[float]]:
    """The largest difference and the largest element of each, where the `expected` one is finite."""
    rows = [
        torch.stack([x.abs().masked_fill_(~b.isfinite(), 0).amax().float() for x in (a - b, b)])
        for a, b in zip(found, expected, strict=True)
        if b.numel()
    ]
    return torch.stack(rows, 1).tolist()
