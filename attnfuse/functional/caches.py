"""What the functions over a cache share: where each sequence's keys lie, and the checks of that."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from attnfuse.functional import arguments, indices
from attnfuse.functional.arguments import INDICES, Whole, bad
from attnfuse.ir.conventions import Captured
from attnfuse.runtime import eager


def places(q: Tensor, cache: Tensor, lengths: Any, table: Any, rows: Any = None, leftpad: Any = None) -> Captured:
    """A number for the lengths stays one until they are `checked`."""
    batch, lengths = q.shape[0], arguments.whole(lengths)
    if isinstance(rows, Tensor) and rows.ndim == 1 and rows.shape[0] > batch:
        rows = eager.step(lambda x: x[:batch], rows)
    given = None if isinstance(lengths, Whole) else lengths
    for name, x in (("cache_seqlens", given), ("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
        if x is not None:
            arguments.tensor(name, x, ("batch",), INDICES, q)
            arguments.shaped(name, x, (batch,))
    if table is not None:
        arguments.block_table(table, "k_cache", cache, q, batch)
        if rows is not None:
            raise bad("cache_batch_idx", "be None with a block_table", "a tensor")
    elif rows is None and cache.shape[0] < batch:
        raise bad("k_cache", f"have a row for each of the {batch} sequences of q", cache.shape[0])
    return Captured(lengths=lengths, rows=rows, leftpad=leftpad, table=table)


def checked(
    q: Tensor, cache: Tensor, where: Captured, left: int = -1, new: int = 0, positions: int = 0, turned: int = 0
) -> tuple[Captured, list[int]]:
    """Checks what the host can read, given the last `indices.Limits`. Also gives the sizes of its call."""
    pages, slots = cache.shape[:2]
    capacity = slots * (1 if where.table is None else where.table.shape[1])
    limits = indices.Limits(q.shape[1], capacity, pages, slots, left, new, positions, turned)
    if isinstance(where.lengths, Whole):  # as data, a new length needs no new plan
        indices.length(where.lengths, limits)
        where = where._replace(lengths=torch.full(q.shape[:1], where.lengths, dtype=torch.int32, device=q.device))
    if indices.on_host(q):
        where = indices.checked(q, where, limits)
    elif where.lengths is not None and guard_or_false(pages * slots == 0):
        indices.refuse_keys("cache_seqlens", where.lengths)
    return where, [capacity] if where.lengths is None else [capacity, new]
