"""Sites on DTensors. They are matched on global shapes; each rank then attends to its own batches and heads.

The result's placements say how the work is split. A site is taken only if every rank already holds all that its part
reads, so the forward pass needs no communication. Nothing here imports torch.distributed before it has met a DTensor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import Expr, const, index, transform
from attnfuse.patterns.axes import Axis, Run, leaves
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import is_dtensor, local
from attnfuse.patterns.nodes import VALUE, Stop, example, shape, symbolic
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.sites import reads_only_the_shape
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.lowering import Shadow

_CONTEXT_PARALLEL = "it runs under context parallelism, where only PyTorch's own SDPA sees the other ranks' keys"
_ADVICE = "shard q, k and v alike, by batch or by heads"


class Cut(NamedTuple):
    """A batch axis that is shared out among ranks."""

    axis: Axis
    mesh_dims: tuple[int, ...]
    parts: int
    part: int  # this rank's


Along = dict[Axis, int]  # for a tensor, the dimension whose equal parts belong to the parts of each axis


@dataclass(frozen=True)
class Shards:
    """A site, and how it is split."""

    match: Match
    cuts: tuple[Cut, ...]
    captured: tuple[Along, ...]

    def priced(self) -> Match:
        """The site at local sizes. It is the same on every rank, so that all of them choose alike."""
        anchor = fx.Graph().node_copy(self.match.anchor, _stand_in)
        return replace(self._shrunk(lambda node, _: node), anchor=anchor)

    def enter(
        self, decision: Decision, add: Builder, shadow: Shadow, source: Callable[[fx.Node], fx.Node]
    ) -> tuple[Match, Decision]:
        """This rank's part, as a site on plain tensors. `source` gives the graph's node for a shadow node."""
        match = self._shrunk(lambda node, along: shadow.adopt(self._own_part(source(node), along, add)))
        if decision.sdpa is not None and decision.sdpa.bias is not None:
            decision = replace(decision, sdpa=replace(decision.sdpa, bias=self._shifted(decision.sdpa.bias)))
        return replace(match, attention=match.attention.map(self._shifted)), decision

    def leave(self, out: fx.Node, add: Builder, shadow: Shadow) -> fx.Node:
        """The DTensor whose local part is `out`."""
        from torch.distributed.tensor import DTensor

        match, wanted = self.match, example(self.match.result)
        placements, strides = wanted.placements, list(map(symbolic, wanted.stride()))
        # The mesh is taken from a tensor, as it is an input of the compiled graph.
        like = next(node for node in _sources(match) if is_dtensor(example(node)))

        def from_local(x: torch.Tensor, like: DTensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
            return DTensor.from_local(x, like.device_mesh, placements, shape=torch.Size(sizes), stride=tuple(strides))

        return add.unshared(from_local, out, shadow.real(like), list(shape(match.result)), strides)

    def _shrunk(self, tensor: Callable[[fx.Node, Along], fx.Node]) -> Match:
        match, smaller = self.match, {cut.axis: Axis(cut.axis.size // cut.parts) for cut in self.cuts}

        def run(axes: Run) -> Run:
            return tuple(smaller.get(axis, axis) for axis in leaves(axes))

        def operand(x: Operand) -> Operand:
            return x._replace(node=tensor(x.node, _outermost(x.dims)), dims=tuple(map(run, x.dims)))

        return replace(
            match,
            result=_stand_in(match.result),
            result_dims=tuple(map(run, match.result_dims)),
            roles=match.roles._replace(batch=run(match.roles.batch)),
            terms=tuple(replace(term, q=operand(term.q), k=operand(term.k)) for term in match.terms),
            v=operand(match.v),
            tensors=tuple(map(tensor, match.tensors, self.captured)),
            packed=None,
            paged=None,
            mla=None,
        )

    def _own_part(self, node: fx.Node, along: Along, add: Builder) -> fx.Node:
        value = example(node)
        whole = [cut for cut in self.cuts if cut.mesh_dims[0] not in _sharded(value)]
        if is_dtensor(value):
            node = add(_to_local(value.placements, frozenset(dim for cut in whole for dim in cut.mesh_dims)), node)
        for cut in (cut for cut in whole if cut.axis in along):
            size = shape(node)[along[cut.axis]] / cut.parts
            node = add(torch.ops.aten.narrow.default, node, along[cut.axis], size * cut.part, size)
        return node

    def _shifted(self, expr: Expr) -> Expr:
        """An expression of global indices, in terms of local ones."""
        for cut in self.cuts:
            expr = self._shifted_along(expr, cut)
        return expr

    def _shifted_along(self, expr: Expr, cut: Cut) -> Expr:
        moved, offset = index(self.match.roles.batch.index(cut.axis)), int(cut.axis.size) // cut.parts * cut.part

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            if node is moved:
                return apply("add", torch.int64, node, const(offset))
            if node.op == "load" and (dim := self.captured[node.value].get(cut.axis)) is not None:
                args = (*args[:dim], node.args[dim], *args[dim + 1 :])  # the tensor itself starts at the offset
            return rebuild(node, args)

        return transform(expr, visit)


def sdpa_is_replaced() -> bool:
    """One form of context parallelism replaces the function, which also reaches inside nn.MultiheadAttention."""
    owner = getattr(torch.nn.functional.scaled_dot_product_attention, "__module__", None) or ""
    return owner.startswith("torch.distributed")


def split(match: Match) -> Shards | None:
    """None for a site on plain tensors. Raises `Stop` for one that must be left alone."""
    if sdpa_is_replaced():
        raise Stop(_CONTEXT_PARALLEL)
    operands = [*(pair for term in match.terms for pair in (("q", term.q), ("k", term.k))), ("v", match.v)]
    meshes = {value.device_mesh for value in map(example, _sources(match)) if is_dtensor(value)}
    result = example(match.result)
    if not meshes and not is_dtensor(result):
        return None
    if not is_dtensor(result) or meshes != {result.device_mesh}:
        raise Stop("its tensors lie on different device meshes")
    for label, x in operands:
        _sharded_axes(match, label, x.node, x.dims)
    if match.factor or match.reductions:
        raise Stop("on DTensors, no factor of the weights, log-sum-exp or largest logit is taken over")
    if match.attention.dropout:
        raise Stop("its dropout draws from DTensor's generator; call to_local() on q, k and v to have it fused")
    cuts = _cuts(match)
    for label, x in operands:
        along = _outermost(x.dims)
        if any(cut.axis in x.axes and cut.axis not in along for cut in cuts):
            raise Stop(f"{label} folds the sharded axis into another; keep batch and heads in dimensions of their own")
        _check_held(match, label, x.node, along, cuts)
    captured = tuple(_aligned(match, at, cuts) for at in range(len(match.tensors)))
    for node, along in zip(match.tensors, captured, strict=True):
        _check_held(match, "its mask or bias", node, along, cuts)
    return Shards(match, cuts, captured)


def expendable(match: Match, shadow: Shadow) -> list[fx.Node]:
    """The graph's nodes of a site's spine, but for DTensors that lend their placements, as to `ones_like`."""

    def lends(node: fx.Node) -> bool:
        return any(is_dtensor(example(user)) and reads_only_the_shape(user, node) for user in node.users)

    nodes = (shadow.origin[node] for node in match.spine)
    return [node for node in nodes if not (is_dtensor(example(node)) and lends(node))]


def _sources(match: Match) -> list[fx.Node]:
    return [*(side.node for term in match.terms for side in (term.q, term.k)), match.v.node, *match.tensors]


def _sharded(value: Any) -> dict[int, Any]:
    """The placements other than Replicate, by mesh dimension. Over one rank, all are as good as that."""
    placements = enumerate(value.placements if is_dtensor(value) else ())
    return {dim: how for dim, how in placements if not how.is_replicate() and value.device_mesh.size(dim) > 1}


def _sharded_dims(label: str, node: fx.Node) -> dict[int, int]:
    """The dimension of a tensor that each mesh dimension shards."""
    from torch.distributed.tensor import Shard

    placements = _sharded(example(node))
    for how in placements.values():
        if type(how) is not Shard:
            raise Stop(f"{label} is placed as {how!r}; redistribute it to Shard or Replicate")
    return {mesh_dim: how.dim % example(node).ndim for mesh_dim, how in placements.items()}


def _sharded_axes(match: Match, label: str, node: fx.Node, dims: Sequence[Run]) -> dict[int, Axis]:
    found = {}
    for mesh_dim, dim in _sharded_dims(label, node).items():
        if not (run := leaves(dims[dim])):
            raise Stop(f"{label} is sharded along a dimension of size 1; replicate it")
        if run[0] in leaves((*match.roles.query, *match.roles.key)):
            raise Stop(f"{label} is sharded along the sequence, as under context parallelism; to fuse it, {_ADVICE}")
        if run[0] not in match.roles.batch:
            raise Stop(f"{label} is sharded along its channels; {_ADVICE}")
        found[mesh_dim] = run[0]
    return found


def _cuts(match: Match) -> tuple[Cut, ...]:
    mesh, axes = example(match.result).device_mesh, _sharded_axes(match, "its result", match.result, match.result_dims)
    if (coordinate := mesh.get_coordinate()) is None:
        raise Stop("this rank is no part of its device mesh")
    cuts = []
    for axis in dict.fromkeys(axes.values()):
        mesh_dims = tuple(dim for dim in axes if axes[dim] is axis)
        count, part = math.prod(map(mesh.size, mesh_dims)), 0
        if not axis.size.is_Integer:
            raise Stop("the size of its sharded dimension is dynamic; fix it with torch._dynamo.mark_static")
        if axis.size % count:
            raise Stop(f"its {axis.size} batches or heads do not divide evenly among {count} ranks")
        for dim in mesh_dims:
            part = part * mesh.size(dim) + coordinate[dim]
        cuts.append(Cut(axis, mesh_dims, count, part))
    return tuple(cuts)


def _check_held(match: Match, label: str, node: fx.Node, along: Along, cuts: Sequence[Cut]) -> None:
    """Every rank must hold what it reads of a tensor, and have a way to hand back its part of the gradient."""
    value, dims = example(node), _sharded_dims(label, node)
    for cut in cuts:
        if cut.axis in along and all(dims.get(mesh_dim) == along[cut.axis] for mesh_dim in cut.mesh_dims):
            dims = {mesh_dim: dim for mesh_dim, dim in dims.items() if mesh_dim not in cut.mesh_dims}
    if dims:
        raise Stop(f"{label} is not sharded like the result, so ranks would have to exchange it; {_ADVICE}")
    if match.differentiable and not is_dtensor(value) and getattr(value, "requires_grad", False):
        raise Stop(f"{label} is a plain tensor that needs a gradient from every rank; make it a DTensor")


def _outermost(dims: Sequence[Run]) -> Along:
    return {leaves(run)[0]: dim for dim, run in enumerate(dims) if run}


def _aligned(match: Match, at: int, cuts: Sequence[Cut]) -> Along:
    """The dimensions of a captured tensor that every load indexes with a cut axis outermost."""
    loads = [load for expr in match.attention.expressions() for load in expr.find("load") if load.value == at]
    sizes = shape(match.tensors[at]) if isinstance(example(match.tensors[at]), torch.Tensor) else ()
    along = {}
    for cut in cuts:
        place = match.roles.batch.index(cut.axis)
        for dim, size in enumerate(sizes):
            if all(_steps(load.args[dim]).get(place, 0) * cut.axis.size == size for load in loads):
                along[cut.axis] = dim
    return along


def _steps(position: Expr) -> dict[int, int]:
    """The factor of each index, if `position` is a sum of positive multiples of different indices; else nothing."""
    if position.op == "index":
        return {position.value: 1}
    if position.op == "mul" and position.args[1].is_const and position.args[1].value > 0:
        return {axis: step * position.args[1].value for axis, step in _steps(position.args[0]).items()}
    if position.op == "add":
        a, b = map(_steps, position.args)
        return a | b if a and b and a.keys().isdisjoint(b) else {}
    return {}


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
        return x.to_local(grad_placements=gradient)

    return to_local
