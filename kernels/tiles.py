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
def load_keys(
    source: tl.tuple,
    first: tl.tensor,
    keys: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """A tile of k or v, zero past the keys and the channels. `source` is (tensor, item offset, strides)."""
    base, offset, strides = source
    if C.tma:
        tile = base.load([offset.to(tl.int32), first, 0]).reshape(C.block_kv, WIDTH)
    else:
        key = tl.arange(0, C.block_kv)[:, None]
        channel = tl.arange(0, WIDTH)[None, :]
        within = key.to(tl.int64) * strides[len(strides) - 2] + channel.to(tl.int64) * strides[len(strides) - 1]
        pointers = base + (offset + tl.cast(first, tl.int64) * strides[len(strides) - 2]) + within
        if EDGE:
            tile = tl.load(pointers, (first + key < keys) & (channel < CHANNELS), 0.0)
        elif CHANNELS < WIDTH:
            tile = tl.load(pointers, channel < CHANNELS, 0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def row_bounds(at: tl.tuple, env: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Columns `start` and `stop`: a row sees no key outside [start, stop)."""
    keys = env[2]
    start = tl.zeros([C.block_q, 1], tl.int32)
    stop = start + keys
    if C.lower:
        start += tl.minimum(tl.maximum(PROGRAM("lower", 0, at, 0, env, False), 0), keys).to(tl.int32)
    if C.upper:
        stop = (tl.minimum(tl.maximum(PROGRAM("upper", 0, at, 0, env, False), -1), stop - 1) + 1).to(tl.int32)
    return start, stop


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
