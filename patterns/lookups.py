"""Rules for operators that pick elements: gathers, joins, and the scans that positions pass through."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply, both, cast, where
from attnfuse.ir.expr import Expr, const
from attnfuse.patterns.axes import Index, broadcast, fresh, position, size_expr
from attnfuse.patterns.lift import SPINE, Lifter, rule
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, shape, symbolic


def wraps(node: fx.Node) -> bool:
    """Whether a negative index of this look-up counts from the end."""
    return aten_name(node) not in ("embedding", "gather", "index_select", "scatter", "scatter_add")


def _pick(lifter: Lifter, node: fx.Node, indices: fx.Node, at: Sequence[Index], size: sympy.Expr) -> Index:
    """The element of the tensor `indices` at `at`, as an index into a dimension of `size`."""
    if example(indices).dtype not in (torch.int32, torch.int64):
        raise Stop("it selects by a boolean mask")
    found = lifter.input(node, indices, at[len(at) - example(indices).ndim :])
    if found.has("product"):
        raise Stop("it looks something up by the scores")
    if found.op == "index" and found.value.size == size:
        return (found.value,)
    if aten_name(node) == "take_along_dim":  # which takes every index modulo the size
        return lifter.integers.modulo(found, size)
    return lifter.integers.bounded(found, size, wraps(node))


def _index(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> list[Index]:
    source, indices = arguments(node).values()
    sizes = shape(source)
    picked = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    rank = len(at) - len(sizes) + len(picked)
    first = min(picked) if max(picked) - min(picked) + 1 == len(picked) else 0  # apart, they move to the front
    inner, others = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
    return [
        _pick(lifter, node, picked[d], inner, size) if d in picked else next(others) for d, size in enumerate(sizes)
    ]


def _embedding(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> list[Index]:
    given = arguments(node)
    if lifter.differentiable and (given["padding_idx"] >= 0 or given["scale_grad_by_freq"]):
        raise Stop("its gradient is not that of a plain look-up")
    return [_pick(lifter, node, given["indices"], at[:-1], shape(given["weight"])[0]), at[-1]]


def _gather(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> list[Index]:
    given = arguments(node)
    source, dim, whole = given["self"], given["dim"], "sparse_grad" in given
    if not at or (whole and example(given["index"]).ndim != len(at)):
        raise Stop("it gathers from a scalar")
    places = [i if old == new else position(i) for i, old, new in zip(at, shape(source), shape(node), strict=True)]
    places[dim] = _pick(lifter, node, given["index"], at if whole else [at[dim]], shape(source)[dim])
    return places


def _take_along(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> list[Index]:
    source, indices, dim = arguments(node).values()
    if dim is None:
        raise Stop("it gathers from a flattened tensor")
    places = broadcast(node, source, at)
    places[dim] = _pick(lifter, node, indices, at, shape(source)[dim])
    return places


# Each says where in its first argument the element at `at` lies.
GATHERS: dict[str, Callable[[Lifter, fx.Node, Sequence[Index]], list[Index]]] = {
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("gather", "index_select"), _gather),
    "embedding": _embedding,
    "take_along_dim": _take_along,
}


@rule(*GATHERS)
def _look_up(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    return lifter.input(node, node.all_input_nodes[0], GATHERS[aten_name(node)](lifter, node, at))


@rule("cat", "concat", "concatenate")
def _cat(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Lifts a `cat`, but only where the index stays within one piece, as it does for the scores beside a sink."""
    pieces, dim = arguments(node).values()
    integers, places = lifter.integers, list(at)
    place = integers.read(position(at[dim]))
    for piece in (piece for piece in pieces if example(piece).ndim == len(at)):
        size = shape(piece)[dim]
        if integers.is_nonnegative(place) and integers.is_nonnegative(size - 1 - place):
            found = integers.write(place)
            places[dim] = (found.value,) if found.op == "index" and found.value.size == size else found
            return lifter.input(node, piece, places)
        place -= size
    raise Stop("it joins several tensors")


@rule("pad", "constant_pad_nd")
def _pad(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Lifts a padding, but only where the index stays on one side of each edge."""
    given, integers, inner = arguments(node), lifter.integers, list(at)
    if given.get("mode", "constant") != "constant":
        raise Stop("it pads with something other than a constant")
    for back, before in enumerate(given["pad"][::2], 1):
        place, size = integers.read(position(at[-back])) - symbolic(before), shape(given["self"])[-back]
        if integers.is_nonnegative(-place - 1) or integers.is_nonnegative(place - size):
            return lifter.operand(node, given["value"] or 0, at, example(node).dtype)
        if not (integers.is_nonnegative(place) and integers.is_nonnegative(size - 1 - place)):
            raise Stop("it pads a tensor")
        if symbolic(before) != 0 or size != shape(node)[-back]:
            found = integers.write(place)
            inner[-back] = (found.value,) if found.op == "index" and found.value.size == size else found
    return lifter.input(node, given["self"], inner)


@rule("setitem")
def _assign(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Lifts an element of `x` after `x[subscript] = number`, where the subscript holds slices, integers and one
    mask.
    """
    target, subscript, number = node.args
    assert isinstance(target, fx.Node)
    items: list[Any] = list(subscript) if isinstance(subscript, tuple) else [subscript]
    masks = [example(item) for item in items if isinstance(example(item), torch.Tensor)]
    if getattr(example(number), "ndim", 0) or len(masks) > 1 or any(m.dtype != torch.bool or not m.ndim for m in masks):
        raise Stop("a part of it is overwritten in place")
    items = [item for item in items if item is not None]
    widths = [0 if item is ... else getattr(example(item), "ndim", 1) for item in items]
    dim, tests = 0, []
    for item, width in zip(items, widths, strict=True):
        if isinstance(example(item), torch.Tensor):
            tests.append(lifter.input(node, item, at[dim : dim + width]))
        elif item is not ...:
            tests += map(lifter.integers.decide, _selects(item, position(at[dim]), shape(target)[dim]))
        dim += len(at) - sum(widths) if item is ... else width
    dtype, before = example(target).dtype, lifter.input(node, target, at)
    if isinstance(number, fx.Node) and isinstance(example(number), torch.Tensor):
        filled = cast(lifter.input(node, number, []), dtype)
    else:
        filled = lifter.operand(node, number, at, dtype)
    after = where(both(*tests), filled, before)
    if before.has(*SPINE) and not after.has(*SPINE):
        raise Stop("all of it is overwritten in place")
    return after


def _selects(item: Any, place: Expr, size: sympy.Expr) -> list[Expr]:
    """The tests that `place` passes if a slice or an integer selects it."""

    def edge(number: Any) -> Expr:
        if type(example(number)) not in (int, torch.SymInt):
            raise Stop("a part of it is overwritten in place")
        given = size_expr(symbolic(number))
        if symbolic(number).is_nonnegative:
            return given
        return where(apply("lt", torch.bool, given, const(0)), size_expr(size + symbolic(number)), given)

    if not isinstance(item, slice):
        return [apply("eq", torch.bool, place, edge(item))]
    if item.step not in (None, 1):
        raise Stop("a part of it is overwritten in place")
    starts = [] if item.start is None else [apply("le", torch.bool, edge(item.start), place)]
    return starts if item.stop is None else [*starts, apply("lt", torch.bool, place, edge(item.stop))]


@rule("diff")
def _diff(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Lifts `diff` of evenly spaced integers, because transformers looks for packed sequences even in a plain
    `arange`.
    """
    given = arguments(node)
    source, dim, before = given["self"], given["dim"] % len(at), given["prepend"]
    if given["n"] != 1 or given["append"] is not None or not lifter.integers.covers(const(0, example(node).dtype)):
        raise Stop("it is not a first difference of integers")

    def element(tensor: fx.Node, place: Expr) -> sympy.Expr:
        return lifter.integers.read(lifter.input(node, tensor, [*at[:dim], place, *at[dim + 1 :]]))

    here = position(fresh(shape(source)[dim] - 1))
    steps = {element(source, apply("add", torch.int64, here, const(1))) - element(source, here)}
    if before is not None:
        steps.add(element(source, const(0)) - element(before, const(0)))
    if len(steps) > 1 or not next(iter(steps)).is_Integer or (before is not None and shape(before)[dim] != 1):
        raise Stop("its differences vary")
    return const(int(steps.pop()), example(node).dtype)


@rule("cumsum")
def _cumsum(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given, places = arguments(node), list(at)
    if at and not example(node).is_floating_point():
        places[given["dim"]] = fresh(shape(node)[given["dim"]])
        term = lifter.input(node, given["self"], places)
        if term.is_const and term.value == 0:
            return term
    raise Stop("it is a running sum")
