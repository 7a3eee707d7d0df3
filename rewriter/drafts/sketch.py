"""Adds nodes to the shadow that the graph gets only if their draft is kept."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import fx

from attnfuse.patterns import sites
from attnfuse.patterns.axes import Run, leaves, used
from attnfuse.patterns.flow import Flow, Holds, flows
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.match import Match, Matcher
from attnfuse.patterns.memory import is_dtensor, storages
from attnfuse.patterns.nodes import Stop, example, shape, written
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.lowering import Shadow

aten = torch.ops.aten


class Unfit(Stop):
    """A draft does not apply, and there is nothing in that for the report."""

    def __init__(self) -> None:
        super().__init__("")


@dataclass
class Draft:
    remark: str  # for the report
    matches: list[Match] = field(default_factory=list)
    nodes: list[fx.Node] = field(default_factory=list)  # those that were sketched
    swaps: dict[fx.Node, fx.Node] = field(default_factory=dict)  # what takes the place of a node
    dropped: list[fx.Node] = field(default_factory=list)  # writes that the sketch does in their stead
    copied: sympy.Expr = sympy.S.Zero  # bytes that the sketch copies, for each site
    share: float = 1.0  # what the source costs, as a share of the price of leaving its sites alone
    rivalled: bool = False  # whether it copies k or v, though each chunk could be fused by itself
    saves_memory: bool = False  # whether the source never holds all the scores
    edges: Sequence[sympy.Expr] = ()  # of the blocks of scores that the source skips

    def commit(self, shadow: Shadow) -> None:
        for node in self.nodes:
            shadow.real(node)
        for old, new in self.swaps.items():
            shadow.replace(shadow.real(old), shadow.real(new))
        for node in self.dropped:
            shadow.module.graph.erase_node(shadow.real(node))


# The anchors that a draft would hold, and what makes it. That raises `Stop` unless the draft is proved equal.
Attempt = tuple[set[fx.Node], Callable[[], Draft]]


class Sketcher:
    """What the drafts of one graph share. No node of the shadow reads a sketched one, so a draft disturbs nothing."""

    def __init__(self, shadow: Shadow, matcher: Matcher) -> None:
        self.shadow, self.matcher, self.memory = shadow, matcher, matcher.memory

    @cached_property
    def flows(self) -> dict[fx.Node, Flow]:
        return flows(node for node in self.memory.nodes if node in self.matcher.live)

    @cached_property
    def _add(self) -> Builder:
        return Builder(self.shadow.graph)

    @contextmanager
    def before(self, draft: Draft, place: fx.Node, like: fx.Node | None = None) -> Iterator[Builder]:
        last = place.prev
        self._add.forget()
        with self._add.before(place, like):
            yield self._add
        while (last := last.next) is not place:
            self.shadow.sketch(last, place, like or place)
            self.memory.adopt(last, place)
            draft.nodes.append(last)

    def lifter(self, anchor: fx.Node, end: fx.Node, differentiable: bool = False) -> Lifter:
        """Returns a lifter that takes no product to be the one with the values."""
        if is_dtensor(example(end)) or 0 in shape(end):
            raise Unfit
        return Lifter(self.memory, anchor, anchor, None, end, differentiable or self.matcher.differentiable(end))

    def holds_weights(self, arg: Any) -> bool:
        return isinstance(arg, fx.Node) and arg in self.flows and self.flows[arg].holds == Holds.WEIGHTS

    def readers(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in sites.readers(node) if user in self.matcher.live]

    def check_unread(
        self, spine: set[fx.Node], results: Collection[fx.Node], reason: str, going: Collection[fx.Node] = ()
    ) -> None:
        """Raises `Stop` if anything but the results is read from outside, except by nodes that are `going` too.

        What the spine writes to must be its own, or made for it alone.
        """
        held = set().union(*(storages(target) for node in spine for target in written(node)))
        last = max(self.memory.position[node] for node in spine)
        earlier = self.memory.nodes[: last * bool(held)]
        made = {x for x in earlier if x not in spine and x in self.matcher.live and storages(x) & held}
        made = {x for x in made if not any(x > y and storages(x) & storages(y) for y in results)}
        views = (x for x in made for source in x.all_input_nodes if storages(x) & storages(source))
        users = {user for node in (spine | made).difference(results) for user in self.readers(node)}
        if any(views) or any(not x.op.startswith("call") for x in made) or users.difference(spine, going):
            raise Stop(reason)


def detached(add: Builder, lifter: Lifter, node: fx.Node) -> fx.Node:
    """Detaches `node` if the site needs no gradient, since such a site may have looked through a `detach`."""
    return node if lifter.differentiable else add(aten.detach.default, node)


def framed(add: Builder, node: fx.Node, dims: Sequence[Run], frame: Run) -> fx.Node:
    """Views a tensor that has the axes `dims` with a dimension for each axis of `frame`, of size 1 where it lacks
    that axis.
    """
    held, frame = used(dims), leaves(frame)
    node = add(aten.reshape.default, node, [axis.size for axis in held])
    node = add(aten.permute.default, node, [held.index(axis) for axis in frame if axis in held])
    return add(aten.reshape.default, node, [axis.size if axis in held else 1 for axis in frame])


def size_in_bytes(node: fx.Node) -> sympy.Expr:
    return sympy.prod(shape(node)) * example(node).itemsize
