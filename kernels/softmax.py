"""The online softmax.

In 16 bits it works in base 2: a weight is exp2(logit * factor - row_max), with one fused multiply-add. The factor is
the scale times log2(e), and `row_max` is the best logit times the factor, rounded. That rounding scales all the weights
of a row alike, and so cancels, as long as they stay finite.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.ir import attention
from attnfuse.kernels.arguments import Env, Scratch
from attnfuse.kernels.scalar import uniform

LOG2E = tl.constexpr(1.4426950408889634)
SUNK = tl.constexpr(attention.SUNK)
LARGE = tl.constexpr(-attention.SUNK * LOG2E.value)  # from this `row_max` on, adding the log of the sum would round it
HUGE = tl.constexpr(2.0**24)  # and from this one on, fp32 holds no fractions
_FUSES = tl.constexpr(not triton.knobs.runtime.interpret)


class SoftmaxState(NamedTuple):
    acc: tl.tensor  # the weighted sum of values
    row_max: tl.tensor
    row_sum: tl.tensor


class RowStats(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor
    sink_weight: tl.tensor


@triton.constexpr_function
def lowest_max(base2: bool, repair: str) -> float:
    """Where `row_max` starts. In base 2 that is finite, which saves a test in each step.

    Where sunk rows are redone it is far enough down for them, and keeps a tile of huge fills from overflowing.
    """
    return float("-inf") if not base2 else -(2.0**20) if repair == "redo" else -3.4028234663852886e38


@triton.jit
def begin(C: tl.constexpr) -> SoftmaxState:
    row_max = tl.full([C.tile.block_q], lowest_max(C.pass_.base2, C.mask.repair), tl.float32)
    acc = tl.zeros([C.tile.block_q, C.tile.value_width], tl.float32)
    return SoftmaxState(acc, row_max, tl.zeros([C.tile.block_q], tl.float32))


@triton.jit
def factor_of(PART: tl.constexpr, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    return uniform("plain_scale" if PART == "plain" else "shown_scale", env, PROGRAM) * LOG2E


@triton.jit
def coarse(factor: tl.tensor) -> tl.tensor:
    """Rounded up to a power of two."""
    return ((factor.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def factor_at(row_max: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The factor of a row. Where it gives a huge `row_max`, it is rounded up to a power of two, whose product is exact.

    That at most doubles the gaps between logits, which by then are as small as their own rounding or leave no weight.
    """
    return tl.where(tl.abs(row_max) < HUGE, factor, coarse(factor))


@triton.jit
def gap(logit: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Exactly 0 for the best logit: a compiler would fuse the subtraction with the product that made the logit."""
    if _FUSES:
        difference = tl.inline_asm_elementwise(
            "sub.rn.f32 $0, $1, $2;", "=f,f,f", [logit, row_max], tl.float32, True, 1
        )
    else:
        difference = logit - row_max
    return difference


@triton.jit
def weight(logit: tl.tensor, row_max: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """exp(logit - row_max). Outside base 2 the difference comes first: finfo.min times log2(e) would overflow."""
    return tl.exp2(
        logit - row_max if C.pass_.base2 else gap(logit, tl.where(row_max == float("-inf"), 0.0, row_max)) * LOG2E
    )


@triton.jit
def weigh(row_max: tl.tensor, logits: tl.tensor, best: tl.tensor, factor: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A tile's weights, the factor that rescales the earlier ones, and the new `row_max`. `best` is the tile's own.

    In base 2, `logits` still lack their `factor`. A product with -1 is free, where Triton's negation takes an addition.
    """
    if C.pass_.any_size:
        own = tl.where(tl.abs(best) < tl.div_rn(HUGE, coarse(factor)), factor, coarse(factor))
        new_max = tl.maximum(row_max, best * own)
        weights = tl.exp2(tl.fma(logits, own[:, None], -1.0 * new_max[:, None]))
    elif C.pass_.base2:
        new_max = tl.maximum(row_max, best * factor)
        weights = tl.exp2(tl.fma(logits, factor, -1.0 * new_max[:, None]))
    else:
        new_max = tl.maximum(row_max, best)
        weights = weight(logits, new_max[:, None], C)
    return weights, weight(row_max, new_max, C), new_max


@triton.jit
def finish(state: SoftmaxState, at: tl.tuple, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The result of each row, a column that says whether skipping keys failed it, and its `RowStats`."""
    acc = state.acc
    row_max = state.row_max[:, None]
    row_sum = state.row_sum[:, None]
    kept = uniform("kept_scale", env, PROGRAM)
    if C.layout.out_descale:
        kept *= PROGRAM("out_descale", 0, at, 0, env, False)
    sunk = 0.0
    if C.pass_.sink:
        sink = PROGRAM("sink", 0, at, 0, env, False).to(tl.float32) * (LOG2E if C.pass_.base2 else 1.0)
        if C.pass_.any_size:
            factor = factor_of("shown", env, PROGRAM)
            raised = sink * tl.div_rn(coarse(factor), factor)
            sink = tl.where(tl.abs(raised) < HUGE, sink, raised)
        new_max = tl.maximum(row_max, sink)
        rescale = weight(row_max, new_max, C)
        sunk = weight(sink, new_max, C)
        row_sum = row_sum * rescale + sunk
        kept = rescale * kept
        row_max = new_max
    divisor = row_sum
    if C.pass_.any_size:  # a large row's only weight is not quite 1, and was rounded to meet v. This gives v itself
        rounded = row_sum.to(tl.bfloat16 if C.tile.bf16 else tl.float16).to(tl.float32)
        divisor = tl.where((tl.abs(row_max) >= LARGE) & (row_sum <= 2), rounded, row_sum)
    scale = tl.where(row_sum == 0, 0.0, kept / divisor) if C.mask.zero_if_empty else kept / divisor
    if C.mask.repair == "redo":
        unfit = tl.abs(row_max) >= LARGE if C.pass_.base2 else row_max <= SUNK
    else:
        unfit = row_sum == 0
    return acc * scale, unfit, RowStats(row_max, row_sum, tl.where(row_sum == 0, 0.0, sunk / row_sum))


@triton.jit
def partial_of(Partial: tl.tensor, share: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Where the state of one `share` of a row's keys waits for the merge: the weighted sum, then two numbers."""
    return Partial + share * (C.tile.value_width + 4)


@triton.jit
def leave_sums(State: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, valid: tl.tensor, C: tl.constexpr) -> None:
    tl.store(State + C.tile.value_width, row_max[:, None], valid)
    tl.store(State + C.tile.value_width + 1, row_sum[:, None], valid)


@triton.jit
def leave_marks(
    scratch: Scratch,
    row_id: tl.tensor,
    valid: tl.tensor,
    unfit: tl.tensor,
    stats: RowStats,
    plane: tl.tensor,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """What the repair kernel and the backward pass need; `gradient.py` describes the planes."""
    if scratch.unfit is not None:
        tl.store(scratch.unfit + row_id, unfit.to(tl.int8), valid)
    if scratch.stats is not None:
        row_max, log_sum = stats.row_max, tl.log2(stats.row_sum)
        lse = (row_max + log_sum) / LOG2E if C.pass_.base2 else row_max + log_sum / LOG2E
        if C.pass_.any_size:
            scale = uniform("shown_scale", env, PROGRAM)
            lse = tl.where(tl.abs(row_max) < HUGE, lse, row_max * (scale / coarse(scale * LOG2E)))
        large = (unfit == 0) & (tl.abs(row_max) >= LARGE if C.pass_.any_size else False)
        tl.store(
            scratch.stats + row_id,
            tl.where(unfit | large, float("inf"), row_max + log_sum if C.pass_.base2 else row_max),
            valid,
        )
        tl.store(scratch.stats + tl.cast(plane, tl.int64) + row_id, tl.where(unfit, 0.0, log_sum), valid)
        tl.store(scratch.stats + 2 * tl.cast(plane, tl.int64) + row_id, tl.where(large, row_max, 0.0), valid)
        tl.store(scratch.stats + 3 * tl.cast(plane, tl.int64) + row_id, stats.sink_weight, valid)
        tl.store(scratch.lse + row_id, tl.where(unfit, float("-inf"), lse), valid)
