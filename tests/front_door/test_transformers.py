"""Whole models under `attn_implementation="attnfuse"`, against the same weights under eager attention."""

import copy
import sys

import pytest
import torch
import transformers

import attnfuse
from attnfuse.runtime import pytorch
from tests import models
from tests.front_door.hf_support import Calls, assert_close, pair, take
from tests.support import DEVICE, GPU, Spy, needs_gpu

LENGTHS = 5, 1, 7


@pytest.fixture
def route(request, monkeypatch):
    return take(getattr(request, "param", "kernels"), monkeypatch)


def packed(lengths=LENGTHS):
    ids = torch.randint(2, 64, (1, sum(lengths)), device=DEVICE)
    positions = torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE)
    return ids, positions, torch.tensor([0, *lengths]).cumsum(0).int().to(DEVICE)


def assert_same_gradients(ours, eager):
    for (name, a), b in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None), name
        if a.grad is not None:
            assert_close(a.grad, b.grad, name)


@pytest.mark.parametrize("route", ["kernels", "pytorch"], indirect=True)
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss", "llama4", "deepseek_v3", "modernbert", "bart", "t5"])
def test_a_padded_training_step(name, route):
    ours, eager = pair(name, num_hidden_layers=1)
    given = models.inputs("bert" if name in ("modernbert", "bart", "t5") else name, device=DEVICE)
    real = given["attention_mask"].bool()
    if ours.config.is_encoder_decoder:
        given["decoder_input_ids"], real = given["input_ids"][:, :7], slice(None)
    with torch.enable_grad(), Calls() as calls:
        got, want = ours(**given)[0], eager(**given)[0]
        weight = torch.randn_like(want[real]) / 10
        for out in (got, want):
            (out[real] * weight).sum().backward()
    assert bool(calls.count("attnfuse.backward")) == (route == "kernels")
    assert got.isfinite().all()
    assert_close(got[real], want[real])
    assert_same_gradients(ours, eager)


@pytest.mark.parametrize("name", ["llama", "gpt2", "vit", "bloom"])
def test_without_padding_and_in_a_model_that_reads_its_mask(name, route):
    ours, eager = pair(name)
    given = models.inputs(name, device=DEVICE)
    given.pop("attention_mask", None)
    assert_close(ours(**given)[0], eager(**given)[0])


@pytest.mark.parametrize(
    ("name", "cache", "route"),
    [
        ("gpt_oss", "dynamic", "kernels"),
        ("gpt_oss", "static", "kernels"),
        ("llama4", "dynamic", "pytorch"),
        ("mistral", "static", "pytorch"),
    ],
    indirect=["route"],
)
def test_generate(name, cache, route):
    given = models.inputs(name, 5, DEVICE)
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (m.generate(**given, **options, cache_implementation=cache, disable_compile=True) for m in pair(name))
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


def test_generate_compiles_its_steps(route):
    ours, eager = pair("llama")
    given, spy = models.inputs("llama", 6, DEVICE), Spy("aot_eager")
    config = transformers.CompileConfig(backend=spy, fullgraph=True)
    config._compile_all_devices = True
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got = ours.generate(**given, **options, cache_implementation="static", compile_config=config)
    assert len(spy.graphs) == 1 and spy.nodes("attnfuse.attention")
    assert_close(torch.stack(got.logits), torch.stack(eager.generate(**given, **options).logits))


@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
def test_a_prompt_in_two_parts(cache, route):
    ours, eager = pair("gpt_oss")
    ids, mask = models.inputs("llama", device=DEVICE).values()
    held = cache(config=ours.config, **({"max_cache_len": 20} if cache is transformers.StaticCache else {}))
    ours(ids[:, :7], attention_mask=mask[:, :7], past_key_values=held)
    assert_close(ours(ids[:, 7:], attention_mask=mask, past_key_values=held)[0], eager(ids, mask)[0][:, 7:])


@pytest.mark.parametrize("how", ["positions", "positions beside a cache", "offsets"])
@pytest.mark.parametrize(("name", "route"), [("mistral", "kernels"), ("llama", "pytorch")], indirect=["route"])
def test_documents_do_not_see_each_other(name, how, route):
    ours, eager = pair(name)
    ids, positions, offsets = packed()
    given = {"position_ids": positions, "use_cache": how != "positions"}
    if how == "offsets":  # rotary embeddings see only distances, so the positions may run on
        given = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 7, "max_length_k": 7}
    assert_close(ours(ids, **given)[0], torch.cat([eager(part)[0] for part in ids.split(LENGTHS, 1)], 1))


def test_chunks_in_documents(route):
    ours, eager = pair("llama4")
    ids, positions, _ = packed()
    given = {"position_ids": positions, "use_cache": False}
    assert_close(ours(ids, **given)[0], eager(ids, **given)[0])


@pytest.mark.parametrize(("reentrant", "offsets"), [(False, True), (True, False)])
def test_a_packed_checkpointed_lora_step(reentrant, offsets, route):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    eager = peft.get_peft_model(pair("llama")[1], config).train()
    ours = copy.deepcopy(eager)
    ours.set_attn_implementation("attnfuse")
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    ids, positions, starts = packed((5, 2, 7))
    more = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if offsets else {}
    with torch.enable_grad(), Calls() as calls:
        got = ours(ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), **more).loss
        want = sum(eager(part, labels=part).loss * (part.shape[1] - 1) for part in ids.split((5, 2, 7), 1)) / 11
        got.backward()
        want.backward()
    assert (calls.count("attnfuse.backward"), calls.count("summary")) == (2, 1)
    assert_close(got, want)
    assert_same_gradients(ours, eager)


@pytest.mark.parametrize(("reentrant", "weights"), [(False, False), (True, False), (False, True)])
def test_a_checkpoint_runs_again_as_it_ran(reentrant, weights, monkeypatch):
    """GPT-2 passes its mask by position, so that it is offloaded too, and does not pass `output_attentions`."""
    monkeypatch.setattr(pytorch, "ROWS", 4)  # so that a mask's parts and its values bring different draws
    take("pytorch", monkeypatch)
    model, given = pair("gpt2", attn_pdrop=0.3, num_hidden_layers=1)[0].train(), models.inputs("gpt2", device=DEVICE)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, offload=not weights)
    seen = []
    model.transformer.h[0].attn.register_forward_hook(lambda layer, args, out: seen.append(out[0].detach()))
    with torch.enable_grad():
        model(**given, output_attentions=weights).logits.sum().backward()
    assert len(seen) == 2 and torch.equal(*seen)


@pytest.mark.parametrize("first", [False, True])
def test_two_checkpointed_passes_of_which_one_gives_its_weights(first):
    both, ids = [model.train() for model in pair("gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)], packed()[0]
    with torch.enable_grad():
        for model in both:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            sum(model(ids, labels=ids, output_attentions=asks).loss for asks in (first, not first)).backward()
    assert_same_gradients(*both)


def test_layers_share_their_work_and_build_no_mask(route):
    model = pair("mistral", num_hidden_layers=3)[0]
    given = models.inputs("mistral", 13, DEVICE)
    with Calls() as calls:
        model(**given)
    assert (calls.count("summary"), calls.count("_local_scalar_dense")) == (1, 1)
    assert calls.count("attnfuse.") == 4
    assert not [shape for shape in calls.shapes if shape[-2:] in ((13, 13), (13, 16)) and len(shape) > 3]


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2"])
def test_output_attentions(name):
    given = models.inputs(name, device=DEVICE)
    got, want = (model(**given, output_attentions=True).attentions for model in pair(name))
    real = given["attention_mask"][:, None, :, None]
    assert_close(torch.stack(got), torch.stack(want) * real)


def test_a_four_dimensional_mask_may_change_between_calls(route):
    ours, eager = pair("llama")
    ids = models.inputs("llama", device=DEVICE)["input_ids"]
    with torch.inference_mode():
        mask = torch.full((2, 1, 12, 12), torch.finfo().min, device=DEVICE).triu(1)
        for _ in range(2):
            assert_close(ours(ids, attention_mask=mask)[0], eager(ids, attention_mask=mask)[0])
            mask.zero_()


def test_compiled_at_two_lengths(route):
    ours, eager = pair("mistral", num_hidden_layers=1)
    compiled = torch.compile(ours, backend=(spy := Spy("aot_eager")), fullgraph=True, dynamic=True)
    for length in (12, 19):
        given = models.inputs("mistral", length, DEVICE)
        real = given["attention_mask"].bool()
        assert_close(compiled(**given, use_cache=False)[0][real], eager(**given)[0][real])
    assert len(spy.graphs) == 1 and spy.nodes("attnfuse.attention")


@pytest.mark.parametrize("backend", ["inductor" if GPU else "aot_eager"])
def test_a_compiled_packed_step(backend, route):
    ours, eager = (model.train() for model in pair("mistral", num_hidden_layers=1))
    ids, positions, _ = packed()
    with torch.enable_grad():
        for model in (torch.compile(ours, backend=backend, fullgraph=True), eager):
            model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
    assert_same_gradients(ours, eager)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_our_backend_finds_its_sites(name):
    ours, eager = pair(name, num_hidden_layers=1)
    given, spy = models.inputs(name, device=DEVICE), Spy()
    got = torch.compile(ours, backend=attnfuse.backend(kernel="triton", then=spy), fullgraph=True)(**given)[0]
    real = given["attention_mask"].bool()
    assert len(spy.nodes("attnfuse.flash") + spy.nodes("attnfuse.split_kv")) == 1
    assert_close(got, ours(**given)[0])
    assert_close(got[real], eager(**given)[0][real])


def test_layers_compiled_one_by_one(route):
    ours, eager = pair("mistral")
    spy = Spy("aot_eager")
    for layer in ours.model.layers:
        layer.compile(backend=spy, fullgraph=True)
    given = models.inputs("mistral", device=DEVICE)
    for _ in range(2):
        real = given["attention_mask"].bool()
        assert_close(ours(**given, use_cache=False)[0][real], eager(**given)[0][real])
        given["attention_mask"] = given["attention_mask"].flip(0)
    assert len(spy.graphs) == 1


def test_an_exported_program_holds_none_of_our_operators():
    model, ids = pair("llama", num_hidden_layers=1)[0], packed()[0]
    with torch.enable_grad():
        program = torch.export.export(model, (ids,), {"use_cache": False})
    assert not [node for node in program.graph.nodes if "attnfuse" in str(node.target)]


@needs_gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_in_bf16_as_priced(cache):
    """Over a static cache transformers compiles each step with Inductor, and replays it in a CUDA graph."""
    ours, eager = pair("llama", hidden_size=256)
    for parameter in (*ours.parameters(), *eager.parameters()):
        parameter.mul_(0.25 if parameter.ndim > 1 else 1)
    ids, mask = models.inputs("llama", 2050, DEVICE).values()
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got = ours.bfloat16().generate(ids, attention_mask=mask, cache_implementation=cache, **options)
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    given = {"input_ids": got.sequences[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).relu()}
    exact, rounded = eager(**given)[0][:, -6:], eager.bfloat16()(**given)[0][:, -6:]
    assert (torch.stack(got.logits, 1) - exact).abs().max() <= 2 * (rounded - exact).abs().max()


def test_registering_twice_is_harmless():
    ours, eager = pair("llama")
    attnfuse.register_transformers()
    ids = packed()[0]
    assert_close(ours(ids)[0], eager(ids)[0])


def test_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"pip install .attnfuse\[transformers\]"):
        attnfuse.register_transformers()
