"""Top-k sparse attention: the kernel alone, and one unedited layer of DeepSeek V3.2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import flash_mla_sparse_fwd
from benchmarks.models import Step, build, checked
from benchmarks.timing import Measure, alone, check, peak_mib, replayed, wall_clock

LAYER = {
    "a prompt of 8k": Step("deepseek-sparse", "sdpa", 1, 8192),
    "a step on a cache of 32k": Step("deepseek-sparse", "sdpa", 1, 31744, cache=32768),
    "the same, in CUDA graphs": Step("deepseek-sparse", "sdpa", 1, 31744, cache=32768, mode="reduce-overhead"),
}
LONG = {"a prompt of 32k": False, "a training step at 32k": True}
_CHECKED = 8  # queries


def kernel(name: str, queries: int = 4096, keys: int = 32768, picks: int = 2048, device: str = "cuda") -> Measure:
    with torch.device(device):
        q, kv, grad = (torch.randn(x).bfloat16() for x in ((queries, 128, 576), (keys, 1, 576), (queries, 128, 512)))
        indices = torch.rand(queries, 1, keys).topk(picks).indices.int()
    with torch.set_grad_enabled(trains := name == "backward"):
        forward = partial(flash_mla_sparse_fwd, q.requires_grad_(trains), kv.requires_grad_(trains), indices, 576**-0.5)
        out, few, rows = forward()[0], q[:_CHECKED].float(), kv[indices[:_CHECKED, 0], 0].float()
        want = (few @ rows.mT * 576**-0.5).softmax(-1) @ rows[..., :512]
    check(name, out[:_CHECKED], want)
    run: Callable[[], Any] = partial(torch.autograd.grad, out, (q, kv), grad, retain_graph=True) if trains else forward
    if trains:
        check(name, run()[0][:_CHECKED], torch.autograd.grad(want, few, grad[:_CHECKED].float())[0], 2e-2)
    flops = 2 * queries * 128 * picks * (3 * 576 + 2 * 512 if trains else 576 + 512)
    return lambda: {"attnfuse": (time := replayed(run, False, 5)), "TFLOP/s": flops / time / 1e6}


def _by_the_clock(runs: dict[str, Callable[[], Any]], calls: int) -> dict[str, float]:
    return wall_clock(runs, 5, calls) | {f"{label} MiB": peak_mib(run) for label, run in runs.items()}


def layer(name: str) -> Measure:
    return partial(_by_the_clock, checked(LAYER[name]), 10 if LAYER[name].cache else 1)


def long_layer(name: str, tokens: int = 32768, device: str = "cuda") -> Measure:
    """Eager cannot hold it, so the first tokens must come out as eager gives them alone."""
    model, inputs = build(Step("deepseek-sparse", "sdpa", 1, tokens), device)
    compiled, first = torch.compile(model, backend="attnfuse", dynamic=False), tokens // 8

    def run() -> Tensor:
        with torch.set_grad_enabled(LONG[name]):
            out = compiled(**inputs).last_hidden_state
            if LONG[name]:
                out.backward(out.detach())
                model.zero_grad()
        return out

    with alone():
        check(name, run()[:, :first], model(inputs["input_ids"][:, :first], use_cache=False).last_hidden_state, 3e-2)
    return partial(_by_the_clock, {"attnfuse": run}, 1)
