"""Finds indexers: a product, a pointwise program, a sum over heads, a mask, and `topk` or a sort.

The sum over heads is lifted as an `attend` node, whose value is its axis.

The sum over heads may be spelled as a product with the heads' weights. A tile is skipped where the mask fills it, or
adds -1e20 or less. Operands that were only widened to fp32 are multiplied in 16 bits, which is exact. In
`minimax_m3_vl` each head picks its own blocks, so there is no axis of heads to spare, and its indexer is left alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import sympy
import torch
from torch import fx

from attnfuse.ir.attention import ABSORBING
from attnfuse.ir.build import apply, both, cast, either, negate, rebuild, where
from attnfuse.ir.expr import FALSE, TRUE, Expr, const, make, transform
from attnfuse.ir.indexer import Indexer
from attnfuse.patterns import core, operands, sites
from attnfuse.patterns.axes import Index, Run, extent, fresh, is_view, leaves, size_expr, used
from attnfuse.patterns.lift import MAX_NODES, Lifter, Read, rule_name
from attnfuse.patterns.match import Matcher, numbered, swap
from attnfuse.patterns.memory import is_dtensor
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, name, shape
from attnfuse.patterns.operands import Term
from attnfuse.patterns.products import PRODUCTS
from attnfuse.patterns.roles import Roles, assign

SUMS = {"sum", "mean"}
PICKS = {"topk", "sort", "argsort"}
_REDUCTIONS = {*SUMS, "amax", "max"}


@dataclass(frozen=True)
class Indexing:
    anchor: fx.Node
    dims: tuple[Run, ...]  # of its input, the scores
    indexer: Indexer
    roles: Roles  # the last batch axis is that of the heads
    term: Term
    dtype: torch.dtype  # of q and k in the kernel
    multiplied: torch.dtype  # and in the source
    tensors: tuple[fx.Node, ...]
    sizes: tuple[sympy.Expr, ...]
    spine: frozenset[fx.Node]
    in_chunks: bool  # whether the operator picks too. Otherwise it gives all the scores

    @property
    def spent(self) -> frozenset[fx.Node]:
        """The nodes that nothing reads once it is replaced."""
        return self.spine | {self.anchor} if self.in_chunks else self.spine - {self.anchor.all_input_nodes[0]}


def may_be_one(node: fx.Node) -> bool:
    """Judged by names alone. A router's product takes a matrix of weights, and nothing is reduced after it."""
    if not node.op.startswith("call") or name(node) not in PICKS:
        return False

    def is_batched(product: fx.Node) -> bool:
        return sum(getattr(example(x), "ndim", 0) >= 2 and not _is_a_weight(x) for x in product.all_input_nodes) > 1

    def behind(start: fx.Node) -> list[list[fx.Node]]:
        return [path for path in sites.search(start, lambda near: near.all_input_nodes) if is_batched(path[-1])]

    return any(any(name(step) in _REDUCTIONS for step in path) or behind(path[-1]) for path in behind(node))


def _is_a_weight(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value if value._base is None else value._base, torch.nn.Parameter)


class _Lifter(Lifter):
    _in_a_head = False

    def _follow(self, read: Read) -> Expr:
        node = self.memory.holder(read.node, read.time)
        if self._in_a_head or node is None or not (aten_name(node) in SUMS or rule_name(node) in PRODUCTS):
            return super()._follow(read)
        self.step(read)
        spine, self._in_a_head = set(self.spine), True
        try:
            found = (self._sum if aten_name(node) in SUMS else self._weighted)(node, read.at)
        finally:
            self._in_a_head = False
        if not found.has("product"):
            self.spine = spine
            raise Stop("it is no sum over the heads' scores")
        self.spine.add(node)
        return found

    def _sum(self, node: fx.Node, at: Sequence[Index]) -> Expr:
        given, dtype = arguments(node), example(node).dtype
        if len(given.get("dim") or ()) != 1 or not dtype.is_floating_point or not shape(given["self"]):
            raise Stop("it does not sum over one dimension")
        dim = given["dim"][0] % len(shape(given["self"]))
        heads = self.summed(node, "heads", count := shape(given["self"])[dim])
        term = cast(self.input(node, given["self"], [*at[:dim], heads, *at[dim + given["keepdim"] :]]), dtype)
        total = make("attend", (term,), dtype, heads)
        return apply("div", dtype, total, cast(size_expr(count), torch.float32)) if aten_name(node) == "mean" else total

    def _weighted(self, node: fx.Node, at: Sequence[Index]) -> Expr:
        dtype = example(node).dtype
        if "beta" in arguments(node):
            raise Stop("it adds to a product")
        reads, heads, _ = core.product_reads(self, node, at, lambda label, size: self.summed(node, label, size))
        return make("attend", (apply("mul", dtype, *(cast(self.value(x), dtype) for x in reads)),), dtype, heads)

    def _is_a_shared_bias(self, read: Read, expr: Expr) -> bool:
        return False


def _idle(x: Expr) -> Expr:
    """Where the score makes no difference."""
    keyed = [arg for arg in x.args if arg.has("score")]
    if not keyed:
        return FALSE if x.op == "score" else TRUE
    if x.op == "where" and x.args[0] not in keyed:
        return where(x.args[0], *map(_idle, x.args[1:]))
    found = both(*map(_idle, keyed))
    if x.op == "add" and len(keyed) == 1 and x.dtype != torch.float64:
        return either(found, _absorbs(x.args[x.args[0] is keyed[0]]))
    return found


def _absorbs(x: Expr) -> Expr:
    if x.op == "where":
        return where(x.args[0], *map(_absorbs, x.args[1:]))
    if x.op == "cast" and x.dtype == torch.float32 and x.args[0].dtype == torch.bfloat16:
        return _absorbs(x.args[0])
    return apply("le", torch.bool, cast(x, torch.float32), const(ABSORBING, torch.float32))


def _passes_gradients(node: fx.Node, live: set[fx.Node]) -> bool:
    """Whether any of its floats is used for more than a comparison."""
    value = example(node)
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        return False
    users = [user for user in sites.readers(node) if user in live and aten_name(user) != "detach"]
    onward = isinstance(value, tuple | list) or name(node) == "getitem" or is_view(node)
    return node.op == "output" or not onward or any(_passes_gradients(user, live) for user in users)


def _lifted(lifter: _Lifter, scores: fx.Node, dims: tuple[Run, ...]) -> Expr:
    while True:  # as in `Matcher.softmax`
        before = {*used(dims), *lifter.inner_axes()}
        found = lifter.input(lifter.anchor, scores, dims)
        if all(axis in before or axis.whole is None for axis in (*used(dims), *lifter.inner_axes())):
            return found
        lifter.done.clear()


def match(matcher: Matcher, anchor: fx.Node) -> Indexing:
    """Raises `Stop`, with the reason, if it is no indexer that can be served."""
    if not aten_name(anchor) or anchor.kwargs.get("out") is not None or "values" in arguments(anchor):
        raise Stop("it runs on a tensor subclass, writes to `out`, or cannot be traced")
    given = arguments(anchor)
    scores, dims = given["self"], tuple(map(fresh, shape(given["self"])))
    if 0 in shape(scores) or not dims or not dims[given["dim"]]:
        raise Stop("it has at most one key to pick from")
    lifter = _Lifter(matcher.memory, anchor, anchor, None, anchor, False, example(scores).device)
    lifter.key = dims[given["dim"]]
    total = _lifted(lifter, scores, dims)
    sums, products = total.find("attend"), total.find("product")
    if len(sums) != 1 or len(leaves(sums[0].value)) != 1:
        raise Stop("its scores are not one sum over heads, so there is no axis of heads to spare")
    if len(products) != 1 or total.has("rowmax", "rowsum", "rowlse", "rowany", "softmax", "dropout"):
        raise Stop("a head's score is more than a pointwise program of one product")
    product, (heads,) = products[0].value, leaves(sums[0].value)
    q, k = (operands.follow(lifter, read, product.dtype, True) for read in (product.q, product.k))
    covered = used((*product.q.at, *product.k.at))
    if heads in k.axes or not set(covered).issuperset((heads, *used(dims))):
        raise Stop("its heads do not share their keys, or its queries share their scores")
    if len(total.nodes) > MAX_NODES or not total.dtype.is_floating_point:
        raise Stop(f"its scores are whole numbers, or take more than {MAX_NODES} steps")

    takers = {user for node in lifter.spine for user in sites.readers(node) if user in matcher.live}
    outside = takers - lifter.spine - {anchor}
    if any(scores not in user.all_input_nodes or len(lifter.spine & set(user.all_input_nodes)) > 1 for user in outside):
        raise Stop("its scores are used elsewhere too, before they are complete")
    learns = matcher.differentiable(scores) and not lifter.spine <= matcher.memory.without_grad
    if learns and any(_passes_gradients(user, matcher.live) for user in (anchor, *outside)):
        raise Stop("its scores need a gradient")

    dtype = reduce(torch.promote_types, (q.dtype, k.dtype))
    term = score = make("score", (), torch.promote_types(dtype, torch.float32))
    for op, scale in (*q.scales, *k.scales):
        term = apply(op, score.dtype, term, scale)
    term = transform(sums[0].args[0], lambda node, args: term if node.op == "product" else rebuild(node, args))
    total = swap(total, sums[0], cast(make("score", (), torch.promote_types(term.dtype, torch.float32)), term.dtype))
    rows = [dim for dim in dims if dim is not lifter.key]
    roles = assign(used(rows), lifter.key, (), rows, k.axes, total, matcher.hints)
    roles, tensors, sizes = roles._replace(batch=(*roles.batch, heads)), list[fx.Node](), list[sympy.Expr]()
    term, total = (numbered(roles.resolve(x), tensors, sizes) for x in (term, total))
    if any(is_dtensor(example(node)) for node in (q.node, k.node, *tensors)):
        raise Stop("it runs on DTensors")
    in_chunks = aten_name(anchor) == "topk" and not outside
    if not in_chunks and matcher.memory.holder(scores, lifter.end) is not scores:
        raise Stop("its scores are written to through another view")
    indexer = Indexer(term, total, negate(_idle(total)), given.get("largest", True), given.get("sorted", True))
    described = indexer, roles, Term(q, k, product.channel), dtype, product.dtype, tuple(tensors), tuple(sizes)
    return Indexing(anchor, dims, *described, frozenset(lifter.spine), in_chunks)


def extents(found: Indexing) -> tuple[sympy.Expr, ...]:
    """The counts of items, heads, queries, keys and channels."""
    roles = found.roles
    return tuple(map(extent, (roles.batch[:-1], roles.batch[-1:], roles.query, roles.key, found.term.channel)))
