import json
import math

import pytest
import torch

from attnfuse.ir import distances
from attnfuse.ir.attention import ONE, Mask, split_scale
from attnfuse.ir.build import apply, cast, negate, where
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import KEY, QUERY, const, index, make, rounded
from attnfuse.ir.text import dumps, loads

F32 = torch.float32
KEEP = make("load", (index(0), index(KEY)), torch.bool, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_constants_round_as_tensors_do(dtype):
    numbers = [0.1, -1e4, -1e9, 65519.0, 65520.0, 1e-8, 1.00390625, 3.4e38, -3.5e38, torch.finfo(F32).min, -math.inf]
    assert [rounded(n, dtype) for n in numbers] == torch.tensor(numbers, dtype=torch.float64).float().to(dtype).tolist()


def test_small_integers_wrap():
    assert (rounded(200, torch.int8), rounded(-1, torch.uint8)) == (-56, 255)


def test_arithmetic_on_a_mask_becomes_logic_again():
    additive = apply("mul", F32, apply("sub", F32, const(1, F32), cast(KEEP, F32)), const(-1e9, F32))
    assert additive is where(KEEP, const(0, F32), const(-1e9, F32))
    assert cast(additive, torch.bool) is negate(KEEP)


def test_negation_flips_integer_comparisons_but_not_those_that_nan_fails():
    assert negate(apply("lt", torch.bool, index(QUERY), index(KEY))) is apply(
        "le", torch.bool, index(KEY), index(QUERY)
    )
    assert negate(apply("lt", torch.bool, make("load", (), F32, 0), const(0, F32))).op == "not"


def test_only_a_positive_scale_is_split_off():
    score = make("score", (), F32)
    assert split_scale(apply("div", F32, apply("mul", F32, score, const(3, F32)), const(4, F32))) == (
        score,
        const(0.75, torch.float64),
    )
    negative = apply("mul", F32, score, const(-2, F32))
    assert split_scale(negative) == (negative, ONE)


def test_text_gives_the_same_record_back():
    limit = apply("lt", torch.bool, make("load", (index(KEY),), F32, 1), const(-math.inf, F32))
    mask = Mask(None, apply("add", torch.int64, index(QUERY), make("size", (), torch.int64, 0)), KEEP, limit)
    assert loads(dumps(mask)) == mask


def test_text_cannot_smuggle_source_into_a_kernel():
    version, nodes, body = json.loads(dumps(Mask(upper=const(3))))
    nodes[0][2] = "print('hello')"
    with pytest.raises(ValueError, match="numbers only"):
        loads(json.dumps([version, nodes, body]))


def test_distances_in_floats_keep_their_values():
    i, j = index(QUERY), index(KEY)
    apart = apply("sub", torch.int64, j, i)
    near = [
        apart,
        apply("neg", torch.int64, apart),
        apply("minimum", torch.int64, apply("abs", torch.int64, apart), const(3)),
    ]
    far = [apply("mul", torch.int64, apart, apart), apply("add", torch.int64, apart, const(1 << 24))]
    evaluate = Evaluator((1, 5, 9), (), (), torch.device("cpu"), corner=(distances.LIMIT - 9,) * 2)
    for whole in (*near, *far):
        found = distances.in_floats(expr := cast(whole, torch.float32))
        assert (found is not expr) == (whole in near)
        assert torch.equal(evaluate(found).view(torch.int32), evaluate(expr).view(torch.int32))
