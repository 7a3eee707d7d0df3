"""`attnfuse.functional.scaled_dot_product_attention`, and PyTorch's own switch for its flash operators."""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attnfuse.cost_model import profiles
from attnfuse.cost_model.contest import Contest
from attnfuse.functional import check_indices, indices
from attnfuse.functional import scaled_dot_product_attention as sdpa
from attnfuse.runtime import bind, dispatch, trials
from tests.front_door import loops
from tests.front_door.loops import HALF, assert_accurate, randn
from tests.support import DEVICE, GPU, fixed, needs_gpu


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Our kernels take all that they serve. Gives the passes that they were bound for."""
    found, profile = [], dispatch.profile
    monkeypatch.setattr(dispatch, "profile", lambda *args: (profile(*args)[0], True))
    for name in ("forward", "backward"):
        real = getattr(bind, name)
        monkeypatch.setattr(bind, name, lambda *args, name=name, real=real: found.append(name) or real(*args))
    bind.table.cache_clear()
    yield found
    bind.table.cache_clear()


def theirs(*args, **options):
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **options)


def by_hand(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    """In its operands' dtype, where PyTorch's math kernel would widen them."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if enable_gqa else x for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0) @ v


KEEP = fixed(2, 1, 20, 37) > 0
KEEP[0, 0, 3] = False
ADDED = torch.zeros(KEEP.shape).masked_fill(~KEEP, -math.inf)
CASES = {  # the shapes of q and of k, a mask, and options
    "causal from the top left": ((2, 2, 20, 16), (2, 2, 37, 16), None, {"is_causal": True}),
    "groups and a boolean mask": ((2, 4, 20, 16), (2, 2, 37, 16), KEEP, {"enable_gqa": True, "scale": -0.3}),
    "an added mask": ((2, 2, 20, 16), (2, 1, 37, 16), ADDED, {}),
    "a mask of rows": ((2, 2, 20, 16), (1, 2, 37, 16), KEEP[0, 0, :, :1], {}),
    "no batch": ((2, 20, 16), (2, 37, 16), ADDED[:, 0], {}),
    "no heads": ((20, 16), (37, 16), None, {}),
    "two batch dimensions": ((3, 2, 1, 20, 16), (3, 1, 1, 37, 16), KEEP, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(ran, name):
    rows, keys, mask, options = CASES[name]
    args = randn(HALF, *rows), randn(HALF, *keys), randn(HALF, *keys[:-1], 24)
    mask = mask if mask is None else mask.to(DEVICE)
    wide = [x.float() for x in args]
    torch.testing.assert_close(by_hand(*wide, mask, **options), theirs(*wide, mask, **options))
    assert_accurate(lambda *x: sdpa(*x, mask, **options), lambda *x: by_hand(*x, mask, **options), *args)
    assert ran == ["forward", "backward"]


@pytest.mark.parametrize("shape", [(1, 2, 20, 37), (2, 1, 1, 37)])
def test_a_bias_gets_its_gradient(ran, shape):
    assert_accurate(sdpa, by_hand, randn(HALF, 2, 2, 20, 16), *randn(HALF, 2, 2, 2, 37, 16), randn(HALF, *shape))
    assert ran == ["forward", "backward"]


@pytest.mark.parametrize("heads", [1, 2])
def test_a_row_under_the_lowest_number_is_the_mean_of_v(heads):
    q, k, v = torch.randn(3, 2, 2, 20, 16, device=DEVICE)
    mask = ADDED[..., :20].clamp(min=torch.finfo().min).repeat(1, heads, 1, 1).to(DEVICE)
    torch.testing.assert_close(sdpa(q, k, v, mask), theirs(q, k, v, mask))


def test_a_repeated_call_reads_its_new_mask(ran):
    for _ in range(3):
        q, k, v = torch.randn(3, 1, 2, 140, 16, device=DEVICE)
        keep = torch.arange(140, device=DEVICE) // 30 == torch.randint(4, (140, 1), device=DEVICE)[0]
        keep = keep & (torch.rand(140, 140, device=DEVICE) < 0.9)
        torch.testing.assert_close(sdpa(q, k, v, keep), theirs(q, k, v, keep))
    assert ran == ["forward"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_a_repeated_call_finds_its_tensors_wherever_they_start(ran, name, mode):
    rows, keys, mask, options = CASES[name]
    masks = [] if mask is None else [mask.to(DEVICE)]

    def moved(x, start):
        return torch.cat([x.new_zeros(start), x.flatten()])[start:].view(x.shape)

    for start in (16, 0, 48, 32):
        args = [torch.randn(shape, device=DEVICE) for shape in (rows, keys, keys)] + [x.roll(start, -1) for x in masks]
        with mode():
            got = sdpa(*(moved(x, start) for x in args), **options)
        torch.testing.assert_close(got, theirs(*args, **options))
        assert got.is_inference() == (mode is torch.inference_mode)
    assert ran == ["forward"]


def test_a_repeated_call_sees_a_write_to_frozen_keys_before_its_backward():
    q, k = randn(HALF, 2, 20, 16).requires_grad_(), randn(HALF, 2, 37, 16)
    with torch.enable_grad():
        for _ in range(3):
            out = sdpa(q, k, k)
        k.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@pytest.mark.parametrize("by_heads", [False, True])
def test_the_result_and_the_gradients_lie_as_q_does(by_heads):
    x = randn(HALF, 2, 3, 20, 16) if by_heads else randn(HALF, 2, 20, 3, 16).transpose(1, 2)
    (out,), grads = loops.results(sdpa, (x, x, x), True)
    assert {y.stride() for y in (out, *grads)} == {x.stride()}


def test_autocast(ran):
    q, bias = torch.randn(1, 2, 20, 16, device=DEVICE), torch.randn(2, 20, 20, device=DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(sdpa(q, q, q, bias), theirs(q, q, q, bias), rtol=0, atol=4e-3)
    assert ran


Q = fixed(1, 2, 5, 8)


@pytest.mark.parametrize(
    "args",
    [
        (Q, Q[..., :4], Q),
        (Q, Q.half(), Q),
        (Q.repeat(1, 2, 1, 1), Q, Q),
        (Q, Q, Q, torch.ones(5, 5, dtype=torch.int64)),
        (Q, Q, Q, torch.ones(5, 4)),
        (Q, Q, Q, None, 0.0, 1),
        (Q, None, Q),
        (Q, Q, Q, None, [0.1]),
        (Q.double(),) * 3,
        (Q[:, :, :0], Q, Q),
        (Q, Q.expand(3, -1, -1, -1), Q.expand(3, -1, -1, -1)),
        (Q, Q, Q, None, 1.0),
    ],
)
def test_what_is_not_served_is_pytorchs_own(ran, args):
    def outcome(function):
        try:
            return function(*(x.to(DEVICE) if isinstance(x, torch.Tensor) else x for x in args)).nan_to_num().tolist()
        except (TypeError, RuntimeError) as error:
            return type(error), str(error)

    assert outcome(sdpa) == outcome(F.scaled_dot_product_attention) and not ran


@pytest.fixture
def is_ours(monkeypatch):
    """Says whether an H100 would give a call to our kernels."""

    class Chosen(Exception):
        pass

    def prepare(*_):
        raise Chosen

    def ask(*args, **options):
        try:
            return sdpa(*args, **options) is None
        except Chosen:
            return True

    monkeypatch.setattr(dispatch, "profile", lambda *_: (profiles.target("h100"), False))
    monkeypatch.setattr(dispatch, "prepare", prepare)
    return ask


@pytest.mark.parametrize(("length", "ours"), [(64, False), (2048, False), (8192, True)])
def test_a_small_call_with_a_backward_is_left_to_pytorch(is_ours, length, ours):
    q = torch.zeros(1, 16, length, 96, dtype=torch.float16, device=DEVICE, requires_grad=True)
    with torch.enable_grad():
        assert is_ours(q, q, q, is_causal=True) == ours


def test_a_small_call_is_taken_where_pytorch_would_have_to_convert_its_mask(is_ours):
    q, k = (torch.zeros(2, 16, length, 128, dtype=torch.float16, device=DEVICE) for length in (1, 1024))
    keep = torch.ones(2, 1, 1, 1024, dtype=torch.bool, device=DEVICE)
    assert [is_ours(q, k, k, mask) for mask in (keep, keep.half(), None)] == [True, False, False]


@pytest.mark.parametrize(("dropout", "learns"), [(0.0, False), (0.1, False), (0.0, True)])
def test_no_trial_stands_for_dropout_or_a_learned_bias(monkeypatch, dropout, learns):
    device, asked = replace(profiles.target("h100"), asks=lambda *_: "cudnn"), []
    monkeypatch.setattr(dispatch, "profile", lambda *_: (device, False))
    monkeypatch.setattr(trials, "is_allowed", lambda *_: True)
    monkeypatch.setattr(Contest, "rivals", lambda self: self.allowed * ("sdpa" in self.allowed))
    monkeypatch.setattr(trials, "settle", lambda *args: asked.append(args))
    q, bias = randn(HALF, 1, 2, 20, 16), randn(HALF, 1, 2, 20, 20).requires_grad_(learns)
    with torch.enable_grad():
        sdpa(q, q, q, bias, dropout)
    assert bool(asked) == (not dropout and not learns)


@pytest.mark.parametrize("priced", [False, True])
def test_a_reentrant_checkpoint_drops_the_same_weights(monkeypatch, priced, ran):
    if priced:
        monkeypatch.setattr(dispatch, "profile", lambda *_: (profiles.target("h100"), False))

    def layer(x):
        outs.append(sdpa(x * 2, x * 2, x, dropout_p=0.5))
        return outs[-1]

    outs, x = [], randn(HALF, 1, 2, 20, 16).requires_grad_()
    with torch.enable_grad():
        checkpoint(layer, x, use_reentrant=True).sum().backward()
    assert torch.equal(*outs) and not torch.equal(outs[0], layer(x)) and bool(ran) != priced


@pytest.mark.parametrize("priced", [False, True])
def test_a_selective_checkpoint_sees_the_same_casts_in_both_runs(monkeypatch, priced):
    if priced:
        monkeypatch.setattr(dispatch, "profile", lambda *_: (profiles.target("h100"), False))

    def gradients(function):
        saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
        with torch.enable_grad(), torch.autocast(DEVICE, torch.float16):
            out = checkpoint(lambda *x: function(*x[:3]) @ x[3], *args, use_reentrant=False, context_fn=saved)
        return torch.autograd.grad(out, args, torch.ones_like(out))

    args = [x.requires_grad_() for x in torch.randn(4, 1, 2, 16, 16, device=DEVICE)]
    torch.testing.assert_close(gradients(sdpa), gradients(F.scaled_dot_product_attention), rtol=0, atol=0.05)


def test_a_result_without_gradients_may_be_scaled_in_place_by_a_parameter():
    q, weight = randn(HALF, 1, 2, 20, 16), torch.ones(1, device=DEVICE, requires_grad=True)
    for _ in range(3):
        with torch.no_grad():
            out = sdpa(q, q, q)
        with torch.enable_grad():
            assert out.mul_(weight).requires_grad


def test_it_may_take_the_place_of_pytorchs_and_be_compiled(monkeypatch, ran):
    monkeypatch.setattr(F, "scaled_dot_product_attention", sdpa)
    compiled = torch.compile(lambda *x: F.scaled_dot_product_attention(*x), backend="aot_eager", fullgraph=True)
    for length in (20, 13):
        args = randn(HALF, 2, 2, length, 16), *randn(HALF, 2, 2, 2, 37, 16)
        keep = KEEP[:, :, :length].to(DEVICE)
        assert_accurate(lambda *x, keep=keep: compiled(*x, keep), lambda *x, keep=keep: by_hand(*x, keep), *args)
    assert ran.count("backward") == 2


# ---------------------------------------------------------------- PyTorch's switch

aten = torch.ops.aten


@contextmanager
def activated():
    attention.activate_flash_attention_impl("attnfuse")
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()


@pytest.mark.parametrize("window", [(-1, 0), (5, 2)])
def test_varlen_attn(ran, window):
    ends = loops.offsets(HALF, [20, 3, 9]), loops.offsets(HALF, [25, 1, 0])
    with activated():
        assert_accurate(
            lambda *x: varlen_attn(*x, *ends, 20, 25, scale=0.3, window_size=window),
            lambda *x: loops.ragged(*x, *ends, softmax_scale=0.3, window_size=window)[0],
            randn(HALF, 32, 2, 16),
            *randn(HALF, 2, 26, 2, 16),
        )
    assert ran == ["forward", "backward"]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
def test_the_operators_keep_to_their_meta_kernels_and_conventions(order):
    q, k = (randn(HALF, 2, n, h, 32).permute(order).contiguous().permute(order) for n, h in ((9, 4), (5, 2)))

    def both(q, k):
        sizes = None, None, 9, 5, 0.0, True
        found = aten._flash_attention_forward(q, k, k, *sizes, False)
        return *found, *aten._flash_attention_backward(q, q, k, k, *found[:2], *sizes, *found[2:4])

    with activated():
        found = both(q, k)
    fakes = both(*(torch.empty_like(x, device="meta") for x in (q, k)))
    assert [(x.shape, x.stride(), x.dtype) for x in found] == [(x.shape, x.stride(), x.dtype) for x in fakes]
    assert (found[1][..., :4] == math.inf).all() and found[1][..., 4:].isfinite().all()
    with torch.enable_grad():
        leaves = [x.detach().float().requires_grad_() for x in (q, k, k)]
        out = loops.dense(*leaves, causal=True)[0]
        want = out, *torch.autograd.grad(out, leaves, q.float())
    torch.testing.assert_close([x.float() for x in (found[0], *found[5:])], want, rtol=0, atol=0.03)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_repeated_call_of_the_operator_is_replayed(monkeypatch, ran, ragged):
    monkeypatch.setattr(indices, "on_host", lambda q: False)  # as on a GPU
    with activated(), torch.no_grad():
        for first in (9, 2, 5, 7):
            q, k = randn(HALF, 2, 9, 4, 16), randn(HALF, 2, 5, 2, 16)
            ends = loops.offsets(HALF, [first, 18 - first]), loops.offsets(HALF, [5, 5])
            args = (q.flatten(0, 1), *[k.flatten(0, 1)] * 2, *ends) if ragged else (q, k, k, None, None)
            got = aten._flash_attention_forward(*args, 16 if ragged else 9, 5, 0.0, True, False)
            bound = len(ran)
            with check_indices():  # which repeats nothing
                want = aten._flash_attention_forward(*args, 16 if ragged else 9, 5, 0.0, True, False)
            torch.testing.assert_close(got[:2], want[:2], rtol=0, atol=0)
    assert bound == 4


def test_pytorchs_own_call_undoes_it(ran):
    q = randn(HALF, 1, 8, 2, 16)
    with activated():
        assert attention.current_flash_attention_impl() == "attnfuse"
        if not GPU:
            with pytest.raises(NotImplementedError, match="takes no dropout"):
                aten._flash_attention_forward(q, q, q, None, None, 8, 8, 0.1, False, False)
    with torch.no_grad() if GPU else pytest.raises(NotImplementedError, match="'CPU' backend"):
        aten._flash_attention_forward(q, q, q, None, None, 8, 8, 0.0, False, False)
    assert not ran


@needs_gpu
@pytest.mark.parametrize("passes", [("forward", "backward"), ("forward",), ("backward",)])
def test_flash_sdpa(ran, passes):
    """A pass of ours may meet one of PyTorch's."""
    args = randn(HALF, 2, 4, 300, 64), *(x.transpose(1, 2) for x in randn(HALF, 2, 2, 300, 2, 64))
    leaves, options = [x.requires_grad_() for x in args], {"is_causal": True, "enable_gqa": True}
    with torch.enable_grad(), attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        with activated() if "forward" in passes else torch.enable_grad():
            out = F.scaled_dot_product_attention(*leaves, **options)
        with activated() if "backward" in passes else torch.enable_grad():
            got = out, *torch.autograd.grad(out, leaves, args[0].detach())
        exact = by_hand(*(x.float() for x in leaves), **options)
        want = exact.half(), *torch.autograd.grad(exact, leaves, args[0].detach().float())
    torch.testing.assert_close(got, want, rtol=0.01, atol=0.02)
    assert ran == list(passes)


@needs_gpu
def test_dropout_stays_with_pytorch(ran):
    def step():
        torch.manual_seed(0)
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            return loops.results(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), [q], True)

    q = randn(HALF, 1, 2, 64, 64)
    with activated():
        got = step()
    torch.testing.assert_close(got, step())
    assert not ran
