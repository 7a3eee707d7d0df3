"""Stands in for flash-attn: operators with the schemas of versions 2.8 and 3, computed by hand, and a Function."""

import math
import re
from itertools import pairwise
from pathlib import Path

import torch

_WINDOW = "int window_size_left, int window_size_right, float softcap, Tensor? alibi_slopes"
_SETTINGS = f"float dropout_p, float softmax_scale, bool causal, {_WINDOW}"
_DEFAULTS = _SETTINGS.replace("left", "left=-1").replace("right", "right=-1").replace("cap", "cap=0.") + "=None"
_OFFSETS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_SAVED = "Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse"
_GRADS = "Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv"
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"
_MANUAL = (Path(__file__).parents[2] / "docs" / "performance-models.md").read_text()
_FORWARD_3 = " ".join(re.search(r"flash_attn_3::_flash_attn_forward(\(.*?\))", _MANUAL, re.DOTALL)[1].split())
SCHEMAS = {
    "flash_attn::_flash_attn_forward": f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}, bool return_softmax) -> {_FOUR}",
    "flash_attn::_flash_attn_varlen_forward": (
        f"(Tensor q, Tensor k, Tensor v, {_OFFSETS}, {_DEFAULTS}, bool return_softmax=False, "
        "Tensor? block_table=None, Tensor? leftpad_k=None, Tensor? seqused_k=None, bool zero_tensors=False, "
        f"SymInt num_splits=0) -> {_FOUR}"
    ),
    "flash_attn::_flash_attn_backward": (
        f"({_SAVED}, {_GRADS}, {_SETTINGS}, bool deterministic, Tensor? rng_state=None) -> Tensor"
    ),
    "flash_attn::_flash_attn_varlen_backward": (
        f"({_SAVED}, {_GRADS}, {_OFFSETS}, {_SETTINGS}, bool deterministic, Tensor? rng_state=None) -> Tensor"
    ),
    "flash_attn_3::_flash_attn_forward": f"{_FORWARD_3} -> {_FOUR}",
}


def _keys(x, at, given):
    """Those of one sequence."""
    table = given.get("block_table", given.get("page_table"))
    offsets, rows, used, skipped = map(given.get, ("cu_seqlens_k", "kv_batch_idx", "seqused_k", "leftpad_k"))
    if table is not None:
        x = x[table[at].long()].flatten(0, 1)
        x = x if used is not None or offsets is None else x[: offsets[at + 1] - offsets[at]]
    else:
        x = x[at if rows is None else rows[at]] if offsets is None else x[offsets[at] : offsets[at + 1]]
    return x[None if skipped is None else skipped[at] : None if used is None else used[at]]


def attend(q, k, v, softmax_scale=None, causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0, **rest):
    """The output and the log-sum-exp."""
    starts, slopes, parts = rest.get("cu_seqlens_q"), rest.get("alibi_slopes"), []
    left = -1 if window_size_left >= (rest.get("max_seqlen_k") or math.inf) else window_size_left
    right = 0 if causal else window_size_right
    for at, rows in enumerate(q if starts is None else [q[a:b] for a, b in pairwise(starts.tolist())]):
        keys, values = (_keys(x, at, rest).repeat_interleave(q.shape[-2] // x.shape[-2], 1) for x in (k, v))
        scores = torch.einsum("ihc,jhc->hij", rows, keys) * (softmax_scale or q.shape[-1] ** -0.5)
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        key = torch.arange(len(keys), device=q.device)
        ahead = key - torch.arange(len(keys) - len(rows), len(keys), device=q.device)[:, None]
        if slopes is not None:  # the causal kernels count from the first key
            spans = left < 0 or (starts is None and left >= len(keys))
            slope = (slopes if slopes.ndim == 1 else slopes[at])[:, None, None]
            scores = scores + slope * (key if spans and right == 0 else -ahead.abs())
        scores = scores.masked_fill(((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0)), -math.inf)
        parts.append((torch.einsum("hij,jhc->ihc", torch._safe_softmax(scores, -1), values), scores.logsumexp(-1)))
    outs, lses = zip(*parts, strict=True)
    return (torch.stack(outs), torch.stack(lses)) if starts is None else (torch.cat(outs), torch.cat(lses, 1))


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
    """On qkv [..., 3, heads, size]. `offsets` are the operators' four arguments, or none. `settings` end in slopes."""

    @staticmethod
    def forward(ctx, qkv, offsets, settings):
        forward = two._flash_attn_varlen_forward if offsets else two._flash_attn_forward
        out, lse, _, rng_state = forward(*qkv.unbind(-3), *offsets, *settings, False)
        ctx.save_for_backward(qkv, out, lse, rng_state)
        ctx.offsets, ctx.settings = offsets, settings
        return out

    @staticmethod
    def backward(ctx, dout):
        qkv, out, lse, rng_state = ctx.saved_tensors
        dqkv = torch.empty_like(qkv)
        backward = two._flash_attn_varlen_backward if ctx.offsets else two._flash_attn_backward
        grads = [dqkv.select(-3, at) for at in range(3)]
        backward(dout, *qkv.unbind(-3), out, lse, *grads, *ctx.offsets, *ctx.settings, False, rng_state=rng_state)
        return dqkv, None, None
