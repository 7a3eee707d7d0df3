"""Views that are found by following indices back through slices and reshapes: a tensor's dimensions, cut into parts."""

from typing import NamedTuple

import sympy
import torch

from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import Expr, index, transform
from attnfuse.patterns.axes import Axis, Index, Run, fresh, position, size_expr, used
from attnfuse.patterns.integers import Integers


class Part(NamedTuple):
    """A dimension of a tensor, or a factor of one. The axes `run` index it from `start` on."""

    size: sympy.Expr
    start: sympy.Expr
    run: Run


def as_part(integers: Integers, size: sympy.Expr, at: Expr, axes: Run) -> Part | None:
    """Returns an index as a `Part`, or None unless it counts up along some of `axes`, in their order."""
    run = tuple(axis for axis in axes if axis in used([at]))
    start = (integers.read(at) - integers.read(position(run))).expand()
    return None if integers.parts(start) else Part(size, start, run)


class StandIns:
    """Gives axes that stand for computed indices, such as a slice's. Unlike those, they can be split by a reshape."""

    def __init__(self) -> None:
        self._meanings: dict[Axis, Expr] = {}

    def run(self, at: Index, size: sympy.Expr) -> Run:
        if isinstance(at, tuple):
            return at
        run = fresh(size)
        self._meanings.update(dict.fromkeys(run, at))
        return run

    def value(self, axis: Axis) -> Expr:
        """An axis's index in terms of the site's own axes."""
        if axis in self._meanings:
            return self.resolved(self._meanings[axis])
        if axis.whole is None or not self._covers(axis):
            return index(axis)
        inner = axis.whole.parts[1]
        return apply("mod" if axis is inner else "floordiv", torch.int64, self.value(axis.whole), size_expr(inner.size))

    def resolved(self, expr: Expr) -> Expr:
        return transform(expr, self._visit)

    def _covers(self, axis: Axis) -> bool:
        return axis in self._meanings or (axis.whole is not None and self._covers(axis.whole))

    def _visit(self, node: Expr, args: tuple[Expr, ...]) -> Expr:
        return self.value(node.value) if node.op == "index" else rebuild(node, args)
