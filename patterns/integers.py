"""Reasons about integer expressions with sympy, where reordering them is exact."""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from attnfuse.ir.build import apply, cast
from attnfuse.ir.expr import FALSE, TRUE, Expr, const
from attnfuse.patterns.axes import size_expr

_WIDE = (torch.int32, torch.int64)  # narrower integers wrap around


class Integers:
    """Treats expressions as polynomials in the indices, the sizes and whatever else they hold.

    `extent` gives the size of an axis.
    """

    def __init__(self, extent: Callable[[Any], sympy.Expr]) -> None:
        self._extent = extent
        self._symbols: dict[Expr, sympy.Symbol] = {}
        self._meanings: dict[sympy.Symbol, Expr] = {}

    @staticmethod
    def covers(expr: Expr) -> bool:
        return expr.dtype in _WIDE

    def read(self, expr: Expr) -> sympy.Expr:
        if expr.op in ("const", "size"):
            return sympy.sympify(expr.value)
        if expr.op in ("add", "sub", "mul", "neg", "cast") and all(map(self.covers, (expr, *expr.args))):
            a, *rest = map(self.read, expr.args)
            if rest:
                return a + rest[0] if expr.op == "add" else a - rest[0] if expr.op == "sub" else (a * rest[0]).expand()
            return -a if expr.op == "neg" else a
        if expr not in self._symbols:
            self._symbols[expr] = sympy.Symbol(f"attnfuse{len(self._symbols):04}", integer=True)
            self._meanings[self._symbols[expr]] = expr
        return self._symbols[expr]

    def write(self, value: sympy.Expr) -> Expr:
        own = sorted(value.free_symbols & self._meanings.keys(), key=str)
        if not own:
            return size_expr(value)
        factor, rest = value.coeff(own[0]), value.subs(own[0], 0)
        if (factor * own[0] + rest - value).expand() != 0:  # a higher power
            factor = ((value - rest) / own[0]).expand()
        term = cast(self._meanings[own[0]], torch.int64)
        if factor == -1:
            return apply("sub", torch.int64, self.write(rest), term)
        return apply("add", torch.int64, apply("mul", torch.int64, term, self.write(factor)), self.write(rest))

    def parts(self, value: sympy.Expr) -> list[Expr]:
        """The expressions that stand as symbols in `value`."""
        return [self._meanings[symbol] for symbol in sorted(value.free_symbols & self._meanings.keys(), key=str)]

    def is_nonnegative(self, value: sympy.Expr) -> bool:
        """Whether `value` >= 0 is certain, for all indices and sizes."""
        for part in self.parts(value):
            symbol = self._symbols[part]
            factor = value.coeff(symbol)
            if symbol in (value - factor * symbol).expand().free_symbols or self.parts(factor):
                return False
            if factor.is_nonnegative and part.op in ("index", "abs"):
                value = value.subs(symbol, 0)
            elif factor.is_nonpositive and part.op == "index":
                value = value.subs(symbol, self._extent(part.value) - 1)
            else:
                return False
        return bool(value.expand().is_nonnegative)

    def slack(self, test: Expr) -> sympy.Expr | None:
        """Returns the number that is >= 0 exactly when an inequality between integers holds, or None for any other
        test.
        """
        if test.op not in ("lt", "le") or not all(map(self.covers, test.args)):
            return None
        return self.read(test.args[1]) - self.read(test.args[0]) - int(test.op == "lt")

    def decide(self, test: Expr) -> Expr:
        """Returns a comparison's truth value if that is the same everywhere, and otherwise the comparison."""
        slack = self.slack(test)
        if slack is None:
            return test
        return TRUE if self.is_nonnegative(slack) else FALSE if self.is_nonnegative(-slack - 1) else test

    def bounded(self, at: Expr, size: sympy.Expr, wraps: bool) -> Expr:
        """Clamps an index to a dimension of `size`. If it `wraps`, a negative one counts from the end.

        The clamp only keeps a kernel from a stray read: the graph asserts the range (`rewriter/checks.py`).
        """
        if at.dtype not in _WIDE:
            raise ValueError(f"not an index: {at.dtype}")
        at = cast(at, torch.int64)
        value = self.read(at)
        if not self.is_nonnegative(value):
            wrapped = apply("add", torch.int64, at, size_expr(size))
            at = apply("where", torch.int64, apply("lt", torch.bool, at, const(0)), wrapped, at) if wraps else at
            at = apply("maximum", torch.int64, at, const(0))
        return at if self.is_nonnegative(size - 1 - value) else apply("minimum", torch.int64, at, size_expr(size - 1))

    def modulo(self, at: Expr, size: sympy.Expr) -> Expr:
        at = cast(at, torch.int64)
        inside = self.is_nonnegative(self.read(at)) and self.is_nonnegative(size - 1 - self.read(at))
        return at if inside else apply("mod", torch.int64, at, size_expr(size))
