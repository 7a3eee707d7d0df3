"""One rank's part of a site on DTensors, which is matched on global shapes.

The work is cut along batches, heads or queries. Each tensor is redistributed to what that part reads, and the result
to where the source has it. Nothing here imports torch.distributed before it has met a DTensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import QUERY, Expr, const, index, transform
from attnfuse.patterns.axes import Axis, Run, leaves
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import is_dtensor, local
from attnfuse.patterns.nodes import VALUE, dim_order, example, shape, symbolic
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.sites import reads_only_the_shape
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.lowering import Shadow

Along = dict[Axis, int]  # for a tensor, the dimension whose parts belong to the parts of each axis
_MIX = 0x9E3779B97F4A7C15


class Cut(NamedTuple):
    """An axis that is shared out among ranks, as `torch.chunk` would."""

    axis: Axis
    mesh_dims: tuple[int, ...]
    parts: int
    part: int  # this rank's

    @property
    def step(self) -> int:
        return -(-int(self.axis.size) // self.parts)

    @property
    def start(self) -> int:
        return self.step * self.part

    @property
    def length(self) -> int:
        return min(self.step, int(self.axis.size) - self.start)


def place(match: Match, axis: Axis) -> int:
    """The value of its `index` in the site's expressions."""
    return match.roles.batch.index(axis) if axis in match.roles.batch else QUERY


def outermost(dims: Sequence[Run]) -> Along:
    return {leaves(run)[0]: dim for dim, run in enumerate(dims) if run}


def operands(match: Match) -> list[tuple[str, Operand]]:
    return [*(pair for term in match.terms for pair in (("q", term.q), ("k", term.k))), ("v", match.v)]


def sources(match: Match) -> list[fx.Node]:
    return [*(x.node for _, x in operands(match)), *match.tensors]


@dataclass(frozen=True)
class Shards:
    """A site, and how it is split."""

    match: Match
    cuts: tuple[Cut, ...]
    captured: tuple[Along, ...]
    remark: str = ""  # says what the ranks exchange, if anything

    @property
    def mesh(self) -> Any:
        return example(self.match.result).device_mesh

    def placements(self, along: Along, now: Sequence[Any]) -> tuple:
        """Those in which a rank holds its part of a tensor. Over one rank, those that it has `now` will do."""
        from torch.distributed.tensor import Replicate, Shard

        cut = {dim: Shard(along[cut.axis]) for cut in self.cuts if cut.axis in along for dim in cut.mesh_dims}
        return tuple(cut.get(dim, Replicate() if self.mesh.size(dim) > 1 else how) for dim, how in enumerate(now))

    @property
    def binds(self) -> bool:
        """Whether ranks could come to other collectives than each other, were each to go by its own prices."""
        return bool(self.remark) or any(place(self.match, cut.axis) == QUERY for cut in self.cuts)

    def ends(self) -> list["Shards"]:
        """As the first rank has it, and as the last does."""
        cuts = (tuple(cut._replace(part=last * (cut.parts - 1)) for cut in self.cuts) for last in (False, True))
        return [replace(self, cuts=each) for each in cuts]

    def priced(self) -> Match:
        """The site at local sizes. Of the cuts, only one of the queries makes it differ from rank to rank."""
        anchor = fx.Graph().node_copy(self.match.anchor, _stand_in)
        match = self._shrunk(lambda node, _: node)
        return replace(match, anchor=anchor, attention=match.attention.map(lambda x: self._shifted(x, True)))

    def enter(
        self, decision: Decision, add: Builder, shadow: Shadow, source: Callable[[fx.Node], fx.Node]
    ) -> tuple[Match, Decision]:
        """This rank's part, as a site on plain tensors. `source` gives the graph's node for a shadow node."""
        match = self._shrunk(lambda node, along: shadow.adopt(self._own_part(source(node), along, add)))
        if decision.sdpa is not None and decision.sdpa.bias is not None:
            decision = replace(decision, sdpa=replace(decision.sdpa, bias=self._shifted(decision.sdpa.bias, False)))
        attention = match.attention.map(lambda x: self._shifted(self._shifted(x, True), False))
        return replace(match, attention=attention), decision

    def seed(self, drawn: fx.Node, add: Builder, shadow: Shadow) -> fx.Node:
        """Returns dropout's seed, which does not come from DTensor's generator.

        It is the same on the ranks that do the same work, whatever their generators, and on no others.
        """
        from torch.distributed.tensor import DTensor, Partial, Replicate

        cut, part = {dim for cut in self.cuts for dim in cut.mesh_dims}, 0
        for each in self.cuts:
            part = part * each.parts + each.part
        placements = [Replicate() if dim in cut or n == 1 else Partial("max") for dim, n in enumerate(self.mesh.shape)]

        def agreed(x: torch.Tensor, like: DTensor) -> torch.Tensor:
            return DTensor.from_local(x, like.device_mesh, placements).full_tensor() ^ (part * _MIX % 2**64 >> 2)

        return add.unshared(agreed, drawn, self._like(shadow))

    def leave(self, out: fx.Node, add: Builder, shadow: Shadow) -> fx.Node:
        """The DTensor that takes the place of the result, given this rank's part of the work."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        match, wanted = self.match, example(self.match.result)
        order, placed = dim_order(wanted), wanted.placements
        theirs = tuple(
            Replicate() if how.is_partial() and self.mesh.size(dim) > 1 else how for dim, how in enumerate(placed)
        )
        ours = self.placements(outermost(match.result_dims), theirs)

        def in_order(placements: Sequence[Any]) -> list[Any]:
            return [Shard(order.index(x.dim % len(order))) if x.is_shard() else x for x in placements]

        def from_local(x: torch.Tensor, like: DTensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
            mesh = like.device_mesh
            if ours != theirs:  # an exchange gives a contiguous tensor, so it is made in the order of memory
                whole, steps = (tuple(each[dim] for dim in order) for each in (sizes, strides))
                x = DTensor.from_local(x.permute(order), mesh, in_order(ours), shape=torch.Size(whole), stride=steps)
                x = x.redistribute(mesh, in_order(theirs)).to_local().contiguous()
                x = x.permute([order.index(dim) for dim in range(len(order))])
            x = DTensor.from_local(x, mesh, theirs, shape=torch.Size(sizes), stride=tuple(strides))
            return x if theirs == placed else _AsPartial.apply(x, placed)

        strides = list(map(symbolic, wanted.stride()))
        return add.unshared(from_local, out, self._like(shadow), list(shape(match.result)), strides)

    def _like(self, shadow: Shadow) -> fx.Node:
        """The mesh is taken from a tensor, as it is an input of the compiled graph."""
        return shadow.real(next(node for node in sources(self.match) if is_dtensor(example(node))))

    def _shrunk(self, tensor: Callable[[fx.Node, Along], fx.Node]) -> Match:
        match, smaller = self.match, {cut.axis: Axis(sympy.Integer(cut.length)) for cut in self.cuts}

        def run(axes: Run) -> Run:
            return tuple(smaller.get(axis, axis) for axis in leaves(axes))

        def operand(x: Operand) -> Operand:
            return x._replace(node=tensor(x.node, outermost(x.dims)), dims=tuple(map(run, x.dims)))

        return replace(
            match,
            result=_stand_in(match.result),
            result_dims=tuple(map(run, match.result_dims)),
            roles=match.roles._replace(batch=run(match.roles.batch), query=run(match.roles.query)),
            terms=tuple(replace(term, q=operand(term.q), k=operand(term.k)) for term in match.terms),
            v=operand(match.v),
            tensors=tuple(map(tensor, match.tensors, self.captured)),
            packed=None,
            paged=None,
            mla=None,
        )

    def _own_part(self, node: fx.Node, along: Along, add: Builder) -> fx.Node:
        if is_dtensor(value := example(node)):
            if not all(isinstance(size, int) for size in local(value).shape):  # so that `add` knows these sizes
                add(_to_local(value.placements, frozenset()), node)
            summed = frozenset(dim for cut in self.cuts if cut.axis not in along for dim in cut.mesh_dims)
            return add(_to_local(self.placements(along, value.placements), summed), node)
        for cut in (cut for cut in self.cuts if cut.axis in along):
            inner = shape(node)[along[cut.axis]] / cut.axis.size
            node = add(torch.ops.aten.narrow.default, node, along[cut.axis], inner * cut.start, inner * cut.length)
        return node

    def _shifted(self, expr: Expr, queries: bool) -> Expr:
        """An expression of global indices, in terms of local ones: those of the `queries`, or else of the batch."""
        for cut in self.cuts:
            if (place(self.match, cut.axis) == QUERY) == queries:
                expr = self._shifted_along(expr, cut)
        return expr

    def _shifted_along(self, expr: Expr, cut: Cut) -> Expr:
        moved = index(place(self.match, cut.axis))

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            if node is moved:
                return apply("add", torch.int64, node, const(cut.start))
            if node.op == "load" and (dim := self.captured[node.value].get(cut.axis)) is not None:
                args = (*args[:dim], node.args[dim], *args[dim + 1 :])  # the tensor itself starts at the offset
            return rebuild(node, args)

        return transform(expr, visit)


class _AsPartial(torch.autograd.Function):
    """A replica as a sum, of which the first rank has all. DTensor has no public way from the one to the other."""

    @staticmethod
    def forward(ctx: Any, x: Any, placements: tuple) -> Any:
        ctx.placements, mesh = x.placements, x.device_mesh
        idle = any(at for at, how in zip(mesh.get_coordinate(), placements, strict=True) if how.is_partial())
        part = torch.zeros_like(x.to_local()) if idle else x.to_local().clone()
        return type(x).from_local(part, mesh, placements, shape=x.shape, stride=x.stride())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return grad.redistribute(placements=ctx.placements), None


def expendable(match: Match, shadow: Shadow) -> list[fx.Node]:
    """The graph's nodes of a site's spine, but for DTensors that lend their placements, as to `ones_like`."""

    def lends(node: fx.Node) -> bool:
        return any(is_dtensor(example(user)) and reads_only_the_shape(user, node) for user in node.users)

    nodes = (shadow.origin[node] for node in match.spine)
    return [node for node in nodes if not (is_dtensor(example(node)) and lends(node))]


def _stand_in(node: fx.Node) -> fx.Node:
    """A node of no graph in use, whose value is this rank's part of that of `node`."""
    other = fx.Graph().placeholder(node.name)
    other.meta[VALUE] = local(example(node))
    return other


@cache
def _to_local(placements: tuple, summed: frozenset[int]) -> Callable[[Any], torch.Tensor]:
    """Over the mesh dimensions `summed`, the ranks do different work on one replica, so their gradients add up."""
    from torch.distributed.tensor import Partial

    gradient = [Partial() if dim in summed else how for dim, how in enumerate(placements)]

    def to_local(x: Any) -> torch.Tensor:
        return (x if x.placements == placements else x.redistribute(placements=placements)).to_local(
            grad_placements=gradient
        )

    return to_local
