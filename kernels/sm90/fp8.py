"""A step of the Gluon forward where both products take 8 bits. `quantise.py` prepares its operands.

The tensor cores keep only 14 bits of a sum of such products. So each tile's weighted values start from zero, and are
added up in fp32. A row's `row_max` follows each tile's own best logit, down too, so that the weights of every tile
fill the range of e4m3.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from attnfuse.kernels.sm90.cache import KeyPlaces, Pieces
from attnfuse.kernels.sm90.pipes import Lane, across, fetch, product_layout, promise, start_product
from attnfuse.kernels.sm90.rows import Logits, narrowed, parts_of, weights_of
from attnfuse.kernels.tiles import item_offset

_DEEPEST = tl.constexpr(30.0)  # powers of two, by which `row_max` may lie under its peak. The sums then stay finite


class Scales(NamedTuple):
    """Of a tile of scores."""

    row: tl.tensor
    shift: tl.tensor  # what the pivot has taken from each row
    keys: tl.tensor
    block: tl.tensor  # the address of that block's


@triton.constexpr_function
def _factor_layout(columns: int) -> Any:
    return gl.DotOperandLayout(0, product_layout(columns, 8), 4)


@triton.jit
def block_of(at: tl.tuple, first_key: tl.tensor, first: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The one with the keys from `first` on, of a sequence that begins at `first_key`."""
    return first_key // C.tile.block_kv + first // C.tile.block_kv + (at[0] + 1 if C.layout.varlen else 0)


@triton.jit
def fill_block(lane: Lane, slot: tl.tensor, v: Pieces, first: tl.tensor, places: KeyPlaces, C: tl.constexpr) -> None:
    block = block_of(places.at, places.first_key, first, C)
    promise(lane, slot)
    for piece in tl.static_range(len(v.descriptors)):
        item = item_offset(places.at, v.steps[piece], C).to(tl.int32)
        fetch(lane, slot, piece, v.descriptors[piece], (item, block * lane.tiles[piece].shape[1], 0))


@triton.jit
def _of_keys(Block: tl.tensor, ROW: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tl.load(Block + ROW * C.tile.block_kv + across(C.tile.block_kv, product_layout(C.tile.block_kv)))


@triton.jit
def scales_of(
    row: tl.tensor, shift: tl.tensor, All: tl.tensor, strides: tl.tuple, at: tl.tuple, block: tl.tensor, C: tl.constexpr
) -> Scales:
    """k's arrive while the scores are computed."""
    Block = All + (item_offset(at, strides, C) // C.tile.block_kv + 3 * block) * C.tile.block_kv
    return Scales(row, shift, _of_keys(Block, 0, C), Block)


@triton.jit
def descaled(score: tl.tensor, scales: Scales, C: tl.constexpr) -> tl.tensor:
    """Where the logits are `linear`, a row's scale waits to join their factor, and its shift for `shifted`."""
    score = gl.convert_layout(score, product_layout(C.tile.block_kv), assert_trivial=True)
    if C.tile.quantised:
        score = score.to(tl.float32) * scales.keys
        if not C.tile.linear:
            score = score * scales.row + scales.shift
    return score


@triton.jit
def shifted(row_max: tl.tensor, row_sum: tl.tensor, shift: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A shift that is NaN spoils a row that has seen a key."""
    shift = gl.convert_layout(shift.reshape(64), gl.SliceLayout(1, product_layout(C.tile.block_kv)))
    return row_max + shift, tl.where(row_sum == 0, 0.0, row_sum + narrowed(shift - shift)[:, None])


@triton.jit
def soften_in_fp8(logits: Logits, row_max: tl.tensor, peak: tl.tensor, scales: Scales, C: tl.constexpr) -> tl.tuple:
    """The weights as a product takes them, the parts of their sum, `rescale`, and the new `row_max` and its `peak`.

    v's scale joins the logit, so what is rounded is each key's share of the result. The sum goes without it.
    """
    if C.tile.quantised:
        factor = logits.factor * scales.row if C.tile.linear else logits.factor
        logits = Logits(logits.tile * factor + _of_keys(scales.block, 1, C), 1.0, logits.first_key)
    weights, _rescale, new_max = weights_of(logits, peak - _DEEPEST, C)
    parts = parts_of(weights * _of_keys(scales.block, 2, C) if C.tile.quantised else weights, C)
    held = weights.reshape(64, C.tile.block_kv // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, C.tile.block_kv)
    return held.to(tl.float8e4nv), parts, tl.exp2(row_max - new_max), new_max, tl.maximum(peak, new_max)


@triton.jit
def add_block(sums: tl.tuple, rescale: tl.tensor, weights: tl.tensor, block: tl.tuple) -> tl.tuple:
    """One piece after another, as the registers hold only one beside the sums."""
    found: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        factor = gl.convert_layout(weights, _factor_layout(block[piece].shape[0]), assert_trivial=True)
        share = hopper.warpgroup_mma_wait(0, deps=[start_product(factor, block[piece].permute((1, 0)))])
        share = gl.convert_layout(share, product_layout(share.shape[1]), assert_trivial=True)
        found += (
            sums[piece] * gl.convert_layout(rescale, gl.SliceLayout(1, product_layout(share.shape[1])))[:, None]
            + share,
        )
    return found
