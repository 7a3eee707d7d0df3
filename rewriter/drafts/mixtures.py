"""Gives each softmax of a group a site of its own in each product. A product is linear in its weights:

(a * w1 - b * w2) @ v  is  a * (w1 @ v) - b * (w2 @ v),  if all keys of a row share a and b

Where the terms may cancel, the rounding of each to 16 bits would dwarf that of their sum. So they stay in fp32.

Their gradients of v stay in fp32 too. Only the portable kernels write fp32, so neither SDPA nor Gluon serves such a
term. The factors may be learned. Dropout may act on all the softmaxes, but not on only some, nor on their sum.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce

import sympy
import torch
from torch import fx

from attnfuse.ir.expr import Expr
from attnfuse.patterns import operands, sites
from attnfuse.patterns.axes import Axis, Index, Run, broadcast, extent, fresh, is_view, leaves, position, used
from attnfuse.patterns.core import product_reads
from attnfuse.patterns.lift import Read
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.match import Match, Mla
from attnfuse.patterns.nodes import Hints, Stop, arguments, aten_name, example, measure, shape
from attnfuse.patterns.origins import Step, source_of
from attnfuse.patterns.products import factors
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.drafts.groups import SUMS, Group, Times, finished, in_place_of, matched, side_of, steps_of, times
from attnfuse.rewriter.drafts.sketch import Draft, Sketcher, detached, framed, size_in_bytes

aten = torch.ops.aten
_SCALES = {"mul", "multiply", "div", "divide", "true_divide", "neg", "negative"}
_KEEP_SIGNS = {"add", "mul", "multiply", "div", "divide", "true_divide"}  # with numbers that are not negative
_NOT_A_SUM = "its softmaxes are not simply added, with factors that all keys of a row share"
Later = Callable[[], fx.Node]  # adds its nodes once all axes are known


def apart(sketcher: Sketcher, group: Group) -> Draft:
    mixes, spine = any(group.products.values()), set[fx.Node]()
    draft = Draft("it is part of a sum of softmaxes" if mixes else "its weights are computed again for each v")
    for product, mixed in group.products.items():
        if mixed:
            spine |= _Mixture(sketcher, group, product).sketch(draft)
        else:
            anchor = min(sketcher.flows[factors(product)[side_of(sketcher, product)]].sources)
            draft.matches.append(matched(sketcher, group, anchor, product))
    if len({match.attention.dropout is None for match in draft.matches}) > 1:
        raise Stop("only some of its softmaxes have dropout, whose draws would depend on the prices of the others")
    draft.share = _share(draft.matches, group, sketcher.matcher.hints)
    return finished(sketcher, draft, spine)


def _share(matches: Sequence[Match], group: Group, hints: Hints) -> float:
    """Returns the source's work as a share of that of the sites, which repeat either a softmax or a product with
    values.
    """

    def total(shapes: Iterable[Sequence[sympy.Expr]]) -> int:
        return sum(measure(sympy.prod(sizes), hints) for sizes in shapes)

    scoring = total((*match.shape, extent(term.channel)) for match in matches for term in match.terms)
    weighing = total((*match.shape, extent(match.roles.value_channel)) for match in matches)
    softmaxes = total(map(shape, group.anchors)) / total(match.shape for match in matches)
    products = total((*shape(product), matches[0].shape[-1]) for product in group.products)
    return min(softmaxes, 1) * (scoring + min(products, weighing)) / (scoring + weighing)


class _Mixture:
    """Moves a product with values up through the linear steps that lead to its weights.

    Each step is then taken on the results, which have a dimension for each axis of the `frame`.
    """

    def __init__(self, sketcher: Sketcher, group: Group, product: fx.Node) -> None:
        self.sketcher, self.group, self.product = sketcher, group, product
        self.lifter, self.dtype = sketcher.lifter(group.anchors[0], product, group.drops), example(product).dtype
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.dims, side = tuple(map(fresh, shape(product))), side_of(sketcher, product)
        reads, self.key, _ = product_reads(self.lifter, product, self.dims, partial(self.lifter.summed, product))
        self.weights, self.v = reads[side], operands.follow(self.lifter, reads[1 - side], self.dtype, False)
        self.spine = steps_of(product, side)
        self.members: dict[Hashable, Run] = {}  # the axes along which softmaxes are picked or summed
        self.terms: list[tuple[fx.Node, Times]] = []  # with their anchors
        self.cancels = False  # whether a term may have a negative factor
        self._done: dict[Hashable, Later] = {}
        self.add: Builder

    @property
    def frame(self) -> Run:
        return used([*self.dims, *self.members.values()])

    def sketch(self, draft: Draft) -> set[fx.Node]:
        """Adds the mixture to a draft, and returns the nodes that it takes the place of."""
        result = self._result(self.weights)
        with self.sketcher.before(draft, self.product) as self.add, torch._C._DisableAutocast():
            sizes = [axis.size if axis in used(self.dims) else 1 for axis in self.frame]
            node = self.add(aten.expand.default, result(), sizes)
            draft.swaps[self.product] = in_place_of(self.add, self.product, node)
        draft.copied += size_in_bytes(self.product)
        draft.matches += [self._narrowed(matched(self.sketcher, self.group, *term)) for term in self.terms]
        return self.spine

    def _narrowed(self, match: Match) -> Match:
        """Gives a term that was sketched in fp32 the source's dtype for its products again."""
        dtypes = (x.dtype for term in match.terms for x in (term.q, term.k))
        if (dtype := reduce(torch.promote_types, dtypes, self.dtype)) == match.dtype:
            return match
        mla = Mla(None, None, "it is a term of a difference", False)
        return replace(match, dtype=dtype, wide=True, packed=None, paged=None, mla=mla)

    def _result(self, read: Read) -> Later:
        key = read.node, tuple(map(leaves, read.at)), self.lifter.memory.last_write(read.node, read.time)  # type: ignore[arg-type]
        if key not in self._done:
            self._done[key] = cache(self._step(read) or self._term(read))
        return self._done[key]

    def _term(self, read: Read) -> Later:
        anchors, dims = self.sketcher.flows[read.node].sources, [i for i in read.at if isinstance(i, tuple)]
        if len(anchors) > 1 or not set(leaves(self.key)) <= set(used(dims)):
            raise Stop(_NOT_A_SUM)
        if not self.lifter.can_capture(read):
            raise Stop("its weights are overwritten as they are added")

        def emit() -> fx.Node:
            product = times(self.add, read.node, dims, self.v, self.key, self.wide if self.cancels else self.dtype)
            self.terms.append((min(anchors), product))
            return framed(self.add, self.add(aten.to.dtype, product.node, self.wide), [product.axes], self.frame)

        return emit

    def _step(self, read: Read) -> Later | None:
        """Moves the product up through one node, or returns None if that is no linear step."""
        node, time = self.lifter.step(read)
        if not example(node).is_floating_point() or self.lifter.cuts_gradient(node):
            return None
        if torch.finfo(example(node).dtype).eps > max(torch.finfo(x).eps for x in (self.dtype, torch.float32)):
            raise Stop("it rounds its weights to a narrower type than their product has")
        if (source := source_of(node)) is not None and aten_name(node) not in GATHERS:
            found = self._moved(Step(node, source, time), read.at)
        elif aten_name(node) in ("sum", "mean"):
            found = self._summed(node, read.at)
        elif aten_name(node) == "stack":
            found = self._stacked(node, read.at)
        else:
            found = self._pointwise(node, read.at) if aten_name(node) in SUMS | _SCALES else None
        self.spine |= {node, read.node} if found else set()
        return found

    def _moved(self, step: Step, at: Sequence[Index]) -> Later | None:
        """Moves the product up through a view or a cut.

        A cut picks one of a dimension's equal parts, which may be interleaved.
        """
        integers, places, picks = self.lifter.integers, list(step.back(self.lifter, at)), []
        cut = [] if is_view(step.node) else step.node.all_input_nodes
        if any(map(self.lifter.cuts_gradient, cut)):
            return None
        for dim, place in enumerate(places):
            if isinstance(place, Expr):
                run = tuple(axis for axis in used(at) if axis in used([place]))
                count = shape(step.source)[dim] / extent(run)
                if not count.is_Integer or not set(run).isdisjoint(leaves(self.key)):
                    return None
                value, own = integers.read(place), integers.read(position(run))
                blocks, turns = ((value - own) / extent(run)).expand(), (value - count * own).expand()
                if not (blocks.is_Integer or turns.is_Integer):
                    return None
                member = self.members.setdefault((step.source, dim, count, blocks.is_Integer), fresh(count))
                places[dim] = (*member, *run) if blocks.is_Integer else (*run, *member)
                picks += [(axis, int(blocks if blocks.is_Integer else turns)) for axis in member]
        self.spine.update(cut)
        inner = self._result(Read(step.source, tuple(places), step.time))
        return lambda: self._picked(inner(), picks)

    def _picked(self, node: fx.Node, picks: Sequence[tuple[Axis, int]]) -> fx.Node:
        for member, place in picks:
            for axis in reversed(leaves([member])):
                place, own = divmod(place, int(axis.size))
                dim = self.frame.index(axis)
                node = node if shape(node)[dim] == 1 else self.add(aten.narrow.default, node, dim, own, 1)
        return node

    def _summed(self, node: fx.Node, at: Sequence[Index]) -> Later | None:
        given = arguments(node)
        source, places, members = given["self"], list(at), list[Axis]()
        for dim in sorted(dim % len(shape(source)) for dim in given.get("dim") or ()):
            member = self.members.setdefault((node, dim), fresh(shape(source)[dim]))
            places[dim : dim + given["keepdim"]] = [member]
            members += member
        if not members:
            return None
        inner = self._result(self.lifter.read(node, source, places))

        def emit() -> fx.Node:
            dims = [self.frame.index(axis) for axis in leaves(members)]
            sizes = [self.frame[dim].size if dim in dims else size for dim, size in enumerate(shape(inner()))]
            total = aten.sum.dim_IntList if aten_name(node) == "sum" else aten.mean.dim
            return self.add(total, self.add(aten.expand.default, inner(), sizes), dims, True)

        return emit

    def _stacked(self, node: fx.Node, at: Sequence[Index]) -> Later | None:
        (pieces, dim), places = arguments(node).values(), list(at)
        member = used([places.pop(dim)])
        if len(member) != 1 or member[0] in leaves(self.key) or member[0] in self.v.axes:
            return None
        if not all(map(self.sketcher.holds_weights, pieces)):
            return None
        inner = [self._result(self.lifter.read(node, piece, places)) for piece in pieces]

        def emit() -> fx.Node:
            if member[0].parts:
                raise Stop(_NOT_A_SUM)
            sizes = [next((n for n in each if n != 1), 1) for each in zip(*(shape(x()) for x in inner), strict=True)]
            results = [self.add(aten.expand.default, x(), sizes) for x in inner]
            return self.add(aten.cat.default, results, self.frame.index(member[0]))

        return emit

    def _pointwise(self, node: fx.Node, at: Sequence[Index]) -> Later | None:
        op, given = aten_name(node), arguments(node)
        linear = {n for n, arg in given.items() if self.sketcher.holds_weights(arg)}
        if op in _SCALES:
            fits = len(linear) == 1 and (op.startswith("mul") or "self" in linear) and not given.get("rounding_mode")
        elif op == "addcmul":
            fits = "self" in linear and len(linear) == 2
        else:  # a sum of Python's starts from 0
            terms = {"self", "end" if op == "lerp" else "other"}
            fits = linear <= terms and all(n in linear or given[n] == 0 for n in terms)
        reads = {
            n: self.lifter.read(node, arg, broadcast(node, arg, at))
            for n, arg in given.items()
            if isinstance(example(arg), torch.Tensor)
        }
        others = [read for n, read in reads.items() if n not in linear]
        by_rows = (set(used(x.at)).isdisjoint(leaves(self.key)) and not self._is_of_the_site(x) for x in others)
        if not (fits and all(by_rows)):
            return None
        for read in others:
            self.lifter.capture(read)
        numbers = (x for n, x in given.items() if n not in linear and x is not None)
        self.cancels |= op not in _KEEP_SIGNS or not all(isinstance(x, int | float) and x >= 0 for x in numbers)
        parts = {n: self._result(read) if n in linear else partial(self._factor, read) for n, read in reads.items()}
        target = getattr(getattr(aten, op), node.target._overloadname)  # type: ignore[union-attr]

        def emit() -> fx.Node:
            found = [(a, parts[a.name]() if a.name in parts else given[a.name]) for a in target._schema.arguments]
            named = {a.name: x for a, x in found if a.kwarg_only}
            return self.add(target, *(x for a, x in found if not a.kwarg_only), **named)

        return emit

    def _is_of_the_site(self, read: Read) -> bool:
        """Whether a factor is made from weights, as their sum is."""
        work, flows = [read.node], self.sketcher.flows
        for node in work:
            if node in flows and not sites.is_product(node):
                work += [x for x in node.all_input_nodes if x not in work]
        return any(map(self.sketcher.holds_weights, work))

    def _factor(self, read: Read) -> fx.Node:
        add = self.add
        node = add(aten.to.dtype, detached(add, self.lifter, read.node), self.wide)
        node = add.on(self.lifter.device, node, self.wide)
        return framed(add, node, read.at, self.frame)  # type: ignore[arg-type]
