"""Runs calibration jobs. Several processes compile them side by side, and then time them in turn on an idle machine."""

import contextlib
import math
import multiprocessing
import os
import pickle
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

_GPU_MEMORY, _HOST_MEMORY = 4 << 30, 3 << 30  # of one process
_ATTEMPTS = 4


class Work(NamedTuple):
    """The jobs, and the functions that compile and time them. All of it must be picklable."""

    batches: Sequence[Sequence[Any]]  # the jobs of a batch share kernels, so one process takes them all
    warm: Callable[[Any], Any]
    measure: Callable[[Any], Any]
    start: Callable[[], Any] | None = None  # runs first in each process


class Event(NamedTuple):
    kind: str  # "warmed", "measured" or "failed"
    job: Any
    result: Any = None  # for a failure, its cause


def processes() -> int:
    """Returns how many processes the cores, the host's memory and the GPU's free memory allow."""
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(cores, torch.cuda.mem_get_info()[0] // _GPU_MEMORY, memory // _HOST_MEMORY))


def _attempt(kind: str, step: Callable[[Any], Any], job: Any) -> Event:
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt)  # the other processes hold the memory, for a moment
        try:
            return Event(kind, job, step(job))
        except Exception as error:
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            if "out of memory" not in str(error):
                break
        torch.cuda.empty_cache()
    return Event("failed", job, cause)


def _serve(pickled: Any, taken: Any, pipe: Connection, deadlines: tuple[float, float]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["ATTNFUSE_QUIET"] = "1"  # the parent shows a progress bar
    warnings.simplefilter("ignore")
    work: Work = pickle.loads(pickled.raw)
    if work.start:
        work.start()
    ready = []
    while time.time() < deadlines[0]:
        with taken.get_lock():
            at, taken.value = taken.value, taken.value + 1
        if at >= len(work.batches):
            break
        for job in (job for job in work.batches[at] if time.time() < deadlines[0]):
            pipe.send(event := _attempt("warmed", work.warm, job))
            ready += [job] * (event.kind == "warmed")
            torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()
    for job in (job for job in ready if time.time() < deadlines[1]):
        pipe.send(_attempt("measured", work.measure, job))
    torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()  # a process that ends would disturb the next one's times


def _listen(pipes: list[Connection], until: float) -> Iterator[Event]:
    """Yields the workers' events until each has said that it is done.

    Those that have died or are late stay in `pipes`.
    """
    waiting = list(pipes)
    while waiting and time.time() < until:
        for pipe in wait(waiting, 1.0):
            assert isinstance(pipe, Connection)
            try:
                event = pipe.recv()
            except (EOFError, OSError):
                waiting.remove(pipe)
                continue
            if event is None:
                waiting.remove(pipe)
                pipes.remove(pipe)
            else:
                yield event


def _wake(pipe: Connection) -> None:
    with contextlib.suppress(OSError):
        pipe.send("go")


def _launch(process: BaseProcess) -> None:
    """Starts a process with SIGINT blocked, so that it ignores Ctrl-C even while it imports. The parent ends it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run(work: Work, count: int, deadlines: tuple[float, float] = (math.inf, math.inf)) -> Iterator[Event]:
    """Compiles and times the jobs in `count` processes, and yields an event for each step.

    No job is begun after the first of the `deadlines`, by `time.time`, and none is timed after the second.
    """
    context = multiprocessing.get_context("spawn")
    taken, workers = context.Value("i", 0), {}
    # As an argument the work would overfill a pipe, and each start would wait for its process to import torch.
    pickled = context.RawArray("c", pickle.dumps(work))
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            workers[ours] = context.Process(target=_serve, args=(pickled, taken, theirs, deadlines), daemon=True)
            _launch(workers[ours])
            theirs.close()
        lost = list(workers)
        yield from _listen(lost, min(deadlines[0] + 30, deadlines[1]))
        for pipe in lost:
            workers[pipe].kill()
            yield Event("failed", None, "a process died, or was still compiling when the time was up")
        for pipe in (pipe for pipe in workers if pipe not in lost):
            _wake(pipe)
            yield from _listen(unfinished := [pipe], deadlines[1] + 5)
            if unfinished:
                workers[pipe].kill()
                yield Event("failed", None, "a process died or hung while it was timing")
        for pipe in workers:
            _wake(pipe)
        patience = time.time() + 10
        for process in workers.values():
            process.join(max(patience - time.time(), 0))
    finally:
        for process in (started := [process for process in workers.values() if process.pid]):
            process.kill()
        for process in started:
            process.join()
