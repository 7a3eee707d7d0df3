"""`attnfuse.patch` on the models of transformers, timm and diffusers."""

import copy

import pytest
import torch
from torch.testing import assert_close

import attnfuse
from tests import models
from tests.support import DEVICE, GPU

QUICK = {"kernel": "reference", "then": "eager"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def patched(model, **options):
    original = copy.deepcopy(model)
    return attnfuse.patch(model, **QUICK | options), original


def generate(model, inputs, cache):
    given = {"cache_implementation": cache, "disable_compile": True, "do_sample": False, "max_new_tokens": 5}
    return model.generate(**inputs, **given, output_logits=True, return_dict_in_generate=True).logits


@pytest.mark.parametrize(("cache", "graphs"), [("dynamic", 2), ("static", 1)])
def test_twelve_layers_generate_with_a_cache(cache, graphs):
    model, original = patched(models.build("llama", "sdpa", DEVICE, num_hidden_layers=12))
    inputs = models.inputs("llama", device=DEVICE)
    assert_close(generate(model, inputs, cache), generate(original, inputs, cache), **CLOSE)
    record = model.attnfuse_patch
    assert [site.module for site in record.sites if site.kernel] == [
        f"model.layers.{layer}.self_attn" for layer in range(12) for _ in range(graphs)
    ]
    assert "Patched 12 modules: model.layers.{0-11}.self_attn" in str(record)


def test_new_lengths_compile_nothing_more():
    model, original = patched(models.build("llama", "eager", DEVICE, num_hidden_layers=1))
    counts = []
    for length in (12, 9, 15, 20):
        inputs = models.inputs("llama", length, DEVICE)
        assert_close(generate(model, inputs, "dynamic"), generate(original, inputs, "dynamic"), **CLOSE)
        counts.append(sum(bool(site.kernel) for site in model.attnfuse_patch.sites))
    assert model.attnfuse_patch.modules == ["model.layers.0"]  # its attention module returns the probabilities
    assert counts[1] == counts[-1] == len(model.attnfuse_patch.sites) > 0


def test_checkpointed_training_steps():
    model = models.build("llama", "eager", DEVICE).train()
    model.gradient_checkpointing_enable()
    inputs = models.inputs("llama", device=DEVICE)
    pair = patched(model, kernel="triton", then="inductor" if GPU else "aot_eager")
    for _ in range(2):
        with torch.enable_grad():
            losses = [each(**inputs, labels=inputs["input_ids"], use_cache=False).loss for each in pair]
            results = [torch.autograd.grad(loss, each.parameters()) for loss, each in zip(losses, pair, strict=True)]
        assert_close(*results, **CLOSE)
    assert [bool(site.kernel) for site in model.attnfuse_patch.sites] == [True, True]


def test_a_cache_that_is_filled_in_training_gets_gradients_and_is_fused():
    pair = patched(models.build("llama", "sdpa", DEVICE, num_hidden_layers=1), then="aot_eager")
    inputs = models.inputs("llama", device=DEVICE)

    @torch.enable_grad()
    def step(model):
        result = model(**inputs, labels=inputs["input_ids"], use_cache=True)
        cached = result.past_key_values.layers[0]
        return torch.autograd.grad(result.loss, [cached.keys, cached.values, *model.parameters()])

    for _ in range(2):
        assert_close(*map(step, pair), **CLOSE)
    assert [site.kernel for site in pair[0].attnfuse_patch.sites] == ["reference"]


def test_attentions_can_still_be_asked_for_and_the_model_saved(tmp_path):
    model, original = patched(models.build("gpt2", "eager", DEVICE, num_hidden_layers=1))
    inputs = models.inputs("gpt2", device=DEVICE)
    for _ in range(2):
        model(**inputs)
    got, want = (each(**inputs, output_attentions=True).attentions for each in (model, original))
    assert len(want) == 1
    assert_close(got, want, **CLOSE)
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).to(DEVICE).state_dict(), original.state_dict())


def test_timm():
    vit = pytest.importorskip("timm.models.vision_transformer")
    model = vit.VisionTransformer(img_size=8, patch_size=4, embed_dim=16, depth=1, num_heads=2).to(DEVICE).eval()
    (model, original), x = patched(model), torch.randn(2, 3, 8, 8, device=DEVICE)
    for _ in range(2):
        assert_close(model.forward_features(x), original.forward_features(x), **CLOSE)  # the root is never called
    assert [(site.module, site.kernel) for site in model.attnfuse_patch.sites] == [("blocks.0.attn", "reference")]


def test_diffusers():
    attention = pytest.importorskip("diffusers.models.attention")
    block = attention.BasicTransformerBlock(16, 2, 8, cross_attention_dim=12).to(DEVICE).eval()
    (model, original), x, text = patched(block), *(torch.randn(2, 5, n, device=DEVICE) for n in (16, 12))
    for _ in range(2):
        assert_close(model(x, None, text), original(x, None, text), **CLOSE)
    assert [site.module for site in model.attnfuse_patch.sites if site.kernel] == ["attn1", "attn2"]
