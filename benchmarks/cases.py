"""Seeded random attention problems, spelled as models spell them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.tools.calibration import probes
from benchmarks import mla

KINDS = ("prefill", "decode", "chunked", "masked", "mla", "training")
_MASKS = ("padding", "causal and padding", "window", "documents", "tensor", "bias", "alibi", "table", "cap")


@dataclass(frozen=True)
class Case:
    kind: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    channels: int
    mask: str  # "none", "causal", one of `_MASKS`, or for MLA "latent" or "rope"
    spelling: str  # "sdpa" or "by hand"
    dtype: str

    def fits(self) -> bool:
        """In the memory of one of 16 processes, whichever candidate runs."""
        scores, training = self.batch * self.heads * self.queries * self.keys, self.kind == "training"
        written = self.spelling == "by hand" or self.mask in ("bias", "alibi", "table")
        dense = self.mask not in ("none", "causal", "rope") and self.batch * self.queries * self.keys
        repeated = self.batch * self.heads * self.keys * self.channels
        return scores <= (1 << 28 if written else 1 << 31) >> training and max(repeated, dense) <= 1 << 28 >> training

    def inputs(self, device: str) -> list[Tensor]:
        b, h, n, m, d = self.batch, self.heads, self.queries, self.keys, self.channels
        torch.manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, dtype=getattr(torch, self.dtype))

        def heads(count: int, length: int, channels: int) -> Tensor:
            return (
                normal(b, count, length, channels) if length > n else normal(b, length, count, channels).transpose(1, 2)
            )

        if self.mask == "latent":
            return [heads(h, n, d), normal(b, m, 512), normal(b, m, 64), normal(h * 256, 512) * 512**-0.5]
        if self.mask == "rope":
            return [heads(h, n, d), heads(h, m, 128), heads(h, m, 128), heads(1, m, 64)]
        operands, at = [heads(h, n, d), *(heads(self.kv_heads, m, d) for _ in range(2))], torch.arange(m, device=device)
        if "padding" in self.mask:
            return [*operands, at < torch.linspace(m, 0.6 * m, b, device=device)[:, None]]
        if self.mask == "documents":
            return [*operands, torch.bucketize(at, (m * torch.tensor([0.1, 0.3, 0.35], device=device)).long())]
        if self.mask == "tensor":
            return [*operands, ((at[:, None] >= at) | (at < m // 2)).expand(b, 1, m, m).contiguous()]
        if self.mask == "table":
            return [*operands, normal(h, 129)]
        return [*operands, normal(1, h, n, m)] if self.mask == "bias" else operands

    def _mask(self, q: Tensor, data: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Which keys are kept, and what is added to their scores."""
        j = torch.arange(self.keys, device=q.device)
        i = j[self.keys - self.queries :, None]
        if self.mask == "alibi":
            slopes = 2 ** (-8 * torch.arange(1, self.heads + 1, device=q.device) / self.heads)
            return j <= i, (slopes[None, :, None, None] * (j - i)).to(q.dtype)
        if self.mask == "table":
            return None, data[None, :, (j - i).clamp(-64, 64) + 64]
        if self.mask == "bias":
            return None, data
        if "padding" in self.mask:
            return data[:, None, None] if self.mask == "padding" else data[:, None, None] & (j <= i), None
        if self.mask == "documents":
            return (j <= i) & (data[:, None] == data), None
        if self.mask == "window":
            return (j <= i) & (i - j < self.keys // 4), None
        return (data if self.mask in ("none", "tensor") else j <= i), None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, data: Tensor | None = None) -> Tensor:
        if self.mask == "latent":
            return mla.expanded(q, k, v, data)
        if self.mask == "rope":
            k, data = torch.cat([k, data.expand(*k.shape[:-1], 64)], -1), None
        if self.spelling == "sdpa" and self.mask in ("none", "causal", "rope") and self.queries in (1, self.keys):
            return F.scaled_dot_product_attention(q, k, v, is_causal=self.mask != "none", enable_gqa=True)
        k, v = (x[:, :, None].expand(-1, -1, self.heads // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        keep, bias = self._mask(q, data)
        if self.spelling == "sdpa":
            mask = keep if bias is None else bias if keep is None else bias.masked_fill(~keep, -math.inf)
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores = q @ k.mT * self.channels**-0.5
        scores = torch.tanh(scores / 30) * 30 if self.mask == "cap" else scores if bias is None else scores + bias
        scores = scores if keep is None else scores.masked_fill(~keep, torch.finfo(scores.dtype).min)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    def function(self) -> Callable[..., Tensor]:
        """Its result is laid out for the output projection."""
        return lambda *args: self.attend(*args).transpose(1, 2).contiguous()


def _draw(rng: random.Random, kind: str) -> Case:
    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def length(low: int, high: int) -> int:
        unit = rng.choice((1, 8, 128))
        return -(-between(low, high) // unit) * unit

    heads, kv_heads = rng.choice(((8, 8), (12, 12), (16, 16), (32, 32), (16, 2), (16, 4), (28, 4), (32, 8), (64, 8)))
    channels, spelling = rng.choice((64, 64, 64, 80, 96, 128, 128, 128, 128, 256)), rng.choice(("sdpa", "by hand"))
    batch, queries = between(1, 32), length(96, 8192)
    keys, mask = queries, rng.choice(("none", "causal"))
    if kind == "decode":
        batch, queries, keys, mask = between(1, 64), 1, length(128, 32768), rng.choice(("none", "padding"))
    elif kind == "chunked":
        batch, queries, mask = between(1, 8), length(4, 1024), rng.choice(("causal", "causal", "causal and padding"))
        keys = queries + length(256, 16384)
    elif kind == "masked" or (kind == "training" and rng.random() < 0.5):
        mask = rng.choice(_MASKS)
    elif kind == "mla":
        heads = kv_heads = rng.choice((16, 32, 64, 128))
        channels, mask = 192, rng.choice(("latent", "rope"))
        if mask == "latent":
            queries, keys, spelling = rng.choice((1, 1, 1, 2, 4)), length(256, 16384), "sdpa"
    spelling, dtype = "by hand" if mask == "cap" else spelling, rng.choice(("bfloat16", "bfloat16", "float16"))
    return Case(kind, batch, heads, kv_heads, queries, keys, channels, mask, spelling, dtype)


def draw(seed: int, total: int) -> list[Case]:
    """None of them has the sizes of a problem that calibration times."""
    rng, timed = random.Random(seed), (job.probe for batch in probes.batches() for job in batch)
    seen = {(p.batch * p.heads, p.group, p.queries, p.keys, p.channels + p.rope) for p in timed}

    def suits(c: Case) -> bool:
        return c.fits() and (c.batch * c.kv_heads, c.heads // c.kv_heads, c.queries, c.keys, c.channels) not in seen

    kinds = (KINDS[at % len(KINDS)] for at in range(total))
    return [next(case for _ in count() if suits(case := _draw(rng, kind))) for kind in kinds]
