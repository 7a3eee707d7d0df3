"""Expresses a description as softmax(scale * q . k + bias) @ v, which is all that `tm_tensor.attention` computes.

That is more than `ir/sdpa.py` allows, since here q is scaled row by row, and no kernel has to be fast.
"""

import math
from dataclasses import dataclass

import torch

from attnfuse.ir.attention import ABSORBING, HIDDEN, Attention
from attnfuse.ir.build import apply, cast, rebuild, where
from attnfuse.ir.evaluate import visible
from attnfuse.ir.expr import FALSE, KEY, QUERY, TRUE, Expr, const, index, transform


class Inexpressible(Exception):
    """The operator cannot express this attention. The message says why, in words for the user."""


@dataclass(frozen=True)
class Affine:
    scale: Expr  # the same for all keys of a row
    bias: Expr | None  # the logits at a score of 0
    causal: bool
    absorbs: float  # the source loses a score that it adds to a number of this size
    lowest: float  # no score is within reach of a bias this low
    filled: Expr  # where the source replaces the score
    shallow: bool = False  # by a constant above `lowest`


def express(attention: Attention) -> Affine:
    if attention.sink is not None:
        raise Inexpressible("its softmax has a sink")
    if attention.muted is not None:
        raise Inexpressible("it sets the weights of hidden keys to 0 after a softmax in which they may count")
    if attention.dropout:
        raise Inexpressible("it has dropout; call eval() to export without it")
    whole = attention.repair == "redo"  # then hidden keys may count, at the source's own logits
    logits = attention.logits if whole else attention.shown
    sums = (node.dtype for node in logits.walk() if node.op in ("add", "sub") and node.has("score"))
    # From here on, the numbers of the coarsest type lie 32 or more apart.
    absorbs = 32 / max((torch.finfo(dtype).eps for dtype in sums), default=torch.finfo(logits.dtype).eps)
    scale, fill = _slope(logits, absorbs)
    if fill > (-absorbs if attention.empty_rows == "redo" else max(-absorbs, HIDDEN)):
        raise Inexpressible(f"it replaces scores by {fill:g}, which is too mild to be added in their place")
    bias = transform(logits, lambda node, args: const(0, node.dtype) if node.op == "score" else _at_zero(node, args))
    mask, filled = attention.mask, _filled(attention.logits)
    lowest = max(ABSORBING, *(torch.finfo(x.dtype).min for x in logits.find("score")))
    if not whole and bias.is_const and mask.lower is None and mask.parts == (index(QUERY),):
        return Affine(scale, None, True, absorbs, lowest, filled)
    bias = bias if whole else where(visible(mask), bias, const(-math.inf, bias.dtype))
    is_idle = bias.is_const and abs(bias.value) < absorbs
    return Affine(scale, None if is_idle else bias, False, absorbs, lowest, filled, fill > lowest)


def _filled(expr: Expr) -> Expr:
    if not expr.has("score"):
        return TRUE
    if expr.op == "where":
        return where(expr.args[0], *map(_filled, expr.args[1:]))
    return next((_filled(arg) for arg in expr.args if arg.has("score")), FALSE)


def _at_zero(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """Drops the factors of a score of 0, which would give the bias axes along which it does not vary."""
    scaled = (new for old, new in zip(node.args, args, strict=True) if old.has("score"))
    if node.op in ("mul", "div") and any(new.is_const and new.value == 0 for new in scaled):
        return const(0, node.dtype)
    return rebuild(node, args)


def _slope(expr: Expr, absorbs: float) -> tuple[Expr, float]:
    """The factor of the score in `expr`, and the mildest constant that takes the place of a score."""
    if expr.op == "score":
        return const(1, expr.dtype), -math.inf
    spine = [at for at, arg in enumerate(expr.args) if arg.has("score")]
    if len(spine) > 1 or not expr.dtype.is_floating_point:
        raise Inexpressible("its score program is not a scale and a bias")
    (at,) = spine
    scale, fill = _slope(expr.args[at], absorbs)
    other = next((arg for arg in reversed(expr.args) if not arg.has("score")), expr)
    if expr.op in ("cast", "add") or (expr.op == "sub" and at == 0):
        return scale, fill
    if expr.op == "where":
        if not other.is_const or math.isnan(other.value):
            raise Inexpressible("it replaces some scores by other values")
        return scale, max(fill, other.value)
    if expr.op in ("maximum", "clamp_min") and other.is_const and other.value <= -absorbs:
        return scale, max(fill, other.value)
    if expr.op in ("neg", "sub"):
        return apply("neg", scale.dtype, scale), _scaled(fill, -1)
    if expr.op == "mul" or (expr.op == "div" and at == 0):
        if KEY in other.axes:
            raise Inexpressible("its scale varies from key to key")
        factor = 0 if not other.is_const else other.value if expr.op == "mul" or not other.value else 1 / other.value
        return apply(expr.op, scale.dtype, scale, cast(other, scale.dtype)), _scaled(fill, factor)
    step = "a soft cap" if expr.op == "tanh" else f"`{expr.op}`"
    raise Inexpressible(f"its scores pass through {step}, and the operator only scales them and adds a bias")


def _scaled(fill: float, factor: float) -> float:
    """Returns what a fill becomes when the scores are multiplied by `factor`, which is 0 if it is not known."""
    if factor > 0 or fill == -math.inf:  # what an infinite one turns into needs no score either
        return fill * (factor if factor > 0 else 1)
    raise Inexpressible("it scales its scores, after filling some, by what may not be positive")
