"""Finds the mask in a program of logits, and solves it for the keys that each row can see."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnfuse.ir.attention import ABSORBING, HIDDEN, SUNK, EmptyRows, Mask
from attnfuse.ir.build import apply, both, cast, either, negate, rebuild, terms, where
from attnfuse.ir.expr import FALSE, KEY, TRUE, Expr, const, index, rounded, transform
from attnfuse.patterns.integers import Integers

_LARGE = 1e3  # a constant this big can sink a row
_OVERFLOW = 1e19  # no score or bias is taken to be larger: its square would overflow fp32


class Hiding(NamedTuple):
    hidden: Expr  # where the expression is low enough to hide a key
    shown: Expr  # its value elsewhere
    plain: Expr  # its value where `clear` holds too
    clear: Expr
    fills: frozenset[float] | None  # the values that it takes where hidden; None if they vary


def _nothing(expr: Expr) -> Hiding:
    return Hiding(FALSE, expr, expr, TRUE, frozenset())


def _union(*fills: frozenset[float] | None) -> frozenset[float] | None:
    return None if None in fills else frozenset().union(*filter(None, fills))


def _raises_by(expr: Expr) -> float:
    """The most that the constants in a sum add to it."""
    if expr.op in ("add", "where", "cast") and expr.dtype.is_floating_point:
        rises = [_raises_by(arg) for arg in dict.fromkeys(expr.args) if arg.dtype.is_floating_point]
        return sum(rises) if expr.op == "add" else max(rises, default=0)
    return expr.value if expr.is_const and expr.value >= _LARGE else 0


def reach(expr: Expr) -> float:
    """Returns a bound on how far from 0 an expression can lie, short of overflow."""
    sizes: dict[Expr, float] = {}
    for node in expr.walk():
        a, b, *_ = (*(sizes[arg] for arg in node.args), 0.0, 0.0)
        match node.op:
            case "const":
                size = abs(node.value)
            case "tanh" | "sigmoid":
                size = 1.0
            case "cast" | "neg" | "abs":
                size = a
            case "add" | "sub":
                size = a + b
            case "mul":
                size = a * b
            case "div" if node.args[1].is_const and b:
                size = a / b
            case "where" | "maximum" | "minimum" | "clamp_min" | "clamp_max":
                size = max(sizes[arg] for arg in node.args)
            case _:
                size = 1.0 if node.dtype == torch.bool else _OVERFLOW
        sizes[node] = min(_OVERFLOW, torch.finfo(node.dtype).max if node.dtype.is_floating_point else math.inf, size)
    return sizes[expr]


def _hiding(expr: Expr, limit: float, is_mask: Callable[[Expr], bool], lenient: bool = True) -> Hiding:
    """Splits `expr` at the places where a constant, or data, takes it to `limit` or below, whatever the score.

    If `lenient`, adding a type's lowest number is enough. In fp16, only a score that all but overflows could lift
    that to the level of a row which is not sunk.
    """

    def inner(arg: Expr, limit: float = limit) -> Hiding:
        return _hiding(arg, limit, is_mask, lenient)

    def beside(other: Expr) -> float:
        """Returns the limit for a term that is added to `other`."""
        lowest = torch.finfo(expr.dtype).min if lenient and expr.dtype.is_floating_point else -math.inf
        return max(limit - reach(other), min(lowest, limit)) - _raises_by(other)

    def mapped(part: Hiding, *rest: Expr) -> Hiding:
        shown, plain = (rebuild(expr, (x, *rest)) for x in (part.shown, part.plain))
        fills = part.fills and frozenset(rebuild(expr, (const(f, expr.args[0].dtype), *rest)).value for f in part.fills)
        return Hiding(part.hidden, shown, plain, part.clear, fills)

    if expr.is_const:
        return Hiding(TRUE, expr, expr, TRUE, frozenset([expr.value])) if expr.value <= limit else _nothing(expr)
    op, args = expr.op, expr.args
    if op == "where":
        test, a, b = args[0], inner(args[1]), inner(args[2])
        shown, plain = (
            y if a.hidden is TRUE else x if b.hidden is TRUE else where(test, x, y)
            for x, y in ((a.shown, b.shown), (a.plain, b.plain))
        )
        return Hiding(
            where(test, a.hidden, b.hidden), shown, plain, where(test, a.clear, b.clear), _union(a.fills, b.fills)
        )
    if op == "sub" and not args[1].has("score"):  # a penalty: subtracting it adds its negative
        op, args = "add", (args[0], apply("neg", args[1].dtype, args[1]))
    if op == "add":
        if args[1].is_const and args[1].value > limit:
            part = inner(args[0], limit - args[1].value)
            return mapped(part, expr.args[1])
        a, b = (inner(one, beside(other)) for one, other in (args, args[::-1]))
        fills = _union(a.fills, b.fills)
        if fills is not None:
            # Beside a constant a fill stays a constant. Beside the score, only if it is too large to feel it.
            alone = [(fill, other.shown) for one, other in ((a, b), (b, a)) for fill in one.fills or ()]
            sums = [fill + (x.value if x.is_const else 0) for fill, x in alone]
            sums += [x + y for x in a.fills or () for y in b.fills or ()]
            felt = any(not x.is_const and fill > ABSORBING for fill, x in alone)
            fills = None if felt else frozenset(rounded(total, expr.dtype) for total in sums)
        shown, plain = apply("add", expr.dtype, a.shown, b.shown), apply("add", expr.dtype, a.plain, b.plain)
        return Hiding(either(a.hidden, b.hidden), shown, plain, both(a.clear, b.clear), fills)
    if op == "cast" and args[0].dtype.is_floating_point:
        return mapped(inner(args[0]))
    if op in ("mul", "div") and args[1].is_const and 0 < args[1].value < math.inf:
        return mapped(inner(args[0], limit / args[1].value if op == "mul" else limit * args[1].value), args[1])
    if op in ("maximum", "clamp_min") and args[1].is_const and args[1].value <= limit:
        return mapped(inner(args[0]), args[1])
    if not expr.has("score") and is_mask(expr):
        hidden = apply("le", torch.bool, expr, const(limit, torch.float32))
        zero = const(0, expr.dtype)
        return Hiding(hidden, expr, zero, apply("eq", torch.bool, expr, zero), None)
    return _nothing(expr)


def _is_pole(expr: Expr) -> bool:
    return expr.op == "log" or (expr.op == "div" and bool(expr.args[1].axes or expr.args[1].has("score", "product")))


def can_sink(expr: Expr) -> bool:
    """Whether data, a large constant or a pole can push the logits of visible keys far down."""
    if _is_pole(expr):
        return True
    if not expr.has("score", "product"):
        if expr.op == "where":
            return any(map(can_sink, expr.args[1:]))
        sizes = (abs(node.value) for node in expr.find("const") if node.dtype.is_floating_point)
        return expr.has("load") or max(sizes, default=0) >= _LARGE or any(map(_is_pole, expr.nodes))
    if expr.op in ("tanh", "sigmoid"):
        return False
    scaling = expr.op in ("mul", "div", "maximum", "clamp_min")
    operands = (arg for arg in expr.args if arg.dtype != torch.bool)
    return any(can_sink(arg) for arg in operands if arg.has("score", "product") or not scaling)


def finite_fills(logits: Expr) -> set[float]:
    return {x.value for x in logits.find("const") if -math.inf < x.value <= SUNK}


def is_biased(logits: Expr) -> bool:
    """Whether more than a fill can push logits far down: a tensor, or a large number that is subtracted."""

    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        return const(-1, node.dtype) if node.is_const and node.value <= SUNK else rebuild(node, args)

    loaded = any(x.dtype.is_floating_point and x.args for x in logits.find("load"))
    return loaded or can_sink(transform(logits, visit))


Interval = tuple[Expr | None, Expr | None]


def _pick(op: str, a: Expr | None, b: Expr | None) -> Expr | None:
    return a if b is None else b if a is None else apply(op, torch.int64, a, b)


def interval(test: Expr, integers: Integers) -> Interval | None:
    """Returns bounds on the key that say the same as `test` and do not depend on the key, or None if there are none."""
    if KEY not in test.axes:
        return None, where(test, const(1 << 62), const(-1))
    if test.op in ("and", "or"):
        a, b = (interval(arg, integers) for arg in test.args)
        if a is None or b is None:
            return None
        if test.op == "and":
            return _pick("maximum", a[0], b[0]), _pick("minimum", a[1], b[1])
        if a[0] is None and b[0] is None:
            return None, _pick("maximum", a[1], b[1])
        return (_pick("minimum", a[0], b[0]), None) if a[1] is None and b[1] is None else None
    if test.op == "eq" and all(map(integers.covers, test.args)):
        return interval(both(apply("le", torch.bool, *test.args), apply("le", torch.bool, *test.args[::-1])), integers)
    slack = integers.slack(test)
    keyed = [] if slack is None else [part for part in integers.parts(slack) if KEY in part.axes]
    if slack is None or len(keyed) != 1:
        return None
    part, symbol = keyed[0], integers.read(keyed[0])
    factor, rest = slack.coeff(symbol), slack.subs(symbol, 0)
    if factor not in (1, -1) or (factor * symbol + rest - slack).expand() != 0:
        return None
    bound = integers.write(-factor * rest)
    if part is index(KEY):
        return (bound, None) if factor == 1 else (None, bound)
    inner = cast(part.args[0], torch.int64)
    if part.op == "abs" and factor == -1:
        below = apply("le", torch.bool, apply("neg", torch.int64, bound), inner)
        return interval(both(below, apply("le", torch.bool, inner, bound)), integers)
    if part.op == "floordiv" and part.args[1].is_const and part.args[1].value > 0:  # blocks of keys
        if factor == 1:
            return interval(apply("le", torch.bool, apply("mul", torch.int64, bound, part.args[1]), inner), integers)
        end = apply("mul", torch.int64, apply("add", torch.int64, bound, const(1)), part.args[1])
        return interval(apply("lt", torch.bool, inner, end), integers)
    return None


def _tightest(bounds: list[Expr], op: str, integers: Integers) -> Expr | None:
    """Returns the minimum or maximum (`op`) of some bounds, leaving out those that another always beats."""
    sign = 1 if op == "minimum" else -1
    kept: list[Expr] = []
    for bound in bounds:
        value = integers.read(bound)
        if not any(integers.is_nonnegative(sign * (value - integers.read(other))) for other in kept):
            kept = [*(b for b in kept if not integers.is_nonnegative(sign * (integers.read(b) - value))), bound]
    result = None
    for bound in kept:
        result = _pick(op, result, bound)
    return result


def _solve(keep: Expr, clear: Expr, integers: Integers, last_key: Expr) -> Mask:
    lowers, uppers, rest = [const(0)], [last_key], []
    for test in terms(keep, "and") if keep is not TRUE else ():
        if (found := interval(test, integers)) is None:
            rest.append(test)
        else:
            lowers += terms(found[0], "maximum") if found[0] else []
            uppers += terms(found[1], "minimum") if found[1] else []
    # The kernels clamp to the keys anyway, so the first and last key serve only to rule out idle bounds.
    lowers = [b for b in lowers if not integers.is_nonnegative(-integers.read(b))]
    uppers = [b for b in uppers if not integers.is_nonnegative(integers.read(b) - integers.read(last_key))]
    lower, upper = _tightest(lowers, "maximum", integers), _tightest(uppers, "minimum", integers)
    if not rest and clear is TRUE:
        return Mask(lower, upper)
    return Mask(lower, upper, both(*rest), both(*rest, clear))


def _always_sees_a_key(mask: Mask, integers: Integers, last_key: Expr) -> bool:
    starts = [integers.read(const(0)), *([integers.read(mask.lower)] if mask.lower else [])]
    ends = [integers.read(last_key), *([integers.read(mask.upper)] if mask.upper else [])]
    return mask.keep is None and all(integers.is_nonnegative(end - start) for start in starts for end in ends)


def analyse(
    logits: Expr, integers: Integers, last_key: Expr, heads: int | None, zero_if_empty: bool, sink: bool
) -> tuple[Mask, Expr, Expr, EmptyRows, bool]:
    """Returns the mask, the `shown` and `plain` programs, what a row with no visible key gives, and whether it is
    `shallow`.

    An addend from memory is searched for hidden tiles unless it varies along `heads`: then it is a bias, and
    searching it would cost about as much as using it.
    """

    def is_mask(expr: Expr) -> bool:
        return any(KEY in load.axes for load in expr.find("load")) and heads not in expr.axes

    hiding = _hiding(logits, HIDDEN, is_mask)
    if not hiding.shown.has("score") or hiding.hidden.has("score"):
        hiding = _nothing(logits)
    keep = transform(negate(hiding.hidden), lambda node, args: integers.decide(rebuild(node, args)))
    mask = _solve(keep, hiding.clear, integers, last_key)
    empty_rows: EmptyRows
    if can_sink(hiding.shown):
        empty_rows = "redo"
    elif _always_sees_a_key(mask, integers, last_key):
        empty_rows = "none"
    elif hiding.fills == {-math.inf}:
        empty_rows = "zero" if zero_if_empty else "nan"
    else:
        empty_rows = "mean" if hiding.fills and len(hiding.fills) == 1 and not sink else "redo"
    deep = _hiding(logits, min(HIDDEN, -reach(hiding.shown)), is_mask, lenient=False).hidden
    return mask, hiding.shown, hiding.plain, empty_rows, empty_rows != "redo" and hiding.hidden not in (FALSE, deep)
