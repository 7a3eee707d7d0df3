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
from attnfuse.kernels.bits import load_words
from attnfuse.kernels.memory import source_of
from attnfuse.kernels.sequences import item_in, row_id_of
from attnfuse.kernels.sm90.cache import take_keys
from attnfuse.kernels.sm90.codes import no_weights
from attnfuse.kernels.sm90.fp8 import (
    Running,
    as_rows,
    concluded,
    descaled,
    levelled,
    new_boards,
    no_rows,
    start_block,
    weighed,
    with_share,
)
from attnfuse.kernels.sm90.keys import Descriptors, ForwardGiven, ForwardPipes, produce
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
    read_note,
    release,
    release_earlier,
    release_sent,
    send,
    slot_at,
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
    narrow_columns,
    narrow_rows,
    narrowed,
    no_words,
    rescaled,
    soften,
    warp_reaches,
)
from attnfuse.kernels.sm90.tickets import TileJob, new_jobs, next_job, sequence_in
from attnfuse.kernels.softmax import SoftmaxState, factor_of, finish, leave_marks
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
def bias_in(k_lane: Lane, slot: tl.tensor, PART: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return k_lane.tiles[len(k_lane.tiles) - 1].index(slot).slice(64 * PART, 64).load(product_layout(C.tile.block_kv))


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
def logits_in_fp8(
    score: tl.tensor,
    pipes: ForwardPipes,
    slot: tl.tensor,
    turn: tl.tensor,
    told: tl.tuple,
    of_rows: tl.tuple,
    work: RowWork,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> Logits:
    score = descaled(score, pipes.scales, turn, of_rows, C)
    bias = bias_in(pipes.k_lane, slot, PART, C) if C.layout.bias else None
    return logits_of(score, told[0], work, PROGRAM, C, told[1], told[2], bias)


@triton.jit
def release_step(pipes: ForwardPipes, turn: tl.tensor, first: tl.tensor, C: tl.constexpr) -> None:
    """Releases the k of this turn and the v of the one before, unless those precede a job's `first`."""
    if turn >= first:
        if C.layout.bias:
            gather_warps()
        release(pipes.k_lane.ring, slot_at(pipes.k_lane.ring.free, turn))
        if turn > first:
            release(pipes.v_lane.ring, slot_at(pipes.v_lane.ring.free, turn - 1))


@triton.jit
def add_block(sums: tl.tuple, rescale: tl.tensor, weights: tl.tensor, block: tl.tuple) -> tl.tuple:
    """One piece after another, as the registers hold only one beside the sums."""
    found: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        share = hopper.warpgroup_mma_wait(0, deps=[start_block(weights, block[piece])])
        found += (with_share(sums[piece], rescale, share),)
    return found


@triton.jit
def attend_in_fp8(
    PART: tl.constexpr,
    pipes: ForwardPipes,
    given: ForwardGiven,
    job: TileJob,
    q: tl.tuple,
    sums: tl.tuple,
    work: RowWork,
    jobs_done: tl.tensor,
    steps_done: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The sums, `row_max` and `row_sum` of a job that has steps."""
    k_lane, v_lane, boards = pipes.k_lane, pipes.v_lane, pipes.scales
    row_max, row_sum = begin_rows(C)
    state, of_rows = Running(row_max, row_sum, row_max, no_rows(C)), (no_rows(C), no_rows(C))
    if C.tile.quantised:
        row, extent = job.tile * C.tile.block_q + 64 * PART + narrow_rows(), given.extent
        sequence = sequence_in(job, extent, C)
        Own = given.scratch.row_scales + 2 * row_id_of(job.item, row, sequence, extent.queries, extent.rows, C)
        inside = row < sequence.queries
        of_rows = as_rows(tl.load(Own, inside, 1.0), C), as_rows(tl.load(Own + 1, inside, 0.0), C)
    k_slot, stop = take_keys(k_lane, steps_done, C), steps_done + job.steps
    release_earlier(pipes.q_lanes[PART].ring, jobs_done, True, C)
    if C.tile.overlaps:  # a tile's maxima are found beside the product of the one before, or at first of zeros
        v_slot, weights, rescale = take_keys(v_lane, steps_done, C), no_weights(C), no_rows(C)
        for turn in range(steps_done, stop):
            scoring = start_scores(q, in_slot(k_lane.tiles, k_slot))
            share = start_block(weights, v_lane.tiles[0].index(v_slot))
            # All barriers are passed while the scores are computed.
            told, slot = read_keys(pipes, k_slot, job.tile, work, given, PART, C), k_slot
            release_step(pipes, turn - 1, steps_done, C)
            v_slot = take_keys(v_lane, turn, C)
            if turn + 1 < stop:
                k_slot = take_keys(k_lane, turn + 1, C)
            score = hopper.warpgroup_mma_wait(1, deps=[scoring])
            logits = logits_in_fp8(score, pipes, slot, turn, told, of_rows, work, PART, PROGRAM, C)
            found = levelled(logits, state, boards, turn, of_rows, C)
            sums = (with_share(sums[0], rescale, hopper.warpgroup_mma_wait(0, deps=[share])),)
            weights, rescale, state = weighed(found, state, C)
        share = start_block(weights, v_lane.tiles[0].index(v_slot))
        release_step(pipes, stop - 1, steps_done, C)
        sums = (with_share(sums[0], rescale, hopper.warpgroup_mma_wait(0, deps=[share])),)
        release(v_lane.ring, v_slot)
    else:
        for turn in range(steps_done, stop):
            scoring = start_scores(q, in_slot(k_lane.tiles, k_slot))
            told, v_slot = read_keys(pipes, k_slot, job.tile, work, given, PART, C), take_keys(v_lane, turn, C)
            score = hopper.warpgroup_mma_wait(0, deps=[scoring])
            logits = logits_in_fp8(score, pipes, k_slot, turn, told, of_rows, work, PART, PROGRAM, C)
            if C.layout.bias:
                gather_warps()
            release(k_lane.ring, k_slot)
            weights, rescale, state = weighed(levelled(logits, state, boards, turn, of_rows, C), state, C)
            if turn + 1 < stop:
                k_slot = take_keys(k_lane, turn + 1, C)
            sums = add_block(sums, rescale, weights, in_slot(v_lane.tiles, v_slot))
            release(v_lane.ring, v_slot)
    return concluded(sums, state, of_rows[1] * factor_of("shown", work.env, PROGRAM), C)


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
