"""The backward's pass over keys for sm_90. A job is 128 keys; each of two warpgroups sums dk and dv for 64 of them.

Scores are transposed, as in the portable kernel. In the fused form the warpgroups swap their gradients of the scores
through shared memory, and each adds half of the step's dq to `Sums`, which `sums.py` describes.

The rows that stream by, and their sums, stay in L2 only if the jobs that share them come at about the same time. So
items run one after another, but for a last section that evens out the end; and a job starts from its last row, which
under most masks its neighbours have in common.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, LaneStrides, Layout
from attnfuse.kernels.bits import bit_of, load_words, slot_of
from attnfuse.kernels.gradient import KeySums, Planes, RowTerms, ScorePlace, pull_back, row_terms
from attnfuse.kernels.memory import source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import FAN, Sequence, item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.shares import share_of, target_of
from attnfuse.kernels.sm90.pipes import (
    Lane,
    Trio,
    across,
    await_turn,
    claim,
    down,
    factor_layout,
    fetch,
    gather_warps,
    line_layout,
    new_barriers,
    new_numbers,
    new_ring,
    new_tiles,
    product_layout,
    promise,
    publish,
    read_note,
    release,
    release_earlier,
    release_sent,
    send,
    send_to_add,
    start_product,
    take,
    tile_layout,
    write_note,
)
from attnfuse.kernels.sm90.rows import narrow_columns, narrow_rows, no_words, unpacked
from attnfuse.kernels.sm90.sums import first_block, in_register_order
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
from attnfuse.kernels.summary import step_of, walk_rows
from attnfuse.kernels.tiles import hide, locate, row_bounds, schedule


class BackwardPipes(NamedTuple):
    """All that lies in shared memory. `swapped` and `staging` are 0 but in the fused form."""

    jobs: JobQueue
    held: Lane  # the job's keys
    streamed: Lane  # the rows
    notes: tl.tensor  # the board of `streamed`
    terms: tl.tensor  # two lines for each of its slots: `row_max` and delta
    swapped: tl.tensor  # the gradients of the scores
    meeting: tl.tensor  # the consumers' barrier
    staging: tl.tensor  # each consumer's block of dq


class BackwardGiven(NamedTuple):
    """The kernel's arguments, as its partitions take them."""

    scratch: BackwardScratch
    tensors: tl.tuple
    strides: LaneStrides
    extent: Extent
    layout: Layout
    items: tl.tensor
    section: tl.tensor
    group: tl.tensor
    alike: tl.tensor
    shares: tl.tensor


class KeyWork(NamedTuple):
    """What stays the same for all the steps of a consumer's job."""

    first_key: tl.tensor
    column: tl.tensor
    sequence: Sequence
    extent: Extent
    env: Env


@triton.jit
def new_lane(
    SLOTS: tl.constexpr, ROWS: tl.constexpr, WRITERS: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr
) -> Lane:
    first, value = new_tiles(SLOTS, ROWS, C.tile.width, DTYPE), new_tiles(SLOTS, ROWS, C.tile.value_width, DTYPE)
    second = new_tiles(SLOTS, ROWS, C.tile.second_width, DTYPE) if C.tile.second else first
    return Lane(new_ring(SLOTS, WRITERS, 2), Trio(first, value, second))


@triton.jit
def fill_lane(
    lane: Lane,
    slot: tl.tensor,
    operands: Trio,
    strides: tl.tuple,
    at: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`start` and `length` are the sequence's."""
    WIDTH: tl.constexpr = C.tile.width + C.tile.value_width + (C.tile.second_width if C.tile.second else 0)
    promise(lane.ring, slot, lane.tiles.first.shape[1] * WIDTH)
    for part in tl.static_range(3 if C.tile.second else 2):
        source = source_of(operands[part], at, strides[part], start, C)
        fetch(lane.ring, slot, lane.tiles[part], source, first, length, C)


@triton.jit
def origin_of(index: tl.tensor, sequence: Sequence, shape: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Query 0 of an item of q."""
    return locate(
        item_in(tl.cast(index, tl.int32), sequence, shape, C), tl.cast(0, tl.int32), shape, sequence.queries, C
    )


@triton.jit
def produce(
    keyed: Trio,
    queried: Trio,
    pipes: BackwardPipes,
    given: BackwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, held, streamed = pipes.jobs, pipes.held, pipes.streamed
    scratch, tensors, strides, extent, layout = given.scratch, given.tensors, given.strides, given.extent, given.layout
    items, section, group, alike = given.items, given.section, given.group, given.alike
    shares = given.shares if C.pass_.split else 1
    shape, key_tiles = extent.shape, tile_count(extent.keys, layout, C.tile.block_kv, C)
    planes = Planes(scratch.stats, scratch.delta, tl.cast(extent.plane, tl.int64))
    ticket = tl.program_id(0)
    jobs_done = 0
    steps_done = 0
    while ticket < items * key_tiles:
        item, key_tile = ticket // key_tiles, ticket % key_tiles
        if item >= items - section:
            item, key_tile = schedule(ticket, items, key_tiles, section)
        fan = gl.arange(0, FAN, line_layout(1))
        sequence, key_tile, needed = sequence_of(key_tile, tensors, extent, layout, True, C, fan)
        if needed:
            env = Env(tensors, numbers, sequence.keys, sequence.queries)
            column = gl.arange(0, C.tile.block_kv, line_layout(1))
            steps, eldest = 0, item // shares * group
            for leader in range(eldest, eldest + group, alike):
                at = origin_of(leader, sequence, shape, C)
                count = walk_rows(scratch.summary, at, key_tile, column, env, strides.summary, PROGRAM, C).length
                mine = share_of(0, tl.maximum(count, 0) * alike, item % shares, shares, C)
                steps += mine.stop - mine.start
            announce(jobs, jobs_done, TileJob(steps, item, key_tile, sequence), C)
            origin = origin_of(eldest, sequence, shape, C)
            buffer, first_key = claim(held.ring, jobs_done), key_tile * C.tile.block_kv
            fill_lane(held, buffer, keyed, strides.held, origin, sequence.first_key, sequence.keys, first_key, C)
            for leader in range(eldest, eldest + group, alike):
                at = origin_of(leader, sequence, shape, C)
                walk = walk_rows(scratch.summary, at, key_tile, column, env, strides.summary, PROGRAM, C)
                mine = share_of(0, tl.maximum(walk.length, 0) * alike, item % shares, shares, C)
                for back in range(mine.start // alike, tl.cdiv(mine.stop, alike) if C.pass_.split else walk.length):
                    place = walk.length - 1 - back
                    tile, edge, clear = step_of(walk, place, scratch.summary is not None)
                    edge &= clear == 0
                    row = tile * C.tile.block_q + gl.arange(0, C.tile.block_q, line_layout(1))
                    lowest = tl.maximum(mine.start - back * alike, 0) if C.pass_.split else 0
                    beyond = tl.minimum(mine.stop - back * alike, alike) if C.pass_.split else alike
                    for index in range(leader + lowest, leader + beyond):
                        member = tl.cast(index, tl.int32)
                        row_id = row_id_of(member, row, sequence, extent.queries, extent.queries, C)
                        terms = row_terms(planes, row_id, row < sequence.queries, "shown", C)
                        slot = claim(streamed.ring, steps_done)
                        own = origin_of(member, sequence, shape, C)
                        start, first = sequence.first_query, tile * C.tile.block_q
                        fill_lane(streamed, slot, queried, strides.streamed, own, start, sequence.queries, first, C)
                        if C.mask.bits:
                            write_note(
                                pipes.notes, slot, (member, 2 * tile + edge, slot_of(walk, place, C.tile.block_q))
                            )
                        else:
                            write_note(pipes.notes, slot, (member, 2 * tile + edge))
                        pipes.terms.index(2 * slot).store(terms.row_max)
                        pipes.terms.index(2 * slot + 1).store(terms.delta)
                        publish(streamed.ring, slot)
                        steps_done += 1
            jobs_done += 1
        ticket = next_ticket(scratch.counter, ticket, items * key_tiles)
    dismiss(jobs, jobs_done, C)


@triton.jit
def meet(barrier: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Waits for the other consumer. What both wrote can then be multiplied or sent. Gives the next turn."""
    hopper.fence_async_shared()
    gather_warps()
    hopper.mbarrier.arrive(barrier.index(0))
    await_turn(barrier, turn, 0)
    return turn + 1


@triton.jit
def start_adding(total: tl.tensor, left: tl.tensor, right: tl.tensor, factors: tl.tuple) -> tl.tuple:
    """The running sum, and `factors` with one more that must stay in its registers."""
    factor = gl.convert_layout(left, factor_layout(right.shape[1]))
    return hopper.warpgroup_mma(factor, right, total, is_async=True), factors + (factor,)  # noqa: RUF005


@triton.jit
def add_block(Sums: tl.tensor, block: tl.tensor, product: tl.tensor, staging: tl.tensor) -> None:
    """By the copy engine. Atomic adds from registers would hold up the warps for a quarter of their time."""
    hopper.tma.store_wait(0)
    gather_warps()
    staging.store(in_register_order(hopper.warpgroup_mma_wait(0, deps=[product])))
    hopper.fence_async_shared()
    gather_warps()
    send_to_add(Sums, (64 * block, 0), staging)


@triton.jit
def edge_words(
    member: tl.tensor,
    note: tl.tensor,
    slot: tl.tensor,
    work: KeyWork,
    given: BackwardGiven,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The bits of an edge. Those that the summary lacks are worked out before the scores take the registers."""
    ROWS: tl.constexpr = C.tile.block_q
    words = no_words()
    if (note & 1) != 0:
        shape, queries, env = work.extent.shape, work.sequence.queries, work.env
        if slot >= 0:
            origin, tile = origin_of(member, work.sequence, shape, C), work.first_key // C.tile.block_kv
            summary, strides, listed = given.scratch.summary, given.strides.summary, tl.cdiv(queries, ROWS)
            held, streamed = 64 * PART + narrow_rows(), narrow_columns()
            words = load_words(summary, origin, tile, strides, listed, slot, held, streamed, C.tile.block_kv, C)
        else:
            for first in tl.static_range(0, ROWS, 8):
                row = tl.minimum((note >> 1) * ROWS + first + narrow_columns(), queries - 1)
                at, column = locate(member, row, shape, queries, C), 64 * PART + narrow_rows()
                ones = no_words() + (1 << bit_of(first + narrow_columns()))
                words |= hide(ones, 0, at, work.first_key, column, row_bounds(at, env, PROGRAM, C), env, PROGRAM, C)
    return words


@triton.jit
def start_sums(
    sums: KeySums,
    own: Trio,
    pipes: BackwardPipes,
    slot: tl.tensor,
    swapped: tl.tensor,
    work: KeyWork,
    given: BackwardGiven,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """One row tile, slab by slab, against the consumer's `own` keys. Gives its running sums, then their factors.

    A sum that this launch leaves out has another in its place.
    """
    streamed, sequence, extent = pipes.streamed.tiles, work.sequence, work.extent
    SCORES: tl.constexpr = product_layout(C.tile.slab)
    notes = read_note(pipes.notes, slot, 3 if C.mask.bits else 2)
    member, note = notes[:2]
    item, queries = item_in(member, sequence, extent.shape, C), sequence.queries
    words = edge_words(member, note, notes[len(notes) - 1], work, given, PART, PROGRAM, C) if C.mask.bits else 0
    # Triton 3.6 crashes on a load in a dead branch.
    MASKED: tl.constexpr = C.mask.lower or C.mask.upper or (C.mask.keep or C.mask.overhangs)
    dk, dv, dk2 = sums
    factors: tl.tuple = ()
    for slab in tl.static_range(0, C.tile.block_q, C.tile.slab):
        q = streamed.first.index(slot).slice(slab, C.tile.slab)
        grad = streamed.value.index(slot).slice(slab, C.tile.slab)
        q2 = streamed.second.index(slot).slice(slab, C.tile.slab)
        scoring = start_product(own.first, q.permute((1, 0)))
        if C.tile.second:
            scoring = hopper.warpgroup_mma(own.second, q2.permute((1, 0)), scoring, is_async=True)
        dp_product = start_product(own.value, grad.permute((1, 0))) if C.pass_.to_keys else scoring
        row = tl.multiple_of((note >> 1) * C.tile.block_q, C.tile.block_q) + slab + across(C.tile.slab, SCORES)
        at = locate(item, tl.minimum(row, queries - 1) if C.mask.overhangs_rows else row, extent.shape, queries, C)
        row_id = row_id_of(member, row, sequence, extent.queries, extent.queries, C)
        where = ScorePlace(at, row, row_id, work.first_key, work.column, work.env)
        score, dp = hopper.warpgroup_mma_wait(0, deps=(scoring, dp_product) + factors)[:2]  # noqa: RUF005
        row_max = pipes.terms.index(2 * slot).slice(slab, C.tile.slab).load(gl.SliceLayout(0, SCORES))[None, :]
        delta = pipes.terms.index(2 * slot + 1).slice(slab, C.tile.slab).load(gl.SliceLayout(0, SCORES))[None, :]
        if MASKED and (note & 1) != 0:
            kept = unpacked(words, slab, C.tile.slab) if C.mask.bits else None
            used, dscore = pull_back(
                score, dp, RowTerms(row_max, 0.0, delta), True, where, q.dtype, "shown", PROGRAM, C, kept
            )
        else:
            used, dscore = pull_back(
                score, dp, RowTerms(row_max, 0.0, delta), False, where, q.dtype, "plain", PROGRAM, C
            )
        factors = ()
        if C.pass_.to_values:
            dv, factors = start_adding(dv, used, grad, factors)
        if C.pass_.to_keys:
            dk, factors = start_adding(dk, dscore, q, factors)
            if C.tile.second:
                dk2, factors = start_adding(dk2, dscore, q2, factors)
        if C.pass_.fused:
            swapped.slice(slab, C.tile.slab, 1).store(dscore)
    keyed = dk if C.pass_.to_keys else dv
    return (keyed, dv if C.pass_.to_values else dk, dk2 if C.tile.second and C.pass_.to_keys else keyed) + factors  # noqa: RUF005


@triton.jit
def half_of(PART: tl.constexpr, held: Trio, slot: tl.tensor) -> Trio:
    """A consumer's k, v and second k."""
    k, v = held.first.index(slot).slice(64 * PART, 64), held.value.index(slot).slice(64 * PART, 64)
    return Trio(k, v, held.second.index(slot).slice(64 * PART, 64))


@triton.jit
def write_back(
    sums: KeySums, own: Trio, meeting: tl.tensor, meetings: tl.tensor, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The gradients take the place of k and v. Gives the count of meetings."""
    slope, kept_scale = uniform("constant_slope", env, PROGRAM), uniform("kept_scale", env, PROGRAM)
    if C.pass_.to_values:
        own.value.store((sums.dv * kept_scale).to(own.value.dtype))
    if C.pass_.fused:  # the other's last dq reads all of k
        meetings = meet(meeting, meetings)
    if C.pass_.to_keys:
        own.first.store((sums.dk * slope).to(own.first.dtype))
        if C.tile.second:
            own.second.store((sums.dk2 * slope).to(own.second.dtype))
    return meet(meeting, meetings)


@triton.jit
def consume(
    PART: tl.constexpr,
    targets: Trio,
    Sums: tl.tensor,
    pipes: BackwardPipes,
    given: BackwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, held, streamed, swapped, staging = pipes.jobs, pipes.held, pipes.streamed, pipes.swapped, pipes.staging
    extent = given.extent
    jobs_done = 0
    steps_done = 0
    meetings = 0
    job = next_job(jobs, 0, C)
    while job.steps >= 0:
        sequence = sequence_in(job, extent, C)
        env = Env(given.tensors, numbers, sequence.keys, sequence.queries)
        first_key = tl.multiple_of(job.tile * C.tile.block_kv, C.tile.block_kv)
        work = KeyWork(first_key, 64 * PART + down(64, product_layout(C.tile.slab)), sequence, extent, env)
        dk = gl.zeros([64, C.tile.width], tl.float32, product_layout(C.tile.width))
        dv = gl.zeros([64, C.tile.value_width], tl.float32, product_layout(C.tile.value_width))
        dk2 = gl.zeros([64, C.tile.second_width], tl.float32, product_layout(C.tile.second_width))
        buffer = take(held.ring, jobs_done)
        for step in range(job.steps):
            # The sign is 0. If the buffer looked fixed, the addresses of all products would be kept, and spill.
            moving = buffer + (steps_done >> 31)
            slot = take(streamed.ring, steps_done)
            mine = swapped.index(steps_done & 1).slice(64 * PART, 64) if C.pass_.fused else 0
            own = half_of(PART, held.tiles, moving)
            running = start_sums(KeySums(dk, dv, dk2), own, pipes, slot, mine, work, given, PART, PROGRAM, C)
            if C.pass_.fused:
                member, note = read_note(pipes.notes, slot, 3 if C.mask.bits else 2)[:2]
                meetings = meet(pipes.meeting, meetings)
                both, all_k = swapped.index(steps_done & 1), held.tiles.first.index(moving)
                left = (both.slice(64 * PART, 64, 1) if C.tile.block_q == 128 else both).permute((1, 0))
                dq = start_product(left, all_k if C.tile.block_q == 128 else all_k.slice(64 * PART, 64, 1))
            ended = KeySums(*hopper.warpgroup_mma_wait(1 if C.pass_.fused else 0, deps=running)[:3])
            dk = ended.dk if C.pass_.to_keys else dk
            dv = ended.dv if C.pass_.to_values else dv
            dk2 = ended.dk2 if C.tile.second and C.pass_.to_keys else dk2
            gather_warps()
            release(streamed.ring, slot)
            release_earlier(held.ring, jobs_done, step == 0, C)
            if C.pass_.fused:
                block = first_block(member, note >> 1, sequence, extent, given.layout, C)
                add_block(Sums, block + PART, dq, staging.index(PART))
                if C.tile.second:  # noqa: SIM102 (one is decided at compile time)
                    if (steps_done & 1) == PART:
                        add_block(
                            Sums, block + 2, start_product(left, held.tiles.second.index(moving)), staging.index(PART)
                        )
            steps_done += 1
        release_earlier(held.ring, jobs_done, job.steps == 0, C)

        meetings = write_back(
            KeySums(dk, dv, dk2), half_of(PART, held.tiles, buffer), pipes.meeting, meetings, env, PROGRAM, C
        )
        shares = given.shares if C.pass_.split else 1
        origin, share = origin_of(job.item // shares * given.group, sequence, extent.shape, C), job.item % shares
        for part in tl.static_range(PART, 3 if C.tile.second else 2, 2):
            if C.pass_.to_values if part == 1 else C.pass_.to_keys:
                target = target_of(targets[part], origin, given.strides.written[part], sequence.first_key, share, C)
                send(held.tiles[part].index(buffer), target, first_key, sequence.keys, C)
        if C.tile.buffers == 1:
            release_sent(held.ring, jobs_done)
        jobs_done += 1
        job = next_job(jobs, jobs_done, C)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["items", "section", "shares"])
def attnfuse_backward_gluon(
    K: tl.tensor,
    V: tl.tensor,
    K2: tl.tensor,
    Q: tl.tensor,
    Grad: tl.tensor,
    Q2: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    DK2: tl.tensor,
    Sums: tl.tensor,
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: LaneStrides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    shares: tl.tensor,
    alike: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`items` counts the shares of those of k. Each has `group` items of q, which are visited `alike` at a time."""
    held = new_lane(C.tile.buffers, C.tile.block_kv, 1, K.dtype, C)
    streamed = new_lane(C.tile.stages, C.tile.block_q, 2, K.dtype, C)
    notes = new_numbers((4 if C.mask.bits else 2) * C.tile.stages, 1, tl.int32)
    terms = new_numbers(2 * C.tile.stages, C.tile.block_q, tl.float32)
    swapped = (
        gl.allocate_shared_memory(K.dtype, [2, C.tile.block_kv, C.tile.block_q], tile_layout(C.tile.slab))
        if C.pass_.fused
        else 0
    )
    staging = gl.allocate_shared_memory(tl.float32, [2, 64, 64], Sums.layout) if C.pass_.fused else 0
    pipes = BackwardPipes(new_jobs(2, C), held, streamed, notes, terms, swapped, new_barriers(1, 2), staging)
    keyed, queried, targets = Trio(K, V, K2), Trio(Q, Grad, Q2), Trio(DK, DV, DK2)
    # `numbers` stays apart: an assignment would hide its strides of 1 from all partitions but the first.
    given = BackwardGiven(scratch, tensors, strides, extent, layout, items, section, group, alike, shares)
    gl.warp_specialize(
        [
            (consume, (0, targets, Sums, pipes, given, numbers, PROGRAM, C)),
            (consume, (1, targets, Sums, pipes, given, numbers, PROGRAM, C)),
            (produce, (keyed, queried, pipes, given, numbers, PROGRAM, C)),
        ],
        [4, 1],
        [C.tile.registers, C.tile.spare],
    )
