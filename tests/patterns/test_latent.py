"""What is recognised as latent attention. The reference computes it, so only the matcher and the rewrite are tested."""

import pytest
import torch
import torch.nn.functional as F

from attnfuse.testing import assert_fused
from tests.patterns.latents import (
    DN,
    DR,
    DV,
    H,
    R,
    arguments,
    biased,
    by_hand,
    cat,
    copied,
    cut,
    described,
    expanded,
    heads,
    linear,
    mla,
)
from tests.support import Spy, assert_trains, attention, grid, masked


def fused(fn, *args):
    spy = Spy()
    (site,) = assert_fused(fn, *(args or arguments(2, device="cpu")), then=spy, strict=True).sites
    return site, *described(spy), spy


def assigned(k, rope):
    whole = k.new_empty(*k.shape[:-1], DN + DR)
    whole[:, :, :, -DR:] = rope[:, None]
    whole[..., :DN] = k
    return whole


def two_projections(latent, weight, bias):
    return heads(latent @ weight[: H * DN].T + bias[: H * DN]), heads(F.linear(latent, weight[H * DN :]))


def by_einsum(latent, weight, bias):
    return torch.einsum("bnr,hdr->bhnd", latent, weight.view(H, -1, R)).split([DN, DV], -1)


def by_addmm(latent, weight, bias):
    return cut(torch.addmm(bias, latent.flatten(0, 1), weight.T).unflatten(0, latent.shape[:2]))


def keys_first(latent, weight, bias):
    return tuple(map(heads, F.linear(latent, weight, bias).split([H * DN, H * DV], -1)))


def sink(q, k, v):
    scores = q @ k.mT * 0.3
    return torch.cat([scores, q.new_ones(*q.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def some_rows_empty(q, k, v):
    i, j = grid(q.new_empty(q.shape[-2], k.shape[-2]))
    return F.scaled_dot_product_attention(q, k, v, j < 9 * i)


def key_bias(latent, weight, bias):
    return heads(F.linear(latent, weight[: H * DN], bias[: H * DN])), heads(F.linear(latent, weight[H * DN :]))


def scaled(latent, weight, bias):
    k, v = cut(F.linear(latent, weight, bias).mul_(0.5))
    return k * 3, v / -4


def one_head(q, latent, rope, weight, bias):
    k, v = F.linear(latent, weight[: DN + DV])[:, None].split([DN, DV], -1)
    return by_hand(q, torch.cat([k, rope[:, None]], -1), v)


def scattered(k, rope):
    whole = k.new_zeros(*k.shape[:-1], DN + DR).slice_scatter(k, -1, 0, DN)
    return whole.slice_scatter(rope[:, None].expand(-1, H, -1, -1), 3, -DR)


ABSORBED = {
    "scaled": mla(scaled, attend=attention(torch.tanh)),
    "one_head": one_head,
    "scattered": mla(join=scattered),
    "cat": mla(),
    "copied": mla(join=copied, attend=F.scaled_dot_product_attention),
    "assigned": mla(biased, assigned),
    "rope_first": mla(join=lambda k, rope: torch.cat([rope[:, None].repeat(1, H, 1, 1), k], -1)),
    "no_rope": mla(biased, lambda k, rope: k, lambda q, k, v: by_hand(q[..., :DN], k, v)),
    "two_projections": mla(two_projections),
    "einsum": mla(by_einsum),
    "addmm": mla(by_addmm),
    "keys_first": mla(keys_first),
    "dequantised": mla(
        lambda latent, weight, bias: linear(latent, (weight * 8).round().detach().char() * bias[0], bias)
    ),
    "bias_under_a_cap": mla(biased, attend=attention(torch.tanh)),
    "bias_in_rows_of_the_mean": mla(biased, attend=masked(lambda i, j: j < 9 * i, "min")),
    "key_bias_beside_a_sink": mla(key_bias, attend=sink),
    "rows_of_zeros": mla(attend=some_rows_empty),
    "v_lends_its_dtype": mla(attend=lambda q, k, v: by_hand(q, k, v) + v.new_ones(())),
    "q_joined": mla(attend=lambda q, k, v: by_hand(torch.cat([q[..., :DN], q[..., DN:].sin()], -1), k, v)),
    "q_joined_elsewhere": mla(attend=lambda q, k, v: by_hand(torch.cat([q[..., :DR].sin(), q[..., DR:]], -1), k, v)),
}


@pytest.mark.parametrize("name", ABSORBED)
def test_the_projection_is_absorbed(name):
    with torch.enable_grad():
        spy = assert_trains(ABSORBED[name], *arguments(2, device="cpu"), kernel="reference", then="eager")
    (attention,) = described(spy)
    assert attention.latent
    assert (attention.second is None) == (name == "no_rope")
    assert not expanded(spy)


def lora(latent, weight, bias):
    return cut(F.linear(latent, weight) + latent[..., :2] @ weight[:, :2].T)


def overwritten(latent, weight, bias):
    kv = F.linear(latent, weight)
    kv[:, 0] = 1.0
    return cut(kv)


def changed_between(latent, weight, bias):
    k = heads(F.linear(latent, weight[: H * DN]))
    latent.mul_(0.5)
    return k, heads(F.linear(latent, weight[H * DN :]))


def updated(latent, weight, bias):
    kv = F.linear(latent, weight)
    weight.mul_(2)
    return cut(kv)


def shifted_values(latent, weight, bias):
    return heads(F.linear(latent[:, :-1], weight[: H * DN])), heads(F.linear(latent[:, 1:], weight[H * DN :]))


def cached(q, latent, rope, weight, bias):
    k, v = linear(latent, weight, bias)
    k = copied(k, rope)
    return by_hand(q, k, v), k


STAY_EXPANDED = {
    "lora": (mla(lora), "`add`"),
    "activation": (mla(lambda latent, weight, bias: cut(F.linear(latent, weight).relu_())), "`relu_`"),
    "overwritten": (mla(overwritten), "overwritten"),
    "changed_between": (mla(changed_between), "overwritten"),
    "weights_updated": (mla(updated), "weights of their projection are overwritten"),
    "other_rows": (mla(shifted_values, lambda k, rope: cat(k, rope[:, 1:])), "different tensors"),
    "bias_for_each_key": (mla(lambda latent, w, bias: cut(F.linear(latent, w) + latent[0, :, :1])), "key to key"),
    "scaled_before_the_bias": (mla(lambda latent, w, bias: cut(F.linear(latent, w) * 2 + bias)), "its bias is not"),
    "repeated_channels": (mla(lambda latent, w, bias: linear(latent[..., :4].repeat(1, 1, 4), w, bias)), "copies"),
    "cached": (cached, "used elsewhere"),
    "value_bias_beside_a_sink": (mla(biased, attend=sink), "do not add up to 1"),
    "value_bias_in_rows_of_zeros": (mla(biased, attend=some_rows_empty), "do not add up to 1"),
}


@pytest.mark.parametrize("name", STAY_EXPANDED)
def test_near_misses_stay_expanded_and_say_why(name):
    fn, reason = STAY_EXPANDED[name]
    site, attention, _ = fused(fn)
    assert attention.second
    assert not attention.latent
    assert reason in site.reason


def test_a_prefill_stays_expanded_and_reads_the_rope_key_once():
    spy = assert_trains(mla(join=copied), *arguments(9, 9, device="cpu"), kernel="reference", then="eager")
    (attention,), (node,) = described(spy), spy.nodes("attnfuse.reference")
    assert not attention.latent
    assert node.args[0][3 + attention.second.k].meta["example_value"].shape == (2, 1, 9, DR)
    assert not spy.nodes("copy_") + spy.nodes("new_empty")


def written_again(k, rope):
    whole = copied(k, rope)
    whole[:, 0, :, DN:] = rope.flip(1)
    return whole


def overlapping(k, rope):
    whole = k.new_zeros(*k.shape[:-1], DN + DR)
    whole[..., :DN] = k
    whole[..., DN - 1 : -1] = rope[:, None]
    return whole


def rope_for_each_head(k, rope):
    return torch.cat([k, rope[:, None] * torch.arange(H)[:, None, None]], -1)


@pytest.mark.parametrize(
    "join", [written_again, overlapping, rope_for_each_head, lambda k, rope: torch.cat([k, k[..., :DR].sin()], -1)]
)
def test_other_keys_stay_whole(join):
    _, attention, _ = fused(mla(join=join))
    assert not attention.second
    assert not attention.latent


def summed(q, k, rope, v):
    scores = torch.einsum("bhic,bjc->bhij", q[..., DN:], rope) * 0.5 + torch.einsum("bhic,bjc->bhij", q[..., :DN], k)
    return torch.einsum("bhij,bjc->bhic", (scores * 0.3).softmax(-1), v)


BY_HAND = {
    "two_caches": (lambda q, kv, rope: summed(q, kv[..., :DN], rope, kv[..., :DN]), True),
    "joined_cache": (lambda q, kv, rope: by_hand(q, kv[:, None], kv[:, None, :, :DN]), True),
    "joined_here": (
        lambda q, kv, rope: by_hand(q, cat(kv[:, None, :, :DN].expand(-1, H, -1, -1), rope), kv[:, None, :, :DN]),
        True,
    ),
    "other_channels": (lambda q, kv, rope: summed(q, kv[..., :DN], rope, kv[..., DR:]), False),
    "detached": (lambda q, kv, rope: summed(q, kv[..., :DN], rope, kv.detach()[..., :DN]), False),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_absorbed_by_hand(name):
    fn, latent = BY_HAND[name]
    spy = assert_trains(fn, *arguments(2, device="cpu")[:3], kernel="reference", then="eager")
    (attention,) = described(spy)
    assert attention.second
    assert attention.latent == latent
    assert not spy.nodes("cat")
