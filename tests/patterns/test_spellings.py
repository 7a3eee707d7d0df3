"""Each spelling fires and gives eager's values; each near miss is left alone, with its reason."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from attnfuse.testing import assert_fused, assert_not_fused
from tests.support import INF, Spy, attention, causal, grid, qkv, repeat_kv

SPELLINGS, NEAR_MISSES = {}, {}
SQUARE = {"b": 4, "h": 4, "nq": 4, "nk": 4, "d": 4}  # equal sizes prove nothing


def fuses(**sizes):
    return lambda fn: SPELLINGS.setdefault(fn.__name__, (fn, sizes))


def misses(reason, **sizes):
    return lambda fn: NEAR_MISSES.setdefault(fn.__name__, (fn, reason, sizes))


@fuses()
def scale_on_q_and_k(q, k, v):
    return torch.softmax(torch.matmul(q * 0.3, (k / 1.7).transpose(-1, -2)), dim=3).matmul(v)


@fuses()
def negative_scale_then_mask(q, k, v):
    scores = q @ k.mT * -0.4
    i, j = grid(scores)
    return scores.masked_fill(j > i, -INF).softmax(-1) @ v


@fuses()
def zero_scale(q, k, v):
    return (q @ k.mT * 0.0).softmax(-1) @ v


@fuses()
def scale_from_a_tensor(q, k, v):
    return (q @ (k / v.abs().mean()).mT).softmax(-1) @ v


@fuses(**SQUARE)
def transposed_throughout(q, k, v):
    return (v.mT @ (k @ q.mT).softmax(-2)).mT


@fuses(**SQUARE)
def einsum_in_another_order(q, k, v):
    return torch.einsum("jhib,bjhd->idbh", torch.einsum("ibhc,cjbh->jhib", q, k).softmax(0), v)


@fuses()
def einsum_with_ellipsis_and_no_arrow(q, k, v):
    return torch.einsum("...ij,...jk", torch.einsum("...id,...jd", q, k).softmax(-1), v)


@fuses()
def two_dimensions(q, k, v):
    return torch.mm(torch.mm(q[0, 0], k[0, 0].t()).softmax(1), v[0, 0])


@fuses()
def one_query_vector(q, k, v):
    return (k[0, 0] @ q[0, 0, 0]).softmax(0) @ v[0, 0]


@fuses(b=4, h=6)
def six_dimensions(q, k, v):
    q, k, v = (x.unflatten(0, (2, 2)).unflatten(2, (2, 3)) for x in (q, k, v))
    return (q @ k[:, :1].mT).softmax(-1) @ v[:, :, :, :1]


@fuses()
def baddbmm_ignores_its_addend_at_beta_zero(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    junk = torch.full((6, 5, 7), math.nan)
    return torch.bmm(torch.baddbmm(junk, q, k.mT, beta=0, alpha=0.3).softmax(-1), v)


@fuses(h=6, kv_heads=2)
def groups_interleaved_for_k_and_tiled_for_v(q, k, v):
    return (q @ k.repeat_interleave(3, 1).mT).softmax(-1) @ v[:, :1].repeat(1, 6, 1, 1)


@fuses(h=6, kv_heads=2)
def groups_that_disagree(q, k, v):
    return (q @ k.repeat_interleave(3, 1).mT).softmax(-1) @ v.repeat(1, 3, 1, 1)


@fuses(h=6, kv_heads=2)
def group_folded_into_the_queries(q, k, v):
    scores = (q.reshape(2, 2, 15, 8) @ k.mT).view(2, 6, 5, 7)
    i, j = grid(scores)
    return scores.masked_fill(j > i, -INF).softmax(-1).view(2, 2, 15, 7) @ v


@fuses(h=6, kv_heads=2)
def sdpa_with_groups(q, k, v):
    return F.scaled_dot_product_attention(query=q, key=k, value=v, is_causal=True, enable_gqa=True)


@fuses()
def bias_enlarges_the_scores(q, k, v):
    return (q[:1] @ k[:1].mT + q[..., :1] * k.mT[..., :1, :]).softmax(-1) @ v[:1]


@fuses()
def in_place_steps_and_idle_dropout(q, k, v):
    scores = q @ k.mT
    scores /= 3.0
    scores.tanh_().mul_(5)
    scores += torch.full((5, 7), -INF).triu_(2)
    return F.dropout(F.dropout(scores.softmax(-1), 0.5, False), 0.0, True) @ v


@fuses(dtype=torch.bfloat16)
def casts(q, k, v):
    return F.softmax(q.float() @ k.float().mT / 3, -1, dtype=torch.float32).type_as(v) @ v


@fuses()
def softmax_by_hand(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1)[..., None]) @ v


@fuses()
def softmax_by_hand_with_no_shift_divided_late(q, k, v):
    weights = torch.exp(q @ k.mT / 4)
    return weights.sum(-1, keepdim=True).reciprocal() * (weights @ v)


@fuses()
def softmax_by_log_sum_exp(q, k, v):
    scores = q @ k.mT
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


@fuses()
def exp_of_log_softmax(q, k, v):
    return (q @ k.mT).log_softmax(-1).exp() @ v


@fuses()
def hidden_weights_zeroed_again(q, k, v):
    hidden = torch.ones(5, 7, dtype=torch.bool).triu()
    return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0.0) @ v


@fuses()
def empty_rows_zeroed(q, k, v):
    scores = q @ k.mT + torch.full((5, 7), -INF).triu()
    return torch.where((scores == -INF).all(-1, keepdim=True), 0.0, scores.softmax(-1)) @ v


@fuses()
def summed_products(q, k, v):
    return ((q[..., :5] @ k[..., :5].mT + 0.5 * (q[..., 5:] @ k[:, :1, :, 5:].mT)) / 3).softmax(-1) @ v


@fuses()
def second_product_as_a_bias(q, k, v):
    table = v[0, 0, :5, None] * k[0, 0, None]
    return (torch.einsum("bhid,ijd->bhij", q, table) + q @ k.mT).softmax(-1) @ v


@fuses()
def second_product_as_a_bias_beside_a_sink(q, k, v):
    scores = torch.einsum("bhid,ijd->bhij", q, v[0, 0, :5, None] * k[0, 0, None]) + q @ k.mT
    return torch.cat([scores, v[:, :, :5, :1]], -1).softmax(-1)[..., :-1] @ v


@fuses()
def sink_in_front_with_a_shift(q, k, v):
    logits = torch.cat([q[..., :1].detach() * 2, q @ k.mT], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., 1:] @ v


@fuses()
def unread_weights_and_a_read_shape(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    weights.mean(1)
    return weights @ v, torch.zeros_like(weights), v.type_as(weights)


@fuses()
def write_before_the_first_product(q, k, v):
    keys = k.mT
    k[:, :, 2] = 1.0
    v.index_copy_(2, torch.arange(2), q[:, :, :2])
    return (q @ keys).softmax(-1) @ v


@fuses()
def write_to_v_between_the_products(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    v.mul_(2)
    return weights @ v


@fuses()
def mask_source_changes_after_the_mask_is_built(q, k, v):
    offset = q[0, 0, 0, 0].gt(-100).long()
    i, j = grid(q @ k.mT)
    hidden = j > i + offset
    offset.add_(3)
    return (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v


@fuses()
def one_mask_written_between_two_sites(q, k, v):
    keep = k[:, :1, None, :, 0] > 0
    keep[..., 0] = True
    first = F.scaled_dot_product_attention(q, k, v, keep)
    keep[..., 1:] = ~keep[..., 1:]
    return F.scaled_dot_product_attention(first, k, v, keep)


@fuses()
def result_is_viewed_and_written(q, k, v):
    first, second = (q @ k.mT).softmax(-1) @ v, (q @ k.mT).softmax(-1) @ v
    first.view(-1).add_(1)
    return first, second.transpose(1, 2).contiguous().view(2, 5, -1)


@fuses()
def checkpointed(q, k, v):
    return checkpoint(causal, q, k, v, use_reentrant=False)


@fuses()
def under_autocast(q, k, v):
    with torch.autocast("cpu", torch.bfloat16):
        return causal(q, k, v), F.scaled_dot_product_attention(q, k, v)


def future(scores):
    i, j = grid(scores)
    return j > i


def padding(k):
    """Hides some keys of the second sequence, and all of the first."""
    return (k[:, :1, None, :, 0] < 0) | (torch.arange(2) == 0)[:, None, None, None]


@fuses()
def softmax_in_place(q, k, v):
    scores = q @ k.mT
    scores.sub_(scores.amax(-1, keepdim=True)).exp_()
    scores /= scores.sum(-1, keepdim=True)
    return scores @ v


@fuses()
def divided_late_in_place(q, k, v):
    scores = q @ k.mT
    scores.exp_()
    out = scores @ v
    out.div_(scores.sum(-1, keepdim=True))
    out.add_(1)
    return out


@fuses()
def scores_written_through_data(q, k, v):
    scores = q @ k.mT
    scores.data.masked_fill_(future(scores), -INF)
    return scores.softmax(-1) @ v


@fuses()
def scores_written_through_a_view(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
    scores.view(2, 3, 5, 7).masked_fill_(padding(k), -1e9)
    return scores.softmax(-1) @ v.flatten(0, 1)


@fuses()
def scores_assigned_to(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 3.0
    scores[1, :, -2] = -1e9
    scores[0, None, 1:, :, -3:99] = v.mean()
    scores[:, :, future(scores)] = -INF
    return scores.softmax(-1) @ v


@fuses()
def logarithm_of_a_mask(q, k, v):
    return (q @ k.mT + (~padding(k)).float().log()).softmax(-1) @ v


@fuses()
def logarithm_of_a_distance(q, k, v):
    i, j = grid(q @ k.mT)
    return (q @ k.mT + (i - j).clamp(min=0).log()).softmax(-1) @ v


@fuses()
def large_addend_taken_back(q, k, v):
    scores = q @ k.mT
    return (scores + future(scores) * -1e4 + future(scores) * 1e4).softmax(-1) @ v


@fuses()
def weights_multiplied_by_their_mask(q, k, v):
    hidden = padding(k)
    return [((q @ k.mT).masked_fill(hidden, fill).softmax(-1) * ~hidden) @ v for fill in (-1e9, -INF)]


@fuses()
def shifted_before_the_scale_and_the_mask(q, k, v):
    scores = q @ k.mT / 32
    scores = (scores - scores.amax(-1, keepdim=True).detach()) * 32
    return scores.masked_fill(padding(k), torch.finfo(scores.dtype).min).softmax(-1) @ v


@fuses()
def sink_by_padding(q, k, v):
    return F.pad(q @ k.mT, (0, 1)).softmax(-1)[..., :-1] @ v


@fuses()
def sink_by_hand(q, k, v):
    scores, sink = (q @ k.mT).masked_fill(padding(k), -INF), v[:1, :, :1, :1]
    top = torch.maximum(scores.amax(-1, keepdim=True), sink)
    weights = (scores - top).exp()
    return (weights / (weights.sum(-1, keepdim=True) + (sink - top).exp())) @ v


@fuses()
def sink_of_zero_by_hand(q, k, v):
    scores = q @ k.mT
    top = scores.amax(-1, keepdim=True).clamp(min=0)
    weights = (scores - top).exp()
    return weights @ v / ((-top).exp() + weights.sum(-1, keepdim=True))


@fuses()
def softmin_with_addcmul(q, k, v):
    return F.softmin(torch.addcmul(q @ k.mT, q[..., :1], k.mT[..., :1, :], value=0.5), -1) @ v


@misses("changed between")
def divided_late_under_an_older_view(q, k, v):
    weights = (q @ k.mT).exp()
    out = weights @ v
    flat = out.view(-1)
    out.div_(weights.sum(-1, keepdim=True))
    return flat


@misses("to `out`")
def softmax_with_out(q, k, v):
    scores = q @ k.mT
    return torch.softmax(scores, -1, out=scores) @ v


@misses("written into")
def result_written_into_an_input(q, k, v):
    q[0].baddbmm_((q[1] @ k[1].mT).softmax(-1), v[1], beta=0)
    return q


@misses("changed between")
def weights_multiplied_by_another_mask(q, k, v):
    scores = q @ k.mT
    return (scores.masked_fill(padding(k), -1e9).softmax(-1) * future(scores)) @ v


@misses("reduced over the keys")
def shifted_before_a_mild_fill(q, k, v):
    scores = q @ k.mT
    return (scores - scores.amax(-1, keepdim=True)).masked_fill(future(scores), -2).softmax(-1) @ v


@misses("reduced over the keys")
def shifted_before_a_scale_for_each_key(q, k, v):
    scores = q @ k.mT
    return ((scores - scores.amax(-1, keepdim=True)) * k.mT[..., :1, :]).softmax(-1) @ v


@misses("from key to key")
def sink_for_each_key(q, k, v):
    scores, sink = q @ k.mT, k.mT[..., :1, :]
    top = torch.maximum(scores.amax(-1, keepdim=True), sink)
    weights = (scores - top).exp()
    return (weights / (weights.sum(-1, keepdim=True) + (sink - top).exp())) @ v


@misses("narrower type")
def weights_rounded(q, k, v):
    return (q @ k.mT).softmax(-1).half().float() @ v


@misses("used elsewhere")
def weights_as_their_own_values(q, k, v):
    weights = (q @ q.mT).softmax(-1)
    return weights @ weights


@misses("`sin` is not a step")
def unknown_step_after_the_softmax(q, k, v):
    return (q @ k.mT).softmax(-1).sin() @ v


@misses("another axis", **SQUARE)
def softmax_over_the_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


@misses("another axis", **SQUARE)
def weights_transposed(q, k, v):
    return (q @ k.mT).softmax(-1).mT @ v


@misses("along the keys", **SQUARE)
def softmax_over_the_heads(q, k, v):
    return (q @ k.mT).transpose(1, 3).softmax(-1) @ v


@misses("changed between")
def mask_after_the_softmax(q, k, v):
    return (q @ k.mT).softmax(-1).tril() @ v


@misses("exactly the keys")
def weights_sliced(q, k, v):
    return (q @ k.mT).softmax(-1)[..., :4] @ v[:, :, :4]


@misses("sliced")
def last_key_dropped(q, k, v):
    return (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, :-1]


@misses("other than the weights")
def dropout_before_the_softmax(q, k, v):
    return F.dropout(q @ k.mT, 0.5).softmax(-1) @ v


@misses("serves several rows")
def one_dropout_for_the_whole_batch(q, k, v):
    return F.dropout((q[:1] @ k[:1].mT).softmax(-1), 0.5) @ v


@misses("used elsewhere")
def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.sum(1)


@misses("used elsewhere")
def weights_used_twice(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.sum(-2)


@misses("used elsewhere")
def a_view_of_the_scores_escapes(q, k, v):
    scores = q @ k.mT
    flat = scores.view(-1)
    return scores.mul_(2).softmax(-1) @ v, flat


@misses("overwritten")
def write_to_k_between_the_products(q, k, v):
    scores = q @ k.mT
    F.relu(k, True)
    return scores.softmax(-1) @ v


@misses("overwritten in place")
def part_of_the_scores_overwritten(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = q[..., 0]
    return scores.softmax(-1) @ v


@misses("changed in place", **SQUARE)
def scores_transposed_in_place(q, k, v):
    return (q @ k.mT).transpose_(2, 3).softmax(-1) @ v


@misses("changed between", **SQUARE)
def normalised_over_the_queries_by_hand(q, k, v):
    weights = (q @ k.mT).exp()
    return (weights / weights.sum(-2, keepdim=True).mT) @ v


@misses("changed between")
def softmax_plus_one(q, k, v):
    weights = (q @ k.mT).exp()
    return (weights / (1 + weights.sum(-1, keepdim=True))) @ v


@misses("reduced over the keys")
def scores_centred(q, k, v):
    scores = q @ k.mT
    return (scores / scores.amax(-1, keepdim=True)).softmax(-1) @ v


@misses("running sum")
def unknown_step(q, k, v):
    return (q @ k.mT).cumsum(-1).softmax(-1) @ v


@misses("no matrix product")
def router(q, k, v):
    return F.linear(q, k[0, 0]).softmax(-1).topk(2).values


@misses("no elements", nk=0)
def no_keys(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@misses("steps")
def program_too_long(q, k, v):
    scores = q @ k.mT
    for step in range(150):
        scores = scores * 0.99 + step
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("kernel", ["reference", "triton", "auto"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, kernel):
    fn, sizes = SPELLINGS[name]
    on_gpu = kernel == "triton" and torch.cuda.is_available()
    if on_gpu or (kernel == "triton" and name in ("casts", "under_autocast")):
        pytest.skip("these run on CPU tensors, in the interpreter, which has no bf16")
    spy = Spy()
    try:
        assert_fused(fn, *qkv(**sizes), kernel=kernel, strict=True, then=spy)
    except AssertionError as failure:  # the cost model may decline, once the values have been compared
        if kernel != "auto" or not str(failure).startswith("attention was not fused"):
            raise
    else:
        assert not spy.nodes("softmax")


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    fn, reason, sizes = NEAR_MISSES[name]
    (site,) = assert_not_fused(fn, *qkv(**sizes)).sites
    assert re.search(reason, site.reason), site.reason


def test_whole_symbolic_shape_as_an_argument():
    def fn(q, k, v):
        scores = q @ k.mT
        return scores.flatten(0, 1).softmax(-1).unflatten(0, scores.shape[:2]) @ v

    spy, args = Spy(), qkv()
    compiled = torch.compile(fn, backend="attnfuse", dynamic=True, options={"kernel": "reference", "then": spy})
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert spy.nodes("attnfuse") and not spy.nodes("softmax")


@torch.enable_grad()
def test_write_that_autograd_does_not_see():
    args = [x.requires_grad_() for x in qkv()]
    (site,) = assert_not_fused(SPELLINGS["scores_written_through_data"][0], *args).sites
    assert "gradient does not follow" in site.reason


def test_repeated_heads_are_never_copied():
    spy = Spy()
    assert_fused(attention(), *qkv(h=6, kv_heads=2), then=spy)
    (node,) = spy.nodes("attnfuse")
    assert [list(arg.meta["example_value"].shape) for arg in node.args[0]] == [[2, 2, 3, 5, 8], *[[2, 2, 1, 7, 8]] * 2]
    assert not spy.nodes("expand")


def test_result_is_written_in_the_layout_that_it_is_copied_to():
    spy = Spy()
    assert_fused(lambda q, k, v: causal(q, k, v).transpose(1, 2).reshape(2, 5, 24), *qkv(), then=spy)
    assert spy.nodes("attnfuse")[0].meta["example_value"][0].transpose(1, 2).is_contiguous()
    assert not spy.nodes("contiguous")


def test_sdpa_after_repeat_kv():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeat_kv(k, 3), repeat_kv(v, 3))

    spy = Spy()
    assert_fused(fn, *qkv(h=6, kv_heads=2), kernel="sdpa", then=spy)
    assert spy.nodes("scaled_dot_product")[0].kwargs["enable_gqa"]


class WeightsIgnored(nn.MultiheadAttention):
    def forward(self, x, y, padding, need_weights):
        return super().forward(x, y, y, key_padding_mask=padding, need_weights=need_weights)[0]


@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(need_weights):
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    module = WeightsIgnored(16, 4, batch_first=True).eval()
    assert_fused(module, torch.randn(2, 5, 16), torch.randn(2, 7, 16), padding, need_weights)


def test_multihead_attention_that_returns_its_weights():
    x = torch.randn(5, 2, 16)
    assert_not_fused(nn.MultiheadAttention(16, 4).eval(), x, x, x)


@pytest.mark.parametrize("norm_first", [True, False])
def test_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 24, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_fused(layer, torch.randn(2, 5, 16), None, padding)
    assert_fused(layer, torch.randn(2, 5, 16), torch.ones(5, 5).triu(1).bool(), padding)


def test_decoder_layer():
    layer = nn.TransformerDecoderLayer(16, 4, 24, batch_first=True).eval()
    report = assert_fused(layer, torch.randn(2, 5, 16), torch.randn(2, 7, 16), torch.full((5, 5), -INF).triu(1))
    assert len(report.sites) == 2
