"""Prices a matched indexer, and puts the operator `indexer` in its place."""

from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import fx

from attnfuse.cost_model import indexer as prices
from attnfuse.cost_model import profiles
from attnfuse.cost_model.choose import Choice
from attnfuse.cost_model.contest import INDEXER, LEAVE, SPARSE, Contest
from attnfuse.ir.indexer import WIDEST_HEAD
from attnfuse.patterns.axes import fresh
from attnfuse.patterns.indexers import Indexing, extents
from attnfuse.patterns.nodes import Hints, arguments, example, measure, symbolic
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Decision, device_for, no_kernels, reason_for, why_no_triton
from attnfuse.rewriter.lowering import Shadow
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.runtime import indexer  # noqa: F401 (it registers the operator)
from attnfuse.runtime.library import ops

aten = torch.ops.aten


def choose(found: Indexing, options: Options, hints: Hints, context: Context) -> Decision:
    where = example(found.term.q.node).device
    if options.kernel == "reference":
        return Decision("reference", "it is an indexer; asked for by kernel='reference'")
    if options.kernel == "sdpa":
        return Decision(None, "it is an indexer, which kernel='sdpa' leaves alone")
    if (device := device_for(where, options, context)) is None:
        return no_kernels(where)
    sizes = prices.Sizes(*(max(measure(size, hints), 1) for size in extents(found)))
    dtypes = {found.dtype, *(x.dtype for expr in (found.indexer.term, found.indexer.total) for x in expr.walk())}
    asked = options.kernel in ("triton", SPARSE)
    if no_triton := why_no_triton(dtypes, options if asked else Options(), device):
        return Decision(None, f"it is an indexer, and {no_triton}")
    if torch.float64 in (found.dtype, found.indexer.total.dtype) or sizes.channels > WIDEST_HEAD:
        return Decision(None, f"it is an indexer in fp64, or with heads of more than {WIDEST_HEAD}")
    device = device if device.is_gpu else profiles.interpreted()
    costs = {
        LEAVE: prices.source(sizes, found.multiplied.itemsize, device),
        INDEXER: prices.ours(sizes, found.dtype.itemsize, options.deterministic, device),
    }
    allowed = (INDEXER,) if asked or options.deterministic else (LEAVE, INDEXER)
    best = (contest := Contest(costs, allowed, device, context.cuda_graphs)).winner
    reason = "it is an indexer; " + reason_for(best, contest, options if asked else Options(), False)
    return Decision(best if best == INDEXER else None, reason, Choice(best, contest.prices))


def put(found: Indexing, decision: Decision, options: Options, shadow: Shadow, live: set[fx.Node]) -> None:
    """What computed the scores is left in the graph, with no reader."""
    given, roles, term = arguments(found.anchor), found.roles, found.term
    results: dict[Any, fx.Node] = {0: given["self"]}
    if found.in_chunks:
        results = {x.args[1]: x for x in found.anchor.users if x in live}
    real = {node: shadow.real(node) for node in (term.q.node, term.k.node, *found.tensors, *results.values())}
    add, batch, device = Builder(shadow.module.graph), [(axis,) for axis in roles.batch], example(term.q.node).device
    count = symbolic(given["k"]) if found.in_chunks else None
    picks = roles.key if count is None else fresh(count)
    dims = [picks if dim == given["dim"] % len(found.dims) else run for dim, run in enumerate(found.dims)]
    call = replace(found.indexer, in_pytorch=decision.kernel == "reference", deterministic=options.deterministic)
    loads = {x.value: x.dtype for expr in (call.term, call.total) for x in expr.find("load")}

    def detached(node: fx.Node) -> fx.Node:
        return add(aten.detach.default, node) if getattr(example(node), "requires_grad", False) else node

    old = real[next(iter(results.values()))]
    with add.before(shadow.carrier(found.anchor) if found.in_chunks else old, old):
        tensors = []
        for x, rows, whole in ((term.q, roles.query, True), (term.k, roles.key, False)):
            node = add(aten.to.dtype, add(aten.to.dtype, detached(real[x.node]), x.dtype), found.dtype)
            node = add.arranged(node, x.dims, [*batch, rows, term.channel], [whole] * len(batch) + [True, True])
            tensors.append(add.innermost(node, -1))
        tensors += [add.on(device, detached(real[node]), loads[at]) for at, node in enumerate(found.tensors)]
        out = add.unshared(ops.indexer.default, tensors, list(found.sizes), call.text, count)
        held = [*batch[:-1], roles.query, picks]
        new = {at: add.arranged(add(getitem, out, at), held, dims, [True] * len(dims)) for at in results}
        new = {at: add.laid_out(node, example(results[at])) for at, node in new.items()}
    for at, node in results.items():
        shadow.replace(real[node], new[at])
