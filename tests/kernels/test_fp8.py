"""Both products in 8 bits, against exact attention and against the reference's model of their roundings."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnfuse
from attnfuse import flash_attn_interface as FA3
from attnfuse import functional as AF
from attnfuse.cost_model import ours
from attnfuse.ir.fp8 import E4M3
from attnfuse.kernels import direct, families
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.sm90 import trust
from tests.kernels import steer
from tests.kernels.test_forward import HALF
from tests.support import DEVICE, GPU, INF, attention, causal, fixed, grid, masked, needs_gpu, qkv

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
KEYS = "attnfuse_value_blocks"
N = 300
AT = torch.arange(N)


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Takes products in 8 bits wherever they are allowed, and gives the names of the kernels that were launched."""
    names, launch = set(), Launch.__call__
    steer.take_gluon(monkeypatch.setattr, "fp8")
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    monkeypatch.setattr(Launch, "__call__", lambda self, *a: names.add(self.kernel.__name__) or launch(self, *a))
    monkeypatch.setattr(trust, "TESTED_IN_FP8", (direct.RELEASE,))
    families.warn_of_gluon.cache_clear()
    return names


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def compiled(fn, kernel="flash", **options):
    backend = attnfuse.backend(kernel=kernel, precision="fp8", strict=True, then="eager", **options)
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=False)


def check(ran, fn, *args):
    """Two roundings to e4m3 give 3.7% of random values. Where the model rounds as the kernel does, they are close."""
    args = [x.to(DEVICE) for x in args]
    got, modelled = compiled(fn)(*args), compiled(fn, "reference")(*args)
    exact = fn(*(x.float() if x.is_floating_point() else x for x in args))
    assert KEYS in ran and got.dtype == args[0].dtype
    assert 0.005 < error(got, exact) < 0.045 and error(got, modelled) < 0.3 * error(modelled, exact)


@pytest.mark.parametrize(
    ("nq", "nk", "d", "dv"), [(1, 3, 64, 64), (130, 385, 40, 56), (65, 200, 192, 128), (129, 130, 256, 200)]
)
def test_sizes(ran, nq, nk, d, dv):
    check(ran, masked(lambda i, j: j <= i + 260), *qkv(1, 2, nq, nk, d, dv=dv, kv_heads=1, dtype=HALF))


def with_sinks(q, k, v, sinks):
    scores = q @ k.mT / 8
    logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1).to(scores.dtype)], -1)
    return logits.softmax(-1)[..., :-1] @ v


DOCUMENTS, LEFT_PADDED = (AT >= 70).int() + (AT >= 200), (torch.tensor([[0], [141]]) <= AT)[:, None, None]
FORMS = {
    "window": (masked(lambda i, j: (j <= i) & (i - j < 37)),),
    "documents": (masked(lambda i, j, doc: (j <= i) & (doc[i] == doc[j])), DOCUMENTS),
    "left padding": (masked(lambda i, j, keep: (j <= i) & keep, "min"), LEFT_PADDED),
    "soft cap": (attention(lambda s: (3 * torch.tanh(s / 3)).masked_fill(grid(s)[1] > grid(s)[0], -INF)),),
    "bias": (attention(torch.add), fixed(1, N, N).to(HALF)),
    "sinks": (with_sinks, torch.tensor([3.0])),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_and_programs(ran, form):
    fn, *extras = FORMS[form]
    q, k, v = qkv(1 + (form == "left padding"), 1, N, N, 64, dtype=HALF)
    check(ran, fn, q, k + 1, v, *extras)


def test_keys_with_a_large_common_part_and_values_of_any_size(ran):
    q, k, v = qkv(1, 1, 140, N, 128, dtype=HALF)
    check(
        ran,
        attention(),
        q,
        k + 20 * torch.randn(128).to(HALF),
        v * (2.0 ** torch.linspace(-12, 12, N)).to(HALF)[:, None],
    )


def test_a_tail_of_small_weights_is_kept_beside_one_large(ran):
    """Each is 2 ** -20 of the first, and so under the least of e4m3. Only they have values."""
    q, k, v = (torch.zeros(1, 1, n, 64, dtype=torch.bfloat16 if GPU else HALF, device=DEVICE) for n in (1, 384, 384))
    q[..., 0], k[..., 0, 0], v[..., 128:, :], v[..., 0, 0] = 8, 20 * 0.6931, 1024, 1024
    got = compiled(attention())(q, k, v)
    assert KEYS in ran and error(got[..., 1:], attention()(q.float(), k.float(), v.float())[..., 1:]) < 0.05


@pytest.mark.parametrize("form", ["documents", "left padding", "window", "causal"])
def test_a_key_changes_no_row_that_does_not_see_it(ran, form):
    fn, *extras = FORMS.get(form, (causal,))
    changed = {"documents": DOCUMENTS == 1, "left padding": AT < 141, "window": AT < 50, "causal": AT >= 190}[form]
    same = {"window": AT >= 50 + 37}.get(form, ~changed)
    q, k, v, *extras = (
        x.to(DEVICE) for x in (*qkv(1, 1, N, N, 64, dtype=HALF), *(x[-1:] if x.ndim > 1 else x for x in extras))
    )
    before = (run := compiled(fn))(q, k, v, *extras)
    q[:, :, changed], k[:, :, changed], v[:, :, changed] = torch.nan, 6e4, -6e4
    k[:, :, changed.nonzero()[::2, 0]] = INF
    assert KEYS in ran and torch.equal(run(q, k, v, *extras)[:, :, same], before[:, :, same])


@pytest.mark.parametrize("operand", range(3))
def test_a_nan_reaches_the_rows_that_it_reaches_in_eager(ran, operand):
    args = qkv(1, 1, 70, 70, 64, dtype=HALF, device=DEVICE)
    args[operand][..., 9, 3] = torch.nan
    assert torch.equal(compiled(causal)(*args).isnan(), causal(*args).isnan()) and KEYS in ran


def test_large_logits(ran):
    _, k, v = qkv(1, 1, 200, 200, 64, dtype=HALF, device=DEVICE)
    k = F.normalize(k.float(), dim=-1).to(HALF) * 3e4  # each row sees its own key alone, at a logit of 1e8
    assert error(compiled(F.scaled_dot_product_attention)(k, k, v), v) < 0.04 and KEYS in ran


def test_varlen_with_its_log_sum_exp(ran):
    q, k, v = (x[0].transpose(0, 1) for x in qkv(1, 2, N, N + 90, 64, kv_heads=1, dtype=HALF, device=DEVICE))
    ends = [
        torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([3, 140, 140, 141, 290], [0, 131, 140, 140, 390])
    ]

    def run(q, k, v, **more):
        return AF.flash_attn_varlen_func(q, k, v, *ends, N, N, causal=True, return_softmax_lse=True, **more)

    (out, lse), (exact, exact_lse) = run(q, k + 3, v, precision="fp8"), run(q, k + 3, v)
    assert KEYS in ran and 0.005 < error(out, exact) < 0.045
    torch.testing.assert_close(lse, exact_lse, atol=0.06, rtol=0)


def test_a_shared_rope_key(ran):
    q, k, v = (x.transpose(1, 2) for x in qkv(1, 2, 70, 140, 80, dv=64, dtype=HALF, device=DEVICE))
    args, rope = (q, k[..., :64], v), k[:, :, 0, 64:]
    got = AF.mla_attention(*args, k_rope=rope, precision="fp8")
    assert KEYS in ran and 0.005 < error(got, AF.mla_attention(*args, k_rope=rope)) < 0.045


def in_e4m3(b, nq, nk, d, dv):
    operands = [x.transpose(1, 2).to(DEVICE, E4M3) for x in qkv(b, 4, nq, nk, d, dv=dv, kv_heads=2)]
    scales = [torch.rand(b, 2, device=DEVICE) + 0.5 for _ in operands]
    scales[1][0, 0] *= -1
    exact = [
        x.float() * by.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, by in zip(operands, scales, strict=True)
    ]
    return operands, dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True)), exact


@pytest.mark.parametrize(("b", "nq", "nk", "d", "dv"), [(2, 70, 260, 128, 128), (1, 5, 130, 192, 48)])
def test_operands_in_e4m3(ran, b, nq, nk, d, dv):
    operands, scales, exact = in_e4m3(b, nq, nk, d, dv)

    def run(*operands, softcap=0.0, **scales):
        return FA3.flash_attn_func(*operands, causal=True, softcap=softcap, **scales)

    # A GPU's tanh is approximate, and so rounds other weights up than the model does.
    assert error(run(*operands, softcap=9.0, **scales), run(*exact, softcap=9.0)) < 0.03
    got, modelled, exact = run(*operands, **scales), compiled(run, "reference")(*operands, **scales), run(*exact)
    assert KEYS in ran and "attnfuse_quantise_queries" not in ran and got.dtype == modelled.dtype == torch.bfloat16
    assert error(got, exact) < 0.03 and error(got, modelled) < 0.3 * error(modelled, exact)


@pytest.mark.parametrize("why", ["a gradient", "dropout", "fp32", "not asked"])
def test_what_is_never_quantised(ran, why):
    q, k, v = (
        x.transpose(1, 2) for x in qkv(1, 1, 20, 20, 64, dtype=torch.float32 if why == "fp32" else HALF, device=DEVICE)
    )
    with torch.enable_grad():
        precision = None if why == "not asked" else "fp8"
        AF.flash_attn_func(q.requires_grad_(why == "a gradient"), k, v, 0.1 * (why == "dropout"), precision=precision)
    assert ran and KEYS not in ran


@pytest.mark.parametrize("kernel", ["flash", "reference"])
def test_a_reentrant_checkpoint_keeps_its_precision_in_both_runs(kernel):
    fn, (q, k, v) = compiled(causal, kernel), qkv(1, 1, 20, 20, 64, dtype=HALF, device=DEVICE)
    exact = causal(q.float(), k.float(), v.float())
    assert error(fn(q, k, v), exact) > 0.01
    with torch.enable_grad():
        assert error(checkpoint(fn, q.requires_grad_(), k, v, use_reentrant=True), exact) < 0.004


def test_a_key_that_an_addend_of_positions_hides_is_no_pivot(ran):
    fn = attention(lambda s, n: s + (grid(s)[1] < n) * -1e4)
    q, k, v = qkv(1, 1, 20, 40, 64, dtype=HALF, device=DEVICE)
    k[:, :, 0] *= 100
    check(ran, fn, q, k, v, torch.tensor(10))


def test_operands_that_round_badly_cost_no_other_call_its_8_bits(ran, monkeypatch):
    monkeypatch.setattr(trust, "TESTED_IN_FP8", ())
    monkeypatch.setattr(trust, "_verdicts", {})
    q, k, v = (x.transpose(1, 2) for x in qkv(1, 1, 100, 100, 64, dtype=HALF, device=DEVICE))
    with pytest.warns(UserWarning, match="rounding large logits"):
        AF.flash_attn_func(q, k + 300, v, window_size=(90, 0), precision="fp8")
    AF.flash_attn_func(q, k, v, causal=True, precision="fp8")
    assert list(trust._verdicts.values()) == [False, True]


def test_under_an_untested_triton_the_first_call_is_checked(ran, monkeypatch):
    monkeypatch.setattr(trust, "TESTED_IN_FP8", ())
    monkeypatch.setattr(trust, "_verdicts", {})
    operands, scales, _ = in_e4m3(1, 20, 40, 64, 64)
    FA3.flash_attn_func(*operands, **scales)
    assert {KEYS, "attnfuse_flash"} <= ran and list(trust._verdicts.values()) == [True]


def test_new_lengths_take_the_steps_of_earlier_ones(ran):
    for n in 130, 140, 150, 250:
        q, k, v = (x.transpose(1, 2) for x in qkv(1, 1, 3, n, 64, dtype=HALF, device=DEVICE))
        first, second = (AF.flash_attn_func(q, k, v, precision="fp8") for _ in range(2))
        assert torch.equal(first, second) and 0.005 < error(first, AF.flash_attn_func(q, k, v)) < 0.06


@needs_gpu
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_the_error_does_not_grow_with_the_keys(ran, precision):
    """The values have a mean, which a sum in one level would stop adding."""
    errors = []
    for keys in 1 << 13, 1 << 17:
        q, k, v = (x.transpose(1, 2) for x in qkv(1, 4, 512, keys, 128, dtype=HALF, device=DEVICE))
        q, k, v = (x if precision else x.to(E4M3) for x in (q, k, v + 1))
        errors.append(
            error(AF.flash_attn_func(q, k, v, precision=precision), AF.flash_attn_func(q.float(), k.float(), v.float()))
        )
    assert KEYS in ran and errors[1] <= errors[0] < 0.01


@needs_gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_a_thousand_launches_agree(ran, d):
    q, k, v = (x.transpose(1, 2) for x in qkv(3, 16, 1500, 1500, d, kv_heads=4, dtype=HALF, device=DEVICE))
    first = AF.flash_attn_func(q, k, v, causal=True, precision="fp8")
    assert KEYS in ran and error(first, AF.flash_attn_func(q, k, v, causal=True)) < 0.045
    assert all(torch.equal(AF.flash_attn_func(q, k, v, causal=True, precision="fp8"), first) for _ in range(1000))
