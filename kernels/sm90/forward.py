"""`flash` for sm_90. A producer fetches tiles; warpgroups of 64 rows each consume them.

A consumer starts the scores of one key tile and the weighted values of the tile before it together, and does its
softmax while the second product runs, if that is long enough to pay. The result leaves through the buffer that held q,
if that is as wide.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.memory import source_of
from attnfuse.kernels.sequences import item_in, row_id_of
from attnfuse.kernels.sm90.cache import take_keys
from attnfuse.kernels.sm90.fp8 import (
    new_boards,
)
from attnfuse.kernels.sm90.fp8_loop import attend_in_fp8
from attnfuse.kernels.sm90.keys import Descriptors, ForwardGiven, ForwardPipes, produce
from attnfuse.kernels.sm90.notes import bias_in, read_keys
from attnfuse.kernels.sm90.pipes import (
    Lane,
    down,
    gather_warps,
    in_slot,
    new_numbers,
    new_pieces,
    new_ring,
    new_tiles,
    no_sums,
    pieces_of,
    product_layout,
    release,
    release_earlier,
    release_sent,
    send,
    start_scores,
    start_sums,
    take,
)
from attnfuse.kernels.sm90.rows import (
    HEAVY,
    Logits,
    RowWork,
    begin_rows,
    correct,
    guess,
    logits_of,
    narrow_rows,
    narrowed,
    rescaled,
    soften,
    warp_reaches,
)
from attnfuse.kernels.sm90.tickets import new_jobs, next_job, sequence_in
from attnfuse.kernels.softmax import SoftmaxState, finish, leave_marks
from attnfuse.kernels.tiles import locate, row_bounds


@triton.jit
def new_query_lane(q: tl.tuple, out: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """A consumer's lane, and the tiles for its result."""
    lane = Lane(new_ring(C.tile.buffers, 1, 1), new_pieces(C.tile.buffers, 64, q))
    results: tl.tuple = ()
    for piece in tl.static_range(len(out)):
        if not C.tile.fp8 and piece < len(q) and q[piece % len(q)].block_shape[-1] == out[piece].block_shape[-1]:
            results += (lane.tiles[piece],)
        else:
            results += new_pieces(C.tile.buffers, 64, (out[piece],))
    return lane, results


@triton.jit
def await_logits(
    scoring: tl.tensor,
    LATER: tl.constexpr,
    k_lane: Lane,
    slot: tl.tensor,
    told: tl.tuple,
    work: RowWork,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> Logits:
    """So many `LATER` products run on. `told` is what `read_keys` gave."""
    note, edge, words = told
    if C.layout.bias:
        bias = bias_in(k_lane, slot, PART, C)
    score = hopper.warpgroup_mma_wait(LATER, deps=[scoring])
    if C.layout.bias:
        gather_warps()
    release(k_lane.ring, slot)
    return logits_of(score, note, work, PROGRAM, C, edge, words, bias if C.layout.bias else None)


@triton.jit
def consume(
    PART: tl.constexpr,
    targets: tl.tuple,
    pipes: ForwardPipes,
    given: ForwardGiven,
    numbers: tl.tuple,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    jobs, q_lane, k_lane, v_lane = pipes.jobs, pipes.q_lanes[PART], pipes.k_lane, pipes.v_lane
    extent = given.extent
    DTYPE: tl.constexpr = targets[0].dtype
    PIECES: tl.constexpr = len(targets)
    jobs_done = 0
    steps_done = 0
    job = next_job(jobs, 0, C)
    while job.steps >= 0:
        sequence = sequence_in(job, extent, C)
        queries, item = sequence.queries, item_in(job.item, sequence, extent.shape, C)
        env = Env(given.tensors, numbers, sequence.keys, queries)
        first_row = job.tile * C.tile.block_q + 64 * PART
        row = first_row + down(64, product_layout(C.tile.block_kv))
        at = locate(item, tl.minimum(row, queries - 1), extent.shape, queries, C)
        row_id = row_id_of(job.item, row, sequence, extent.queries, extent.rows, C)
        work = RowWork(at, row_id, row_bounds(at, env, PROGRAM, C), env)
        row_max, row_sum = begin_rows(C)
        held = take(q_lane.ring, jobs_done)
        results = in_slot(pipes.results[PART], held)
        sums = no_sums(results)
        if C.tile.fp8 and job.steps > 0:
            q = in_slot(q_lane.tiles, held)
            sums, row_max, row_sum = attend_in_fp8(
                PART, pipes, given, job, q, sums, work, jobs_done, steps_done, PROGRAM, C
            )
            steps_done += job.steps
        elif not C.tile.fp8 and job.steps > 0:
            q = in_slot(q_lane.tiles, held)
            k_slot = take_keys(k_lane, steps_done, C)
            told = read_keys(pipes, k_slot, job.tile, work, given, PART, C)
            scoring = start_scores(q, in_slot(k_lane.tiles, k_slot))
            release_earlier(q_lane.ring, jobs_done, True, C)
            logits = await_logits(scoring, 0, k_lane, k_slot, told, work, PART, PROGRAM, C)
            weights, row_sum, rescale, row_max = soften(logits, row_max, work, PROGRAM, C)
            factor = weights.to(DTYPE)
            v_slot = take_keys(v_lane, steps_done, C)
            for _step in range(1, job.steps):
                k_slot = take_keys(k_lane, steps_done + 1, C)
                told = read_keys(pipes, k_slot, job.tile, work, given, PART, C)
                scoring = start_scores(q, in_slot(k_lane.tiles, k_slot))
                summing = start_sums(sums, factor, in_slot(v_lane.tiles, v_slot))
                logits = await_logits(scoring, PIECES, k_lane, k_slot, told, work, PART, PROGRAM, C)
                if not C.tile.overlaps:
                    sums = hopper.warpgroup_mma_wait(0, deps=summing)[:PIECES]
                    release(v_lane.ring, v_slot)
                if C.tile.lazy:
                    weights, parts = guess(logits, row_max, work, PROGRAM, C)
                    factor = weights.to(DTYPE)
                else:
                    weights, parts, rescale, row_max = soften(logits, row_max, work, PROGRAM, C)
                # This wait is a loop, across which ptxas does not hoist the next one above the softmax.
                following = take_keys(v_lane, steps_done + 1, C)
                if C.tile.overlaps:
                    sums = hopper.warpgroup_mma_wait(0, deps=summing)[:PIECES]
                    release(v_lane.ring, v_slot)
                v_slot = following
                if not C.tile.lazy:
                    factor = weights.to(DTYPE)
                    sums, row_sum = rescaled(sums, rescale), row_sum * narrowed(rescale)[:, None]
                elif warp_reaches(parts, HEAVY):
                    weights, parts, rescale, row_max = correct(logits, parts, row_max, work, PROGRAM, C)
                    factor = weights.to(DTYPE)
                    sums, row_sum = rescaled(sums, rescale), row_sum * narrowed(rescale)[:, None]
                row_sum += parts
                steps_done += 1
            sums = hopper.warpgroup_mma_wait(0, deps=start_sums(sums, factor, in_slot(v_lane.tiles, v_slot)))[:PIECES]
            release(v_lane.ring, v_slot)
            steps_done += 1
        else:
            release_earlier(q_lane.ring, jobs_done, True, C)

        row = first_row + narrow_rows()
        at = locate(item, tl.minimum(row, queries - 1), extent.shape, queries, C)
        scale, unfit, stats = finish(SoftmaxState(1.0, narrowed(row_max), tl.sum(row_sum, 1)), at, env, PROGRAM, C)
        for piece in tl.static_range(PIECES):
            results[piece].store(
                (sums[piece] * gl.convert_layout(scale, product_layout(sums[piece].shape[1]))).to(DTYPE)
            )
        hopper.fence_async_shared()
        gather_warps()
        for piece in tl.static_range(PIECES):
            target = source_of(targets[piece], at, given.strides.out, sequence.first_query, C)
            send(results[piece], target, first_row, queries, C)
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
    Q2: tl.tensor,
    K: tl.tensor,
    K2: tl.tensor,
    V: tl.tensor,
    V2: tl.tensor,
    Out: tl.tensor,
    Out2: tl.tensor,
    Bias: tl.tensor,
    cache: tl.tuple,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    cache_strides: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    section: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """As `attnfuse_flash`, with each operand in pieces. A `cache` has the pointers of k's and of v's too."""
    PARTS: tl.constexpr = C.tile.block_q // 64
    q, out = pieces_of(Q, Q2), pieces_of(Out, Out2)
    lane, result = new_query_lane(q, out, C)
    q_lanes: tl.tuple = (lane,)
    results: tl.tuple = (result,)
    if PARTS == 2:
        other, other_result = new_query_lane(q, out, C)
        q_lanes, results = (lane, other), (result, other_result)  # with `+`, Triton 3.6 would drop a lane's names
    k_tiles = new_pieces(C.tile.stages, C.tile.block_kv, q)
    if C.layout.bias:
        k_tiles += new_pieces(C.tile.stages, C.tile.block_q, (Bias,))
    k_lane = Lane(new_ring(C.tile.stages, 1, PARTS), k_tiles)
    v_ring = new_ring(C.tile.stages, 1, PARTS)
    if C.tile.fp8:
        v_tiles: tl.tuple = ()
        for piece in tl.static_range(len(out)):
            v_tiles += (new_tiles(C.tile.stages, out[piece].block_shape[-1], C.tile.block_kv, V.dtype),)
    else:
        v_tiles = new_pieces(C.tile.stages, C.tile.block_kv, out)
    v_lane = Lane(v_ring, v_tiles)
    notes = new_numbers(C.tile.stages * (2 if C.mask.bits else 1), 1, tl.int32)
    pipes = ForwardPipes(
        new_jobs(PARTS, C), q_lanes, k_lane, v_lane, notes, results, new_boards(C) if C.tile.quantised else 0
    )
    operands = Descriptors(q, pieces_of(K, K2), pieces_of(V, V2), pieces_of(Bias, None), cache)
    # `numbers` and `cache_strides` stay apart: an assignment would hide their 1s from all partitions but the first.
    given = ForwardGiven(scratch, tensors, strides, extent, layout, items, section)
    WARPS: tl.constexpr = 4 if C.layout.cached else 1
    if C.tile.block_q == 64:
        gl.warp_specialize(
            [
                (consume, (0, out, pipes, given, numbers, PROGRAM, C)),
                (produce, (operands, pipes, given, numbers, cache_strides, PROGRAM, C)),
            ],
            [WARPS],
            [C.tile.spare],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, out, pipes, given, numbers, PROGRAM, C)),
                (consume, (1, out, pipes, given, numbers, PROGRAM, C)),
                (produce, (operands, pipes, given, numbers, cache_strides, PROGRAM, C)),
            ],
            [4, WARPS],
            [C.tile.registers, C.tile.spare],
        )
