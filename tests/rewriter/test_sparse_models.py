"""The families of transformers in which an indexer picks each query's keys."""

import pytest
import torch
import transformers

import attnfuse
from tests.models import build, inputs
from tests.support import DEVICE, Spy

OTHERS = "axk2", "deepseek_v4", "glm5_next", "glm_moe_dsa", "hy_v4", "minimax_m3_vl", "qwen4_exp"
LOOPS = transformers.__version__.startswith("5.17.")  # its qwen4_exp picks in a Python loop over the queries


def compiled(model, spy, **settings):
    return torch.compile(model, backend=attnfuse.backend(kernel="sparse", then=spy, strict=True), **settings)


@pytest.mark.parametrize("name", ["deepseek_v32", *(pytest.param(name, marks=pytest.mark.repeat) for name in OTHERS)])
def test_values_and_gradients(name):
    model = build(name, "sdpa" if name in ("glm5_next", "qwen4_exp") else "eager", DEVICE)
    given, spy = inputs(name, 16, DEVICE) | {"use_cache": False}, Spy("aot_eager")

    def results(fn):
        with torch.enable_grad():
            out = fn(**given)[0]
            return out, *torch.autograd.grad(out.sin().sum(), model.parameters(), materialize_grads=True)

    for got, want in zip(results(compiled(model, spy)), results(model), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * max(want.abs().max().item(), 1))
    if not (name == "qwen4_exp" and LOOPS):
        assert len(spy.nodes("attnfuse.sparse")) == 1
        assert len(spy.nodes("attnfuse.indexer")) == (name != "minimax_m3_vl")  # which sums over no heads


@pytest.mark.repeat
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_generation(cache):
    model, spy, given = build("deepseek_v32", "sdpa", DEVICE), Spy(), inputs("deepseek_v32", 9, DEVICE)
    given |= {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    want = model.generate(**given)
    model.forward = compiled(model.forward, spy)
    assert torch.equal(model.generate(**given), want)
    assert len(spy.nodes("attnfuse.sparse")) == len(spy.nodes("attnfuse.indexer")) > 1


@pytest.mark.parametrize(("length", "kernel"), [(4096, "mla"), (32768, "sparse")])
def test_the_dense_kernel_wins_on_short_prompts(length, kernel):
    config = transformers.DeepseekV32Config(num_hidden_layers=1, mlp_layer_types=["dense"])
    with torch.device("meta"):
        model = transformers.DeepseekV32Model._from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, length, dtype=torch.long)
    indexer, site = attnfuse.explain(model, target="h100")(input_ids=ids, use_cache=False).sites
    assert (indexer.kernel, site.kernel) == ("indexer", kernel)
    assert ("; absorbed" in site.reason) == (kernel == "sparse")
