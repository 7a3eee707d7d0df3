"""Lists the key tiles that each row tile visits, for a mask that has no closed form. Layers share one summary.

One int32 record for each item and row tile:

    count of tiles, place in the list of the longest run of full ones, its length, its first tile, the list, any bits

An entry of the list is twice a tile's number, plus 1 if the mask of data is known to be clear in all of that tile.
In a list by keys, that also says that the band does not cut it.

A summary's bits take 0.5 KiB a token in the forward, and 1 KiB in the backward.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.ir.plan import SUMMARY_HEADER
from attnfuse.kernels.arguments import Env, Extent
from attnfuse.kernels.tiles import Bounds, band_tiles, item_offset, key_bounds, locate, row_bounds

HEADER = tl.constexpr(SUMMARY_HEADER)


class Walk(NamedTuple):
    """The tiles that one tile visits. Those outside its longest run of full ones are edges."""

    origin: tl.tensor  # where its record lies, or the first tile of a band
    length: tl.tensor
    before: tl.tensor  # the place of that run
    full: tl.tensor  # its length
    first_full: tl.tensor  # its first tile


class Visit(NamedTuple):
    tile: tl.tensor
    edge: tl.tensor
    clear: tl.tensor  # whether the mask of data is known to be clear in all of it


class Listing(NamedTuple):
    """A record while it is written."""

    length: tl.tensor
    run_from: tl.tensor  # the tile after the latest that was not full
    best: tl.tensor  # the length of the longest run of full ones
    best_end: tl.tensor
    best_place: tl.tensor


@triton.jit
def record_of(Summary: tl.tensor, at: tl.tuple, tile: tl.tensor, strides: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return Summary + item_offset(at, strides, C) + tile.to(tl.int64) * strides[len(at) - 1]


@triton.jit
def read_record(Summary: tl.tensor, at: tl.tuple, tile: tl.tensor, strides: tl.tuple, C: tl.constexpr) -> Walk:
    record = record_of(Summary, at, tile, strides, C)
    return Walk(record, tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3))


@triton.jit
def walk_keys(
    Summary: tl.tensor,
    at: tl.tuple,
    row_tile: tl.tensor,
    bounds: Bounds,
    keys: tl.tensor,
    strides: tl.tuple,
    C: tl.constexpr,
) -> Walk:
    """The key tiles of a row tile."""
    if C.mask.keep and not C.pass_.large:
        walk = read_record(Summary, at, row_tile, strides, C)
    else:
        band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
        length, before = band.last - band.first, band.first_full - band.first
        walk = Walk(band.first, length, before, band.last_full - band.first_full, band.first_full)
    return walk


@triton.jit
def walk_rows(
    Summary: tl.tensor,
    at: tl.tuple,
    key_tile: tl.tensor,
    column: tl.tensor,
    env: Env,
    strides: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> Walk:
    """The transpose of `walk_keys`. Only a diagonal mask needs no `Summary`. `at` is that of query 0."""
    if Summary is None:
        bounds = key_bounds(at, key_tile * C.tile.block_kv + column, env, PROGRAM, C)
        band = band_tiles(bounds, env.queries, C.tile.block_q, C.mask.upper, C.mask.lower)
        last_full = band.last_full if C.mask.lower else band.last
        full = tl.where((key_tile + 1) * C.tile.block_kv > env.keys, 0, last_full - band.first_full)
        walk = Walk(band.first, band.last - band.first, band.first_full - band.first, full, band.first_full)
    else:
        walk = read_record(Summary, at, key_tile, strides, C)
    return walk


@triton.jit
def step_of(walk: Walk, place: tl.tensor, LISTED: tl.constexpr) -> Visit:
    entry = tl.load(walk.origin + HEADER + place) if LISTED else 2 * (walk.origin + place)
    tile = entry >> 1 if LISTED else walk.origin + place
    return Visit(tile, (place < walk.before) | (place >= walk.before + walk.full), entry & 1)


@triton.jit
def begin_list(first: tl.tensor) -> Listing:
    zero = tl.cast(0, tl.int32)
    return Listing(zero, zero + first, zero, zero, zero)


@triton.jit
def extend_list(
    record: tl.tensor, listing: Listing, tile: tl.tensor, visited: tl.tensor, clear: tl.tensor, full: tl.tensor
) -> Listing:
    earlier = tile[None, :] <= tile[:, None]
    listed = listing.length + tl.sum((earlier & visited[None, :]).to(tl.int32), 1)
    tl.store(record + HEADER + listed - 1, 2 * tile + clear, visited)
    starts = tl.max(tl.where(earlier & ~full[None, :], tile[None, :] + 1, listing.run_from), 1)
    runs = tile + 1 - starts
    longest = tl.max(runs)
    best_end = tl.where(longest > listing.best, tl.max(tl.where(runs == longest, tile + 1, 0)), listing.best_end)
    best_place = tl.where(
        longest > listing.best, tl.max(tl.where(runs == longest, listed, 0)) - longest, listing.best_place
    )
    return Listing(tl.max(listed), tl.max(starts), tl.maximum(listing.best, longest), best_end, best_place)


@triton.jit
def end_list(record: tl.tensor, listing: Listing) -> None:
    tl.store(record, listing.length)
    tl.store(record + 1, listing.best_place)
    tl.store(record + 2, listing.best)
    tl.store(record + 3, listing.best_end - listing.best)


@triton.jit
def mark(at: tl.tuple, key: tl.tensor, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    """Two counts to be summed as one: kept keys in the low 16 bits, and those that are not clear above them."""
    kept = PROGRAM("keep", 0, at, key, env, True) & (key < env.keys)
    clear = PROGRAM("clear", 0, at, key, env, True) & (key < env.keys)
    return kept.to(tl.int32) + tl.where(clear, 0, 1 << 16)


@triton.jit
def attnfuse_summary(
    Summary: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    PROGRAM: tl.constexpr,
    TILES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For a mask of data that is the same in all rows. It takes `TILES` key tiles at a time."""
    shape, queries, keys, rows = extent.shape, extent.queries, extent.keys, extent.rows
    env = Env(tensors, numbers, keys, queries)
    row_tiles = tl.cdiv(rows, C.tile.block_q)
    item = tl.program_id(0) // row_tiles
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * C.tile.block_q
    at = locate(item, tl.minimum(first_row + tl.arange(0, C.tile.block_q)[:, None], rows - 1), shape, queries, C)
    band = band_tiles(row_bounds(at, env, PROGRAM, C), keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
    Summary += (item.to(tl.int64) * row_tiles + first_row // C.tile.block_q) * (HEADER + tl.cdiv(keys, C.tile.block_kv))

    listing = begin_list(band.first)
    for chunk in range(band.first, band.last, TILES):
        key = (
            tl.multiple_of(tl.cast(chunk, tl.int32) * C.tile.block_kv, C.tile.block_kv)
            + tl.arange(0, TILES * C.tile.block_kv)[None, :]
        )
        counts = mark(at, key, env, PROGRAM).reshape(TILES, C.tile.block_kv)
        tile = chunk + tl.arange(0, TILES)
        visited = (tl.max(counts & 0xFFFF, 1) != 0) & (tile < band.last)
        clear = tl.max(counts >> 16, 1) == 0
        full = visited & clear & (tile >= band.first_full) & (tile < band.last_full)
        listing = extend_list(Summary, listing, tile, visited, clear, full)
    end_list(Summary, listing)


@triton.jit
def attnfuse_summary_by_keys(
    Summary: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    PROGRAM: tl.constexpr,
    TILES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The transpose, for the backward pass: the row tiles that visit each key tile, `TILES` of them at a time."""
    shape, queries, keys = extent.shape, extent.queries, extent.keys
    env = Env(tensors, numbers, keys, queries)
    item = tl.program_id(0) // tl.cdiv(keys, C.tile.block_kv)
    first = tl.multiple_of(tl.program_id(0) % tl.cdiv(keys, C.tile.block_kv) * C.tile.block_kv, C.tile.block_kv)
    row_tiles = tl.cdiv(queries, C.tile.block_q)
    Summary += tl.program_id(0).to(tl.int64) * (HEADER + row_tiles)
    listing = begin_list(0)
    for chunk in range(0, row_tiles, TILES):
        row = chunk * C.tile.block_q + tl.arange(0, TILES * C.tile.block_q)[:, None]
        at = locate(item, tl.minimum(row, queries - 1), shape, queries, C)
        start, stop = row_bounds(at, env, PROGRAM, C)
        meets = (start < first + C.tile.block_kv) & (stop > first) & (start < stop)
        inside = (start <= first) & (stop >= first + C.tile.block_kv)
        if C.mask.keep:  # noqa: SIM102 (one is decided at compile time)
            if tl.max(meets.to(tl.int32)) != 0:
                marks = tl.sum(mark(at, first + tl.arange(0, C.tile.block_kv)[None, :], env, PROGRAM), 1)[:, None]
                meets = meets & ((marks & 0xFFFF) != 0)
                inside = inside & ((marks >> 16) == 0)
        tile = chunk + tl.arange(0, TILES)
        visited = (tl.max(meets.to(tl.int32).reshape(TILES, C.tile.block_q), 1) != 0) & (tile < row_tiles)
        full = visited & (tl.min(inside.to(tl.int32).reshape(TILES, C.tile.block_q), 1) != 0)
        listing = extend_list(Summary, listing, tile, visited, full, full)
    end_list(Summary, listing)
