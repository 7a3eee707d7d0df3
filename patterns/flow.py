"""Says what each node near a softmax holds, in one pass: scores, weights, or something of whole rows.

It only tells where to look. Whatever is then rewritten is proved by its indices.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from torch import fx

from attnfuse.patterns import sites
from attnfuse.patterns.core import SOFTMAXES
from attnfuse.patterns.lift import rule_name
from attnfuse.patterns.nodes import arguments, aten_name
from attnfuse.patterns.origins import CUTS, source_of
from attnfuse.patterns.products import SDPA

_ALSO_STEPS = {"stack", "logaddexp", "logaddexp2", "log2", "log1p", "softplus", "log_sigmoid", "lerp", "mean"}
_ALSO_STEPS |= {"isinf", "isneginf", "isfinite", *CUTS}
_REDUCTIONS = {"amax", "max[0]", "logsumexp"}


class Holds(IntEnum):
    """What a node holds. Where two operands hold different things, the greater decides."""

    ROWS = 1  # a maximum or a sum over the keys, a product with the values, or what is made of those
    SCORES = 2
    WEIGHTS = 3


class Flow(NamedTuple):
    holds: Holds
    sources: frozenset[fx.Node] = frozenset()  # the softmaxes behind weights; the products with values behind rows
    shifted: bool = False  # whether scores have had something of their rows added, or were detached


def is_step(node: fx.Node) -> bool:
    known = sites.is_followed(node) or aten_name(node) in _ALSO_STEPS or source_of(node) is not None
    return known and not sites.is_product(node) and rule_name(node).removesuffix("[0]") not in SDPA


def _after(node: fx.Node, given: list[Flow]) -> Flow:
    holds, called = max(x.holds for x in given), rule_name(node)
    sources = frozenset().union(*(x.sources for x in given if x.holds == holds))
    if holds == Holds.SCORES:
        if called in SOFTMAXES or called in sites.EXPONENTIALS:
            return Flow(Holds.WEIGHTS, frozenset([node]))
        if called in _REDUCTIONS:
            return Flow(Holds.ROWS)
        moves = called in ("detach", "log_softmax", "_log_softmax")
        return Flow(holds, shifted=moves or any(x.shifted or x.holds == Holds.ROWS for x in given))
    if holds == Holds.WEIGHTS and called == "sum" and any(aten_name(x) in sites.EXPONENTIALS for x in sources):
        return Flow(Holds.ROWS)
    return Flow(holds, sources)


def _weighs_chunks(factors: list[Flow]) -> bool:
    """Whether a product multiplies the parts of chunks by their shares."""
    return Flow(Holds.ROWS) in factors and all(x.holds == Holds.ROWS for x in factors)


def flows(nodes: Iterable[fx.Node]) -> dict[fx.Node, Flow]:
    """Says what each of the `nodes` holds. They must be in the graph's order."""
    found: dict[fx.Node, Flow] = {}
    for node in nodes:
        given = [found[x] for x in node.all_input_nodes if x in found and not sites.reads_only_the_shape(node, x)]
        if sites.is_product(node) and aten_name(node) and _weighs_chunks(given):
            found[node] = Flow(Holds.ROWS, frozenset().union(*(x.sources for x in given)))
        elif sites.is_product(node) and aten_name(node):
            attends = any(x.holds == Holds.WEIGHTS for x in given)
            earlier = given[0].sources if attends and "beta" in arguments(node) and node.args[0] in found else ()
            found[node] = Flow(Holds.ROWS, frozenset([node, *earlier])) if attends else Flow(Holds.SCORES)
        elif given and is_step(node):
            found[node] = _after(node, given)
    return found
