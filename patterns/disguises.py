"""Finds a site's products where they are spelled as something else: `linear`, `tensordot`, or multiply-and-sum.

These mostly mean a projection or a reduction. So one counts only on a side of a softmax that has no other product.
"""

from collections.abc import Callable

from torch import fx, nn

from attnfuse.patterns import sites
from attnfuse.patterns.nodes import DISGUISED, aten_name, example, shape
from attnfuse.patterns.products import OTHER_PRODUCTS, SDPA, factors, summands


def _spreads(factor: fx.Node, over: fx.Node) -> bool:
    """Whether `factor` is broadcast along a dimension of `over`."""
    return sum(size != 1 for size in shape(factor)) < sum(size != 1 for size in shape(over))


def _could_be_one(node: fx.Node) -> bool:
    """Returns whether a node could be a product in disguise."""
    if aten_name(node) in OTHER_PRODUCTS:
        return True
    return bool(steps := summands(node)) and any(_spreads(x, steps[-1]) for x in factors(node))


def _frontier(start: fx.Node, near: Callable[[fx.Node], list[fx.Node]], ends: Callable[..., bool]) -> list[fx.Node]:
    """The products, and the nodes that are `ends`, to which known steps lead from `start`."""
    work, seen, found = [start], {start}, []
    for node in work:
        for other in (other for other in near(node) if other not in seen):
            seen.add(other)
            if sites.is_product(other) or ends(other, seen):
                found.append(other)
            elif sites.is_followed(other) and aten_name(other) not in SDPA:
                work.append(other)
    return found


def _takes_weights(node: fx.Node, weights: set[fx.Node]) -> bool:
    """Returns whether a node could multiply the weights by values.

    A sum of masked weights cannot, since it has no channels.
    """
    if not _could_be_one(node):
        return False
    steps = summands(node)
    return any(x in weights and (not steps or _spreads(x, steps[-1])) for x in factors(node))


def _is_plain(node: fx.Node) -> bool:
    return sites.is_product(node) and DISGUISED not in node.meta


def _is_a_layer(node: fx.Node) -> bool:
    """Returns whether a node is a `linear` with a parameter.

    Scores that come straight from one are a router's or a classifier's.
    """
    return aten_name(node) == "linear" and isinstance(example(factors(node)[1]), nn.Parameter)


def unmask(anchor: fx.Node) -> list[fx.Node]:
    """Marks the nodes that are to count as products for this softmax, and returns them."""
    if aten_name(anchor) in SDPA or not aten_name(anchor):
        return []
    before = _frontier(anchor, lambda node: node.all_input_nodes, lambda node, _: _could_be_one(node))
    after = _frontier(anchor, sites.readers, _takes_weights)
    if not (before and after) or all(map(_is_a_layer, before)):
        return []
    found = [node for side in (before, after) if not any(map(_is_plain, side)) for node in side]
    found = [node for node in found if DISGUISED not in node.meta]
    for node in found:
        node.meta[DISGUISED] = True
    return found
