"""An eager call's gradient is one node. It must do what the operators' own formulas do."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from attnfuse import functional as F
from attnfuse.hf.interface import attention
from attnfuse.hf.masks import make_mask
from attnfuse.runtime import bind, modes
from tests.front_door import loops
from tests.front_door.hf_support import take
from tests.front_door.loops import HALF, offsets, randn

OPTIONS = {"dropout_p": 0.25, "causal": True, "deterministic": True}


def dense(x):
    slopes = torch.linspace(0.1, 0.4, 4, device=x.device)
    return F.flash_attn_func(x[:, :, 0], x[:, :, 1, :2], x[:, :, 2, 2:], alibi_slopes=slopes, **OPTIONS)


def ragged(x):
    q, k, v = x.flatten(0, 1).unbind(1)
    ends = offsets(HALF, [3, 0, 7])
    return F.flash_attn_varlen_func(q, k.mT.contiguous().mT, v, ends, ends, 7, 7, **OPTIONS)


calls = pytest.mark.parametrize("call", [dense, ragged, partial(F.flash_attn_qkvpacked_func, **OPTIONS)])


@pytest.fixture
def x():
    with torch.enable_grad():
        yield randn(HALF, 2, 5, 3, 4, 8).requires_grad_()


def gradient(call, x, during_backward=nullcontext):
    torch.manual_seed(1)
    x.grad, loss = None, call(x * 1).square().sum()
    with during_backward():
        loss.backward()
    return x.grad


def saving_attention(call, x):
    kept = [torch.ops.attnfuse.cheapest.train]
    return checkpoint(call, x, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, kept))


def offloaded(call, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous().clone(), lambda t: t):
        return call(x)


@calls
def test_it_gives_the_formulas_gradient_however_it_is_saved(call, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(modes, "is_observed", lambda: True)
        want = gradient(call, x)
    assert call(x).grad_fn.name() == "AttendBackward"
    assert torch.equal(gradient(call, x), want)
    for wrap in (offloaded, saving_attention, partial(checkpoint, use_reentrant=True)):
        assert torch.equal(gradient(partial(wrap, call), x), want), wrap
    counter = FlopCounterMode(display=False)  # on for the second run of the checkpoint alone
    assert torch.equal(gradient(partial(checkpoint, call, use_reentrant=False), x, lambda: counter), want)
    assert counter.get_total_flops() > 0


def test_compiled_autograd_gives_the_same(x):
    compiled = partial(torch._dynamo.compiled_autograd._enable, torch.compile(backend="aot_eager"))
    assert torch.equal(gradient(dense, x, compiled), gradient(dense, x))


def by_hand(x):
    return loops.dense(*x.unbind(2), causal=True)[0]


def packed(x):
    return F.flash_attn_qkvpacked_func(x, causal=True)


def in_varlen(x):
    return F.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), offsets(HALF, [5, 5]), 5, causal=True).view(2, 5, 4, 8)


def by_layer(x):
    return attention(torch.nn.Identity(), *x.permute(2, 0, 3, 1, 4), None, is_causal=True)[0]


def penalty(fn, x):
    (first,) = torch.autograd.grad(fn(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def batched(fn, x):
    out = fn(x)
    return torch.autograd.grad(out, x, torch.stack([out, out.square()]).detach(), is_grads_batched=True)[0]


TRANSFORMS = {
    "gradient penalty": penalty,
    "batched gradients": batched,
    "grad": lambda fn, x: torch.func.grad(lambda x: fn(x).square().sum())(x),
    "vmap of grad": lambda fn, x: torch.vmap(torch.func.grad(lambda x: fn(x).square().sum()))(torch.stack([x, -x])),
    "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (x.flip(0),))[1],
    "jacrev": lambda fn, x: torch.func.jacrev(lambda x: fn(x)[:, -1, 0, 0])(x),
    "hessian": lambda fn, x: torch.func.hessian(lambda s: fn(x * s).square().sum())(x.new_ones(3, 1, 1)),
}


@pytest.fixture(params=["kernels", "pytorch"])
def route(request, monkeypatch):
    if take(request.param, monkeypatch) == "pytorch":
        loops.without_kernels(monkeypatch)


@pytest.mark.parametrize("door", [packed, in_varlen, by_layer])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_derivatives_are_eagers(door, name, x, route):
    x = x.detach().float().requires_grad_()
    torch.testing.assert_close(*(TRANSFORMS[name](fn, x) for fn in (door, by_hand)), atol=1e-3, rtol=1e-4)


@calls
def test_a_second_derivative_drops_what_the_forward_did(call, x):
    """The result is linear in v, so <the gradient of v, v> has the derivative `out` by the result's gradient."""
    x = x.detach().float().requires_grad_()
    weight = torch.randn_like(out := call(x)).requires_grad_()
    (first,) = torch.autograd.grad(out, x, weight, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad((first * x)[:, :, 2].sum(), weight)[0], out, atol=1e-4, rtol=1e-4)


@calls
def test_a_write_to_an_operand_raises(call, x):
    out = call(given := x * 1)
    given.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        out.sum().backward()


@pytest.mark.parametrize("call", [dense, packed, in_varlen, by_layer])
def test_the_result_may_be_written_to(call, x, route):
    torch.testing.assert_close(gradient(lambda x: call(x).add_(1), x), gradient(lambda x: call(x) + 1, x))


def test_batched_gradients_of_the_log_sum_exp_alone(x):
    def lse(x):
        return F.flash_attn_qkvpacked_func(x, causal=True, return_attn_probs=True)[1]

    x = x.detach().float().requires_grad_()
    want = batched(lambda x: loops.dense(*x.unbind(2), causal=True)[1], x)
    torch.testing.assert_close(batched(lse, x), want, atol=1e-3, rtol=1e-4)


def test_a_penalty_of_a_call_with_no_keys_is_zero(x):
    assert not penalty(lambda x: F.flash_attn_func(x[:, :, 0], x[:, :0, 1], x[:, :0, 2]) + 0 * x[:, :, 0], x).any()


def test_no_tangent_flows_through_a_cache(x):
    def decode(x):
        cache = x.new_zeros(2, 2, 16, 4, 8)
        return F.flash_attn_with_kvcache(x[:, :, 0], *cache, x[:, :, 1], x[:, :, 2], cache_seqlens=0)

    out, tangent = torch.func.jvp(decode, (x,), (x,))
    torch.testing.assert_close(out, decode(x), atol=2e-3, rtol=2e-3)
    assert not tangent.any()


def test_vmap_batches_a_scale_and_a_padding_mask(x):
    q, scales = x[:, :, 0].detach().float(), torch.tensor([0.1, 0.7])
    keeps = torch.arange(5, device=x.device) >= torch.tensor([[[0], [2]], [[1], [0]]], device=x.device)

    def scaled(scale):
        return F.flash_attn_func(q, q, q, softmax_scale=scale)

    def padded(keep):
        return attention(
            torch.nn.Identity(), *[q.transpose(1, 2)] * 3, make_mask(2, 5, 5, attention_mask=keep, device=x.device)
        )[0]

    for fn, each in ((scaled, scales), (padded, keeps)):
        torch.testing.assert_close(torch.vmap(fn)(each), torch.stack(list(map(fn, each))), atol=1e-4, rtol=1e-4)


def test_strided_channels_are_saved_as_a_copy(x):
    def attend(x, write=False):
        k = x[:, :, 1].mT.contiguous().mT
        out = F.flash_attn_func(x[:, :, 0], k, x[:, :, 2], deterministic=True)
        k.mul_(1 - write)
        return out

    assert torch.equal(gradient(partial(attend, write=True), x), gradient(attend, x))


@pytest.mark.parametrize(("trains", "pre_dispatch"), [(False, False), (False, True), (True, False)])
def test_a_traced_graph_takes_other_strides(trains, pre_dispatch):
    def step(q, k, v):
        with torch.set_grad_enabled(trains):
            out = F.flash_attn_func(q, k, v, deterministic=True)
            return torch.stack(torch.autograd.grad(out, (q, k, v), out)) if trains else out

    first = [randn(HALF, 2, 5, 2, 8).requires_grad_(trains) for _ in range(3)]
    other = [randn(HALF, 2, 2, 5, 8).transpose(1, 2).requires_grad_(trains) for _ in range(3)]
    assert torch.equal(make_fx(step, pre_dispatch=pre_dispatch)(*first)(*other), step(*other))


def test_a_gradient_of_zeros_that_has_no_memory(x):
    assert not torch.autograd.grad(packed(x).sgn().sum(), x)[0].any()


def test_a_backward_that_has_failed_may_be_tried_again(x, monkeypatch):
    want, loss = torch.autograd.grad(packed(x).sum(), x), packed(x).sum()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(bind, "backward", lambda *_: 1 / 0)
        loss.backward()
    torch.testing.assert_close(torch.autograd.grad(loss, x), want)


def test_a_tracer_above_autograd_sees_the_operator():
    first, second = (randn(HALF, 2, 5, 3, 4, 8) for _ in range(2))
    assert torch.equal(make_fx(packed, pre_dispatch=True)(first)(second), packed(second))


def test_a_gradient_penalty_skips_sdpas_backward_behind_the_guard_that_a_gpu_gets(x, monkeypatch):
    def guarded(*args, sdpa=torch.nn.functional.scaled_dot_product_attention, **options):
        return torch.ops.attnfuse.steady_gradient(sdpa(*args, **options))

    take("pytorch", monkeypatch)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", guarded)
    x = x.detach().float().requires_grad_()
    torch.testing.assert_close(penalty(by_layer, x), penalty(by_hand, x), atol=1e-3, rtol=1e-4)
