"""Reads and replaces the operators of flash-attn 2 and 3, and that of `varlen_attn`.

Each is replaced by itself, with the same results. So any `autograd.Function` around them stays as it is, and a forward
of ours may meet a backward of theirs. Arguments are read by name, and an unknown one must have its default.

A call with dropout is left alone, because its draws are its own: a backward that Dynamo cannot trace, or a checkpoint's
second run, may stay with flash-attn. On torch 2.14, Dynamo cannot trace the `autograd.Function` where one tensor serves
as both `cu_seqlens`, and then only the forward is taken over.
"""

import math
import operator
from functools import partial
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
from attnfuse.patterns.nodes import Stop, by_name, example, hint, shape, symbolic
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.fused import Fused
from attnfuse.runtime.library import ops

aten = torch.ops.aten
Given = dict[str, Any]  # an operator's arguments, by the names that flash-attn 2 has for them
_VARLEN_ATTN = "torch_attn::_varlen_attn"
# The kernel that each is priced as.
_OPERATORS = {
    **{f"flash_attn::_flash_attn_{x}{y}": "flash" for x in ("", "varlen_") for y in ("forward", "backward")},
    **{f"flash_attn_3::_flash_attn_{y}": "flash 3" for y in ("forward", "backward")},
    _VARLEN_ATTN: "flash",
}
_SAME = {"query": "q", "key": "k", "value": "v", "scale": "softmax_scale", "is_causal": "causal"}
_SAME |= {"cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k", "max_q": "max_seqlen_q", "max_k": "max_seqlen_k"}
_SAME |= {"page_table": "block_table"}
_CAPTURED = {"query_offsets": "cu_seqlens_q", "key_offsets": "cu_seqlens_k", "lengths": "seqused_k"}
_CAPTURED |= {"rows": "kv_batch_idx", "leftpad": "leftpad_k", "table": "block_table", "slopes": "alibi_slopes"}
_READ = {*_SAME.values(), *_CAPTURED.values(), "softcap", "window_size", "window_size_left", "window_size_right"}
_READ |= {"deterministic", "dropout_p", "dout", "out", "softmax_lse", "dq", "dk", "dv"}
_HINTS = {"num_splits", "pack_gqa", "scheduler_metadata", "zero_tensors", "enable_gqa", "rng_state"}
_HINTS |= {"rotary_interleaved"}
_SHIFTING = 4  # operators that move the log-sum-exp under ALiBi


def _schema(node: fx.Node) -> Any:
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket) and target._qualified_op_name in _OPERATORS:
        target = target.default
    return target._schema if isinstance(target, torch._ops.OpOverload) and target._schema.name in _OPERATORS else None


def is_one(node: fx.Node) -> bool:
    return _schema(node) is not None


def _arguments(node: fx.Node) -> Given:
    given = by_name(schema := _schema(node), node.args, node.kwargs)
    for x in schema.arguments:
        name, value = _SAME.get(x.name, x.name), given[x.name]
        if name not in _READ | _HINTS and value != (x.default_value if x.has_default_value() else value and None):
            raise Stop(f"it is given `{x.name}`")
    if given.get("dropout_p", 0) != 0:
        raise Stop("it has dropout, whose draws any backward or recomputation that stays with flash-attn must repeat")
    return {_SAME.get(name, name): value for name, value in given.items()}


def _results(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.users or user.target is not operator.getitem]


def _check(node: fx.Node, given: Given) -> None:
    q, k, v = (example(given[name]) for name in "qkv")
    if type(q) is not torch._subclasses.FakeTensor or not q.dtype == k.dtype == v.dtype or q.dtype.itemsize == 1:
        raise Stop("q, k and v are not plain tensors of one type of 16 or 32 bits")
    if 0 in (*shape(given["q"]), *shape(given["k"])) or free_unbacked_symbols([q.shape[-2:], k.shape[-2:]]):
        raise Stop("it has no elements")
    for user in _results(node):
        first = user.target is operator.getitem and user.args[1] in (0, 1)
        if not (first or (user.target is operator.getitem and shape(user) in ((0,), (2,)))):  # or an idle rng_state
            raise Stop("more of its results are used than the output and the log-sum-exp")
    if "dout" in given and node.users:
        raise Stop("the result of its backward is used")
    if "dout" in given and None in (given[name] for name in ("dq", "dk", "dv")):
        raise Stop("it allocates its own gradients")


def _places(given: Given) -> tuple[Captured, bool]:
    """The nodes that say where the sequences lie, with any slopes, and whether k and v are read as a cache.

    Keys that lie end to end and are not all used are one row of a cache. `_in_one_row` makes its tensors.
    """
    where: Any = Captured(**{field: given.get(name) for field, name in _CAPTURED.items()})
    q, k = (example(given[name]) for name in "qk")
    packed = bool(where.key_offsets and not where.table)
    cached = any((where.lengths, where.rows, where.leftpad, where.table)) or bool(where.query_offsets and not packed)
    if q.ndim != 4 - bool(where.query_offsets) or k.ndim != 4 - packed or (where.key_offsets and q.ndim == 4):
        raise Stop("only its keys have offsets, or its ranks do not fit them")
    if where.rows and (where.table or where.key_offsets):
        raise Stop("it is given `kv_batch_idx` beside a table or offsets")
    if where.table and not shape(given["k"])[1].is_Integer:
        raise Stop("the size of its pages varies from call to call")
    if where.slopes and (example(where.slopes).dtype != torch.float32 or example(where.slopes).ndim not in (1, 2)):
        raise Stop("its `alibi_slopes` are not fp32 numbers for each head")
    return where, cached


def _in_one_row(add: Builder, where: Any) -> Captured:
    count = shape(where.key_offsets)[0] - 1
    starts, stops = (add(aten.narrow.default, where.key_offsets, 0, at, count) for at in (0, 1))
    lengths = add(aten.add.Tensor, starts, where.lengths) if where.lengths else stops
    leftpad = add(aten.add.Tensor, starts, where.leftpad) if where.leftpad else starts
    rows = add(aten.zeros_like.default, starts)
    return where._replace(key_offsets=None, lengths=lengths, rows=rows, leftpad=leftpad)  # type: ignore[no-any-return]


def _counts_from_the_first_key(given: Given, left: int, right: int, cached: bool) -> bool:
    """Whether ALiBi adds the slope times the key's position, as it does in FlashAttention-2's causal kernels.

    That differs from the distance by one number in each row, and so shows only in the log-sum-exp.
    """
    keys = symbolic(given["max_seqlen_k"]) if "max_seqlen_k" in given else shape(given["k"])[1]
    if right == 0 and (cached or not (left < 0 or keys.is_Integer)):
        raise Stop("its log-sum-exp under causal ALiBi is needed beside a cache, or a window at changing lengths")
    return right == 0 and bool(left < 0 or left >= keys)


def _shift(add: Builder, given: Given) -> fx.Node:
    """Returns what counting ALiBi from the first key adds to the log-sum-exp: the slope times the last key that a
    row sees.
    """
    slopes, queries = add(aten.detach.default, given["alibi_slopes"]), shape(given["q"])[-3]
    rows = add(aten.arange.default, queries, device=example(slopes).device, dtype=torch.int32)
    if (offsets := given.get("cu_seqlens_q")) is None:
        last = add(aten.add.Tensor, rows, shape(given["k"])[1] - queries)
        return add(aten.mul.Tensor, add(aten.unsqueeze.default, slopes, -1), last)
    count = shape(offsets)[0] - 1
    stops = add(aten.clone.default, add(aten.narrow.default, offsets, 0, 1, count))
    sequence = add(aten.clamp_max.default, add(aten.searchsorted.Tensor, stops, rows, right=True), count - 1)
    ahead = add(aten.sub.Tensor, add(aten.diff.default, given["cu_seqlens_k"]), stops)
    last = add(aten.add.Tensor, rows, add(aten.index_select.default, ahead, 0, sequence))
    if example(slopes).ndim == 1:
        return add(aten.mul.Tensor, add(aten.unsqueeze.default, slopes, -1), last)
    return add(aten.mul.Tensor, add(aten.index_select.default, add(aten.t.default, slopes), 1, sequence), last)


def _kernel(name: str, problem: Problem, device: Device) -> str:
    """Returns the kernel that an operator is priced as.

    From torch 2.14 on, `varlen_attn` takes cuDNN with no mask or groups.
    """
    plain = name == _VARLEN_ATTN and problem.group == 1 and not problem.edges
    return "cudnn" if plain and device.sdpa == "cudnn" and torch.__version__ >= "2.12" else _OPERATORS[name]


def read(node: fx.Node) -> Fused:
    _check(node, given := _arguments(node))
    left, right = given.get("window_size") or (given.get(f"window_size_{side}", -1) for side in ("left", "right"))
    scale, cap, q = given["softmax_scale"], given.get("softcap", 0.0), example(given["q"])
    varies = any(isinstance(x, fx.Node) for x in (left, right, scale, cap, given["causal"]))
    if varies or shape(given["q"])[-1].is_Symbol:
        raise Stop("its window, scale, soft cap or head size varies from call to call")
    where: Any
    (where, cached), views = _places(given), [View.of(example(given[name])) for name in "qkv"]
    held = where
    if in_one_row := cached and views[1].ndim == 3:
        views[1:] = [x.unsqueeze(0) for x in views[1:]]
        held = where._replace(key_offsets=None, **dict.fromkeys(("lengths", "rows", "leftpad"), where.key_offsets))
    elif where.lengths:
        where = held = where._replace(key_offsets=None)

    right, cap, backward = 0 if given["causal"] else right, max(cap, 0.0), "dout" in given
    scale = hint(q.shape[-1]) ** -0.5 if scale is None else scale
    low, high = (min(max(side, -1), 1) for side in (left, right))
    steady = bool(given.get("deterministic"))
    fixed = Conventions(scale / (cap or 1), low, high, cap, deterministic=steady, cached=cached)
    lse = not backward and any(user.args[1] == 1 for user in _results(node))
    kinds = tuple(x and (example(x).dtype, example(x).ndim) for x in held)
    widths = 0, hint(views[1].shape[1]) if where.table else 0
    call = conventions.call(fixed, kinds, q.dtype, widths, "", conventions.OUT + lse, True)

    capacity = views[1].shape[1] * (example(where.table).shape[1] if where.table else 1)
    sizes = []
    if where.query_offsets:
        keys = given["max_seqlen_k"]
        sizes = [example(where.query_offsets).shape[0] - 1, given["max_seqlen_q"], keys or capacity]
        if sizes[1] is None or (keys is None and views[1].ndim == 3):
            raise Stop("it is not told the longest sequence")
    sizes += [capacity, *[0] * bool(held.lengths)] if cached else []
    sizes += [side for side in (left, right) if side > 0]
    shifts = bool(where.slopes and (lse or backward) and _counts_from_the_first_key(given, left, right, cached))
    replace = partial(_replace, node, given, where, in_one_row, sizes, shifts)
    kernel = partial(_kernel, _schema(node).name)
    return Fused(node, call, views, sizes, kernel, replace, backward, _SHIFTING * shifts + in_one_row)


def _replace(node: fx.Node, given: Given, where: Any, in_one_row: bool, sizes: list, shifts: bool, call: Call) -> None:
    add, results = Builder(node.graph), _results(node)
    sizes = [symbolic(size) if isinstance(size, torch.SymInt) else size for size in sizes]
    with add.before(node, like=given["q"]):
        q, k, v = (given[name] for name in "qkv")
        if in_one_row:
            where, k, v = _in_one_row(add, where), *(add(aten.unsqueeze.default, x, 0) for x in (k, v))
        captured = [add(aten.detach.default, x) if example(x).requires_grad else x for x in where if x]
        if "dout" in given:
            q, k, v, out, grad = (add.innermost(x, -1) for x in (q, k, v, given["out"], given["dout"]))
            lse = add(aten.sub.Tensor, given["softmax_lse"], _shift(add, given)) if shifts else given["softmax_lse"]
            grads = add.unshared(ops.backward.default, [q, k, v, *captured], sizes, call.text, [], out, lse, grad, None)
            for at, name in enumerate(("dq", "dk", "dv")):
                add.unshared(aten.copy_.default, given[name], add(operator.getitem, grads, at))
        else:
            ours = add.unshared(ops.attention.default, [q, k, v, *captured], sizes, call.text)
        made = {}
        for user in results:
            value = example(user)
            if user.args[1] == 0:
                made[user] = add.laid_out(add(operator.getitem, ours, 0), value)  # later views rely on the strides
            elif user.args[1] == 1:
                made[user] = add(aten.detach.default, add(operator.getitem, ours, 1))
                if shifts:
                    made[user] = add(aten.add.Tensor, made[user], _shift(add, given))
                if not _schema(node).name.startswith("flash_attn_3"):  # FlashAttention-2's, for a row with no key
                    made[user] = add(aten.nan_to_num.default, made[user], math.nan, math.inf, math.inf)
            else:
                made[user] = add(aten.zeros.default, list(value.shape), dtype=value.dtype, device=value.device)
    for user in list(node.users):
        if user in made:
            made[user].meta = user.meta
            user.replace_all_uses_with(made[user])
        node.graph.erase_node(user)
    node.graph.erase_node(node)
