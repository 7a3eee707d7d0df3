"""Training through the backend, with the things that training scripts do."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse.runtime import bind
from tests.kernels import steer
from tests.models import build, inputs
from tests.rewriter.test_backend import operator_calls
from tests.rewriter.test_models import TEXTS, pretrained
from tests.support import DEVICE, GPU, INF, Spy, assert_trains, attention, causal, gradients, masked, qkv

aten = torch.ops.aten


def compiled(model, kernel="triton", then="aot_eager", **settings):
    return torch.compile(model, backend=attnfuse.backend(kernel=kernel, then=then, strict=True), **settings)


def parameter_gradients(model, run, given):
    with torch.enable_grad():
        out = run(**given)[0]
        weight = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        return torch.autograd.grad(
            out, [p for p in model.parameters() if p.requires_grad], weight, materialize_grads=True
        )


def assert_same_gradients(model, run, given, reference=None):
    for got, want in zip(
        parameter_gradients(model, run, given),
        parameter_gradients(reference or model, reference or model, given),
        strict=True,
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * max(want.abs().max().item(), 1))


@pytest.mark.parametrize(
    ("name", "implementation", "kernel"),
    [("llama", "sdpa", "triton"), ("gemma2", "eager", "triton"), ("t5", "eager", "triton"), ("gpt2", "eager", "auto")],
)
def test_models(name, implementation, kernel):
    model, spy = build(name, implementation, DEVICE, num_hidden_layers=1), Spy("aot_eager")
    assert_same_gradients(model, compiled(model, kernel, spy), inputs(name, device=DEVICE))
    assert not spy.nodes("softmax") or (GPU and kernel == "auto")


def test_lengths_share_one_graph():
    spy = Spy("aot_eager")
    fn = masked(lambda i, j, keep: (j <= i) & keep, "min")
    fused = compiled(fn, then=spy, dynamic=True)
    for n in (9, 70):
        args = *qkv(nq=n, nk=n, device=DEVICE), torch.arange(n, device=DEVICE) > 2
        torch.testing.assert_close(gradients(fused, args), gradients(fn, args), rtol=0, atol=3e-5)
    assert len(spy.graphs) == 1


def test_under_inductor():
    fn = attention(lambda s, bias, keep: (s + bias).masked_fill(~keep, -1e9))
    args = *qkv(h=4, kv_heads=2), torch.randn(4, 5, 7), torch.arange(7) > 1
    fused = compiled(fn, then="inductor")
    torch.testing.assert_close(*(gradients(f, [x.to(DEVICE) for x in args]) for f in (fused, fn)), rtol=0, atol=2e-5)


def test_blocks_compiled_one_by_one_with_low_rank_adapters():
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model, spy = build("llama").requires_grad_(False), Spy("aot_eager")
    for layer in model.model.layers:  # in the first, only v needs a gradient
        layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)
    plain = copy.deepcopy(model.to(DEVICE))
    for layer in model.model.layers:
        layer.compile(backend=attnfuse.backend(kernel="triton", then=spy, strict=True))
    assert_same_gradients(model, model, inputs("llama", device=DEVICE) | {"use_cache": False}, plain)
    assert spy.nodes(".train") and not spy.nodes("softmax")


def test_autocast_with_gradient_scaling():
    """An overflow must reach the scaler, which then skips the step."""

    def fn(q, k, v):
        with torch.autocast(DEVICE, torch.float16):
            return causal(q, k, v).float().sum()

    args, fused = qkv(device=DEVICE), compiled(fn)
    for scale, overflows in ((2.0**8, False), (2.0**17, True)):
        leaves = [nn.Parameter(x.clone()) for x in args]
        scaler, optimizer = torch.amp.GradScaler(DEVICE, init_scale=scale), torch.optim.SGD(leaves, lr=1.0)
        with torch.enable_grad():
            scaler.scale(fused(*leaves)).backward()
        scaler.step(optimizer)
        steps = [torch.zeros_like(x) for x in args] if overflows else gradients(fn, args, torch.ones(()).to(DEVICE))[1:]
        torch.testing.assert_close([x - leaf for x, leaf in zip(args, leaves, strict=True)], steps, rtol=0, atol=1e-2)


def frozen(x):
    with torch.no_grad():
        return -x


STOPPED = {
    "a detached q": lambda q, k, v, bias: (q.detach() @ k.mT + bias).softmax(-1) @ v,
    "a detached bias": lambda q, k, v, bias: (q @ k.mT + 2 * bias.detach() + bias).softmax(-1) @ v,
    "a bias made without grad": lambda q, k, v, bias: (q @ k.mT + frozen(bias)).softmax(-1) @ v,
    "a detached shift": lambda q, k, v, bias: ((s := q @ k.mT) - s.amax(-1, True).detach()).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", STOPPED)
def test_a_gradient_that_the_source_stops_stays_stopped(name):
    assert_trains(STOPPED[name], *qkv(), torch.randn(5, 7), kernel="reference")


def test_detached_scores_are_left_alone():
    q, k, v = (x.requires_grad_() for x in qkv())
    with torch.enable_grad():
        (site,) = attnfuse.testing.assert_not_fused(lambda q, k, v: (q @ k.mT).detach().softmax(-1) @ v, q, k, v).sites
    assert "stops the gradient" in site.reason


def test_a_custom_backward_next_to_a_site_is_kept():
    class Sevenfold(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 7)

    assert_trains(lambda q, k, v: causal(Sevenfold.apply(q), k, v), *qkv(), kernel="reference")


def test_nan_behind_a_fill_on_the_cpu_route():
    q, k, v = qkv()
    k[:, :, 6] = torch.nan
    fn = masked(lambda i, j, keep: keep)
    args = q, k, v, torch.arange(7) < 6
    torch.testing.assert_close(*(gradients(f, args)[::3] for f in (compiled(fn, "sdpa"), fn)))


@pytest.fixture
def forwards(monkeypatch):
    """The forward launches so far."""
    calls, real = [], bind.forward
    monkeypatch.setattr(bind, "forward", lambda *args: calls.append(None) or real(*args))
    return calls


def test_dropout_is_drawn_once_under_checkpointing(forwards):
    """The result is linear in v, so <result, weight> = <v, its gradient> only if both passes drop the same."""

    def fn(q, k, v):
        return checkpoint(partial(F.scaled_dot_product_attention, dropout_p=0.5), q, k, v, use_reentrant=False)

    args, weight = qkv(device=DEVICE), torch.randn(2, 3, 5, 8, device=DEVICE)
    out, *_, dv = gradients(compiled(fn, then="aot_eager_decomp_partition"), args, weight)
    torch.testing.assert_close((out * weight).sum(), (dv * args[2]).sum(), rtol=0, atol=1e-4)
    assert len(forwards) == 2


@pytest.mark.parametrize("favours", ["no gradients", "short"])
def test_both_runs_of_a_reentrant_checkpoint_drop_the_same_weights(favours, monkeypatch):
    """Here our kernels are the cheapest in only some of the graphs."""

    def cheapest(pricer, problem):
        return problem.queries < 6 if favours == "short" else not pricer.training

    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v

    steer.favour(monkeypatch.setattr, cheapest)
    layer, runs = compiled(fn, "auto"), {5: [], 9: []}

    def region(*args):
        runs[args[0].shape[2]].append(out := layer(*args))
        return out

    with torch.enable_grad():
        batches = [[x.requires_grad_() for x in qkv(2, 3, n, n, device=DEVICE)] for n in runs]
        sum(checkpoint(region, *args, use_reentrant=True).sum() for args in batches).backward()
    for first, second in runs.values():
        torch.testing.assert_close(first, second)


@pytest.mark.parametrize(
    ("fn", "saved", "launches"),
    [
        (causal, aten.bmm.default, 1),
        (causal, aten.mm.default, 2),
        (F.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention.default, 1),
        (F.scaled_dot_product_attention, aten.bmm.default, 2),
    ],
)
def test_a_selective_policy_saves_what_it_would_have(forwards, fn, saved, launches):
    policy = partial(create_selective_checkpoint_contexts, [saved])

    def block(q, k, v):
        return checkpoint(lambda *args: fn(*args).sin(), q, k, v, use_reentrant=False, context_fn=policy)

    args = qkv(device=DEVICE)
    got = gradients(compiled(block, then="aot_eager_decomp_partition"), args)
    torch.testing.assert_close(got, gradients(lambda *args: fn(*args).sin(), args), rtol=0, atol=2e-5)
    assert len(forwards) == launches


@pytest.mark.parametrize("kernel", ["flash", "reference"])
def test_a_second_derivative_is_eagers(kernel):
    def penalty(fn, *args):
        return torch.autograd.grad(fn(*args).square().sum(), args[0], create_graph=True)[0]

    args = qkv(device=DEVICE)
    found = (gradients(partial(penalty, fn), args) for fn in (compiled(causal, kernel, "eager"), causal))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_torch_func_grad_stays_right():
    fn, args = torch.func.grad(lambda q, k, v: causal(q, k, v).square().sum()), qkv()
    with torch.enable_grad():
        torch.testing.assert_close(compiled(fn, "reference")(*args), fn(*args))


def test_a_graph_rewritten_without_grad_can_still_be_differentiated():
    def fn(q, k, v):
        return (q @ k.transpose(-1, -2).detach()).softmax(-1) @ v

    graph, args = torch.fx.symbolic_trace(fn), qkv(device=DEVICE)
    assert attnfuse.rewrite(graph, args, kernel="flash").sites[0].kernel == "flash"
    torch.testing.assert_close(gradients(graph, args), gradients(fn, args), rtol=0, atol=2e-5)


@pytest.mark.parametrize("kernel", ["flash", "split_kv", "reference", "sdpa"])
def test_opcheck(kernel):
    device = "cpu" if kernel == "sdpa" else DEVICE
    fn = attention(lambda s, keep, bias: (s + bias).masked_fill(~keep, -INF))
    leaves = [x.requires_grad_() for x in (*qkv(1, 2, kv_heads=1, device=device), torch.randn(2, 5, 7, device=device))]
    with torch.enable_grad():
        calls = operator_calls(fn, *leaves[:3], torch.arange(7, device=device) < 5, leaves[3], kernel=kernel)
        target, args = [call for call in calls if "copy" not in str(call[0])][-1]
        args = torch.fx.node.map_aggregate(
            args, lambda x: x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
        )
        torch.library.opcheck(target, args)
    wanted, found = [at for at, x in enumerate(args[0][3:]) if x.requires_grad], target(*args)
    saved = (*found, found[0].clone()) if kernel != "sdpa" else (None, None, found)
    given = [x.detach() for x in args[0]], *args[1:3], wanted, *saved, None
    torch.library.opcheck(torch.ops.attnfuse.backward, given)


def test_opcheck_of_the_guard_for_cudnn():
    with torch.enable_grad():
        torch.library.opcheck(torch.ops.attnfuse.steady_gradient, (torch.randn(3, 4, requires_grad=True),))


def test_fine_tuning_distilgpt2_follows_eager():
    options = {"attn_implementation": "eager", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model, tokenizer = pretrained(transformers.GPT2LMHeadModel, "distilbert/distilgpt2", **options)
    tokenizer.pad_token = tokenizer.eos_token
    given = dict(tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt"))
    given |= {"labels": given["input_ids"].masked_fill(given["attention_mask"] == 0, -100), "use_cache": False}
    model.transformer.wte.requires_grad_(False)  # half of the parameters, and none of the attention
    spy = Spy("aot_eager")

    def losses(model, wrap):
        run, optimizer = wrap(model.train()), torch.optim.SGD(model.parameters(), lr=2e-4)
        for _ in range(20):
            with torch.enable_grad():
                (loss := run(**given).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    want, got = (
        list(losses(copy.deepcopy(model), lambda m: m)),
        list(losses(model, partial(compiled, kernel="auto", then=spy))),
    )
    assert want[-1] < 0.8 * want[0]
    assert got == pytest.approx(want, abs=1e-3)
    assert len(spy.nodes("aten.scaled_dot_product")) == 6


def test_sdpa_on_a_cpu_is_mended_inside_a_checkpoint():
    fn, args = attention(lambda scores, bias: scores + bias), (*qkv(), torch.randn(5, 7))
    spy = Spy()
    fused = torch.compile(fn, backend=attnfuse.backend(kernel="sdpa", then=spy))
    found = gradients(partial(checkpoint, fused, use_reentrant=False), args)
    torch.testing.assert_close(found, gradients(fn, args))
    assert spy.nodes("attnfuse.mend")
