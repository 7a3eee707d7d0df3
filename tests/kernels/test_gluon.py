"""The Gluon kernels, by the checks of the portable ones. With no GPU they run in `tests/simulator.py`."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from triton.compiler.errors import CompilationError

import attnfuse
from attnfuse import flash_attn_interface as FA3
from attnfuse.cost_model import ours
from attnfuse.ir.attention import Attention, Mask
from attnfuse.ir.build import apply
from attnfuse.ir.call import Call
from attnfuse.ir.expr import KEY, QUERY, index, make
from attnfuse.ir.plan import Pins
from attnfuse.kernels import direct, families
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.sm90 import trust
from attnfuse.runtime import bind
from tests.front_door import loops, test_mla, test_paged, test_sdpa, test_servers, test_varlen
from tests.kernels import steer, test_backward, test_forward
from tests.kernels import test_large_logits as large
from tests.kernels.test_forward import HALF, LAYOUTS, hidden
from tests.support import DEVICE, GPU, INF, attention, causal, fixed, gradients, grid, masked, needs_gpu, qkv

pytestmark = pytest.mark.skipif(GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
FORWARD, BACKWARD, LATENT, SUMS = (
    f"attnfuse_{name}" for name in ("flash_gluon", "backward_gluon", "latent_gluon", "dq_from_sums")
)
HALVES = [torch.float16, *([torch.bfloat16] if GPU else [])]
N = 300


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Takes a Gluon kernel wherever one serves, and gives the names of the kernels that were launched."""
    names, launch = set(), Launch.__call__
    steer.take_gluon(monkeypatch.setattr)
    monkeypatch.setattr(Launch, "__call__", lambda self, *a: names.add(self.kernel.__name__) or launch(self, *a))
    monkeypatch.setattr(trust, "TESTED", (direct.RELEASE,))
    families.warn_of_gluon.cache_clear()
    return names


@pytest.fixture(params=["two passes", "fused"])
def fused(request, monkeypatch):
    steer.pin(monkeypatch.setattr, backward=request.param)
    return request.param == "fused"


def trains(ran, fn, *args, **options):
    test_backward.check(fn, *args, **options)
    assert {FORWARD, BACKWARD} <= ran


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("nq", "nk", "d", "dv"),
    [
        (1, 3, 64, 64),
        (257, 385, 40, 56),
        (130, 127, 128, 80),
        (65, 200, 192, 128),
        (129, 70, 256, 256),
        (33, 70, 512, 512),
    ],
)
def test_sizes(ran, dtype, nq, nk, d, dv):
    fn, args = masked(lambda i, j: j <= i + 20), qkv(1, 2, nq, nk, d, dv=dv, kv_heads=1, dtype=dtype)
    trains(ran, fn, *args)


@pytest.mark.repeat
@pytest.mark.parametrize(
    ("d", "dv"),
    [(64, 128), (128, 64), (160, 160), (96, 256), (256, 64), (136, 128), (320, 256), (192, 192), (64, 400), (392, 24)],
)
def test_unequal_widths(ran, d, dv):
    trains(ran, causal, *qkv(1, 2, 200, 200, d, dv=dv, dtype=HALF))


@pytest.mark.parametrize("d", [32, 64, 72, 96, 128])
@pytest.mark.crossed
def test_no_mask_and_whole_tiles(ran, fused, d):
    trains(ran, attention(), *qkv(1, 2, 256, 256, d, dtype=HALF))
    assert (SUMS in ran) == fused


def rising(d, dtype):
    """The logits of every other row leap with each tile of keys, by ever more. Those of the rest fall."""
    q, k, v = qkv(1, 1, 70, 640, d, dtype=dtype, device=DEVICE)
    q[..., 0], k[..., 0] = 8, torch.tensor([0, 2, 12, 30, 300]).repeat_interleave(128) * d**0.5 / 8
    q[..., 1::2, 0] = -8
    return q, k, v


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("d", [64, 128])
def test_logits_that_outgrow_the_maximum_so_far(ran, d, dtype):
    args = rising(d, dtype)
    compiled = test_backward.compiled(attention())
    out, exact = compiled(*args), attention()(*(x.double() for x in args))
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=torch.finfo(dtype).eps)
    args[0][..., ::2, 0] = -8
    assert FORWARD in ran and torch.equal(compiled(*args)[..., 1::2, :], out[..., 1::2, :])


AT = torch.arange(N)
LEFT_PADDED = (torch.tensor([[0], [170]]) <= AT)[:, None, None]
BLOCKS = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool()[AT[:, None] // 128, AT // 128]
MASKS = {
    "window": (lambda i, j: (j <= i) & (i - j < 140),),
    "left padding": (lambda i, j, keep: (j <= i) & keep, LEFT_PADDED),
    "blocks from a tensor": (lambda i, j, keep: keep, BLOCKS),
    "for each head": (lambda i, j, n: (j - i).abs() <= n[:, None, None] * (j % 2), torch.tensor([3, 150])),
}
MORE_MASKS = {
    "nothing for the first rows": (lambda i, j: j <= i - 140,),
    "floored": (lambda i, j: (j - i) // 5 % 3 != 1,),
    "lengths": (lambda i, j, n: j < n[:, None, None, None], torch.tensor([0, 133])),
    "documents": (lambda i, j, doc: (j <= i) & (doc[i] == doc[j]), torch.bucketize(AT, torch.tensor([4, 155]))),
}


def named(first, more):
    return [*first, *(pytest.param(name, marks=pytest.mark.repeat) for name in more)]


@pytest.mark.parametrize("name", named(MASKS, MORE_MASKS))
def test_masks(ran, name):
    predicate, *extras = (MASKS | MORE_MASKS)[name]
    args = qkv(
        2 if name in ("left padding", "lengths") else 1, 2, N, N, 64 + 64 * (len(name) % 2), kv_heads=1, dtype=HALF
    )
    trains(ran, masked(predicate, "min"), *args, *extras)


@pytest.mark.parametrize(
    ("name", "d", "shares"), [("window", 128, 3), ("for each head", 64, 2), ("left padding", 192, 16)]
)
@pytest.mark.crossed
def test_programs_that_share_a_key_tile(ran, fused, name, d, shares, monkeypatch):
    steer.pin(monkeypatch.setattr, shares=shares)
    predicate, *extras = MASKS[name]
    trains(ran, masked(predicate, "min"), *qkv(2, 2, N, N, d, dv=min(d, 128), kv_heads=1, dtype=HALF), *extras)
    assert "attnfuse_sum_shares" in ran


@pytest.mark.parametrize(("nq", "nk", "d"), [(20, 4400, 64), (4300, 30, 128), (200, 330, 256)])
def test_a_mask_as_bits_and_beyond_their_reach(ran, nq, nk, d):
    keep = torch.rand(1 + (d == 256), 1, nq, nk) < 0.5
    keep[..., 128:256, :], keep[..., 128:256] = True, True  # a run of full tiles, between edges
    args = qkv(len(keep), 1 + (d == 256), nq, nk, d, dtype=HALF)
    trains(ran, masked(lambda i, j, keep: keep & (j <= i + nk - 40), "min"), *args, keep)
    assert "attnfuse_edge_bits" in ran


PROGRAMS = test_forward.PROGRAMS | {
    "soft cap": (test_forward.PROGRAMS["soft cap"][0], LEFT_PADDED[1:, ..., 160:]),
    "bias": (test_forward.PROGRAMS["bias"][0], fixed(2, 140, 140)),
}


@pytest.mark.parametrize("name", named(["soft cap", "bias"], ["alibi", "table", "temperature", "sigmoid"]))
def test_score_programs(ran, name):
    program, extra = PROGRAMS[name]
    trains(ran, attention(program), *qkv(1, 2, 140, 140, 64, kv_heads=1, dtype=HALF), extra)


def _distance(s):
    return grid(s)[1] - grid(s)[0]


def _by_axes(s, rows, columns):
    return s + (rows[..., None] + columns[..., None, :]).flatten(-2)


BIASES = {  # a program, the shapes of its tensors, and how their tiles come
    "in place": (lambda s, x: s + x, [(2, 270, 144)], "fetched"),
    "a corner": (lambda s, x: s + x[:, 8:278, 16:160], [(2, 300, 160)], "fetched"),
    "in fp32": (lambda s, x: s + x.to(s.dtype), [(2, 270, 144)], "fetched"),
    "by distance": (lambda s, x: s + x[:, _distance(s).clamp(-150, 100) + 150], [(2, 251)], "written"),
    "by a sum": (lambda s, x: s + x[:, (grid(s)[0] + grid(s)[1]).clamp(max=299)], [(2, 300)], "written"),
    "by axes": (_by_axes, [(2, 2, 270, 12), (2, 2, 270, 12)], "loaded"),
    "by whole bits of the key": (_by_axes, [(2, 2, 270, 9), (2, 2, 270, 16)], "loaded"),
}


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("d", [32, 64, 128])
@pytest.mark.crossed
def test_biases(ran, fused, name, d, monkeypatch):
    from attnfuse.kernels.sm90 import launches

    (program, shapes, how), found, prepare = BIASES[name], [], launches.prepare
    monkeypatch.setattr(launches, "prepare", lambda *args: found.append(prepare(*args)) or found[-1])
    tensors = [torch.randn(shape).to(torch.float32 if "fp32" in name else HALF) for shape in shapes]
    trains(ran, attention(program), *qkv(2, 2, 270, 144, d, dtype=HALF), *tensors)
    assert {bool(bias) for bias in found} == {how != "loaded"} and ("attnfuse_write_bias" in ran) == (how == "written")


def test_a_gathered_bias_in_short_windows(ran, monkeypatch):
    fn = attention(lambda s, rows, columns: s + (rows[..., :, None] + columns[..., None, :]).flatten(-2))
    (b, h), plans = (50, 12) if GPU else (1, 2), steer.plans(monkeypatch.setattr)
    args = *qkv(b, h, 81, 81, 64, dtype=HALF, device=DEVICE), *torch.randn(2, b, h, 81, 9).to(DEVICE, HALF)
    compiled = test_backward.compiled(fn, block_sizes={"block_q": 64, "block_kv": 32})
    first, exact = compiled(*args), fn(*(x.double() for x in args))
    assert plans[0]["forward"].resident == 3 and (first - exact).abs().max() <= 2 * (fn(*args) - exact).abs().max()
    assert all(torch.equal(compiled(*args), first) for _ in range(1000 if GPU else 1))


def test_a_bias_by_distance_is_written_as_a_strip(ran, monkeypatch):
    from attnfuse.kernels.sm90 import launches

    found, prepare = [], launches.prepare
    monkeypatch.setattr(launches, "prepare", lambda *args: found.append(prepare(*args)) or found[-1])
    fn, table = attention(lambda s, x: s + x[:, _distance(s) + 389]), torch.randn(2, 389 + 250).to(HALF)
    trains(ran, lambda *args: fn(*args[:3], table.to(DEVICE)), *qkv(2, 2, 390, 250, 64, dtype=HALF))
    assert [bias.view.shape[-2:] for bias in found] == [(128, 640)] * 2


@pytest.mark.parametrize("layout", ["transposed", "odd rows", "expanded"])
def test_a_bias_that_the_copy_engine_cannot_address(ran, layout):
    """As an eager door may be given one. One that is only expanded must not be written out."""
    q, k, v = qkv(1, 2, 130, 140, 64, dtype=HALF, device=DEVICE)
    bias = torch.randn(2, 141, 141, device=DEVICE).to(HALF)
    bias = {"transposed": bias.mT, "odd rows": bias, "expanded": bias[:, :1].expand(2, 141, 141)}[layout][:, :130, 1:]
    logits = apply("add", HALF, make("score", (), HALF), make("load", (index(1), index(QUERY), index(KEY)), HALF, 0))
    call = Call(Attention(logits, Mask(), logits, logits, "redo", False, None, (0, 1, 2)), pins=Pins("flash"))
    (out,) = bind.forward(call, tensors := [q / 8, k, v, bias], [])(*tensors)
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), bias.double())
    torch.testing.assert_close(out.double(), want, rtol=0, atol=2 * torch.finfo(HALF).eps)
    assert FORWARD in ran and ("attnfuse_write_bias" in ran) == (layout != "expanded")


@pytest.mark.parametrize("name", ["over a norm of each key", "no value at a score of 0"])
@pytest.mark.crossed
def test_a_program_that_is_not_finite_on_padding(ran, fused, name):
    trains(ran, *test_backward.singular(name, 64, HALF))


@pytest.mark.repeat
@pytest.mark.parametrize("d", [64, 128])
def test_a_program_that_loads_with_no_mask_and_whole_tiles(ran, d):
    program, table = PROGRAMS["table"]
    trains(ran, attention(lambda s: program(s, table.to(s.device))), *qkv(1, 2, 256, 256, d, dtype=HALF))


@pytest.mark.parametrize("fused", ["fused"], indirect=True)
@pytest.mark.parametrize("how", ["torch", pytest.param("option", marks=pytest.mark.repeat)])
def test_the_reproducible_form_is_forced(ran, fused, how, monkeypatch):
    plans = steer.plans(monkeypatch.setattr)
    fn, keep = masked(lambda i, j, keep: keep), torch.rand(200, device=DEVICE) > 0.3
    args = *qkv(1, 1, 130, 200, 64, dtype=HALF, device=DEVICE), keep
    weight = torch.randn_like(args[0])
    want = gradients(fn, [x.float() for x in args[:3]] + [keep], weight)[1:]
    with torch.enable_grad():
        leaves = [x.requires_grad_() for x in args[:3]]
        out = test_backward.compiled(fn, then="eager", deterministic=how == "option")(*leaves, keep)
    torch.use_deterministic_algorithms(how == "torch", warn_only=True)
    try:
        got = torch.autograd.grad(out, leaves, weight)
    finally:
        torch.use_deterministic_algorithms(False)
    assert {BACKWARD, SUMS} <= ran and plans[-1]["dkv"].abreast
    torch.testing.assert_close([x.float() for x in got], want, rtol=0, atol=8 * torch.finfo(HALF).eps)


@pytest.mark.parametrize(("name", "d"), [("window", 72), ("blocks from a tensor", 64), ("for each head", 128)])
@pytest.mark.parametrize("fused", ["fused"], indirect=True)
def test_an_ordered_sum(ran, fused, name, d, monkeypatch):
    plans, (predicate, *extras) = steer.plans(monkeypatch.setattr), MASKS[name]
    trains(ran, masked(predicate, "min"), *qkv(2, 2, N, N, d, kv_heads=1, dtype=HALF), *extras, deterministic=True)
    assert plans[-1]["dkv"].abreast


@needs_gpu
@pytest.mark.parametrize(("name", "d"), [("none", 64), ("causal", 128), ("window", 96), ("documents", 40)])
@pytest.mark.parametrize("fused", ["fused"], indirect=True)
def test_an_ordered_sum_is_the_same_in_each_run_and_batch(ran, fused, name, d):
    """Also beside a carve-out, which leaves so few programs that most jobs wait for one."""
    document = torch.bucketize(torch.arange(2100), torch.tensor([70, 1300])).cuda()
    predicates = {"causal": lambda i, j: j <= i, "window": lambda i, j: (i - j).abs() < 500}
    predicates["documents"] = lambda i, j: document[i] == document[j]
    compiled = test_backward.compiled(masked(predicates[name]) if name != "none" else attention(), deterministic=True)
    args = qkv(3, 8, 2100, 2100, d, kv_heads=4, dtype=HALF, device=DEVICE)
    first = gradients(compiled, args, args[0])
    for count in [None] * 100 + [125]:
        with carve_out(count):
            assert all(map(torch.equal, gradients(compiled, args, args[0]), first))
    alone = gradients(compiled, [x[:1] for x in args], args[0][:1])
    assert SUMS in ran and all(torch.equal(a, b[:1]) for a, b in zip(alone, first, strict=True))


@contextmanager
def carve_out(count):
    torch._C._set_sm_carveout_experimental(count)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("heads", [2, 140] if GPU else [1, 3])
def test_a_carve_out_counts_from_the_next_call_on(ran, heads, monkeypatch):
    """With a counter of tickets, and with too few for one."""
    from attnfuse.kernels.sm90 import persistent

    grids, grid_now = [], persistent._Persistent.grid_now
    monkeypatch.setattr(persistent._Persistent, "grid_now", lambda self: grids.append(grid_now(self)) or grids[-1])
    args = [x.transpose(1, 2) for x in qkv(1, heads, 200, 200, 128, dtype=HALF, device=DEVICE)]
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    *_, want = (attnfuse.functional.flash_attn_func(*args) for _ in range(1 + 2 * GPU))
    with carve_out(persistent._multiprocessors(args[0].device) - 1):
        assert torch.equal(attnfuse.functional.flash_attn_func(*args), want)
    assert grids[0][0] > 1 == grids[-1][0] and ("attnfuse_clear" in ran) == (heads > 2)


@pytest.mark.parametrize(
    "case",
    [
        (1, [140, 0], (130, 2, 1, 64), {"causal": True}),
        (24, [300, 3], (70, 1, 1, 72), {}),
        (64, [400, 129], (5, 2, 1, 96), {"window_size": (200, 0), "alibi_slopes": (2,)}),
        (256, [390], (140, 1, 1, 128), {"causal": True}),
        *([(size, [3000, 1100], (1030, 16, 4, 128), {"causal": True}) for size in (1, 16, 64)] if GPU else []),
        *([(size, [700], (300, 2, 1, d), {}) for size, d in ((16, 256), (64, 512), (8, 32))] if GPU else []),
    ],
)
def test_paged_prompts(ran, case, monkeypatch):
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    test_paged.test_paged(loops.HALF, *case)
    assert FORWARD in ran


@pytest.mark.parametrize("size", [16, 64])
def test_a_ragged_batch_in_pages_of_which_some_are_given_away(ran, size, monkeypatch):
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    queries, keys, window = [1, 0, 150], [400, 9, 290], {"window_size": (260, 0)}
    q, sequences = loops.randn(loops.HALF, sum(queries), 2, 64), test_paged.history(loops.HALF, keys, 1, 64)
    k, v, table = loops.paged(loops.HALF, sequences, size, 400 // size + 1, 1, 64)
    k[table[0, 128 // size], :11] = v[table[0, 128 // size], :11] = torch.nan
    table[0, : 128 // size] = -1
    ends = loops.offsets(loops.HALF, queries), loops.offsets(loops.HALF, keys)
    loops.assert_accurate(
        lambda q: attnfuse.functional.flash_attn_varlen_func(q, k, v, *ends, 150, 400, block_table=table, **window),
        lambda q: torch.cat(test_paged.over(sequences, **window)(q.split(queries))[0]),
        q,
    )
    assert FORWARD in ran


SERVED = {
    "chunks": lambda: test_servers.test_dense_with_chunks_and_sinks(loops.HALF, 70, 150, True, 48),
    "unused tokens": lambda: test_servers.test_unused_tokens_get_zeros_whatever_they_hold(loops.HALF, True, 0),
    "a step": lambda: test_servers.test_a_step_of_vllm(loops.HALF, FA3.flash_attn_varlen_func, 16, 1, 32, lambda: None),
    "by heads": lambda: test_sdpa.test_the_operators_keep_to_their_meta_kernels_and_conventions((0, 2, 1, 3)),
}


@pytest.mark.parametrize("name", SERVED)
def test_what_servers_and_pytorch_pass(ran, name, monkeypatch):
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    SERVED[name]()
    assert FORWARD in ran and (BACKWARD in ran) == (name != "a step")


def test_a_sink_and_rows_that_see_no_key(ran):
    def fn(q, k, v, keep, sinks):
        scores = (q @ k.mT / 8).masked_fill(~keep, -INF)
        return torch.cat([scores, sinks.view(2, 1, 1).expand(2, 2, 70, 1)], -1).softmax(-1)[..., :-1] @ v

    keep = (torch.arange(N) < torch.tensor([[260], [0]]))[:, None, None]
    trains(ran, fn, *qkv(2, 2, 70, N, 64, kv_heads=1, dtype=HALF), keep, torch.randn(2).to(HALF))


@pytest.mark.parametrize("fused", ["fused"], indirect=True)
@pytest.mark.parametrize("keys", [128, pytest.param(256, marks=pytest.mark.repeat)])
def test_dropout_is_the_same_in_every_pass(ran, fused, keys):
    def fn(q, k, v):
        return F.dropout((q @ k.mT / 8).softmax(-1), 0.3) @ v

    q, k, v = qkv(1, 2, 140, keys, 128, dv=keys, dtype=HALF, device=DEVICE)
    torch.manual_seed(1)
    kept = test_backward.compiled(fn)(q * 0, k, torch.eye(keys, device=DEVICE).to(HALF).expand_as(v).contiguous()) != 0
    assert 0.68 < kept.float().mean() < 0.72
    torch._dynamo.reset()
    torch.manual_seed(1)
    trains(ran, fn, q, k, v, reference=lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.7) @ v)
    assert (SUMS in ran) == (keys == 128)


def test_nan_spreads_as_in_eager(ran):
    q, k, v = qkv(1, 3, 20, 20, 64, dtype=HALF)
    q[0, 0, 3, 0], k[0, 1, 12, 0], v[0, 2, 0, 5] = INF, torch.nan, torch.nan
    test_forward.check(causal, q, k, v, kernel="flash")
    assert FORWARD in ran


def test_one_buffer(ran):
    fn = lambda x: causal(*x.permute(2, 0, 3, 1, 4))  # noqa: E731
    trains(ran, fn, torch.randn(1, 140, 3, 2, 64).to(HALF), kernel="packed_qkv")


@pytest.mark.parametrize("d", [64, 72, pytest.param(128, marks=pytest.mark.repeat)])
def test_varlen_batches(ran, d, monkeypatch):
    steer.pin(monkeypatch.setattr, shares=1 + (d == 64), reproducible=d == 72, backward="fused" * (d == 72))
    monkeypatch.setattr(ours, "KERNELS", ("flash",))
    options = {"causal": True} if d < 128 else {"window_size": (130, 2), "softcap": 2.0, "alibi_slopes": (5, 2)}
    test_varlen.test_varlen(loops.HALF, [140, 0, 1, 3, 129], [140, 5, 200, 0, 127], (2, 1, d), options)
    assert {FORWARD, BACKWARD} <= ran


@pytest.mark.parametrize("fused", ["fused", pytest.param("two passes", marks=pytest.mark.repeat)], indirect=True)
def test_a_shared_rope_key(ran, fused):
    test_mla.test_prefill(loops.HALF, (1, 131, 140), (2, 2, 128, 64, 128), {"causal": True})
    assert {FORWARD, BACKWARD} <= ran and (SUMS in ran) == fused


@pytest.mark.parametrize(
    "case",
    [
        (16, [200, 0, 1], (1, 70, 512, 64), False, {"num_splits": 2}),
        (64, [200], (1, 64, 512, 64), False, {"num_splits": 1}),
        (None, [193, 2], (2, 20, 448, 32), True, {"causal": True, "num_splits": 1}),
        *([(64, [4000, 777], (1, 128, 512, 64), False, {}), (16, [170], (1, 64, 512, 0), False, {})] if GPU else []),
    ],
)
def test_latent_decode(ran, case):
    test_mla.test_decode(loops.HALF, *case)
    assert LATENT in ran


@pytest.mark.parametrize("layout", ["odd offset", "padded rows"])
def test_what_the_copy_engine_cannot_address_takes_the_portable_kernels(ran, layout):
    """The graph is traced for aligned operands, and its summaries for the Gluon kernels' tiles."""
    fn, keep = masked(lambda i, j, keep: keep), torch.rand(70, device=DEVICE) > 0.3
    args = qkv(1, 1, 70, 70, 64, dtype=HALF, device=DEVICE)
    compiled = test_backward.compiled(fn, **{"triton.cudagraphs": True})
    want = gradients(compiled, (*args, keep))
    assert {FORWARD, BACKWARD} <= ran
    ran.clear()
    got = gradients(compiled, (*map(LAYOUTS[layout], args), keep))
    assert {"attnfuse_flash", "attnfuse_backward_dkv"} <= ran and not {FORWARD, BACKWARD} & ran
    torch.testing.assert_close(got, want, rtol=0, atol=16 * torch.finfo(HALF).eps)


def test_a_kernel_that_does_not_compile_leaves_the_work_to_the_portable_one(ran, monkeypatch):
    from attnfuse.kernels.sm90 import persistent

    def fail(self, *_):
        tries.append(self.kernel.__name__)
        raise CompilationError("source", None) from AttributeError("no such\nfunction")

    tries = []
    monkeypatch.setattr(persistent, "_failed", set())
    monkeypatch.setattr(persistent.GluonLaunch, "_start", fail)
    monkeypatch.setattr(persistent.GluonLaunch, "_interpret", persistent.GluonLaunch._compile)
    with pytest.warns(UserWarning, match=r"did not compile \(AttributeError: no such function\)") as told:
        test_backward.check(causal, *qkv(1, 1, 20, 20, 64, dtype=HALF))
    assert {FORWARD, BACKWARD, "attnfuse_flash", "attnfuse_backward_dkv"} <= ran
    test_backward.check(causal, *qkv(1, 1, 21, 21, 64, dtype=HALF))
    assert tries == [FORWARD, BACKWARD] and len([each for each in told if "Gluon" in str(each.message)]) == 1


ROWS = {
    "one row for all": lambda x: x[:, :, :1].expand(x.shape),
    "overlapping rows": lambda x: x.as_strided(x.shape, (*x.stride()[:2], 1, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS | ROWS)
def test_the_report_says_which_ran(ran, layout):
    q, k, v = qkv(2, 2, 24, 24, 64, dtype=HALF, device=DEVICE)
    args = q, k, (LAYOUTS | ROWS)[layout](v)
    (site,) = attnfuse.explain(causal, kernel="flash")(*args).sites
    test_backward.compiled(causal)(*args)
    assert (
        site.reason.endswith("; forward in Gluon")
        == (FORWARD in ran)
        == (layout not in (*ROWS, "odd offset", "padded rows"))
    )


@pytest.mark.parametrize("rows_first", [True, False])
def test_the_report_of_rows_and_channels_cut_from_one_axis(ran, rows_first):
    def fn(q, k, flat):
        return causal(q, k, flat.unflatten(-1, (24, 64)) if rows_first else flat.unflatten(-1, (64, 24)).mT)

    q, k, v = qkv(2, 2, 24, 24, 64, dtype=HALF, device=DEVICE)
    (site,) = attnfuse.explain(fn, kernel="flash")(q, k, v.flatten(2)).sites
    test_backward.compiled(fn)(q, k, v.flatten(2))
    assert site.reason.endswith("; forward in Gluon") and FORWARD in ran


@needs_gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_many_jobs_for_each_program(ran, d):
    keep = (torch.arange(1100) >= torch.tensor([[0], [300], [999]]))[:, None, None]
    args = qkv(3, 16, 1100, 1100, d, kv_heads=8, dtype=HALF)
    trains(ran, attention(lambda s, keep: s + hidden(s, keep) * torch.finfo(HALF).min), *args, keep)
    trains(ran, masked(lambda i, j: (i - j).abs() < 300), *args)


@needs_gpu
@pytest.mark.parametrize(("d", "dv"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_a_thousand_varlen_launches_agree(ran, fused, d, dv):
    """Only a fused dq may differ, by the order of its sums."""
    ends = loops.offsets(loops.HALF, [700, 0, 1, 129, 1025, 63, 300, 0, 257])
    args = [torch.randn(2475, heads, size, device="cuda").to(HALF) for heads, size in ((24, d), (8, d), (8, dv))]
    weight = torch.randn(2475, 24, dv, device="cuda")

    def attend(q, k, v):
        return attnfuse.functional.mla_varlen_attention(q, k, v, ends, ends, 1025, 1025, causal=True)

    first, differences = gradients(attend, args, weight), torch.zeros(4, device="cuda")
    for _ in range(1000):
        again = gradients(attend, args, weight)
        differences = differences.maximum(torch.stack([(a - b).abs().max() for a, b in zip(again, first, strict=True)]))
    assert {FORWARD, BACKWARD} <= ran and not differences[[0, 2, 3]].any()
    assert differences[1] <= (SUMS in ran) * torch.finfo(HALF).eps * first[1].abs().max()


@needs_gpu
def test_a_thousand_latent_decodes_agree(ran):
    q, cache = (torch.randn(shape, device="cuda").to(HALF) for shape in ((90, 1, 128, 576), (90, 1500, 1, 576)))
    lengths = torch.randint(1500, (90,), dtype=torch.int32, device="cuda")
    first, *rest = (attnfuse.functional.mla_decode(q, cache, None, lengths, 512) for _ in range(1001))
    assert LATENT in ran and all(torch.equal(first, again) for again in rest)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [1e6, -3e7, 1e10])
@pytest.mark.parametrize("d", [56, 128])
@pytest.mark.crossed
def test_large_logits(ran, fused, dtype, size, d):
    causal = d == 128
    args = large.tied(size, dtype, 201, d)
    compiled, _ = large.fused(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True), kernel="flash"
    )
    got = gradients(compiled, args)
    large.assert_right(got, large.causal if causal else large.written(lambda s: s), args)
    assert {FORWARD, BACKWARD} <= ran
