"""The two functions that transformers calls, one call at a time."""

import functools
import gc
import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import masking_utils as library

from attnfuse.cost_model import profiles
from attnfuse.hf import calls, sparse
from attnfuse.hf.interface import attention
from attnfuse.hf.lazy import LazyMask
from attnfuse.hf.masks import make_mask
from attnfuse.runtime import dispatch, pytorch
from tests.front_door.hf_support import Calls, assert_close, take
from tests.support import DEVICE, DTYPES, GPU, INF, Spy, gradients, qkv, repeat_kv

LAYER = torch.nn.Identity()
CAUSAL, EVERY = library.causal_mask_function, library.bidirectional_mask_function


@pytest.fixture(params=["kernels", "pytorch"])
def route(request, monkeypatch):
    monkeypatch.setattr(pytorch, "ROWS", 16)
    return take(request.param, monkeypatch)


def operands(nq, nk, b=2, **more):
    return qkv(b, 2, nq, nk, kv_heads=1, device=DEVICE, **more)


def reference(seen, q, k, v, bias=0.0, sink=None, cap=None):
    k, v = (repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = (((scores / cap).tanh() * cap if cap else scores) + bias).masked_fill(~seen, torch.finfo(q.dtype).min)
    if sink is not None:
        scores = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    return ((scores.softmax(-1)[..., : k.shape[2]] * seen) @ v).transpose(1, 2)


def assert_trains_like(ours, theirs, args):
    for got, want in zip(gradients(ours, args), gradients(theirs, args), strict=True):
        assert_close(got, want)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def padding(keys, *spans):
    return tensor([[start <= key < stop for key in range(keys)] for start, stop in spans])


def labelled(*rows):
    return library.packed_sequence_mask_function(tensor(rows))


# Queries, keys, whether it must be written out, and the rest of the arguments.
MASKS = {
    "all padding": lambda: (20, 20, False, {"attention_mask": padding(20, (0, 0), (17, 20))}),
    "one key": lambda: (3, 1, False, {"mask_function": EVERY, "attention_mask": padding(1, (0, 0), (0, 1))}),
    "static cache": lambda: (18, 40, False, {"q_offset": tensor(3), "attention_mask": padding(21, (0, 21), (5, 21))}),
    "sliding cache": lambda: (
        *(18, 22, False),
        {"mask_function": library.sliding_window_causal_mask_function(5), "q_offset": 30, "kv_offset": 26},
    ),
    "chunks in a cache": lambda: (
        *(18, 22, False),
        {"mask_function": library.chunked_causal_mask_function(5, tensor([0, 2])), "q_offset": 7, "kv_offset": 3},
    ),
    "two-sided documents": lambda: (
        *(20, 20, False),
        {"mask_function": library.and_masks(EVERY, labelled([0] * 17 + [1] * 3, [0] + [1] * 19))},
    ),
    "labels that recur": lambda: (
        *(4, 4, True),
        {"mask_function": library.and_masks(CAUSAL, labelled([0, 1, 0, 1], [1, 0, 0, 1])), "use_vmap": True},
    ),
    "a prefix": lambda: (
        *(20, 20, True),
        {"mask_function": library.or_masks(CAUSAL, lambda b, h, i, j: j < 6 + b), "use_vmap": True},
    ),
    "an overlay on padding": lambda: (
        *(20, 20, True),
        {
            "mask_function": library.and_masks(CAUSAL, lambda b, h, i, j: (i - j) % 3 == 0),
            "attention_mask": padding(20, (0, 20), (4, 18)),
        },
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, route):
    queries, keys, dense, given = MASKS[name]()
    mask = make_mask(2, queries, keys, **given, device=DEVICE)
    seen = library.sdpa_mask(2, queries, keys, **given, allow_is_causal_skip=False, device=DEVICE)
    args = operands(queries, keys, dv=4)
    assert_trains_like(lambda *x: attention(LAYER, *x, mask)[0], lambda *x: reference(seen, *x), args)
    assert (mask.visible.dense is not None, mask.written) == (dense, None)
    assert torch.equal(mask == 0, seen)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_part_at_once_over_several_tiles(dtype, route):
    n, cap = 140, 2.0
    parts = library.sliding_window_causal_mask_function(70), labelled([0] * 100 + [1] * 40)
    given = {"mask_function": library.and_masks(*parts), "device": DEVICE}
    given["attention_mask"] = padding(n, (9, n))
    mask, seen = make_mask(1, n, n, **given, dtype=dtype), library.sdpa_mask(1, n, n, **given)
    extras = (torch.randn(shape).to(DEVICE, dtype) for shape in ((1, 1, n, n), (1, 2, n, 1)))
    args = *operands(n, n, 1, dtype=dtype), *extras

    def ours(q, k, v, bias, sinks):
        return attention(LAYER, q, k, v, mask, position_bias=bias, sinks=sinks, softcap=cap)[0]

    found = gradients(ours, args)
    eager, exact = (gradients(lambda *x: reference(seen, *x, cap), xs) for xs in (args, [x.double() for x in args]))
    for at, (got, theirs, true) in enumerate(zip(found, eager, exact, strict=True)):
        assert (got - true).abs().max() <= (3 if at else 2) * (theirs - true).abs().max() + 1e-5 * true.abs().max(), at


@pytest.mark.parametrize("dtype", DTYPES)
def test_left_padding_gives_zeros_and_no_gradient(dtype, route):
    mask = make_mask(1, 32, 32, attention_mask=padding(32, (9, 32)), dtype=dtype, device=DEVICE)
    out, *grads = gradients(lambda *x: attention(LAYER, *x, mask)[0], operands(32, 32, 1, d=64, dtype=dtype))
    for x in (out.transpose(1, 2), *grads):
        assert x.isfinite().all() and not x[:, :, :9].any() and x[:, :, 10:].any(-1).all()


@pytest.mark.parametrize("kind", ["boolean", "additive", "learned"])
def test_a_mask_for_each_head_with_empty_rows(kind, route):
    seen, bias = torch.rand(2, 2, 5, 7, device=DEVICE) < 0.6, torch.randn(2, 2, 5, 7, device=DEVICE)
    seen[0, 1, 2] = seen[1, 0, 0] = False
    args = operands(5, 7) + (bias,) * (kind == "learned")
    bias = 0.0 if kind == "boolean" else bias

    def ours(q, k, v, bias=bias):
        return attention(LAYER, q, k, v, seen if kind == "boolean" else torch.where(seen, bias, -math.inf))[0]

    assert_trains_like(ours, lambda q, k, v, bias=bias: reference(seen, q, k, v, bias), args)


def added(addend, q, k, v, cap=None):
    """As eager attention does it."""
    return reference(tensor([True]), q, k, v, addend, cap=cap)


@pytest.mark.crossed
@pytest.mark.parametrize("kind", ["given", "learned", "capped"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_a_row_that_lies_wholly_under_a_finite_addend(fill, kind, route):
    """The scores are whole numbers, so that adding -1e4 rounds nothing."""
    mask = torch.full((2, 1, 20, 20), fill, device=DEVICE).triu(1)
    mask[0, :, :, :3], mask[1, :, 18], mask[1, :, 18, 5] = fill, fill, -math.inf
    (q, k, v), cap = operands(20, 20, d=16), 3.0 if kind == "capped" and fill < -1e4 else None
    args = ((q.round() * 4, k.round(), v) if fill == -1e4 else (q, k, v)) + (mask,) * (kind == "learned")

    def ours(q, k, v, mask=mask):
        return attention(LAYER, q, k, v, mask, softcap=cap)[0]

    if GPU and route == "pytorch" and cap is None:
        pytest.skip("SDPA's GPU kernels lose such a row's sum of weights; training goes to ours")
    assert_trains_like(ours, lambda q, k, v, mask=mask: added(mask, q, k, v, cap), args)


def test_an_addend_that_rounds_large_scores_but_does_not_absorb_them():
    q, k, v = (x.cpu() for x in operands(6, 6))
    mask = torch.full((1, 1, 6, 6), -1e9)
    want = F.scaled_dot_product_attention(q * 100, k, v, mask, enable_gqa=True).transpose(1, 2)
    assert_close(attention(LAYER, q * 100, k, v, mask)[0], want)


def test_a_slice_of_a_mask_still_gives_zeros_for_left_padding(route):
    mask, args = make_mask(2, 5, 5, attention_mask=padding(5, (0, 5), (3, 5)), device=DEVICE), operands(4, 5)
    rows = mask[:, :, 1:]
    assert_close(attention(LAYER, *args, rows)[0], reference(rows == 0, *args))


def test_an_addend_of_ten_thousand_hides_no_key_with_a_larger_score(route):
    q, k, v = operands(3, 3, 1, d=16)
    q, k[:, :, 2] = torch.ones_like(q), 5000.0
    mask = torch.full((1, 1, 3, 3), -1e4, device=DEVICE).triu(1)
    assert_close(attention(LAYER, q, k, v, mask)[0], v[:, :, None, 2].expand(-1, 3, 2, -1))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_wide_mask_that_sinks_a_row_of_narrow_scores(dtype, route):
    args, mask = operands(4, 4, 1, dtype=dtype), torch.zeros(1, 1, 4, 4, device=DEVICE)
    mask[..., 1, :] = torch.finfo().min
    q, k, v = args[0] / 64, *args[1:]
    assert (attention(LAYER, q, k, v, mask)[0][0, 1] - v[0].float().mean(1)).abs().max() < 0.05


def test_beside_a_bias_a_row_of_padding_is_as_under_eager_and_sdpa(route):
    given = {"attention_mask": padding(20, (0, 0), (17, 20)), "device": DEVICE}
    mask, addend = make_mask(2, 20, 20, **given), library.eager_mask(2, 20, 20, **given)
    bias = torch.randn(1, 2, 20, 20, device=DEVICE)
    ours, args = lambda *x: attention(LAYER, *x, mask, position_bias=bias)[0], operands(20, 20)
    assert_close(ours(*args), added(bias + addend, *args))
    if route == "kernels" or not GPU:  # there SDPA's own backward is off
        assert_trains_like(ours, lambda *x: added(bias + addend, *x), args)


def test_a_compiled_step_knows_the_mask_of_a_static_cache_for_ours(monkeypatch):
    """Only the caller's own masks need the kernel that serves sunk rows."""
    take("kernels", monkeypatch)
    spy, args = Spy("aot_eager"), operands(1, 8)
    step = torch.compile(lambda mask, *x: attention(LAYER, *x, mask)[0], backend=spy, fullgraph=True)
    given = {"attention_mask": padding(4, (0, 0), (2, 4)), "allow_is_causal_skip": False, "device": DEVICE}
    mask = make_mask(2, 1, 8, q_offset=tensor(3), **given)
    assert_close(step(mask, *args), reference(mask == 0, *args))
    assert_close(step(mask.clone(), *args), added(mask, *args))


def test_offsets_may_count_cached_keys(route):
    args, mask = operands(3, 5), make_mask(2, 3, 5, q_offset=2, device=DEVICE)
    got = attention(LAYER, *args, mask, cu_seq_lens_q=tensor([0, 1, 3, 6]), cu_seq_lens_k=tensor([0, 3, 5, 10]))[0]
    seen = mask == 0
    seen[0, 0, 1:, :3] = False
    assert_close(got, reference(seen, *args))


def test_offsets_in_cross_attention_run_through_the_batch(route):
    given = {"cu_seq_lens_q": tensor([0, 1, 3, 5, 6]), "cu_seq_lens_k": tensor([0, 3, 4, 8, 8])}
    seen = tensor([[0, 1, 1], [2, 2, 3]])[:, None, :, None] == tensor([[0, 0, 0, 1], [2, 2, 2, 2]])[:, None, None]
    assert_trains_like(
        lambda *x: attention(LAYER, *x, None, **given)[0], lambda *x: reference(seen, *x), operands(3, 4)
    )


def test_with_no_mask_only_causality_counts_as_under_sdpa(route):
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention
    from transformers.models.llama.modeling_llama import LlamaAttention

    args, every = operands(6, 6), torch.ones(6, 6, dtype=torch.bool, device=DEVICE)
    assert_close(attention(LAYER, *args, None, is_causal=True)[0], reference(every.tril(), *args))
    for window in (5, (4, 2)):
        assert_close(attention(LAYER, *args, None, sliding_window=window)[0], reference(every, *args))
    for cls, seen in ((LlamaAttention, every.tril()), (BridgeTowerSelfAttention, every)):  # which refuses "sdpa"
        layer = cls.__new__(cls)
        layer.is_causal = True
        assert_close(attention(layer, *args, None)[0], reference(seen, *args))


def test_selected_keys(route):
    args, indices = operands(3, 3, 1), tensor([[[0, 2], [1, -1], [0, 2]]])
    got = attention(LAYER, *args, make_mask(1, 3, 3, device=DEVICE), indices=indices)[0]
    assert_close(got, reference(tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).bool(), *args))


@pytest.mark.parametrize("additive", [False, True])
def test_few_queries_read_only_their_selected_keys(route, monkeypatch, additive):
    monkeypatch.setattr(sparse, "_LAUNCHES", 0)
    (q, k, v), sinks = operands(2, 40), torch.randn(2, device=DEVICE)
    indices = tensor([[[5, 5, 39, -1], [40, 7, 30, 2]], [[-1, -1, 0, 0], [3, 2, 1, 39]]])
    picked = (indices[..., None] == torch.arange(40, device=DEVICE)).any(2)[:, None]
    seen = torch.ones(2, 1, 2, 40, dtype=torch.bool, device=DEVICE).tril(38)
    mask = torch.where(seen, torch.randn(40, device=DEVICE), torch.finfo(q.dtype).min) if additive else seen
    want = attention(LAYER, q, k, v, torch.where(picked, mask, -INF) if additive else seen & picked, s_aux=sinks)
    k[:, :, 20], v[:, :, 20] = torch.nan, torch.nan  # which a product with a weight of 0 would spread
    assert_close(attention(LAYER, q, k, v, mask, indices=indices, s_aux=sinks)[0], want[0])


def test_dropout(route):
    q, k, _ = operands(32, 32, 1)
    v, mask = torch.eye(32, device=DEVICE)[None, None], make_mask(1, 32, 32, device=DEVICE)
    whole = attention(LAYER, q, k, v, mask)[0]
    with torch.enable_grad():
        dropped = checkpoint(attention, LAYER, q, k, v.requires_grad_(), mask, 0.25, use_reentrant=False)[0]
        dropped.sum().backward()
    kept = dropped != 0
    assert abs(kept.sum() / (whole != 0).sum() - 0.75) < 0.06
    assert_close(dropped, whole * kept / 0.75)
    assert_close(v.grad[0, 0, :, 0], dropped.sum((0, 1, 2)))
    assert not torch.equal(attention(LAYER, q, k, v, mask, 0.25)[0] != 0, kept)


def test_autocast(route):
    (q, k, v), seen = operands(5, 5), torch.ones(5, 5, dtype=torch.bool, device=DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        got = attention(LAYER, q, k, v.half(), None)[0]
    assert torch.equal(got, attention(LAYER, q.half(), k.half(), v.half(), None)[0])
    assert (got - reference(seen, q, k, v)).abs().max() < 1e-2


def test_a_model_may_move_read_or_write_its_mask(route):
    args, mask = operands(5, 5), make_mask(2, 5, 5, device=DEVICE)
    assert isinstance(mask.to(torch.float16).contiguous().detach(), LazyMask) and mask.written is None
    seen = torch.cat([mask, mask], -1)[..., 5:] == 0
    assert torch.equal(seen[0, 0], torch.ones_like(seen[0, 0]).tril())
    mask[..., 4] = 0
    seen[..., 4] = True
    assert_close(attention(LAYER, *args, mask)[0], reference(seen, *args))


def test_writes_that_leave_no_mark_on_a_mask(route):
    args, mask = operands(5, 5), make_mask(2, 5, 5, device=DEVICE)
    seen = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril()
    mask.to(torch.float32, copy=True).zero_()
    assert_close(attention(LAYER, *args, mask)[0], reference(seen, *args))
    mask.data.zero_()
    assert_close(attention(LAYER, *args, mask)[0], reference(seen | True, *args))


@pytest.mark.parametrize("how", ["positions", "offsets", "one buffer"])
def test_a_mask_that_is_used_again_forgets_its_documents(how, route):
    args, mask, order = operands(8, 8, 1), make_mask(1, 8, 8, device=DEVICE), torch.arange(8, device=DEVICE)
    with torch.inference_mode():
        buffer = order[None].clone()
        for start in (3, 8, 5, 2):
            second = order >= start
            given = {"position_ids": (order - start * second)[None]}
            if how == "offsets":
                given = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), tensor([0, start, 8]))
            elif how == "one buffer":
                given["position_ids"] = buffer.copy_(given["position_ids"])
            seen = (second[:, None] == second).tril()
            assert_close(attention(LAYER, *args, mask, **given)[0], reference(seen, *args))


def test_a_mask_may_be_refilled_before_the_backward(route):
    seen = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=DEVICE).tril()

    def ours(*args):
        buffer = torch.where(seen, 0.0, -math.inf)
        out = attention(LAYER, *args, buffer)[0]
        buffer.zero_()
        return out

    assert_trains_like(ours, lambda *x: reference(seen, *x), operands(16, 16))


def test_a_selective_checkpoint_that_saves_the_work_on_a_mask(route):
    given = {"attention_mask": padding(5, (0, 5), (0, 3)), "device": DEVICE}
    mask, seen = make_mask(2, 5, 5, **given), library.sdpa_mask(2, 5, 5, **given)
    policy = functools.partial(create_selective_checkpoint_contexts, lambda context, op, *_, **__: not op.is_view)

    def layer(*args):
        return attention(LAYER, *args, mask)[0] + torch.arange(8, device=DEVICE).sin()

    def theirs(*args):
        return (reference(seen, *args) + torch.arange(8, device=DEVICE).sin()).sin()

    ours = functools.partial(checkpoint, lambda *x: layer(*x).sin(), use_reentrant=False, context_fn=policy)
    assert_trains_like(ours, theirs, operands(5, 5))


@pytest.mark.skipif(GPU, reason="an assertion that fails on a GPU ends the use of it")
def test_a_graph_refuses_offsets_that_are_for_other_tokens():
    def layer(offsets, *args):
        return attention(LAYER, *args, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0]

    with pytest.raises(RuntimeError, match="must end at the count of tokens"):
        torch.compile(layer, backend="aot_eager", fullgraph=True)(tensor([0, 3, 12]), *operands(5, 5, 1))


def test_a_step_over_a_static_cache_makes_its_mask_on_the_device():
    given = {"q_offset": tensor(3), "attention_mask": padding(4, (0, 4), (2, 4)), "device": DEVICE}
    with Calls() as calls:
        mask = make_mask(2, 1, 8, **given, allow_is_causal_skip=False)
    assert not calls.count("lift_fresh") and not calls.count("_local_scalar_dense")
    assert torch.equal(mask, library.eager_mask(2, 1, 8, **given))


def test_fake_tensors(route):
    with FakeTensorMode():
        out = attention(LAYER, *operands(5, 5), make_mask(2, 5, 5, device=DEVICE))[0]
    assert out.shape[:3] == (2, 5, 2)


def test_a_mask_is_not_kept_alive(route):
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=DEVICE)
    attention(LAYER, *operands(16, 16), mask)
    held = weakref.ref(mask)
    del mask
    gc.collect()
    assert held() is None


@pytest.mark.parametrize(("route", "backend"), [("kernels", "inductor"), ("pytorch", "aot_eager")], indirect=["route"])
def test_a_checkpointed_region_compiles(route, backend):
    def layer(q, k, v, sinks):
        mask = make_mask(2, 5, 5, attention_mask=keep, device=DEVICE)
        return checkpoint(lambda *x: attention(LAYER, *x, mask, s_aux=sinks)[0], q, k, v, use_reentrant=False)

    keep, args = padding(5, (0, 5), (2, 5)), (*operands(5, 5), torch.randn(2, device=DEVICE))
    assert_trains_like(torch.compile(layer, backend=backend, fullgraph=True), layer, args)


@pytest.fixture
def chosen(monkeypatch):
    """Lists what an H100 would run for tensors on the meta device."""
    found = []
    monkeypatch.setattr(calls, "uses_kernels", lambda q: True)
    monkeypatch.setattr(dispatch, "profile", lambda where: (profiles.target("h100"), False))

    def prepare(decided, *_):
        name = "scaled_dot_product" if decided.call.in_pytorch else f"attnfuse.{decided.call.pins.kernel}"
        return lambda tensors: found.append(name) or [tensors[0].transpose(1, 2)]

    monkeypatch.setattr(dispatch, "prepare", prepare)
    return found


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "given", "more", "expected"),
    [
        (4, 4096, 4096, {}, {}, "attnfuse."),
        (1, 16, 16, {}, {}, "attnfuse."),
        (1, 512, 512, {}, {}, "scaled_dot_product"),  # our two launches would keep the host longer
        (1, 8192, 8192, {"mask_function": library.sliding_window_causal_mask_function(1024)}, {}, "attnfuse."),
        (4, 4096, 4096, {"attention_mask": torch.ones(4, 4096, device="meta")}, {}, "attnfuse."),
        (4, 4096, 4096, {}, {"softcap": 30.0}, "attnfuse."),
        (8, 1, 4097, {"q_offset": 4096}, {}, "attnfuse."),  # cuDNN would make a plan at every step
    ],
)
def test_what_an_h100_runs(batch, queries, keys, given, more, expected, chosen):
    q, k = meta(batch, 32, queries, 128), meta(batch, 8, keys, 128)
    attention(LAYER, q, k, k, make_mask(batch, queries, keys, **given, device="meta"), **more)
    assert expected in chosen[0]


def test_training_under_the_callers_addend_does_not_go_to_sdpa(chosen):
    for trains in (False, True):
        q = meta(1, 2, 16, 64).requires_grad_(trains)
        with torch.enable_grad():
            attention(LAYER, q, q, q, meta(1, 1, 16, 16))
    assert ["attnfuse" in name for name in chosen] == [False, True]


def test_a_bias_is_charged_for_the_copy_that_our_kernels_read(chosen):
    q = meta(1, 12, 1024, 64)
    for bias in (meta(1, 12, 1024, 1024), meta(1, 1024, 1024, 12).permute(0, 3, 1, 2)):  # T5's lies as the second does
        attention(LAYER, q, q, q, position_bias=bias)
    assert ["attnfuse" in name for name in chosen] == [True, False]


@pytest.mark.parametrize("held", [torch.float16, torch.float32])
def test_a_gpus_sdpa_gets_a_bias_in_qs_type_at_an_aligned_address(held, monkeypatch):
    masks, q = [], meta(2, 8, 64, 64).half()
    monkeypatch.setattr(calls, "uses_kernels", lambda q: False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, mask, *_, **__: masks.append(mask) or q)
    monkeypatch.setattr("attnfuse.compilers.sdpa_is_hooked", lambda: False)
    for mask in (None, meta(2, 1, 1, 64).bool()):
        attention(LAYER, q, q, q, mask, position_bias=meta(1, 8, 99, 99).to(held)[..., 3:67, 3:67])
    assert [(x.dtype, x.storage_offset(), x.stride(2)) for x in masks] == [(torch.float16, 0, 64)] * 2


def test_deterministic_mode_does_not_count_on_cudnn(monkeypatch):
    """PyTorch then refuses it, and would take grouped heads under a mask to its math path."""
    monkeypatch.setattr(profiles, "of", lambda where: profiles.target("h100"))
    assert dispatch.profile(torch.device("cuda"))[0].sdpa == "cudnn"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert dispatch.profile(torch.device("cuda"))[0].sdpa == "flash"


@pytest.mark.parametrize("added", [None, "position_bias", "attention_mask"])
def test_a_reentrant_checkpoint_draws_its_dropout_in_one_way(added, chosen):
    for batch, length in itertools.product((1, 8, 32), (16, 128, 512, 2048)):
        for trains in (False, True):
            q = meta(batch, 12, length, 64).requires_grad_(trains)
            more = {added: meta(1, 12, length, length).requires_grad_(trains)} if added else {}
            with torch.set_grad_enabled(trains):
                attention(LAYER, q, q, q, dropout=0.1, **more)
        assert ("attnfuse" in chosen[-2]) == ("attnfuse" in chosen[-1]), (batch, length)


def test_context_parallelism_keeps_sdpa_or_raises(monkeypatch):
    def hooked(*args, **kwargs):  # as PyTorch's does, it replaces the function
        return 2 * original(*args, **kwargs)

    def layer(*args):
        return attention(LAYER, *args, None, is_causal=True)[0]

    take("kernels", monkeypatch)
    original, args, compiled = F.scaled_dot_product_attention, operands(5, 5), torch.compile(layer, backend=Spy())
    alone = compiled(*args)
    hooked.__module__ = "torch.distributed.tensor.experimental._attention"
    monkeypatch.setattr(F, "scaled_dot_product_attention", hooked)
    with Calls() as calls:
        assert_close(layer(*args), 2 * alone)
    assert not calls.count("attnfuse")
    assert_close(compiled(*args), 2 * alone)
    window = make_mask(2, 5, 5, mask_function=library.sliding_window_causal_mask_function(2), device=DEVICE)
    for mask, more in ((window, {}), (None, {"softcap": 1.0}), (None, {"sliding_window": 8})):
        with pytest.raises(NotImplementedError, match="context parallelism"):
            attention(LAYER, *args, mask, **more)


def test_unknown_keywords():
    from transformers.models.t5 import modeling_t5

    def eager_attention_forward(module, query, key, value, attention_mask, temperature=1.0, **kwargs):
        return kwargs.get("decay")

    class Layer(modeling_t5.T5LayerNorm):
        pass

    layer, args = Layer(1), (*operands(2, 2), None)
    attention(layer, *args, use_cache=True, output_router_logits=True, anything=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_t5, "eager_attention_forward", eager_attention_forward)
        for name in ("temperature", "decay", "block_indices"):
            with pytest.raises(NotImplementedError, match=f"Layer passes {name}"):
                attention(layer, *args, **{name: 2.0})
    with pytest.warns(UserWarning, match="ignoring mystery"):
        attention(layer, *args, mystery=2.0)


def _gated(out, **kwargs):
    return out * kwargs["output_gate"]


def _written_out(module, query, key, value, attention_mask, sliding_window=None, cache_position=None, **kwargs):
    return _gated(query[..., :sliding_window, :], **kwargs)


class FallsBack(torch.nn.Module):
    def forward(self, interface, *args, **kwargs):
        return (interface or _written_out)(self, *args, **kwargs)


class Branches(torch.nn.Module):
    def forward(self, name, interface, q, k, v, mask, chosen, **kwargs):
        if name in ("eager", "sdpa"):
            mask, chosen = mask & chosen, None
        return interface(self, q, k, v, mask, chosen_keys=chosen, **kwargs)


def test_a_keyword_matters_wherever_the_model_reads_it():
    args = *operands(4, 4), None
    for name in ("output_gate", "sliding_window"):
        with pytest.raises(NotImplementedError, match=f"FallsBack passes {name}"):
            FallsBack()(attention, *args, **{name: 2})
    want = attention(LAYER, *args)[0]
    assert torch.equal(FallsBack()(attention, *args, cache_position=tensor([0]), sliding_window=4)[0], want)
    with pytest.raises(NotImplementedError, match="Branches passes chosen_keys"):
        Branches()("attnfuse", attention, *args, tensor([True]))
    with pytest.warns(UserWarning, match="ignoring weights_of_the_loss"):
        assert torch.equal(Branches()("attnfuse", attention, *args, None, weights_of_the_loss=tensor([1]))[0], want)


_bound = functools.partial(_written_out)


class FallsBackOnAPartial(torch.nn.Module):
    def forward(self, interface, *args, **kwargs):
        return (interface or _bound)(self, *args, **kwargs)


def test_a_keyword_that_is_only_handed_on_means_nothing():
    args = *operands(4, 4), None
    with pytest.raises(NotImplementedError, match="passes output_gate"):
        FallsBackOnAPartial()(attention, *args, output_gate=2)
    with pytest.warns(UserWarning, match="ignoring head_mask"):
        got = FallsBack()(attention, *args, indices=tensor([7]), sinks=tensor([1.0, 1.0]), head_mask=tensor([0]))[0]
    assert torch.equal(got, attention(LAYER, *args)[0])


@pytest.mark.parametrize(("size", "addend"), [(1e6, 0.0), (1e10, 0.0), (1.0, 1e9)])
def test_gradients_at_large_logits(size, addend):
    def ours(q, k, v):
        return attention(LAYER, q, k, v, mask if addend else None, scaling=0.3)[0]

    def eager(q, k, v):
        return ((q @ k.mT * 0.3 + mask).softmax(-1) @ v).transpose(1, 2)

    (q, k, v), mask = operands(9, 9), torch.full((1, 1, 9, 9), addend, device=DEVICE)
    args = q * size**0.5, k * size**0.5, v
    assert_close(gradients(ours, args)[3], gradients(eager, args)[3])


def test_sdpa_is_not_called_where_its_kernels_are_off():
    args = qkv(2, 2, 5, 5, dtype=torch.float64)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_close(attention(LAYER, *args, None)[0], reference(torch.tensor(True), *args))


def test_dropping_every_weight():
    assert not attention(LAYER, *operands(2, 2), None, 1.0)[0].any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attention_mask": torch.ones(2, 4, dtype=torch.bool)}, r"attention_mask has the shape \(2, 4\)"),
        ({"attention_mask": torch.ones(2, 1, 2, 2, dtype=torch.long)}, "boolean or additive"),
        ({"position_bias": torch.ones(3, 2, 2)}, "position_bias has the shape"),
        ({"cu_seq_lens_q": torch.tensor([0, 4])}, "given together"),
        ({"cu_seq_lens_q": torch.tensor([0, 3]), "cu_seq_lens_k": torch.tensor([0, 4])}, "cu_seq_lens_q must rise"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 1, 4]), "cu_seq_lens_k": torch.tensor([0, 2, 4]), "is_causal": True},
            "must be equal",
        ),
        ({"dropout": 1.5}, "dropout must be"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(LAYER, *operands(2, 2), **given)
