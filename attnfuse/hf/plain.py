"""A call in PyTorch's own operators. Results are [batch, queries, heads, channels]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.hf import compilers
from attnfuse.hf.call import Call
from attnfuse.hf.sharing import Shared, once, unrecorded
from attnfuse.hf.visible import Visible, block
from attnfuse.ir.attention import ABSORBING
from attnfuse.ir.sdpa import ABSORBS, LARGEST_LOGIT, SAFE_FILL, largest_score
from attnfuse.patterns.memory import is_dtensor

_ROWS = 256  # of a block. PyTorch's CPU kernel is as fast on this many as on all


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _whole(call: Call) -> tuple[slice, slice]:
    return slice(0, call.q.shape[2]), slice(0, call.k.shape[2])


def _fill(dtype: torch.dtype) -> float:
    return max(SAFE_FILL, torch.finfo(dtype).min)


def _settled(addend: Tensor, dtype: torch.dtype) -> Tensor:
    """For SDPA in `dtype`. A row that absorbs its scores must overflow neither in the cast nor in SDPA's kernels."""
    top = addend.amax(-1, keepdim=True)
    limit = ABSORBING if addend.is_cpu else ABSORBS[torch.float32]  # the CPU's kernel adds as eager attention does
    absorbs = (top <= max(limit, torch.finfo(dtype).min)) & (top > -math.inf)
    return addend.to(dtype).masked_fill(absorbs, -math.inf).masked_fill_(absorbs & (addend == top), _fill(dtype))


def _additive(call: Call, rows: slice, columns: slice, dtype: torch.dtype) -> Tensor | None:
    """All of the mask but the bias. Not boolean: for a wholly false row, cuDNN does not give zeros."""
    visible, addend = call.visible, call.visible.addend
    if addend is not None and call.numbers.additive:
        visible = visible.with_dense(None)
    seen = visible.written_out(rows, columns, call.q.device)
    if addend is None and seen is None:
        return None
    mask = call.q.new_zeros((), dtype=dtype) if addend is None else block(addend, rows, columns)
    if seen is not None:  # beside a bias, "sdpa" too hides a key with a finite number
        mask = torch.where(seen, mask, -math.inf if call.bias is None else _fill(mask.dtype))
    if addend is not None and call.numbers.additive and not compilers.wants_pytorch():
        return _settled(mask, dtype)
    return mask.to(dtype)


def _addend(call: Call, shared: Shared, part: tuple[slice, slice] | None, dtype: torch.dtype) -> Tensor | None:
    """The mask and the bias."""
    rows, columns = part or _whole(call)
    key = "additive", dtype, call.bias is None, call.numbers.additive, part and rows.start
    mask = once(shared, key, lambda: _additive(call, rows, columns, dtype))
    if call.bias is None:
        return mask
    bias = block(call.bias, rows, columns).to(dtype)
    return bias if mask is None else bias + mask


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
        mask = _addend(call, shared, part, q.dtype)
    if mask is not None and bias is not None:
        mask = mask.expand(-1, -1, -1, columns.stop - columns.start).contiguous()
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
    q, k, v, visible, _, sink, numbers = call
    rows, columns = part or _whole(call)
    q, k, v = q[:, :, rows], _repeated(k[:, :, columns], q.shape[1]), _repeated(v[:, :, columns], q.shape[1])
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * numbers.scale
    if numbers.softcap:
        scores = (scores / numbers.softcap).tanh() * numbers.softcap
    empty = None
    if numbers.additive and (addend := _addend(call, {}, part, scores.dtype)) is not None:
        empty = (addend == -math.inf).all(-1, keepdim=True)
        scores = scores + addend.masked_fill(empty, 0.0)
    elif (seen := visible.written_out(rows, columns, q.device)) is not None:
        if visible.addend is not None:
            scores = scores + block(visible.addend, rows, columns)
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
        empty = ~seen.any(-1, keepdim=True) if sink is None else None
    if sink is None:
        weights = scores.softmax(-1)
    else:
        column = block(sink, rows, columns).to(scores.dtype).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    weights = F.dropout(weights.to(v.dtype), numbers.dropout, training=numbers.dropout > 0)
    out = weights @ v
    if empty is not None:  # after the product, so that the backend still finds plain attention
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


def _spoils_gradients(call: Call, shared: Shared) -> bool:
    """Whether the backward of SDPA's fused CPU kernel would lose a row's sum of weights beside its best logit."""
    if not call.trains or call.numbers.dropout or (call.bias is not None and call.bias.requires_grad):
        return False
    if torch._C._are_functorch_transforms_active():  # under which the values cannot be read
        return True
    limit = LARGEST_LOGIT[call.q.itemsize]
    if largest_score(call.q, call.k) * call.numbers.scale > limit:
        return True
    addend = _addend(call, shared, None, call.q.dtype) if call.numbers.additive else None
    return addend is not None and bool((addend.amax(-1).nan_to_num(neginf=0.0).abs() > limit).any())


@compilers.constant
def _has_a_fallback() -> bool:
    """Under `sdpa_kernel`, only the math kernel is sure to take a call."""
    return torch.backends.cuda.math_sdp_enabled()


def attend(call: Call, shared: Shared, traced: bool, repeats: bool = False) -> Tensor:
    """On a CPU it goes block by block, which skips what the band and the documents hide."""
    visible, queries, keys = call.visible, call.q.shape[2], call.k.shape[2]
    on_host = not traced and call.q.is_cpu and keys and call.q.numel()
    suits = call.suits_sdpa and _has_a_fallback()
    suits = suits and not (on_host and unrecorded(lambda: _spoils_gradients(call, shared)))
    bounded = visible.low is not None or visible.high is not None or visible.first is not None
    gains = not suits or (bounded and not visible.is_plain)
    if call.bias is not None and (visible.present is not None or visible.dense is not None):
        gains = False  # a row may average all keys
    if not (on_host and gains and queries > _ROWS):
        return sdpa(call, shared, repeats) if suits else written_out(call)[0]
    parts = once(shared, "parts", lambda: _parts(visible, queries, keys))
    return torch.cat([sdpa(call, shared, False, p) if suits else written_out(call, p)[0] for p in parts], 1)
