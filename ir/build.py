"""Builds expressions in a normal form, using only rewrites that keep every value.

Most of them exist to turn arithmetic on masks back into logic: `(1 - keep.float()) * -1e9` becomes
`where(keep, 0, -1e9)`, and comparing that with 0 gives `keep` again.
"""

from functools import reduce

import torch

from attnfuse.ir.expr import FALSE, TRUE, Expr, const, make
from attnfuse.ir.ops import OPS

_MAX_CHOICE_NODES = 64  # distributing over a choice of constants doubles it


def apply(op: str, dtype: torch.dtype, *args: Expr) -> Expr:
    """Builds the operation `op` of `OPS` on `args`, in normal form, with a result of type `dtype`."""
    if op == "where":
        return where(*args)
    if op in ("and", "or"):
        return _junction(op, *args)
    if op == "not":
        return negate(*args)
    if op == "cast" and args[0].dtype == dtype:
        return args[0]
    if all(arg.is_const for arg in args):
        try:
            return const(OPS[op].python(*(arg.value for arg in args)), dtype)
        except (ArithmeticError, ValueError):  # left for run time, where it gives inf or NaN
            return make(op, args, dtype)
    if op == "cast" and args[0].dtype == torch.bool:
        return where(args[0], const(1, dtype), const(0, dtype))
    if all(map(_is_choice, args)) and sum(len(arg.nodes) for arg in args) < _MAX_CHOICE_NODES:
        for at, arg in enumerate(args):
            if arg.op == "where":
                test, *branches = arg.args
                return where(test, *(apply(op, dtype, *args[:at], branch, *args[at + 1 :]) for branch in branches))
    if op == "cast" and dtype == torch.bool:
        return negate(apply("eq", dtype, args[0], const(0, args[0].dtype)))
    if op in ("add", "mul") and args[0].is_const:
        args = args[::-1]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1}.get(op)
    if neutral is not None and args[1].is_const and args[1].value == neutral:
        return cast(args[0], dtype)
    return make(op, args, dtype)


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """Builds `node` again with other operands, in normal form."""
    if args == node.args:
        return node
    return apply(node.op, node.dtype, *args) if node.op in OPS else make(node.op, args, node.dtype, node.value)


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    return apply("cast", dtype, x)


def where(test: Expr, a: Expr, b: Expr) -> Expr:
    if test.is_const:
        return a if test.value else b
    if a is b:
        return a
    if a.dtype == torch.bool:
        if a is TRUE or b is TRUE:
            return either(test, b) if a is TRUE else either(negate(test), a)
        return either(both(test, a), both(negate(test), b))
    return make("where", (test, a, b), a.dtype)


def both(*tests: Expr) -> Expr:
    return reduce(lambda a, b: _junction("and", a, b), tests, TRUE)


def either(*tests: Expr) -> Expr:
    return reduce(lambda a, b: _junction("or", a, b), tests, FALSE)


def negate(test: Expr) -> Expr:
    """Builds `not test`, pushed down to the comparisons."""
    if test.is_const:
        return const(not test.value, torch.bool)
    if test.op == "not":
        return test.args[0]
    if test.op in ("and", "or"):
        return _junction("or" if test.op == "and" else "and", *map(negate, test.args))
    if test.op in ("lt", "le") and not test.args[0].dtype.is_floating_point:  # no NaN to fail both ways
        return make("le" if test.op == "lt" else "lt", test.args[::-1], torch.bool)
    return make("not", (test,), torch.bool)


def terms(expr: Expr, op: str) -> list[Expr]:
    """The operands of a chain of `op`, each once."""
    return list(dict.fromkeys(t for arg in expr.args for t in terms(arg, op))) if expr.op == op else [expr]


def _junction(op: str, a: Expr, b: Expr) -> Expr:
    decides = FALSE if op == "and" else TRUE
    if decides in (a, b):
        return decides
    if a.is_const or a is b:
        return b
    return a if b.is_const else make(op, (a, b), torch.bool)


def _is_choice(expr: Expr) -> bool:
    return expr.is_const or (expr.op == "where" and all(map(_is_choice, expr.args[1:])))
