"""Rotary embedding in PyTorch's operators, with the names and results of flash-attn's module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments
from attnfuse.functional.arguments import bad
from attnfuse.functional.sequences import DENSE, VARLEN
from attnfuse.runtime.rotary import turn


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates each pair of channels by a right angle."""
    pairs, dim = (x.unflatten(-1, (-1, 2)), -1) if interleaved else (x.unflatten(-1, (2, -1)), -2)
    return torch.stack([-pairs.select(dim, 1), pairs.select(dim, 0)], dim).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates x [batch, tokens, heads, head_dim] by the angles of its own tokens, [(batch,) tokens, pairs]."""
    return turn(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def _turned(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, starts: Any, offsets: Tensor | None = None
) -> Tensor:
    arguments.ranked("x", x, DENSE if offsets is None else VARLEN)
    arguments.ranked("cos", cos, ("positions", "rotary size / 2"))
    arguments.shaped("sin", sin, cos.shape)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise bad("cos", f"have at most {x.shape[-1] // 2} columns", cos.shape[1])
    tokens, each = x.shape[-3], isinstance(starts, Tensor)
    if offsets is None and not each:
        if not 0 <= starts <= len(cos) - tokens:
            raise bad("cos", f"have the positions from {starts} to {starts + tokens - 1}", f"{len(cos)} positions")
        return turn(x, cos[starts : starts + tokens].detach(), sin[starts : starts + tokens].detach(), interleaved)
    positions = torch.arange(tokens, device=x.device)
    if offsets is None:
        positions = positions + starts[:, None]
    else:
        sequence = torch.searchsorted(offsets[1:-1].long(), positions, right=True)
        inside = (positions >= offsets[0]) & (positions < offsets[-1])
        positions = (positions - offsets[sequence] + (starts[sequence] if each else starts)) * inside
    cos, sin = (
        table.detach().index_select(0, positions.flatten()).unflatten(0, positions.shape) for table in (cos, sin)
    )
    return turn(x, cos, sin, interleaved)


def _written(x: Tensor, turned: Tensor) -> Tensor:
    """Copies `turned` into `x` unseen by autograd, as flash-attn's kernels do, so `x` may be a leaf or one of many
    views.
    """
    x.data.copy_(turned.detach())
    return turned if turned.requires_grad else x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates x by the tables `cos` and `sin` [positions, pairs], which get no gradient.

    x is [batch, tokens, heads, head_dim], or [tokens, heads, head_dim] with `cu_seqlens`. Each sequence starts at the
    position `seqlen_offsets`.
    """
    turned = _turned(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return _written(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def _in_parts(
    x: Tensor, heads: Sequence[int], tables: Sequence[tuple[Tensor, Tensor]], interleaved: bool, starts: Any
) -> Tensor:
    """Splits the heads into runs of the sizes `heads`, and rotates each leading run by its own tables, in place."""
    parts = list(x.flatten(2, -2).split(list(heads), 2))
    parts[: len(tables)] = [
        _turned(part, *each, interleaved, starts) for part, each in zip(parts, tables, strict=False)
    ]
    return _written(x, torch.cat(parts, 2).view(x.shape))


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in qkv [batch, tokens, 3, heads, head_dim].

    qkv may also be [batch, tokens, `num_heads_q` + 2 * kv heads, head_dim].
    """
    heads = shared = qkv.shape[-2]
    if qkv.ndim == 4:
        heads = arguments.counted("num_heads_q", num_heads_q, 1)
        shared = (shared - heads) // 2
    tables = (cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    return _in_parts(qkv, (heads, shared, shared), tables, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in kv [batch, tokens, 2, heads, head_dim]."""
    return _in_parts(kv, [kv.shape[-2]] * 2, [(cos, sin)], interleaved, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the rotary tables, and rotates q and k in place. With a `scale_base` it is XPos.

    Models derive from it and read its tables, so the attributes have flash-attn's names.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cos_cached: Any
    _sin_cached: Any
    _cos_k_cached: Any
    _sin_k_cached: Any

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = self._cos_k_cached = self._sin_k_cached = None

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype)
        if fits and not (held.is_inference() and self.training):
            return
        # A model that is cast to 16 bits has rounded its buffer too coarsely for late positions.
        rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        tables, self._seq_len_cached = [f(positions * rates) for f in (torch.cos, torch.sin)], seqlen
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((x / decay).to(dtype) for x in tables)
            tables = [x * decay for x in tables]
        self._cos_cached, self._sin_cached = (x.to(dtype) for x in tables)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates a packed qkv. With `kv`, the first argument is q alone, and both are returned.

        The first call with a tensor of offsets needs `max_seqlen`.
        """
        if max_seqlen is not None or not isinstance(seqlen_offset, Tensor):
            needed: Any = qkv.shape[1] + seqlen_offset if max_seqlen is None else max_seqlen
            self._update_cos_sin_cache(needed, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise bad("max_seqlen", "be given with the first tensor of offsets", None)
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
