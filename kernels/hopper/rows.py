"""The online softmax of a warpgroup's 64 rows.

A row's sum of weights is kept in 8 parts, two in each of its threads, and is added up at the end.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.dropout import kept
from attnfuse.kernels.hopper.pipes import across, down, product_layout
from attnfuse.kernels.softmax import LOG2E, weigh
from attnfuse.kernels.tiles import hide


@triton.jit
def narrow_rows() -> tl.tensor:
    """The numbers under 64, as a column. In a wider layout, Triton would store each row's value once per register."""
    return down(64, product_layout(8))


@triton.jit
def narrowed(x: tl.tensor) -> tl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, product_layout(8)))


@triton.jit
def begin_rows(C: tl.constexpr) -> tl.tuple:
    """The best logit, and the parts of the sum."""
    top = gl.full([64], float("-inf"), tl.float32, gl.SliceLayout(1, product_layout(C.block_kv)))
    return top, gl.zeros([64, 8], tl.float32, product_layout(8))


@triton.jit
def foresee(note: tl.tensor, work: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Which keys of an edge a mask of data shows, a bit for every 8th. It is read while the scores are computed."""
    at, _, bounds, env = work
    bits = gl.full([64, 8], note, tl.int32, product_layout(8))  # with a constant, LLVM would unpack them early
    if C.keep and C.tma_add:  # noqa: SIM102 (one is decided at compile time)
        if (note & 1) != 0:
            first = tl.multiple_of((note >> 1) * C.block_kv, C.block_kv)
            column = across(C.block_kv, product_layout(C.block_kv))
            each = gl.full([64, C.block_kv], 1, tl.int32, product_layout(C.block_kv)) << (column >> 3)
            bits = in_parts(hide(each, 0, at, first, column, bounds, env, PROGRAM, C))
    return bits


@triton.jit
def in_parts(tile: tl.tensor) -> tl.tensor:
    """The sums of every 8th column, each of which one thread holds."""
    return gl.convert_layout(tl.sum(tile.reshape(64, tile.shape[1] // 8, 8), 1), product_layout(8), assert_trivial=True)


@triton.jit
def soften(
    score: tl.tensor,
    note: tl.tensor,
    bits: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    work: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Weights, shrinkage, and the new `top` and `total`. A tile's `note` is twice its number, plus 1 for an edge."""
    at, slot, bounds, env = work
    first = tl.multiple_of((note >> 1) * C.block_kv, C.block_kv)
    column = across(C.block_kv, product_layout(C.block_kv))
    edge = (note & 1) != 0 if C.lower or C.upper or (C.keep or C.ragged) else False
    if edge:
        logits = PROGRAM("shown", score, at, first + column, env, C.ragged).to(tl.float32)
        if C.keep and C.tma_add:
            spread = bits.reshape(64, 1, 8).broadcast_to(64, C.block_kv // 8, 8).reshape(64, C.block_kv)
            spread = gl.convert_layout(spread, product_layout(C.block_kv), assert_trivial=True)
            logits = tl.where(spread & (1 << (column >> 3)) != 0, logits, float("-inf"))
        else:
            logits = hide(logits, float("-inf"), at, first, column, bounds, env, PROGRAM, C)
    else:
        logits = PROGRAM("plain", score, at, first + column, env, False).to(tl.float32)
    # Reducing in two stages gives a thread several short chains of instructions in place of one long one.
    best = tl.max(tl.max(logits.reshape(64, C.block_kv // 16, 16), 1), 1)
    best = gl.convert_layout(best, gl.SliceLayout(1, product_layout(C.block_kv)), assert_trivial=True)
    weights, shrink, top = weigh(top, logits, best, tl.where(edge, C.shown_scale * LOG2E, C.plain_scale * LOG2E), C)
    total = total * narrowed(shrink)[:, None] + in_parts(weights)
    if C.dropout:
        weights = tl.where(kept(slot, first + column, env, C), weights, 0.0)
    return weights, shrink, top, total
