"""Softmaxes that share their products with values, and products that share their softmaxes."""

import string
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import fx

from attnfuse.patterns import sites
from attnfuse.patterns.axes import Run, leaves, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.match import Match, Miss
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, is_inactive_dropout, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.products import factors, summands
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.drafts.sketch import Draft, Sketcher, Unfit, framed

aten = torch.ops.aten
SUMS = {"add", "sub", "subtract", "rsub", "lerp", "addcmul", "sum", "mean"}


class Group(NamedTuple):
    anchors: list[fx.Node]
    products: dict[fx.Node, bool]  # all that take their weights, and whether each takes a sum of weights
    drops: bool  # whether it has dropout. It is then drafted as its recomputation, with gradients, will be


class Times(NamedTuple):
    """A sketched product with values."""

    node: fx.Node
    weights: fx.Node
    axes: Run  # one for each of its dimensions


def _drops(node: fx.Node) -> bool:
    return "dropout" in aten_name(node) and not is_inactive_dropout(node)


def find(sketcher: Sketcher) -> list[Group]:
    found: list[Group] = []
    mixed, dropped = set[fx.Node](), set[fx.Node]()
    for node, flow in sketcher.flows.items():
        weights = list(filter(sketcher.holds_weights, node.all_input_nodes))
        if sketcher.holds_weights(node):
            mixed.update([node] * (aten_name(node) in SUMS or not mixed.isdisjoint(weights)))
            dropped.update(flow.sources if _drops(node) else ())
        elif sites.is_product(node) and weights:
            anchors = {anchor for x in weights for anchor in sketcher.flows[x].sources}
            own = [group for group in found if not anchors.isdisjoint(group.anchors)]
            anchors.update(*(group.anchors for group in own))
            products = {x: mixes for group in own for x, mixes in group.products.items()}
            products[node] = not mixed.isdisjoint(weights)
            found = [group for group in found if group not in own]
            found.append(Group(sorted(anchors), products, not dropped.isdisjoint(anchors)))
    return [group for group in found if len(group.products) > 1 or any(group.products.values())]


def side_of(sketcher: Sketcher, product: fx.Node) -> int:
    """Returns which factor of a product holds the weights, and raises `Unfit` unless exactly one does."""
    holds, given = list(map(sketcher.holds_weights, factors(product))), arguments(product)
    if sum(holds) != 1 or "beta" in given or given.get("bias") is not None or len(summands(product)) > 1:
        raise Unfit
    return holds.index(True)


def steps_of(product: fx.Node, side: int) -> set[fx.Node]:
    """Returns a product and the steps that lead to it from its factor with the weights."""
    steps = summands(product)
    return {product, *steps, *(step.args[side] for step in steps)}  # type: ignore[arg-type]


def matched(sketcher: Sketcher, group: Group, anchor: fx.Node, product: fx.Node | Times) -> Match:
    matcher = sketcher.matcher
    if isinstance(product, Times):
        node, trains = product.node, group.drops or matcher.differentiable(product.node)
        return matcher.lift(Lifter(matcher.memory, anchor, node, product.weights, node, trains), node)
    if isinstance(found := matcher.match(anchor, group.drops, product), Miss):
        raise Stop(found.reason)
    return found


def times(add: Builder, weights: fx.Node, dims: Sequence[Run], v: Operand, key: Run, dtype: torch.dtype) -> Times:
    """Sketches the product of `weights`, which has the axes `dims`, with v. The axes that only v has come last."""
    axes = used(dims), v.axes
    kept = tuple(axis for axis in dict.fromkeys((*axes[0], *axes[1])) if axis not in leaves(key))
    letters = dict(zip((*leaves(key), *kept), string.ascii_letters, strict=False))
    terms = ["".join(letters[axis] for axis in run) for run in (*axes, kept)]
    pair = [framed(add, weights, dims, axes[0]), framed(add, add(aten.to.dtype, v.node, v.dtype), v.dims, axes[1])]
    pair = [add(aten.to.dtype, x, dtype) for x in pair]
    return Times(add(aten.einsum.default, "{},{}->{}".format(*terms), pair), pair[0], kept)


def in_place_of(add: Builder, old: fx.Node, new: fx.Node) -> fx.Node:
    """Returns `new`, which has the elements of `old` in their order, laid out as `old` is.

    The result is a tensor of its own, so that it may be written to later.
    """
    new = add(aten.reshape.default, new, list(shape(old)))
    return add.laid_out(add(aten.to.dtype, new, example(old).dtype), example(old), anew=True)


def finished(sketcher: Sketcher, draft: Draft, spine: set[fx.Node]) -> Draft:
    """Checks a draft and completes its matches. `spine` holds the nodes that go, beside those of the draft's sites."""
    results = {*draft.swaps, *(match.result for match in draft.matches)}
    own = [match.spine for match in draft.matches]
    sketcher.check_unread(spine.union(*own), results, "its weights have a use that is no product with values")
    if any(match.v.node in each for match in draft.matches for each in (spine - results, *(x - results for x in own))):
        raise Stop("its weights serve as values too")
    dropouts = [node for each in own for node in each if _drops(node)]
    if len(set(dropouts)) < len(dropouts):
        raise Stop("one draw of its dropout serves several products, whose values cannot be joined")
    draft.matches = [replace(match, escapes=(), spine=match.spine | spine - results) for match in draft.matches]
    return draft
