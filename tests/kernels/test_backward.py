"""The backward kernels and dropout, by the accuracy rule of `assert_trains`."""

from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.ir import dropout
from attnfuse.ir.expr import const
from attnfuse.ir.plan import BlockSizes
from attnfuse.kernels.launch import Launch
from tests.kernels import steer
from tests.kernels.test_forward import HALF, LAYOUTS, LEFT_PADDED, MASKS, PROGRAMS, N, every_dtype, hidden
from tests.support import DEVICE, GPU, INF, assert_trains, attention, causal, gradients, grid, masked, needs_gpu, qkv

SMALL = {"block_q": 32, "block_kv": 16, "block_q_dkv": 16, "block_kv_dkv": 32}
MIN = torch.finfo(torch.float32).min


@pytest.fixture(params=["two passes", "fused"])
def form(request, monkeypatch):
    steer.pin(monkeypatch.setattr, backward=request.param)
    return request.param


def check(fn, *args, kernel="flash", **options):
    options = {"triton.cudagraphs": True, **options}
    return assert_trains(fn, *(x.to(DEVICE) for x in args), kernel=kernel, **options)


@every_dtype
@pytest.mark.parametrize(("nq", "nk", "d", "dv"), [(1, 70, 64, 64), (65, 63, 7, 13), (113, 131, 128, 80)])
@pytest.mark.crossed
def test_sizes(form, dtype, nq, nk, d, dv):
    check(masked(lambda i, j: j <= i + 20), *qkv(1, 2, nq, nk, d, dv=dv, kv_heads=1, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("d", [256, 512])
def test_wide_heads(dtype, d):
    check(causal, *qkv(1, 1, 40, 40, d, dtype=dtype))


@pytest.mark.parametrize("name", ["window", "left padding", "blocks from a tensor"])
@pytest.mark.crossed
def test_programs_that_share_a_key_tile(form, name, monkeypatch):
    steer.pin(monkeypatch.setattr, shares=3)
    plans, (predicate, *extras) = steer.plans(monkeypatch.setattr), MASKS[name]
    check(masked(predicate, "min"), *qkv(2, 2, N, N, 24, dv=13, kv_heads=1, dtype=HALF), *extras, block_sizes=SMALL)
    assert plans[-1]["dkv"].splits == 3


def test_no_mask_and_whole_tiles(form):
    check(attention(), *qkv(2, 2, 128, 128, 32, dtype=HALF))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.crossed
def test_masks(form, name):
    predicate, *extras = MASKS[name]
    dtype = HALF if form == "fused" else torch.float32
    check(masked(predicate, "min"), *qkv(2, 2, N, N, 16, kv_heads=1, dtype=dtype), *extras, block_sizes=SMALL)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.crossed
def test_score_programs_and_what_they_capture(dtype, name):
    program, extra = PROGRAMS[name]
    check(attention(program), *qkv(2, 2, N, N, 16, kv_heads=1, dtype=dtype), extra)


# Each is finite on the data, but not on the zeros that fill a tile's last keys and rows.
SINGULAR = {
    "over a norm of each key": lambda s, x: s / x.to(s.dtype),
    "a root of the score": lambda s, x: s.sqrt() * x.to(s.dtype),
    "no value at a score of 0": lambda s, x: s * s.log() + x.to(s.dtype),
    "a decay": lambda s, x: s * (x[:, None] - x.clamp(max=1) * 100 + 98).exp().to(s.dtype),
    "over the distance to the end": lambda s, x: s / (N - grid(s)[1]).to(s.dtype) + x.to(s.dtype),
}


def singular(name, d, dtype):
    q, k, v = qkv(1, 2, N, N, d, kv_heads=1, dtype=dtype)
    return attention(SINGULAR[name]), q.abs() / 2, k.abs() / 2, v, torch.rand(N) + 1


@pytest.mark.parametrize("name", SINGULAR)
@pytest.mark.crossed
def test_a_program_that_is_not_finite_on_padding(form, name):
    check(*singular(name, 16, HALF if form == "fused" else torch.float32))


CAPTURED = {
    "for each key": (lambda s, x: s + x[:, None, None], (2, 20)),
    "for each query": (lambda s, x: s * x[:, None], (9,)),
    "for each item": (lambda s, x: s + x, (2, 4, 9, 20)),
    "for the batch": (lambda s, x: s + x[:, None], (2, 9, 20)),
    "a slice, twice": (lambda s, x: s * x[2:11, :20] + x[:9, 3:].abs(), (12, 23)),
    "against the scores": (lambda s, x: torch.maximum(s, x) / (2 + x.sigmoid()), ()),
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.crossed
def test_gradients_are_summed_over_broadcast_axes(name, deterministic):
    program, shape = CAPTURED[name]
    check(attention(program), *qkv(2, 4, 9, 20, 16, kv_heads=2), torch.randn(shape), deterministic=deterministic)


def test_only_the_bias_needs_a_gradient():
    q, k, v = qkv(device=DEVICE)
    check(lambda bias: attention(torch.add)(*(x.to(bias.dtype) for x in (q, k, v)), bias), torch.randn(3, 5, 7))


def test_k_and_v_broadcast_differently():
    check(lambda q, k, v: (q @ k[:1].mT).softmax(-1) @ v[:, :1], *qkv())


@pytest.mark.parametrize("kernel", ["flash", "split_kv"])
@pytest.mark.parametrize("fill", [-INF, -1e9])
@pytest.mark.crossed
def test_sinks(kernel, fill):
    def fn(q, k, v, keep, sinks):
        scores = q @ k.mT / 4
        column = (2 * sinks).view(2, 1, 1).expand(2, 2, 3, 1)
        return torch.cat([scores.masked_fill(~keep, fill), column], -1).softmax(-1)[..., :-1] @ v

    keep = (torch.arange(600) < torch.tensor([[500], [0]]))[:, None, None]
    check(fn, *qkv(2, 2, 3, 600, 16, kv_heads=1), keep, torch.randn(2), kernel=kernel)


EMPTY_ROWS = {
    "a fill passes no gradient": lambda s, hide: s.masked_fill(hide, MIN),
    "an added mask does": lambda s, hide: s + hide * MIN,
    "added twice": lambda s, hide: s + hide * MIN + (grid(s)[1] > 60) * -1e30,
    "a tie in a clamp": lambda s, hide: (s + hide * MIN).clamp(min=MIN),
    "a tie in a maximum": lambda s, hide: torch.maximum(s + hide * MIN, torch.tensor(MIN, device=s.device)),
}


@pytest.mark.parametrize("kernel", ["flash", "reference", "sdpa"])
@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_rows_with_no_visible_key(kernel, name):
    if kernel == "sdpa" and "tie" in name:
        pytest.skip("SDPA cannot clamp")
    args = *qkv(2, 2, N, N, 16, kv_heads=1), LEFT_PADDED
    fn = attention(lambda s, keep: EMPTY_ROWS[name](s, hidden(s, keep)))
    assert_trains(fn, *(x.to("cpu" if kernel == "sdpa" else DEVICE) for x in args), kernel=kernel)


CLOSED_FORMS = {  # and whether the rows' gradients have one
    "a fill": (EMPTY_ROWS["a fill passes no gradient"], True),
    "a fill after a cap": (lambda s, hide: s.tanh().masked_fill(hide, MIN).float(), True),
    "an addend": (EMPTY_ROWS["an added mask does"], True),
    "an addend after a cap": (lambda s, hide: s.tanh() + hide * MIN, False),
    "an addend and a fill": (lambda s, hide: (s + hide * MIN).masked_fill(grid(s)[1] > 60, MIN), False),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.parametrize(("dtype", "d", "dv"), [(torch.float32, 72, 16), (HALF, 136, 136)])
@pytest.mark.crossed
def test_empty_rows_take_linear_time_where_their_slope_is_one_number(name, dtype, d, dv, monkeypatch):
    (program, closed), ran, launch = CLOSED_FORMS[name], [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *a: ran.append(self.kernel.__name__) or launch(self, *a))
    keys = 570 if closed else 70  # more than one program takes
    keep = (torch.arange(70) >= torch.tensor([[67], [0]]))[:, None, :, None] & (torch.arange(keys) > keys - 40)

    def fn(q, k, v, keep):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return program((q @ k.mT / 8).float(), ~keep).softmax(-1).to(v.dtype) @ v

    q, k, v = qkv(2, 2, 70, keys, d, dv=dv, kv_heads=1, dtype=dtype)
    check(fn, q, k + 1, v + 1, keep)
    assert ("attnfuse_empty_gradients" in ran) == closed


@pytest.mark.parametrize("kernel", ["flash", "sdpa"])
def test_nan_in_a_row_does_not_reach_the_keys_that_it_cannot_see(kernel):
    q, k, v = qkv(1, 2, 20, 30, 16, device="cpu" if kernel == "sdpa" else DEVICE)
    k[0, 0, 3, 0], v[0, 1, 5, 2] = torch.nan, torch.nan
    got, want = (gradients(fn, (q, k, v))[2] for fn in (compiled(causal, kernel), causal))
    assert want[:, :, 20:].isfinite().all() and want[:, :, 3].isnan().all()
    torch.testing.assert_close(got, want, equal_nan=True)


def test_an_sdpa_row_with_no_visible_key_has_no_gradient():
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep.expand(2, 1, N, N).tril())

    def reference(*args):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return fn(*args)

    check(fn, *qkv(2, 2, N, N, 16), LEFT_PADDED, reference=reference)


@pytest.mark.parametrize("layout", ["sequence first", "column major", "odd offset", "stride 0"])
def test_strides_of_the_incoming_gradient(layout):
    weight = LAYOUTS[layout](torch.randn(2, 2, 20, 16, device=DEVICE).to(HALF))
    check(causal, *qkv(2, 2, 20, 37, 16, dtype=HALF), weight=weight)


def test_the_gradient_of_a_sum():
    check(lambda *args: causal(*args).sum(), *qkv())


@pytest.mark.parametrize("kernel", ["flash", "split_kv"])
@pytest.mark.parametrize("name", [None, *(field.name for field in fields(BlockSizes))])
@pytest.mark.crossed
def test_each_block_size_alone(kernel, name, monkeypatch):
    plans = steer.plans(monkeypatch.setattr)
    sizes = {name: 128 if name == "block_kv_dkv" else 32 if "block_kv" in name else 16} if name else {}
    fn = masked(MASKS["left padding"][0], "min")
    check(fn, *qkv(2, 1, 50, N, 16, dtype=HALF), LEFT_PADDED, kernel=kernel, block_sizes=sizes)
    used = {"": plans[0]["forward"], "_dkv": plans[1]["dkv"], "_dq": plans[1].get("dq")}
    found = {
        f"block_{side}{part}": getattr(plan, f"block_{side}", None)
        for part, plan in used.items()
        for side in ("q", "kv")
    }
    assert sizes.items() <= found.items()


@pytest.mark.parametrize("how", ["option", "torch"])
@pytest.mark.crossed
def test_the_reproducible_form_is_forced(form, how, monkeypatch):
    plans = steer.plans(monkeypatch.setattr)
    n = 1024 if GPU else 40
    args = *qkv(2, 4, n, n, 32, kv_heads=2, dtype=HALF, device=DEVICE), torch.randn(9, device=DEVICE)
    fn = attention(PROGRAMS["table"][0])
    gradients(torch.compile(fn, backend=attnfuse.backend(kernel="flash", then="eager")), args)
    fused = torch.compile(fn, backend=attnfuse.backend(kernel="flash", then="eager", deterministic=how == "option"))
    torch.use_deterministic_algorithms(how == "torch", warn_only=True)
    try:
        first, second = gradients(fused, args), gradients(fused, args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert ["dq" not in plan for plan in plans if "dkv" in plan] == [form == "fused", False]


def dropped(q, k, v, keep):
    scores = q @ k.mT / 4
    return F.dropout(scores.masked_fill(hidden(scores, keep), -1e4).softmax(-1), 0.3) @ v


def compiled(fn, kernel="flash", **options):
    return torch.compile(fn, backend=attnfuse.backend(kernel=kernel, strict=True, **{"then": "aot_eager", **options}))


@pytest.mark.parametrize("kernel", ["flash", "split_kv"])
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.crossed
def test_dropout_is_the_same_in_every_pass(form, kernel, dtype):
    """With v the identity, the result shows the draws. Eager then gets those draws as a mask."""
    q, k, v = qkv(2, 2, 40, N, 16, dv=N, kv_heads=1, dtype=dtype, device=DEVICE)
    keep, fused = LEFT_PADDED.to(DEVICE), compiled(dropped, kernel)
    torch.manual_seed(1)
    kept = fused(q * 0, k, torch.eye(N, device=DEVICE).to(dtype).expand_as(v), keep) != 0

    def reference(q, k, v, keep):
        scores = q @ k.mT / 4
        return (scores.masked_fill(hidden(scores, keep), -1e4).softmax(-1) * kept / 0.7) @ v

    torch._dynamo.reset()
    torch.manual_seed(1)
    check(dropped, q, k, v, keep, kernel=kernel, reference=reference)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_draws_do_not_correlate_at_any_distance(p):
    kept = dropout.kept(const(p, torch.float64), (512, 512), [torch.randint(1 << 62, ())], ())
    spectrum = torch.fft.rfft2((kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5).abs() ** 2
    assert torch.fft.irfft2(spectrum).flatten()[1:].abs().max() / 512 < 6  # standard deviations


def test_dropout_draws_are_even_independent_and_fresh():
    def fn(q, v):
        first, second = (F.scaled_dot_product_attention(q, q, v, dropout_p=0.25) for _ in range(2))
        return torch.stack([first, second])

    q, v = torch.zeros(1, 4, 128, 16, device=DEVICE), torch.eye(128, device=DEVICE).expand(1, 4, -1, -1)
    fused = compiled(fn, block_sizes={"block_q": 64, "block_kv": 64})
    torch.manual_seed(1)
    out = fused(q, v)
    draws = torch.cat([out, fused(q, v)]).ne(0).float() - 0.75
    torch.testing.assert_close(out.max().item(), 1 / 128 / 0.75)
    noise = 4.5 / draws.numel() ** 0.5  # standard deviations
    assert draws.mean().abs() < noise * 0.44
    for dim in (0, 2, 3, 4):  # neighbouring layers and calls, heads, rows and keys
        assert (draws * draws.roll(1, dim)).mean().abs() < noise * 0.19
    assert 0.8 < draws.sum(-1).var() / (128 * 0.1875) < 1.2 and 0.8 < draws.sum(-2).var() / (128 * 0.1875) < 1.2
    torch.manual_seed(1)
    assert torch.equal(compiled(fn, "reference")(q, v) != 0, out != 0)


@needs_gpu
def test_dropout_is_fresh_on_each_replay():
    fused = torch.compile(dropped, backend=attnfuse.backend(kernel="flash", strict=True), mode="reduce-overhead")
    args = *qkv(2, 2, N, N, 16, device="cuda"), LEFT_PADDED.cuda()
    assert len({fused(*args).sum().item() for _ in range(6)}) == 6


@needs_gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_the_tiles_of_large_problems(d):
    keep = (torch.arange(1100) >= torch.tensor([[0], [300], [999]]))[:, None, None]
    args = qkv(3, 16, 1100, 1100, d, kv_heads=4, dtype=HALF)
    check(causal, *args)
    check(attention(lambda s, keep: s + hidden(s, keep) * torch.finfo(HALF).min), *args, keep)


@needs_gpu
def test_cudnn_meets_gradients_of_changing_strides():
    args = qkv(2, 4, 256, 256, 64, dtype=HALF, device="cuda")
    for layout in (lambda x: x, LAYOUTS["sequence first"], LAYOUTS["stride 0"]):
        assert_trains(causal, *args, kernel="sdpa", then="eager", weight=layout(torch.randn_like(args[0])))
