"""Attention in 8 bits, beside cuDNN's and beside our own in bf16."""

from functools import partial

import torch
from torch import Tensor

from attnfuse import functional as AF
from attnfuse.ir.fp8 import E4M3
from benchmarks.kernels import Problem, causal, heads, normal, ours
from benchmarks.timing import Measure, Run, alone, check, replayed

SHAPES = {  # batch, heads, KV heads, length, head size, causal
    "llama4k": (4, 32, 8, 4096, 128, True),
    "llama16k": (1, 32, 8, 16384, 128, True),
    "flux": (1, 24, 24, 4608, 128, False),
    "wan": (1, 12, 12, 32760, 128, False),
    "heads of 64": (2, 32, 32, 8192, 64, False),
    "heads of 256": (2, 16, 8, 8192, 256, True),
}
MASKED = "llama16k, packed documents", "llama16k, window of 4,096"
DECODE = {  # batch, keys, page size
    "16 x 8k": (16, 8192, 0),
    "16 x 8k, pages of 16": (16, 8192, 16),
    "64 x 8k": (64, 8192, 0),
    "8 x 64k, pages of 256": (8, 65536, 256),
}
_ALLOWED = 0.05
_ROWS = slice(None, None, 211)  # that are checked
_LIFTED = 16  # cuDNN's result is e4m3, and is kept clear of its subnormal numbers


def _problem(name: str) -> Problem:
    b, h, hk, n, d, is_causal = SHAPES[name.split(",")[0]]
    problem = Problem(heads(b, h, n, d), heads(b, hk, n, d), heads(b, hk, n, d), causal if is_causal else None)
    if "documents" in name:
        ends = torch.tensor([1200, 4400, 6000, 10400, 12000], device="cuda")
        document = torch.bucketize(torch.arange(n, device="cuda"), ends)
        problem.keep = lambda b, h, i, j: (j <= i) & (document[i] == document[j])
    if "window" in name:
        problem.keep = lambda b, h, i, j: (j <= i) & (i - j < 4096)
    return problem


def _checked(runs: dict[str, Run], problem: Problem, args: list[Tensor]) -> Measure:
    with alone():
        want = problem.by_hand(*(x.float() for x in args), _ROWS)
    for name, run in runs.items():
        check(name, run()[:, :, _ROWS].float() / (_LIFTED if name == "cuDNN" else 1), want, _ALLOWED)
    return lambda: {name: replayed(run) for name, run in runs.items()}


def _cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Run:
    """PyTorch does not reach its FP8 attention, so this takes the package nvidia-cudnn-frontend."""
    import cudnn

    handle, types, bound = cudnn.create_handle(), cudnn.data_type, {}
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=handle
    )

    def described(node: object, x: Tensor) -> object:
        bound[node] = x
        kind = types.FP8_E4M3 if x.dtype == E4M3 else types.FLOAT
        return node.set_dim(list(x.shape)).set_stride(list(x.stride())).set_data_type(kind)

    scales = [torch.full((1, 1, 1, 1), x, device="cuda") for x in (1.0, 1.0, 1.0, 1 / 256, 256.0, float(_LIFTED))]
    given = [described(graph.tensor(dim=list(x.shape), stride=list(x.stride())), x) for x in (q, k, v, *scales)]
    options = {"attn_scale": q.shape[-1] ** -0.5, "use_causal_mask": is_causal, "generate_stats": False}
    result, _, *maxima = graph.sdpa_fp8(*given, **options)
    described(result.set_output(True), out := torch.empty_like(q))
    for node in maxima:
        described(node.set_output(True), torch.empty_like(scales[0]))
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def run() -> Tensor:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute({node: x.data_ptr() for node, x in bound.items()}, workspace.data_ptr(), handle=handle)
        return out

    return run


def in_e4m3(name: str) -> Measure:
    problem = _problem(name)
    args, is_causal = [x.to(E4M3) for x in (problem.q, problem.k, problem.v)], problem.keep is not None
    scales = {f"{x}_descale": torch.ones(problem.k.shape[:2], device="cuda") for x in "qkv"}
    call = partial(AF.flash_attn_func, *(x.transpose(1, 2) for x in args), causal=is_causal, **scales)
    return _checked({"attnfuse": lambda: call().transpose(1, 2), "cuDNN": _cudnn(*args, is_causal)}, problem, args)


def quantised(name: str) -> Measure:
    problem = _problem(name)
    args, precisions = [problem.q, problem.k, problem.v], {"fp8": "fp8", "bf16": None}
    runs = {label: partial(ours(problem.by_hand, "triton", precision=x), *args) for label, x in precisions.items()}
    return _checked(dict(runs), problem, args)


def decode(name: str) -> Measure:
    b, n, page = DECODE[name]
    q, held = normal(b, 1, 32, 128), [normal(b * n // (page or n), page or n, 8, 128).to(E4M3) for _ in range(2)]
    where = {"cache_seqlens": torch.full((b,), n, dtype=torch.int32, device="cuda")}
    where |= {"block_table": torch.randperm(b * n // page, device="cuda").int().view(b, -1)} if page else {}
    scales = {f"{x}_descale": torch.ones(b, 8, device="cuda") for x in "kv"}
    runs = {
        "fp8": partial(AF.flash_attn_with_kvcache, q, *held, **where, **scales),
        "bf16": partial(AF.flash_attn_with_kvcache, q, *(x.bfloat16() for x in held), **where),
    }
    check("fp8", runs["fp8"](), runs["bf16"]())
    return lambda: {label: replayed(run) for label, run in runs.items()}
