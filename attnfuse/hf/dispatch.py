"""Takes a call to our kernels or to PyTorch's operators, eagerly or in a graph."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse.cost_model import profiles
from attnfuse.cost_model.devices import Device
from attnfuse.functional.batches import draw_seed
from attnfuse.functional.dispatch import uses_kernels
from attnfuse.hf import plain
from attnfuse.hf.call import Call, Numbers
from attnfuse.hf.choose import Choice, Site, Summary, choose
from attnfuse.hf.describe import form_of
from attnfuse.hf.sharing import Shared, once
from attnfuse.hf.visible import Visible, in_lines
from attnfuse.ir.plan import LINE
from attnfuse.rewriter.operators import library
from attnfuse.rewriter.spec import kernel_device, version_of
from attnfuse.rewriter.traced import call_of

ops = torch.ops.attnfuse
_VERSION = version_of(__file__)


class _Prepared(NamedTuple):
    """What the layers that share a mask have in common."""

    choice: Choice
    masks: list[Tensor]
    band: list[int]
    summaries: list[Tensor | None]


def attend(call: Call, shared: Shared) -> Tensor:
    """The result as [batch, queries, heads, channels]. `shared` belongs to the call's mask."""
    q, k, v, visible, bias, sink, numbers = call
    kernels = uses_kernels(q)
    if torch.compiler.is_compiling():
        return ops.attend_layer(q, k, v, list(visible.tensors), *visible[:2], bias, sink, kernels, _VERSION, *numbers)
    # Our operators have no rule for a `torch.func` transform, and would drop a tangent.
    transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return _attend(call, shared, kernels and not transformed, q.is_meta or type(q) is not Tensor)


@cache
def _without_cudnn(device: Device) -> Device:
    return replace(device, sdpa="flash")


def _profile(where: torch.device) -> tuple[Device | None, bool]:
    """What prices the call, and whether our kernels are to run at any price, as in the interpreter."""
    if where.type != "cuda":
        return kernel_device(where) if where.type == "cpu" else None, True
    device = profiles.of(where)
    cudnn = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    switches = torch.backends.cuda  # under `sdpa_kernel`, what was priced may be off, or nothing take a mask
    limited = not (
        switches.math_sdp_enabled() and switches.flash_sdp_enabled() and switches.mem_efficient_sdp_enabled()
    )
    return device if device is None or cudnn else _without_cudnn(device), limited


def _example(size: Any) -> int:
    """A symbolic size is priced at this trace's value, with no guard: every choice is right at every size."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def _copied(x: Tensor | None) -> int:
    """The bytes that `in_lines` writes for a tensor of queries x keys."""
    if x is None or 1 in (shape := list(map(_example, x.shape)))[2:]:
        return 0
    whole = shape[3] % LINE == 0 and [_example(step) for step in x.stride()[2:]] == [shape[3], 1]
    return 0 if whole else math.prod(shape) * x.element_size()


def _choice(call: Call, traced: bool) -> Choice:
    device, only_ours = _profile(call.q.device)
    if device is None or not call.q.numel() or not call.v.numel():
        return Choice(repeats=True)
    (batch, heads, queries, channels), (_, kv_heads, keys, width) = call.q.shape, call.v.shape
    sizes = [batch, kv_heads, heads // kv_heads, queries, keys, channels, width]
    sizes += [side for side in call.visible[:2] if side is not None]
    if traced:
        sizes = list(map(_example, sizes))
    if call.numbers.growing:  # nearby lengths share a choice, so that a step seldom pays for pricing
        more = -sizes[4] % (1 << max(sizes[4].bit_length() - 3, 6))
        sizes[4], sizes[7:] = sizes[4] + more, [side + more for side in sizes[7:]]
    trains = call.trains
    learns_bias = trains and call.bias is not None and call.bias.requires_grad
    copied = _copied(call.visible.dense), _copied(call.bias)
    site = Site(tuple(sizes[:5]), (sizes[5], sizes[6]), tuple(sizes[7:]), trains, learns_bias, traced, copied)
    return choose(form_of(call), site, device, only_ours)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    batch, heads, rows, columns = x.shape
    return x.unsqueeze(2) if heads == 1 else x.view(batch, kv_heads, heads // kv_heads, rows, columns)


def _summaries(call: Call, choice: Choice, masks: list[Tensor], band: list[int]) -> list[Tensor | None]:
    (batch, heads, queries, _), (_, kv_heads, keys, _) = call.q.shape, call.k.shape

    def summarise(summary: Summary) -> Tensor:
        items = [
            n if covered else 1 for n, covered in zip((batch, kv_heads, heads // kv_heads), summary.axes, strict=True)
        ]
        return ops.summary.default(masks, band, summary.spec, [*items, queries, keys], summary.by_keys, call.q.device)

    made = {summary: summarise(summary) for summary in dict.fromkeys(choice.summaries) if summary}
    return [None if summary is None else made[summary] for summary in choice.summaries]


def _prepare(call: Call, traced: bool) -> _Prepared:
    choice, visible, kv_heads = _choice(call, traced), call.visible, call.k.shape[1]
    if choice.operator is None:
        return _Prepared(choice, [], [], [])
    if visible.present is not None and call.trains and not traced:  # the caller may refill it before the backward
        visible = visible._replace(present=visible.present.clone())
    masks = [_grouped(x, kv_heads) for x in visible.tensors[:-1] if x is not None]
    if visible.dense is not None:
        dense = in_lines(visible.dense)
        if dense is visible.dense and call.trains and not traced:
            dense = dense.clone()
        masks.append(_grouped(dense, kv_heads))
    band = [side for side in visible[:2] if side is not None]
    return _Prepared(choice, masks, band, _summaries(call, choice, masks, band))


def _attend(call: Call, shared: Shared, kernels: bool, traced: bool) -> Tensor:
    """If `traced`, the tensors may hold no data."""
    if not kernels:
        return plain.attend(call, shared, traced)
    q, _, v, _, bias, sink, numbers = call
    if traced:
        prepared = _prepare(call, True)
    else:
        added = [None if x is None else (x.shape, x.dtype, x.requires_grad) for x in (bias, sink)]
        key = q.shape, v.shape, q.dtype, numbers, call.trains, *added
        prepared = once(shared, key, lambda: _prepare(call, False))
    if prepared.choice.operator is None:
        return plain.attend(call, shared, traced, prepared.choice.repeats)
    return _launch(call, prepared)


def _launch(call: Call, prepared: _Prepared) -> Tensor:
    (choice, tensors, band, summaries), kv_heads = prepared, call.k.shape[1]
    q, k, v = [x if x.stride(3) == 1 else x.contiguous() for x in call[:3]]
    if call.bias is not None:
        tensors = [*tensors, _grouped(in_lines(call.bias), kv_heads)]
    if call.sink is not None:
        tensors = [*tensors, _grouped(call.sink, kv_heads)]
    if (seed := draw_seed(q, call.numbers.dropout)) is not None:
        tensors = [*tensors, seed]
    out = choice.operator(_grouped(q, kv_heads), k.unsqueeze(2), v.unsqueeze(2), tensors, band, choice.spec, *summaries)
    return (out[0] if isinstance(out, tuple) else out).permute(0, 3, 1, 2, 4).flatten(2, 3)


def _composite(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor | None],
    low: int | None,
    high: int | None,
    bias: Tensor | None,
    sink: Tensor | None,
    kernels: bool,
    _: str,
    *numbers: Any,
) -> Tensor:
    call = Call(q, k, v, Visible(low, high, *masks), bias, sink, Numbers(*numbers))
    traced = call_of("attend_layer", q) if kernels and call.trains and _choice(call, True).operator else None
    if traced is None:
        return _attend(call, {}, kernels, True)
    if (dense := call.visible.dense) is not None:  # the caller may refill it before the backward
        call = call._replace(visible=call.visible.with_dense(traced.operand(dense, traced.node.args[3][-1])))  # type: ignore[index,arg-type]
    return traced.result(_attend(call, {}, kernels, True))


# Like `attnfuse::attend`, it hides the pricing from Dynamo and dissolves when the graph is traced further.
library.define(
    "attend_layer(Tensor q, Tensor k, Tensor v, Tensor?[] masks, SymInt? low, SymInt? high, Tensor? bias, "
    "Tensor? sink, bool kernels, str version, float scale, float softcap, float dropout, bool growing, "
    "bool additive) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("attend_layer", _composite, "CompositeImplicitAutograd")
