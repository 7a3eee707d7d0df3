"""The operator `indexer`. Its queries go in chunks, so that it takes memory only in proportion to the keys."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnfuse.ir import indexer, text
from attnfuse.ir.indexer import Indexer
from attnfuse.runtime import bind
from attnfuse.runtime.library import CALL, define, ops

_KERNEL = 1 << 27, 64  # the scores of a chunk, and its least rows
_PYTORCH = 1 << 24, 1  # likewise, with all their heads


def _write(described: Indexer, steps: Any, sizes: Sequence[int]) -> None:
    from attnfuse.kernels.prepare_indexer import scores

    scores(described, steps, sizes)


def _launch(described: Indexer, tensors: Sequence[Tensor], sizes: Sequence[int], first: int, rows: int) -> Tensor:
    write, key = partial(_write, described), (described.text,)
    return bind.unplanned(key, write, tensors, [first, rows, *sizes], tensors[0].device).run(*tensors)[0]


def _fake(tensors: Sequence[Tensor], sizes: Sequence[int], call: str, count: int | None) -> list[Tensor]:
    (q, k), dtype = tensors[:2], text.loads(call).total.dtype
    shape = *q.shape[:-3], 1, q.shape[-2], k.shape[-2] if count is None else count
    return [q.new_empty(shape, dtype=each) for each in ([dtype] if count is None else [dtype, torch.int64])]


def _run(tensors: Sequence[Tensor], sizes: Sequence[int], call: str, count: int | None) -> list[Tensor]:
    """Returns the values and the indices of `topk`, or all the scores if there is no `count`."""
    described, (*batch, heads, queries, _), keys = text.loads(call), tensors[0].shape, tensors[1].shape[-2]
    scores: Callable[..., Tensor]
    if described.in_pytorch:
        scores, rows = indexer.scores, indexer.chunk((*batch, heads, queries, keys), *_PYTORCH)
    else:
        scores, rows = _launch, indexer.chunk((*batch, queries, keys), *_KERNEL)

    def picked(first: int) -> Sequence[Tensor]:
        found = scores(described, tensors, sizes, first, min(rows, queries - first))
        return [found] if count is None else found.topk(count, -1, described.largest, described.ordered)

    with torch.autocast(tensors[0].device.type, enabled=False):
        if 0 < queries <= rows and keys and math.prod(batch):
            return [x.contiguous() for x in picked(0)]
        results = _fake(tensors, sizes, call, count)
        for first in range(0, queries if results[0].numel() else 0, rows):
            for whole, part in zip(results, picked(first), strict=True):
                whole[..., first : first + rows, :] = part
        return results


define("indexer", f"({CALL}, SymInt? count) -> Tensor[]", _run, _fake, tensors=lambda tensors, *_: tensors)
register_flop_formula(ops.indexer)(lambda shapes, *_, **__: 2 * math.prod(shapes[0]) * shapes[1][-2])
