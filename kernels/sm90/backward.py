"""The backward's pass over keys for sm_90. Scores are transposed, as in the portable kernel.

A job is 128 keys, and each of two warpgroups sums dk and dv for 64 of them. In the fused form they swap their gradients
of the scores through shared memory, and each adds its blocks of the step's dq to the sums of `sums.py`.
Narrow heads leave the registers to do that *late*, during the next step, when neither has to wait for the other.

The registers of one warpgroup do not hold both sums of a *wide* head. A job is then 64 keys: one warpgroup computes the
scores, hands them over and sums dv, and the other computes their gradients and sums dk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, LaneStrides, Layout
from attnfuse.kernels.bits import bit_of, load_words
from attnfuse.kernels.gradient import RowTerms, ScorePlace, pull_back
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import Sequence, item_in, row_id_of
from attnfuse.kernels.shares import target_of
from attnfuse.kernels.sm90.dq import new_staging, send_dq, stage_dq, stage_odd_one, start_dq
from attnfuse.kernels.sm90.pipes import (
    Lane,
    across,
    await_turn,
    claim,
    down,
    gather_warps,
    in_slot,
    new_barriers,
    new_numbers,
    new_pieces,
    new_ring,
    no_sums,
    pieces_of,
    product_layout,
    publish,
    read_note,
    release,
    release_earlier,
    release_sent,
    rows_from,
    send,
    start_scores,
    start_sums,
    take,
    tile_layout,
)
from attnfuse.kernels.sm90.queries import BackwardGiven, BackwardPipes, origin_of, produce
from attnfuse.kernels.sm90.rows import narrow_columns, narrow_rows, no_words, unpacked
from attnfuse.kernels.sm90.sums import block_layout, from_register_order, in_register_order
from attnfuse.kernels.sm90.tickets import new_jobs, next_job, sequence_in
from attnfuse.kernels.tiles import hide, locate, row_bounds


class KeyWork(NamedTuple):
    """What stays the same for all the steps of a consumer's job."""

    first_key: tl.tensor
    column: tl.tensor
    sequence: Sequence
    extent: Extent
    env: Env


@triton.constexpr_function
def first_held(part: int, C: Any) -> int:
    """The first of a consumer's keys, among the job's."""
    return 0 if C.tile.block_kv == 64 else 64 * part


@triton.constexpr_function
def is_summed(part: int, piece: int, C: Any) -> bool:
    """Whether a consumer sums the gradient of this piece of k and v. A head of one piece has it in every sweep."""
    keyed = 2 if C.tile.second else 1
    place, count = (piece, keyed) if piece < keyed else (piece - keyed, 2 if C.tile.value_second else 1)
    swept = C.pass_.sweep < 0 or count == 1 or C.pass_.sweep == place
    return bool(C.tile.block_kv != 64 or (part == (piece < keyed) and swept))


@triton.jit
def summed(pieces: tl.tuple, FIRST: tl.constexpr, PART: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Those that `is_summed` holds for, counting from piece `FIRST`."""
    found: tl.tuple = ()
    for piece in tl.static_range(len(pieces)):
        if is_summed(PART, FIRST + piece, C):
            found += (pieces[piece],)
    return found


@triton.jit
def arrive_at(barrier: tl.tensor) -> None:
    hopper.fence_async_shared()
    gather_warps()
    hopper.mbarrier.arrive(barrier.index(0))


@triton.jit
def meet(barrier: tl.tensor, turn: tl.tensor) -> tl.tensor:
    """Waits for the other consumer. What both wrote can then be multiplied or sent. Gives the next turn."""
    arrive_at(barrier)
    await_turn(barrier, turn, 0)
    return turn + 1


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
            held, streamed = first_held(PART, C) + narrow_rows(), narrow_columns()
            words = load_words(summary, origin, tile, strides, listed, slot, held, streamed, C.tile.block_kv, C)
        else:
            for first in tl.static_range(0, ROWS, 8):
                row = tl.minimum((note >> 1) * ROWS + first + narrow_columns(), queries - 1)
                at, column = locate(member, row, shape, queries, C), narrow_rows()
                ones = no_words() + (1 << bit_of(first + narrow_columns()))
                words |= hide(ones, 0, at, work.first_key, column, row_bounds(at, env, PROGRAM, C), env, PROGRAM, C)
    return words


@triton.jit
def through_scores(
    score: tl.tensor,
    dp: tl.tensor,
    pipes: BackwardPipes,
    slot: tl.tensor,
    notes: tl.tuple,
    words: tl.tensor,
    work: KeyWork,
    SLAB: tl.constexpr,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """`pull_back` for the rows from `SLAB` on."""
    SCORES: tl.constexpr = product_layout(C.tile.slab)
    DTYPE: tl.constexpr = pipes.held.tiles[0].dtype
    sequence, extent, env, tiles = work.sequence, work.extent, work.env, pipes.streamed.tiles
    member, note = notes[:2]
    item, queries = item_in(member, sequence, extent.shape, C), sequence.queries
    first, place = tl.multiple_of((note >> 1) * C.tile.block_q, C.tile.block_q) + SLAB, across(C.tile.slab, SCORES)
    row = first + place
    at = locate(item, tl.minimum(row, queries - 1) if C.mask.overhangs_rows else row, extent.shape, queries, C)
    if C.layout.bias:
        bias = tiles[len(tiles) - 1].index(slot).slice(SLAB, C.tile.slab).slice(first_held(PART, C), 64, 1)
        env = Env(env.tensors, env.numbers, env.keys, env.queries, bias.permute((1, 0)).load(SCORES))
    # A thread's own part, then constants. Dropout's hash then takes one product for all its rows.
    row_id = row_id_of(member, first + (place & 6), sequence, extent.queries, extent.queries, C) + (place & -7)
    where = ScorePlace(at, row, row_id, work.first_key, work.column, env)
    row_max = pipes.terms.index(2 * slot).slice(SLAB, C.tile.slab).load(gl.SliceLayout(0, SCORES))[None, :]
    delta = pipes.terms.index(2 * slot + 1).slice(SLAB, C.tile.slab).load(gl.SliceLayout(0, SCORES))[None, :]
    # Triton 3.6 crashes on a load in a dead branch.
    MASKED: tl.constexpr = C.mask.lower or C.mask.upper or (C.mask.keep or C.mask.overhangs)
    if C.pass_.dropout and C.mask.one_loop and not C.mask.bits:  # a second copy of the hash would spill
        used, dscore = pull_back(
            score, dp, RowTerms(row_max, 0.0, delta), (note & 1) != 0, where, DTYPE, "shown", PROGRAM, C
        )
    elif MASKED and (note & 1) != 0:
        kept = unpacked(words, SLAB, C.tile.slab) if C.mask.bits else None
        used, dscore = pull_back(
            score, dp, RowTerms(row_max, 0.0, delta), True, where, DTYPE, "shown", PROGRAM, C, kept
        )
    else:
        used, dscore = pull_back(score, dp, RowTerms(row_max, 0.0, delta), False, where, DTYPE, "plain", PROGRAM, C)
    return used, dscore


@triton.jit
def write_back(
    dk: tl.tuple,
    dv: tl.tuple,
    own: tl.tuple,
    meeting: tl.tensor,
    meetings: tl.tensor,
    env: Env,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The gradients take the place of k and v. Gives the count of meetings."""
    KEYED: tl.constexpr = 2 if C.tile.second else 1
    slope, kept_scale = uniform("constant_slope", env, PROGRAM), uniform("kept_scale", env, PROGRAM)
    k, v = summed(own[:KEYED], 0, PART, C), summed(own[KEYED:], KEYED, PART, C)
    if C.tile.block_kv == 64:  # each writes over what the other multiplies
        meetings = meet(meeting, meetings)
    for piece in tl.static_range(len(v)):
        v[piece].store((dv[piece] * kept_scale).to(v[piece].dtype))
    if C.pass_.fused:  # the other's last dq reads all of k
        meetings = meet(meeting, meetings)
    for piece in tl.static_range(len(k)):
        k[piece].store((dk[piece] * slope).to(k[piece].dtype))
    return meet(meeting, meetings)


@triton.jit
def consume(
    PART: tl.constexpr,
    targets: tl.tuple,
    pipes: BackwardPipes,
    given: BackwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, held, streamed, swapped = pipes.jobs, pipes.held, pipes.streamed, pipes.swapped
    extent = given.extent
    KEYED: tl.constexpr = 2 if C.tile.second else 1
    PIECES: tl.constexpr = len(targets)
    WIDE: tl.constexpr = C.tile.block_kv == 64
    LATE: tl.constexpr = C.pass_.fused and C.tile.block_q == 128
    jobs_done = 0
    steps_done = 0
    meetings = 0
    staged = 0
    job = next_job(jobs, 0, C)
    while job.steps >= 0:
        sequence = sequence_in(job, extent, C)
        env = Env(given.tensors, numbers, sequence.keys, sequence.queries)
        first_key = tl.multiple_of(job.tile * C.tile.block_kv, C.tile.block_kv)
        work = KeyWork(first_key + first_held(PART, C), down(64, product_layout(C.tile.slab)), sequence, extent, env)
        buffer = take(held.ring, jobs_done)
        own = rows_from(in_slot(held.tiles, buffer), first_held(PART, C), 64)
        dk, dv = no_sums(summed(own[:KEYED], 0, PART, C)), no_sums(summed(own[KEYED:], KEYED, PART, C))
        for step in range(job.steps):
            # The sign is 0. If the buffer looked fixed, the addresses of all products would be kept, and spill.
            all_keys = in_slot(held.tiles, buffer + (steps_done >> 31))
            left = rows_from(all_keys, first_held(PART, C), 64)
            slot = take(streamed.ring, steps_done)
            notes = read_note(pipes.notes, slot, 3 if C.mask.bits else 2)
            words = edge_words(notes[0], notes[1], notes[2], work, given, PART, PROGRAM, C) if C.mask.bits else 0
            running: tl.tuple = ()
            for slab in tl.static_range(0, C.tile.block_q, C.tile.slab):
                rows = rows_from(in_slot(streamed.tiles[:PIECES], slot), slab, C.tile.slab)
                if not WIDE:
                    products = start_scores(left[:KEYED], rows[:KEYED]), start_scores(left[KEYED:], rows[KEYED:])
                    if LATE and slab == 0:  # a first step multiplies what happens to lie there, and stages nothing
                        if step > 0:
                            await_turn(pipes.meeting, meetings - 1, 0)
                        dq = start_dq(swapped.index((steps_done - 1) & 1), all_keys[:KEYED], PART, C)
                    ahead = products + running
                    score, dp = hopper.warpgroup_mma_wait(len(dq) if LATE and slab == 0 else 0, deps=ahead)[:2]
                elif PART == 0:
                    score = hopper.warpgroup_mma_wait(0, deps=[start_scores(left[:KEYED], rows[:KEYED])])
                    handed = claim(pipes.relay, steps_done)
                    swapped.index(handed).store(in_register_order(score))
                    publish(pipes.relay, handed)
                    dp = score
                else:
                    product = start_scores(left[KEYED:], rows[KEYED:])
                    handed = take(pipes.relay, steps_done)
                    score = from_register_order(swapped.index(handed), C.tile.slab)
                    dp = hopper.warpgroup_mma_wait(0, deps=[product])
                    gather_warps()
                    release(pipes.relay, handed)
                used, dscore = through_scores(score, dp, pipes, slot, notes, words, work, slab, PART, PROGRAM, C)
                for_dv = start_sums(dv, used, summed(rows[KEYED:], KEYED, PART, C))
                for_dk = start_sums(dk, dscore, summed(rows[:KEYED], 0, PART, C))
                dv, dk, running = for_dv[: len(dv)], for_dk[: len(dk)], for_dv[len(dv) :] + for_dk[len(dk) :]
                if C.pass_.fused:
                    swapped.index(steps_done & 1).slice(64 * PART, 64).slice(slab, C.tile.slab, 1).store(dscore)
                if LATE and slab == 0:
                    staged = stage_dq(pipes.staging[PART], staged, dq, PIECES, step > 0, PART, C)
            if LATE:
                arrive_at(pipes.meeting)
                meetings += 1
            elif C.pass_.fused:
                meetings = meet(pipes.meeting, meetings)
                dq = start_dq(swapped.index(steps_done & 1), all_keys[:KEYED], PART, C)
            ended = hopper.warpgroup_mma_wait(len(dq) if C.pass_.fused and not LATE else 0, deps=dk + dv + running)
            dk, dv = ended[: len(dk)], ended[len(dk) : len(dk) + len(dv)]
            gather_warps()
            release(streamed.ring, slot)
            release_earlier(held.ring, jobs_done, step == 0, C)
            if C.pass_.fused and not LATE:
                staged = stage_dq(pipes.staging[PART], staged, dq, 0, True, PART, C)
                both = swapped.index(steps_done & 1)
                staged = stage_odd_one(pipes.staging[PART], staged, both, all_keys[:KEYED], steps_done, PART, C)
            steps_done += 1
        release_earlier(held.ring, jobs_done, job.steps == 0, C)
        if LATE:  # noqa: SIM102 (one is decided at compile time)
            if job.steps > 0:
                await_turn(pipes.meeting, meetings - 1, 0)
                last = start_dq(swapped.index((steps_done - 1) & 1), in_slot(held.tiles[:KEYED], buffer), PART, C)
                staged = stage_dq(pipes.staging[PART], staged, last, 0, True, PART, C)

        meetings = write_back(dk, dv, own, pipes.meeting, meetings, env, PART, PROGRAM, C)
        shares = given.shares if C.pass_.split else 1
        origin, share = origin_of(job.item // shares * given.group, sequence, extent.shape, C), job.item % shares
        for piece in tl.static_range(PIECES):
            if is_summed(PART, piece, C) and (piece < KEYED) == PART:
                target = target_of(targets[piece], origin, given.strides.written[piece], sequence.first_key, share, C)
                send(held.tiles[piece].index(buffer), target, first_key, sequence.keys, C)
        if C.tile.buffers == 1:
            release_sent(held.ring, jobs_done)
        jobs_done += 1
        job = next_job(jobs, jobs_done, C)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["items", "section", "shares", "abreast"])
def attnfuse_backward_gluon(
    K: tl.tensor,
    K2: tl.tensor,
    V: tl.tensor,
    V2: tl.tensor,
    Q: tl.tensor,
    Q2: tl.tensor,
    Grad: tl.tensor,
    Grad2: tl.tensor,
    DK: tl.tensor,
    DK2: tl.tensor,
    DV: tl.tensor,
    DV2: tl.tensor,
    Bias: tl.tensor,
    Sums: tl.tensor,
    Sums2: tl.tensor,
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
    abreast: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`items` counts the shares of those of k. Each has `group` items of q, which are visited `alike` at a time."""
    keyed, queried = pieces_of(K, K2) + pieces_of(V, V2), pieces_of(Q, Q2) + pieces_of(Grad, Grad2)
    targets, sums = pieces_of(DK, DK2) + pieces_of(DV, DV2), pieces_of(Sums, Sums2)
    bias = pieces_of(Bias, None)
    READERS: tl.constexpr = 3 if C.pass_.fused else 2  # the consumers and any sender
    held = Lane(new_ring(C.tile.buffers, 1, 2), new_pieces(C.tile.buffers, C.tile.block_kv, keyed))
    streamed = Lane(new_ring(C.tile.stages, 2, READERS), new_pieces(C.tile.stages, C.tile.block_q, queried + bias))
    notes = new_numbers((4 if C.mask.bits else 2) * C.tile.stages, 1, tl.int32)
    terms = new_numbers(2 * C.tile.stages, C.tile.block_q, tl.float32)
    if C.pass_.fused:
        swapped = gl.allocate_shared_memory(K.dtype, [2, C.tile.block_kv, C.tile.block_q], tile_layout(C.tile.slab))
    elif C.tile.block_kv == 64:
        swapped = gl.allocate_shared_memory(tl.float32, [1, C.tile.slab, 64], block_layout())
    else:
        swapped = ()
    relay = new_ring(1, 1, 1) if C.tile.block_kv == 64 else ()
    staging = (new_staging(sums), new_staging(sums)) if C.pass_.fused else ()
    pipes = BackwardPipes(
        new_jobs(READERS, C), held, streamed, notes, terms, relay, swapped, new_barriers(1, 2), staging
    )
    # `numbers` stays apart: an assignment would hide its strides of 1 from all partitions but the first.
    given = BackwardGiven(scratch, tensors, strides, extent, layout, items, section, group, alike, shares, abreast)
    if C.pass_.fused:
        gl.warp_specialize(
            [
                (consume, (0, targets, pipes, given, numbers, PROGRAM, C)),
                (consume, (1, targets, pipes, given, numbers, PROGRAM, C)),
                (produce, (keyed, queried, bias, pipes, given, numbers, PROGRAM, C)),
                (send_dq, (sums, pipes, given, C)),
            ],
            [4, 1, 1],
            [C.tile.registers, C.tile.spare, C.tile.spare],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, targets, pipes, given, numbers, PROGRAM, C)),
                (consume, (1, targets, pipes, given, numbers, PROGRAM, C)),
                (produce, (keyed, queried, bias, pipes, given, numbers, PROGRAM, C)),
            ],
            [4, 1],
            [C.tile.registers, C.tile.spare],
        )
