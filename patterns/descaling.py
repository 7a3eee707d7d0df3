"""Follows k and v back to where they are held in 8 bits, past the casts and the products that widen them."""

from collections.abc import Sequence

import torch
from torch import fx

from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import CHANNEL, QUERY, Expr, const, index, transform
from attnfuse.ir.fp8 import FP8
from attnfuse.patterns.axes import Index, Run, is_view, leaves
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.memory import is_dtensor
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example
from attnfuse.patterns.origins import PRODUCTS, Step, source_of
from attnfuse.patterns.roles import Roles

_MOST_STEPS = 24


def _may_be_widened(node: fx.Node, steps: int = 8) -> bool:
    """Returns whether a node may come from an FP8 tensor.

    It needs no lowering, and looks at each node's first two inputs.
    """
    if getattr(example(node), "dtype", None) in FP8:
        return True
    return steps > 0 and any(_may_be_widened(x, steps - 1) for x in node.all_input_nodes[:2])


def held_sides(node: fx.Node) -> list[fx.Node]:
    """Returns the operands that may come from 8 bits, if `node` multiplies by a scale or changes a format."""
    return [x for x in _sources(node) if _may_be_widened(x)] if source_of(node) is None else []


def _sources(node: fx.Node) -> list[fx.Node]:
    """Returns the inputs of a node that may lead back to a tensor of 8 bits."""
    if aten_name(node) in PRODUCTS and arguments(node).get("rounding_mode") is None:
        sides = node.args[: 2 if aten_name(node) == "mul" else 1]
        return [x for x in sides if isinstance(x, fx.Node) and isinstance(example(x), torch.Tensor)]
    if aten_name(node) == "view" and not is_view(node):
        same_size = example(node).itemsize == example(node.args[0]).itemsize == 1
        return node.all_input_nodes[:1] * same_size
    return [source] if (source := source_of(node)) else []


def _trail(lifter: Lifter, read: Read, dtype: torch.dtype, rounds: bool, left: int) -> list[Step]:
    """Returns the steps back to 8 bits, or none if they do not get there.

    If a later step `rounds` to less than `dtype`, no product may come before it.
    """
    held = example(read.node).dtype
    if not left or is_dtensor(example(read.node)) or not (held.is_floating_point or held.itemsize == 1):
        return []
    try:
        node, time = lifter.step(read)
    except Stop:
        return []
    rounds |= held.itemsize > 1 and torch.promote_types(held, dtype) != held
    for source in _sources(node):
        before = example(source).dtype
        if aten_name(node) in PRODUCTS and (rounds or held.itemsize == 1):
            return []
        if before != held and is_view(node) and (held.itemsize == 1 or not before.is_floating_point):
            return []  # it quantises, or reads integers
        earlier = _trail(lifter, Read(source, (), time), dtype, rounds, left - 1)
        if earlier or before in FP8 or held.itemsize == 1:
            return [Step(node, source, time), *earlier]
    return []


def trail(lifter: Lifter, node: fx.Node, dtype: torch.dtype) -> list[Step]:
    """The steps back from an operand of a product in `dtype`, into 8 bits and as far as those are only moved."""
    with lifter.reading_bytes():
        return _trail(lifter, Read(node, (), lifter.end), dtype, False, _MOST_STEPS)


def format_of(steps: Sequence[Step]) -> torch.dtype | None:
    return next((held for step in steps if (held := example(step.source).dtype) in FP8), None)


def times(lifter: Lifter, factor: Expr | None, step: Step, at: Sequence[Index]) -> Expr | None:
    """Returns `factor` times the scale that one step applies to its element `at`."""
    if (op := aten_name(step.node)) not in PRODUCTS:
        return factor
    other = step.node.args[step.node.args[0] is step.source]
    own = lifter.operand(step.node, other, at, torch.float32)
    if own.has("product", "attend"):
        raise Stop("its scale comes of another product")
    return own if factor is None and op == "mul" else apply(op, torch.float32, factor or const(1, torch.float32), own)


def resolved(factor: Expr, roles: Roles, channel: Run) -> Expr:
    """Rewrites a factor in the kernel's own indices."""
    factor = roles._replace(query=leaves(channel)).resolve(factor)
    return transform(factor, lambda node, args: CHANNEL if node is index(QUERY) else rebuild(node, args))
