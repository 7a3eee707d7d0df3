"""Paddle's two packed attention functions, on torch tensors.

qkv is [..., G + 2, kv heads, size], with k at -2 and v at -1. The query at [g, j] is head h = g * kv heads + j of the
result, and reads the keys of head h // G.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, batches, dispatch
from attnfuse.functional.arguments import bad
from attnfuse.functional.describe import Captured, Options

__all__ = ["flash_attn_qkvpacked", "flash_attn_varlen_qkvpacked"]

_SPREAD = 0x2545F4914F6CDD1D  # odd, so that near seeds and offsets give unrelated draws


def _operands(qkv: Any, dims: Sequence[str]) -> list[Tensor]:
    arguments.ranked("qkv", qkv, (*dims[:-2], "G + 2", "kv heads", dims[-1]))
    if qkv.shape[-3] < 3:
        raise bad("qkv", "have at least 3 slots in dimension -3", qkv.shape[-3])
    qkv = arguments.autocast(qkv)
    q, k, v = qkv[..., :-2, :, :].flatten(-3, -2), qkv.select(-3, -2), qkv.select(-3, -1)
    arguments.operands(("qkv", "qkv", "qkv"), q, k, v, dims, dims)
    return [q, k, v, qkv]


def _options(scale: Any, dropout: Any, causal: bool, training: bool, padded: bool) -> Options:
    dropout = arguments.number("dropout", dropout, 0, 1)
    return Options(
        None if scale is None else arguments.number("scale", scale),
        right=0 if causal else -1,
        dropout=dropout if training else 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        top_left=True,
        padded=padded,
    )


def _seed(q: Tensor, options: Options, fixed: Any, rng_name: str) -> Tensor | None:
    if options.dropout and fixed is not None:
        arguments.ranked("fixed_seed_offset", fixed, ("2",))
        arguments.shaped("fixed_seed_offset", fixed, (2,))
        seed, offset = fixed.to(q.device, torch.int64, non_blocking=q.is_cuda).unbind()
        return (seed * _SPREAD + offset) * _SPREAD & ((1 << 62) - 1)
    if options.dropout and rng_name:
        raise bad("rng_name", "be empty, as PyTorch has no named generators", repr(rng_name))
    return batches.draw_seed(q, options)


def _with_padding(offsets: Tensor, room: int) -> Tensor:
    """Offsets of twice as many sequences, of which the odd ones are the padding."""
    starts = torch.arange(offsets.shape[0], dtype=torch.int32, device=offsets.device) * room
    stops = starts[:-1] + (offsets[1:] - offsets[:-1]).clamp(0, room)
    return torch.cat([starts[:1], torch.stack([stops, starts[1:]], 1).flatten()])


def flash_attn_qkvpacked(
    qkv: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For qkv [batch, tokens, G + 2, kv heads, size]: the output [batch, tokens, heads, size], and weights or None."""
    operands, options = _operands(qkv, batches.DENSE), _options(None, dropout, causal, training, False)
    captured = Captured(seed=_seed(qkv, options, fixed_seed_offset, rng_name))
    found = dispatch.attend(operands, options, captured, [], dispatch.WEIGHTS if return_softmax else dispatch.OUT)
    return found[0], found[2] if return_softmax else None


def flash_attn_varlen_qkvpacked(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    scale: float | None,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    varlen_padded: bool = True,
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For qkv [tokens, G + 2, kv heads, size]: the output [tokens, heads, size], and weights or None.

    If `varlen_padded`, sequence b starts at b * max_seqlen, the offsets still sum the true lengths, and padding gets
    zeros. `causal` lets query i see the keys up to i.
    """
    operands, options = _operands(qkv, batches.RAGGED), _options(scale, dropout, causal, training, bool(varlen_padded))
    sizes = batches.check_sequences(qkv, qkv, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    if varlen_padded:
        count, room = sizes[0], qkv.shape[0] // sizes[0]
        for label, given in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
            if qkv.shape[0] != count * (room if isinstance(given, Tensor) else given):
                raise bad("qkv", f"have {count} * {label} ({given}) tokens if varlen_padded", qkv.shape[0])
        same, sizes = cu_seqlens_k is cu_seqlens_q, [2 * count, room, room]
        cu_seqlens_q = _with_padding(cu_seqlens_q, room)
        cu_seqlens_k = cu_seqlens_q if same else _with_padding(cu_seqlens_k, room)
    captured = Captured(cu_seqlens_q, cu_seqlens_k, seed=_seed(qkv, options, fixed_seed_offset, rng_name))
    found = dispatch.attend(operands, options, captured, sizes, dispatch.WEIGHTS if return_softmax else dispatch.OUT)
    return found[0], found[2][:: 2 if varlen_padded else 1] if return_softmax else None
