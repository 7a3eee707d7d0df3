"""The backward over picked keys in three passes, for items of many rows.

`picked.py` keeps dq and a tile's dk in registers, which leaves wide heads only small tiles, each with atomic sums of
its own. Here the first pass writes out the weights and the gradients of the scores, for a *chunk* of the items. The
other two are then plain products in large tiles, of which a program computes one *slice* of the channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Extent, Layout, Strides
from attnfuse.kernels.gradient import Planes, row_terms
from attnfuse.kernels.memory import Source, row_pointers, source_of
from attnfuse.kernels.portable.picked import PickedRows, between_products, key_pointers, picked_rows
from attnfuse.kernels.scalar import uniform

LINE = tl.constexpr(128)  # the keys of a written row are a multiple of it
_DEPTH = tl.constexpr(64)  # channels of a step of the first pass


class Written(NamedTuple):
    """Each is [the items of a chunk, rows, keys]."""

    weights: tl.tensor
    dscore: tl.tensor


@triton.jit
def _place(PARTS: tl.tensor, extent: Extent, C: tl.constexpr) -> tl.tuple:
    """This program's item in the chunk, its row tile, and which of that tile's parts it has."""
    rest, tiles = tl.program_id(0) // PARTS, tl.cdiv(extent.rows, C.tile.block_q)
    return rest // tiles, rest % tiles, tl.program_id(0) % PARTS


@triton.jit
def _offsets(member: tl.tensor, own: PickedRows, extent: Extent, C: tl.constexpr) -> tl.tensor:
    """Of the first tile of these rows, in what is `Written`."""
    row = member.to(tl.int64) * extent.rows + tl.minimum(own.row, extent.rows - 1)
    return row * tl.cdiv(extent.keys, LINE) * LINE + tl.arange(0, C.tile.block_kv)[None, :]


@triton.jit
def _times_keys(
    totals: tl.tuple,
    lefts: tl.tuple,
    right: Source,
    CHANNELS: tl.constexpr,
    first: tl.tensor,
    own: PickedRows,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Adds to each total the product of its left operand with the keys."""
    channel = tl.arange(0, _DEPTH)[None, :]
    Keys, inside = key_pointers(right, first, channel, CHANNELS, own, PROGRAM, C)
    for start in range(0, CHANNELS, _DEPTH):
        within = start + channel < CHANNELS
        keys = tl.load(Keys + start * right.strides[len(right.strides) - 1], inside & within, 0.0)
        found: tl.tuple = ()
        for each in tl.static_range(len(lefts)):
            left = tl.load(row_pointers(lefts[each], own.at, start + channel, C), within, 0.0)
            found += (tl.dot(left, keys.T, totals[each]),)
        totals = found
    return totals


@triton.jit(do_not_specialize=["eldest"])
def attnfuse_scores_picked(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    written: Written,
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    eldest: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For the items from the `eldest` on. Tiles past an item's keys stay unwritten."""
    member, tile, number = _place(tl.cdiv(extent.keys, C.tile.block_kv), extent, C)
    own = picked_rows(eldest + member, tile, tensors, numbers, extent, layout, PROGRAM, C)
    at, first = own.at, tl.multiple_of(number * C.tile.block_kv, C.tile.block_kv)
    q, k = source_of(Q, at, strides.q, 0, C), source_of(K, at, strides.k, own.first_key, C)
    grad, v = source_of(Grad, at, strides.grad, 0, C), source_of(V, at, strides.v, own.first_key, C)
    if C.tile.second:
        q2, k2 = source_of(Q2, at, strides.q2, 0, C), source_of(K2, at, strides.k2, own.first_key, C)
    if first < own.env.keys:
        planes = Planes(scratch.stats, scratch.delta, tl.cast(extent.plane, tl.int64))
        terms = row_terms(planes, own.row_id, own.valid, "shown", C)
        score = tl.zeros([C.tile.block_q, C.tile.block_kv], tl.float32)
        dp = score
        if C.tile.second:
            score = _times_keys((score,), (q2,), k2, C.tile.second, first, own, PROGRAM, C)[0]
        if C.tile.latent:
            score, dp = _times_keys((score, dp), (q, grad), k, C.tile.channels, first, own, PROGRAM, C)
        else:
            score = _times_keys((score,), (q,), k, C.tile.channels, first, own, PROGRAM, C)[0]
            dp = _times_keys((dp,), (grad,), v, C.tile.value_channels, first, own, PROGRAM, C)[0]
        used, dscore = between_products(score, dp, terms, first, own, "shown", PROGRAM, C)
        offsets = _offsets(member, own, extent, C) + first
        tl.store(written.weights + offsets, used.to(Q.dtype.element_ty), own.valid)
        tl.store(written.dscore + offsets, dscore.to(Q.dtype.element_ty), own.valid)


@triton.jit
def _slice_of_dq(
    Dscore: tl.tensor,
    k: Source,
    dq: Source,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    own: PickedRows,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    total = tl.zeros([C.tile.block_q, channel.shape[1]], tl.float32)
    for number in range(own.band.first, own.band.last):
        first = tl.multiple_of(tl.cast(number, tl.int32) * C.tile.block_kv, C.tile.block_kv)
        total = tl.dot(
            tl.load(Dscore + first), tl.load(*key_pointers(k, first, channel, CHANNELS, own, PROGRAM, C), 0.0), total
        )
    total *= uniform("constant_slope", own.env, PROGRAM)
    tl.store(row_pointers(dq, own.at, channel, C), total.to(dq.base.dtype.element_ty), own.valid & (channel < CHANNELS))


@triton.jit(do_not_specialize=["eldest"])
def attnfuse_dq_picked(
    K: tl.tensor,
    DQ: tl.tensor,
    K2: tl.tensor,
    DQ2: tl.tensor,
    written: Written,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    eldest: tl.tensor,
    SLICE: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A second product is one more slice."""
    SLICES: tl.constexpr = (C.tile.channels + SLICE - 1) // SLICE
    member, tile, part = _place(SLICES + (C.tile.second > 0), extent, C)
    own = picked_rows(eldest + member, tile, tensors, numbers, extent, layout, PROGRAM, C)
    at, Dscore = own.at, written.dscore + _offsets(member, own, extent, C)
    k, dq = source_of(K, at, strides.k, own.first_key, C), source_of(DQ, at, strides.dq, 0, C)
    if C.tile.second:
        k2, dq2 = source_of(K2, at, strides.k2, own.first_key, C), source_of(DQ2, at, strides.dq2, 0, C)
        if part == SLICES:
            _slice_of_dq(Dscore, k2, dq2, tl.arange(0, C.tile.second_width)[None, :], C.tile.second, own, PROGRAM, C)
    if part < SLICES:
        _slice_of_dq(Dscore, k, dq, part * SLICE + tl.arange(0, SLICE)[None, :], C.tile.channels, own, PROGRAM, C)


@triton.jit
def _slice_of_keys(
    products: tl.tuple,
    target: Source,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    own: PickedRows,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Each product is what was written, an operand of the rows, and a factor."""
    held: tl.tuple = ()
    for each in tl.static_range(len(products)):
        held += (tl.load(row_pointers(products[each][1], own.at, channel, C), own.valid & (channel < CHANNELS), 0.0),)
    for number in range(own.band.first, own.band.last):
        first = tl.multiple_of(tl.cast(number, tl.int32) * C.tile.block_kv, C.tile.block_kv)
        pointers, inside = key_pointers(target, first, channel, CHANNELS, own, PROGRAM, C)
        share = tl.dot(tl.load(products[0][0] + first, eviction_policy="evict_first").T, held[0])
        if len(products) == 2:
            share = tl.dot(
                tl.load(products[1][0] + first, eviction_policy="evict_first").T,
                held[1],
                share * (products[0][2] / products[1][2]),
            )
        tl.atomic_add(pointers, share * products[len(products) - 1][2], inside, sem="relaxed")


@triton.jit(do_not_specialize=["eldest"])
def attnfuse_dkv_picked(
    Q: tl.tensor,
    Grad: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    Q2: tl.tensor,
    DK2: tl.tensor,
    written: Written,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    eldest: tl.tensor,
    SLICE: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The slices are those of dk, those of dv unless k serves as v, and one for a second product.

    They run one after another, so that the sums that are added to stay in L2.
    """
    OF_K: tl.constexpr = (C.tile.channels + SLICE - 1) // SLICE
    SLICES: tl.constexpr = OF_K + (0 if C.tile.latent else (C.tile.value_channels + SLICE - 1) // SLICE)
    jobs, tiles = tl.num_programs(0) // (SLICES + (C.tile.second > 0)), tl.cdiv(extent.rows, C.tile.block_q)
    part, member, tile = tl.program_id(0) // jobs, tl.program_id(0) % jobs // tiles, tl.program_id(0) % tiles
    own = picked_rows(eldest + member, tile, tensors, numbers, extent, layout, PROGRAM, C)
    at, offsets, line = own.at, _offsets(member, own, extent, C), tl.arange(0, SLICE)[None, :]
    slope, kept_scale = uniform("constant_slope", own.env, PROGRAM), uniform("kept_scale", own.env, PROGRAM)
    for_k = written.dscore + offsets, source_of(Q, at, strides.q, 0, C), slope
    for_v = written.weights + offsets, source_of(Grad, at, strides.grad, 0, C), kept_scale
    dk, dv = source_of(DK, at, strides.dk, own.first_key, C), source_of(DV, at, strides.dv, own.first_key, C)
    if C.tile.second:
        for_k2 = written.dscore + offsets, source_of(Q2, at, strides.q2, 0, C), slope
        dk2, rope = source_of(DK2, at, strides.dk2, own.first_key, C), tl.arange(0, C.tile.second_width)[None, :]
        if part == SLICES:
            _slice_of_keys((for_k2,), dk2, rope, C.tile.second, own, PROGRAM, C)
    if part < OF_K:
        of_k = (for_k, for_v) if C.tile.latent else (for_k,)
        _slice_of_keys(of_k, dk, part * SLICE + line, C.tile.channels, own, PROGRAM, C)
    if not C.tile.latent:  # noqa: SIM102 (one is decided at compile time)
        if (part >= OF_K) & (part < SLICES):
            _slice_of_keys((for_v,), dv, (part - OF_K) * SLICE + line, C.tile.value_channels, own, PROGRAM, C)
