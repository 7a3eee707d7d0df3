"""The forward kernels. `flash` and `split_kv` are one body: they differ in what a row is and in who shares keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.checks import check_indices
from attnfuse.kernels.dropout import meeting_v
from attnfuse.kernels.fp8 import as_factor, dequantised
from attnfuse.kernels.memory import CacheExtent, Source, load_keys, load_queries, source_of, store_rows, store_tile
from attnfuse.kernels.sequences import Sequence, cached_keys, item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.softmax import (
    SoftmaxState,
    begin,
    factor_of,
    finish,
    leave_marks,
    leave_sums,
    partial_of,
    weigh,
    weight,
)
from attnfuse.kernels.summary import step_of, walk_keys
from attnfuse.kernels.tiles import hide, locate, row_bounds, schedule, schedule_splits


class ForwardWork(NamedTuple):
    """What stays the same for all the key tiles of a row tile."""

    q: tl.tensor
    q2: tl.tensor
    unit: tl.tensor  # of each row of q
    k: Source
    k2: Source
    v: Source
    cache: tl.tuple  # 0 if there is none
    at: tl.tuple
    row_id: tl.tensor
    bounds: tl.tuple  # 0 in the repair, which has no mask
    env: Env


@triton.jit
def visit(
    state: SoftmaxState,
    tile: tl.tensor,
    edge: tl.tensor,
    work: ForwardWork,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> SoftmaxState:
    """One key tile, with the logits that the program's `PART` gives. Only an `edge` tile is masked."""
    cache, at, env = work.cache, work.at, work.env
    OVERHANGS: tl.constexpr = C.mask.overhangs and PART != "plain"
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.tile.block_kv, C.tile.block_kv)
    column = tl.arange(0, C.tile.block_kv)[None, :]
    k = load_keys(work.k, first, cache, at, env, C.tile.channels, C.tile.width, OVERHANGS, PROGRAM, C)
    k = dequantised(k, "k_descale", C.tile.channels, first, at, env, PROGRAM, C)
    score = tl.dot(work.q, k.T, input_precision=C.tile.precision)
    if C.tile.second:
        k2 = load_keys(work.k2, first, cache, at, env, C.tile.second, C.tile.second_width, OVERHANGS, PROGRAM, C)
        k2 = dequantised(k2, "k2_descale", C.tile.second, first, at, env, PROGRAM, C)
        score = tl.dot(work.q2, k2.T, score, input_precision=C.tile.precision)
    if C.tile.narrowed:
        score *= work.unit
    logits = PROGRAM(PART, score, at, first + column, env, OVERHANGS).to(tl.float32)
    if edge:
        logits = hide(logits, float("-inf"), at, first, column, work.bounds, env, PROGRAM, C)
    if C.tile.latent:
        v = k
    else:
        v = load_keys(work.v, first, cache, at, env, C.tile.value_channels, C.tile.value_width, OVERHANGS, PROGRAM, C)
        v = dequantised(v, "v_descale", C.tile.value_channels, first, at, env, PROGRAM, C)
    weights, rescale, row_max = weigh(state.row_max, logits, tl.max(logits, 1), factor_of(PART, env, PROGRAM), C)
    row_sum = state.row_sum * rescale + tl.sum(weights, 1)
    weights = meeting_v(weights, at, work.row_id, first, column, env, PROGRAM, C)
    acc = tl.dot(weights.to(v.dtype), v, state.acc * rescale[:, None], input_precision=C.tile.precision)
    return SoftmaxState(acc, row_max, row_sum)


@triton.jit
def attend(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    sequence: Sequence,
    item: tl.tensor,
    row_tile: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One row tile, over its share of the key tiles. Those are a run of full ones and the edges on both sides of it."""
    queries, first_key, keys, plane = sequence.queries, sequence.first_key, sequence.keys, extent.plane
    rows = extent.rows // extent.queries * queries if C.layout.varlen else extent.rows
    row = row_tile * C.tile.block_q + tl.arange(0, C.tile.block_q)[:, None]
    # Rows past the end repeat the last.
    at = locate(item_in(item, sequence, extent.shape, C), tl.minimum(row, rows - 1), extent.shape, queries, C)
    if C.layout.cached:
        first_key, keys = cached_keys(at, Env(tensors, numbers, keys, queries), PROGRAM, C)
    env = Env(tensors, numbers, keys, queries)
    first_row = row_tile * C.tile.block_q
    q_source = source_of(Q, at, strides.q, sequence.first_query, C)
    q = load_queries(q_source, at, first_row, rows, C.tile.channels, C.tile.width, C)
    bounds = row_bounds(at, env, PROGRAM, C)
    cache: tl.tuple = 0
    if C.layout.cached:
        cache = CacheExtent(extent.keys, layout.pages, layout.slots, tl.min(bounds.start), tl.max(bounds.stop))
    k_source = source_of(K, at, strides.k, first_key, C)
    v_source = source_of(V, at, strides.v, first_key, C)
    if C.tile.second:
        q2_source = source_of(Q2, at, strides.q2, sequence.first_query, C)
        q2 = load_queries(q2_source, at, first_row, rows, C.tile.second, C.tile.second_width, C)
        k2_source = source_of(K2, at, strides.k2, first_key, C)
    else:
        q2, k2_source = q, k_source
    row_id = row_id_of(item, row, sequence, extent.queries, extent.rows, C)
    factor, unit = as_factor(q, C)
    work = ForwardWork(factor, as_factor(q2, C)[0], unit, k_source, k2_source, v_source, cache, at, row_id, bounds, env)

    walk = walk_keys(scratch.summary, at, row_tile, bounds, keys, strides.summary, C)
    start = 0
    stop = walk.length
    if C.pass_.split:
        start = walk.length * split // splits
        stop = walk.length * (split + 1) // splits

    state = begin(C)
    if C.mask.one_loop:
        for place in range(start, stop):
            tile, edge, _clear = step_of(walk, place, C.mask.keep)
            state = visit(state, tile, edge, work, "shown", PROGRAM, C)
    else:
        for tile in range(walk.first_full + start, walk.first_full + tl.minimum(stop, walk.full)):
            state = visit(state, tile, False, work, "plain", PROGRAM, C)
        if C.mask.keep:
            for edge in range(tl.maximum(start - walk.full, 0), stop - walk.full):
                place = tl.where(edge < walk.before, edge, edge + walk.full)
                state = visit(state, step_of(walk, place, True).tile, True, work, "shown", PROGRAM, C)

    channel = tl.arange(0, C.tile.value_width)[None, :]
    if C.pass_.split:
        State = partial_of(scratch.partial, row_id * splits + split, C)
        tl.store(State + channel, state.acc, row < rows)
        leave_sums(State, state.row_max, state.row_sum, row < rows, C)
    else:
        out, unfit, stats = finish(state, at, env, PROGRAM, C)
        target = source_of(Out, at, strides.out, sequence.first_query, C)
        if C.layout.tma:
            store_tile(target, first_row, rows, out, q.dtype, C.tile.value_channels, C)
        else:
            store_rows(target, at, channel, out, row < rows, C)
        leave_marks(scratch, row_id, row < rows, unfit, stats, plane, env, PROGRAM, C)


@triton.jit(do_not_specialize=["items", "section"])
def attnfuse_flash(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    scratch: Scratch,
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
    row_tiles = tile_count(extent.rows, layout, C.tile.block_q, C)
    item, tile = schedule(tl.program_id(0), items, row_tiles, section)
    tile = row_tiles - 1 - tile  # under a causal mask, late rows are the slowest
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C)
    if C.pass_.checks:
        needed = ~check_indices(tensors, numbers, extent, layout, PROGRAM, C) & needed
    if needed:
        attend(
            Q,
            K,
            V,
            Out,
            Q2,
            K2,
            scratch,
            tensors,
            numbers,
            strides,
            extent,
            layout,
            sequence,
            item,
            tile,
            0,
            1,
            PROGRAM,
            C,
        )


@triton.jit(do_not_specialize=["items", "splits"])
def attnfuse_split_kv(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Splits share the tiles that are visited, not the keys, so an unused part of a cache leaves none idle."""
    item, tile, split = schedule_splits(items, extent.rows, splits, C)
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C)
    if C.pass_.checks:
        needed = ~check_indices(tensors, numbers, extent, layout, PROGRAM, C) & needed
    if needed:
        attend(
            Q,
            K,
            V,
            Out,
            Q2,
            K2,
            scratch,
            tensors,
            numbers,
            strides,
            extent,
            layout,
            sequence,
            item,
            tile,
            split,
            splits,
            PROGRAM,
            C,
        )


@triton.jit(do_not_specialize=["splits"])
def attnfuse_merge(
    Out: tl.tensor,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    out_strides: tl.tuple,
    extent: Extent,
    layout: Layout,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Joins all the splits of `ROWS` rows of one item, in `WIDTH` channels."""
    # First: after a branch, Triton 3.6 has lost the 1s of nested tuples.
    shape, queries, rows, plane = extent.shape, extent.queries, extent.rows, extent.plane
    if C.pass_.checks and check_indices(tensors, numbers, extent, layout, PROGRAM, C):
        return
    SLICES: tl.constexpr = C.tile.value_width // WIDTH
    rest, first = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * WIDTH
    item = rest // tl.cdiv(rows, ROWS)
    row = rest % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    row_id = item.to(tl.int64) * rows + row
    split = tl.arange(0, SPLITS)[None, :, None]
    there = (split < splits) & (row < rows)[:, :, None]
    Partial = partial_of(scratch.partial, row_id[:, :, None] * splits + split, C)
    accs = tl.load(Partial + first + tl.arange(0, WIDTH)[None, None, :], there, 0.0)
    maxes = tl.load(Partial + C.tile.value_width, there, float("-inf"))
    sums = tl.load(Partial + C.tile.value_width + 1, there, 0.0)
    row_max = tl.max(maxes, 1)
    weights = weight(maxes, row_max[:, None, :], C)
    state = SoftmaxState(tl.sum(accs * weights, 1), row_max.reshape(ROWS), tl.sum(sums * weights, 1).reshape(ROWS))
    at = locate(item, tl.minimum(row, rows - 1), shape, queries, C)
    env = Env(tensors, numbers, extent.keys, queries)
    out, unfit, stats = finish(state, at, env, PROGRAM, C)
    store_rows(source_of(Out, at, out_strides, 0, C), at, first + tl.arange(0, WIDTH)[None, :], out, row < rows, C)
    leave_marks(scratch, row_id, (row < rows) & (first == 0), unfit, stats, plane, env, PROGRAM, C)
