from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import attnfuse
from attnfuse.cost_model import profiles
from attnfuse.testing import assert_fused, assert_not_fused
from tests.models import build, inputs
from tests.patterns.latents import DN, DR, KEYS, R, arguments, biased, by_hand, copied, described, expanded, mla
from tests.support import DEVICE, DTYPES, Spy, assert_trains, gradients, masked, qkv

GREEDY = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
SIZES = {"heads": 4, "sizes": (10, 14, 18)}  # of the DeepSeek models
some_rows_empty = masked(lambda i, j: (j < 9 * i) & (j % 5 != 1), "min")


@pytest.mark.parametrize(("queries", "dtype"), [*((2, dtype) for dtype in DTYPES), (KEYS, DTYPES[-1])])
def test_the_kernels_train_in_both_forms(queries, dtype):
    spy = assert_trains(mla(biased, copied, some_rows_empty), *arguments(queries, dtype=dtype, batch=1), kernel="mla")
    assert spy.nodes("attnfuse.mla.train")
    assert [attention.latent for attention in described(spy)] == [queries == 2]


@pytest.mark.parametrize("kernel", ["flash", "split_kv"])
def test_other_kernels_take_the_expanded_form(kernel):
    spy = Spy()
    assert_fused(mla(), *arguments(), kernel=kernel, then=spy)
    assert [(bool(attention.second), attention.latent) for attention in described(spy)] == [(True, False)]


def test_ordinary_attention_is_not_mla():
    (site,) = assert_not_fused(by_hand, *qkv(device=DEVICE), kernel="mla").sites
    assert "nothing to absorb" in site.reason


def test_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, torch.float16):
            return mla(biased)(*args)

    args, spy = arguments(2), Spy()
    got = torch.compile(fn, backend=attnfuse.backend(kernel="mla", then=spy, strict=True))(*args)
    eager, exact = fn(*args), mla(biased)(*(x.double() for x in args))
    assert got.dtype == torch.float16
    assert (got - exact).abs().max() <= 2 * (eager - exact).abs().max()
    assert not expanded(spy)


def paged(q, cache, table, weight, bias):
    latent, rope = cache[table].flatten(1, 2).split([R, DR], -1)
    return mla(biased, attend=masked(lambda i, j: j < 40 + table[:, :1, None, None]))(q, latent, rope, weight, bias)


def paged_by_hand(q, cache, table, weight, bias):
    kv = cache[table].flatten(1, 2)[:, None, :, : DN + DR]
    return by_hand(q, kv, kv[..., :DN])


def two_tables(q, cache, table, weight, bias):
    return mla()(q, cache[table].flatten(1, 2)[..., :R], cache[table.flip(1)].flatten(1, 2)[..., R:], weight, bias)


@pytest.mark.parametrize(("fn", "in_place"), [(paged, True), (paged_by_hand, True), (two_tables, False)])
def test_a_paged_latent(fn, in_place):
    (q, _, _, *weights), spy = arguments(), Spy()
    cache, table = torch.randn(7, 16, R + DR, device=DEVICE), torch.randperm(7, device=DEVICE)[:6].view(2, 3)
    assert_fused(fn, q, cache, table, *weights, kernel="mla", then=spy, strict=True)
    assert [(attention.latent, bool(attention.cache)) for attention in described(spy)] == [(True, in_place)]


def test_the_cpu_route_trains():
    fn = mla(biased, copied, some_rows_empty)
    spy = assert_trains(fn, *arguments(2, 300, device="cpu"))
    assert spy.nodes("attnfuse.attention")
    assert not expanded(spy, 300)


def test_the_cpu_route_drops_weights():
    fn, spy = mla(attend=lambda q, k, v: F.dropout((q @ k.mT * 0.0).softmax(-1), 0.25) @ v), Spy("aot_eager")
    q, latent, rope, weight, bias = arguments(1, 4000, device="cpu")
    args = q, torch.ones_like(latent), rope, torch.ones_like(weight) / R, bias
    out = gradients(torch.compile(fn, backend=attnfuse.backend(then=spy, strict=True)), args)[0]
    assert spy.nodes("attnfuse.attention")
    assert 1e-3 < (out - 1).abs().max() < 0.05


def test_the_absorbed_result_is_written_in_the_models_layout():
    spy = Spy()
    assert_fused(lambda *args: mla()(*args).transpose(1, 2).flatten(2), *arguments(), kernel="mla", then=spy)
    assert spy.nodes("rows_first_bmm") and not spy.nodes("contiguous")
    torch.library.opcheck(torch.ops.attnfuse.rows_first_bmm, (torch.randn(3, 2, 5), torch.randn(3, 4, 5).mT))


def test_fp64_is_absorbed_without_the_kernels():
    (site,) = assert_fused(mla(biased), *arguments(dtype=torch.float64), kernel="mla").sites
    assert "absorbed; PyTorch's operators" in site.reason


def test_a_latent_too_wide_for_the_kernels():
    q, _, rope, weight, bias = arguments()
    latent, weight = torch.randn(2, KEYS, 520, device=DEVICE), torch.randn(len(weight), 520, device=DEVICE) / 22
    (site,) = assert_fused(mla(), q, latent, rope, weight, bias, kernel="mla").sites
    assert "absorbed; PyTorch's operators" in site.reason


def test_there_is_one_graph_for_each_form():
    fn, spy = mla(), Spy()
    compiled = torch.compile(fn, backend=attnfuse.backend(kernel="reference", then=spy, strict=True), dynamic=True)
    for queries, keys in ((5, 50), (7, 900), (300, 400), (6, 5000), (70, 70)):
        args = arguments(queries, keys, device="cpu")
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=0, atol=1e-4)
    assert [attention.latent for attention in described(spy)] == [True, False]


@pytest.mark.parametrize(("queries", "keys", "absorbs"), [(1, 4096, True), (16, 4096, True), (2048, 2048, False)])
def test_the_choice_on_an_h100(queries, keys, absorbs):
    def fn(q, latent, rope, weight):
        k, v = F.linear(latent, weight).unflatten(-1, (16, 256)).transpose(1, 2).split(128, -1)
        return by_hand(q, torch.cat([k, rope[:, None].expand(-1, 16, -1, -1)], -1), v)

    shapes = (4, 16, queries, 192), (4, keys, 512), (4, keys, 64), (4096, 512)
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (site,) = attnfuse.explain(fn, target="h100")(*args).sites
    assert ("absorbed" in site.reason) == absorbs
    assert site.kernel == "mla" or not absorbs
    assert "in Gluon" in site.reason or queries != 16  # then 256 rows share the latent
    assert site.candidates["mla"] < site.candidates["unchanged"] / 2
    (in_fp32,) = attnfuse.explain(fn, target="h100")(*(x.float() for x in args)).sites
    assert ("PyTorch's operators" in in_fp32.reason) == absorbs


@pytest.mark.parametrize(("gain", "queries", "absorbs"), [(1, 48, True), (3, 48, False), (3, 8, True)])
def test_a_cpu_with_bf16_units_expands_sooner(monkeypatch, gain, queries, absorbs):
    def fn(q, memory, weight):
        k, v = F.linear(memory, weight).unflatten(-1, (8, 128)).transpose(1, 2).split(64, -1)
        return F.scaled_dot_product_attention(q, k, v)

    cpu = replace(profiles.of(torch.device("cpu")), bf16_gain=gain)
    monkeypatch.setattr(profiles, "of", lambda _: cpu)
    args = [torch.zeros(shape, dtype=torch.bfloat16) for shape in ((1, 8, queries, 64), (1, 1000, 512), (1024, 512))]
    (site,) = attnfuse.explain(fn)(*args).sites
    assert ("absorbed" in site.reason) == absorbs


def test_a_functionalised_graph_is_absorbed():
    fn, args = mla(biased, copied), arguments(device="cpu")
    module = make_fx(torch.func.functionalize(fn))(*args)
    (site,) = attnfuse.rewrite(module, args, kernel="reference", strict=True).sites
    assert "absorbed" in site.reason
    assert "slice_scatter" not in module.code
    torch.testing.assert_close(module(*args), fn(*args))


def test_an_update_of_the_weights_is_seen():
    fn, args = mla(), arguments(1, 300, device="cpu")
    compiled = torch.compile(fn, backend=attnfuse.backend(then=(spy := Spy("aot_eager")), strict=True))
    compiled(*args)
    args[3].neg_()
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert len(spy.nodes("attnfuse.attention")) == 1


def deepseek(name, implementation):
    return build(name, implementation, DEVICE, num_hidden_layers=1)


@pytest.mark.parametrize(("name", "implementation"), [("deepseek_v2", "sdpa"), ("deepseek_v3", "eager")])
def test_deepseek_generates_with_a_static_cache(name, implementation):
    model, given, spy = deepseek(name, implementation), inputs(name, 8, DEVICE), Spy()
    config = transformers.CompileConfig(backend=attnfuse.backend(kernel="triton", then=spy, strict=True))
    config._compile_all_devices = True
    want = model.generate(**given, **GREEDY)
    assert torch.equal(model.generate(**given, **GREEDY, cache_implementation="static", compile_config=config), want)
    assert [attention.latent for attention in described(spy)] == [True]
    assert not expanded(spy, 11, **SIZES)


def test_deepseek_generates_with_a_dynamic_cache():
    model, given, spy = deepseek("deepseek_v3", "sdpa"), inputs("deepseek_v3", 7, DEVICE), Spy()
    want = model.generate(**given, **GREEDY)
    model.forward = torch.compile(model.forward, backend=attnfuse.backend(kernel="mla", then=spy, strict=True))
    assert torch.equal(model.generate(**given, **GREEDY), want)
    assert [attention.latent for attention in described(spy)] == [False, True, True]
    del spy.graphs[0]
    assert not expanded(spy, 8, **SIZES) + expanded(spy, 9, **SIZES)


def test_a_decode_step_on_a_cpu_is_absorbed():
    model, ids = build("deepseek_v3", "sdpa", num_hidden_layers=1), torch.randint(64, (1, 40))
    (site,) = attnfuse.explain(model)(ids[:, :1], None, None, model(ids).past_key_values).sites
    assert site.kernel == "mla"
    assert "absorbed" in site.reason


def test_deepseek_trains():
    model, given, spy = deepseek("deepseek_v3", "eager").train(), inputs("deepseek_v3", device=DEVICE), Spy()
    compiled = torch.compile(model, backend=attnfuse.backend(kernel="triton", then=spy, strict=True))
    with torch.enable_grad():
        losses = [call(**given, labels=given["input_ids"]).loss for call in (compiled, model)]
        got, want = (torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5)
    assert [bool(attention.second) for attention in described(spy)] == [True]
