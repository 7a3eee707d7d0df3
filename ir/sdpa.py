"""Expresses a description as one call of PyTorch's SDPA, where that gives the same values."""

import math
from dataclasses import dataclass

import torch

from attnfuse.ir.attention import ABSORBING, Attention
from attnfuse.ir.build import apply, cast, where
from attnfuse.ir.evaluate import visible
from attnfuse.ir.expr import QUERY, TRUE, Expr, const, index


@dataclass(frozen=True)
class Call:
    scale: Expr  # a positive constant goes to SDPA; anything else multiplies q
    bias: Expr | None = None  # additive: for a wholly false row of a boolean mask, cuDNN does not give zeros
    causal: bool = False
    empty_rows: str = "zero"  # what replaces the zeros of a row whose bias is all -inf: "nan" or "mean"

    @property
    def scales_q(self) -> bool:
        return not (self.scale.is_const and self.scale.value > 0)


def _affine(expr: Expr, dtype: torch.dtype) -> tuple[Expr, Expr] | None:
    """(a, b) with expr = a * score + b, where a is one number and b has the type `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    if expr.op == "score":
        return const(1, wide), const(0, dtype)
    spine = [at for at, arg in enumerate(expr.args) if arg.has("score")]
    inner = _affine(expr.args[spine[0]], dtype) if len(spine) == 1 and expr.dtype.is_floating_point else None
    if inner is None or expr.op == "cast":
        return inner
    (scale, bias), other = inner, expr.args[0 if len(expr.args) == 1 else -2 if expr.args[-1].has("score") else -1]
    if expr.op == "add" or (expr.op == "sub" and spine == [0]):
        exact = other.is_const or torch.promote_types(other.dtype, dtype) == dtype
        term = cast(other, dtype) if expr.op == "add" else apply("neg", dtype, cast(other, dtype))
        return (scale, apply("add", dtype, bias, term)) if exact else None
    if (expr.op == "mul" or (expr.op == "div" and spine == [0])) and not other.axes:
        if bias is not const(0, dtype):
            bias = apply(expr.op, dtype, bias, other)
        return apply(expr.op, wide, scale, cast(other, wide)), bias
    if expr.op == "where" and other.is_const and (fill := const(other.value, dtype)).value <= ABSORBING:
        same = math.isinf(fill.value) == math.isinf(other.value)
        return (scale, where(expr.args[0], *((bias, fill) if spine == [1] else (fill, bias)))) if same else None
    return None


def fills(attention: Attention) -> bool:
    """Whether the source replaces some scores, NaN among them. SDPA only adds to them, unless it is causal."""
    return any(node.has("score") for node in attention.logits.find("where"))


def express(attention: Attention, dtype: torch.dtype, honours_fills: bool) -> Call | None:
    """`honours_fills` says that SDPA treats a finite fill as the source does. On a GPU, finfo.min overflows in it."""
    if attention.sink is not None:
        return None
    mask, zero = attention.mask, const(0, dtype)
    if honours_fills and attention.dead in ("mean", "redo") and (found := _affine(attention.logits, dtype)):
        finite = attention.zero_if_empty or attention.dead == "mean"
        if attention.dead == "redo" or dtype != torch.float16:  # fp16 holds no fill that absorbs a score in fp32
            return Call(found[0], None if found[1] is zero else found[1], empty_rows="zero" if finite else "nan")
    found = None if attention.dead == "redo" else _affine(attention.shown, dtype)
    if found is None:
        return None
    scale, bias = found
    if bias is zero and mask.parts == (index(QUERY),) and mask.lower is None:
        return Call(scale, causal=True)
    if bias is zero and visible(mask) is TRUE:
        return Call(scale)
    bias = where(visible(mask), bias, const(-math.inf, dtype))
    return Call(scale, bias, empty_rows="zero" if attention.dead == "none" else attention.dead)
