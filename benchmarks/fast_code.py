"""Unedited code that is fast already, compiled with default options, beside Inductor alone."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from attnfuse.functional import flash_attn_varlen_func
from benchmarks.layouts import with_backward
from benchmarks.timing import Measure, Run, check, wall_clock

CALLS = "Flex, packed documents", "Flex, 3-D sliding tiles", "Flex, a prefix and ALiBi", "varlen_attn"
LLAMA = "Llama-3-8B block through Flex, a training step"
SWINS = {f"SwinV2-B stage 1, window {side}, a training step": f"swinv2_base_window{side}_256" for side in (16, 8)}
ROWS = [*(f"{call}{backward}" for call in CALLS for backward in ("", ", with its backward")), LLAMA, *SWINS]
_BACKENDS = "attnfuse", "Inductor"
_SHARES = 0.01, 0.19, 0.23, 0.34, 0.35, 0.6, 0.68, 0.7, 0.83, 0.88  # of the tokens, at which documents end
_TILES = 4, 4, 8  # along time, height and width. Each sees its neighbours


def _offsets(tokens: int, device: str) -> Tensor:
    return (tokens * torch.tensor([0, *_SHARES, 1], device=device)).int()


def function(name: str, tokens: int, heads: int, device: str) -> Callable[..., Tensor]:
    """Of q, k and v as [tokens, heads, size]."""
    offsets = _offsets(tokens, device)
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
    attend = partial(flex_attention, enable_gqa=True)
    return lambda *x: attend(*(each.transpose(0, 1)[None] for each in x), *options).squeeze(0).transpose(0, 1)


class Block(nn.Module):
    """One of Llama 3, on tokens that lie end to end. With 32 heads of 128 it has the sizes of the 8B model's."""

    def __init__(self, heads: int, size: int) -> None:
        super().__init__()
        width, self.size = heads * size, size
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width // group, False) for group in (1, 4, 4, 1))
        self.gate, self.up = (nn.Linear(width, width * 7 // 2, False) for _ in range(2))
        self.down = nn.Linear(width * 7 // 2, width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        def rotated(x: Tensor) -> Tensor:
            a, b = x.float().chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        normed = self.norms[0](x)
        q, k, v = (project(normed).unflatten(-1, (-1, self.size)) for project in (self.q, self.k, self.v))
        x = x + self.out(attend(rotated(q), rotated(k), v).flatten(1))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _step(compiled: Callable[..., Tensor], x: Tensor, model: nn.Module) -> Run:
    """The forward and the backward. It gives the gradient of `x`, then those of the model's parameters."""
    leaves = x.requires_grad_(), *model.parameters()
    direction = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    return torch.enable_grad()(lambda: torch.autograd.grad(compiled(x), leaves, direction))


def llama(tokens: int, heads: int, size: int, device: str, dtype: torch.dtype) -> dict[str, Callable[..., Run]]:
    """What makes each step from `torch.compile`. The one "by hand" calls our varlen function, under Inductor alone."""
    with torch.device(device):
        block, x = Block(heads, size).to(dtype), torch.randn(tokens, heads * size, dtype=dtype)
        angles = torch.arange(tokens)[:, None, None] * 5e5 ** -torch.arange(0, 1, 2 / size)
    offsets, longest, rotation = _offsets(tokens, device), tokens // 4 + 1, (angles.cos(), angles.sin())

    def varlen(*x: Tensor) -> Tensor:
        return flash_attn_varlen_func(*x, offsets, offsets, longest, longest, causal=True)

    def step(attend: Callable[..., Tensor], compile_: Callable[..., Callable[..., Tensor]]) -> Run:
        return _step(compile_(lambda x: block(x, *rotation, attend)), x, block)

    flex = partial(step, function(CALLS[0], tokens, heads, device))
    return {**dict.fromkeys(_BACKENDS, flex), "by hand": partial(step, varlen)}


def swin(name: str, images: int, device: str) -> dict[str, Callable[..., Run]]:
    """Likewise, for the two blocks of the first stage under autocast. The second has shifted windows."""
    import timm

    stage = timm.create_model(SWINS[name], drop_path_rate=0.0).layers[0].to(device).train()
    for norm in (module for module in stage.modules() if isinstance(module, nn.LayerNorm)):
        nn.init.ones_(norm.weight)  # timm starts them at 0, which would keep every gradient from the attention
    x = torch.randn(images, 64, 64, 128, device=device)

    def step(compile_: Callable[..., Callable[..., Tensor]]) -> Run:
        return _step(torch.autocast(device, torch.bfloat16)(compile_(stage)), x, stage)

    return dict.fromkeys(_BACKENDS, step)


def fast_code(name: str) -> Measure:
    if name == LLAMA or name in SWINS:
        steps = llama(16384, 32, 128, "cuda", torch.bfloat16) if name == LLAMA else swin(name, 64, "cuda")
        backends = {label: "attnfuse" if label == "attnfuse" else "inductor" for label in steps}
        runs = {label: steps[label](partial(torch.compile, backend=backend)) for label, backend in backends.items()}
    else:
        qkv = torch.randn(3, 16384, 32, 128, device="cuda", dtype=torch.bfloat16).unbind()
        attend, make = function(name, 16384, 32, "cuda"), with_backward if "backward" in name else partial
        runs = {label: make(torch.compile(attend, backend=label.lower()), *qkv) for label in _BACKENDS}
    results = {label: run()[0] for label, run in runs.items()}
    for label in results.keys() - {"Inductor"}:
        check(f"{name}, {label}", results[label], results["Inductor"], allowed=5e-2 if name in SWINS else 2e-2)
    return partial(wall_clock, runs, 7, 3 if name == LLAMA else 10)
