"""The testing helpers can fail, and say why."""

import pytest
import torch

from attnfuse.testing import assert_fused, assert_not_fused
from tests.support import causal, qkv


def sorted_scores(q, k, v):
    return (q @ k.mT).flip(-1).softmax(-1) @ v


def test_a_miss_shows_its_reason_and_its_node():
    with pytest.raises(AssertionError, match=r"`flip` is not a step.*\n +flip = flip\(matmul\).*test_helpers.py:\d+"):
        assert_fused(sorted_scores, *qkv())


def test_one_miss_among_fused_sites_fails():
    with pytest.raises(AssertionError, match="not fused"):
        assert_fused(lambda *args: causal(*args) + sorted_scores(*args), *qkv())


def test_no_attention_fails():
    with pytest.raises(AssertionError, match="No softmax or SDPA"):
        assert_fused(torch.matmul, torch.ones(2, 2), torch.ones(2, 2))


def test_an_unwanted_fusion_fails():
    with pytest.raises(AssertionError, match="attention was fused"):
        assert_not_fused(causal, *qkv())


@pytest.mark.parametrize(("helper", "fn"), [(assert_fused, causal), (assert_not_fused, sorted_scores)])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda x: x + 1e-3, "is off by"), (lambda x: x / 0, "NaN or inf"), (torch.Tensor.double, "float64")],
)
def test_wrong_values_fail(helper, fn, spoil, words):
    with pytest.raises(AssertionError, match=words):
        helper(fn, *qkv(), then=lambda module, _: lambda *args: [spoil(module(*args)[0])])


def test_arguments_are_not_written_to():
    q, k, v = qkv()
    before = v.clone()
    assert_fused(lambda q, k, v: causal(q, k, v.add_(1)), q, k, v)
    assert torch.equal(v, before)
