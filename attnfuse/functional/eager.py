"""The gradient of an eager call, as one node of autograd's graph.

The operators' own formulas serve too, but their generic wrapper and a node for each view nearly double the host's time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import views

ops = torch.ops.attnfuse


def serves() -> bool:
    """It must not depend on a mode or a profiler, as those may be on for only one of a checkpoint's two runs."""
    return not torch._C._are_functorch_transforms_active()


class Trained(torch.autograd.Function):
    """`train` is an operator with its q, k and v. The `leaves` are the caller's, or the buffers that have `places`."""

    @staticmethod
    def forward(ctx: Any, train: Callable[..., Any], places: list[int], rest: tuple, *leaves: Tensor) -> tuple:
        with torch._C._AutoDispatchBelowAutograd():
            out, lse, stats = train(*rest, None, None, None)
        ctx.places, ctx.count, ctx.described = places, len(leaves), rest[1:]
        ctx.save_for_backward(*leaves, *rest[0], out, stats)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple:  # type: ignore[override]
        *saved, out, stats = ctx.saved_tensors
        leaves, grad = saved[: ctx.count], torch.zeros_like(out) if grad is None else grad
        rest: tuple = saved[ctx.count :], *ctx.described, [], grad, grad_lse, out, stats, None, None
        if ctx.places:
            return None, None, None, *ops.packed_qkv_backward.default(leaves, ctx.places, *rest)
        direct = not (torch.compiler.is_compiling() or views.is_traced(grad))
        (q,), (k, v) = views.arranged(leaves[:1], leaves[1:], False, direct)
        found = ops.backward.default(q, k, v, *rest)
        return None, None, None, *[views.restored(x, leaves[0].ndim, direct) for x in found]
