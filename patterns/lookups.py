"""Rules for operators that pick elements: gathers, joins, and the scans that positions pass through."""

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply
from attnfuse.ir.expr import Expr, const
from attnfuse.patterns.axes import Index, fresh, position
from attnfuse.patterns.lift import Lifter, rule
from attnfuse.patterns.nodes import Stop, arguments, example, shape


def _pick(lifter: Lifter, node: fx.Node, indices: fx.Node, at: Sequence[Index], size: sympy.Expr) -> Index:
    """The element of the tensor `indices` at `at`, as an index into a dimension of `size`."""
    if example(indices).dtype not in (torch.int32, torch.int64):
        raise Stop("it selects by a boolean mask")
    found = lifter.input(node, indices, at[len(at) - example(indices).ndim :])
    if found.has("product"):
        raise Stop("it looks something up by the scores")
    return (found.value,) if found.op == "index" and found.value.size == size else lifter.integers.bounded(found, size)


@rule("index", "_unsafe_index")
def _index(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    source, indices = arguments(node).values()
    sizes = shape(source)
    picked = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    rank = len(at) - len(sizes) + len(picked)
    first = min(picked) if max(picked) - min(picked) + 1 == len(picked) else 0  # apart, they move to the front
    inner, others = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
    where = [
        _pick(lifter, node, picked[d], inner, size) if d in picked else next(others) for d, size in enumerate(sizes)
    ]
    return lifter.input(node, source, where)


@rule("embedding")
def _embedding(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given = arguments(node)
    row = _pick(lifter, node, given["indices"], at[:-1], shape(given["weight"])[0])
    return lifter.input(node, given["weight"], [row, at[-1]])


@rule("gather", "index_select")
def _gather(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given = arguments(node)
    source, dim, whole = given["self"], given["dim"], "sparse_grad" in given
    if not at or (whole and example(given["index"]).ndim != len(at)):
        raise Stop("it gathers from a scalar")
    where = [i if old == new else position(i) for i, old, new in zip(at, shape(source), shape(node), strict=True)]
    where[dim] = _pick(lifter, node, given["index"], at if whole else [at[dim]], shape(source)[dim])
    return lifter.input(node, source, where)


@rule("cat", "concat", "concatenate")
def _cat(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Only where the index stays within one piece, as it does for the scores beside a sink."""
    pieces, dim = arguments(node).values()
    integers, where = lifter.integers, list(at)
    place = integers.read(position(at[dim]))
    for piece in (piece for piece in pieces if example(piece).ndim == len(at)):
        size = shape(piece)[dim]
        if integers.is_nonnegative(place) and integers.is_nonnegative(size - 1 - place):
            found = integers.write(place)
            where[dim] = (found.value,) if found.op == "index" and found.value.size == size else found
            return lifter.input(node, piece, where)
        place -= size
    raise Stop("it joins several tensors")


@rule("diff")
def _diff(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    """Only for evenly spaced integers: transformers looks for packed sequences even in a plain `arange`."""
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
    given, where = arguments(node), list(at)
    if at and not example(node).is_floating_point():
        where[given["dim"]] = fresh(shape(node)[given["dim"]])
        term = lifter.input(node, given["self"], where)
        if term.is_const and term.value == 0:
            return term
    raise Stop("it is a running sum")
