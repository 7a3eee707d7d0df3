"""Lists the key tiles that each row tile visits, for a mask that has no closed form. Layers share one summary.

One int32 record for each item and row tile:

    count of tiles, place in the list of the longest run of full ones, its length, its first tile, the list
"""

import triton
import triton.language as tl

from attnfuse.ir.plan import SUMMARY_HEADER
from attnfuse.kernels.tiles import band_tiles, locate, row_bounds

HEADER = tl.constexpr(SUMMARY_HEADER)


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
    SLAB: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Takes `TILES` key tiles at a time, `SLAB` rows of them at once. `SLAB` is 0 if all rows are alike."""
    shape, queries, keys, rows = extent
    env = (tensors, numbers, keys)
    row_tiles = tl.cdiv(rows, C.block_q)
    item = tl.program_id(0) // row_tiles
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * C.block_q
    at = locate(item, tl.minimum(first_row + tl.arange(0, C.block_q)[:, None], rows - 1), shape, queries, C)
    first, first_full, last_full, last = band_tiles(row_bounds(at, env, PROGRAM, C), keys, C)
    Summary += (item.to(tl.int64) * row_tiles + first_row // C.block_q) * (HEADER + tl.cdiv(keys, C.block_kv))

    count = 0
    run_from = first  # the tile after the latest one that was not full
    best = 0
    best_end = 0
    best_place = 0
    for chunk in range(first, last, TILES):
        key = (
            tl.multiple_of(tl.cast(chunk, tl.int32) * C.block_kv, C.block_kv)
            + tl.arange(0, TILES * C.block_kv)[None, :]
        )
        if SLAB:
            marks = tl.zeros([SLAB, TILES * C.block_kv], tl.int32)
            for slab in tl.range(first_row, tl.minimum(first_row + C.block_q, rows), SLAB, num_stages=4):
                row = tl.minimum(slab + tl.arange(0, SLAB)[:, None], rows - 1)
                marks += mark(locate(item, row, shape, queries, C), key, env, PROGRAM)
        else:
            marks = mark(at, key, env, PROGRAM)
        counts = tl.sum(marks, 0).reshape(TILES, C.block_kv)
        tile = chunk + tl.arange(0, TILES)
        visited = (tl.max(counts & 0xFFFF, 1) != 0) & (tile < last)
        full = visited & (tl.max(counts >> 16, 1) == 0) & (tile >= first_full) & (tile < last_full)
        earlier = tile[None, :] <= tile[:, None]
        listed = count + tl.sum((earlier & visited[None, :]).to(tl.int32), 1)
        tl.store(Summary + HEADER + listed - 1, tile, visited)
        starts = tl.max(tl.where(earlier & ~full[None, :], tile[None, :] + 1, run_from), 1)
        runs = tile + 1 - starts
        longest = tl.max(runs)
        best_end = tl.where(longest > best, tl.max(tl.where(runs == longest, tile + 1, 0)), best_end)
        best_place = tl.where(longest > best, tl.max(tl.where(runs == longest, listed, 0)) - longest, best_place)
        best = tl.maximum(best, longest)
        run_from = tl.max(starts)
        count = tl.max(listed)
    tl.store(Summary, count)
    tl.store(Summary + 1, best_place)
    tl.store(Summary + 2, best)
    tl.store(Summary + 3, best_end - best)
