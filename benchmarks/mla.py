"""Latent attention with DeepSeek's sizes, in bf16: a latent of 512, 128 + 64 channels in q and k, and 128 in v."""

from functools import partial

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from benchmarks import kernels
from benchmarks.kernels import heads, normal
from benchmarks.timing import Measure, Run, check, flushed, kernel_time, replayed

DECODE = {  # batch, heads, keys
    "1 x 128 x 8k": (1, 128, 8192),
    "8 x 128 x 4k": (8, 128, 4096),
    "32 x 16 x 8k": (32, 16, 8192),
    "64 x 128 x 4k": (64, 128, 4096),
}


def expanded(q: Tensor, latent: Tensor, rope: Tensor, weight: Tensor) -> Tensor:
    k, v = F.linear(latent, weight).unflatten(-1, (-1, 256)).transpose(1, 2).chunk(2, -1)
    return F.scaled_dot_product_attention(q, torch.cat([k, rope[:, None].expand(*k.shape[:-1], 64)], -1), v)


def absorbed(q: Tensor, latent: Tensor, rope: Tensor, weight: Tensor) -> Tensor:
    to_keys, to_values = weight.view(-1, 256, 512).chunk(2, 1)
    own, turned = q[:, :, 0].split([128, 64], -1)
    scores = (torch.einsum("bhd,hdc->bhc", own, to_keys) @ latent.mT + turned @ rope.mT) * 192**-0.5
    mixed = scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ latent
    return torch.einsum("bhc,hdc->bhd", mixed, to_values)[:, :, None]


def decode(name: str) -> Measure:
    b, h, n = DECODE[name]
    args = heads(b, h, 1, 192), normal(b, n, 512), normal(b, n, 64), normal(h * 256, 512) * 512**-0.5
    functions = {"attnfuse": kernels.ours(expanded, "auto"), "by hand": torch.compile(absorbed, dynamic=False)}
    runs, want = {label: partial(fn, *args) for label, fn in functions.items()}, absorbed(*(x.float() for x in args))
    for label, run in runs.items():
        check(label, run(), want)

    def measure() -> dict[str, float]:
        times = {label: replayed(run) for label, run in runs.items()}
        inner = kernel_time(flushed(runs["attnfuse"]), named="attnfuse")
        rates = {"GB/s read": 2e-3 * b * n * 576 / inner, "TFLOP/s": 2e-6 * b * h * n * (576 + 512) / inner}
        return times | {"our kernels": inner} | rates

    return measure


def prefill(name: str) -> Measure:
    """The peers get K already joined, and leave the rope key's gradient unsummed."""
    problem, rope = kernels.dense_problem("mla-prefill"), heads(1, 1, 4096, 64)
    q, k, v = problem.q, problem.k, problem.v
    k[..., 128:] = rope

    def shared_rope(q: Tensor, own: Tensor, v: Tensor, rope: Tensor) -> Tensor:
        return problem.by_hand(q, torch.cat([own, rope.expand(*own.shape[:-1], 64)], -1), v)

    peers = {"Flex": problem.flex()} | kernels.fused_peers(problem)
    calls = {"mla": (kernels.ours(shared_rope, "mla"), [q, k[..., :128].clone(), v, rope])}
    calls |= {label: (fn, [q, k, v]) for label, fn in peers.items()}
    runs: dict[str, Run] = {label: partial(fn, *args) for label, (fn, args) in calls.items()}
    if name == "forward":
        check(name, runs["mla"](), runs["Flex"]())
    else:
        torch._functorch.config.donated_buffer = False  # a backward is run many times over one forward
        grad = heads(1, 128, 4096, 128)
        for label, (fn, args) in calls.items():
            leaves = [x.detach().requires_grad_() for x in args]
            runs[label] = partial(torch.autograd.grad, torch.enable_grad()(fn)(*leaves), leaves, grad, True)
        dq, dk, dv = runs["Flex"]()
        for got, want in zip(runs["mla"](), (dq, dk[..., :128], dv, dk[..., 128:].sum(1, True)), strict=True):
            check(name, got, want)
    return lambda: {label: replayed(run, graph=name == "forward") for label, run in runs.items()}
