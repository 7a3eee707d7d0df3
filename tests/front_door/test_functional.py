"""The dense functions, `merge_attention_states`, and what all the functions refuse."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from attnfuse import functional as F
from tests.front_door import loops
from tests.front_door.loops import HALF, assert_accurate, cases, ints, randn, routes
from tests.support import DEVICE, GPU, needs_gpu

LARGE = [((3, 1023, 1025, 8, 2, 128), {"causal": True}), ((2, 257, 2047, 6, 6, 80), {"window_size": (300, 7)})]


@pytest.mark.parametrize(
    ("place", "shape", "options"),
    cases(
        ((1, 113, 203, 2, 1, 16), {"causal": True}),
        ((2, 1, 2, 2, 2, 8), {}),
        ((1, 65, 63, 2, 1, 24), {"causal": True, "softmax_scale": 0.4}),
        ((1, 63, 129, 1, 1, 16), {"window_size": (20, 3), "softcap": 2.0}),
        ((2, 17, 33, 4, 2, 16), {"window_size": (5, -1), "alibi_slopes": (2, 4), "deterministic": True}),
        ((2, 9, 9, 2, 1, 7), {"causal": True, "window_size": (4, 4), "alibi_slopes": (2,), "softcap": 3.0}),
        *(LARGE if GPU else []),
    ),
)
def test_dense(place, shape, options):
    b, nq, nk, h, hk, d = shape
    ours = {**options, **{name: torch.rand(options[name]).to(place[0]) for name in {"alibi_slopes"} & set(options)}}
    theirs = {name: value for name, value in ours.items() if name != "deterministic"}
    args = randn(place, b, nq, h, d), randn(place, b, nk, hk, d), randn(place, b, nk, hk, d)
    (out,), _ = assert_accurate(
        lambda *x: F.flash_attn_func(*x, **ours), lambda *x: loops.dense(*x, **theirs)[0], *args
    )
    assert out.is_contiguous()


@routes()
def test_the_log_sum_exp_has_a_gradient(place):
    def ours(*args):
        out, lse, weights = F.flash_attn_func(*args, causal=True, return_attn_probs=True)
        assert lse.dtype == torch.float32 and weights.numel() == 0
        return out, lse

    args = randn(place, 2, 11, 2, 16), randn(place, 2, 7, 1, 16), randn(place, 2, 7, 1, 24)
    assert_accurate(ours, lambda *x: loops.dense(*x, causal=True), *args)


@pytest.mark.parametrize(("dtype", "dv"), [(torch.float32, 16), (torch.float32, 24), (torch.float64, 8)])
def test_the_cpu_route_is_fused_where_it_can_be(monkeypatch, dtype, dv):
    loops.without_kernels(monkeypatch)
    args = [randn(("cpu", dtype), 2, *shape) for shape in ((40, 4, 16), (33, 2, 16), (33, 2, dv))]
    for options, fused in (({"causal": True}, True), ({"window_size": (3, 1)}, True), ({"softcap": 1.0}, False)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            F.flash_attn_func(*args, **options)
        assert any("flash_attention_for_cpu" in event.name for event in profile.events()) == fused
        assert_accurate(
            lambda *x, o=options: F.flash_attn_func(*x, **o), lambda *x, o=options: loops.dense(*x, **o)[0], *args
        )


@routes()
@pytest.mark.parametrize("dense", [True, False])
def test_packed(place, dense):
    qkv, q, kv = randn(place, 2, 19, 3, 2, 32), randn(place, 1, 5, 4, 32), randn(place, 1, 19, 2, 2, 32)
    narrow = (lambda x: x[..., :16].contiguous()) if dense else (lambda x: x[..., ::2])
    assert_accurate(
        lambda x: F.flash_attn_qkvpacked_func(narrow(x), causal=True),
        lambda x: loops.dense(*narrow(x).unbind(2), causal=True)[0],
        qkv,
    )
    assert_accurate(
        lambda q, kv: F.flash_attn_kvpacked_func(narrow(q), narrow(kv)),
        lambda q, kv: loops.dense(narrow(q), *narrow(kv).unbind(2))[0],
        q,
        kv,
    )


@routes()
def test_one_token(place):
    qkv = randn(place, 2, 1, 3, 2, 8)
    assert_accurate(F.flash_attn_qkvpacked_func, lambda x: loops.dense(*x.unbind(2))[0], qkv)


def test_a_packed_head_of_one_channel_may_have_any_stride():
    qkv = randn(HALF, 1, 2, 5, 3, 2).movedim(0, -1)
    assert qkv.is_contiguous() and qkv.stride(-1) > 1
    assert_accurate(F.flash_attn_qkvpacked_func, lambda x: loops.dense(*x.unbind(2))[0], qkv)


def test_a_packed_gradient_is_written_in_place():
    qkv = randn(HALF, 1, 9, 3, 2, 16).requires_grad_()
    with torch.enable_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        F.flash_attn_qkvpacked_func(qkv).sum().backward()
    names = {event.name for event in profile.events()}
    assert "attnfuse::backward" in names and not names & {"aten::cat", "aten::stack"}


@routes()
def test_dropout_is_what_the_signs_say(place):
    args = randn(place, 2, 21, 4, 16), randn(place, 2, 34, 2, 16), randn(place, 2, 34, 2, 16)

    def ours(*args):
        torch.manual_seed(3)
        return F.flash_attn_func(*args, 0.3, causal=True, return_attn_probs=True)

    signed = ours(*args)[2]
    plain, exact = (torch.stack(loops.each(*x, causal=True)[2]) for x in (args, [x.double() for x in args]))
    loops.assert_close(signed.abs(), plain, exact)
    assert abs(signed.signbit()[exact > 0].float().mean() - 0.3) < 0.03
    options = {"causal": True, "kept": ~signed.signbit(), "dropout_p": 0.3}
    assert_accurate(lambda *x: ours(*x)[0], lambda *x: loops.dense(*x, **options)[0], *args)
    assert not torch.equal(F.flash_attn_func(*args, 0.3), F.flash_attn_func(*args, 0.3))


@routes()
@pytest.mark.parametrize(("b", "nq", "nk"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_no_work(place, b, nq, nk):
    args = randn(place, b, nq, 2, 8), randn(place, b, nk, 1, 8), randn(place, b, nk, 1, 8)
    (out, lse), grads = loops.results(lambda *x: F.flash_attn_func(*x, return_attn_probs=True)[:2], args, True)
    assert out.shape == args[0].shape and lse.shape == (b, 2, nq) and (lse == -math.inf).all()
    assert not any(x.any() for x in (out, *grads))


def test_numpy_integers_are_integers():
    args = [randn(HALF, 1, n, 1, 8) for n in (2, 9, 9)]
    found = [
        F.flash_attn_with_kvcache(*args, cache_seqlens=n(7), window_size=(n(3), n(0)), num_splits=n(2))
        for n in (int, np.int64)
    ]
    assert torch.equal(*found)


def test_a_tangent_is_carried():
    q, k, v, tangent = randn(HALF, 4, 1, 3, 1, 8)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(F.flash_attn_func(q, k, forward_ad.make_dual(v.clone(), tangent))).tangent
    torch.testing.assert_close(found, F.flash_attn_func(q, k, tangent), atol=2e-3, rtol=2e-3)


def test_meta_tensors_give_shapes():
    qkv, ends = torch.empty(9, 3, 2, 8, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
    assert F.flash_attn_varlen_qkvpacked_func(qkv, ends, 5).shape == (9, 2, 8)


def test_autocast_casts_as_for_sdpa():
    q, k, v = (randn((DEVICE, torch.float32), 1, 5, 2, 16) for _ in range(3))
    with torch.autocast(DEVICE, torch.float16):
        out = F.flash_attn_func(q, k.half(), v)
        cached = F.flash_attn_with_kvcache(q.half(), k, v)
    assert torch.equal(out, F.flash_attn_func(q.half(), k.half(), v.half()))
    assert torch.equal(cached, F.flash_attn_with_kvcache(q.half().float(), k, v))


@pytest.mark.parametrize("ragged", [False, True])
def test_merged_parts_are_the_whole(ragged):
    """The first rows see no key of the far part, and the very first none at all."""
    place = (DEVICE, torch.float32)

    def merged(q, k, v):
        near, far = (loops.dense(q, k, v, window_size=(2, 0)), loops.dense(q, k[:, :-3], v[:, :-3], causal=True))
        outs = [out.masked_fill(lse.isinf().mT[..., None], math.nan) for out, lse in (near, far)]
        lses = [near[1], far[1].masked_fill(far[1].isinf(), math.inf)]
        if not ragged:
            return F.merge_attention_states(outs, lses)
        return [x[None] for x in F.merge_attention_states(torch.cat(outs), torch.cat(lses))]

    args = randn(place, 1, 12, 2, 8), randn(place, 1, 10, 2, 8), randn(place, 1, 10, 2, 8)
    assert_accurate(merged, lambda *x: loops.dense(*x, causal=True), *args)


def test_merging_refuses_parts_that_differ():
    out, lse = torch.zeros(1, 5, 2, 8), torch.zeros(1, 2, 5)
    with pytest.raises(ValueError, match=r"lses\[1\] must have shape \[1, 2, 5\], not \[1, 5, 2\]"):
        F.merge_attention_states([out, out], [lse, lse.mT])
    with pytest.raises(ValueError, match="not 2 and 1"):
        F.merge_attention_states([out, out], [lse])


def test_signatures():
    tail = (
        "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
        "deterministic=False return_attn_probs=False"
    )
    cu = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    for name, expected in {
        "func": f"q k v {tail} **more",
        "qkvpacked_func": f"qkv {tail} **more",
        "kvpacked_func": f"q kv {tail} **more",
        "varlen_func": f"q k v {cu.replace(' ', '=None ')}=None {tail} block_table=None **more",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {tail} **more",
        "varlen_kvpacked_func": f"q kv {cu} {tail} **more",
        "with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
        "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False "
        "q_descale=None k_descale=None v_descale=None",
    }.items():
        found = inspect.signature(getattr(F, f"flash_attn_{name}")).parameters.values()
        assert [str(p.replace(annotation=p.empty)).replace(" ", "") for p in found] == expected.split()


@needs_gpu
def test_importing_loads_no_kernel():
    code = (
        "import sys, torch, attnfuse; attnfuse.functional.flash_attn_func, attnfuse.paddle.flash_attn_qkvpacked\n"
        "assert not torch.cuda.is_initialized() and not [m for m in sys.modules if m.startswith('attnfuse.kernels')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def zeros(*shape, dtype=torch.float16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(3, 4, 8)}, r"q must have shape \[batch, tokens, heads, head size\], not \[3, 4, 8\]"),
        ({"q": zeros(2, 3, 4, 8, dtype=torch.int32)}, "q must have dtype float16.*not torch.int32"),
        ({"k": None}, "k must be a tensor, not NoneType"),
        (
            {"k": zeros(2, 5, 2, 8, dtype=torch.float32)},
            "k must have dtype torch.float16 or .*float8_e5m2, not torch.float32",
        ),
        ({"v": zeros(2, 5, 2, 8, device="meta")}, "v must be on the queries' device.*not meta"),
        ({"k": zeros(2, 5, 3, 8)}, "k must have a number of heads that divides the 4 of q, not 3"),
        ({"k": zeros(2, 5, 2, 16)}, "k must have the head size of q, 8, not 16"),
        ({"v": zeros(2, 4, 2, 8)}, r"v must have shape \[2, 5, 2, 8\], not \[2, 4, 2, 8\]"),
        ({"v": zeros(2, 5, 2, 513)}, "v must have a head size from 1 to 512, not 513"),
        ({"q": zeros(1, 3, 4, 8)}, "k must have the batch size of q, 1, not 2"),
        ({"alibi_slopes": zeros(2, dtype=torch.float32)}, r"alibi_slopes must have shape \[4\], not \[2\]"),
        ({"alibi_slopes": zeros(4)}, "alibi_slopes must have dtype torch.float32"),
        ({"dropout_p": 1.0}, "dropout_p must be at least 0 and below 1, not 1.0"),
        ({"softcap": math.inf}, "softcap must be finite"),
        ({"softmax_scale": math.nan}, "softmax_scale must be finite, not nan"),
        ({"window_size": 4}, "window_size must be two ints"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        F.flash_attn_func(**{"q": zeros(2, 3, 4, 8), "k": zeros(2, 5, 2, 8), "v": zeros(2, 5, 2, 8), **change})


def test_bad_packing():
    with pytest.raises(ValueError, match=r"qkv must have shape \[1, 5, 3, 2, 8\], not \[1, 5, 2, 2, 8\]"):
        F.flash_attn_qkvpacked_func(zeros(1, 5, 2, 2, 8))
    with pytest.raises(ValueError, match=r"kv must have shape \[batch, tokens, 2, heads, head size\]"):
        F.flash_attn_kvpacked_func(zeros(1, 5, 2, 8), zeros(1, 5, 2, 8))


@needs_gpu
def test_a_cuda_graph_follows_new_lengths():
    q, k, v = (randn(HALF, 2, 1, 2, 64) for _ in range(3))
    caches, lengths, ends = randn(HALF, 2, 2, 700, 2, 64), ints(HALF, [5, 600]), ints(HALF, [0, 100, 300])
    tokens, (cos, sin), longest = randn(HALF, 300, 3, 2, 64), loops.angles(HALF, 700, 32), ints(HALF, 300)

    def step(caches):
        decoded = F.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths)
        return decoded, F.flash_attn_varlen_qkvpacked_func(tokens, ends, longest, causal=True)

    step(caches)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(caches)
    lengths.add_(77)
    ends[1] = 250
    copy = caches.clone()
    graph.replay()
    assert all(map(torch.equal, (*replayed, caches), (*step(copy), copy)))
