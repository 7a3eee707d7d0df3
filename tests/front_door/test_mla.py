"""The functions for latent attention."""

import inspect
import math

import pytest
import torch

import attnfuse
from attnfuse import functional as F
from tests.front_door import loops
from tests.front_door.loops import HALF, ON_CPU, assert_accurate, cases, ints, offsets, randn, routes
from tests.support import DEVICE, GPU, needs_gpu


def joined(k, rope):
    """Every head's whole key."""
    return torch.cat([k, rope.unsqueeze(-2).expand(*k.shape[:-1], -1)], -1)


def operands(place, queries, keys, heads, kv_heads, nope, rope, dv):
    """q, k, v and the rope key. `queries` and `keys` are their leading dimensions."""
    shapes = (*queries, heads, nope + rope), (*keys, kv_heads, nope), (*keys, kv_heads, dv), (*keys, rope)
    return [randn(place, *shape) for shape in shapes]


def with_strangers(x):
    """Two tokens of NaN lie before the sequences, and one after."""
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (2, 1), value=math.nan)


# ---------------------------------------------------------------- prefill

LARGE = [((2, 1023, 1025), (16, 16, 128, 64, 128), {"causal": True}), ((1, 113, 203), (128, 128, 128, 64, 128), {})]


@pytest.mark.parametrize(
    ("place", "lengths", "heads", "options"),
    cases(
        ((1, 17, 33), (2, 2, 128, 64, 128), {"causal": True}),
        ((2, 9, 5), (4, 2, 20, 6, 40), {"causal": True, "softmax_scale": 0.4}),
        ((1, 65, 67), (1, 1, 16, 8, 8), {}),
        ((1, 1, 3), (2, 2, 16, 0, 8), {}),
        *(LARGE if GPU else []),
    ),
)
def test_prefill(place, lengths, heads, options):
    args = operands(place, lengths[:2], lengths[::2], *heads)

    def ours(q, k, v, rope):
        return F.mla_attention(q, k, v, **options, k_rope=rope, return_softmax_lse=True)

    def loop(q, k, v, rope):
        return loops.dense(q, joined(k, rope), v, **options)

    assert_accurate(ours, loop, *args)
    if place == ON_CPU:  # without the log-sum-exp it takes SDPA
        assert_accurate(lambda *x: F.mla_attention(*x[:3], **options, k_rope=x[3]), lambda *x: loop(*x)[0], *args)


@routes()
def test_the_rope_key_alone_may_need_a_gradient(place):
    q, k, v, rope = operands(place, (1, 5), (1, 7), 2, 2, 16, 8, 16)
    assert_accurate(
        lambda rope: F.mla_attention(q, k, v, k_rope=rope[:, :, None]),
        lambda rope: loops.dense(q.to(rope), joined(k.to(rope), rope), v.to(rope))[0],
        rope,
    )


def test_the_kernels_get_the_rope_key_as_it_is():
    q, k, v, rope = operands(HALF, (1, 5), (1, 7), 2, 2, 16, 8, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        F.mla_attention(q, k, v, k_rope=rope)
    names = {event.name for event in profile.events()}
    assert "attnfuse::mla" in names and not names & {"aten::cat", "aten::clone"}


LARGE = [([700, 0, 1, 129, 1025], [700, 5, 2000, 127, 1025], (16, 16, 128, 64, 128), True, True)]


@pytest.mark.parametrize(
    ("place", "queries", "keys", "heads", "causal", "shared"),
    cases(
        ([0, 65, 1, 4], [3, 70, 1, 2], (2, 2, 16, 8, 24), True, True),
        ([5, 2], [9, 0], (1, 1, 128, 64, 128), False, False),
        *(LARGE if GPU else []),
    ),
)
def test_varlen(place, queries, keys, heads, causal, shared):
    args = map(with_strangers, operands(place, [sum(queries)], [sum(keys)], *heads))
    ends = offsets(place, queries, 2), offsets(place, keys, 2)

    def ours(q, k, v, rope):
        k, rope = (k, rope) if shared else (joined(k, rope), None)
        sequences = *ends, max(queries), max(keys)
        return F.mla_varlen_attention(q, k, v, *sequences, None, causal, k_rope=rope, return_softmax_lse=True)

    with F.check_indices():
        assert_accurate(ours, lambda q, k, v, rope: loops.ragged(q, joined(k, rope), v, *ends, causal=causal), *args)


# ---------------------------------------------------------------- decoding


def assert_decodes(found, q, held, latent, **options):
    """`held` is what each sequence has in the cache."""
    plain, exact = (
        loops.each(x, [k.to(x) for k in held], [k[..., :latent].to(x) for k in held], **options)
        for x in (q, q.double())
    )
    for ours, *theirs in zip(found, plain, exact, strict=False):
        loops.assert_close(ours, *map(torch.stack, theirs))


LARGE = [
    (64, [4000, 1, 0, 777], (1, 128, 512, 64), False, {"softmax_scale": 192**-0.5}),
    (16, [1025, 300], (3, 16, 512, 64), True, {"causal": True}),
    (None, [2047, 513], (2, 40, 512, 128), False, {"causal": True}),
]


@pytest.mark.parametrize(
    ("place", "page_size", "lengths", "shape", "apart", "options"),
    cases(
        (16, [70, 0, 1], (1, 3, 512, 64), False, {"softmax_scale": 192**-0.5, "num_splits": 2}),
        (None, [203, 2], (3, 5, 40, 6), False, {"causal": True, "num_splits": 3}),
        (32, [33], (1, 128, 32, 16), True, {}),
        (None, [65, 63], (2, 1, 24, 128), True, {"causal": True, "num_splits": 1}),
        (16, [17], (1, 2, 192, 0), False, {}),
        *(LARGE if GPU else []),
    ),
)
def test_decode(place, page_size, lengths, shape, apart, options):
    (n, heads, latent, rope), table = shape, None
    q, held = randn(place, len(lengths), n, heads, latent + rope), [randn(place, n, 1, latent + rope) for n in lengths]
    if page_size:
        width = max(lengths) // page_size + 2
        cache, _, table = loops.paged(place, [(k, k) for k in held], page_size, width, 1, latent + rope)
    else:
        cache = torch.stack(
            [torch.cat([k, k.new_full((max(lengths) + 9 - len(k), *k.shape[1:]), math.nan)]) for k in held]
        )
        cache = cache[:, :, 0]
    given = {"k_cache": cache, "head_dim_v": latent}
    if apart:
        given = {"k_cache": cache[..., :latent].contiguous(), "rope_cache": cache[..., latent:].contiguous()}
    with F.check_indices():
        found = F.mla_decode(
            q, block_table=table, cache_seqlens=ints(place, lengths), **given, **options, return_softmax_lse=True
        )
    assert_decodes(found, q, held, latent, **{name: x for name, x in options.items() if name != "num_splits"})


@routes()
@pytest.mark.parametrize(("length", "kv_heads"), [(None, 1), (9, 2)])
def test_one_length_for_all(place, length, kv_heads):
    q, cache = randn(place, 2, 1, 4, 24), randn(place, 2, 20, kv_heads, 24)
    with torch.enable_grad():
        out = F.mla_decode(q.requires_grad_(), cache.requires_grad_(), None, length, 16)
    assert not out.requires_grad and out.is_contiguous()
    assert_decodes([out], q, cache[:, :length], 16)


@routes([HALF])
@pytest.mark.parametrize(
    ("lengths", "table", "message"),
    [
        ([5, 2**31 - 1], [[0], [1]], r"cache_seqlens\[1\] must be from 0 to 16"),
        ([5, 3], [[0], [-9]], r"block_table\[1, 0\] must be from 0 to 1"),
        ([5, 3], [[0], [2**30]], r"block_table\[1, 0\] must be from 0 to 1"),
    ],
)
def test_bad_indices_stay_inside(monkeypatch, place, lengths, table, message):
    """NaN surrounds the caches, so a stray read would show."""
    q, (cache, rope) = randn(place, 2, 1, 2, 24), (loops.guarded(randn(place, 2, 16, 1, n))[0] for n in (16, 8))
    args = q, cache, ints(place, table), ints(place, lengths)
    with F.check_indices(), pytest.raises(ValueError, match=message):
        F.mla_decode(*args, rope_cache=rope)
    loops.unchecked(monkeypatch)
    out = F.mla_decode(*args, rope_cache=rope)
    assert out.isfinite().all()
    assert_decodes([out[:1]], q[:1], torch.cat([cache, rope], -1)[:1, :5], 16)


@needs_gpu
def test_a_cuda_graph_follows_new_lengths():
    q, cache, lengths = randn(HALF, 2, 1, 16, 576), randn(HALF, 2, 700, 576), ints(HALF, [5, 600])
    F.mla_decode(q, cache, None, lengths, 512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = F.mla_decode(q, cache, None, lengths, 512)
    lengths.add_(77)
    graph.replay()
    assert_decodes([out], q, [cache[0, :82, None], cache[1, :677, None]], 512)


# ---------------------------------------------------------------- the backward alone


def assert_pulls(backward, loop, q, k, v):
    """The output and lse are the loop's in fp64. The output holds NaN in the rows that saw no key."""
    do = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)

    def theirs(dtype):
        with torch.enable_grad():
            leaves = [x.to(dtype, copy=True).requires_grad_() for x in (q, k, v)]
            out, lse = loop(*leaves)
            return out.detach(), lse.detach(), torch.autograd.grad(out, leaves, do.to(dtype))

    (*_, plain), (out, lse, exact) = theirs(q.dtype), theirs(torch.float64)
    out = out.masked_fill(lse.isinf().mT[..., None], math.nan).to(q.dtype)
    strided = lse.float().mT.contiguous().mT
    for at, three in enumerate(zip(backward(do, q, k, v, out, strided), plain, exact, strict=True)):
        assert three[0].dtype == q.dtype and three[0].is_contiguous()
        loops.assert_close(*three, 3, f"gradient {at}")


LARGE = [((2, 1023, 1025), (16, 16, 192, 128), True, None), ((1, 113, 203), (128, 128, 192, 128), False, None)]


@pytest.mark.parametrize(
    ("place", "lengths", "heads", "causal", "scale"),
    cases(
        ((1, 17, 33), (2, 2, 192, 128), False, None),
        ((2, 9, 5), (4, 2, 20, 24), True, 0.4),
        *(LARGE if GPU else []),
    ),
)
def test_dense_backward(place, lengths, heads, causal, scale):
    args = operands(place, lengths[:2], lengths[::2], *heads[:3], 0, heads[3])[:3]
    assert_pulls(
        lambda *x: F.mla_dense_backward(*x, causal, scale),
        lambda *x: loops.dense(*x, causal=causal, softmax_scale=scale),
        *args,
    )


LARGE = [([700, 0, 1, 129, 1025], [700, 5, 2000, 127, 1025], (16, 16, 192, 128))]


@pytest.mark.parametrize(
    ("place", "queries", "keys", "heads"),
    cases(([0, 65, 4, 2], [3, 70, 2, 0], (2, 2, 24, 16)), *(LARGE if GPU else [])),
)
def test_varlen_backward(place, queries, keys, heads):
    args = map(with_strangers, operands(place, [sum(queries)], [sum(keys)], *heads[:3], 0, heads[3])[:3])
    ends = offsets(place, queries, 2), offsets(place, keys, 2)
    assert_pulls(
        lambda *x: F.mla_varlen_backward(*x, *ends, is_causal=True),
        lambda *x: loops.ragged(*x, *ends, causal=True),
        *args,
    )


@routes()
def test_the_backward_uses_the_output_and_lse_that_it_is_given(place):
    """Given those over all the keys, it gives the gradients of a part of them, as ring attention needs."""

    def in_parts(do, q, k, v, out, lse):
        pairs = zip(k.split(8, 1), v.split(8, 1), strict=True)
        dq, dk, dv = zip(*(F.mla_dense_backward(do, q, *pair, out, lse) for pair in pairs), strict=True)
        return sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)

    assert_pulls(in_parts, loops.dense, *operands(place, (1, 9), (1, 13), 2, 2, 24, 0, 16)[:3])


def test_the_cpu_route_takes_a_few_heads_at_a_time():
    args = operands(ON_CPU, (1, 1025), (1, 1024), 5, 5, 8, 0, 4)[:3]
    assert_pulls(F.mla_dense_backward, loops.dense, *args)


@routes()
def test_the_backward_has_no_derivative(place):
    x = randn(place, 1, 3, 1, 8).requires_grad_()
    with torch.enable_grad():
        dq, _, _ = F.mla_dense_backward(x, x, x, x, x, torch.zeros(1, 1, 3, device=place[0]))
        with pytest.raises(RuntimeError, match="no second derivative"):
            dq.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_validate_inputs(compiled):
    x, lse, good = randn(HALF, 6, 1, 8), torch.zeros(1, 6, device=DEVICE), ints(HALF, [0, 2, 4, 6])

    def call(ends):
        return F.mla_varlen_backward(x, x, x, x, x, lse, good, ends, validate_inputs=True)

    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    call(good)
    for at, ends in enumerate(([1, 2, 4, 6], [0, 7, 7, 6], [0, 3, 2, 6], [0, 2, 4, 5])):
        with pytest.raises(ValueError, match=rf"cu_seqlens_kv\[{at}\] must be .*, not {ends[at]}"):
            call(ints(HALF, ends))


# ---------------------------------------------------------------- all of them


@routes()
@pytest.mark.parametrize(("b", "nq", "nk"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_no_work(place, b, nq, nk):
    q, k, v, rope = args = operands(place, (b, nq), (b, nk), 2, 2, 8, 4, 8)
    (out, lse), grads = loops.results(
        lambda *x: F.mla_attention(*x[:3], k_rope=x[3], return_softmax_lse=True), args, True
    )
    alone = F.mla_dense_backward(out + 1, q, joined(k, rope), v, out, lse)
    decoded = F.mla_decode(q, k[:, :, 0], rope_cache=rope)
    assert out.shape == decoded.shape == (b, nq, 2, 8) and (lse == -math.inf).all()
    assert not any(x.any() for x in (out, decoded, *grads, *alone))


@routes()
def test_whole_graphs_serve_all_lengths(place):
    def train(q, k, v, rope, ends, longest):
        return F.mla_varlen_attention(q, k, v, ends, ends, longest, longest, 0.3, True, k_rope=rope)

    def serve(q, k, v, cache, ends, table):
        out, lse = F.mla_attention(q, k, v, return_softmax_lse=True)
        decoded = F.mla_decode(q[0, : len(table), None], cache, table, ends[1:], 16)
        return *F.mla_dense_backward(v, q, k, v, out, lse), decoded

    backend = attnfuse.backend(then="inductor" if GPU else "aot_eager")
    trainer, server = (torch.compile(fn, backend=backend, fullgraph=True, dynamic=True) for fn in (train, serve))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ([5, 6, 0], [9, 1, 0, 4]):
            q, k, v, rope = args = operands(place, [sum(lengths)], [sum(lengths)], 2, 2, 16, 8, 32)
            rest = offsets(place, lengths), max(lengths)
            both = (loops.results(lambda *x, fn=fn, rest=rest: fn(*x, *rest), args, True) for fn in (trainer, train))
            torch.testing.assert_close(*both)
            table = ints(place, torch.randperm(2 * len(lengths)).view(-1, 2).tolist())
            args = q[None], joined(k, rope)[None], v[None], randn(place, 4 * len(lengths), 16, 24), rest[0], table
            torch.testing.assert_close(server(*args), serve(*args))


def test_signatures():
    tail = "softmax_scale=None causal=False * k_rope=None deterministic=False return_softmax_lse=False precision=None"
    for name, expected in {
        "attention": f"q k v {tail}",
        "varlen_attention": f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {tail}",
        "decode": "q k_cache block_table=None cache_seqlens=None head_dim_v=None softmax_scale=None causal=False * "
        "rope_cache=None num_splits=0 return_softmax_lse=False",
        "dense_backward": "do q k v o lse is_causal=False sm_scale=None * deterministic=False",
        "varlen_backward": "do q k v o lse cu_seqlens_q cu_seqlens_kv is_causal=False sm_scale=None * "
        "validate_inputs=False deterministic=False",
    }.items():
        found = inspect.signature(getattr(F, f"mla_{name}")).parameters.values()
        assert (
            str(inspect.Signature([p.replace(annotation=p.empty) for p in found]))[1:-1].split(", ") == expected.split()
        )


def zeros(*shape, dtype=torch.float16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


GOOD = {
    "attention": {"k": zeros(2, 5, 4, 16), "v": zeros(2, 5, 4, 8), "k_rope": zeros(2, 5, 8)},
    "decode": {"k_cache": zeros(2, 5, 24), "head_dim_v": 16},
    "dense_backward": {
        **{"do": zeros(2, 3, 4, 8), "k": zeros(2, 5, 4, 24), "v": zeros(2, 5, 4, 8), "o": zeros(2, 3, 4, 8)},
        "lse": zeros(2, 4, 3, dtype=torch.float32),
    },
}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("attention", {"k_rope": None}, "k must have the head size of q, 24, not 16"),
        ("attention", {"k": zeros(2, 5, 4, 24)}, r"q must have the channels of k and k_rope, 24 \+ 8, not 24"),
        ("attention", {"k_rope": zeros(2, 5, 4, 8)}, r"k_rope must have shape \[2, 5, 1, 8\], not \[2, 5, 4, 8\]"),
        ("attention", {"k_rope": zeros(5, 8)}, r"k_rope must have shape \[batch, tokens, \(1\), head size\]"),
        ("attention", {"k_rope": zeros(2, 5, 8, dtype=torch.float32)}, "k_rope must have dtype torch.float16"),
        ("attention", {"k_rope": zeros(2, 5, 8, device="meta")}, "k_rope must be on the queries' device"),
        ("attention", {"k_rope": zeros(2, 5, 129)}, "k_rope must have at most 128 channels, not 129"),
        ("attention", {"q": zeros(1, 3, 4, 24)}, "k must have the batch size of q, 1, not 2"),
        ("attention", {"q": zeros(2, 3, 6, 24)}, "k must have a number of heads that divides the 6 of q, not 4"),
        ("decode", {"head_dim_v": None}, "head_dim_v must be the size of the latent.*not None"),
        ("decode", {"head_dim_v": 25}, "head_dim_v must .* of the 24 channels, not 25"),
        ("decode", {"k_cache": zeros(2, 5, 16)}, "k_cache must have the head size of q, 24, not 16"),
        ("decode", {"k_cache": zeros(2, 5, 24, dtype=torch.float32)}, "k_cache must have dtype torch.float16"),
        ("decode", {"k_cache": zeros(1, 5, 24)}, "k_cache must have a row for each of the 2 sequences"),
        ("decode", {"rope_cache": zeros(2, 5, 8)}, "head_dim_v must be None or the 24 channels of k_cache"),
        ("decode", {"k_cache": zeros(2, 5, 16), "rope_cache": zeros(2, 4, 8)}, r"rope_cache must have shape \[2, 5, "),
        ("decode", {"cache_seqlens": zeros(2, dtype=torch.int16)}, "cache_seqlens must have dtype torch.int32"),
        ("decode", {"num_splits": -1}, "num_splits must be an int from 0 up, not -1"),
        ("dense_backward", {"do": zeros(2, 3, 4, 24)}, r"do must have shape \[2, 3, 4, 8\], not \[2, 3, 4, 24\]"),
        ("dense_backward", {"o": zeros(2, 3, 4, 8, dtype=torch.float32)}, "o must have dtype torch.float16"),
        ("dense_backward", {"lse": zeros(2, 4, 3)}, "lse must have dtype torch.float32, not torch.float16"),
        ("dense_backward", {"lse": zeros(2, 3, 4, dtype=torch.float32)}, r"lse must have shape \[2, 4, 3\]"),
        ("dense_backward", {"sm_scale": math.inf}, "sm_scale must be finite"),
    ],
)
def test_bad_arguments(name, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(F, f"mla_{name}")(**{"q": zeros(2, 3, 4, 24), **GOOD[name], **change})
