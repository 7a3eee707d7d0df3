"""`split_kv` for sm_90 over a latent of up to 512 channels, which so many heads share that arithmetic is the limit.

The weighted sums of 64 rows fill the registers of two warpgroups, which take half of the channels each. The *leader*
computes the scores and the softmax, and hands the weights to the *follower*. A third warpgroup copies the tiles, row
by row and not with the copy engine, so that any paging serves and the slots that are not in use are not read.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.memory import cached_pointers, dense_pointers, row_pointers, source_of, store_rows
from attnfuse.kernels.sequences import FAN, cached_keys, item_in, sequence_of, slot_of
from attnfuse.kernels.sm90.pipes import (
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
    product_layout,
    publish,
    read_note,
    release,
    take,
    write_note,
)
from attnfuse.kernels.sm90.rows import begin_rows, narrow_rows, narrowed, note_on, soften
from attnfuse.kernels.softmax import finish, leave_marks, leave_sums, partial_of
from attnfuse.kernels.summary import walk_keys
from attnfuse.kernels.tiles import band_tiles, locate, row_bounds, schedule_splits

HALF = tl.constexpr(256)


@triton.jit
def new_parts(COUNT: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Tiles for both halves of the latent, and for the second product."""
    parts = (new_tiles(COUNT, 64, HALF, DTYPE), new_tiles(COUNT, 64, HALF, DTYPE))
    return parts + (new_tiles(COUNT, 64, C.second_width, DTYPE),) if C.second else parts  # noqa: RUF005


@triton.jit
def rows_of(job: tl.tuple, place: tl.tensor, extent: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The `at` of these places in the job's tile, their slots, and which of them are rows."""
    item, tile, sequence = job
    rows = extent[3] // extent[1] * sequence[2] if C.varlen else extent[3]
    row = tile * C.block_q + place
    at = locate(item_in(item, sequence, extent[0], C), tl.minimum(row, rows - 1), extent[0], sequence[2], C)
    return at, slot_of(item, row, sequence, extent[1], extent[3], C), row < rows


@triton.jit
def produce(
    queried: tl.tuple,
    keyed: tl.tuple,
    strides: tl.tuple,
    shared: tl.tuple,
    given: tl.tuple,
    walked: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    q_parts, ring, k_parts, notes, _, _, _ = shared
    job, count, env, extent = given
    walk, band, start, first_key, cache = walked
    COPY: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = down(64, COPY)
    at = rows_of(job, row, extent, C)[0]
    if count > 0:  # they arrive with the first keys
        for part in tl.static_range(len(q_parts)):
            source = source_of(queried[part // 2], at, strides[part // 2 * 4], job[2][1], C)
            channel = part % 2 * HALF + across(q_parts[part].shape[2], COPY)
            pointers = row_pointers(source, at, channel, C)
            inside = channel < (C.second if part == 2 else C.channels)
            load_rows(q_parts[part].index(0), pointers, inside)
    for step in range(count):
        note = note_on(walk, start + step, band, C)
        first = (note >> 2) * 64
        slot = claim(ring, step)
        for part in tl.static_range(len(k_parts)):
            keys = source_of(keyed[part // 2], at, strides[part // 2 * 4 + 1], first_key, C)
            channels = part % 2 * HALF + across(k_parts[part].shape[2], COPY)
            if C.cached:
                found = cached_pointers(
                    keys, first, cache, at, env, row, channels, C.second if part == 2 else C.channels, PROGRAM, C
                )
            else:
                found = dense_pointers(keys, first, env[2], row, channels, C.second if part == 2 else C.channels, C)
            load_rows(k_parts[part].index(slot), found[0], found[1])
        hopper.async_copy.mbarrier_arrive(ring[0].index(slot), increment_count=False)
        write_note(notes, slot, (note,))
        publish(ring, slot)
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)


@triton.jit
def conclude(
    PART: tl.constexpr,
    state: tl.tuple,
    results: tl.tuple,
    strides: tl.tuple,
    given: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    Out, Extra, split, splits = results
    job, _, env, extent = given
    at, slot, valid = rows_of(job, down(64, product_layout(HALF)), extent, C)
    narrow_at, narrow_slot, narrow_valid = rows_of(job, narrow_rows(), extent, C)
    channel = PART * HALF + across(HALF, product_layout(HALF))
    if C.split:
        tl.store(partial_of(Extra[2], slot * splits + split, C) + channel, state[0], valid)
        if PART == 0:
            leave_sums(partial_of(Extra[2], narrow_slot * splits + split, C), state[1], state[2], narrow_valid, C)
    else:
        scale, unfit, stats = finish((1.0, state[1], state[2]), narrow_at, env, PROGRAM, C)
        out = state[0] * gl.convert_layout(scale, product_layout(HALF))
        store_rows(source_of(Out, at, strides, job[2][1], C), at, channel, out, valid, C)
        if PART == 0:
            leave_marks(Extra, narrow_slot, narrow_valid, unfit, stats, extent[4], C)


@triton.jit
def lead(
    shared: tl.tuple, results: tl.tuple, strides: tl.tuple, given: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr
) -> None:
    q_parts, ring, k_parts, notes, relay, handed, columns = shared
    job, count, env, extent = given
    SCORES: tl.constexpr = product_layout(64)
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(HALF))
    at, slots, _ = rows_of(job, down(64, SCORES), extent, C)
    work = (at, slots, row_bounds(at, env, PROGRAM, C), env)
    top, total = begin_rows(C)
    acc = gl.zeros([64, HALF], tl.float32, product_layout(HALF))
    for step in range(count):
        slot = take(ring, step)
        hopper.fence_async_shared()
        note = read_note(notes, slot, 1)[0]
        scoring = gl.zeros([64, 64], tl.float32, SCORES)
        for part in tl.static_range(len(k_parts)):
            k = k_parts[part].index(slot).permute((1, 0))
            scoring = hopper.warpgroup_mma(q_parts[part].index(0), k, scoring, use_acc=part > 0, is_async=True)
        score = hopper.warpgroup_mma_wait(0, deps=[scoring])
        weights, shrink, top, total = soften(score, note, top, total, work, PROGRAM, C)
        narrow = weights.to(handed.dtype)
        claim(relay, step)
        handed.index(0).store(narrow)
        columns.index(0).store(shrink)
        hopper.fence_async_shared()
        publish(relay, 0)
        acc *= gl.convert_layout(shrink, ROWS)[:, None]
        acc = hopper.warpgroup_mma(gl.convert_layout(narrow, factor_layout(HALF)), k_parts[0].index(slot), acc)
        release(ring, slot)
    claim(relay, count)
    columns.index(0).store(top)
    whole = tl.sum(total, 1)
    columns.index(1).store(whole)
    publish(relay, 0)
    conclude(0, (acc, narrowed(top), whole), results, strides, given, PROGRAM, C)


@triton.jit
def follow(
    shared: tl.tuple, results: tl.tuple, strides: tl.tuple, given: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr
) -> None:
    _, ring, k_parts, _, relay, handed, columns = shared
    ROWS: tl.constexpr = gl.SliceLayout(1, product_layout(HALF))
    acc = gl.zeros([64, HALF], tl.float32, product_layout(HALF))
    for step in range(given[1]):
        slot = take(ring, step)
        hopper.fence_async_shared()
        take(relay, step)
        acc *= columns.index(0).load(ROWS)[:, None]
        acc = hopper.warpgroup_mma(handed.index(0), k_parts[1].index(slot), acc)
        gather_warps()
        release(ring, slot)
        release(relay, 0)
    take(relay, given[1])
    conclude(
        1,
        (acc, narrowed(columns.index(0).load(ROWS)), narrowed(columns.index(1).load(ROWS))),
        results,
        strides,
        given,
        PROGRAM,
        C,
    )


@gluon.jit(do_not_specialize=["items", "splits"])
def attnfuse_latent_gluon(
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
    """The arguments of `attnfuse_split_kv`."""
    item, tile, split = schedule_splits(items, extent[3], splits, C)
    sequence, tile, needed = sequence_of(tile, tensors, extent, layout, False, C, gl.arange(0, FAN, line_layout(4)))
    if needed:
        job = (item, tile, sequence)
        at = rows_of(job, gl.arange(0, 64, line_layout(4)), extent, C)[0]
        first_key, keys = sequence[3], sequence[4]
        if C.cached:
            first_key, keys = cached_keys(at, (tensors, numbers, keys, sequence[2]), PROGRAM, C)
        env = (tensors, numbers, keys, sequence[2])
        bounds = row_bounds(at, env, PROGRAM, C)
        cache = (extent[2], layout[1], layout[2], tl.min(bounds[0]), tl.max(bounds[1])) if C.cached else 0
        walk = walk_keys(Extra[0], at, tile, bounds, keys, strides[len(strides) - 1], C)
        band = band_tiles(bounds, keys, C.block_kv, C.lower, C.upper)
        start = walk[1] * split // splits
        given = (job, tl.maximum(walk[1] * (split + 1) // splits - start, 0), env, extent)

        DTYPE: tl.constexpr = Q.dtype.element_ty
        stream = (new_ring(2, 129, 2), new_parts(2, DTYPE, C), new_numbers(2, 1, tl.int32))  # 128 threads, and the note
        relay = (new_ring(1, 1, 1), new_tiles(1, 64, 64, DTYPE), new_numbers(2, 64, tl.float32))
        shared = (new_parts(1, DTYPE, C),) + stream + relay  # noqa: RUF005
        results = (Out, Extra, split, splits)
        gl.warp_specialize(
            [
                (lead, (shared, results, strides[3], given, PROGRAM, C)),
                (follow, (shared, results, strides[3], given, PROGRAM, C)),
                (
                    produce,
                    ((Q, Q2), (K, K2), strides, shared, given, (walk, band, start, first_key, cache), PROGRAM, C),
                ),
            ],
            [4, 4],
            [184, 96],
        )
