"""Runs a calibration and writes its profile."""

import time
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

from attnfuse.cost_model import profiles, stored
from attnfuse.cost_model.devices import Calibration, Device, Facts, Timing
from attnfuse.runtime.clock import gpu_time, host_time
from attnfuse.tools import files
from attnfuse.tools.calibration import pool, probes, runners
from attnfuse.tools.progress import Bar

_COMPILING = 0.78  # of the time; the rest is for timing
_NEEDED, _FEWEST = ("flash", "split_kv"), 10  # timings of each


class CannotCalibrate(Exception):
    """Calibration is not possible. The message says why, in one line."""


def _measured(estimate: Facts) -> Facts:
    wide = torch.randn(6144, 6144, dtype=torch.bfloat16, device="cuda")
    small = torch.randn(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    long = torch.randn(1 << 28, device="cuda")
    quarter, whole = (gpu_time(x.sum, 9) for x in (long[: len(long) // 4], long))
    is_cudnn = SDPBackend(torch._fused_sdp_choice(small[None], small[None], small[None])) == SDPBackend.CUDNN_ATTENTION
    return estimate._replace(
        sdpa="cudnn" if is_cudnn else "flash",
        bandwidth=round(0.75 * long.nbytes / (whole - quarter) / 1e6, 3),
        matmul=round(2 * len(wide) ** 3 / gpu_time(partial(torch.mm, wide, wide), 9) / 1e6, 1),
        host=round(host_time(lambda: [torch.bmm(small, small) for _ in range(100)], 20) / 100, 1),
    )


def _start(facts: Facts) -> None:
    """Installs the new GPU facts in a worker, so that the kernels get the plans that they will get under the new
    profile.
    """
    profiles.in_use[0] = profiles.running(Device.of(facts), facts)


def time_all(
    batches: list[list[probes.Job]], facts: Facts, end: float, jobs: int | None
) -> tuple[dict[str, list[Timing]], Counter[str]]:
    """Runs all the jobs, and returns the timings of each kernel family and the causes of any failures."""
    timings: dict[str, list[Timing]] = defaultdict(list)
    failures: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    work = pool.Work(batches, runners.warm, runners.measure, partial(_start, facts))
    total, start = sum(map(len, work.batches)), time.time()
    compiling = _COMPILING * (end - start)
    with closing(Bar()) as bar:
        bar.show("compiling", 0)
        for event in pool.run(work, jobs or pool.processes(), (start + compiling, end)):
            counts[event.kind] += 1
            if event.kind == "failed":
                failures[event.result] += 1
            elif event.kind == "warmed":
                bar.show("compiling", max(counts.total() / total, (time.time() - start) / compiling))
            else:
                bar.show("timing", counts["measured"] / counts["warmed"])
                if event.result:
                    timings[event.result[0]].append(event.result[1])
    return timings, failures


def readable(calibration: Calibration) -> str:
    """Returns the text of the profile, and raises if the backend would refuse to read it."""
    software = {"attnfuse": version("attnfuse"), "torch": torch.__version__, "triton": version("triton")}
    text = stored.dumps(calibration, software)
    try:
        stored.parse(text.encode())
    except ValueError as error:
        raise CannotCalibrate(f"a measurement is implausible, so nothing was written: {error}") from None
    return text


def calibrate(output: Path | None, seconds: float, jobs: int | None) -> str:
    """Calibrates the first visible GPU, and says what was written."""
    end = time.time() + seconds
    if not torch.cuda.is_available():
        raise CannotCalibrate("calibrate needs a GPU, and PyTorch sees none")
    if (estimate := profiles.estimate(0)) is None:
        raise CannotCalibrate("calibrate needs an NVIDIA GPU of sm_80 or later, as the kernels do")
    path = output or profiles.path_for(estimate.name)
    if output is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    files.check(path)
    facts = _measured(estimate)
    readable(Calibration(facts, {}))
    torch.cuda.empty_cache()
    timings, failures = time_all(probes.batches(), facts, end, jobs)
    trouble = [f"{count} failed with {cause}" for cause, count in failures.most_common(3)]
    if any(len(timings.get(family, ())) < _FEWEST for family in _NEEDED):
        advice = "; ".join(trouble) or "give it more --seconds"
        raise CannotCalibrate(f"too few problems were timed, so nothing was written: {advice}")
    files.write(readable(Calibration(facts, timings)), path)
    count = sum(map(len, timings.values()))
    summary = f"{facts.name}: {facts.matmul:.0f} TFLOP/s, {facts.bandwidth:.2f} TB/s, {count:,} timings."
    return "\n".join([summary, *trouble, f"Wrote {path}"])
