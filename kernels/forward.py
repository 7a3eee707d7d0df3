"""The forward kernels. `flash` and `split_kv` are one body: they differ in what a row is and in who shares keys."""

import triton
import triton.language as tl

from attnfuse.kernels.dropout import kept
from attnfuse.kernels.softmax import begin, finish, leave_marks, update, weight
from attnfuse.kernels.summary import HEADER, read_record
from attnfuse.kernels.tiles import (
    band_tiles,
    hide,
    item_offset,
    load_rows,
    load_tile,
    locate,
    row_bounds,
    schedule,
    store_rows,
    store_tile,
)

MERGE_WIDTH = tl.constexpr(32)  # splits that the merge reads at once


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
    q, k_source, v_source, at, slot, bounds, env = work
    RAGGED: tl.constexpr = C.ragged and PART != "plain"
    first = tl.multiple_of(tl.cast(tile, tl.int32) * C.block_kv, C.block_kv)
    column = tl.arange(0, C.block_kv)[None, :]
    k = load_tile(k_source, first, env[2], C.block_kv, C.channels, C.width, RAGGED, C)
    score = tl.dot(q, k.T, input_precision=C.precision)
    logits = PROGRAM(PART, score, at, first + column, env, RAGGED).to(tl.float32)
    if edge:
        logits = hide(logits, float("-inf"), at, first, column, bounds, env, PROGRAM, C)
    v = load_tile(v_source, first, env[2], C.block_kv, C.value_channels, C.value_width, RAGGED, C)
    keep = kept(slot, first + column, env, C) if C.dropout else True
    return update(state, logits, keep, v, C.plain_scale if PART == "plain" else C.shown_scale, C)


@triton.jit
def attend(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    item: tl.tensor,
    row_tile: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """One row tile, over its share of the key tiles. Those are a run of full ones and the edges on both sides of it."""
    Summary, Partial = Extra[0], Extra[2]
    shape, queries, keys, rows, plane = extent
    env = (tensors, numbers, keys)
    row = row_tile * C.block_q + tl.arange(0, C.block_q)[:, None]
    at = locate(item, tl.minimum(row, rows - 1), shape, queries, C)  # rows past the end repeat the last
    q = load_rows(Q, at, strides[0], row_tile * C.block_q, C.channels, C)
    bounds = row_bounds(at, env, PROGRAM, C)
    k_source = (K, item_offset(at, strides[1], C), strides[1])
    v_source = (V, item_offset(at, strides[2], C), strides[2])
    slot = item.to(tl.int64) * rows + row
    work = (q, k_source, v_source, at, slot, bounds, env)

    if C.keep:
        Summary, count, before, full, first_full = read_record(Summary, at, row_tile, strides[4], C)
    else:
        first, first_full, last_full, last = band_tiles(bounds, keys, C)
        count = last - first
        before = first_full - first
        full = last_full - first_full
    start = 0
    stop = count
    if C.split:
        start = count * split // splits
        stop = count * (split + 1) // splits

    state = begin(C.block_q, C.value_width)
    if C.one_loop:
        for place in range(start, stop):
            tile = tl.load(Summary + HEADER + place) if C.keep else first + place
            state = visit(state, tile, (place < before) | (place >= before + full), work, "shown", PROGRAM, C)
    else:
        for tile in range(first_full + start, first_full + tl.minimum(stop, full)):
            state = visit(state, tile, False, work, "plain", PROGRAM, C)
        if C.keep:
            for edge in range(tl.maximum(start - full, 0), stop - full):
                place = tl.where(edge < before, edge, edge + full)
                state = visit(state, tl.load(Summary + HEADER + place), True, work, "shown", PROGRAM, C)

    if C.split:
        Partial += (slot * splits + split) * (C.value_width + 4)
        tl.store(Partial + tl.arange(0, C.value_width)[None, :], state[0], row < rows)
        tl.store(Partial + C.value_width, state[1][:, None], row < rows)
        tl.store(Partial + C.value_width + 1, state[2][:, None], row < rows)
    else:
        out, unfit, stats = finish(state, at, env, PROGRAM, C)
        if C.tma:
            target = (Out, item_offset(at, strides[3], C), strides[3])
            store_tile(target, row_tile * C.block_q, rows, out, q.dtype, C.value_channels, C)
        else:
            store_rows(Out, at, strides[3], out, row < rows, C)
        leave_marks(Extra, slot, row < rows, unfit, stats, plane, C)


@triton.jit(do_not_specialize=["items", "section"])
def attnfuse_flash(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    items: tl.tensor,
    section: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`Extra` is (summary, marks for the repair, partial results, statistics), each None if not needed."""
    row_tiles = tl.cdiv(extent[3], C.block_q)
    item, row_tile = schedule(items, row_tiles, section)
    row_tile = row_tiles - 1 - row_tile  # under a causal mask, late rows are the slowest
    attend(Q, K, V, Out, Extra, tensors, numbers, strides, extent, item, row_tile, 0, 1, PROGRAM, C)


@triton.jit(do_not_specialize=["splits"])
def attnfuse_split_kv(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Splits share the tiles that are visited, not the keys, so an unused part of a cache leaves none idle."""
    row_tiles = tl.cdiv(extent[3], C.block_q)
    row_tile = tl.program_id(0) % row_tiles
    split = tl.program_id(0) // row_tiles % splits
    item = tl.program_id(0) // row_tiles // splits
    attend(Q, K, V, Out, Extra, tensors, numbers, strides, extent, item, row_tile, split, splits, PROGRAM, C)


@triton.jit(do_not_specialize=["splits"])
def attnfuse_merge(
    Out: tl.tensor,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Joins the splits of one row."""
    shape, queries, keys, rows, plane = extent
    slot = tl.program_id(0)
    acc, top, total = begin(1, C.value_width)
    for first in tl.range(0, splits, MERGE_WIDTH, num_stages=1):
        split = first + tl.arange(0, MERGE_WIDTH)[:, None]
        Partial = Extra[2] + (slot.to(tl.int64) * splits + split) * (C.value_width + 4)
        accs = tl.load(Partial + tl.arange(0, C.value_width)[None, :], split < splits, 0.0)
        tops = tl.load(Partial + C.value_width, split < splits, float("-inf"))
        totals = tl.load(Partial + C.value_width + 1, split < splits, 0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        weights = weight(tops, new_top[None, :], C)
        shrink = weight(top, new_top, C)
        acc = acc * shrink[:, None] + tl.sum(accs * weights, 0)[None, :]
        total = total * shrink + tl.sum(totals * weights, 0)
        top = new_top
    row = tl.zeros([1, 1], tl.int32) + slot % rows
    at = locate(slot // rows, row, shape, queries, C)
    out, unfit, stats = finish((acc, top, total), at, (tensors, numbers, keys), PROGRAM, C)
    store_rows(Out, at, strides, out, row < rows, C)
    leave_marks(Extra, slot + tl.zeros_like(row), row < rows, unfit, stats, plane, C)
