"""Recognises k and v that are gathered from a cache or widened from 8 bits, for the kernels to read in place.

k and v may be separate or stacked, have their heads before or after the slots, and be written to earlier in the graph.
The cache and its table must not be overwritten before the attention ends. An FP8 cache may be held as uint8 and viewed,
and be gathered before or after it is widened. It is widened as written if its product with the scale is rounded more
coarsely than the attention's, or if k and v are cut at different places or rounded in the same graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.expr import Expr, const
from attnfuse.ir.layout import Cache
from attnfuse.patterns import descaling
from attnfuse.patterns.axes import Run, extent, fresh, leaves, size_expr, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.nodes import Hints, Stop, aten_name, example, measure, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.origins import Step, trail
from attnfuse.patterns.parts import Part, StandIns, as_part
from attnfuse.patterns.roles import Roles

_OFTEN = 4  # times that each key is gathered, on average, from which on the copy is too large to train on


class Pages(NamedTuple):
    """The cache behind k or v."""

    node: fx.Node
    parts: tuple[Part, ...]
    axes: tuple[Run, ...]  # its pages and its slots
    address: tuple[Expr, ...]  # the page and the slot of a key
    format: torch.dtype | None = None  # if it has 8 bits, which the node may hold as integers
    factor: Expr | None = None  # of each of those


class Paged(NamedTuple):
    """A site's `tensors` and `sizes` are the first of these."""

    held: tuple[Pages, ...]  # the key of each term, then v unless that is the first key
    cache: Cache
    tensors: tuple[fx.Node, ...]
    sizes: tuple[sympy.Expr, ...]
    factors: tuple[Expr | None, ...] = ()  # of k and of v, if they have 8 bits


def follow(lifter: Lifter, operand: Operand, channel: Run) -> Pages | None:
    """The cache that k or v is gathered from, if that is intact when the attention ends. This may split axes."""
    steps = list(trail(lifter, operand.node))
    while steps and not (aten_name(steps[-1].node) in GATHERS and steps[-1].is_intact(lifter)):
        steps.pop()
    return _behind(lifter, steps, operand, channel) if steps else None


def follow_to_fp8(lifter: Lifter, operand: Operand, channel: Run, dtype: torch.dtype) -> Pages | None:
    """Returns the FP8 cache that a product in `dtype` reads k or v from, or None. The cache need not be gathered."""
    steps = descaling.trail(lifter, operand.node, dtype)
    ends = [at for at, step in enumerate(steps) if example(step.source).itemsize == 1 and step.is_intact(lifter)]
    gathers = [at for at in ends if aten_name(steps[at].node) in GATHERS]
    found = (_behind(lifter, steps[: at + 1], operand, channel) for at in (*gathers[-1:], *ends[:1]))
    pages = next(filter(None, found), None)
    return pages and pages._replace(format=descaling.format_of(steps))


def _behind(lifter: Lifter, steps: Sequence[Step], operand: Operand, channel: Run) -> Pages | None:
    stand_ins, factor = StandIns(), None
    dims = tuple(map(stand_ins.run, operand.at, shape(operand.node)))
    try:
        with lifter.addressing():
            for step in steps:
                factor = descaling.times(lifter, factor, step, dims)
                dims = tuple(map(stand_ins.run, step.back(lifter, dims), shape(step.source)))
            held = (set(used(map(stand_ins.value, leaves(run)))) for run in dims)
            if sum(not axes.isdisjoint(leaves(channel)) for axes in held) > 1:
                raise Stop("joining its channels would copy the cache")
            places = [(axis.size, stand_ins.value(axis)) for axis in used(dims)]
            pages = _pages(lifter, steps[-1].source, places, operand.axes, leaves(channel))
            return pages._replace(factor=factor and stand_ins.resolved(factor))
    except Stop:
        return None


def _pages(lifter: Lifter, node: fx.Node, places: Sequence[tuple[sympy.Expr, Expr]], axes: Run, channel: Run) -> Pages:
    """Describes a cache, given a size and an index for each of its parts.

    What no view can express becomes the address.
    """
    free = set(axes) - set(leaves(lifter.key))
    parts, addressed = [], []
    for size, at in places:
        part = as_part(lifter.integers, size, at, axes)
        if part and free.issuperset(part.run):
            free -= set(part.run)
            parts.append(part)
        elif set(used([at])).isdisjoint(channel) and not any(step.dtype.is_floating_point for step in at.walk()):
            parts.append(Part(size, sympy.S.Zero, fresh(size)))
            addressed.append((parts[-1].run, _unclamped(at, size)))
        else:
            raise Stop("its channels are gathered, or its address is not computed in integers")
    if len(addressed) not in (1, 2) or not free.isdisjoint(channel):
        raise Stop("a page and a slot do not address it")
    addressed.sort(key=lambda pair: not pair[1].has("load"))
    runs, address = zip(*[((), const(0)), *addressed][-2:], strict=True)
    return Pages(node, tuple(parts), runs, address)


def _unclamped(at: Expr, size: sympy.Expr) -> Expr:
    """Removes the clamp from a page or a slot, because the kernels clamp those themselves."""
    for op, limit in (("minimum", size_expr(size - 1)), ("maximum", const(0))):
        if at.op == op and at.args[1] is limit:
            at = at.args[0]
    return at


def cache(held: Sequence[Pages], roles: Roles, hints: Hints) -> Cache | None:
    """Describes the cache, or returns None unless a key, in all its pieces, and its value lie at the same address."""
    (page, slot), *others = (list(map(roles.resolve, pages.address)) for pages in held)
    alike = len(held) < 2 or [*map(extent, held[0].axes)] == [*map(extent, held[1].axes)]
    same = alike and all(other == [page, slot] for other in others)
    read, there = (measure(extent(run), hints) for run in (set(used(held[0].address)), used(held[0].axes)))
    picked = read > _OFTEN * there and not held[0].format
    return Cache(size_expr(extent(roles.key)), page, slot, picked=picked) if same else None
