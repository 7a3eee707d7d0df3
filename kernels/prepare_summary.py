"""Turns a mask, a plan and example tensors into a function that launches the kernels of its summary."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnfuse.ir.attention import Mask
from attnfuse.ir.expr import QUERY
from attnfuse.ir.plan import Plan, summary_shape
from attnfuse.kernels import common, program
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.summary import attnfuse_summary, attnfuse_summary_by_keys
from attnfuse.kernels.survey import attnfuse_summary_of_survey, attnfuse_survey

_SURVEYORS = 2048  # programs that fill a GPU
_SLAB = 4096  # elements that one of them reads at once


def summary(
    mask: Mask,
    shape: Sequence[int],
    row_axes: Sequence[int],
    plan: Plan,
    by_keys: bool,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    device: torch.device,
) -> Callable[[Sequence[Tensor]], Tensor]:
    """A function of the captured tensors that gives the mask's summary. `shape` is 1 where the mask does not vary."""
    static = common.mask_static(mask, shape, row_axes, plan)
    extent, items, rows = common.extent(shape, row_axes)
    data = [part for part in (mask.keep, mask.clear) if part is not None]
    surveyed = any(not part.axes.isdisjoint((QUERY, *row_axes)) for part in data)
    code = program.write(common.mask_parts(mask), [x.shape for x in tensors], shape[-1])
    fixed = common.numbers(tensors, sizes), extent, code
    row_tiles, key_tiles = cdiv(rows, plan.block_q), cdiv(shape[-1], plan.block_kv)
    records = items * (key_tiles if by_keys else row_tiles)
    if surveyed:
        shares = min(key_tiles, cdiv(_SURVEYORS, max(items * row_tiles, 1)))
        slab = max(1, min(plan.block_q, _SLAB // plan.block_kv))
        survey = Launch(attnfuse_survey, items * row_tiles * shares, (*fixed, shares, slab, static), 8, 1)
        listing = Launch(attnfuse_summary_of_survey, records, (row_tiles, key_tiles, by_keys), 4, 1)
    else:
        kernel, tiles = (attnfuse_summary_by_keys, 16) if by_keys else (attnfuse_summary, 32)
        listing = Launch(kernel, records, (*fixed, tiles, static), 8, 1)
    size = math.prod(summary_shape(mask, shape, row_axes, plan, by_keys))

    def run(tensors: Sequence[Tensor]) -> Tensor:
        out = torch.empty(size, dtype=torch.int32, device=device)
        if 0 in shape:
            return out
        if surveyed:
            kinds = torch.empty(items * row_tiles * key_tiles, dtype=torch.int8, device=device)
            survey(kinds, tuple(tensors))
            listing(out, kinds)
        else:
            listing(out, tuple(tensors))
        return out

    return run
