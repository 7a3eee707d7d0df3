"""What every backward pass does with one tile of scores, in either orientation.

The forward pass leaves four numbers for each row, in planes of `Stats`:

    0  the best logit; in base 2, with the log of the sum added. +inf in a row that is empty, repaired or large
    1  log2 of the sum of weights
    2  the best logit of a repaired row, or of a large one, which would swallow the log of the sum. Else 0
    3  the sink's weight

`Delta` holds sum(out * grad), less the gradient of the row's log-sum-exp: in plane 0 for ordinary rows and 0
for the others, in plane 1 for all.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout, Strides
from attnfuse.kernels.checks import check_indices
from attnfuse.kernels.dropout import meeting_v
from attnfuse.kernels.memory import load_rows, source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.softmax import LOG2E, factor_at, factor_of, gap
from attnfuse.kernels.tiles import hide, key_bounds, locate, row_bounds

COUNTERS = tl.constexpr(8)  # room for those of the launches that draw tickets
_NEVER = tl.constexpr(2**31 - 1)  # a row


class Planes(NamedTuple):
    stats: tl.tensor
    delta: tl.tensor
    size: tl.tensor  # of one plane


class RowTerms(NamedTuple):
    row_max: tl.tensor
    log_sum: tl.tensor
    delta: tl.tensor


class ScorePlace(NamedTuple):
    """Where a transposed tile of scores lies."""

    at: tl.tuple
    row: tl.tensor
    row_id: tl.tensor
    first_key: tl.tensor
    column: tl.tensor
    env: Env


class KeySums(NamedTuple):
    """The running gradients of a tile of keys."""

    dk: tl.tensor
    dv: tl.tensor
    dk2: tl.tensor


@triton.jit
def row_terms(planes: Planes, row_id: tl.tensor, valid: tl.tensor, PART: tl.constexpr, C: tl.constexpr) -> RowTerms:
    """A row that this pass must not serve gets weights of 0.

    The `PART` "logits" serves the repaired rows, "large" the large ones, and any other the ordinary ones.
    """
    Stats, Delta, plane = planes
    row_max = tl.load(Stats + row_id, valid, float("inf"))
    if PART == "logits" or PART == "large":
        valid = valid & (row_max == float("inf"))
        row_max = tl.load(Stats + 2 * plane + row_id, valid, float("inf"))
        valid = valid & (row_max > float("-inf"))  # every logit is -inf
        if C.mask.repair != "redo":
            valid = valid & (row_max != 0 if PART == "large" else row_max == 0)
        row_max = tl.where(valid, row_max, float("inf"))
        log_sum = tl.load(Stats + plane + row_id, valid, float("inf"))
        delta = tl.load(Delta + plane + row_id, valid, 0.0)
    else:
        log_sum = 0.0 if C.pass_.base2 else tl.load(Stats + plane + row_id, valid, 0.0)
        delta = tl.load(Delta + row_id, valid, 0.0)
    return RowTerms(row_max, log_sum, delta)


@triton.jit
def weights_of(
    logits: tl.tensor, terms: RowTerms, env: Env, PART: tl.constexpr, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    if PART == "logits" and C.mask.repair == "mean":
        weights = tl.broadcast_to(tl.exp2(-terms.log_sum), logits.shape)
    elif PART == "logits" or not C.pass_.base2:
        weights = tl.exp2(gap(logits, terms.row_max) * LOG2E - terms.log_sum)
    elif PART == "large":
        exponent = (
            tl.fma(logits, factor_at(terms.row_max, factor_of(PART, env, PROGRAM)), -terms.row_max) - terms.log_sum
        )
        weights = tl.exp2(tl.where(exponent > 0, 0.0, exponent))  # a caller's own log-sum-exp may be rounded down
    else:
        weights = tl.exp2(tl.fma(logits, factor_of(PART, env, PROGRAM), -1.0 * terms.row_max))
    return weights


@triton.jit
def through_softmax(
    weights: tl.tensor,
    edge: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    at: tl.tuple,
    row_id: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """From `dp` = grad . v: the weights that met v, short of dropout's scale, and the gradient of the logits."""
    used = meeting_v(weights, at, row_id, first, column, env, PROGRAM, C)
    if C.mask.muted:
        dp = tl.where(used == 0, 0.0, dp)
    if C.pass_.unscaled:
        dlogits = tl.fma(used, dp, weights * (-1.0 * delta))
    elif C.pass_.dropout:
        dlogits = tl.fma(used, dp * uniform("kept_scale", env, PROGRAM), weights * (-1.0 * delta))
    else:
        dlogits = weights * (dp - delta)
    if edge:  # a NaN in the row must not reach its hidden keys
        dlogits = tl.where(weights == 0, 0.0, dlogits)
    return used, dlogits


@triton.jit
def through_program(
    dlogits: tl.tensor,
    score: tl.tensor,
    at: tl.tuple,
    key: tl.tensor,
    env: Env,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradient of the scores, short of a `constant_slope`, which is applied once, to the sums."""
    if not C.pass_.constant_slope:
        slope = PROGRAM("logits_slope" if PART == "logits" else "slope", score, at, key, env, C.mask.overhangs)
        dlogits = tl.where(dlogits == 0, 0.0, dlogits * slope) if C.pass_.singular else dlogits * slope
    return dlogits


@triton.jit
def _hide_transposed(weights: tl.tensor, where: ScorePlace, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """A thread has many rows and two keys, so the bounds of the keys take far fewer instructions."""
    at, env, key = where.at, where.env, where.first_key + where.column
    if C.mask.diagonal:
        start, stop = key_bounds(at[: len(at) - 1] + (tl.cast(0, tl.int32),), key, env, PROGRAM, C)  # noqa: RUF005
        seen = where.row >= (tl.where(key < env.keys, start, _NEVER) if C.mask.overhangs else start)
        weights = tl.where(seen & (where.row < stop) if C.mask.lower else seen, weights, 0.0)
    else:
        bounds = row_bounds(at, env, PROGRAM, C)
        weights = hide(weights, 0.0, at, where.first_key, where.column, bounds, env, PROGRAM, C)
    return weights


@triton.jit
def pull_back(
    score: tl.tensor,
    dp: tl.tensor,
    terms: RowTerms,
    edge: tl.tensor,
    where: ScorePlace,
    DTYPE: tl.constexpr,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
    kept: tl.tensor = None,
) -> tl.tuple:
    """All that lies between the products of a pass over keys: the factors of dv, and of dk and dq.

    `kept` is the mask of an edge, if that is known.
    """
    at, first_key, column, env = where.at, where.first_key, where.column, where.env
    logits = PROGRAM(PART, score, at, first_key + column, env, C.mask.overhangs).to(tl.float32)
    weights = weights_of(logits, terms, env, PART, PROGRAM, C)
    if C.pass_.singular and C.mask.overhangs_rows:
        weights = tl.where(where.row < env.queries, weights, 0.0)
    if C.pass_.dropout and PART == "shown" and kept is None:  # with no branch before it, the hash takes fewer registers
        used, dlogits = through_softmax(
            weights, False, dp, terms.delta, at, where.row_id, first_key, column, env, PROGRAM, C
        )
        if edge:
            used, dlogits = _hide_transposed(used, where, PROGRAM, C), _hide_transposed(dlogits, where, PROGRAM, C)
    else:
        if kept is not None:
            weights = tl.where(kept, weights, 0.0)
        elif edge:
            weights = _hide_transposed(weights, where, PROGRAM, C)
        used, dlogits = through_softmax(
            weights, edge, dp, terms.delta, at, where.row_id, first_key, column, env, PROGRAM, C
        )
    return used.to(DTYPE), through_program(dlogits, score, at, first_key + column, env, PART, PROGRAM, C).to(DTYPE)


@triton.jit
def attnfuse_delta(
    Out: tl.tensor,
    Grad: tl.tensor,
    Stats: tl.tensor,
    Delta: tl.tensor,
    GradLse: tl.tensor,
    Todo: tl.tensor,
    Large: tl.tensor,
    Counters: tl.tensor,
    tensors: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    C: tl.constexpr,
) -> None:
    """Also marks the row tiles that have a repaired row whose gradient is not zero, and those with a `Large` row."""
    # First: after a branch, Triton 3.6 has lost the 1s of nested tuples.
    shape, queries, plane = extent.shape, extent.queries, extent.plane
    of_out, of_grad = strides.out, strides.grad
    if C.pass_.checks and check_indices(tensors, (), extent, layout, None, C):
        return
    if tl.program_id(0) == 0:
        tl.store(Counters + tl.arange(0, COUNTERS), 0)
    item = tl.program_id(0) // tl.cdiv(queries, C.tile.block_q)
    row = tl.program_id(0) % tl.cdiv(queries, C.tile.block_q) * C.tile.block_q + tl.arange(0, C.tile.block_q)[:, None]
    at = locate(item, tl.minimum(row, queries - 1), shape, queries, C)
    out = load_rows(source_of(Out, at, of_out, 0, C), at, C.tile.value_channels, C.tile.value_width, C).to(tl.float32)
    grad = load_rows(source_of(Grad, at, of_grad, 0, C), at, C.tile.value_channels, C.tile.value_width, C).to(
        tl.float32
    )
    delta = tl.sum(out * grad, 1)[:, None]
    if Large is not None:  # any large row then sets it. A maximum over the rows would cost three more barriers
        tl.store(Large + tl.program_id(0), 0)
        tl.debug_barrier()
    row_id = item.to(tl.int64) * queries + row
    unfit = tl.load(Stats + row_id, row < queries, 0.0) == float("inf")
    net = delta - tl.load(GradLse + row_id, row < queries, 0.0) if GradLse is not None else delta
    tl.store(Delta + row_id, tl.where(unfit, 0.0, net), row < queries)
    tl.store(Delta + plane + row_id, net, row < queries)
    if Todo is not None:
        pulled = (grad != 0) | (net != 0) if GradLse is not None else grad != 0
        tl.store(Todo + tl.program_id(0), tl.max((unfit & pulled).to(tl.int8)))
    if Large is not None:
        large = tl.load(Stats + 2 * tl.cast(plane, tl.int64) + row_id, unfit, 0.0) != 0
        tl.store(Large + tl.program_id(0) + 0 * row, 1, large)
