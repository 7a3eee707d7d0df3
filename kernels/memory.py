"""How operands are read and written."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.sequences import clamp
from attnfuse.kernels.tiles import item_offset


class Source(NamedTuple):
    """One item of an operand, to read or to write."""

    base: tl.tensor  # a pointer or a descriptor
    offset: tl.tensor  # of the item
    strides: tl.tuple  # batch axes, a cache's pages, sequence, channels
    first: tl.tensor  # the position at which the sequence starts


class CacheExtent(NamedTuple):
    """Keys outside [start, stop) may be garbage."""

    places: tl.tensor
    pages: tl.tensor
    slots: tl.tensor
    start: tl.tensor
    stop: tl.tensor


@triton.jit
def aligned(step: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Shows the compiler that a step keeps 16-byte alignment. By itself it sees only multiples of 16 elements."""
    return tl.cast(step, tl.int64) // C.layout.unit * C.layout.unit


@triton.jit
def source_of(X: tl.tensor, at: tl.tuple, strides: tl.tuple, first: tl.tensor, C: tl.constexpr) -> Source:
    return Source(X, item_offset(at, strides, C), strides, first)


@triton.jit
def row_pointers(source: Source, at: tl.tuple, channel: tl.tensor, C: tl.constexpr) -> tl.tensor:
    strides = source.strides
    base = source.base + aligned(source.offset, C) + source.first * aligned(strides[len(at) - 1], C)
    for axis in tl.static_range(len(at)):
        if axis == len(at) - 1 or (C.layout.row_axes >> axis) & 1:
            base = base + at[axis].to(tl.int64) * aligned(strides[axis], C)
    return base + channel.to(tl.int64) * strides[len(at)]


@triton.jit
def load_rows(source: Source, at: tl.tuple, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Rows by their indices, where they need not be neighbours."""
    channel = tl.arange(0, WIDTH)[None, :]
    return tl.load(row_pointers(source, at, channel, C), channel < CHANNELS, 0.0)


@triton.jit
def store_rows(
    target: Source, at: tl.tuple, channel: tl.tensor, tile: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> None:
    wanted = wanted & (channel < C.tile.value_channels)
    tl.store(row_pointers(target, at, channel, C), tile.to(target.base.dtype.element_ty), wanted)


@triton.jit
def corner(source: Source, first: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The coordinates of a tile in a descriptor (`launch.Tiling`)."""
    if C.layout.varlen:
        wrap, end, row = to_ragged_indices(source.first, length, first)
        result: tl.tuple = (wrap, end, source.offset.to(tl.int32), row, 0)
    else:
        result = (source.offset.to(tl.int32), first, 0)
    return result


@triton.jit
def tile_pointers(
    source: Source,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    return dense_pointers(
        source, first, length, tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :], CHANNELS, C
    )


@triton.jit
def dense_pointers(
    source: Source,
    first: tl.tensor,
    length: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The pointers of a tile, and which lie inside the sequence."""
    strides = source.strides
    step = aligned(strides[len(strides) - 2], C)
    within = place.to(tl.int64) * step + channel.to(tl.int64) * strides[len(strides) - 1]
    pointers = source.base + (aligned(source.offset, C) + tl.cast(source.first + first, tl.int64) * step) + within
    return pointers, (first + place < length) & (channel < CHANNELS)


@triton.jit
def load_tile(
    source: Source,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERHANGS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Zero past the length and the channels."""
    if C.layout.tma:
        tile = source.base.load(corner(source, first, length, C)).reshape(BLOCK, WIDTH)
    else:
        pointers, inside = tile_pointers(source, first, length, BLOCK, CHANNELS, WIDTH, C)
        if OVERHANGS:
            tile = tl.load(pointers, inside, 0.0)
        elif CHANNELS < WIDTH:
            tile = tl.load(pointers, tl.arange(0, WIDTH)[None, :] < CHANNELS, 0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def load_queries(
    source: Source,
    at: tl.tuple,
    first: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    if C.layout.tma:
        tile = load_tile(source, first, rows, C.tile.block_q, CHANNELS, WIDTH, True, C)
    else:
        tile = load_rows(source, at, CHANNELS, WIDTH, C)
    return tile


@triton.jit
def page_of(place: tl.tensor, cache: CacheExtent, at: tl.tuple, env: Env, PROGRAM: tl.constexpr) -> tl.tuple:
    """And the slot in it."""
    place = clamp(place, 0, cache.places - 1)
    page = clamp(PROGRAM("page", 0, at, place, env, False), 0, cache.pages - 1)
    return page, clamp(PROGRAM("slot", 0, at, place, env, False), 0, cache.slots - 1)


@triton.jit
def cached_pointers(
    source: Source,
    first: tl.tensor,
    cache: CacheExtent,
    at: tl.tuple,
    env: Env,
    row: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    RUN: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The pointers of a tile, and which lie inside the part of the cache that is in use. A `RUN` takes one look-up."""
    strides = source.strides
    WHOLE: tl.constexpr = C.tile.block_kv == RUN
    in_run = row if WHOLE else row & (RUN - 1)
    page, slot = page_of(source.first + first + (0 if WHOLE else row & -RUN), cache, at, env, PROGRAM)
    step = aligned(strides[len(strides) - 2], C)
    start = aligned(source.offset, C) + page * aligned(strides[len(strides) - 3], C) + slot * step
    within = channel.to(tl.int64) * strides[len(strides) - 1]
    count = cache.stop - first
    if RUN > 1:
        within += in_run * step
        count = tl.minimum(count, cache.slots - slot + (0 if WHOLE else row & -RUN))
    inside = (row < count) & (row >= cache.start - first) if C.mask.lower else row < count
    return source.base + start + within, inside & (channel < CHANNELS)


@triton.jit
def load_keys(
    source: Source,
    first: tl.tensor,
    cache: CacheExtent,
    at: tl.tuple,
    env: Env,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERHANGS: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """A tile of k or v."""
    if C.layout.cached:
        row, channel = tl.arange(0, C.tile.block_kv)[:, None], tl.arange(0, WIDTH)[None, :]
        pointers, inside = cached_pointers(
            source, first, cache, at, env, row, channel, CHANNELS, C.layout.together, PROGRAM, C
        )
        tile = tl.load(pointers, inside, 0.0)
    else:
        tile = load_tile(source, first, env.keys, C.tile.block_kv, CHANNELS, WIDTH, OVERHANGS, C)
    return tile


@triton.jit
def store_tile(
    target: Source,
    first: tl.tensor,
    length: tl.tensor,
    tile: tl.tensor,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A pass that serves only some rows adds to what is there."""
    if C.layout.tma:
        target.base.store(corner(target, first, length, C), tile.to(DTYPE).reshape(target.base.block_shape))
    else:
        pointers, inside = tile_pointers(target, first, length, tile.shape[0], CHANNELS, tile.shape[1], C)
        if C.pass_.exact or C.pass_.large:
            tile += tl.load(pointers, inside, 0.0).to(tl.float32)
        tl.store(pointers, tile.to(target.base.dtype.element_ty), inside)
