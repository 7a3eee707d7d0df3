"""FlashAttention-3's functions, and the keywords that vLLM and SGLang pass to their forks of it."""

import inspect
import math
from functools import partial

import pytest
import torch

from attnfuse import flash_attn_interface as FA3
from attnfuse import functional
from attnfuse.functional import indices
from tests.front_door import loops
from tests.front_door.loops import assert_accurate, ints, offsets, randn, routes
from tests.front_door.test_paged import history
from tests.support import GPU


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Once it is called the host checks no index, and so a call repeats the steps of a like one."""
    return partial(monkeypatch.setattr, indices, "on_host", lambda q: indices.wanted())


def plain(q, k, v, causal=False, left=-1, chunk=0, sinks=None, qv=None, scale=None, cap=0.0, positions=None):
    """One sequence. `positions` are those of the queries and of the keys."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) + (0 if qv is None else torch.einsum("ihd,jhd->hij", qv, v))
    scores = scores * (scale or (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5)
    scores = torch.tanh(scores / cap) * cap if cap else scores
    i, j = (x.to(q.device) for x in positions or (torch.arange(len(q)) + len(k) - len(q), torch.arange(len(k))))
    i = i[:, None]
    hidden = (
        ((j > i) & causal) | ((i - j > left) & (left >= 0)) | (i // (chunk or 1) != j // (chunk or 1)) & (chunk > 0)
    )
    last = q.new_full(q.shape[1:2], -math.inf) if sinks is None else sinks.to(q.dtype)
    scores = torch.cat([scores.masked_fill(hidden, -math.inf), last[:, None, None].expand(-1, len(q), 1)], -1)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0.0)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).masked_fill(blind, 0.0)[..., :-1], v)
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def joined(results):
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def stacked(results):
    return tuple(map(torch.stack, zip(*results, strict=True)))


def test_signatures():
    tail = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
    scales = "q_descale=None k_descale=None v_descale=None"
    options = f"softmax_scale=None causal=False qv=None {scales} {tail} num_splits=1 pack_gqa=None deterministic=False"
    last = "sm_margin=0 return_attn_probs=False"
    for name, expected in {
        "func": f"q k v {options} {last} **more",
        "qkvpacked_func": f"qkv softmax_scale=None causal=False {scales} {tail} deterministic=False "
        f"num_heads_q=None {last} precision=None",
        "varlen_func": "q k v cu_seqlens_q=None cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None seqused_q=None "
        f"seqused_k=None {options} {last} **more",
        "with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None cu_seqlens_k_new=None "
        f"max_seqlen_q=None rotary_seqlens=None {scales} softmax_scale=None causal=False {tail} "
        "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
        "return_softmax_lse=False **more",
    }.items():
        found = inspect.signature(getattr(FA3, f"flash_attn_{name}")).parameters.values()
        assert [str(p.replace(annotation=p.empty)).replace(" ", "") for p in found] == expected.split()


@routes()
@pytest.mark.parametrize(("nq", "nk", "causal", "chunk"), [(70, 150, True, 48), (90, 40, False, 33), (9, 9, True, 0)])
def test_dense_with_chunks_and_sinks(place, nq, nk, causal, chunk):
    def ours(q, k, v, sinks):
        return FA3.flash_attn_func(q, k, v, 0.25, causal, attention_chunk=chunk, sinks=sinks, return_attn_probs=True)

    def loop(q, k, v, sinks):
        return stacked(plain(*x, causal, chunk=chunk, sinks=sinks, scale=0.25) for x in zip(q, k, v, strict=True))

    assert_accurate(ours, loop, randn(place, 1, nq, 2, 32), *randn(place, 2, 1, nk, 1, 32), randn(place, 2))


@routes()
@pytest.mark.parametrize("dv", [48, *[512] * GPU])
def test_a_product_with_v(place, dv):
    assert_accurate(
        lambda q, k, v, qv: FA3.flash_attn_func(q, k, v, None, True, qv, return_attn_probs=True),
        lambda *args: stacked(plain(q, k, v, True, qv=qv) for q, k, v, qv in zip(*args, strict=True)),
        *(randn(place, 1, n, h, d) for n, h, d in ((20, 4, 64), (37, 2, 64), (37, 2, dv), (20, 4, dv))),
    )


@routes()
def test_packed_with_fewer_kv_heads(place):
    assert_accurate(
        lambda x: FA3.flash_attn_qkvpacked_func(x, None, True, num_heads_q=4),
        lambda x: plain(*x[0].split([4, 1, 1], 1), True)[0][None],
        randn(place, 1, 20, 6, 16),
    )


@routes()
@pytest.mark.parametrize(("sunk", "chunk"), [(True, 0), (False, 16)])
def test_unused_tokens_get_zeros_whatever_they_hold(place, sunk, chunk):
    spans, used = ([40, 5, 7, 3], [50, 4, 9, 0]), ([33, 0, 7, 2], [41, 4, 0, 0])
    ends, counts = [offsets(place, x) for x in spans], [ints(place, x) for x in used]
    live = [torch.cat([torch.arange(n) < m for n, m in zip(*x, strict=True)]) for x in zip(spans, used, strict=True)]
    q, k, v = (randn(place, len(live[side]), heads, 32) for side, heads in ((0, 2), (1, 1), (1, 1)))
    q[~live[0]], k[~live[1]], v[~live[1]] = math.nan, math.nan, math.nan

    def ours(q, k, v, sinks):
        more = {"attention_chunk": chunk, "sinks": sinks if sunk else None, "return_attn_probs": True}
        out, lse = FA3.flash_attn_varlen_func(q, k, v, *ends, 40, 50, *counts, None, True, **more)
        assert not out[~live[0]].any()
        return out[live[0]], lse[:, live[0]]

    def loop(q, k, v, sinks):
        parts = zip(*(x[live[side]].split(used[side]) for x, side in ((q, 0), (k, 1), (v, 1))), strict=True)
        return joined(plain(*x, True, chunk=chunk, sinks=sinks if sunk else None) for x in parts)

    assert_accurate(ours, loop, q, k, v, randn(place, 2))


@routes()
@pytest.mark.parametrize("given", ["nothing", "seqused_k", "seqused_q", "both", "cu_seqlens_k"])
@pytest.mark.crossed
def test_a_side_with_no_offsets_has_rows(place, given):
    q, (k, v) = randn(place, 2, 5, 2, 16), randn(place, 2, 2, 9, 1, 16)
    queries = [3, 5] if given in ("seqused_q", "both") else [5, 5]
    keys = [9, 9] if given in ("nothing", "seqused_q") else [4, 7]
    more = {"seqused_q": ints(place, queries)} if queries != [5, 5] else {}
    more |= {"seqused_k": ints(place, keys)} if given in ("seqused_k", "both") else {}
    held = k, v
    if given == "cu_seqlens_k":
        held, more = [torch.cat([x[0, :4], x[1, :7]]) for x in held], {given: offsets(place, keys)}
    out, lse = FA3.flash_attn_varlen_func(q, *held, causal=True, return_softmax_lse=True, **more)
    for at, (n, m) in enumerate(zip(queries, keys, strict=True)):
        want = plain(q[at, :n].float(), k[at, :m].float(), v[at, :m].float(), True)
        torch.testing.assert_close((out[at, :n].float(), lse[at, :, :n]), want, rtol=0, atol=0.02)
        assert not out[at, n:].any()


@routes()
@pytest.mark.parametrize(
    ("function", "size", "splits", "chunk"),
    [(functional.flash_attn_varlen_func, 5, 32, 0), (FA3.flash_attn_varlen_func, 16, 1, 32)],
)
def test_a_step_of_vllm(place, function, size, splits, chunk, like_a_gpu):
    """It ends in a sequence of no tokens, and in tokens of no sequence, as when it is padded for a CUDA graph."""
    queries, keys, sinks = [1, 20, 1, 0], [70, 20, 9, 0], randn(place, 4)
    sequences = history(place, keys, 2, 32)
    k, v, table = loops.paged(place, sequences, size, 80 // size, 2, 32)
    if chunk:
        table[0, :4] = -1  # before its chunk
    scale, ends, lengths = torch.full((), 3.0, device=place[0]).expand(4, 2), offsets(place, queries), ints(place, keys)
    schedule = FA3.get_scheduler_metadata(
        batch_size=4, max_seqlen_q=20, max_seqlen_k=70, num_heads_q=4, num_heads_kv=2, headdim=32, cache_seqlens=lengths
    )

    def ours(q):
        out = torch.full_like(q, math.nan)
        found, lse = function(
            **{"q": q, "k": k, "v": v, "out": out, "cu_seqlens_q": ends, "max_seqlen_q": 20, "seqused_k": lengths},
            **{"max_seqlen_k": 70, "softmax_scale": 0.2, "causal": True, "alibi_slopes": None, "window_size": [40, 0]},
            **{"block_table": table, "softcap": 5, "scheduler_metadata": schedule, "fa_version": 3, "s_aux": sinks},
            **{"q_descale": scale, "k_descale": scale, "v_descale": scale, "num_splits": splits, "mask_mod": None},
            **{"dynamic_causal": None, "aux_tensors": None, "return_softmax_lse": True, "attention_chunk": chunk},
        )
        assert found is out and not out[22:].any()
        return out[:22], lse[:, :22]

    def loop(q):
        parts = zip(q[:22].split(queries), sequences, strict=True)
        options = {"sinks": sinks, "scale": 0.2, "cap": 5, "chunk": chunk}
        return joined(plain(rows, *(x.to(q.dtype) for x in pair), True, 40, **options) for rows, pair in parts)

    assert_accurate(ours, loop, randn(place, 24, 4, 32), backward=False)
    like_a_gpu()
    for _ in range(2):
        assert_accurate(ours, loop, randn(place, 24, 4, 32), backward=False)


@routes()
@pytest.mark.parametrize("how", ["vllm", "vllm on three ranks", "sglang", "sglang with no rope key"])
@pytest.mark.crossed
def test_latent_decode(place, how):
    size, heads = (512, 64) if GPU and place[0] != "cpu" else (48, 4)
    ranks, rank, rope = (3, 1, 16) if "ranks" in how else (1, 0, 0 if "no rope" in how else 16)
    queries, totals = [3, 1, 2], [50, 1, 4]
    at = [torch.arange(total)[rank::ranks] for total in totals]
    sequences = history(place, list(map(len, at)), 1, size + rope)
    cache, _, table = loops.paged(place, sequences, 4, 13, 1, size + rope)
    ends, lengths = offsets(place, queries), ints(place, list(map(len, at)))

    def ours(q, qv):
        k, v = cache[..., size:], cache[..., :size]
        if "vllm" in how:
            more = {"cp_world_size": ranks, "cp_rank": rank, "cp_tot_seqused_k": ints(place, totals)}
            more |= {"q_v": qv, "cu_seqlens_q": ends, "max_seqlen_q": 3, "seqused_k": lengths, "block_table": table}
            return functional.flash_attn_varlen_func(q=q, k=k, v=v, causal=True, return_softmax_lse=True, **more)
        more = {"page_table": table, "cache_seqlens": lengths, "cu_seqlens_q": ends, "max_seqlen_q": 3, "ver": 3}
        more |= {"cu_seqlens_k_new": offsets(place, totals), "only_qv": not rope, "return_softmax_lse": True}
        out, lse, *rest = FA3.flash_attn_with_kvcache(
            *((q, k) if rope else (None, None)), v, qv=qv, causal=True, **more
        )
        assert len(rest) == 2
        return out, lse

    def loop(q, qv):
        found = []
        for rows, latent, (keys, _), j, total in zip(
            q.split(queries), qv.split(queries), sequences, at, totals, strict=True
        ):
            v, k = keys.to(q.dtype).split([size, rope], -1)
            found.append(plain(rows, k, v, True, qv=latent, positions=(torch.arange(total - len(rows), total), j)))
        return joined(found)

    assert_accurate(ours, loop, randn(place, 6, heads, rope), randn(place, 6, heads, size), backward=False)


@routes()
@pytest.mark.parametrize(
    ("causal", "elsewhere", "ragged_q"), [(True, False, True), (False, True, True), (True, True, False)]
)
def test_appending_sequences_that_lie_end_to_end(place, causal, elsewhere, ragged_q, like_a_gpu):
    before, new, queries = [9, 0, 5, 2], [3, 6, 0, 1], [2, 6, 0, 1] if ragged_q else [2] * 4
    starts, (cos, sin) = [4, 1, 0, 7] if elsewhere else before, loops.angles(place, 14, 4)
    rows = ints(place, [2, 0, 3, 1])
    places = {"cache_seqlens": ints(place, before), "cache_batch_idx": rows, "rotary_cos": cos, "rotary_sin": sin}
    places |= {"cu_seqlens_k_new": offsets(place, new, 1), "rotary_seqlens": ints(place, starts) if elsewhere else None}
    places |= {"cu_seqlens_q": offsets(place, queries), "max_seqlen_q": 6} if ragged_q else {}

    def turned(x, start, step):
        return (
            torch.stack([loops.turn(y, cos, sin, start + step * at, True) for at, y in enumerate(x)]) if len(x) else x
        )

    for _ in range(3):
        caches, table = randn(place, 2, 12, 4, 1, 16), torch.randperm(12).view(4, 3).to(place[0])
        want, q, (k, v) = caches.clone(), randn(place, sum(queries), 2, 16), randn(place, 2, sum(new) + 2, 1, 16)
        given = q if ragged_q else q.view(4, 2, 2, 16)
        out = FA3.flash_attn_with_kvcache(given, *caches, k, v, page_table=table, causal=causal, **places).view_as(q)
        for at, (rows_of_q, got) in enumerate(zip(q.split(queries), out.split(queries), strict=True)):
            pages, own = table[rows[at]], slice(1 + sum(new[:at]), 1 + sum(new[: at + 1]))
            held = want[:, pages].flatten(1, 2)
            held[:, before[at] : before[at] + new[at]] = torch.stack([turned(k[own], starts[at], 1), v[own]])
            want[:, pages] = held.unflatten(1, (3, 4))
            exact = plain(
                turned(rows_of_q, starts[at], causal).float(), *held[:, : before[at] + new[at]].float(), causal
            )
            torch.testing.assert_close(got.float(), exact[0], rtol=0, atol=0.03)
        torch.testing.assert_close(caches, want, rtol=torch.finfo(place[1]).eps, atol=1e-3)
        like_a_gpu()


@routes()
def test_with_no_key_at_all_the_sinks_are_the_log_sum_exp(place):
    q, k, sinks = randn(place, 1, 3, 2, 16), randn(place, 1, 0, 2, 16), randn(place, 2).float()
    out, lse = FA3.flash_attn_func(q, k, k, sinks=sinks, return_attn_probs=True)
    assert not out.any() and torch.equal(lse, sinks[None, :, None].expand(1, 2, 3))


def test_the_product_with_v_alone():
    qv, v = torch.randn(2, 1, 3, 2, 16)
    want = FA3.flash_attn_func(qv, v, v, 0.5)
    torch.testing.assert_close(FA3.flash_attn_func(v, v, v, 0.5, qv=qv, only_qv=True), want)
    with pytest.raises(ValueError, match="only_qv must be False where k and v are appended"):
        FA3.flash_attn_with_kvcache(v, v, v, v, v, qv, cache_seqlens=0, only_qv=True)


def test_rows_of_a_page_table_beyond_the_batch_are_not_read():
    q, (k, v), table = torch.randn(1, 1, 2, 16), torch.randn(2, 2, 4, 2, 16), torch.tensor([[0], [1]])
    got = FA3.flash_attn_with_kvcache(q, k, v, cache_seqlens=4, cache_batch_idx=torch.tensor([1, 0]), page_table=table)
    torch.testing.assert_close(got, FA3.flash_attn_func(q, k[1:], v[1:]))


def test_combine():
    q, (k, v) = torch.randn(2, 3, 2, 8), torch.randn(2, 2, 6, 2, 8)
    parts = [FA3.flash_attn_func(q, *x, return_attn_probs=True) for x in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    (outs, lses), (out, lse) = stacked(parts), FA3.flash_attn_func(q, k, v, return_attn_probs=True)
    torch.testing.assert_close(FA3.flash_attn_combine(outs, lses.mT, out_dtype=torch.half), (out.half(), lse.mT))


def test_whole_graphs():
    place = loops.ON_CPU
    ends, used, table = offsets(place, [2, 3]), ints(place, [1, 3]), ints(place, [[1], [0]])

    def step(q, k, caches, sinks):
        more = {"cu_seqlens_q": ends, "cu_seqlens_k_new": ends, "page_table": table, "cache_seqlens": used}
        cached = FA3.flash_attn_with_kvcache(q, *caches, k, k, causal=True, sinks=sinks, **more)
        return FA3.flash_attn_varlen_func(cached, k, k, ends, ends, 3, 3, used, used, attention_chunk=2, out=q.clone())

    args = *randn(place, 2, 5, 2, 16), randn(place, 2, 2, 8, 2, 16), randn(place, 2)
    copies = [x.clone() for x in args]
    assert torch.equal(torch.compile(step, backend="aot_eager", fullgraph=True)(*copies), step(*args))
    assert torch.equal(copies[2], args[2])


X, ENDS, TWO = torch.zeros(4, 2, 16), torch.tensor([0, 1, 4]), torch.tensor([1, 2])
PAGES = {"k": X.view(2, 2, 2, 16), "v": X.view(2, 2, 2, 16), "cu_seqlens_k": None, "page_table": TWO[:, None] - 1}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"seqused_q": TWO + 1}, ValueError, r"seqused_q\[0\] must be from 0 to 1"),
        ({"seqused_k": -TWO}, ValueError, r"seqused_k\[0\] must be from 0 to 1"),
        ({"seqused_k": ENDS}, ValueError, r"seqused_k must have shape \[2\]"),
        (PAGES | {"seqused_k": TWO + 1}, ValueError, r"seqused_k\[1\] must be from 0 to 2"),
        (PAGES | {"seqused_k": TWO, "page_table": TWO[:, None]}, ValueError, r"page_table\[1, 0\] must be from 0 to 1"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a tensor"),
        ({"out": X[:3]}, ValueError, r"out must have shape \[4, 2, 16\]"),
        ({"s_aux": torch.zeros(3)}, ValueError, r"sinks \(s_aux\) must have shape \[2\]"),
        ({"s_aux": torch.zeros(2), "sinks": torch.zeros(2)}, TypeError, "sinks is given under two"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk must be an int from 0 up"),
        ({"cp_world_size": 2, "causal": True}, ValueError, "cp_world_size must be 1 in a causal call, unless"),
        ({"only_qv": True}, ValueError, "qv must be given with only_qv"),
        ({"mask_mod": print}, NotImplementedError, "mask_mod is FlashAttention-4's"),
        ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        ({"q": X.to(torch.float8_e5m2)}, TypeError, "q must have dtype float16"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        FA3.flash_attn_varlen_func(**{"q": X, "k": X, "v": X, "cu_seqlens_q": ENDS, "cu_seqlens_k": ENDS} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_k_new": torch.tensor([0, 3, 2])}, "cu_seqlens_k_new"),
        ({"cache_seqlens": TWO}, "cache_seqlens"),
        ({"rotary_seqlens": TWO}, "rotary_seqlens|rotary_cos"),
    ],
)
@pytest.mark.parametrize("by", ["the host", "the kernel"])
def test_a_bad_index_of_new_keys(change, message, by, like_a_gpu):
    if by == "the kernel":
        if GPU:
            pytest.skip("a failed assertion would end the process's use of the GPU")
        like_a_gpu()
    cache, cos = torch.ones(2, 4, 2, 16), torch.ones(4, 2)
    given = {"cache_seqlens": TWO - 1, "cu_seqlens_q": ENDS, "cu_seqlens_k_new": ENDS, "causal": True} | change
    with pytest.raises(ValueError if by == "the host" else Exception, match=message):
        FA3.flash_attn_with_kvcache(X, cache, cache.clone(), X, X, None, cos, cos, **given)
    assert by == "the kernel" or cache.all()
