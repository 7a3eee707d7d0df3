"""FLOPs and bytes, against counting and against PyTorch's own counter."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

from attnfuse import functional
from attnfuse.cost_model import formulas
from attnfuse.cost_model.describe import describe
from attnfuse.cost_model.problem import Problem
from tests.support import DEVICE, Spy, attention, call_of, gradients, qkv

BANDS = list(itertools.product((1, 4, 7), (1, 5), range(-8, 6, 2), range(-7, 7, 3)))


def seen(queries, keys, low, high):
    return [(i, j) for i in range(queries) for j in range(keys) if low <= j - i <= high]


def counted(fn):
    with FlopCounterMode(display=False) as counter:
        fn()
    return counter.get_total_flops()


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_pairs_agree_with_counting():
    for queries, keys, low, high in BANDS:
        problem = Problem(1, 1, queries, keys, 1, 1, 2, low, high)
        assert formulas.evaluate(formulas.PAIRS, problem) == len(seen(queries, keys, low, high))


@pytest.mark.parametrize(
    ("fields", "per_key"),
    [
        ({}, 6 * (24 + 16)),
        ({"second": 8, "sharing": 3}, 6 * (16 + 16) + 2 * 8),
        ({"second": 8, "latent": True}, 6 * 24),
    ],
    ids=["plain", "a rope key for three heads", "latent"],
)
def test_bytes_agree_with_counting(fields, per_key):
    for queries, keys, low, high in (band for band in BANDS if band[2] <= band[3]):
        problem = replace(Problem(6, 5, queries, keys, 24, 16, 2, low, high), **fields)
        read = len({j for _, j in seen(queries, keys, low, high)}) * per_key
        rows = 6 * 5 * queries * (24 + 16)
        assert formulas.evaluate(formulas.BYTES, problem) == pytest.approx(2 * (read + rows))
        assert formulas.evaluate(formulas.BACKWARD_BYTES, problem) == pytest.approx(
            2 * (read + keys * per_key + 2 * rows)
        )


def test_dense_flops_are_pytorchs():
    q, k, v = qkv(2, 6, 5, 7, 8, kv_heads=2, dv=3)
    problem = Problem(4, 3, 5, 7, 8, 3, 4, -4, 6)
    assert formulas.evaluate(formulas.FLOPS, problem) == counted(lambda: attention()(q, k, v))
    shapes = (2, 6, 5, 3), (2, 6, 5, 8), (2, 6, 7, 8), (2, 6, 7, 3)
    assert formulas.evaluate(formulas.BACKWARD_FLOPS, problem) == sdpa_backward_flop_count(*shapes)


def test_a_ragged_batch_is_counted_at_its_own_lengths():
    queries, keys = [3, 0, 9, 6], [5, 4, 9, 2]
    ends = [ints([0, *itertools.accumulate(n)]) for n in (queries, keys)]
    pairs = sum(len(seen(nq, nk, nk - nq - 2, nk - nq)) for nq, nk in zip(queries, keys, strict=True))

    def attend(q, kv):
        return functional.flash_attn_varlen_kvpacked_func(q, kv, *ends, 9, 9, causal=True, window_size=(2, 0))

    args = randn(20, 4, 16), randn(20, 2, 2, 16)
    assert counted(lambda: attend(*args)) == 2 * 4 * pairs * 2 * 16
    assert counted(lambda: gradients(attend, args)) == 2 * 4 * pairs * 7 * 16


def test_a_paged_latent_is_counted_at_its_own_lengths():
    args = randn(3, 2, 5, 24), randn(6, 16, 24), ints([[0, 1], [2, 3], [4, 5]]), ints([20, 0, 7]), 16
    pairs = (19 + 20) + (6 + 7)
    assert counted(lambda: functional.mla_decode(*args, causal=True)) == 2 * 5 * pairs * (24 + 16)


def test_a_rope_key_counts_once_for_the_heads_that_share_it():
    def attend(q, k, v, rope):
        return F.scaled_dot_product_attention(q, torch.cat([k, rope.expand(-1, 3, -1, -1)], -1), v)

    spy, shapes = Spy(), ((2, 3, 9, 12), (2, 3, 9, 8), (2, 3, 9, 8), (2, 1, 9, 4))
    args = list(itertools.starmap(randn, shapes))
    torch.compile(attend, backend="attnfuse", options={"kernel": "reference", "then": spy})(*args)
    call = call_of(*spy.nodes("attnfuse.reference"))
    problem = describe(call.attention, (2, 3, 9, 9), call.group, (8, 8), 4, [])
    assert formulas.evaluate(formulas.BYTES, problem) == pytest.approx(sum(x.nbytes for x in (*args, args[2])))
