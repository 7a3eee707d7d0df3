"""Seeded random attention problems, spelled as models spell them."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.tools.calibration import probes
from benchmarks import mla

KINDS = ("prefill", "decode", "chunked", "masked", "mla", "training")
ORDINARY = ("bias", "dropout", "cross", "one KV head", "odd heads", "ragged", "paged", "prefill", "decode", "masked")
_PAGE = 16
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
    mask: str  # "none", "causal", "ragged", "paged", one of `_MASKS`, or for MLA "latent" or "rope"
    spelling: str  # "sdpa" or "by hand"
    dtype: str
    backward: bool = False
    dropout: float = 0.0

    def fits(self) -> bool:
        """In the memory of one of 16 processes, whichever candidate runs."""
        scores, training = self.batch * self.heads * self.queries * self.keys, self.backward
        written = self.spelling == "by hand" or self.mask in ("bias", "alibi", "table")
        dense = self.mask not in ("none", "causal", "rope", "ragged") and self.batch * self.queries * self.keys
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
        if self.mask == "paged":
            pages = torch.randperm(b * m // _PAGE, device=device).view(b, -1)
            caches = (normal(pages.numel(), _PAGE, self.kv_heads, d) for _ in range(2))
            return [heads(h, n, d), *caches, torch.linspace(m, 0.3 * m, b, device=device).long(), pages]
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
        i = torch.arange(self.keys - self.queries, self.keys, device=q.device)[:, None]
        if self.mask == "paged":
            return j < data[:, None, None, None], None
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

    def for_sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, data: Tensor | None = None, pages: Tensor | None = None
    ) -> tuple[Any, ...]:
        """The arguments of the call, to which `enable_gqa` is to be added if it has no mask."""
        if pages is not None:
            k, v = (x[pages].flatten(1, 2).transpose(1, 2) for x in (k, v))
        if self.mask == "none" or (self.mask in ("causal", "rope") and self.queries in (1, self.keys)):
            return q, k, v, None, self.dropout, self.mask != "none"
        keep, bias = self._mask(q, data)
        mask = keep if bias is None else bias if keep is None else bias.masked_fill(~keep, -math.inf)
        return q, self._repeated(k), self._repeated(v), mask, self.dropout

    def _repeated(self, x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, self.heads // x.shape[1], -1, -1).flatten(1, 2)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, data: Tensor | None = None, pages: Tensor | None = None
    ) -> Tensor:
        if pages is not None:
            k, v = (x[pages].flatten(1, 2).transpose(1, 2) for x in (k, v))
        if self.mask == "latent":
            return mla.expanded(q, k, v, data)
        if self.mask == "rope":
            k, data = torch.cat([k, data.expand(*k.shape[:-1], 64)], -1), None
        if self.spelling == "sdpa":
            given = self.for_sdpa(q, k, v, data)
            return F.scaled_dot_product_attention(*given, enable_gqa=given[3] is None)
        k, v, (keep, bias) = self._repeated(k), self._repeated(v), self._mask(q, data)
        scores = q @ k.mT * self.channels**-0.5
        scores = torch.tanh(scores / 30) * 30 if self.mask == "cap" else scores if bias is None else scores + bias
        scores = scores if keep is None else scores.masked_fill(~keep, torch.finfo(scores.dtype).min)
        return F.dropout(scores.softmax(-1, dtype=torch.float32).to(q.dtype), self.dropout) @ v

    def function(self) -> Callable[..., Tensor]:
        """Its result is laid out for the output projection."""
        return lambda *args: self.attend(*args).transpose(1, 2).contiguous()

    def step(self, function: Callable[..., Tensor], args: list[Tensor]) -> Callable[[], Tensor]:
        """What is timed. With the backward it gives dq."""
        if not self.backward:
            return partial(function, *args)
        leaves = [x.detach().requires_grad_() for x in args[:3]]
        grad = args[0] if self.mask == "ragged" else args[0].transpose(1, 2)
        return lambda: torch.autograd.grad(function(*leaves, *args[3:]), leaves, grad)[0]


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
    case = Case(kind, batch, heads, kv_heads, queries, keys, channels, mask, spelling, dtype, kind == "training")
    return case if kind in KINDS else _vary(rng, case, length)


def _vary(rng: random.Random, case: Case, length: Callable[[int, int], int]) -> Case:
    """Makes a prefill into one of the `ORDINARY` kinds."""
    decodes = {"queries": 1, "keys": length(512, 16384), "mask": "none", "backward": False}
    changes = {
        "bias": {"mask": rng.choice(("bias", "alibi", "table"))},
        "dropout": {"dropout": 0.1},
        "cross": {"queries": length(256, 32768), "keys": length(32, 1024), "mask": "none"},
        "one KV head": {"kv_heads": 1, **rng.choice(({}, decodes))},
        "odd heads": {"channels": rng.choice((32, 40, 48, 72, 88, 104, 160))},
        "ragged": {"mask": "ragged", "spelling": "sdpa"},
        "paged": decodes | {"keys": _PAGE * length(16, 512), "mask": "paged"},
    }
    return replace(case, **{"backward": rng.random() < 0.5, **changes[case.kind]})


def draw(seed: int, total: int, kinds: Sequence[str] = KINDS) -> list[Case]:
    """None of them has the sizes of a problem that calibration times."""
    rng, timed = random.Random(seed), (job.probe for batch in probes.batches() for job in batch)
    seen = {(p.batch * p.heads, p.group, p.queries, p.keys, p.channels + p.rope) for p in timed}

    def suits(c: Case) -> bool:
        return c.fits() and (c.batch * c.kv_heads, c.heads // c.kv_heads, c.queries, c.keys, c.channels) not in seen

    return [next(case for _ in count() if suits(case := _draw(rng, kind))) for kind in islice(cycle(kinds), total)]
