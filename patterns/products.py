"""Matrix products of every spelling, as einsum labels."""

import re
from collections.abc import Hashable, Sequence

from torch import fx

from attnfuse.patterns.nodes import Stop, arguments, aten_name, example

Labels = Sequence[Hashable]
PRODUCTS = {"matmul", "linalg_matmul", "bmm", "mm", "baddbmm", "addmm", "einsum"}
SDPA = {
    "scaled_dot_product_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
}


def factors(node: fx.Node) -> list[fx.Node]:
    given = arguments(node)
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
    left, right = (["i", "c"], ["c", "j"])
    left, right = left[-ranks[0] :], right[: ranks[1]]
    result = [*left[:-1], *right[1:]]
    return _lead(left, ranks[0]), _lead(right, ranks[1]), _lead(result, example(node).ndim)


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
