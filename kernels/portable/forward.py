"""The forward kernels. `flash` and `split_kv` are one body: they differ in what a row is and in who shares keys."""

import triton
import triton.language as tl

from attnfuse.kernels.checks import check_indices
from attnfuse.kernels.dropout import meets_v
from attnfuse.kernels.memory import load_keys, load_queries, source_of, store_rows, store_tile
from attnfuse.kernels.sequences import cached_keys, item_in, sequence_of, slot_of, tile_count
from attnfuse.kernels.softmax import begin, finish, leave_marks, leave_sums, partial_of, update, weight
from attnfuse.kernels.summary import step_of, walk_keys
from attnfuse.kernels.tiles import hide, locate, row_bounds, schedule, schedule_splits


@triton.jit
def visit(
    state: tl.tuple,
    tile: tl.tensor,
    edge: tl.tensor,
    work: tl.tuple,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """One key tile, with the logits that the program's `PART` gives. Only an `edge` tile is masked."""
    q, q2, k_source, k2_source, v_source, cache, at, slot, bounds, env = work
    RAGGED: tl.constexpr = C.ragged and PART != "plain"
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.block_kv, C.block_kv)
    column = tl.arange(0, C.block_kv)[None, :]
    k = load_keys(k_source, first, cache, at, env, C.channels, C.width, RAGGED, PROGRAM, C)
    score = tl.dot(q, k.T, input_precision=C.precision)
    if C.second:
        k2 = load_keys(k2_source, first, cache, at, env, C.second, C.second_width, RAGGED, PROGRAM, C)
        score = tl.dot(q2, k2.T, score, input_precision=C.precision)
    logits = PROGRAM(PART, score, at, first + column, env, RAGGED).to(tl.float32)
    if edge:
        logits = hide(logits, float("-inf"), at, first, column, bounds, env, PROGRAM, C)
    v = (
        k
        if C.latent
        else load_keys(v_source, first, cache, at, env, C.value_channels, C.value_width, RAGGED, PROGRAM, C)
    )
    keep = meets_v(at, slot, first + column, env, PROGRAM, C) if C.dropout or C.muted else True
    return update(state, logits, keep, v, C.plain_scale if PART == "plain" else C.shown_scale, C)


@triton.jit
def attend(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    sequence: tl.tuple,
    item: tl.tensor,
    row_tile: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One row tile, over its share of the key tiles. Those are a run of full ones and the edges on both sides of it."""
    Summary, Partial = Extra[0], Extra[2]
    queries, first_key, keys, plane = sequence[2], sequence[3], sequence[4], extent[4]
    rows = extent[3] // extent[1] * queries if C.varlen else extent[3]
    row = row_tile * C.block_q + tl.arange(0, C.block_q)[:, None]
    # Rows past the end repeat the last.
    at = locate(item_in(item, sequence, extent[0], C), tl.minimum(row, rows - 1), extent[0], queries, C)
    if C.cached:
        first_key, keys = cached_keys(at, (tensors, numbers, keys, queries), PROGRAM, C)
    env = (tensors, numbers, keys, queries)
    first_row = row_tile * C.block_q
    q = load_queries(source_of(Q, at, strides[0], sequence[1], C), at, first_row, rows, C.channels, C.width, C)
    bounds = row_bounds(at, env, PROGRAM, C)
    cache = (extent[2], layout[1], layout[2], tl.min(bounds[0]), tl.max(bounds[1])) if C.cached else 0
    k_source = source_of(K, at, strides[1], first_key, C)
    v_source = source_of(V, at, strides[2], first_key, C)
    if C.second:
        q2 = load_queries(
            source_of(Q2, at, strides[4], sequence[1], C), at, first_row, rows, C.second, C.second_width, C
        )
        k2_source = source_of(K2, at, strides[5], first_key, C)
    else:
        q2, k2_source = q, k_source
    slot = slot_of(item, row, sequence, extent[1], extent[3], C)
    work = (q, q2, k_source, k2_source, v_source, cache, at, slot, bounds, env)

    walk = walk_keys(Summary, at, row_tile, bounds, keys, strides[len(strides) - 1], C)
    count, before, full, first_full = walk[1:]
    start = 0
    stop = count
    if C.split:
        start = count * split // splits
        stop = count * (split + 1) // splits

    state = begin(C)
    if C.one_loop:
        for place in range(start, stop):
            tile, edge, _clear = step_of(walk, place, C.keep)
            state = visit(state, tile, edge, work, "shown", PROGRAM, C)
    else:
        for tile in range(first_full + start, first_full + tl.minimum(stop, full)):
            state = visit(state, tile, False, work, "plain", PROGRAM, C)
        if C.keep:
            for edge in range(tl.maximum(start - full, 0), stop - full):
                place = tl.where(edge < before, edge, edge + full)
                state = visit(state, step_of(walk, place, True)[0], True, work, "shown", PROGRAM, C)

    channel = tl.arange(0, C.value_width)[None, :]
    if C.split:
        State = partial_of(Partial, slot * splits + split, C)
        tl.store(State + channel, state[0], row < rows)
        leave_sums(State, state[1], state[2], row < rows, C)
    else:
        out, unfit, stats = finish(state, at, env, PROGRAM, C)
        target = source_of(Out, at, strides[3], sequence[1], C)
        if C.tma:
            store_tile(target, first_row, rows, out, q.dtype, C.value_channels, C)
        else:
            store_rows(target, at, channel, out, row < rows, C)
        leave_marks(Extra, slot, row < rows, unfit, stats, plane, C)


@triton.jit(do_not_specialize=["items", "section"])
def attnfuse_flash(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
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
    """`Extra` is (summary, marks for the repair, partial results, statistics, log-sum-exps), or None for each."""
    row_tiles = tile_count(extent[3], layout, C.block_q, C)
    item, tile = schedule(tl.program_id(0), items, row_tiles, section)
    tile = row_tiles - 1 - tile  # under a causal mask, late rows are the slowest
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C)
    if C.checks:
        needed = ~check_indices(tensors, numbers, extent, layout, PROGRAM, C) & needed
    if needed:
        attend(
            Q,
            K,
            V,
            Out,
            Q2,
            K2,
            Extra,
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
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    items: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Splits share the tiles that are visited, not the keys, so an unused part of a cache leaves none idle."""
    item, tile, split = schedule_splits(items, extent[3], splits, C)
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C)
    if C.checks:
        needed = ~check_indices(tensors, numbers, extent, layout, PROGRAM, C) & needed
    if needed:
        attend(
            Q,
            K,
            V,
            Out,
            Q2,
            K2,
            Extra,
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
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Joins all the splits of `ROWS` rows of one item, in `WIDTH` channels."""
    shape, queries, keys, rows, plane = extent  # first: after a branch, Triton 3.6 has lost the 1s of nested tuples
    if C.checks and check_indices(tensors, numbers, extent, layout, PROGRAM, C):
        return
    rest, first = tl.program_id(0) // (C.value_width // WIDTH), tl.program_id(0) % (C.value_width // WIDTH) * WIDTH
    item = rest // tl.cdiv(rows, ROWS)
    row = rest % tl.cdiv(rows, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = item.to(tl.int64) * rows + row
    split = tl.arange(0, SPLITS)[None, :, None]
    there = (split < splits) & (row < rows)[:, :, None]
    Partial = partial_of(Extra[2], slot[:, :, None] * splits + split, C)
    accs = tl.load(Partial + first + tl.arange(0, WIDTH)[None, None, :], there, 0.0)
    tops = tl.load(Partial + C.value_width, there, float("-inf"))
    totals = tl.load(Partial + C.value_width + 1, there, 0.0)
    top = tl.max(tops, 1)
    weights = weight(tops, top[:, None, :], C)
    state = (tl.sum(accs * weights, 1), top.reshape(ROWS), tl.sum(totals * weights, 1).reshape(ROWS))
    at = locate(item, tl.minimum(row, rows - 1), shape, queries, C)
    out, unfit, stats = finish(state, at, (tensors, numbers, keys, queries), PROGRAM, C)
    store_rows(source_of(Out, at, strides, 0, C), at, first + tl.arange(0, WIDTH)[None, :], out, row < rows, C)
    leave_marks(Extra, slot, (row < rows) & (first == 0), unfit, stats, plane, C)
