"""Where a tile lies: which rows it holds, and which key tiles they visit.

A program serves one *item*, a point on the batch axes, and `block_q` of its rows. A row is a query, and a point on
any batch axes that are *row axes*.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env


@dataclass(frozen=True)
class Static:
    """What a kernel is compiled for. The kernels call it `C`."""

    block_q: int
    block_kv: int
    row_axes: int = 0  # bit a is set if batch axis a is one of them
    lower: bool = False  # which parts of the mask exist
    upper: bool = False
    keep: bool = False
    overhangs: bool = True  # whether the last key tile may run past the keys
    channels: int = 0
    value_channels: int = 0
    width: int = 0  # the channels, padded
    value_width: int = 0
    second: int = 0  # the channels of the second product, which `channels` leaves out
    second_width: int = 0
    latent: bool = False  # the tile of k serves as v
    tma: bool = False
    precision: str = "ieee"
    base2: bool = False  # whether the running maximum is kept in base 2, with the scales below folded in
    shown_scale: float = 1.0
    plain_scale: float = 1.0
    any_size: bool = False  # it is in base 2, and rows of large logits are not redone
    sink: bool = False
    repair: str = ""  # `Attention.repair`
    muted: bool = False
    zero_if_empty: bool = False
    split: bool = False
    dropout: int = 0  # the threshold of a weight's hash
    dropout_scale: float = 1.0
    overhangs_rows: bool = True
    exact: bool = False  # a backward launch that serves only the repaired rows
    large: bool = False  # or only those of large logits
    constant_slope: bool = False  # whether d logit / d score is just `slope`
    slope: float = 1.0
    singular: bool = False  # the logit or its slope may be infinite or NaN on the zeros that pad a tile
    fused: bool = False  # the dk and dv kernel also adds to dq
    tma_add: bool = False
    one_loop: bool = False  # over full and edge tiles alike, with a branch
    zero_sum: bool = True  # the gradients of a row's logits add up to 0
    unit: int = 1  # elements that divide every stride but the channels'
    varlen: bool = False
    query_offsets: int = 0  # their positions among the captured tensors
    key_offsets: int = 0
    cached: bool = False
    together: bool = False  # a tile lies in neighbouring slots of one page
    first: bool = False  # which ends of the cache are given
    stop: bool = False
    source: str = ""  # the argument that gives its pages
    checks: bool = False  # the grid ends in the programs of `checks.py`
    stages: int = 0  # of a Gluon kernel: buffers for the tiles that stream by
    buffers: int = 0  # and for the tile that a program holds
    registers: int = 0  # of a consumer's thread
    spare: int = 0  # of a producer's
    slab: int = 0  # the rows of a tile whose scores its backward holds at once
    to_keys: bool = True  # which gradients that sums. Those of wide heads take a launch each
    to_values: bool = True

    def __post_init__(self) -> None:
        if not triton.knobs.runtime.interpret:  # the compiler takes a bare attribute for a run-time value
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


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
    at: tl.tuple = (rows % queries if C.row_axes else rows,)
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        if (C.row_axes >> axis) & 1:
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
        if not (C.row_axes >> axis) & 1:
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
    if C.varlen:  # the heads of a sequence run together, since they share its pages
        item, rest = tl.program_id(0) % items, tl.program_id(0) // items
        split, tile = rest % splits, rest // splits
    else:
        row_tiles = tl.cdiv(rows, C.block_q)
        tile, rest = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles
        split, item = rest % splits, rest // splits
    return item, tile, split


@triton.jit
def row_bounds(at: tl.tuple, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr) -> Bounds:
    """They are shaped like the rows."""
    keys = env.keys
    start = at[len(at) - 1] * 0
    stop = start + keys
    if C.lower:
        start += tl.minimum(tl.maximum(PROGRAM("lower", 0, at, 0, env, False), 0), keys).to(tl.int32)
    if C.upper:
        stop = (tl.minimum(tl.maximum(PROGRAM("upper", 0, at, 0, env, False), -1), stop - 1) + 1).to(tl.int32)
    return Bounds(start, stop)


@triton.jit
def in_band(first: tl.tensor, column: tl.tensor, bounds: Bounds, env: Env, C: tl.constexpr) -> tl.tensor:
    """Which of the keys `first + column` are in bounds. Comparing columns, which are constants, saves registers."""
    seen = column < (bounds.stop if C.upper else env.keys) - first if C.upper or C.overhangs else True
    return seen & (column >= bounds.start - first) if C.lower else seen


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
    seen = in_band(first, column, bounds, env, C) if C.lower or C.upper or C.overhangs else True
    if C.keep:
        seen = seen & PROGRAM("keep", 0, at, first + column, env, C.overhangs)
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
    if C.upper:
        start = tl.minimum(tl.maximum(key - PROGRAM("upper", 0, at, 0, env, False), 0), queries).to(tl.int32)
    if C.lower:
        stop = tl.minimum(tl.maximum(key - PROGRAM("lower", 0, at, 0, env, False) + 1, 0), queries).to(tl.int32)
    return Bounds(start, stop)
