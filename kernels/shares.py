"""Where keys are few, several programs share the rows of one key tile. Each writes its own dk and dv, which add up."""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Extent
from attnfuse.kernels.memory import Source, load_tile, source_of, store_tile
from attnfuse.kernels.tiles import Bounds, locate


@triton.jit
def share_of(first: tl.tensor, last: tl.tensor, share: tl.tensor, shares: tl.tensor, C: tl.constexpr) -> Bounds:
    """A program's part of the steps from `first` to `last`."""
    if C.pass_.split:
        count = tl.maximum(last - first, 0)
        each, more = count // shares, count % shares
        start = first + share * each + tl.minimum(share, more)
        bounds = Bounds(start, start + each + (share < more))
    else:
        bounds = Bounds(first, last)
    return bounds


@triton.jit
def target_of(
    X: tl.tensor, at: tl.tuple, strides: tl.tuple, first: tl.tensor, share: tl.tensor, C: tl.constexpr
) -> Source:
    """A gradient that is shared out has one more batch axis, after the others."""
    target = source_of(X, at, strides, first, C)
    if C.pass_.split:
        target = Source(X, target.offset + tl.cast(share, tl.int64) * strides[len(at) - 1], strides, first)
    return target


@triton.jit(do_not_specialize=["shares"])
def attnfuse_sum_shares(
    parts: tl.tuple,
    totals: tl.tuple,
    of_parts: tl.tuple,
    of_totals: tl.tuple,
    extent: Extent,
    group: tl.tensor,
    shares: tl.tensor,
    C: tl.constexpr,
) -> None:
    """dk, dv and any second dk. The tokens of a varlen batch are taken as one sequence."""
    keys, key_tiles = extent.keys, tl.cdiv(extent.keys, C.tile.block_kv)
    first = tl.program_id(0) % key_tiles * C.tile.block_kv
    at = locate(tl.program_id(0) // key_tiles * group, tl.zeros([1, 1], tl.int32), extent.shape, extent.queries, C)
    for part in tl.static_range(len(parts)):
        sum_shares(parts[part], totals[part], of_parts[part], of_totals[part], at, first, keys, shares, part, C)


@triton.jit
def sum_shares(
    Parts: tl.tensor,
    Total: tl.tensor,
    of_parts: tl.tuple,
    of_total: tl.tuple,
    at: tl.tuple,
    first: tl.tensor,
    keys: tl.tensor,
    shares: tl.tensor,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = C.tile.channels if PART == 0 else C.tile.value_channels if PART == 1 else C.tile.second
    WIDTH: tl.constexpr = C.tile.width if PART == 0 else C.tile.value_width if PART == 1 else C.tile.second_width
    total = tl.zeros([C.tile.block_kv, WIDTH], tl.float32)
    for share in tl.range(0, shares, loop_unroll_factor=4):
        source = target_of(Parts, at, of_parts, 0, share, C)
        total += load_tile(source, first, keys, C.tile.block_kv, CHANNELS, WIDTH, True, C)
    store_tile(source_of(Total, at, of_total, 0, C), first, keys, total, Total.dtype.element_ty, CHANNELS, C)
