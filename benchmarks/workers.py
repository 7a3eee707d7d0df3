"""Rows compile side by side, each in its own process. Then they are timed in turn, with the machine otherwise idle."""

import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import timing
from benchmarks.suites import SUITES

_HELD = 50  # GB of 80; the rest is for the one row that runs `timing.alone`


def _work(suite: str, name: str, pipe: Connection, lock: Any) -> None:
    warnings.simplefilter("ignore")
    timing.locks.append(lock)
    torch.manual_seed(0)
    with torch.no_grad():
        measure = SUITES[suite].prepare(name)
        torch.cuda.empty_cache()
        pipe.send("ready")
        pipe.recv()
        result = measure()
        torch.cuda.empty_cache()
        pipe.send(result)
        pipe.recv()


def _ask(pipe: Connection, message: str | None = None) -> Any:
    """None if the worker has failed, and printed why."""
    try:
        if message:
            pipe.send(message)
        return pipe.recv()
    except (EOFError, OSError):
        return None


def _waves(rows: Sequence[tuple[str, str]], jobs: int) -> list[list[tuple[str, str]]]:
    waves: list[list[tuple[str, str]]] = []
    for row in rows:
        if (
            not waves
            or len(waves[-1]) >= jobs
            or sum(SUITES[suite].gigabytes for suite, _ in (*waves[-1], row)) > _HELD
        ):
            waves.append([])
        waves[-1].append(row)
    return waves


def measure_all(rows: Sequence[tuple[str, str]], jobs: int) -> Iterator[dict[str, float] | None]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    lock, start = context.Lock(), time.perf_counter()
    for together in _waves(rows, jobs):
        wave = []
        for row in together:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(*row, theirs, lock))
            process.start()
            theirs.close()
            wave.append((row, process, ours))
        ready = [_ask(pipe) for *_, pipe in wave]
        for (row, _, pipe), is_ready in zip(wave, ready, strict=True):
            result = is_ready and _ask(pipe, "go")
            shown = {name: round(value, 1) for name, value in result.items()} if result else "FAILED"
            print(f"[{time.perf_counter() - start:4.0f} s]", *row, shown, file=sys.stderr, flush=True)
            yield result
        for _, process, _ in wave:
            process.kill()
            process.join()
