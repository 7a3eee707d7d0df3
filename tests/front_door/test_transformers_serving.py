"""Continuous batching, vision towers, and the decode step that `generate` compiles."""

import copy
import importlib
import inspect

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import initialization, model_runner
from transformers.utils.deprecation import deprecate_kwarg

import attnfuse
from attnfuse.functional import calls
from attnfuse.hf import batching, towers
from attnfuse.runtime import bind
from tests import models
from tests.front_door.hf_support import assert_close, pair
from tests.support import DEVICE, GPU

PROMPTS = [[3, 4, 5], list(range(2, 43)), [9], list(range(20, 29)), [7, 7, 8, 9, 30, 31]]


@pytest.fixture
def called(monkeypatch):
    """The captured tensors of each call of the functions."""
    found, attend = [], calls.attend
    bind.forget()  # on a GPU, a call that is like an earlier one is replayed
    monkeypatch.setattr(calls, "attend", lambda *args: found.append(args[2]) or attend(*args))
    return found


class _WithCuda:
    """torch, as far as the choice of a block table goes, which transformers gives only to a GPU."""

    cuda = type("cuda", (), {"is_available": staticmethod(lambda: True)})

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_generate_batch(name, called, monkeypatch):
    """The long prompt takes two steps, beside others' decoding. The steps are padded, as for CUDA graphs."""
    ours, eager = pair(name)
    ours.config._experts_implementation = (
        "batched_mm"  # the default waits for the GPU in fp32, so it cannot be captured
    )
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    sizes = transformers.ContinuousBatchingConfig(num_blocks=40, max_batch_tokens=32, use_cuda_graph=GPU, **{page: 8})
    monkeypatch.setattr(model_runner.logger, "warning", (warnings := []).append)
    compute, runners, warmed = model_runner.ModelRunner.compute_batch, [], []

    def noted(runner, model, given):
        compute(runner, model, given)
        ends = given["cu_seq_lens_k"]
        runners.append(runner)
        warmed.append((ends["full_attention"] if isinstance(ends, dict) else ends).max().item())

    monkeypatch.setattr(model_runner.ModelRunner, "compute_batch", noted)
    if not GPU:
        monkeypatch.setattr(model_runner.ModelRunner, "pad_inputs", property(bool, lambda *_: None), raising=False)
        monkeypatch.setattr(initialization, "torch", _WithCuda())
        monkeypatch.setattr(initialization, "decide_use_cuda_graphs", _without_graphs)
    options = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    found = ours.generate_batch(PROMPTS, options, continuous_batching_config=sizes, progress_bar=False)
    for prompt, result in zip(PROMPTS, found.values(), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=DEVICE)
        assert result.generated_tokens == eager(tokens).logits[0, -5:-1].argmax(-1).tolist()
    assert ours.config._attn_implementation == "attnfuse"
    assert not [x for x in warnings if "attnfuse" in x]  # an error in its warm-up is only logged
    assert "compute_batch" not in vars(runners[0]) and warmed[0] <= 32 + 8  # keys, of the cache's 320
    assert {x.table is not None for x in called} == {False, name == "llama"}  # a sliding cache has no block table


@pytest.mark.skipif(not batching.PREFIXED, reason="its cache refuses values of another size")
def test_generate_batch_with_narrower_values():
    attnfuse.register_transformers()
    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 24, "v_head_dim": 16, "vocab_size": 64}
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_layer_types": ["dense"]}
    config = transformers.MiMoV2FlashConfig(num_attention_heads=2, num_key_value_heads=1, **sizes, **layers)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnfuse").to(DEVICE).eval()
    options = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    batches = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    (found,) = model.generate_batch(PROMPTS[:1], options, continuous_batching_config=batches).values()
    model.set_attn_implementation("eager")
    tokens = torch.tensor([PROMPTS[0] + found.generated_tokens], device=DEVICE)
    assert found.generated_tokens == model(tokens).logits[0, -4:-1].argmax(-1).tolist()


def _without_graphs(cb_config, **_):
    cb_config.use_cuda_graph = False, False


def test_other_names_are_left_to_transformers():
    attnfuse.register_transformers()
    ask = initialization.is_flash_attention_requested
    assert [ask(requested_attention_implementation=x) for x in ("sdpa", "flash_attention_2")] == [False, True]
    assert not transformers.utils.generic.is_flash_attention_requested(requested_attention_implementation="attnfuse")


_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}
TOWERS = {
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", {"window_size": 8, "fullatt_block_indexes": [1]}),
    "glm4v": ("Glm4vVisionModel", {"image_size": 16}),
}


def tower(name, implementation):
    attnfuse.register_transformers()
    kind = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), TOWERS[name][0])
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**_TOWER, **TOWERS[name][1]), attn_implementation=implementation)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.to(DEVICE)


def seen(model, **more):
    """The result for two images, and their gradient."""
    torch.manual_seed(1)
    patches, grids = torch.randn(72, 24, device=DEVICE, requires_grad=True), torch.tensor([[1, 6, 8], [1, 4, 6]])
    with torch.enable_grad():
        out = model(patches, grids.to(DEVICE), **more).last_hidden_state
        return out, *torch.autograd.grad(out.sin().sum(), patches)


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_makes_one_call_in_each_layer(name, monkeypatch):
    """Also when it is handed the offsets of a packed text."""
    called, real = [], towers.flash_attn_varlen_func
    monkeypatch.setattr(towers, "flash_attn_varlen_func", lambda *a, **k: called.append(a) or real(*a, **k))
    want, text = seen(model := tower(name, "eager")), torch.tensor([0, 3, 5], device=DEVICE)
    model.set_attn_implementation("attnfuse")
    for got, exact in zip(seen(model, cu_seq_lens_q=text, cu_seq_lens_k=text, max_length_q=3), want, strict=True):
        assert_close(got, exact)
    assert len(called) == 2
    model.set_attn_implementation("sdpa")
    assert_close(seen(model)[0], want[0])
    assert len(called) == 2


def test_a_tower_goes_window_by_window_for_what_one_call_does_not_serve(called):
    got, want = (seen(tower("qwen2_5_vl", name), softcap=1e4)[0] for name in ("attnfuse", "eager"))
    assert_close(got, want)
    assert not called


def test_a_tower_gives_the_weights_of_each_image():
    attnfuse.register_transformers()
    config = transformers.VideoLlama3VisionConfig(
        hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=2
    )
    model, found = transformers.VideoLlama3VisionModel(config).to(DEVICE), []
    images = torch.randn(24, 12), torch.tensor([[1, 4, 4], [1, 2, 4]]), torch.tensor([2, 2])
    for name in ("attnfuse", "eager"):
        model.set_attn_implementation(name)
        found += model(*(x.to(DEVICE) for x in images), output_attentions=True).attentions
    assert towers.is_one(type(model.encoder.layers[0].self_attn))
    torch.testing.assert_close(*found)


def test_a_forward_under_a_decorator(called):
    modeling = importlib.import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")

    class Decorated(modeling.Qwen2_5_VLVisionAttention):
        forward = deprecate_kwarg("ends", "9", "cu_seqlens")(inspect.unwrap(modeling.Qwen2_5_VLVisionAttention.forward))

    towers._convert_layer(Decorated)
    layer, x = Decorated(tower("qwen2_5_vl", "attnfuse").config).to(DEVICE), torch.randn(5, 32, device=DEVICE)
    layer(x, ends=torch.tensor([0, 2, 5], device=DEVICE), position_embeddings=(x[:, :16], x[:, 16:]))
    assert len(called) == 1


def test_a_layer_that_asks_about_flash_for_another_reason_is_left_alone():
    from transformers.models.sam2 import modeling_sam2

    towers._convert(modeling_sam2.Sam2Model)
    assert "is_flash_attention_requested" in modeling_sam2.Sam2Attention.forward.__code__.co_names
    assert not towers.is_one(modeling_sam2.Sam2Attention)


def test_a_patched_model_stays_fused_where_generate_compiles():
    model, ids = (
        models.build("llama", "eager", num_hidden_layers=1).to(DEVICE),
        torch.tensor([[3, 4, 5]], device=DEVICE),
    )
    want, plain = model.generate(ids, max_new_tokens=3, do_sample=False), copy.deepcopy(model)
    config = transformers.CompileConfig(mode="default")
    config._compile_all_devices = True
    attnfuse.patch(model, then="eager", kernel="reference")
    got = model.generate(ids, max_new_tokens=3, do_sample=False, cache_implementation="static", compile_config=config)
    assert torch.equal(got, want) and config.backend == "inductor"
    assert [site.kernel for site in model.attnfuse_patch.sites] == ["reference"]
    for other in (plain, attnfuse.unpatch(model)):
        other.get_compiled_call(config)
        assert other._last_compile_config.backend == "inductor"


def test_a_patch_of_one_layer_does_not_take_over_the_decode_step():
    model, config = models.build("llama"), transformers.CompileConfig()
    for part, whole in ((model.model.layers[0], False), (model.model, True)):
        attnfuse.patch(part)
        model.get_compiled_call(config)
        assert (model._last_compile_config.backend != "inductor") == whole
        attnfuse.unpatch(part)
