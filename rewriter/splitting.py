"""Chooses how a site on DTensors is split among the ranks, from nothing that could differ between them.

Under a causal mask, gathering k and v gives the last rank twice the mean work, which the price counts.
"""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv, Mod

from attnfuse.cost_model import exchange
from attnfuse.cost_model.describe import describe
from attnfuse.ir.expr import QUERY, Expr
from attnfuse.patterns.axes import Axis, extent, leaves
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import is_dtensor
from attnfuse.patterns.nodes import Hints, Stop, example, measure, shape, symbolic
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.drafts.sketch import Draft
from attnfuse.rewriter.regimes import Guard
from attnfuse.rewriter.report import source_of
from attnfuse.rewriter.sharding import Along, Cut, Shards, operands, outermost, place, sources
from attnfuse.runtime.modes import sdpa_is_replaced

_RING = (
    "it runs under context parallelism, in PyTorch's ring; "
    'activate_flash_attention_impl("attnfuse") runs that on our kernels'
)
_ONE_SHARD = "it is written by hand, so under context parallelism it sees only this rank's keys; call SDPA"
_ANY_LENGTH = sympy.Integer(8192)
Way = tuple[Axis | None, ...]  # what each dimension of the mesh cuts


def _rings() -> bool:
    """Whether SDPA on DTensors is PyTorch's ring, which takes the tokens to be dealt out in its own order."""
    handlers = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._scaled_dot_product_flash_attention.default in handlers


@dataclass
class Splitter:
    """For the sites of one graph. Without a `guard`, that is not Dynamo's, or is in step already."""

    graph: fx.Graph
    hints: Hints
    guard: Guard | None
    warn: Callable[[str], None]

    def split(self, match: Match) -> Shards | None:
        """None for a site on plain tensors. Raises `Stop` for one that must be left alone."""
        if self.guard and is_dtensor(example(match.result)):
            _keep_in_step(self.graph, self.hints, self.guard)
            self.guard = None
        if sdpa_is_replaced() and not match.is_flex:
            if not match.is_sdpa:
                self.warn(f"attnfuse: about the attention at {source_of(match.anchor)}: {_ONE_SHARD}")
            raise Stop(_RING if match.is_sdpa else _ONE_SHARD)
        return _split(match, self.hints)


def objection(shards: Shards | None, draft: Draft | None, choose: Callable[[Match], Decision]) -> str:
    """Why no rank may fuse the site, if there is a reason: all must make the same collectives."""
    if not (shards and shards.binds):
        return ""
    if draft:
        return "it is made of several parts, and ranks would have to exchange them"
    return next((each.reason for each in (choose(end.priced()) for end in shards.ends()) if not each.kernel), "")


def reviewed(decision: Decision, shards: Shards | None) -> Decision:
    """The decision for a site, given that for this rank's part of it."""
    if shards and shards.match.attention.dropout and decision.kernel == "sdpa":
        decision = Decision(None, "on DTensors, SDPA's dropout would not follow the placements")
    if shards and shards.remark and decision.kernel:
        decision = replace(decision, reason=f"{decision.reason}; {shards.remark}")
    return replace(decision, shards=shards)


def _split(match: Match, hints: Hints) -> Shards | None:
    meshes = {value.device_mesh for value in map(example, sources(match)) if is_dtensor(value)}
    result = example(match.result)
    if not meshes and not is_dtensor(result):
        return None
    if not is_dtensor(result) or meshes != {result.device_mesh}:
        raise Stop("its tensors lie on different device meshes")
    if result.device_mesh.get_coordinate() is None:
        raise Stop("this rank is no part of its device mesh")
    if match.factor or match.reductions:
        raise Stop("on DTensors, no factor of the weights, log-sum-exp or largest logit is taken over")
    labelled = [(label, x.node) for label, x in operands(match)] + [("its mask or bias", x) for x in match.tensors]
    # DTensor makes a sum of the result where the ranks do not divide the heads. For few queries, that moves less.
    queries = example(match.terms[0].q.node)
    summed = _sharded(queries) if is_dtensor(queries) and match.shape[-2] == match.shape[-1] else {}
    for label, node in (*labelled, ("its result", match.result)):
        _check_placed(label, example(node), summed if node is match.result else None)
        if match.differentiable and not is_dtensor(example(node)) and getattr(example(node), "requires_grad", False):
            raise Stop(f"{label} is a plain tensor that needs a gradient from every rank; make it a DTensor")

    hints = dict.fromkeys(hints, _ANY_LENGTH)  # ranks may trace a graph anew at different calls
    dims = _sharded(result)
    own = tuple(leaves(match.result_dims[dims[at]])[:1] if at in dims else () for at in range(result.device_mesh.ndim))
    with suppress(Stop):
        if not any(_moves(shards := _shards(match, tuple(next(iter(x), None) for x in own)), hints)):
            return shards
    if match.is_sdpa and _rings():
        raise Stop(_RING)
    return _cheapest(match, hints)


def _keep_in_step(graph: fx.Graph, hints: Hints, guard: Guard) -> None:
    """Has all ranks take this graph at the same calls, since another may have other collectives.

    Dynamo guards only on a rank's own sizes, and sets 0 and 1 apart. They differ where a length does not divide.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GetItemSource

    for node in (node for node in graph.find_nodes(op="placeholder") if is_dtensor(example(node))):
        for mesh_dim, dim in _sharded(value := example(node)).items():
            length, ranks = symbolic(value.shape[dim]), value.device_mesh.size(mesh_dim)
            if length.is_Integer and (source := getattr(node, "_dynamo_source", None)):
                install_guard(GetItemSource(AttrSource(source, "shape"), dim).make_guard(GuardBuilder.EQUALS_MATCH))
            last = length - (ranks - 1) * FloorDiv(length + ranks - 1, ranks)
            for test in sympy.Eq(Mod(length, ranks), 0), last > 1, last > 0:
                if test.free_symbols and test.free_symbols <= hints.keys():
                    guard(test if test.xreplace(hints) else ~test)


def _check_placed(label: str, value: Any, summed: Collection[int] | None) -> None:
    """Only the result has mesh dimensions over which it may be `summed`."""
    from torch.distributed.tensor import Partial, Shard

    for dim, how in enumerate(value.placements if is_dtensor(value) else ()):
        if type(how) is Partial and how == Partial() and dim in (summed or ()):
            continue
        if value.device_mesh.size(dim) > 1 and not how.is_replicate() and type(how) is not Shard:
            advice = "replicate k and v" if summed is not None else "redistribute it to Shard or Replicate"
            raise Stop(f"{label} is placed as {how!r}; {advice}")


def _sharded(value: Any) -> dict[int, int]:
    """The dimension of a tensor that each mesh dimension of more than one rank shards."""
    placements = enumerate(value.placements)
    return {dim: how.dim % value.ndim for dim, how in placements if how.is_shard() and value.device_mesh.size(dim) > 1}


def _cheapest(match: Match, hints: Hints) -> Shards:
    """Every mesh dimension that shards an operand cuts the work, so that memory stays in proportion."""
    mesh, axes = example(match.result).device_mesh, (*match.roles.batch, *leaves(match.roles.query))
    values = (example(x.node) for _, x in operands(match))
    busy = {dim for value in filter(is_dtensor, values) for dim in _sharded(value)}
    options = [axes if dim in busy else (None, *axes) if mesh.size(dim) > 1 else (None,) for dim in range(mesh.ndim)]
    found = []
    for way in product(*options):
        with suppress(Stop):
            found.append(_shards(match, way))
    if not found:
        raise Stop(
            "its batches and its heads of k and v do not divide among the ranks, and its queries are too few or their "
            "count is dynamic; torch._dynamo.mark_static fixes that"
        )
    best = min(found, key=lambda shards: _price(shards, hints))
    keyed = {axis for term in match.terms for axis in term.k.axes}
    gathers = any(cut.axis not in keyed for cut in best.cuts)
    remark = "each rank gathers k and v for its queries" if gathers else "the ranks exchange whole heads or batches"
    return replace(best, remark=remark if best.cuts else "each rank gathers all that it reads")


def _shards(match: Match, way: Way) -> Shards:
    mesh, cuts = example(match.result).device_mesh, []
    held = [(x.axes, x.dims) for _, x in operands(match)] + [((*filter(None, way),), match.result_dims)]
    for axis in dict.fromkeys(filter(None, way)):
        mesh_dims, part = tuple(dim for dim, each in enumerate(way) if each is axis), 0
        for dim in mesh_dims:
            part = part * mesh.size(dim) + mesh.get_coordinate()[dim]
        if not (axis.size.is_Integer and (axis in match.roles.batch or leaves(match.roles.query) == (axis,))):
            raise Stop("it cannot be cut there")
        if any(axis in axes and axis not in outermost(dims) for axes, dims in held):
            raise Stop("the axis is folded into another")
        cuts.append(cut := Cut(axis, mesh_dims, math.prod(map(mesh.size, mesh_dims)), part))
        alone = all(len(leaves(dims[outermost(dims)[axis]])) == 1 for axes, dims in held if axis in axes)
        uneven = alone and len(mesh_dims) == 1 and place(match, axis) == QUERY
        if axis.size % cut.parts and not (uneven and cut._replace(part=cut.parts - 1).length > 0):
            raise Stop("it does not divide")
    return Shards(match, tuple(cuts), tuple(_aligned(match, at, cuts) for at in range(len(match.tensors))))


def _moves(shards: Shards, hints: Hints) -> list[int]:
    """For each DTensor, the bytes that a rank receives. A reordering of one dimension's shards gathers it first."""
    match, sizes, found = shards.match, shards.mesh.shape, []
    read = [(x.node, outermost(x.dims)) for _, x in operands(match)]
    for node, along in (*read, *zip(match.tensors, shards.captured, strict=True), (match.result, None)):
        if not is_dtensor(value := example(node)):
            continue
        along = outermost(match.result_dims) if along is None else along
        ours = {dim: along[cut.axis] for cut in shards.cuts if cut.axis in along for dim in cut.mesh_dims}
        before, after = (ours, _sharded(value)) if node is match.result else (_sharded(value), ours)
        changed = [dim for dim in before if before[dim] != after.get(dim)]
        nested = [dim for dim in after if any(at < dim and after.get(at) == after[dim] for at in changed)]
        whole = value.element_size() * math.prod(measure(size, hints) for size in shape(node))
        held = whole // math.prod(sizes[dim] for dim in after if dim not in nested)
        found.append(max(held - held // math.prod(sizes[dim] for dim in changed), 1) if changed else 0)
    return found


def _price(shards: Shards, hints: Hints) -> float:
    """That of the first rank or of the last, whichever has more to do."""
    moves, prices = _moves(shards, hints), []
    for match in (end.priced() for end in shards.ends()):
        channels = sum(extent(term.channel) for term in match.terms), extent(match.roles.value_channel)
        scores, (d, dv), sizes = ([measure(n, hints) for n in each] for each in (match.shape, channels, match.sizes))
        share = describe(match.attention, scores, match.group, (d, dv), match.dtype.itemsize, sizes)
        prices.append(exchange.price(share, sum(moves), sum(map(bool, moves)), match.differentiable))
    return max(prices)


def _aligned(match: Match, at: int, cuts: Sequence[Cut]) -> Along:
    """The dimensions of a captured tensor that every load indexes with a cut axis outermost."""
    loads = [load for expr in match.attention.expressions() for load in expr.find("load") if load.value == at]
    node: fx.Node = match.tensors[at]
    along = {}
    for cut in cuts:
        for dim, size in enumerate(shape(node) if isinstance(example(node), torch.Tensor) else ()):
            steps = (_steps(load.args[dim]).get(place(match, cut.axis), 0) for load in loads)
            if all(step * cut.axis.size == size for step in steps) and (
                size == cut.axis.size or not cut.axis.size % cut.parts
            ):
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
