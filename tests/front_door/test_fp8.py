"""The functions on operands of 8 bits, `precision` at the eager doors, and the accuracy of the scheme."""

import re

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse import flash_attn_interface as FA3
from attnfuse import functional as AF
from attnfuse.functional import caches, calls
from attnfuse.ir.fp8 import E4M3, E5M2, FP8, saturated
from attnfuse.runtime import bind, dispatch
from attnfuse.tools.cli import main
from tests.models import build
from tests.support import DEVICE, GPU, attention, qkv

HALF = torch.bfloat16 if GPU else torch.float16
B, H, HK, D = 2, 4, 2, 32
formats = pytest.mark.parametrize("held", FP8, ids=str)


@pytest.fixture(params=["kernels", "pytorch"])
def route(request, monkeypatch):
    for module in calls, caches:
        monkeypatch.setattr(module, "uses_kernels", lambda q: request.param == "kernels" and q.itemsize < 8)
    bind.forget()
    yield request.param
    bind.forget()


def randn(*shape, dtype=HALF):
    return torch.randn(shape).to(DEVICE, dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def scales(*names, batch=B):
    return {f"{name}_descale": torch.rand(batch, HK, device=DEVICE) + 0.5 for name in names}


def exact(q, k, v, lengths, q_descale=None, k_descale=None, v_descale=None):
    """Of dense operands, with no mask but the lengths."""
    q, k, v = (
        x.double().transpose(1, 2) * (1 if by is None else by.repeat_interleave(x.shape[2] // HK, 1)[..., None, None])
        for x, by in ((q, q_descale), (k, k_descale), (v, v_descale))
    )
    return torch.cat([attention()(q[[at]], k[[at], :, :n], v[[at], :, :n]) for at, n in enumerate(lengths)]).transpose(
        1, 2
    )


def assert_close(got, want, dtype=HALF):
    assert got.dtype == dtype
    torch.testing.assert_close(got.double(), want, rtol=0, atol=torch.finfo(dtype).eps * want.abs().max().item())


@pytest.mark.parametrize("names", ["qkv", "k", ""])
def test_dense_operands_in_e4m3_give_bf16(route, names):
    q, k, v, given = randn(B, 5, H, D, dtype=E4M3), *randn(2, B, 37, HK, D, dtype=E4M3), scales(*names)
    assert_close(FA3.flash_attn_func(q, k, v, **given), exact(q, k, v, (37, 37), **given), torch.bfloat16)


def test_packed_operands_and_a_compiled_call(route):
    packed, given = randn(B, 9, 3, HK, D, dtype=E4M3), scales(*"qkv")
    want = exact(*packed.unbind(2), (9, 9), **given)
    for fn in (
        AF.flash_attn_qkvpacked_func,
        torch.compile(FA3.flash_attn_qkvpacked_func, backend="aot_eager", fullgraph=True),
        torch.compile(AF.flash_attn_qkvpacked_func, backend=attnfuse.backend(then="eager", strict=True)),
    ):
        assert_close(fn(packed, **given), want, torch.bfloat16)
    (site,) = attnfuse.explain(AF.flash_attn_qkvpacked_func, target="h100")(packed, **given).sites
    assert site.kernel in site.candidates


def test_each_sequence_of_a_varlen_batch_has_its_own_scales(route):
    q, k, v, given = randn(B, 3, H, D, dtype=E4M3), *randn(2, B, 20, HK, D, dtype=E4M3), scales(*"qkv")
    flat, ends = [x.flatten(0, 1) for x in (q, k, v)], (ints(0, 3, 6), ints(0, 20, 40))
    got = FA3.flash_attn_varlen_func(*flat, *ends, 3, 20, seqused_k=ints(20, 7), **given)
    assert_close(got.view(q.shape), exact(q, k, v, (20, 7), **given), torch.bfloat16)


@formats
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.crossed
def test_a_paged_cache_beside_a_wider_q(route, held, splits, dtype):
    """Unused slots hold NaN, and q's descale is ignored."""
    q, k, v, given = randn(B, 1, H, D, dtype=dtype), *randn(2, B, 160, HK, D, dtype=held), scales(*"kv")
    k[1, 21:] = v[1, 21:] = torch.nan
    table, lengths = torch.randperm(20, device=DEVICE).view(B, 10), (150, 21)
    pages = [x.view(20, 16, HK, D).view(torch.uint8)[table.flatten().argsort()].view(held) for x in (k, v)]
    where = {"cache_seqlens": ints(*lengths), "block_table": table.int(), "num_splits": splits}
    got = AF.flash_attn_with_kvcache(q, *pages, **where, **given, **scales("q"))
    torch.testing.assert_close(got, exact(q, k, v, lengths, **given).to(dtype), atol=4 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_queries_in_bf16_beyond_the_range_of_fp16(route, size):
    q, (k, v) = randn(B, 1, H, D, dtype=torch.bfloat16) * size, randn(2, B, 20, HK, D, dtype=E4M3)
    given = {"k_descale": torch.full((B, HK), 1 / size, device=DEVICE)}
    assert_close(AF.flash_attn_with_kvcache(q, k, v, **given), exact(q, k, v, (20, 20), **given), torch.bfloat16)


@formats
def test_every_byte_is_read_as_its_number(route, held):
    device = DEVICE if route == "kernels" else "cpu"  # on a GPU, SDPA in fp32 makes NaN of inf
    v = torch.arange(256, device=device).to(torch.uint8).view(held).view(1, 1, 1, 256)
    got = AF.flash_attn_with_kvcache(torch.zeros_like(v, dtype=torch.float16), torch.zeros_like(v), v)
    torch.testing.assert_close(got, v.half(), rtol=0, atol=0, equal_nan=True)


@formats
def test_every_half_is_appended_as_its_nearest_number(route, held):
    new = torch.arange(1 << 16, device=DEVICE).short().view(torch.float16).view(1, 32, 4, 512)
    k, v = (torch.zeros_like(new, dtype=held) for _ in range(2))
    AF.flash_attn_with_kvcache(torch.zeros_like(new[:, :1]), k, v, new, new, cache_seqlens=0)
    torch.testing.assert_close(k.float(), saturated(new, held).float(), rtol=0, atol=0, equal_nan=True)
    assert k.float().nan_to_num().max() == torch.finfo(held).max


@pytest.mark.parametrize("dtype", [HALF, E4M3], ids=str)
def test_new_keys_are_turned_and_then_quantised(route, dtype):
    """Those that have 8 bits are as the cache holds them already."""
    q, (k, v), given = randn(B, 1, H, D, dtype=dtype), randn(2, B, 1, HK, D, dtype=dtype), scales(*"kv")
    wide, held = HALF if dtype == HALF else torch.bfloat16, [randn(B, 9, HK, D, dtype=E4M3) for _ in range(2)]
    turn = {"rotary_cos": randn(9, 8, dtype=wide).cos(), "rotary_sin": randn(9, 8, dtype=wide).sin()}
    turn = {name: x.to(dtype) for name, x in turn.items()}  # as FlashAttention-3 has them
    plain, widened = [x.to(wide) for x in held], {name: x.to(wide) for name, x in turn.items()}
    FA3.flash_attn_with_kvcache(q.to(wide), *plain, k.to(wide), v.to(wide), **widened, cache_seqlens=8)
    got = FA3.flash_attn_with_kvcache(q, *held, k, v, **turn, cache_seqlens=8, **given)
    for cache, new, by in zip(held, plain, given.values(), strict=True):
        want = saturated(new[:, 8] / (by[..., None] if dtype == HALF else 1), E4M3)
        assert torch.equal(cache[:, 8].float(), want.float())
    cos, sin = (x[8].double() for x in turn.values())
    pairs = torch.view_as_complex(q[..., :16].double().unflatten(-1, (8, 2))) * torch.complex(cos, sin)
    turned = torch.cat([torch.view_as_real(pairs).flatten(-2), q[..., 16:].double()], -1).to(wide)
    assert_close(got, exact(turned, *held, (9, 9), **given), wide)


def test_operands_in_8_bits_that_require_a_gradient_raise_in_the_backward():
    q = randn(B, 3, HK, D, dtype=E4M3)
    with torch.enable_grad():
        out = FA3.flash_attn_func(q, q, q.clone().requires_grad_())
        assert torch.equal(out, FA3.flash_attn_func(q, q, q))
        with pytest.raises(ValueError, match="v needs a gradient, and none passes"):
            out.sum().backward()


def latent(pages, slots, channels=256, rope=16):
    """A cache in FlashMLA's format, and what it stands for."""
    values, tail = randn(pages, slots, 1, channels, dtype=E4M3), randn(pages, slots, 1, rope, dtype=torch.bfloat16)
    by = torch.rand(pages, slots, 1, channels // 128, device=DEVICE) + 0.5
    wide = (values.float() * by.repeat_interleave(128, -1)).bfloat16()
    return torch.cat([x.view(torch.uint8) for x in (values, by, tail)], -1), torch.cat([wide, tail], -1)


@pytest.mark.parametrize("paged", [False, True])
def test_flashmlas_latent(route, paged):
    q, (cache, wide) = randn(B, 2, 3, 272, dtype=torch.bfloat16), latent(4, 24)
    table, lengths = ints((3, 0), (2, -7)) if paged else None, ints(40 if paged else 24, 5)
    cache[2 if paged else 1, 5:] = 255  # NaN, as values and as scales
    want = AF.mla_decode(
        q.double().cpu(), wide.double().cpu(), table if table is None else table.cpu(), lengths.cpu(), 256, causal=True
    )
    compiled = torch.compile(AF.mla_decode, backend="aot_eager", fullgraph=True)
    for fn, held in (AF.mla_decode, cache), (compiled, cache.view(E4M3)):
        assert_close(fn(q, held, table, lengths, 256, causal=True).cpu(), want, torch.bfloat16)


X, X8 = torch.zeros(B, 3, HK, D), torch.zeros(B, 3, HK, D, dtype=E4M3)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"k_descale": torch.ones(HK)}, ValueError, r"k_descale must have shape \[batch, kv heads\], not \[2\]"),
        ({"v_descale": torch.ones(B, 1)}, ValueError, r"v_descale must have shape \[2, 2\], not \[2, 1\]"),
        ({"q_descale": torch.ones(B, HK).half()}, TypeError, "q_descale must have dtype torch.float32"),
        ({"k_descale": 0.5}, TypeError, "k_descale must be a tensor"),
        ({"q": X8.to(E5M2)}, TypeError, "q must have dtype float16, bfloat16, float32 or float8_e4m3fn"),
        ({"k": X}, TypeError, "k must have dtype torch.float8_e4m3fn"),
        ({"q": X, "v": X}, TypeError, "v must have dtype torch.float8_e4m3fn or torch.float8_e5m2"),
        ({"q": X.clone().requires_grad_()}, ValueError, "q needs a gradient, and none passes through operands of 8"),
        ({"k_descale": torch.ones(B, HK, requires_grad=True)}, ValueError, "k_descale needs a gradient"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p must be 0 where k and v have 8 bits"),
        ({"precision": "int4"}, ValueError, "precision must be None or 'fp8', not 'int4'"),
        ({"descale": 1}, TypeError, "unexpected keyword argument 'descale'"),
    ],
)
def test_bad_arguments(given, error, words):
    with torch.enable_grad(), pytest.raises(error, match=words):
        AF.flash_attn_func(**{"q": X8, "k": X8, "v": X8, **given})


def test_a_latent_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="k_cache must have 656 bytes for each token: 512 of e4m3, 16 of fp32"):
        AF.mla_decode(torch.zeros(1, 1, 1, 576).bfloat16(), torch.zeros(1, 4, 576, dtype=E4M3), head_dim_v=512)


@pytest.fixture
def asked(monkeypatch):
    """Whether each call that reaches the one path may be quantised."""
    found, real = [], dispatch.decide
    bind.forget()
    monkeypatch.setattr(dispatch, "decide", lambda call, *args: found.append(call.pins.quantises) or real(call, *args))
    yield found
    attnfuse.register_transformers()


@pytest.mark.parametrize("door", ["sdpa", "transformers", "diffusers"])
def test_an_eager_door_passes_the_precision_on_only_while_it_is_given(asked, door):
    args, model = qkv(dtype=HALF, device=DEVICE), build("llama").to(DEVICE)
    for precision in "fp8", None:
        asked.clear()
        if door == "sdpa":
            AF.scaled_dot_product_attention(*args, precision=precision)
        elif door == "diffusers":
            theirs = pytest.importorskip("diffusers.models.attention_dispatch")
            attnfuse.register_diffusers(precision)
            theirs.dispatch_attention_fn(*(x.transpose(1, 2) for x in args), backend="attnfuse")
        else:
            attnfuse.register_transformers(precision)
            model.set_attn_implementation("attnfuse")
            model(torch.ones(1, 5, dtype=torch.long, device=DEVICE))
        assert set(asked) == {precision is not None}


def test_compare_shows_the_error_beside_the_speed(tmp_path, monkeypatch, capsys):
    (tmp_path / "one_attention.py").write_text(
        "import torch\n"
        "class One(torch.nn.Module):\n"
        "    def forward(self, x): return torch.nn.functional.scaled_dot_product_attention(*x)\n"
        "make = lambda: (One(), torch.randn(3, 1, 1, 64, 64))\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attnfuse.tools.compare._ROUND_SECONDS", 0)
    flags = "--kernel reference --precision fp8 --dtype fp16 --device cpu"
    assert main(["compare", "one_attention:make", *flags.split()]) == 0
    errors = dict(re.findall(r"^(attnfuse|fp8) .* (\S+)$", out := capsys.readouterr().out, re.MULTILINE))
    assert "products in FP8" in out and float(errors["attnfuse"]) < 1e-3 < float(errors["fp8"]) < 0.045


def modelled(*args):
    backend = attnfuse.backend(kernel="reference", precision="fp8", then="eager")
    return torch.compile(F.scaled_dot_product_attention, backend=backend, dynamic=False)(*args).float()


def test_the_error_with_outliers_is_under_that_of_flashattention_3():
    """The test of its paper, whose FP8 kernel has 9.1e-3."""
    args = [(x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3)).half() for x in qkv(1, 1, 2048, 2048, 128)]
    assert (modelled(*args) - attention()(*(x.float() for x in args))).square().mean().sqrt() < 9.1e-3
