"""The functions in whole graphs: eager's values, and one graph for all lengths."""

import pytest
import torch

import attnfuse
from attnfuse import functional as F
from attnfuse import paddle
from tests.front_door import loops
from tests.front_door.loops import HALF, ON_CPU, ints, offsets, randn
from tests.support import GPU

TRAINER = "inductor" if GPU else "aot_eager"  # Inductor takes long over a backward in C++


@pytest.fixture(autouse=True)
def no_recompile():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def backends(kernels, on_cpu):
    return pytest.mark.parametrize(("place", "backend"), [(HALF, kernels), (ON_CPU, on_cpu)], ids=["kernels", "cpu"])


@backends(attnfuse.backend(then=TRAINER), TRAINER)
def test_training(place, backend):
    def step(qkv, other, ends, longest, scale, window):
        ragged = F.flash_attn_varlen_qkvpacked_func(qkv, ends, longest, softmax_scale=scale, window_size=window)
        q, k, v = other[None].unbind(2)
        return ragged, *F.flash_attn_func(q[:, 3:], k, v, causal=True, return_attn_probs=True)[:2]

    fast = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    for lengths in ([5, 6, 0], [9, 1, 3, 4, 2]):
        args = [randn(place, sum(lengths), 3, 2, 16) for _ in range(2)]
        rest = offsets(place, lengths), max(lengths), 0.3, (4, 0)
        ours, eager = (loops.results(lambda *x, fn=fn, rest=rest: fn(*x, *rest), args, True) for fn in (fast, step))
        torch.testing.assert_close(ours, eager)


@backends(attnfuse.backend(), "inductor")
def test_decoding(place, backend):
    def step(q, k_cache, v_cache, k, v, cos, sin, lengths, table):
        return F.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, causal=True)

    fast = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    for batch, width, length in ((3, 5, 20), (5, 7, 41)):
        caches = [randn(place, batch * width, 16, 2, 24) for _ in range(2)]
        copies, table = [x.clone() for x in caches], ints(place, torch.randperm(batch * width).view(batch, -1).tolist())
        q, k, v = (randn(place, batch, 1, heads, 24) for heads in (4, 2, 2))
        rest = k, v, *loops.angles(place, 50, 6), length, table
        assert all(map(torch.equal, (fast(q, *caches, *rest), *caches), (step(q, *copies, *rest), *copies)))


@pytest.mark.parametrize("place", [HALF, ON_CPU], ids=["kernels", "cpu"])
def test_dropout_padding_and_merging(place):
    def step(qkv, ends, slopes):
        padded, weights = paddle.flash_attn_varlen_qkvpacked(qkv, ends, ends, 6, 6, 0.3, 0.2, True, True)
        parts = [
            F.flash_attn_kvpacked_func(
                qkv[None, :, 0], kv[None, :, 1:], 0.2, alibi_slopes=slopes, return_attn_probs=True
            )
            for kv in qkv.chunk(2)
        ]
        merged, _ = F.merge_attention_states([part[0] for part in parts], [part[1] for part in parts])
        return padded, merged, weights

    def run(fn):
        torch.manual_seed(1)
        return loops.results(lambda x: fn(x, ends, slopes)[:2], [qkv], True)

    qkv, ends, slopes = randn(place, 12, 3, 1, 16), offsets(place, [4, 6]), torch.ones(1, device=place[0])
    torch.testing.assert_close(run(torch.compile(step, backend="aot_eager", fullgraph=True)), run(step))
