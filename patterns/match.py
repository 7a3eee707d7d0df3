"""Puts a site together: its description, and where in the graph each operand of that description lies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from itertools import takewhile
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.attention import Attention, split_scale
from attnfuse.ir.build import apply, rebuild, where
from attnfuse.ir.expr import Expr, const, make, transform
from attnfuse.patterns import descaling, latent, masks, operands, packing, paging, sites
from attnfuse.patterns.axes import Run, extent, fresh, leaves, size_expr, used
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.latent import Absorption, Form
from attnfuse.patterns.lift import MAX_NODES, Lifter, Product, Read
from attnfuse.patterns.lists import Lists
from attnfuse.patterns.memory import Memory
from attnfuse.patterns.nodes import DISGUISED, FLEX, SYMBOLIC, Hints, Stop, aten_name, example, hint, shape
from attnfuse.patterns.normalisation import Softmax, recognise
from attnfuse.patterns.operands import Operand, Term
from attnfuse.patterns.packing import Packed
from attnfuse.patterns.paging import Paged, Pages
from attnfuse.patterns.products import SDPA
from attnfuse.patterns.roles import Roles, assign
from attnfuse.patterns.sides import Factor, Reductions, reduced


@dataclass(frozen=True)
class Match:
    anchor: fx.Node
    result: fx.Node
    result_dims: tuple[Run, ...]
    attention: Attention
    roles: Roles
    terms: tuple[Term, ...]
    v: Operand
    dtype: torch.dtype  # of q, k and v in the kernel
    tensors: tuple[fx.Node, ...]  # those of the mask come first, so that layers can share its summary
    sizes: tuple[sympy.Expr, ...]
    spine: frozenset[fx.Node]  # the nodes that depend on the scores
    differentiable: bool  # whether what replaces it must pass gradients on
    escapes: tuple[fx.Node, ...]  # other nodes that need the scores or the weights
    packed: Packed | None  # the buffer that q, k and v are cut from
    paged: Paged | None  # the caches that k and v are gathered from
    absorption: Absorption | None = None  # in that form, k and v are the latent, and q is yet to be projected
    apart: bool = False  # whether a second term goes to the kernel as it is; else terms are joined along their channels
    addend: Operand | None = None  # of the result
    scrubs: bool = False  # whether a row of weights that is NaN becomes zeros
    wide: bool = False  # whether the result and the gradient of v stay in fp32, though `dtype` has 16 bits
    mla: "Mla | None" = None
    factor: Factor | None = None
    query_factor: Factor | None = None  # in the form that `rewriter/scales.py` makes
    reductions: Reductions | None = None
    lists: Lists | None = None  # in a form that `sparse.py` makes
    sparse: tuple["Match", ...] = ()  # those forms
    unserved: str = ""  # why the kernels cannot give what `escapes` take, if those are reductions

    @property
    def is_flex(self) -> bool:
        return bool(self.anchor.meta.get(FLEX))

    @property
    def is_disguised(self) -> bool:
        """Whether a product is spelled as something else."""
        return any(DISGUISED in node.meta for node in self.spine)

    @property
    def is_sdpa(self) -> bool:
        return aten_name(self.anchor) in SDPA

    @property
    def shape(self) -> tuple[sympy.Expr, ...]:
        """The shape of the scores, (*batch, queries, keys)."""
        return (*(axis.size for axis in self.roles.batch), extent(self.roles.query), extent(self.roles.key))

    @property
    def group(self) -> tuple[int, ...]:
        """The batch axes along which both k and v are broadcast."""
        keyed = {axis for operand in (self.v, *(term.k for term in self.terms)) for axis in operand.axes}
        picks = self.lists.axes if self.lists else ()
        return tuple(at for at, axis in enumerate(self.roles.batch) if axis not in keyed and at not in picks)


@dataclass(frozen=True)
class Mla:
    """The other forms of a site, as latent attention."""

    expanded: Match | None  # with the source's own keys and values, the keys in two terms
    absorbed: Match | None
    reason: str  # why there is no absorbed one
    joins: bool  # whether the source joins k from two pieces, for this site alone


class Core(NamedTuple):
    """A site before its axes have roles."""

    softmax: Softmax
    logits: Expr  # of the score
    terms: tuple[Term, ...]
    v: Operand
    dtype: torch.dtype


@dataclass(frozen=True)
class Miss:
    reason: str
    nodes: tuple[fx.Node, ...]  # where matching stopped
    suspicious: bool  # whether it looks like attention all the same


class Matcher:
    """Matches the sites of one graph of ATen nodes."""

    def __init__(self, graph: fx.Graph, differentiable: Callable[[fx.Node], bool]) -> None:
        self.differentiable = differentiable  # asked of a site's last node
        self.memory = Memory(graph)
        self.live = self.memory.live()
        self._found: dict[tuple, Match | Miss] = {}

    @cached_property
    def anchors(self) -> list[fx.Node]:
        return list(filter(sites.is_anchor, self.memory.nodes))

    @cached_property
    def hints(self) -> dict[sympy.Symbol, sympy.Integer]:
        """The value of each size symbol in this trace."""
        values = (example(node) for node in self.memory.nodes)
        numbers = (n for value in values for n in (value.shape if isinstance(value, torch.Tensor) else [value]))
        symbols = (n for n in numbers if isinstance(n, SYMBOLIC) and n.node.expr.is_Symbol)
        return {n.node.expr: sympy.Integer(hint(n)) for n in symbols if isinstance(n, torch.SymInt)}

    def match(
        self, anchor: fx.Node, differentiable: bool = False, consumer: fx.Node | None = None, kind: type = Lifter
    ) -> Match | Miss:
        """Matches the site at `anchor`, as if gradients were needed if `differentiable`.

        `consumer` picks one of several products with values.
        """
        if (key := (anchor, differentiable, consumer, kind)) not in self._found:
            self._found[key] = self._match(*key)
        return self._found[key]

    def stands_alone(self, anchor: fx.Node) -> bool:
        """Returns whether `anchor` is a site that could be replaced by itself."""
        return isinstance(found := self.match(anchor), Match) and not found.escapes

    def _match(self, anchor: fx.Node, differentiable: bool, wanted: fx.Node | None, kind: type) -> Match | Miss:
        try:
            consumer, weights, ends = sites.ending(anchor, self.memory, self.live, wanted)
        except Stop as stop:
            return Miss(str(stop), stop.nodes, False)
        failure = None
        for end in ends:
            try:
                trains = differentiable or self.differentiable(end)
                return self.lift(kind(self.memory, anchor, consumer, weights, end, trains), end)
            except Stop as stop:
                failure = stop
        assert failure is not None
        return Miss(str(failure), failure.nodes or (anchor, consumer), sites.looks_like_attention(anchor, True))

    def lift(self, lifter: Lifter, end: fx.Node) -> Match:
        if any(0 in shape(node) for node in (end, *lifter.consumer.all_input_nodes) if hasattr(example(node), "shape")):
            raise Stop("it has no elements", end)
        dims = tuple(map(fresh, shape(end)))
        softmax = self.softmax(lifter, end, dims)
        _, logits, terms, v, dtype = core_of(lifter, softmax)
        assert lifter.v is not None
        users = (user for node in lifter.spine - {end} for user in sites.readers(node))
        escapes = tuple(user for user in dict.fromkeys(users) if user in self.live and user not in lifter.spine)
        escapes += (lifter.consumer,) if lifter.v.node in lifter.spine or v.node in lifter.spine else ()
        spine = frozenset(lifter.spine)

        # These may split axes, so they come before the roles.
        source = Form(terms, v, lifter.value_channel)
        whole = len(terms) == 1 and all(is_held_as(x, dtype) for x in (terms[0].q, terms[0].k, v))
        buffers = packing.shared(lifter, (terms[0].q, terms[0].k, v)) if whole else []
        found = latent.forms(lifter, source, dtype, self.live)
        pages = {form: _pages(lifter, form, dtype) for form in (source, found.expanded, found.absorbed) if form}

        @cache
        def described(roles: Roles) -> tuple[Attention, tuple[fx.Node, ...], tuple[sympy.Expr, ...]]:
            return number(_describe(softmax, logits, roles, order_of(end, dims, roles)))

        def as_match(form: Form) -> Match:
            hints = None if softmax.dropout else self.hints  # the roles number the rows, and so decide the draws
            roles = assign(used(dims), lifter.key, lifter.value_channel, lifter.rows, form.keyed, logits, hints)
            attention, tensors, sizes = described(roles)
            apart = form is not source
            return Match(
                lifter.anchor,
                end,
                dims,
                replace(attention, latent=form.latent),
                roles._replace(value_channel=leaves(form.value_channel)),
                form.terms,
                form.v,
                dtype,
                tensors,
                sizes,
                spine,
                lifter.differentiable,
                escapes,
                None if apart else packing.pack(buffers, roles, terms[0].channel, form.keyed, self.hints),
                _paged(pages[form] if apart or len(terms) == 1 else [], form, roles, tensors, sizes, self.hints),
                form.absorption,
                apart,
            )

        match = as_match(source)
        if softmax.scrubs:
            _check_scrubbed(lifter, softmax, v)
            match = replace(match, scrubs=True, packed=None, paged=None)
        if softmax.factor or match.escapes:
            match = self._with_sides(match, lifter, softmax)
        if match.factor or match.reductions or match.scrubs:
            return replace(match, packed=None if match.reductions else match.packed, paged=None)
        expanded, absorbed = (as_match(form) if form else None for form in (found.expanded, found.absorbed))
        if expanded and len(expanded.terms) == 1 and not expanded.group:  # k is v, but no heads share it
            expanded = None
        reason = found.reason
        if absorbed and (objection := latent.objection(absorbed.absorption, absorbed.attention, absorbed.tensors)):
            absorbed, reason = None, objection
        return replace(match, mla=Mla(expanded, absorbed, reason, found.joins))

    def _with_sides(self, match: Match, lifter: Lifter, softmax: Softmax) -> Match:
        if softmax.factor:
            tensors: list[fx.Node] = []
            sizes: list[sympy.Expr] = []
            expr = numbered(match.roles.resolve(softmax.factor), tensors, sizes)
            match = replace(match, factor=Factor(expr, tuple(tensors), tuple(sizes)))
        sources = [match.v.node, *(x.node for term in match.terms for x in (term.q, term.k)), *match.tensors]
        rows = (*match.roles.batch, *leaves(match.roles.query))
        try:
            found = reduced(lifter, softmax, rows, sources, self.live, self.differentiable)
        except Stop as stop:
            return replace(match, unserved=str(stop))
        if not (found and match.escapes) or match.v.node in found[1] or lifter.consumer in match.escapes:
            return match
        attention = match.attention  # the mean of v needs no logits, and so leaves none
        attention = replace(attention, empty_rows="redo") if attention.empty_rows == "mean" else attention
        return replace(match, attention=attention, reductions=found[0], spine=frozenset(found[1]), escapes=())

    def joined(self, lifter: Lifter, end: fx.Node, dims: tuple[Run, ...], core: Core) -> Match:
        """Returns the site of a core that is put together from several chunks. `lifter` has its axes and its spine."""
        keyed = used(dim for x in (core.v, *(term.k for term in core.terms)) for dim in x.dims)
        roles = assign(used(dims), lifter.key, lifter.value_channel, lifter.rows, keyed, core.logits, self.hints)
        if len(core.logits.nodes) > MAX_NODES:
            raise Stop(f"its score program has more than {MAX_NODES} steps")
        attention, tensors, sizes = number(_describe(core.softmax, core.logits, roles, order_of(end, dims, roles)))
        described = attention, roles, core.terms, core.v, core.dtype, tensors, sizes
        match = Match(
            lifter.anchor, end, dims, *described, frozenset(lifter.spine), lifter.differentiable, (), None, None
        )
        if core.softmax.scrubs:
            _check_scrubbed(lifter, core.softmax, core.v)
        match = replace(match, scrubs=core.softmax.scrubs, mla=Mla(None, None, "it is joined from chunks", False))
        return self._with_sides(match, lifter, core.softmax) if core.softmax.factor else match

    def softmax(self, lifter: Lifter, end: fx.Node, dims: tuple[Run, ...]) -> Softmax:
        while True:
            before = {*used(dims), *lifter.inner_axes()}
            keys_known = lifter.v is not None or aten_name(lifter.anchor) not in sites.EXPONENTIALS
            try:
                result = lifter.value(Read(end, tuple(map(leaves, dims)), lifter.end + 1))
            except Stop:
                raise _cause(lifter) from None
            if (keys_known or lifter.v is None) and all(
                axis in before or axis.whole is None for axis in (*used(dims), *lifter.inner_axes())
            ):
                break
            # Go again: a reshape has split an axis, so equal elements may have been given unequal indices, or a sum
            # written by hand may have been met before the product that says which axis the keys are.
            lifter.done.clear()
            lifter.stops.clear()
        if not result.has("product"):
            raise _cause(lifter)
        softmax = recognise(result, lambda expr: set(used([expr])).isdisjoint(leaves(lifter.key)))
        if softmax.logits.has("rowmax", "rowsum", "rowlse", "rowany", "softmax", "dropout"):
            raise Stop("the scores are reduced over the keys before the softmax")
        if len(softmax.logits.nodes) > MAX_NODES:
            raise Stop(f"its score program has more than {MAX_NODES} steps")
        return softmax


def core_of(lifter: Lifter, softmax: Softmax) -> Core:
    """Picks the products among the logits, and follows the operands back."""
    logits, products, weights = _choose_products(lifter, softmax.logits)
    if softmax.sink is not None and softmax.sink.has("product", "rowmax"):
        raise Stop("the column that is dropped after the softmax depends on the scores")
    if softmax.sink is not None and not set(used([softmax.sink])).isdisjoint(leaves(lifter.key)):
        raise Stop("what is added to the sum of the weights varies from key to key")

    assert lifter.v is not None
    v = operands.follow(lifter, lifter.v, example(lifter.consumer).dtype, False)
    terms = [
        _term(lifter, product, weight, len(products) == 1) for product, weight in zip(products, weights, strict=True)
    ]
    dtypes = [example(lifter.consumer).dtype, *(side.dtype for term in terms for side in (term.q, term.k))]
    dtype = reduce(torch.promote_types, dtypes)
    _check_roundings(lifter, [example(lifter.consumer).dtype, *(product.dtype for product in products)])
    score = make("score", (), torch.promote_types(dtype, torch.float32))
    for op, scale in (*terms[0].q.scales, *terms[0].k.scales):
        score = apply(op, score.dtype, score, scale)
    logits = transform(logits, lambda node, args: score if node.op == "product" else rebuild(node, args))
    return Core(softmax, logits, tuple(terms), v, dtype)


def _cause(lifter: Lifter) -> Stop:
    """Returns the `Stop` that cut the way to the scores, which is the first at a node that lies after a product."""

    def after_a_product(node: fx.Node) -> bool:
        return sites.is_product(node) or aten_name(node) in SDPA or sites.follows_a_product(node)

    found = (stop for stop in lifter.stops if stop.nodes[0] is lifter.consumer or after_a_product(stop.nodes[0]))
    return next(found, None) or Stop("its input is not the product of queries and keys", lifter.anchor)


def _check_roundings(lifter: Lifter, dtypes: list[torch.dtype]) -> None:
    """Refuses a site that rounds its scores or weights more coarsely than its products do.

    The kernels keep them in fp32.
    """
    coarsest = max(torch.finfo(dtype).eps for dtype in (*dtypes, torch.float32))
    for node in sorted(lifter.spine):
        value = example(node)
        if isinstance(value, torch.Tensor) and value.is_floating_point() and torch.finfo(value.dtype).eps > coarsest:
            raise Stop("it rounds the scores or weights to a narrower type than either product has", node)


def _check_scrubbed(lifter: Lifter, softmax: Softmax, v: Operand) -> None:
    """Refuses `nan_to_num` on the weights where only v needs a gradient, which a NaN among the scores would spoil here.

    Under dropout, the two runs of a checkpoint must decide alike, and only the second has gradients.
    """
    before = (node for node in lifter.spine if node < lifter.consumer)
    weighs = any(getattr(example(node), "requires_grad", False) for node in before)
    if lifter.differentiable and example(v.node).requires_grad and not (weighs or softmax.dropout):
        raise Stop("only v needs a gradient, and the kernels would not keep a NaN in the scores out of it")


def _sum_of_products(expr: Expr) -> dict[Expr, float] | None:
    inner, scale = split_scale(expr)
    if not scale.is_const:
        return None
    if inner.op == "product":
        return {inner: scale.value}
    a, b = map(_sum_of_products, inner.args) if inner.op == "add" else (None, None)
    return {p: scale.value * (a.get(p, 0) + b.get(p, 0)) for p in a | b} if a and b else None


def swap(expr: Expr, old: Expr, new: Expr) -> Expr:
    return transform(expr, lambda node, args: new if node is old else rebuild(node, args))


def _choose_products(lifter: Lifter, logits: Expr) -> tuple[Expr, list[Product], list[float]]:
    """Picks the products that the kernel computes, with their weights. Any others are captured as biases."""
    rows = set(used(lifter.rows))
    found = logits.find("product")
    usable = [node for node in found if rows.isdisjoint(used(node.value.k.at))] or found
    chosen = {min(usable, key=lambda node: node.value.result is not None): 1.0}
    for node in reversed((*logits.nodes, logits)) if len(usable) > 1 else ():
        if (total := _sum_of_products(node)) and len(total) > 1 and total.keys() <= set(usable):
            first = next(iter(total))
            scaled = apply("mul", node.dtype, first, const(total[first], first.dtype))
            if total.keys().isdisjoint(swap(logits, node, const(0, node.dtype)).find("product")):
                logits = swap(logits, node, scaled)
                chosen = {product: weight / total[first] for product, weight in total.items()}
                break

    def capture(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op != "product" or node in chosen:
            return rebuild(node, args)
        if node.value.result is None:
            raise Stop("several products feed the softmax, and they are not simply added")
        return lifter.capture(node.value.result)

    logits = transform(logits, capture)
    captured = {node.value.result.node for node in found if node not in chosen}
    if captured:  # what depends only on a captured product is no part of the site
        kept = {key[0] for key, expr in lifter.done.items() if not chosen.keys().isdisjoint(expr.find("product"))}
        lifter.spine -= {key[0] for key in lifter.done} - kept
    return logits, [node.value for node in chosen], list(chosen.values())


def _term(lifter: Lifter, product: Product, weight: float, scalable: bool) -> Term:
    q, k = (operands.follow(lifter, read, product.dtype, scalable) for read in (product.q, product.k))
    return Term(q, k, product.channel, weight)


def order_of(result: fx.Node, dims: tuple[Run, ...], roles: Roles) -> tuple[int, ...]:
    """The batch and query dimensions in the order in which the source's result lies in memory."""
    strides = [hint(stride) for stride in example(result).stride()]
    axes = used(dims[dim] for dim in sorted(range(len(dims)), key=lambda dim: -strides[dim]))
    places = [axes.index(run[0]) if run else len(axes) for run in (*((axis,) for axis in roles.batch), roles.query)]
    return tuple(sorted(range(len(places)), key=places.__getitem__))


def _describe(softmax: Softmax, logits: Expr, roles: Roles, order: tuple[int, ...]) -> Attention:
    logits, sink = roles.resolve(logits), softmax.sink and roles.resolve(softmax.sink)
    heads = len(roles.batch) - 1 if roles.batch else None
    last_key = size_expr(extent(roles.key) - 1)
    found = masks.analyse(logits, Integers(roles.extent), last_key, heads, softmax.zero_if_empty, sink is not None)
    mask, shown, plain, empty_rows, shallow = found
    shallow &= softmax.floor == -math.inf  # or a hidden key's weight underflows in any row
    muted = softmax.muted and roles.resolve(softmax.muted)
    if muted and empty_rows == "mean":
        empty_rows = "zero"
    if softmax.floor > -math.inf and empty_rows in ("mean", "redo"):
        underflows = apply("le", torch.bool, logits, const(softmax.floor, torch.float32))
        logits, empty_rows = where(underflows, const(-math.inf, logits.dtype), logits), "redo"
    probability, draws = softmax.dropout.value if softmax.dropout else (0.0, [roles.batch, roles.query, roles.key])
    if not set(used([roles.batch, roles.query, roles.key])) <= set(used(draws)):
        raise Stop("one draw of its dropout serves several rows")
    if probability and empty_rows == "mean":
        empty_rows = "redo"
    dropout = const(probability, torch.float64) if probability else None
    attention = Attention(logits, mask, shown, plain, empty_rows, softmax.zero_if_empty, sink, order, dropout)
    return replace(attention, shallow=shallow, muted=muted)


def numbered(expr: Expr, tensors: list[fx.Node], sizes: list[sympy.Expr]) -> Expr:
    """Returns the expression with positions in the place of captured nodes and sizes.

    New ones are added to the lists.
    """

    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        table: list | None = {"load": tensors, "size": sizes}.get(node.op)
        if table is not None and node.value not in table:
            table.append(node.value)
        return make(node.op, args, node.dtype, node.value if table is None else table.index(node.value))

    return transform(expr, visit)


def number(attention: Attention) -> tuple[Attention, tuple[fx.Node, ...], tuple[sympy.Expr, ...]]:
    tensors: list[fx.Node] = []
    sizes: list[sympy.Expr] = []
    return attention.map(lambda expr: numbered(expr, tensors, sizes)), tuple(tensors), tuple(sizes)


def is_held_as(x: Operand, dtype: torch.dtype) -> bool:
    return x.dtype == example(x.node).dtype == dtype


def _pages(lifter: Lifter, form: Form, dtype: torch.dtype) -> list[Pages]:
    """Returns the caches behind the keys and the values, or nothing unless all of them have one."""
    keyed = _keyed(form)
    if len(form.terms) == 1 and not lifter.differentiable:
        narrow = list(takewhile(bool, (paging.follow_to_fp8(lifter, *each, dtype) for each in keyed)))
        if len(narrow) == len(keyed) and all(torch.promote_types(x.dtype, dtype) == dtype for x, _ in keyed):
            return narrow  # type: ignore[return-value]
    found = []
    for x, channel in keyed:
        if not is_held_as(x, dtype) or (pages := paging.follow(lifter, x, channel)) is None:
            return []
        found.append(pages)
    return found


def _keyed(form: Form) -> list[tuple[Operand, Run]]:
    return [*((t.k, t.channel) for t in form.terms), *[(form.v, form.value_channel)] * (not form.latent)]


def _paged(
    held: Sequence[Pages],
    form: Form,
    roles: Roles,
    tensors: Sequence[fx.Node],
    sizes: Sequence[sympy.Expr],
    hints: Hints,
) -> Paged | None:
    if not held or (layout := paging.cache(held, roles, hints)) is None:
        return None
    tensors, sizes = list(tensors), list(sizes)
    capacity, page, slot = (numbered(x, tensors, sizes) for x in (layout.capacity, layout.page, layout.slot))
    layout = replace(layout, capacity=capacity, page=page, slot=slot)
    factors = [
        pages.factor and numbered(descaling.resolved(pages.factor, roles, channel), tensors, sizes)
        for pages, (_, channel) in zip(held, _keyed(form), strict=True)
        if pages.format
    ]
    return Paged(tuple(held), layout, tuple(tensors), tuple(sizes), (*factors[:1], *factors[-1:]))
