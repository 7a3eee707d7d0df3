"""The shapes of other models, wide heads, biases, dropout and pages, in bf16 and with `kernel="triton"`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from attnfuse import functional
from benchmarks import kernels
from benchmarks.calls import alibi
from benchmarks.kernels import Problem, heads, normal
from benchmarks.timing import Measure, Run, check, replayed

FORWARD = {  # batch, heads, KV heads, queries, keys, head size, causal
    "Llama 3.2 1B": (2, 32, 8, 8192, 8192, 64, True),
    "SigLIP": (32, 16, 16, 1024, 1024, 72, False),
    "Stable Diffusion 1.5": (8, 8, 8, 4096, 4096, 40, False),
    "Wan, across": (2, 12, 12, 32760, 512, 128, False),
    "Whisper": (16, 20, 20, 1500, 1500, 64, False),
    "Phi-3": (4, 32, 32, 4096, 4096, 96, True),
    "Phi-2": (4, 32, 32, 2048, 2048, 80, True),
    "MiniLM": (64, 12, 12, 512, 512, 32, False),
    "ViT-g": (64, 16, 16, 257, 257, 88, False),
    "SDXL": (4, 10, 10, 4096, 4096, 64, False),
}
BACKWARD = FORWARD | {"Gemma 2": (2, 16, 8, 4096, 4096, 256, True), "Qwen2": (8, 28, 4, 1000, 1000, 128, True)}
WIDE = {
    "256, causal": (1, 16, 8, 16384, 16384, 256, True),
    "512": (2, 8, 8, 4096, 4096, 512, False),
    "512, backward": (2, 8, 8, 4096, 4096, 512, False),
}
BIASES = [f"{name}, {part}" for name in ("ALiBi", "T5", "triangle", "dropout") for part in ("forward", "backward")]
SAM = {"global": (4, 64), "windows": (100, 14)}  # images or windows, and their side
PAGES = {f"pages of {size}": size for size in (1, 16, 256)}


def _fused_peers(problem: Problem, trains: bool) -> dict[str, Callable[..., Tensor]]:
    """Those of SDPA's kernels that serve."""
    options = {"is_causal": problem.keep is not None, "enable_gqa": problem.q.shape[1] > problem.k.shape[1]}
    args, found = [x.detach().requires_grad_(trains) for x in (problem.q, problem.k, problem.v)], {}
    for backend in SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION:
        with suppress(RuntimeError), torch.enable_grad():
            (peer := partial(kernels.sdpa, backend, **options))(*args)
            found[backend.name] = peer
    return found


def beside_sdpa(sizes: Sequence[int], backward: bool, reproducible: bool = False) -> Measure:
    b, h, hk, queries, keys, d, causal = sizes
    problem = Problem(
        heads(b, h, queries, d), *(heads(b, hk, keys, d) for _ in "kv"), kernels.causal if causal else None
    )
    peers, functions = _fused_peers(problem, backward), {"triton": kernels.ours(problem.by_hand, "triton")}
    if reproducible:
        functions["reproducible"] = kernels.ours(problem.by_hand, "triton", deterministic=True)
    measure = problem.train(functions | peers, with_forward=False) if backward else problem.time(functions | peers)
    flops = 4 * b * h * queries * keys * d * (2.5 if backward else 1) / (1 + causal)

    def with_the_fastest() -> dict[str, float]:
        times = measure()
        fastest = min([times.pop(name) for name in peers])
        return times | {"SDPA": fastest, "TFLOP/s": flops / times["triton"] / 1e6}

    return with_the_fastest


def biased(name: str) -> Measure:
    """The biases of T5 and of triangle attention are learned."""
    torch._functorch.config.donated_buffer = False  # a backward is run many times over one forward
    kind, part = name.split(", ")
    sizes = {"ALiBi": (2, 32, 4096, 128), "T5": (16, 12, 512, 64), "triangle": (384, 4, 384, 32)}
    b, h, n, d = sizes.get(kind, (8, 16, 2048, 128))
    args = [heads(b, h, n, d) for _ in "qkv"]
    args += [] if kind == "dropout" else [alibi(h, n) if kind == "ALiBi" else normal(1, h, n, n)]
    leaves = [x.requires_grad_() for x in args[: 3 if kind == "ALiBi" else 4]] if part == "backward" else []
    options = {"is_causal": True, "dropout_p": 0.1} if kind == "dropout" else {}
    grad = heads(b, h, n, d)

    def attend(*args: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*args, **options)

    def step(fn: Callable[..., Tensor]) -> Run:
        if not leaves:
            return lambda: [fn(*args)]
        return partial(torch.autograd.grad, torch.enable_grad()(fn)(*args), leaves, grad, retain_graph=True)

    runs = {"triton": step(kernels.ours(attend, "triton")), "SDPA": step(attend)}
    for got, want in zip(*(run() for run in runs.values()), strict=True):
        check(name, *((x.float().std() for x in (got, want)) if options else (got, want)), 2e-2)  # the draws differ
    return lambda: {label: replayed(run, graph=not leaves) for label, run in runs.items()}


def sam(name: str) -> Measure:
    """Segment Anything's bias is the sum of one for the key's row and one for its column."""
    b, side = SAM[name]

    def attend(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, (rows[..., :, None] + columns[..., None, :]).flatten(-2))

    args = *(heads(b, 12, side * side, 64) for _ in "qkv"), *(normal(b, 12, side * side, side) for _ in range(2))
    functions = {kernel: kernels.ours(attend, kernel) for kernel in ("triton", "auto")}
    runs = {label: partial(fn, *args) for label, fn in (functions | {"Inductor": torch.compile(attend)}).items()}
    for label, run in runs.items():
        check(label, run()[:1], attend(*(x[:1].float() for x in args)))
    return lambda: {label: replayed(run) for label, run in runs.items()}


def paged(name: str) -> Measure:
    """The prompts of llama4k, in shuffled pages."""
    q, k, v = (normal(4, 4096, count, 128) for count in (32, 8, 8))
    table = torch.randperm(4 * 4096 // PAGES[name], device="cuda")
    caches = [x.view(len(table), -1, 8, 128)[table.argsort()] for x in (k, v)]
    where = {"block_table": table.int().view(4, -1), "cache_seqlens": torch.full((4,), 4096, device="cuda").int()}
    runs: dict[str, Run] = {
        "paged": partial(functional.flash_attn_with_kvcache, q, *caches, causal=True, **where),
        "dense": partial(functional.flash_attn_func, q, k, v, causal=True),
    }
    check(name, *(run() for run in runs.values()))
    return lambda: {label: replayed(run) for label, run in runs.items()}
