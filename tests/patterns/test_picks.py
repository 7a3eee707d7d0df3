"""Attention over picked keys: masks that are made of picks, and keys that are gathered by them."""

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.patterns import sparse
from attnfuse.testing import assert_fused
from tests.support import DEVICE, DTYPES, INF, Spy, assert_trains, attention, call_of, grid, masked, qkv

Q, N, P = 5, 24, 6


def arguments(dtype=torch.float32, heads=4, high=N, queries=Q, keys=N):
    """Some picks are repeated. The first query picks only keys that a causal mask hides."""
    picks = torch.randint(high, (2, queries, P))
    picks[:, :, 1], picks[0, 0] = picks[:, :, 0], high - 1
    return [x.to(DEVICE) for x in (*qkv(2, heads, queries, keys, 16, kv_heads=2, dtype=dtype), picks)]


def blank(picks, size=N, fill=False, dtype=torch.bool):
    return torch.full((*picks.shape[:-1], size), fill, dtype=dtype, device=picks.device)


def in_place(picks):
    mask = blank(picks, N + 1)
    mask.scatter_(-1, torch.where(picks > 2, picks, N), True)
    return mask[..., :N]


def assigned(picks):
    mask, (batch, query) = blank(picks), (torch.arange(n, device=picks.device) for n in picks.shape[:2])
    mask[batch[:, None, None], query[:, None], picks - N] = True
    return mask


MASKS = {
    "scatter": lambda picks: blank(picks).scatter(-1, picks, True),
    "negated": lambda picks: ~blank(picks, fill=True).scatter(2, picks, torch.zeros_like(picks, dtype=torch.bool)),
    "in place, with a spare column": in_place,
    "counted": lambda picks: blank(picks, fill=0, dtype=torch.int32).scatter_add(-1, picks, (picks > 2).int()) > 0,
    "compared": lambda picks: (picks[..., None] == torch.arange(N, device=picks.device)).any(-2),
    "one-hot": lambda picks: F.one_hot(picks, N).sum(2).bool(),
    "assigned": assigned,
    "blocks": lambda picks: blank(picks, N // 3).scatter(-1, picks // 3, True).repeat_interleave(3, -1),
    "cut blocks": lambda picks: blank(picks, 5).scatter(-1, picks // 5, True).repeat_interleave(5, -1)[..., :N],
    "left as it is": lambda picks: blank(picks).scatter(-1, picks, True)[..., :N].contiguous(),
    "a window too": lambda picks: blank(picks).scatter(-1, picks, True) | near(picks),
}


def near(picks):
    i, j = grid(blank(picks))
    return ((i + 15 - j).abs() < 2) | (j < 2)


def sparse_site(spy):
    (node,) = spy.nodes("attnfuse.sparse")
    assert not [n for n in spy.nodes("") if getattr(n.meta.get("example_value"), "shape", ())[-2:] == (Q, N)]
    return call_of(node).attention


def over(mask, fill=-INF):
    return masked(lambda i, j, picks: mask(picks)[:, None] & (j <= i + N - Q), fill)


@pytest.mark.parametrize("spelling", MASKS)
def test_only_the_picked_keys_are_read(spelling):
    spy = Spy()
    assert_fused(over(MASKS[spelling]), *arguments(), kernel="sparse", strict=True, then=spy)
    assert sparse_site(spy).is_picked


def by_sdpa(q, k, v, picks):
    i, j = grid(blank(picks))
    return F.scaled_dot_product_attention(q, k, v, MASKS["scatter"](picks)[:, None] & (j <= i + N - Q), enable_gqa=True)


def added(scores, picks):
    i, j = grid(scores)
    lowest = torch.finfo(scores.dtype).min
    unpicked = blank(picks, fill=lowest, dtype=scores.dtype).scatter(-1, picks, 0.0)[:, None]
    return scores + scores.new_zeros(Q, N).masked_fill(j > i + N - Q, lowest) + unpicked


def with_sinks(q, k, v, picks, sinks):
    scores = (q @ k.mT / 4).masked_fill(~MASKS["scatter"](picks)[:, None], -INF)
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "fn", [by_sdpa, over(MASKS["scatter"], "min"), attention(added)], ids=["zeros", "mean", "redo"]
)
@pytest.mark.crossed
def test_gradients_and_rows_that_see_none_of_their_picks(fn, dtype):
    sparse_site(assert_trains(fn, *arguments(dtype), kernel="sparse"))


def test_operands_that_are_widened():
    def fn(q, k, v, picks):
        return over(MASKS["scatter"], "min")(q.float(), k.float(), v.float(), picks)

    assert_fused(fn, *arguments(torch.float16), kernel="sparse", strict=True, then=(spy := Spy()))
    sparse_site(spy)


def test_sinks_get_their_gradient():
    sparse_site(assert_trains(with_sinks, *arguments(heads=2), torch.randn(2, device=DEVICE), kernel="sparse"))


def test_picks_among_other_keys_beside_a_window():
    def attend(q, k, v, picks):
        i, j = grid(blank(picks, 10))
        window = torch.where((j <= i + 5) & (i + 5 - j < 3), 0, -INF).expand(2, -1, -1)
        return attention(torch.add)(
            q, k, v, torch.cat([window, blank(picks, 14, -INF, q.dtype).scatter(-1, picks, 0)], -1)[:, None]
        )

    assert sparse_site(assert_trains(attend, *arguments(high=14), kernel="sparse")).cache.capacity.value == P + 3


def test_a_latent_is_absorbed(monkeypatch):
    monkeypatch.setattr(
        sparse, "forms", lambda *args, real=sparse.forms: real(*args)[:1]
    )  # at this size it does not pay

    def attend(q, latent, rope, weight, picks):
        k, v = (latent @ weight).unflatten(-1, (8, 32)).transpose(1, 2).chunk(2, -1)
        k = torch.cat([k, rope[:, None].expand(-1, 8, -1, -1)], -1)
        return over(MASKS["scatter"], "min")(q, k, v, picks)

    shapes = (2, 8, Q, 24), (2, N, 32), (2, N, 8), (32, 256)
    args = *(torch.randn(shape, device=DEVICE) / 2 for shape in shapes), arguments()[-1]
    attention = sparse_site(assert_trains(attend, *args, kernel="sparse"))
    assert attention.latent and attention.second


def test_gathered_keys_are_read_in_place_in_training_too_and_count_each_time():
    def attend(q, k, v, picks):
        k, v = (x.transpose(1, 2)[torch.arange(2, device=q.device)[:, None, None], picks] for x in (k, v))
        scores = torch.einsum("bhgqc,bqphc->bhgqp", q.unflatten(1, (2, 2)), k) / 4
        return torch.einsum("bhgqp,bqphc->bhgqc", scores.softmax(-1), v)

    (node,) = assert_trains(attend, *arguments(high=5, keys=5), kernel="split_kv").nodes("attnfuse.split_kv")
    assert call_of(node).attention.is_picked and not call_of(node).backward_in_pytorch


def test_lengths_may_vary():
    def attend(q, k, v, picks):
        return masked(lambda i, j: blank(picks, k.shape[2]).scatter(-1, picks, True)[:, None], "min")(q, k, v)

    spy = Spy()
    compiled = torch.compile(attend, backend=attnfuse.backend(kernel="sparse", strict=True, then=spy), dynamic=True)
    for queries, keys in (3, 21), (7, 30):
        args = arguments(high=keys, queries=queries, keys=keys)
        torch.testing.assert_close(compiled(*args), attend(*args))
    assert len(spy.nodes("attnfuse.sparse")) == 1


def test_a_second_derivative_goes_through_the_reference():
    fn, (*operands, picks) = attention(added), arguments()
    compiled = torch.compile(fn, backend=attnfuse.backend(kernel="sparse", strict=True, then="eager"))

    def penalty(fn):
        q, k, v = (x.clone().requires_grad_() for x in operands)
        (dq,) = torch.autograd.grad(fn(q, k, v, picks).square().sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), (k, v))

    with torch.enable_grad():
        torch.testing.assert_close(penalty(compiled), penalty(fn), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's assertion ends the process's work")
@pytest.mark.parametrize("spelling", ["scatter", "one-hot", "assigned"])
def test_a_bad_index_fails_as_in_eager(spelling):
    *operands, picks = arguments()
    compiled = torch.compile(over(MASKS[spelling]), backend=attnfuse.backend(kernel="sparse", then="eager"))
    with pytest.raises((RuntimeError, IndexError), match="index"):
        compiled(*operands, picks - 1 - picks.min())


NEAR_MISSES = {
    "picks that hide": over(lambda picks: ~MASKS["scatter"](picks)),
    "picked twice": over(
        lambda picks: blank(picks, fill=0, dtype=torch.long).scatter_add(-1, picks, picks * 0 + 1) > 1
    ),
    "picked by halves": over(
        lambda picks: (
            blank(picks, fill=0, dtype=torch.float32).scatter_add(-1, picks, torch.full_like(picks.float(), 0.5)) >= 1
        )
    ),
    "negative picks": over(lambda picks: (picks[..., None] - 3 == torch.arange(N, device=picks.device) - 3).any(-2)),
    "no picks": over(lambda picks: MASKS["scatter"](picks[..., :0]) | near(picks)),
    "one key for all": lambda q, k, v, picks: over(MASKS["scatter"])(q, k[:, :, :1].expand_as(k), v, picks),
    "counts as weights": attention(lambda s, picks: s + F.one_hot(picks, N).sum(2).log()[:, None]),
    "a bonus": attention(lambda s, picks: s + MASKS["scatter"](picks)[:, None]),
    "two lists": over(lambda picks: MASKS["scatter"](picks) | MASKS["scatter"](N - 1 - picks)),
    "strided": over(lambda picks: blank(picks, N // 3).scatter(-1, picks // 3, True).repeat(1, 1, 3)),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_other_uses_of_picks_stay_dense(case):
    (site,) = assert_fused(NEAR_MISSES[case], *arguments(), kernel="triton", strict=True).sites
    assert "sparse" not in site.candidates
