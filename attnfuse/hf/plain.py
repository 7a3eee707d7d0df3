"""A call in PyTorch's own operators. Results are [batch, queries, heads, channels]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.hf.call import Call
from attnfuse.hf.sharing import Shared, once
from attnfuse.hf.visible import Visible, block
from attnfuse.patterns.memory import is_dtensor

_ROWS = 256  # of a block. PyTorch's CPU kernel is as fast on this many as on all


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _whole(call: Call) -> tuple[slice, slice]:
    return slice(0, call.q.shape[2]), slice(0, call.k.shape[2])


def _additive(visible: Visible, rows: slice, columns: slice, like: Tensor) -> Tensor | None:
    """Not boolean: for a wholly false row, cuDNN does not give zeros."""
    seen = visible.written_out(rows, columns, like.device)
    if seen is None:
        return None
    addend = like.new_zeros(()) if visible.addend is None else block(visible.addend, rows, columns).to(like.dtype)
    return torch.where(seen, addend, -math.inf)


def _can_steady(out: Tensor) -> bool:
    """What Dynamo sees, and what is exported, must be PyTorch's own call."""
    seen = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    return not (seen or is_dtensor(out) or torch._C._are_functorch_transforms_active())


def sdpa(call: Call, shared: Shared, repeats: bool = False, part: tuple[slice, slice] | None = None) -> Tensor:
    """With `repeats`, k and v are copied for each head. `part` holds some rows, and all the keys that they see."""
    q, k, v, visible, bias, _, numbers = call
    rows, columns = part or _whole(call)
    plain, mask = visible.is_plain and bias is None and part is None, None
    causal = plain and visible.high is not None
    if not plain:
        key = "additive", q.dtype, part and rows.start
        mask = once(shared, key, lambda: _additive(visible, rows, columns, q))
    if bias is not None:
        bias = block(bias, rows, columns).to(q.dtype)
        mask = (bias if mask is None else bias + mask).expand(-1, -1, -1, columns.stop - columns.start).contiguous()
    if part:
        q, k, v = q[:, :, rows], k[:, :, columns], v[:, :, columns]
    elif causal and k.shape[2] > q.shape[2]:  # a static cache. The flash kernel takes only a square
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if repeats:
        k, v = _repeated(k, q.shape[1]), _repeated(v, q.shape[1])
    grouped = bool(q.shape[1] != k.shape[1])
    out = F.scaled_dot_product_attention(
        q, k, v, mask, numbers.dropout, is_causal=causal, scale=numbers.scale, enable_gqa=grouped
    )
    if out.is_cuda and out.requires_grad and _can_steady(out):
        out = torch.ops.attnfuse.steady_gradient.default(out)
    return out.transpose(1, 2).contiguous()


def written_out(call: Call, part: tuple[slice, slice] | None = None) -> tuple[Tensor, Tensor]:
    """The result and the weights."""
    q, k, v, visible, bias, sink, numbers = call
    rows, columns = part or _whole(call)
    q, k, v = q[:, :, rows], _repeated(k[:, :, columns], q.shape[1]), _repeated(v[:, :, columns], q.shape[1])
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * numbers.scale
    if numbers.softcap:
        scores = (scores / numbers.softcap).tanh() * numbers.softcap
    for addend in (bias, visible.addend):
        if addend is not None:
            scores = scores + block(addend, rows, columns)
    seen = visible.written_out(rows, columns, q.device)
    if seen is not None:
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    if sink is None:
        weights = scores.softmax(-1)
    else:
        column = block(sink, rows, columns).to(scores.dtype).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    weights = F.dropout(weights.to(v.dtype), numbers.dropout, training=numbers.dropout > 0)
    out = weights @ v
    if seen is not None and sink is None:  # after the product, so that the backend still finds plain attention
        empty = ~seen.any(-1, keepdim=True)
        out, weights = out.masked_fill(empty, 0.0), weights.masked_fill(empty, 0.0)
    return out.transpose(1, 2).contiguous(), weights


def _parts(visible: Visible, queries: int, keys: int) -> list[tuple[slice, slice]]:
    """Blocks of rows, each with the keys that it may see: at least one, if only a hidden one."""
    found = []
    for top in range(0, queries, _ROWS):
        rows, start, stop = slice(top, min(top + _ROWS, queries)), 0, keys
        if visible.low is not None:
            start = max(start, top + visible.low)
        if visible.high is not None:
            stop = min(stop, rows.stop + visible.high)
        if visible.first is not None and visible.last is not None:
            start = max(start, int(visible.first[:, :, rows].min()))
            stop = min(stop, int(visible.last[:, :, rows].max()) + 1)
        start = min(start, keys - 1)
        found.append((rows, slice(start, max(stop, start + 1))))
    return found


def attend(call: Call, shared: Shared, traced: bool, repeats: bool = False) -> Tensor:
    """On a CPU it goes block by block, which skips what the band and the documents hide."""
    visible, queries, keys = call.visible, call.q.shape[2], call.k.shape[2]
    bounded = visible.low is not None or visible.high is not None or visible.first is not None
    gains = not call.suits_sdpa or (bounded and not visible.is_plain)
    if traced or not (gains and call.q.is_cpu and queries > _ROWS and keys and call.q.numel()):
        return sdpa(call, shared, repeats) if call.suits_sdpa else written_out(call)[0]
    parts = once(shared, "parts", lambda: _parts(visible, queries, keys))
    return torch.cat([sdpa(call, shared, False, p) if call.suits_sdpa else written_out(call, p)[0] for p in parts], 1)
