"""The fp32 sums to which the fused Gluon backward adds dq, and the kernel that makes dq of them.

They are cut into *blocks* of 64 rows and up to 64 channels, those of the same rows side by side. A block lies in the
order of a warpgroup's registers, which reach shared memory with no bank conflict: a *line* of 64 for each channel.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.arguments import Env, Extent, Layout, Strides
from attnfuse.kernels.memory import Source, dense_pointers, source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import Sequence, item_in, sequence_of, tile_count
from attnfuse.kernels.sm90.pipes import product_layout
from attnfuse.kernels.tiles import locate


@triton.constexpr_function
def block_layout() -> Any:
    return gl.NVMMASharedLayout(0, 32, 2)


@triton.constexpr_function
def lines_of(C: Any) -> int:
    """For 64 rows."""
    return int(C.tile.width) + (int(C.tile.second_width) if C.tile.second else 0)


@triton.jit
def in_register_order(block: tl.tensor) -> tl.tensor:
    """A row is (warp, half, quad), and a column (group, lane of the quad, one of a pair)."""
    WIDTH: tl.constexpr = block.shape[1]
    return block.reshape(4, 2, 8, WIDTH // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(WIDTH, 64)


@triton.jit
def in_row_order(lines: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return lines.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH)


@triton.jit
def from_register_order(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    lines = block.load(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    return gl.convert_layout(in_row_order(lines, WIDTH), product_layout(WIDTH), assert_trivial=True)


@triton.jit
def first_line(
    item: tl.tensor, tile: tl.tensor, sequence: Sequence, extent: Extent, layout: Layout, C: tl.constexpr
) -> tl.tensor:
    """Of a sequence's row tile. Tiles are numbered as in `sequences.py`."""
    if C.layout.varlen:
        tile += sequence.first_query // C.tile.block_q + sequence.number + 1
    return (item * tile_count(extent.queries, layout, C.tile.block_q, C) + tile) * (C.tile.block_q // 64 * lines_of(C))


@triton.jit
def store_piece(
    Lines: tl.tensor,
    slope: tl.tensor,
    target: Source,
    first: tl.tensor,
    queries: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Neighbouring blocks lie as one wide block would."""
    flat = (tl.load(Lines + tl.arange(0, 64 * WIDTH)) * slope).to(target.base.dtype.element_ty)
    row, channel = tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    pointers, inside = dense_pointers(target, first, queries, row, channel, CHANNELS, C)
    tl.store(pointers, in_row_order(flat, WIDTH), inside)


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
        Sums += tl.program_id(0).to(tl.int64) * (C.tile.block_q * lines_of(C))
        queries = sequence.queries
        at = locate(item_in(item, sequence, extent.shape, C), tl.cast(0, tl.int32), extent.shape, queries, C)
        slope = uniform("constant_slope", Env(tensors, numbers, sequence.keys, queries), PROGRAM)
        for row in tl.static_range(0, C.tile.block_q, 64):
            Lines, first = Sums + row * lines_of(C), tile * C.tile.block_q + row
            target = source_of(DQ, at, strides.dq, sequence.first_query, C)
            store_piece(Lines, slope, target, first, queries, C.tile.channels, C.tile.width, C)
            if C.tile.second:
                Rest, second = Lines + 64 * C.tile.width, source_of(DQ2, at, strides.dq2, sequence.first_query, C)
                store_piece(Rest, slope, second, first, queries, C.tile.second, C.tile.second_width, C)
