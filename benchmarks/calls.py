"""Calls of SDPA that our kernels are not tuned for, compiled with default options, beside the call as it is."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import attnfuse
from benchmarks.kernels import heads, normal
from benchmarks.layouts import with_backward
from benchmarks.timing import Measure, Run, check, replayed, wall_clock

ROWS = [
    "ALiBi as a tensor, with its backward",
    "causal dropout",
    "causal dropout, with its backward",
    "backward of cross-attention",
    "captured decode, one KV head",
    "captured decode, 1 x 2k, triton",
]


def alibi(count: int, length: int) -> Tensor:
    slopes, at = 2 ** (-8 * torch.arange(1, count + 1, device="cuda") / count), torch.arange(length, device="cuda")
    return (slopes[:, None, None] * (at - at[:, None])).masked_fill(at > at[:, None], -torch.inf)[None].bfloat16()


def _problem(name: str) -> tuple[list[Tensor], dict]:
    if "ALiBi" in name:
        return [heads(2, 32, 4096, 128) for _ in range(3)], {"attn_mask": alibi(32, 4096)}
    if "dropout" in name:
        return [heads(8, 16, 2048, 128) for _ in range(3)], {"is_causal": True, "dropout_p": 0.1}
    if "cross" in name:
        return [heads(2, 12, length, 128) for length in (32760, 512, 512)], {}
    batch, count, shared, keys = (32, 64, 1, 8192) if "one KV head" in name else (1, 32, 8, 2048)
    return [normal(batch, count, 1, 128), *(normal(batch, shared, keys, 128) for _ in range(2))], {"enable_gqa": True}


def _backward_alone(attend: Callable[..., Tensor], *qkv: Tensor) -> Run:
    leaves = [x.detach().requires_grad_() for x in qkv]
    with torch.enable_grad():
        out = attend(*leaves)
    return partial(torch.autograd.grad, out, leaves, qkv[0], retain_graph=True)


def call(name: str) -> Measure:
    torch._functorch.config.donated_buffer = False  # or a backward could not be repeated
    qkv, options = _problem(name)

    def sdpa(*qkv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*qkv, **options)

    backend = attnfuse.backend(kernel="triton") if "triton" in name else "attnfuse"
    make = with_backward if "its backward" in name else _backward_alone if "backward" in name else partial
    runs = {"attnfuse": make(torch.compile(sdpa, backend=backend), *qkv), "SDPA": make(sdpa, *qkv)}
    got, want = (run()[0] for run in runs.values())
    if "dropout" in name:  # the draws differ
        got, want = got.float().std(), want.float().std()
    check(name, got, want, 2e-2)
    if "captured" in name:
        return lambda: {label: replayed(run) for label, run in runs.items()}
    return partial(wall_clock, runs, 7, 20)
