"""`flash` for sm_90. One warp fetches tiles; warpgroups of 64 rows each consume them.

A consumer starts the scores of one key tile and the weighted values of the tile before it together, and does its
softmax while the second product runs. The result leaves through the buffer that held q, if that is as wide.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.bits import load_words, slot_of
from attnfuse.kernels.memory import source_of
from attnfuse.kernels.sequences import FAN, item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.sm90.pipes import (
    Lane,
    Pair,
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
from attnfuse.kernels.sm90.rows import (
    RowWork,
    begin_rows,
    narrow_columns,
    narrow_rows,
    narrowed,
    no_words,
    note_on,
    soften,
)
from attnfuse.kernels.sm90.tickets import (
    JobQueue,
    TileJob,
    announce,
    dismiss,
    new_jobs,
    next_job,
    next_ticket,
    sequence_in,
)
from attnfuse.kernels.softmax import SoftmaxState, finish, leave_marks
from attnfuse.kernels.summary import Walk, walk_keys
from attnfuse.kernels.tiles import Band, band_tiles, locate, row_bounds, schedule


class Descriptors(NamedTuple):
    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    out: tl.tensor
    q2: tl.tensor
    k2: tl.tensor


class ForwardPipes(NamedTuple):
    """All that lies in shared memory."""

    jobs: JobQueue
    q_lanes: tl.tuple  # one for each consumer
    k_lane: Lane
    v_lane: Lane
    notes: tl.tensor  # the board of `k_lane`
    results: tl.tuple  # each consumer's tiles for its result


class ForwardGiven(NamedTuple):
    """The kernel's arguments, as its partitions take them."""

    scratch: Scratch
    tensors: tl.tuple
    strides: Strides
    extent: Extent
    layout: Layout
    items: tl.tensor
    section: tl.tensor


@triton.jit
def new_lane(
    SLOTS: tl.constexpr, ROWS: tl.constexpr, READERS: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr
) -> Lane:
    """For q or k."""
    tiles = new_tiles(SLOTS, ROWS, C.tile.width, DTYPE)
    ring = new_ring(SLOTS, 1, READERS)
    return Lane(ring, Pair(tiles, new_tiles(SLOTS, ROWS, C.tile.second_width, DTYPE) if C.tile.second else tiles))


@triton.jit
def new_query_lane(DTYPE: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """A consumer's lane, and the tiles for its result."""
    lane = new_lane(C.tile.buffers, 64, 1, DTYPE, C)
    ALIKE: tl.constexpr = C.tile.width == C.tile.value_width
    return lane, lane.tiles.first if ALIKE else new_tiles(C.tile.buffers, 64, C.tile.value_width, DTYPE)


@triton.jit
def fill_lane(lane: Lane, slot: tl.tensor, sources: Pair, first: tl.tensor, length: tl.tensor, C: tl.constexpr) -> None:
    promise(lane.ring, slot, lane.tiles.first.shape[1] * (C.tile.width + (C.tile.second_width if C.tile.second else 0)))
    fetch(lane.ring, slot, lane.tiles.first, sources.first, first, length, C)
    if C.tile.second:
        fetch(lane.ring, slot, lane.tiles.second, sources.second, first, length, C)


@triton.jit
def fetch_keys(
    pipes: ForwardPipes,
    turn: tl.tensor,
    walk: Walk,
    place: tl.tensor,
    band: Band,
    sources: Pair,
    keys: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Gives the tile's first key."""
    note = note_on(walk, place, band, C)
    slot = claim(pipes.k_lane.ring, turn)
    if C.mask.bits:
        write_note(pipes.notes, slot, (note, tl.where((note & 1) != 0, slot_of(walk, place, C.tile.block_kv), -1)))
    else:
        write_note(pipes.notes, slot, (note,))
    fill_lane(pipes.k_lane, slot, sources, (note >> 2) * C.tile.block_kv, keys, C)
    return (note >> 2) * C.tile.block_kv


@triton.jit
def produce(
    operands: Descriptors,
    pipes: ForwardPipes,
    given: ForwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, q_lanes, v_lane = pipes.jobs, pipes.q_lanes, pipes.v_lane
    tensors, strides, extent, layout, items = given.tensors, given.strides, given.extent, given.layout, given.items
    row_tiles = tile_count(extent.rows, layout, C.tile.block_q, C)
    ticket = tl.program_id(0)
    jobs_done = 0
    steps_done = 0
    while ticket < items * row_tiles:
        item, tile = schedule(ticket, items, row_tiles, given.section)
        fan = gl.arange(0, FAN, line_layout(1))
        sequence, tile, needed = sequence_of(row_tiles - 1 - tile, tensors, extent, layout, False, C, fan)
        if needed:
            queries, keys = sequence.queries, sequence.keys
            row = tile * C.tile.block_q + gl.arange(0, C.tile.block_q, line_layout(1))
            at = locate(
                item_in(item, sequence, extent.shape, C), tl.minimum(row, queries - 1), extent.shape, queries, C
            )
            bounds = row_bounds(at, Env(tensors, numbers, keys, queries), PROGRAM, C)
            walk = walk_keys(given.scratch.summary, at, tile, bounds, keys, strides.summary, C)
            band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
            count = tl.maximum(walk.length, 0)
            announce(jobs, jobs_done, TileJob(count, item, tile, sequence), C)
            q_source = source_of(operands.q, at, strides.q, sequence.first_query, C)
            k_source = source_of(operands.k, at, strides.k, sequence.first_key, C)
            v_source = source_of(operands.v, at, strides.v, sequence.first_key, C)
            q_sources = Pair(
                q_source, source_of(operands.q2, at, strides.q2, sequence.first_query, C) if C.tile.second else 0
            )
            k_sources = Pair(
                k_source, source_of(operands.k2, at, strides.k2, sequence.first_key, C) if C.tile.second else 0
            )
            first = 0
            if count > 0:
                first = fetch_keys(pipes, steps_done, walk, 0, band, k_sources, keys, C)
            for part in tl.static_range(len(q_lanes)):
                slot = claim(q_lanes[part].ring, jobs_done)
                fill_lane(q_lanes[part], slot, q_sources, tile * C.tile.block_q + 64 * part, queries, C)
            for place in range(count):  # k runs one tile ahead of v, as it is consumed
                following = first
                if place + 1 < count:
                    following = fetch_keys(pipes, steps_done + 1, walk, place + 1, band, k_sources, keys, C)
                slot = claim(v_lane.ring, steps_done)
                promise(v_lane.ring, slot, C.tile.block_kv * C.tile.value_width)
                fetch(v_lane.ring, slot, v_lane.tiles, v_source, first, keys, C)
                first = following
                steps_done += 1
            jobs_done += 1
        ticket = next_ticket(given.scratch.counter, ticket, items * row_tiles)
    dismiss(jobs, jobs_done, C)


@triton.jit
def read_keys(
    pipes: ForwardPipes,
    slot: tl.tensor,
    tile: tl.tensor,
    work: RowWork,
    given: ForwardGiven,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The note on a key tile, and the slot and the words of its bits. Those arrive while the scores are computed."""
    if C.mask.bits:
        note, edge = read_note(pipes.notes, slot, 2)
        words = no_words()
        if edge >= 0:
            summary, strides, listed = (
                given.scratch.summary,
                given.strides.summary,
                tl.cdiv(work.env.keys, C.tile.block_kv),
            )
            held, streamed = 64 * PART + narrow_rows(), narrow_columns()
            words = load_words(summary, work.at, tile, strides, listed, edge, held, streamed, C.tile.block_q, C)
        result = note, edge, words
    else:
        result = read_note(pipes.notes, slot, 1)[0], -1, 0
    return result


@triton.jit
def start_scores(q: Pair, k_lane: Lane, slot: tl.tensor, C: tl.constexpr) -> tl.tensor:
    score = start_product(q.first, k_lane.tiles.first.index(slot).permute((1, 0)))
    if C.tile.second:
        score = hopper.warpgroup_mma(q.second, k_lane.tiles.second.index(slot).permute((1, 0)), score, is_async=True)
    return score


@triton.jit
def consume(
    PART: tl.constexpr,
    Out: tl.tensor,
    pipes: ForwardPipes,
    given: ForwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, q_lane, k_lane, v_lane = pipes.jobs, pipes.q_lanes[PART], pipes.k_lane, pipes.v_lane
    extent = given.extent
    SCORES: tl.constexpr = product_layout(C.tile.block_kv)
    SUMS: tl.constexpr = product_layout(C.tile.value_width)
    ROWS: tl.constexpr = gl.SliceLayout(1, SUMS)
    jobs_done = 0
    steps_done = 0
    job = next_job(jobs, 0, C)
    while job.steps >= 0:
        sequence = sequence_in(job, extent, C)
        queries, item = sequence.queries, item_in(job.item, sequence, extent.shape, C)
        env = Env(given.tensors, numbers, sequence.keys, queries)
        first_row = job.tile * C.tile.block_q + 64 * PART
        row = first_row + down(64, SCORES)
        at = locate(item, tl.minimum(row, queries - 1), extent.shape, queries, C)
        row_id = row_id_of(job.item, row, sequence, extent.queries, extent.rows, C)
        work = RowWork(at, row_id, row_bounds(at, env, PROGRAM, C), env)
        row_max, row_sum = begin_rows(C)
        acc = gl.zeros([64, C.tile.value_width], tl.float32, SUMS)
        held = take(q_lane.ring, jobs_done)
        q = Pair(q_lane.tiles.first.index(held), q_lane.tiles.second.index(held))
        if job.steps > 0:
            k_slot = take(k_lane.ring, steps_done)
            note, slot, words = read_keys(pipes, k_slot, job.tile, work, given, PART, C)
            score = start_scores(q, k_lane, k_slot, C)
            release_earlier(q_lane.ring, jobs_done, True, C)
            score = hopper.warpgroup_mma_wait(0, deps=[score])
            release(k_lane.ring, k_slot)
            weights, rescale, row_max, row_sum = soften(score, note, row_max, row_sum, work, PROGRAM, C, slot, words)
            factor = gl.convert_layout(weights.to(Out.dtype), factor_layout(C.tile.value_width))
            v_slot = take(v_lane.ring, steps_done)
            for _step in range(1, job.steps):
                k_slot = take(k_lane.ring, steps_done + 1)
                note, slot, words = read_keys(pipes, k_slot, job.tile, work, given, PART, C)
                scoring = start_scores(q, k_lane, k_slot, C)
                summing = hopper.warpgroup_mma(factor, v_lane.tiles.index(v_slot), acc, is_async=True)
                score = hopper.warpgroup_mma_wait(1, deps=[scoring])
                release(k_lane.ring, k_slot)
                weights, rescale, row_max, row_sum = soften(
                    score, note, row_max, row_sum, work, PROGRAM, C, slot, words
                )
                # This wait is a loop, across which ptxas does not hoist the next one above the softmax.
                following = take(v_lane.ring, steps_done + 1)
                acc, factor = hopper.warpgroup_mma_wait(0, deps=[summing, factor])
                release(v_lane.ring, v_slot)
                v_slot = following
                factor = gl.convert_layout(weights.to(Out.dtype), factor_layout(C.tile.value_width))
                acc *= gl.convert_layout(rescale, ROWS)[:, None]
                steps_done += 1
            acc = hopper.warpgroup_mma(factor, v_lane.tiles.index(v_slot), acc)
            release(v_lane.ring, v_slot)
            steps_done += 1
        else:
            release_earlier(q_lane.ring, jobs_done, True, C)

        row = first_row + narrow_rows()
        at = locate(item, tl.minimum(row, queries - 1), extent.shape, queries, C)
        scale, unfit, stats = finish(SoftmaxState(1.0, narrowed(row_max), tl.sum(row_sum, 1)), at, env, PROGRAM, C)
        out = pipes.results[PART].index(held)
        out.store((acc * gl.convert_layout(scale, SUMS)).to(Out.dtype))
        hopper.fence_async_shared()
        gather_warps()
        send(out, source_of(Out, at, given.strides.out, sequence.first_query, C), first_row, queries, C)
        row_id = row_id_of(job.item, row, sequence, extent.queries, extent.rows, C)
        leave_marks(given.scratch, row_id, row < queries, unfit, stats, extent.plane, env, PROGRAM, C)
        if C.tile.buffers == 1:
            release_sent(q_lane.ring, jobs_done)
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
    """The arguments of `attnfuse_flash`."""
    PARTS: tl.constexpr = C.tile.block_q // 64
    lane, result = new_query_lane(Q.dtype, C)
    q_lanes: tl.tuple = (lane,)
    results: tl.tuple = (result,)
    if PARTS == 2:
        other, other_result = new_query_lane(Q.dtype, C)
        q_lanes, results = (lane, other), (result, other_result)  # with `+`, Triton 3.6 would drop a lane's names
    k_lane = new_lane(C.tile.stages, C.tile.block_kv, PARTS, Q.dtype, C)
    v_lane = Lane(
        new_ring(C.tile.stages, 1, PARTS), new_tiles(C.tile.stages, C.tile.block_kv, C.tile.value_width, Q.dtype)
    )
    notes = new_numbers(C.tile.stages * (2 if C.mask.bits else 1), 1, tl.int32)
    pipes = ForwardPipes(new_jobs(PARTS, C), q_lanes, k_lane, v_lane, notes, results)
    operands = Descriptors(Q, K, V, Out, Q2, K2)
    # `numbers` stays apart: an assignment would hide its strides of 1 from all partitions but the first.
    given = ForwardGiven(scratch, tensors, strides, extent, layout, items, section)
    if C.tile.block_q == 64:
        gl.warp_specialize(
            [
                (consume, (0, operands.out, pipes, given, numbers, PROGRAM, C)),
                (produce, (operands, pipes, given, numbers, PROGRAM, C)),
            ],
            [1],
            [C.tile.spare],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, operands.out, pipes, given, numbers, PROGRAM, C)),
                (consume, (1, operands.out, pipes, given, numbers, PROGRAM, C)),
                (produce, (operands, pipes, given, numbers, PROGRAM, C)),
            ],
            [4, 1],
            [C.tile.registers, C.tile.spare],
        )
