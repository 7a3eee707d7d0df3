"""Prepares the operands of products in 8 bits, as `ir/quantise.py` says. Of operands in e4m3, only v is touched.

Such a product takes v only with its keys innermost. So v is written in *blocks*, each a transposed tile of keys,
which a varlen batch numbers as `sequences.py` numbers its tiles. Among each 16 keys of a block, the order is that in
which the threads hold their weights.

A block's *scales* are two rows of fp32: k's scale, and the power of two that is v's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.ir import quantise
from attnfuse.kernels.arguments import Env, Extent, Layout
from attnfuse.kernels.sequences import Sequence, clamp, item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.tiles import item_offset, locate

_ROTATED, _POWERS, _SIGNS = map(tl.constexpr, (quantise.ROTATED, quantise.POWERS, quantise.SIGNS))
_LOWEST, _HIGHEST, _VALUE_LIFT = map(tl.constexpr, (*quantise.UNSCALED, quantise.VALUE_LIFT))
_AT_ONCE = tl.constexpr(64)  # rows of q or k. A program takes several times as many, with one matrix
_SEARCHED = tl.constexpr(1024)  # keys at a time, for the pivot
_LEAST, _INF = tl.constexpr(quantise.LEAST), tl.constexpr(float("inf"))
_WHOLE = tl.constexpr(1.5 * 2.0**23)  # adding it leaves a number's nearest integer in the last bits


class Piece(NamedTuple):
    """Of an operand. Its rows are whole lines of 16 bytes."""

    given: tl.tensor
    written: tl.tensor


class Block(NamedTuple):
    number: tl.tensor
    at: tl.tuple
    sequence: Sequence
    first: tl.tensor  # of its keys, among those of all sequences
    length: tl.tensor  # of the sequence, from there on
    scales: tl.tensor


class QuantiseStrides(NamedTuple):
    """A `Piece` of strides for each piece."""

    q: tuple
    k: tuple
    v: tuple
    scales: tuple


@triton.jit
def _rows(
    X: tl.tensor, strides: tl.tuple, at: tl.tuple, row: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    LINE: tl.constexpr = 128 // X.dtype.element_ty.primitive_bitwidth
    lines = item_offset(at, strides, C) // LINE + row.to(tl.int64) * (strides[len(strides) - 2] // LINE)
    return X + lines * LINE + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _read(
    X: tl.tensor,
    strides: tl.tuple,
    at: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    return tl.load(_rows(X, strides, at, row, WIDTH, C), inside & (tl.arange(0, WIDTH)[None, :] < CHANNELS), 0)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x.to(tl.float32)) < _INF, x.to(tl.float32), 0.0)


@triton.jit
def _pivot(at: tl.tuple, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    """Its number, or the count of keys if no row sees any."""
    start = tl.cast(0, tl.int32)
    found = start + env.keys
    while (start < env.keys) & (found == env.keys):
        key = start + tl.arange(0, _SEARCHED)[None, :]
        found = tl.min(tl.where((key < env.keys) & PROGRAM("pivot", 0, at, key, env, True), key, env.keys))
        start += _SEARCHED
    return found + tl.zeros([1, 1], tl.int32)


@triton.jit
def _sign(bits: tl.tensor) -> tl.tensor:
    """Minus 1 to the power of how many of up to four are set."""
    return tl.where(0x6996 >> bits & 1 != 0, -1.0, 1.0)


@triton.jit
def _rotated(x: tl.tensor) -> tl.tensor:
    """The matrix is the Kronecker product of two small ones, which takes far fewer instructions than its formula."""
    SIDE: tl.constexpr = min(x.shape[1], _ROTATED)
    high, low = tl.arange(0, SIDE // 16), tl.arange(0, 16)
    channel = (16 * high[:, None] + low[None, :]).to(tl.uint32)
    outer, inner = _sign(high[:, None] & high[None, :]), _sign(low[:, None] & low[None, :])
    own = _sign((channel * channel * _SIGNS >> 31).to(tl.int32))[:, :, None] * inner[None, :, :]
    matrix = (own.to(x.dtype)[:, :, None, :] * outer.to(x.dtype)[:, None, :, None]).reshape(SIDE, SIDE)
    return tl.dot(x.reshape(x.shape[0] * x.shape[1] // SIDE, SIDE), matrix).reshape(x.shape) * SIDE**-0.5


@triton.jit
def _write_int8(
    tiles: tl.tuple,
    pieces: tl.tuple,
    strides: tl.tuple,
    at: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Gives each row's scale, which is NaN unless the row is finite."""
    step = tl.full(row.shape, 127 * _LEAST, tl.float32)
    for piece in tl.static_range(len(tiles)):
        size = tl.abs(tiles[piece])
        step = tl.maximum(step, tl.max(tl.where(size < _INF, size, _INF), 1)[:, None])
    step = tl.where(step < _INF, step / 127, float("nan"))
    for piece in tl.static_range(len(tiles)):
        rounded = (tiles[piece] * (1 / step) + _WHOLE).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(_rows(pieces[piece].written, strides[piece].written, at, row, rounded.shape[1], C), rounded, inside)
    return step


@triton.constexpr_function
def _either(piece: int, first: int, second: int) -> int:
    return second if piece else first


@triton.constexpr_function
def _held(piece: int, first: int, second: int) -> int:
    """The twin of `quantise.held`, which Triton cannot call."""
    return max(1 << ((second if piece else first) - 1).bit_length(), 32)


@triton.jit
def _read_piece(
    pieces: tl.tuple,
    strides: tl.tuple,
    PIECE: tl.constexpr,
    at: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Of q or of k."""
    CHANNELS: tl.constexpr = _either(PIECE, C.tile.channels, C.tile.second)
    WIDTH: tl.constexpr = _held(PIECE, C.tile.channels, C.tile.second)
    return _read(pieces[PIECE].given, strides[PIECE].given, at, row, inside, CHANNELS, WIDTH, C)


@triton.jit
def _centres(
    k: tl.tuple,
    strides: tl.tuple,
    at: tl.tuple,
    sequence: Sequence,
    tensors: tl.tuple,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The pieces of the pivot key, or zeros if there is none."""
    pivot = tl.zeros([1, 1], tl.int32) + sequence.keys
    if C.mask.pivot:
        pivot = _pivot(at, Env(tensors, numbers, sequence.keys, sequence.queries), PROGRAM)
    found: tl.tuple = ()
    for piece in tl.static_range(len(k)):
        found += (_finite(_read_piece(k, strides, piece, at, sequence.first_key + pivot, pivot < sequence.keys, C)),)
    return found


@triton.jit
def attnfuse_quantise_queries(
    q: tl.tuple,
    k: tl.tuple,
    Scales: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: QuantiseStrides,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`Scales` gets each row's scale, and its product with the pivot, which is NaN unless the row is finite."""
    tiles = tile_count(extent.rows, layout, C.tile.block_q, C)
    item = tl.program_id(0) // tiles
    sequence, tile, needed = sequence_of(tl.program_id(0) % tiles, tensors, extent, layout, False, C)
    at = locate(item_in(item, sequence, extent.shape, C), tl.cast(0, tl.int32), extent.shape, extent.queries, C)
    centres = _centres(k, strides.k, at, sequence, tensors, numbers, PROGRAM, C)
    of_q, start = strides.q, tile * C.tile.block_q
    for first in tl.range(start, tl.minimum(start + C.tile.block_q, tl.where(needed, sequence.queries, 0)), _AT_ONCE):
        row = first + tl.arange(0, _AT_ONCE)[:, None]
        inside, token = row < sequence.queries, sequence.first_query + row
        shift = tl.zeros(row.shape, tl.float32)
        rotated: tl.tuple = ()
        for piece in tl.static_range(len(q)):
            x = _read_piece(q, of_q, piece, at, token, inside, C)
            rotated += (_rotated(x),)
            if C.mask.pivot:
                shift += tl.sum(x.to(tl.float32) * centres[piece], 1)[:, None]
        Own = Scales + 2 * row_id_of(item, row, sequence, extent.queries, extent.rows, C)
        step = _write_int8(rotated, q, of_q, at, token, inside, C)
        tl.store(Own, tl.where(step == step, step, 1.0), inside)
        tl.store(Own + 1, tl.where(step == step, shift, step), inside)


@triton.jit
def _keys_of(BYTE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """The keys that take this byte of each word of a block's line."""
    word = tl.arange(0, KEYS // 4)[:, None]
    return word // 4 * 16 + word % 4 * 2 + (BYTE // 2 * 8 + BYTE % 2)


@triton.jit
def _read_values(
    v: tl.tuple, strides: tl.tuple, at: tl.tuple, first: tl.tensor, length: tl.tensor, place: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    values: tl.tuple = ()
    for piece in tl.static_range(len(v)):
        values += (
            _read(
                v[piece].given,
                strides[piece].given,
                at,
                first + place,
                place < length,
                _either(piece, C.tile.value_channels, C.tile.value_second),
                _held(piece, C.tile.value_channels, C.tile.value_second),
                C,
            ),
        )
    return values


@triton.jit
def _in_e4m3(values: tl.tuple, Powers: tl.tensor) -> tl.tuple:
    """The bytes of each piece. Each token's power of two is stored. An inf becomes NaN, and not the largest number."""
    largest = tl.zeros(Powers.shape, tl.float32)
    for piece in tl.static_range(len(values)):
        largest = tl.maximum(largest, tl.max(tl.abs(_finite(values[piece])), 1)[:, None])
    exponent = (largest.to(tl.int32, bitcast=True) >> 23) - 127
    power = tl.where(largest == 0, 0, clamp(exponent - clamp(exponent, _LOWEST, _HIGHEST), -_POWERS, _POWERS))
    tl.store(Powers, power.to(tl.float32))
    inverse = (127 - power + _VALUE_LIFT << 23).to(tl.float32, bitcast=True)
    found: tl.tuple = ()
    for piece in tl.static_range(len(values)):
        x = values[piece].to(tl.float32)
        found += ((x * inverse + x * 0.0).to(tl.float8e4nv).to(tl.uint8, bitcast=True),)
    return found


@triton.jit
def _own_block(
    Scales: tl.tensor, strides: tl.tuple, tensors: tl.tuple, extent: Extent, layout: Layout, C: tl.constexpr
) -> Block:
    """The one that this program writes. The group's axes are row axes."""
    KEYS: tl.constexpr = C.tile.block_kv
    blocks = tile_count(extent.keys, layout, KEYS, C)
    item, number = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sequence, tile, needed = sequence_of(number, tensors, extent, layout, True, C)
    at = locate(item_in(item, sequence, extent.shape, C), tl.cast(0, tl.int32), extent.shape, extent.queries, C)
    scales = Scales + item_offset(at, strides, C) + 2 * KEYS * number.to(tl.int64) if C.tile.quantised else 0
    first, length = sequence.first_key + tile * KEYS, tl.where(needed, sequence.keys - tile * KEYS, 0)
    return Block(number, at, sequence, first, length, scales)


@triton.jit
def attnfuse_quantise_keys(
    k: tl.tuple,
    Scales: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: QuantiseStrides,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    own, of_k = _own_block(Scales, strides.scales, tensors, extent, layout, C), strides.k
    centres = _centres(k, of_k, own.at, own.sequence, tensors, numbers, PROGRAM, C)
    for first in tl.range(0, C.tile.block_kv, _AT_ONCE):
        place = first + tl.arange(0, _AT_ONCE)[:, None]
        rotated: tl.tuple = ()
        for piece in tl.static_range(len(k)):
            x = _read_piece(k, of_k, piece, own.at, own.first + place, place < own.length, C)
            if C.mask.pivot:  # a difference of halves cannot overflow
                x = (0.5 * x.to(tl.float32) - 0.5 * centres[piece]).to(x.dtype)
            rotated += (_rotated(x) * (2.0 if C.mask.pivot else 1.0),)
        tl.store(own.scales + place, _write_int8(rotated, k, of_k, own.at, own.first + place, place < own.length, C))


@triton.jit
def attnfuse_value_blocks(
    v: tl.tuple,
    Scales: tl.tensor,
    tensors: tl.tuple,
    strides: QuantiseStrides,
    extent: Extent,
    layout: Layout,
    C: tl.constexpr,
) -> None:
    """A block has zeros past the last key."""
    KEYS: tl.constexpr = C.tile.block_kv
    own = _own_block(Scales, strides.scales, tensors, extent, layout, C)
    fours: tl.tuple = ()
    for byte in tl.static_range(4):
        fours += (_read_values(v, strides.v, own.at, own.first, own.length, _keys_of(byte, KEYS), C),)
    if C.tile.quantised:
        rounded: tl.tuple = ()
        for byte in tl.static_range(4):
            rounded += (_in_e4m3(fours[byte], own.scales + KEYS + _keys_of(byte, KEYS)),)
        fours = rounded
    for piece in tl.static_range(len(v)):  # whole words are much quicker to transpose than bytes
        words = fours[0][piece].to(tl.uint32)
        for byte in tl.static_range(1, 4):
            words |= fours[byte][piece].to(tl.uint32) << 8 * byte
        Words = v[piece].written.to(tl.pointer_type(tl.uint32))
        channel = own.number.to(tl.int64) * words.shape[1] + tl.arange(0, words.shape[1])[:, None]
        line = item_offset(own.at, strides.v[piece].written, C) // KEYS + channel
        tl.store(Words + line * (KEYS // 4) + tl.arange(0, KEYS // 4)[None, :], words.T)
