"""The backward's pass over keys for sm_90. A job is 128 keys; each of two warpgroups sums dk and dv for 64 of them.

Scores are transposed, as in the portable kernel. In the fused form the warpgroups swap their gradients of the scores
through shared memory, and each adds half of the step's dq to `Sums`, which `sums.py` describes.

The rows that stream by, and their sums, stay in L2 only if the jobs that share them come at about the same time. So
items run one after another, but for a last section that evens out the end; and a job starts from its last row, which
under most masks its neighbours have in common.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.gradient import pull_back, row_terms
from attnfuse.kernels.memory import source_of
from attnfuse.kernels.sequences import FAN, item_in, sequence_of, slot_of, tile_count
from attnfuse.kernels.sm90.pipes import (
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
from attnfuse.kernels.sm90.sums import first_block, in_register_order
from attnfuse.kernels.sm90.tickets import announce, dismiss, new_jobs, next_job, next_ticket, sequence_in
from attnfuse.kernels.summary import step_of, walk_rows
from attnfuse.kernels.tiles import locate, schedule


@triton.jit
def new_lane(
    SLOTS: tl.constexpr, ROWS: tl.constexpr, WRITERS: tl.constexpr, DTYPE: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """A ring with tiles of k, v and the second k; or of q, the result's gradient and the second q."""
    first, value = new_tiles(SLOTS, ROWS, C.width, DTYPE), new_tiles(SLOTS, ROWS, C.value_width, DTYPE)
    second = new_tiles(SLOTS, ROWS, C.second_width, DTYPE) if C.second else first
    return new_ring(SLOTS, WRITERS, 2), first, value, second


@triton.jit
def fill_lane(
    lane: tl.tuple,
    slot: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    at: tl.tuple,
    span: tl.tuple,
    first: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`span` is the sequence's start and length."""
    promise(lane[0], slot, lane[1].shape[1] * (C.width + C.value_width + (C.second_width if C.second else 0)))
    for part in tl.static_range(3 if C.second else 2):
        fetch(
            lane[0], slot, lane[part + 1], source_of(operands[part], at, strides[part], span[0], C), first, span[1], C
        )


@triton.jit
def origin_of(index: tl.tensor, sequence: tl.tuple, shape: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Query 0 of an item of q."""
    return locate(item_in(tl.cast(index, tl.int32), sequence, shape, C), tl.cast(0, tl.int32), shape, sequence[2], C)


@triton.jit
def produce(
    keyed: tl.tuple,
    queried: tl.tuple,
    shared: tl.tuple,
    given: tl.tuple,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, held, streamed, notes, terms, _, _, _ = shared
    Extra, tensors, strides, extent, layout, items, section, group, alike = given
    shape, key_tiles = extent[0], tile_count(extent[2], layout, C.block_kv, C)
    saved = (Extra[0], Extra[1], tl.cast(extent[4], tl.int64))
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
            env = (tensors, numbers, sequence[4], sequence[2])
            column = gl.arange(0, C.block_kv, line_layout(1))
            steps = 0
            for leader in range(item * group, (item + 1) * group, alike):
                at = origin_of(leader, sequence, shape, C)
                count = walk_rows(Extra[2], at, key_tile, column, env, strides[3], PROGRAM, C)[1]
                steps += tl.maximum(count, 0) * alike
            announce(jobs, jobs_done, (steps, item, key_tile), sequence, C)
            origin = origin_of(item * group, sequence, shape, C)
            fill_lane(
                held, claim(held[0], jobs_done), keyed, strides[0], origin, sequence[3:], key_tile * C.block_kv, C
            )
            for leader in range(item * group, (item + 1) * group, alike):
                at = origin_of(leader, sequence, shape, C)
                walk = walk_rows(Extra[2], at, key_tile, column, env, strides[3], PROGRAM, C)
                for place in range(walk[1]):
                    tile, edge, _clear = step_of(walk, walk[1] - 1 - place, Extra[2] is not None)
                    row = tile * C.block_q + gl.arange(0, C.block_q, line_layout(1))
                    for index in range(leader, leader + alike):
                        member = tl.cast(index, tl.int32)
                        slots = slot_of(member, row, sequence, extent[1], extent[1], C)
                        top, _log_sum, delta = row_terms(saved, slots, row < sequence[2], "shown", C)
                        slot = claim(streamed[0], steps_done)
                        own = origin_of(member, sequence, shape, C)
                        fill_lane(streamed, slot, queried, strides[1], own, sequence[1:3], tile * C.block_q, C)
                        write_note(notes, slot, (member, 2 * tile + edge))
                        terms.index(2 * slot).store(top)
                        terms.index(2 * slot + 1).store(delta)
                        publish(streamed[0], slot)
                        steps_done += 1
            jobs_done += 1
        ticket = next_ticket(Extra[3], ticket, items * key_tiles)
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
def start_sums(
    sums: tl.tuple,
    own: tl.tuple,
    shared: tl.tuple,
    slot: tl.tensor,
    swapped: tl.tensor,
    work: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """One row tile, slab by slab, against the consumer's `own` keys. Gives its running (dk, dv, second dk, factors).

    A sum that this launch leaves out has another in its place.
    """
    streamed, notes, terms = shared[2:5]
    first_key, column, sequence, extent, env = work
    SCORES: tl.constexpr = product_layout(C.slab)
    member, note = read_note(notes, slot, 2)
    item, queries = item_in(member, sequence, extent[0], C), sequence[2]
    MASKED: tl.constexpr = C.lower or C.upper or (C.keep or C.ragged)  # Triton 3.6 crashes on a load in a dead branch
    dk, dv, dk2 = sums
    factors: tl.tuple = ()
    for slab in tl.static_range(0, C.block_q, C.slab):
        q, grad = streamed[1].index(slot).slice(slab, C.slab), streamed[2].index(slot).slice(slab, C.slab)
        q2 = streamed[3].index(slot).slice(slab, C.slab)
        scoring = start_product(own[0], q.permute((1, 0)))
        if C.second:
            scoring = hopper.warpgroup_mma(own[2], q2.permute((1, 0)), scoring, is_async=True)
        pulling = start_product(own[1], grad.permute((1, 0))) if C.to_keys else scoring
        row = tl.multiple_of((note >> 1) * C.block_q, C.block_q) + slab + across(C.slab, SCORES)
        at = locate(item, tl.minimum(row, queries - 1) if C.ragged_rows else row, extent[0], queries, C)
        where = (at, row, slot_of(member, row, sequence, extent[1], extent[1], C), first_key, column, env)
        score, pull = hopper.warpgroup_mma_wait(0, deps=(scoring, pulling) + factors)[:2]  # noqa: RUF005
        top = terms.index(2 * slot).slice(slab, C.slab).load(gl.SliceLayout(0, SCORES))[None, :]
        delta = terms.index(2 * slot + 1).slice(slab, C.slab).load(gl.SliceLayout(0, SCORES))[None, :]
        if MASKED and (note & 1) != 0:
            used, dscore = pull_back(score, pull, (top, 0.0, delta), True, where, q.dtype, "shown", PROGRAM, C)
        else:
            used, dscore = pull_back(score, pull, (top, 0.0, delta), False, where, q.dtype, "plain", PROGRAM, C)
        factors = ()
        if C.to_values:
            dv, factors = start_adding(dv, used, grad, factors)
        if C.to_keys:
            dk, factors = start_adding(dk, dscore, q, factors)
            if C.second:
                dk2, factors = start_adding(dk2, dscore, q2, factors)
        if C.fused:
            swapped.slice(slab, C.slab, 1).store(dscore)
    running = (dk if C.to_keys else dv, dv if C.to_values else dk)
    return running + (dk2 if C.second and C.to_keys else running[0],) + factors  # noqa: RUF005


@triton.jit
def share_of(PART: tl.constexpr, held: tl.tuple, slot: tl.tensor) -> tl.tuple:
    """A consumer's k, v and second k."""
    k, v = held[1].index(slot).slice(64 * PART, 64), held[2].index(slot).slice(64 * PART, 64)
    return k, v, held[3].index(slot).slice(64 * PART, 64)


@triton.jit
def write_back(sums: tl.tuple, own: tl.tuple, meeting: tl.tensor, meetings: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gradients take the place of k and v. Gives the count of meetings."""
    if C.to_values:
        own[1].store((sums[1] * C.dropout_scale).to(own[1].dtype))
    if C.fused:  # the other's last dq reads all of k
        meetings = meet(meeting, meetings)
    if C.to_keys:
        own[0].store((sums[0] * C.slope).to(own[0].dtype))
        if C.second:
            own[2].store((sums[2] * C.slope).to(own[2].dtype))
    return meet(meeting, meetings)


@triton.jit
def consume(
    PART: tl.constexpr,
    targets: tl.tuple,
    shared: tl.tuple,
    given: tl.tuple,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, held, streamed, notes, _, swapped, meeting, staging = shared
    _, tensors, strides, extent, layout, _, _, group, _ = given
    jobs_done = 0
    steps_done = 0
    meetings = 0
    job = next_job(jobs, 0, C)
    while job[0] >= 0:
        sequence = sequence_in(job, extent, C)
        env = (tensors, numbers, sequence[4], sequence[2])
        first_key = tl.multiple_of(job[2] * C.block_kv, C.block_kv)
        work = (first_key, 64 * PART + down(64, product_layout(C.slab)), sequence, extent, env)
        dk = gl.zeros([64, C.width], tl.float32, product_layout(C.width))
        dv = gl.zeros([64, C.value_width], tl.float32, product_layout(C.value_width))
        dk2 = gl.zeros([64, C.second_width], tl.float32, product_layout(C.second_width))
        buffer = take(held[0], jobs_done)
        for step in range(job[0]):
            # The sign is 0. If the buffer looked fixed, the addresses of all products would be kept, and spill.
            moving = buffer + (steps_done >> 31)
            slot = take(streamed[0], steps_done)
            mine = swapped.index(steps_done & 1).slice(64 * PART, 64) if C.fused else 0
            running = start_sums((dk, dv, dk2), share_of(PART, held, moving), shared, slot, mine, work, PROGRAM, C)
            if C.fused:
                member, note = read_note(notes, slot, 2)
                meetings = meet(meeting, meetings)
                both, all_k = swapped.index(steps_done & 1), held[1].index(moving)
                left = (both.slice(64 * PART, 64, 1) if C.block_q == 128 else both).permute((1, 0))
                dq = start_product(left, all_k if C.block_q == 128 else all_k.slice(64 * PART, 64, 1))
            ended = hopper.warpgroup_mma_wait(1 if C.fused else 0, deps=running)
            dk = ended[0] if C.to_keys else dk
            dv = ended[1] if C.to_values else dv
            dk2 = ended[2] if C.second and C.to_keys else dk2
            gather_warps()
            release(streamed[0], slot)
            release_earlier(held[0], jobs_done, step == 0, C)
            if C.fused:
                block = first_block(member, note >> 1, sequence, extent, layout, C)
                add_block(targets[3], block + PART, dq, staging.index(PART))
                if C.second:  # noqa: SIM102 (one is decided at compile time)
                    if (steps_done & 1) == PART:
                        add_block(
                            targets[3], block + 2, start_product(left, held[3].index(moving)), staging.index(PART)
                        )
            steps_done += 1
        release_earlier(held[0], jobs_done, job[0] == 0, C)

        meetings = write_back((dk, dv, dk2), share_of(PART, held, buffer), meeting, meetings, C)
        origin = origin_of(job[1] * group, sequence, extent[0], C)
        for part in tl.static_range(PART, 3 if C.second else 2, 2):
            if C.to_values if part == 1 else C.to_keys:
                target = source_of(targets[part], origin, strides[2][part], sequence[3], C)
                send(held[part + 1].index(buffer), target, first_key, sequence[4], C)
        if C.buffers == 1:
            release_sent(held[0], jobs_done)
        jobs_done += 1
        job = next_job(jobs, jobs_done, C)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["items", "section"])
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
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    items: tl.tensor,
    section: tl.tensor,
    group: tl.tensor,
    alike: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`items` counts those of k. Each has `group` items of q, which are visited `alike` at a time.

    `Extra` is (statistics, deltas, summary, the counter of tickets). `strides` has those of each three
    operands, then the summary's.
    """
    held, streamed = new_lane(C.buffers, C.block_kv, 1, K.dtype, C), new_lane(C.stages, C.block_q, 2, K.dtype, C)
    notes, terms = new_numbers(2 * C.stages, 1, tl.int32), new_numbers(2 * C.stages, C.block_q, tl.float32)
    swapped = gl.allocate_shared_memory(K.dtype, [2, C.block_kv, C.block_q], tile_layout(C.slab)) if C.fused else 0
    staging = gl.allocate_shared_memory(tl.float32, [2, 64, 64], Sums.layout) if C.fused else 0
    shared = (new_jobs(2, C), held, streamed, notes, terms, swapped, new_barriers(1, 2), staging)
    operands = ((K, V, K2), (Q, Grad, Q2), (DK, DV, DK2, Sums))
    # `numbers` stays apart: an assignment would hide its strides of 1 from all partitions but the first.
    given = (Extra, tensors, strides, extent, layout, items, section, group, alike)
    gl.warp_specialize(
        [
            (consume, (0, operands[2], shared, given, numbers, PROGRAM, C)),
            (consume, (1, operands[2], shared, given, numbers, PROGRAM, C)),
            (produce, (operands[0], operands[1], shared, given, numbers, PROGRAM, C)),
        ],
        [4, 1],
        [C.registers, C.spare],
    )
