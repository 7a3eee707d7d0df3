"""The host's time for one eager call that is like earlier ones, beside that of SDPA on the same tensors."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse import functional
from benchmarks.kernels import normal
from benchmarks.timing import Measure, Run, check

ROWS = {  # queries, keys
    "prefill 128": (128, 128),
    "prefill 2k": (2048, 2048),
    "prefill 2k, with gradient": (2048, 2048),
    "prefill 128, with its backward": (128, 128),
    "prefill of a new length": (2048, 2048),
    "varlen 2k": (2048, 2048),
    "decode 4k": (1, 4096),
    "operator 128": (128, 128),
    "operator 2k": (2048, 2048),
}
_CALLS = 100  # so few that the queue of launches never fills, and the host never waits for the GPU


def _ours(kind: str, q: Tensor, k: Tensor, v: Tensor) -> Run:
    length = k.shape[1]
    offsets = torch.tensor([0, length], dtype=torch.int32, device=q.device)
    if kind == "prefill":
        return partial(functional.flash_attn_func, q, k, v, causal=True)
    if kind == "varlen":
        sequences = offsets, offsets, length, length
        return partial(functional.flash_attn_varlen_func, q[0], k[0], v[0], *sequences, causal=True)
    if kind == "decode":
        return partial(functional.flash_attn_with_kvcache, q, k, v, cache_seqlens=offsets[1:].clone())
    traced = make_fx(lambda *given: functional.flash_attn_func(*given, causal=True))(q, k, v)
    (node,) = traced.graph.find_nodes(op="call_function", target=torch.ops.attnfuse.cheapest.default)
    return partial(node.target, [q, k, v], *node.args[1:])


def _both_passes(run: Run, leaves: Sequence[Tensor]) -> None:
    torch.autograd.grad(run(), leaves, leaves[0].detach())


def _once(run: Run) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        run()
    return (time.perf_counter() - start) / _CALLS * 1e6


def _medians(times: list[dict[str, float]]) -> dict[str, float]:
    return {label: statistics.median(one[label] for one in times) for label in times[0]}


def _new_lengths(q: Tensor, k: Tensor, v: Tensor) -> Measure:
    """SDPA is held to its flash kernel, since cuDNN plans each new length for 0.1 s."""

    def each(attend: Callable[..., Tensor], lengths: range, by_heads: bool) -> float:
        given = [[x[:, :n].transpose(1, 2) if by_heads else x[:, :n] for x in (q, k, v)] for n in lengths]
        calls = iter(given)
        return _once(lambda: attend(*next(calls)))

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def measure(start: int) -> dict[str, float]:
        lengths = range(start, start + 10 * _CALLS, 10)
        ours = each(partial(functional.flash_attn_func, causal=True), lengths, False)
        return {"attnfuse": ours, "SDPA": each(partial(F.scaled_dot_product_attention, is_causal=True), lengths, True)}

    for start in (1000, 1001):  # the kernels, and the plans for each eighth of an octave
        measure(start)
    return lambda: _medians([measure(start) for start in range(1002, 1007)])


def host(name: str) -> Measure:
    kind, (queries, keys) = name.split()[0], ROWS[name]
    q, k, v = (normal(1, length, 16, 128) for length in (queries, keys, keys))
    if "new length" in name:
        return _new_lengths(q, k, v)
    by_heads = [x.transpose(1, 2) for x in (q, k, v)]
    for x in (q, k, v, *by_heads):
        x.requires_grad_(name.endswith(("gradient", "backward")))
    sdpa = partial(F.scaled_dot_product_attention, *by_heads, is_causal=queries > 1)
    runs = {"attnfuse": _ours(kind, q, k, v), "SDPA": sdpa}
    for _ in range(3):
        got = runs["attnfuse"]()
    got = got[0] if kind == "operator" else got.view(q.shape)
    check(name, got, sdpa().transpose(1, 2))
    if name.endswith("backward"):
        leaves = {"attnfuse": (q, k, v), "SDPA": by_heads}
        runs = {label: partial(_both_passes, run, leaves[label]) for label, run in runs.items()}

    def measure() -> dict[str, float]:
        with torch.set_grad_enabled(q.requires_grad):
            return _medians([{label: _once(run) for label, run in runs.items()} for _ in range(25)])

    return measure
