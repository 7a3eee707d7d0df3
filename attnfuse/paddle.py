"""Paddle's two packed attention functions, on torch tensors.

qkv is `[..., G + 2, kv heads, size]`, with k at -2 and v at -1. The query at `[g, j]` is head `h = g * kv heads + j` of
the result, and reads the keys of head `h // G`. Both functions return `(out, weights)`, where the weights are `None`
unless `return_softmax` is set.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, calls, sequences
from attnfuse.functional.arguments import bad
from attnfuse.ir.conventions import OUT, WEIGHTS, Captured, Conventions
from attnfuse.runtime import draws

__all__ = ["flash_attn_qkvpacked", "flash_attn_varlen_qkvpacked"]

_SPREAD = 0x2545F4914F6CDD1D  # odd, so that near seeds and offsets give unrelated draws


def _checked(qkv: Any, dims: Sequence[str]) -> Tensor:
    """Checks qkv, and returns it in a layout in which the heads of q are evenly spaced."""
    arguments.ranked("qkv", qkv, (*dims[:-2], "G + 2", "kv heads", dims[-1]))
    if qkv.shape[-3] < 3:
        raise bad("qkv", "have at least 3 slots in dimension -3", qkv.shape[-3])
    qkv = arguments.autocast(qkv)
    arguments.operands(("qkv", "qkv", "qkv"), *[qkv.select(-3, 0)] * 3, dims, dims)  # type: ignore[call-arg]
    return qkv if qkv.stride(-3) == qkv.shape[-2] * qkv.stride(-2) else qkv.contiguous()


def _conventions(scale: Any, dropout: Any, causal: bool, training: bool) -> Conventions:
    dropout = arguments.number("dropout", dropout, 0, 1)
    return Conventions(
        arguments.scale("scale", scale),
        right=0 if causal else -1,
        dropout=dropout if training else 0.0,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        top_left=True,
    )


def _seed(q: Tensor, conventions: Conventions, fixed: Any, rng_name: str) -> Tensor | None:
    if conventions.dropout and fixed is not None:
        arguments.ranked("fixed_seed_offset", fixed, ("2",))
        arguments.shaped("fixed_seed_offset", fixed, (2,))
        seed, offset = fixed.to(q.device, torch.int64, non_blocking=q.is_cuda).unbind()
        return (seed * _SPREAD + offset) * _SPREAD & ((1 << 62) - 1)
    if conventions.dropout and rng_name:
        raise bad("rng_name", "be empty, as PyTorch has no named generators", repr(rng_name))
    return draws.seed(q) if conventions.dropout else None


def _with_padding(query_offsets: Tensor, key_offsets: Tensor, room: int) -> Sequence[Tensor]:
    lengths = torch.stack([query_offsets, key_offsets]).diff().clamp(-1, room + 1)
    starts = torch.arange(query_offsets.shape[0], dtype=torch.int32, device=query_offsets.device) * room
    return sequences.cut_apart(starts, starts, *lengths)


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
    """Computes attention over qkv `[batch, tokens, G + 2, kv heads, head_dim]`.

    The output is `[batch, tokens, heads, head_dim]`. `causal` is aligned top left, so query i sees the keys up to i.
    `dropout` acts only if `training`, and `fixed_seed_offset`, a tensor of two integers, fixes its draws. A named
    generator (`rng_name`) is refused, and `name` is ignored.
    """
    qkv, conventions = _checked(qkv, sequences.DENSE), _conventions(None, dropout, causal, training)
    captured = Captured(seed=_seed(qkv, conventions, fixed_seed_offset, rng_name))
    found = calls.attend([qkv], conventions, captured, [], WEIGHTS if return_softmax else OUT, "qkv")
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
    """Computes `flash_attn_qkvpacked` on sequences that lie end to end, between offsets `[batch + 1]`.

    qkv is `[tokens, G + 2, kv heads, head_dim]`, and the output is `[tokens, heads, head_dim]`. If `varlen_padded`,
    sequence b starts at `b * max_seqlen`, the offsets still sum the true lengths, and padding gets zeros.
    """
    qkv, conventions = _checked(qkv, sequences.VARLEN), _conventions(scale, dropout, causal, training)
    given = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    where, sizes = sequences.check_sequences(qkv, qkv, given, padded=varlen_padded)
    offsets: Any = where[:2]
    if varlen_padded:
        count, room = sizes[0], qkv.shape[0] // max(sizes[0], 1)
        for label, most in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
            if qkv.shape[0] != count * (room if isinstance(most, Tensor) else most):
                raise bad("qkv", f"have {count} * {label} ({most}) tokens if varlen_padded", qkv.shape[0])
        sizes = [sequences.PARTS * count, room, room]
        offsets = _with_padding(offsets[0], offsets[1], room)
    captured = Captured(offsets[0], offsets[1], seed=_seed(qkv, conventions, fixed_seed_offset, rng_name))
    found = calls.attend([qkv], conventions, captured, sizes, WEIGHTS if return_softmax else OUT, "qkv")
    return found[0], found[2][:: 3 if varlen_padded else 1] if return_softmax else None
