"""Stands in for flash-attn: operators with the schemas of versions 2.8 and 3, computed by hand, and a Function."""

import math
import re
from itertools import pairwise
from pathlib import Path

import torch

_WINDOW = "int window_size_left, int window_size_right, float softcap, Tensor? alibi_slopes"
_SETTINGS = f"float dropout_p, float softmax_scale, bool causal, {_WINDOW}"
_OFFSETS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_SAVED = "Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse"
_GRADS = "Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_MANUAL = (Path(__file__).parents[2] / "docs" / "performance-models.md").read_text()
_FORWARD_3 = " ".join(re.search(r"flash_attn_3::_flash_attn_forward(\(.*?\))", _MANUAL, re.DOTALL)[1].split())
SCHEMAS = {
    "flash_attn::_flash_attn_forward": f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}, bool return_softmax) -> {_FOUR}",
    "flash_attn::_flash_attn_varlen_forward": (
        f"(Tensor q, Tensor k, Tensor v, {_OFFSETS}, {_SETTINGS}, bool return_softmax=False, "
        f"Tensor? block_table=None, Tensor? seqused_k=None, bool zero_tensors=False) -> {_FOUR}"
    ),
    "flash_attn::_flash_attn_backward": (
        f"({_SAVED}, {_GRADS}, {_SETTINGS}, bool deterministic, Tensor? rng_state=None) -> Tensor"
    ),
    "flash_attn::_flash_attn_varlen_backward": (
        f"({_SAVED}, {_GRADS}, {_OFFSETS}, {_SETTINGS}, bool deterministic, Tensor? rng_state=None) -> Tensor"
    ),
    "flash_attn_3::_flash_attn_forward": f"{_FORWARD_3} -> {_FOUR}",
}


def attend(q, k, v, softmax_scale=None, causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0, **rest):
    """The output and the log-sum-exp."""
    if (starts := rest.get("cu_seqlens_q")) is not None:
        cuts = zip(pairwise(starts.tolist()), pairwise(rest["cu_seqlens_k"].tolist()), strict=True)
        settings = softmax_scale, causal, window_size_left, window_size_right, softcap
        parts = [attend(q[None, a:b], k[None, c:d], v[None, c:d], *settings) for (a, b), (c, d) in cuts]
        return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihc,bjhc->bhij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    at = torch.arange(k.shape[1], device=q.device)
    ahead = at - torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[:, None]
    right = 0 if causal else window_size_right
    hidden = ((ahead > right) & (right >= 0)) | ((-ahead > window_size_left) & (window_size_left >= 0))
    scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("bhij,bjhc->bihc", torch._safe_softmax(scores, -1), v), scores.logsumexp(-1)


def _results(name, given):
    q = given["q"]
    lse = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
    return torch.empty_like(q), lse, q.new_empty(0), q.new_zeros(0 if "_3" in name else 2, dtype=torch.int64)


def _forward(name, given):
    (out, lse, *rest), found = _results(name, given), attend(**given)
    return out.copy_(found[0]), lse.copy_(found[1] if "_3" in name else found[1].nan_to_num(neginf=math.inf)), *rest


def _backward(name, given):
    leaves = [given.pop(x) for x in "qkv"]
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in leaves]
        grads = torch.autograd.grad(attend(*leaves, **given)[0], leaves, given["dout"])
    for x, grad in zip("qkv", grads, strict=True):
        given[f"d{x}"].copy_(grad)
    return given["softmax_lse"].clone()


def _by_name(function, name):
    names = [x.name for x in torch._C.parse_schema(name + SCHEMAS[name]).arguments]
    return lambda *args, **kwargs: function(name, dict(zip(names, args, strict=False)) | kwargs)


for _name, _schema in SCHEMAS.items():
    _writes = "backward" in _name
    torch.library.define(_name, _schema)
    torch.library.impl(_name, "default", _by_name(_backward if _writes else _forward, _name))
    _fake = (lambda _, given: torch.empty_like(given["softmax_lse"])) if _writes else _results
    torch.library.register_fake(_name, _by_name(_fake, _name))
two, three = torch.ops.flash_attn, torch.ops.flash_attn_3


class Packed(torch.autograd.Function):
    """On qkv [..., 3, heads, size]. `offsets` are the operators' four arguments, or none."""

    @staticmethod
    def forward(ctx, qkv, offsets, settings):
        forward = two._flash_attn_varlen_forward if offsets else two._flash_attn_forward
        out, lse, _, rng_state = forward(*qkv.unbind(-3), *offsets, *settings, None, False)
        ctx.save_for_backward(qkv, out, lse, rng_state)
        ctx.offsets, ctx.settings = offsets, settings
        return out

    @staticmethod
    def backward(ctx, dout):
        qkv, out, lse, rng_state = ctx.saved_tensors
        dqkv = torch.empty_like(qkv)
        backward = two._flash_attn_varlen_backward if ctx.offsets else two._flash_attn_backward
        grads = [dqkv.select(-3, at) for at in range(3)]
        backward(dout, *qkv.unbind(-3), out, lse, *grads, *ctx.offsets, *ctx.settings, None, False, rng_state=rng_state)
        return dqkv, None, None
