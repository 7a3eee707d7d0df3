"""Rules for pointwise operators and for tensors made from nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from attnfuse.ir.build import apply, both, cast, either, negate, where
from attnfuse.ir.expr import Expr, const
from attnfuse.ir.ops import CLAMP_PASSES_TIES
from attnfuse.patterns.axes import Index, position
from attnfuse.patterns.lift import SPINE, Lifter, rule
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, is_inactive_dropout

_SAME = {"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg"}
_SAME |= {"floor_divide": "floordiv", "remainder": "mod", "max": "maximum", "min": "minimum", "absolute": "abs"}
_SAME |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"}


def _operands(lifter: Lifter, node: fx.Node, at: Sequence[Index], *args: Any) -> list[Expr]:
    """Lifts the arguments of an arithmetic node.

    Beside a half-precision tensor, a number keeps the precision of fp32.
    """
    dtype = example(node).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return [lifter.operand(node, arg, at, dtype if getattr(example(arg), "ndim", 0) else wide) for arg in args]


@rule("add", "sub", "rsub", "mul", "div", "maximum", "minimum", *_SAME.keys() - {"negative", "absolute"})
def _binary(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given, dtype = arguments(node), example(node).dtype
    op = _SAME.get(aten_name(node), aten_name(node))
    if "other" not in given:
        raise Stop("it reduces a whole tensor")
    a, b, alpha = _operands(lifter, node, at, given["self"], given["other"], given.get("alpha", 1))
    if dtype == torch.bool:
        return both(a, b) if op in ("mul", "minimum") else either(a, both(b, alpha))
    if op == "rsub":
        op, a, b = "sub", b, a
    if given.get("rounding_mode") is not None:
        op = "floordiv" if given["rounding_mode"] == "floor" else "truncation"
    if op == "truncation" or (op in ("floordiv", "mod") and dtype.is_floating_point):
        raise Stop("it rounds a quotient")
    return apply(op, dtype, a, apply("mul", b.dtype, b, alpha))


@rule("neg", "negative", "abs", "absolute", "exp", "log", "sqrt", "tanh", "sigmoid", "rsqrt", "reciprocal", "relu")
def _unary(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    op, dtype = _SAME.get(aten_name(node), aten_name(node)), example(node).dtype
    (x,) = _operands(lifter, node, at, node.args[0])
    if op == "relu":
        return apply("clamp_min" if dtype.is_floating_point else "maximum", dtype, x, const(0, x.dtype))
    if op in ("rsqrt", "reciprocal"):
        wide = torch.promote_types(dtype, torch.float32)
        return apply("div", dtype, const(1, wide), apply("sqrt", wide, x) if op == "rsqrt" else x)
    return apply(op, dtype, x)


@rule("exp2")
def _exp2(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    wide = torch.promote_types(example(node).dtype, torch.float32)
    if not (x := lifter.operand(node, node.args[0], at, wide)).has(*SPINE):
        raise Stop("as an `exp` it would be inexact at whole numbers, which a mask may compare")
    return apply("exp", example(node).dtype, apply("mul", wide, x, const(math.log(2), wide)))


@rule("addcmul", "addcdiv")
def _add_product(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    dtype = example(node).dtype
    x, a, b, factor = _operands(lifter, node, at, *arguments(node).values())
    op = "mul" if aten_name(node) == "addcmul" else "div"
    if dtype == torch.bool:
        raise Stop("it multiplies truth values")
    return apply("add", dtype, x, apply(op, factor.dtype, apply("mul", factor.dtype, a, factor), b))


@rule("pow", "square")
def _power(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    exponent = arguments(node).get("exponent", 2)
    if isinstance(exponent, fx.Node) or exponent not in (2, 0.5):
        raise Stop("its exponent is neither 2 nor 0.5")
    (x,) = _operands(lifter, node, at, node.args[0])
    return apply("mul", example(node).dtype, x, x) if exponent == 2 else apply("sqrt", example(node).dtype, x)


@rule("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")
def _clamp(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given, dtype = arguments(node), example(node).dtype
    x = lifter.operand(node, given["self"], at, dtype)
    for side, op in (("min", "maximum"), ("max", "minimum")):
        limit = given.get(side, given.get(f"{side}_val"))
        if limit is not None:
            splits_ties = isinstance(example(limit), torch.Tensor) and not CLAMP_PASSES_TIES
            name = f"clamp_{side}" if dtype.is_floating_point and not splits_ties else op
            x = apply(name, dtype, x, lifter.operand(node, limit, at, dtype))
    return x


@rule("lt", "le", "gt", "ge", "eq", "ne", "greater", "greater_equal", "less", "less_equal", "not_equal")
def _compare(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    op, given = _SAME.get(aten_name(node), aten_name(node)), arguments(node)
    other = {torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(example(given["other"])), example(given["other"]))
    dtype = torch.result_type(example(given["self"]), other)
    dtype = torch.int32 if dtype == torch.bool else dtype
    a, b = (lifter.operand(node, given[side], at, dtype) for side in ("self", "other"))
    if (a.has(*SPINE) or b.has(*SPINE)) and b is not const(-math.inf, dtype) and not (a is b and op in ("eq", "ne")):
        raise Stop("it compares the scores, which rounding could decide either way")
    if op in ("gt", "ge"):
        op, a, b = {"gt": "lt", "ge": "le"}[op], b, a
    test = lifter.integers.decide(apply("eq" if op == "ne" else op, torch.bool, a, b))
    return negate(test) if op == "ne" else test


def _scores_or_weights(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    if not (x := lifter.input(node, node.all_input_nodes[0], at)).has("product") or x.has("attend"):
        raise Stop("it looks for NaN in something other than the scores or the weights")
    return x


@rule("isnan")
def _is_nan(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    x = _scores_or_weights(lifter, node, at)
    return negate(apply("eq", torch.bool, x, x))


@rule("nan_to_num")
def _nan_to_num(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    x, given, dtype = _scores_or_weights(lifter, node, at), arguments(node), example(node).dtype
    most = torch.finfo(dtype).max
    nan, high, low = (
        lifter.operand(node, usual if given[n] is None else given[n], at, dtype)
        for n, usual in (("nan", 0.0), ("posinf", most), ("neginf", -most))
    )
    if x.has("softmax", "rowsum", "rowlse"):  # only a softmax is taken for weights, and that is never infinite
        return where(apply("eq", torch.bool, x, x), x, nan)

    def finite(x: Expr) -> Expr:
        if x.op == "where":  # so that a mask stays one
            return where(x.args[0], *map(finite, x.args[1:]))
        other = where(apply("lt", torch.bool, x, const(0, dtype)), low, high)
        within = apply("le", torch.bool, apply("abs", dtype, x), const(most, dtype))
        return where(within, x, where(apply("eq", torch.bool, x, x), other, nan))

    return finite(x)


@rule("and", "or", "xor", *(f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor", "not")))
def _logic(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    kind, _, op = aten_name(node).rpartition("_")
    if kind != "logical" and example(node).dtype != torch.bool:
        raise Stop("it works on the bits of integers")
    a, *rest = (lifter.operand(node, arg, at, torch.bool) for arg in arguments(node).values())
    if op == "xor":
        return where(a, negate(rest[0]), rest[0])
    return apply(op, torch.bool, a, *rest)


@rule("where", "masked_fill")
def _choose(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given = arguments(node)
    test, a, b = (given[n] for n in (("mask", "value", "self") if "mask" in given else ("condition", "self", "other")))
    condition, dtype = lifter.operand(node, test, at, torch.bool), example(node).dtype
    branches = [lifter.operand(node, branch, at, dtype) for branch in (a, b)]
    chosen = where(condition, *branches)
    if any(branch.has(*SPINE) for branch in branches) and not chosen.has(*SPINE):
        raise Stop("its mask hides every key from every query")
    return chosen


@rule("tril", "triu")
def _triangle(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    dtype = example(node).dtype
    offset = lifter.operand(node, arguments(node)["diagonal"], at, torch.int64)
    sides = [position(at[-1]), apply("add", torch.int64, position(at[-2]), offset)]
    kept = lifter.integers.decide(apply("le", torch.bool, *(sides if aten_name(node) == "tril" else sides[::-1])))
    return where(kept, lifter.operand(node, node.args[0], at, dtype), const(0, dtype))


@rule("copy")
def _copy(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    return lifter.operand(node, arguments(node)["src"], at, example(node).dtype)


@rule("dropout", "native_dropout[0]")
def _dropout(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    source = node if aten_name(node) else node.all_input_nodes[0]
    x = lifter.input(source, source.all_input_nodes[0], at)
    if not is_inactive_dropout(source):
        if not x.has("softmax", "exp") or not x.has(*SPINE):
            raise Stop("it drops out something other than the weights")
        x = lifter.dropped(x, arguments(source)["p"], at)
    lifter.spine.add(source)
    return x


@rule(
    "zero",
    "fill",
    "scalar_tensor",
    *(f.format(n) for n in ("zeros", "ones", "full") for f in ("{}", "new_{}", "{}_like")),
)
def _uniform(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given = arguments(node)
    number = next((given[n] for n in ("fill_value", "value", "s") if n in given), int("ones" in aten_name(node)))
    return lifter.operand(node, number, at, example(node).dtype)


@rule("arange", "iota")
def _arange(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given = arguments(node)
    numbers = [given.get("start", 0), given.get("step", 1)]
    if not all(isinstance(example(number), int | torch.SymInt) for number in numbers):
        raise Stop("its steps are not whole numbers")
    start, step = (lifter.operand(node, number, at, torch.int64) for number in numbers)
    return cast(apply("add", torch.int64, apply("mul", torch.int64, position(at[0]), step), start), example(node).dtype)


@rule("eye")
def _eye(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    return apply("eq", torch.bool, position(at[0]), position(at[1]))
