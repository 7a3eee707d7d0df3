"""Under a Triton that we have not tested, a Gluon kernel must first agree with the portable one."""

import pytest
import torch

from attnfuse.functional import flash_attn_func
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.sm90 import trust
from tests.front_door import loops, test_mla
from tests.kernels import steer, test_backward, test_gluon
from tests.kernels.test_forward import HALF
from tests.kernels.test_gluon import BACKWARD, FORWARD, LATENT, fused, ran  # noqa: F401
from tests.support import DEVICE, GPU, causal, gradients, masked, needs_gpu, qkv

# ruff: noqa: F811
pytestmark = test_gluon.pytestmark
PORTABLE = {"attnfuse_flash", "attnfuse_split_kv", "attnfuse_backward_dkv"}


@pytest.fixture(autouse=True)
def untested(ran, monkeypatch):
    monkeypatch.setattr(trust, "TESTED", ())
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr("attnfuse.cost_model.ours.KERNELS", ("flash",))


def operands(length=24, d=64):
    return [torch.randn(1, length, 1, d).to(DEVICE, HALF) for _ in range(3)]


def attend(q, k, v, **options):
    return flash_attn_func(q, k, v, causal=True, **options)


@pytest.mark.parametrize("fused", ["fused", pytest.param("two passes", marks=pytest.mark.repeat)], indirect=True)
@pytest.mark.parametrize("d", [64, 128, 256] if GPU else [64])
def test_kernels_that_agree_are_checked_once(ran, fused, d):
    fn, n = masked(lambda i, j, keep: (j <= i) & keep, "min"), 1000 if GPU else 70
    for length, checked in ((n, True), (n + 1, False)):
        ran.clear()
        test_backward.check(fn, *qkv(1, 1, length, length, d, dtype=HALF), torch.arange(length) > 2)
        assert {FORWARD, BACKWARD} <= ran and ("attnfuse_flash" in ran) == checked
        torch._dynamo.reset()
    assert list(trust._verdicts.values()) == [True, True]


def test_latent_decode_is_checked(ran):
    test_mla.test_decode(loops.HALF, 16, [70, 0], (1, 64, 512, 64), False, {"num_splits": 1})
    assert {LATENT, "attnfuse_split_kv"} <= ran and list(trust._verdicts.values()) == [True]


@pytest.mark.parametrize(("kernel", "at", "factor"), [(FORWARD, 6, 1.02), (BACKWARD, 10, torch.nan)])
def test_a_kernel_that_disagrees_gives_way_with_one_warning(ran, monkeypatch, kernel, at, factor):
    def spoil(self, *tensors):
        launch(self, *tensors)
        if self.kernel.__name__ == kernel:
            tensors[at].base.mul_(factor)

    launch = Launch.__call__
    monkeypatch.setattr(Launch, "__call__", spoil)
    with pytest.warns(UserWarning, match=r"Triton \d.* disagrees with the portable one"):
        test_backward.check(causal, *qkv(1, 1, 20, 20, 64, dtype=HALF))
    assert kernel in ran
    ran.clear()
    test_backward.check(causal, *qkv(1, 1, 20, 20, 48, dtype=HALF))
    assert not {FORWARD, BACKWARD} & ran


def test_the_check_changes_no_operand_draw_or_result(ran, monkeypatch):
    def step():
        steer.forget(monkeypatch.setattr)
        torch.manual_seed(1)
        found = gradients(lambda *x: attend(*x, dropout_p=0.2, deterministic=True), args)
        return *found, torch.rand(4, device=DEVICE), *(x.clone() for x in args)

    args = operands()
    before, checked = [x.clone() for x in args], step()
    assert ran & PORTABLE
    ran.clear()
    assert all(map(torch.equal, checked, step())) and not ran & PORTABLE
    assert all(map(torch.equal, args, before))


def test_zeros_prove_nothing(ran):
    attend(*(x * 0 for x in operands()))
    assert not trust._verdicts
    attend(*operands())
    assert list(trust._verdicts.values()) == [True]


def test_terms_that_cancel_and_nan_are_no_disagreement(ran):
    q, k, v = operands()
    gradients(attend, (q, k, v[:, :1].expand_as(v).contiguous()))  # dq and dk are nothing but rounding
    q, k, v = operands(d=48)
    q[0, 3] = torch.nan
    attend(q, k, v)
    assert list(trust._verdicts.values()) == [True] * 3


def test_the_check_waits_for_a_call_that_is_not_captured(ran, monkeypatch):
    args = operands()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="while a CUDA graph is captured"):
        patch.setattr(trust, "_capturing", lambda x: True)
        first = attend(*args)
    assert FORWARD not in ran and not trust._verdicts
    torch.testing.assert_close(attend(*args), first, rtol=0, atol=4 * torch.finfo(HALF).eps)
    assert FORWARD in ran


@needs_gpu
def test_a_first_call_in_a_cuda_graph(ran):
    args, graph = operands(500), torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="while a CUDA graph is captured"), torch.cuda.graph(graph):
        out = attend(*args)
    graph.replay()
    assert FORWARD not in ran
    torch.testing.assert_close(attend(*args), out, rtol=0, atol=4 * torch.finfo(HALF).eps)
    assert FORWARD in ran
