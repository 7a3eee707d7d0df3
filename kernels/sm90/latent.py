"""`split_kv` for sm_90 over a latent of up to 512 channels, which so many heads share that arithmetic is the limit.

The weighted sums of 64 rows fill the registers of two warpgroups, which take half of the channels each. The *leader*
computes the scores and the softmax, and hands the weights to the *follower*. A third warpgroup fetches the tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.memory import CacheExtent, row_pointers, source_of, store_rows
from attnfuse.kernels.sequences import FAN, Sequence, cached_keys, item_in, row_id_of, sequence_of
from attnfuse.kernels.sm90.cache import KeyPlaces, Pieces, fill, take_keys
from attnfuse.kernels.sm90.pipes import (
    Lane,
    Ring,
    across,
    claim,
    down,
    factor_layout,
    gather_warps,
    line_layout,
    load_rows,
    new_numbers,
    new_ring,
    new_tiles,
    pieces_of,
    product_layout,
    publish,
    read_note,
    release,
    take,
    tile_layout,
    write_note,
)
from attnfuse.kernels.sm90.rows import (
    HEAVY,
    RowWork,
    begin_rows,
    correct,
    guess,
    logits_of,
    narrow_rows,
    narrowed,
    note_on,
    soften,
    warp_reaches,
)
from attnfuse.kernels.softmax import SoftmaxState, finish, leave_marks, leave_sums, partial_of
from attnfuse.kernels.summary import Walk, walk_keys
from attnfuse.kernels.tiles import Band, band_tiles, locate, row_bounds, schedule_splits

HALF = tl.constexpr(256)


class LatentTile(NamedTuple):
    item: tl.tensor
    number: tl.tensor
    sequence: Sequence


class LatentRows(NamedTuple):
    at: tl.tuple
    row_id: tl.tensor
    valid: tl.tensor


class LatentPipes(NamedTuple):
    """All that lies in shared memory."""

    q_parts: tl.tuple
    keys: Lane
    notes: tl.tensor  # its board
    relay: Ring  # from the leader to the follower, of `handed` and `columns`
    handed: tl.tensor  # a step's weights
    columns: tl.tensor  # a step's `rescale`; at the end, `row_max` and `row_sum`


class LatentGiven(NamedTuple):
    """What all partitions know of the program's work."""

    tile: LatentTile
    steps: tl.tensor
    env: Env
    extent: Extent


class LatentKeys(NamedTuple):
    """Where the producer finds the keys."""

    walk: Walk
    band: Band
    start: tl.tensor  # the place in the walk at which this split starts
    first_key: tl.tensor
    cache: tl.tuple  # 0 if there is none


class LatentResults(NamedTuple):
    out: tl.tensor
    scratch: Scratch
    split: tl.tensor
    splits: tl.tensor


@triton.jit
def new_parts(COUNT: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Tiles for both halves of the latent, and for the second product."""
    parts = (new_tiles(COUNT, 64, HALF, DTYPE), new_tiles(COUNT, 64, HALF, DTYPE))
    return parts + (new_tiles(COUNT, 64, C.tile.second_width, DTYPE),) if C.tile.second else parts  # noqa: RUF005


@triton.jit
def rows_of(tile: LatentTile, place: tl.tensor, extent: Extent, C: tl.constexpr) -> LatentRows:
    """At these places of the tile."""
    item, sequence = tile.item, tile.sequence
    rows = extent.rows // extent.queries * sequence.queries if C.layout.varlen else extent.rows
    row = tile.number * C.tile.block_q + place
    at = locate(item_in(item, sequence, extent.shape, C), tl.minimum(row, rows - 1), extent.shape, sequence.queries, C)
    return LatentRows(at, row_id_of(item, row, sequence, extent.queries, extent.rows, C), row < rows)


@triton.jit
def produce(
    queried: tl.tuple,
    descriptors: tl.tuple,
    cache: tl.tuple,
    steps: Strides,
    strides: Strides,
    pipes: LatentPipes,
    given: LatentGiven,
    keys: LatentKeys,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    strides = strides  # or Triton 3.6 loses the 1s in its inner tuples on entering a branch
    q_parts, lane = pipes.q_parts, pipes.keys
    COPY: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = down(64, COPY)
    at = rows_of(given.tile, row, given.extent, C).at
    if given.steps > 0:  # they arrive with the first keys
        for part in tl.static_range(len(q_parts)):
            q_strides = strides.q2 if part == 2 else strides.q
            source = source_of(queried[part // 2], at, q_strides, given.tile.sequence.first_query, C)
            channel = part % 2 * HALF + across(q_parts[part].shape[2], COPY)
            pointers = row_pointers(source, at, channel, C)
            inside = channel < (C.tile.second if part == 2 else C.tile.channels)
            load_rows(q_parts[part].index(0), pointers, inside)
        hopper.async_copy.mbarrier_arrive(lane.ring.full.index(0))
    k = Pieces(
        descriptors,
        (steps.k, steps.k, steps.k2),
        cache,
        (strides.k, strides.k, strides.k2),
        (HALF, C.tile.channels - HALF, C.tile.second),
    )
    places = KeyPlaces(at, given.env, keys.first_key, keys.cache)
    for step in range(given.steps):
        note = note_on(keys.walk, keys.start + step, keys.band, C)
        slot = claim(lane.ring, step)
        write_note(pipes.notes, slot, (note,))
        fill(lane, slot, k, (note >> 2) * 64, places, PROGRAM, C)
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)


@triton.jit
def conclude(
    PART: tl.constexpr,
    state: SoftmaxState,
    tiles: tl.tensor,
    results: LatentResults,
    out_strides: tl.tuple,
    given: LatentGiven,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The sums pass through the `tiles` that held their half of the latent, and so leave in whole lines."""
    scratch, split, splits = results.scratch, results.split, results.splits
    LINES: tl.constexpr = gl.BlockedLayout([1, 4 if C.pass_.split else 8], [4, 8], [4, 1], [1, 0])
    passage = tiles._reinterpret(tl.float32, [64, HALF], tile_layout(HALF, 2, 32))
    wide = rows_of(given.tile, down(64, LINES), given.extent, C)
    narrow = rows_of(given.tile, narrow_rows(), given.extent, C)
    channel = PART * HALF + across(HALF, LINES)
    if C.pass_.split:
        passage.store(state.acc)
        gather_warps()
        tl.store(
            partial_of(scratch.partial, wide.row_id * splits + split, C) + channel, passage.load(LINES), wide.valid
        )
        if PART == 0:
            State = partial_of(scratch.partial, narrow.row_id * splits + split, C)
            leave_sums(State, state.row_max, state.row_sum, narrow.valid, C)
    else:
        scale, unfit, stats = finish(SoftmaxState(1.0, state.row_max, state.row_sum), narrow.at, given.env, PROGRAM, C)
        passage.store(state.acc * gl.convert_layout(scale, product_layout(HALF)))
        gather_warps()
        target = source_of(results.out, wide.at, out_strides, given.tile.sequence.first_query, C)
        store_rows(target, wide.at, channel, passage.load(LINES), wide.valid, C)
        if PART == 0:
            leave_marks(scratch, narrow.row_id, narrow.valid, unfit, stats, given.extent.plane, given.env, PROGRAM, C)


@triton.jit
def lead(
    pipes: LatentPipes,
    results: LatentResults,
    out_strides: tl.tuple,
    given: LatentGiven,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    q_parts, k_parts, ring = pipes.q_parts, pipes.keys.tiles, pipes.keys.ring
    relay, handed, columns = pipes.relay, pipes.handed, pipes.columns
    SCORES: tl.constexpr = product_layout(64)
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(HALF))
    rows = rows_of(given.tile, down(64, SCORES), given.extent, C)
    work = RowWork(rows.at, rows.row_id, row_bounds(rows.at, given.env, PROGRAM, C), given.env)
    row_max, row_sum = begin_rows(C)
    acc = gl.zeros([64, HALF], tl.float32, product_layout(HALF))
    for step in range(given.steps):
        slot = take_keys(pipes.keys, step, C)
        if step == 0:  # threads have written q
            hopper.fence_async_shared()
        (note,) = read_note(pipes.notes, slot, 1)
        scoring = gl.zeros([64, 64], tl.float32, SCORES)
        for part in tl.static_range(len(k_parts)):
            k = k_parts[part].index(slot).permute((1, 0))
            scoring = hopper.warpgroup_mma(q_parts[part].index(0), k, scoring, use_acc=part > 0, is_async=True)
        score = hopper.warpgroup_mma_wait(0, deps=[scoring])
        logits = logits_of(score, note, work, PROGRAM, C)
        if C.tile.lazy:
            weights, parts = guess(logits, row_max, work, PROGRAM, C)
            rescale = gl.full([64], 1.0, tl.float32, gl.SliceLayout(1, SCORES))
            if warp_reaches(parts, HEAVY):
                weights, parts, rescale, row_max = correct(logits, parts, row_max, work, PROGRAM, C)
                acc *= gl.convert_layout(rescale, ROWS)[:, None]
        else:
            weights, parts, rescale, row_max = soften(logits, row_max, work, PROGRAM, C)
        row_sum = row_sum * narrowed(rescale)[:, None] + parts
        narrow = weights.to(handed.dtype)
        claim(relay, step)
        handed.index(0).store(narrow)
        columns.index(0).store(rescale)
        hopper.fence_async_shared()
        publish(relay, 0)
        if not C.tile.lazy:
            acc *= gl.convert_layout(rescale, ROWS)[:, None]
        acc = hopper.warpgroup_mma(gl.convert_layout(narrow, factor_layout(HALF)), k_parts[0].index(slot), acc)
        release(ring, slot)
    claim(relay, given.steps)
    columns.index(0).store(row_max)
    whole = tl.sum(row_sum, 1)
    columns.index(1).store(whole)
    publish(relay, 0)
    conclude(0, SoftmaxState(acc, narrowed(row_max), whole), k_parts[0], results, out_strides, given, PROGRAM, C)


@triton.jit
def follow(
    pipes: LatentPipes,
    results: LatentResults,
    out_strides: tl.tuple,
    given: LatentGiven,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    ring, relay, columns = pipes.keys.ring, pipes.relay, pipes.columns
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(HALF))
    acc = gl.zeros([64, HALF], tl.float32, product_layout(HALF))
    for step in range(given.steps):
        slot = take_keys(pipes.keys, step, C)
        take(relay, step)
        acc *= columns.index(0).load(ROWS)[:, None]
        acc = hopper.warpgroup_mma(pipes.handed.index(0), pipes.keys.tiles[1].index(slot), acc)
        gather_warps()
        release(ring, slot)
        release(relay, 0)
    take(relay, given.steps)
    state = SoftmaxState(acc, narrowed(columns.index(0).load(ROWS)), narrowed(columns.index(1).load(ROWS)))
    conclude(1, state, pipes.keys.tiles[1], results, out_strides, given, PROGRAM, C)


@gluon.jit(do_not_specialize=["items", "splits"])
def attnfuse_latent_gluon(
    Q: tl.tensor,
    Q2: tl.tensor,
    Lower: tl.tensor,
    Upper: tl.tensor,
    K2: tl.tensor,
    Out: tl.tensor,
    cache: tl.tuple,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    steps: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    splits: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """As `attnfuse_split_kv`. The pieces of k are descriptors with these `steps`, and a `cache` has their pointers."""
    item, tile, split = schedule_splits(items, extent.rows, splits, C)
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C, gl.arange(0, FAN, line_layout(4)))
    if needed:
        own = LatentTile(item, tile, sequence)
        at = rows_of(own, gl.arange(0, 64, line_layout(4)), extent, C).at
        first_key, keys = sequence.first_key, sequence.keys
        if C.layout.cached:
            first_key, keys = cached_keys(at, Env(tensors, numbers, keys, sequence.queries), PROGRAM, C)
        env = Env(tensors, numbers, keys, sequence.queries)
        bounds = row_bounds(at, env, PROGRAM, C)
        used: tl.tuple = 0
        if C.layout.cached:
            used = CacheExtent(extent.keys, layout.pages, layout.slots, tl.min(bounds.start), tl.max(bounds.stop))
        walk = walk_keys(scratch.summary, at, tile, bounds, keys, strides.summary, C)
        band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
        start = walk.length * split // splits
        given = LatentGiven(own, tl.maximum(walk.length * (split + 1) // splits - start, 0), env, extent)

        DTYPE: tl.constexpr = Q.dtype.element_ty
        lane, notes = Lane(new_ring(2, 1, 2), new_parts(2, DTYPE, C)), new_numbers(2, 1, tl.int32)
        relay, handed, columns = new_ring(1, 1, 1), new_tiles(1, 64, 64, DTYPE), new_numbers(2, 64, tl.float32)
        pipes = LatentPipes(new_parts(1, DTYPE, C), lane, notes, relay, handed, columns)
        results = LatentResults(Out, scratch, split, splits)
        walked = LatentKeys(walk, band, start, first_key, used)
        descriptors = pieces_of(Lower, Upper) + pieces_of(K2, None)
        gl.warp_specialize(
            [
                (lead, (pipes, results, strides.out, given, PROGRAM, C)),
                (follow, (pipes, results, strides.out, given, PROGRAM, C)),
                (produce, (pieces_of(Q, Q2), descriptors, cache, steps, strides, pipes, given, walked, PROGRAM, C)),
            ],
            [4, 4],
            [168, 96],
        )
