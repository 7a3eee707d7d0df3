from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse.testing import assert_fused
from tests.models import build, inputs
from tests.rewriter.test_backend import operator_calls
from tests.rewriter.test_training import forwards  # noqa: F401
from tests.support import DEVICE, INF, Spy, assert_trains, causal, gradients, masked

B, S, H, D = 2, 5, 2, 8
C = H * D


def projection(width=3 * C, length=S):
    return torch.randn(B, length, width, device=DEVICE)


def heads(*parts):
    return [x.unflatten(-1, (-1, D)).transpose(1, 2) for x in parts]


def split(x):
    return heads(*x.split(C, -1))


def through_a_fresh_cache(x):
    q, k, v = split(x)
    return q, *(torch.cat([x.new_empty(0), part], -2) for part in (k, v))


def grouped_per_head(x):
    x = x.view(B, S, 2, 4, D)
    return [part.reshape(B, S, -1, D).transpose(1, 2) for part in (x[..., :2, :], x[..., 2, :], x[..., 3, :])]


def copied_before_the_cut(x):
    x = x.view(B, S, 3, H, D).permute(2, 0, 3, 1, 4).contiguous()
    return x[0], x[1], x[-1]


CUTS = {
    "split": (3 * C, split),
    "chunk, copied": (3 * C, lambda x: [part.contiguous() for part in heads(*x.chunk(3, -1))]),
    "unbind": (3 * C, lambda x: x.reshape(B, S, 3, H, D).permute(2, 0, 3, 1, 4).unbind(0)),
    "interleaved": (3 * C, lambda x: x.view(B, S, H, 3 * D).transpose(1, 2).chunk(3, -1)),
    "unequal slices": (2 * C, lambda x: heads(x[..., :C], *x[..., C:].tensor_split([D], -1))),
    "list, v first": (2 * C, lambda x: heads(*x.split([D, D, C], -1))[::-1]),
    "grouped per head": (4 * C, grouped_per_head),
    "fresh cache": (3 * C, through_a_fresh_cache),
    "copied before": (3 * C, copied_before_the_cut),
}


def recorder():
    """A backend, and the names of the operators in the forward and backward graphs that it is given."""
    names = set()

    def record(module, _):
        names.update(node.target.__name__.split(".")[0] for node in module.graph.nodes if node.op == "call_function")
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=record, bw_compiler=record), names


@pytest.mark.parametrize("name", CUTS)
def test_neither_pass_copies(name):
    """As between a model's projections, neither the buffer nor the result is the caller's to write to."""
    (width, cut), (then, names) = CUTS[name], recorder()
    assert_trains(lambda x: -causal(*cut(-x)), projection(width), kernel="triton", then=then)
    views = {"getitem", "view", "_unsafe_view", "permute", "detach", "alias"}
    assert names - views == {"neg", "packed_qkv", "backward"}


def rotated(x):
    q, k, v = split(x)
    return q.flip(-1), k.flip(-1), v


def detached(x):
    q, k, v = split(x)
    return q, k.detach(), v


def cut_without_grad(x):
    with torch.no_grad():
        v = x[..., 2 * C :].clone()
    return heads(x[..., :C], x[..., C : 2 * C], v)


def overwritten(x):
    x = x * 1
    q, k, v = heads(x[..., :C], x[..., C : 2 * C].clone(), x[..., 2 * C :])
    x.mul_(2)
    return q, k, v


NEAR_MISSES = {
    "rotated": (3 * C, rotated),
    "detached": (3 * C, detached),
    "no_grad": (3 * C, cut_without_grad),
    "overwritten": (3 * C, overwritten),
    "rounded": (3 * C, lambda x: [part.half().to(x.dtype) for part in split(x)]),
    "a part is left over": (4 * C, lambda x: split(x)[:3]),
    "k is v": (3 * C, lambda x: [split(x)[at] for at in (0, 1, 1)]),
    "overlap and gap": (3 * C, lambda x: heads(x[..., :C], x[..., D : C + D], x[..., 2 * C :])),
    "strided channels": (3 * C, lambda x: heads(*x.view(B, S, C, 3).unbind(-1))),
    "another tensor": (3 * C, lambda x: [*split(x)[:2], split(-x)[2]]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_packed(name):
    width, cut = NEAR_MISSES[name]

    def fn(x):
        return causal(*cut(x))

    x = projection(width)
    with torch.enable_grad():
        (site,) = attnfuse.explain(fn, kernel="packed_qkv")(x.requires_grad_()).sites
    assert (site.matched, site.kernel) == (True, None)
    assert "one dense tensor" in site.reason
    assert "flash" in site.candidates
    if name in ("rotated", "overwritten"):
        assert not assert_trains(fn, x, kernel="triton").nodes("packed_qkv")


def test_other_readers_get_their_values_and_gradients():
    def fn(x):
        q, k, v = split(x)
        return causal(q, k, v) * k + heads(x[..., D : C + D])[0]

    assert assert_trains(fn, projection(), kernel="packed_qkv").nodes("packed_qkv.train")


def test_a_summary_and_a_learned_bias():
    def fn(x, keep, bias):
        q, k, v = split(x)
        return (q @ k.mT + bias).masked_fill(~keep[:, None, None], -INF).softmax(-1) @ v

    keep = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], device=DEVICE).bool()
    spy = assert_trains(fn, projection(), keep, torch.randn(H, S, S, device=DEVICE), kernel="packed_qkv")
    assert spy.nodes("packed_qkv.train")


def test_both_passes_drop_the_same():
    """The result is linear in v, so <result, weight> = <v, its gradient> only then."""
    spy, x, weight = Spy("aot_eager"), projection(), torch.randn(B, H, S, D, device=DEVICE)
    backend = attnfuse.backend(kernel="triton", then=spy, strict=True)
    fn = torch.compile(lambda x: F.scaled_dot_product_attention(*split(x), dropout_p=0.5), backend=backend)
    out, grad = gradients(fn, [x], weight)
    assert spy.nodes("packed_qkv.train")
    assert not torch.allclose(out, F.scaled_dot_product_attention(*split(x)), atol=0.1)
    torch.testing.assert_close((out * weight).sum(), (grad * x)[..., 2 * C :].sum(), rtol=0, atol=1e-4)


def test_lengths_share_one_graph():
    def fn(x, weight):
        return causal(*split(x @ weight))

    spy, weight = Spy("aot_eager"), nn.Parameter(torch.randn(4, 3 * C, device=DEVICE) / 2, requires_grad=False)
    fused = torch.compile(partial(fn, weight=weight), backend=attnfuse.backend(kernel="packed_qkv", then=spy))
    for length in (5, 19):
        x = projection(4, length)
        with torch.enable_grad():
            torch._dynamo.mark_dynamic(x.requires_grad_(), 1)
            got, want = (
                (out := f(x), *torch.autograd.grad(out.sin().sum(), x)) for f in (fused, partial(fn, weight=weight))
            )
        torch.testing.assert_close(got, want, rtol=0, atol=2e-5)
    assert len(spy.graphs) == len(spy.nodes("packed_qkv.train")) == 1


def test_a_rewritten_graph_takes_other_strides():
    def fn(x):
        return causal(*split(x))

    x = projection()
    graph = torch.fx.experimental.proxy_tensor.make_fx(fn, pre_dispatch=True)(x)
    assert attnfuse.rewrite(graph, [x], kernel="packed_qkv").sites[0].kernel == "packed_qkv"
    torch.testing.assert_close(graph(x.mT.contiguous().mT), fn(x), rtol=0, atol=2e-5)


def test_inference_from_a_permuted_buffer():
    x = torch.randn(S, B, 3 * C, device=DEVICE).transpose(0, 1)
    assert_fused(lambda x: masked(lambda i, j: j != i)(*split(x)), x, kernel="packed_qkv", strict=True)


def test_only_training_pays_for_joining_the_gradients():
    explain = attnfuse.explain(lambda x: causal(*split(x)), target="h100", kernel="triton")
    x = projection(length=1024)
    (site,) = explain(x).sites
    assert site.candidates["packed_qkv"] == site.candidates["flash"]
    with torch.enable_grad():
        (site,) = explain(x.requires_grad_()).sites
    assert site.candidates["packed_qkv"] < site.candidates["flash"]


@pytest.mark.parametrize(("saved", "launches"), [(torch.ops.aten.bmm.default, 1), (torch.ops.aten.mm.default, 2)])
def test_a_selective_policy(forwards, saved, launches):  # noqa: F811
    def fn(x):
        policy = partial(create_selective_checkpoint_contexts, [saved])
        return checkpoint(lambda x: causal(*split(x)).sin(), x, use_reentrant=False, context_fn=policy)

    assert assert_trains(fn, projection(), kernel="packed_qkv", then="aot_eager_decomp_partition").nodes("packed_qkv")
    assert len(forwards) == launches


def test_opcheck():
    with torch.enable_grad():
        x = projection().requires_grad_()
        target, (_, *rest) = operator_calls(lambda x: -causal(*split(x)), x, kernel="packed_qkv")[-1]
        torch.library.opcheck(target, ([x], *rest))
    torch.library.opcheck(torch.ops.attnfuse.packed_qkv.default, ([x.detach()], *rest))


class VisionAttention(nn.Module):
    """As timm writes it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.proj = nn.Linear(C, 3 * C), nn.Identity(), nn.Linear(C, C)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(B, S, 3, H, D).permute(2, 0, 3, 1, 4).unbind(0)
        out = F.scaled_dot_product_attention(self.norm(q), self.norm(k), v)
        return self.proj(out.transpose(1, 2).reshape(B, S, C))


@pytest.mark.parametrize("name", ["eager", "sdpa", "vit"])
def test_models_train_packed(name):
    if name == "vit":
        model, given = VisionAttention().to(DEVICE), {"x": projection(C)}
    else:
        model, given = build("gpt2", name, DEVICE, num_hidden_layers=1).train(), inputs("gpt2", device=DEVICE)
    with torch.enable_grad():
        got, report = attnfuse.api.run_once(model, (), given, {"kernel": "triton", "strict": True})
        results = [out[0] for out in (got, model(**given))]
        grads = [torch.autograd.grad(out.sin().mean(), list(model.parameters())) for out in results]
    assert [site.kernel for site in report.sites] == ["packed_qkv"]
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
    torch.testing.assert_close(*grads, rtol=0, atol=2e-5)
