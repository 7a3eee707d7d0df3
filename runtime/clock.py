"""Times work on the device alone."""

import time
from collections.abc import Callable
from typing import Any

import torch

_CYCLES = 2e9  # in a second, at most


def host_time(run: Callable[[], Any], repeats: int = 1) -> float:
    """The least µs in which the host queues one call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        torch.cuda.current_stream().synchronize()
    return min(times) * 1e6


def gpu_time(run: Callable[[], Any], repeats: int = 3) -> float:
    """Returns the GPU's µs from a cold L2. The GPU waits until the host has queued the whole call, as in a CUDA graph.

    It is the least of the repeats, since a host that is late only adds.
    """
    flush = torch.zeros(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size // 2, device="cuda")
    pause, times = 1.5 * host_time(run, 2) + 150, []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.max()
        torch.cuda._sleep(int(pause * _CYCLES / 1e6))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return min(times)
