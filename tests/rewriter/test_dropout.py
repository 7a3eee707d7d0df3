"""A recomputation drops the weights that the first run dropped."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import partitioners
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse.functional import flash_attn_func
from attnfuse.hf.interface import attention as layer
from tests.front_door.hf_support import take
from tests.kernels import steer
from tests.support import DEVICE, qkv

LAYER = torch.nn.Identity()
reentrant = partial(checkpoint, use_reentrant=True)


def by_hand(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1), 0.5) @ v


def by_function(*args):
    return flash_attn_func(*(x.transpose(1, 2) for x in args), dropout_p=0.5)


def by_transformers(*args):
    return layer(LAYER, *args, None, dropout=0.5, is_causal=False)[0]


def assert_drops_alike(fn, n=6, **sizes):
    """The result is linear in v, so <result, weight> = <v, its gradient> only if both passes drop the same."""
    with torch.enable_grad():
        q, k, v = (x.requires_grad_() for x in qkv(**{"b": 1, "h": 2} | sizes, nq=n, nk=n, device=DEVICE))
        out = fn(q, k, v)
        out.backward(out.detach())
    torch.testing.assert_close(out.square().sum(), (v * v.grad).sum(), rtol=1e-4, atol=0)


def fused(fn, kernel="triton", then="aot_eager", **settings):
    return torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then=then, strict=True), **settings)


@pytest.mark.crossed
@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("door", ["triton", "sdpa", "auto", "function", "kernels", "pytorch"])
def test_under_a_memory_budget(door, budget, monkeypatch):
    take(door, monkeypatch)
    eager = {"function": by_function, "kernels": by_transformers, "pytorch": by_transformers}.get(door)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_drops_alike(torch.compile(eager, backend="aot_eager") if eager else fused(by_hand, door), 16)


@pytest.mark.parametrize(
    ("kernel", "budget"), [("auto", 0.0), pytest.param("auto", 0.5, marks=pytest.mark.repeat), ("triton", 0.0)]
)
def test_under_a_memory_budget_and_inductor(kernel, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_drops_alike(fused(by_hand, kernel, "inductor"), 16)


@pytest.mark.parametrize("kernel", ["triton", "sdpa"])
def test_a_budget_of_nothing_inside_a_reentrant_checkpoint(kernel, monkeypatch):
    """On a GPU, a draw that the partitioner recomputes would have a generator of its own."""
    config, recomputed, real = torch._functorch.config, [], partitioners.functionalize_rng_ops
    monkeypatch.setattr(
        partitioners,
        "functionalize_rng_ops",
        lambda *args: recomputed.append(config.graphsafe_rng_functionalization) or real(*args),
    )
    compiled = fused(by_hand, kernel)
    with config.patch(activation_memory_budget=0.0):
        assert_drops_alike(compiled, 16)
        assert_drops_alike(lambda *args: checkpoint(compiled, *args, use_reentrant=True), 16)
    assert recomputed == [False] * (kernel == "sdpa") and config.graphsafe_rng_functionalization


@pytest.mark.parametrize("kernel", ["triton", "auto"])
def test_a_budget_of_nothing_leaves_inference_alone(kernel):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert not torch.allclose(*(fused(by_hand, kernel)(*args) for args in [qkv(device=DEVICE)] * 2))


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="a newer PyTorch's")
def test_under_a_budget_for_a_region():
    def fn(*args):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return by_hand(*args)

    assert_drops_alike(fused(fn))


@pytest.mark.parametrize(
    ("saved", "then"), [("bmm", "aot_eager"), ("mm", "eager"), pytest.param("mm", "inductor", marks=pytest.mark.repeat)]
)
def test_under_a_selective_policy(saved, then):
    policy = partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, saved).default])
    assert_drops_alike(
        fused(lambda *args: checkpoint(by_hand, *args, use_reentrant=False, context_fn=policy), then=then)
    )


def test_a_checkpoint_in_a_patched_module_whose_graph_runs_uncompiled():
    class Keeps(torch.nn.Module):
        def forward(self, q, k, v):
            self.kept = k = k * 2
            return checkpoint(by_hand, q, k, v, use_reentrant=False)

    model = attnfuse.patch(Keeps(), kernel="sdpa")
    for _ in range(2):
        assert_drops_alike(model)
    assert model.attnfuse_patch.sites


def test_checkpointing_that_is_switched_on_late(monkeypatch):
    """Our kernels are priced as the cheapest only for short sequences."""
    steer.favour(monkeypatch.setattr, lambda pricer, problem: problem.queries < 7)
    attend = fused(by_hand, "auto", dynamic=False)
    for run, n in (attend, 6), (attend, 9), (partial(reentrant, attend), 9):
        assert_drops_alike(run, n)


def test_graphs_that_were_traced_at_other_lengths():
    """The heads share k and v, and outnumber the queries in only one of the two traces."""
    attend = fused(by_hand, dynamic=True)
    attend(*qkv(1, 4, 3, 3, kv_heads=1, device=DEVICE))
    assert_drops_alike(partial(reentrant, attend), 9, h=4, kv_heads=1)


def test_a_reset_between_the_two_runs():
    def run(*args):
        out = reentrant(fused(by_hand), *args)
        torch._dynamo.reset()
        return out

    assert_drops_alike(run)


@pytest.mark.parametrize("warm", [False, True])
def test_at_the_recompile_limit(warm):
    """Only the first run has a graph, or with `warm` only the second."""
    attend = fused(by_hand)
    with torch._dynamo.config.patch(recompile_limit=1):
        if warm:
            assert_drops_alike(attend)
        with pytest.warns(UserWarning, match="recompile_limit"):
            assert_drops_alike(partial(reentrant, attend))


def test_a_second_run_whose_graph_reaches_the_limit():
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_drops_alike(partial(reentrant, fused(by_hand)))


@pytest.mark.filterwarnings("ignore:attnfuse.*recompile_limit")
@pytest.mark.parametrize("breaks", [False, True])
def test_the_limit_falls_between_the_two_runs(breaks):
    """Two first runs are compiled, the third fills the cache, and Dynamo refuses the fourth."""

    def block(q, k, v, scale):
        q = q * scale
        if breaks:
            torch._dynamo.graph_break()
        return F.dropout((q @ k.mT).softmax(-1), 0.2) @ v

    def blocks(q, k, v):
        for scale in range(4):
            v = reentrant(attend, q, k, v, scale)
        return v

    attend = fused(block, then="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3):
        assert_drops_alike(blocks, h=1)


def test_a_function_draws_alike_with_and_without_inductor():
    args, results = qkv(1, 2, device=DEVICE), []
    for fn in by_function, torch.compile(by_function):
        torch.manual_seed(1)
        results.append(fn(*args))
    torch.testing.assert_close(*results)


def test_two_calls_on_the_same_tensors_draw_apart():
    with torch.enable_grad():
        args = [x.requires_grad_() for x in qkv(1, 1, device=DEVICE)]
        assert fused(lambda *args: by_hand(*args) - by_hand(*args))(*args).any()
