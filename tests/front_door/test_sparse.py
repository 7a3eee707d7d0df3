"""FlashMLA's sparse call, against a gather in PyTorch."""

import math

import pytest
import torch

from attnfuse.functional import flash_mla_sparse_fwd
from attnfuse.kernels import prepare_picked
from tests.front_door.test_fp8 import latent, route  # noqa: F401
from tests.kernels import steer
from tests.support import DEVICE, DTYPES, gradients, needs_gpu


def gathered(q, kv, indices, scale, d_v, sink=None, lengths=None):
    indices = indices[:, 0].long()
    hidden = (indices < 0) | (indices >= len(kv))
    if lengths is not None:
        hidden |= torch.arange(indices.shape[1], device=q.device) >= lengths[:, None]
    keys = kv[indices.masked_fill(hidden, 0), 0]
    logits = (q @ keys.mT * scale).masked_fill(hidden[:, None], -math.inf)
    column = q.new_full((q.shape[1],), -1e4) if sink is None else sink.to(q.dtype)
    weights = torch.cat([logits, column[:, None].expand(len(q), -1, 1)], -1).softmax(-1)[..., :-1]
    lse = (
        logits.masked_fill(hidden.all(-1)[:, None, None], 0)
        .logsumexp(-1)
        .masked_fill(hidden.all(-1)[:, None], math.inf)
    )
    return weights @ keys[..., :d_v], logits.amax(-1), lse


def arguments(dtype, queries=4, heads=3, keys=50, picks=40, channels=48):
    """Some picks are repeated and some are none. The first query has no other."""
    indices = torch.randint(-5, keys + 5, (queries, 1, picks), dtype=torch.int32)
    indices[0] = -1
    return [
        x.to(DEVICE)
        for x in (torch.randn(queries, heads, channels).to(dtype), torch.randn(keys, 1, channels).to(dtype), indices)
    ]


def assert_as_accurate(ours, theirs, args):
    got, eager = gradients(ours, args), gradients(theirs, args)
    exact = gradients(theirs, [x.double() if x.is_floating_point() else x for x in args])
    for x, y, true in zip(got, eager, exact, strict=True):
        assert x.dtype == y.dtype and (x - true).abs().max() <= 3 * (y - true).abs().max() + 1e-5 * true.abs().max()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("d_v", [32, 48])
@pytest.mark.crossed
def test_values_and_gradients(route, dtype, d_v):  # noqa: F811
    q, kv, indices = arguments(dtype)
    lengths, sink = torch.tensor([40, 40, 7, 33], device=DEVICE), torch.randn(3, device=DEVICE)

    def of(fn):
        def both(q, kv, sink):
            out, _, lse = fn(q, kv, indices, 0.2, d_v, sink, lengths)
            return out + lse[1:].mean().to(out.dtype)

        return both

    assert_as_accurate(of(flash_mla_sparse_fwd), of(gathered), (q, kv, sink))
    got, want = flash_mla_sparse_fwd(q, kv, indices, 0.2, d_v), gathered(q.float(), kv.float(), indices, 0.2, d_v)
    torch.testing.assert_close(got[1:], want[1:], atol=1e-4, rtol=1e-4)
    assert not got[0][0].any()


@pytest.mark.parametrize("d_v", [256, pytest.param(288, marks=pytest.mark.repeat)])
def test_many_wide_heads_take_three_passes_in_chunks(route, monkeypatch, d_v):  # noqa: F811
    monkeypatch.setattr(prepare_picked, "_WRITTEN", 2 * 70 * 256)
    q, kv, indices = arguments(DTYPES[-1], 3, 70, 200, 150, 288)
    plans = steer.plans(monkeypatch.setattr)
    ours, theirs = (lambda *x, fn=fn: fn(*x, indices, 0.06, d_v)[0] for fn in (flash_mla_sparse_fwd, gathered))
    assert_as_accurate(ours, theirs, (q, kv))
    assert not plans or "dq" in plans[-1]


@pytest.mark.parametrize(("heads", "channels", "d_v"), [(3, 48, 32), (40, 288, 256)])
def test_large_logits_and_a_compiled_call(route, heads, channels, d_v):  # noqa: F811
    q, kv, _ = arguments(DTYPES[-1], 2, heads, channels=channels)
    indices = torch.rand(2, 1, 50, device=DEVICE).argsort()[..., :40] - 5  # no key ties with itself
    compiled = torch.compile(flash_mla_sparse_fwd, backend="aot_eager", fullgraph=True)
    got, want = (
        gradients(lambda *x, fn=fn: fn(*x, indices, 1e3, d_v)[0], (q.to(t), kv.to(t)))
        for fn, t in ((compiled, q.dtype), (gathered, torch.float64))
    )
    torch.testing.assert_close(got[0].double(), want[0], atol=0.02, rtol=0)
    torch.testing.assert_close(got[2].double(), want[2], atol=0.1, rtol=0.02)


def test_deterministic_algorithms_give_the_same_gradients():
    q, kv, indices = arguments(torch.float32)
    want = gradients(run := lambda *x: flash_mla_sparse_fwd(*x, indices, 0.2, 32)[0], (q, kv))
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(gradients(run, (q, kv)), want, atol=1e-5, rtol=1e-5)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_latent_in_8_bits(route):  # noqa: F811
    (q, _, indices), (held, wide) = arguments(torch.bfloat16, channels=272), (x[:, 0] for x in latent(50, 1))
    got, want = flash_mla_sparse_fwd(q, held, indices, 0.05, 256), gathered(q.float(), wide.float(), indices, 0.05, 256)
    torch.testing.assert_close(got[0].float(), want[0], atol=0.02, rtol=0)


@needs_gpu
def test_deepseeks_sizes():
    q, kv, indices = arguments(torch.bfloat16, 70, 128, 3000, 2048, 576)
    assert_as_accurate(
        *(lambda *x, fn=fn: fn(*x, indices, 0.07, 512)[0] for fn in (flash_mla_sparse_fwd, gathered)), (q, kv)
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kv": torch.zeros(9, 2, 48)}, r"kv must have shape \[9, 1, 48\]"),
        ({"kv": torch.zeros(9, 1, 40)}, "kv must have the head size of q, 48"),
        ({"indices": torch.zeros(3, 1, 5, dtype=torch.int32)}, r"indices must have shape \[4, 1, 5\]"),
        ({"indices": torch.zeros(4, 1, 5)}, "indices must have dtype torch.int32 or torch.int64"),
        ({"d_v": 512}, "d_v must be the size of the latent"),
        ({"attn_sink": torch.zeros(2)}, r"attn_sink must have shape \[3\]"),
        ({"topk_length": torch.zeros(2, dtype=torch.int32)}, r"topk_length must have shape \[4\]"),
    ],
)
def test_bad_arguments(change, words):
    q, kv, indices = (x.cpu() for x in arguments(torch.float32))
    with pytest.raises((ValueError, TypeError), match=words):
        flash_mla_sparse_fwd(**{"q": q, "kv": kv, "indices": indices, "sm_scale": 1.0, "d_v": 32, **change})
