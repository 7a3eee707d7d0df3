"""Follows q, k and v back to the tensors that hold them, past the copies that lay them out and repeat them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.expr import Expr
from attnfuse.patterns.axes import (
    Index,
    Run,
    broadcast,
    combine,
    extent,
    is_view,
    position,
    size_expr,
    through_view,
    used,
)
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.memory import storages
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example
from attnfuse.patterns.origins import only_piece
from attnfuse.patterns.parts import Part


class Operand(NamedTuple):
    node: fx.Node
    dims: tuple[Run, ...]  # the axes of each dimension of the node
    dtype: torch.dtype  # what the product reads it as, or something narrower that holds the same values
    scales: tuple[tuple[str, Expr], ...]  # multiplications and divisions by one number, moved onto the scores
    repeated: bool  # whether the source copies it once for each member of a group
    parts: tuple[Part, ...] = ()  # if it is less than the whole node: one for each of `dims`

    @property
    def axes(self) -> Run:
        return used(self.dims)

    @property
    def at(self) -> tuple[Index, ...]:
        """The index of each of `dims`."""
        cut = (
            run if extent(run) == size else combine(position(run), sympy.S.One, size_expr(start))
            for size, start, run in self.parts
        )
        return tuple(cut) or self.dims


@dataclass(frozen=True)
class Term:
    """One of the products that add up to the score."""

    q: Operand
    k: Operand
    channel: Run
    weight: float = 1.0


def follow(lifter: Lifter, read: Read, dtype: torch.dtype, scalable: bool) -> Operand:
    """The earliest tensor that gives what `read` reads, and is intact when the attention ends."""
    if not example(read.node).is_floating_point():
        raise Stop("q, k or v holds integers", read.node)
    found = [operand for operand, place in _chain(lifter, read, dtype, scalable) if lifter.can_capture(place)]
    if not found:
        raise Stop("q, k or v is overwritten before the attention ends", read.node)
    return found[-1]


def _chain(lifter: Lifter, read: Read, dtype: torch.dtype, scalable: bool) -> Iterator[tuple[Operand, Read]]:
    scales: tuple[tuple[str, Expr], ...] = ()
    copied_axes = 0
    lifter.check(read.node)
    while True:
        dims = tuple(at for at in read.at if isinstance(at, tuple))
        held = example(read.node).dtype
        if len(dims) < len(read.at) or not held.is_floating_point:
            return
        narrower = held.itemsize < dtype.itemsize
        yield Operand(read.node, dims, held if narrower else dtype, scales, copied_axes > len(used(dims))), read
        try:
            node, time = lifter.step(read)
            if lifter.cuts_gradient(node):
                return
            if is_view(node):
                source, at = through_view(node, read.at)
            elif (piece := only_piece(node)) is not None:
                source, at = piece, list(read.at)
            elif scalable and aten_name(node) in ("mul", "div") and arguments(node).get("rounding_mode") is None:
                source, number = _scaled(node)
                scale = lifter.operand(node, number, read.at, torch.promote_types(dtype, torch.float32))
                if scale.axes:
                    return
                at, scales = broadcast(node, source, read.at), (*scales, (aten_name(node), scale))
            else:
                return
            lifter.check(source)
        except Stop:
            return
        if torch.promote_types(example(source).dtype, held) != held:  # the cast rounds
            return
        if storages(source) != storages(node):
            copied_axes = max(copied_axes, len(used(dims)))
        read = lifter.read(node, source, at)._replace(time=time)


def _scaled(node: fx.Node) -> tuple[fx.Node, object]:
    """The tensor and the number of a multiplication or division."""
    a, b = node.args[:2]
    if aten_name(node) == "mul" and getattr(example(a), "ndim", 0) < getattr(example(b), "ndim", 0):
        a, b = b, a
    if not isinstance(a, fx.Node):
        raise Stop("it divides a number")
    return a, b
