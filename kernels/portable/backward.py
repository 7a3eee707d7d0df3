"""The backward kernels: dk and dv for a tile of keys, and dq for a tile of queries.

Given a `DQ`, the first also adds to dq atomically, which saves two of seven products but varies from run to run.
With `C.exact` they serve the repaired rows alone, over all keys, and add to what the ordinary launch wrote.
With `C.large` they do so for the rows of large logits, as parts of `large.py`, which gives them their tickets.
"""

import triton
import triton.language as tl

from attnfuse.kernels.gradient import pull_back, row_terms, through_program, through_softmax, weights_of
from attnfuse.kernels.memory import corner, load_tile, source_of, store_tile, tile_pointers
from attnfuse.kernels.sequences import item_in, sequence_of, slot_of, tile_count
from attnfuse.kernels.summary import read_record, step_of, walk_keys
from attnfuse.kernels.tiles import band_tiles, hide, key_bounds, locate, row_bounds, schedule


@triton.jit
def row_tile_step(
    sums: tl.tuple,
    tile: tl.tensor,
    edge: tl.tensor,
    work: tl.tuple,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Scores are transposed here, keys down and queries across, so that the weights need no transposing."""
    k, k2, v, first_key, item, first_slot, sources, saved, shape, env = work
    queries = env[3]
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.block_q, C.block_q)
    row = first + tl.arange(0, C.block_q)[None, :]
    at = locate(item, tl.minimum(row, queries - 1) if C.ragged_rows else row, shape, queries, C)
    column = tl.arange(0, C.block_kv)[:, None]
    slot = first_slot + row
    q = load_tile(sources[0], first, queries, C.block_q, C.channels, C.width, C.ragged_rows, C)
    grad = load_tile(sources[1], first, queries, C.block_q, C.value_channels, C.value_width, C.ragged_rows, C)
    terms = row_terms(saved, slot, row < queries, PART, C)
    score = tl.dot(k, q.T, input_precision=C.precision)
    if C.second:
        q2 = load_tile(sources[3], first, queries, C.block_q, C.second, C.second_width, C.ragged_rows, C)
        score = tl.dot(k2, q2.T, score, input_precision=C.precision)
    pull = tl.dot(v, grad.T, input_precision=C.precision)
    where = (at, row, slot, first_key, column, env)
    used, dscore = pull_back(score, pull, terms, edge, where, q.dtype, PART, PROGRAM, C)
    dv = tl.dot(used, grad, sums[1], input_precision=C.precision)
    dk = tl.dot(dscore, q, sums[0], input_precision=C.precision)
    if C.fused:
        dq = tl.dot(dscore.T, k, input_precision=C.precision)
        if C.tma_add:
            sources[2][0].atomic_add(corner(sources[2], first, queries, C), dq.reshape(sources[2][0].block_shape))
        else:
            pointers, inside = tile_pointers(sources[2], first, queries, C.block_q, C.channels, C.width, C)
            tl.atomic_add(pointers, dq, inside, sem="relaxed")
    return dk, dv, tl.dot(dscore, q2, sums[2], input_precision=C.precision) if C.second else sums[2]


@triton.jit
def any_marked(Todo: tl.tensor, count: tl.tensor, STEP: tl.constexpr = 1024) -> tl.tensor:
    found = tl.zeros([STEP], tl.int8)
    for first in range(0, count, STEP):
        found |= tl.load(Todo + first + tl.arange(0, STEP), first + tl.arange(0, STEP) < count, 0)
    return tl.max(found) != 0


@triton.jit(do_not_specialize=["items", "section"])
def attnfuse_backward_dkv(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    DK2: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    items: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`items` counts those of k and v. Each has `group` items of q, whose gradients are summed here."""
    Stats, Delta, Summary, Todo = Extra[0], Extra[1], Extra[2], Extra[3]
    shape, tokens, plane = extent[0], extent[1], extent[4]
    ticket = Extra[4] if C.large else tl.program_id(0)
    shared, key_tile = schedule(ticket, items, tile_count(extent[2], layout, C.block_kv, C), section)
    sequence, key_tile, needed = sequence_of(key_tile, tensors, extent, layout, True, C)
    queries, keys = sequence[2], sequence[4]
    env = (tensors, numbers, keys, queries)
    row_tiles = tl.cdiv(queries, C.block_q)
    marks = group * tl.cdiv(tokens, C.block_q)
    marked = any_marked(Todo + shared.to(tl.int64) * marks, marks) & needed if C.exact or C.large else needed
    if marked:
        first_key = tl.multiple_of(key_tile * C.block_kv, C.block_kv)
        origin = locate(shared * group, tl.zeros([1, 1], tl.int32), shape, queries, C)
        k_source = source_of(K, origin, strides[1], sequence[3], C)
        v_source = source_of(V, origin, strides[2], sequence[3], C)
        k = load_tile(k_source, first_key, keys, C.block_kv, C.channels, C.width, C.ragged, C)
        v = load_tile(v_source, first_key, keys, C.block_kv, C.value_channels, C.value_width, C.ragged, C)
        if C.second:
            k2_source = source_of(K2, origin, strides[8], sequence[3], C)
            k2 = load_tile(k2_source, first_key, keys, C.block_kv, C.second, C.second_width, C.ragged, C)
        else:
            k2 = k
        sums = (tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32), tl.zeros(k2.shape, tl.float32))
        for member in range(0, group):
            first_slot = slot_of(shared * group + member, 0, sequence, tokens, tokens, C)
            item = item_in(shared * group + member, sequence, shape, C)
            at = locate(item, tl.zeros([1, 1], tl.int32), shape, queries, C)
            sources = (
                source_of(Q, at, strides[0], sequence[1], C),
                source_of(Grad, at, strides[3], sequence[1], C),
                source_of(DQ, at, strides[4], sequence[1], C),
                source_of(Q2, at, strides[7], sequence[1], C) if C.second else 0,
            )
            saved = (Stats, Delta, tl.cast(plane, tl.int64))
            work = (k, k2, v, first_key, item, first_slot, sources, saved, shape, env)
            if C.exact:
                for tile in range(0, row_tiles):
                    if tl.load(Todo + item.to(tl.int64) * row_tiles + tile) != 0:
                        sums = row_tile_step(sums, tile, True, work, "logits", PROGRAM, C)
            elif C.large:
                for tile in range(0, row_tiles):
                    row = tl.minimum(tl.cast(tile, tl.int32) * C.block_q + tl.arange(0, C.block_q), queries - 1)
                    start, stop = row_bounds(locate(item, row, shape, queries, C), env, PROGRAM, C)
                    if (tl.min(start) < first_key + C.block_kv) & (tl.max(stop) > first_key):
                        sums = row_tile_step(sums, tile, True, work, "large", PROGRAM, C)
            elif Summary is None:
                bounds = key_bounds(at, first_key + tl.arange(0, C.block_kv)[:, None], env, PROGRAM, C)
                first, first_full, last_full, last = band_tiles(bounds, queries, C.block_q, C.upper, C.lower)
                for tile in range(first, last):
                    edge = first_key + C.block_kv > keys if C.ragged else False
                    edge = edge | (tile < first_full) if C.upper else edge
                    edge = edge | (tile >= last_full) if C.lower else edge
                    sums = row_tile_step(sums, tile, edge, work, "shown", PROGRAM, C)
            else:
                walk = read_record(Summary, at, key_tile, strides[len(strides) - 1], C)
                count, before, full, first_full = walk[1:]
                if C.one_loop:
                    for place in range(0, count):
                        tile, edge, _clear = step_of(walk, place, True)
                        sums = row_tile_step(sums, tile, edge, work, "shown", PROGRAM, C)
                else:
                    for tile in range(first_full, first_full + full):
                        sums = row_tile_step(sums, tile, False, work, "plain", PROGRAM, C)
                    for step in range(0, count - full):
                        tile = step_of(walk, tl.where(step < before, step, step + full), True)[0]
                        sums = row_tile_step(sums, tile, True, work, "shown", PROGRAM, C)
        dk_target = source_of(DK, origin, strides[5], sequence[3], C)
        dv_target = source_of(DV, origin, strides[6], sequence[3], C)
        store_tile(dk_target, first_key, keys, sums[0] * C.slope, k.dtype, C.channels, C)
        store_tile(dv_target, first_key, keys, sums[1] * C.dropout_scale, k.dtype, C.value_channels, C)
        if C.second:
            dk2_target = source_of(DK2, origin, strides[9], sequence[3], C)
            store_tile(dk2_target, first_key, keys, sums[2] * C.slope, k.dtype, C.second, C)


@triton.jit
def key_tile_step(
    dq: tl.tuple,
    tile: tl.tensor,
    edge: tl.tensor,
    work: tl.tuple,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    q, q2, grad, k_source, k2_source, v_source, at, slot, terms, bounds, env = work
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.block_kv, C.block_kv)
    column = tl.arange(0, C.block_kv)[None, :]
    k = load_tile(k_source, first, env[2], C.block_kv, C.channels, C.width, C.ragged, C)
    v = load_tile(v_source, first, env[2], C.block_kv, C.value_channels, C.value_width, C.ragged, C)
    score = tl.dot(q, k.T, input_precision=C.precision)
    if C.second:
        k2 = load_tile(k2_source, first, env[2], C.block_kv, C.second, C.second_width, C.ragged, C)
        score = tl.dot(q2, k2.T, score, input_precision=C.precision)
    pull = tl.dot(grad, v.T, input_precision=C.precision)
    logits = PROGRAM(PART, score, at, first + column, env, C.ragged).to(tl.float32)
    weights = weights_of(logits, terms, PART, C)
    if edge:
        weights = hide(weights, 0.0, at, first, column, bounds, env, PROGRAM, C)
    dlogits = through_softmax(weights, edge, pull, terms[2], at, slot, first + column, env, PROGRAM, C)[1]
    dscore = through_program(dlogits, score, at, first + column, env, PART, PROGRAM, C).to(q.dtype)
    dq2 = tl.dot(dscore, k2, dq[1], input_precision=C.precision) if C.second else dq[1]
    return tl.dot(dscore, k, dq[0], input_precision=C.precision), dq2


@triton.jit(do_not_specialize=["items", "section"])
def attnfuse_backward_dq(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    DQ: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    DQ2: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    items: tl.tensor,
    section: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    Stats, Delta, Summary, Todo = Extra[0], Extra[1], Extra[2], Extra[3]
    PART: tl.constexpr = "logits" if C.exact else "large" if C.large else "shown"
    shape, tokens, plane = extent[0], extent[1], extent[4]
    row_tiles = tile_count(tokens, layout, C.block_q, C)
    item, row_tile = schedule(Extra[4] if C.large else tl.program_id(0), items, row_tiles, section)
    sequence, row_tile, needed = sequence_of(row_tiles - 1 - row_tile, tensors, extent, layout, False, C)
    queries, keys = sequence[2], sequence[4]
    env = (tensors, numbers, keys, queries)
    marked = tl.load(Todo + item.to(tl.int64) * row_tiles + row_tile) != 0 if C.exact else needed
    if C.large:
        marks = tl.cdiv(tokens, C.block_q)
        marked = any_marked(Todo + item.to(tl.int64) * marks, marks) & needed
    if marked:
        first_row = row_tile * C.block_q
        row = first_row + tl.arange(0, C.block_q)[:, None]
        at = locate(item_in(item, sequence, shape, C), tl.minimum(row, queries - 1), shape, queries, C)
        slot = slot_of(item, row, sequence, tokens, tokens, C)
        q_source = source_of(Q, at, strides[0], sequence[1], C)
        grad_source = source_of(Grad, at, strides[3], sequence[1], C)
        q = load_tile(q_source, first_row, queries, C.block_q, C.channels, C.width, True, C)
        grad = load_tile(grad_source, first_row, queries, C.block_q, C.value_channels, C.value_width, True, C)
        terms = row_terms((Stats, Delta, tl.cast(plane, tl.int64)), slot, row < queries, PART, C)
        bounds = row_bounds(at, env, PROGRAM, C)
        k_source = source_of(K, at, strides[1], sequence[3], C)
        v_source = source_of(V, at, strides[2], sequence[3], C)
        if C.second:
            q2_source = source_of(Q2, at, strides[5], sequence[1], C)
            q2 = load_tile(q2_source, first_row, queries, C.block_q, C.second, C.second_width, True, C)
            k2_source = source_of(K2, at, strides[6], sequence[3], C)
        else:
            q2, k2_source = q, k_source
        work = (q, q2, grad, k_source, k2_source, v_source, at, slot, terms, bounds, env)
        walk = walk_keys(Summary, at, row_tile, bounds, keys, strides[len(strides) - 1], C)
        count, before, full, first_full = walk[1:]

        dq = (tl.zeros(q.shape, tl.float32), tl.zeros(q2.shape, tl.float32))
        if C.one_loop:
            for place in range(0, count):
                tile, edge, _clear = step_of(walk, place, C.keep and not C.large)
                dq = key_tile_step(dq, tile, True if C.large else edge, work, PART, PROGRAM, C)
        else:
            for tile in range(first_full, first_full + full):
                dq = key_tile_step(dq, tile, False, work, "plain", PROGRAM, C)
            if C.keep:
                for step in range(0, count - full):
                    tile = step_of(walk, tl.where(step < before, step, step + full), True)[0]
                    dq = key_tile_step(dq, tile, True, work, "shown", PROGRAM, C)
        target = source_of(DQ, at, strides[4], sequence[1], C)
        store_tile(target, first_row, queries, dq[0] * C.slope, q.dtype, C.channels, C)
        if C.second:
            dq2_target = source_of(DQ2, at, strides[7], sequence[1], C)
            store_tile(dq2_target, first_row, queries, dq[1] * C.slope, q.dtype, C.second, C)
