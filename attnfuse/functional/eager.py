"""The gradient of an eager call, as one node of autograd's graph.

The operators' own formulas serve too, but their generic wrapper and a node for each view nearly double the host's time.
"""

from functools import partial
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
    def forward(ctx: Any, train: partial, places: list[int], rest: tuple, *leaves: Tensor) -> tuple:
        with torch._C._AutoDispatchBelowAutograd():
            out, lse, stats = train(*rest, None, None, None)
        ctx.operator, ctx.places, ctx.count, ctx.described = train.func, places, len(leaves), rest[1:]
        ctx.save_for_backward(*leaves, *rest[0], out, stats)
        ctx.version = out._version
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple:  # type: ignore[override]
        *saved, out, stats = ctx.saved_tensors
        leaves, described = saved[: ctx.count], (saved[ctx.count :], *ctx.described)
        direct = not (torch.compiler.is_compiling() or (grad is not None and views.is_traced(grad)))
        if ctx.places:
            operands: tuple = leaves, ctx.places, *described
        else:
            (q,), (k, v) = views.arranged(leaves[:1], leaves[1:], False, direct)
            operands = q, k, v, *described
        if out._version > ctx.version:  # autograd refuses such a write, but not under hooks, as in a checkpoint
            with torch.no_grad():
                out = ctx.operator(*operands, None, None, None)[0]
        rest: tuple = [], torch.zeros_like(out) if grad is None else grad, grad_lse, out, stats, None, None
        if ctx.places:
            return None, None, None, *ops.packed_qkv_backward.default(*operands, *rest)
        found = ops.backward.default(*operands, *rest)
        return None, None, None, *[views.restored(x, leaves[0].ndim, direct) for x in found]
