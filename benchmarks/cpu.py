"""Times what needs no GPU, on one core, and writes those tables of docs/benchmarks.md."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from torch import Tensor

import attnfuse
from benchmarks import page
from benchmarks.timing import check

_LAYER = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 1024}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 64}
# A process inherits its parent's peak of memory, so a small one stands between.
_MEASURE = """import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "attnfuse", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
_KERNEL = 30  # µs


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def latent_decode(heads: int, spelling: str, static: bool, tokens: int = 2048) -> list[float]:
    """The median ms of a decode step, in eager PyTorch and compiled."""
    config = tf.DeepseekV3Config(**_LAYER, num_attention_heads=heads, num_key_value_heads=heads)
    model, ids = tf.AutoModel.from_config(config, attn_implementation=spelling).eval(), torch.randint(1024, (1, tokens))
    cache = tf.StaticCache(config=config, max_cache_len=tokens + 1) if static else tf.DynamicCache(config=config)
    for chunk in ids.split(256, 1):
        model(chunk, past_key_values=cache)

    def step(module: Callable[..., Any]) -> Tensor:
        out = module(ids[:, :1], past_key_values=cache).last_hidden_state
        cache.layers[0].cumulative_length.fill_(tokens) if static else cache.crop(-1)
        return out

    runs = [partial(step, module) for module in (model, torch.compile(model, backend="attnfuse", dynamic=False))]
    check("the decode step", *(run() for run in runs), 1e-4)
    return [1e3 * statistics.median(_seconds(run) for _ in range(7)) for run in runs]


def waits(layers: int = 12) -> dict[str, float]:
    model, ids = tf.LlamaForCausalLM(tf.LlamaConfig(**_TINY, num_hidden_layers=layers)), torch.randint(64, (2, 16))
    call = partial(attnfuse.patch(model.eval(), then="aot_eager"), ids, use_cache=False)
    generate = partial(model.generate, ids, max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    runs = {"The first call": call, "The second call": call, "Then `generate`, with a dynamic cache": generate}
    return {name: _seconds(run) for name, run in runs.items()}


def _events(n: int) -> list[dict[str, Any]]:
    """A call of flash SDPA, its launch and its kernel."""
    given = {
        "Input Dims": [[2, 16, 1024, 64]] * 3 + [[]] * 4,
        "Input type": ["c10::BFloat16"] * 3 + ["Scalar"] * 3 + [""],
        "Concrete Inputs": [""] * 3 + ["0.", "True", "False", ""],
    }
    spans = [
        ("cpu_op", "aten::_scaled_dot_product_flash_attention", 1, 20, given),
        ("cuda_runtime", "cudaLaunchKernel", 1, 5, {"correlation": n}),
        ("kernel", "flash_fwd_kernel", 7, _KERNEL, {"correlation": n, "device": 0}),
    ]
    return [
        {"ph": "X", "cat": kind, "name": name, "pid": 1, "tid": thread, "ts": 50 * n + at, "dur": length, "args": args}
        for at, (kind, name, thread, length, args) in enumerate(spans)
    ]


def trace(calls: int) -> list[float]:
    """The file's MB, and the command's seconds and peak MB."""
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder) / "trace.json").open("w") as file:
        file.write('{"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}], "traceEvents": [')
        file.writelines(", " * (n > 0) + json.dumps(_events(n))[1:-1] for n in range(calls))
        print("]}", file=file, flush=True)
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-c", _MEASURE, "trace", path], text=True)
        seconds, peak = time.perf_counter() - start, said.split()[-1]
        if f"Attention takes {calls * _KERNEL}.0 µs" not in said:
            raise AssertionError(f"the report does not count {calls} calls:\n{said}")
        return [path.stat().st_size / 1e6, seconds, int(peak) * 1024 / 1e6]


def _table(head: list[str], rows: dict[str, list[float]]) -> str:
    return page.grid(head, [[name, *map(page.number, row)] for name, row in rows.items()])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=page.PAGE.parent, help="the folder to write to (default: docs)")
    folder = parser.parse_args().out
    torch.set_num_threads(1)
    torch.manual_seed(0)
    waited = {name: [seconds] for name, seconds in waits().items()}  # first, while the compiler is still to be loaded
    steps = {
        f"{heads} heads, {spelling}, {'static' if static else 'dynamic'} cache": latent_decode(heads, spelling, static)
        for heads, spelling, static in ((16, "sdpa", False), (128, "sdpa", False), (128, "eager", True))
    }
    traces = {f"{calls:,} calls": trace(calls) for calls in (500, 1_000_000)}
    tables = {
        "cpu-decode": _table(["", "eager, ms", "attnfuse, ms"], steps),
        "cpu-waits": _table(["", "seconds"], waited),
        "cpu-trace": _table(["", "file, MB", "seconds", "peak memory, MB"], traces),
    }
    print(*tables.values(), sep="\n\n")
    folder.mkdir(parents=True, exist_ok=True)
    processor = re.findall(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[0] or "A CPU"
    page.fill(tables, folder, f"{processor}, torch {torch.__version__}, transformers {tf.__version__}.")


if __name__ == "__main__":
    main()
