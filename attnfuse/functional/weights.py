"""A description's weights, written out in plain PyTorch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse.ir import dropout
from attnfuse.ir.attention import Attention, Mask
from attnfuse.ir.build import apply, both, rebuild
from attnfuse.ir.evaluate import Evaluator, product, visible
from attnfuse.ir.expr import KEY, QUERY, Expr, const, count, index, make, number, transform


def substituted(attention: Attention, leaves: Mapping[Expr, Expr]) -> Attention:
    """A dense description, with other expressions in the place of these leaves."""

    def swap(expr: Expr) -> Expr:
        return transform(expr, lambda node, args: leaves.get(node) or rebuild(node, args))

    logits = swap(attention.logits)
    mask = Mask(*(bound and swap(bound) for bound in (attention.mask.lower, attention.mask.upper)))
    return replace(attention, logits=logits, shown=logits, plain=logits, mask=mask, ragged=None, cache=None)


def of_one_sequence(attention: Attention, shape: Sequence[int], sequence: int | None) -> Attention:
    """The dense description for scores of this `shape`. With None for `sequence`, they are those of a whole batch."""
    leaves = {count(axis): const(shape[axis]) for axis in (QUERY, KEY)}
    return substituted(attention, leaves if sequence is None else leaves | {index(0): const(sequence)})


def logits_of(attention: Attention, q: Tensor, k: Tensor, evaluate: Evaluator) -> Tensor:
    """With -inf for hidden keys."""
    return evaluate(attention.shown, product(q, k.mT)).masked_fill(~evaluate(visible(attention.mask)), -math.inf)


def softmax(attention: Attention, q: Tensor, k: Tensor, evaluate: Evaluator) -> tuple[Tensor, Tensor]:
    """The weights before dropout, and each row's log-sum-exp. A row with no key has zeros and -inf."""
    logits = logits_of(attention, q, k, evaluate)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0.0)
    return logits.softmax(-1).masked_fill(empty, 0.0), logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def _tokens(offsets: Tensor, longest: int, total: int) -> Tensor:
    """[sequences, longest]: where each sequence's tokens lie. Beyond its end, any valid place."""
    return (offsets[:-1, None] + torch.arange(longest, device=offsets.device)).clamp(0, total - 1)


def signed(attention: Attention, q: Tensor, k: Tensor, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """[sequences, kv heads, group, queries, keys], negative where dropped, and zero beyond a sequence's end."""
    shape, ragged = (*q.shape[:-1], k.shape[-2]), attention.ragged
    if ragged:
        sequences, queries, keys = (
            number(n, sizes) for n in (ragged.sequences, ragged.longest_query, ragged.longest_key)
        )
        shape = (sequences, *q.shape[1:3], queries, keys)
    if 0 in (*shape, q.shape[-2], k.shape[-2]):
        return q.new_zeros(shape)
    kept = dropout.kept(tensors[-1], (*q.shape[:-1], shape[-1]), attention.dropout) if attention.dropout else None
    if ragged:
        assert ragged.key_offsets is not None
        offsets = tensors[ragged.query_offsets], tensors[ragged.key_offsets]
        rows, columns = _tokens(offsets[0], queries, q.shape[-2]), _tokens(offsets[1], keys, k.shape[-2])
        q, k = q[0][:, :, rows].movedim(2, 0), k[0][:, :, columns].movedim(2, 0)
        kept = None if kept is None else kept[0][:, :, rows].movedim(2, 0)
        ends = {axis: make("load", (index(0),), torch.int64, len(tensors) + at) for at, axis in enumerate((QUERY, KEY))}
        tensors = [*tensors, *(x[1:] - x[:-1] for x in offsets)]
        attention = substituted(attention, {count(axis): end for axis, end in ends.items()})
        inside = both(*(apply("lt", torch.bool, index(axis), end) for axis, end in ends.items()))
        attention = replace(attention, mask=replace(attention.mask, keep=inside))
    with torch.autocast(q.device.type, enabled=False):
        found, _ = softmax(attention, q, k, Evaluator(shape, tensors, sizes, q.device))
    return (found if kept is None else torch.where(kept, found, -found)).to(q.dtype)
