"""An indexer: it scores each key for each query, by a sum over heads that share the keys, and picks the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attnfuse.ir import text
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr

WIDEST_HEAD = 256


@text.record
@dataclass(frozen=True)
class Indexer:
    """Describes an indexer.

    Its tensors are q [*batch, heads, queries, channels], k [*batch, 1, keys, channels], and then the captured ones.

    The scores are [*batch, 1, queries, keys], in the dtype of `total`.
    """

    term: Expr  # what one head adds, given its `score`
    total: Expr  # given the sum of the terms as its `score`
    needed: Expr  # whether that sum makes any difference to `total`
    largest: bool = True  # these two as `topk` has them
    ordered: bool = True
    in_pytorch: bool = False
    deterministic: bool = False  # whether the heads must be summed in one order at all sizes

    @cached_property
    def text(self) -> str:
        return text.dumps(self)


def scores(indexer: Indexer, tensors: Sequence[Tensor], sizes: Sequence[int], first: int, rows: int) -> Tensor:
    """Computes the scores of so many `rows` of queries from the `first` on, in PyTorch's operators."""
    q, k, *captured = tensors
    shape, wide = (*q.shape[:-2], rows, k.shape[-2]), torch.promote_types(q.dtype, torch.float32)
    evaluate = Evaluator(shape, captured, sizes, q.device, corner=(first, 0))
    each = q.narrow(-2, first, rows).flatten(-3, -2).to(wide) @ k.squeeze(-3).mT.to(wide)
    summed = evaluate(indexer.term, each.view(shape)).sum(-3, keepdim=True)
    return evaluate(indexer.total, summed).to(indexer.total.dtype)


def chunk(shape: Sequence[int], budget: int, least: int) -> int:
    """Returns how many rows of scores of this shape hold about `budget` elements, as a multiple of `least`."""
    return max(budget // max(math.prod(shape[:-2]) * shape[-1] * least, 1), 1) * least


def tile(queries: int, heads: int, line: int, deterministic: bool) -> tuple[int, int, int]:
    """The queries, the heads and the keys that the kernel takes at a time, for a padded head of `line` bytes.

    A product's rows are queries. Where those are few, heads fill it up.
    """
    keys = min(128, (1 << 15) // line)
    rows = keys // 2
    wide = 1 if deterministic else min(rows >> min(queries - 1, rows - 1).bit_length(), 1 << (heads - 1).bit_length())
    return rows // wide, wide, keys
