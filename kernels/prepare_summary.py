"""The steps that make a mask's summary."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from attnfuse.ir import blocks
from attnfuse.ir.attention import Mask
from attnfuse.ir.call import Summary
from attnfuse.ir.expr import KEY, QUERY, index
from attnfuse.ir.plan import BITS_REACH, SMALLEST_TILE, SUMMARY_HEADER
from attnfuse.ir.view import View
from attnfuse.kernels import common, program
from attnfuse.kernels.bits import attnfuse_edge_bits
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.static import Static
from attnfuse.kernels.steps import Steps
from attnfuse.kernels.summary import attnfuse_summary, attnfuse_summary_by_keys
from attnfuse.kernels.survey import attnfuse_summary_of_survey, attnfuse_survey

_SURVEYORS = 16384  # warps that fill a GPU
_SLAB = 4096  # elements that a program reads at once


def _on_a_grid(summary: Summary, coarse: Mask, shape: Sequence[int]) -> tuple[Summary, list[int]]:
    """One with as many tiles, which are the smallest. The last is cut short if the real one is."""
    steps = summary.block_q // SMALLEST_TILE, summary.block_kv // SMALLEST_TILE
    mask = blocks.sampled(coarse, steps, shape[-1] % summary.block_kv != 0)
    smallest = replace(summary, mask=mask, block_q=SMALLEST_TILE, block_kv=SMALLEST_TILE, sure=None)
    return smallest, [*shape[:-2], *map(cdiv, shape[-2:], steps)]


def summarise(
    steps: Steps, summary: Summary, shape: Sequence[int], tensors: Sequence[View], sizes: Sequence[int]
) -> View:
    """`shape` is that of the scores."""
    out, shape = steps.buffer([math.prod(summary.records(shape))], torch.int32), summary.covers(shape)
    if 0 in shape:
        return out
    coarse = None if summary.row_axes else blocks.by_blocks(summary.mask)
    listed, grid = _on_a_grid(summary, coarse, shape) if coarse else (summary, shape)
    _list(steps, out, summary.words, listed, grid, tensors, sizes)
    if summary.bits:
        fixed, static = _arguments(summary, shape, tensors, sizes)
        *records, length = replace(summary, bits=False).records(shape)
        slots = min(length - SUMMARY_HEADER, BITS_REACH // (summary.block_q if summary.by_keys else summary.block_kv))
        dense = any(index(KEY) in x.args and QUERY in x.axes for part in summary.mask.parts for x in part.find("load"))
        given = (out, tuple(tensors)), (*fixed, summary.by_keys, dense, static)
        steps.launch(Launch(attnfuse_edge_bits, math.prod(records) * slots, *given, 8))
    return out


def _arguments(
    summary: Summary, shape: Sequence[int], tensors: Sequence[View], sizes: Sequence[int]
) -> tuple[tuple, Static]:
    """The numbers, the extent and the program of a kernel that evaluates the mask, and its constants."""
    mask, row_axes = summary.mask, summary.row_axes
    static = common.mask_static(mask, shape[-1] % summary.block_kv != 0, row_axes, summary.block_q, summary.block_kv)
    parts = dict(common.mask_parts(mask))
    if sure := summary.sure:
        parts, static = parts | {"sure_lower": sure.lower, "sure_upper": sure.upper}, static.having(sure=True)
    numbers = program.numbers(tensors, sizes, [x for part in parts.values() if part for x in part.walk()])
    return (numbers, common.extent(shape, row_axes), program.write(parts, tensors, shape)), static


def _list(
    steps: Steps,
    out: View,
    words: int,
    summary: Summary,
    shape: Sequence[int],
    tensors: Sequence[View],
    sizes: Sequence[int],
) -> None:
    mask, row_axes, by_keys = summary.mask, summary.row_axes, summary.by_keys
    fixed, static = _arguments(summary, shape, tensors, sizes)
    extent = fixed[1]
    items = extent.plane // extent.rows
    row_tiles, key_tiles = cdiv(extent.rows, summary.block_q), cdiv(shape[-1], summary.block_kv)
    records = items * (key_tiles if by_keys else row_tiles)
    if words or any(part and not part.axes.isdisjoint((QUERY, *row_axes)) for part in (mask.keep, mask.clear)):
        warps = 8 if summary.block_q * summary.block_kv > SMALLEST_TILE**2 else 1
        shares = min(key_tiles, cdiv(_SURVEYORS // warps, items * row_tiles))
        slab = max(1, min(summary.block_q, _SLAB // summary.block_kv))
        kinds = steps.buffer([items * row_tiles * key_tiles], torch.int8)
        fixed = *fixed, shares, slab, static
        steps.launch(Launch(attnfuse_survey, items * row_tiles * shares, (kinds, tuple(tensors)), fixed, warps))
        steps.launch(Launch(attnfuse_summary_of_survey, records, (out, kinds), (row_tiles, key_tiles, by_keys, words)))
    else:
        kernel, tiles = (attnfuse_summary_by_keys, 16) if by_keys else (attnfuse_summary, 32)
        steps.launch(Launch(kernel, records, (out, tuple(tensors)), (*fixed, tiles, static), 8))
