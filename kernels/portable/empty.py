"""The gradients of rows that see no key, where such a row is the mean of v. They take linear time.

All of a row's weights are 1 / keys, and the slope of its logits is one number c, which is 0 under a fill. So

    dv[j] = sum(grad[i]) / keys
    dk[j] = c / keys * (v[j] @ sum(outer(grad[i], q[i])) - sum(delta[i] * q[i]))
    dq[i] = c / keys * (grad[i] @ sum(outer(v[j], k[j])) - delta[i] * sum(k[j]))

over those rows i and all keys j. The two *sides* mirror each other: each has a `left` operand as wide as v, a `right`
one as wide as k, and a factor of delta or 1. One kernel sums their moments, and another applies the other side's.

The closed form holds under a finite fill, or an addend that absorbs the scores, where such a row weighs all keys alike.
Under dropout, an addend after a soft cap or beside a fill, or an added mask that is a tensor of floats, the row takes a
pass over all keys instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, Strides
from attnfuse.kernels.gradient import Planes, row_terms
from attnfuse.kernels.memory import Source, dense_pointers, source_of
from attnfuse.kernels.portable.backward import any_marked
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.tiles import Bounds, locate

SIDE = tl.constexpr(64)  # of a block of moments, and the positions of a step
MOMENTS = tl.constexpr(66 * 64)  # a block, then the sums of `left` and of `right` times the factor
SPAN = tl.constexpr(512)  # positions that one program of the second kernel serves
_HELD = tl.constexpr(2)  # blocks of moments that it keeps for all of those


class Tile(NamedTuple):
    item: tl.tensor
    first: tl.tensor
    length: tl.tensor
    counts: tl.tensor  # which of its positions do
    factor: tl.tensor


@triton.jit
def _tile(
    item: tl.tensor, first: tl.tensor, scratch: BackwardScratch, extent: Extent, ROWS: tl.constexpr, C: tl.constexpr
) -> Tile:
    place = first + tl.arange(0, SIDE)[:, None]
    if ROWS:
        planes = Planes(scratch.stats, scratch.delta, tl.cast(extent.plane, tl.int64))
        terms = row_terms(planes, item.to(tl.int64) * extent.queries + place, place < extent.queries, "logits", C)
        tile = Tile(item, first, extent.queries, terms.row_max < float("inf"), terms.delta)
    else:
        tile = Tile(item, first, extent.keys, place < extent.keys, tl.full([SIDE, 1], 1, tl.float32))
    return tile


@triton.jit
def _pointers(source: Source, tile: Tile, block: tl.tensor, CHANNELS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    channel = block * SIDE + tl.arange(0, SIDE)[None, :]
    return dense_pointers(source, tile.first, tile.length, tl.arange(0, SIDE)[:, None], channel, CHANNELS, C)


@triton.jit
def _read(source: Source, tile: Tile, block: tl.tensor, CHANNELS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.where(tile.counts, tl.load(*_pointers(source, tile, block, CHANNELS, C), 0.0), 0.0)


@triton.jit
def _add(
    target: Source, tile: Tile, block: tl.tensor, addend: tl.tensor, CHANNELS: tl.constexpr, C: tl.constexpr
) -> None:
    pointers, inside = _pointers(target, tile, block, CHANNELS, C)
    inside &= tile.counts
    tl.store(pointers, (tl.load(pointers, inside).to(tl.float32) + addend).to(target.base.dtype.element_ty), inside)


@triton.jit
def _has_work(Todo: tl.tensor, item: tl.tensor, count: tl.tensor, extent: Extent, C: tl.constexpr) -> tl.tensor:
    """Whether any of so many items has such a row with a gradient."""
    marks = tl.cdiv(extent.queries, C.tile.block_q)
    return any_marked(Todo + item.to(tl.int64) * marks, count * marks)


@triton.jit
def _marked_rows(Todo: tl.tensor, item: tl.tensor, extent: Extent, C: tl.constexpr) -> Bounds:
    """From an item's first marked tile to its last."""
    marks = tl.cdiv(extent.queries, C.tile.block_q)
    start, stop = marks, marks * 0
    for first in range(0, marks, 128):
        tile = first + tl.arange(0, 128)
        marked = tl.load(Todo + item.to(tl.int64) * marks + tile, tile < marks, 0) != 0
        start, stop = (
            tl.minimum(start, tl.min(tl.where(marked, tile, marks))),
            tl.maximum(stop, tl.max(tl.where(marked, tile + 1, 0))),
        )
    return Bounds(start * C.tile.block_q, stop * C.tile.block_q)


@triton.jit
def _sum_moments(
    Moments: tl.tensor,
    left: Source,
    right: Source,
    item: tl.tensor,
    block: tl.tensor,
    scratch: BackwardScratch,
    extent: Extent,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    moments = tl.zeros([SIDE, SIDE], tl.float32)
    lefts, rights = moments, moments
    start, stop = _marked_rows(scratch.todo, item, extent, C) if ROWS else (0, extent.keys)
    for first in tl.range(start, stop, SIDE, num_stages=3):
        tile = _tile(item, first, scratch, extent, ROWS, C)
        x = _read(left, tile, block // max(BLOCKS, 1), C.tile.value_channels, C)
        lefts += x.to(tl.float32)
        if BLOCKS:
            y = _read(right, tile, block % BLOCKS, C.tile.channels, C)
            moments = tl.dot(x.T, y, moments, input_precision=C.tile.precision)
            rights += tile.factor * y.to(tl.float32)
    line = tl.arange(0, SIDE)
    tl.store(Moments + SIDE * SIDE + line, tl.sum(lefts, 0))
    if BLOCKS:
        tl.store(Moments + line[:, None] * SIDE + line[None, :], moments)
        tl.store(Moments + SIDE * (SIDE + 1) + line, tl.sum(rights, 0))


@triton.jit
def attnfuse_empty_moments(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    Moments: tl.tensor,
    scratch: BackwardScratch,
    strides: Strides,
    extent: Extent,
    group: tl.tensor,
    BLOCKS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For each item of k: those of its `group` of q, then its own. k has so many `BLOCKS`, or 0 under a fill."""
    strides, extent = strides, extent  # or Triton 3.6 loses the 1s in their inner tuples on entering a branch
    EACH: tl.constexpr = (C.tile.value_channels + SIDE - 1) // SIDE * max(BLOCKS, 1)
    rest, block = tl.program_id(0) // EACH, tl.program_id(0) % EACH
    eldest, member = rest // (group + 1) * group, rest % (group + 1)
    if _has_work(scratch.todo, eldest, group, extent, C):
        Moments += tl.program_id(0).to(tl.int64) * MOMENTS
        item = eldest + member % group
        at = locate(item, tl.zeros([1, 1], tl.int32), extent.shape, extent.queries, C)
        if member < group:
            grad, q = source_of(Grad, at, strides.grad, 0, C), source_of(Q, at, strides.q, 0, C)
            _sum_moments(Moments, grad, q, item, block, scratch, extent, True, BLOCKS, C)
        elif BLOCKS > 0:
            v, k = source_of(V, at, strides.v, 0, C), source_of(K, at, strides.k, 0, C)
            _sum_moments(Moments, v, k, item, block, scratch, extent, False, BLOCKS, C)


@triton.jit
def _summed(Moments: tl.tensor, count: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """Over so many neighbouring items."""
    total = tl.load(Moments)
    for member in range(1, count):
        total += tl.load(Moments + member * (EACH * MOMENTS))
    return total


@triton.jit
def _times(x: tl.tensor, square: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Its terms may cancel, so the moments keep more bits than the operands have."""
    return tl.dot(x.to(tl.float32), square, total, input_precision="tf32" if C.tile.bf16 else "tf32x3")


@triton.jit
def _apply(
    Moments: tl.tensor,
    count: tl.tensor,
    left: Source,
    target: Source,
    item: tl.tensor,
    start: tl.tensor,
    block: tl.tensor,
    weight: tl.tensor,
    scratch: BackwardScratch,
    extent: Extent,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """To one block of the channels of dq or dk. `Moments` are those of `count` items of the other side."""
    LEFTS: tl.constexpr = (C.tile.value_channels + SIDE - 1) // SIDE
    line = tl.arange(0, SIDE)
    rights = _summed(Moments + block * MOMENTS + SIDE * (SIDE + 1) + line, count, LEFTS * BLOCKS)
    Squares = Moments + block * MOMENTS + line[:, None] * SIDE + line[None, :]
    held: tl.tuple = ()
    for part in tl.static_range(min(LEFTS, _HELD)):
        held += (_summed(Squares + part * BLOCKS * MOMENTS, count, LEFTS * BLOCKS),)
    for first in tl.range(start, tl.minimum(start + SPAN, extent.queries if ROWS else extent.keys), SIDE, num_stages=2):
        tile = _tile(item, first, scratch, extent, ROWS, C)
        total = -tile.factor * rights[None, :]
        for part in tl.static_range(min(LEFTS, _HELD)):
            total = _times(_read(left, tile, part, C.tile.value_channels, C), held[part], total, C)
        if LEFTS > _HELD:
            for later in range(_HELD, LEFTS):
                square = _summed(Squares + later * BLOCKS * MOMENTS, count, LEFTS * BLOCKS)
                total = _times(_read(left, tile, later, C.tile.value_channels, C), square, total, C)
        _add(target, tile, block, total * weight, C.tile.channels, C)


@triton.jit
def attnfuse_empty_gradients(
    V: tl.tensor,
    Grad: tl.tensor,
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    Moments: tl.tensor,
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    group: tl.tensor,
    PROGRAM: tl.constexpr,
    BLOCKS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For each item of k: the spans of its keys, then those of its `group` of q. `DV` may be None."""
    strides, extent = strides, extent  # as above
    LEFTS: tl.constexpr = (C.tile.value_channels + SIDE - 1) // SIDE
    EACH: tl.constexpr = LEFTS * max(BLOCKS, 1)
    of_keys, of_rows = tl.cdiv(extent.keys, SPAN), tl.cdiv(extent.queries, SPAN)
    spans = of_keys + (group * of_rows if BLOCKS else 0)
    rest, block = tl.program_id(0) // max(LEFTS, BLOCKS), tl.program_id(0) % max(LEFTS, BLOCKS)
    shared, span = rest // spans, rest % spans
    item = shared * group + tl.maximum(span - of_keys, 0) // of_rows
    if _has_work(scratch.todo, item, tl.where(span < of_keys, group, 1), extent, C):
        Moments += shared.to(tl.int64) * (group + 1) * (EACH * MOMENTS)
        at = locate(item, tl.zeros([1, 1], tl.int32), extent.shape, extent.queries, C)
        weight = uniform("hidden_slope", Env(tensors, numbers, extent.keys, extent.queries), PROGRAM) / extent.keys
        if DV is not None:  # noqa: SIM102 (one is decided at compile time)
            if (span < of_keys) & (block < LEFTS):
                grads = _summed(
                    Moments + block * max(BLOCKS, 1) * MOMENTS + SIDE * SIDE + tl.arange(0, SIDE), group, EACH
                )
                for first in range(span * SPAN, tl.minimum(span * SPAN + SPAN, extent.keys), SIDE):
                    tile, dv = _tile(item, first, scratch, extent, False, C), source_of(DV, at, strides.dv, 0, C)
                    _add(dv, tile, block, grads[None, :] / extent.keys, C.tile.value_channels, C)
        if BLOCKS > 0:
            if (span < of_keys) & (block < BLOCKS):
                v, dk = source_of(V, at, strides.v, 0, C), source_of(DK, at, strides.dk, 0, C)
                _apply(Moments, group, v, dk, item, span * SPAN, block, weight, scratch, extent, False, BLOCKS, C)
            elif block < BLOCKS:
                grad, dq = source_of(Grad, at, strides.grad, 0, C), source_of(DQ, at, strides.dq, 0, C)
                Own, start = Moments + group * (EACH * MOMENTS), (span - of_keys) % of_rows * SPAN
                marks, first_mark = tl.cdiv(extent.queries, C.tile.block_q), start // C.tile.block_q
                Todo = scratch.todo + item.to(tl.int64) * marks + first_mark
                if any_marked(Todo, tl.minimum(marks - first_mark, SPAN // C.tile.block_q), 32):
                    _apply(Own, 1, grad, dq, item, start, block, weight, scratch, extent, True, BLOCKS, C)
