"""Makes one site of one set of weights on several values: `w @ v1` and `w @ v2` are the halves of `w @ cat(v1, v2)`."""

from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.patterns import operands
from attnfuse.patterns.axes import Run, extent, fresh, leaves, used
from attnfuse.patterns.core import product_reads
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.nodes import aten_name, example, measure, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.products import factors, labels
from attnfuse.rewriter.drafts.groups import Group, finished, in_place_of, matched, side_of, steps_of, times
from attnfuse.rewriter.drafts.sketch import Draft, Sketcher, Unfit, detached, framed, size_in_bytes

aten = torch.ops.aten
_WIDEST = 256  # channels. Beyond that, a kernel for each of the values is faster


class _Use(NamedTuple):
    product: fx.Node
    dims: list[Run]
    key: Run
    v: Operand
    channels: Run
    steps: set[fx.Node]  # from the shared weights on


def _is_idle(node: fx.Node, dtype: torch.dtype) -> bool:
    """Returns whether a node only copies weights, with no rounding that a product in `dtype` would not have."""
    if aten_name(node) not in ("to", "_to_copy", "type_as", "contiguous", "clone"):
        return False
    value = example(node)
    exact = value.is_floating_point() and torch.finfo(value.dtype).eps <= torch.finfo(dtype).eps
    return exact and value.device == example(node.args[0]).device


def _use(sketcher: Sketcher, lifter: Lifter, product: fx.Node, weights: fx.Node, dims: tuple[Run, ...]) -> _Use:
    """Describes one product of the `weights`, which have the axes `dims`, with values. `lifter` ends at `product`."""
    side, dtype = side_of(sketcher, product), example(product).dtype
    node, steps = factors(product)[side], steps_of(product, side)
    while node is not weights and _is_idle(node, dtype) and not lifter.cuts_gradient(node):
        node, steps = node.all_input_nodes[0], steps | {node}
    if node is not weights or any(
        lifter.memory.last_write(x, lifter.end) > lifter.memory.position[x] for x in (weights, *steps)
    ):
        raise Unfit
    *sides, result = labels(product)
    places = dict(zip(sides[side], dims, strict=True))
    at = [places.get(label) or fresh(size) for label, size in zip(result, shape(product), strict=True)]
    reads, key, _ = product_reads(lifter, product, at, lambda label, _: places.get(label, ()))
    v = operands.follow(lifter, reads[1 - side], dtype, False)
    channels = tuple(axis for axis in used(at) if axis not in used(dims))
    if not set(channels) <= set(v.axes):
        raise Unfit
    return _Use(product, at, leaves(key), v, channels, steps)


def _place(sketcher: Sketcher, uses: list[_Use]) -> fx.Node:
    """The product at which all values are ready, and no result has been read."""
    memory = sketcher.memory
    for place in (use.product for use in uses):
        time = memory.position[place]
        ends = [sorted((time, memory.position[use.product])) for use in uses]
        writes = ((memory.last_write(use.v.node, last), first) for use, (first, last) in zip(uses, ends, strict=True))
        ready = all(memory.position[use.v.node] < time for use in uses) and all(at < first for at, first in writes)
        if ready and all(user > place for use in uses for user in use.product.users if user in memory.position):
            return place
    raise Unfit


def together(sketcher: Sketcher, group: Group) -> Draft:
    draft, products, anchor = Draft("its values are joined"), sorted(group.products), group.anchors[0]
    lifters, dtype = [sketcher.lifter(anchor, x, group.drops) for x in products], example(products[0]).dtype
    weights = factors(products[0])[side_of(sketcher, products[0])]
    while _is_idle(weights, dtype) and len(sketcher.readers(weights)) == 1:
        weights = weights.all_input_nodes[0]
    dims = tuple(map(fresh, shape(weights)))
    uses = [_use(sketcher, lifter, x, weights, dims) for lifter, x in zip(lifters, products, strict=True)]
    shared = {tuple(axis for axis in used(dims) if axis in use.v.axes) for use in uses}
    modes = {(x.differentiable, product in x.memory.without_grad) for x, product in zip(lifters, products, strict=True)}
    kinds = {(example(use.product).dtype, leaves(use.key)) for use in uses}
    width = sympy.Add(*(extent(use.channels) for use in uses))
    if len(shared) > 1 or len(modes) > 1 or len(kinds) > 1 or measure(width, sketcher.matcher.hints) > _WIDEST:
        raise Unfit

    (rest,) = shared
    with sketcher.before(
        draft, _place(sketcher, uses), next((x for x in products if sketcher.matcher.differentiable(x)), None)
    ) as add:
        pieces = []
        for use in uses:
            node = add(aten.to.dtype, add(aten.to.dtype, detached(add, lifters[0], use.v.node), use.v.dtype), dtype)
            node = framed(add, node, use.v.dims, (*rest, *use.channels))
            pieces.append(add(aten.reshape.default, node, [*(axis.size for axis in rest), extent(use.channels)]))
        v = Operand(add(aten.cat.default, pieces, -1), (*((axis,) for axis in rest), fresh(width)), dtype, (), False)
        whole, start = times(add, weights, dims, v, uses[0].key, dtype), sympy.S.Zero
        for use in uses:
            part = add(aten.narrow.default, whole.node, -1, start, extent(use.channels))
            part = framed(add, part, [whole.axes[:-1], use.channels], used(use.dims))
            draft.swaps[use.product] = in_place_of(add, use.product, part)
            start += extent(use.channels)
    draft.matches = [matched(sketcher, group, anchor, whole)]
    draft.copied = size_in_bytes(v.node) + size_in_bytes(whole.node)
    return finished(sketcher, draft, set().union(*(use.steps for use in uses)))
