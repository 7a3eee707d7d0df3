"""A consumer's loop over the key tiles where both products take 8 bits. `fp8.py` has the arithmetic of one step."""

import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.sequences import row_id_of
from attnfuse.kernels.sm90.cache import take_keys
from attnfuse.kernels.sm90.codes import no_weights
from attnfuse.kernels.sm90.fp8 import (
    Running,
    as_rows,
    concluded,
    descaled,
    levelled,
    no_rows,
    start_block,
    weighed,
    with_share,
)
from attnfuse.kernels.sm90.keys import ForwardGiven, ForwardPipes
from attnfuse.kernels.sm90.notes import bias_in, read_keys
from attnfuse.kernels.sm90.pipes import (
    gather_warps,
    in_slot,
    release,
    release_earlier,
    slot_at,
    start_scores,
)
from attnfuse.kernels.sm90.rows import (
    Logits,
    RowWork,
    begin_rows,
    logits_of,
    narrow_rows,
)
from attnfuse.kernels.sm90.tickets import TileJob, sequence_in
from attnfuse.kernels.softmax import factor_of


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
