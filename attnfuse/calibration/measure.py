"""Times the candidates on this GPU."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from attnfuse.calibration import pool, probes, runners
from attnfuse.calibration.clock import gpu_time, host_time
from attnfuse.cost_model import profiles
from attnfuse.cost_model.devices import Calibration, Device, Facts, Timing

_COMPILING = 0.72  # of the time; the rest is for timing


def measured_facts(estimate: Facts) -> Facts:
    wide = torch.randn(6144, 6144, dtype=torch.bfloat16, device="cuda")
    long = torch.randn(1 << 28, device="cuda")
    small = torch.randn(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    part, whole = (gpu_time(x.sum, 9) for x in (long[: len(long) // 4], long))
    backend = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(*[small[None]] * 3))
    return estimate._replace(
        sdpa="cudnn" if backend == torch.nn.attention.SDPBackend.CUDNN_ATTENTION else "flash",
        bandwidth=round(0.75 * long.nbytes / (whole - part) / 1e6, 3),
        matmul=round(2 * len(wide) ** 3 / gpu_time(partial(torch.mm, wide, wide), 9) / 1e6, 1),
        host=round(host_time(lambda: [torch.bmm(small, small) for _ in range(100)], 20) / 100, 1),
    )


def _start(facts: Facts) -> None:
    """The kernels must get the plans that they will get under the new profile."""
    profiles.in_use[0] = Device.of(facts)


def calibrate(estimate: Facts, end: float, jobs: int, show: Callable[[str, int, int], None]) -> tuple[Calibration, list[str]]:
    """The calibration of GPU 0, by the time `end`, and the causes of the jobs that failed."""
    facts, batches = measured_facts(estimate), probes.batches()
    torch.cuda.empty_cache()
    work = pool.Work(batches, runners.warm, runners.measure, partial(_start, facts))
    timings: dict[str, list[Timing]] = defaultdict(list)
    counts, failures, now = {"warmed": 0, "measured": 0}, [], time.time()
    for event in pool.run(work, jobs, (now + _COMPILING * (end - now), end)):
        if event.kind == "failed":
            failures.append(event.result)
            continue
        counts[event.kind] += 1
        if event.kind == "warmed":
            show("compiling", counts["warmed"], sum(map(len, batches)))
            continue
        show("timing", counts["measured"], counts["warmed"])
        if event.result:
            timings[event.result[0]].append(event.result[1])
    return Calibration(facts, timings), failures
