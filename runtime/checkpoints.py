"""Activation checkpointing runs a forward again in the backward, and needs it to run the way it did at first."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch as dispatch

_task = torch._C._current_graph_task_id
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]


def in_backward() -> bool:
    return _task() != -1


def saves_through_hooks() -> bool:
    """True in a non-reentrant checkpoint, and in its recomputation."""
    return _top_hooks(False) is not None


def in_function() -> bool:
    """True in the forward of an autograd Function, such as a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def may_be_checkpointed() -> bool:
    """Returns whether this may be the first or the second run of a checkpoint, of either kind."""
    return _task() != -1 or _top_hooks(False) is not None or (not torch._C._is_fwd_grad_enabled() and in_function())


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks on all modules."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def _stop_dynamo(stopped: bool) -> None:
    """Sets the flag that keeps Dynamo from compiling, in all threads, as entering a dispatch mode does."""
    dispatch._is_in_any_mode_without_ignore_compile_internals = stopped
    dispatch.set_is_in_mode_without_ignore_compile_internals(stopped)


@contextmanager
def unobserved() -> Iterator[None]:
    """Sets aside the dispatch modes and the hooks on all modules that compiled code cannot serve."""
    with ExitStack() as stack:
        for hooks in filter(None, global_hooks()):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        modes = dispatch._get_current_dispatch_mode_stack()
        if not all(mode.ignore_compile_internals() for mode in modes):
            stack.enter_context(dispatch._disable_current_modes())
            stack.callback(_stop_dynamo, dispatch.is_in_any_mode_without_ignore_compile_internals())
            _stop_dynamo(False)
            for mode in (mode for mode in modes if mode.ignore_compile_internals()):
                dispatch._push_mode(mode)
                stack.callback(dispatch._pop_mode)
        yield


def _region() -> object:
    """Returns a value that is equal for two calls in the first run of one checkpoint, and None outside of any."""
    if (hooks := _top_hooks(False)) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return weakref.ref(hooks[0])
    return torch.autograd._get_sequence_nr() if in_function() else None


class _Run(NamedTuple):
    """Calls in a row that took one route, in the numbers that autograd gives its nodes."""

    first: int
    last: int
    detour: bool
    mixed: bool = False  # a checkpoint's later call was forced off the route of its first


class Routes:
    """Which of a module's recent calls took a detour, as a patched module does when it runs eagerly."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=64)
        self._thread: weakref.ref[threading.Thread] | None = None
        self._region: object = None

    def begin(self) -> None:
        """Starts the record, and notes that all calls so far took the detour."""
        self._runs.clear()
        self._runs.append(_Run(0, torch.autograd._get_sequence_nr(), True))
        self._thread, self._region = weakref.ref(threading.current_thread()), _region()

    def repeats_a_direct_call(self) -> bool:
        """Whether this recomputes a call that took no detour. What would force one now was not there at first."""
        run = self._recall() if in_backward() else None
        return run is not None and not (run.detour or run.mixed)

    def takes_detour(self, forced: bool) -> bool:
        """Returns whether the present call takes the detour, which it may be `forced` to.

        Every call in a checkpoint must ask.
        """
        if in_backward():
            run = self._recall()
            return forced or (run is not None and run.detour)
        if self._thread is None or self._thread() is not threading.current_thread():
            if not may_be_checkpointed():
                return forced
            self._runs.clear()  # each thread has its own numbers
            self._thread = weakref.ref(threading.current_thread())
        now, region, latest = torch.autograd._get_sequence_nr(), _region(), self._runs[-1] if self._runs else None
        if latest and region is not None and region == self._region:
            if forced and not latest.detour:
                self._runs[-1] = latest._replace(mixed=True)
            return forced or latest.detour  # the recomputation could not tell this call from the region's first
        self._region = region
        if latest and latest.detour == forced and not latest.mixed:
            self._runs[-1] = _Run(latest.first, now, forced)
        else:
            self._runs.append(_Run(now, now, forced))
        return forced

    def _recall(self) -> _Run | None:
        node, runs = torch._C._current_autograd_node(), list(self._runs)  # type: ignore[attr-defined]
        latest = runs[-1] if runs else None
        if node is None:
            return latest
        if saves_through_hooks():  # the node is one of the region's last
            return next((run for run in reversed(runs) if run.first <= node._sequence_nr()), None)
        # A reentrant checkpoint's node is made before its region runs.
        return next((run for run in runs if run.last > node._sequence_nr()), latest)
