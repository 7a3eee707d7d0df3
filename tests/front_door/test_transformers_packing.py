"""A packed row is split exactly where "eager", "sdpa" or "flash_attention_2" splits it.

transformers' own code for flash-attn runs here, over a few lines of PyTorch in place of the kernels.
"""

import functools
import itertools

import pytest
import torch
import transformers
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flash_attention

import attnfuse
from attnfuse.hf.interface import attention
from attnfuse.hf.masks import make_mask
from tests.front_door.hf_support import Calls, assert_close, take
from tests.support import DEVICE, Spy

SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "initializer_range": 0.2, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1}
EXPERTS = {"num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 16}
MORE = {
    "mistral": {"sliding_window": 3, "num_key_value_heads": 1},
    "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "llama4_text": EXPERTS,
}
PACKED = [0, 1, 2, 3, 0, 0, 1, 2, 3, 4]


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(99, 99)):
    ahead = torch.arange(k.shape[1])[None] - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    seen = (ahead >= -window_size[0]) & (ahead <= (0 if causal else window_size[1]))
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = (q @ k.mT * softmax_scale).masked_fill(~seen.to(q.device), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(99, 99)
):
    spans = zip(*(itertools.starmap(slice, itertools.pairwise(x)) for x in (cu_seqlens_q, cu_seqlens_k)), strict=True)
    options = dropout_p, softmax_scale, causal, window_size
    return torch.cat([flash_attn_func(q[None, i], k[None, j], v[None, j], *options)[0] for i, j in spans])


@pytest.fixture(autouse=True)
def flash(monkeypatch):
    found = flash_attn_func, flash_attn_varlen_func, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: found)
    for name in [
        name for name in vars(flash_utils) if name.startswith("_") and name.endswith(("_fn", "_implementation"))
    ]:
        monkeypatch.setattr(flash_utils, name, None)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    attnfuse.register_transformers()


@functools.cache
def build(kind):
    config = transformers.AutoConfig.for_model(kind, **TEXT, **MORE.get(kind, {}))
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval().to(DEVICE)


def under(name, model):
    model.config._attn_implementation = name
    return model


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def offsets(*ends):
    given = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), tensor([0, *ends]).int())
    return given | dict.fromkeys(("max_length_q", "max_length_k"), ends[-1])


def arguments(model, positions=PACKED, start=0, batch=1, mask=None, ends=None, cache=None):
    given = {"input_ids": torch.arange(3, 3 + 10 * batch, device=DEVICE).view(batch, 10)}
    given["position_ids"] = tensor([positions]) + start
    if mask == "4-D":
        given["attention_mask"] = torch.full((1, 1, 10, 10), torch.finfo().min, device=DEVICE).triu(1)
    elif mask is not None:
        given["attention_mask"] = tensor([[1] * mask + [0] * (10 - mask)] * batch)
    if cache == "static":
        given["past_key_values"] = transformers.StaticCache(config=model.config, max_cache_len=16)
    elif cache is not None:
        given["use_cache"] = cache
    return given | (offsets(*ends) if ends else {})


IN_ORDER = list(range(10))
# The model, who splits the row, and the arguments.
CASES = {
    "beside a cache": ("llama", "flash", {}),
    "from two": ("llama", "flash", {"start": 2}),
    "a soft prompt": ("llama", "flash", {"positions": [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]}),
    "a mask of ones": ("mistral", "flash", {"mask": 10}),
    "a static cache": ("llama", "flash", {"cache": "static"}),
    "a static cache and a mask": ("llama", "none", {"cache": "static", "mask": 10}),
    "a batch": ("llama", "none", {"batch": 2}),
    "padding": ("llama", "none", {"mask": 9}),
    "a gap": ("llama", "none", {"positions": [0, 1, 2, 3, 7, 8, 9, 1, 2, 3]}),
    "a gap with no cache": ("llama", "eager", {"positions": [0, 1, 2, 3, 7, 8, 9, 0, 1, 2], "cache": False}),
    "a batch with no cache": ("llama", "eager", {"batch": 2, "cache": False}),
    "a mask of ones with no cache": ("llama", "flash", {"mask": 10, "cache": False}),
    "an encoder": ("bert", "flash", {}),
    "an encoder with a mask of ones": ("xlm-roberta", "flash", {"start": 2, "mask": 10}),
    "an encoder with padding": ("bert", "none", {"mask": 9}),
    "positions that do not reach attention": ("modernbert", "none", {}),
    "offsets in a two-sided window": ("modernbert", "flash", {"ends": (4, 5, 10)}),
    "offsets through a batch": ("llama", "flash", {"positions": IN_ORDER, "batch": 2, "ends": (4, 10, 13, 20)}),
    "offsets before positions": ("llama", "flash", {"ends": (7, 10), "mask": 10}),
    "offsets in a static cache": ("llama", "flash", {"ends": (7, 10), "cache": "static"}),
    "offsets and padding": ("llama", "none", {"ends": (7, 10), "mask": 9}),
    "a mask of the caller's": ("llama", "refused", {"ends": (7, 10), "mask": "4-D"}),
    "a model that refuses flash-attn": ("llama4_text", "refused", {}),
}


def run(model, options):
    return model(**arguments(model, **options))[0][:, :9]


def expected(name):
    kind, splitter, options = CASES[name]
    eager = run(under("eager", build(kind)), options)
    if splitter == "refused":
        return eager
    flash = run(under("flash_attention_2", build(kind)), options)
    if name != "an encoder":  # where later releases of transformers split it in the mask too
        assert ((flash - eager).abs().max() > 1e-3) == (splitter != "none")
    return eager if splitter == "eager" else flash


@pytest.mark.parametrize("name", CASES)
def test_as_the_one_that_splits(name):
    kind, _, options = CASES[name]
    want = expected(name)
    assert_close(run(under("attnfuse", build(kind)), options), want)


@pytest.mark.parametrize(
    ("names", "backend"),
    [
        (("a mask of ones",), "attnfuse"),
        (("offsets before positions", "offsets and padding"), "aot_eager"),
        pytest.param(("a mask of ones with no cache", "offsets through a batch"), "inductor", marks=pytest.mark.repeat),
        pytest.param(
            ("an encoder with a mask of ones", "a batch", "a static cache"), "aot_eager", marks=pytest.mark.repeat
        ),
    ],
)
def test_compiled(names, backend, monkeypatch):
    take("kernels", monkeypatch)
    backend = attnfuse.backend(kernel="triton", then=Spy()) if backend == "attnfuse" else backend
    for name in names:
        (kind, _, options), want = CASES[name], expected(name)
        compiled = torch.compile(model := under("attnfuse", build(kind)), backend=backend, fullgraph=True)
        assert_close(run(compiled, options), want)
        if options.get("mask") == 10:  # the same graph, and now nothing is split
            options = options | {"mask": 9}
            assert_close(run(compiled, options), run(model, options))


def test_exported():
    want, model = expected("a mask of ones with no cache"), under("attnfuse", build("llama"))
    given = arguments(model, mask=10, cache=False)
    assert_close(torch.export.export(model, (), given).module()(**given)[0][:, :9], want)


@pytest.mark.parametrize("name", ["a mask of ones", "an encoder with a mask of ones", "offsets before positions"])
def test_the_host_waits_no_more_often_for_more_layers(name):
    kind, _, options = CASES[name]
    counts = []
    for layers in (2, 4):
        config = transformers.AutoConfig.for_model(kind, **TEXT | {"num_hidden_layers": layers}, **MORE.get(kind, {}))
        model = transformers.AutoModel.from_config(config, attn_implementation="attnfuse").eval().to(DEVICE)
        with Calls() as calls:
            run(model, options)
        counts.append(calls.count("_local_scalar_dense"))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{}, {"ends": (4, 5, 10)}])
def test_a_checkpoint_splits_the_copy_of_its_mask_as_it_split_the_mask(reentrant, options):
    """GPT-2 passes its mask by position, so that it is offloaded too. Only one of the two passes is split."""
    dropouts = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    config = transformers.AutoConfig.for_model("gpt2", **TEXT, **dropouts)
    model, found = transformers.AutoModel.from_config(config).train().to(DEVICE), []
    for name in ("flash_attention_2", "attnfuse"):
        if name == "attnfuse":
            model.gradient_checkpointing_enable({"use_reentrant": reentrant}, offload=True)
        with torch.enable_grad():
            sum(run(under(name, model), options | {"mask": mask}).sin().sum() for mask in (10, 9)).backward()
        found.append(model.wte.weight.grad)
        model.zero_grad()
    assert_close(*found)


def test_a_model_that_keeps_the_last_rows_of_its_mask():
    q, k, v = torch.randn(3, 1, 2, 10, 8, device=DEVICE)
    for given in ({"position_ids": tensor([PACKED])}, offsets(4, 5, 10)):
        whole = attention(torch.nn.Identity(), q, k, v, make_mask(1, 10, 10, device=DEVICE), **given)[0]
        last = make_mask(1, 10, 10, device=DEVICE)[:, :, -2:]
        assert_close(attention(torch.nn.Identity(), q[:, :, -2:], k, v, last, **given)[0], whole[:, -2:])


@pytest.mark.parametrize(("tower", "patches", "words"), [("clip_vision_model", 4, 4), ("dinov2", 4, 1)])
def test_a_vision_tower_is_not_split_by_the_offsets_of_the_text(tower, patches, words):
    """With one word for each image, the tower has just as many tokens as the text."""
    vision = transformers.AutoConfig.for_model(tower, **SIZES, image_size=8, patch_size=4, initializer_range=0.2)
    text = transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=2)
    model = transformers.LlavaForConditionalGeneration(config).eval().to(DEVICE)
    documents = [tensor([[2] * patches + [5] * count]) for count in (0, 2 * words)]
    images = torch.randn(2, 3, 8, 8, device=DEVICE)
    want = [under("eager", model)(ids, image[None]).logits for ids, image in zip(documents, images, strict=True)]
    given = offsets(patches, 2 * (patches + words))
    given["position_ids"] = torch.cat([torch.arange(x.numel(), device=DEVICE) for x in documents])[None]
    assert_close(under("attnfuse", model)(torch.cat(documents, 1), images, **given).logits, torch.cat(want, 1))


def test_an_encoder_is_not_split_by_the_offsets_of_its_decoder():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(**sizes, vocab_size=64, init_std=0.2)
    model, ids = transformers.BartModel(config).eval().to(DEVICE), tensor([PACKED]) + 3
    given = {"input_ids": ids[:, :7], "decoder_input_ids": ids, **offsets(4, 10)}
    got, want = (under(name, model)(**given) for name in ("attnfuse", "eager"))
    assert_close(got.encoder_last_hidden_state, want.encoder_last_hidden_state)
    assert_close(got[0][:, :4], want[0][:, :4])
    assert (got[0] - want[0]).abs().max() > 1e-2


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_offsets_that_miss_some_of_the_text(kind):
    with pytest.raises(ValueError, match=r"cu_seq_lens_q must rise .* \[0, 4, 8\]"):
        run(under("attnfuse", build(kind)), {"ends": (4, 8)})
