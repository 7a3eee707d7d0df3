"""Where a tile lies: which rows it holds, and which key tiles they visit.

A program serves one *item*, a point on the batch axes, and `block_q` of its rows. A row is a query, and a point on
any batch axes that are *row axes*.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env


class Bounds(NamedTuple):
    """A row sees no key outside [start, stop). For a key, they are rows."""

    start: tl.tensor
    stop: tl.tensor


class Band(NamedTuple):
    """Tiles [first, last) meet the band, and [first_full, last_full) lie wholly inside it."""

    first: tl.tensor
    first_full: tl.tensor
    last_full: tl.tensor
    last: tl.tensor


@triton.jit
def locate(item: tl.tensor, rows: tl.tensor, shape: tl.tuple, queries: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The batch indices and the query index of a column of rows."""
    group = rows // queries
    at: tl.tuple = (rows % queries if C.layout.row_axes else rows,)
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        if (C.layout.row_axes >> axis) & 1:
            at = (group % shape[axis],) + at  # noqa: RUF005 (Triton cannot unpack)
            group = group // shape[axis]
        else:
            at = (item % shape[axis] if axis else item,) + at  # noqa: RUF005
            item = item // shape[axis]
    return at


@triton.jit
def item_offset(at: tl.tuple, strides: tl.tuple, C: tl.constexpr) -> tl.tensor:
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(at) - 1):
        if not (C.layout.row_axes >> axis) & 1:
            offset += at[axis].to(tl.int64) * strides[axis]
    return offset


@triton.jit
def schedule(ticket: tl.tensor, items: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tl.tuple:
    """A ticket's item and tile. Items run in sections that fit in L2, tile by tile, so slow tiles can go first.

    The first section is the short one: the last needs enough quick tiles to even out the end.
    """
    end = items - (items * tiles - 1 - ticket) // (section * tiles) * section
    members = tl.minimum(section, end)
    first_item = end - members
    place = ticket - first_item * tiles
    return first_item + place % members, place // members


@triton.jit
def schedule_splits(items: tl.tensor, rows: tl.tensor, splits: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """This program's item, tile and split."""
    if C.layout.varlen:  # the heads of a sequence run together, since they share its pages
        item, rest = tl.program_id(0) % items, tl.program_id(0) // items
        split, tile = rest % splits, rest // splits
    else:
        row_tiles = tl.cdiv(rows, C.tile.block_q)
        tile, rest = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
        split, item = rest % splits, rest // splits
    return item, tile, split


@triton.jit
def row_bounds(at: tl.tuple, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr) -> Bounds:
    """They are shaped like the rows."""
    keys = env.keys
    start = at[len(at) - 1] * 0
    stop = start + keys
    if C.mask.lower:
        start += tl.minimum(tl.maximum(PROGRAM("lower", 0, at, 0, env, False), 0), keys).to(tl.int32)
    if C.mask.upper:
        stop = (tl.minimum(tl.maximum(PROGRAM("upper", 0, at, 0, env, False), -1), stop - 1) + 1).to(tl.int32)
    return Bounds(start, stop)


@triton.jit
def in_band(first: tl.tensor, column: tl.tensor, bounds: Bounds, env: Env, C: tl.constexpr) -> tl.tensor:
    """Which of the keys `first + column` are in bounds. Comparing columns, which are constants, saves registers."""
    seen = column < (bounds.stop if C.mask.upper else env.keys) - first if C.mask.upper or C.mask.overhangs else True
    return seen & (column >= bounds.start - first) if C.mask.lower else seen


@triton.jit
def hide(
    tile: tl.tensor,
    FILL: tl.constexpr,
    at: tl.tuple,
    first: tl.tensor,
    column: tl.tensor,
    bounds: Bounds,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Fills the hidden among the keys `first + column`."""
    seen = in_band(first, column, bounds, env, C) if C.mask.lower or C.mask.upper or C.mask.overhangs else True
    if C.mask.keep:
        seen = seen & PROGRAM("keep", 0, at, first + column, env, C.mask.overhangs)
    return tl.where(seen, tile, FILL)


@triton.jit
def band_tiles(
    bounds: Bounds, length: tl.tensor, BLOCK: tl.constexpr, LOWER: tl.constexpr, UPPER: tl.constexpr
) -> Band:
    start, stop = bounds
    first = tl.cast(0, tl.int32)
    first_full = first
    last = first + (length + BLOCK - 1) // BLOCK
    last_full = first + length // BLOCK
    if UPPER:
        last = (tl.max(stop) + BLOCK - 1) // BLOCK
        last_full = tl.min(stop) // BLOCK
    if LOWER:
        first = tl.minimum(tl.min(start) // BLOCK, last)
        first_full = tl.minimum((tl.max(start) + BLOCK - 1) // BLOCK, last)
        last_full = tl.maximum(last_full, first_full)
    return Band(first, first_full, last_full, last)


@triton.jit
def key_bounds(at: tl.tuple, key: tl.tensor, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr) -> Bounds:
    """The transpose of `row_bounds`, for a diagonal mask. `at` is that of query 0."""
    queries = env.queries
    start = key * 0
    stop = start + queries
    if C.mask.upper:
        start = tl.minimum(tl.maximum(key - PROGRAM("upper", 0, at, 0, env, False), 0), queries).to(tl.int32)
    if C.mask.lower:
        stop = tl.minimum(tl.maximum(key - PROGRAM("lower", 0, at, 0, env, False) + 1, 0), queries).to(tl.int32)
    return Bounds(start, stop)
