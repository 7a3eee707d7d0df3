"""Puts a kernel in the place of a matched site."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import sympy
import torch
from torch import fx

from attnfuse.cost_model.ours import KERNELS
from attnfuse.cost_model.setting import Setting
from attnfuse.ir.attention import SUNK
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import KEY, QUERY, Expr, index
from attnfuse.ir.plan import BlockSizes
from attnfuse.ir.sdpa import ABSORBS, SAFE_FILL, Call
from attnfuse.patterns import sites
from attnfuse.patterns.axes import Run, extent, leaves, used
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import Memory
from attnfuse.patterns.nodes import example, hint, shape
from attnfuse.patterns.operands import Operand
from attnfuse.rewriter import sharding, training  # noqa: F401 (it registers the operators)
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Choice
from attnfuse.rewriter.lowering import Shadow
from attnfuse.rewriter.spec import Spec

aten = torch.ops.aten


class Replacer:
    """Replaces the sites of one graph. They must come in the graph's order."""

    def __init__(self, shadow: Shadow, memory: Memory) -> None:
        self.shadow, self.memory = shadow, memory
        self.graph = shadow.module.graph
        self.add = Builder(self.graph)
        self._versions: dict[fx.Node, int] = {}
        self._spines: list[fx.Node] = []

    def replace(self, match: Match, choice: Choice) -> None:
        sources = [match.v.node, *(side.node for term in match.terms for side in (term.q, term.k)), *match.tensors]
        for node in (*sources, match.result):
            self.shadow.real(node)
        for node in sources:
            version = self.memory.last_write(node, self.memory.position[match.result])
            if self._versions.get(node, version) != version:
                self.add.forget()
            self._versions[node] = version
        old = self.shadow.real(match.result)
        shards, spine = sharding.split(match), sharding.expendable(match, self.shadow)
        with self.add.before(old):
            if shards:
                match, choice = shards.enter(choice, self.add, self.shadow, partial(self._source, match=match))
            q, k, v = self._operands(match, choice)
            tensors = [self._captured(match, at) for at in range(len(match.tensors))]
            call = self._sdpa if choice.kernel == "sdpa" else self._operator
            new = self._as_source(match, call(match, choice, q, k, v, tensors))
            new = shards.leave(new, self.add, self.shadow) if shards else new
        self._spines += spine
        self.shadow.replace(old, new)

    def clean_up(self) -> None:
        """Removes what the replaced sites no longer need."""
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
        # Under no_grad, or behind a detach that was looked through.
        detach = not match.differentiable and getattr(example(real), "requires_grad", False)
        return self.add(aten.detach.default, real) if detach else real

    def _arrange(self, node: fx.Node, dims: Sequence[Run], groups: Sequence[Run], full: Sequence[bool]) -> fx.Node:
        """A tensor with the axes `dims`, viewed with one dimension for each of `groups`.

        A group that the tensor lacks gets size 1, unless it must be `full`.
        """
        held, wanted = used(dims), [leaves(group) for group in groups]
        flat = [axis for group in wanted for axis in group]
        node = self.add(aten.reshape.default, node, [axis.size for axis in held])
        node = self.add(aten.permute.default, node, [held.index(axis) for axis in flat if axis in held])
        kept = [group if whole or set(group) & set(held) else () for group, whole in zip(wanted, full, strict=True)]
        flat = [axis for group in kept for axis in group]
        if len(flat) > len(held):
            node = self.add(aten.reshape.default, node, [axis.size if axis in held else 1 for axis in flat])
            node = self.add(aten.expand.default, node, [axis.size for axis in flat])
        return self.add(aten.reshape.default, node, [extent(group) for group in kept])

    def _operands(self, match: Match, choice: Choice) -> list[fx.Node]:
        roles = match.roles
        batch = [(axis,) for axis in roles.batch]

        def arranged(operand: Operand, sequence: Run, channel: Run, full: Sequence[bool]) -> fx.Node:
            node = self.add(aten.to.dtype, self._source(operand.node, match), operand.dtype)
            node = self.add(aten.to.dtype, node, match.dtype)
            return self._arrange(node, operand.dims, [*batch, sequence, channel], [*full, True, True])

        keyed = [any(axis in term.k.axes for term in match.terms) for axis in roles.batch]
        qs = [arranged(term.q, roles.query, term.channel, [True] * len(batch)) for term in match.terms]
        ks = [arranged(term.k, roles.key, term.channel, keyed) for term in match.terms]
        qs = [
            q if t.weight == 1 else self.add(aten.mul.Tensor, q, t.weight) for q, t in zip(qs, match.terms, strict=True)
        ]
        found = [parts[0] if len(parts) == 1 else self.add(aten.cat.default, parts, -1) for parts in (qs, ks)]
        found.append(arranged(match.v, roles.key, roles.value_channel, [False] * len(batch)))
        if choice.kernel in (
            "flash",
            "sdpa",
        ):  # each element is read many times, so strided channels cost more than a copy
            found = [self._innermost(node, -1) for node in found]
        return found

    def _innermost(self, node: fx.Node, dim: int) -> fx.Node:
        """The same tensor, with neighbours along `dim` side by side in memory."""
        value = example(node)
        if hint(value.stride(dim)) == 1 or hint(value.shape[dim]) == 1:
            return node
        moved = self.add(
            aten.clone.default, self.add(aten.movedim.int, node, dim, -1), memory_format=torch.contiguous_format
        )
        return self.add(aten.movedim.int, moved, -1, dim)

    def _captured(self, match: Match, at: int) -> fx.Node:
        node, device = self._source(match.tensors[at], match), example(match.result).device
        loads = [load for expr in match.attention.expressions() for load in expr.find("load") if load.value == at]
        if getattr(example(node), "device", None) != device:  # a number, or a scalar on the host: no copy, no sync
            dtype = loads[0].dtype
            return self.add(aten.mul.Tensor, self.add(aten.ones.default, [], dtype=dtype, device=device), node)
        tiled = [load.args.index(index(KEY)) for load in loads if index(KEY) in load.args and QUERY in load.axes]
        return self._innermost(node, tiled[0]) if tiled and hint(example(node).stride(tiled[0])) else node

    def _summary(
        self, match: Match, tensors: list[fx.Node], packed: tuple[int, ...], tile: tuple, by_keys: bool
    ) -> fx.Node:
        mask = match.attention.mask
        *batch, queries, keys = match.shape
        shape = [*(size if at in mask.axes or at in packed else 1 for at, size in enumerate(batch)), queries, keys]
        counts = [len({node.value for part in mask.parts for node in part.find(op)}) for op in ("load", "size")]
        read = [self.add(aten.detach.default, x) if example(x).is_floating_point() else x for x in tensors[: counts[0]]]
        spec = Spec(mask, packed, Setting(BlockSizes(*tile))).dumps()
        sizes, device = list(match.sizes[: counts[1]]), example(match.result).device
        return self.add(torch.ops.attnfuse.summary.default, read, sizes, spec, shape, by_keys, device)

    def _operator(
        self, match: Match, choice: Choice, q: fx.Node, k: fx.Node, v: fx.Node, tensors: list[fx.Node]
    ) -> fx.Node:
        attention, kernel, blocks = match.attention, str(choice.kernel), choice.setting.blocks
        summaries: list[fx.Node | None] = []
        for part in () if kernel not in KERNELS else ("", "_dkv", "_dq") if match.differentiable else ("",):
            summaries.append(None)
            if attention.mask.parts if part == "_dkv" else attention.mask.keep:
                tile, packed = choice.tiles.of(part), match.group if kernel == "split_kv" and not part else ()
                blocks = replace(blocks, **{f"block_q{part}": tile[0], f"block_kv{part}": tile[1]})
                summaries[-1] = self._summary(match, tensors, packed, tile, part == "_dkv")
        if attention.dropout:  # drawn by PyTorch, it follows manual_seed, recomputation and CUDA graphs
            seed = self.add.unshared(aten.randint.default, 1 << 62, [1], dtype=torch.int64, device=example(q).device)
            tensors = [*tensors, self.add(aten.select.int, seed, 0, 0)]
        spec = Spec(attention, match.group, replace(choice.setting, blocks=blocks)).dumps()
        train = match.differentiable and kernel in KERNELS
        operator = getattr(torch.ops.attnfuse, kernel + "_train" * train).default
        out = self.add.unshared(operator, q, k, v, tensors, list(match.sizes), spec, *summaries)
        return self.add(getitem, out, 0) if train else out

    def _sdpa(
        self, match: Match, choice: Choice, q: fx.Node, k: fx.Node, v: fx.Node, tensors: list[fx.Node]
    ) -> fx.Node:
        call, add = choice.call, self.add
        assert call is not None
        evaluate = Evaluator(match.shape, tensors, match.sizes, example(q).device, add)
        *batch, queries, _ = match.shape
        cut = _batch_axes(match, q, call.bias)

        def folded(node: fx.Node, sizes: Sequence[sympy.Expr]) -> fx.Node:
            """[batch, heads, sequence, channels]"""
            node = add(aten.expand.default, node, [*sizes, *shape(node)[-2:]])
            return add(
                aten.reshape.default, node, [sympy.prod(sizes[:cut]), sympy.prod(sizes[cut:]), *shape(node)[-2:]]
            )

        grouped = bool(match.group) and not choice.repeats
        kv = [1 if grouped and at in match.group else size for at, size in enumerate(batch)]
        options = {"is_causal": call.causal, "scale": 1.0 if call.scales_q else call.scale.value, "enable_gqa": grouped}
        scaled = add(aten.to.dtype, add(aten.mul.Tensor, q, evaluate(call.scale)), match.dtype) if call.scales_q else q
        options["dropout_p"] = match.attention.dropout
        bias = None if call.bias is None else evaluate(call.bias)
        top = bias and add(aten.amax.default, add(aten.detach.default, bias), [-1], True)
        on_gpu, mask = example(q).is_cuda, None
        if call.bias is not None and bias is not None:
            varies = [not call.bias.axes.isdisjoint(axes) for axes in (range(cut), range(cut, len(batch)))]
            mask = bias if match.is_sdpa or match.differentiable else self._settled(match, call, bias, top, evaluate)
            mask = add(aten.expand.default, mask, [*shape(mask)[:-1], match.shape[-1]])
            mask = folded(mask, [size if varies[at >= cut] else 1 for at, size in enumerate(batch)])
            mask = self._innermost(mask, -1)

        unfit, operands = None, [scaled, k, v]  # the rows whose gradient SDPA gets wrong
        if match.differentiable and top is not None and match.attention.dead in ("mean", "redo"):
            unfit = add(aten.le.Scalar, top, SUNK)
        if match.differentiable and choice.checked:  # with NaN or inf about, all are; SDPA then must not see them
            total = reduce(
                partial(add, aten.add.Tensor), (add(aten.sum.default, x, dtype=torch.float32) for x in (q, k, v))
            )
            broken = add(aten.logical_not.default, add(aten.isfinite.default, total))
            unfit = broken if unfit is None else add(aten.bitwise_or.Tensor, unfit, broken)
            operands = [add(aten.masked_fill.Scalar, x, broken, 0.0) for x in operands]
        args = *map(folded, operands, (batch, kv, kv)), mask
        out = add.unshared(aten.scaled_dot_product_attention.default, *args, **options)
        if match.differentiable and on_gpu:
            out = add(torch.ops.attnfuse.steady_gradient.default, out)
        out = add(aten.reshape.default, out, [*batch, queries, shape(v)[-1]])
        if match.differentiable and call.nan_rows and top is not None:
            out = add(aten.masked_fill.Scalar, out, add(aten.eq.Scalar, top, -math.inf), math.nan)
        if choice.checked or unfit is not None:
            spec = Spec(match.attention, match.group, choice.setting).dumps()
            out = add.unshared(torch.ops.attnfuse.mend.default, q, k, v, tensors, list(match.sizes), spec, out, unfit)
        return out

    def _settled(self, match: Match, call: Call, bias: Any, top: Any, evaluate: Evaluator) -> fx.Node:
        """SDPA's mask, changed in the rows with no visible key so that they give what the source gives."""
        add, lowest = self.add, evaluate.full(-math.inf, match.dtype)
        empty = add(aten.eq.Tensor, top, lowest)
        if call.sinks_rows and match.dtype in ABSORBS:
            sunk = add(
                aten.bitwise_and.Tensor,
                add(aten.le.Scalar, top, min(ABSORBS[match.dtype], SUNK)),
                add(aten.logical_not.default, empty),
            )
            ties = add(aten.where.self, add(aten.eq.Tensor, bias, top), evaluate.full(SAFE_FILL, match.dtype), lowest)
            bias = add(aten.where.self, sunk, ties, bias)
        return add(aten.where.self, empty, evaluate.full(math.nan, match.dtype), bias) if call.nan_rows else bias

    def _as_source(self, match: Match, out: fx.Node) -> fx.Node:
        """The kernel's result with the shape, dtype and strides of the node that it replaces."""
        roles, wanted = match.roles, example(match.result)
        dims = [*((axis,) for axis in roles.batch), roles.query, roles.value_channel]
        order = sorted(range(wanted.ndim), key=lambda dim: -hint(wanted.stride(dim)))
        out = self.add(aten.to.dtype, out, wanted.dtype)
        out = self._arrange(out, dims, [match.result_dims[dim] for dim in order], [True] * wanted.ndim)
        if not example(out).is_contiguous():
            out = self.add(aten.contiguous.default, out)
        return self.add(aten.permute.default, out, [order.index(dim) for dim in range(wanted.ndim)])


def _batch_axes(match: Match, q: fx.Node, bias: Expr | None) -> int:
    """How many batch axes become SDPA's batch, and not its heads: the cut that copies the least."""
    rank, value = len(match.roles.batch), example(q)

    def copies(cut: int) -> int:
        total = 0
        for axes in (range(cut), range(cut, rank)):
            total += any(
                hint(value.stride(a)) != hint(value.stride(a + 1)) * hint(value.shape[a + 1]) for a in axes[:-1]
            )
            total += 2 * (bias is not None and 0 < len(bias.axes & set(axes)) < len(axes))
        return total

    return min(range(rank - len(match.group) + 1), key=copies)
