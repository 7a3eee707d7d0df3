"""Which weights dropout keeps: a hash of the seed, the row and the key, so every pass and every tiling agrees.

`kernels/dropout.py` is its twin. A row's number counts over all batch axes and the queries. A weight's place is linear
in its row and key, so a tile costs no hash of its own for each of them. The place is folded, and then goes through a
quadratic that permutes 32 bits. With a mere product there, draws at some distances would correlate by 10%.

Two keys that are 8 apart lie in one thread in every pass. They share a place, and the later one's hash is a multiple of
the other's, as in a step of a multiplicative generator.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.ir.build import apply, cast
from attnfuse.ir.evaluate import scalar
from attnfuse.ir.expr import Expr, const

ROW, KEY = 0x9E3779B1, 0x7FEB352D  # no two weights within 50,000 rows and keys of each other have one place
EVEN, ODD, TWIN = 0x846CA68A, 0x2C1B3C6D, 0x915F77F5
_WORD = 0xFFFFFFFF


def _below_one(probability: Expr) -> Expr:
    return apply("minimum", probability.dtype, probability, const(1 - 2**-24, probability.dtype))


def threshold(probability: Expr) -> Expr:
    """Returns the number below which a weight's 32-bit hash makes it drop."""
    narrow = cast(_below_one(probability), torch.float32)
    return cast(apply("mul", torch.float32, narrow, const(2**32, torch.float32)), torch.int64)


def scale(probability: Expr) -> Expr:
    """Returns the factor of the weights that dropout keeps."""
    one = const(1, probability.dtype)
    return apply("div", one.dtype, one, apply("sub", one.dtype, one, _below_one(probability)))


def kept(probability: Expr, shape: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    seed = tensors[-1]
    rows = torch.arange(math.prod(shape[:-1]), device=seed.device).view(*shape[:-1], 1)
    keys = torch.arange(shape[-1], device=seed.device)
    place = (rows & _WORD) * ROW + (keys & ~8) * KEY + seed & _WORD
    folded = place ^ (place >> 16) ^ (seed >> 32)
    lots = folded * (folded * EVEN + ODD & _WORD) & _WORD
    return lots * torch.where(keys & 8 != 0, TWIN, 1) & _WORD >= scalar(threshold(probability), tensors, sizes)
