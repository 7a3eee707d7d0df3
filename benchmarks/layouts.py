"""Packed, ragged and paged attention, in bf16. Ragged batches are causal, with 32 heads of 128 and 8 KV heads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from attnfuse import functional
from attnfuse.cost_model import choose, ours
from attnfuse.runtime import bind
from benchmarks import kernels
from benchmarks.kernels import normal
from benchmarks.timing import Measure, Run, check, replayed

PAGE = 16
_DOCUMENTS = [137, 2901, 640, 1811, 75, 4096, 1290, 333, 2222, 918, 1961]
PHASES = {  # query lengths, key lengths
    "ragged decode": ([1] * 64, [300 + 125 * n for n in range(64)]),
    "decode of a few long sequences": ([1] * 4, [30000, 9000, 21000, 14000]),
    "speculative decode": ([4] * 16, [700 + 480 * n for n in range(16)]),
    "chunked prefill": ([512, 480] + [1] * 30, [8192, 2048] + [1000 + 230 * n for n in range(30)]),
}
RAGGED_ROWS = ["varlen", "varlen with its backward", "chunked prefill", "ragged decode"]


def with_backward(fn: Callable[..., Tensor], *leaves: Tensor) -> Run:
    leaves = tuple(x.detach().requires_grad_() for x in leaves)
    generator = torch.Generator("cuda").manual_seed(0)
    with torch.enable_grad():
        out = fn(*leaves)
    grad = torch.empty_like(out).copy_(torch.randn(out.shape, device="cuda", generator=generator))
    return torch.enable_grad()(lambda: torch.autograd.grad(fn(*leaves), leaves, grad))


def packed(name: str) -> Measure:
    """Forward and backward from one projection's result, to one gradient."""
    b, h, _, n, d, _, _ = kernels.DENSE[name]
    problem, qkv = kernels.dense_problem(name), normal(b, n, 3 * h * d)

    def attend(qkv: Tensor) -> Tensor:
        return problem.by_hand(*(x.unflatten(-1, (h, d)).transpose(1, 2) for x in qkv.chunk(3, -1)))

    runs = {kernel: with_backward(kernels.ours(attend, kernel), qkv) for kernel in ("packed_qkv", "flash")}
    (want,) = with_backward(attend, qkv.float())()
    for kernel, run in runs.items():
        check(kernel, run()[0], want, 2e-2)
    return lambda: {kernel: replayed(run, graph=False) for kernel, run in runs.items()}


class Batch:
    def __init__(self, queries: list[int], keys: list[int], heads: tuple[int, int, int] = (32, 8, 128)) -> None:
        self.queries, self.keys, (count, shared, size) = queries, keys, heads
        self.qkv = normal(sum(queries), count, size), *(normal(sum(keys), shared, size) for _ in range(2))
        offsets = (torch.tensor([0, *n], device="cuda").cumsum(0).int() for n in (queries, keys))
        self.layout = *offsets, max(queries), max(keys)

    def fa2(self, *qkv: Tensor) -> Tensor:
        return torch.ops.aten._flash_attention_forward(*qkv, *self.layout, 0.0, True, False)[0]

    def varlen(self, *qkv: Tensor) -> Tensor:
        return functional.flash_attn_varlen_func(*qkv, *self.layout, causal=True)

    def paged(self) -> Run:
        """Ours over the same keys, in shuffled pages."""
        q, k, v = self.qkv
        needed = [-(-n // PAGE) for n in self.keys]
        table = torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(needed), device="cuda").int().split(needed), True)
        lengths = self.layout[1].diff()
        used = torch.arange(table.shape[1] * PAGE, device="cuda") < lengths[:, None]
        slots = (table[..., None] * PAGE + torch.arange(PAGE, device="cuda")).flatten(1)[used]
        caches = [
            normal(sum(needed) * PAGE, *x.shape[1:]).index_put_((slots,), x).unflatten(0, (-1, PAGE)) for x in (k, v)
        ]
        options = {"block_table": table, "causal": True}
        if len(set(self.queries)) > 1:
            return partial(functional.flash_attn_varlen_func, q, *caches, *self.layout, **options)
        steps = q.unflatten(0, (len(self.keys), -1))
        return lambda: functional.flash_attn_with_kvcache(steps, *caches, cache_seqlens=lengths, **options).view_as(q)


def ragged(name: str) -> Measure:
    batch = Batch(*PHASES.get(name, (_DOCUMENTS, _DOCUMENTS)))
    training = "backward" in name
    if training:
        runs = {"attnfuse": with_backward(batch.varlen, *batch.qkv), "FA2": with_backward(batch.fa2, *batch.qkv)}
    else:
        runs = {"attnfuse": batch.paged() if name in PHASES else partial(batch.varlen, *batch.qkv)}
        runs["FA2"] = partial(batch.fa2, *batch.qkv)
    check(name, *(torch.cat(run(), 1) if training else run() for run in runs.values()))

    def measure() -> dict[str, float]:
        times = {label: replayed(run, graph=not training) for label, run in runs.items()}
        return times | ({"GB/s read": 4e-3 * batch.qkv[1].numel() / times["attnfuse"]} if "decode" in name else {})

    return measure


def splits(name: str) -> Measure:
    """The plan that the cost model picks, beside the best with the count of splits pinned."""
    batch = Batch(*PHASES[name])
    run, want, cheapest = batch.paged(), batch.fa2(*batch.qkv), ours.cheapest
    counts = [count for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64) if count * len(batch.keys) <= 1024]

    def pinned(count: int, clock: Callable[[Run], float]) -> float:
        bind.forget()
        choose._planned.cache_clear()
        with mock.patch.object(ours, "cheapest", lambda *args: cheapest(*args[:3], replace(args[3], splits=count))):
            check(name, run(), want)
            return clock(run)

    for count in (0, *counts):
        pinned(count, lambda _: 0.0)
    return lambda: {"chosen": pinned(0, replayed), "best": min(pinned(count, replayed) for count in counts)}
