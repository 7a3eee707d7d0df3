"""Products that are spelled as something else, and `nan_to_num`."""

import math

import pytest
import torch
import torch.nn.functional as F

from attnfuse.testing import assert_fused, assert_not_fused
from tests.patterns.drafts import assert_calls, assert_left, priced, weights
from tests.support import DEVICE, INF, grid, qkv


def summed(q, k, v):
    scores = (q[:, :, :, None] * k[:, :, None] * 0.3).sum(-1, keepdim=True)
    return (v[:, :, None] * scores.softmax(3)).sum(3)


def hiding(q, k):
    """The first rows see no key."""
    i, j = grid(scores := q @ k.mT)
    return scores.masked_fill(j > i - 2, -INF)


FUSED = {
    "linear": lambda q, k, v: F.linear(F.linear(q, k[0, 0], k[1, 1, :, 0]).softmax(-1), v[0, 0].T),
    "tensordot": lambda q, k, v: torch.tensordot(
        torch.tensordot(k[0, 0], q, ([1], [3])).softmax(0), v[0, 0], ([0], [0])
    ),
    "multiply and sum": summed,
    "nan_to_num of the weights": lambda q, k, v: hiding(q, k).softmax(-1).nan_to_num() @ v,
    "isnan": lambda q, k, v: (w := hiding(q, k).softmax(-1)).masked_fill(w.isnan(), 0) @ v,
    "nan_to_num of the scores": lambda q, k, v: hiding(q, k).nan_to_num(neginf=-1e9).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", FUSED)
def test_values_and_gradients(name):
    assert_calls(1, FUSED[name], *qkv(device=DEVICE))


@pytest.mark.parametrize("name", ["nan_to_num of the weights", "nan_to_num of the result"])
def test_true_nan_and_inf(name):
    q, k, v = qkv(device=DEVICE)
    q[0, 0, 3, 0], q[0, 1, 4, 0], v[1, 2, 0, 3] = math.nan, INF, math.nan
    fn = (lambda w, v: w.nan_to_num() @ v) if "weights" in name else (lambda w, v: (w @ v).nan_to_num())
    assert_fused(lambda q, k, v: fn(weights(q, k), v), q, k, v, kernel="flash")


NEAR_MISSES = {
    "a weight for each channel": (
        lambda q, k, v: ((q[:, :, :, None] * k[:, :, None]).softmax(3) * v[:, :, None]).sum(3),
        "no matrix product",
    ),
    "a linear map along the queries": (lambda q, k, v: F.linear(weights(q, k).mT, q[0, 0].T), "another axis"),
    "integers": (lambda q, k, v: (weights(q, k)[..., None] * (v > 0)[:, :, None]).sum(3), "holds integers"),
    "another number for NaN": (lambda q, k, v: hiding(q, k).softmax(-1).nan_to_num(0.5) @ v, "are changed"),
    "NaN from a factor": (lambda q, k, v: (weights(q, k) * q[..., :1].log()).nan_to_num() @ v, "not by whole rows"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert_left(NEAR_MISSES[name][1], NEAR_MISSES[name][0], *qkv())


@torch.enable_grad()
def test_nan_is_not_let_into_the_only_gradient():
    q, k, v = qkv()
    assert_left("only v needs a gradient", FUSED["nan_to_num of the weights"], q, k, v.requires_grad_())


def test_a_router_is_no_fault_under_strict():
    assert_not_fused(lambda q, k, v: F.linear(F.linear(q, k[0, 0]).softmax(-1) ** 2, v[0, 0].T), *qkv(), strict=True)


def test_a_sum_for_one_query_is_left_to_the_compiler():
    keys = (8, 8, 4096, 64)
    assert [bool(priced(summed, (8, 8, rows, 64), keys, keys)[0].kernel) for rows in (512, 1)] == [True, False]
