"""Axes, and how views move them.

A dimension of a tensor is indexed by a run of axes, outermost first, or by an arbitrary integer expression. A reshape
regroups the axes and splits one where it must, so heads that were folded into the batch come apart again. Roles
follow from where an axis goes, never from its position or its size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from attnfuse.ir.build import apply
from attnfuse.ir.expr import Expr, const, index, make
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, hint, is_inactive_dropout, shape, symbolic


@dataclass(eq=False, repr=False)
class Axis:
    size: sympy.Expr
    parts: tuple[Axis, ...] = ()
    whole: Axis | None = None

    def split(self, outer: sympy.Expr, inner: sympy.Expr) -> tuple[Axis, ...]:
        self.parts = Axis(outer, whole=self), Axis(inner, whole=self)
        return self.parts


Run = tuple[Axis, ...]
Index = Run | Expr


def fresh(size: sympy.Expr) -> Run:
    return () if size == 1 else (Axis(size),)


def leaves(axes: Iterable[Axis]) -> Run:
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else (axis,)))


def used(indices: Iterable[Index]) -> Run:
    """The undivided axes that these indices depend on."""
    return leaves(axis for at in indices for axis in (at.axes if isinstance(at, Expr) else at))


def extent(run: Iterable[Axis]) -> sympy.Expr:
    return sympy.prod((axis.size for axis in run), sympy.S.One)


def size_expr(size: sympy.Expr) -> Expr:
    return const(int(size)) if size.is_Integer else make("size", (), torch.int64, size)


def combine(outer: Expr, size: sympy.Expr, inner: Expr) -> Expr:
    if outer.is_const and outer.value == 0:
        return inner
    return apply("add", torch.int64, apply("mul", torch.int64, outer, size_expr(size)), inner)


def position(at: Index) -> Expr:
    """Returns an index as one integer expression."""
    if isinstance(at, Expr):
        return at
    joined: list[Axis] = []
    for axis in at:
        joined.append(axis)
        while (whole := joined[-1].whole) and tuple(joined[-2:]) == whole.parts:
            joined[-2:] = [whole]
    result = const(0)
    for axis in joined:
        result = combine(result, axis.size, index(axis))
    return result


def _quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
    ratio = a / b
    return ratio if ratio.is_integer else None


def divide(at: Index, sizes: Sequence[sympy.Expr]) -> list[Index]:
    """Cuts the index of one dimension into the indices of several dimensions of these `sizes`."""
    wide = [dim for dim, size in enumerate(sizes) if size != 1]
    result: list[Index] = [()] * len(sizes)
    if len(wide) == 1:
        result[wide[0]] = at
    if len(wide) <= 1:
        return result
    if isinstance(at, Expr):
        raise Stop("it reshapes a dimension that was sliced or gathered")
    rest = list(leaves(at))
    for dim in reversed(wide[1:]):
        taken: list[Axis] = []
        missing = sizes[dim]
        while missing != 1:
            if len(rest) == 1:  # the sizes multiply up, however they are written
                rest = [*rest[0].split(sympy.prod(sizes[:dim]), missing)]
            if rest and (left := _quotient(missing, rest[-1].size)) is not None:
                taken.insert(0, rest.pop())
                missing = left
            elif rest and (left := _quotient(rest[-1].size, missing)) is not None:
                rest[-1:] = rest[-1].split(left, missing)
            else:
                raise Stop("its reshape mixes axes")
        result[dim] = tuple(taken)
    result[wide[0]] = tuple(rest)
    return result


def _join(indices: Sequence[Index], sizes: Sequence[sympy.Expr]) -> Index:
    if all(isinstance(at, tuple) for at in indices):
        return tuple(axis for at in indices if isinstance(at, tuple) for axis in at)
    result = const(0)
    for at, size in zip(indices, sizes, strict=True):
        result = combine(result, size, position(at))
    return result


def broadcast(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    """Returns the indices into `source`, which is broadcast to the shape of `node`, for the element of `node` at
    `at`.
    """
    pairs = zip(reversed(example(source).shape), reversed(example(node).shape), reversed(at), strict=False)
    return [() if hint(size) == 1 and hint(wide) != 1 else where for size, wide, where in pairs][::-1]


def reshaped(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    """Cuts both shapes wherever their running products agree, and regroups each stretch."""
    old, new = shape(source), shape(node)
    cuts = {(0, 0), (len(old), len(new))}
    for ends in (lambda sizes, cut: sizes[:cut]), (lambda sizes, cut: sizes[cut:]):
        places = {sympy.prod(ends(new, cut)): cut for cut in range(1, len(new)) if new[cut - 1] != 1}
        for cut in range(1, len(old)):
            if old[cut - 1] != 1 and (match := places.get(sympy.prod(ends(old, cut)))) is not None:
                cuts.add((cut, match))
    ordered = sorted(cuts)
    result: list[Index] = []
    for (a, b), (c, d) in itertools.pairwise(ordered):
        result += divide(_join(at[b:d], new[b:d]), old[a:c])
    return result


def _permute(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    assert callable(node.target)
    with _disable_current_modes():  # a tensor whose sizes name its dimensions shows where each goes
        order = list(
            node.target(torch.empty([*range(2, 2 + len(at))], device="meta"), *node.args[1:], **node.kwargs).shape
        )
    return [at[order.index(2 + dim)] for dim in range(len(at))]


def _offset(start: sympy.Expr, size: sympy.Expr) -> sympy.Expr:
    """Returns where a slice starts. If it is not empty, it starts inside the tensor or is cut off at the front."""
    if start.is_negative:
        return sympy.Max(size + start, 0)
    if start.is_nonnegative:
        return start
    raise Stop("the sign of its slice's start is not known")


def _slice(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    given, result = arguments(node), list(at)
    dim, step = given["dim"], symbolic(given.get("step", 1))
    if shape(node)[dim] != shape(source)[dim]:
        start = _offset(symbolic(given["start"] or 0), shape(source)[dim])
        result[dim] = combine(position(at[dim]), step, size_expr(start))
    return result


def _select(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    given = arguments(node)
    dim = given["dim"] % (len(at) + 1)
    return [*at[:dim], size_expr(_offset(symbolic(given["index"]), shape(source)[dim])), *at[dim:]]


def _repeat(node: fx.Node, source: fx.Node, at: Sequence[Index]) -> list[Index]:
    """Follows an index through `repeat`, which puts the copies outside the original axis, or `repeat_interleave`
    (inside).
    """
    old = shape(source)
    inside = aten_name(node) == "repeat_interleave"
    if inside and (arguments(node).get("dim") is None or isinstance(example(arguments(node)["repeats"]), torch.Tensor)):
        raise Stop("its repeats are not one number along one dimension")
    result: list[Index] = []
    for size, total, where in zip(old, shape(node)[-len(old) :], at[-len(old) :], strict=False):
        result.append(divide(where, [size, total / size])[0] if inside else divide(where, [total / size, size])[1])
    return result


View = Callable[[fx.Node, fx.Node, Sequence[Index]], list[Index]]
RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as"}
_PERMUTES = {"permute", "transpose", "t", "mT", "numpy_T", "movedim", "moveaxis", "swapaxes", "swapdims", "adjoint"}
_COPIES = {"clone", "contiguous", "alias", "detach", "to", "_to_copy", "type_as", "convert_element_type"}
_VIEWS: dict[str, View] = {
    **dict.fromkeys(RESHAPES, reshaped),
    **dict.fromkeys(_PERMUTES, _permute),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to", *_COPIES), broadcast),
    **dict.fromkeys(("slice", "narrow"), _slice),
    **dict.fromkeys(("repeat", "tile", "repeat_interleave"), _repeat),
    "select": _select,
}


def is_view(node: fx.Node) -> bool:
    """Whether each element of `node` is one element of its first argument, perhaps cast."""
    if aten_name(node) == "view" and example(node).dtype != example(node.args[0]).dtype:
        return False
    return aten_name(node) in _VIEWS or (is_inactive_dropout(node) and aten_name(node) == "dropout")


def through_view(node: fx.Node, at: Sequence[Index]) -> tuple[fx.Node, list[Index]]:
    """The tensor that `node` views, and where in it the element at `at` lies."""
    source = node.args[0]
    assert isinstance(source, fx.Node)
    return source, _VIEWS.get(aten_name(node), broadcast)(node, source, at)
