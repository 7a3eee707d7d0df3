"""Works out distances between queries and keys in fp32, as ALiBi needs them. That saves two instructions a score."""

import torch

from attnfuse.ir.expr import KEY, QUERY, Expr, const, make, transform

LIMIT = 1 << 20  # of lengths and constants
_TERMS = 8  # so that no sum of them is beyond fp32's whole numbers, even past the end of a tile
_WIDE = torch.float32


def _terms(x: Expr) -> int:
    """Returns how many lengths, positions and constants `x` adds up at most, or over `_TERMS` if it does anything
    else.
    """
    if x.dtype not in (torch.int32, torch.int64):
        return _TERMS + 1
    if x.op in ("add", "sub", "neg", "abs", "minimum", "maximum", "clamp_min", "clamp_max", "cast"):
        return sum(map(_terms, x.args))
    is_short = x.op == "count" or (x.op == "index" and x.value in (QUERY, KEY)) or (x.is_const and abs(x.value) < LIMIT)
    return 1 if is_short else _TERMS + 1


def _widened(x: Expr) -> Expr:
    if not {QUERY, KEY} <= x.axes:
        return const(x.value, _WIDE) if x.is_const else make("cast", (x,), _WIDE)
    args = tuple(map(_widened, x.args))
    if x.op == "cast":
        return args[0]
    return make("sub", (const(0, _WIDE), *args), _WIDE) if x.op == "neg" else make(x.op, args, _WIDE)  # never -0


def in_floats(expr: Expr) -> Expr:
    """Returns the expression with its distances computed in fp32. The values are the same for lengths under `LIMIT`."""

    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op == "cast" and node.dtype.is_floating_point and {QUERY, KEY} <= node.axes and _terms(*args) <= _TERMS:
            args = (_widened(*args),)
        return node if args == node.args else make(node.op, args, node.dtype, node.value)

    return transform(expr, visit)
