"""Keeps the NaN that a merge of chunks of keys gives in a row which sees no key of some of them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from attnfuse.ir.build import rebuild
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr, const, index, transform
from attnfuse.patterns.axes import Axis, Run, combine, extent, leaves
from attnfuse.patterns.merging import Keys, Spoiled, hidden
from attnfuse.patterns.nodes import example, shape
from attnfuse.patterns.operands import Operand
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.drafts.sketch import Draft, Sketcher, size_in_bytes

aten = torch.ops.aten


def _sees_none(add: Builder, draft: Draft, axes: Sequence[Axis | None], device: torch.device, keys: Keys) -> fx.Node:
    """Adds the test of which rows see none of these keys.

    It has a dimension for each of `axes`, of size 1 for a None.
    """
    frame = [*axes, *leaves(keys.axis)]

    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op != "index":
            return rebuild(node, args)
        return reduce(lambda at, axis: combine(at, axis.size, index(frame.index(axis))), leaves([node.value]), const(0))

    test = transform(hidden(keys.logits), visit)
    named: Any = {node.value: node.value for node in test.find("size")}
    named |= {load.value: add.on(device, load.value, load.dtype) for load in test.find("load")}
    found = Evaluator([axis.size if axis else 1 for axis in frame], named, named, device, add)(test)
    draft.copied += size_in_bytes(found)
    for _ in leaves(keys.axis):
        found = add(aten.all.dim, found, -1)
    return found


def spoiled_rows(
    sketcher: Sketcher, draft: Draft, end: fx.Node, axes: Run, along: Run, pieces: Sequence[tuple[Run, Spoiled]]
) -> Operand | None:
    """Returns what to add to the result `end`, which has these axes: NaN in spoiled rows, else 0.

    A factor would spoil gradients.

    Each piece has its part of the axis `along`.
    """
    if not any(cases for _, cases in pieces):
        return None
    device, shared, found = example(end).device, [axis for axis in axes if axis not in along], []
    with sketcher.before(draft, end) as add:
        for own, cases in pieces:
            frame = [*shared, *(own or [None] * len(along))]
            empty = partial(_sees_none, add, draft, frame, device)
            tests = (reduce(partial(add, aten.logical_and.default), map(empty, case)) for case in cases)
            never = add(aten.full.default, [1] * len(frame), False, dtype=torch.bool, device=device)
            found.append(reduce(partial(add, aten.logical_or.default), tests, never))
        if along:
            sizes = [next((n for n in each if n != 1), 1) for each in zip(*map(shape, found), strict=True)][:-1]
            whole = zip(found, pieces, strict=True)
            found = [add(aten.cat.default, [add(aten.expand.default, x, [*sizes, extent(p[0])]) for x, p in whole], -1)]
        zero = add(aten.zeros_like.default, found[0], dtype=torch.float32)
        node = add(aten.masked_fill.Scalar, zero, found[0], math.nan)
    dims = tuple(() if size == 1 else (axis,) for axis, size in zip([*shared, *along], shape(node), strict=True))
    return Operand(node, dims, torch.float32, (), False)
