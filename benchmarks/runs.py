"""Whole runs of `generate` and of training by the clock, with default options, beside `attn_implementation="sdpa"`."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor, nn

import attnfuse
from benchmarks.timing import Measure, alone, check, wall_clock

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
QWEN_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
_BATCHING: dict[str, Any] = {"max_memory_percent": 0.4}  # for the cache, since two models share the GPU
_NEW_TOKENS, _STEPS = 64, 4


class Job(NamedTuple):
    door: str
    batch: int
    tokens: int
    padded: bool


GENERATE = {
    f"{label}, {door}": Job(door, *sizes)
    for label, sizes in (("1 x 512", (1, 512, False)), ("16 x 2,048 padded", (16, 2048, True)))
    for door in ("interface", "patch")
}
TRAIN = {
    f"{label}, {door}": Job(door, 2, 2048, padded)
    for label, padded in (("2 x 2,048", False), ("2 x 2,048 padded", True))
    for door in ("interface", "patch")
}


def _models(door: str, config: dict[str, Any], device: str) -> dict[str, Any]:
    tf.logging.set_verbosity_error()
    attnfuse.register_transformers()
    with torch.device(device):
        theirs = tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**config), attn_implementation="sdpa").bfloat16()
    ours = copy.deepcopy(theirs)
    if door == "interface":
        ours.set_attn_implementation("attnfuse")
    return {"attnfuse": attnfuse.patch(ours) if door == "patch" else ours, "sdpa": theirs}


def _inputs(job: Job, device: str, left: bool) -> dict[str, Tensor]:
    lengths = torch.linspace(job.tokens, job.tokens // (8 if job.padded else 1), job.batch, device=device).long()
    keep = (torch.arange(job.tokens, device=device) < lengths[:, None]).long()
    return {"input_ids": torch.randint_like(keep, 3, 100), "attention_mask": keep.flip(1) if left else keep}


def _first(runs: dict[str, Callable[[], Tensor]]) -> tuple[dict[str, float], list[Tensor]]:
    """The seconds of each first run, which shares the host with other rows, and the results of the second."""
    seconds = {}
    for label, run in runs.items():
        start = time.perf_counter()
        run().sum().item()
        seconds[f"{label}, first run in s"] = time.perf_counter() - start
    return seconds, [run() for run in runs.values()]


def _by_the_clock(runs: dict[str, Callable[[], Tensor]], seconds: dict[str, float]) -> Measure:
    return lambda: {label: time / 1e3 for label, time in wall_clock(runs, 7, 1).items()} | seconds


def generate(job: Job, config: dict[str, Any] = LLAMA_1B, device: str = "cuda") -> Measure:
    inputs = _inputs(job, device, left=True)
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False, "pad_token_id": 0}

    def run(model: Any) -> Tensor:
        """The logits of the first new token. Rounding may change the later tokens."""
        return model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True).logits[0]

    runs = {label: partial(run, model.eval()) for label, model in _models(job.door, config, device).items()}
    seconds, results = _first(runs)
    check("the logits", *results, allowed=3e-2)
    return _by_the_clock(runs, seconds)


def generate_batch(
    prompts: int = 64, longest: int = 4000, config: dict[str, Any] = LLAMA_1B, device: str = "cuda"
) -> Measure:
    models, lengths = _models("interface", config, device), torch.linspace(longest // 40, longest, prompts).long()
    models["sdpa"].set_attn_implementation("paged|sdpa")  # or transformers would look for flash-attn
    given = [torch.randint(3, 100, (length,)).tolist() for length in lengths[torch.randperm(prompts)].tolist()]
    options = tf.GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, eos_token_id=-1)

    def run(model: Any) -> Tensor:
        """The first new tokens. Rounding may change some of those, and more of the later ones."""
        sizes = tf.ContinuousBatchingConfig(**_BATCHING)
        found = model.generate_batch(given, options, continuous_batching_config=sizes, progress_bar=False).values()
        assert [len(x.generated_tokens) for x in found] == [_NEW_TOKENS] * prompts
        return torch.tensor([x.generated_tokens[0] for x in found])

    runs = {label: partial(run, model.eval()) for label, model in models.items()}
    ours, theirs = (run() for run in runs.values())
    assert (ours == theirs).float().mean() > 0.75, "the first tokens differ"
    return lambda: {label: time / 1e3 for label, time in wall_clock(runs, 1, 1).items()}


def tower(side: int = 1008, config: dict[str, Any] = QWEN_TOWER, device: str = "cuda") -> Measure:
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    attnfuse.register_transformers()
    with torch.device(device):
        theirs = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(qwen.Qwen2_5_VLVisionConfig(**config))
        image = torch.randn((side // 14) ** 2, 1176).bfloat16(), torch.tensor([[1, side // 14, side // 14]])
    ours = copy.deepcopy(theirs.bfloat16().eval())
    ours.set_attn_implementation("attnfuse")
    runs = {label: lambda x=x: x(*image).pooler_output for label, x in (("attnfuse", ours), ("sdpa", theirs))}
    check("the features", *(run() for run in runs.values()), allowed=5e-2)
    return _by_the_clock(runs, {})


SWITCHES = {"generate_batch": generate_batch, "vision tower": tower}


def train(job: Job, config: dict[str, Any] = LLAMA_1B, device: str = "cuda") -> Measure:
    inputs = _inputs(job, device, left=False)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    @torch.enable_grad()
    def run(model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        """The last gradient of the first layer's k. The rate is 0, so that both models keep the same weights."""
        for _ in range(_STEPS):
            model(**inputs, use_cache=False).loss.backward()
            gradient = model.get_parameter("model.layers.0.self_attn.k_proj.weight").grad
            optimizer.step()
            optimizer.zero_grad()
        return gradient

    models = _models(job.door, config, device).items()
    runs = {label: partial(run, model.train(), torch.optim.AdamW(model.parameters(), 0.0)) for label, model in models}
    with alone():
        seconds, results = _first(runs)
    check("the gradient", *results, allowed=5e-2)
    return _by_the_clock(runs, seconds)
