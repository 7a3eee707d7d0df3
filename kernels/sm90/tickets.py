"""The persistent schedule. A program stays on its multiprocessor, and its producer draws one ticket after another.

Tickets are numbered as the portable kernels' programs are, slowest first. They come from a counter, so a program that
drew long tiles, or that waited for another kernel to leave its multiprocessor, draws fewer. The producer tells the
consumers of each `TileJob`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Extent
from attnfuse.kernels.sequences import Sequence
from attnfuse.kernels.sm90.pipes import (
    Ring,
    claim,
    gather_warps,
    new_numbers,
    new_ring,
    publish,
    read_note,
    release,
    take,
    write_note,
)


class TileJob(NamedTuple):
    steps: tl.tensor  # -1 at the end
    item: tl.tensor
    tile: tl.tensor
    sequence: tl.tuple  # the consumers get its numbers only where those are data; see `sequence_in`


class JobQueue(NamedTuple):
    ring: Ring
    board: tl.tensor


@triton.jit
def attnfuse_clear(Counter: tl.tensor) -> None:
    """It costs the host less than `torch.zeros` does."""
    tl.store(Counter, 0)


@triton.jit
def next_ticket(Counter: tl.tensor, ticket: tl.tensor) -> tl.tensor:
    """`Counter` starts at 0. A launch with no more tickets than the GPU has room for programs needs none."""
    return ticket + tl.num_programs(0) if Counter is None else tl.atomic_add(Counter, 1, sem="relaxed")


@triton.jit
def first_ticket(Counter: tl.tensor) -> tl.tensor:
    return next_ticket(Counter, tl.program_id(0) - tl.num_programs(0))


@triton.constexpr_function
def _is_uneven(C: Any) -> bool:
    return bool(C.layout.varlen or C.layout.cached)


@triton.jit
def new_jobs(CONSUMERS: tl.constexpr, C: tl.constexpr) -> JobQueue:
    return JobQueue(new_ring(2, 1, CONSUMERS), new_numbers(16 if _is_uneven(C) else 6, 1, tl.int32))


@triton.jit
def announce(jobs: JobQueue, turn: tl.tensor, job: TileJob, C: tl.constexpr) -> None:
    slot = claim(jobs.ring, turn)
    numbers = (job.steps, job.item, job.tile)
    write_note(jobs.board, slot, numbers + job.sequence if _is_uneven(C) else numbers)
    publish(jobs.ring, slot)


@triton.jit
def dismiss(jobs: JobQueue, turn: tl.tensor, C: tl.constexpr) -> None:
    end = tl.cast(-1, tl.int32)
    announce(jobs, turn, TileJob(end, end, end, Sequence(end, end, end, end, end)), C)


@triton.jit
def next_job(jobs: JobQueue, turn: tl.tensor, C: tl.constexpr) -> TileJob:
    slot = take(jobs.ring, turn)
    numbers = read_note(jobs.board, slot, 8 if _is_uneven(C) else 3)
    steps, item, tile = numbers[:3]
    gather_warps()
    release(jobs.ring, slot)
    return TileJob(steps, item, tile, numbers[3:])


@triton.jit
def sequence_in(job: TileJob, extent: Extent, C: tl.constexpr) -> Sequence:
    return Sequence(*job.sequence) if _is_uneven(C) else Sequence(0, 0, extent.queries, 0, extent.keys)
