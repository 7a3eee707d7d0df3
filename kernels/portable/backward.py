"""The backward kernels: dk and dv for a tile of keys, and dq for a tile of queries.

Given a `DQ`, the first also adds to dq atomically, which saves two of seven products but varies from run to run.
With `C.pass_.exact` they serve the repaired rows alone, over all keys, and add to what the ordinary launch wrote.
With `C.pass_.large` they do so for the rows of large logits. Both are parts of `rare.py`, which gives them tickets.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, Layout, Strides
from attnfuse.kernels.gradient import (
    KeySums,
    Planes,
    RowTerms,
    ScorePlace,
    pull_back,
    row_terms,
    through_program,
    through_softmax,
    weights_of,
)
from attnfuse.kernels.memory import Source, corner, load_tile, source_of, store_tile, tile_pointers
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.shares import share_of, target_of
from attnfuse.kernels.summary import read_record, step_of, walk_keys
from attnfuse.kernels.tiles import Bounds, band_tiles, hide, key_bounds, locate, row_bounds, schedule

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


class RowSources(NamedTuple):
    q: Source
    grad: Source
    dq: Source
    q2: tl.tuple  # 0 if there is no second product


class DkvWork(NamedTuple):
    """What stays the same for all the row tiles of one item of q."""

    k: tl.tensor
    k2: tl.tensor
    v: tl.tensor
    first_key: tl.tensor
    item: tl.tensor
    first_row_id: tl.tensor
    sources: RowSources
    planes: Planes
    shape: tl.tuple
    env: Env


class DqWork(NamedTuple):
    """What stays the same for all the key tiles of a row tile."""

    q: tl.tensor
    q2: tl.tensor
    grad: tl.tensor
    k: Source
    k2: Source
    v: Source
    at: tl.tuple
    row_id: tl.tensor
    terms: RowTerms
    bounds: Bounds
    env: Env


class QuerySums(NamedTuple):
    dq: tl.tensor
    dq2: tl.tensor


@triton.jit
def _tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def mirrored_dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """a @ b + addend, rounded as b.T @ a.T is: at large logits a score must be the forward's to the last bit.

    "tf32x3" adds its two corrections in the order of the factors, so here they are written out the other way round.
    """
    if C.tile.precision == "tf32x3" and _COMPILED:
        big_a, big_b = _tf32(a), _tf32(b)
        rest = tl.dot(big_a, b - big_b, input_precision="tf32")
        rest = tl.dot(a - big_a, big_b, rest, input_precision="tf32")
        product = tl.dot(big_a, big_b, tl.where(rest == rest, rest, 0.0), input_precision="tf32")  # inf - inf
        if addend is not None:
            product += addend
    else:
        product = tl.dot(a, b, addend, input_precision=C.tile.precision)
    return product


@triton.jit
def row_tile_step(
    sums: KeySums,
    tile: tl.tensor,
    edge: tl.tensor,
    work: DkvWork,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> KeySums:
    """Scores are transposed here, keys down and queries across, so that the weights need no transposing."""
    OVERHANGS: tl.constexpr = C.mask.overhangs_rows
    sources, queries = work.sources, work.env.queries
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.tile.block_q, C.tile.block_q)
    row = first + tl.arange(0, C.tile.block_q)[None, :]
    at = locate(work.item, tl.minimum(row, queries - 1) if OVERHANGS else row, work.shape, queries, C)
    column = tl.arange(0, C.tile.block_kv)[:, None]
    row_id = work.first_row_id + row
    q = load_tile(sources.q, first, queries, C.tile.block_q, C.tile.channels, C.tile.width, OVERHANGS, C)
    grad = load_tile(
        sources.grad, first, queries, C.tile.block_q, C.tile.value_channels, C.tile.value_width, OVERHANGS, C
    )
    terms = row_terms(work.planes, row_id, row < queries, PART, C)
    score = mirrored_dot(work.k, q.T, None, C)
    if C.tile.second:
        q2 = load_tile(sources.q2, first, queries, C.tile.block_q, C.tile.second, C.tile.second_width, OVERHANGS, C)
        score = mirrored_dot(work.k2, q2.T, score, C)
    dp = tl.dot(work.v, grad.T, input_precision=C.tile.precision)
    where = ScorePlace(at, row, row_id, work.first_key, column, work.env)
    used, dscore = pull_back(score, dp, terms, edge, where, q.dtype, PART, PROGRAM, C)
    dv = tl.dot(used, grad, sums.dv, input_precision=C.tile.precision)
    dk = tl.dot(dscore, q, sums.dk, input_precision=C.tile.precision)
    if C.pass_.fused:
        dq = tl.dot(dscore.T, work.k, input_precision=C.tile.precision)
        if C.layout.tma_add:
            sources.dq.base.atomic_add(corner(sources.dq, first, queries, C), dq.reshape(sources.dq.base.block_shape))
        else:
            pointers, inside = tile_pointers(
                sources.dq, first, queries, C.tile.block_q, C.tile.channels, C.tile.width, C
            )
            tl.atomic_add(pointers, dq, inside, sem="relaxed")
    dk2 = tl.dot(dscore, q2, sums.dk2, input_precision=C.tile.precision) if C.tile.second else sums.dk2
    return KeySums(dk, dv, dk2)


@triton.jit
def any_marked(Todo: tl.tensor, count: tl.tensor, STEP: tl.constexpr = 1024) -> tl.tensor:
    found = tl.zeros([STEP], tl.int8)
    for first in range(0, count, STEP):
        found |= tl.load(Todo + first + tl.arange(0, STEP), first + tl.arange(0, STEP) < count, 0)
    return tl.max(found) != 0


@triton.jit(do_not_specialize=["items", "section", "shares"])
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
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    shares: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`items` counts the shares of those of k and v. Each has `group` items of q, whose gradients are summed here."""
    shape, tokens, plane = extent.shape, extent.queries, extent.plane
    ticket = tl.program_id(0) if scratch.ticket is None else scratch.ticket
    shared, key_tile = schedule(ticket, items, tile_count(extent.keys, layout, C.tile.block_kv, C), section)
    share = shared % shares if C.pass_.split else 0
    shared = shared // shares if C.pass_.split else shared
    sequence, key_tile, needed = sequence_of(key_tile, tensors, extent, layout, True, C)
    queries, keys = sequence.queries, sequence.keys
    env = Env(tensors, numbers, keys, queries)
    row_tiles = tl.cdiv(queries, C.tile.block_q)
    marks = group * tl.cdiv(tokens, C.tile.block_q)
    marked = needed
    if C.pass_.exact or C.pass_.large:
        marked = any_marked(scratch.todo + shared.to(tl.int64) * marks, marks) & needed
    if marked:
        first_key = tl.multiple_of(key_tile * C.tile.block_kv, C.tile.block_kv)
        origin = locate(shared * group, tl.zeros([1, 1], tl.int32), shape, queries, C)
        k_source = source_of(K, origin, strides.k, sequence.first_key, C)
        v_source = source_of(V, origin, strides.v, sequence.first_key, C)
        k = load_tile(k_source, first_key, keys, C.tile.block_kv, C.tile.channels, C.tile.width, C.mask.overhangs, C)
        v = load_tile(
            v_source, first_key, keys, C.tile.block_kv, C.tile.value_channels, C.tile.value_width, C.mask.overhangs, C
        )
        if C.tile.second:
            k2_source = source_of(K2, origin, strides.k2, sequence.first_key, C)
            k2 = load_tile(
                k2_source, first_key, keys, C.tile.block_kv, C.tile.second, C.tile.second_width, C.mask.overhangs, C
            )
        else:
            k2 = k
        sums = KeySums(tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32), tl.zeros(k2.shape, tl.float32))
        for member in range(0, group):
            first_row_id = row_id_of(shared * group + member, 0, sequence, tokens, tokens, C)
            item = item_in(shared * group + member, sequence, shape, C)
            at = locate(item, tl.zeros([1, 1], tl.int32), shape, queries, C)
            sources = RowSources(
                source_of(Q, at, strides.q, sequence.first_query, C),
                source_of(Grad, at, strides.grad, sequence.first_query, C),
                source_of(DQ, at, strides.dq, sequence.first_query, C),
                source_of(Q2, at, strides.q2, sequence.first_query, C) if C.tile.second else 0,
            )
            planes = Planes(scratch.stats, scratch.delta, tl.cast(plane, tl.int64))
            work = DkvWork(k, k2, v, first_key, item, first_row_id, sources, planes, shape, env)
            if C.pass_.exact:
                for tile in range(0, row_tiles):
                    if tl.load(scratch.todo + item.to(tl.int64) * row_tiles + tile) != 0:
                        sums = row_tile_step(sums, tile, True, work, "logits", PROGRAM, C)
            elif C.pass_.large:
                for tile in range(0, row_tiles):
                    row = tl.minimum(
                        tl.cast(tile, tl.int32) * C.tile.block_q + tl.arange(0, C.tile.block_q), queries - 1
                    )
                    start, stop = row_bounds(locate(item, row, shape, queries, C), env, PROGRAM, C)
                    if (tl.min(start) < first_key + C.tile.block_kv) & (tl.max(stop) > first_key):
                        sums = row_tile_step(sums, tile, True, work, "large", PROGRAM, C)
            elif scratch.summary is None:
                bounds = key_bounds(at, first_key + tl.arange(0, C.tile.block_kv)[:, None], env, PROGRAM, C)
                band = band_tiles(bounds, queries, C.tile.block_q, C.mask.upper, C.mask.lower)
                mine = share_of(band.first, band.last, (share + member) % shares, shares, C)
                for tile in range(mine.start, mine.stop):
                    edge = first_key + C.tile.block_kv > keys if C.mask.overhangs else False
                    edge = edge | (tile < band.first_full) if C.mask.upper else edge
                    edge = edge | (tile >= band.last_full) if C.mask.lower else edge
                    sums = row_tile_step(sums, tile, edge, work, "shown", PROGRAM, C)
            else:
                walk = read_record(scratch.summary, at, key_tile, strides.summary, C)
                turn = (share + member) % shares  # so that the longer shares go round
                if C.mask.one_loop:
                    mine = share_of(0, walk.length, turn, shares, C)
                    for place in range(mine.start, mine.stop):
                        tile, edge, clear = step_of(walk, place, True)
                        sums = row_tile_step(sums, tile, edge & (clear == 0), work, "shown", PROGRAM, C)
                else:
                    mine = share_of(walk.first_full, walk.first_full + walk.full, turn, shares, C)
                    for tile in range(mine.start, mine.stop):
                        sums = row_tile_step(sums, tile, False, work, "plain", PROGRAM, C)
                    edges = share_of(0, walk.length - walk.full, shares - 1 - turn, shares, C)
                    for step in range(edges.start, edges.stop):
                        tile = step_of(walk, tl.where(step < walk.before, step, step + walk.full), True).tile
                        sums = row_tile_step(sums, tile, True, work, "shown", PROGRAM, C)
        slope, kept_scale = uniform("constant_slope", env, PROGRAM), uniform("kept_scale", env, PROGRAM)
        dk_target = target_of(DK, origin, strides.dk, sequence.first_key, share, C)
        dv_target = target_of(DV, origin, strides.dv, sequence.first_key, share, C)
        store_tile(dk_target, first_key, keys, sums.dk * slope, k.dtype, C.tile.channels, C)
        store_tile(dv_target, first_key, keys, sums.dv * kept_scale, k.dtype, C.tile.value_channels, C)
        if C.tile.second:
            dk2_target = target_of(DK2, origin, strides.dk2, sequence.first_key, share, C)
            store_tile(dk2_target, first_key, keys, sums.dk2 * slope, k.dtype, C.tile.second, C)


@triton.jit
def key_tile_step(
    sums: QuerySums,
    tile: tl.tensor,
    edge: tl.tensor,
    work: DqWork,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> QuerySums:
    at, env = work.at, work.env
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.tile.block_kv, C.tile.block_kv)
    column = tl.arange(0, C.tile.block_kv)[None, :]
    k = load_tile(work.k, first, env.keys, C.tile.block_kv, C.tile.channels, C.tile.width, C.mask.overhangs, C)
    v = load_tile(
        work.v, first, env.keys, C.tile.block_kv, C.tile.value_channels, C.tile.value_width, C.mask.overhangs, C
    )
    score = tl.dot(work.q, k.T, input_precision=C.tile.precision)
    if C.tile.second:
        k2 = load_tile(
            work.k2, first, env.keys, C.tile.block_kv, C.tile.second, C.tile.second_width, C.mask.overhangs, C
        )
        score = tl.dot(work.q2, k2.T, score, input_precision=C.tile.precision)
    dp = tl.dot(work.grad, v.T, input_precision=C.tile.precision)
    logits = PROGRAM(PART, score, at, first + column, env, C.mask.overhangs).to(tl.float32)
    weights = weights_of(logits, work.terms, env, PART, PROGRAM, C)
    if edge:
        weights = hide(weights, 0.0, at, first, column, work.bounds, env, PROGRAM, C)
    _, dlogits = through_softmax(weights, edge, dp, work.terms.delta, at, work.row_id, first, column, env, PROGRAM, C)
    dscore = through_program(dlogits, score, at, first + column, env, PART, PROGRAM, C).to(work.q.dtype)
    dq2 = tl.dot(dscore, k2, sums.dq2, input_precision=C.tile.precision) if C.tile.second else sums.dq2
    return QuerySums(tl.dot(dscore, k, sums.dq, input_precision=C.tile.precision), dq2)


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
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    section: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    PART: tl.constexpr = "logits" if C.pass_.exact else "large" if C.pass_.large else "shown"
    shape, tokens, plane = extent.shape, extent.queries, extent.plane
    row_tiles = tile_count(tokens, layout, C.tile.block_q, C)
    item, row_tile = schedule(tl.program_id(0) if scratch.ticket is None else scratch.ticket, items, row_tiles, section)
    sequence, row_tile, needed = sequence_of(row_tiles - 1 - row_tile, tensors, extent, layout, False, C)
    queries, keys = sequence.queries, sequence.keys
    env = Env(tensors, numbers, keys, queries)
    marked = tl.load(scratch.todo + item.to(tl.int64) * row_tiles + row_tile) != 0 if C.pass_.exact else needed
    if C.pass_.large:
        marks = tl.cdiv(tokens, C.tile.block_q)
        marked = any_marked(scratch.todo + item.to(tl.int64) * marks, marks) & needed
    if marked:
        first_row = row_tile * C.tile.block_q
        row = first_row + tl.arange(0, C.tile.block_q)[:, None]
        at = locate(item_in(item, sequence, shape, C), tl.minimum(row, queries - 1), shape, queries, C)
        row_id = row_id_of(item, row, sequence, tokens, tokens, C)
        q_source = source_of(Q, at, strides.q, sequence.first_query, C)
        grad_source = source_of(Grad, at, strides.grad, sequence.first_query, C)
        q = load_tile(q_source, first_row, queries, C.tile.block_q, C.tile.channels, C.tile.width, True, C)
        grad = load_tile(
            grad_source, first_row, queries, C.tile.block_q, C.tile.value_channels, C.tile.value_width, True, C
        )
        planes = Planes(scratch.stats, scratch.delta, tl.cast(plane, tl.int64))
        terms = row_terms(planes, row_id, row < queries, PART, C)
        bounds = row_bounds(at, env, PROGRAM, C)
        k_source = source_of(K, at, strides.k, sequence.first_key, C)
        v_source = source_of(V, at, strides.v, sequence.first_key, C)
        if C.tile.second:
            q2_source = source_of(Q2, at, strides.q2, sequence.first_query, C)
            q2 = load_tile(q2_source, first_row, queries, C.tile.block_q, C.tile.second, C.tile.second_width, True, C)
            k2_source = source_of(K2, at, strides.k2, sequence.first_key, C)
        else:
            q2, k2_source = q, k_source
        work = DqWork(q, q2, grad, k_source, k2_source, v_source, at, row_id, terms, bounds, env)
        walk = walk_keys(scratch.summary, at, row_tile, bounds, keys, strides.summary, C)

        sums = QuerySums(tl.zeros(q.shape, tl.float32), tl.zeros(q2.shape, tl.float32))
        if C.mask.one_loop:
            for place in range(0, walk.length):
                tile, edge, _clear = step_of(walk, place, C.mask.keep and not C.pass_.large)
                sums = key_tile_step(sums, tile, True if C.pass_.large else edge, work, PART, PROGRAM, C)
        else:
            for tile in range(walk.first_full, walk.first_full + walk.full):
                sums = key_tile_step(sums, tile, False, work, "plain", PROGRAM, C)
            if C.mask.keep:
                for step in range(0, walk.length - walk.full):
                    tile = step_of(walk, tl.where(step < walk.before, step, step + walk.full), True).tile
                    sums = key_tile_step(sums, tile, True, work, "shown", PROGRAM, C)
        slope = uniform("constant_slope", env, PROGRAM)
        target = source_of(DQ, at, strides.dq, sequence.first_query, C)
        store_tile(target, first_row, queries, sums.dq * slope, q.dtype, C.tile.channels, C)
        if C.tile.second:
            dq2_target = source_of(DQ2, at, strides.dq2, sequence.first_query, C)
            store_tile(dq2_target, first_row, queries, sums.dq2 * slope, q.dtype, C.tile.second, C)
