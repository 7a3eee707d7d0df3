"""Rules for what makes attention: the two products, the normalisation between them, and SDPA, which is all three."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import sympy
import torch
from torch import fx

from attnfuse.ir.build import apply, cast, negate, where
from attnfuse.ir.expr import Expr, const, make
from attnfuse.patterns.axes import Index, Run, divide, extent, leaves, position, size_expr, used
from attnfuse.patterns.lift import SPINE, Lifter, Product, Read, rule, rule_name
from attnfuse.patterns.nodes import AUTOCAST, Stop, arguments, aten_name, example, shape, symbolic
from attnfuse.patterns.products import PRODUCTS, SDPA, factors, labels, summands

SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "special_softmax"}
_REDUCTIONS = {
    "amax": "rowmax",
    "max[0]": "rowmax",
    "sum": "rowsum",
    "logsumexp": "rowlse",
    "any": "rowany",
    "all": "rowany",
}


def _runs(at: Sequence[Index]) -> list[Run]:
    runs = [i for i in at if isinstance(i, tuple)]
    if len(runs) < len(at) or len(set(used(runs))) < len(used(runs)):
        raise Stop("the product is sliced, gathered or read along a diagonal")
    return runs


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@rule(*PRODUCTS)
def _product(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    dtype, given, steps = example(node).dtype, arguments(node), summands(node)
    reads, summed, own = product_reads(lifter, node, at, partial(lifter.summed, node))
    if node is lifter.consumer:
        side = int(factors(node)[0] is not lifter.weights)
        expr = _attend(lifter, reads[side], reads[1 - side], summed, own[side], own[1 - side], dtype)
        lifter.spine.update(step.args[side] for step in steps[-1:])  # type: ignore[misc]
    else:
        keyed = [len(set(used(read.at)) & set(leaves(lifter.key))) for read in reads]
        if sorted(keyed) != [0, len(leaves(lifter.key))]:
            raise Stop("the softmax does not run along the keys of this product")
        q, k = reads if keyed[0] == 0 else reads[::-1]
        plain = "beta" not in given and given.get("bias") is None and len(steps) < 2
        whole = Read(node, tuple(at), lifter.memory.position[node] + 1) if plain else None
        expr = make("product", (), _wide(dtype), Product(q, k, summed, dtype, whole))
    lifter.spine.update(steps)
    for step in reversed(steps[:-1]):
        expr = apply(aten_name(step), expr.dtype, expr, lifter.operand(step, step.args[1], (), _wide(dtype)))
    if given.get("bias") is not None:
        expr = apply("add", dtype, expr, lifter.operand(node, given["bias"], at, dtype))
    if "beta" in given:
        alpha, beta = (lifter.operand(node, given[factor], at, _wide(dtype)) for factor in ("alpha", "beta"))
        expr = apply("mul", _wide(dtype), expr, alpha)
        if not (beta.is_const and beta.value == 0):  # then even NaN in the addend is ignored
            addend = apply("mul", _wide(dtype), lifter.operand(node, given["self"], at, dtype), beta)
            expr = apply("add", dtype, expr, addend)
    return expr


def product_reads(
    lifter: Lifter, node: fx.Node, at: Sequence[Index], axis: Callable[[Hashable, sympy.Expr], Run]
) -> tuple[list[Read], Run, list[list[Run]]]:
    """Returns where a product reads its factors, what it sums over, and the dimensions of its result that only one
    factor has.

    `axis` gives what it sums over, for a label and its size.
    """
    *sides, result = labels(node)
    if not example(node).is_floating_point():
        raise Stop("it multiplies integers")
    places = dict(zip(result, _runs(at), strict=True))
    sizes = [dict(zip(side, shape(factor), strict=True)) for side, factor in zip(sides, factors(node), strict=True)]
    summed: Run = ()
    for label in dict.fromkeys(label for side in sides for label in side if label not in result):
        size, other = (side.get(label, sympy.S.One) for side in sizes)
        if (size == 1) != (other == 1):
            raise Stop("it sums over a dimension of only one factor")
        places[label] = axis(label, size)
        summed += places[label]
    steps = summands(node)
    between = [*steps, *(x for step in steps[-1:] for x in step.all_input_nodes if x not in factors(node))]
    changed = (lifter.memory.last_write(x, lifter.memory.position[node]) > lifter.memory.position[x] for x in steps)
    if any(changed) or any(map(lifter.cuts_gradient, between)):
        raise Stop("what it sums is overwritten, or passes no gradient")
    reads = [
        lifter.read(steps[-1] if steps else node, f, [places[label] for label in side])
        for f, side in zip(factors(node), sides, strict=True)
    ]
    return reads, summed, [[places[n] for n in result if n in a and n not in b] for a, b in (sides, sides[::-1])]


def _attend(
    lifter: Lifter, weights: Read, v: Read, key: Run, rows: list[Run], channels: list[Run], dtype: torch.dtype
) -> Expr:
    lifter.key, lifter.along, lifter.span = key, key, extent(key)
    lifter.v, lifter.rows, lifter.value_channel = v, rows, channels[-1] if channels else ()
    return make("attend", (lifter.value(weights),), dtype)


@rule(*SOFTMAXES, "log_softmax", "_log_softmax")
def _softmax(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    given, dtype = arguments(node), example(node).dtype
    logarithm = "log" in aten_name(node)
    if node is not lifter.anchor and not logarithm:
        raise Stop("it is another softmax")
    dim, key = given["dim"] % len(at), leaves(lifter.key)
    if not set(used([*at[:dim], *at[dim + 1 :]])).isdisjoint(key):
        raise Stop("the softmax runs along another axis than the one that the next product sums over")
    along, size = at[dim], shape(node)[dim]

    def logit(place: Index) -> Expr:
        found = lifter.input(node, given["self"], [*at[:dim], place, *at[dim + 1 :]])
        return cast(found, dtype)

    sinks = []
    if isinstance(along, tuple) and set(along) == set(key):
        lifter.key, lifter.along, lifter.span = along, along, size
    else:
        offset = lifter.integers.read(position(along)) - lifter.integers.read(position(key))
        if logarithm or offset not in (0, 1) or size != extent(key) + 1:
            raise Stop("the next product does not sum over exactly the keys of the softmax")
        lifter.along, lifter.span = along, size
        sinks.append(logit(size_expr(extent(key) * (1 - offset))))
    x = logit(along)
    if logarithm:
        return apply("sub", dtype, x, make("rowlse", (x,), dtype))
    return make("softmax", (x, *sinks), dtype, aten_name(node) == "_safe_softmax")


@rule(*_REDUCTIONS)
def _reduce(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    call = node if aten_name(node) else node.all_input_nodes[0]
    given = arguments(call)
    dims = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or []
    source = given["self"]
    if len(dims) != 1 or not shape(source) or shape(source)[dims[0]] != lifter.span:
        raise Stop("it does not reduce over the keys")
    if not set(used(at)).isdisjoint(leaves(lifter.key)):
        raise Stop("it reduces over another axis than the one that the next product sums over")
    dim = dims[0] % len(shape(source))
    body = lifter.input(call, source, [*at[:dim], lifter.along, *at[dim + given["keepdim"] :]])
    if not body.has(*SPINE):
        raise Stop("it reduces something other than the scores")
    lifter.spine.add(call)
    if aten_name(call) == "all":
        return negate(make("rowany", (negate(cast(body, torch.bool)),), torch.bool))
    return make(_REDUCTIONS[rule_name(node)], (body,), example(node).dtype)


@rule(*SDPA, *(f"{op}[0]" for op in SDPA))
def _sdpa(lifter: Lifter, node: fx.Node, at: Sequence[Index]) -> Expr:
    call = node if aten_name(node) else node.all_input_nodes[0]
    if call is not lifter.anchor:
        raise Stop("it is another attention")
    given, dtype = arguments(call), example(node).dtype
    for operand in ("query", "key", "value"):
        lifter.check(given[operand])
    *batch, row, value_channel = _runs(at)
    queries, keys = shape(given["query"])[-2], shape(given["key"])[-2]
    key, channel = lifter.summed(call, "key", keys), lifter.summed(call, "channel", shape(given["query"])[-1])

    def read(tensor: fx.Node, *last: Index, grouped: bool = False) -> Read:
        where = [*batch, *last][-len(shape(tensor)) :] if shape(tensor) else []
        if grouped and len(where) > 2 and (heads := shape(tensor)[-3]) not in (1, shape(node)[-3]):
            where[-3] = divide(where[-3], [heads, shape(node)[-3] // heads])[0]
        return lifter.read(call, tensor, where)

    grouped = given.get("enable_gqa", True)  # the kernels behind SDPA take fewer key heads without being told
    lifter.key, lifter.rows, lifter.value_channel = key, [row], value_channel
    lifter.v = read(given["value"], key, value_channel, grouped=grouped)
    q, k = read(given["query"], row, channel), read(given["key"], key, channel, grouped=grouped)
    wide = _wide(dtype)
    x = make("product", (), wide, Product(q, k, channel, dtype, None))
    if given["scale"] is None:
        x = apply("div", wide, x, apply("sqrt", wide, cast(size_expr(extent(channel)), wide)))
    else:
        x = apply("mul", wide, x, lifter.operand(node, given["scale"], at, wide))
    hidden = const(-math.inf, wide)
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        term = lifter.value(read(mask, row, key))
        if term.dtype == torch.bool:
            x = where(term, x, hidden)
        else:
            x = apply("add", wide, x, cast(term, dtype) if call.meta.get(AUTOCAST) else term)
    if given["is_causal"]:
        if aten_name(call) == "_scaled_dot_product_flash_attention" and queries != keys:
            raise Stop("this kernel's causal mask is aligned differently from version to version")
        x = where(lifter.integers.decide(apply("le", torch.bool, position(key), position(row))), x, hidden)
    lifter.spine.add(call)
    weights = make("softmax", (x,), wide, True)
    if symbolic(given["dropout_p"]).is_zero is not True:
        weights = lifter.dropped(weights, given["dropout_p"], [*batch, row, key])
    return make("attend", (weights,), dtype)
