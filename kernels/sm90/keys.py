"""The producer of the Gluon forward.

One warp drives the copy engine. Over a cache, a warpgroup copies k and v row by row, so that any paging serves and the
slots that are not in use are not read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.bits import slot_of
from attnfuse.kernels.memory import CacheExtent, cached_pointers, corner, source_of
from attnfuse.kernels.sequences import FAN, Sequence, cached_keys, item_in, sequence_of, tile_count
from attnfuse.kernels.sm90.bias import bias_corner
from attnfuse.kernels.sm90.pipes import (
    Lane,
    across,
    claim,
    copy_layout,
    down,
    fetch,
    line_layout,
    load_rows,
    promise,
    publish,
    write_note,
)
from attnfuse.kernels.sm90.rows import note_on
from attnfuse.kernels.sm90.tickets import JobQueue, TileJob, announce, dismiss, first_ticket, next_ticket
from attnfuse.kernels.summary import Walk, walk_keys
from attnfuse.kernels.tiles import Band, band_tiles, locate, row_bounds, schedule


class Descriptors(NamedTuple):
    """Each in pieces."""

    q: tl.tuple
    k: tl.tuple
    v: tl.tuple
    bias: tl.tuple


class ForwardPipes(NamedTuple):
    """All that lies in shared memory."""

    jobs: JobQueue
    q_lanes: tl.tuple  # one for each consumer
    k_lane: Lane  # its last tiles are those of any bias
    v_lane: Lane
    notes: tl.tensor  # the board of `k_lane`
    results: tl.tuple  # each consumer's tiles for its result
    turns: tl.tuple


class ForwardGiven(NamedTuple):
    """The kernel's arguments, as its partitions take them."""

    scratch: Scratch
    tensors: tl.tuple
    strides: Strides
    extent: Extent
    layout: Layout
    items: tl.tensor
    section: tl.tensor


class KeyPlaces(NamedTuple):
    """Where a job's keys lie."""

    at: tl.tuple
    env: Env
    first_row: tl.tensor
    first_key: tl.tensor
    cache: tl.tuple  # 0 if there is none


@triton.jit
def copy_rows(
    tile: tl.tensor,
    X: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    places: KeyPlaces,
    CHANNELS: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    COPY: tl.constexpr = copy_layout(C.tile.block_kv, tile.shape[1])
    source = source_of(X, places.at, strides, places.first_key, C)
    row, channel = down(C.tile.block_kv, COPY), across(tile.shape[1], COPY)
    load_rows(tile, *cached_pointers(source, first, places.cache, places.at, places.env, row, channel, CHANNELS, PROGRAM, C))


@triton.jit
def fill(
    lane: Lane,
    slot: tl.tensor,
    pieces: tl.tuple,
    strides: Strides,
    first: tl.tensor,
    places: KeyPlaces,
    VALUES: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """With a tile of k or of v."""
    if not C.layout.cached:
        promise(lane, slot)
    for piece in tl.static_range(len(pieces)):
        if C.layout.cached:
            copy_rows(
                lane.tiles[piece].index(slot),
                pieces[piece],
                strides.v if VALUES else strides.k2 if piece else strides.k,
                first,
                places,
                ((C.tile.channels, C.tile.second), (C.tile.value_channels, C.tile.value_second))[VALUES][piece],
                PROGRAM,
                C,
            )
        else:
            steps = strides.v if VALUES else strides.k2 if piece else strides.k
            source = source_of(pieces[piece], places.at, steps, places.first_key, C)
            fetch(lane, slot, piece, source.base, corner(source, first, places.env.keys, C))
    if C.layout.cached:
        hopper.async_copy.mbarrier_arrive(lane.ring.full.index(slot), increment_count=False)
        publish(lane.ring, slot)


@triton.jit
def fetch_keys(
    operands: Descriptors,
    pipes: ForwardPipes,
    strides: Strides,
    turn: tl.tensor,
    walk: Walk,
    place: tl.tensor,
    band: Band,
    places: KeyPlaces,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Gives the tile's first key."""
    note = note_on(walk, place, band, C)
    slot, first = claim(pipes.k_lane.ring, turn), (note >> 2) * C.tile.block_kv
    if C.mask.bits:
        write_note(pipes.notes, slot, (note, tl.where((note & 1) != 0, slot_of(walk, place, C.tile.block_kv), -1)))
    else:
        write_note(pipes.notes, slot, (note,))
    fill(pipes.k_lane, slot, operands.k, strides, first, places, 0, PROGRAM, C)
    if C.layout.bias:
        of_bias = bias_corner(places.at, strides.bias, places.first_row, first, places.env.queries, C)
        fetch(pipes.k_lane, slot, len(operands.k), operands.bias[0], of_bias)
    return first


@triton.jit
def produce(
    operands: Descriptors,
    pipes: ForwardPipes,
    given: ForwardGiven,
    numbers: tl.tuple,
    strides: Strides,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    strides = strides  # or Triton 3.6 loses the 1s in its inner tuples on entering a loop
    jobs, q_lanes, v_lane = pipes.jobs, pipes.q_lanes, pipes.v_lane
    tensors, extent, layout, items = given.tensors, given.extent, given.layout, given.items
    LINE: tl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    row_tiles = tile_count(extent.rows, layout, C.tile.block_q, C)
    ticket = first_ticket(given.scratch.counter)
    jobs_done = 0
    steps_done = 0
    while ticket < items * row_tiles:
        item, tile = schedule(ticket, items, row_tiles, given.section)
        fan = gl.arange(0, FAN, LINE)
        sequence, tile, needed = sequence_of(row_tiles - 1 - tile, tensors, extent, layout, False, C, fan)
        if needed:
            queries, first_key, keys = sequence.queries, sequence.first_key, sequence.keys
            first_row = tile * C.tile.block_q
            row = tl.minimum(first_row + gl.arange(0, C.tile.block_q, LINE), queries - 1)
            at = locate(item_in(item, sequence, extent.shape, C), row, extent.shape, queries, C)
            if C.layout.cached:
                first_key, keys = cached_keys(at, Env(tensors, numbers, keys, queries), PROGRAM, C)
            env = Env(tensors, numbers, keys, queries)
            bounds = row_bounds(at, env, PROGRAM, C)
            cache: tl.tuple = 0
            if C.layout.cached:
                cache = CacheExtent(extent.keys, layout.pages, layout.slots, tl.min(bounds.start), tl.max(bounds.stop))
            places = KeyPlaces(at, env, first_row, first_key, cache)
            walk = walk_keys(given.scratch.summary, at, tile, bounds, keys, strides.summary, C)
            band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
            count = tl.maximum(walk.length, 0)
            told = Sequence(sequence.number, sequence.first_query, queries, first_key, keys)
            announce(jobs, jobs_done, TileJob(count, item, tile, told), C)
            first = 0
            if count > 0:
                first = fetch_keys(operands, pipes, strides, steps_done, walk, 0, band, places, PROGRAM, C)
            for part in tl.static_range(len(q_lanes)):
                slot = claim(q_lanes[part].ring, jobs_done)
                promise(q_lanes[part], slot)
                for piece in tl.static_range(len(operands.q)):
                    q = source_of(operands.q[piece], at, strides.q2 if piece else strides.q, sequence.first_query, C)
                    fetch(q_lanes[part], slot, piece, q.base, corner(q, first_row + 64 * part, queries, C))
            for place in range(count):  # k runs one tile ahead of v, as it is consumed
                following = first
                if place + 1 < count:
                    following = fetch_keys(
                        operands, pipes, strides, steps_done + 1, walk, place + 1, band, places, PROGRAM, C
                    )
                fill(v_lane, claim(v_lane.ring, steps_done), operands.v, strides, first, places, 1, PROGRAM, C)
                first = following
                steps_done += 1
            jobs_done += 1
        ticket = next_ticket(given.scratch.counter, ticket)
    dismiss(jobs, jobs_done, C)
    if C.layout.cached:
        hopper.async_copy.commit_group()
        hopper.async_copy.wait_group(0)
