"""Masks and biases whose rows are not whole lines of 16 elements are padded to them."""

import pytest
import torch

import attnfuse
from attnfuse.testing import assert_fused
from tests.support import DEVICE, Spy, assert_trains, attention, masked, qkv

biased = attention(torch.add)


def padded(fn, *args):
    spy = Spy()
    assert_fused(fn, *args, kernel="flash", then=spy)
    return [tuple(node.meta["example_value"].shape) for node in spy.nodes("constant_pad_nd")]


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def test_layers_share_one_padded_copy():
    def twice(q, k, v, bias):
        return biased(biased(q, k, v, bias), k, v, bias)

    assert padded(twice, *qkv(nk=37, device=DEVICE), normal(3, 5, 37)) == [(3, 5, 48)]


def test_masks_transposes_and_broadcasts():
    args = qkv(nk=37, device=DEVICE)
    assert padded(masked(lambda i, j, keep: keep, "min"), *args, normal(5, 37) > 0) == [(5, 48)]
    assert padded(biased, *args, normal(37, 5).T) == [(5, 48)]
    assert padded(biased, *args, normal(5, 37).expand(2, 3, 5, 37)) == [(1, 1, 5, 48)]


def test_what_is_aligned_or_has_no_rows_is_left_alone():
    assert padded(biased, *qkv(nk=32, device=DEVICE), normal(3, 5, 32)) == []
    assert padded(biased, *qkv(nk=37, device=DEVICE), normal(2, 1, 1, 37)) == []


def test_what_lies_past_the_keys_is_not_used():
    def sliced(q, k, v, bias):
        return biased(q, k, v, bias[..., :37])

    bias = normal(3, 5, 48).index_fill(-1, torch.arange(37, 48, device=DEVICE), torch.nan)
    assert not assert_trains(sliced, *qkv(nk=37, device=DEVICE), bias, kernel="flash").nodes("constant_pad_nd")


@pytest.mark.parametrize("expanded", [False, True])
def test_gradients(expanded):
    bias = normal(5, 37).expand(3, -1, -1) if expanded else normal(3, 5, 37)
    assert_trains(biased, *qkv(nk=37, device=DEVICE), bias, kernel="flash")


def test_one_graph_serves_whole_and_broken_lines():
    spy = Spy("aot_eager")
    fused = torch.compile(biased, backend=attnfuse.backend(kernel="flash", then=spy), dynamic=True)
    for keys in (37, 32, 19):
        args = *qkv(nk=keys, device=DEVICE), normal(3, 5, keys)
        torch.testing.assert_close(fused(*args), biased(*args))
    assert len(spy.graphs) == 1


def test_a_broadcast_dimension_of_unknown_size_may_be_empty():
    def checked(q, k, v, bias):
        for x in (k, v, bias):
            torch._check(x.shape[0] == q.shape[0])
        return biased(q, k, v, bias)

    args = *(normal(0, 3, length, 16) for length in (5, 37, 37)), normal(5, 37).expand(0, 3, 5, 37)
    for x in args:
        torch._dynamo.decorators.mark_unbacked(x, 0)
    spy = Spy("aot_eager")
    fused = torch.compile(checked, backend=attnfuse.backend(kernel="flash", then=spy))
    assert fused(*args).shape == (0, 3, 5, 16) and spy.nodes("flash")
