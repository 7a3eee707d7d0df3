"""The operators of flash-attn, `varlen_attn`, and SDPA on jagged tensors are sites."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nested._internal import sdpa as nested_sdpa
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from tests.rewriter.flash_attn import Packed, attend, three, two
from tests.rewriter.test_training import forwards  # noqa: F401
from tests.support import DEVICE, GPU, Spy, fixed, gradients, qkv

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
OFFSETS = torch.tensor([0, 7, 7, 20], dtype=torch.int32, device=DEVICE)
SLOPES = fixed(3, 4).abs().to(DEVICE) / 4


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def fused(fn, then="aot_eager", **settings):
    spy = Spy(then)
    return torch.compile(
        fn, backend=attnfuse.backend(kernel="triton", then=spy, strict=True), fullgraph=True, **settings
    ), spy


def tokens(nq=9, nk=6):
    """They lie head by head, so flash-attn 2's output does too."""
    return [x.transpose(1, 2) for x in qkv(2, 4, nq, nk, 16, kv_heads=2, device=DEVICE)]


FORWARDS = {
    "2, with empty rows": lambda *x: two._flash_attn_forward(*x, 0.0, 0.3, True, -1, 5, 0.0, None, False)[:2],
    "2, window and cap": lambda *x: two._flash_attn_forward(*x, 0.0, 0.3, False, 2, 1, 1.5, None, False)[:2],
    "2, ALiBi": lambda *x: two._flash_attn_forward(*x, 0.0, 0.3, False, -1, -1, 1.5, SLOPES[:2], False)[:2],
    "2, causal ALiBi": lambda *x: two._flash_attn_forward(*x, 0.0, 0.3, True, 6, -1, 0.0, SLOPES[0], False)[:2],
    "3": lambda *x: three._flash_attn_forward(*x, causal=True, window_size_left=0, num_splits=1)[:2],
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forwards(name):
    (compiled, spy), args = fused(FORWARDS[name]), tokens()
    torch.testing.assert_close(compiled(*args), FORWARDS[name](*args), check_stride=True, **CLOSE)
    assert spy.nodes("attnfuse.attention") and not spy.nodes("flash_attn")


TABLE, USED, SKIPPED = ints([4, 1], [0, 0], [2, 5]), ints(11, 0, 13), ints(2, 0, 5)
ROWS, STARTS = ints(5, 0, 3), ints(0, 14, 17, 32)


def varlen_two(q, k, v, starts=STARTS, **more):
    return two._flash_attn_varlen_forward(q, k, v, OFFSETS, starts, 13, 16, 0.0, 0.3, True, **more)[:2]


def varlen_three(*x, **more):
    return three._flash_attn_forward(*x, cu_seqlens_q=OFFSETS, max_seqlen_q=13, causal=True, **more)[:2]


CACHED = {
    "2, pages": lambda *x: varlen_two(*x, block_table=TABLE, alibi_slopes=SLOPES)[0],
    "2, pages and lengths": lambda *x: varlen_two(*x, block_table=TABLE, seqused_k=USED, window_size_left=3),
    "2, end to end": lambda q, *x: varlen_two(q, *(y.flatten(0, 1) for y in x), seqused_k=USED, leftpad_k=SKIPPED),
    "3, pages": lambda *x: varlen_three(*x, page_table=TABLE, seqused_k=USED),
    "3, rows": lambda q, *x: three._flash_attn_forward(
        q[:6].unflatten(0, (3, 2)), *x, seqused_k=USED // 2, kv_batch_idx=ROWS, leftpad_k=SKIPPED
    )[:2],
}


@pytest.mark.parametrize("name", CACHED)
def test_pages_and_lengths(name):
    args = torch.randn(20, 4, 16, device=DEVICE), *torch.randn(2, 6, 8, 2, 16, device=DEVICE)
    compiled, spy = fused(CACHED[name], "eager")
    torch.testing.assert_close(compiled(*args), CACHED[name](*args), **CLOSE)
    assert spy.nodes("attnfuse.attention") and not spy.nodes("flash_attn")


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it takes no pages")
def test_varlen_attn_over_pages():
    def fn(*x):
        return varlen_attn(*x, OFFSETS, None, 13, 16, window_size=(-1, 0), seqused_k=USED, block_table=TABLE)

    args = torch.randn(20, 2, 16, device=DEVICE), *torch.randn(2, 6, 8, 2, 16, device=DEVICE)
    torch.testing.assert_close(fused(fn, "eager")[0](*args), CACHED["3, pages"](*args)[0], **CLOSE)


@pytest.mark.parametrize("slopes", [SLOPES, SLOPES[0]], ids=["by sequence", "by head"])
def test_the_log_sum_exp_under_causal_alibi_is_theirs(slopes):
    fn = partial(varlen_two, alibi_slopes=slopes)
    args = torch.randn(20, 4, 16, device=DEVICE), *torch.randn(2, 32, 2, 16, device=DEVICE)
    compiled, spy = fused(lambda *x: fn(*x), "eager")
    torch.testing.assert_close(compiled(*args), fn(*args), **CLOSE)
    assert not spy.nodes("flash_attn")


@pytest.mark.parametrize(
    ("varlen", "settings"), [(False, (False, 4, 2, 2.0, None)), (True, (True, -1, -1, 0.0, SLOPES[:, :2]))]
)
def test_both_passes_of_a_function(varlen, settings):
    def fn(x):
        return Packed.apply(x, (OFFSETS, OFFSETS, 13, 13) if varlen else (), (0.0, 0.3, *settings))

    (compiled, spy), args = fused(fn), [torch.randn(*(2,) * (not varlen), 20, 3, 2, 16, device=DEVICE)]
    torch.testing.assert_close(gradients(compiled, args), gradients(fn, args), **CLOSE)
    assert spy.nodes("attnfuse.backward") and not spy.nodes("flash_attn")


@pytest.mark.parametrize("window", [(-1, 0), (3, 1)])
def test_varlen_attn_at_changing_lengths(window):
    def fn(q, k, v, offsets):
        out, lse = varlen_attn(
            q, k, v, offsets, offsets, q.shape[0], q.shape[0], window_size=window, return_aux=AuxRequest(lse=True)
        )
        return out + lse.T[..., None]

    def reference(q, k, v, offsets):
        out, lse = attend(q, k, v, None, False, *window, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
        return out + lse.detach().T[..., None]

    compiled, spy = fused(fn, dynamic=None)
    for offsets in ([0, 7, 20], [0, 3, 3, 24], [0, 1, 2, 9, 17]):
        args = (
            *torch.randn(3, offsets[-1], 2, 16, device=DEVICE),
            torch.tensor(offsets, dtype=torch.int32, device=DEVICE),
        )
        torch.testing.assert_close(gradients(compiled, args), gradients(reference, args), **CLOSE)
    assert len(spy.graphs) == 2 and not spy.nodes("varlen_attn")


NEAR_MISSES = {
    "dropout": lambda *x: two._flash_attn_forward(*x, 0.1, 0.3, True, -1, -1, 0.0, None, False)[0],
    "`seqused_q`": lambda *x: three._flash_attn_forward(*x, seqused_q=USED[:2])[0],
    "`kv_batch_idx`": lambda *x: three._flash_attn_forward(*x, kv_batch_idx=ROWS[:2], page_table=TABLE[:2] % 2)[0],
    "`attention_chunk`": lambda *x: three._flash_attn_forward(*x, attention_chunk=4)[0],
    "`k_new`": lambda *x: three._flash_attn_forward(*x, k_new=x[1])[0],
    "`sm_margin`": lambda *x: three._flash_attn_forward(*x, sm_margin=8)[0],
}


@pytest.mark.parametrize("why", NEAR_MISSES)
def test_near_misses(why):
    (site,) = attnfuse.testing.assert_not_fused(NEAR_MISSES[why], *tokens(), kernel="triton").sites
    assert why in site.reason


@pytest.mark.parametrize(
    ("target", "size", "kernels"), [("h100", 64, ["flash", None]), ("h100", 128, ["flash"] * 2), ("a100", 128, [None])]
)
def test_each_is_priced_against_itself(target, size, kernels):
    def fn(*x):
        return FORWARDS["2, with empty rows"](*x), three._flash_attn_forward(*x, causal=True)[0]

    args = [torch.empty(4, 4096, 32, size, dtype=torch.bfloat16, device="meta")] * 3
    sites = attnfuse.explain(fn, target=target)(*args).sites
    assert [site.kernel for site in sites[: len(kernels)]] == kernels  # version 3 is for Hopper


def test_a_backward_whose_result_is_used():
    def fn(q, k, v):
        out, lse = FORWARDS["2, window and cap"](q, k, v)
        grads = map(torch.empty_like, (q, k, v))
        return two._flash_attn_backward(out, q, k, v, out, lse, *grads, 0.0, 0.3, False, 2, 1, 1.5, None, False)

    args = tokens(6, 6)
    torch.testing.assert_close(fused(fn)[0](*args), fn(*args), **CLOSE)


@pytest.mark.parametrize(("saved", "launches"), [([torch.ops.torch_attn._varlen_attn.default], 1), ([], 2)])
def test_a_selective_policy(forwards, saved, launches):  # noqa: F811
    def fn(*x):
        contexts = partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(varlen_attn, *x, OFFSETS, OFFSETS, 13, 13, use_reentrant=False, context_fn=contexts).sin()

    gradients(fused(fn)[0], list(torch.randn(3, 20, 1, 16, device=DEVICE)))
    assert len(forwards) == launches


@pytest.fixture
def traceable(monkeypatch):
    """On a CPU, SDPA takes a way for nested tensors that Dynamo cannot trace."""
    if not GPU:
        monkeypatch.setattr(nested_sdpa, "_select_sdp_backend", lambda *_: SDPBackend.FLASH_ATTENTION)


def jagged(values, offsets, **lengths):
    lengths = lengths or {"min_seqlen": 1, "max_seqlen": len(values)}
    return torch.nested.nested_tensor_from_jagged(values, offsets, **lengths)


def on_jagged(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


@pytest.mark.parametrize("causal", [False, True])
def test_jagged_tensors_at_changing_lengths(traceable, causal):
    compiled, spy = fused(lambda *x: on_jagged(*x, is_causal=causal, scale=0.3) * 2)
    for numbers in ([0, 7, 9, 20], [0, 3, 22, 24]):
        rows = torch.tensor(numbers, device=DEVICE)
        keys = rows if causal else rows // 2 + torch.arange(4, device=DEVICE)
        args = [torch.randn(int(at[-1]), 2, 16, device=DEVICE) for at in (rows, keys, keys)]
        got = gradients(lambda *x: compiled(*map(jagged, x, (rows, keys, keys))).values(), args)  # noqa: B023
        settings = {"cu_seqlens_q": rows, "cu_seqlens_k": keys}
        want = gradients(lambda *x: attend(*x, 0.3, causal, **settings)[0] * 2, args)  # noqa: B023
        torch.testing.assert_close(got, want, **CLOSE)
    assert len(spy.graphs) == 1 and not spy.nodes("scaled_dot_product")


@pytest.mark.parametrize(("why", "options"), [("dropout", {"dropout_p": 0.1}), ("offsets", {"is_causal": True})])
def test_near_misses_on_jagged_tensors(traceable, why, options):
    q, k = (jagged(torch.randn(20, 2, 16, device=DEVICE), ints(0, at, 20).long()) for at in (7, 9))
    run = attnfuse.explain(partial(on_jagged, **options), kernel="triton", then=lambda *_: lambda *_: [q])
    (site,) = run(q, k, k).sites
    assert site.kernel is None and why in site.reason
