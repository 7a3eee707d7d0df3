"""Whole transformers models with random weights, in bf16, beside Inductor or eager PyTorch."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor, nn

import attnfuse
from benchmarks.timing import Measure, alone, check, error, kernel_time, peak_mib, wall_clock

_BACKENDS = "attnfuse", "Inductor"
_SMALL = {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0, "max_position_embeddings": 1 << 17}
_WIDE = _SMALL | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**_WIDE),
    "mistral": lambda: tf.MistralConfig(sliding_window=1024, **_WIDE),
    "gemma2": lambda: tf.Gemma2Config(**_SMALL),
    "deepseek": lambda: tf.DeepseekV3Config(first_k_dense_replace=2, **_SMALL),
    "deepseek-sparse": lambda: tf.DeepseekV32Config(**_SMALL | {"num_hidden_layers": 1}, mlp_layer_types=["dense"]),
    "t5": lambda: tf.T5Config(d_model=768, d_ff=3072, num_heads=12, num_layers=2, vocab_size=1024),
    "gpt2": tf.GPT2Config,
}


class Step(NamedTuple):
    family: str
    spelling: str
    batch: int
    tokens: int
    padded: bool = False
    cache: int = 0  # if not 0, the step decodes one token, after `tokens` of them in a static cache of this length
    packed: bool = False  # documents of 100 to 3,000 tokens, marked only by their positions
    mode: str | None = None  # of `torch.compile`


MODELS = {
    "llama-prefill, sdpa": Step("llama", "sdpa", 4, 4096),
    "llama-prefill, eager": Step("llama", "eager", 4, 4096),
    "llama-padded": Step("llama", "sdpa", 4, 4096, padded=True),
    "mistral-window": Step("mistral", "sdpa", 1, 16384),
    "gemma2-prefill": Step("gemma2", "eager", 2, 4096),
    "t5-encoder": Step("t5", "eager", 16, 1024, padded=True),
    "llama-decode": Step("llama", "sdpa", 16, 2048, cache=8192),
    "deepseek-decode": Step("deepseek", "sdpa", 8, 2048, cache=4096),
}
TRAINING = {
    "llama-train": Step("llama", "sdpa", 4, 4096),
    "llama-packed-train": Step("llama", "sdpa", 1, 16384, packed=True),
    "gemma2-train": Step("gemma2", "eager", 2, 4096),
    "t5-train": Step("t5", "eager", 16, 1024, padded=True),
}
PATCHED = {name: MODELS[name] for name in ("llama-prefill, eager", "mistral-window", "llama-decode")}
SMALL_SITES = {
    f"gpt2 {label}, {spelling}": Step("gpt2", spelling, 1, 128, cache=cache)
    for label, cache in (("128 tokens", 0), ("decode", 1024))
    for spelling in ("sdpa", "eager")
}


def build(step: Step, device: str = "cuda") -> tuple[nn.Module, dict[str, Any]]:
    tf.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = CONFIGS[step.family]()
    make = tf.T5EncoderModel._from_config if step.family == "t5" else tf.AutoModel.from_config
    with torch.device(device):
        model = make(config, attn_implementation=step.spelling).bfloat16().eval()
        ids = torch.randint(1, 1024, (step.batch, step.tokens))
        lengths = torch.linspace(step.tokens, step.tokens // (4 if step.padded else 1), step.batch).long()
        keep = (torch.arange(step.tokens) >= step.tokens - lengths[:, None]).long()
    if step.packed:
        positions = torch.cat([torch.arange(n) for n in torch.randint(100, 3000, (64,)).tolist()])[None, : step.tokens]
        return model, {"input_ids": ids, "position_ids": positions.to(device), "use_cache": False}
    if step.cache:
        cache = tf.StaticCache(config=config, max_cache_len=step.cache)
        for chunk in ids.split(512, 1):  # an eager indexer could not hold the scores of more
            model(input_ids=chunk, past_key_values=cache)
        return model, {"input_ids": ids[:, :1].contiguous(), "past_key_values": cache}
    return model, {"input_ids": ids, "attention_mask": keep} | ({} if step.family == "t5" else {"use_cache": False})


def _hidden(step: Step, inputs: dict[str, Any], module: Callable[..., Any]) -> Tensor:
    """The result on the tokens that are no padding, from the cache as it was at first."""
    for layer in inputs["past_key_values"].layers if step.cache else ():
        layer.cumulative_length.fill_(step.tokens)
    out = module(**inputs).last_hidden_state
    return out.clone() if step.cache else out * inputs["attention_mask"][..., None]


def checked(step: Step) -> dict[str, Callable[[], Any]]:
    """Both compiled steps. Ours may be twice as far from eager as Inductor's is, on the tokens that are no padding."""
    with alone():
        model, inputs = build(step)
    hidden = partial(_hidden, step, inputs)
    compiled = {name: torch.compile(model, backend=name.lower(), dynamic=False, mode=step.mode) for name in _BACKENDS}
    with alone():
        want = hidden(model)
    check("attnfuse", hidden(compiled["attnfuse"]), want, 2 * error(hidden(compiled["Inductor"]), want) + 1e-3)
    return {name: partial(module, **inputs) for name, module in compiled.items()}


def _time_and_memory(runs: dict[str, Callable[[], Any]], repeats: int = 5) -> dict[str, float]:
    peaks = {f"{label} MiB": peak_mib(run) for label, run in runs.items()}
    return {label: kernel_time(run, repeats) for label, run in runs.items()} | peaks


def _with_the_clock(runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    clock = {f"{label}, wall clock": time for label, time in wall_clock(runs, 3, 3).items()}
    return _time_and_memory(runs) | clock


def models(name: str) -> Measure:
    return partial(_with_the_clock, checked(MODELS[name]))


def patched_runs(step: Step, device: str = "cuda") -> dict[str, Callable[[], Any]]:
    """The patched step and the eager one. Ours may be twice as far from eager as Inductor's is."""
    model, inputs = build(step, device)
    hidden = partial(_hidden, step, inputs)
    ours = attnfuse.patch(copy.deepcopy(model))
    with alone():
        want = hidden(model)
        hidden(ours)  # the first call is eager too
    allowed = 2 * error(hidden(torch.compile(model, dynamic=False)), want) + 1e-3
    check("patched", hidden(ours), want, allowed)
    print(ours.attnfuse_patch, file=sys.stderr)
    if sum(site.matched for site in ours.attnfuse_patch.sites) < model.config.num_hidden_layers:
        raise AssertionError("a layer's attention was not matched")
    return {"patched": partial(ours, **inputs), "eager": partial(model, **inputs)}


def patched(name: str) -> Measure:
    return partial(_with_the_clock, patched_runs(PATCHED[name]))


def training(name: str) -> Measure:
    """The gradient of the first query projection may be twice as far from eager's as Inductor's."""
    model, inputs = build(TRAINING[name])
    weight = next(p for path, p in model.named_parameters() if path.endswith(("q_proj.weight", "q.weight")))

    @torch.enable_grad()
    def step(module: Callable[..., Any]) -> Tensor:
        out = module(**inputs).last_hidden_state
        out.backward(direction)
        gradient = weight.grad
        model.zero_grad()
        return gradient

    direction = torch.randn(*inputs["input_ids"].shape, model.config.hidden_size, device="cuda", dtype=torch.bfloat16)
    runs = {label: partial(step, torch.compile(model, backend=label.lower(), dynamic=False)) for label in _BACKENDS}
    got = {label: run() for label, run in runs.items()}
    with alone():
        want = step(model)
    check("attnfuse", got["attnfuse"], want, 2 * error(got["Inductor"], want) + 1e-3)
    return partial(_time_and_memory, runs)


def small_sites(name: str) -> Measure:
    runs = checked(SMALL_SITES[name])
    return partial(wall_clock, runs)


LONG = {f"{tokens // 1024}k tokens": tokens for tokens in (16384, 32768, 65536, 131072)}


def long_context(name: str) -> Measure:
    """Hand-written Llama attention with a padding mask. The first tokens must come out as eager gives them alone."""
    model, inputs = build(Step("llama", "eager", 1, LONG[name]))
    inputs["attention_mask"][:, :100] = 0
    run = partial(torch.compile(model, backend="attnfuse", dynamic=False), **inputs)
    start = model(inputs["input_ids"][:, :2048], inputs["attention_mask"][:, :2048]).last_hidden_state
    check(name, run().last_hidden_state[:, 100:2048], start[:, 100:], 3e-2)
    return partial(_time_and_memory, {"attnfuse": run}, 1)


def cold_compile(name: str) -> dict[str, float]:
    """Seconds to the first result of 12-layer GPT-2, in new processes with empty caches. They run side by side."""
    with tempfile.TemporaryDirectory() as folder:
        processes = {}
        for backend in _BACKENDS:
            caches = {key: f"{folder}/{backend}{key}" for key in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
            command = [sys.executable, "-m", __name__, backend.lower(), name]
            environment = {key: value for key, value in os.environ.items() if key != "TORCHINDUCTOR_COMPILE_THREADS"}
            processes[backend] = subprocess.Popen(command, env=environment | caches, stdout=subprocess.PIPE, text=True)
        return {backend: float(process.communicate()[0].split()[-1]) for backend, process in processes.items()}


if __name__ == "__main__":
    with torch.no_grad():
        cold, given = build(Step("gpt2", sys.argv[2], 8, 1024, padded=True))
        began = time.perf_counter()
        torch.compile(cold, backend=sys.argv[1])(**given)
        torch.cuda.synchronize()
        print(time.perf_counter() - began)
