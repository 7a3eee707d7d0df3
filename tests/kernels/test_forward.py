"""Both kernels against eager, by the accuracy rule of `assert_fused`."""

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.testing import assert_fused
from tests.support import DEVICE, DTYPES, GPU, INF, attention, causal, fixed, grid, masked, needs_gpu, qkv

both_kernels = pytest.mark.parametrize("kernel", ["flash", "split_kv"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
HALF = DTYPES[-1]
SMALL = {"block_q": 16, "block_kv": 16}  # so that short sequences have full, edge and skipped tiles


def check(fn, *args, **options):
    """`triton.cudagraphs` only takes the host's time out of the price here, so small problems get TMA and splits."""
    options = {"strict": True, "triton.cudagraphs": True, **options}
    assert_fused(fn, *(x.to(DEVICE) for x in args), **options)


@both_kernels
@every_dtype
@pytest.mark.parametrize(("nq", "nk"), [(1, 1), (1, 203), (63, 65), (65, 64), (113, 203)])
@pytest.mark.crossed
def test_lengths(kernel, dtype, nq, nk):
    check(masked(lambda i, j: j <= i + max(nk - nq, 0)), *qkv(1, 2, nq, nk, 64, kv_heads=1, dtype=dtype), kernel=kernel)


@both_kernels
@every_dtype
@pytest.mark.parametrize(("d", "dv"), [(1, 1), (7, 13), (80, 80), (192, 128), (256, 256), (512, 512)])
@pytest.mark.crossed
def test_head_sizes(kernel, dtype, d, dv):
    check(causal, *qkv(1, 2, 35 if kernel == "flash" else 3, 70, d, dv=dv, kv_heads=1, dtype=dtype), kernel=kernel)


LAYOUTS = {
    "sequence first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "column major": lambda x: x.mT.contiguous().mT,
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "stride 0": lambda x: x[:1, :1].expand(x.shape),
    "padded rows": lambda x: F.pad(x, (0, 3))[..., :-3],
}


@both_kernels
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(kernel, layout):
    check(causal, *map(LAYOUTS[layout], qkv(2, 2, 20, 37, 16, dtype=HALF, device=DEVICE)), kernel=kernel)


@both_kernels
def test_operands_that_share_a_buffer(kernel):
    check(lambda x: causal(*x.permute(2, 0, 3, 1, 4)), torch.randn(2, 20, 3, 2, 16).to(HALF), kernel=kernel)


def test_one_compiled_graph_meets_aligned_and_misaligned_inputs():
    compiled = torch.compile(causal, backend=attnfuse.backend(kernel="flash", then="eager", strict=True))
    q, k, v = qkv(1, 2, 32, 32, 16, device=DEVICE)
    for place in (lambda x: x, LAYOUTS["odd offset"], lambda x: x):
        torch.testing.assert_close(compiled(q, place(k), v), causal(q, k, v), rtol=0, atol=1e-5)


N = 70
AT = torch.arange(N)
LEFT_PADDED = (torch.tensor([[0], [41]]) <= AT)[:, None, None]
BLOCKS = (torch.rand(2, 1, 5, 5, generator=torch.Generator().manual_seed(1)) > 0.4)[..., AT[:, None] // 16, AT // 16]
MASKS = {
    "window": (lambda i, j: (j <= i) & (i - j < 37),),
    "two-sided": (lambda i, j: (i - j).abs() < 20,),
    "nothing for the first rows": (lambda i, j: j <= i - 20,),
    "prefix and window": (lambda i, j: (j <= i) & ((j < 16) | (i - j < 9)),),
    "floored": (lambda i, j: (j - i) // 5 % 3 != 1,),
    "left padding": (lambda i, j, keep: (j <= i) & keep, LEFT_PADDED),
    "lengths": (lambda i, j, n: j < n[:, None, None, None], torch.tensor([0, 33])),
    "documents": (lambda i, j, doc: (j <= i) & (doc[i] == doc[j]), torch.bucketize(AT, torch.tensor([4, 55]))),
    "blocks from a tensor": (lambda i, j, keep: keep, BLOCKS),
    "for each head": (lambda i, j, n: (j - i).abs() <= n[:, None, None] * (j % 2), torch.tensor([3, 50])),
}


@both_kernels
@pytest.mark.parametrize(("fill", "dtype"), [(-INF, torch.float32), ("min", HALF)], ids=str)
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.crossed
def test_masks(kernel, name, fill, dtype):
    predicate, *extras = MASKS[name]
    args = qkv(2, 2, N, N, 16, kv_heads=1, dtype=dtype)
    check(masked(predicate, fill), *args, *extras, kernel=kernel, block_sizes={"block_q": 32, "block_kv": 16})


def hidden(scores, keep):
    i, j = grid(scores)
    return ~keep | (j > i)


PROGRAMS = {
    "soft cap": (lambda s, keep: (torch.tanh(s / 2) * 2).masked_fill(hidden(s, keep), -1e4), LEFT_PADDED),
    "alibi": (
        lambda s, slope: s + slope.to(s.dtype)[:, None, None] * (grid(s)[1] - grid(s)[0]).clamp(max=0),
        fixed(2, draw=torch.rand),
    ),
    "bias": (lambda s, bias: (s + bias.to(s.dtype)).clamp(-2, 2) * -1.5, fixed(2, N, N)),
    "table": (lambda s, table: s + table.to(s.dtype)[(grid(s)[0] - grid(s)[1]).clamp(-4, 4)], fixed(9)),
    "temperature": (lambda s, t: s / t, torch.tensor(0.7)),
    "sigmoid": (lambda s, t: torch.sigmoid(s) * t + (s.abs() + 1).sqrt().log(), torch.tensor(3.0)),
}


@both_kernels
@every_dtype
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.crossed
def test_score_programs(kernel, dtype, name):
    program, extra = PROGRAMS[name]
    check(attention(program), *qkv(2, 2, N, N, 16, kv_heads=1, dtype=dtype), extra, kernel=kernel)


def run(fn, *args, **options):
    return torch.compile(fn, backend=attnfuse.backend(then="eager", strict=True, **options), fullgraph=True)(*args)


@both_kernels
@every_dtype
@pytest.mark.parametrize("built", ["in the graph", "outside"])
@pytest.mark.parametrize("fill", ["min", -INF])
@pytest.mark.crossed
def test_additive_mask_rounds_as_the_source_does(kernel, dtype, built, fill):
    """Against eager itself: in fp64, finfo(fp16).min would not absorb the scores of a padded row."""
    q, k, v = qkv(2, 2, 40, N, 16, kv_heads=1, dtype=dtype, device=DEVICE)
    hide = hidden(q @ k.mT, LEFT_PADDED.to(DEVICE).roll(-20, -1) & (AT.to(DEVICE) > 9))
    value = torch.finfo(dtype).min if fill == "min" else fill

    def additive(hide):
        return torch.zeros_like(hide, dtype=dtype).masked_fill(hide, value)

    fn = attention(lambda s, m: s + (m if built == "outside" else additive(m)))
    args = q, k, v, additive(hide) if built == "outside" else hide
    got, want = run(fn, *args, kernel=kernel, block_sizes=SMALL), fn(*args)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5 + 4 * torch.finfo(dtype).eps, equal_nan=True)
    assert got[:, :, 0].isnan().all() if fill == -INF else (got[:, :, 0] - v.mean(2)).abs().max() < 0.02


@both_kernels
@every_dtype
def test_sdpa_row_with_no_visible_key_is_zero(kernel, dtype):
    q, k, v = qkv(2, 2, N, N, 16, dtype=dtype, device=DEVICE)
    keep = ~hidden(q @ k.mT, LEFT_PADDED.to(DEVICE))
    got = run(F.scaled_dot_product_attention, q, k, v, keep, kernel=kernel)
    assert not got[1, :, :41].any()
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), keep)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-5 + 2 * torch.finfo(dtype).eps)


@both_kernels
def test_a_bias_that_is_low_everywhere_hides_nothing(kernel):
    """Like ALiBi far from the origin: only a key's distance below the best of its row can hide it."""
    bias = -16384.0 + 2 * torch.randint(2, (1, 1, 20, N)) + 3000 * (torch.arange(20)[:, None] // 4)
    q, k, v = ((x * 2).round() / 2 for x in qkv(1, 2, 20, N, 16, device=DEVICE))  # so that adding it is exact
    args = q, k, v, bias.to(DEVICE)
    fn = attention(torch.add)
    torch.testing.assert_close(run(fn, *args, kernel=kernel, block_sizes=SMALL), fn(*args), rtol=0, atol=1e-5)


@both_kernels
@pytest.mark.parametrize("name", ["window", "left padding", "blocks from a tensor"])
def test_hidden_tiles_are_not_read(kernel, name):
    predicate, *extras = MASKS[name]
    q, k, v = qkv(2, 1, N, N, 16, device=DEVICE)
    extras = [x.to(DEVICE) for x in extras]
    keep = predicate(*grid(q @ k.mT), *extras).expand(2, 1, N, N)[:, :, 64:]
    unseen = ~F.pad(keep.any(2), (0, 10)).unflatten(-1, (5, 16)).any(-1).repeat_interleave(16, -1)[..., :N, None]
    assert unseen.any()
    got = run(masked(predicate), q, k, v.masked_fill(unseen, torch.nan), *extras, kernel=kernel, block_sizes=SMALL)
    torch.testing.assert_close(got[:, :, 64:], masked(predicate)(q, k, v, *extras)[:, :, 64:], rtol=0, atol=1e-5)


@both_kernels
def test_nan_and_inf_spread_as_in_eager(kernel):
    q, k, v = qkv(1, 3, 20, 20, 16)
    q[0, 0, 3, 0], k[0, 1, 12, 0], v[0, 2, 0, 5] = INF, torch.nan, torch.nan
    check(causal, q, k, v, kernel=kernel)


@every_dtype
@pytest.mark.parametrize("fill", [-INF, "min"])
def test_splits_of_a_mostly_unused_cache_with_a_sink(dtype, fill):
    def fn(q, k, v, keep, sinks):
        def with_sink(scores):
            value = torch.finfo(scores.dtype).min if fill == "min" else fill
            return torch.cat([scores.masked_fill(~keep, value), sinks.expand(3, 4, 2, 1)], -1)

        return with_sink(q @ k.mT / 4).softmax(-1)[..., :-1] @ v

    keep = (torch.arange(1500) < torch.tensor([[1500], [70], [0]]))[:, None, None]
    sinks = torch.tensor([-1.0, 0.0, 3.0, 7.0], dtype=dtype).view(4, 1, 1)
    check(fn, *qkv(3, 4, 2, 1500, 16, kv_heads=1, dtype=dtype), keep, sinks, kernel="split_kv")


def test_many_splits():
    check(attention(), *qkv(1, 2, 1, 20000 if GPU else 2100, 16, kv_heads=1), kernel="split_kv", block_sizes=SMALL)


def test_a_summary_longer_than_one_chunk():
    keep = (torch.arange(2500) // 100 % 7 != 3) & (torch.arange(2500) > 130)
    check(masked(lambda i, j, keep: keep), *qkv(1, 1, 3, 2500, 16), keep, kernel="flash", block_sizes=SMALL)
    check(
        masked(lambda i, j, keep: keep), *qkv(1, 1, 3, 2500, 16), keep.repeat(3, 1), kernel="flash", block_sizes=SMALL
    )


@both_kernels
def test_three_batch_axes_that_broadcast_differently(kernel):
    def triangle(q, k, v, keep, pair):
        return (q @ k.mT / 4 + (keep - 1) * 1e9 + pair.permute(0, 3, 1, 2)[:, None]).softmax(-1) @ v

    q, k, v = (torch.randn(2, 3, 2, 20, 16) for _ in range(3))
    check(triangle, q, k, v, torch.rand(2, 3, 1, 1, 20).round(), torch.randn(2, 20, 20, 2), kernel=kernel)


@both_kernels
def test_a_bad_index_never_reads_outside_its_table(monkeypatch, kernel):
    monkeypatch.setattr("attnfuse.rewriter.rewrite.Pass.asserts", False)  # on a GPU the kernel may run first
    fn = masked(lambda i, j, table, at: table[at])
    q, k, v = qkv(device=DEVICE)
    table = torch.tensor([True, False, False, True], device=DEVICE)
    at = torch.tensor([0, 1, 2, 3, -2, 1 << 40, -(1 << 40)], device=DEVICE)
    torch.testing.assert_close(run(fn, q, k, v, table, at, kernel=kernel), fn(q, k, v, table, at.clamp(-4, 3)))


@both_kernels
def test_deterministic_results_do_not_depend_on_the_batch(kernel):
    q, k, v = qkv(40 if GPU else 3, 4, 1, 3000 if GPU else 700, 32, kv_heads=2, device=DEVICE)
    options = {"kernel": kernel, "deterministic": True, "triton.cudagraphs": True}
    whole, alone = (attnfuse.api.run_once(attention(), (q[:n], k[:n], v[:n]), {}, options)[0] for n in (None, 1))
    assert torch.equal(whole[:1], alone)


@needs_gpu
@every_dtype
@pytest.mark.parametrize("d", [64, 128, 256])
def test_the_tiles_of_large_problems(dtype, d):
    keep = (torch.arange(1100) >= torch.tensor([[0], [300], [999]]))[:, None, None]
    args = qkv(3, 16, 1100, 1100, d, kv_heads=4, dtype=dtype)
    check(causal, *args, kernel="flash")
    check(masked(MASKS["left padding"][0], "min"), *args, keep, kernel="flash")


@needs_gpu
@both_kernels
def test_more_than_65535_heads(kernel):
    check(causal, *qkv(300, 256, 3, 5, 16, dtype=HALF), kernel=kernel)


@needs_gpu
@both_kernels
@pytest.mark.parametrize("shift", [0, 1])
def test_offsets_past_2_to_the_31(kernel, shift):
    """Along the batch for q and v, the keys for k, and the queries for the mask. A shift rules out TMA."""
    memory, bits = (torch.empty((1 << 31) + (1 << 26), dtype=t, device="cuda") for t in (HALF, torch.bool))
    far, step = (1 << 31) + 4096, (1 << 25) + (1 << 19)
    strides = (far, 0, 16, 1), (16, 0, step, 1), (far, 0, 16, 1)
    views = [memory.as_strided((2, 1, 65, 16), s, shift + 8192 * n) for n, s in enumerate(strides)]
    views.append(bits.as_strided((65, 65), (step, 1)))
    dense = [*qkv(2, 1, 65, 65, 16, dtype=HALF, device="cuda"), torch.rand(65, 65, device="cuda") > 0.3]
    for view, values in zip(views, dense, strict=True):
        view.copy_(values)
    fn, options = masked(lambda i, j, keep: keep), {"kernel": kernel, "triton.cudagraphs": True}
    got, _ = attnfuse.api.run_once(
        lambda q, k, v, m: (q @ k.mT / 4).masked_fill(~m, -INF).softmax(-1) @ v, views, {}, options
    )
    torch.testing.assert_close(got, fn(*dense), rtol=0, atol=0.03)
