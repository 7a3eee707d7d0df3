"""A look-up that a kernel takes over still fails where eager does, and costs nothing where sizes prove its range."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnfuse
from tests.rewriter import test_paged as paged
from tests.support import GPU, Spy, attention, grid, masked, needs_gpu, qkv

N = 6
FAILS = pytest.raises(RuntimeError, match="attnfuse: index out of bounds")


def biased(look_up):
    return attention(lambda s, *extras: s + look_up(*grid(s), *extras))


def fused(fn, then="eager", kernel="reference", **options):
    spy = Spy(then)
    return torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then=spy, strict=True), **options), spy


def assert_taken_over(spy, assertions):
    assert not spy.nodes("softmax") and not spy.nodes("embedding")
    assert len(spy.nodes("_assert_async")) == assertions


def assert_both_fail(fn, compiled, *args):
    with pytest.raises((IndexError, RuntimeError), match=r"out of|bounds"):
        fn(*args)
    with FAILS:
        compiled(*args)


# The look-up, and the shortest table that serves it.
BY_SIZES = {
    "distance": (lambda i, j, t: t[i - j + N - 1], 2 * N - 1),
    "from the end": (lambda i, j, t: t[j - N], N),
    "embedding": (lambda i, j, t: F.embedding((i - j).abs(), t[:, None])[..., 0], N),
    "clamped": (lambda i, j, t: t[(i - j).clamp(-2, 2) + 2], 5),
    "buckets": (lambda i, j, t: t[(2 * i + 1) // 4] * j, 3),
    "a choice": (lambda i, j, t: t[torch.where(i < j, j - i, 2 * (i - j))], 2 * N - 1),
    "beyond the slice": (lambda i, j, t: t[torch.arange(9)][:N], 9),
}


@pytest.mark.parametrize("name", BY_SIZES)
def test_sizes_prove_a_range_or_break_it(name):
    look_up, size = BY_SIZES[name]
    fn, operands, table = biased(look_up), qkv(1, 2, N, N), torch.randn(size)
    compiled, spy = fused(fn, dynamic=False)
    torch.testing.assert_close(compiled(*operands, table), fn(*operands, table))
    assert_taken_over(spy, 0)
    assert_both_fail(fn, compiled, *operands, table[:-1].clone())


def sloped(look_up):
    """With a slope for each query. A number that data picks for each key would be left to the graph."""
    return biased(lambda i, j, *extras: look_up(*extras)[:, None] * j)


def shifted(t, at):
    at = at.clone()
    at += 1
    return t[at]


# The attention, and the lowest and highest value that the first of its `at` may have, with 0 for the others.
BY_DATA = {
    "index": (sloped(lambda t, at: t[at.int()]), -9, 8),
    "index_select": (sloped(lambda t, at: t.index_select(0, at)), 0, 8),
    "gather": (sloped(lambda t, at: t.gather(0, at)), 0, 8),
    "embedding": (sloped(lambda t, at: F.embedding(at, t[:, None])[:, 0]), 0, 8),
    "in place": (sloped(shifted), -10, 7),
    "two dimensions": (biased(lambda i, j, t, at: t.view(3, 3)[at[:, None], j.clamp(max=2)]), -3, 2),
    "distance": (masked(lambda i, j, t, at: (t < 9)[at[:, None] - 2 * at + 1]), -3, 5),
    "unsigned distance": (masked(lambda i, j, t, at: (t < 9)[(at[:, None] - at).abs()]), -8, 8),
    "a hidden key": (masked(lambda i, j, t, at: (t < 9)[at] & (j > 0)), -9, 8),
}


@pytest.mark.parametrize("name", BY_DATA)
def test_data_is_checked_at_both_ends(name):
    fn, low, high = BY_DATA[name]
    (compiled, spy), args = fused(fn), (*qkv(1, 2, N, N), torch.randn(9), torch.zeros(N, dtype=torch.int64))
    for inside, outside in ((low, low - 1), (high, high + 1)):
        args[-1][0] = inside
        torch.testing.assert_close(compiled(*args), fn(*args))
        args[-1][0] = outside
        assert_both_fail(fn, compiled, *args)
    assert_taken_over(spy, 1)
    assert max(node.args[0].meta["example_value"].numel() for node in spy.nodes("aten.amax")) == N


def test_an_index_into_an_index():
    fn = sloped(lambda t, inner, outer: t[inner[outer]])
    compiled, operands, table = fused(fn)[0], qkv(1, 2, 2, 2), torch.randn(4)
    for inner, outer in (([0, 4, 1], [0, 1]), ([0, 1, 2], [0, 3])):
        assert_both_fail(fn, compiled, *operands, table, torch.tensor(inner), torch.tensor(outer))


def test_take_along_dim_wraps_every_index():
    fn = sloped(lambda t, at: t.take_along_dim(at, 0))
    (compiled, spy), args = fused(fn), (*qkv(1, 2, N, N), torch.randn(4), torch.tensor([0, -1, -6, 4, 9, 3]))
    torch.testing.assert_close(compiled(*args), fn(*args))
    assert not spy.nodes("take_along_dim")


@pytest.mark.parametrize("name", ["clamp", "stays"])
def test_no_check_is_added_where_none_is_lost(name):
    def fn(q, k, v, table, at):
        bias = table[at.clamp(0, 8) if name == "clamp" else at][:, None]
        return attention(torch.add)(q, k, v, bias), None if name == "clamp" else bias

    compiled, spy = fused(fn)
    compiled(*qkv(1, 2, N, N), torch.randn(9), torch.arange(N))
    assert_taken_over(spy, 0)


@pytest.mark.parametrize("written", [False, True])
def test_layers_share_a_check_until_the_indices_change(written):
    def fn(q, k, v, tables, at):
        for table in tables:
            q = attention(torch.add)(q, k, v, table[at.long()][:, None])
            if written:
                at.add_(1)
        return q

    (compiled, spy), args = fused(fn), (*qkv(1, 2, N, N), [torch.randn(7) for _ in range(2)])
    torch.testing.assert_close(compiled(*args, torch.arange(N).int()), fn(*args, torch.arange(N).int()))
    assert_taken_over(spy, 1 + written)
    with FAILS:
        compiled(*args, torch.arange(N).int() + (2 - written))


def test_lengths_share_a_graph_with_no_check_until_the_table_ends():
    fn, table = biased(lambda i, j, t: t[i - j + 9]), torch.randn(19)
    compiled, spy = fused(fn)

    def operands(length):
        found = qkv(1, 2, length, length)
        for x in found:
            torch._dynamo.mark_dynamic(x, 2)
        return *found, table

    for args in map(operands, (5, 10, 7)):
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert len(spy.graphs) == 1
    assert_taken_over(spy, 0)
    assert_both_fail(fn, compiled, *operands(11))


@pytest.mark.parametrize("rounding", [math.ceil, math.floor, int])
def test_a_table_that_is_sliced_to_a_rounded_size(rounding):
    fn = sloped(lambda t, at: t[: rounding(len(t) / 2)][at])
    (compiled, spy), operands = fused(fn, dynamic=True), qkv(1, 2, N, N)
    for size in 13, 14:
        args = *operands, torch.randn(size), torch.arange(N)
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert_both_fail(fn, compiled, *args[:-1], args[-1] + 2)
    assert_taken_over(spy, 1)


def test_a_look_up_that_is_still_asked_for_its_shape():
    def fn(q, k, v, table, at):
        bias = table[at[:, None]]
        bias *= 2
        return attention(torch.add)(q, k, v, bias), bias.new_zeros(1), torch.zeros_like(bias)

    assert_both_fail(fn, fused(fn, "aot_eager")[0], *qkv(1, 2, N, N), torch.randn(5), torch.arange(N))


def test_a_rewritten_graph_is_checked():
    fn, args = BY_DATA["index"][0], (*qkv(1, 2, N, N), torch.randn(9), torch.arange(N))
    graph = torch.fx.experimental.proxy_tensor.make_fx(fn, pre_dispatch=True)(*args)
    attnfuse.rewrite(graph, args, kernel="reference")
    assert_both_fail(fn, graph, *args[:-1], args[-1] + 4)


@pytest.mark.parametrize("then", ["aot_eager", "inductor"])
def test_the_check_outlives_the_next_compiler(then):
    def fn(*args):
        return checkpoint(BY_DATA["index"][0], *args, use_reentrant=False) if then == "aot_eager" else layer(*args)

    layer = BY_DATA["index"][0]
    args = *qkv(1, 2, N, N), torch.randn(9, requires_grad=True), torch.arange(N)
    compiled = torch.compile(fn, backend=attnfuse.backend(kernel="sdpa", then=then, strict=True))
    with torch.set_grad_enabled(then == "aot_eager"):
        torch.testing.assert_close(compiled(*args), fn(*args))
        assert_both_fail(fn, compiled, *args[:-1], args[-1] + 4)


@pytest.mark.skipif(GPU, reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize(
    ("name", "page"), [("index", 7), ("index", -8), ("gather", -1), ("flat slots", 7), ("index_select, sliced", -1)]
)
def test_a_page_beyond_the_cache(name, page):
    fn, args = paged.GATHERS[name], paged.arguments()
    compiled, spy = fused(fn, kernel="split_kv")
    args[3][1, 2] = page
    assert_both_fail(fn, compiled, *args)
    assert_taken_over(spy, 1)


def fail_on_the_gpu():
    fn = attention(lambda s, t: s + t[grid(s)[0] - grid(s)[1] + 9])
    with torch.no_grad(), FAILS:
        torch.compile(fn, backend="attnfuse", options={"kernel": "flash"})(
            *qkv(1, 2, 32, 32, 16, device="cuda"), torch.randn(19, device="cuda")
        )
    fn, args = paged.GATHERS["index"], paged.arguments()
    compiled = torch.compile(fn, backend="attnfuse", options={"kernel": "split_kv", "triton.cudagraphs": True})
    for _ in range(3):
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=0, atol=1e-4)
    print("the GPU still works", flush=True)
    args[3][0, 0] = paged.PAGES
    compiled(*args)
    torch.cuda.synchronize()


@needs_gpu
def test_on_a_gpu_sizes_raise_and_data_asserts():
    code = "from tests.rewriter.test_checks import fail_on_the_gpu; fail_on_the_gpu()"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    before, works, after = (done.stdout + done.stderr).partition("the GPU still works")
    assert works and "device-side assert" in after and "attnfuse: index out of bounds" in after, before + after
