"""Lets a caller write to the result of a kernel whose backward reads it. If one does, the forward runs once more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.runtime.checkpoints import saves_through_hooks


def counter_of(x: Tensor) -> Tensor:
    """Returns a tensor that counts the writes to `x` in its version, and holds no memory."""
    counter = x.detach()
    with torch._C._DisableTorchDispatch():
        counter.data = x.new_empty(0)
    return counter


def to_save(ctx: Any, out: Tensor) -> Tensor | None:
    """What to save for the backward in place of `out`. Only hooks, such as a checkpoint's, need to see it."""
    hooked = type(out) is Tensor and saves_through_hooks()  # in a trace the compiler decides what is kept
    ctx.watched, ctx.version = counter_of(out) if hooked else out.detach(), out._version
    return out.data if hooked else None  # autograd counts no writes on that


def restored(ctx: Any, saved: Tensor | None, again: Callable[[], Tensor]) -> Tensor:
    watched = ctx.watched
    if not (torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()):  # type: ignore[attr-defined]
        ctx.watched = None  # as autograd frees what is saved
    if watched is not None and watched._version == ctx.version:  # None if a backward failed, and is tried again
        return watched if saved is None else saved
    with torch.no_grad():
        return again()
