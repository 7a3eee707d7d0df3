"""A step of the Gluon forward where both products take 8 bits. `quantise.py` prepares its operands.

The tensor cores keep only 14 bits of a sum of such products. So each tile's weighted values start from zero, and are
added up in fp32. A row's `row_max` follows each tile's own best logit, down too, so that the weights of every tile
fill the range of e4m3.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.ir import quantise
from attnfuse.kernels.sm90.cache import KeyPlaces, Pieces
from attnfuse.kernels.sm90.codes import UNIT, as_factor, codes_of, packed, sum_of
from attnfuse.kernels.sm90.pipes import (
    Lane,
    fetch,
    new_numbers,
    product_layout,
    promise,
    read_note,
    slot_at,
    start_product,
    write_note,
    zeros,
)
from attnfuse.kernels.sm90.rows import Logits, narrowed, rescaled, warp_reaches
from attnfuse.kernels.softmax import gap
from attnfuse.kernels.tiles import item_offset

_DEEPEST = tl.constexpr(24.0)  # powers of two, by which `row_max` may lie under its peak. The sums then stay finite
_LARGE = tl.constexpr(4096.0)  # a logit in base 2, from which on the rounding of `row_max` could change a code
_OCTAVE, _BEST = tl.constexpr(8 * UNIT), tl.constexpr(quantise.BEST * UNIT)
_WEIGHT, _VALUE = tl.constexpr(2.0**-quantise.LIFT), tl.constexpr(2.0**-quantise.VALUE_LIFT)


class Boards(NamedTuple):
    """The scales of the key tiles. They have one place more than the ring has slots, as they are read after those."""

    keys: tl.tensor
    powers: tl.tensor  # of v
    raised: tl.tensor  # whether any of those is not 0


class Running(NamedTuple):
    """The softmax of 64 rows, after some tiles."""

    row_max: tl.tensor
    row_sum: tl.tensor  # in parts
    peak: tl.tensor  # of `row_max`
    lift: tl.tensor  # powers of two, by which the weights that meet v are smaller than those of `row_sum`


class Levelled(NamedTuple):
    """A tile of logits, whose codes are `tile * slope + start`."""

    tile: tl.tensor
    slope: tl.tensor
    start: tl.tensor
    row_max: tl.tensor
    lift: tl.tensor
    raised: tl.tensor  # whether v's powers have joined the tile
    parts: tl.tensor  # if so, those of the sum of the weights without them


@triton.jit
def no_rows(C: tl.constexpr) -> tl.tensor:
    """A zero for each row."""
    return gl.zeros([64], tl.float32, gl.SliceLayout(1, product_layout(C.tile.block_kv)))


@triton.jit
def as_rows(column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(column.reshape(64), gl.SliceLayout(1, product_layout(C.tile.block_kv)))


@triton.jit
def new_boards(C: tl.constexpr) -> Boards:
    PLACES: tl.constexpr = C.tile.stages + 1
    keys, powers = new_numbers(PLACES, C.tile.block_kv, tl.float32), new_numbers(PLACES, C.tile.block_kv, tl.float16)
    return Boards(keys, powers, new_numbers(PLACES, 1, tl.int32))


@triton.jit
def _block_of(places: KeyPlaces, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The number of the block that has the keys from `first` on."""
    return places.first_key // C.tile.block_kv + first // C.tile.block_kv + (places.at[0] + 1 if C.layout.varlen else 0)


@triton.jit
def fill_block(lane: Lane, slot: tl.tensor, v: Pieces, first: tl.tensor, places: KeyPlaces, C: tl.constexpr) -> None:
    block = _block_of(places, first, C)
    promise(lane, slot)
    for piece in tl.static_range(len(v.descriptors)):
        item = item_offset(places.at, v.steps[piece], C).to(tl.int32)
        fetch(lane, slot, piece, v.descriptors[piece], (item, block * lane.tiles[piece].shape[1], 0))


@triton.jit
def load_scales(All: tl.tensor, strides: tl.tuple, first: tl.tensor, places: KeyPlaces, C: tl.constexpr) -> tl.tuple:
    KEYS: tl.constexpr = C.tile.block_kv
    Block = All + (item_offset(places.at, strides, C) // KEYS + 2 * _block_of(places, first, C)) * KEYS
    key = gl.arange(0, KEYS, gl.BlockedLayout([KEYS // 32], [32], [1], [0]))
    return tl.load(Block + key), tl.load(Block + KEYS + key)


@triton.jit
def post_scales(boards: Boards, turn: tl.tensor, scales: tl.tuple) -> None:
    place = slot_at(boards.keys, turn)
    boards.keys.index(place).store(scales[0])
    boards.powers.index(place).store(scales[1].to(tl.float16))
    write_note(boards.raised, place, (tl.max((scales[1] != 0).to(tl.int32)),))


@triton.jit
def _of_keys(board: tl.tensor, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return board.index(slot_at(board, turn)).load(gl.SliceLayout(0, product_layout(C.tile.block_kv)))[None, :]


@triton.jit
def descaled(score: tl.tensor, boards: Boards, turn: tl.tensor, of_rows: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Where the logits are `linear`, a row's scale waits to join their factor, and its shift for `concluded`."""
    score = gl.convert_layout(score, product_layout(C.tile.block_kv), assert_trivial=True)
    if C.tile.quantised:
        score = score.to(tl.float32) * _of_keys(boards.keys, turn, C)
        if not C.tile.linear:
            score = score * of_rows[0][:, None] + of_rows[1][:, None]
    return score


@triton.jit
def _best_in(tile: tl.tensor) -> tl.tensor:
    """Each row's maximum. It takes two stages, which give a thread several short chains of instructions."""
    best = tl.max(tl.max(tile.reshape(64, tile.shape[1] // 16, 16), 1), 1)
    return gl.convert_layout(best, gl.SliceLayout(1, product_layout(tile.shape[1])), assert_trivial=True)


@triton.jit
def levelled(
    logits: Logits, before: Running, boards: Boards, turn: tl.tensor, of_rows: tl.tuple, C: tl.constexpr
) -> Levelled:
    """The first half of a tile's softmax.

    Most tiles take neither branch. A row that does not need one comes out of it with the same bits as without.
    """
    tile, best, base, lift = logits.tile, _best_in(logits.tile), no_rows(C), no_rows(C)
    factor = logits.factor * of_rows[0] if C.tile.linear else logits.factor + base
    own = best * factor
    size = tl.where(best > float("-inf"), tl.abs(own), 0.0)
    if warp_reaches(tl.broadcast(narrowed(size)[:, None], before.row_sum)[0], _LARGE):
        tile = gap(tile, tl.where(size >= _LARGE, best, 0.0)[:, None])
        base = tl.where(size >= _LARGE, own, 0.0)
    row_max = tl.maximum(own, before.peak - _DEEPEST)
    slope, start = (factor * _OCTAVE)[:, None], (gap(base, row_max) * _OCTAVE + _BEST)[:, None]
    raised, parts = False, zeros(8)
    if C.tile.quantised:
        raised = read_note(boards.raised, slot_at(boards.raised, turn), 1)[0] != 0
        if raised:  # v's power joins the logit, so what may underflow is a key's share of the result
            parts, octave = sum_of(codes_of(tl.fma(tile, slope, start))), 1 / factor
            tile += _of_keys(boards.powers, turn, C).to(tl.float32) * octave[:, None]
            lift = tl.ceil(gap(_best_in(tile), tl.where(size >= _LARGE, 0.0, best)) * factor)
            lift = tl.where(lift == lift, lift, 0.0)
            tile -= (lift * octave)[:, None]
    return Levelled(tile, slope, start, row_max, lift, raised, parts)


@triton.jit
def weighed(found: Levelled, before: Running, C: tl.constexpr) -> tl.tuple:
    """The second half: the weights, `packed`, the factor that rescales the earlier sums, and the new `Running`."""
    codes, rescale = codes_of(tl.fma(found.tile, found.slope, found.start)), tl.exp2(gap(before.row_max, found.row_max))
    row_sum = before.row_sum * narrowed(rescale)[:, None] + tl.where(found.raised, found.parts, sum_of(codes))
    if C.tile.quantised:
        rescale *= tl.exp2(before.lift - found.lift)
    return packed(codes), rescale, Running(found.row_max, row_sum, tl.maximum(before.peak, found.row_max), found.lift)


@triton.jit
def start_block(weights: tl.tensor, block: tl.tensor) -> tl.tensor:
    factor = as_factor(weights, block.shape[0])
    return start_product(factor, block.permute((1, 0)))


@triton.jit
def with_share(sums: tl.tensor, rescale: tl.tensor, share: tl.tensor) -> tl.tensor:
    share = gl.convert_layout(share, product_layout(share.shape[1]), assert_trivial=True)
    return rescaled((sums,), rescale)[0] + share


@triton.jit
def concluded(sums: tl.tuple, state: Running, shift: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The sums, `row_max` and `row_sum` as 16 bits would leave them. A `shift` of NaN spoils a row with a key."""
    row_max, row_sum = state.row_max, state.row_sum
    if C.tile.linear:
        row_max, row_sum = row_max + shift, tl.where(row_sum == 0, 0.0, row_sum + narrowed(shift * 0.0)[:, None])
    return rescaled(sums, tl.exp2(state.lift) * (_WEIGHT * _VALUE if C.tile.quantised else _WEIGHT)), row_max, row_sum
