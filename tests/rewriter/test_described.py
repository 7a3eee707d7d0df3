"""Calls of attnfuse's own functions and of its transformers interface are sites."""

import pytest
import torch

import attnfuse
from attnfuse import functional as F
from attnfuse.testing import assert_fused, assert_not_fused
from tests import models
from tests.support import DEVICE, Spy, call_of


class Layer(torch.nn.Module):
    def forward(self, q):
        return F.flash_attn_func(q, q, q, causal=True)


def sample():
    return torch.randn(1, 40, 2, 16, device=DEVICE)


def test_a_function_is_fused_unless_it_is_excluded():
    model = torch.nn.Sequential(Layer())
    assert [site.module for site in assert_fused(model, sample()).sites] == ["0"]
    assert "ruled out" in assert_not_fused(model, sample(), exclude="0").sites[0].reason
    with pytest.raises(AssertionError):
        assert_not_fused(model, sample())


def test_the_options_reach_a_function():
    assert_fused(
        Layer(), sample(), kernel="split_kv", block_sizes={"block_kv": 16}, deterministic=True, then=(spy := Spy())
    )
    pins = call_of(*spy.nodes("attnfuse.attention")).pins
    assert (pins.kernel, pins.blocks.block_kv, pins.deterministic) == ("split_kv", 16, True)


@pytest.mark.parametrize("kernel", ["auto", "mla"])
def test_a_target_prices_what_a_gpu_would_run(kernel):
    q, cache = torch.randn(2, 1, 4, 80).bfloat16(), torch.randn(2, 64, 80).bfloat16()
    report = attnfuse.explain(
        lambda: (F.mla_decode(q, cache, head_dim_v=64), Layer()(q)), target="h100", kernel=kernel
    )()
    assert report.sites[0].kernel == "mla" and report.sites[1].kernel in ("flash", "split_kv")


def test_the_transformers_interface_is_fused():
    attnfuse.register_transformers()
    model, ids = models.build("llama", "attnfuse").to(DEVICE), torch.randint(3, 30, (2, 11), device=DEVICE)
    assert len(assert_fused(lambda ids: model(ids, use_cache=False)[0], ids).sites) == model.config.num_hidden_layers
