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
def soften(
    score: tl.tensor,
    note: tl.tensor,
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
        logits = hide(logits, float("-inf"), at, first, column, bounds, env, PROGRAM, C)
    else:
        logits = PROGRAM("plain", score, at, first + column, env, False).to(tl.float32)
    # Reducing in two stages gives a thread several short chains of instructions in place of one long one.
    best = tl.max(tl.max(logits.reshape(64, C.block_kv // 16, 16), 1), 1)
    best = gl.convert_layout(best, gl.SliceLayout(1, product_layout(C.block_kv)), assert_trivial=True)
    weights, shrink, top = weigh(top, logits, best, tl.where(edge, C.shown_scale * LOG2E, C.plain_scale * LOG2E), C)
    parts = gl.convert_layout(tl.sum(weights.reshape(64, C.block_kv // 8, 8), 1), product_layout(8), assert_trivial=True)
    total = total * narrowed(shrink)[:, None] + parts
    if C.dropout:
        weights = tl.where(kept(slot, first + column, env, C), weights, 0.0)
    return weights, shrink, top, total
