"""Makes one site of the attentions that a Python loop has computed for chunks of the queries, the keys, or both."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply
from attnfuse.ir.expr import const
from attnfuse.patterns import merging, outputs, sites
from attnfuse.patterns.axes import Run, fresh, is_view, leaves, through_view, used
from attnfuse.patterns.chunks import Block, Joint, Undecided, block_of
from attnfuse.patterns.flow import Flow, Holds
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import is_dtensor
from attnfuse.patterns.merging import Spoiled
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, shape
from attnfuse.patterns.normalisation import Softmax
from attnfuse.patterns.origins import CATS
from attnfuse.patterns.outputs import Slot
from attnfuse.patterns.products import factors
from attnfuse.rewriter.drafts.sketch import Attempt, Draft, Sketcher, Unfit, detached, size_in_bytes
from attnfuse.rewriter.drafts.spoiled import spoiled_rows

aten = torch.ops.aten
_ENDS = {"div", "divide", "true_divide", "mul", "multiply", "add", "sub", "sum", "lerp", "addcmul"}
_ENDS |= {"einsum", "matmul", "bmm"}
_MERGING = {"amax", "max", "logsumexp"}
_MOST_TRIES = 6  # nodes that hold all chunks of keys, before one holds their merged result
_CHUNKS_ESCAPE = "what its chunks compute on the way is used elsewhere too"


class _Source(NamedTuple):
    """The attention behind one piece of a result: a site, or else a merge of chunks of keys."""

    result: fx.Node
    anchors: set[fx.Node]
    is_merge: bool


class _Row(NamedTuple):
    """The blocks of one piece."""

    blocks: list[Block]
    spine: set[fx.Node]
    spoiled: Spoiled = ()


class Loops:
    def __init__(self, sketcher: Sketcher) -> None:
        self.sketcher, self.matcher, self.memory = sketcher, sketcher.matcher, sketcher.memory
        self.flows, self.anchors = sketcher.flows, set(self.matcher.anchors)
        self._sources: dict[fx.Node, _Source] = {}

    def attempts(self) -> Iterator[Attempt]:
        """Yields the attempts at joining chunks. Those with the most chunks come first."""
        yield from self._find_merges()
        live, merged = self.matcher.live, set().union(*(source.anchors for source in self._sources.values()))
        matches = (self.matcher.match(anchor) for anchor in self.matcher.anchors if anchor not in merged)
        whole = (match for match in matches if isinstance(match, Match) and not match.is_flex)
        self._sources |= {match.result: _Source(match.result, {match.anchor}, False) for match in whole}
        for node in reversed(self.memory.nodes) if len(self._sources) > 1 else ():
            if aten_name(node) in CATS and node in live and 0 not in shape(node):
                found, cats = outputs.pieces(node, live)
                yield from self._attempt(found, partial(self._joined, Draft(""), node, found, cats))
            elif aten_name(node) == "stack" and node in live:
                for dim in reversed(range(len(shape(node)) - 2)):
                    yield from self._attempt(arguments(node)["tensors"], partial(self._stacked, node, dim))
        for slots in outputs.assignments(self.memory, live) if len(self._sources) > 1 else ():
            yield from self._attempt([slot.piece for slot in slots], partial(self._assigned, slots))
        yield from ((x.anchors, partial(self._merged, x)) for x in self._sources.values() if x.is_merge)

    def _attempt(self, pieces: Sequence[fx.Node], make: Callable[[], Draft]) -> Iterator[Attempt]:
        sources = [source for x in pieces if (source := self._source(x)) and not is_dtensor(example(x))]
        if len(pieces) > 1 and len({source.result for source in sources}) == len(pieces):
            yield set().union(*(source.anchors for source in sources)), make

    def _source(self, node: fx.Node) -> _Source | None:
        while node not in self._sources and is_view(node):
            node = node.all_input_nodes[0]
        return self._sources.get(node)

    def _find_merges(self) -> Iterator[Attempt]:
        """Finds the merges of chunks of keys.

        One ends at the first node that holds all its products with values and can be proved.

        Those that are found join the sources. For the others it gives attempts that say why they fail.
        """
        ends: dict[frozenset[fx.Node], list[fx.Node]] = {}
        for node, flow in self.flows.items():
            if flow.holds == Holds.ROWS and flow.sources - {node} and aten_name(node) in _ENDS:
                ends.setdefault(flow.sources, []).append(node)
        proved, failed = set[fx.Node](), set[fx.Node]()
        for products in sorted(ends, key=len, reverse=True):
            nodes = ends[products][:_MOST_TRIES]
            behind = self._behind(nodes[-1]) if proved.isdisjoint(products) else set()
            anchors, weighs = behind & self.anchors, any(aten_name(node) == "logsumexp" for node in behind)
            if not anchors or (all(map(self.matcher.stands_alone, anchors)) and not (weighs and len(products) > 1)):
                continue
            if products <= failed and self._hands_on(behind):
                continue
            stops = []
            for node in nodes:
                try:
                    spine = self._row(_Source(node, anchors, True), node, node, tuple(map(fresh, shape(node)))).spine
                except Stop as stop:
                    stops.append(stop)
                    continue
                self._sources[node] = _Source(node, spine & self.anchors, True)
                proved |= products
                break
            else:
                failed |= products
                merges = any(aten_name(node) in _MERGING for node in behind)
                yield from [(anchors, partial(_raise, stops[-1]))] * (merges and len(products) > 1)

    def _hands_on(self, behind: set[fx.Node]) -> bool:
        """Whether a maximum or a sum is read elsewhere, as in the first steps of a longer merge."""
        rows = (node for node in behind if self.flows[node] == Flow(Holds.ROWS))
        return any(user not in behind for node in rows for user in self.sketcher.readers(node))

    def _behind(self, end: fx.Node) -> set[fx.Node]:
        """The nodes from the products that give the scores to `end`."""
        found, work = {end}, [end]
        for node in work:
            inputs = (x for x in node.all_input_nodes if x in self.flows and x not in found)
            flow = self.flows[node]
            ends = sites.is_product(node) and (flow.holds == Holds.SCORES or node in flow.sources)
            new = [x for x in inputs if not ends or self.sketcher.holds_weights(x) or x not in factors(node)]
            found.update(new)
            work += new
        return found

    def _back(self, lifter: Lifter, read: Read, result: fx.Node, end: fx.Node) -> tuple[Read, set[fx.Node]]:
        """Returns where a piece lies in a site's result, and the views in between."""
        views, coarsest = set(), max(_eps(example(result)), _eps(example(end)))
        while read.node is not result:
            node, time = lifter.step(read)
            value = example(node)
            if (
                not is_view(node)
                or lifter.cuts_gradient(node)
                or _eps(value) > coarsest
                or value.device != lifter.device
            ):
                raise Unfit
            views.add(node)
            read = lifter.read(node, *through_view(node, read.at))._replace(time=time)
        if coarsest == math.inf or self.memory.last_write(result, lifter.end) > self.memory.position[result]:
            raise Unfit
        return read, views

    def _row(
        self,
        source: _Source,
        piece: fx.Node,
        end: fx.Node,
        dims: tuple[Run, ...],
        along: Run = (),
        start: sympy.Expr = sympy.S.Zero,
    ) -> _Row:
        """Lifts the blocks of one `piece`, which has the axes `dims`.

        In the result `end`, its axis `along` lies from `start` on.
        """
        lifter = self.sketcher.lifter(min(source.anchors), end)
        read, views = self._back(lifter, Read(piece, dims, lifter.end + (piece is end)), source.result, end)
        runs = tuple(leaves(i) for i in read.at if isinstance(i, tuple))
        if len(runs) < len(read.at) or set(used(runs)) != set(used(dims)):
            raise Unfit
        if not source.is_merge:
            consumer, weights, _ = sites.ending(lifter.anchor, self.memory, self.matcher.live)
            lifter = Lifter(self.memory, lifter.anchor, consumer, weights, end, lifter.differentiable)
        lifter.integers = Undecided(lambda axis: axis.size)
        if not source.is_merge:
            block = block_of(lifter, self.matcher.softmax(lifter, read.node, runs), along, start)
            return _Row([block], views | lifter.spine)

        merged, blocks = merging.prove(lifter, self.flows, read._replace(at=runs)), []
        for chunk in merged.chunks:
            own, logits = copy.copy(lifter), chunk.keys.logits
            own.consumer, own.spine, own.v = chunk.consumer, set(lifter.spine), chunk.v
            own.key, own.rows, own.value_channel = chunk.keys.axis, chunk.rows, chunk.value_channel
            scale = const(merged.scale, torch.promote_types(logits.dtype, torch.float32))
            logits = apply("mul", logits.dtype, logits, scale)
            softmax = Softmax(logits, zero_if_empty=merged.zero_if_empty, floor=merged.floor)
            blocks.append(block_of(own, softmax, along, start))
        return _Row(blocks, views | lifter.spine, merged.spoiled)

    def _merged(self, source: _Source) -> Draft:
        end, dims = source.result, tuple(map(fresh, shape(source.result)))
        return self._whole(Draft(""), end, dims, (), [self._row(source, end, end, dims)], set())

    def _joined(self, draft: Draft, end: fx.Node, pieces: Sequence[fx.Node], joins: set[fx.Node]) -> Draft:
        """Drafts one site for `end`, which is a `cat` of the pieces and takes the place of the `joins`."""
        dims, dim = tuple(map(fresh, shape(end))), arguments(end)["dim"] % len(shape(end))
        rows, start = [], sympy.S.Zero
        for piece in pieces:
            along, source = fresh(shape(piece)[dim]), self._source(piece)
            assert source is not None
            rows.append(self._row(source, piece, end, (*dims[:dim], along, *dims[dim + 1 :]), along, start))
            start += shape(piece)[dim]
        lifter = rows[0].blocks[0].lifter
        if any(lifter.cuts_gradient(x) or self.memory.last_write(x, lifter.end) >= 0 for x in joins):
            raise Unfit
        return self._whole(draft, end, dims, dims[dim], rows, joins)

    def _stacked(self, stack: fx.Node, dim: int) -> Draft:
        draft, (pieces, place) = Draft(""), arguments(stack).values()
        with self.sketcher.before(draft, stack) as add:
            end = add(aten.cat.default, list(pieces), dim)
            apart = add(aten.unflatten.int, end, dim, [len(pieces), shape(pieces[0])[dim]])
            draft.swaps[stack] = add.laid_out(add(aten.movedim.int, apart, dim, place), example(stack), anew=True)
        return self._joined(draft, end, pieces, set())

    def _assigned(self, slots: Sequence[Slot]) -> Draft:
        draft, (_, _, target, dim, start) = Draft("", dropped=[slot.write for slot in slots]), slots[0]
        last, pieces = max(slots, key=lambda slot: slot.write), [slot.piece for slot in slots]
        if len({(self.matcher.differentiable(piece), example(piece).dtype) for piece in pieces}) > 1:
            raise Unfit
        with self.sketcher.before(draft, last.write, last.piece) as add:
            end = add(aten.cat.default, pieces, dim)
            add(aten.copy_.default, add(aten.narrow.default, target, dim, start, shape(end)[dim]), end)
        return self._joined(draft, end, pieces, set())

    def _whole(
        self, draft: Draft, end: fx.Node, dims: tuple[Run, ...], along: Run, rows: Sequence[_Row], joins: set[fx.Node]
    ) -> Draft:
        spine, blocks = joins.union(*(row.spine for row in rows), [end]), [x for row in rows for x in row.blocks]
        anchors = spine & self.anchors
        lifter = self.sketcher.lifter(min(anchors), end)

        def join(nodes: list[fx.Node], dim: int, keyed: bool) -> fx.Node:
            with self.sketcher.before(draft, end) as add:
                node = detached(add, lifter, add(aten.cat.default, nodes, dim))
            draft.copied += size_in_bytes(node)
            draft.rivalled |= keyed and all(map(self.matcher.stands_alone, anchors))
            return node

        spoiled = [(row.blocks[0].along, row.spoiled) for row in rows]
        addend = spoiled_rows(self.sketcher, draft, end, used(dims), along, spoiled)
        joint = Joint(blocks, along, self.matcher.hints, join)
        core = joint.whole(lifter)
        self.sketcher.check_unread(spine, [end], _CHUNKS_ESCAPE, [*draft.swaps, *draft.dropped])
        if any(x.node in spine for block in blocks for x in block.operands):
            raise Stop(_CHUNKS_ESCAPE)
        lifter.consumer, lifter.spine = blocks[0].lifter.consumer, spine
        draft.matches = [replace(self.matcher.joined(lifter, end, dims, core), addend=addend)]
        draft.remark = f"{len(blocks)} chunks are joined" if len(blocks) > 1 else "it is a loop of one chunk"
        draft.share, draft.saves_memory, draft.edges = joint.share, len(blocks) > 1, joint.edges
        return draft


def _eps(value: torch.Tensor) -> float:
    return torch.finfo(value.dtype).eps if value.is_floating_point() else math.inf


def _raise(stop: Stop) -> Draft:
    raise stop
