"""How the fused Gluon backward adds a step's dq to the blocks of `sums.py`.

Of 128 rows, each consumer takes all the blocks of 64. Of 64 rows, each takes one block, and they take an odd one in
turns. They stage them for a warp of its own, the *sender*, which has the copy engine add them. Atomic adds from
registers would hold up the consumers for a quarter of their time.

An *ordered* sum takes the key tiles in turn, and so is reproducible. All jobs go through their rows in one order. Each
tells its *progress*: the place in that order before which all of its adds are done. A sender waits for the jobs of
earlier keys to pass. Those have drawn earlier tickets, so they are running and wait for no later one.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.sequences import Sequence, tile_count
from attnfuse.kernels.sm90.pipes import (
    Lane,
    await_sent,
    claim,
    gather_warps,
    line_layout,
    new_ring,
    publish,
    read_note,
    release,
    send_to_add,
    start_product,
    take,
)
from attnfuse.kernels.sm90.queries import BackwardGiven, BackwardPipes
from attnfuse.kernels.sm90.sums import block_layout, first_line, in_register_order, lines_of
from attnfuse.kernels.sm90.tickets import next_job, sequence_in

_DONE = tl.constexpr(2**31 - 1)


@triton.constexpr_function
def _blocks(C: Any) -> int:
    """Of 64 rows."""
    return 1 + (int(C.tile.width) == 128) + bool(C.tile.second)


@triton.constexpr_function
def _shared_out(C: Any) -> int:
    """How many blocks a consumer takes in every step."""
    return _blocks(C) if C.tile.block_q == 128 else _blocks(C) // 2


@triton.constexpr_function
def _has_odd_one(C: Any) -> bool:
    return bool(C.tile.block_q == 64 and _blocks(C) % 2)


@triton.constexpr_function
def _own(part: int, number: int, C: Any) -> int:
    """The block that is a consumer's of this number."""
    return number if C.tile.block_q == 128 else part


@triton.constexpr_function
def _kind(block: int, C: Any) -> int:
    """1 for a last block that is narrower than the others."""
    return int(
        bool(C.tile.second) and block == _blocks(C) - 1 and int(C.tile.second_width) < min(int(C.tile.width), 64)
    )


@triton.constexpr_function
def _line(part: int, block: int, C: Any) -> int:
    return part * lines_of(C) * (int(C.tile.block_q) == 128) + block * min(int(C.tile.width), 64)


@triton.jit
def new_staging(sums: tl.tuple) -> Lane:
    """A consumer's, with room for a block of each kind."""
    tiles: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        tiles += (gl.allocate_shared_memory(tl.float32, sums[kind].block_shape, block_layout()),)
    return Lane(new_ring(1, 1, 1), tiles)


@triton.jit
def _start(dscore: tl.tensor, k: tl.tuple, PART: tl.constexpr, BLOCK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    blocks = (k[0].slice(0, 64, 1), k[0].slice(64, 64, 1)) + k[1:] if C.tile.width == 128 else k  # noqa: RUF005
    rows = dscore.slice(64 * PART, 64, 1) if C.tile.block_q == 128 else dscore
    return start_product(rows.permute((1, 0)), blocks[BLOCK])


@triton.jit
def start_dq(dscore: tl.tensor, k: tl.tuple, PART: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    products: tl.tuple = ()
    for number in tl.static_range(_shared_out(C)):
        products += (_start(dscore, k, PART, _own(PART, number, C), C),)
    return products


@triton.jit
def _stage(staging: Lane, turn: tl.tensor, blocks: tl.tuple, FIRST: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    claim(staging.ring, turn)
    for number in tl.static_range(len(blocks)):
        staging.tiles[_kind(FIRST + number, C)].store(in_register_order(blocks[number]))
    hopper.fence_async_shared()
    publish(staging.ring, 0)
    return turn + 1


@triton.jit
def stage_dq(
    staging: Lane,
    turn: tl.tensor,
    products: tl.tuple,
    LATER: tl.constexpr,
    wanted: tl.tensor,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """What `start_dq` gave, while so many `LATER` products run on. Gives the next turn."""
    if len(products) > 0:
        blocks = hopper.warpgroup_mma_wait(LATER, deps=products)
        if wanted:
            turn = _stage(staging, turn, blocks if len(products) > 1 else (blocks,), _own(PART, 0, C), C)
    return turn


@triton.jit
def stage_odd_one(
    staging: Lane, turn: tl.tensor, dscore: tl.tensor, k: tl.tuple, step: tl.tensor, PART: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    if _has_odd_one(C):  # noqa: SIM102 (one is decided at compile time)
        if (step & 1) == PART:
            block = hopper.warpgroup_mma_wait(0, deps=[_start(dscore, k, PART, _blocks(C) - 1, C)])
            turn = _stage(staging, turn, (block,), _blocks(C) - 1, C)
    return turn


@triton.jit
def _forward(
    sums: tl.tuple,
    staging: Lane,
    turn: tl.tensor,
    line: tl.tensor,
    ODD: tl.constexpr,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Sends what a consumer has staged. Gives the next turn."""
    take(staging.ring, turn)
    for number in tl.static_range(1 if ODD else _shared_out(C)):
        _send(sums, staging, line, _blocks(C) - 1 if ODD else _own(PART, number, C), PART, C)
    hopper.tma.store_wait(0)
    gather_warps()
    release(staging.ring, 0)
    return turn + 1


@triton.jit
def _send(
    sums: tl.tuple, staging: Lane, line: tl.tensor, BLOCK: tl.constexpr, PART: tl.constexpr, C: tl.constexpr
) -> None:
    send_to_add(sums[_kind(BLOCK, C)], (line + _line(PART, BLOCK, C), 0), staging.tiles[_kind(BLOCK, C)])


@triton.jit
def _least_progress(Progress: tl.tensor, jobs: tl.tensor) -> tl.tensor:
    least = gl.full([128], _DONE, tl.int32, line_layout(1))
    for first in range(0, jobs, 128):
        job = first + gl.arange(0, 128, line_layout(1))
        least = tl.minimum(least, tl.load(Progress + job, job < jobs, _DONE, volatile=True))
    return tl.min(least)


@triton.jit
def _progress_of(item: tl.tensor, sequence: Sequence, given: BackwardGiven, C: tl.constexpr) -> tl.tensor:
    """That of a sequence's first key tile. Tiles are numbered as in `sequences.py`."""
    first = sequence.first_key // C.tile.block_kv + sequence.number + 1 if C.layout.varlen else 0
    return given.scratch.progress + (item * tile_count(given.extent.keys, given.layout, C.tile.block_kv, C) + first)


@triton.jit
def send_dq(sums: tl.tuple, pipes: BackwardPipes, given: BackwardGiven, C: tl.constexpr) -> None:
    """The sender's partition."""
    extent, ring, alike = given.extent, pipes.streamed.ring, given.alike
    jobs_done = 0
    steps_done = 0
    turn = 0
    other_turn = 0
    job = next_job(pipes.jobs, 0, C)
    while job.steps >= 0:
        sequence = sequence_in(job, extent, C)
        passed = 0
        for _step in range(job.steps):
            slot = take(ring, steps_done)
            member, note = read_note(pipes.notes, slot, 3 if C.mask.bits else 2)[:2]
            gather_warps()
            release(ring, slot)
            if C.pass_.ordered:
                row_tiles, own = tl.cdiv(sequence.queries, C.tile.block_q), member - job.item * given.group
                place = ((own // alike + 1) * row_tiles - 1 - (note >> 1)) * alike + own % alike
                Progress = _progress_of(job.item, sequence, given, C)
                await_sent()
                tl.atomic_xchg(Progress + job.tile, place, sem="relaxed")
                while passed <= place:
                    passed = _least_progress(Progress, job.tile)
            line = first_line(member, note >> 1, sequence, extent, given.layout, C)
            if _shared_out(C) > 0:
                turn = _forward(sums, pipes.staging[0], turn, line, False, 0, C)
                other_turn = _forward(sums, pipes.staging[1], other_turn, line, False, 1, C)
            if _has_odd_one(C):
                if (steps_done & 1) == 0:
                    turn = _forward(sums, pipes.staging[0], turn, line, True, 0, C)
                else:
                    other_turn = _forward(sums, pipes.staging[1], other_turn, line, True, 1, C)
            steps_done += 1
        if C.pass_.ordered:  # noqa: SIM102 (one is decided at compile time)
            if sequence.queries > 0:  # keys of no sequence have no place of their own
                await_sent()
                tl.atomic_xchg(_progress_of(job.item, sequence, given, C) + job.tile, _DONE, sem="relaxed")
        jobs_done += 1
        job = next_job(pipes.jobs, jobs_done, C)
