"""Loops over chunks of the queries and of the keys become one call."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnfuse
from attnfuse.testing import assert_fused
from tests.patterns.drafts import assert_calls, assert_left, compiled, priced, weights
from tests.support import DEVICE, INF, Spy, gradients, qkv, repeat_kv

SIZES = {"b": 2, "h": 2, "nq": 7, "nk": 7}


def joined(q, k, v):
    return torch.cat([weights(rows, repeat_kv(k, 1)) @ v for rows in q.chunk(2, 2)], 2)


def assigned(q, k, v, fill=-INF, moves=True):
    out = torch.empty_like(q)
    for start, end in ((0, 3), (3, 6), (6, 7)):
        hidden = torch.ones(end - start, end, dtype=torch.bool, device=q.device).triu(1 + start * moves)
        scores = (q[:, :, start:end] @ k[:, :, :end].mT).masked_fill(hidden, fill)
        out[..., start:end, :] = scores.softmax(-1) @ v[:, :, :end]
    return out


def stacked(q, k, v, hidden=None, in_exp=torch.detach, in_merge=torch.detach, along=-1):
    parts = []
    for at, (keys, values) in enumerate(zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)):
        scores = q @ keys.mT / 3
        scores = scores if hidden is None else scores.masked_fill(hidden.chunk(2, -1)[at], -INF)
        top = scores.amax(along, keepdim=True)
        exps = (scores - in_exp(top)).exp()
        parts.append((exps @ values, exps.sum(-1, keepdim=True), in_merge(top)))
    outs, sums, tops = zip(*parts, strict=True)
    shares = torch.stack(tops).softmax(0).detach() if along == -1 else 1
    return (torch.stack(outs) * shares).sum(0) / (torch.stack(sums) * shares).sum(0)


def online(q, k, v, offset=0, guard=lambda top: top, last=lambda total: total, rescales=True):
    top, total, out = torch.full_like(q[..., :1], -INF), 0, 0
    for start in range(0, k.shape[2], 4):
        scores = torch.einsum("bhid,bhjd->bhij", q, k[:, :, start : start + 4])
        rows, keys = (torch.arange(n, device=q.device) for n in scores.shape[2:])
        scores = scores.masked_fill(keys + start > rows[:, None] + offset, -INF)
        new = torch.maximum(top, scores.max(-1, keepdim=True).values)
        exps, shrink = torch.exp2(scores - guard(new)), torch.exp2(top - guard(new))
        total = total * (shrink if rescales else 1) + exps.sum(-1, keepdim=True)
        top, out = new, out * shrink + exps @ v[:, :, start : start + 4]
    return out / last(total)


def ring(q, k, v, program=lambda scores: scores):
    parts = [(program(q @ keys.mT), values) for keys, values in ((k[:, :, :3].sin(), v[:, :, :3] * 2), (k, v))]
    (a, b), (first, second) = [s.softmax(-1) @ x for s, x in parts], [s.logsumexp(-1, True) for s, _ in parts]
    return a - torch.sigmoid(second - first) * (a - b)


def sliced_mask(q, k, v):
    pairs = zip(q.split(4, 2), (q[0, 0] @ k[0, 0].T).detach().sin().split(4), strict=True)
    return torch.cat([F.scaled_dot_product_attention(rows, k, v, bias) for rows, bias in pairs], 2)


ONE_CALL = {
    "queries that are joined": joined,
    "queries that are stacked": lambda q, k, v: torch.stack([weights(x.cos(), k) @ v for x in q[:, :, 1:].chunk(2, 2)]),
    "queries that are assigned, and skip keys": assigned,
    "the same under a finite fill": partial(assigned, fill=-1e9),
    "keys that are stacked": stacked,
    "keys by their log-sum-exps": ring,
    "empty rows under guards": partial(
        online, offset=-2, guard=lambda x: x.masked_fill(x.isinf(), 0), last=lambda x: x.clamp(min=1e-9)
    ),
    "queries and keys": lambda q, k, v: torch.cat([online(q[:, :, at : at + 4], k, v, at) for at in (0, 4)], 2),
}


@pytest.mark.parametrize("name", ONE_CALL)
def test_one_call(name):
    kernel = "flash" if name == "queries and keys" else "reference"
    assert_calls(1, ONE_CALL[name], *qkv(**SIZES, device=DEVICE), kernel=kernel)


def test_calls_of_sdpa_with_parts_of_one_bias():
    assert len(assert_fused(sliced_mask, *qkv(**SIZES)).sites) == 1


def test_a_row_that_sees_no_key_of_a_chunk_stays_nan():
    hidden = torch.zeros(7, 7, dtype=torch.bool)
    hidden[2, 4:] = True
    args = *qkv(**SIZES), hidden
    fn, spy = compiled(stacked, kernel="reference")
    (got, *ours), (want, *eager) = gradients(fn, args), gradients(stacked, args)
    assert spy.nodes("attnfuse") and want.isnan().any()
    torch.testing.assert_close(got, want, equal_nan=True)
    torch.testing.assert_close(
        [x.where(y.isfinite(), y) for x, y in zip(ours, eager, strict=True)], eager, equal_nan=True
    )


@pytest.mark.parametrize("last", [lambda total: total, lambda total: total.masked_fill(total == 0, 1)])
def test_with_no_shift_a_filled_row_underflows(last):
    def fn(q, k, v):
        exps = [(q @ keys.mT).masked_fill(q[..., :1] > 0, -1e9).exp() for keys in k.chunk(2, 2)]
        return sum(map(torch.matmul, exps, v.chunk(2, 2))) / last(sum(x.sum(-1, keepdim=True) for x in exps))

    assert_fused(fn, *qkv(**SIZES), kernel="reference")


def in_place(q, k, v, out=None):
    out, total = torch.zeros_like(q) if out is None else out.zero_(), 0
    for keys, values in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True):
        exps = q @ keys.mT
        torch.exp(exps, out=exps)
        out += exps @ values
        total += exps.sum(-1, keepdim=True)
    return out.div_(total)


def test_an_accumulator_goes_unless_it_is_the_callers():
    spy, (q, k, v) = Spy(), qkv(**SIZES)
    assert_fused(in_place, q, k, v, kernel="reference", then=spy)
    assert not spy.nodes("matmul")
    assert_left("used elsewhere", in_place, q, k, v, torch.ones_like(q))


def test_symbolic_lengths():
    fn, spy = compiled(stacked, dynamic=True, kernel="reference")
    for length in (9, 13):
        args = qkv(h=3, nq=length - 4, nk=length)
        torch.testing.assert_close(fn(*args), stacked(*args))
    assert len(spy.nodes("attnfuse")) == 1


NEAR_MISSES = {
    "a sum that is not rescaled": (partial(online, rescales=False), "not merged into exactly one softmax"),
    "a sum that is raised": (partial(online, last=lambda x: x + 1e-3), "not merged into exactly one softmax"),
    "a limit that takes effect": (partial(online, last=lambda x: x.clamp(min=1.5)), "may take effect"),
    "a maximum over the queries": (partial(stacked, along=-2), "another axis"),
    "a gradient through one use of the maximum": (partial(stacked, in_exp=torch.clone), "with its gradient"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@torch.enable_grad()
def test_near_misses(name):
    assert_left(NEAR_MISSES[name][1], NEAR_MISSES[name][0], *(x.requires_grad_() for x in qkv(**SIZES)))


def fed_back(q, k, v):
    out = torch.zeros_like(q)
    for at in (0, 4):
        out[:, :, at : at + 4] = weights(q[:, :, at : at + 4] + out.sum(2, True), k) @ v
    return out


APART = {
    "a mask that starts anew in each": (partial(assigned, moves=False), "not parts of one program"),
    "scales that differ": (lambda q, k, v: torch.cat([weights(q * n, k) @ v for n in (1, 2)], 2), "one program"),
    "a result that the next reads": (fed_back, ""),
}


@pytest.mark.parametrize("name", APART)
def test_queries_that_stay_apart(name):
    sites = assert_fused(APART[name][0], *qkv(**SIZES), kernel="reference").sites
    assert len(sites) > 1 and APART[name][1] in sites[0].reason


def test_chunks_in_checkpoints_of_their_own():
    def fn(q, k, v):
        rows = (q[:, :, at : at + 4] for at in (0, 4))
        return torch.cat([checkpoint(lambda x: weights(x, k) @ v, x, use_reentrant=False) for x in rows], 2)

    assert len(assert_fused(fn, *qkv(**SIZES), kernel="reference").sites) == 2


def local(q, k, v, step, keys):
    cuts = ((q[:, :, at : at + step], k[:, :, at : at + keys], v[:, :, at : at + keys]) for at in (0, step))
    return torch.cat([weights(q, k) @ v for q, k, v in cuts], 2)


def test_a_value_that_no_chunk_reads_may_be_nan():
    q, k, v = qkv(**SIZES)
    v[:, :, 3] = torch.nan
    sites = assert_fused(partial(local, step=4, keys=3), q, k, v, kernel="reference").sites
    assert len(sites) == 2 and "skip keys" in sites[0].reason


def test_chunks_skip_whole_tiles_or_stay_apart():
    shapes = {step: [(4, 8, 2 * step, 64)] * 3 for step in (1024, 1000)}
    assert [len(priced(partial(local, step=n, keys=n), *each)) for n, each in shapes.items()] == [1, 2]


def test_nan_stays_in_a_chunk_of_whole_tiles():
    q, k, v = qkv(b=1, h=1, nq=512, nk=512, device=DEVICE)
    v[:, :, 256:] = torch.nan
    assert len(assert_fused(partial(local, step=256, keys=256), q, k, v, kernel="flash").sites) == 1


def padded(scores):
    return torch.arange(scores.shape[-2])[:, None] < 2


def by_its_log_sum_exp(q, k, v, program):
    scores = program(q @ k.mT)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


def from_a_floor(q, k, v, program, shift=None, floor=-1e4):
    scores = [q @ keys.mT for keys in k.chunk(2, 2)]
    top = torch.maximum(*((shift or program)(x).amax(-1, keepdim=True) for x in scores)).clamp(min=floor)
    exps = [(program(x) - top).exp() for x in scores]
    total = sum(x.sum(-1, keepdim=True) for x in exps)
    return sum(map(torch.matmul, exps, v.chunk(2, 2))) / total.masked_fill(total == 0, 1)


SINKINGS = {
    "a penalty": lambda scores, _: scores - padded(scores) * 1e9,
    "a fill from a tensor": lambda scores, fill: torch.where(padded(scores), fill, scores),
}
UNDER_A_SUNK_ROW = {
    "count of keys out of its log-sum-exp": by_its_log_sum_exp,
    "count of keys out of its log-sum-exps": ring,
    "under the floor": from_a_floor,
    "taken before a bias": partial(from_a_floor, shift=lambda scores: scores, floor=-INF),
}


@pytest.mark.parametrize("reason", UNDER_A_SUNK_ROW)
@pytest.mark.parametrize("name", SINKINGS)
def test_rows_that_sink_by_more_than_a_constant_fill(name, reason):
    def fn(q, k, v, fill):
        return UNDER_A_SUNK_ROW[reason](q, k, v, lambda scores: SINKINGS[name](scores, fill))

    args = *qkv(**SIZES), torch.tensor(-1e9)
    run = attnfuse.explain(fn, kernel="reference")
    assert any(reason in site.reason for site in run(*args).sites)
    torch.testing.assert_close(compiled(fn, kernel="reference")[0](*args), fn(*args))


LOWEST = torch.finfo(torch.float32).min
EMPTYINGS = {
    "a fill from a tensor": SINKINGS["a fill from a tensor"],
    "a bias of the rows": lambda scores, fill: scores + torch.where(padded(scores), fill, 0),
    "an overflow": lambda scores, _: scores.masked_fill(padded(scores), LOWEST) * 2,
}


@pytest.mark.parametrize("name", EMPTYINGS)
def test_guards_give_zeros_however_a_row_is_emptied(name):
    def fn(q, k, v, fill):
        return from_a_floor(q, k, v, lambda scores: EMPTYINGS[name](scores, fill), floor=LOWEST)

    assert_fused(fn, *qkv(**SIZES), torch.tensor(-INF), kernel="reference")


def test_dropout_keeps_chunks_apart():
    fn, spy = compiled(
        lambda q, k, v: torch.cat([F.dropout(weights(x, k)) @ v for x in q.chunk(2, 2)], 2), kernel="reference"
    )
    fn(*qkv())
    assert len(spy.nodes("attnfuse.reference")) == 2


def test_keys_are_copied_only_where_that_pays():
    keys = (4, 8, 4096, 64)
    assert [len(priced(ring, (4, 8, rows, 64), keys, keys)) for rows in (4096, 1)] == [1, 2]
