"""Lifts a mask that is made of picks as just that, where `Lifter` captures the tensor that they were written into.

There are two more kinds of node. In their operands, `CHANNEL` is the place in the list of picks:

    picked   whether a number is among a list's. Its operands are that number, an entry, and the list's length
    tally    how often it is, given its `picked`. Only a comparison with zero can be understood
"""

from collections.abc import Callable, Sequence

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply, both, cast, negate, rebuild, terms, where
from attnfuse.ir.expr import CHANNEL, Expr, const, index, make, transform
from attnfuse.patterns.axes import RESHAPES, Axis, Index, Run, fresh, is_view, position, size_expr, used
from attnfuse.patterns.lift import SPINE, Lifter, Read
from attnfuse.patterns.memory import Memory
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, is_assignment, shape

Rule = Callable[["Picking", fx.Node, Sequence[Index]], Expr | None]
_REGROUP = {*RESHAPES - {"squeeze", "unsqueeze"}, "repeat_interleave"}
_INT, _NONE = torch.int64, const(-1)


def _picked(number: Expr, entry: Expr, along: Run, length: sympy.Expr) -> Expr:
    if length == 0 or any(axis.parts for axis in along) or entry.has(*SPINE, "picked") or entry.dtype.is_floating_point:
        raise Stop("its picks are not one list of whole numbers")
    places = {index(axis) for axis in along}
    entry = transform(entry, lambda node, args: CHANNEL if node in places else rebuild(node, args))
    return make("picked", (cast(number, _INT), cast(entry, _INT), size_expr(length)), torch.bool)


def _is_one_or_zero(x: Expr) -> bool:
    """Returns whether `x` is always 0 or at least 1. No comparison of a tally with zero can tell 1 from more."""
    return x.dtype == torch.bool or all(
        n.is_const and (n.value == 0 or n.value >= 1) for n in (x.args[1:] if x.op == "where" else (x,))
    )


def _tally(picked: Expr, dtype: torch.dtype) -> Expr | None:
    return picked if dtype == torch.bool else make("tally", (picked,), dtype) if dtype.itemsize > 1 else None


def _scatter(lifter: "Picking", node: fx.Node, at: Sequence[Index]) -> Expr | None:
    given, dtype = arguments(node), example(node).dtype
    dim, sizes = given["dim"] % len(at), list(shape(given["index"]))
    length, sizes[dim] = sizes[dim], shape(node)[dim]
    if tuple(sizes) != shape(node) or given.get("reduce"):
        return None
    along = fresh(length)
    listed = [*at[:dim], along, *at[dim + 1 :]]
    entry, before = lifter.capture(lifter.read(node, given["index"], listed)), lifter.input(node, given["self"], at)
    if "src" not in given:
        written = lifter.operand(node, given["value"], at, dtype)
    elif shape(given["src"]) == shape(given["index"]):
        written = lifter.input(node, given["src"], listed)
    else:
        written = lifter.input(node, given["src"], list(map(position, listed)))
    if aten_name(node) == "scatter":
        return None if written.axes else where(_picked(position(at[dim]), entry, along, length), written, before)
    if not (_is_one_or_zero(written) and before.is_const and before.value == 0):
        return None
    entry = where(cast(written, torch.bool), cast(entry, _INT), _NONE)
    return _tally(_picked(position(at[dim]), entry, along, length), dtype)


def _assignment(lifter: "Picking", node: fx.Node, at: Sequence[Index]) -> Expr | None:
    """Lifts `x[rows, picks] = number`, where all the indices but one only count up, and the picks come last."""
    target, subscript, number = node.args
    assert isinstance(target, fx.Node)
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    lists = [x for x in items if isinstance(x, fx.Node) and getattr(example(x), "dtype", None) in (torch.int32, _INT)]
    is_number = getattr(example(number), "ndim", 0) == 0
    if not len(lists) == len(items) == len(at) or not is_number or not shape(lists[-1]):
        return None
    *rows, length = shape(lists[-1])
    if tuple(rows) != shape(target)[:-1]:
        return None
    listed = [*at[:-1], along := fresh(length)]
    for place, counter in zip(at, lists[:-1], strict=False):
        if len(shape(counter)) > len(at) or lifter.input(node, counter, listed[-len(shape(counter)) :]) is not position(
            place
        ):
            return None
    entry, size = cast(lifter.capture(lifter.read(node, lists[-1], listed)), _INT), size_expr(shape(target)[-1])
    entry = where(apply("lt", torch.bool, entry, const(0)), apply("add", _INT, entry, size), entry)
    written = lifter.operand(node, number, at, example(target).dtype)
    return where(_picked(position(at[-1]), entry, along, length), written, lifter.input(node, target, at))


def _one_hot(lifter: "Picking", node: fx.Node, at: Sequence[Index]) -> Expr:
    return apply("eq", torch.bool, lifter.input(node, arguments(node)["self"], at[:-1]), position(at[-1]))


def _reduction(lifter: "Picking", node: fx.Node, at: Sequence[Index]) -> Expr | None:
    """Lifts a reduction of `picks == key` over the picks."""
    given = arguments(node)
    dims, source = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or [], given["self"]
    if len(dims) != 1 or example(source).is_floating_point() or not shape(source):
        return None
    dim = dims[0] % len(shape(source))
    along = fresh(length := shape(source)[dim])
    body = lifter.input(node, source, [*at[:dim], along, *at[dim + given["keepdim"] :]])
    tests = terms(cast(body, torch.bool), "and") if _is_one_or_zero(body) else []
    keyed = [test for test in tests if not set(used([test])).isdisjoint(used([lifter.key]))]
    if len(keyed) != 1 or keyed[0].op != "eq":
        return None
    number, entry = sorted(keyed[0].args, key=lambda x: set(used([x])).isdisjoint(used([lifter.key])))
    if not set(used([number])).isdisjoint(along) or number.dtype.is_floating_point or entry.dtype.is_floating_point:
        return None
    if not lifter.integers.is_nonnegative(lifter.integers.read(cast(number, _INT))):  # or it could equal `_NONE`
        return None
    entry = where(both(*(test for test in tests if test is not keyed[0])), cast(entry, _INT), _NONE)
    picked = _picked(number, entry, along, length)
    return picked if aten_name(node) == "any" else _tally(picked, example(node).dtype)


def _joined(lifter: "Picking", node: fx.Node, at: Sequence[Index]) -> Expr | None:
    """Lifts masks that are joined side by side, such as that of a window and that of picks among other keys."""
    pieces, dim = arguments(node).values()
    if set(used([at[dim]])).isdisjoint(used([lifter.key])):
        return None

    def inside(step: Expr, args: tuple[Expr, ...]) -> Expr:
        """Clamps a load's indices, because each piece is also evaluated at the other pieces' keys."""
        if step.op == "load" and args and not step.has("channel"):
            args = tuple(lifter.integers.bounded(x, n, False) for x, n in zip(args, shape(step.value), strict=True))
        return rebuild(step, args)

    found, start = [], sympy.S.Zero
    for piece in (piece for piece in pieces if 0 not in shape(piece)):
        places = list(at)
        places[dim] = apply("sub", _INT, position(at[dim]), size_expr(start))
        start += shape(piece)[dim]
        found.append((start, cast(transform(lifter.input(node, piece, places), inside), example(node).dtype)))
    if not any(expr.has("picked") for _, expr in found) or any(expr.has(*SPINE) for _, expr in found):
        return None
    whole = found[-1][1]
    for end, expr in found[-2::-1]:
        whole = where(apply("lt", torch.bool, position(at[dim]), size_expr(end)), expr, whole)
    return whole


RULES: dict[str, Rule] = {
    **dict.fromkeys(("scatter", "scatter_add"), _scatter),
    **dict.fromkeys(("any", "sum", "amax"), _reduction),
    **dict.fromkeys(("cat", "concat", "concatenate"), _joined),
    "one_hot": _one_hot,
    "setitem": _assignment,
}


def rule_for(node: fx.Node) -> Rule | None:
    return RULES.get("setitem" if is_assignment(node) else aten_name(node))


def may_be_written(memory: Memory, node: fx.Node, reader: fx.Node) -> bool:
    """Whether one of the rules may apply to a captured tensor, or to what it was laid out from."""
    if rule_for(node) or rule_for(memory.nodes[memory.last_write(node, memory.position[reader])]):
        return True
    onward = is_view(node) or aten_name(node) in ("eq", "ne", "gt", "bitwise_not", "logical_not")
    return onward and may_be_written(memory, node.all_input_nodes[0], reader)


def _compared(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """Turns the comparison of a tally with zero into the test that it stands for."""
    if node.op == "cast" and args[0].op == "tally" and node.dtype.itemsize > 1:
        return make("tally", args[0].args, node.dtype)
    kinds = tuple(x.value if x.is_const else x.op for x in args)
    if (node.op, *kinds) in {("lt", 0, "tally"), ("le", 1, "tally")}:
        return args[1].args[0]
    if (node.op, *kinds) in {("eq", "tally", 0), ("le", "tally", 0), ("lt", "tally", 1)}:
        return negate(args[0].args[0])
    return rebuild(node, args)


class Picking(Lifter):
    def _follow(self, read: Read) -> Expr:
        time = self.memory.last_write(read.node, read.time)
        write = self.memory.nodes[time]
        assigned = time >= 0 and is_assignment(write) and write.args[0] is read.node
        node = write if assigned else self.memory.holder(read.node, read.time)
        rule = node and rule_for(node)
        if node and rule and not example(read.node).requires_grad and (found := rule(self, node, read.at)):
            return cast(found, example(read.node).dtype)
        cut = node and aten_name(node) in _REGROUP and any(isinstance(at, Expr) and at.axes for at in read.at)
        found = self._uncut(read) if cut else super()._follow(read)
        return transform(found, _compared) if found.has("tally") else found

    def _uncut(self, read: Read) -> Expr:
        """Lifts blocks that are laid end to end and then cut to length, by way of the whole tensor, whose axes can
        be split.
        """
        at = [fresh(n) if isinstance(x, Expr) else x for x, n in zip(read.at, shape(read.node), strict=True)]
        places = {new[0]: old for new, old in zip(at, read.at, strict=True) if isinstance(old, Expr)}

        def place(axis: Axis) -> Expr | None:
            if axis in places or axis.whole is None or (whole := place(axis.whole)) is None:
                return places.get(axis)
            outer, inner = axis.whole.parts
            return apply("floordiv" if axis is outer else "mod", _INT, whole, size_expr(inner.size))

        found = self.value(read._replace(at=tuple(at)))
        if not found.has("picked"):
            raise Stop("it reshapes a dimension that was sliced or gathered")
        return transform(found, lambda x, args: (place(x.value) if x.op == "index" else None) or rebuild(x, args))

    def _is_better_captured(self, read: Read, expr: Expr) -> bool:
        return not expr.has("picked") and super()._is_better_captured(read, expr)
