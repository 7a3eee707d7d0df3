"""The functions' scale, cap, window and dropout are no part of a kernel or of a graph, and indices may be int64."""

from functools import partial

import pytest
import torch

from attnfuse import functional as F
from attnfuse.kernels.launch import Launch
from tests.front_door import loops
from tests.front_door.loops import HALF, assert_accurate, ints, offsets, randn, routes
from tests.kernels import steer
from tests.support import Spy, gradients

VALUES = [(0.3, 5.0, 16), (1.0, 1.0, 1), (0.05, 30.0, 7), (0.7, 2.5, 32)]
TABLES = [20, 7], [[3, 1], [2, 0]]  # lengths and pages


def operands(place):
    return randn(place, 3, 1, 40, 2, 16).unbind()


def ours(scale, cap, left, q, k, v, dropout=0.0):
    return F.flash_attn_func(q, k, v, dropout, scale, True, (left, 0), cap)


def by_hand(scale, cap, left, *args):
    return loops.dense(*args, softmax_scale=scale, causal=True, window_size=(left, 0), softcap=cap)[0]


@pytest.mark.parametrize("capped", [False, True])
def test_new_values_compile_no_kernel(capped, monkeypatch):
    def specialised(x):
        """What Triton tells arguments apart by."""
        if isinstance(x, tuple):
            return tuple(map(specialised, x))
        return (x == 1, x % 16 == 0) if type(x) is int else type(x) if type(x) is float else x

    variants, real, counts = set(), Launch.__call__, set()
    steer.forget(monkeypatch.setattr)
    monkeypatch.setattr(Launch, "__call__", lambda x, *args: variants.add(specialised(x.fixed)) or real(x, *args))
    for at, (scale, cap, left) in enumerate(VALUES, 1):
        gradients(partial(ours, scale, cap * capped, left, dropout=at / 10), operands(HALF))
        counts.add(len(variants))
    assert len(counts) == 1 and variants


@routes()
@pytest.mark.parametrize("capped", [False, True])
def test_new_values_take_one_more_graph(place, capped):
    compiled = torch.compile(ours, backend=(spy := Spy("aot_eager")), fullgraph=True)
    for scale, cap, left in VALUES[:1] + VALUES[2:] + [(0.2, 9.0, 3)]:
        assert_accurate(*(partial(fn, scale, cap * capped, left) for fn in (compiled, by_hand)), *operands(place))
    assert len(spy.graphs) == 2


@routes()
def test_a_graph_drops_what_an_eager_call_does_at_any_rate(place):
    compiled, args = torch.compile(ours, backend=(spy := Spy("aot_eager")), fullgraph=True), operands(place)
    for rate in (0.1, 0.6, 0.25, 0.3):
        found = []
        for fn in (compiled, ours):
            torch.manual_seed(1)
            found.append(gradients(partial(fn, 0.25, 0.0, 9, dropout=rate), args))
        torch.testing.assert_close(*found)
    assert len(spy.graphs) == 2


@routes()
@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-7])
def test_a_scale_that_cannot_be_folded(place, scale):
    assert_accurate(*(partial(fn, scale, 0.0, 9) for fn in (ours, by_hand)), *operands(place))


@routes()
def test_indices_may_be_int64(place):
    q, new, (k, v) = randn(place, 2, 1, 2, 16), randn(place, 2, 1, 2, 16), randn(place, 2, 4, 16, 2, 16)

    def calls(index):
        ends, lengths, table = index(offsets(place, [5, 11])), *map(index, map(partial(ints, place), TABLES))
        pads = {"cache_leftpad": index(ints(place, [2, 0])), "cache_seqlens": lengths % 16}
        return [
            *gradients(lambda *x: F.flash_attn_varlen_func(*x, ends, ends, 11, 11, causal=True), (k[1], k[0], v[0])),
            F.flash_attn_varlen_func(k[1], k, v, ends, ends, 11, 11, block_table=table),
            F.flash_attn_with_kvcache(q, k.clone(), v.clone(), new, new, cache_seqlens=lengths, block_table=table),
            F.flash_attn_with_kvcache(q, k.clone(), v.clone(), new, new, cache_batch_idx=table[:, 0], **pads),
            F.mla_decode(q, k[:, :, 0], table, lengths, 8),
        ]

    assert all(map(torch.equal, calls(torch.Tensor.long), calls(torch.Tensor.int)))
