"""A bias is a load that differs for every query and key, and that every tile of scores needs.

Hopper's kernels fetch its tiles ahead, as they do those of k and v. One that the copy engine cannot address, such as a
look-up in a table, is first written out, if that takes little memory.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from attnfuse.ir.attention import Attention
from attnfuse.ir.blocks import is_blocked
from attnfuse.ir.build import rebuild
from attnfuse.ir.expr import KEY, QUERY, Expr, const, transform
from attnfuse.ir.view import View

STRIP = 128  # rows that are written out of a bias by distance. Later rows read them further left
_WRITTEN = 1 << 25  # the most elements that are written out of any other look-up


def _pace(expr: Expr, axis: int) -> int | None:
    """Returns how much an integer expression grows with each step along an axis, or None if that is not fixed."""
    if axis not in expr.axes or expr.op == "index":
        return int(axis in expr.axes)
    paces: list[Any] = [_pace(arg, axis) for arg in expr.args]
    if None in paces or expr.dtype.is_floating_point:
        return None
    if expr.op == "mul" and expr.args[1].is_const:
        return int(paces[0] * expr.args[1].value)
    return {"add": sum(paces), "sub": paces[0] - paces[-1], "neg": -paces[0]}.get(expr.op)


@lru_cache(maxsize=1024)
def by_distance(expr: Expr) -> bool:
    """Returns whether the expression is constant along each diagonal, and so depends only on key minus query."""
    down, across = _pace(expr, QUERY), _pace(expr, KEY)
    return all(map(by_distance, expr.args)) if down is None or across is None else down == -across


@lru_cache(maxsize=1024)
def _is_dense(load: Expr) -> bool:
    """Returns whether the load reads each element of a matrix of queries by keys once."""
    paces = [(_pace(arg, QUERY), _pace(arg, KEY)) for arg in load.args if {QUERY, KEY} & arg.axes]
    return paces in ([(1, 0), (0, 1)], [(0, 1), (1, 0)])


def written_shape(load: Expr, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the shape in which a look-up is written out, for scores of this `shape`."""
    *batch, queries, keys = shape
    columns = keys + (queries - 1) // STRIP * STRIP
    if by_distance(load) and STRIP * columns < queries * keys:
        queries, keys = STRIP, columns
    return *(size if axis in load.axes else 1 for axis, size in enumerate(batch)), queries, keys


@lru_cache(maxsize=1024)
def _loads(plain: Expr) -> list[Expr]:
    floats = (x for x in plain.find("load") if x.dtype.is_floating_point and x.dtype.itemsize in (2, 4))
    return [x for x in floats if {QUERY, KEY} <= x.axes and not is_blocked(x)]


def bias_of(attention: Attention, shape: Sequence[Any]) -> Expr | None:
    """Returns the first load that counts as a bias, or None.

    A look-up counts only if several tiles would read the same part.
    """

    def pays(load: Expr) -> bool:
        size = math.prod(written_shape(load, shape))
        return 2 * size <= math.prod(shape) and (by_distance(load) or size <= _WRITTEN)

    loads = () if attention.varlen or attention.cache else _loads(attention.plain)
    return next((load for load in loads if _is_dense(load) or pays(load)), None)


def in_place(load: Expr, tensor: View, shape: Sequence[Any]) -> View | None:
    """Returns a dense bias as a view of its tensor with the axes of the scores, or None if it is no such view."""
    axes = *range(len(shape) - 2), QUERY, KEY
    paces: list[list[Any]] = [[_pace(arg, axis) for arg in load.args] for axis in axes]
    corner = [transform(arg, lambda x, args: const(0) if x.op == "index" else rebuild(x, args)) for arg in load.args]
    if not (_is_dense(load) and all(x.is_const for x in corner) and all(x is not None for row in paces for x in row)):
        return None

    def moved(steps: Sequence[int]) -> Any:
        return sum([step * stride for step, stride in zip(steps, tensor.broadcast_strides, strict=True) if step])

    sizes = [size if axis in load.axes else 1 for axis, size in zip(axes, shape, strict=True)]
    view = tensor.as_strided(sizes, list(map(moved, paces)), tensor.offset + moved([x.value for x in corner]))
    return view if all(x >= 0 for row in paces for x in row) else None
