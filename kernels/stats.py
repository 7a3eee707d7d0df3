"""The rows' statistics, from log-sum-exps that a caller gives."""

import math

import torch
from torch import Tensor

from attnfuse.kernels.softmax import HUGE, LARGE, coarse


def stats_of(lse: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """What `backward` needs of a forward pass that left only its log-sum-exps (`gradient.py`).

    A large one is taken a few roundings lower, so that the best key does not lose its weight to them.
    """
    top, empty = lse.flatten(), lse.flatten().isinf()
    if dtype == torch.float32:
        return torch.nn.functional.pad(top.masked_fill(empty, math.inf), (0, 3 * top.numel()))
    top, zeros = top * math.log2(math.e), torch.zeros_like(top)
    large, lower = (top.abs() >= LARGE.value) & ~empty, top - 2.0**-21 * top.abs()
    lower = torch.where(lower.abs() < HUGE.value, lower, lower * (coarse(scale) / (scale * math.log2(math.e))))
    return torch.cat([top.masked_fill(empty | large, math.inf), zeros, torch.where(large, lower, 0.0), zeros])
