"""Moves the entries that are in use to the front of each query's list of keys. It is the twin of `picks.listed`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from attnfuse.kernels.launch import Launch
from attnfuse.kernels.steps import Steps

_STEP = tl.constexpr(1024)  # entries


@triton.jit
def attnfuse_list(
    Given: tl.tensor,
    Lengths: tl.tensor,
    Table: tl.tensor,
    Counts: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    keys: tl.tensor,
) -> None:
    """`strides` are the two of `Given` and that of any `Lengths`. `Table` comes as zeros."""
    row, count = tl.program_id(0).to(tl.int64), tl.cast(0, tl.int32)
    Given, Table = Given + row * strides[0], Table + row * length
    if Lengths is not None:
        length = tl.minimum(length, tl.load(Lengths + row * strides[2]))
    step = strides[1]
    for first in range(0, length, _STEP):
        place = first + tl.arange(0, _STEP)
        key = tl.load(Given + place.to(tl.int64) * step, place < length, -1)
        taken = (key >= 0) & (key < keys)
        tl.store(Table + count + tl.cumsum(taken.to(tl.int32), 0) - 1, key.to(tl.int32), taken)
        count += tl.sum(taken.to(tl.int32))
    tl.store(Counts + row, count)


def in_use(steps: Steps, sizes: Sequence[int]) -> None:
    """The arguments are the lists and any lengths, and the one size is the count of keys."""
    given, *lengths = steps.arguments
    steps.results += [steps.buffer(given.shape, torch.int32, zeros=True), steps.buffer(given.shape[:1], torch.int32)]
    fixed = (*given.strides, *[x.strides[0] for x in lengths]), given.shape[1], sizes[0]
    steps.launch(Launch(attnfuse_list, given.shape[0], (given, (*lengths, None)[0], *steps.results), fixed))
