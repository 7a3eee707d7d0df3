"""Unedited calls of FlexAttention and `varlen_attn`, compiled with default options, beside Inductor alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from benchmarks.layouts import with_backward
from benchmarks.timing import Measure, check, wall_clock

CALLS = "Flex, packed documents", "Flex, 3-D sliding tiles", "Flex, a prefix and ALiBi", "varlen_attn"
ROWS = [f"{call}{backward}" for call in CALLS for backward in ("", ", with its backward")]
_SHARES = 0.01, 0.19, 0.23, 0.34, 0.35, 0.6, 0.68, 0.7, 0.83, 0.88  # of the tokens, at which documents end
_TILES = 4, 4, 8  # along time, height and width. Each sees its neighbours


def function(name: str, tokens: int, heads: int, device: str) -> Callable[..., Tensor]:
    """Of q, k and v as [tokens, heads, size]."""
    offsets = (tokens * torch.tensor([0, *_SHARES, 1], device=device)).int()
    if name.startswith("varlen"):
        return lambda *x: varlen_attn(*x, offsets, offsets, tokens // 4 + 1, tokens // 4 + 1, window_size=(-1, 0))
    owner = torch.bucketize(torch.arange(tokens, device=device), offsets, right=True)
    slopes, size = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads), tokens // 128

    def documents(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (owner[i] == owner[j])

    def tiles(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        i, j, near = i // size, j // size, i >= 0
        for count in _TILES:
            i, j, near = i // count, j // count, near & ((i % count - j % count).abs() <= 1)
        return near

    def prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) | (j < tokens // 8)

    def alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - slopes[h] * (i - j).abs()

    mod = documents if "documents" in name else tiles if "tiles" in name else prefix
    options = alibi if mod is prefix else None, create_block_mask(mod, None, None, tokens, tokens, device)
    return lambda *x: flex_attention(*(each.transpose(0, 1)[None] for each in x), *options)[0].transpose(0, 1)


def fast_code(name: str) -> Measure:
    qkv = torch.randn(3, 16384, 32, 128, device="cuda", dtype=torch.bfloat16).unbind()
    attend, make = function(name, 16384, 32, "cuda"), with_backward if "backward" in name else partial
    runs = {label: make(torch.compile(attend, backend=label.lower()), *qkv) for label in ("attnfuse", "Inductor")}
    check(name, *(run()[0] for run in runs.values()), allowed=2e-2)
    return partial(wall_clock, runs, 7, 3)
