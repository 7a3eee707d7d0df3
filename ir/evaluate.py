"""Evaluates expressions in plain PyTorch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.attention import Mask
from attnfuse.ir.build import apply, both
from attnfuse.ir.expr import KEY, QUERY, TRUE, Expr, const, index, number, rounded
from attnfuse.ir.layout import Cache
from attnfuse.ir.ops import OPS

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Evaluator:
    """Gives an expression's values as a tensor of rank `len(shape)` that broadcasts to `shape`.

    `shape` is (*batch, queries, keys). Every operation goes through `call`, so a `call` that adds nodes to a graph
    writes the expression out and does not run it. For a block of the scores, `corner` is its first query and key.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        tensors: Sequence[Any] | Mapping[int, Any],
        sizes: Sequence[Any],
        device: torch.device,
        call: Callable[..., Any] = run,
        corner: tuple[int, int] = (0, 0),
    ) -> None:
        self.shape, self.tensors, self.sizes, self.device, self.call = shape, tensors, sizes, device, call
        self._starts = {QUERY: corner[0], KEY: corner[1]}

    def __call__(self, expr: Expr, score: Any = None, round_score: bool = False, known: Any = ()) -> Any:
        """Evaluates `expr`.

        What depends on `score` stays in fp32, unless `round_score` asks for the source's every rounding.

        `known` holds the values of some parts.
        """
        values: dict[Expr, Any] = dict(known)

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
        """Returns a load as a view of its tensor. The load must need no gather."""
        return self._compute(load, self)

    def _compute(self, node: Expr, value: Callable[[Expr], Any]) -> Any:
        if node.op in ("const", "size", "value"):
            return self.full(number(node, self.sizes), node.dtype)
        if node.op == "count":
            return self.full(self.shape[node.value], node.dtype)
        if node.op == "index":
            length = self._starts.get(node.value, 0) + self.shape[node.value]
            steps = self.call(aten.arange.default, length, device=self.device)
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
        """A view that puts a part of each dimension of `tensor` on its axis."""
        for dim, axis in enumerate(axes):
            tensor = self.call(aten.narrow.default, tensor, dim, self._starts.get(axis, 0), self.shape[axis])
        axes = [axis % len(self.shape) for axis in axes]
        tensor = self.call(aten.permute.default, tensor, sorted(range(len(axes)), key=axes.__getitem__))
        for axis in range(len(self.shape)):
            if axis not in axes:
                tensor = self.call(aten.unsqueeze.default, tensor, axis)
        return tensor


def scalar(expr: Expr, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> Any:
    """Evaluates an expression that `is_uniform`, to a number, or to a tensor of no dimensions if it loads one."""
    if loads := expr.find("load"):
        return Evaluator((), tensors, sizes, tensors[loads[0].value].device)(expr)
    if not expr.args:
        return rounded(number(expr, sizes), expr.dtype)
    return rounded(OPS[expr.op].python(*(scalar(arg, tensors, sizes) for arg in expr.args)), expr.dtype)


def visible(mask: Mask) -> Expr:
    """The whole of a mask as one predicate."""
    key = index(KEY)
    above = TRUE if mask.lower is None else apply("le", torch.bool, mask.lower, key)
    below = TRUE if mask.upper is None else apply("le", torch.bool, key, mask.upper)
    return both(above, below, TRUE if mask.keep is None else mask.keep)


def cache_indices(cache: Cache, k: Tensor, evaluate: Evaluator) -> tuple[Tensor, ...]:
    """The subscript that gathers a cache into [*batch, places, channels]."""
    *batch, pages, slots, _ = k.shape
    held = [evaluate(index(axis) if size != 1 else const(0)) for axis, size in enumerate(batch)]
    held += [evaluate(expr).long().clamp(0, size - 1) for expr, size in ((cache.page, pages), (cache.slot, slots))]
    return tuple(x.squeeze(-2) for x in held)


def scatter(load: Expr, grad: Tensor, evaluate: Evaluator, ordered: bool) -> Tensor:
    """Returns the gradient of a captured tensor, given that of one load of it, which has the evaluator's rank.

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
