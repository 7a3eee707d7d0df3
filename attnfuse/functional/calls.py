"""Describes the checked arguments of a function as a `Call`, and runs that."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

from attnfuse import door
from attnfuse.ir.attention import SCALES
from attnfuse.ir.conventions import LATER, OUT, Captured, Conventions, call
from attnfuse.ir.expr import bits
from attnfuse.ir.fp8 import working
from attnfuse.runtime import eager
from attnfuse.runtime.dispatch import uses_kernels
from attnfuse.runtime.library import ops
from attnfuse.runtime.modes import constant, is_transformed


@constant
def _text(*args: Any) -> str:
    return call(*args).text


@constant
def _bits(value: float) -> int:
    return bits(value)


def _divided(scale: Tensor, cap: float) -> Tensor:
    return scale / cap if torch.compiler.is_compiling() else eager.step(lambda x: x / cap, scale)


def _described(
    tensors: Sequence[Tensor], conventions: Conventions, captured: Captured, sizes: list[int], packed: str, results: int
) -> tuple[tuple, list[Tensor], list[int]]:
    """Returns the arguments of `conventions.call`, and then the call's tensors and sizes."""
    q, (scale, left, right, cap, dropout, *rest) = tensors[0], conventions
    compiling, rope = torch.compiler.is_compiling(), 0 if captured.q_rope is None else captured.q_rope.shape[-1]
    widths = rope, 0 if captured.table is None else tensors[1].shape[1]
    if captured.scale is not None:
        captured = captured._replace(scale=_divided(captured.scale, cap)) if cap else captured
        scale = 0.0
    elif scale is None:
        scale = (guard_scalar(q.shape[-1] + rope) if compiling else q.shape[-1] + rope) ** -0.5
    floats, values = [scale / cap if cap and captured.scale is None else scale, cap, dropout], []
    for at, name in enumerate(("scale", "softcap", "dropout")):
        if (0 if name == "dropout" else SCALES[0]) < (x := floats[at]) < SCALES[1]:
            floats[at] = LATER
            if compiling and not has_static_value(x):  # a graph takes a float only as a tensor
                one = q.new_ones((), dtype=torch.float64)  # torch 2.11 cannot take a quotient of two
                made = one * scale / cap if name == "scale" and cap else one * x
                captured = captured._replace(**{name: made.to(torch.promote_types(working(q.dtype), torch.float32))})
            else:
                values.append(_bits(x))
    sides = [-1 if side < 0 else 1 if side > 0 else 0 for side in (left, right)]
    fixed = floats[0], *sides, *floats[1:], *rest
    if compiling:
        fixed, widths = tuple([guard_scalar(x) for x in fixed]), tuple(map(guard_scalar, widths))  # type: ignore[assignment]
    held = tuple([None if x is None else (x.dtype, x.ndim) for x in captured])
    window = [side for side, kind in zip((left, right), sides, strict=True) if kind > 0]
    # With no key at all no kernel runs, which could give the sinks as the log-sum-exp.
    only_sinks = captured.sinks is not None and guard_or_false(tensors[-1].numel() == 0)
    form = fixed, held, working(q.dtype), widths, packed, results, uses_kernels(q) and not only_sinks
    return form, [*tensors, *[x for x in captured if x is not None]], [*sizes, *window, *values]


def detached(x: Any) -> Any:
    tracked = x is not None and (x.requires_grad or (not torch.compiler.is_compiling() and is_transformed()))
    return eager.step(Tensor.detach, x) if tracked else x


def attend(
    tensors: Sequence[Tensor],
    conventions: Conventions,
    captured: Captured,
    sizes: list[int],
    results: int,
    packed: str = "",
) -> Sequence[Tensor]:
    """Runs the attention, and returns the first `results` of the output, the log-sum-exp and the signed weights.

    `tensors` are q, k and v, or the buffers that they are `packed` in. `sizes` are the call's sizes without the window,
    which is added here.
    """
    if captured.slopes is not None:
        captured = captured._replace(slopes=detached(captured.slopes))
    form, given, sizes = _described(tensors, conventions, captured, sizes, packed, results)
    if torch.compiler.is_compiling():
        return door.in_graph(_text(*form), given, sizes)
    return door.attend(call(*form), given, sizes)


def gradients(
    tensors: Sequence[Tensor], conventions: Conventions, captured: Captured, sizes: list[int]
) -> list[Tensor]:
    """Returns dq, dk and dv. `tensors` are q, k, v, the output's gradient, the output and the log-sum-exp."""
    q, k, v, grad, out = [x if x.stride(-1) == 1 else x.contiguous() for x in tensors[:5]]
    form, given, sizes = _described([q, k, v], conventions, captured, sizes, "", OUT)
    return ops.backward.default(given, sizes, _text(*form), [], out, tensors[5], grad, None)
