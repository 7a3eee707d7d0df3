"""Logits far beyond the ordinary, as in a run that diverges. Results are held to a few units of their dtype."""

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.functional import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    mla_attention,
    mla_decode,
    mla_dense_backward,
)
from tests.kernels.test_backward import SMALL, form  # noqa: F401
from tests.support import DEVICE, DTYPES, GPU, INF, Spy, gradients, grid, needs_gpu, qkv

N, D = 48, 24  # the scale is no power of two
MIN = torch.finfo(torch.float32).min
HALF = DTYPES[-1]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_size = pytest.mark.parametrize("size", [1e6, 3e7, -3e7, 1e10, -1e10])


def tied(size, dtype, n=N, d=D, device=DEVICE):
    """q, k and v with logits of about this size. Each key comes three times, so the best one shares its weight."""
    q, k, v = qkv(1, 2, n, n, d, kv_heads=1)
    root = abs(size) ** 0.5 / 10
    q, k = (q.abs(), -k.abs()) if size < 0 else (q, k)
    k = k[:, :, torch.arange(n) % (n // 3)]
    return [x.to(device, dtype) for x in ((q * root * 10).clamp(-6e4, 6e4), (k * root * 10).clamp(-6e4, 6e4), v)]


def written(program, after=lambda weights: weights, wide=True):
    """With `wide`, the scores are in fp32 or better, where fp16 would overflow."""

    def attend(q, k, v):
        dtype = torch.promote_types(q.dtype, torch.float32) if wide else q.dtype
        weights = after(program(q.to(dtype) @ k.to(dtype).mT * q.shape[-1] ** -0.5).softmax(-1))
        return (weights @ v.to(dtype)).to(v.dtype)

    return attend


def future(scores):
    i, j = grid(scores)
    return j > i


causal = written(lambda s: s.masked_fill(future(s), -INF))


def assert_right(got, fn, args):
    """dq is 0 between equal keys. What is left of it is rounding, on the scale of dk."""
    true = gradients(fn, [x.double() for x in args]) if len(got) > 1 else [fn(*(x.double() for x in args))]
    unit = 4 * max(torch.finfo(args[0].dtype).eps, 1e-5)
    for name, ours, exact in zip(("out", "dq", "dk", "dv"), got, true, strict=False):
        scale = true[2] if name == "dq" else exact
        held = exact.abs() < torch.finfo(ours.dtype).max / 2
        assert (ours - exact)[held].abs().max() <= unit * scale.abs().max(), name


def fused(fn, **options):
    spy = Spy("aot_eager")
    return torch.compile(fn, backend=attnfuse.backend(then=spy, strict=True, **options), fullgraph=True), spy


def by_heads(function, **options):
    return lambda *args: function(*(x.transpose(1, 2) for x in args), **options).transpose(1, 2)


@every_dtype
@every_size
@pytest.mark.crossed
def test_functions(form, dtype, size):  # noqa: F811
    args = tied(size, dtype)
    assert_right(gradients(by_heads(flash_attn_func, causal=True), args), causal, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1e6, 1e10])
def test_functions_on_a_cpu(monkeypatch, dtype, size):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    args = tied(size, dtype, device="cpu")
    assert_right(gradients(by_heads(flash_attn_func, causal=True), args), causal, args)


@pytest.mark.parametrize("value", [32.0, 256.0, 1000.0, 4000.0])
def test_equal_tokens_share_the_gradient_of_v(value):
    q, k, v = (torch.full((1, 40, 1, 16), value, device=DEVICE, dtype=HALF) for _ in range(3))
    up = torch.randn_like(v)
    true = up.double().mean(1, keepdim=True)
    dv = gradients(flash_attn_func, (q, k, v), up)[3]
    assert (dv - true).abs().max() <= 2 * torch.finfo(HALF).eps * true.abs().max()


@every_size
def test_log_sum_exp_and_splits(size):
    q, k, _ = args = tied(size, HALF, 192)
    q = args[0] = q[:, :, :2]
    out, lse = flash_attn_with_kvcache(*(x.transpose(1, 2) for x in args), num_splits=3, return_softmax_lse=True)
    assert_right([out.transpose(1, 2)], written(lambda s: s), args)
    torch.testing.assert_close(lse, (q.double() @ k.double().mT * D**-0.5).logsumexp(-1).float())


def test_latent():
    q, k, _ = tied(1e10, HALF, 192, 576)
    q = q[:, :, :32].transpose(1, 2).reshape(1, 1, 64, 576)
    true = written(lambda s: s)(q.double(), k.double(), k[..., :512].double())
    torch.testing.assert_close(mla_decode(q, k[0], head_dim_v=512), true.to(HALF))


def test_a_sequence_of_large_logits_leaves_its_neighbour_as_it_was():
    def run(*parts):
        args = [torch.cat(x, 2)[0].transpose(0, 1) for x in zip(*parts, strict=True)]
        offsets = torch.tensor([0, N, 2 * N], dtype=torch.int32, device=DEVICE)
        return gradients(lambda *x: flash_attn_varlen_func(*x, offsets, offsets, N, N, deterministic=True), args)

    ordinary = tied(1, HALF)
    for beside_large, beside_small in zip(run(ordinary, tied(1e8, HALF)), run(ordinary, ordinary), strict=True):
        assert torch.equal(beside_large[:N], beside_small[:N])


def test_slopes():
    args, slopes = tied(1e7, HALF), torch.zeros(2, device=DEVICE)
    assert_right(gradients(by_heads(flash_attn_func, causal=True, alibi_slopes=slopes), args), causal, args)


def with_a_sink(logit):
    def attend(q, k, v):
        s = q @ k.mT * D**-0.5
        return torch.cat([s, torch.full_like(s[..., :1], logit)], -1).softmax(-1)[..., :-1] @ v

    return attend


PADDING = torch.zeros(N, N).masked_fill(torch.arange(N) < 19, 1).to(DEVICE)
PROGRAMS = {
    "filled with finfo.min": written(lambda s: s.masked_fill(future(s) | (PADDING > 0), MIN)),
    "filled with -1e4": written(lambda s: s.masked_fill(future(s), -1e4)),
    "filled with -1e9": written(lambda s: s.masked_fill(future(s) | (PADDING > 0), -1e9)),
    "filled, then zeroed": written(lambda s: s.masked_fill(future(s), -1e4), lambda w: w.masked_fill(future(w), 0)),
    "filled, then multiplied": written(lambda s: s.masked_fill(future(s), -1e4), lambda w: w * ~future(w)),
    "-1e4 added": written(lambda s: s + future(s) * -1e4),
    "-1e9 added from data": written(lambda s: s + PADDING * -1e9),
    "finfo.min added from data": written(lambda s: s + PADDING * MIN),
}


def assert_as_eager(fn, args, **options):
    """Eager is the measure, as a fill rounds away in fp32 what it would not in fp64."""
    compiled, spy = fused(fn, **options)
    got, want = gradients(compiled, args), gradients(fn, args)
    assert not spy.nodes("softmax") or (GPU and "kernel" not in options)  # there a small site may be cheapest as it is
    for name, ours, eager in zip(("out", "dq", "dk", "dv"), got, want, strict=True):
        scale = max(want[2].abs().max() if name == "dq" else eager.abs().max(), args[0].abs().max() * (name in "dq dk"))
        assert (ours - eager).abs().max() <= 4 * max(torch.finfo(eager.dtype).eps, 1e-5) * scale, name
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), want[0], rtol=0, atol=4 * max(torch.finfo(eager.dtype).eps, 1e-5))
    return spy


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("size", [1e6, -1e10])
@pytest.mark.parametrize("kernel", ["flash", "reference"])
@pytest.mark.crossed
def test_finite_masks(name, size, kernel):
    options = {"block_sizes": SMALL} if kernel == "flash" else {}
    assert_as_eager(PROGRAMS[name], tied(size, torch.float32), kernel=kernel, **options)


@pytest.mark.skipif(GPU, reason="the masks are on the GPU")
@pytest.mark.parametrize("name", PROGRAMS)
def test_sdpa_on_a_cpu(name):
    for size in 1, 1e6, -1e10:
        assert_as_eager(PROGRAMS[name], tied(size, torch.float32), kernel="sdpa")


@pytest.mark.parametrize("size", [1e6, -3e7, 1e10])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30])
@pytest.mark.crossed
def test_a_bias_in_16_bits(size, fill):
    """Its first tiles are all fill, and those of zeros skip it."""
    bias = (PADDING * fill).to(HALF)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    args = tied(size, HALF)
    compiled, _ = fused(attend, kernel="flash", block_sizes=SMALL)
    assert_right(gradients(compiled, args), written(lambda s: s + bias), args)


@pytest.mark.parametrize("size", [1e6, -1e10])
def test_default_options(size):
    for fn in causal, PROGRAMS["filled with -1e4"], PROGRAMS["-1e4 added"]:
        assert_as_eager(fn, tied(size, torch.float32, 510))


@pytest.mark.parametrize(("size", "logit"), [(1e4, 0.0), (-1e4, -3e4)])
def test_a_sink(size, logit):
    q, k, v = tied(size, HALF)
    q, k = (x.sign() * 32 for x in (q, k))  # so that the scores are exact
    compiled, _ = fused(with_a_sink(logit), kernel="flash")
    assert_right([compiled(q, k, v)], with_a_sink(logit), (q, k, v))


def test_fp16_under_its_lowest_number():
    """A hidden key's score can outweigh it."""
    q, k, v = (x.to(DEVICE).half() for x in qkv(1, 1, 2, 2, 16))
    q[:], k[:, :, 0], k[:, :, 1] = 50, -50, 50

    def attend(q, k, v):
        s = q @ k.mT
        return (s + future(s).half() * -65504).softmax(-1) @ v

    torch.testing.assert_close(attend(q, k, v)[0, 0, 0], v[0, 0, 1])
    torch.testing.assert_close(fused(attend, kernel="flash")[0](q, k, v), attend(q, k, v))


@pytest.mark.parametrize("size", [2e3, 3e4])
def test_the_backward_alone(size):
    q, k, v, up = ((torch.randn(1, 40, 1, D).clamp(-2, 2) * s).to(DEVICE, HALF) for s in (size, size, 1, 1))
    dv = mla_dense_backward(up, q, k, v, *mla_attention(q, k, v, return_softmax_lse=True))[2][0, :, 0]
    q, k, up = (x[0, :, 0].double() for x in (q, k, up))
    want = (q @ k.T * D**-0.5).softmax(-1).T @ up
    assert (dv - want).abs().max() <= 4 * torch.finfo(HALF).eps * want.abs().max()


@needs_gpu
@every_dtype
@pytest.mark.parametrize("d", [64, 128, 192, 320])
@pytest.mark.parametrize("alibi", [False, True])
def test_the_backward_meets_the_forwards_scores_in_every_row(dtype, d, alibi):
    """One rounding of a score of 1e9 would make a row's weights add up to 0 or to infinity."""
    q, k, v = (
        (torch.randn(1, n, 1, d).clamp(-2, 2) * s).to(DEVICE, dtype) for n, s in ((40000, 3e4), (256, 3e4), (256, 1))
    )
    slopes = torch.full((1,), 0.37, device=DEVICE) if alibi else None
    dv = gradients(lambda v: flash_attn_func(q, k, v, alibi_slopes=slopes), [v], torch.ones_like(q))[1]
    assert abs(dv[..., 0].double().sum() - 40000) < (0.5 if dtype == torch.float32 else 40000 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_row_with_one_large_logit_gives_that_keys_value(splits):
    """Exactly, as in eager: its last bit would reach the gradient of q, times k."""
    k = (torch.randn(2, 64, 2, 16, device=DEVICE).sign() * torch.randint(60, 64, (2, 64, 2, 16), device=DEVICE)).half()
    v, q = 64 * torch.randn_like(k), 4 * k[:, :8]
    assert torch.equal(attnfuse.functional.flash_attn_with_kvcache(q, k, v, num_splits=splits), v[:, :8])
