"""One set of weights on several values, and sums of softmaxes on one."""

import pytest
import torch
import torch.nn.functional as F

from attnfuse.testing import assert_fused
from tests.patterns.drafts import assert_calls, assert_left, compiled, priced, weights
from tests.support import DEVICE, INF, assert_trains, qkv


def two_values(q, k, v, _=None, after=lambda w: w):
    w = after(weights(q, k))
    first, second = w @ v, w @ k.cos()
    return torch.cat([first.mul_(2), second], -1)


def halves(mix):
    def fn(q, k, v, factor):
        return mix(*map(weights, q.chunk(2, -1), k.chunk(2, -1)), factor) @ v

    return fn


def differential(q, k, v, factor):
    scores = torch.nan_to_num(q @ k.mT)
    scores += torch.full(scores.shape[2:], -INF, device=q.device).triu(1)
    w = scores.softmax(-1).unflatten(1, (2, 2))
    return (w[:, :, 0] - factor[0].exp() * w[:, :, 1]) @ v[:, :2]


FUSED = {
    "two values": (1, two_values),
    "values from the first result": (2, lambda q, k, v, _: (w := weights(q, k)) @ (w @ v).tanh()),
    "a difference": (2, halves(lambda a, b, factor: a - factor[:, None, None] * b)),
    "a stack": (2, halves(lambda a, b, factor: (torch.stack([a, -b], -1) * factor[:2]).mean(-1))),
    "pairs of heads": (1, differential),
    "halves of the heads": (1, lambda q, k, v, x: torch.lerp(*weights(q, k).chunk(2, 1), x[0]) @ v[:, 2:]),
}


def arguments():
    return *qkv(h=4, nq=7, device=DEVICE), torch.randn(4, device=DEVICE)


@pytest.mark.parametrize("name", FUSED)
def test_values_and_gradients(name):
    assert_calls(*FUSED[name], *arguments(), kernel="flash" if name == "pairs of heads" else "reference")


NEAR_MISSES = {
    "weights that are returned too": (
        lambda q, k, v, _: ((w := weights(q, k)) @ v, w @ k, w),
        "no product with values",
    ),
    "weights that are transposed": (lambda q, k, v, _: (w := weights(q, k)) @ v + w.mT @ v, "another axis"),
    "a factor of each key": (halves(lambda a, b, _: a - b * torch.arange(7.0, device=DEVICE)), "are changed"),
    "a difference that is cut off": (halves(lambda a, b, _: (a - b).relu()), "not simply added"),
    "a constant term": (halves(lambda a, b, _: a - b + 1), "not simply added"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert_left(NEAR_MISSES[name][1], NEAR_MISSES[name][0], *arguments())


def test_one_draw_of_dropout_serves_all_values():
    fn, spy = compiled(lambda q, k, v: ((w := F.dropout(weights(q, k))) @ v, w @ -v), kernel="reference")
    first, second = fn(*qkv())
    assert not spy.nodes("dropout") and torch.allclose(first, -second)


UNLIKE_DRAWS = {
    "values that cannot be joined": lambda q, k, v: (w := F.dropout(weights(q, k))) @ (w @ v),
    "on one softmax of two": lambda q, k, v: (F.dropout(weights(q, k)) - weights(k, q)) @ v,
    "on their difference": lambda q, k, v: F.dropout(weights(q, k) - weights(k, q)) @ v,
}


@pytest.mark.parametrize("name", UNLIKE_DRAWS)
def test_dropout_that_is_left_alone(name):
    fn, spy = compiled(UNLIKE_DRAWS[name], kernel="reference")
    fn(*qkv(nq=7))
    assert not spy.nodes("attnfuse")


def test_a_factor_that_is_a_changing_float():
    def fn(q, k, v, factor):
        return (weights(q, k) * factor) @ v

    (fused, spy), args = compiled(fn, dynamic=True, kernel="reference", strict=True), qkv()
    for factor in (0.5, 0.7):
        torch.testing.assert_close(fused(*args, factor), fn(*args, factor))
    assert spy.nodes("attnfuse.reference")


def test_under_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return FUSED["a difference"][1](*args)

    assert_fused(fn, *arguments(), kernel="reference")


def test_a_draft_that_is_not_chosen_leaves_the_graph_as_it_was():
    codes = []
    for options in ({"kernel": "mla"}, {"exclude": ["*"]}):
        fn, spy = compiled(lambda *x: (two_values(*x), FUSED["a difference"][1](*x)), **options)
        fn(*arguments())
        codes.append(spy.graphs[0].code)
    assert codes[0] == codes[1] and "attnfuse" not in codes[0]


def test_values_are_not_read_twice_where_reading_them_is_the_work():
    keys, fn = (8, 8, 4096, 64), halves(lambda a, b, factor: a - factor * b)
    assert [bool(priced(fn, (8, 8, rows, 64), keys, keys, ())[0].kernel) for rows in (4096, 1)] == [True, False]


CANCEL = {
    "a difference": lambda a, b, x: a - x * b,
    "a negative constant": lambda a, b, _: torch.add(a, b, alpha=-0.9),
    "a negative factor": lambda a, b, x: a + -x * b,
}


@pytest.mark.parametrize(
    ("name", "kernel", "autocast"),
    [(name, "reference", False) for name in CANCEL]
    + [("a difference", kernel, on) for kernel in ("flash", "split_kv", "auto") for on in (False, True)],
)
@torch.enable_grad()
def test_terms_that_cancel_keep_the_precision_of_their_sum(name, kernel, autocast):
    def run(fn, dtype):
        q, k, v, factor = (x.to(dtype, copy=True).requires_grad_() for x in args)
        with torch.autocast(DEVICE, torch.float16, enabled=autocast):
            out = fn(q, k, v, factor)
        return out, *torch.autograd.grad(out.sum(), v)

    q, k, v = qkv(b=1, h=1, nq=256, nk=256, device=DEVICE)
    args, fn = [x.half() for x in (q / 4, k, v + 2, torch.tensor(0.9, device=DEVICE))], halves(CANCEL[name])
    (fused, spy), dtype = compiled(fn, kernel=kernel), torch.float32 if autocast else torch.float16
    for ours, eager, exact in zip(run(fused, dtype), run(fn, dtype), run(fn, torch.float64), strict=True):
        assert (ours - exact).abs().max() <= 2 * (eager - exact).abs().max()
    assert kernel == "auto" or spy.nodes(f"attnfuse.{kernel}")


@pytest.mark.parametrize("name", ["a stack", "pairs of heads", "halves of the heads"])
@pytest.mark.parametrize("then", ["eager", "aot_eager"])
def test_terms_in_16_bits(name, then):
    """A factor's gradient is one number, whose error in eager may be nil by chance. The test in fp32 holds it."""
    *args, factor = (x.half() for x in arguments())
    assert_trains(lambda *x: FUSED[name][1](*x, factor), *args, kernel="flash", then=then)


def test_a_difference_in_16_bits_is_fused():
    (site, _) = priced(halves(CANCEL["a difference"]), *[(8, 8, 4096, 128)] * 3, ())
    assert site.kernel == "flash"
