"""Activation checkpointing runs a forward again in the backward, and needs it to run the way it did at first."""

import math
import threading
import weakref

import torch


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _hooks() -> tuple[object, object] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


def saves_through_hooks() -> bool:
    """True in a non-reentrant checkpoint, and in its recomputation."""
    return _hooks() is not None


def in_function() -> bool:
    """True in the forward of an autograd Function, such as a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _region() -> object:
    """Equal for two calls in the first run of one checkpoint, and None outside of any."""
    if (hooks := _hooks()) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return weakref.ref(hooks[0])
    return torch.autograd._get_sequence_nr() if in_function() else None


class Switch:
    """When a module went from eager to compiled, in the numbers that autograd gives its nodes."""

    def __init__(self) -> None:
        self.last_eager: float = 0
        self.first_compiled: float = 0
        self._thread: weakref.ref[threading.Thread] | None = None
        self._region: object = None

    def happen(self) -> None:
        self.last_eager, self.first_compiled = torch.autograd._get_sequence_nr(), math.inf
        self._thread, self._region = weakref.ref(threading.current_thread()), _region()

    def is_earlier(self) -> bool:
        """Whether the call at hand belongs to the time before the switch. Every call must ask."""
        if not in_backward():
            if self._thread and self._thread() is not threading.current_thread():
                if saves_through_hooks() or in_function():  # each thread has its own numbers
                    self.last_eager = self.first_compiled = 0
            elif self.first_compiled == math.inf:
                if self._region is not None and self._region == _region():
                    return True  # the recomputation could not tell this call from the first
                self.first_compiled = torch.autograd._get_sequence_nr()
            return False
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if node is None or self.first_compiled == math.inf:
            return self.first_compiled == math.inf
        # A reentrant checkpoint's node is made before its region runs. Otherwise it is one of the region's last.
        return bool(node._sequence_nr() < (self.first_compiled if saves_through_hooks() else self.last_eager))
