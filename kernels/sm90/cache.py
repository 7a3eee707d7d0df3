"""How a Gluon producer fetches tiles of k and v, from a cache too.

There the copy engine takes a tile page by page, if those are long enough and all of its slots are in use. Any other
tile is copied row by row by the producer's four warps, so that any paging serves and no unused slot is read.

For runs of under 64 keys, four warps that copy row by row are faster than a TMA copy for each run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.memory import cached_pointers, corner, page_of, source_of
from attnfuse.kernels.sm90.pipes import (
    Lane,
    across,
    copy_layout,
    down,
    fetch,
    load_rows,
    load_tile,
    promise,
    publish,
    rows_of_a_thread,
    take,
    tile_layout,
)


class KeyPlaces(NamedTuple):
    """Where a job's keys lie."""

    at: tl.tuple
    env: Env
    first_key: tl.tensor
    cache: tl.tuple  # 0 if there is none


class Pieces(NamedTuple):
    """Those that fill a lane, for the copy engine and for the warps. What cannot serve is empty."""

    descriptors: tl.tuple
    steps: tl.tuple  # the strides of each, as a descriptor has them
    pointers: tl.tuple
    strides: tl.tuple
    channels: tl.tuple


@triton.constexpr_function
def _count(tiles: Any, rows: int, columns: int) -> int:
    return int(tiles.shape[0] * tiles.shape[1] * tiles.shape[2] // (rows * columns))


@triton.jit
def _fetch_runs(
    lane: Lane,
    slot: tl.tensor,
    PIECE: tl.constexpr,
    descriptor: tl.tensor,
    steps: tl.tuple,
    at: tl.tuple,
    pages: tl.tuple,
    C: tl.constexpr,
) -> None:
    """In shared memory a tile is strips of up to 64 channels, one after another, and so a row of smaller tiles."""
    tiles = lane.tiles[PIECE]
    RUN: tl.constexpr = C.layout.together
    RUNS: tl.constexpr = C.tile.block_kv // RUN
    WIDTH: tl.constexpr = descriptor.block_shape[-1]
    STRIPS: tl.constexpr = tiles.shape[2] // WIDTH
    runs = tiles._reinterpret(tiles.dtype, [_count(tiles, RUN, WIDTH), RUN, WIDTH], tile_layout(WIDTH))
    item = source_of(descriptor, at, steps, 0, C).offset.to(tl.int32)
    for run in tl.static_range(RUNS):
        page, row = pages[run]
        for strip in tl.static_range(STRIPS):
            place = (item + page * steps[len(at) - 1], row, strip * WIDTH)
            load_tile(descriptor, place, lane.ring.full.index(slot), runs.index((slot * STRIPS + strip) * RUNS + run))


@triton.jit
def _copy_rows(
    tile: tl.tensor,
    X: tl.tensor,
    strides: tl.tuple,
    CHANNELS: tl.constexpr,
    first: tl.tensor,
    places: KeyPlaces,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    COPY: tl.constexpr = copy_layout(C.tile.block_kv, tile.shape[1])
    RUN: tl.constexpr = min(C.layout.together, rows_of_a_thread(C.tile.block_kv, tile.shape[1]))
    # The sign is 0. If the step looked fixed, the offsets of all rows would be kept for the whole loop, and spill.
    moving = strides[: len(strides) - 2] + (strides[len(strides) - 2] + (first >> 31), 1)  # noqa: RUF005
    source, at = source_of(X, places.at, moving, places.first_key, C), places.at
    row, channel = down(C.tile.block_kv, COPY), across(tile.shape[1], COPY)
    found = cached_pointers(source, first, places.cache, at, places.env, row, channel, CHANNELS, RUN, PROGRAM, C)
    load_rows(tile, *found)


@triton.jit
def fill(
    lane: Lane,
    slot: tl.tensor,
    pieces: Pieces,
    first: tl.tensor,
    places: KeyPlaces,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """With the keys from `first` on. Any further tiles of the lane are for the caller to fetch."""
    pieces = pieces  # or Triton 3.6 loses the 1s in its inner tuples on entering a branch
    descriptors, steps = pieces.descriptors, pieces.steps
    if not C.layout.cached:
        promise(lane, slot)
        for piece in tl.static_range(len(descriptors)):
            source = source_of(descriptors[piece], places.at, steps[piece], places.first_key, C)
            fetch(lane, slot, piece, source.base, corner(source, first, places.env.keys, C))
    elif C.layout.by_runs and (first >= places.cache.start) & (
        first + C.tile.block_kv <= (places.env.keys if C.layout.stop else places.cache.stop)
    ):
        pages: tl.tuple = ()
        for run in tl.static_range(0, C.tile.block_kv, C.layout.together):
            pages += (page_of(places.first_key + first + run, places.cache, places.at, places.env, PROGRAM),)
        promise(lane, slot)
        for piece in tl.static_range(len(descriptors)):
            _fetch_runs(lane, slot, piece, descriptors[piece], steps[piece], places.at, pages, C)
    else:
        for piece in tl.static_range(len(pieces.pointers)):
            tile, X = lane.tiles[piece].index(slot), pieces.pointers[piece]
            _copy_rows(tile, X, pieces.strides[piece], pieces.channels[piece], first, places, PROGRAM, C)
        if C.layout.by_runs:  # the wait is seldom, and spares the consumers a fence for each tile
            hopper.async_copy.commit_group()
            hopper.async_copy.wait_group(0)
            hopper.fence_async_shared()
        else:
            hopper.async_copy.mbarrier_arrive(lane.ring.full.index(slot))
        publish(lane.ring, slot)


@triton.jit
def take_keys(lane: Lane, turn: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A slot that `fill` has filled."""
    slot = take(lane.ring, turn)
    if C.layout.cached and not C.layout.by_runs:  # threads have written it
        hopper.fence_async_shared()
    return slot
