"""Where a tile lies: which rows it holds, which key tiles they visit, and how operands are read and written.

A program serves one *item*, a point on the batch axes, and `block_q` of its rows. A row is a query, or, where batch
axes are *packed*, a query and a point on those axes. Strides come as one tuple: batch axes, sequence, channels.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Static:
    """What a kernel is compiled for. The kernels call it `C`."""

    block_q: int
    block_kv: int
    packed: int = 0  # bit a is set if batch axis a is packed into the rows
    lower: bool = False  # which parts of the mask exist
    upper: bool = False
    keep: bool = False
    ragged: bool = True  # whether the last key tile may run past the keys
    channels: int = 0
    value_channels: int = 0
    width: int = 0  # the channels, padded
    value_width: int = 0
    tma: bool = False
    precision: str = "ieee"
    base2: bool = False  # whether the running maximum is kept in base 2, with the scales below folded in
    shown_scale: float = 1.0
    plain_scale: float = 1.0
    sink: bool = False
    dead: str = "nan"
    zero_if_empty: bool = False
    split: bool = False
    dropout: int = 0  # the threshold of a weight's hash
    dropout_scale: float = 1.0
    ragged_rows: bool = True
    exact: bool = False  # a backward launch that serves only the repaired rows
    constant_slope: bool = False  # whether d logit / d score is just `slope`
    slope: float = 1.0
    fused: bool = False  # the dk and dv kernel also adds to dq
    tma_add: bool = False
    one_loop: bool = False  # over full and edge tiles alike, with a branch

    def __post_init__(self) -> None:
        if not triton.knobs.runtime.interpret:  # the compiler takes a bare attribute for a run-time value
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@triton.jit
def locate(item: tl.tensor, rows: tl.tensor, shape: tl.tuple, queries: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The batch indices and the query index of a column of rows."""
    group = rows // queries
    at: tl.tuple = (rows % queries if C.packed else rows,)
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        if (C.packed >> axis) & 1:
            at = (group % shape[axis],) + at  # noqa: RUF005 (Triton cannot unpack)
            group = group // shape[axis]
        else:
            at = (item % shape[axis],) + at  # noqa: RUF005
            item = item // shape[axis]
    return at


@triton.jit
def item_offset(at: tl.tuple, strides: tl.tuple, C: tl.constexpr) -> tl.tensor:
    offset = tl.full([], 0, tl.int64)
    for axis in tl.static_range(len(at) - 1):
        if not (C.packed >> axis) & 1:
            offset += at[axis].to(tl.int64) * strides[axis]
    return offset


@triton.jit
def row_pointers(base: tl.tensor, at: tl.tuple, strides: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    for axis in tl.static_range(len(at)):
        base = base + at[axis].to(tl.int64) * strides[axis]
    return base + tl.arange(0, WIDTH)[None, :].to(tl.int64) * strides[len(strides) - 1]


@triton.jit
def load_rows(
    Q: tl.tensor, at: tl.tuple, strides: tl.tuple, first: tl.tensor, CHANNELS: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    if C.tma:
        tile = Q.load([item_offset(at, strides, C).to(tl.int32), first, 0]).reshape(C.block_q, C.width)
    else:
        tile = tl.load(row_pointers(Q, at, strides, C.width), tl.arange(0, C.width)[None, :] < CHANNELS, 0.0)
    return tile


@triton.jit
def store_rows(
    Out: tl.tensor, at: tl.tuple, strides: tl.tuple, tile: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> None:
    wanted = wanted & (tl.arange(0, C.value_width)[None, :] < C.value_channels)
    tl.store(row_pointers(Out, at, strides, C.value_width), tile.to(Out.dtype.element_ty), wanted)


@triton.jit
def tile_pointers(
    source: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The pointers of a tile, and which lie inside the operand. `source` is (tensor, item offset, strides)."""
    base, offset, strides = source
    place = tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    within = place.to(tl.int64) * strides[len(strides) - 2] + channel.to(tl.int64) * strides[len(strides) - 1]
    pointers = base + (offset + tl.cast(first, tl.int64) * strides[len(strides) - 2]) + within
    return pointers, (first + place < length) & (channel < CHANNELS)


@triton.jit
def load_tile(
    source: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Zero past the length and the channels."""
    if C.tma:
        tile = source[0].load([source[1].to(tl.int32), first, 0]).reshape(BLOCK, WIDTH)
    else:
        pointers, inside = tile_pointers(source, first, length, BLOCK, CHANNELS, WIDTH)
        if RAGGED:
            tile = tl.load(pointers, inside, 0.0)
        elif CHANNELS < WIDTH:
            tile = tl.load(pointers, tl.arange(0, WIDTH)[None, :] < CHANNELS, 0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(
    target: tl.tuple,
    first: tl.tensor,
    length: tl.tensor,
    tile: tl.tensor,
    DTYPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """An exact pass adds to what is there."""
    if C.tma:
        target[0].store([target[1].to(tl.int32), first, 0], tile.to(DTYPE).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, inside = tile_pointers(target, first, length, tile.shape[0], CHANNELS, tile.shape[1])
        if C.exact:
            tile += tl.load(pointers, inside, 0.0).to(tl.float32)
        tl.store(pointers, tile.to(DTYPE), inside)


@triton.jit
def schedule(items: tl.tensor, tiles: tl.tensor, section: tl.tensor) -> tl.tuple:
    """This program's item and tile. Items run in sections that fit in L2, tile by tile, so slow tiles can go first."""
    first_item = tl.program_id(0) // (section * tiles) * section
    place = tl.program_id(0) % (section * tiles)
    members = tl.minimum(section, items - first_item)
    return first_item + place % members, place // members


@triton.jit
def row_bounds(at: tl.tuple, env: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """`start` and `stop`, shaped like the rows: a row sees no key outside [start, stop)."""
    keys = env[2]
    start = tl.zeros_like(at[len(at) - 1])
    stop = start + keys
    if C.lower:
        start += tl.minimum(tl.maximum(PROGRAM("lower", 0, at, 0, env, False), 0), keys).to(tl.int32)
    if C.upper:
        stop = (tl.minimum(tl.maximum(PROGRAM("upper", 0, at, 0, env, False), -1), stop - 1) + 1).to(tl.int32)
    return start, stop


@triton.jit
def hide(
    tile: tl.tensor,
    FILL: tl.constexpr,
    at: tl.tuple,
    first: tl.tensor,
    column: tl.tensor,
    bounds: tl.tuple,
    env: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Fills the hidden among the keys `first + column`. Comparing columns, which are constants, saves registers."""
    seen = column < (bounds[1] if C.upper else env[2]) - first if C.upper or C.ragged else True
    if C.lower:
        seen = seen & (column >= bounds[0] - first)
    if C.keep:
        seen = seen & PROGRAM("keep", 0, at, first + column, env, C.ragged)
    return tl.where(seen, tile, FILL)


@triton.jit
def band_tiles(bounds: tl.tuple, keys: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Key tiles [first, last) meet the band, and [first_full, last_full) lie inside it for every row."""
    start, stop = bounds
    first = tl.full([], 0, tl.int32)
    first_full = first
    last = first + (keys + C.block_kv - 1) // C.block_kv
    last_full = first + keys // C.block_kv
    if C.upper:
        last = (tl.max(stop) + C.block_kv - 1) // C.block_kv
        last_full = tl.min(stop) // C.block_kv
    if C.lower:
        first = tl.minimum(tl.min(start) // C.block_kv, last)
        first_full = tl.minimum((tl.max(start) + C.block_kv - 1) // C.block_kv, last)
        last_full = tl.maximum(last_full, first_full)
    return first, first_full, last_full, last
