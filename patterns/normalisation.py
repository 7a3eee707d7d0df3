"""Recognises a softmax in the lifted weights, whether it was called or written out."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnfuse.ir.attention import HIDDEN, split_scale
from attnfuse.ir.build import apply, cast, negate, rebuild, where
from attnfuse.ir.expr import Expr, const, make
from attnfuse.patterns.masks import can_sink, finite_fills, is_biased, reach
from attnfuse.patterns.nodes import Stop


class Softmax(NamedTuple):
    logits: Expr
    sink: Expr | None = None
    zero_if_empty: bool = False
    dropout: Expr | None = None
    floor: float = -math.inf  # logits this low give a weight of exactly 0, even in a row with none higher
    muted: Expr | None = None  # the keys under a finite fill, if their weights are set to 0 afterwards
    factor: Expr | None = None  # of the weights, such as a mask of heads. It is the same for all keys of a row
    scrubs: bool = False  # whether weights that are NaN become 0. In a softmax, all of a row's are if one is


def bare(expr: Expr) -> Expr:
    while expr.op == "cast" and expr.dtype.is_floating_point and expr.args[0].dtype.is_floating_point:
        expr = expr.args[0]
    return expr


def underflow(dtype: torch.dtype) -> float:
    """The logit at which an `exp` gives 0."""
    return math.log(torch.finfo(dtype).tiny * torch.finfo(dtype).eps) - math.log(2)


def _less(expr: Expr, reduction: str) -> tuple[Expr, Expr] | None:
    """Returns (x, m) if `expr` is x - m, where m is that `reduction`, and otherwise None."""
    expr = bare(expr)
    found = expr.op == "sub" and bare(expr.args[1]).op == reduction
    return (expr.args[0], bare(expr.args[1])) if found else None


def _unshifted(logits: Expr, sink: Expr | None = None) -> tuple[Expr, Expr | None] | None:
    """Returns the logits and the sink as they were before their own maximum was subtracted, or None if it was not."""
    found = _less(logits, "rowmax")
    if found is None or bare(found[1].args[0]) is not bare(found[0]):
        return None
    if sink is None:
        return found[0], None
    other = _less(sink, "rowmax")
    return (found[0], other[0]) if other is not None and other[1] is found[1] else None


def _unshifted_before_a_scale(exponent: Expr) -> tuple[Expr, None] | None:
    """Undoes a shift by the maximum that comes before a scale, as in exp2(x - max(x))."""
    inner, scale = split_scale(exponent)
    if not (scale.is_const and scale.value <= 1 and (found := _unshifted(inner))):  # more could overflow a fill
        return None
    return apply("mul", exponent.dtype, cast(found[0], exponent.dtype), cast(scale, exponent.dtype)), None


def _shifted_earlier(expr: Expr) -> Expr | None:
    """Returns the logits without a maximum that was subtracted before the scores were scaled, biased or masked, or
    None.
    """
    if (found := _unshifted(expr)) is not None:
        return None if can_sink(found[0]) else cast(found[0], expr.dtype)
    spine = [at for at, arg in enumerate(expr.args) if arg.has("product")]
    if len(spine) != 1 or not expr.dtype.is_floating_point:
        return None
    (at,), last = spine, expr.args[-2 if spine[0] == len(expr.args) - 1 and spine[0] else -1]
    scales = (expr.op == "mul" or (expr.op == "div" and at == 0)) and not last.axes
    hides = expr.op == "where" and at > 0 and last.is_const and last.value <= min(HIDDEN, -reach(expr.args[at]))
    if not (expr.op in ("cast", "add", "sub") or scales or hides) or (inner := _shifted_earlier(expr.args[at])) is None:
        return None
    if not (hides or expr.op in ("cast", "add")) and any(node.has("product") for node in inner.find("where")):
        return None  # it could bring the fill, which was not shifted, back into play
    return rebuild(expr, (*expr.args[:at], inner, *expr.args[at + 1 :]))


def _quotient(expr: Expr) -> tuple[Expr, Expr] | None:
    if expr.op == "div":
        return bare(expr.args[0]), bare(expr.args[1])
    for a, b in (expr.args, expr.args[::-1]) if expr.op == "mul" else ():
        if (b := bare(b)).op == "div" and b.args[0].is_const and b.args[0].value == 1:
            return bare(a), bare(b.args[1])
    return None


def _zeroed(weights: Expr) -> Softmax | None:
    """Recognises a softmax that is then set to 0 in rows with no visible key, or at the keys that its own mask hid."""
    test, a, b = weights.args
    test, zero, softmax = (test, a, bare(b)) if a.is_const else (negate(test), b, bare(a))
    if not (zero.is_const and zero.value == 0 and softmax.op == "softmax" and len(softmax.args) == 1):
        return None
    logits = bare(softmax.args[0])
    lowest = const(-math.inf, logits.dtype)
    if test is negate(make("rowany", (negate(apply("eq", torch.bool, logits, lowest)),), torch.bool)):
        return Softmax(logits, zero_if_empty=True)
    if logits.op == "where":
        hidden, a, b = logits.args
        hidden, fill, rest = (hidden, a, b) if a.is_const else (negate(hidden), b, a)
        if hidden is test and fill.is_const and fill.value <= HIDDEN and not can_sink(rest):
            if fill.value > -reach(rest):  # large scores may leave the hidden keys a share of the sum
                return None if hidden.has("product") else Softmax(logits, zero_if_empty=True, muted=hidden)
            return Softmax(where(hidden, lowest, rest), zero_if_empty=True)
    return None


def _multiplied_by_its_mask(weights: Expr) -> Softmax | None:
    """Recognises a softmax times its mask.

    That sets hidden keys to 0, but under a fill of -inf an empty row stays NaN.
    """
    for softmax, mask in (weights.args, weights.args[::-1]):
        if mask.op == "where" and {arg.value if arg.is_const else None for arg in mask.args[1:]} == {0, 1}:
            test, *factors = mask.args
            zeroed = _zeroed(where(test, *(softmax if factor.value else factor for factor in factors)))
            if zeroed is not None and not test.has("rowany"):
                fills = [arg.value for arg in bare(bare(softmax).args[0]).args[1:] if arg.is_const]
                return zeroed._replace(zero_if_empty=-math.inf not in fills)
    return None


def _with_a_sink(numerator: Expr, total: Expr) -> Softmax | None:
    """Recognises exp(x - m) / (sum(exp(x - m)) + exp(sink - m)), where m is the largest of x and the sink."""
    shifted = bare(numerator.args[0])
    if total.op != "add" or shifted.op != "sub" or (top := bare(shifted.args[1])).op not in ("maximum", "clamp_min"):
        return None
    keys, extra = sorted(map(bare, total.args), key=lambda term: term.op != "rowsum")
    best, sink = sorted(map(bare, top.args), key=lambda term: term.op != "rowmax")
    if keys.op != "rowsum" or bare(keys.args[0]) is not numerator or extra.op != "exp":
        return None
    if best.op != "rowmax" or bare(best.args[0]) is not bare(shifted.args[0]):
        return None
    exponent = bare(extra.args[0])
    wanted = ("neg", [top]) if exponent.op == "neg" and sink.is_const and sink.value == 0 else ("sub", [sink, top])
    return Softmax(shifted.args[0], sink) if (exponent.op, list(map(bare, exponent.args))) == wanted else None


def recognise(result: Expr, by_rows: Callable[[Expr], bool]) -> Softmax:
    """Returns the softmax whose product with the values is `result`. `by_rows` says if all keys share an expression."""
    result = bare(result)
    late = _quotient(result)
    product = late[0] if late else result
    if product.op != "attend":
        raise Stop("the product with the values is scaled or added to in the same step")
    return _weights(bare(product.args[0]), late, by_rows)


def _without_nan(weights: Expr) -> Expr | None:
    """Returns x if `weights` is x with 0 in the place of NaN, and otherwise None."""
    if weights.op != "where":
        return None
    test, a, b = weights.args
    test, kept, zero = (negate(test), b, a) if a.is_const else (test, a, b)
    tested = test.op == "eq" and bare(test.args[0]) is bare(test.args[1]) is bare(kept)
    return bare(kept) if tested and zero.is_const and zero.value == 0 else None


def _weights(weights: Expr, late: tuple[Expr, Expr] | None, by_rows: Callable[[Expr], bool]) -> Softmax:
    if weights.op == "dropout" and not (found := _weights(bare(weights.args[0]), late, by_rows)).dropout:
        return found._replace(dropout=weights)
    if not late and (inner := _without_nan(weights)):
        if (found := _weights(inner, late, by_rows)).factor or found.floor > -math.inf:
            raise Stop("its NaN is set to 0 after a factor or an unshifted `exp`, so not by whole rows")
        return found._replace(zero_if_empty=True, scrubs=True)
    try:
        return _normalised(weights, late)
    except Stop:
        for inner, factor in (weights.args, weights.args[::-1]) if weights.op == "mul" and not late else ():
            if by_rows(factor) and not factor.has("product"):
                found = _weights(bare(inner), late, by_rows)
                factor = cast(factor, weights.dtype)
                return found._replace(
                    factor=apply("mul", factor.dtype, cast(found.factor, factor.dtype), factor)
                    if found.factor
                    else factor
                )
        raise


def _normalised(weights: Expr, late: tuple[Expr, Expr] | None) -> Softmax:
    if weights.op == "softmax" and not late:
        logits, sink = weights.args[0], weights.args[1] if len(weights.args) > 1 else None
        shifted = None if weights.value else _unshifted(logits, sink)
        if shifted is None and sink is None and not weights.value and logits.has("rowmax"):
            logits = _shifted_earlier(logits) or logits
        return Softmax(*(shifted or (logits, sink)), zero_if_empty=weights.value)
    if weights.op == "where" and not late and (zeroed := _zeroed(weights)):
        return zeroed
    if weights.op == "mul" and not late and (zeroed := _multiplied_by_its_mask(weights)):
        return zeroed
    if weights.op == "exp" and not late:
        found = _less(weights.args[0], "rowlse")
        if found is not None and bare(found[1].args[0]) is bare(found[0]):
            if finite_fills(found[0]) or is_biased(found[0]):
                raise Stop("a finite fill or a bias could round the count of keys out of its log-sum-exp")
            return Softmax(found[0])
    numerator, total = (weights, late[1]) if late else _quotient(weights) or (weights, weights)
    if numerator.op == "exp" and total.op == "rowsum" and bare(total.args[0]) is numerator:
        shifted = _unshifted(numerator.args[0]) or _unshifted_before_a_scale(numerator.args[0])
        return Softmax(shifted[0]) if shifted else Softmax(numerator.args[0], floor=underflow(numerator.dtype))
    if numerator.op == "exp" and (sunk := _with_a_sink(numerator, total)):
        return sunk
    raise Stop("the weights are changed between the softmax and the product with the values")
