"""The producer of the Gluon backward.

The rows that stream by, and their sums, stay in L2 only if the jobs that share them come at about the same time. So
items run one after another, but for a last section that evens out the end; and a job starts from its last row, which
under most masks its neighbours have in common.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, LaneStrides, Layout
from attnfuse.kernels.bits import slot_of
from attnfuse.kernels.gradient import Planes, row_terms
from attnfuse.kernels.memory import corner, source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import FAN, Sequence, item_in, row_id_of, sequence_of, tile_count
from attnfuse.kernels.shares import share_of
from attnfuse.kernels.sm90.bias import bias_corner
from attnfuse.kernels.sm90.pipes import Lane, claim, fetch, line_layout, promise, publish, write_note
from attnfuse.kernels.sm90.tickets import JobQueue, TileJob, announce, dismiss, first_ticket, next_ticket
from attnfuse.kernels.summary import step_of, walk_rows
from attnfuse.kernels.tiles import locate, schedule


class BackwardPipes(NamedTuple):
    """All that lies in shared memory. What a form does not use is empty."""

    jobs: JobQueue
    held: Lane  # the job's k and v
    streamed: Lane  # q, the result's gradient, and any bias
    notes: tl.tensor  # the board of `streamed`
    terms: tl.tensor  # two lines for each of its slots: `row_max` and delta
    relay: tl.tuple  # the ring of `swapped`, for wide heads
    swapped: tl.tensor  # in the fused form, the gradients of the scores; for wide heads, the scores
    meeting: tl.tensor  # the consumers' barrier
    staging: tl.tuple  # each consumer's lane for its blocks of dq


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
    abreast: tl.tensor


@triton.jit
def fill_lane(
    lane: Lane,
    slot: tl.tensor,
    pieces: tl.tuple,
    strides: tl.tuple,
    at: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    C: tl.constexpr,
) -> None:
    """`start` and `length` are the sequence's."""
    promise(lane, slot)
    for piece in tl.static_range(len(pieces)):
        source = source_of(pieces[piece], at, strides[piece], start, C)
        fetch(lane, slot, piece, source.base, corner(source, first, length, C))


@triton.jit
def origin_of(index: tl.tensor, sequence: Sequence, shape: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Query 0 of an item of q."""
    return locate(
        item_in(tl.cast(index, tl.int32), sequence, shape, C), tl.cast(0, tl.int32), shape, sequence.queries, C
    )


@triton.jit
def produce(
    keyed: tl.tuple,
    queried: tl.tuple,
    bias: tl.tuple,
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
    ticket = first_ticket(scratch.counter)
    jobs_done = 0
    steps_done = 0
    while ticket < items * key_tiles:
        item, key_tile = ticket // key_tiles, ticket % key_tiles
        if item >= items - section:
            item, key_tile = schedule(ticket, items, key_tiles, section)
        elif C.pass_.ordered:
            item, key_tile = schedule(ticket, items - section, key_tiles, given.abreast)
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
                        delta = terms.delta / uniform("kept_scale", env, PROGRAM) if C.pass_.unscaled else terms.delta
                        slot = claim(streamed.ring, steps_done)
                        own = origin_of(member, sequence, shape, C)
                        start, first = sequence.first_query, tile * C.tile.block_q
                        fill_lane(streamed, slot, queried, strides.streamed, own, start, sequence.queries, first, C)
                        if C.layout.bias:
                            of_bias = bias_corner(own, strides.bias, first, first_key, sequence.queries, C)
                            fetch(streamed, slot, len(queried), bias[0], of_bias)
                        if C.mask.bits:
                            write_note(
                                pipes.notes, slot, (member, 2 * tile + edge, slot_of(walk, place, C.tile.block_q))
                            )
                        else:
                            write_note(pipes.notes, slot, (member, 2 * tile + edge))
                        pipes.terms.index(2 * slot).store(terms.row_max)
                        pipes.terms.index(2 * slot + 1).store(delta)
                        publish(streamed.ring, slot)
                        steps_done += 1
            jobs_done += 1
        ticket = next_ticket(scratch.counter, ticket)
    dismiss(jobs, jobs_done, C)
