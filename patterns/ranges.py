"""What a look-up asks of its indices, and how far they can reach."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv, Max, Min

from attnfuse.ir.build import rebuild
from attnfuse.ir.expr import Expr, const, index, transform
from attnfuse.ir.ops import OPS
from attnfuse.patterns.axes import combine, fresh, leaves, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.lookups import wraps
from attnfuse.patterns.memory import Memory
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, is_assignment, shape

Range = tuple[sympy.Expr, sympy.Expr]  # both ends belong to it


class Demand(NamedTuple):
    """A look-up's demand on its indices: eager raises unless every element of `indices` lies in `allowed`."""

    indices: fx.Node
    allowed: Range


def demands(node: fx.Node) -> list[Demand]:
    kind, picked = aten_name(node), {}
    if kind in ("index", "_unsafe_index"):
        picked = dict(enumerate(arguments(node)["indices"]))
    elif kind in ("gather", "index_select", "scatter", "scatter_add"):
        picked = {arguments(node)["dim"]: arguments(node)["index"]}
    elif kind == "embedding":
        picked = {0: arguments(node)["indices"]}
    elif kind == "one_hot":
        return [Demand(arguments(node)["self"], (sympy.S.Zero, shape(node)[-1] - 1))]
    elif is_assignment(node) and isinstance(node.args[1], tuple) and len(node.args[1]) == example(node.args[0]).ndim:
        picked = {dim: x for dim, x in enumerate(node.args[1]) if isinstance(example(x), torch.Tensor)}
    picked = {dim: x for dim, x in picked.items() if x is not None}
    if not picked or any(example(x).dtype not in (torch.int32, torch.int64) for x in picked.values()):
        return []  # a mask is never looked through
    sizes = shape(node.all_input_nodes[0]) or (sympy.S.One,)
    return [Demand(x, (-sizes[dim] * int(wraps(node)), sizes[dim] - 1)) for dim, x in picked.items()]


def elements(memory: Memory, node: fx.Node, indices: fx.Node) -> tuple[Expr, list[sympy.Expr]] | None:
    """Returns the `indices` as an expression, as `node` reads them, and the sizes of its axes, which it holds by
    position.
    """
    lifter = Lifter(memory, node, node, None, node, False, example(indices).device)
    try:
        with lifter.addressing():
            found = lifter.input(node, indices, list(map(fresh, shape(indices))))
    except Stop:
        return None
    if any(step.op not in (*OPS, "const", "size", "index", "load") for step in found.walk()):
        return None
    axes = list(dict.fromkeys(used(step for step in found.walk() if step.op == "index")))

    def place(step: Expr, args: tuple[Expr, ...]) -> Expr:
        if step.op != "index":
            return rebuild(step, args)
        return reduce(lambda at, axis: combine(at, axis.size, index(axes.index(axis))), leaves([step.value]), const(0))

    return transform(found, place), [axis.size for axis in axes]


def reach(expr: Expr, extents: Sequence[sympy.Expr]) -> Range:
    """Bounds on a whole number, whatever the tensors that it loads may hold. They need not be attained."""
    found: dict[Expr, Range] = {}
    for node in (node for node in expr.walk() if node.dtype != torch.bool and not node.dtype.is_floating_point):
        low, high = widest = sympy.Integer(torch.iinfo(node.dtype).min), sympy.Integer(torch.iinfo(node.dtype).max)
        args = node.args[1:] if node.op == "where" else node.args
        if node.op in ("const", "size"):
            low = high = sympy.sympify(node.value)
        elif node.op == "index":
            low, high = sympy.S.Zero, extents[node.value] - 1
        elif all(arg in found for arg in args):
            low, high = _through(node.op, [found[arg] for arg in args]) or widest
        sizes_fit = node.dtype.itemsize >= 4
        fits = (widest[0] <= end <= widest[1] if end.is_number else sizes_fit for end in (low, high))
        found[node] = (low, high) if all(fits) else widest
    return found[expr]


def _through(op: str, args: list[Range]) -> Range | None:
    if op in ("cast", "neg", "abs"):
        ((low, high),) = args
        return {"cast": (low, high), "neg": (-high, -low), "abs": (Max(0, low, -high), Max(high, -low))}[op]
    if len(args) != 2:
        return None
    (a, b), (c, d) = args
    if op in ("add", "sub"):
        return (a + c, b + d) if op == "add" else (a - d, b - c)
    if op == "mul":
        return Min(a * c, a * d, b * c, b * d), Max(a * c, a * d, b * c, b * d)
    if op in ("floordiv", "mod") and c == d and c.is_positive:
        return (FloorDiv(a, c), FloorDiv(b, c)) if op == "floordiv" else (sympy.S.Zero, c - 1)
    if op in ("minimum", "clamp_max", "maximum", "clamp_min"):
        pick = Min if op in ("minimum", "clamp_max") else Max
        return pick(a, c), pick(b, d)
    return (Min(a, c), Max(b, d)) if op == "where" else None
