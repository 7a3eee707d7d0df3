import pytest
import torch
import transformers

import attnfuse
from tests.models import build, inputs
from tests.support import DEVICE, GPU, Spy

both_spellings = pytest.mark.parametrize("implementation", ["eager", "sdpa"])
mainly_eager = pytest.mark.parametrize("implementation", ["eager", pytest.param("sdpa", marks=pytest.mark.repeat)])
GREEDY = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
MODELS = [(name, impl) for name in ("llama", "mistral", "gpt2", "bert", "vit") for impl in ("eager", "sdpa")]
MODELS += [(name, "eager") for name in ("gemma2", "bloom", "t5")]


def compiled(model, spy, kernel="triton", **settings):
    return torch.compile(
        model, backend=attnfuse.backend(kernel=kernel, then=spy, strict=True), fullgraph=True, **settings
    )


@pytest.mark.parametrize(("name", "implementation"), MODELS)
def test_every_site_is_fused_and_the_mask_is_never_built(name, implementation):
    model, given, spy = build(name, implementation, DEVICE), inputs(name, device=DEVICE), Spy()
    torch.testing.assert_close(compiled(model, spy)(**given)[0], model(**given)[0], rtol=0, atol=1e-4)
    assert sum(len(spy.nodes(f"attnfuse.{kernel}")) for kernel in ("flash", "split_kv", "packed_qkv")) == 2
    assert len(spy.nodes("attnfuse.summary")) == (name != "vit")  # the layers share it
    assert not spy.nodes("softmax") + spy.nodes("scaled_dot_product")
    values = (node.meta.get("example_value") for node in spy.nodes(""))
    assert not [value for value in values if getattr(value, "shape", None) == (2, 1, 12, 12)]


@both_spellings
@pytest.mark.parametrize("kernel", ["triton", "auto"])
@pytest.mark.crossed
def test_lengths_share_one_graph(implementation, kernel):
    model, spy = build("mistral", implementation, DEVICE), Spy("aot_eager")
    fused = compiled(model, spy, kernel, dynamic=True)
    for length in (9, 17, 40):
        given = inputs("mistral", length, DEVICE) | {"use_cache": False}
        torch.testing.assert_close(fused(**given).logits, model(**given).logits, rtol=0, atol=1e-4)
    assert len(spy.graphs) == 1


@both_spellings
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.crossed
def test_generate_with_a_static_cache(name, implementation):
    model, given, spy = build(name, implementation, DEVICE), inputs(name, 5, DEVICE), Spy("aot_eager")
    config = transformers.CompileConfig(backend=attnfuse.backend(kernel="triton", then=spy, strict=True))
    config._compile_all_devices = True
    want = model.generate(**given, **GREEDY)
    assert torch.equal(model.generate(**given, **GREEDY, cache_implementation="static", compile_config=config), want)
    assert spy.nodes("attnfuse")
    assert not spy.nodes("softmax") + spy.nodes("scaled_dot_product")


@both_spellings
def test_generate_with_a_dynamic_cache(implementation):
    model, given, spy = build("llama", implementation, DEVICE), inputs("llama", 7, DEVICE), Spy("aot_eager")
    want = model.generate(**given, **GREEDY)
    model.forward = compiled(model.forward, spy)
    assert torch.equal(model.generate(**given, **GREEDY), want)
    assert len(spy.graphs) == 3  # the prefill, the first step, and all later ones
    assert not spy.nodes("softmax") + spy.nodes("scaled_dot_product")


@mainly_eager
def test_generate_under_inductor_with_cuda_graphs(implementation):
    model, given = build("llama", implementation, DEVICE, num_hidden_layers=1), inputs("llama", 5, DEVICE)
    config = transformers.CompileConfig(backend=attnfuse.backend(kernel="triton" if GPU else "auto", strict=True))
    config._compile_all_devices = True
    want = model.generate(**given, **GREEDY)
    assert torch.equal(model.generate(**given, **GREEDY, cache_implementation="static", compile_config=config), want)


def test_returned_attentions_are_still_right():
    model, given = build("llama"), inputs("llama") | {"output_attentions": True}
    got, report = attnfuse.api.run_once(model, (), given, {"kernel": "reference"})
    torch.testing.assert_close(got.attentions, model(**given).attentions)
    assert [(site.matched, site.kernel) for site in report.sites] == [(True, None)] * 2


def pretrained(cls, name, **options):
    if GPU:
        pytest.skip("this checks the CPU route")
    try:
        return cls.from_pretrained(name, **options).eval(), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


TEXTS = ["The quick brown fox jumps over the lazy dog, and then", "Attention is"]


@mainly_eager
def test_pretrained_gpt2_generates_the_same_tokens(implementation):
    model, tokenizer = pretrained(
        transformers.GPT2LMHeadModel, "openai-community/gpt2", attn_implementation=implementation
    )
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    want = model.generate(**given, **GREEDY)
    assert [site.matched for site in attnfuse.explain(model)(**given).sites] == [True] * 12
    model.forward = compiled(model.forward, "eager", "sdpa")
    assert torch.equal(model.generate(**given, **GREEDY), want)


@mainly_eager
def test_pretrained_bert_matches_eager(implementation):
    model, tokenizer = pretrained(
        transformers.BertModel, "google-bert/bert-base-uncased", attn_implementation=implementation
    )
    given = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    got, report = attnfuse.api.run_once(model, (), given, {})
    torch.testing.assert_close(got[0], model(**given)[0], rtol=0, atol=1e-4)
    assert [site.matched for site in report.sites] == [True] * 12
