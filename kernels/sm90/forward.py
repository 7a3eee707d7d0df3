"""`flash` for sm_90. One warp fetches tiles; warpgroups of 64 rows each consume them.

A consumer starts the scores of one key tile and the weighted values of the tile before it together, and does its
softmax while the second product runs. The result leaves through the buffer that held q, if that is as wide.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.memory import source_of
from attnfuse.kernels.sequences import FAN, item_in, sequence_of, slot_of, tile_count
from attnfuse.kernels.sm90.pipes import (
    claim,
    down,
    factor_layout,
    fetch,
    gather_warps,
    line_layout,
    new_numbers,
    new_ring,
    new_tiles,
    product_layout,
    promise,
    read_note,
    release,
    release_earlier,
    release_sent,
    send,
    start_product,
    take,
    write_note,
)
from attnfuse.kernels.sm90.rows import begin_rows, narrow_rows, narrowed, note_on, soften
from attnfuse.kernels.sm90.tickets import announce, dismiss, new_jobs, next_job, next_ticket, sequence_in
from attnfuse.kernels.softmax import finish, leave_marks
from attnfuse.kernels.summary import walk_keys
from attnfuse.kernels.tiles import band_tiles, locate, row_bounds, schedule


@triton.jit
def new_lane(
    SLOTS: tl.constexpr, ROWS: tl.constexpr, READERS: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """A ring for q or k, with the tiles of both products."""
    tiles = new_tiles(SLOTS, ROWS, C.width, DTYPE)
    return new_ring(SLOTS, 1, READERS), tiles, new_tiles(SLOTS, ROWS, C.second_width, DTYPE) if C.second else tiles


@triton.jit
def fill_lane(
    lane: tl.tuple, slot: tl.tensor, sources: tl.tuple, first: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    promise(lane[0], slot, lane[1].shape[1] * (C.width + (C.second_width if C.second else 0)))
    fetch(lane[0], slot, lane[1], sources[0], first, length, C)
    if C.second:
        fetch(lane[0], slot, lane[2], sources[1], first, length, C)


@triton.jit
def fetch_keys(
    shared: tl.tuple,
    turn: tl.tensor,
    note: tl.tensor,
    sources: tl.tuple,
    keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Gives the tile's first key."""
    slot = claim(shared[2][0], turn)
    write_note(shared[4], slot, (note,))
    fill_lane(shared[2], slot, sources, (note >> 2) * C.block_kv, keys, C)
    return (note >> 2) * C.block_kv


@triton.jit
def produce(
    operands: tl.tuple, shared: tl.tuple, given: tl.tuple, numbers: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr
) -> None:
    jobs, q_lanes, _, v_lane, _, _ = shared
    Extra, tensors, strides, extent, layout, items, section = given
    row_tiles = tile_count(extent[3], layout, C.block_q, C)
    ticket = tl.program_id(0)
    jobs_done = 0
    steps_done = 0
    while ticket < items * row_tiles:
        item, tile = schedule(ticket, items, row_tiles, section)
        fan = gl.arange(0, FAN, line_layout(1))
        sequence, tile, needed = sequence_of(row_tiles - 1 - tile, tensors, extent, layout, False, C, fan)
        if needed:
            queries, keys = sequence[2], sequence[4]
            row = tile * C.block_q + gl.arange(0, C.block_q, line_layout(1))
            at = locate(item_in(item, sequence, extent[0], C), tl.minimum(row, queries - 1), extent[0], queries, C)
            bounds = row_bounds(at, (tensors, numbers, keys, queries), PROGRAM, C)
            walk = walk_keys(Extra[0], at, tile, bounds, keys, strides[len(strides) - 1], C)
            band = band_tiles(bounds, keys, C.block_kv, C.lower, C.upper)
            count = tl.maximum(walk[1], 0)
            announce(jobs, jobs_done, (count, item, tile), sequence, C)
            q_source = source_of(operands[0], at, strides[0], sequence[1], C)
            k_source = source_of(operands[1], at, strides[1], sequence[3], C)
            v_source = source_of(operands[2], at, strides[2], sequence[3], C)
            q_sources = (q_source, source_of(operands[4], at, strides[4], sequence[1], C) if C.second else 0)
            k_sources = (k_source, source_of(operands[5], at, strides[5], sequence[3], C) if C.second else 0)
            first = 0
            if count > 0:
                first = fetch_keys(shared, steps_done, note_on(walk, 0, band, C), k_sources, keys, C)
            for part in tl.static_range(len(q_lanes)):
                slot = claim(q_lanes[part][0], jobs_done)
                fill_lane(q_lanes[part], slot, q_sources, tile * C.block_q + 64 * part, queries, C)
            for place in range(count):  # k runs one tile ahead of v, as it is consumed
                following = first
                if place + 1 < count:
                    following = fetch_keys(
                        shared, steps_done + 1, note_on(walk, place + 1, band, C), k_sources, keys, C
                    )
                slot = claim(v_lane[0], steps_done)
                promise(v_lane[0], slot, C.block_kv * C.value_width)
                fetch(v_lane[0], slot, v_lane[1], v_source, first, keys, C)
                first = following
                steps_done += 1
            jobs_done += 1
        ticket = next_ticket(Extra[5], ticket, items * row_tiles)
    dismiss(jobs, jobs_done, C)


@triton.jit
def start_scores(q: tl.tuple, k_lane: tl.tuple, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    score = start_product(q[0], k_lane[1].index(slot).permute((1, 0)))
    if C.second:
        score = hopper.warpgroup_mma(q[1], k_lane[2].index(slot).permute((1, 0)), score, is_async=True)
    return score


@triton.jit
def consume(
    PART: tl.constexpr,
    Out: tl.tensor,
    shared: tl.tuple,
    given: tl.tuple,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, q_lanes, k_lane, v_lane, notes, results = shared
    Extra, tensors, strides, extent, _, _, _ = given
    SCORES: tl.constexpr = product_layout(C.block_kv)
    SUMS: tl.constexpr = product_layout(C.value_width)
    ROWS: tl.constexpr = gl.SliceLayout(1, SUMS)
    q_lane = q_lanes[PART]
    jobs_done = 0
    steps_done = 0
    job = next_job(jobs, 0, C)
    while job[0] >= 0:
        sequence = sequence_in(job, extent, C)
        queries, item = sequence[2], item_in(job[1], sequence, extent[0], C)
        env = (tensors, numbers, sequence[4], queries)
        first_row = job[2] * C.block_q + 64 * PART
        row = first_row + down(64, SCORES)
        at = locate(item, tl.minimum(row, queries - 1), extent[0], queries, C)
        work = (at, slot_of(job[1], row, sequence, extent[1], extent[3], C), row_bounds(at, env, PROGRAM, C), env)
        top, total = begin_rows(C)
        acc = gl.zeros([64, C.value_width], tl.float32, SUMS)
        held = take(q_lane[0], jobs_done)
        q = (q_lane[1].index(held), q_lane[2].index(held))
        if job[0] > 0:
            k_slot = take(k_lane[0], steps_done)
            note = read_note(notes, k_slot, 1)[0]
            score = start_scores(q, k_lane, k_slot, C)
            release_earlier(q_lane[0], jobs_done, True, C)
            score = hopper.warpgroup_mma_wait(0, deps=[score])
            release(k_lane[0], k_slot)
            weights, shrink, top, total = soften(score, note, top, total, work, PROGRAM, C)
            factor = gl.convert_layout(weights.to(Out.dtype), factor_layout(C.value_width))
            v_slot = take(v_lane[0], steps_done)
            for _step in range(1, job[0]):
                k_slot = take(k_lane[0], steps_done + 1)
                note = read_note(notes, k_slot, 1)[0]
                scoring = start_scores(q, k_lane, k_slot, C)
                summing = hopper.warpgroup_mma(factor, v_lane[1].index(v_slot), acc, is_async=True)
                score = hopper.warpgroup_mma_wait(1, deps=[scoring])
                release(k_lane[0], k_slot)
                weights, shrink, top, total = soften(score, note, top, total, work, PROGRAM, C)
                # This wait is a loop, across which ptxas does not hoist the next one above the softmax.
                following = take(v_lane[0], steps_done + 1)
                acc, factor = hopper.warpgroup_mma_wait(0, deps=[summing, factor])
                release(v_lane[0], v_slot)
                v_slot = following
                factor = gl.convert_layout(weights.to(Out.dtype), factor_layout(C.value_width))
                acc *= gl.convert_layout(shrink, ROWS)[:, None]
                steps_done += 1
            acc = hopper.warpgroup_mma(factor, v_lane[1].index(v_slot), acc)
            release(v_lane[0], v_slot)
            steps_done += 1
        else:
            release_earlier(q_lane[0], jobs_done, True, C)

        row = first_row + narrow_rows()
        at = locate(item, tl.minimum(row, queries - 1), extent[0], queries, C)
        scale, unfit, stats = finish((1.0, narrowed(top), tl.sum(total, 1)), at, env, PROGRAM, C)
        out = results[PART].index(held)
        out.store((acc * gl.convert_layout(scale, SUMS)).to(Out.dtype))
        hopper.fence_async_shared()
        gather_warps()
        send(out, source_of(Out, at, strides[3], sequence[1], C), first_row, queries, C)
        slot = slot_of(job[1], row, sequence, extent[1], extent[3], C)
        leave_marks(Extra, slot, row < queries, unfit, stats, extent[4], C)
        if C.buffers == 1:
            release_sent(q_lane[0], jobs_done)
        jobs_done += 1
        job = next_job(jobs, jobs_done, C)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["items", "section"])
def attnfuse_flash_gluon(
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
    """The arguments of `attnfuse_flash`, with the counter of tickets last in `Extra`."""
    PARTS: tl.constexpr = C.block_q // 64
    q_lanes: tl.tuple = ()
    results: tl.tuple = ()
    for _part in tl.static_range(PARTS):
        lane = new_lane(C.buffers, 64, 1, Q.dtype, C)
        q_lanes += (lane,)
        results += (lane[1] if C.width == C.value_width else new_tiles(C.buffers, 64, C.value_width, Q.dtype),)
    k_lane = new_lane(C.stages, C.block_kv, PARTS, Q.dtype, C)
    v_lane = (new_ring(C.stages, 1, PARTS), new_tiles(C.stages, C.block_kv, C.value_width, Q.dtype))
    shared = (new_jobs(PARTS, C), q_lanes, k_lane, v_lane, new_numbers(C.stages, 1, tl.int32), results)
    operands = (Q, K, V, Out, Q2, K2)
    # `numbers` stays apart: an assignment would hide its strides of 1 from all partitions but the first.
    given = (Extra, tensors, strides, extent, layout, items, section)
    if C.block_q == 64:
        gl.warp_specialize(
            [
                (consume, (0, operands[3], shared, given, numbers, PROGRAM, C)),
                (produce, (operands, shared, given, numbers, PROGRAM, C)),
            ],
            [1],
            [C.spare],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, operands[3], shared, given, numbers, PROGRAM, C)),
                (consume, (1, operands[3], shared, given, numbers, PROGRAM, C)),
                (produce, (operands, shared, given, numbers, PROGRAM, C)),
            ],
            [4, 1],
            [C.registers, C.spare],
        )
