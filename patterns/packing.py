"""Recognises q, k and v that are cut from one dense buffer, and hold each of its elements once.

They may be cut by `split`, `chunk`, `tensor_split`, `unbind`, slices or integer indices, in any order, in unequal
widths, or interleaved by head. Views, `contiguous`, `reshape`, repeated heads and a `cat` onto an empty cache are
looked through. The channels must lie side by side.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, permutations, takewhile
from typing import NamedTuple

import sympy
from torch import fx

from attnfuse.patterns.axes import Axis, Index, Run, extent, leaves, position
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.nodes import Hints, Stop, aten_name, dim_order, example, hint, measure, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.origins import Step, trail
from attnfuse.patterns.roles import Roles

Shared = tuple[fx.Node, list[Sequence[Index]]]  # a tensor, and the indices of q, k and v in it


class Place(NamedTuple):
    """A strided view of the buffer."""

    offset: sympy.Expr
    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]


class Packed(NamedTuple):
    buffer: fx.Node
    order: tuple[int, ...]  # its dimensions in memory, outermost first
    places: tuple[Place, ...]  # of q, k and v, each [*batch, sequence, channels]


def shared(lifter: Lifter, operands: Sequence[Operand]) -> list[Shared]:
    """The tensors that all the operands are cut from, earliest first. This may split axes."""
    trails = [list(takewhile(lambda s: aten_name(s.node) not in GATHERS, trail(lifter, x.node))) for x in operands]
    common = set.intersection(*({step.source for step in steps if step.is_intact(lifter)} for steps in trails))
    if not common:
        return []
    found = [dict(_indices(lifter, x, steps)) for x, steps in zip(operands, trails, strict=True)]
    nodes = (node for node in reversed(found[0]) if node in common and all(node in each for each in found))
    return [(node, [each[node] for each in found]) for node in nodes]


def _indices(lifter: Lifter, operand: Operand, steps: Sequence[Step]) -> Iterator[tuple[fx.Node, Sequence[Index]]]:
    at: Sequence[Index] = operand.dims
    with suppress(Stop):
        for step in steps:
            at = step.back(lifter, at)
            yield step.source, at


def pack(options: Sequence[Shared], roles: Roles, channel: Run, keyed: Run, hints: Hints) -> Packed | None:
    """Returns the first of the `options` that q, k and v fill exactly, or None. `keyed` holds the axes of k and v."""
    batch = [(axis,) for axis in roles.batch]
    heads = [run if run[0] in keyed else () for run in batch]
    dims = [*batch, roles.query, channel], [*heads, roles.key, channel], [*heads, roles.key, roles.value_channel]
    for buffer, indices in options:
        value, sizes = example(buffer), shape(buffer)
        order = dim_order(value)
        strides = [sympy.Mul(*(sizes[inner] for inner in order[order.index(dim) + 1 :])) for dim in range(value.ndim)]
        if all(size == 1 or measure(strides[dim], hints) == hint(value.stride(dim)) for dim, size in enumerate(sizes)):
            with suppress(Stop):
                places = tuple(_place(at, strides, runs) for at, runs in zip(indices, dims, strict=True))
                if _tile(places, sympy.Mul(*sizes), hints):
                    return Packed(buffer, tuple(order), places)
    return None


def _same(a: sympy.Expr, b: sympy.Expr) -> bool:
    return (a - b).expand() == 0


def _place(at: Sequence[Index], strides: Sequence[sympy.Expr], dims: Sequence[Run]) -> Place:
    """Describes the elements at `at` of a tensor with these strides as a view, with one dimension for each of
    `dims`.
    """
    integers = Integers(lambda axis: axis.size)
    offset = sympy.Add(*(integers.read(position(i)) * stride for i, stride in zip(at, strides, strict=True))).expand()
    steps: dict[Axis, sympy.Expr] = defaultdict(lambda: sympy.S.Zero)
    for part in integers.parts(offset):  # slices and reshapes give only sums of multiples of indices
        run, symbol = leaves([part.value]), integers.read(part)
        for number, axis in enumerate(run, 1):
            steps[axis] += offset.coeff(symbol) * extent(run[number:])
        offset = offset.subs(symbol, 0)
    runs = [leaves(run) for run in dims]
    if steps.keys() != {axis for run in runs for axis in run}:
        raise Stop("it is broadcast along an axis that the kernel does not sum its gradient over")
    if not all(_same(steps[outer], steps[inner] * inner.size) for run in runs for outer, inner in pairwise(run)):
        raise Stop("its tokens or channels are not evenly spaced")
    if runs[-1] and steps[runs[-1][-1]] != 1:
        raise Stop("strided channels cost more than a copy")
    found = [steps[run[-1]] if run else extent(runs[-1]) for run in runs]
    return Place(offset, tuple(map(extent, runs)), tuple(found))


def _tile(places: Sequence[Place], total: sympy.Expr, hints: Hints) -> bool:
    """Whether the views hold each of `total` elements once: in every row of one length, they lie end to end."""
    views = [_merged(place, hints) for place in places]
    if all(views) and len({view[0] for view in views}) == 1 and _same(sympy.Mul(*views[0][0]), total):
        total, views = views[0][0][1], [view[1:] for view in views]
    if any(len(view) > 1 or (view and view[0][1] != 1) for view in views):
        return False
    spans = [(p.offset, p.offset + (view[0][0] if view else 1)) for p, view in zip(places, views, strict=True)]
    chains = ([sympy.S.Zero, *(edge for span in order for edge in span), total] for order in permutations(spans))
    return any(all(map(_same, edges[::2], edges[1::2])) for edges in chains)


def _merged(place: Place, hints: Hints) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """The sizes and strides of a view's elements, outermost first, in as few dimensions as can hold them."""
    dims: list[tuple[sympy.Expr, sympy.Expr]] = []
    for size, stride in sorted(zip(place.sizes, place.strides, strict=True), key=lambda dim: -measure(dim[1], hints)):
        if size != 1:
            outer = dims.pop()[0] if dims and _same(dims[-1][1], size * stride) else 1
            dims.append(((outer * size).expand(), stride.expand()))
    return dims
