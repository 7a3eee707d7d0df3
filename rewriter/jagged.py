"""Reads and replaces SDPA on jagged nested tensors, whose values and offsets are a varlen batch."""

from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import conventions
from attnfuse.ir.call import Call
from attnfuse.ir.conventions import Captured, Conventions
from attnfuse.ir.view import View
from attnfuse.patterns.nodes import Stop, by_name, example, hint, symbolic
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.fused import Fused
from attnfuse.runtime.library import ops

aten = torch.ops.aten
OPERATOR = aten._flash_attention_forward.default  # by which a checkpoint's policy knows it
_WIDEST_FLASH = 256
_OFFSETS = tuple(x and (torch.int32, 1) for x in Captured(True, True))  # type: ignore[arg-type]


def _kernel(switched_on: frozenset[str], problem: Problem, device: Device) -> str:
    """Returns the kernel that SDPA would run. For nested tensors it has another order, in which cuDNN comes last."""
    same = problem.channels == problem.value_channels <= _WIDEST_FLASH
    if problem.itemsize == 2 and same and "flash" in switched_on:
        return "flash"
    return "efficient" if "efficient" in switched_on else "cudnn"


def read(node: fx.Node, switched_on: frozenset[str]) -> Fused:
    given = by_name(aten.scaled_dot_product_attention.default._schema, node.args, node.kwargs)
    nodes, result = [given[name] for name in ("query", "key", "value")], example(node)
    q, k, v = factors = list(map(example, nodes))
    if any(x.ndim != 4 or x._ragged_idx != 2 or x._lengths is not None for x in factors):
        raise Stop("its nested tensors have holes, or are not [batch, heads, tokens, size] with jagged tokens")
    if given["dropout_p"] != 0:
        raise Stop("it has dropout")
    varies = any(isinstance(given[name], fx.Node) for name in ("scale", "is_causal"))
    if varies or not all(symbolic(x.shape[3]).is_Integer for x in factors):
        raise Stop("its scale or head size varies from call to call")
    if given["is_causal"] and q._offsets is not k._offsets and symbolic(q.shape[2]) != symbolic(k.shape[2]):
        raise Stop("its queries and keys have different offsets, where PyTorch's kernels align a causal mask unalike")
    if any(hint(x.shape[at]) != hint(q.shape[at]) for x in (k, v) for at in (0, 1)):  # SDPA has guarded on these
        raise Stop("its batches or heads are broadcast")
    lengths = q._maybe_max_seqlen, k._maybe_max_seqlen, q._maybe_min_seqlen
    if any(n is None or free_unbacked_symbols(n) for n in lengths):
        raise Stop("its nested tensors do not hold their `min_seqlen` and `max_seqlen`")
    scale = hint(q.shape[3]) ** -0.5 if given["scale"] is None else given["scale"]
    fixed = Conventions(scale, right=0 if given["is_causal"] else -1)
    call = conventions.call(fixed, _OFFSETS, result.dtype, (0, 0), "", conventions.OUT, True)
    views = [View(x._values.shape, x._values.stride(), result.dtype).permute((1, 0, 2)) for x in factors]
    sizes = [q.shape[0], *lengths[:2]]
    return Fused(node, call, views, sizes, partial(_kernel, switched_on), partial(_replace, node, nodes))


def _replace(node: fx.Node, factors: list[fx.Node], call: Call) -> None:
    add, dtype = Builder(node.graph), example(node).dtype
    with add.before(node):
        q, k, _ = by_tokens = [add(aten.transpose.int, x, 1, 2) for x in factors]
        values = [add(aten.to.dtype, add(aten._nested_get_values.default, x), dtype) for x in by_tokens]  # autocast
        offsets = [add(aten._nested_get_offsets.default, x) for x in (q, k)]
        longest = [add(aten._nested_get_max_seqlen.default, x) for x in (q, k)]
        sizes: list[Any] = [add(aten.sym_size.int, x, 0) for x in (q, *longest)]
        starts = [add(aten.to.dtype, x, torch.int32) for x in offsets]
        out = add(getitem, add.unshared(ops.attention.default, [*values, *starts], sizes, call.text), 0)
        shortest = add(aten._nested_get_min_seqlen.default, q)
        # It takes a nested tensor, here q, only to be dispatched by.
        out = add(aten._nested_view_from_jagged.default, out, offsets[0], q, None, 1, shortest, longest[0])
        out = add(aten.transpose.int, out, 1, 2)
    out.meta = node.meta
    node.replace_all_uses_with(out)
    node.graph.erase_node(node)
