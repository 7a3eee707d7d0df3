"""Runs one model eagerly, under Inductor and under attnfuse, and prints them side by side."""

import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.report import Report
from attnfuse.tools.models import Workload
from attnfuse.tools.progress import progress

_ROUNDS, _ROUND_SECONDS = 5, 0.2


def _seconds(run: Callable[[], Any], calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def _peak_bytes(run: Callable[[], Any], device: torch.device) -> int:
    """Returns the most memory that one call holds, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - held
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(change for _, change in changes), default=0)


def _tensors(output: Any) -> list[Tensor]:
    return [x.clone() for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]


def _errors(got: list[Tensor], want: list[Tensor]) -> tuple[float, float]:
    """Returns the largest difference, and the RMS of the differences over that of `want`.

    A NaN or inf on only one side counts as an infinite difference.
    """
    largest = squares = whole = 0.0
    for a, b in zip(got, want, strict=True):
        gap = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a.float() - b.float()).abs().nan_to_num(inf, inf)
        largest, squares = max(largest, gap.max().item()), squares + gap.square().sum().item()
        whole += b.float().nan_to_num(0, 0, 0).square().sum().item()
    return largest, (squares / (whole or 1)) ** 0.5


@torch.no_grad()
def compare(workload: Workload, device: torch.device, options: dict[str, Any]) -> str:
    """Runs the workload under each backend, and returns the report and the table of times as text.

    With a `precision`, attnfuse also runs without it, and the report is that of the run with it.
    """
    report, precision = Report(), options.get("precision")
    backends = {"attnfuse": Backend({**options, "precision": None}, Report())} if precision else {}
    backends[precision or "attnfuse"] = Backend(options, report)
    models = {
        "eager": workload.model,
        "inductor": torch.compile(workload.model, dynamic=False),
        **{name: torch.compile(workload.model, backend=each, dynamic=False) for name, each in backends.items()},
    }
    runs = {name: lambda model=model: model(*workload.args, **workload.kwargs) for name, model in models.items()}
    outputs, failed = {}, {}
    for name, run in runs.items():
        with progress("running eager" if name == "eager" else f"compiling with {name}"):
            try:
                outputs[name] = _tensors(run())
            except torch._dynamo.exc.BackendCompilerFailed as error:
                if name != "inductor":
                    raise
                failed[name] = next(iter(str(error.inner_exception).splitlines()), "")
    runs = {name: run for name, run in runs.items() if name in outputs}
    with progress("timing"):
        calls = {name: max(1, int(_ROUND_SECONDS / _seconds(run, 2, device))) for name, run in runs.items()}
        rounds = [{name: _seconds(run, calls[name], device) for name, run in runs.items()} for _ in range(_ROUNDS)]
        times = {name: statistics.median(one[name] for one in rounds) for name in runs}
        peaks = {name: _peak_bytes(run, device) for name, run in runs.items()}

    head = f"{'':10}{'time ms':>10}{'speed-up':>10}{'peak MiB':>10}{'max |diff| from eager':>24}{'relative RMS':>14}"
    lines = [str(report), "", head]
    for name, took in times.items():
        errors = "" if name == "eager" else "{:24.2g}{:14.2g}".format(*_errors(outputs[name], outputs["eager"]))
        lines.append(f"{name:10}{took * 1e3:10.2f}{times['eager'] / took:9.2f}x{peaks[name] / 2**20:10.1f}{errors}")
    lines += [f"{name:10}failed to compile: {cause}" for name, cause in failed.items()]
    largest = max((x.float().nan_to_num(0, 0, 0).abs().max().item() for x in outputs["eager"]), default=0.0)
    return "\n".join([*lines, f"The largest value in eager's output is {largest:.3g}."])
