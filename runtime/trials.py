"""Times the candidates of a close call on the real GPU, once, and keeps the answer on disk."""

import hashlib
import json
import math
import os
import statistics
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._triton import get_triton_version

from attnfuse.cost_model import profiles
from attnfuse.cost_model.contest import OURS, Contest, Factors
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.pytorch import Usage
from attnfuse.runtime import clock, modes
from attnfuse.runtime.stand_ins import Run, StandIns, Subject
from attnfuse.runtime.waits import waiting

_TIMED = "cuda"  # the kind of device
_ROUNDS, _BUDGET = 3, 2e4  # the second is µs of one round, beyond which there is only one
_known: dict[str, Factors] = {}  # empty where a trial has failed
_lock = threading.Lock()


class Question(NamedTuple):
    contest: Contest
    subject: Subject
    problem: Problem  # of the subject, at its own lengths
    usages: Mapping[str, Usage]  # of PyTorch's candidates
    where: torch.device


def _ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_allowed(where: torch.device, deterministic: bool) -> bool:
    """Returns whether a trial may run. Not with several ranks, which must build the same graph but would time apart."""
    fixed = deterministic or torch.are_deterministic_algorithms_enabled() or _ranks() > 1
    return where.type == _TIMED and not fixed and os.environ.get("ATTNFUSE_TRIALS") != "0"


def _is_quiet() -> bool:
    return not (modes.is_profiling() or torch.cuda.is_current_stream_capturing())


def _path(question: Question, rivals: tuple[str, ...]) -> Path:
    """Returns the file that keeps a trial's answer. Lengths that vary share one answer up to the next power of two."""
    contest, (call, *_), problem, usages, _ = question
    if call.pins.lengths != "fixed":
        lengths = problem.items, problem.queries, problem.keys, problem.high - problem.low
        items, queries, keys, band = (n.bit_length() for n in lengths)
        whole = problem.keys % 8 == 0
        problem = replace(problem, items=items, queries=queries, keys=keys, low=whole, high=band, summary=0)
    theirs = [replace(usages[name], mask=usages[name].mask > 0, building=0) for name in rivals if name in usages]
    device, versions = contest.device, (torch.__version__, get_triton_version(), torch.backends.cudnn.version())
    profile = device.multiprocessors, device.calibration and device.calibration.digest, getattr(device.asks, "state", 0)
    key = repr((rivals, call.text, problem, theirs, versions, profile))
    return profiles.path_for(device.name).with_suffix(".trials") / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read(path: Path, rivals: tuple[str, ...]) -> Factors:
    with suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(path.read_bytes())
        if all(0 < kept[name] < math.inf for name in rivals):
            return tuple((name, float(kept[name])) for name in rivals)
    return ()


def _write(path: Path, factors: Factors) -> None:
    with suppress(OSError):  # the process still has the answer
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(uuid.uuid4().hex)).write_text(json.dumps(dict(factors)))
        draft.replace(path)


def _times(runs: list[Run], rounds: int) -> list[float]:
    """Returns each run's median GPU time. The runs take turns, so that a slow spell falls on all alike."""
    for run in runs:
        run()
    found = [[clock.gpu_time(run) for run in runs] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*found, strict=True)]


def _measure(question: Question, rivals: tuple[str, ...]) -> Factors:
    contest, subject, problem, usages, where = question
    stand_ins = StandIns(subject, problem, any(usage.training for usage in usages.values()), where)
    runs = [stand_ins.ours() if name in OURS else stand_ins.pytorch(usages[name]) for name in rivals]
    if None in runs:
        return ()
    predicted = [contest.costs[name].kernels for name in rivals]
    times = _times(runs, _ROUNDS if sum(predicted) < _BUDGET else 1)  # type: ignore[arg-type]
    return tuple((name, time / price) for name, time, price in zip(rivals, times, predicted, strict=True))


def _apart(work: Callable[[], Factors], where: torch.device) -> Factors:
    """Runs `work` in a new thread, which has none of the caller's tracers, modes and hooks, and its own plans in cuDNN.

    It runs its own backward, since the caller may be autograd's thread for this GPU.
    """
    stream = torch.cuda.current_stream(where) if where.type == "cuda" else None

    def run() -> Factors:
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def settle(question: Question, rivals: tuple[str, ...]) -> Factors:
    """Returns each rival's measured time over its price, or nothing if they cannot be timed now.

    A process keeps to the first answer that it gets.
    """
    path = _path(question, rivals)
    with _lock:
        if path.name not in _known and (factors := _read(path, rivals)):
            _known[path.name] = factors
        if path.name not in _known and _is_quiet():
            _known[path.name] = factors = _attempt(question, rivals)
            if factors:
                _write(path, factors)
        return _known.get(path.name, ())


def _attempt(question: Question, rivals: tuple[str, ...]) -> Factors:
    try:
        with waiting("timing close candidates on this GPU; the answers are kept, and ATTNFUSE_TRIALS=0 skips this"):
            return _apart(lambda: _measure(question, rivals), question.where)
    except torch.OutOfMemoryError:
        return ()
    except Exception as error:  # the predicted choice is still right
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        warnings.warn(
            f"attnfuse could not time {' against '.join(rivals)}, and goes by its prices ({cause})", stacklevel=2
        )
        return ()
