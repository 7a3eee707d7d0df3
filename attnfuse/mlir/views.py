"""Spells out which dimensions a view of dynamic sizes joins and which it splits.

torch-mlir sees only `?` for such a size, and guesses: it lowers [?, ?, 32] -> [?, 32] as if the second size were 1.
"""

import operator
from itertools import accumulate, pairwise

import sympy
import torch
from torch import fx

from attnfuse.patterns.nodes import example, shape
from attnfuse.rewriter.builder import Builder

aten = torch.ops.aten
STEPS = ("aten.flatten.using_ints", "aten.unflatten.int")  # torch-mlir must not turn them into views again
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def spell_out(graph: fx.Graph) -> None:
    add = Builder(graph)
    for node in [node for node in graph.nodes if node.target in _VIEWS]:
        sizes, value = shape(node), example(node)
        with add.before(node):
            if 0 in sizes:  # torch-mlir would divide by that size
                node.replace_all_uses_with(add(aten.zeros.default, list(sizes), dtype=value.dtype))
            elif not all(size.is_Integer for size in sizes):
                node.replace_all_uses_with(_reshaped(add, node.all_input_nodes[0], sizes))


def _reshaped(add: Builder, node: fx.Node, sizes: tuple[sympy.Expr, ...]) -> fx.Node:
    for dim in reversed([dim for dim, size in enumerate(shape(node)) if size == 1]):
        node = add(aten.squeeze.dim, node, dim)
    old, new = shape(node), [size for size in sizes if size != 1]
    before, after = ([*map(sympy.expand, accumulate(run[:-1], operator.mul))] for run in (old, new))
    cuts = [(at + 1, after.index(total) + 1) for at, total in enumerate(before) if total in after]
    for (start, first), (stop, last) in reversed(list(pairwise([(0, 0), *cuts, (len(old), len(new))]))):
        if stop - start > 1:
            node = add(aten.flatten.using_ints, node, start, stop - 1)
        if last - first > 1:
            node = add(aten.unflatten.int, node, start, new[first:last])
    for dim in (dim for dim, size in enumerate(sizes) if size == 1):
        node = add(aten.unsqueeze.default, node, dim)
    return node
