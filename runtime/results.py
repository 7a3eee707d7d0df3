"""Lets a caller write to the result of a kernel whose backward reads it. If one does, the forward runs once more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def to_save(ctx: Any, out: Tensor) -> Tensor | None:
    """What to save for the backward in place of `out`."""
    ctx.watched, ctx.version = out.detach(), out._version
    if type(out) is not Tensor:  # in a trace, where the compiler decides what is kept
        return None
    with torch._C._DisableTorchDispatch():
        ctx.watched.data = out.new_empty(0)  # it goes on counting the writes, and holds no memory
    return out.data  # on which autograd counts none


def restored(ctx: Any, saved: Tensor | None, again: Callable[[], Tensor]) -> Tensor:
    if ctx.watched._version == ctx.version:
        return ctx.watched if saved is None else saved
    with torch.no_grad():
        return again()
