"""Matrix products of every spelling, as einsum labels."""

import re
from collections.abc import Hashable, Sequence

import torch
from torch import fx

from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, shape, written

Labels = Sequence[Hashable]
PRODUCTS = {"matmul", "linalg_matmul", "bmm", "mm", "baddbmm", "addmm", "einsum"}
OTHER_PRODUCTS = {"linear", "tensordot", "inner", "linalg_vecdot"}  # these count only where they are marked
_EXPANDS = {"expand", "expand_as", "broadcast_to"}
SDPA = {
    "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
}


def summands(node: fx.Node) -> list[fx.Node]:
    """Returns the steps that scale a product of two tensors, and last that product, if `node` sums one.

    Else it returns none.
    """
    if aten_name(node) != "sum" or not arguments(node).get("dim"):
        return []
    steps: list[fx.Node] = []
    step = node.all_input_nodes[0]
    while aten_name(step) in ("mul", "div") and not (written(step) or arguments(step).get("rounding_mode")):
        steps.append(step)
        if not isinstance(step.args[1], int | float):
            tensors = all(isinstance(example(x), torch.Tensor) and shape(x) for x in step.args)  # type: ignore[arg-type]
            rounds = torch.promote_types(example(step).dtype, example(node).dtype) != example(node).dtype
            return steps if aten_name(step) == "mul" and tensors and not rounds else []
        step = step.all_input_nodes[0]
    return []


def factors(node: fx.Node) -> list[fx.Node]:
    given = arguments(node)
    if aten_name(node) == "sum":
        terms: list[fx.Node] = list(summands(node)[-1].args)  # type: ignore[arg-type]
        return [x.all_input_nodes[0] if aten_name(x) in _EXPANDS else x for x in terms]
    if aten_name(node) in OTHER_PRODUCTS:
        return list(given.values())[:2]
    if aten_name(node) == "einsum":
        return list(given["tensors"])
    tensors = [arg for arg in given.values() if isinstance(arg, fx.Node) and hasattr(example(arg), "ndim")]
    return tensors[-2:]


def labels(node: fx.Node) -> tuple[Labels, Labels, Labels]:
    """The labels of the dimensions of both factors and of the result."""
    ranks = [example(factor).ndim for factor in factors(node)]
    if len(ranks) != 2:
        raise Stop("its einsum does not have two operands")
    if aten_name(node) == "einsum":
        return _parse(arguments(node)["equation"], ranks, example(node).ndim)
    if aten_name(node) in ("sum", "linalg_vecdot"):
        return _of_a_sum(node)
    if aten_name(node) in OTHER_PRODUCTS:
        return _of_a_contraction(node, *ranks)
    left, right = (["i", "c"], ["c", "j"])
    left, right = left[-ranks[0] :], right[: ranks[1]]
    result = [*left[:-1], *right[1:]]
    return _lead(left, ranks[0]), _lead(right, ranks[1]), _lead(result, example(node).ndim)


def _of_a_sum(node: fx.Node) -> tuple[Labels, Labels, Labels]:
    """Returns the labels of a multiply-and-sum.

    A dimension along which a factor is broadcast has a label of its own there.
    """
    given, sizes = arguments(node), [shape(factor) for factor in factors(node)]
    whole = shape(steps[-1]) if (steps := summands(node)) else ()
    rank = max(map(len, (whole, *sizes)))
    summed = {dim % rank - rank for dim in ([given["dim"]] if isinstance(given["dim"], int) else given["dim"])}
    left, right = ([("unit", at) if own[at] == 1 else at for at in range(-len(own), 0)] for own in sizes)
    if whole and any(whole[at] != 1 and at not in (*left, *right) for at in summed):
        raise Stop("it sums over a dimension of neither factor")
    kept = (at for at in range(-rank, 0) if at not in summed or given.get("keepdim"))
    return left, right, [("kept", at) if at in summed else at for at in kept]


def _of_a_contraction(node: fx.Node, *ranks: int) -> tuple[Labels, Labels, Labels]:
    if 0 in ranks:
        raise Stop("one of its factors is a number")
    given = arguments(node)
    left, right = ([(side, dim) for dim in range(rank)] for side, rank in enumerate(ranks))
    for a, b in zip(given.get("dims_self", [-1]), given.get("dims_other", [-1]), strict=True):
        right[b] = left[a]
    return left, right, [label for label in (*left, *right) if (label in left) != (label in right)]


def _lead(named: Labels, rank: int) -> Labels:
    return [*range(len(named) - rank, 0), *named]


def _parse(equation: str, ranks: list[int], result_rank: int) -> tuple[Labels, Labels, Labels]:
    inputs, arrow, result = re.sub(r"\s", "", equation).partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))

    def term(text: str, rank: int) -> Labels:
        before, _, after = text.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    left, right = (term(text, rank) for text, rank in zip(inputs.split(","), ranks, strict=True))
    if len(set(left)) < len(left) or len(set(right)) < len(right):
        raise Stop("its einsum takes a diagonal")
    return left, right, term(result, result_rank)
