"""A mask's edge tiles as bits, which its summary holds for the Gluon kernels. So no head evaluates the mask there.

They follow the list in each record, for the first `BITS_REACH` positions that lie in edge tiles. A tile has four words
for each position that its program holds, one for each of the threads that share it: word `w` has the positions
`8 * n + 2 * w + (0, 1)` of the other side, as the bits `2 * n + (0, 1)`.
"""

import triton
import triton.language as tl

from attnfuse.ir.plan import BITS_REACH
from attnfuse.kernels.arguments import Env, Extent
from attnfuse.kernels.summary import HEADER, Walk, record_of, step_of
from attnfuse.kernels.tiles import hide, locate, row_bounds

REACH = tl.constexpr(BITS_REACH)
_SLAB = tl.constexpr(64)  # of the positions that are held


@triton.jit
def bit_of(streamed: tl.tensor) -> tl.tensor:
    return (streamed >> 3) * 2 + (streamed & 1)


@triton.jit
def slot_of(walk: Walk, place: tl.tensor, STREAMED: tl.constexpr) -> tl.tensor:
    """Where the bits of an edge tile lie, or -1."""
    slot = tl.where(place < walk.before, place, place - walk.full)
    return tl.where(slot < REACH // STREAMED, slot, -1)


@triton.jit
def load_words(
    Summary: tl.tensor,
    at: tl.tuple,
    tile: tl.tensor,
    strides: tl.tuple,
    listed: tl.tensor,
    slot: tl.tensor,
    held: tl.tensor,
    streamed: tl.tensor,
    HELD: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """For some `held` positions of a tile, and the first 8 of the other side. `listed` counts that side's tiles."""
    first = record_of(Summary, at, tile, strides, C) + (HEADER + listed + slot * (4 * HELD))
    return tl.load(first + (4 * held + (streamed >> 1)))


@triton.jit
def attnfuse_edge_bits(
    Summary: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    PROGRAM: tl.constexpr,
    BY_KEYS: tl.constexpr,
    DENSE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """A `DENSE` mask is read in its own order, in vectors. Of any other, a warp takes a word's positions together."""
    HELD: tl.constexpr = C.tile.block_kv if BY_KEYS else C.tile.block_q
    STREAMED: tl.constexpr = C.tile.block_q if BY_KEYS else C.tile.block_kv
    SLOTS: tl.constexpr = REACH // STREAMED
    shape, queries, keys = extent.shape, extent.queries, extent.keys
    env = Env(tensors, numbers, keys, queries)
    records, listed = tl.cdiv(keys if BY_KEYS else queries, HELD), tl.cdiv(queries if BY_KEYS else keys, STREAMED)
    slots = tl.minimum(listed, SLOTS)
    record, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    Summary += record.to(tl.int64) * (HEADER + listed + SLOTS * 4 * HELD)
    walk = Walk(Summary, tl.load(Summary), tl.load(Summary + 1), tl.load(Summary + 2), tl.load(Summary + 3))
    if slot < walk.length - walk.full:
        tile, _edge, clear = step_of(walk, tl.where(slot < walk.before, slot, slot + walk.full), True)
        if clear == 0:
            own, place = record % records, tl.arange(0, STREAMED)[None, :]
            bit = place % (STREAMED // 4)
            streamed = place if DENSE else (bit >> 1) * 8 + place // (STREAMED // 4) * 2 + (bit & 1)
            for slab in range(0, HELD, _SLAB):
                held = slab + tl.arange(0, _SLAB)[:, None]
                row = tile * STREAMED + streamed if BY_KEYS else own * HELD + held
                first = tl.multiple_of((own if BY_KEYS else tile) * C.tile.block_kv, C.tile.block_kv)
                at = locate(record // records, tl.minimum(row, queries - 1), shape, queries, C)
                ones = tl.broadcast_to(1 << bit_of(streamed), (_SLAB, STREAMED))
                bounds = row_bounds(at, env, PROGRAM, C)
                kept = hide(ones, 0, at, first, held if BY_KEYS else streamed, bounds, env, PROGRAM, C)
                if DENSE:
                    words = tl.sum(tl.sum(kept.reshape(_SLAB, STREAMED // 8, 4, 2), 3), 1)
                else:
                    words = tl.sum(kept.reshape(_SLAB, 4, STREAMED // 4), 2)
                tl.store(Summary + HEADER + listed + (slot * HELD + held) * 4 + tl.arange(0, 4)[None, :], words)
