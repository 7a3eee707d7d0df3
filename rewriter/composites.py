"""Writes out torch.nn's fast paths, which hide an attention inside one operator, so that lowering can see it."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projected = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (num_head, embed_dim // num_head)).transpose(1, 2) for x in projected)
    scores = q @ k.mT / math.sqrt(embed_dim // num_head)
    if mask is not None:  # the operator hides a key wherever the mask is not zero, whatever the value
        padding = mask.ndim == 2 and mask_type == 1
        scores = scores.masked_fill((mask[:, None, None] if padding else mask).to(torch.bool), -math.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return out, None if not need_weights else weights.mean(1) if average_attn_weights else weights


def _encoder_layer(src: Tensor, *args: Any, mask: Tensor | None = None, mask_type: int | None = None) -> Tensor:
    embed_dim, heads, *projections = args[:6]
    use_gelu, norm_first, eps, gain_1, shift_1, gain_2, shift_2, weight_1, bias_1, weight_2, bias_2, *rest = args[6:]
    mask, mask_type = rest[0] if rest else mask, rest[1] if len(rest) > 1 else mask_type

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, embed_dim, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:  # on a GPU, this operator's GELU is the approximate one
        hidden = torch._addmm_activation(bias_1, x.flatten(0, 1), weight_1.t(), use_gelu=use_gelu)
        return F.linear(hidden, weight_2, bias_2).view(x.shape)

    x = src
    for step, gain, shift in ((attend, gain_1, shift_1), (feed_forward, gain_2, shift_2)):
        if norm_first:
            x = x + step(F.layer_norm(x, [embed_dim], gain, shift, eps))
        else:
            x = F.layer_norm(x + step(x), [embed_dim], gain, shift, eps)
    return x


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    torch._C._autograd._get_data_attr: Tensor.detach,  # type: ignore[attr-defined]
    torch._native_multi_head_attention: _multi_head_attention,
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
