"""Plans that do not fit fall to smaller ones. The GPU here refuses kernels by a rule that each test gives."""

from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from attnfuse.cost_model import choose
from attnfuse.kernels.launch import Launch
from tests.front_door import loops, test_mla, test_varlen
from tests.kernels import steer, test_backward, test_forward
from tests.kernels.test_backward import form  # noqa: F401
from tests.kernels.test_forward import HALF
from tests.support import DEVICE, GPU, attention, causal, grid, masked, qkv

WITH_PRODUCTS = "flash", "split_kv", "backward_dkv", "backward_dq", "repair", "backward_rare", "backward_captured"
FP32 = DEVICE, torch.float32


@pytest.fixture
def gpu(monkeypatch):
    """Its `fits` takes a kernel's name and the fields of its `Static`. `ran` and `refused` get those pairs."""
    found, start, interpret = SimpleNamespace(fits=None, ran=[], refused=[]), Launch._start, Launch._interpret

    def start_if_it_fits(self, args, stages):
        name = self.kernel.__name__.removeprefix("attnfuse_")
        if name in WITH_PRODUCTS:
            fields = (pair for part in (args[-1].tile, args[-1].pass_) for pair in vars(part).items())
            static = SimpleNamespace(**{field: getattr(x, "value", x) for field, x in fields})
            (found.ran if (fits := found.fits(name, static)) else found.refused).append((name, static))
            if not fits:
                raise OutOfResources(2, 1, "shared memory")
        return start(self, args, stages) if GPU else interpret(self, *args[: len(args) - len(self.fixed)])

    monkeypatch.setattr(Launch, "_start", start_if_it_fits)
    monkeypatch.setattr(Launch, "_interpret", Launch._compile)
    steer.pin(monkeypatch.setattr, family="portable")
    return found


def names(pairs):
    return {name for name, _ in pairs}


@pytest.mark.parametrize("kernel", ["flash", "split_kv"])
@pytest.mark.crossed
def test_smaller_tiles_get_summaries_of_their_own(gpu, form, kernel):  # noqa: F811
    gpu.fits = lambda name, static: static.block_q * static.block_kv <= 16 * 32
    at = torch.arange(40)
    keep = ((at[:, None] // 16 + at // 16) % 2 == 0) & (at[:, None] > 3)  # whole small tiles, and rows with no key
    args = qkv(1, 2, 40, 40, 16, kv_heads=1, dtype=HALF)
    test_backward.check(masked(lambda i, j, keep: keep, "min"), *args, keep, kernel=kernel)
    assert names(gpu.refused) >= {kernel, "repair", "backward_dkv", *["backward_dq"] * (form == "two passes")}


def test_only_the_kernel_that_is_too_large_shrinks(gpu):
    """It comes after those that have written dk, dv and dq."""
    gpu.fits = lambda name, static: not (name == "backward_rare" and static.exact and static.block_q > 16)
    test_backward.check(masked(lambda i, j: j <= i - 5, -1e4), *qkv(1, 1, 40, 40, 16, dtype=HALF), deterministic=True)
    assert gpu.refused and all(static.block_kv > 16 for _, static in gpu.ran if not static.exact)


def test_later_calls_start_from_the_plan_that_fitted(gpu):
    gpu.fits = lambda name, static: static.block_kv == static.value_width == 16
    fn, args = test_backward.compiled(causal), qkv(1, 1, 20, 20, 24, device=DEVICE)
    fn(*args)
    gpu.refused.clear()
    args = qkv(1, 1, 20, 20, 24, device=DEVICE)
    torch.testing.assert_close(fn(*args), causal(*args))
    assert not gpu.refused


def test_fp32_leaves_the_tensor_cores_before_v_is_cut(gpu):
    gpu.fits = lambda name, static: static.precision == "ieee"
    test_backward.check(masked(lambda i, j: j <= i - 5, "min"), *qkv(1, 1, 20, 20, 32))
    assert gpu.refused and {static.value_channels for _, static in gpu.ran} == {32}


@pytest.mark.parametrize("form", ["two passes", pytest.param("fused", marks=pytest.mark.repeat)], indirect=True)
def test_v_is_cut_under_a_bias_and_a_sink(gpu, form):  # noqa: F811
    def fn(q, k, v, bias, sinks):
        scores = (q @ k.mT / 4 + bias).masked_fill(grid(bias)[1] > grid(bias)[0], -torch.inf)
        return torch.cat([scores, sinks.view(2, 1, 1).expand(1, 2, 9, 1)], -1).softmax(-1)[..., :-1] @ v

    gpu.fits = lambda name, static: static.value_width <= 16
    test_backward.check(fn, *qkv(1, 2, 9, 18, 16, dv=40, kv_heads=1), torch.randn(9, 18), torch.randn(2))
    assert {static.value_channels for name, static in gpu.ran if name == "backward_captured"} == {16, 8}


def test_v_is_cut_in_a_varlen_batch_whose_log_sum_exp_has_a_gradient(gpu):
    gpu.fits = lambda name, static: static.value_width <= 16
    test_varlen.test_varlen(loops.HALF, [17, 0, 3], [17, 5, 0], (2, 1, 24), {"causal": True})
    assert "backward_dkv" in names(gpu.refused)


def test_v_is_cut_beside_a_shared_rope_key(gpu):
    gpu.fits = lambda name, static: static.value_width <= 16
    test_mla.test_prefill(FP32, (1, 9, 18), (2, 2, 16, 8, 32), {"causal": True})
    assert "backward_dkv" in names(gpu.refused)


def test_a_latent_is_cut(gpu):
    gpu.fits = lambda name, static: static.value_width <= 32
    test_mla.test_decode(FP32, 16, [20, 0, 1], (1, 3, 64, 8), False, {"num_splits": 2})
    assert all(static.latent for _, static in gpu.refused) and not any(static.latent for _, static in gpu.ran)


def test_pinned_tiles_that_a_launch_cannot_have_give_way(monkeypatch):
    """As when a graph that was compiled for another GPU runs here."""
    keep = torch.rand(300) > 0.3
    fn = attention(lambda s, keep: s.masked_fill(~keep, -torch.inf))
    offer, tried = choose.offer, []
    monkeypatch.setattr(choose, "offer", lambda *args: tried.append(args) if args[2].blocks.pinned() else offer(*args))
    steer.forget(monkeypatch.setattr)
    test_forward.check(fn, *qkv(1, 1, 20, 300, 16, dtype=HALF), keep, kernel="flash", block_sizes={"block_kv": 256})
    assert tried


def test_if_nothing_fits_the_error_is_tritons(gpu):
    gpu.fits = lambda name, static: False
    with pytest.raises(OutOfResources, match="shared memory"):
        test_backward.compiled(causal)(*qkv(1, 1, 20, 20, 32, device=DEVICE))
