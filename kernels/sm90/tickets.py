"""The persistent schedule. A program stays on its multiprocessor, and its producer draws one ticket after another.

Tickets are numbered as the portable kernels' programs are, slowest first. Where tiles are unequal they come from a
counter, so a program that drew long tiles draws fewer. The producer tells the consumers of each *job*: its count of
steps (-1 at the end), its item, its tile and its sequence.
"""

import triton
import triton.language as tl

from attnfuse.kernels.sm90.pipes import (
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


@triton.jit
def attnfuse_clear(Counter: tl.tensor) -> None:
    """It costs the host less than `torch.zeros` does."""
    tl.store(Counter, 0)


@triton.jit
def next_ticket(Counter: tl.tensor, ticket: tl.tensor, tickets: tl.tensor) -> tl.tensor:
    """`Counter` starts at 0. It is not touched if each program has one ticket."""
    following = ticket + tl.num_programs(0)
    if Counter is not None:  # noqa: SIM102 (one is decided at compile time)
        if tickets > tl.num_programs(0):
            following = tl.num_programs(0) + tl.atomic_add(Counter, 1, sem="relaxed")
    return following


@triton.jit
def new_jobs(CONSUMERS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    return new_ring(2, 1, CONSUMERS), new_numbers(16 if C.varlen else 6, 1, tl.int32)


@triton.jit
def announce(jobs: tl.tuple, turn: tl.tensor, job: tl.tuple, sequence: tl.tuple, C: tl.constexpr) -> None:
    slot = claim(jobs[0], turn)
    write_note(jobs[1], slot, job + sequence if C.varlen else job)
    publish(jobs[0], slot)


@triton.jit
def dismiss(jobs: tl.tuple, turn: tl.tensor, C: tl.constexpr) -> None:
    end = tl.cast(-1, tl.int32)
    announce(jobs, turn, (end, end, end), (end, end, end, end, end), C)


@triton.jit
def next_job(jobs: tl.tuple, turn: tl.tensor, C: tl.constexpr) -> tl.tuple:
    slot = take(jobs[0], turn)
    job = read_note(jobs[1], slot, 8 if C.varlen else 3)
    gather_warps()
    release(jobs[0], slot)
    return job


@triton.jit
def sequence_in(job: tl.tuple, extent: tl.tuple, C: tl.constexpr) -> tl.tuple:
    return job[3:] if C.varlen else (0, 0, extent[1], 0, extent[2])
