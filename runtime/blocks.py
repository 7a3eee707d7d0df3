"""The lists of a `BlockMask`, as one table."""

import torch
from torch import Tensor

from attnfuse.runtime.library import define_composite

PARTIAL, FULL = 1, 2


def _table(lists: list[Tensor], columns: int) -> Tensor:
    """Builds the table [batch, heads, rows, `columns`] of 0, `PARTIAL` or `FULL`, from each kind's counts and
    indices.
    """
    table = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.int32)  # the last takes the unused entries
    for kind, counts, indices in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        table = table.scatter(
            -1, torch.where(listed & (indices >= 0), indices, columns).clamp(max=columns).long(), kind
        )
    return table[..., :columns]


define_composite("blocks", "(Tensor[] lists, SymInt columns) -> Tensor", _table)
