"""The producer of the Gluon forward."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.bits import slot_of
from attnfuse.kernels.memory import CacheExtent, corner, source_of
from attnfuse.kernels.sequences import FAN, Sequence, cached_keys, item_in, sequence_of, tile_count
from attnfuse.kernels.sm90.bias import bias_corner
from attnfuse.kernels.sm90.cache import KeyPlaces, Pieces, fill
from attnfuse.kernels.sm90.fp8 import fill_block, load_scales, post_scales
from attnfuse.kernels.sm90.pipes import (
    Lane,
    claim,
    fetch,
    promise,
    write_note,
)
from attnfuse.kernels.sm90.rows import note_on
from attnfuse.kernels.sm90.tickets import JobQueue, TileJob, announce, dismiss, first_ticket, next_ticket
from attnfuse.kernels.summary import Walk, walk_keys
from attnfuse.kernels.tiles import Band, band_tiles, locate, row_bounds, schedule

_EARLY = tl.constexpr(3)  # steps before a job's end at which the next is drawn, so that nothing waits for the counter


class Descriptors(NamedTuple):
    """Each in pieces."""

    q: tl.tuple
    k: tl.tuple
    v: tl.tuple
    bias: tl.tuple
    cache: tl.tuple  # the pointers of k's and of v's


class ForwardPipes(NamedTuple):
    """All that lies in shared memory."""

    jobs: JobQueue
    q_lanes: tl.tuple  # one for each consumer
    k_lane: Lane  # its last tiles are those of any bias
    v_lane: Lane
    notes: tl.tensor  # the board of `k_lane`
    results: tl.tuple  # each consumer's tiles for its result
    scales: tl.tuple  # the `Boards` of quantised keys, or else 0


class ForwardGiven(NamedTuple):
    """The kernel's arguments, as its partitions take them."""

    scratch: Scratch
    tensors: tl.tuple
    strides: Strides
    extent: Extent
    layout: Layout
    items: tl.tensor
    section: tl.tensor


@triton.jit
def fetch_keys(
    operands: Descriptors,
    pipes: ForwardPipes,
    k: Pieces,
    given: ForwardGiven,
    first_row: tl.tensor,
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
    first = (note >> 2) * C.tile.block_kv
    if C.tile.quantised:  # they arrive during the wait
        scales = load_scales(given.scratch.key_scales, given.strides.scales, first, places, C)
    slot = claim(pipes.k_lane.ring, turn)
    if C.tile.quantised:
        post_scales(pipes.scales, turn, scales)
    if C.mask.bits:
        write_note(pipes.notes, slot, (note, tl.where((note & 1) != 0, slot_of(walk, place, C.tile.block_kv), -1)))
    else:
        write_note(pipes.notes, slot, (note,))
    fill(pipes.k_lane, slot, k, first, places, PROGRAM, C)
    if C.layout.bias:
        of_bias = bias_corner(places.at, given.strides.bias, first_row, first, places.env.queries, C)
        fetch(pipes.k_lane, slot, len(operands.k), operands.bias[0], of_bias)
    return first


@triton.jit
def produce(
    operands: Descriptors,
    pipes: ForwardPipes,
    given: ForwardGiven,
    numbers: tl.tuple,
    cache_strides: Strides,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    strides, pointers, of_cache = given.strides, operands.cache, cache_strides
    k = Pieces(
        operands.k, (strides.k, strides.k2), pointers[0], (of_cache.k, of_cache.k2), (C.tile.channels, C.tile.second)
    )
    v = Pieces(
        operands.v,
        (strides.v, strides.v),
        pointers[1],
        (of_cache.v, of_cache.v),
        (C.tile.value_channels, C.tile.value_second),
    )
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
        count = 0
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
            places = KeyPlaces(at, env, first_key, cache)
            walk = walk_keys(given.scratch.summary, at, tile, bounds, keys, strides.summary, C)
            band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
            count = tl.maximum(walk.length, 0)
            told = Sequence(sequence.number, sequence.first_query, queries, first_key, keys)
            announce(jobs, jobs_done, TileJob(count, item, tile, told), C)
            first = 0
            if count > 0:
                first = fetch_keys(operands, pipes, k, given, first_row, steps_done, walk, 0, band, places, PROGRAM, C)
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
                        operands,
                        pipes,
                        k,
                        given,
                        first_row,
                        steps_done + 1,
                        walk,
                        place + 1,
                        band,
                        places,
                        PROGRAM,
                        C,
                    )
                if C.tile.fp8:
                    fill_block(v_lane, claim(v_lane.ring, steps_done), v, first, places, C)
                else:
                    fill(v_lane, claim(v_lane.ring, steps_done), v, first, places, PROGRAM, C)
                if place == tl.maximum(count - _EARLY, 0):
                    ticket = next_ticket(given.scratch.counter, ticket)
                first = following
                steps_done += 1
            jobs_done += 1
        if count == 0:
            ticket = next_ticket(given.scratch.counter, ticket)
    dismiss(jobs, jobs_done, C)
    if C.layout.cached:
        hopper.async_copy.commit_group()
        hopper.async_copy.wait_group(0)
