"""Expresses a description as one call of PyTorch's SDPA, where that gives the same values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from attnfuse.ir.attention import ABSORBING, Attention
from attnfuse.ir.build import apply, cast, where
from attnfuse.ir.evaluate import run, visible
from attnfuse.ir.expr import QUERY, TRUE, Expr, const, index

aten = torch.ops.aten
# SDPA's GPU kernels multiply by log2(e), which overflows finfo.min and leaves a huge remainder of other large fills.
# A power of two comes through exactly, so a row that holds nothing else gives the mean of v.
SAFE_FILL = -(2.0**100)
# From here down a dtype's numbers lie 32 or more apart, so the source's addition loses the score.
ABSORBS = {torch.bfloat16: -(2.0**12), torch.float32: -(2.0**28)}
# By an element's size. SDPA's backward rebuilds the weights from one log-sum-exp, whose rounding shows from here on.
# No fill that hides a key, and no addend that absorbs a score, is within the reach of such logits either.
LARGEST_LOGIT = {2: 1024.0, 4: 256.0, 8: 1024.0}


@dataclass(frozen=True)
class SdpaForm:
    scale: Expr  # a positive constant goes to SDPA; anything else multiplies q
    bias: Expr | None = None  # additive: for a wholly false row of a boolean mask, cuDNN does not give zeros
    causal: bool = False
    sinks_rows: bool = False  # the bias is data, and may fill a whole row with a number that absorbs the scores
    nan_rows: bool = False  # a row whose bias is all -inf must give NaN, where SDPA gives zeros

    @property
    def scales_q(self) -> bool:
        return not (self.scale.is_const and self.scale.value > 0)


def _affine(expr: Expr, dtype: torch.dtype) -> tuple[Expr, Expr] | None:
    """Returns (a, b) with expr = a * score + b, where a is one number and b has the type `dtype`, or None if there
    are none.
    """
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


def largest_score(q: Any, k: Any, call: Callable[..., Any] = run) -> Any:
    """Returns a bound on the size of q . k, or NaN. Every operation goes through `call`, as in `Evaluator`."""
    norms = (call(aten.linalg_vector_norm.default, call(aten.detach.default, x), 2, [-1]) for x in (q, k))
    return call(aten.mul.Tensor, *(call(aten.to.dtype, call(aten.amax.default, x), torch.float32) for x in norms))


def express(attention: Attention, dtype: torch.dtype) -> SdpaForm | None:
    if attention.sink is not None or (
        attention.empty_rows == "mean" and dtype == torch.float16
    ):  # too narrow to absorb
        return None
    if attention.muted is not None and attention.empty_rows == "redo":
        return None
    mask, zero = attention.mask, const(0, dtype)
    found = _affine(attention.logits if attention.empty_rows == "redo" else attention.shown, dtype)
    if found is None:
        return None
    scale, bias = found
    if attention.empty_rows == "redo":
        return SdpaForm(scale, None if bias is zero else bias, sinks_rows=True, nan_rows=not attention.zero_if_empty)
    if bias is zero and mask.parts == (index(QUERY),) and mask.lower is None:
        return SdpaForm(scale, causal=True)
    if bias is zero and visible(mask) is TRUE:
        return SdpaForm(scale)
    fill = const(SAFE_FILL if attention.empty_rows == "mean" else -math.inf, dtype)
    return SdpaForm(scale, where(visible(mask), bias, fill), nan_rows=attention.empty_rows == "nan")


@lru_cache(maxsize=1024)
def for_a_door(attention: Attention, dtype: torch.dtype) -> SdpaForm | None:
    """Returns the SDPA form for an eager entry point, or None. Its mask is in fp32 where `dtype` cannot hold it.

    A latent gets none, because SDPA would read it once for each head.
    """
    form = express(attention, dtype) or express(attention, torch.float32)
    return None if form is None or form.scales_q or attention.latent else form
