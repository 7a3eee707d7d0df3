"""The fp32 sums to which the fused Gluon backward adds dq, and the kernel that makes dq of them.

Each row tile has two blocks of 64 x 64, side by side or one above the other, and then one for a second product.
A block lies in the order of a warpgroup's registers, which reach shared memory with no bank conflict.
"""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout, Strides
from attnfuse.kernels.memory import Source, dense_pointers, source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import Sequence, item_in, sequence_of, tile_count
from attnfuse.kernels.tiles import locate

BLOCK = tl.constexpr(64 * 64)


@triton.jit
def in_register_order(block: tl.tensor) -> tl.tensor:
    """A row is (warp, half, quad), and a column (group, lane of the quad, one of a pair)."""
    return block.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(64, 64)


@triton.jit
def first_block(
    item: tl.tensor, tile: tl.tensor, sequence: Sequence, extent: Extent, layout: Layout, C: tl.constexpr
) -> tl.tensor:
    """Of a sequence's row tile. Tiles are numbered as in `sequences.py`."""
    if C.layout.varlen:
        tile += sequence.first_query // C.tile.block_q + sequence.number + 1
    return (item * tile_count(extent.queries, layout, C.tile.block_q, C) + tile) * (3 if C.tile.second else 2)


@triton.jit
def store_block(
    Block: tl.tensor,
    slope: tl.tensor,
    target: Source,
    first: tl.tensor,
    first_channel: tl.tensor,
    queries: tl.tensor,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    flat = (tl.load(Block + tl.arange(0, BLOCK)) * slope).to(target.base.dtype.element_ty)
    block = flat.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, 64)
    row, channel = tl.arange(0, 64)[:, None], first_channel + tl.arange(0, 64)[None, :]
    pointers, inside = dense_pointers(target, first, queries, row, channel, CHANNELS, C)
    tl.store(pointers, block, inside)


@triton.jit
def attnfuse_dq_from_sums(
    Sums: tl.tensor,
    DQ: tl.tensor,
    DQ2: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    row_tiles = tile_count(extent.queries, layout, C.tile.block_q, C)
    item = tl.program_id(0) // row_tiles
    sequence, tile, needed = sequence_of(tl.program_id(0) % row_tiles, tensors, extent, layout, False, C)
    if needed:
        Sums += tl.program_id(0).to(tl.int64) * ((3 if C.tile.second else 2) * BLOCK)
        queries, first = sequence.queries, tile * C.tile.block_q
        at = locate(item_in(item, sequence, extent.shape, C), tl.cast(0, tl.int32), extent.shape, queries, C)
        slope = uniform("constant_slope", Env(tensors, numbers, sequence.keys, queries), PROGRAM)
        target = source_of(DQ, at, strides.dq, sequence.first_query, C)
        for half in tl.static_range(2):
            row, channel = (first + 64 * half, 0) if C.tile.block_q == 128 else (first, 64 * half)
            store_block(Sums + half * BLOCK, slope, target, row, channel, queries, C.tile.channels, C)
        if C.tile.second:
            second = source_of(DQ2, at, strides.dq2, sequence.first_query, C)
            store_block(Sums + 2 * BLOCK, slope, second, first, 0, queries, C.tile.second, C)
