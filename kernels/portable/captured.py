"""The backward kernel for a tensor that a score program loads."""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, Strides
from attnfuse.kernels.gradient import Planes, row_terms, through_softmax, weights_of
from attnfuse.kernels.memory import load_tile, source_of
from attnfuse.kernels.portable.backward import any_marked
from attnfuse.kernels.tiles import hide, locate, row_bounds


@triton.jit
def sum_tiles(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    own: tl.tuple,
    summed: tl.tuple,
    shares: tl.tensor,
    PROGRAM: tl.constexpr,
    SUMS: tl.constexpr,
    RARE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The sum of a program's tiles, and what to take from each row's. `RARE` rows are repaired or large."""
    strides, extent = strides, extent  # or Triton 3.6 loses the 1s in their inner tuples on entering a loop
    MASKED: tl.constexpr = C.mask.lower or C.mask.upper or (C.mask.keep or C.mask.overhangs)
    shape, queries, keys = extent.shape, extent.queries, extent.keys
    env = Env(tensors, numbers, keys, queries)
    planes = Planes(scratch.stats, scratch.delta, tl.cast(extent.plane, tl.int64))
    steps = 1
    for axis in tl.static_range(len(summed)):
        steps *= summed[axis]
    share = tl.program_id(0) // (tl.num_programs(0) // shares)
    total = tl.zeros([C.tile.block_q, C.tile.block_kv], tl.float32)
    # A row's gradients add up to 0. What they do add up to is delta's rounding, which is taken out again.
    excess = tl.zeros([C.tile.block_q], tl.float32)
    mean = tl.zeros([C.tile.block_q], tl.float32)
    for step in range(share, steps, shares):
        item, first_row, first_key = point(tl.program_id(0), step, own, summed, C)
        row = first_row + tl.arange(0, C.tile.block_q)[:, None]
        column = tl.arange(0, C.tile.block_kv)[None, :]
        key = first_key + column
        at = locate(item, tl.minimum(row, queries - 1), shape, queries, C)
        row_id = item.to(tl.int64) * queries + row
        q_source, k_source = source_of(Q, at, strides.q, 0, C), source_of(K, at, strides.k, 0, C)
        v_source, grad_source = source_of(V, at, strides.v, 0, C), source_of(Grad, at, strides.grad, 0, C)
        q = load_tile(q_source, first_row, queries, C.tile.block_q, C.tile.channels, C.tile.width, True, C)
        k = load_tile(k_source, first_key, keys, C.tile.block_kv, C.tile.channels, C.tile.width, True, C)
        v = load_tile(v_source, first_key, keys, C.tile.block_kv, C.tile.value_channels, C.tile.value_width, True, C)
        grad = load_tile(
            grad_source, first_row, queries, C.tile.block_q, C.tile.value_channels, C.tile.value_width, True, C
        )
        score = tl.dot(q, k.T, input_precision=C.tile.precision)
        if C.tile.second:
            q2_source, k2_source = source_of(Q2, at, strides.q2, 0, C), source_of(K2, at, strides.k2, 0, C)
            q2 = load_tile(q2_source, first_row, queries, C.tile.block_q, C.tile.second, C.tile.second_width, True, C)
            k2 = load_tile(k2_source, first_key, keys, C.tile.block_kv, C.tile.second, C.tile.second_width, True, C)
            score = tl.dot(q2, k2.T, score, input_precision=C.tile.precision)
        dp = tl.dot(grad, v.T, input_precision=C.tile.precision)
        terms = row_terms(planes, row_id, row < queries, "shown", C)
        logits = PROGRAM("shown", score, at, key, env, C.mask.overhangs).to(tl.float32)
        weights = weights_of(logits, terms, env, "shown", PROGRAM, C)
        delta = terms.delta
        if RARE and C.pass_.any_size:
            terms = row_terms(planes, row_id, row < queries, "large", C)
            if tl.min(terms.row_max) < float("inf"):
                weights += weights_of(logits, terms, env, "large", PROGRAM, C)
            delta += terms.delta
        if MASKED:
            weights = hide(weights, 0.0, at, first_key, column, row_bounds(at, env, PROGRAM, C), env, PROGRAM, C)
        if RARE and C.mask.repair != "":
            terms = row_terms(planes, row_id, row < queries, "logits", C)
            logits = PROGRAM("logits", score, at, key, env, C.mask.overhangs).to(tl.float32)
            weights = tl.where(
                (terms.row_max < float("inf")) & (key < keys),
                weights_of(logits, terms, env, "logits", PROGRAM, C),
                weights,
            )
            delta += terms.delta
        if C.pass_.singular:
            weights = tl.where(row < queries, weights, 0.0)
        _used, dlogits = through_softmax(weights, True, dp, delta, at, row_id, first_key, column, env, PROGRAM, C)
        slope = tl.where(weights != 0, PROGRAM("load_slope", score, at, key, env, C.mask.overhangs), 0.0)
        total += dlogits * slope
        if SUMS == "keys" and C.pass_.zero_sum:
            excess += tl.sum(dlogits, 1)
            mean += tl.sum(weights * slope, 1)
    return total, excess * mean


@triton.jit(do_not_specialize=["marks", "shares"])
def attnfuse_backward_captured(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    Sum: tl.tensor,
    scratch: BackwardScratch,
    marked: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    marks: tl.tensor,
    own: tl.tuple,
    summed: tl.tuple,
    shares: tl.tensor,
    PROGRAM: tl.constexpr,
    SUMS: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The gradient of one load, by its own indices. No two programs write one element, so it is reproducible.

    Both `own` and `summed` are extents over (*batch, row tiles, key tiles): a program has a point of the first, and
    loops over one of the `shares` of the second. `SUMS` says what else is summed: "rows", "keys" or "". `Sum` is
    contiguous, with the shares first.
    """
    strides, extent, queries, keys = strides, extent, extent.queries, extent.keys
    rare = False
    for kind in tl.static_range(len(marked)):
        rare |= any_marked(marked[kind], marks, 4096)
    if rare:
        total, excess = sum_tiles(
            Q,
            K,
            V,
            Grad,
            Q2,
            K2,
            scratch,
            tensors,
            numbers,
            strides,
            extent,
            own,
            summed,
            shares,
            PROGRAM,
            SUMS,
            True,
            C,
        )
    else:
        total, excess = sum_tiles(
            Q,
            K,
            V,
            Grad,
            Q2,
            K2,
            scratch,
            tensors,
            numbers,
            strides,
            extent,
            own,
            summed,
            shares,
            PROGRAM,
            SUMS,
            False,
            C,
        )

    _item, first_row, first_key = point(tl.program_id(0), 0, own, summed, C)
    row = first_row + tl.arange(0, C.tile.block_q)[:, None]
    key = first_key + tl.arange(0, C.tile.block_kv)[None, :]
    outer = (tl.program_id(0) // own[len(own) - 1] // own[len(own) - 2]).to(tl.int64)
    if SUMS == "keys":
        tl.store(Sum + outer * queries + row, (tl.sum(total, 1) - excess)[:, None], row < queries)
    elif SUMS == "rows":
        tl.store(Sum + outer * keys + key, tl.sum(total, 0)[None, :], key < keys)
    else:
        tl.store(Sum + (outer * queries + row) * keys + key, total, (row < queries) & (key < keys))


@triton.jit
def point(program: tl.tensor, step: tl.tensor, own: tl.tuple, summed: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The item, first row and first key of one step. Along each axis, `own` or `summed` has extent 1."""
    step = tl.cast(step, tl.int32)
    item = tl.cast(0, tl.int32)
    weight = 1
    for axis in tl.static_range(len(own) - 1, -1, -1):
        here = program % own[axis] + step % summed[axis]
        program = program // own[axis]
        step = step // summed[axis]
        if axis == len(own) - 1:
            first_key = tl.multiple_of(here * C.tile.block_kv, C.tile.block_kv)
        elif axis == len(own) - 2:
            first_row = here * C.tile.block_q
        else:
            item += here * weight
            weight *= own[axis] * summed[axis]
    return item, first_row, first_key
