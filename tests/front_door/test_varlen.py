"""Ragged batches, through flash-attn's functions and Paddle's."""

import math

import pytest
import torch

from attnfuse import functional as F
from attnfuse import paddle
from tests.front_door import loops
from tests.front_door.loops import HALF, assert_accurate, cases, ints, offsets, randn, routes
from tests.support import GPU

LARGE = [([700, 0, 1, 129, 1025], [700, 5, 2000, 127, 1025], (8, 2, 128), {"causal": True})]


def tokens(place, lengths, *shape):
    """Two tokens of NaN lie before the sequences, and three after."""
    return torch.nn.functional.pad(randn(place, sum(lengths), *shape), (0, 0) * len(shape) + (2, 3), value=math.nan)


@pytest.mark.parametrize(
    ("place", "queries", "keys", "heads", "options"),
    cases(
        ([0, 113, 1, 0], [0, 203, 1, 4], (2, 1, 16), {"causal": True}),
        ([65, 3, 0, 7], [63, 0, 0, 129], (1, 1, 24), {}),
        ([9, 20], [30, 11], (4, 2, 16), {"window_size": (6, 2), "softcap": 2.0, "alibi_slopes": (2, 4)}),
        *(LARGE if GPU else []),
    ),
)
def test_varlen(place, queries, keys, heads, options):
    (h, hk, d), ends = heads, (offsets(place, queries, 2), offsets(place, keys, 2))
    options = {**options, **{name: torch.rand(options[name]).to(place[0]) for name in {"alibi_slopes"} & set(options)}}
    args = tokens(place, queries, h, d), tokens(place, keys, hk, d), tokens(place, keys, hk, d)

    def ours(*args, **more):
        return F.flash_attn_varlen_func(*args, *ends, max(queries), max(keys), **options, **more)

    def loop(*args):
        return loops.ragged(*args, *ends, **options)

    assert_accurate(lambda *x: ours(*x, return_attn_probs=True)[:2], loop, *args)
    if place == loops.ON_CPU:  # without the log-sum-exp it takes SDPA
        assert_accurate(ours, lambda *x: loop(*x)[0], *args)


@routes()
@pytest.mark.parametrize("longest", [1, torch.tensor(20)], ids=["too_small", "tensor"])
def test_packed(place, longest):
    ends, few = offsets(place, [20, 0, 5], 2), offsets(place, [1, 2, 6], 2)
    if isinstance(longest, int):
        assert_accurate(
            lambda x: F.flash_attn_varlen_qkvpacked_func(x, ends, longest, causal=True),
            lambda x: loops.ragged(*x.unbind(1), ends, ends, causal=True)[0],
            tokens(place, [25], 3, 2, 16),
        )
        return
    assert_accurate(
        lambda q, kv: F.flash_attn_varlen_kvpacked_func(q, kv, few, ends, longest, longest),
        lambda q, kv: loops.ragged(q, *kv.unbind(1), few, ends)[0],
        tokens(place, [9], 2, 16),
        tokens(place, [25], 2, 1, 16),
    )


@routes()
def test_dropout_is_what_the_signs_say(place):
    ends = offsets(place, [12, 0, 30], 2), offsets(place, [17, 3, 25], 2)
    args = tokens(place, [42], 2, 16), tokens(place, [45], 1, 16), tokens(place, [45], 1, 16)

    def ours(*args):
        torch.manual_seed(3)
        return F.flash_attn_varlen_func(*args, *ends, 30, 25, 0.25, causal=True, return_attn_probs=True)

    def weights(q, k, v):
        found = loops.each(loops.cut(q, ends[0]), loops.cut(k, ends[1]), loops.cut(v, ends[1]), causal=True)[2]
        return torch.stack([torch.nn.functional.pad(x, (0, 25 - x.shape[2], 0, 30 - x.shape[1])) for x in found])

    signed = ours(*args)[2]
    loops.assert_close(signed.abs(), weights(*args), weights(*(x.double() for x in args)))
    assert (signed < 0).any()
    options = {"causal": True, "kept": ~signed.signbit(), "dropout_p": 0.25}
    assert_accurate(lambda *x: ours(*x)[0], lambda *x: loops.ragged(*x, *ends, **options)[0], *args)


@routes([HALF])
@pytest.mark.parametrize("ends", [[0, 9, 2**31 - 1], [-(2**31), 5, 3], [30, -4, 12]])
def test_bad_offsets_stay_inside(monkeypatch, place, ends):
    """NaN surrounds the operands, so a stray read would show."""
    args, intact = zip(*(loops.guarded(randn(place, 12, 1, 16)) for _ in range(3)), strict=True)
    cu, good = ints(place, ends), offsets(place, [6, 6])
    with F.check_indices(), pytest.raises(ValueError, match=r"cu_seqlens_k\[[02]\] must be from 0 to 12"):
        F.flash_attn_varlen_func(*args, good, cu, 12, 12)
    loops.unchecked(monkeypatch)
    for given in ((cu, good), (good, cu)):
        (out,), _ = loops.results(lambda *x, given=given: F.flash_attn_varlen_func(*x, *given, 12, 12), args, True)
        assert all(check() for check in intact)
        assert given[0] is cu or out.isfinite().all()  # bad query offsets may leave rows unwritten


@routes()
@pytest.mark.parametrize("count", [0, 3])
def test_no_sequence(place, count):
    def ours(qkv):
        return F.flash_attn_varlen_qkvpacked_func(qkv, ints(place, [0]), 0, 0.1, return_attn_probs=True)[:2]

    (out, lse), (grad,) = loops.results(ours, [randn(place, count, 3, 2, 8)], True)
    assert out.shape == (count, 2, 8) and (lse == -math.inf).all() and not out.any() and not grad.any()


def test_bad_sequences_are_named():
    x, good = randn(HALF, 12, 3, 1, 16), offsets(HALF, [4, 8])
    with pytest.raises(TypeError, match=r"cu_seqlens must have dtype torch\.int32 or torch\.int64, not torch\.float32"):
        F.flash_attn_varlen_qkvpacked_func(x, good.float(), 8)
    with pytest.raises(ValueError, match=r"cu_seqlens_k must have shape \[3\], not \[2\]"):
        F.flash_attn_varlen_func(*x.unbind(1), good, good[1:], 8, 8)
    with F.check_indices():
        F.flash_attn_varlen_qkvpacked_func(x, good, 8)
        with pytest.raises(ValueError, match=r"cu_seqlens\[2\] must be from 4 to 11 .*, not 12"):
            F.flash_attn_varlen_qkvpacked_func(x, good, 7)
        with pytest.raises(ValueError, match=r"cu_seqlens\[2\] must be from 5 to 13 .*, not 3"):
            F.flash_attn_varlen_qkvpacked_func(x, ints(HALF, [0, 5, 3]), 8)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1500), (300, 300)] if GPU else [(3, 140)])
def test_a_deterministic_result_ignores_the_rest_of_the_batch(queries, keys):
    others = [(2000, 2000), *[(1, 4000)] * 40] if GPU else [(70, 20), (1, 300)]
    mine = randn(HALF, queries, 2, 64), randn(HALF, keys, 1, 64), randn(HALF, keys, 1, 64)

    def last(before):
        lengths = list(zip(*before, (queries, keys), strict=True))

        def attend(*mine):
            counts = (sum(lengths[side][:-1]) for side in (0, 1, 1))
            args = [torch.cat([randn(HALF, n, *x.shape[1:]), x]) for n, x in zip(counts, mine, strict=True)]
            sequences = *(offsets(HALF, n) for n in lengths), *map(max, lengths)
            return F.flash_attn_varlen_func(*args, *sequences, causal=True, deterministic=True)[-queries:]

        (out,), grads = loops.results(attend, mine, True)
        return out, *grads

    assert all(map(torch.equal, last([]), last(others)))


def paddle_heads(qkv):
    """q, k and v, with one k and v for each head of the result."""
    groups, kv_heads = qkv.shape[-3] - 2, qkv.shape[-2]
    heads = [(qkv[..., g, j, :], (g * kv_heads + j) // groups) for g in range(groups) for j in range(kv_heads)]
    parts = [(q, qkv[..., -2, read, :], qkv[..., -1, read, :]) for q, read in heads]
    return [torch.stack(part, -2) for part in zip(*parts, strict=True)]


@routes()
def test_paddle_dense(place):
    qkv = randn(place, 1, 13, 5, 2, 16)
    assert_accurate(
        lambda x: paddle.flash_attn_qkvpacked(x, 0.5, True, training=False)[0],
        lambda x: loops.dense(*paddle_heads(x), causal=True)[0],
        qkv,
    )


@routes()
@pytest.mark.parametrize(("padded", "causal"), [(True, True), (True, False), (False, True)])
def test_paddle_varlen(place, padded, causal):
    queries, keys, qkv = [9, 0, 4], [6, 2, 9], randn(place, 27, 3, 2, 16)
    ends = offsets(place, queries), offsets(place, keys)
    starts = [[0, 9, 18]] * 2 if padded else [x.tolist()[:-1] for x in ends]
    rows, columns = (
        [slice(a, a + n) for a, n in zip(*x, strict=True)] for x in zip(starts, (queries, keys), strict=True)
    )
    for slots, used in ((slice(-2), rows), (slice(-2, None), columns)):
        qkv[[at for at in range(27) if not any(at in range(27)[part] for part in used)], slots] = math.nan

    def loop(qkv):
        q, k, v = paddle_heads(qkv)
        out = torch.zeros_like(q)
        for mine, theirs in zip(rows, columns, strict=True):
            out[mine] = loops.one(q[mine], k[theirs], v[theirs], 0.3, causal, top_left=True)[0]
        return out

    def ours(qkv):
        out, weights = paddle.flash_attn_varlen_qkvpacked(qkv, *ends, 9, 9, 0.3, causal=causal, varlen_padded=padded)
        assert weights is None
        return out

    assert_accurate(ours, loop, qkv)


def test_paddle_seed_and_softmax():
    qkv, ends = randn(HALF, 16, 3, 1, 16), offsets(HALF, [5, 8])

    def call(*seed):
        fixed = torch.tensor(seed)
        return paddle.flash_attn_varlen_qkvpacked(qkv, ends, ends, 8, 8, None, 0.5, False, True, fixed)

    (out, signed), (again, _), (other, _) = call(1, 2), call(1, 2), call(1, 3)
    assert torch.equal(out, again) and not torch.equal(out, other)
    assert signed.shape == (2, 1, 8, 8) and not signed[0, :, 5:].any() and not signed[0, :, :, 5:].any()
    options = {"kept": ~signed[1].signbit(), "dropout_p": 0.5}
    loops.assert_close(out[8:], *(loops.one(*x[8:].unbind(1), **options)[0] for x in (qkv, qkv.double())))
    with pytest.raises(ValueError, match=r"qkv must have 2 \* max_seqlen_q \(7\) tokens if varlen_padded, not 16"):
        paddle.flash_attn_varlen_qkvpacked(qkv, ends, ends, 7, 7, None)


@pytest.mark.skipif(GPU, reason="only the host's checks raise at once")
def test_offsets_are_checked_again_in_a_call_that_is_like_an_earlier_one():
    x = randn(HALF, 12, 3, 1, 16).unbind(1)
    F.flash_attn_varlen_func(*x, ints(HALF, [0, 4, 12]), ints(HALF, [0, 4, 12]), 8, 8)
    with pytest.raises(ValueError, match=r"cu_seqlens_q\[2\] must be from"):
        F.flash_attn_varlen_func(*x, ints(HALF, [0, 5, 3]), ints(HALF, [0, 4, 12]), 8, 8)
