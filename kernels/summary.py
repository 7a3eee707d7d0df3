"""Lists the key tiles that each row tile visits, for a mask that has no closed form. Layers share one summary.

One int32 record for each item and row tile:

    count of tiles, place in the list of the longest run of full ones, its length, its first tile, the list

An entry of the list is twice a tile's number, plus 1 if the mask of data is known to be clear in all of that tile.
"""

import triton
import triton.language as tl

from attnfuse.ir.plan import SUMMARY_HEADER
from attnfuse.kernels.tiles import band_tiles, item_offset, key_bounds, locate, row_bounds

HEADER = tl.constexpr(SUMMARY_HEADER)


@triton.jit
def read_record(Summary: tl.tensor, at: tl.tuple, tile: tl.tensor, strides: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Where a tile's record lies, and its header."""
    record = Summary + item_offset(at, strides, C) + tile.to(tl.int64) * strides[len(at) - 1]
    return record, tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def walk_keys(
    Summary: tl.tensor,
    at: tl.tuple,
    row_tile: tl.tensor,
    bounds: tl.tuple,
    keys: tl.tensor,
    strides: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """The key tiles of a row tile, as `read_record` gives them. A band has its first tile in the place of a record."""
    if C.keep and not C.large:
        walk = read_record(Summary, at, row_tile, strides, C)
    else:
        first, first_full, last_full, last = band_tiles(bounds, keys, C.block_kv, C.lower, C.upper)
        walk = (first, last - first, first_full - first, last_full - first_full, first_full)
    return walk


@triton.jit
def walk_rows(
    Summary: tl.tensor,
    at: tl.tuple,
    key_tile: tl.tensor,
    column: tl.tensor,
    env: tl.tuple,
    strides: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The transpose of `walk_keys`. Only a diagonal mask needs no `Summary`. `at` is that of query 0."""
    if Summary is None:
        bounds = key_bounds(at, key_tile * C.block_kv + column, env, PROGRAM, C)
        first, first_full, last_full, last = band_tiles(bounds, env[3], C.block_q, C.upper, C.lower)
        full = tl.where((key_tile + 1) * C.block_kv > env[2], 0, (last_full if C.lower else last) - first_full)
        walk = (first, last - first, first_full - first, full, first_full)
    else:
        walk = read_record(Summary, at, key_tile, strides, C)
    return walk


@triton.jit
def step_of(walk: tl.tuple, place: tl.tensor, LISTED: tl.constexpr) -> tl.tuple:
    """The tile at one place of a walk, whether it is an edge, and whether it is clear all the same."""
    entry = tl.load(walk[0] + HEADER + place) if LISTED else 2 * (walk[0] + place)
    tile = entry >> 1 if LISTED else walk[0] + place
    return tile, (place < walk[2]) | (place >= walk[2] + walk[3]), entry & 1


@triton.jit
def begin_list(first: tl.tensor) -> tl.tuple:
    """(count, the tile after the latest that was not full, and the longest run's length, end and place)"""
    zero = tl.cast(0, tl.int32)
    return zero, zero + first, zero, zero, zero


@triton.jit
def extend_list(
    record: tl.tensor, listing: tl.tuple, tile: tl.tensor, visited: tl.tensor, clear: tl.tensor, full: tl.tensor
) -> tl.tuple:
    count, run_from, best, best_end, best_place = listing
    earlier = tile[None, :] <= tile[:, None]
    listed = count + tl.sum((earlier & visited[None, :]).to(tl.int32), 1)
    tl.store(record + HEADER + listed - 1, 2 * tile + clear, visited)
    starts = tl.max(tl.where(earlier & ~full[None, :], tile[None, :] + 1, run_from), 1)
    runs = tile + 1 - starts
    longest = tl.max(runs)
    best_end = tl.where(longest > best, tl.max(tl.where(runs == longest, tile + 1, 0)), best_end)
    best_place = tl.where(longest > best, tl.max(tl.where(runs == longest, listed, 0)) - longest, best_place)
    return tl.max(listed), tl.max(starts), tl.maximum(best, longest), best_end, best_place


@triton.jit
def end_list(record: tl.tensor, listing: tl.tuple) -> None:
    tl.store(record, listing[0])
    tl.store(record + 1, listing[4])
    tl.store(record + 2, listing[2])
    tl.store(record + 3, listing[3] - listing[2])


@triton.jit
def mark(at: tl.tuple, key: tl.tensor, env: tl.tuple, PROGRAM: tl.constexpr) -> tl.tensor:
    """Two counts to be summed as one: kept keys in the low 16 bits, and those that are not clear above them."""
    kept = PROGRAM("keep", 0, at, key, env, True) & (key < env[2])
    clear = PROGRAM("clear", 0, at, key, env, True) & (key < env[2])
    return kept.to(tl.int32) + tl.where(clear, 0, 1 << 16)


@triton.jit
def attnfuse_summary(
    Summary: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: tl.tuple,
    PROGRAM: tl.constexpr,
    TILES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """For a mask of data that is the same in all rows. It takes `TILES` key tiles at a time."""
    shape, queries, keys, rows, _ = extent
    env = (tensors, numbers, keys, queries)
    row_tiles = tl.cdiv(rows, C.block_q)
    item = tl.program_id(0) // row_tiles
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * C.block_q
    at = locate(item, tl.minimum(first_row + tl.arange(0, C.block_q)[:, None], rows - 1), shape, queries, C)
    first, first_full, last_full, last = band_tiles(row_bounds(at, env, PROGRAM, C), keys, C.block_kv, C.lower, C.upper)
    Summary += (item.to(tl.int64) * row_tiles + first_row // C.block_q) * (HEADER + tl.cdiv(keys, C.block_kv))

    listing = begin_list(first)
    for chunk in range(first, last, TILES):
        key = (
            tl.multiple_of(tl.cast(chunk, tl.int32) * C.block_kv, C.block_kv)
            + tl.arange(0, TILES * C.block_kv)[None, :]
        )
        counts = mark(at, key, env, PROGRAM).reshape(TILES, C.block_kv)
        tile = chunk + tl.arange(0, TILES)
        visited = (tl.max(counts & 0xFFFF, 1) != 0) & (tile < last)
        clear = tl.max(counts >> 16, 1) == 0
        full = visited & clear & (tile >= first_full) & (tile < last_full)
        listing = extend_list(Summary, listing, tile, visited, clear, full)
    end_list(Summary, listing)


@triton.jit
def attnfuse_summary_by_keys(
    Summary: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: tl.tuple,
    PROGRAM: tl.constexpr,
    TILES: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The transpose, for the backward pass: the row tiles that visit each key tile, `TILES` of them at a time."""
    shape, queries, keys, _, _ = extent
    env = (tensors, numbers, keys, queries)
    item = tl.program_id(0) // tl.cdiv(keys, C.block_kv)
    first = tl.multiple_of(tl.program_id(0) % tl.cdiv(keys, C.block_kv) * C.block_kv, C.block_kv)
    row_tiles = tl.cdiv(queries, C.block_q)
    Summary += tl.program_id(0).to(tl.int64) * (HEADER + row_tiles)
    listing = begin_list(0)
    for chunk in range(0, row_tiles, TILES):
        row = chunk * C.block_q + tl.arange(0, TILES * C.block_q)[:, None]
        at = locate(item, tl.minimum(row, queries - 1), shape, queries, C)
        start, stop = row_bounds(at, env, PROGRAM, C)
        meets = (start < first + C.block_kv) & (stop > first) & (start < stop)
        inside = (start <= first) & (stop >= first + C.block_kv)
        if C.keep:  # noqa: SIM102 (one is decided at compile time)
            if tl.max(meets.to(tl.int32)) != 0:
                marks = tl.sum(mark(at, first + tl.arange(0, C.block_kv)[None, :], env, PROGRAM), 1)[:, None]
                meets = meets & ((marks & 0xFFFF) != 0)
                inside = inside & ((marks >> 16) == 0)
        tile = chunk + tl.arange(0, TILES)
        visited = (tl.max(meets.to(tl.int32).reshape(TILES, C.block_q), 1) != 0) & (tile < row_tiles)
        full = visited & (tl.min(inside.to(tl.int32).reshape(TILES, C.block_q), 1) != 0)
        listing = extend_list(Summary, listing, tile, visited, full, full)
    end_list(Summary, listing)
