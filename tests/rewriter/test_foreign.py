"""The operators of flash-attn, and `varlen_attn`, are sites."""

from functools import partial

import pytest
import torch
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from tests.rewriter.flash_attn import Packed, attend, three, two
from tests.rewriter.test_training import forwards  # noqa: F401
from tests.support import DEVICE, Spy, gradients, qkv

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
OFFSETS = torch.tensor([0, 7, 7, 20], dtype=torch.int32, device=DEVICE)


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
    "3": lambda *x: three._flash_attn_forward(*x, causal=True, window_size_left=0, num_splits=1)[:2],
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forwards(name):
    (compiled, spy), args = fused(FORWARDS[name]), tokens()
    torch.testing.assert_close(compiled(*args), FORWARDS[name](*args), check_stride=True, **CLOSE)
    assert spy.nodes("attnfuse.attention") and not spy.nodes("flash_attn")


@pytest.mark.parametrize(("varlen", "settings"), [(False, (False, 4, 2, 2.0)), (True, (True, -1, -1, 0.0))])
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
    "`dropout_p`": lambda *x: two._flash_attn_forward(*x, 0.1, 0.3, True, -1, -1, 0.0, None, False)[0],
    "`alibi_slopes`": lambda *x: two._flash_attn_forward(*x, 0.0, 0.3, True, -1, -1, 0.0, x[0][0, 0, :, 0], False)[0],
    "`attention_chunk`": lambda *x: three._flash_attn_forward(*x, attention_chunk=4)[0],
    "`k_new`": lambda *x: three._flash_attn_forward(*x, k_new=x[1])[0],
    "`sm_margin`": lambda *x: three._flash_attn_forward(*x, sm_margin=8)[0],
}


@pytest.mark.parametrize("why", NEAR_MISSES)
def test_near_misses(why):
    (site,) = attnfuse.testing.assert_not_fused(NEAR_MISSES[why], *tokens(), kernel="triton").sites
    assert why in site.reason


@pytest.mark.parametrize(("target", "kernels"), [("h100", ["flash", None]), ("a100", [None])])
def test_each_is_priced_against_itself(target, kernels):
    def fn(*x):
        return FORWARDS["2, with empty rows"](*x), three._flash_attn_forward(*x, causal=True)[0]

    args = [torch.empty(4, 4096, 32, 128, dtype=torch.bfloat16, device="meta")] * 3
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
