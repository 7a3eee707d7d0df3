"""The online softmax. Its state is (weighted sum of values, best logit, sum of weights) for each row."""

import triton
import triton.language as tl

from attnfuse.ir import attention

LOG2E = tl.constexpr(1.4426950408889634)
SUNK = tl.constexpr(attention.SUNK)


@triton.jit
def begin(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def weight(logit: tl.tensor, top: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """exp(logit - top). Outside base 2 the difference comes first: finfo.min times log2(e) would overflow."""
    gap = logit - tl.where(top == float("-inf"), 0.0, top)
    return tl.exp2(gap if C.base2 else gap * LOG2E)


@triton.jit
def weigh(top: tl.tensor, logits: tl.tensor, best: tl.tensor, factor: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A tile's weights, by how much the earlier ones shrink, and the new `top`. `best` is the tile's own.

    In base 2, `logits` still lack a positive `factor`, their scale times log2(e), which rides on the subtraction.
    """
    new_top = tl.maximum(top, best * factor if C.base2 else best)
    weights = weight(logits * factor if C.base2 else logits, new_top[:, None], C)
    return weights, weight(top, new_top, C), new_top


@triton.jit
def update(
    state: tl.tuple, logits: tl.tensor, keep: tl.tensor, v: tl.tensor, SCALE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Takes in one tile."""
    weights, shrink, top = weigh(state[1], logits, tl.max(logits, 1), SCALE * LOG2E, C)
    total = state[2] * shrink + tl.sum(weights, 1)
    if C.dropout:
        weights = tl.where(keep, weights, 0.0)
    return tl.dot(weights.to(v.dtype), v, state[0] * shrink[:, None], input_precision=C.precision), top, total


@triton.jit
def finish(state: tl.tuple, at: tl.tuple, env: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The result of each row, a column that says whether skipping keys failed it, and (top, sum, sink's weight)."""
    acc = state[0]
    top = state[1][:, None]
    total = state[2][:, None]
    kept = C.dropout_scale
    sunk = 0.0
    if C.sink:
        sink = PROGRAM("sink", 0, at, 0, env, False).to(tl.float32) * (LOG2E if C.base2 else 1.0)
        new_top = tl.maximum(top, sink)
        shrink = weight(top, new_top, C)
        sunk = weight(sink, new_top, C)
        total = total * shrink + sunk
        kept = shrink * C.dropout_scale
        top = new_top
    scale = tl.where(total == 0, 0.0, kept / total) if C.zero_if_empty else kept / total
    unfit = top <= (SUNK * LOG2E if C.base2 else SUNK) if C.dead == "redo" else total == 0
    return acc * scale, unfit, (top, total, tl.where(total == 0, 0.0, sunk / total))


@triton.jit
def partial_of(Partial: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Where the state of one `share` of a row's keys waits for the merge: the weighted sum, then two numbers."""
    return Partial + share * (C.value_width + 4)


@triton.jit
def leave_sums(State: tl.tensor, top: tl.tensor, total: tl.tensor, valid: tl.tensor, C: tl.constexpr) -> None:
    tl.store(State + C.value_width, top[:, None], valid)
    tl.store(State + C.value_width + 1, total[:, None], valid)


@triton.jit
def leave_marks(
    Extra: tl.tuple,
    slot: tl.tensor,
    valid: tl.tensor,
    unfit: tl.tensor,
    stats: tl.tuple,
    plane: tl.tensor,
    C: tl.constexpr,
) -> None:
    """What the repair kernel and the backward pass need; `gradient.py` describes the planes."""
    if Extra[1] is not None:
        tl.store(Extra[1] + slot, unfit.to(tl.int8), valid)
    if Extra[3] is not None:
        log_sum = tl.log2(stats[1])
        tl.store(Extra[3] + slot, tl.where(unfit, float("inf"), stats[0] + log_sum if C.base2 else stats[0]), valid)
        tl.store(Extra[3] + tl.cast(plane, tl.int64) + slot, tl.where(unfit, 0.0, log_sum), valid)
        tl.store(Extra[3] + 2 * tl.cast(plane, tl.int64) + slot, 0.0, valid)
        tl.store(Extra[3] + 3 * tl.cast(plane, tl.int64) + slot, stats[2], valid)
        lse = (stats[0] + log_sum) / LOG2E if C.base2 else stats[0] + log_sum / LOG2E
        tl.store(Extra[4] + slot, tl.where(unfit, float("-inf"), lse), valid)
