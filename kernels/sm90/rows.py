"""The online softmax of a warpgroup's 64 rows.

A row's sum of weights is kept in 8 parts, two in each of its threads, and is added up at the end.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.bits import bit_of
from attnfuse.kernels.dropout import dropped
from attnfuse.kernels.sm90.pipes import across, down, product_layout
from attnfuse.kernels.softmax import factor_of, lowest_max, weigh
from attnfuse.kernels.summary import Walk, step_of
from attnfuse.kernels.tiles import Band, Bounds, in_band

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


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
def soften(
    score: tl.tensor,
    note: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    work: RowWork,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
    slot: tl.tensor = None,
    words: tl.tensor = None,
) -> tl.tuple:
    """Weights, `rescale`, and the new `row_max` and `row_sum`, for a tile with this `note_on` it.

    If its `slot` is not negative, the `words` have its mask.
    """
    at, env = work.at, work.env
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
        logits = tl.where(in_band(first, column, work.bounds, env, C), logits, float("-inf"))
    best = gl.convert_layout(
        best_of(logits, column), gl.SliceLayout(1, product_layout(C.tile.block_kv)), assert_trivial=True
    )
    factor = tl.where((note & 1) != 0, factor_of("shown", env, PROGRAM), factor_of("plain", env, PROGRAM))
    weights, rescale, row_max = weigh(row_max, logits, best, factor, C)
    parts = gl.convert_layout(
        tl.sum(weights.reshape(64, C.tile.block_kv // 8, 8), 1), product_layout(8), assert_trivial=True
    )
    row_sum = row_sum * narrowed(rescale)[:, None] + parts
    if C.pass_.dropout:
        weights = dropped(weights, work.row_id, first + column, env, PROGRAM)
    return weights, rescale, row_max, row_sum
