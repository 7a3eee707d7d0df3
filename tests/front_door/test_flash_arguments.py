"""Arguments that flash-attn takes, beyond those that its signatures show."""

import numpy as np
import pytest
import torch

from attnfuse import functional as F
from tests.front_door import loops
from tests.front_door.loops import HALF, ON_CPU, assert_accurate, ints, randn, routes
from tests.support import needs_gpu


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"window_size": torch.tensor([3, 2])}, {"window_size": (3, 2)}),
        ({"window_size": (torch.tensor(3), 0)}, {"window_size": (3, 0)}),
        ({"window_size": np.array([-1, 1])}, {"window_size": (-1, 1)}),
        ({"softmax_scale": torch.tensor(0.5)}, {"softmax_scale": 0.5}),
        ({"softmax_scale": torch.nn.Parameter(torch.tensor([0.5]))}, {"softmax_scale": 0.5}),
        ({"softcap": torch.tensor(2.0)}, {"softcap": 2.0}),
        ({"softcap": -1.0}, {}),
    ],
)
def test_a_tensor_stands_for_its_numbers(given, same):
    q, k, v = randn(ON_CPU, 3, 1, 16, 2, 16)
    for fn in (F.flash_attn_func, F.flash_attn_with_kvcache):
        assert torch.equal(fn(q, k, v, **given), fn(q, k, v, **same))


@pytest.mark.parametrize("given", [{"softmax_scale": torch.ones(2)}, {"window_size": torch.tensor([1.5, 2.0])}])
def test_other_tensors_are_refused(given):
    with pytest.raises(TypeError, match=next(iter(given))):
        F.flash_attn_func(*randn(ON_CPU, 3, 1, 4, 1, 8), **given)


def test_a_repeated_call_reads_its_tensors_again():
    args, window, scale = randn(HALF, 3, 1, 8, 1, 16), torch.tensor([0, 0]), torch.tensor(0.0, device=HALF[0])
    for step in range(1, 4):
        window[0], scale[...] = step, 1 / step
        want = F.flash_attn_func(*args, window_size=(step, 0))
        assert torch.equal(F.flash_attn_func(*args, window_size=window), want)
        want = F.flash_attn_func(*args, softmax_scale=1 / step)
        torch.testing.assert_close(F.flash_attn_func(*args, softmax_scale=scale), want, atol=2e-3, rtol=2e-3)


@routes()
def test_a_compiled_call_takes_its_scale_as_data(place):
    args, scale = randn(place, 3, 1, 8, 2, 16).unbind(), torch.tensor(0.5, device=place[0])
    compiled = torch.compile(F.flash_attn_func, backend="aot_eager", fullgraph=True)
    for number in (0.5, -0.25):
        assert_accurate(
            lambda *x, number=number: compiled(*x, softmax_scale=scale.fill_(number), causal=True, softcap=3.0),
            lambda *x, number=number: loops.one(*(part[0] for part in x), number, True, softcap=3.0)[0][None],
            *args,
        )


def test_a_compiled_call_reads_its_window():
    args, compiled = randn(ON_CPU, 3, 1, 8, 2, 16), torch.compile(F.flash_attn_func, backend="aot_eager")
    for window in ((3, 0), (1, 2)):
        want = F.flash_attn_func(*args, window_size=window)
        assert torch.equal(compiled(*args, window_size=torch.tensor(window)), want)


@needs_gpu
def test_a_cuda_graph_follows_its_scale():
    args, scale = randn(HALF, 3, 2, 256, 2, 64), torch.tensor(0.5, device="cuda")
    F.flash_attn_with_kvcache(*args, softmax_scale=scale)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = F.flash_attn_with_kvcache(*args, softmax_scale=scale)
    scale.fill_(0.1)
    graph.replay()
    torch.testing.assert_close(out, F.flash_attn_func(*args, softmax_scale=0.1), atol=2e-3, rtol=2e-3)


@routes()
def test_rows_beyond_the_batch_are_ignored(place):
    (q, k, v), caches = randn(place, 3, 2, 1, 1, 16), randn(place, 2, 3, 4, 1, 16)
    found, after = [], [caches.clone(), caches.clone()]
    for cache, rows in zip(after, ([2, 0], [2, 0, 1, -1]), strict=True):
        found.append(F.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=2, cache_batch_idx=ints(place, rows)))
    assert torch.equal(*found) and torch.equal(*after)


@routes()
@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_call_has_gradients(place, compiled):
    q, pages, table = randn(place, 4, 2, 16), randn(place, 1, 16, 2, 16), ints(place, [[0]])
    args = ints(place, [0, 4]), ints(place, [0, 9]), 4, 9
    fn = torch.compile(F.flash_attn_varlen_func, backend="aot_eager", fullgraph=True, disable=not compiled)
    assert_accurate(
        lambda q, pages: fn(q, pages, pages, *args, block_table=table).add_(1),
        lambda q, pages: loops.one(q, pages[0, :9], pages[0, :9])[0] + 1,
        q,
        pages,
    )
