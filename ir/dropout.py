"""Which weights dropout keeps: a hash of the seed, the row and the key, so every pass and every tiling agrees.

`kernels/dropout.py` is its twin. A row's number counts over all batch axes and the queries.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.ir.build import apply, cast
from attnfuse.ir.evaluate import scalar
from attnfuse.ir.expr import Expr, const

FIRST, SECOND = 0x7FEB352D, 0x846CA68B  # odd multipliers that mix 32 bits well
_WORD = 0xFFFFFFFF


def _below_one(probability: Expr) -> Expr:
    return apply("minimum", probability.dtype, probability, const(1 - 2**-24, probability.dtype))


def threshold(probability: Expr) -> Expr:
    """A weight is dropped if its 32-bit hash is below this."""
    narrow = cast(_below_one(probability), torch.float32)
    return cast(apply("mul", torch.float32, narrow, const(2**32, torch.float32)), torch.int64)


def scale(probability: Expr) -> Expr:
    """Of the weights that are kept."""
    one = const(1, probability.dtype)
    return apply("div", one.dtype, one, apply("sub", one.dtype, one, _below_one(probability)))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * FIRST & _WORD
    return (x ^ (x >> 15)) * SECOND & _WORD


def kept(probability: Expr, shape: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    seed = tensors[-1]
    rows = torch.arange(math.prod(shape[:-1]), device=seed.device).view(*shape[:-1], 1)
    keys = torch.arange(shape[-1], device=seed.device)
    return _mix(_mix(rows + seed & _WORD) ^ _mix(keys + (seed >> 32) & _WORD)) >= scalar(
        threshold(probability), tensors, sizes
    )
