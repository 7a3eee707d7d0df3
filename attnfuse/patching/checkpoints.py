"""Activation checkpointing runs a forward again in the backward, and needs it to run the way it did at first."""

import math

import torch


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saves_through_hooks() -> bool:
    """True in a non-reentrant checkpoint, and in its recomputation."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # type: ignore[attr-defined]


class Switch:
    """When a module went from eager to compiled, in the numbers that autograd gives its nodes."""

    def __init__(self) -> None:
        self.last_eager: float = 0
        self.first_compiled: float = 0

    def happen(self) -> None:
        self.last_eager, self.first_compiled = torch.autograd._get_sequence_nr(), math.inf

    def is_earlier(self) -> bool:
        """Whether the call at hand repeats one from before the switch. Every call must ask."""
        if not in_backward():
            if self.first_compiled == math.inf:
                self.first_compiled = torch.autograd._get_sequence_nr()
            return False
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        if node is None or self.first_compiled == math.inf:
            return self.first_compiled == math.inf
        # A reentrant checkpoint's node is made before its region runs. Otherwise it is one of the region's last.
        return bool(node._sequence_nr() < (self.first_compiled if saves_through_hooks() else self.last_eager))
