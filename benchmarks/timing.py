"""Clocks, and the check that a timed result is right."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

Run = Callable[[], Any]
Measure = Callable[[], dict[str, float]]
locks: list[Any] = []  # those that the worker processes share


@contextmanager
def alone() -> Iterator[None]:
    """For a step that needs so much memory that only one worker may take it at a time."""
    with ExitStack() as stack:
        for lock in locks:
            stack.enter_context(lock)
        yield
        torch.cuda.empty_cache()


@cache
def _flush() -> Tensor:
    return torch.zeros(128 << 20, dtype=torch.int8, device="cuda")


def replayed(run: Run, graph: bool = True, repeats: int = 15) -> float:
    """Median µs of a CUDA graph's replays, with L2 flushed before each."""
    for _ in range(2):
        run()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            run()
        run = captured.replay
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _flush().max()
        torch.cuda._sleep(400_000 if graph else 8_000_000)  # the host gets ahead, so that its own time stays out
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def flushed(run: Run) -> Run:
    return lambda: (_flush().max(), run())


def kernel_time(run: Run, repeats: int = 5, named: str = "") -> float:
    """µs of GPU time, summed over the kernels of one call whose names start with `named`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages() if event.key.startswith(named)) / repeats


def wall_clock(runs: dict[str, Run], rounds: int = 15, calls: int = 20) -> dict[str, float]:
    """Median µs of each. They take turns, so that a slow spell of the host falls on all alike."""

    def once(run: Run) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    times = [{name: once(runs[name]) for name in list(runs)[:: -1 if turn % 2 else 1]} for turn in range(rounds)]
    return {name: statistics.median(one[name] for one in times) for name in runs}


def peak_mib(run: Run) -> float:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - held) / 2**20


def error(got: Tensor, want: Tensor) -> float:
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def check(name: str, got: Tensor, want: Tensor, allowed: float = 1e-2) -> None:
    if not (found := error(got, want)) <= allowed:
        raise AssertionError(f"{name} is wrong: its relative error is {found:.2g}, and {allowed:.2g} is allowed")
