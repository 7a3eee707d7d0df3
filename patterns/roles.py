"""Gives each axis its role, and rewrites lifted expressions in terms of the kernel's own indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import KEY, QUERY, Expr, index, transform
from attnfuse.patterns.axes import Axis, Run, combine, extent, leaves, size_expr, used
from attnfuse.patterns.nodes import Hints, measure


class Roles(NamedTuple):
    batch: Run  # those along which k or v varies come first
    query: Run
    key: Run
    value_channel: Run

    def extent(self, axis: Any) -> sympy.Expr:
        return extent(self.query) if axis == QUERY else extent(self.key) if axis == KEY else self.batch[axis].size

    def resolve(self, expr: Expr) -> Expr:
        return transform(
            expr, lambda node, args: self._index(node.value) if node.op == "index" else rebuild(node, args)
        )

    def _index(self, axis: Axis) -> Expr:
        if axis in self.batch:
            return index(self.batch.index(axis))
        run = leaves([axis])
        for role, axes in ((QUERY, self.query), (KEY, self.key)):
            start = axes.index(run[0]) if run[0] in axes else 0
            if axes[start : start + len(run)] == run:
                found = apply("floordiv", torch.int64, index(role), size_expr(extent(axes[start + len(run) :])))
                return apply("mod", torch.int64, found, size_expr(axis.size)) if start else found
        outer, inner = axis.parts
        return combine(self._index(outer), inner.size, self._index(inner))


def assign(
    result: Run,
    key: Run,
    value_channel: Run,
    rows: Sequence[Run],
    keyed: Run,
    logits: Expr,
    hints: Hints | None,
) -> Roles:
    """Gives each axis its role. `result` holds every axis of the result, and `keyed` those of k and v.

    Any axis that k and v lack could be the queries, with the same values. The best choice is the one that the mask
    compares with the keys, and failing that the longest. Without `hints` it is the last, at any sizes.
    """
    key, value_channel = leaves(key), leaves(value_channel)
    options = [run for row in rows if (run := tuple(axis for axis in leaves(row) if axis not in keyed))]
    compared: set[Axis] = set()
    for node in logits.walk():
        if node.op in ("lt", "le", "eq", "load") and not set(axes := used([node])).isdisjoint(key):
            compared.update(axes)
    narrowed = [run for option in options if (run := tuple(axis for axis in option if axis in compared))]
    options = narrowed or options or [()]
    query = options[-1] if hints is None else max(options, key=lambda run: measure(extent(run), hints))
    batch = [axis for axis in result if axis not in (*query, *value_channel)]
    return Roles(tuple(sorted(batch, key=lambda axis: axis not in keyed)), query, key, value_channel)
