"""Operators that keep a graph right: around PyTorch's SDPA, and against later writes."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse.ir import text
from attnfuse.runtime import pytorch
from attnfuse.runtime.library import CALL, define, define_composite, differentiable, ops
from attnfuse.runtime.operators import forward_fake


def _mend_fake(*args: Any) -> Tensor:
    return forward_fake(*args)[0]


def _mend(
    tensors: list[Tensor], sizes: list[int], call: str, out: Tensor, unfit: Tensor | None, broken: Tensor | None
) -> Tensor:
    """Returns SDPA's result on a CPU, or the reference's if that is `broken` or a NaN behind a fill may have spread in
    it.

    In the `unfit` rows SDPA's gradient is wrong, so the reference's is taken. It costs nothing where theirs is zero.
    """
    if broken or (unfit is None and not out.sum(dtype=torch.float32).isfinite()):
        return pytorch.Route(text.loads(call), sizes)(tensors)[0].detach()
    return _mend_fake(tensors, sizes, call).copy_(out)


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    tensors, ctx.sizes, ctx.call, _, unfit, _ = inputs
    ctx.save_for_backward(*tensors, unfit)


def _mend_formula(ctx: Any, grad: Tensor) -> tuple:
    *tensors, unfit = ctx.saved_tensors
    wanted = [at for at, needed in enumerate(ctx.needs_input_grad[0][3:]) if needed]
    grads = ops.backward(tensors, ctx.sizes, ctx.call, wanted, None, None, torch.where(unfit, grad, 0.0), None)
    found = [*grads[:3], *map(dict(zip(wanted, grads[3:], strict=True)).get, range(len(tensors) - 3))]
    return found, None if ctx.sizes else [], None, torch.where(unfit, 0.0, grad), None, None


define("mend", f"({CALL}, Tensor out, Tensor? unfit, Tensor? broken) -> Tensor", _mend, _mend_fake)
differentiable("mend", _mend_formula, _save)


class _SteadyGradient(torch.autograd.Function):
    """Gives the incoming gradient the result's strides.

    On torch 2.11, cuDNN's backward gives garbage if those change.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.layout = out.shape, out.stride()
        ctx.set_materialize_grads(False)  # `AfterSdpa` passes none where SDPA's backward must not run
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:  # type: ignore[override]
        if grad is None:
            return None
        same = all(statically_known_true(a == b) for a, b in zip(grad.stride(), ctx.layout[1], strict=True))
        return grad if same else grad.new_empty_strided(*ctx.layout).copy_(grad)


define_composite("steady_gradient", "(Tensor(a) out) -> Tensor(a)", _SteadyGradient.apply)


def copy(x: Tensor) -> Tensor:
    """Copies a tensor, keeping any broadcast dimension broadcast."""
    if not any(spread := [statically_known_true(step == 0) for step in x.stride()]):
        return x.clone()
    return x[tuple(slice(1 if each else None) for each in spread)].clone().expand(x.shape)


# A compiler would drop a `clone`, or save its argument and clone that in the backward.
define("copy", "(Tensor x) -> Tensor", copy, copy)
differentiable("copy", lambda ctx, grad: grad)
define_composite(
    "copy_if_training", "(Tensor(a) x) -> Tensor(a)", lambda x: ops.copy(x) if torch.is_grad_enabled() else x
)
