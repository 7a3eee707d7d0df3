"""Rotary embedding in PyTorch's operators."""

import torch
from torch import Tensor


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first channels of x [..., heads, size] in pairs, by the angles [..., pairs], in at least fp32."""
    half, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table.unsqueeze(-2).to(wide) for table in (cos, sin))
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    out = x.clone()
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out
