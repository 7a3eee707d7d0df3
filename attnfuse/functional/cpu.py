"""The CPU route: sequence by sequence, in PyTorch's fused SDPA where that can express the description."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.functional import weights
from attnfuse.ir import dropout, sdpa
from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import Evaluator, cache_indices, empty_result, product
from attnfuse.ir.expr import KEY, QUERY, const, count, index, number
from attnfuse.rewriter.operators import OPERANDS, define
from attnfuse.rewriter.spec import loads
from attnfuse.rewriter.training import autograd_on, differentiable, no_second_derivative


def _nothing(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """For rows that see no key. It reads no operand, yet gives each a gradient of zeros."""
    zero = (q[..., :0].sum() + k[..., :0].sum() + v[..., :0].sum()).to(torch.promote_types(q.dtype, torch.float32))
    return zero.to(q.dtype).expand(*q.shape[:-1], v.shape[-1]), (zero - math.inf).expand(q.shape[:-1])


def _too_large(q: Tensor, k: Tensor, v: Tensor, call: sdpa.Call) -> bool:
    """Whether SDPA would give a wrong gradient."""
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return trains and bool(sdpa.largest_score(q, k) * call.scale.value > sdpa.LARGEST_LOGIT[q.itemsize])


def _dense(
    attention: Attention,
    operands: Sequence[Tensor],
    tensors: Sequence[Tensor],
    sequence: int | None,
    kept: Tensor | None,
    with_lse: bool,
) -> tuple[Tensor, Tensor]:
    """A dense batch, or one `sequence` of another. The log-sum-exp holds its values only if it is asked for."""
    q, k, v = operands
    shape = (*q.shape[:-1], k.shape[-2])
    if 0 in shape:
        return _nothing(q, k, v)
    attention = weights.of_one_sequence(attention, shape, sequence)
    evaluate = Evaluator(shape, tensors, (), q.device)
    # SDPA would read a latent once for each head.
    call = None if with_lse or attention.dropout or attention.latent else sdpa.express(attention, q.dtype)
    if call is None or call.scales_q or not torch.backends.cuda.flash_sdp_enabled() or _too_large(q, k, v, call):
        found, lse = weights.softmax(attention, q, k, evaluate)
        if kept is not None:
            found = torch.where(kept, found / (1 - attention.dropout), 0.0)
        return product(found, v).to(q.dtype), lse
    bias = None if call.bias is None else evaluate(call.bias).flatten(1, 2)
    channels, width = v.shape[-1], max(q.shape[-1], v.shape[-1])  # the fused SDPA takes one head size only
    q, k, v = ((x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))).flatten(1, 2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=call.causal, scale=call.scale.value, enable_gqa=True)
    out = out[..., :channels].unflatten(1, shape[1:3])
    return out, q.new_empty(shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


def pieces(offsets: Tensor, total: int) -> list[int]:
    """Of the tokens before the first sequence, of each sequence, and of the tokens after the last."""
    return [stop - start for start, stop in pairwise([0, *offsets.tolist(), total])]


def _behind_the_window(attention: Attention, queries: int, keys: int) -> int:
    """How many leading keys no query sees. The rest of a description counts from the last key, so they can go."""
    if attention.mask.lower is None:
        return 0
    leaves = {count(QUERY): const(queries), count(KEY): const(keys), index(QUERY): const(0)}
    return max(number(weights.substituted(attention, leaves).mask.lower or const(0), ()), 0)


def _gathered(
    attention: Attention, k: Tensor, v: Tensor, queries: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence's keys, joined to any second ones, and its values. No unused slot is read."""
    cache, sequences = attention.cache, len(queries)
    assert cache is not None
    capacity = number(cache.capacity, sizes) if v.numel() else 0
    shape = (sequences, k.shape[1], 1, 1, capacity)
    evaluate = Evaluator(shape, tensors, sizes, k.device)
    ends = (evaluate(end).clamp(0, capacity) for end in (cache.first or const(0), cache.stop or cache.capacity))
    firsts, stops = (end.flatten().expand(sequences).tolist() for end in ends)
    pages, slots = (x[:, 0, 0].expand(sequences, capacity) for x in cache_indices(cache, k, evaluate)[-2:])
    for page, slot, first, stop, rows in zip(pages, slots, firsts, stops, queries, strict=True):
        first += _behind_the_window(attention, rows, stop - first)
        at = ..., page[first:stop], slot[first:stop], slice(None)
        keys = k[at]
        values = keys if attention.latent else v[at]
        yield torch.cat([keys, tensors[attention.second.k][at]], -1) if attention.second else keys, values


def _sequences(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], with_lse: bool
) -> tuple[Tensor, Tensor]:
    ragged = attention.ragged
    pairs: Iterator[tuple[Tensor, ...]]
    if attention.second:
        q = torch.cat([q, tensors[attention.second.q]], -1)
    if ragged:
        lengths = pieces(tensors[ragged.query_offsets], q.shape[-2])
        before, *queries, after = q.split(lengths, -2)
    else:
        queries = list(q.split(1))
    if ragged and ragged.key_offsets is not None:
        key_lengths = pieces(tensors[ragged.key_offsets], k.shape[-2])
        pairs, longest = zip(*(x.split(key_lengths, -2)[1:-1] for x in (k, v)), strict=True), max(key_lengths[1:-1])
    else:
        pairs = _gathered(attention, k, v, [rows.shape[-2] for rows in queries], tensors, sizes)
        longest = attention.keys(v.shape, sizes)
    draws = None
    if attention.dropout:
        draws = dropout.kept(tensors[-1], (*q.shape[:-1], longest), attention.dropout).split(lengths, -2)[1:]
    parts = []
    for at, (rows, (keys, values)) in enumerate(zip(queries, pairs, strict=True)):
        kept = None if draws is None else draws[at][..., : keys.shape[-2]]
        parts.append(_dense(attention, (rows, keys, values), tensors, at, kept, with_lse))
    if ragged:
        parts = [_nothing(before, k, v), *parts, _nothing(after, k, v)]
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, 3 if ragged else 0), torch.cat(lses, 3 if ragged else 0)


def attend(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, with_lse: bool
) -> tuple[Tensor, Tensor]:
    """What `cheapest_train` gives, for a description from `describe`. Only one with a cache may have a `second`."""
    attention = loads(spec).record
    with torch.autocast(q.device.type, enabled=False):
        if attention.is_empty(q.shape, v.shape, sizes):
            out, lse = _nothing(q, k, v)
        elif attention.ragged or attention.cache:
            out, lse = _sequences(attention, q, k, v, tensors, sizes, with_lse)
        else:
            shape = (*q.shape[:-1], k.shape[-2])
            kept = dropout.kept(tensors[-1], shape, attention.dropout) if attention.dropout else None
            out, lse = _dense(attention, (q, k, v), tensors, None, kept, with_lse)
    return empty_result(attention, q, v).copy_(out), lse.clone(memory_format=torch.contiguous_format)


# ---------------------------------------------------------------- as an operator, since the loop depends on data


def _fake(q: Tensor, k: Tensor, v: Tensor, tensors: Any, sizes: Any, spec: str, _: bool) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    return empty_result(loads(spec).record, q, v), lse


def _backward_fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _backward(
    q: Tensor, k: Tensor, v: Tensor, tensors: Any, sizes: Any, spec: str, grad: Tensor, grad_lse: Tensor | None
) -> list[Tensor]:
    pulls = [grad] if grad_lse is None else [grad, grad_lse]
    with autograd_on():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        results = attend(q, k, v, tensors, sizes, spec, grad_lse is not None)
        found = torch.autograd.grad(results[: len(pulls)], (q, k, v), pulls, materialize_grads=True)
    return [x.new_empty(x.shape).copy_(x) for x in found]


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    *operands, tensors, ctx.sizes, ctx.spec, ctx.with_lse = inputs
    ctx.save_for_backward(*operands, *tensors)


def _formula(ctx: Any, grad: Tensor, grad_lse: Tensor) -> tuple:
    q, k, v, *tensors = ctx.saved_tensors
    pulls = grad, grad_lse if ctx.with_lse else None
    grads = torch.ops.attnfuse.on_cpu_backward(q, k, v, tensors, ctx.sizes, ctx.spec, *pulls)
    return *grads, [None] * len(tensors), None if ctx.sizes else [], None, None


define("on_cpu", f"({OPERANDS}, bool with_lse) -> (Tensor out, Tensor lse)", attend, _fake)
define("on_cpu_backward", f"({OPERANDS}, Tensor grad, Tensor? grad_lse) -> Tensor[]", _backward, _backward_fake)
differentiable("on_cpu", _formula, _save)
differentiable("on_cpu_backward", no_second_derivative)
