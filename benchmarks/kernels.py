"""Attention alone, in bf16. Our columns compile the hand-written spelling, so they include the matcher's work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnfuse
from attnfuse.rewriter.inductor import compile_graph
from benchmarks.timing import Measure, Run, alone, check, replayed

Predicate = Callable[..., Tensor]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def heads(b: int, h: int, n: int, d: int) -> Tensor:
    """[batch, heads, length, channels], laid out as a projection leaves it."""
    return normal(b, n, h, d).transpose(1, 2)


def ours(fn: Callable[..., Any], kernel: str, **options: Any) -> Callable[..., Any]:
    """Priced as under CUDA graphs, in which it is timed."""

    def inductor(module: torch.fx.GraphModule, inputs: list[Tensor], **_: Any) -> Any:
        return compile_graph(module, inputs, {})

    backend = attnfuse.backend(kernel=kernel, strict=True, then=inductor, **options, **{"triton.cudagraphs": True})
    # A graph's gradient is expected contiguous, so its result is given the shape in which it is.
    compiled = torch.compile(lambda *args: fn(*args).transpose(1, 2), backend=backend, dynamic=False, fullgraph=True)
    return lambda *args: compiled(*args).transpose(1, 2)


def sdpa(backend: SDPBackend, *args: Any, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*args, **options)


@dataclass
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    keep: Predicate | None = None  # of (batch, head, query, key), as FlexAttention takes it
    cap: float | None = None
    adds: bool = False  # the mask is added, and does not fill

    def mask(self, rows: slice = slice(None)) -> Tensor:
        assert self.keep is not None
        b, i, j = (torch.arange(n, device="cuda") for n in (self.q.shape[0], self.q.shape[2], self.k.shape[2]))
        return self.keep(b.view(-1, 1, 1, 1), 0, i[rows].view(1, 1, -1, 1), j.view(1, 1, 1, -1))

    def by_hand(self, q: Tensor, k: Tensor, v: Tensor, rows: slice = slice(None)) -> Tensor:
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        scores = q[:, :, rows] @ k.mT * q.shape[-1] ** -0.5
        if self.cap:
            scores = torch.tanh(scores / self.cap) * self.cap
        if self.keep:
            hidden, lowest = ~self.mask(rows), torch.finfo(scores.dtype).min
            scores = scores + (hidden * lowest).to(q.dtype) if self.adds else scores.masked_fill(hidden, lowest)
        return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous().transpose(1, 2)

    def flex(self) -> Callable[..., Tensor]:
        """Its block mask is built beforehand, and is not timed."""
        q, k, cap = self.q, self.k, self.cap
        blocks = self.keep and create_block_mask(self.keep, q.shape[0], None, q.shape[2], k.shape[2])
        program = (lambda score, *_: torch.tanh(score / cap) * cap) if cap else None
        return partial(
            torch.compile(flex_attention, dynamic=False), score_mod=program, block_mask=blocks, enable_gqa=True
        )

    def time(self, functions: dict[str, Callable[..., Tensor]]) -> Measure:
        """Checks each function against fp32 on every 37th query that sees a key, then times it."""
        rows, args = slice(None, None, 37), (self.q, self.k, self.v)
        seen = self.mask(rows).any(-1, keepdim=True) if self.keep else torch.tensor(True)
        with alone():
            want = self.by_hand(*(x.float() for x in args), rows) * seen
        for name, fn in functions.items():
            check(name, fn(*args)[:, :, rows] * seen, want)
        return lambda: {name: replayed(partial(fn, *args)) for name, fn in functions.items()}

    def train(self, functions: dict[str, Callable[..., Tensor]], with_forward: bool) -> Measure:
        """Checks the gradients of the first group of heads against fp32, then times without a CUDA graph."""
        torch._functorch.config.donated_buffer = False  # a backward is run many times over one forward
        group, leaves = (
            self.q.shape[1] // self.k.shape[1],
            [x.detach().requires_grad_() for x in (self.q, self.k, self.v)],
        )
        grad = torch.randn_like(heads(*self.q.shape[:3], self.v.shape[3]))
        cuts = [(slice(None), slice(count)) for count in (group, 1, 1)]
        with alone(), torch.enable_grad():
            few = [x[cut].float() for x, cut in zip(leaves, cuts, strict=True)]
            out, pulled = self.by_hand(*few), grad[cuts[0]].float()
            want = want_of_flex = torch.autograd.grad(out, few, pulled, retain_graph=True)
            if "Flex" in functions and self.keep:  # its rows with no key are zeros, and pass no gradient
                want_of_flex = torch.autograd.grad(out, few, pulled * self.mask().any(-1, keepdim=True))
            del out

        def step(fn: Callable[..., Tensor]) -> Run:
            with torch.enable_grad():
                out = fn(*leaves)

            @torch.enable_grad()
            def run() -> Any:
                return torch.autograd.grad(fn(*leaves) if with_forward else out, leaves, grad, retain_graph=True)

            return run

        runs = {name: step(fn) for name, fn in functions.items()}
        for name, run in runs.items():
            for got, cut, true in zip(run(), cuts, want_of_flex if name == "Flex" else want, strict=True):
                check(name, got[cut], true, 2e-2)
        return lambda: {name: replayed(run, graph=False) for name, run in runs.items()}


def causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


DENSE = {  # batch, heads, KV heads, length, head size, V's head size, causal
    "bert": (32, 12, 12, 512, 64, 64, False),
    "vit": (128, 12, 12, 197, 64, 64, False),
    "gpt2": (16, 12, 12, 1024, 64, 64, True),
    "llama4k": (4, 32, 8, 4096, 128, 128, True),
    "llama16k": (1, 32, 8, 16384, 128, 128, True),
    "dit": (2, 24, 24, 4608, 128, 128, False),
    "mla-prefill": (1, 128, 128, 4096, 192, 128, True),
}


def dense_problem(name: str) -> Problem:
    b, h, hk, n, d, dv, is_causal = DENSE[name]
    return Problem(heads(b, h, n, d), heads(b, hk, n, d), heads(b, hk, n, dv), causal if is_causal else None)


def fused_peers(problem: Problem) -> dict[str, Callable[..., Tensor]]:
    options = {"is_causal": problem.keep is causal, "enable_gqa": True}
    peers = {"cuDNN": SDPBackend.CUDNN_ATTENTION}
    if problem.q.shape[-1] == problem.v.shape[-1]:
        peers["FA2"] = SDPBackend.FLASH_ATTENTION
    return {name: partial(sdpa, backend, **options) for name, backend in peers.items()}


def dense(name: str) -> Measure:
    problem = dense_problem(name)
    functions = {kernel: ours(problem.by_hand, kernel) for kernel in ("triton", "auto")}
    return problem.time(functions | fused_peers(problem) | {"Flex": problem.flex()})


def dense_backward(name: str) -> Measure:
    problem = dense_problem(name)
    functions = {kernel: ours(problem.by_hand, kernel) for kernel in ("triton", "auto")}
    return problem.train(functions | fused_peers(problem), with_forward=False)


MASKS = ("causal as a tensor", "causal and left padding", "window of 1024", "packed documents", "causal and soft cap")


def mask_problem(name: str) -> Problem:
    problem, at = dense_problem("llama4k"), torch.arange(4096, device="cuda")
    given = (at[:, None] >= at).expand(4, -1, -1).contiguous()
    padding = at >= torch.tensor([[0], [1096], [2096], [3096]], device="cuda")
    document = torch.bucketize(at, torch.tensor([300, 1100, 1500, 2600, 3000], device="cuda"))
    predicates: list[Predicate] = [
        lambda b, h, i, j: given[b, i, j],
        lambda b, h, i, j: (j <= i) & padding[b, j],
        lambda b, h, i, j: (j <= i) & (i - j < 1024),
        lambda b, h, i, j: (j <= i) & (document[i] == document[j]),
        causal,
    ]
    problem.keep, problem.cap = predicates[MASKS.index(name)], 50.0 if "cap" in name else None
    return problem


def mask_peers(name: str, problem: Problem) -> dict[str, Callable[..., Tensor]]:
    """Flex is told that the tensor is causal, which makes it faster than reading the tensor would."""
    told = Problem(problem.q, problem.k, problem.v, causal) if "tensor" in name else problem
    return {"Flex": told.flex()}


def masks(name: str) -> Measure:
    problem = mask_problem(name)
    functions = {"triton": ours(problem.by_hand, "triton")} | mask_peers(name, problem)
    if not problem.cap:
        functions["SDPA"] = partial(F.scaled_dot_product_attention, attn_mask=problem.mask(), enable_gqa=True)
    return problem.time(functions)


def masks_training(name: str) -> Measure:
    problem = mask_problem(name.removesuffix(", added"))
    problem.adds = name.endswith("added")
    return problem.train({"triton": ours(problem.by_hand, "triton")} | mask_peers(name, problem), with_forward=True)


DECODE = {  # batch, keys, keys in use
    "1 x 2k": (1, 2048, None),
    "1 x 32k": (1, 32768, None),
    "1 x 128k": (1, 131072, None),
    "16 x 8k": (16, 8192, None),
    "64 x 4k": (64, 4096, None),
    "16 x 8k, a quarter in use": (16, 8192, 2048),
}


def decode(name: str) -> Measure:
    b, n, used = DECODE[name]
    problem = Problem(heads(b, 32, 1, 128), normal(b, 8, n, 128), normal(b, 8, n, 128))
    peers = fused_peers(problem)
    if used:
        keep = (torch.arange(n, device="cuda") < used).expand(b, n).contiguous()
        problem.keep = lambda b, h, i, j: keep[b, j]
        peers = {"cuDNN": partial(peers["cuDNN"], attn_mask=problem.mask())}
    return problem.time({kernel: ours(problem.by_hand, kernel) for kernel in ("triton", "auto")} | peers)


def triangle(name: str) -> Measure:
    """AlphaFold's triangle attention: the key mask varies with the row, and the pair bias with the head."""

    def attend(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, pair: Tensor) -> Tensor:
        scores = q * q.shape[-1] ** -0.5 @ k.mT
        scores += 1e9 * (keep[:, None, None, :] - 1)
        scores += pair.permute(2, 0, 1)
        return scores.softmax(-1) @ v

    keep = (torch.arange(384, device="cuda") < 360).bfloat16()
    args = *(heads(384, 4, 384, 32) for _ in range(3)), keep[:, None] * keep + (1 - keep[:, None]), normal(384, 384, 4)
    functions = {"auto": ours(attend, "auto"), "eager": attend, "Inductor": torch.compile(attend)}
    runs: dict[str, Run] = {label: partial(fn, *args) for label, fn in functions.items()}
    for label, run in runs.items():
        check(label, run(), attend(*(x.float() for x in args)))
    return lambda: {label: replayed(run) for label, run in runs.items()}
