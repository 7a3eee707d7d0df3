"""Scenarios in fp32 for test_distributed.py. Every rank runs each, on the GPU if there is one."""

import copy
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel, implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, restore_flash_attention_impl, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnfuse
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.report import Report
from tests.support import DEVICE, GPU, INF, Spy, attention, causal, grid, qkv

BATCH, HEADS, SEQUENCE, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
HAS_DIFFUSERS = bool(find_spec("diffusers"))
OPERATORS = {"reference": "attnfuse.reference", "triton": ".train", "sdpa": "aten.scaled_dot_product"}


class Compiled:
    def __init__(self, fn, kernel, fullgraph=True, dynamic=False, then="aot_eager"):
        self.kernel, self.report, self.spy = kernel, Report(), Spy(then)
        backend = Backend({"kernel": kernel, "then": self.spy, "strict": True}, self.report)
        self.run = torch.compile(fn, backend=backend, fullgraph=fullgraph, dynamic=dynamic)

    def assert_fused(self):
        assert self.report.sites and all(site.kernel for site in self.report.sites), self.report
        assert self.spy.nodes(OPERATORS.get(self.kernel, "aten.scaled_dot_product")) and not self.spy.nodes("softmax")

    def assert_kept(self, why):
        assert self.report.sites and all(not s.kernel and why in s.reason for s in self.report.sites), self.report
        assert not self.spy.nodes("attnfuse.")


@cache
def mesh_of(*sizes):
    """One object for all scenarios: DTensor's caches hand back equal meshes, which compilation tells apart."""
    return init_device_mesh(DEVICE, sizes)


@contextmanager
def dealt_out(mesh, buffers=None, dim=0):
    """`context_parallel`, which on torch 2.11 would stay in force after an error."""
    buffers = buffers or [torch.zeros(8, device=DEVICE)]
    (context := context_parallel(mesh, buffers=buffers, buffer_seq_dims=[dim] * len(buffers))).__enter__()
    try:
        yield
    finally:
        context.__exit__(None, None, None)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(whole(a), b)


# ---------------------------------------------------------------- functions of DTensors


def sdpa(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape[1] > k.shape[1])


def by_head(scores):
    """A window and a slope that depend on the number of the head."""
    (i, j), head = grid(scores), torch.arange(scores.shape[1], device=DEVICE)[:, None, None]
    return (scores + (j - i) * 0.25 * head).masked_fill((j > i) | (j < i - head), -INF)


def in_place(q, k, v, keep):
    scores = q @ k.mT
    scores.mul_(0.3).masked_fill_(~keep, -INF)
    return scores.softmax(-1) @ v


def by_documents(scores, documents):
    i, j = grid(scores)
    return scores.masked_fill(~(documents[:, None] == documents) | (j > i), -INF)


def with_sinks(q, k, v, sinks):
    scores = q @ k.mT
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def by_tokens(q, k, v):
    return causal(q, k, v).transpose(1, 2).flatten(2)


def like_scores(scores):
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -INF)


def arguments(extra=None, **sizes):
    found = qkv(**{"b": 1, "h": 4, "nq": 6, "nk": 6, "d": 16, **sizes}, device=DEVICE)
    if extra == "keep":
        return *found, ((torch.rand(6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)).to(DEVICE)
    if extra == "documents":
        return *found, torch.arange(found[0].shape[2], device=DEVICE) // 3
    return (*found, randn(*extra)) if extra else found


def function(fn, kernel, placements, kept=None, mesh_shape=(-1,), dynamic=False, way="", **sizes):
    mesh, args = mesh_of(*(dist.get_world_size() if n < 0 else n for n in mesh_shape)), arguments(**sizes)
    placements = [how if isinstance(how, list) else [how] for how in placements]
    spread = [distribute_tensor(x, mesh, how) for x, how in zip(args, placements, strict=True)]
    for x in spread[:3] if dynamic else ():
        torch._dynamo.mark_dynamic(x, 2)
    compiled, results = Compiled(fn, kernel, dynamic=None), []
    # The CPU's fused SDPA has no sharding rule. "auto" calls it on each rank's own tensors.
    kernels = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (kernel == "auto")
    for run, given in ((compiled.run, spread), (fn, args)):
        leaves = [x.requires_grad_() for x in given if x.is_floating_point()]
        with sdpa_kernel(kernels), implicit_replication():
            out = whole(run(*given))
            weight = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
            results.append([out, *torch.autograd.grad(out, leaves, weight)])
    compiled.assert_kept(kept) if kept else compiled.assert_fused()
    assert way in compiled.report.sites[0].reason, compiled.report
    assert_same(*results)
    for length in (10, 7) if dynamic and SEQUENCE in placements[0] else ():
        args = arguments(nq=length, nk=length)
        with sdpa_kernel(kernels), implicit_replication():
            assert_same(
                [compiled.run(*(distribute_tensor(x, mesh, placements[0]).requires_grad_() for x in args))], [fn(*args)]
            )


def lengths_in_turn(*lengths):
    """Ranks must not take different graphs, though Dynamo looks only at their own sizes."""
    mesh, compiled = mesh_of(2), Compiled(causal, "reference", dynamic=None)
    for length in lengths:
        args = arguments(h=2, nq=length, nk=length)
        with implicit_replication():
            assert_same([compiled.run(*(distribute_tensor(x, mesh, [SEQUENCE]) for x in args))], [causal(*args)])


def summed_result(**sizes):
    """With fewer heads than ranks, DTensor cuts the keys of the source's last product."""
    spread = [distribute_tensor(x, mesh_of(4), [SEQUENCE]) for x in arguments(**sizes)]
    with implicit_replication():
        assert causal(*spread).placements == (Partial(),)
    function(causal, "reference", ALONG, way="gathers", **sizes)


def partial_sums():
    mesh, (q, k, v) = mesh_of(2), arguments()
    spread = [distribute_tensor(x, mesh, [WHOLE]) for x in (q, k)] + [DTensor.from_local(v / 2, mesh, [Partial()])]
    compiled = Compiled(attention(), "reference")
    assert_same([compiled.run(*spread)], [attention()(q, k, v)])
    compiled.assert_kept("v is placed as Partial")


@contextmanager
def traceable_draws(x):
    """On a GPU, DTensor has a generator of its own. Our sites do not use it, but Dynamo may fail to trace past it."""
    from torch.distributed.tensor import _dispatch, _random

    with ExitStack() as stack:
        try:
            if GPU:
                torch.compile(lambda x: F.dropout(x, 0.5), backend="eager", fullgraph=True)(x)
        except Exception as error:
            warnings.warn(f"PyTorch cannot compile dropout on DTensors: {str(error)[:300]}", stacklevel=1)
            stack.enter_context(mock.patch.object(_dispatch, "is_rng_supported_mesh", lambda _: False))
            stack.enter_context(mock.patch.object(_random, "_rng_tracker", None))
        yield


def dropout(placements, kernel, heads=4):
    """With v as the identity, the result is the weights. Replicas must agree though their generators do not."""
    mesh, (q, k, _) = mesh_of(*[2] * len(placements)), arguments(nq=16, nk=16, h=heads)
    spread = [
        distribute_tensor(x, mesh, placements) for x in (q, k, torch.eye(16, device=DEVICE).repeat(1, heads, 1, 1))
    ]
    compiled = Compiled(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.5) @ v, kernel)
    with traceable_draws(spread[0]):
        torch.manual_seed(dist.get_rank() * (WHOLE in placements))
        out = compiled.run(*spread[:2], spread[2].requires_grad_()).full_tensor()
    compiled.assert_fused()
    dist.all_gather(seen := [torch.empty_like(out) for _ in range(dist.get_world_size())], out.detach())
    kept, halves = out != 0, (out != 0).chunk(2, 1 if heads > 1 else 2)
    assert all(torch.equal(out, other) for other in seen) and 0.35 < (halves[0] == halves[1]).float().mean() < 0.65
    assert_same([out], [2 * (q @ k.mT).softmax(-1) * kept])
    assert_same(torch.autograd.grad(out.sum(), spread[2]), [out.sum(2)[..., None].expand_as(out)])


# ---------------------------------------------------------------- modules


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.q, self.k, self.v = (nn.Linear(16, width, bias=False) for width in (64, 32, 32))
        self.out = nn.Linear(64, 16)

    def forward(self, x):
        q, k, v = (f(x).view(*x.shape[:2], -1, 16).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


def module(wrap, attend, kernel, splits_the_batch):
    # On torch 2.11, DTensor's own matmul cannot fold sharded heads into a larger batch.
    model, x = Layer(attend).to(DEVICE), randn(4 if splits_the_batch or torch.__version__ >= "2.14" else 1, 6, 16)
    twin, mine = copy.deepcopy(model), slice(dist.get_rank(), None, 2) if splits_the_batch else slice(None)
    compiled = Compiled(wrap(model), kernel, fullgraph=False)
    with sdpa_kernel(SDPBackend.MATH):
        ours, theirs = compiled.run(x[mine]), twin(x)
    for out in (ours, theirs):
        out.square().sum((1, 2)).mean().backward()
    compiled.assert_fused()
    assert_same([ours, *(p.grad for p in model.parameters())], [theirs[mine], *(p.grad for p in twin.parameters())])


def fsdp(model):
    return fully_shard(model, mesh=mesh_of(2))


def tensor_parallel(local):
    plan = {name: ColwiseParallel(use_local_output=local) for name in "qkv"} | {"out": RowwiseParallel()}
    return lambda model: parallelize_module(model, mesh_of(2), plan)


# ---------------------------------------------------------------- context parallelism
# Its ring attention needs CUDA. Under the math kernel DTensor gathers the keys instead, through the same hooks.


class Attend(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def assert_sees_every_key(compiled, ours, theirs):
    assert_same([ours], [theirs])
    assert not any(site.kernel for site in compiled.report.sites), compiled.report
    assert not compiled.spy.nodes("attnfuse.")


def context_patched(warm):
    mesh, args, model = mesh_of(2), arguments(nq=8, nk=8), Attend()
    compiled = Compiled(model, "reference", fullgraph=False)
    mine = [x.chunk(2, 2)[dist.get_rank()].contiguous() for x in args]
    with sdpa_kernel(SDPBackend.MATH):
        if warm:  # what was compiled outside must not serve inside
            compiled.run(*mine)
            compiled.assert_fused()
            compiled.report.sites.clear()
            compiled.spy.graphs.clear()
        with dealt_out(mesh):
            ours = compiled.run(*mine)
    assert_sees_every_key(compiled, ours, model(*args).chunk(2, 2)[dist.get_rank()])


def context_inside_a_composite():
    mesh, x = mesh_of(2), randn(1, 8, 16)
    model = nn.MultiheadAttention(16, 2, batch_first=True).to(DEVICE)
    compiled = Compiled(lambda x: model(x, x, x, need_weights=False)[0], "reference", fullgraph=False)
    with sdpa_kernel(SDPBackend.MATH), dealt_out(mesh):
        ours = compiled.run(x.chunk(2, 1)[dist.get_rank()])
    assert_sees_every_key(compiled, ours, model(x, x, x)[0].chunk(2, 1)[dist.get_rank()])


def context_wrapped(rings):
    from torch.distributed.tensor.experimental import _attention as cp

    mesh, args = mesh_of(2), arguments(nq=8, nk=8)
    style = cp._ContextParallel(seq_dim=2, attention_type=cp._ContextParallel.AttentionType.SDPA)
    compiled = Compiled(parallelize_module(Attend(), mesh, style), "reference", fullgraph=False)
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        if rings:
            cp._enable_context_parallel_dispatcher()
            stack.callback(cp._disable_context_parallel_dispatcher)
        ours = compiled.run(*(x.chunk(2, 2)[dist.get_rank()].contiguous() for x in args))
    assert_same([ours], [Attend()(*args).chunk(2, 2)[dist.get_rank()]])
    compiled.assert_kept("context parallelism") if rings else compiled.assert_fused()


def ring(is_causal):
    """PyTorch's own ring, over the operators that its flash SDPA calls on a GPU."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as cp

    def forward(*qkv, is_causal):
        given = *(x.transpose(1, 2) for x in qkv), None, None, 0, 0, 0.0, is_causal, False
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*given)
        return out.transpose(1, 2), lse

    def backward(grad, query, key, value, out, logsumexp, is_causal):
        given = (x.transpose(1, 2) for x in (grad, query, key, value, out))
        found = torch.ops.aten._flash_attention_backward(*given, logsumexp, None, None, 0, 0, 0.0, is_causal, out, out)
        return [x.transpose(1, 2) for x in found]

    args, grad = [x.requires_grad_() for x in arguments(nq=8, nk=8, kv_heads=2)], randn(1, 4, 8, 16)
    with sdpa_kernel(SDPBackend.MATH):
        want = F.scaled_dot_product_attention(*args, is_causal=is_causal, enable_gqa=True)
    order = torch.tensor([[0, 1, 6, 7], [2, 3, 4, 5]] if is_causal else [[0, 1, 2, 3], [4, 5, 6, 7]])[dist.get_rank()]
    *mine, pulled = (x.detach()[:, :, order] for x in (*args, grad))
    activate_flash_attention_impl("attnfuse")
    with ExitStack() as stack:
        stack.callback(restore_flash_attention_impl)
        stack.enter_context(mock.patch.object(cp._cp_options, "enable_load_balance", is_causal))
        out, lse = cp._templated_ring_attention(dist.group.WORLD, 2, forward, *mine, is_causal)
        given = pulled, "grad", *mine, out, lse, is_causal
        grads = cp._templated_ring_attention_backward(dist.group.WORLD, 2, backward, *given)
    assert_same([out, *grads], [x[:, :, order] for x in (want, *torch.autograd.grad(want, args, grad))])


def context_flex():
    """As torchtitan has it: k and v are gathered, and the mask undoes the balanced order of the tokens."""
    from torch.distributed.tensor.experimental._context_parallel import _attention as cp

    class Flex(nn.Module):
        def forward(self, q, k, v, mask):
            return flex_attention(q, k, v, block_mask=mask)

    mesh, args, documents = mesh_of(2), arguments(h=1, nq=256, nk=256), torch.arange(256, device=DEVICE) // 100
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]), 1, 1, 256, 256, DEVICE)
    want = Flex()(*args, mask)
    balancer = cp._create_default_load_balancer(256, 2, DEVICE)
    with mock.patch.object(cp, "_compiled_create_block_mask", create_block_mask):
        *mine, want, mask = cp._context_parallel_shard(mesh, [*args, want, mask], [2] * 5, balancer)
    style = cp._ContextParallel(seq_dim=2, attention_type=cp._ContextParallel.AttentionType.FLEX)
    compiled = Compiled(parallelize_module(Flex(), mesh, style), "reference", fullgraph=False)
    assert_same([compiled.run(*mine, mask)], [want])
    compiled.assert_fused()


def context_by_hand():
    mesh, compiled = mesh_of(2), Compiled(attention(), "reference")
    with (
        pytest.warns(UserWarning, match="only this rank's keys"),
        dealt_out(mesh),
    ):
        compiled.run(*arguments())


def diffusers(masked=False, **degrees):
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    config, rank, ranks = ParallelConfig(ContextParallelConfig(**degrees)), dist.get_rank(), dist.get_world_size()
    sizes = degrees.get("ring_degree", 1), degrees.get("ulysses_degree", 1)
    config.setup(rank, ranks, DEVICE, mesh=init_device_mesh(DEVICE, sizes, mesh_dim_names=("ring", "ulysses")))
    attnfuse.register_diffusers()
    args, grad = [x.transpose(1, 2).requires_grad_() for x in arguments(nq=8, nk=8)], randn(1, 8, 4, 16)
    mask = (torch.arange(8, device=DEVICE) < 5)[None, None, None] if masked else None
    want = dispatch_attention_fn(*args, mask, scale=0.3)
    *mine, pulled = (x.detach().chunk(ranks, 1)[rank].requires_grad_() for x in (*args, grad))
    attend = partial(dispatch_attention_fn, *mine, scale=0.3, backend="attnfuse", parallel_config=config)
    ours = (out := attend(mask)), *torch.autograd.grad(out, mine, pulled)
    assert_same(ours, [x.chunk(ranks, 1)[rank] for x in (want, *torch.autograd.grad(want, args, grad))])
    if sizes[0] > 1:
        with pytest.raises(NotImplementedError, match="no mask"):
            attend(torch.ones(1, 1, 1, 8, dtype=torch.bool, device=DEVICE))


biased, BIAS, ALONG = attention(lambda scores, bias: scores + bias), (1, 4, 6, 6), [SEQUENCE] * 3
OF_TWO = {
    "heads_sdpa": partial(function, sdpa, "reference", [HEADS] * 3),
    "heads_grouped": partial(function, causal, "triton", [HEADS] * 3, kv_heads=2),
    "heads_auto": partial(function, attention(), "auto", [HEADS] * 3, nq=256, nk=256),
    "batch": partial(function, causal, "sdpa", [BATCH] * 3, b=2),
    "replicated": partial(function, causal, "reference", [WHOLE] * 3),
    "one_replicated_kv_head": partial(function, causal, "reference", [HEADS, WHOLE, WHOLE], kv_heads=1),
    "sharded_bias": partial(function, biased, "triton", [HEADS] * 4, extra=BIAS, kv_heads=2),
    "replicated_bias": partial(function, biased, "sdpa", [HEADS] * 3 + [WHOLE], extra=BIAS),
    "broadcast_bias": partial(function, sdpa, "reference", [HEADS] * 3 + [WHOLE], extra=(6, 6)),
    "replicated_mask_in_place": partial(function, in_place, "reference", [HEADS] * 3 + [WHOLE], extra="keep"),
    "mask_like_the_scores": partial(function, attention(like_scores), "reference", [HEADS] * 3),
    "head_numbers_triton": partial(function, attention(by_head), "triton", [HEADS] * 3),
    "head_numbers_sdpa": partial(function, attention(by_head), "sdpa", [HEADS] * 3),
    "mesh_of_two_dimensions": partial(function, causal, "reference", [[WHOLE, HEADS]] * 3, mesh_shape=(1, 2)),
    "dynamic_length": partial(function, sdpa, "reference", [HEADS] * 3, dynamic=True),
    "bias_by_rows": partial(function, biased, "reference", [HEADS] * 3 + [SEQUENCE], extra=BIAS),
    "uneven_heads": partial(function, sdpa, "reference", [HEADS] * 3, h=3, way="gathers"),
    "channels": partial(function, attention(), "reference", [WHOLE, WHOLE, Shard(3)]),
    "sequence_auto": partial(function, attention(), "auto", ALONG, nq=8, nk=8),
    "sequence_by_heads": partial(function, by_tokens, "reference", ALONG, nq=7, nk=7),
    "sequence_by_queries": partial(function, causal, "triton", ALONG, kv_heads=1, h=3, nq=7, nk=7, way="gathers"),
    "sequence_by_queries_in_sdpa": partial(function, sdpa, "sdpa", ALONG, h=1, way="gathers"),
    "sequence_with_a_bias": partial(function, biased, "triton", [SEQUENCE] * 4, h=1, nq=7, extra=(1, 1, 7, 6)),
    "sequence_with_documents": partial(
        function, attention(by_documents), "triton", [*ALONG, BATCH], h=1, extra="documents"
    ),
    "sequence_with_head_numbers": partial(function, attention(by_head), "reference", ALONG),
    "sequence_with_sinks": partial(function, with_sinks, "reference", [*ALONG, WHOLE], extra=(4, 1, 1)),
    "sequence_of_any_length": partial(function, sdpa, "reference", ALONG, dynamic=True),
    "lengths_in_turn": partial(lengths_in_turn, 3, 7, 3),
    "lengths_with_one_first_part": partial(lengths_in_turn, 8, 7, 6, 5),
    "ranks_with_other_prices": partial(
        function, attention(like_scores), "auto", [SEQUENCE, WHOLE, WHOLE], h=1, nq=256, nk=256, d=256
    ),
    "partial_is_kept": partial_sums,
    "dropout_by_heads": partial(dropout, [HEADS], "reference"),
    "dropout_by_queries": partial(dropout, [SEQUENCE], "triton", 1),
    "ddp": partial(module, nn.parallel.DistributedDataParallel, causal, "triton", True),
    "fsdp": partial(module, fsdp, causal, "reference", True),
    "tensor_parallel_local": partial(module, tensor_parallel(True), causal, "reference", False),
    "tensor_parallel_dtensor": partial(module, tensor_parallel(False), attention(), "triton", False),
    "context_patched": partial(context_patched, False),
    "context_patched_after_compiling": partial(context_patched, True),
    "context_inside_a_composite": context_inside_a_composite,
    "context_wrapped": partial(context_wrapped, True),
    "context_wrapped_with_no_ring": partial(context_wrapped, False),
    "context_by_hand": context_by_hand,
    "context_flex": context_flex,
    "ring": partial(ring, False),
    "balanced_ring": partial(ring, True),
    **dict.fromkeys(["diffusers_ring"] * HAS_DIFFUSERS, partial(diffusers, ring_degree=2)),
    **dict.fromkeys(["diffusers_ulysses"] * HAS_DIFFUSERS, partial(diffusers, True, ulysses_degree=2)),
}

OF_FOUR = {
    "sequence": partial(function, causal, "reference", ALONG, nq=10, nk=10),
    "few_heads": partial(function, causal, "triton", ALONG, kv_heads=2, nq=10, nk=10, way="gathers"),
    "beside_heads": partial(function, causal, "reference", [[SEQUENCE, HEADS]] * 3, mesh_shape=(2, 2), kv_heads=2),
    "beside_batches": partial(function, sdpa, "reference", [[BATCH, SEQUENCE]] * 3, mesh_shape=(2, 2), b=2),
    "summed_result": partial(summed_result, h=2, kv_heads=1, nq=63, nk=63, d=128),
    "too_short": partial(function, sdpa, "reference", ALONG, "too few", h=1, nq=5, nk=5),
    **dict.fromkeys(["diffusers_both"] * HAS_DIFFUSERS, partial(diffusers, ring_degree=2, ulysses_degree=2)),
    "dropout_with_replicas": partial(dropout, [WHOLE, SEQUENCE], "reference"),
}
