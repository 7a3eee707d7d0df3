"""Puts a kernel in the place of a matched site."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv

from attnfuse.cost_model.contest import MLA, OURS, PACKED, SPARSE
from attnfuse.cost_model.ours import runs_as
from attnfuse.ir import picks
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import KEY
from attnfuse.ir.plan import LINE
from attnfuse.patterns import sites
from attnfuse.patterns.axes import Run, extent, used
from attnfuse.patterns.lists import COUNTS, KEYS, LISTED, Column, Lists
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import Memory, storages
from attnfuse.patterns.nodes import dim_order, example, hint, name, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.packing import Packed
from attnfuse.patterns.paging import Pages
from attnfuse.patterns.parts import Part
from attnfuse.patterns.projections import Projection
from attnfuse.patterns.sides import Factor, Reduction
from attnfuse.rewriter import sharding
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.checks import Checks
from attnfuse.rewriter.choose import Decision, call_of
from attnfuse.rewriter.copies import Copies, keeps_its_result
from attnfuse.rewriter.forms import realigned
from attnfuse.rewriter.lowering import Shadow
from attnfuse.rewriter.sdpa import call_sdpa
from attnfuse.runtime import emit, products  # noqa: F401 (it registers an operator)
from attnfuse.runtime.autograd import operator_of
from attnfuse.runtime.library import ops

aten = torch.ops.aten


class Replacer:
    """Replaces the sites of one graph. They must come in the graph's order."""

    def __init__(self, shadow: Shadow, memory: Memory) -> None:
        self.shadow, self.memory = shadow, memory
        self.graph = shadow.module.graph
        self.add = Builder(self.graph)
        self._versions: dict[fx.Node, int] = {}
        self._spines: list[fx.Node] = []
        self._reached = 0  # the position of the last site's result
        self._copies: Copies  # of the site at hand

    def replace(self, match: Match, decision: Decision, copies: Copies) -> None:
        self._copies = copies
        match = decision.form or replace(match, packed=match.packed if decision.kernel == PACKED else None, paged=None)
        factors: list[Factor | Lists] = [x for x in (match.factor, match.query_factor, match.lists) if x]
        held = [node for node in match.tensors if node not in LISTED]
        sources = [*_operand_nodes(match), *held, *(x for each in factors for x in each.tensors)]
        reductions, early = match.reductions or ((), None)
        for node in (*sources, match.result, *(x.node for x in reductions), *([early] if early else [])):
            self.shadow.real(node)
        lists = [x for node in held if node.target is ops.blocks.default for x in node.all_input_nodes]
        for node in (*sources, *lists):
            version = self.memory.last_write(node, self.memory.position[match.result])
            if self._versions.get(node, version) != version:
                self.add.forget()
            self._versions[node] = version
        old = self.shadow.real(match.result)
        shards, spine = decision.shards, sharding.expendable(match, self.shadow)
        spared = match.absorption.spared if match.absorption else ()
        place = self.shadow.real(early or match.result)
        if self.memory.position[early or match.result] < self._reached:  # what earlier sites have added comes too late
            self.add.forget()
        self._reached = self.memory.position[match.result]
        with self.add.before(old), self.graph.inserting_before(place):
            if shards:
                match, decision = shards.enter(decision, self.add, self.shadow, partial(self._source, match=match))
            operands, more = (
                (self._buffer(match, match.packed), []) if match.packed else self._operands(match, decision)
            )
            lined = realigned(match) if decision.kernel in OURS and not decision.plain else {}
            tensors = [*(self._captured(match, at, lined.get(at)) for at in range(len(match.tensors))), *more]
            operands, tensors = fx.map_arg((operands, tensors), self._saved)
            fx.map_arg(operands, copies.note)
            call = partial(call_sdpa, self.add) if decision.kernel == "sdpa" else self._operator
            out = call(match, decision, operands, list(tensors))
            sides = [self._reduction(match, x, out) for x in reductions]
            with self.graph.inserting_before(old):
                out = self._scrubbed(match, out) if match.scrubs else out
                out = self._plus(match, match.addend, out) if match.addend else out
                out = self._times(match, match.factor, out) if match.factor else out
                new = self._as_source(match, decision, out)
                new = copies.result(self.add, new, _is_saved(new))
                new = shards.leave(new, self.add, self.shadow) if shards else new
        self._spines += [*spine, *map(self.shadow.carrier, sorted(spared))]
        self.shadow.replace(old, new)
        for reduction, side in zip(reductions, sides, strict=True):
            self.shadow.replace(self.shadow.real(reduction.node), side)

    def _times(self, match: Match, factor: Factor, out: fx.Node) -> fx.Node:
        device, dtypes = example(out).device, {load.value: load.dtype for load in factor.expr.find("load")}
        read = {at: self.add.on(device, self._source(factor.tensors[at], match), dtype) for at, dtype in dtypes.items()}
        evaluate = Evaluator(match.shape, fx.map_arg(read, self._saved), factor.sizes, device, self.add)
        return self.add(aten.mul.Tensor, out, evaluate(factor.expr))

    def _reduction(self, match: Match, reduction: Reduction, out: fx.Node) -> fx.Node:
        """Adds the nodes that give a log-sum-exp or a largest logit. `out` is the first result of the operator."""
        add, dims, wanted = self.add, reduction.dims, example(reduction.node)
        node = add(getitem, out.args[0], 1 + reduction.largest)
        node = add(aten.detach.default, node) if reduction.largest or reduction.detached else node
        rows = [*((axis,) for axis in match.roles.batch), match.roles.query]
        node = self.add.arranged(node, rows, dims, [True] * len(dims))
        if further := [dim for dim in reduction.over if dims[dim]]:
            node = add(aten.amax.default if reduction.largest else aten.logsumexp.default, node, further)
        node = add(aten.to.dtype, add(aten.reshape.default, node, list(shape(reduction.node))), wanted.dtype)
        return add.laid_out(add.unshared(aten.alias.default, node), wanted, anew=True)

    def _scrubbed(self, match: Match, out: fx.Node) -> fx.Node:
        """Replaces the result's NaN with zeros, as weights of 0 would give, except in the channels where v is not
        finite.
        """
        add, dims = self.add, [*((axis,) for axis in match.roles.batch), match.roles.key, match.roles.value_channel]
        v = self._read(match, match.v, dims, [False] * len(dims))
        finite = add(aten.lt.Scalar, add(aten.abs.default, v), math.inf)  # torch-mlir cannot lower `isfinite`
        finite = add(aten.all.dim, finite, -2, True)
        return add(aten.masked_fill.Scalar, out, add(aten.logical_and.default, add(aten.isnan.default, out), finite), 0)

    def _plus(self, match: Match, addend: Operand, out: fx.Node) -> fx.Node:
        dims = [*((axis,) for axis in match.roles.batch), match.roles.query, match.roles.value_channel]
        return self.add(aten.add.Tensor, out, self._read(match, addend, dims, [False] * len(dims)))

    def clean_up(self, checks: Checks | None, spine: Iterable[fx.Node] = ()) -> None:
        """Removes what the replaced sites no longer need, and the `spine` of anything else that was replaced."""
        self._spines += spine
        if checks:
            spent = set(self._spines)
            checks.keep(lambda node: node in spent or self.shadow.is_removable(node), self.add)
        self._remove_dead()
        for node in self._spines:  # some are still asked for their shape
            users = [user for user in node.users if sites.reads_only_the_shape(user, node)]
            if users and isinstance(value := example(node), torch.Tensor):
                self.add.forget()
                with self.add.before(node):
                    point = self.add(aten.empty.memory_format, [], dtype=value.dtype, device=value.device)
                    stand_in = self.add(aten.expand.default, point, list(shape(node)))
                for user in users:
                    user.replace_input_with(node, stand_in)
        self._remove_dead()

    def _remove_dead(self) -> None:
        spine = set(self._spines)
        for node in list(self.graph.nodes):  # these checks name the strides of a tensor that is going
            if node.target is aten._assert_tensor_metadata.default and node.args[0] in spine:
                self.graph.erase_node(node)
        memory = Memory(self.graph)
        live = memory.live(lambda node: node in spine or self.shadow.is_removable(node))  # its dropout goes too
        for node in reversed(memory.nodes):
            if node not in live:
                self.graph.erase_node(node)

    def _source(self, node: fx.Node, match: Match) -> fx.Node:
        real = self.shadow.real(node)
        if real.target is ops.blocks.default:  # so that the layers share one, and its summary
            return self.add(real.target, *real.args)
        # Under no_grad, or behind a detach that was looked through.
        detach = not match.differentiable and getattr(example(real), "requires_grad", False)
        return self.add(aten.detach.default, real) if detach else real

    def _saved(self, node: fx.Node) -> fx.Node:
        return self._copies.operand(self.add, node)

    def _buffer(self, match: Match, cut: Packed) -> list[Any]:
        """Returns the buffer and the places of `packed_qkv`.

        The places assume a layout, which `contiguous` makes sure of.
        """
        buffer = self.add(aten.permute.default, self._source(cut.buffer, match), list(cut.order))
        places = [n for place in cut.places for n in (place.offset, *place.sizes, *place.strides)]
        return [[self.add(aten.contiguous.default, buffer)], places]

    def _cut(self, node: fx.Node, parts: Sequence[Part]) -> fx.Node:
        """A view with one dimension for each part."""
        node = self.add(aten.reshape.default, node, [part.size for part in parts])
        for dim, part in enumerate(parts):
            node = self.add(aten.narrow.default, node, dim, part.start, extent(part.run))
        return node

    def _cache(self, match: Match, pages: Pages, channel: Run) -> fx.Node:
        """A view of a cache as [*batch, pages, slots, channels]."""
        node = self._source(pages.node, match)
        if pages.format not in (None, example(node).dtype):
            node = self.add(aten.view.dtype, node, pages.format)
        node = self._cut(node, pages.parts)
        node = node if pages.format else self.add(aten.to.dtype, node, match.dtype)
        groups = [*((axis,) for axis in match.roles.batch), *pages.axes, channel]
        return self.add.arranged(node, [part.run for part in pages.parts], groups, [False] * len(groups))

    def _read(self, match: Match, x: Operand, groups: Sequence[Run], full: Sequence[bool]) -> fx.Node:
        """Returns an operand in the site's dtype, with one dimension for each of `groups`."""
        node = self._source(x.node, match)
        node = self.add(aten.to.dtype, self._cut(node, x.parts) if x.parts else node, x.dtype)
        return self.add.arranged(self.add(aten.to.dtype, node, match.dtype), x.dims, groups, full)

    def _operands(self, match: Match, decision: Decision) -> tuple[list[fx.Node], list[fx.Node]]:
        """q, k and v, and the tensors that `forms.for_kernel` has added to the captured ones."""
        roles, terms = match.roles, match.terms
        batch = [(axis,) for axis in roles.batch]
        qs, shift = self._queries(match)
        channels = [*(term.channel for term in terms), roles.value_channel][: len(terms) + (not match.attention.latent)]
        if match.paged:
            kv = [self._cache(match, *pair) for pair in zip(match.paged.held, channels, strict=True)]
        else:
            keyed = [not match.apart and any(axis in term.k.axes for term in terms) for axis in roles.batch]
            sources = [*((term.k, keyed) for term in terms), (match.v, [False] * len(batch))]
            kv = [
                self._read(match, x, [*batch, roles.key, channel], [*full, True, True])
                for (x, full), channel in zip(sources, channels, strict=False)
            ]
        if not match.apart and len(terms) > 1:
            qs, kv = [self.add(aten.cat.default, qs, -1)], [self.add(aten.cat.default, kv[:-1], -1), kv[-1]]
        # These read each element many times: a copy beats strided channels.
        if runs_as(str(decision.kernel), match.attention.latent) in (("flash",), ("sdpa",)):
            qs = [self.add.innermost(node, -1) for node in qs]
            kv = kv if match.paged else [self.add.innermost(node, -1) for node in kv]
        if match.wide:
            kv[-1] = self.add(aten.to.dtype, kv[-1], torch.float32)
        second = [qs[1], kv[1]] if match.attention.second else []
        return [qs[0], kv[0], kv[0 if match.attention.latent else -1]], [*shift, *second]

    def _queries(self, match: Match) -> tuple[list[fx.Node], list[fx.Node]]:
        """The q of each term, and what an absorbed bias of k adds to each row's scores."""
        rows = [*((axis,) for axis in match.roles.batch), match.roles.query]
        full, qs, shift = [True] * (len(rows) + 1), [], []
        for term in match.terms:
            side = match.absorption.k if match.absorption and term is match.terms[0] else None
            dims = [*rows, side.channel if side else term.channel]
            q = self._scaled(self._read(match, term.q, dims, full), term.weight)
            if match.query_factor:
                q = self._times(match, match.query_factor, self.add(aten.to.dtype, self._saved(q), torch.float32))
                q = self.add(aten.to.dtype, q, match.dtype)
            if side and side.biases:
                wide = torch.promote_types(match.dtype, torch.float32)
                factors = self.add(aten.to.dtype, q, wide), self._bias(match, side, dims)
                each = self.add(aten.mul.Tensor, *map(self._saved, factors))
                shift.append(self._scaled(self.add(aten.sum.dim_IntList, each, [-1]), side.scale))
            qs.append(self._scaled(self._project(match, q, dims, side.weight, term.channel), side.scale) if side else q)
        return qs, shift

    def _scaled(self, node: fx.Node, factor: float) -> fx.Node:
        return node if factor == 1 else self.add(aten.mul.Tensor, node, factor)

    def _project(
        self, match: Match, node: fx.Node, dims: Sequence[Run], weight: Operand, channel: Run, last: bool = False
    ) -> fx.Node:
        """Maps the last of `dims` to `channel`, by one product for each head with a view of its weights."""
        heads = tuple(axis for axis in used(dims[:-1]) if axis in weight.axes)
        rows = tuple(axis for axis in used(dims[:-1]) if axis not in heads)
        vectors = self.add.arranged(node, dims, [heads, rows, dims[-1]], [True] * 3)
        rows_first = last and heads and rows and not match.differentiable
        product = ops.rows_first_bmm.default if rows_first else aten.bmm.default
        matrices = self._read(match, weight, [heads, dims[-1], channel], [True] * 3)
        out = self.add(product, self._saved(vectors), self._saved(matrices))
        return self.add.arranged(out, [heads, rows, channel], [*dims[:-1], channel], [True] * len(dims))

    def _bias(self, match: Match, side: Projection, dims: Sequence[Run]) -> fx.Node:
        terms = (self._read(match, bias, dims, [False] * len(dims)) for bias in side.biases)
        return reduce(partial(self.add, aten.add.Tensor), terms)

    def _listed(self, match: Match, lists: Lists, kind: Any) -> fx.Node:
        """Returns the queries' lists of keys as [*batch, 1, slots], or their `COUNTS`.

        Layers with the same picks share them.
        """
        add, device = self.add, example(match.result).device
        rows = [size if axis in lists.axes else 1 for axis, size in enumerate(match.shape[:-1])]
        loads = {x.value: x.dtype for column in (*lists.columns, lists.picks) for x in column.keys.find("load")}
        tensors = {at: add.on(device, self._source(lists.tensors[at], match), dtype) for at, dtype in loads.items()}

        def written(column: Column) -> fx.Node:
            evaluate = Evaluator((*match.shape[:-1], column.length), tensors, lists.sizes, device, add)
            return add(aten.expand.default, evaluate(column.keys), [*rows, column.length])

        if kind not in (KEYS, COUNTS):
            return picks.in_order(written(lists.picks), add)
        keys = add(aten.cat.default, list(map(written, lists.columns)), -1)
        return picks.listed(keys, lists.end, match.shape[-1], True, add)[kind == COUNTS]

    def _captured(self, match: Match, at: int, lined: int | None) -> fx.Node:
        if match.lists and match.tensors[at] in LISTED:
            return self._listed(match, match.lists, match.tensors[at])
        node, device = self._source(match.tensors[at], match), example(match.result).device
        loads = [load for expr in match.attention.expressions() for load in expr.find("load") if load.value == at]
        if getattr(example(node), "device", None) != device:
            return self.add.on(device, node, loads[0].dtype)
        if lined is not None:  # a compiler drops the padding where a symbolic length turns out to need none
            length = shape(node)[lined]
            idle = length.free_symbols and hint(example(node).shape[lined]) % LINE == 0
            return self.add.in_lines(self._saved(node) if idle else node, lined)
        for dim, size in enumerate(shape(node) if self._copies.writer(node) else ()):
            # Of a buffer for the longest sequence, only the lines that are read need be copied.
            if len(places := {load.args[dim] for load in loads}) == 1 and (place := places.pop()).op == "index":
                read = match.shape[place.value]
                if size != read:
                    read = LINE * FloorDiv(read + LINE - 1, LINE) if size % LINE == 0 and place.value == KEY else read
                    node = self.add(aten.narrow.default, node, dim, 0, read)
        return node

    def _operator(self, match: Match, decision: Decision, operands: Sequence[Any], tensors: list[fx.Node]) -> fx.Node:
        call, add = call_of(match, decision), self.add
        operands, sizes = (operands[0], [*match.sizes, *operands[1]]) if match.packed else (operands, list(match.sizes))
        if decision.choice.offer and not (decision.plain or decision.alone):
            call = emit.planned(call, call.pins.kernel, decision.choice.offer)
        summaries = emit.summaries(call, tensors, match.sizes, match.shape, example(match.result).device, add)
        seed = [add.unshared(ops.seed.default, operands[0])] if match.attention.dropout else []
        seed = [decision.shards.seed(x, add, self.shadow) for x in seed] if decision.shards else seed
        operator = ops.attention.default if decision.plain else operator_of(call)
        return add(getitem, add.unshared(operator, [*operands, *tensors, *seed, *summaries], sizes, call.text), 0)

    def _as_source(self, match: Match, decision: Decision, out: fx.Node) -> fx.Node:
        """The kernel's result with the shape, dtype and strides of the node that it replaces."""
        roles, wanted = match.roles, example(match.result)
        dims = [*((axis,) for axis in roles.batch), roles.query, roles.value_channel]
        if match.absorption:
            side = match.absorption.v
            out = self._project(
                match, out, dims, side.weight, side.channel, decision.kernel in (MLA, SPARSE) and not decision.plain
            )
            dims = [*dims[:-1], side.channel]
            out = self.add(aten.add.Tensor, out, self._bias(match, side, dims)) if side.biases else out
            out = self._scaled(out, side.scale)
        order = dim_order(wanted)
        out = self.add(aten.to.dtype, out, wanted.dtype)
        out = self.add.arranged(out, dims, [match.result_dims[dim] for dim in order], [True] * wanted.ndim)
        if not example(out).is_contiguous():
            out = self.add(aten.contiguous.default, out)
        return self.add(aten.permute.default, out, [order.index(dim) for dim in range(wanted.ndim)])


def _is_saved(node: fx.Node) -> bool:
    """Whether a node is a view of the result of an operator whose backward reads that."""
    while shared := [source for source in node.all_input_nodes if storages(source) & storages(node)]:
        node = shared[0]
    return keeps_its_result(node) or name(node) == "scaled_dot_product_attention"


def _operand_nodes(match: Match) -> list[fx.Node]:
    if match.packed:
        return [match.packed.buffer]
    held = match.paged.held if match.paged else (match.v, *(term.k for term in match.terms))
    weights = [x for side in match.absorption[:2] for x in (side.weight, *side.biases)] if match.absorption else []
    return [*(x.node for x in held), *(x.node for x in weights), *(term.q.node for term in match.terms)]
