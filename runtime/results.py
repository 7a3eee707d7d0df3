"""Lets a caller write to the result of a kernel whose backward reads it. If one does, the forward runs once more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.runtime.checkpoints import saves_through_hooks


def to_save(ctx: Any, out: Tensor) -> Tensor | None:
    """What to save for the backward in place of `out`. Only hooks, such as a checkpoint's, need to see it."""
    ctx.watched, ctx.version = out.detach(), out._version
    if type(out) is not Tensor or not saves_through_hooks():  # in a trace the compiler decides what is kept
        return None
    with torch._C._DisableTorchDispatch():
        ctx.watched.data = out.new_empty(0)  # it goes on counting the writes, and holds no memory
    return out.data  # on which autograd counts none


def restored(ctx: Any, saved: Tensor | None, again: Callable[[], Tensor]) -> Tensor:
    watched = ctx.watched
    if not (torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()):  # type: ignore[attr-defined]
        ctx.watched = None  # as autograd frees what is saved
    if watched._version == ctx.version:
        return watched if saved is None else saved
    with torch.no_grad():
        return again()
