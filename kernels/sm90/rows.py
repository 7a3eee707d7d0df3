"""The online softmax of a warpgroup's 64 rows.

A row's sum of weights is kept in 8 parts, two in each of its threads, and is added up at the end.

Any number near a row's best logit serves as its `row_max`. A *lazy* pass keeps that of the earlier tiles, and looks for
the best logit only if the weights come out large. That spares most tiles the maximum and the rescaling.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.bits import bit_of
from attnfuse.kernels.dropout import dropped
from attnfuse.kernels.sm90.pipes import across, down, product_layout
from attnfuse.kernels.softmax import factor_at, factor_of, lowest_max, weigh, weight
from attnfuse.kernels.summary import Walk, step_of
from attnfuse.kernels.tiles import Band, Bounds, in_band

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
HEAVY = tl.constexpr(256.0)  # a part of one tile's sum of weights. From here on, a lazy row's maximum is raised


class Logits(NamedTuple):
    tile: tl.tensor
    factor: tl.tensor  # which they still lack
    first_key: tl.tensor


class RowWork(NamedTuple):
    """What stays the same for all the key tiles of these rows."""

    at: tl.tuple
    row_id: tl.tensor
    bounds: Bounds
    env: Env


@triton.jit
def narrow_rows() -> tl.tensor:
    """The numbers under 64, as a column. In a wider layout, Triton would store each row's value once per register."""
    return down(64, product_layout(8))


@triton.jit
def narrow_columns() -> tl.tensor:
    return across(8, product_layout(8))


@triton.jit
def narrowed(x: tl.tensor) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(8)))


@triton.jit
def begin_rows(C: tl.constexpr) -> tl.tuple:
    """The best logit, and the parts of the sum."""
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(C.tile.block_kv))
    row_max = gl.full([64], lowest_max(C.pass_.base2, C.mask.repair), tl.float32, ROWS)
    return row_max, gl.zeros([64, 8], tl.float32, product_layout(8))


@triton.jit
def note_on(walk: Walk, place: tl.tensor, band: Band, C: tl.constexpr) -> tl.tensor:
    """Four times a tile's number, plus 2 if the band cuts it, plus 1 unless the program's `plain` part serves."""
    tile, edge, clear = step_of(walk, place, C.mask.keep)
    cut = (tile < band.first_full) | (tile >= band.last_full)
    return 4 * tile + 2 * cut.to(tl.int32) + (edge & (clear == 0))


@triton.jit
def no_words() -> tl.tensor:
    return gl.zeros([64, 8], tl.int32, product_layout(8))


@triton.jit
def unpacked(words: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """So many columns of a mask, from what `load_words` gave."""
    for doubled in tl.static_range(4):
        if 8 << doubled < COUNT:
            words = tl.join(words, words).permute(0, 2, 1).reshape(64, 16 << doubled)
    words = gl.convert_layout(words, product_layout(COUNT), assert_trivial=True)
    return words & (1 << bit_of(FIRST + across(COUNT, product_layout(COUNT)))) != 0


@triton.jit
def _two_rows(x: tl.tensor) -> tl.tuple:
    """Those of a thread, each with its keys in groups of 16."""
    return x.reshape(4, 2, 8, x.shape[1] // 16, 16).permute(0, 2, 3, 4, 1).split()


@triton.jit
def best_of(logits: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Each row's maximum. Two stages give a thread several short chains of instructions in place of one long one.

    One chain of a thread's second row starts from a -inf that waits for the first row. So ptxas begins the first row's
    exponentials meanwhile, where it would else find both maxima first: 7% of the time with heads of 64.
    """
    upper, lower = _two_rows(logits)
    first = tl.max(tl.max(upper, 2), 2)
    if _COMPILED:
        late = tl.inline_asm_elementwise("min.f32 $0, $1, 0fFF800000;", "=f,f", [first], tl.float32, True, 1)
        starts = _two_rows(tl.broadcast((column < 8) & (column % 2 == 0), logits)[0])[1]
        lower = tl.where(starts, tl.maximum(lower, late[:, :, None][:, :, None]), lower)
    return tl.join(first, tl.max(tl.max(lower, 2), 2)).permute(0, 2, 1).reshape(64)


@triton.jit
def logits_of(
    score: tl.tensor,
    note: tl.tensor,
    work: RowWork,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
    slot: tl.tensor = None,
    words: tl.tensor = None,
    bias: tl.tensor = None,
) -> Logits:
    """For a tile with this `note_on` it. If its `slot` is not negative, the `words` have its mask."""
    at, env = work.at, work.env
    if bias is not None:
        env = Env(env.tensors, env.numbers, env.keys, env.queries, bias)
    first = tl.multiple_of((note >> 2) * C.tile.block_kv, C.tile.block_kv)
    column = across(C.tile.block_kv, product_layout(C.tile.block_kv))
    BAND: tl.constexpr = C.mask.lower or C.mask.upper or C.mask.overhangs
    if (BAND or C.mask.keep) and (note & 1) != 0:
        logits = PROGRAM("shown", score, at, first + column, env, C.mask.overhangs).to(tl.float32)
        if C.mask.bits and slot >= 0:
            logits = tl.where(unpacked(words, 0, C.tile.block_kv), logits, float("-inf"))
        elif C.mask.keep:
            logits = tl.where(PROGRAM("keep", 0, at, first + column, env, C.mask.overhangs), logits, float("-inf"))
    else:
        logits = PROGRAM("plain", score, at, first + column, env, False).to(tl.float32)
    if BAND and (note & 2) != 0:
        # A thread's own part, then constants. Whole columns would be kept in registers throughout the loop.
        logits = tl.where(in_band(first + (column & 6), column & -7, work.bounds, env, C), logits, float("-inf"))
    factor = tl.where((note & 1) != 0, factor_of("shown", env, PROGRAM), factor_of("plain", env, PROGRAM))
    return Logits(logits, factor, first)


@triton.jit
def parts_of(weights: tl.tensor, C: tl.constexpr) -> tl.tensor:
    parts = tl.sum(weights.reshape(64, C.tile.block_kv // 8, 8), 1)
    return gl.convert_layout(parts, product_layout(8), assert_trivial=True)


@triton.jit
def _summed(weights: tl.tensor, logits: Logits, work: RowWork, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The weights that meet v, and the parts of the sum of all."""
    parts = parts_of(weights, C)
    if C.pass_.dropout:
        column = across(C.tile.block_kv, product_layout(C.tile.block_kv))
        weights = dropped(weights, work.row_id, logits.first_key, column, work.env, PROGRAM)
    return weights, parts


@triton.jit
def weights_of(logits: Logits, row_max: tl.tensor, C: tl.constexpr) -> tl.tuple:
    SCORES: tl.constexpr = product_layout(C.tile.block_kv)
    best = best_of(logits.tile, across(C.tile.block_kv, SCORES))
    best = gl.convert_layout(best, gl.SliceLayout(1, SCORES), assert_trivial=True)
    return weigh(row_max, logits.tile, best, logits.factor, C)


@triton.jit
def soften(logits: Logits, row_max: tl.tensor, work: RowWork, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Weights, the parts of their sum, `rescale` and the new `row_max`."""
    weights, rescale, row_max = weights_of(logits, row_max, C)
    weights, parts = _summed(weights, logits, work, PROGRAM, C)
    return weights, parts, rescale, row_max


@triton.jit
def guess(logits: Logits, row_max: tl.tensor, work: RowWork, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Weights and the parts of their sum, by the `row_max` of earlier tiles. They stand unless a part is `HEAVY`."""
    factor = factor_at(row_max, logits.factor)[:, None] if C.pass_.any_size else logits.factor
    return _summed(tl.exp2(tl.fma(logits.tile, factor, -1.0 * row_max[:, None])), logits, work, PROGRAM, C)


@triton.jit
def correct(
    logits: Logits, parts: tl.tensor, row_max: tl.tensor, work: RowWork, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """As `soften`, after a `guess`. Rows that were guessed well stay as they are, so none depends on its neighbours."""
    heavy = gl.convert_layout(tl.max(parts, 1), gl.SliceLayout(1, product_layout(C.tile.block_kv))) >= HEAVY
    new_max = tl.where(heavy, weights_of(logits, row_max, C)[2], row_max)
    weights, parts = guess(logits, new_max, work, PROGRAM, C)
    return weights, parts, weight(row_max, new_max, C), new_max


@triton.jit
def warp_reaches(parts: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Whether any of this warp's does. No barrier may depend on it, as the other warps have answers of their own.

    Triton makes a scalar of a tensor only through shared memory, so this passes from one to the other as a carry.
    """
    if _COMPILED:
        tl.inline_asm_elementwise(
            "{ .reg .f32 most; .reg .u32 over; max.f32 most, $4, $5; max.f32 most, most, $6; max.f32 most, most, $7;"
            " set.ge.u32.f32 over, most, $8; add.cc.u32 over, over, over; }",
            "=r,=r,=r,=r,f,f,f,f,f,f,f,f",
            [parts, tl.cast(LIMIT, tl.float32)],
            tl.int32,
            False,
            4,
        )
        vote = tl.inline_asm_elementwise(
            "{ .reg .pred over; addc.u32 $0, 0, 0; setp.ne.u32 over, $0, 0; vote.sync.ballot.b32 $0, over, -1; }",
            "=r",
            [],
            tl.int32,
            False,
            1,
        )
    else:
        vote = tl.max((parts >= LIMIT).to(tl.int32))
    return vote != 0


@triton.jit
def rescaled(sums: tl.tuple, by: tl.tensor) -> tl.tuple:
    """Each row by its own factor."""
    found: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        found += (
            sums[piece] * gl.convert_layout(by, gl.SliceLayout(1, product_layout(sums[piece].shape[1])))[:, None],
        )
    return found
