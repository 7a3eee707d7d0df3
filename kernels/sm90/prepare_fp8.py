"""The buffers and the launches of `quantise.py`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnfuse.ir import quantise
from attnfuse.ir.fp8 import E4M3
from attnfuse.ir.quantise import TILE, held
from attnfuse.ir.view import View
from attnfuse.kernels import common
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.sm90.quantise import (
    Piece,
    QuantiseStrides,
    attnfuse_quantise_keys,
    attnfuse_quantise_queries,
    attnfuse_value_blocks,
)
from attnfuse.kernels.static import Static

_PIECE = 128  # channels of v
_ROWS = 256  # of q, for each program


class Prepared(NamedTuple):
    """Each operand in pieces. Operands that were e4m3 already have no scales."""

    q: Sequence[View]
    k: Sequence[View]
    blocks: Sequence[View]
    row_scales: View | None
    key_scales: View | None


def cut_values(x: View) -> list[View]:
    return [x.narrow(-1, at, min(x.shape[-1] - at, _PIECE)) for at in range(0, x.shape[-1], _PIECE)]


def _strides(pieces: Sequence[Piece]) -> tuple:
    return tuple([Piece(*[x.broadcast_strides for x in piece]) for piece in pieces])


def prepare(one: ForwardPass, static: Static) -> Prepared:
    steps, group, (*batch, queries, keys) = one.steps, one.call.group, one.shape
    keyed, count = [1 if axis in group else size for axis, size in enumerate(batch)], one.tile_count(keys, TILE)
    given = [one.q, *one.second[:1]], [one.k, *one.second[1:]]
    v = tuple([Piece(x, steps.buffer([*keyed, count * held(x.shape[-1]), TILE], E4M3)) for x in cut_values(one.v)])
    q: tuple = ()
    k: tuple = ()
    row_scales = scales = pivot = None
    if static.tile.quantised:
        q, k = (
            tuple([Piece(x, steps.buffer([*shape, held(x.shape[-1])], torch.int8)) for x in pieces])
            for pieces, shape in zip(given, ((*batch, queries), (*keyed, keys)), strict=True)
        )
        row_scales = steps.buffer([2 * one.extent.plane], torch.float32)
        scales, pivot = steps.buffer([*keyed, count * 2 * TILE], torch.float32), quantise.pivot(one.attention, group)
    strides = QuantiseStrides(_strides(q), _strides(k), _strides(v), scales.broadcast_strides if scales else ())
    static, code = static.having(pivot=pivot is not None), one.program({**one.parts, "pivot": pivot})
    if q:
        fixed = one.numbers, strides, one.extent, one.layout, code, static.having(block_q=_ROWS)
        programs = one.items * one.tile_count(queries, _ROWS)
        steps.launch(Launch(attnfuse_quantise_queries, programs, (q, k, row_scales, one.captured), fixed))
    extent, static = common.extent(one.shape, group), static.having(row_axes=sum(1 << axis for axis in group))
    programs, sizes = extent.plane // extent.rows * count, (strides, extent, one.layout)
    if k:
        fixed = one.numbers, *sizes, code, static
        steps.launch(Launch(attnfuse_quantise_keys, programs, (k, scales, one.captured), fixed))
    steps.launch(Launch(attnfuse_value_blocks, programs, (v, scales, one.captured), (*sizes, static), warps=8))
    written = [[piece.written for piece in pieces] for pieces in (q, k, v)]
    return Prepared(written[0] or given[0], written[1] or given[1], written[2], row_scales, scales)
