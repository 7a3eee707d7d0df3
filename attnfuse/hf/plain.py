"""A layer as a model would spell it, for whoever must see PyTorch's own operators or the weights.

Results are [batch, queries, heads, channels].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.hf.layer import Layer
from attnfuse.ir.sdpa import SAFE_FILL
from attnfuse.runtime.modes import constant
from attnfuse.runtime.pytorch import repeated


def _addend(layer: Layer, dtype: torch.dtype) -> Tensor | None:
    """The mask and the bias. Not boolean: for a wholly false row, cuDNN does not give zeros."""
    (q, k, _, visible, bias, *_), addend = layer, layer.visible.addend
    if addend is not None and layer.numbers.additive:
        visible = visible.with_dense(None)
    seen, bias = visible.written_out(q.shape[2], k.shape[2], q.device), None if bias is None else bias.to(dtype)
    if addend is None and seen is None:
        return bias
    mask = q.new_zeros((), dtype=dtype) if addend is None else addend[..., : k.shape[2]]
    if seen is not None:  # beside a bias, "sdpa" too hides a key with a finite number
        mask = torch.where(seen, mask, -math.inf if bias is None else max(SAFE_FILL, torch.finfo(mask.dtype).min))
    return mask.to(dtype) if bias is None else bias + mask.to(dtype)


def sdpa(layer: Layer) -> Tensor:
    q, k, v, visible, bias, _, numbers = layer
    plain = visible.is_plain and bias is None
    causal, mask = plain and visible.high is not None, None if plain else _addend(layer, q.dtype)
    if mask is not None and bias is not None:
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    if causal and k.shape[2] > q.shape[2]:  # a static cache. The flash kernel takes only a square
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    grouped = bool(q.shape[1] != k.shape[1])
    out = F.scaled_dot_product_attention(
        q, k, v, mask, numbers.dropout, is_causal=causal, scale=numbers.scale, enable_gqa=grouped
    )
    return out.transpose(1, 2).contiguous()


def written_out(layer: Layer) -> tuple[Tensor, Tensor]:
    """The result and the weights."""
    q, k, v, visible, _, sink, numbers = layer
    k, v = repeated(k, q.shape[1]), repeated(v, q.shape[1])
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * numbers.scale
    if numbers.softcap:
        scores = (scores / numbers.softcap).tanh() * numbers.softcap
    empty = None
    if numbers.additive and (addend := _addend(layer, scores.dtype)) is not None:
        empty = (addend == -math.inf).all(-1, keepdim=True)
        scores = scores + addend.masked_fill(empty, 0.0)
    elif (seen := visible.written_out(q.shape[2], k.shape[2], q.device)) is not None:
        if visible.addend is not None:
            scores = scores + visible.addend[..., : k.shape[2]]
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
        empty = ~seen.any(-1, keepdim=True) if sink is None else None
    if sink is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sink.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    weights = F.dropout(weights.to(v.dtype), numbers.dropout, training=numbers.dropout > 0)
    out = weights @ v
    if empty is not None:  # after the product, so that the backend still finds plain attention
        out, weights = out.masked_fill(empty, 0.0), weights.masked_fill(empty, 0.0)
    return out.transpose(1, 2).contiguous(), weights


@constant
def _has_a_fallback() -> bool:
    """Under `sdpa_kernel`, only the math kernel is sure to take a call."""
    return torch.backends.cuda.math_sdp_enabled()


def attend(layer: Layer) -> Tensor:
    return sdpa(layer) if layer.suits_sdpa and _has_a_fallback() else written_out(layer)[0]
