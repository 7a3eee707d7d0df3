"""Attention with a little more: a factor of its weights, its log-sum-exp, its largest logit, and their spellings."""

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.testing import assert_fused, assert_not_fused
from tests.support import DEVICE, DTYPES, INF, Spy, assert_trains, grid, qkv


def scores(q, k):
    s = q @ k.mT / 3
    i, j = grid(s)
    return s.masked_fill(j > i + 1, -INF)


def base_two(q, k, v, _):
    s = scores(q, k)
    weights = (s - s.amax(-1, keepdim=True)).exp2()
    return weights @ v / weights.sum(-1, keepdim=True)


def with_lse(q, k, v, _, after=lambda s: s.logsumexp(-1, keepdim=True)):
    s = scores(q, k)
    return (s.softmax(-1) @ v).sin() + after(s)


def lse_first(q, k, v, _):
    s = scores(q, k).flatten(0, 1).mT
    lse = torch.logsumexp(s, 1)
    out = s.softmax(1).mT @ v.flatten(0, 1)
    return out * lse.T.contiguous().view(5, 6, 1).transpose(0, 1)


def shifted_by_its_lse(q, k, v, _):
    s = scores(q, k)
    lse = s.logsumexp(-1, keepdim=True)
    return (s - lse).exp() @ v + lse.sin()


def beside_a_bias(q, k, v, m):
    s = scores(q, k) + m[:, None, None] * k[:, :, None, :, 0]
    return s.softmax(-1) @ v + s.logsumexp((0, 3))[..., None]


FUSED = {
    "a mask of heads": lambda q, k, v, m: (scores(q, k).softmax(-1) * m[:, None, None]) @ v,
    "two factors": lambda q, k, v, m: (0.5 * F.dropout(scores(q, k).softmax(-1) * q[..., :1].sigmoid(), 0.0)) @ v,
    "a factor in fp32": lambda q, k, v, m: (
        (m[:, None, None] * scores(q, k).softmax(-1, dtype=torch.float64)).to(v.dtype) @ v
    ),
    "exp2": base_two,
    "its log-sum-exp": with_lse,
    "that of other axes": lse_first,
    "one that shifts the scores": shifted_by_its_lse,
    "one beside a bias": beside_a_bias,
    "its largest logit": lambda *x: with_lse(*x, after=lambda s: s.detach().amax((0, 2, 3))[:, None, None]),
}


@pytest.mark.crossed
@pytest.mark.parametrize("kernel", ["reference", "flash"])
@pytest.mark.parametrize("name", FUSED)
def test_values_and_gradients(name, kernel):
    spy = assert_trains(FUSED[name], *qkv(device=DEVICE), torch.randn(3, device=DEVICE), kernel=kernel)
    assert not spy.nodes("exp2") and not spy.nodes("matmul")


def test_a_factor_after_sdpa_and_under_dropout():
    assert_fused(FUSED["a mask of heads"], *qkv(), torch.randn(3), kernel="sdpa")
    spy = Spy()
    fn = lambda q, k, v, m: (F.dropout(scores(q, k).softmax(-1), 0.5) * m[:, None, None]) @ v  # noqa: E731
    out = torch.compile(fn, backend=attnfuse.backend(kernel="reference", then=spy))(*qkv(), torch.tensor([1.0, 0, 2]))
    assert not spy.nodes("softmax") and out.abs().amax((0, 2, 3)).bool().tolist() == [True, False, True]


def test_a_later_write_to_a_factor():
    def fn(q, k, v, m):
        m = m.clone()
        return (scores(q, k).softmax(-1) * (m + 0)[:, None, None]) @ v + m.mul_(2).sum()

    assert_trains(fn, *qkv(), torch.randn(3), kernel="reference")


def test_the_log_sum_exp_of_a_row_with_no_key():
    def fn(q, k, v):
        s = (q @ k.mT).masked_fill(torch.arange(5, device=DEVICE)[:, None] < torch.arange(7, device=DEVICE) + 2, -INF)
        return s.softmax(-1) @ v, s.logsumexp(-1)

    assert_fused(fn, *qkv(device=DEVICE), kernel="flash")


@pytest.mark.crossed
@pytest.mark.parametrize("kernel", ["reference", "flash", "split_kv"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hiding", ["-inf", "filled", "added", "large"])
def test_both_in_rows_of_every_kind(hiding, dtype, kernel):
    def fn(q, k, v, keep):
        s = q.float() @ k.float().mT * (3e3 if hiding == "large" else 0.3)
        s = s + ~keep * -2e4 if hiding == "added" else s.masked_fill(~keep, -1e30 if hiding == "filled" else -INF)
        return s.logsumexp(-1), s.max(-1).values, s.softmax(-1).to(v.dtype) @ v

    keep = (torch.rand(5, 300) < 0.5) & (torch.arange(5) != 2)[:, None]
    args, spy = (*qkv(1, 1, nk=300, d=16, dtype=dtype, device=DEVICE), keep.to(DEVICE)), Spy()
    compiled = torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then=spy, strict=True))
    torch.testing.assert_close(compiled(*args)[:2], fn(*args)[:2], rtol=1e-5, atol=1e-5)
    assert not spy.nodes("softmax")


def test_the_gradient_of_a_log_sum_exp_alone_reaches_a_repaired_row():
    def fn(q, k, v, bias):
        s = q @ k.mT + bias
        return (s.softmax(-1) @ v)[..., 1:, :].sum() + s.logsumexp(-1)[..., 0].sum() / 100

    assert_trains(fn, *qkv(1, 1, device=DEVICE), torch.randn(5, 7, device=DEVICE) - 6e3, kernel="flash")


def logged(q, k, v, peak):
    s = scores(q, k)
    with torch.no_grad():
        peak.copy_(torch.maximum(peak, s.transpose(0, 1).reshape(3, -1).max(1)[0]))
    return s.softmax(-1) @ v


def shifted_by_hand(q, k, v, _):
    s = scores(q, k)
    weights = (s - (top := s.amax(-1, keepdim=True).detach())).exp()
    return weights @ v / weights.sum(-1, keepdim=True), top


def with_both(q, k, v, _):
    s = scores(q, k)
    top = s.max().detach() * 2
    return s.softmax(-1) @ v * top, s.double().mT.logsumexp(-2), s.detach().amax(-1, keepdim=True)


@pytest.mark.parametrize("fn", [logged, shifted_by_hand, with_both])
def test_a_largest_logit_that_is_read_before_the_softmax(fn):
    with torch.enable_grad():
        assert_fused(fn, *(x.requires_grad_() for x in qkv()), torch.zeros(3), kernel="reference", then="aot_eager")


def test_a_largest_logit_with_a_gradient_is_left_alone():
    with torch.enable_grad():
        args = [x.requires_grad_() for x in qkv()]
        report = assert_not_fused(lambda *x: with_lse(*x, None, lambda s: s.max()), *args, kernel="reference")
    assert "may need a gradient" in report.sites[0].reason


def before_the_mask(q, k, v, _):
    s = q @ k.mT
    seen = s.detach()
    top = seen.amax(-1)
    return s.masked_fill_(k[:, :, None, :, 0] > 1, -INF).softmax(-1) @ v, top


def beside_a_sink(q, k, v, _):
    s = q @ k.mT
    return F.pad(s, (0, 1), value=3.0).softmax(-1)[..., :-1] @ v, s.amax(-1)


def used_early(q, k, v, _):
    s = scores(q, k)
    v = v * s.logsumexp(-1).mean()
    return s.softmax(-1) @ v


NEAR_MISSES = {
    "a factor of each key": lambda q, k, v, m: (scores(q, k).softmax(-1) * k[:, :, None, :, 0]) @ v,
    "a factor from the scores": lambda q, k, v, m: ((s := scores(q, k)).softmax(-1) * s.amax(-1, keepdim=True)) @ v,
    "a log-sum-exp over the queries": lambda *x: with_lse(*x, after=lambda s: s.logsumexp(-2)[..., :5, None]),
    "that of other logits": lambda *x: with_lse(*x, after=lambda s: (2 * s).logsumexp(-1, keepdim=True)),
    "the largest over the queries": lambda *x: with_lse(*x, after=lambda s: s.amax(-2)[..., :5, None]),
    "that of some keys": lambda *x: with_lse(*x, after=lambda s: s.view(2, 3, 7, 5).amax(-1)[..., :5, None]),
    "where it lies": lambda *x: with_lse(*x, after=lambda s: s.max(-1, keepdim=True).indices),
    "that before the mask": before_the_mask,
    "that beside a sink": beside_a_sink,
    "one that v needs": used_early,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert_not_fused(NEAR_MISSES[name], *qkv(), torch.randn(3), kernel="reference")


def test_a_bias_that_is_looked_up_by_a_flat_index_costs_no_more():
    def prices(look_up):
        def fn(q, k, v, table, index):
            return (q @ k.mT + look_up(table, index).permute(2, 0, 1)).softmax(-1) @ v

        assert_fused(fn, *qkv(nq=7), torch.randn(9, 3), torch.randint(9, (7, 7)), kernel="reference")
        args = [
            torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in [(512, 4, 49, 32)] * 3 + [(169, 4)]
        ]
        return attnfuse.explain(fn, target="h100")(*args, torch.empty(49, 49, device="meta").long()).sites[0].candidates

    assert prices(lambda table, at: table[at.view(-1)].view(*at.shape, -1)) == prices(lambda table, at: table[at])


@pytest.mark.parametrize("where", [0, 1, 2])
def test_the_report_names_a_graph_break(where):
    def fn(q, k, v):
        if where == 0:
            torch._dynamo.graph_break()
        s = q @ k.mT
        if where == 1:
            torch._dynamo.graph_break()
        weights = s.softmax(-1)
        if where == 2:
            torch._dynamo.graph_break()
        return weights @ v, None if where else weights

    (site,) = attnfuse.explain(lambda *x: fn(*x)[0], kernel="reference")(*qkv()).sites
    assert f"graph break at test_sides.py:{fn.__code__.co_firstlineno + 2 + 3 * where}" in site.reason


def test_a_graph_break_elsewhere_is_not_blamed():
    def fn(q, k, v):
        torch._dynamo.graph_break()
        return (q @ k.mT).softmax(-1).cumsum(-1) @ v

    assert "graph break" not in attnfuse.explain(fn)(*qkv()).sites[0].reason


def test_a_power_of_two_in_a_mask_is_exact():
    def fn(q, k, v, places, exponent):
        return (q @ k.mT).masked_fill(places >= exponent.exp2(), -INF).softmax(-1) @ v

    for exponent in (13.0, 15.0, 17.0):
        assert_fused(fn, *qkv(), 2**exponent + torch.arange(-3.0, 4), torch.tensor(exponent), kernel="reference")
