"""Ties calls to GPU time: a launch lies inside a call on its thread, and shares a correlation with its kernels.

Events come in any order, so all launches and kernels are kept until the end, as 16 bytes each.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attnfuse.runtime.names import LABEL
from attnfuse.tools.traces import suspects
from attnfuse.tools.traces.arguments import Arguments, Unreadable
from attnfuse.tools.traces.registry import Reader
from attnfuse.tools.traces.shapes import Shape
from attnfuse.tools.traces.stream import TraceError

MOST_KINDS = 50_000  # of operator and shape, and of threads
_OPERATORS = {"cpu_op", "operator"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime"}
_GPU_WORK = {"kernel", "gpu_memset", "gpu_memcpy"}


_Calls = tuple[np.ndarray, np.ndarray, np.ndarray]  # starts, ends and kinds


class Group(NamedTuple):
    name: str
    shape: Shape | str  # or why it could not be read
    calls: int
    timed: int  # the calls that have a kernel in the trace
    time: float  # µs, of all their kernels


class Missed(NamedTuple):
    """The operators and kernels that are named like attention, and are in no row of the table."""

    operators: list[str]
    kernels: list[str]  # launched outside those operators
    time: float  # µs, of the kernels of both


class _Spans:
    def __init__(self) -> None:
        self.starts, self.ends, self.kinds = array("d"), array("d"), array("q")

    def add(self, event: dict[str, Any], kind: int) -> None:
        self.starts.append(event["ts"])
        self.ends.append(event["ts"] + _duration(event))
        self.kinds.append(kind)

    def arrays(self) -> _Calls:
        return np.asarray(self.starts), np.asarray(self.ends), np.asarray(self.kinds)


class _Thread:
    def __init__(self) -> None:
        self.calls, self.suspects = _Spans(), _Spans()
        self.labels, self.label_kinds = array("d"), array("q")
        self.launches, self.correlations = array("d"), array("q")

    def launched(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The correlations of the launches inside these calls."""
        return np.asarray(self.correlations)[_enclosed(self.launches, starts, ends)[0]]


class Ties:
    def __init__(self, events: Iterable[dict[str, Any]], readers: Mapping[str, Reader]) -> None:
        self.devices: set[int] = set()
        self.replays = 0  # of CUDA graphs, whose kernels belong to no operator
        self._readers = readers
        self._kinds: dict[tuple[str, Shape | str], int] = {}
        self._threads: dict[tuple[Any, Any], _Thread] = defaultdict(_Thread)
        self._correlations, self._durations = array("q"), array("d")
        self._names: dict[str, int] = {}  # of the suspects, which are named like attention and have no model
        self._suspects, self._suspect_names = array("q"), array("q")  # among the kernels
        self._has_operators = self._has_shapes = False
        for number, event in enumerate(events, 1):
            if event.get("ph") != "X":
                continue
            try:
                self._add(event)
            except (KeyError, TypeError, AttributeError, OverflowError):
                raise TraceError(f"event {number} lacks a field, or has one that the profiler never writes") from None
            if max(len(self._kinds), len(self._threads), len(self._names)) > MOST_KINDS:
                raise TraceError(f"it has more than {MOST_KINDS} different shapes or threads; record fewer steps")
        if not self._has_operators:
            if self._durations:
                raise TraceError("it has kernels but no operators; record with ProfilerActivity.CPU too")
            raise TraceError("not a PyTorch profiler trace, or an empty one: it has no operator events")
        if self._kinds and not self._has_shapes:
            raise TraceError("it was recorded without shapes; use torch.profiler.profile(record_shapes=True)")

    @property
    def gpu_time(self) -> float:
        return float(np.sum(self._durations))

    def _add(self, event: dict[str, Any]) -> None:
        category = event.get("cat", "").lower()
        if category in _OPERATORS:
            self._has_operators = True
            self._add_operator(event["name"], event)
        elif category in _LAUNCHES and "correlation" in event.get("args", ()):
            thread = self._threads[event["pid"], event["tid"]]
            thread.launches.append(event["ts"])
            thread.correlations.append(event["args"]["correlation"])
            self.replays += "GraphLaunch" in event["name"]
        elif category in _GPU_WORK:
            if name := suspects.kernel(event.get("name", "")):
                self._suspects.append(len(self._durations))
                self._suspect_names.append(self._names.setdefault(name, len(self._names)))
            self._correlations.append(event["args"].get("correlation", -1))
            self._durations.append(_duration(event))
            if (device := event["args"].get("device")) in range(1024):
                self.devices.add(device)

    def _add_operator(self, name: str, event: dict[str, Any]) -> None:
        if name not in self._readers:
            if suspect := suspects.operator(name):
                spans = self._threads[event["pid"], event["tid"]].suspects
                spans.add(event, self._names.setdefault(suspect, len(self._names)))
            return
        args = event.get("args", {})
        self._has_shapes |= "Input Dims" in args
        try:
            shape: Shape | str = self._readers[name](Arguments(args))
        except Unreadable as error:
            shape = str(error)
        thread = self._threads[event["pid"], event["tid"]]
        if name == LABEL:
            thread.labels.append(event["ts"])
            thread.label_kinds.append(self._kind(name, shape))
        else:
            thread.calls.add(event, self._kind(name, shape))

    def _kind(self, name: str, shape: Shape | str) -> int:
        return self._kinds.setdefault((name, shape), len(self._kinds))

    def _calls(self, thread: _Thread, listed: list[tuple[str, Shape | str]]) -> _Calls:
        """Returns a thread's outermost calls. A call that could not be read takes the shape of the label inside it."""
        starts, ends, kinds = _outermost(*thread.calls.arrays())
        for at, call in zip(*_enclosed(thread.labels, starts, ends), strict=True):
            if kinds[call] < len(listed) and isinstance(listed[kinds[call]][1], str):
                kinds[call] = self._kind(listed[kinds[call]][0], listed[thread.label_kinds[at]][1])
        return starts, ends, kinds

    def _refuse_merged(self) -> None:
        """Raises for a trace that merges processes.

        Each numbers its launches from the start, and a kernel names no process.
        """
        processes = defaultdict(list)
        for (process, _), thread in self._threads.items():
            processes[process].append(np.asarray(thread.correlations))
        if len(processes) > 1:
            used = np.concatenate([np.unique(np.concatenate(threads)) for threads in processes.values()])
            if len(np.unique(used)) < len(used):
                raise TraceError("it merges processes whose launches cannot be told apart; pass one process's trace")

    def groups(self) -> list[Group]:
        self._refuse_merged()
        order = np.argsort(self._correlations)
        correlations, durations = np.asarray(self._correlations)[order], np.asarray(self._durations)[order]
        listed = list(self._kinds)
        threads = [(thread, *self._calls(thread, listed)) for thread in self._threads.values() if thread.calls.kinds]
        totals = np.zeros((3, len(self._kinds)))
        for thread, starts, ends, kinds in threads:
            inside, calls = _enclosed(thread.launches, starts, ends)
            # A runtime call and the driver call under it may share their correlation.
            wanted, first = np.unique(np.asarray(thread.correlations)[inside], return_index=True)
            low, high = np.searchsorted(correlations, wanted), np.searchsorted(correlations, wanted, "right")
            times = np.zeros(len(kinds))
            for call, start, stop in zip(calls[first], low, high, strict=True):
                if start < stop:
                    times[call] += durations[start:stop].sum()
            totals += [np.bincount(kinds, weights, len(self._kinds)) for weights in (None, times > 0, times)]
        found = zip(self._kinds, totals.T.tolist(), strict=True)
        return [Group(*kind, int(calls), int(timed), time) for kind, (calls, timed, time) in found if calls]

    def missed(self) -> Missed:
        """Returns what looks like attention and was not counted.

        A suspect that lies in a counted call, or holds one, is cleared.
        """
        operators, counted, suspected = set(), [np.empty(0)], [np.empty(0)]
        for thread in self._threads.values():
            starts, ends, _ = _outermost(*thread.calls.arrays())
            first, last, kinds = thread.suspects.arrays()
            middles = (starts + ends) / 2
            left = np.searchsorted(middles, first) == np.searchsorted(middles, last, "right")
            left[_enclosed((first + last) / 2, starts, ends)[0]] = False
            outer = _outermost(first[left], last[left], kinds[left])
            operators |= set(kinds[left].tolist()) - {self._names.get(suspects.SAFE_SOFTMAX)} | set(outer[2].tolist())
            counted.append(thread.launched(starts, ends))
            suspected.append(thread.launched(*outer[:2]))
        in_rows, in_suspects = (np.isin(self._correlations, np.concatenate(ids)) for ids in (counted, suspected))
        at, names = np.asarray(self._suspects), list(self._names)
        kernels = set(np.asarray(self._suspect_names)[~(in_rows | in_suspects)[at]].tolist())
        in_suspects[at] = True
        time = float(np.asarray(self._durations)[in_suspects & ~in_rows].sum())
        return Missed(sorted(names[kind] for kind in operators), sorted(names[kind] for kind in kernels), time)


def _outermost(starts: np.ndarray, ends: np.ndarray, kinds: np.ndarray) -> _Calls:
    """The calls that lie in no other, in order of time."""
    order = np.lexsort((-ends, starts))
    busy_until = np.concatenate(([-np.inf], np.maximum.accumulate(ends[order])))[:-1]
    order = order[(starts[order] + ends[order]) / 2 > busy_until]  # by the middle, as the ends are rounded
    return starts[order], ends[order], kinds[order]


def _enclosed(times: array | np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the times that lie inside a call, and those of their calls."""
    calls = np.searchsorted(starts, times, "right") - 1
    inside = np.flatnonzero(np.asarray(times) <= np.append(ends, -np.inf)[calls])
    return inside, calls[inside]


def _duration(event: dict[str, Any]) -> float:
    if not abs(event["dur"]) < 1e18:  # NaN too
        raise OverflowError
    return max(event["dur"], 0)  # the profiler gives -1 to what has not ended
