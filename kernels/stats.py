"""Between the rows' statistics, and the log-sum-exps and largest logits that a caller gives or gets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.ir.attention import Attention, split_scale
from attnfuse.ir.evaluate import scalar
from attnfuse.kernels.softmax import HUGE, LARGE


def write_largest(largest: Tensor, stats: Tensor, lse: Tensor) -> None:
    """The sum of a row's weights is relative to its best logit, in every kernel and for every kind of row."""
    torch.sub(lse, stats.view(4, *lse.shape)[1], alpha=math.log(2), out=largest)


def stats_of(
    attention: Attention, dtype: torch.dtype, lse: Tensor, captured: tuple, sizes: Sequence[int]
) -> list[Tensor]:
    """What `backward` needs of a forward pass that left only its log-sum-exps (`gradient.py`).

    A large one is taken a few roundings lower, so that the best key does not lose its weight to them.
    """
    row_max, empty = lse.flatten(), lse.flatten().isinf()
    if dtype == torch.float32:
        return [torch.nn.functional.pad(row_max.masked_fill(empty, math.inf), (0, 3 * row_max.numel()))]
    row_max, zeros = row_max * math.log2(math.e), torch.zeros_like(row_max)
    large, lower = (row_max.abs() >= LARGE.value) & ~empty, row_max - 2.0**-21 * row_max.abs()
    factor = (zeros[:1] + scalar(split_scale(attention.shown)[1], captured, sizes)).mul(math.log2(math.e))
    coarse = ((factor.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # as in `softmax.py`
    raised = lower * (coarse / factor)
    lower = torch.where(raised.abs() < HUGE.value, lower, raised)
    return [torch.cat([row_max.masked_fill(empty | large, math.inf), zeros, torch.where(large, lower, 0.0), zeros])]
