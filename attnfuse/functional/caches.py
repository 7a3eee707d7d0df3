"""What the functions over a cache share: where each sequence's keys lie, and the checks of that."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, indices
from attnfuse.functional.arguments import INT32, Whole, bad
from attnfuse.functional.describe import Captured


def places(q: Tensor, cache: Tensor, lengths: Any, table: Any, rows: Any = None, leftpad: Any = None) -> Captured:
    batch, lengths = q.shape[0], arguments.whole(lengths)
    if isinstance(lengths, Whole):  # as data, a new length needs no new plan
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    for name, x in (("cache_seqlens", lengths), ("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
        if x is not None:
            arguments.tensor(name, x, ("batch",), INT32, q)
            arguments.shaped(name, x, (batch,))
    if table is not None:
        arguments.block_table(table, "k_cache", cache, q, batch)
        if rows is not None:
            raise bad("cache_batch_idx", "be None with a block_table", "a tensor")
    elif rows is None and cache.shape[0] < batch:
        raise bad("k_cache", f"have a row for each of the {batch} sequences of q", cache.shape[0])
    return Captured(lengths=lengths, rows=rows, leftpad=leftpad, table=table)


def sizes(cache: Tensor, where: Captured, new: int = 0) -> list[int]:
    """Those of `describe.spec`."""
    capacity = cache.shape[1] * (1 if where.table is None else where.table.shape[1])
    return [capacity] if where.lengths is None else [capacity, new]


def check_indices(q: Tensor, cache: Tensor, where: Captured, new: int = 0, left: int = -1) -> None:
    """`new` keys are about to be written, and the window reaches `left` keys back."""
    lengths, capacity = where.lengths, sizes(cache, where)[0]
    if lengths is None:
        lengths = torch.full(q.shape[:1], capacity, device=q.device)
    why = f"{new} new keys must fit in {capacity} places" if new else "the places of a sequence"
    indices.within("cache_seqlens", lengths, 0, capacity - new, why)
    first = indices.first_seen(lengths + new, q.shape[1], left)
    if where.leftpad is not None:
        indices.within("cache_leftpad", where.leftpad, 0, lengths, "the length")
        first = first.maximum(where.leftpad)
    if where.rows is not None:
        indices.within("cache_batch_idx", where.rows, 0, len(cache) - 1, "the rows of the cache")
    if where.table is not None:
        indices.pages(where.table, cache, first.minimum(lengths), lengths + new)


def detached(x: Any) -> Any:
    return x.detach() if x is not None and x.requires_grad else x
