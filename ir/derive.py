"""The derivative of an expression by one of its leaves, as another expression."""

from functools import lru_cache

import torch

from attnfuse.ir.attention import Attention
from attnfuse.ir.build import apply, cast, where
from attnfuse.ir.expr import Expr, const
from attnfuse.ir.ops import CLAMP_PASSES_TIES


@lru_cache(maxsize=1024)
def derivative(expr: Expr, leaf: Expr) -> Expr:
    """Returns d expr / d leaf, in fp32 or wider. At a tie it follows PyTorch."""
    wide = torch.promote_types(leaf.dtype, torch.float32)
    zero, one = const(0, wide), const(1, wide)

    def op(name: str, *args: Expr) -> Expr:
        if name in ("mul", "div") and (args[0] is zero or (name == "mul" and args[1] is zero)):
            return zero
        return apply(name, wide, *(cast(arg, wide) for arg in args))

    def below(a: Expr, b: Expr) -> Expr:
        return apply("lt", torch.bool, a, b)

    slopes = {leaf: one}
    for node in expr.walk():
        if node is leaf or node.op == "load" or not node.dtype.is_floating_point or slopes.keys().isdisjoint(node.args):
            continue
        (a, b, *_), (da, db, *rest) = (*node.args, zero), [slopes.get(arg, zero) for arg in (*node.args, zero)]
        match node.op:
            case "cast":
                slope = da
            case "add" | "sub":
                slope = op(node.op, da, db)
            case "neg":
                slope = op("neg", da)
            case "mul":
                slope = op("add", op("mul", da, b), op("mul", db, a))
            case "div":
                slope = op("div", op("sub", da, op("mul", db, node)), b)
            case "where":
                slope = where(a, db, rest[0])
            case "abs":
                sign = where(below(a, const(0, a.dtype)), const(-1, wide), cast(below(const(0, a.dtype), a), wide))
                slope = op("mul", da, sign)
            case "maximum" | "minimum" | "clamp_min" | "clamp_max":
                low, high = (a, b) if node.op in ("maximum", "clamp_min") else (b, a)
                tie = da if CLAMP_PASSES_TIES else db
                if not node.op.startswith("clamp"):
                    tie = op("mul", op("add", da, db), const(0.5, wide))
                slope = where(below(low, high), db, where(below(high, low), da, tie))
            case "exp":
                slope = op("mul", da, node)
            case "log":
                slope = op("div", da, a)
            case "sqrt":
                slope = op("div", op("mul", da, const(0.5, wide)), node)
            case "tanh":
                slope = op("mul", da, op("sub", one, op("mul", node, node)))
            case "sigmoid":
                slope = op("mul", da, op("mul", node, op("sub", one, node)))
            case _:
                raise NotImplementedError(f"no derivative of {node.op}")
        slopes[node] = slope
    return slopes.get(expr, zero)


def by_score(expr: Expr) -> Expr:
    return derivative(expr, *expr.find("score"))


def _only_fills(logits: Expr, shown: frozenset[Expr]) -> bool:
    """Returns whether every step that hides a key puts a constant in its logit's place."""
    if logits in shown or not logits.has("score"):
        return True
    if logits.op == "where":
        return all(_only_fills(arg, shown) for arg in logits.args[1:])
    is_scaled = logits.op == "cast" or (logits.op in ("mul", "div") and logits.args[1].is_const)
    return is_scaled and _only_fills(logits.args[0], shown)


@lru_cache(maxsize=256)
def hidden_slope(attention: Attention) -> Expr | None:
    """Returns d logit / d score in a row that sees no key and so gives the mean of v, or None unless that is one
    number.
    """
    if attention.repair != "mean":
        return None
    if (slope := by_score(attention.logits)).is_uniform:
        return slope
    return const(0, slope.dtype) if _only_fills(attention.logits, frozenset(attention.shown.walk())) else None
