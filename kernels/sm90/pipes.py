"""How the warps of a Gluon kernel hand tiles and numbers to each other, through shared memory.

A *board* holds a few whole numbers for each slot of a ring. They travel with the slot's tiles.
A head lies in one or two *pieces* (`ir/plan.py`), each with tiles of its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.memory import Source, corner

gather_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # of one partition; Triton 3.7 renamed it
# Triton 3.8 renamed these. From 3.9 on, the old names raise.
load_tile = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
store_tile = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global
load_rows = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared


class Ring(NamedTuple):
    """Two barriers for each slot. Its `turn`s count from 0 and go round the slots."""

    full: tl.tensor
    free: tl.tensor


class Lane(NamedTuple):
    """A ring with the tiles of its slots."""

    ring: Ring
    tiles: tl.tuple  # for each piece of its operands


@triton.constexpr_function
def product_layout(columns: int, bits: int = 16) -> Any:
    """Of the 64 rows that one warpgroup's product leaves in its registers. The factors' `bits` only set its depth."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@triton.constexpr_function
def factor_layout(columns: int) -> Any:
    """Of the left factor of such a product."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@triton.constexpr_function
def line_layout(warps: int) -> Any:
    return gl.BlockedLayout([1], [32], [warps], [0])


@triton.constexpr_function
def rows_of_a_thread(rows: int, width: int) -> int:
    """In the `copy_layout`."""
    return max(rows * min(width // 8, 8) // 128, 1)


@triton.constexpr_function
def copy_layout(rows: int, width: int) -> Any:
    """Of a tile that a warpgroup copies in vectors of 16 bytes. A thread's rows are neighbours."""
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([rows_of_a_thread(rows, width), 8], [32 // lanes, lanes], [4, 1], [1, 0])


@triton.constexpr_function
def tile_layout(width: int, rank: int = 2, bits: int = 16) -> Any:
    """In shared memory."""
    return gl.NVMMASharedLayout(min(128, width * bits // 8), bits, rank)


@triton.jit
def down(COUNT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))[:, None]


@triton.jit
def across(COUNT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]


@triton.jit
def zeros(COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.zeros([64, COLUMNS], tl.float32, product_layout(COLUMNS))


@triton.jit
def start_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    COLUMNS: tl.constexpr = b.shape[1]
    DTYPE: tl.constexpr = tl.int32 if b.dtype == tl.int8 else tl.float32
    total = gl.zeros([64, COLUMNS], DTYPE, product_layout(COLUMNS, b.dtype.primitive_bitwidth))
    return hopper.warpgroup_mma(a, b, total, use_acc=False, is_async=True)


@triton.jit
def start_scores(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """The sum over the pieces of `left @ right.T`.

    `left` must not stay in registers throughout a loop: the ptxas of Triton 3.6 may then write over them.
    """
    scores = start_product(left[0], right[0].permute((1, 0)))
    if len(left) == 2:
        scores = hopper.warpgroup_mma(left[1], right[1].permute((1, 0)), scores, is_async=True)
    return scores


@triton.jit
def start_sums(totals: tl.tuple, left: tl.tensor, right: tl.tuple) -> tl.tuple:
    """Adds `left @ right` to the total of each piece. Gives those, then the factors that must stay in registers."""
    running: tl.tuple = ()
    factors: tl.tuple = ()
    for piece in tl.static_range(len(totals)):
        factor = gl.convert_layout(left, factor_layout(right[piece].shape[1]))
        running += (hopper.warpgroup_mma(factor, right[piece], totals[piece], is_async=True),)
        factors += (factor,)
    return running + factors


@triton.jit
def no_sums(tiles: tl.tuple) -> tl.tuple:
    """Zeros, for 64 rows as wide as each of these."""
    sums: tl.tuple = ()
    for piece in tl.static_range(len(tiles)):
        sums += (zeros(tiles[piece].shape[1]),)
    return sums


@triton.jit
def pieces_of(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    return () if first is None else (first,) if second is None else (first, second)


@triton.jit
def in_slot(tiles: tl.tuple, slot: tl.tensor) -> tl.tuple:
    found: tl.tuple = ()
    for piece in tl.static_range(len(tiles)):
        found += (tiles[piece].index(slot),)
    return found


@triton.jit
def rows_from(tiles: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for piece in tl.static_range(len(tiles)):
        found += (tiles[piece].slice(FIRST, COUNT),)
    return found


@triton.jit
def new_pieces(COUNT: tl.constexpr, ROWS: tl.constexpr, descriptors: tl.tuple) -> tl.tuple:
    """Tiles as wide as those that each of these copies."""
    tiles: tl.tuple = ()
    for piece in tl.static_range(len(descriptors)):
        tiles += (new_tiles(COUNT, ROWS, descriptors[piece].block_shape[-1], descriptors[piece].dtype),)
    return tiles


@triton.jit
def new_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], tile_layout(WIDTH, 2, DTYPE.primitive_bitwidth))


@triton.jit
def new_numbers(COUNT: tl.constexpr, LENGTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@triton.jit
def new_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for at in tl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(at), count=ARRIVALS)
    return barriers


@triton.jit
def new_ring(SLOTS: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr) -> Ring:
    return Ring(new_barriers(SLOTS, WRITERS), new_barriers(SLOTS, READERS))


@triton.jit
def slot_at(barriers: tl.tensor, turn: tl.tensor) -> tl.tensor:
    return (tl.cast(turn, tl.uint32) % barriers.shape[0]).to(tl.int32)


@triton.jit
def await_turn(barriers: tl.tensor, turn: tl.tensor, EARLIER: tl.constexpr) -> tl.tensor:
    """Waits for this turn at its slot, or for the one `EARLIER`, and gives the slot."""
    slot = slot_at(barriers, turn)
    hopper.mbarrier.wait(
        barriers.index(slot), ((tl.cast(turn, tl.uint32) // barriers.shape[0] ^ EARLIER) & 1).to(tl.int32)
    )
    return slot


@triton.jit
def claim(ring: Ring, turn: tl.tensor) -> tl.tensor:
    """A slot to write."""
    return await_turn(ring.free, turn, 1)


@triton.jit
def publish(ring: Ring, slot: tl.tensor) -> None:
    gather_warps()  # one thread arrives for all
    hopper.mbarrier.arrive(ring.full.index(slot))


@triton.constexpr_function
def _bytes_of(tiles: Any) -> int:
    return sum(x.shape[1] * x.shape[2] * x.dtype.primitive_bitwidth // 8 for x in tiles)


@triton.jit
def promise(lane: Lane, slot: tl.tensor) -> None:
    """As `publish`, but the slot is full only when all of its tiles have been fetched."""
    gather_warps()
    hopper.mbarrier.expect(lane.ring.full.index(slot), _bytes_of(lane.tiles))


@triton.jit
def fetch(lane: Lane, slot: tl.tensor, PIECE: tl.constexpr, descriptor: tl.tensor, place: tl.tuple) -> None:
    """Starts to copy a tile, with zeros past the length and the channels."""
    load_tile(descriptor, place, lane.ring.full.index(slot), lane.tiles[PIECE].index(slot))


@triton.jit
def take(ring: Ring, turn: tl.tensor) -> tl.tensor:
    """A slot to read."""
    return await_turn(ring.full, turn, 0)


@triton.jit
def release(ring: Ring, slot: tl.tensor) -> None:
    hopper.mbarrier.arrive(ring.free.index(slot))


@triton.jit
def send(tile: tl.tensor, target: Source, first: tl.tensor, length: tl.tensor, C: tl.constexpr) -> None:
    """Starts to copy a tile out. Its writers must have fenced and gathered."""
    store_tile(target.base, corner(target, first, length, C), tile)


@tl.core.builtin
def send_to_add(descriptor: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """As `send`, but it adds to what is there. Gluon has a name for it only from Triton 3.8 on."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, tile.handle)


@triton.jit
def await_sent() -> None:
    """Until all that was sent has been written. `store_wait` waits only until it has been read."""
    tl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r,~{memory}", [], tl.int32, False, 1)
    gather_warps()


@triton.jit
def release_sent(ring: Ring, turn: tl.tensor) -> None:
    """Releases a slot that was sent, once it has been read."""
    hopper.tma.store_wait(0)
    gather_warps()
    release(ring, slot_at(ring.free, turn))


@triton.jit
def release_earlier(ring: Ring, turn: tl.tensor, now: tl.tensor, C: tl.constexpr) -> None:
    """With two buffers, the one that was sent is released during the next turn, by when the wait is over."""
    if C.tile.buffers > 1:  # noqa: SIM102 (one is decided at compile time)
        if (turn > 0) & now:
            release_sent(ring, turn - 1)


@triton.jit
def write_note(board: tl.tensor, slot: tl.tensor, numbers: tl.tuple) -> None:
    for at in tl.static_range(len(numbers)):
        number = gl.full([1], tl.cast(numbers[at], tl.int32), gl.int32, line_layout(gl.num_warps()))
        board.index(slot * len(numbers) + at).store(number)


@triton.jit
def read_note(board: tl.tensor, slot: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    numbers: tl.tuple = ()
    for at in tl.static_range(COUNT):
        numbers = numbers + (tl.max(board.index(slot * COUNT + at).load(line_layout(gl.num_warps())), 0),)  # noqa: RUF005
    return numbers
