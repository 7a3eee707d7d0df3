"""Between the rows' statistics, and the log-sum-exps and largest logits that a caller gives or gets."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.softmax import HUGE, LARGE, LOG2E, coarse, factor_of

ROWS = tl.constexpr(1024)  # of a program


def write_largest(largest: Tensor, stats: Tensor, lse: Tensor) -> None:
    """The sum of a row's weights is relative to its best logit, in every kernel and for every kind of row."""
    torch.sub(lse, stats.view(4, *lse.shape)[1], alpha=math.log(2), out=largest)


@triton.jit
def attnfuse_stats(
    Lse: tl.tensor,
    Stats: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    plane: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """What the backward needs of a forward pass that left only its log-sum-exps (`gradient.py`).

    A large one is taken a few roundings lower, so that the best key does not lose its weight to them.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row_max = tl.load(Lse + row, row < plane, 0.0)
    apart = tl.abs(row_max) == float("inf")
    best = 0.0
    if C.pass_.base2:
        row_max *= LOG2E
        large = (tl.abs(row_max) >= LARGE) & ~apart
        lower = row_max - 2.0**-21 * tl.abs(row_max)
        factor = factor_of("shown", Env(tensors, numbers, 0, 0), PROGRAM)
        raised = lower * tl.div_rn(coarse(factor), factor)
        best = tl.where(large, tl.where(tl.abs(raised) < HUGE, lower, raised), 0.0)
        apart |= large
    size = tl.cast(plane, tl.int64)
    tl.store(Stats + row, tl.where(apart, float("inf"), row_max), row < plane)
    tl.store(Stats + size + row, 0.0, row < plane)
    tl.store(Stats + 2 * size + row, best, row < plane)
    tl.store(Stats + 3 * size + row, 0.0, row < plane)
