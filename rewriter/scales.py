"""Moves a learned scale of the scores onto q, as in cosine attention.

In a score program its gradient takes a pass over all the scores. On q, autograd gets it from q's own.
"""

from dataclasses import replace

import sympy
import torch

from attnfuse.ir.attention import split_scale
from attnfuse.ir.build import apply, cast
from attnfuse.ir.expr import KEY, Expr, const, make, transform
from attnfuse.patterns.match import Match, swap
from attnfuse.patterns.nodes import Hints, example, measure
from attnfuse.patterns.sides import Factor
from attnfuse.patterns.sites import is_product

_FEWEST = 1 << 22  # scores. With fewer, that pass costs no more than the operators that would replace it


def learned(match: Match, expr: Expr) -> list[Expr]:
    """The loads in `expr` that need a gradient."""
    loads = (load for load in expr.find("load") if load.value < len(match.tensors))
    return [load for load in loads if getattr(example(match.tensors[load.value]), "requires_grad", False)]


def _scaling(match: Match) -> tuple[Expr, Expr, Expr] | None:
    """The step that scales the score, its operand with the score, and the factor."""
    for step in (node for node in match.attention.logits.walk() if node.op in ("mul", "div")):
        for score, scale in (step.args, step.args[::-1])[: 1 + (step.op == "mul")]:
            by_rows = KEY not in scale.axes and not scale.has("score")
            if by_rows and split_scale(score)[0].op == "score" and learned(match, scale):
                scale = cast(scale, wide := torch.float32)
                return step, score, scale if step.op == "mul" else apply("div", wide, const(1, wide), scale)
    return None


def on_queries(match: Match, hints: Hints) -> Match:
    """Returns the site with its learned scale moved onto q, or as it was if it has no such scale.

    Rounding q once more is no worse than rounding the scores, so the source must do that. In fp16, q might overflow.
    """
    rounds = not (match.is_sdpa or match.is_flex) and match.dtype in (torch.bfloat16, torch.float32)
    rounds &= all(example(node).dtype == match.dtype for node in match.spine if is_product(node))
    plain = match.mla and not (match.mla.expanded or match.mla.absorbed) and len(match.terms) == 1
    if not (rounds and plain and measure(sympy.prod(match.shape), hints) >= _FEWEST and (found := _scaling(match))):
        return match
    step, score, scale = found
    if any(swap(expr, step, make("load", (), step.dtype, -1)).has("score") for expr in match.attention.expressions()):
        return match  # the score is also used unscaled
    attention = match.attention.map(lambda expr: swap(expr, step, cast(score, step.dtype)))
    kept = sorted({load.value for expr in attention.expressions() for load in expr.find("load")})

    def renumbered(node: Expr, args: tuple[Expr, ...]) -> Expr:
        return make(node.op, args, node.dtype, kept.index(node.value) if node.op == "load" else node.value)

    return replace(
        match,
        attention=attention.map(lambda expr: transform(expr, renumbered)),
        tensors=tuple(match.tensors[at] for at in kept),
        packed=None,
        paged=None,
        query_factor=Factor(scale, match.tensors, match.sizes),
    )
