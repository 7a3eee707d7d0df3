"""Which weights dropout keeps: a hash of the seed, the row and the key, so every pass and every tiling agrees.

`kernels/dropout.py` is its twin. A row's number counts over all batch axes and the queries.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FIRST, SECOND = 0x7FEB352D, 0x846CA68B  # odd multipliers that mix 32 bits well
_WORD = 0xFFFFFFFF


def threshold(probability: float) -> int:
    """A weight is dropped if its 32-bit hash is below this."""
    return min(round(probability * 2**32), _WORD)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * FIRST & _WORD
    return (x ^ (x >> 15)) * SECOND & _WORD


def kept(seed: Tensor, shape: Sequence[int], probability: float) -> Tensor:
    rows = torch.arange(math.prod(shape[:-1]), device=seed.device).view(*shape[:-1], 1)
    keys = torch.arange(shape[-1], device=seed.device)
    return _mix(_mix(rows + seed & _WORD) ^ _mix(keys + (seed >> 32) & _WORD)) >= threshold(probability)
