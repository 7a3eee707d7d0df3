"""How the consumers of the fused Gluon backward share a step's dq, in the blocks of `sums.py`.

Of 128 rows, each takes all the blocks of 64. Of 64 rows, each takes one block, and they take an odd one in turns.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.sm90.pipes import gather_warps, send_to_add, start_product
from attnfuse.kernels.sm90.sums import block_layout, in_register_order, lines_of


@triton.jit
def new_staging(sums: tl.tuple) -> tl.tuple:
    """Each consumer's room for a block. The second of the `sums` describes a last block that is narrower."""
    staging: tl.tuple = ()
    for kind in tl.static_range(len(sums)):
        staging += (gl.allocate_shared_memory(tl.float32, [2, sums[kind].block_shape[0], 64], block_layout()),)
    return staging


@triton.jit
def _by_blocks(k: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """Only a first piece may be wider than a block."""
    return (k[0].slice(0, 64, 1), k[0].slice(64, 64, 1)) + k[1:] if C.tile.width == 128 else k  # noqa: RUF005


@triton.jit
def start_dq(dscore: tl.tensor, k: tl.tuple, PART: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The blocks that this consumer takes in every step."""
    blocks = _by_blocks(k, C)
    products: tl.tuple = ()
    if C.tile.block_q == 128:
        for block in tl.static_range(len(blocks)):
            products += (start_product(dscore.slice(64 * PART, 64, 1).permute((1, 0)), blocks[block]),)
    elif len(blocks) > 1:
        products = (start_product(dscore.permute((1, 0)), blocks[PART]),)
    return products


@triton.jit
def _add_blocks(
    sums: tl.tuple,
    staging: tl.tuple,
    products: tl.tuple,
    LATER: tl.constexpr,
    line: tl.tensor,
    wanted: tl.tensor,
    PART: tl.constexpr,
) -> None:
    """By the copy engine. Atomic adds from registers would hold up the warps for a quarter of their time."""
    hopper.tma.store_wait(0)
    gather_warps()
    blocks = hopper.warpgroup_mma_wait(LATER, deps=products) if len(products) > 1 else (hopper.warpgroup_mma_wait(LATER, deps=products),)
    WIDTH: tl.constexpr = staging[0].shape[1]
    for at in tl.static_range(len(blocks)):
        staging[int(blocks[at].shape[1] != WIDTH)].index(PART).store(in_register_order(blocks[at]))
    hopper.fence_async_shared()
    gather_warps()
    if wanted:
        for at in tl.static_range(len(blocks)):
            send_to_add(sums[int(blocks[at].shape[1] != WIDTH)], (line + at * WIDTH, 0), staging[int(blocks[at].shape[1] != WIDTH)].index(PART))


@triton.jit
def add_dq(
    sums: tl.tuple,
    staging: tl.tuple,
    products: tl.tuple,
    LATER: tl.constexpr,
    line: tl.tensor,
    wanted: tl.tensor,
    dscore: tl.tensor,
    k: tl.tuple,
    turn: tl.tensor,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """What `start_dq` gave, and any odd block. So many `LATER` products run on."""
    blocks = _by_blocks(k, C)
    WIDTH: tl.constexpr = blocks[0].shape[1]
    if len(products) > 0:
        first = line + PART * (lines_of(C) if C.tile.block_q == 128 else WIDTH)
        _add_blocks(sums, staging, products, LATER, first, wanted, PART)
    if C.tile.block_q == 64 and len(blocks) % 2 == 1:  # noqa: SIM102 (one is decided at compile time)
        if (turn & 1) == PART:
            odd = (start_product(dscore.permute((1, 0)), blocks[len(blocks) - 1]),)
            _add_blocks(sums, staging, odd, 0, line + (len(blocks) - 1) * WIDTH, wanted, PART)
