"""`packed_qkv`: `flash` on views of shared buffers, whose gradients are written into buffers of the same layout.

The operators make the views themselves, since a compiler is free to copy a view that it is handed. `places` holds,
for each of q, k and v: its buffer's position, its offset in there, its sizes and its strides. Every buffer must be
dense, and its views must hold each of its elements once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.rewriter import operators, results, training
from attnfuse.rewriter.flops import count_flops
from attnfuse.rewriter.operators import define

ops = torch.ops.attnfuse
_OPERANDS = "Tensor[] buffers, SymInt[] places, Tensor[] tensors, SymInt[] sizes, str spec"


def place(position: int, buffer: Tensor, view: Tensor) -> list[Any]:
    """A third of `places`."""
    return [position, view.storage_offset() - buffer.storage_offset(), *view.shape, *view.stride()]


def _thirds(places: Sequence[Any]) -> list[tuple[int, Any, Sequence[Any], Sequence[Any]]]:
    rank = len(places) // 6 - 1
    thirds = (places[at : at + 2 + 2 * rank] for at in range(0, len(places), 2 + 2 * rank))
    return [(third[0], third[1], third[2 : 2 + rank], third[2 + rank :]) for third in thirds]


def views(buffers: Sequence[Tensor], places: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = [
        buffers[at].as_strided(shape, strides, buffers[at].storage_offset() + offset)
        for at, offset, shape, strides in _thirds(places)
    ]
    return q, k, v


def _like(buffers: Sequence[Tensor], places: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors of the shapes of q, k and v, for the fakes."""
    q, k, v = (buffers[at].new_empty(shape) for at, _, shape, _ in _thirds(places))
    return q, k, v


def _shapes(buffers: Any, places: Sequence[Any], *rest: Any) -> tuple:
    return *(third[2] for third in _thirds(places)), *rest


def _empty_gradients(buffers: Sequence[Tensor]) -> list[Tensor]:
    return [buffer.new_empty_strided(buffer.shape, buffer.stride()) for buffer in buffers]


def _backward(buffers: list[Tensor], places: list[int], *rest: Any) -> list[Tensor]:
    grads = _empty_gradients(buffers)
    arguments: Any = *views(buffers, places), *rest, list(views(grads, places))
    return grads + training.backward(*arguments)[3:]


def _backward_fake(
    buffers: list[Tensor], places: Any, tensors: list[Tensor], sizes: Any, spec: str, wanted: list[int], *_: Any
) -> list[Tensor]:
    return _empty_gradients(buffers) + training.captured_gradients(tensors, wanted)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    buffers, ctx.places, tensors, ctx.sizes, ctx.spec, *summaries = inputs
    ctx.count = len(buffers)
    ctx.save_for_backward(*buffers, *tensors, results.to_save(ctx, output[0]), output[2], *summaries)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _formula(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple:
    *saved, out, stats, summary, by_keys, by_rows = ctx.saved_tensors
    buffers, tensors = saved[: ctx.count], saved[ctx.count :]
    wanted = [at for at, needed in enumerate(ctx.needs_input_grad[2]) if needed]
    operands = buffers, ctx.places, tensors, ctx.sizes, ctx.spec
    out = results.restored(ctx, out, lambda: ops.packed_qkv_train(*operands, summary, by_keys, by_rows)[0])
    grad = torch.zeros_like(out) if grad is None else grad
    grads = ops.packed_qkv_backward(*operands, wanted, grad, grad_lse, out, stats, by_keys, by_rows)
    captured = dict(zip(wanted, grads[ctx.count :], strict=True))
    for_tensors = [captured.get(at) for at in range(len(tensors))]
    return grads[: ctx.count], None, for_tensors, None if ctx.sizes else [], None, None, None, None


define(
    "packed_qkv",
    f"({_OPERANDS}, Tensor? summary) -> Tensor",
    lambda buffers, places, *rest: operators.forward("flash", *views(buffers, places), *rest),
    lambda buffers, places, *rest: operators.forward_fake(*_like(buffers, places), *rest),
)
define(
    "packed_qkv_train",
    f"({_OPERANDS}, {training.TRAIN}",
    lambda buffers, places, *rest: training.train("flash", *views(buffers, places), *rest),
    lambda buffers, places, *rest: training.train_fake(*_like(buffers, places), *rest),
)
define("packed_qkv_backward", f"({_OPERANDS}, {training.BACKWARD}", _backward, _backward_fake)
training.differentiable("packed_qkv_train", _formula, _save)
training.differentiable("packed_qkv_backward", training.no_second_derivative)
count_flops("packed_qkv", operands=_shapes)
count_flops("packed_qkv_train", operands=_shapes)
count_flops("packed_qkv_backward", backward=True, operands=_shapes)
