"""Evaluates expressions and whole descriptions in plain PyTorch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import dropout
from attnfuse.ir.attention import SUNK, Attention, Mask
from attnfuse.ir.build import apply, both
from attnfuse.ir.expr import KEY, TRUE, Expr, const, index, number
from attnfuse.ir.layout import Cache
from attnfuse.ir.ops import OPS

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Evaluator:
    """Gives an expression's values as a tensor of rank `len(shape)` that broadcasts to `shape`.

    `shape` is (*batch, queries, keys). Every operation goes through `call`, so a `call` that adds nodes to a graph
    writes the expression out and does not run it.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        tensors: Sequence[Any] | Mapping[int, Any],
        sizes: Sequence[Any],
        device: torch.device,
        call: Callable[..., Any] = _call,
    ) -> None:
        self.shape, self.tensors, self.sizes, self.device, self.call = shape, tensors, sizes, device, call

    def __call__(self, expr: Expr, score: Any = None, round_score: bool = False) -> Any:
        """What depends on `score` stays in fp32, unless `round_score` asks for the source's every rounding."""
        values: dict[Expr, Any] = {}

        def value(node: Expr) -> Any:
            if node not in values:
                dtype = node.dtype
                if dtype in _HALVES and not round_score and node.has("score"):
                    dtype = torch.float32
                values[node] = self.to(score if node.op == "score" else self._compute(node, value), dtype)
            return values[node]

        return value(expr)

    def to(self, tensor: Any, dtype: torch.dtype) -> Any:
        return self.call(aten.to.dtype, tensor, dtype)

    def full(self, fill: Any, dtype: torch.dtype) -> Any:
        return self.call(aten.full.default, [1] * len(self.shape), fill, dtype=dtype, device=self.device)

    def view(self, load: Expr) -> Any:
        """A load as it lies in memory. It must need no gather."""
        return self._compute(load, self)

    def _compute(self, node: Expr, value: Callable[[Expr], Any]) -> Any:
        if node.op in ("const", "size"):
            return self.full(number(node, self.sizes), node.dtype)
        if node.op == "count":
            return self.full(self.shape[node.value], node.dtype)
        if node.op == "index":
            steps = self.call(aten.arange.default, self.shape[node.value], device=self.device)
            return self._place(steps, [node.value])
        if node.op == "load":
            tensor, indices = self.tensors[node.value], [arg for arg in node.args if not arg.is_const]
            for dim, arg in reversed(list(enumerate(node.args))):
                if arg.is_const:
                    tensor = self.call(aten.select.int, tensor, dim, arg.value)
            axes = [arg.value for arg in indices if arg.op == "index"]
            if len(set(axes)) < len(indices):
                return self.call(aten.index.Tensor, tensor, [self.to(value(arg), torch.int64) for arg in indices])
            return self._place(tensor, axes)
        args = [self.to(value(arg), torch.float32) if arg.dtype in _HALVES else value(arg) for arg in node.args]
        return args[0] if node.op == "cast" else self.call(OPS[node.op].tensor, *args)

    def _place(self, tensor: Any, axes: list[int]) -> Any:
        """A view that puts the leading part of each dimension of `tensor` on its axis."""
        axes = [axis % len(self.shape) for axis in axes]
        for dim, axis in enumerate(axes):
            tensor = self.call(aten.narrow.default, tensor, dim, 0, self.shape[axis])
        tensor = self.call(aten.permute.default, tensor, sorted(range(len(axes)), key=axes.__getitem__))
        for axis in range(len(self.shape)):
            if axis not in axes:
                tensor = self.call(aten.unsqueeze.default, tensor, axis)
        return tensor


def visible(mask: Mask) -> Expr:
    """The whole of a mask as one predicate."""
    key = index(KEY)
    above = TRUE if mask.lower is None else apply("le", torch.bool, mask.lower, key)
    below = TRUE if mask.upper is None else apply("le", torch.bool, key, mask.upper)
    return both(above, below, TRUE if mask.keep is None else mask.keep)


def empty_result(attention: Attention, q: Tensor, v: Tensor) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    return torch.empty_permuted(shape, (*attention.order, len(shape) - 1), dtype=q.dtype, device=q.device)


def empty_gradients(attention: Attention, group: Sequence[int], q: Tensor, v: Tensor) -> list[Tensor]:
    """For q, k and v, laid out like the result. Those of k and v are summed over the group, and over no other axis."""
    keys = [*(1 if axis in group else size for axis, size in enumerate(q.shape[:-2])), v.shape[-2]]
    shapes = q.shape, (*keys, q.shape[-1]), (*keys, v.shape[-1])
    return [torch.empty_permuted(s, (*attention.order, q.ndim - 1), dtype=q.dtype, device=q.device) for s in shapes]


def cache_indices(cache: Cache, k: Tensor, evaluate: Evaluator) -> tuple[Tensor, ...]:
    """The subscript that gathers a cache into [*batch, places, channels]."""
    *batch, pages, slots, _ = k.shape
    held = [evaluate(index(axis) if size != 1 else const(0)) for axis, size in enumerate(batch)]
    held += [evaluate(expr).long().clamp(0, size - 1) for expr, size in ((cache.page, pages), (cache.slot, slots))]
    return tuple(x.squeeze(-2) for x in held)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in at least fp32. Where b is broadcast, einsum makes rows of a's batch, and matmul would copy b."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return torch.einsum("...ic,...cj->...ij", a.to(wide), b.to(wide))


def attend(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], sizes: Sequence[int]
) -> Tensor:
    """The result that every kernel must give, with the scores written out."""
    out = empty_result(attention, q, v)
    if k.shape[-2] == 0:
        return out.zero_()
    shape = (*out.shape[:-1], k.shape[-2])
    evaluate = Evaluator(shape, tensors, sizes, q.device)
    wide = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        score = product(q, k.mT)
        if second := attention.second:
            score = score + product(tensors[second.q], tensors[second.k].mT)

        def with_sink(logits: Tensor) -> Tensor:
            logits = logits.to(wide).expand(shape)
            if attention.sink is None:
                return logits
            return torch.cat([logits, evaluate(attention.sink).to(wide).expand(*shape[:-1], 1)], -1)

        logits = with_sink(torch.where(evaluate(visible(attention.mask)), evaluate(attention.shown, score), -math.inf))
        best = logits.amax(-1, keepdim=True)
        if attention.repair == "redo":
            logits = torch.where(best <= SUNK, with_sink(evaluate(attention.logits, score, True)), logits)
        elif attention.repair == "mean":
            logits = logits.masked_fill(best == -math.inf, 0.0)
        empty = (logits == -math.inf).all(-1, keepdim=True) & attention.zero_if_empty
        weights = logits.masked_fill(empty, 0.0).softmax(-1).masked_fill(empty, 0.0)
        weights = weights[..., : shape[-1]]
        if attention.muted is not None:
            weights = weights.masked_fill(evaluate(attention.muted), 0.0)
        if attention.dropout:
            weights = torch.where(
                dropout.kept(tensors[-1], shape, attention.dropout), weights / (1 - attention.dropout), 0.0
            )
        return out.copy_(product(weights, v))


def scatter(load: Expr, grad: Tensor, evaluate: Evaluator, ordered: bool) -> Tensor:
    """The gradient of a captured tensor, from that of one load of it, which has the evaluator's rank.

    Where indices collide, `ordered` adds in a fixed order, which is much slower.
    """
    source, rank = evaluate.tensors[load.value], len(evaluate.shape)
    grad = grad.sum_to_size([size if {dim, dim - rank} & load.axes else 1 for dim, size in enumerate(evaluate.shape)])
    total = torch.zeros(source.shape, dtype=grad.dtype, device=grad.device)
    axes = [arg.value for arg in load.args if arg.op == "index"]
    if len(set(axes)) == sum(not arg.is_const for arg in load.args):  # the load is a view
        Evaluator(evaluate.shape, {load.value: total}, evaluate.sizes, grad.device).view(load).copy_(grad)
        return total
    steps = (evaluate(arg).long() * stride for arg, stride in zip(load.args, total.stride(), strict=True))
    places = functools.reduce(torch.add, steps).expand(grad.shape).flatten()
    if ordered:
        return total.view(-1).index_put_((places,), grad.flatten(), accumulate=True).view_as(total)
    return total.view(-1).index_add_(0, places, grad.flatten()).view_as(total)
