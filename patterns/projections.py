"""Recognises k or v as a linear map of another tensor, the latent."""

import math
from collections.abc import Callable
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.patterns import operands
from attnfuse.patterns.axes import Run, broadcast, leaves, used
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, name, shape, written
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.origins import Step, trail
from attnfuse.patterns.parts import StandIns, as_part
from attnfuse.patterns.products import PRODUCTS, Labels, factors, labels


class Projection(NamedTuple):
    """k or v as (latent . weight + bias) * scale, where the weight and the bias are the same for all keys."""

    node: fx.Node
    latent: Operand
    weight: Operand
    biases: tuple[Operand, ...]
    channel: Run  # of its result
    scale: float


def _biased(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Returns the tensor and the bias, if `node` adds a smaller tensor to a larger one, and otherwise None."""
    if aten_name(node) != "add" or arguments(node).get("alpha") != 1 or len(node.all_input_nodes) != 2:
        return None
    if not all(isinstance(example(term), torch.Tensor) for term in node.all_input_nodes):
        return None
    whole, bias = sorted(node.all_input_nodes, key=lambda term: shape(term) != shape(node))
    return (whole, bias) if shape(whole) == shape(node) != shape(bias) else None


def _factor(node: fx.Node) -> float | None:
    """The fixed number by which a node multiplies its first argument."""
    if aten_name(node) not in ("mul", "div") or arguments(node).get("rounding_mode") is not None:
        return None
    number = arguments(node)["other"]
    if not isinstance(number, int | float) or not number or not math.isfinite(number):
        return None
    return number if aten_name(node) == "mul" else 1 / number


def is_step(node: fx.Node) -> bool:
    """Whether a node may be a projection, or add its bias, or scale it."""
    return aten_name(node) in (*PRODUCTS, "linear") or _biased(node) is not None or _factor(node) is not None


def _way_back(lifter: Lifter, x: Operand) -> tuple[list[Step], fx.Node]:
    """The steps to the product that makes `x`, and that product."""
    steps: list[Step] = []
    read = Read(x.node, (), lifter.end)
    while True:
        for step in trail(lifter, read.node, read.time):
            steps.append(step)
            read = Read(step.source, (), step.time)
        node, time = lifter.step(read)
        if not is_step(node) or any(aten_name(step.node) in GATHERS for step in steps):
            last = "they are inputs" if node.op in ("placeholder", "get_attr") else f"they come from `{name(node)}`"
            raise Stop(f"k and v are not provably linear in a latent: {last}")
        if lifter.cuts_gradient(node) or example(node).dtype != example(x.node).dtype:
            raise Stop("their projection is cast, or passes no gradient")
        if (terms := node.all_input_nodes if _factor(node) else _biased(node)) is None:
            return steps, node
        steps.append(Step(node, terms[0], time))
        read = Read(terms[0], (), time)


def _as_product(node: fx.Node) -> tuple[list[fx.Node], tuple[Labels, Labels, Labels], fx.Node | None]:
    """Returns a projection's factors, the labels of those and of the result, and its bias."""
    given = arguments(node)
    if aten_name(node) == "linear":
        if len(shape(given["weight"])) != 2:
            raise Stop("their projection has no matrix")
        lead = range(len(shape(node)) - 1)
        return [given["input"], given["weight"]], ([*lead, "c"], ["j", "c"], [*lead, "j"]), given["bias"]
    if written(node) or (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
        raise Stop("their projection is scaled, or made in place")
    return factors(node), labels(node), given["self"] if "beta" in given else None


def follow(lifter: Lifter, x: Operand, channel: Run, summed: Callable[[sympy.Expr], Run]) -> Projection:
    """Recognises `x` as a projection of a latent, or raises `Stop`. This may split axes.

    `summed` gives the latent's channels for their count.
    """
    steps, node = _way_back(lifter, x)
    stand_ins, dims, scale = StandIns(), x.dims, 1.0
    biases: list[Read] = []
    for step in steps:
        if factor := _factor(step.node):
            if biases:
                raise Stop("their projection is scaled, and its bias is not")
            scale *= factor
        if terms := _biased(step.node):
            biases.append(lifter.read(step.node, terms[1], broadcast(step.node, terms[1], dims)))
        dims = tuple(map(stand_ins.run, step.back(lifter, dims), shape(step.source)))

    tensors, (*sides, result), bias = _as_product(node)
    if bias is not None:
        biases.append(lifter.read(node, bias, broadcast(node, bias, dims)))
    inner = [
        {label: size for label, size in zip(side, shape(tensor), strict=True) if label not in result and size != 1}
        for side, tensor in zip(sides, tensors, strict=True)
    ]
    if inner[0] != inner[1] or len(inner[0]) != 1:
        raise Stop("their projection does not sum over exactly one dimension")
    ((label, size),) = inner[0].items()
    places = {label: summed(size), **dict(zip(result, dims, strict=True))}
    reads = [lifter.read(node, t, [places.get(n, ()) for n in side]) for t, side in zip(tensors, sides, strict=True)]

    own, key = leaves(channel), leaves(lifter.key)
    shared = tuple(axis for axis in x.axes if axis not in (*own, *key))
    latent, weight = sorted(reads, key=lambda read: set(key).isdisjoint(used(read.at)))
    if not key or not set(key) <= set(used(latent.at)) <= {*shared, *key, *leaves(summed(size))}:
        raise Stop("their projection is not one of each key by itself")

    def constant(read: Read) -> Operand:
        lifter.check(read.node)
        if not lifter.can_capture(read) or example(read.node).device != lifter.device:
            raise Stop("the weights of their projection are overwritten before the attention ends")
        axes = (*shared, *own, *leaves(summed(size)))
        found = [as_part(lifter.integers, axis.size, stand_ins.value(axis), axes) for axis in used(read.at)]
        parts = tuple(part for part in found if part)
        if len(parts) < len(found):
            raise Stop("the weights of their projection vary from key to key, or are no plain slice")
        return Operand(read.node, tuple(part.run for part in parts), example(node).dtype, (), False, parts)

    source = operands.follow(lifter, latent, example(node).dtype, False)
    if not set(leaves(summed(size))) <= set(source.axes):
        raise Stop("the channels of their latent are copies of one another")
    return Projection(node, source, constant(weight), tuple(map(constant, biases)), channel, scale)
