"""Takes q or k apart along its channels: into the pieces that the source joined, or into slices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.patterns import operands
from attnfuse.patterns.axes import Run, broadcast, extent, fresh, leaves, position
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.memory import storages
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, is_assignment, shape, symbolic
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.origins import CATS, Step, source_of
from attnfuse.patterns.parts import Part


class Piece(NamedTuple):
    """One piece of q or k: `writer` puts `node` into `width` channels, from `start` on."""

    start: sympy.Expr
    width: sympy.Expr
    node: fx.Node
    writer: fx.Node


def channel_dim(x: Operand, channel: Run) -> int:
    dims = [dim for dim, run in enumerate(x.dims) if run and leaves(run) == leaves(channel)]
    if not dims:
        raise Stop("its channels are not one dimension")
    return dims[0]


def sliced(x: Operand, channel: Run, start: sympy.Expr, run: Run) -> Operand:
    """Returns the operand's channels from `start` on, which `run` then indexes."""
    dim = channel_dim(x, channel)
    parts = list(x.parts or (Part(size, sympy.S.Zero, at) for size, at in zip(shape(x.node), x.dims, strict=True)))
    parts[dim] = Part(parts[dim].size, parts[dim].start + start, run)
    return x._replace(dims=tuple(part.run for part in parts), parts=tuple(parts))


def joined(lifter: Lifter, x: Operand, channel: Run) -> list[Piece]:
    """Returns the two pieces that the channels are joined from, in order, or nothing if they are not joined."""
    try:
        dim, holder = channel_dim(x, channel), lifter.memory.holder(x.node, lifter.end)
        found = _concatenated(holder, dim) or _scattered(lifter, holder, dim) if holder else _written(lifter, x, dim)
    except Stop:
        return []
    found.sort(key=lambda piece: piece.start != 0)
    edges = [edge for piece in found for edge in (piece.start, piece.start + piece.width)]
    if len(found) != 2 or (edges[0], edges[1], edges[3]) != (0, edges[2], extent(channel)):
        return []
    held = example(x.node)
    for piece in found:
        value = example(piece.node)
        rounds_twice = held.dtype not in (x.dtype, torch.promote_types(value.dtype, held.dtype))
        if rounds_twice or value.device != held.device or value.ndim > held.ndim or lifter.cuts_gradient(piece.writer):
            return []
    return found


def follow(lifter: Lifter, x: Operand, channel: Run, piece: Piece, run: Run) -> Operand:
    """Returns a piece of `x` as an operand of its own, whose channels are `run`."""
    at = broadcast(x.node, piece.node, sliced(x, channel, piece.start, run).dims)
    return operands.follow(lifter, lifter.read(piece.writer, piece.node, at), x.dtype, False)


def _concatenated(node: fx.Node, dim: int) -> list[Piece]:
    if aten_name(node) not in CATS or arguments(node)["dim"] % len(shape(node)) != dim:
        return []
    nodes = [piece for piece in arguments(node)["tensors"] if 0 not in shape(piece)]
    widths = [shape(piece)[dim] for piece in nodes]
    return [Piece(sympy.Add(*widths[:at]), widths[at], piece, node) for at, piece in enumerate(nodes)]


def _scattered(lifter: Lifter, node: fx.Node, dim: int) -> list[Piece]:
    """Returns the pieces of the last two writes into slices, as a functionalised graph spells them."""

    def is_intact(tensor: fx.Node, reader: fx.Node) -> bool:
        return lifter.memory.last_write(tensor, lifter.memory.position[reader]) < 0

    found: list[Piece] = []
    sizes = shape(node)
    while len(found) < 2 and aten_name(node) == "slice_scatter" and not lifter.cuts_gradient(node):
        given = arguments(node)
        value, writer, start = given["src"], node, symbolic(given["start"] or 0)
        if given["dim"] % len(sizes) != dim or given["step"] != 1 or not is_intact(given["self"], node):
            return []
        if aten_name(value) == "copy" and is_intact(value, node) and example(value).dtype == example(node).dtype:
            value, writer = arguments(value)["src"], value
        found.append(Piece(start + sizes[dim] * bool(start.is_negative), shape(given["src"])[dim], value, writer))
        node = given["self"]
    return found


def _written(lifter: Lifter, x: Operand, dim: int) -> list[Piece]:
    """Returns the pieces that the last two writes put into slices of the tensor."""
    memory, time = lifter.memory, lifter.end
    found: list[Piece] = []
    while len(found) < 2 and (time := memory.last_write(x.node, time)) > memory.position[x.node]:
        write = memory.nodes[time]
        if is_assignment(write) and write.args[0] is x.node:
            edges, value = _assigned(write.args[1], shape(x.node), dim), write.args[2]
        elif aten_name(write) == "copy":
            edges, value = _viewed(lifter, arguments(write)["self"], x, dim), arguments(write)["src"]
        else:
            return []
        if not isinstance(value, fx.Node) or not isinstance(example(value), torch.Tensor):
            return []
        found.append(Piece(*edges, value, write))
    return found


def _assigned(subscript: Any, sizes: Sequence[sympy.Expr], dim: int) -> tuple[sympy.Expr, sympy.Expr]:
    """The start and the width of a subscript that slices only the channels."""
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    gap = items.index(...) if ... in items else len(items)
    before, after = items[:gap], items[gap + 1 :]
    items = [*before, *[slice(None)] * (len(sizes) - len(before) - len(after)), *after]
    item = items.pop(dim)
    if any(other != slice(None) for other in items) or not isinstance(item, slice) or item.step not in (None, 1):
        raise Stop("more than its channels are sliced")

    def edge(given: Any, default: sympy.Expr) -> sympy.Expr:
        if given is None:
            return default
        if type(example(given)) not in (int, torch.SymInt):
            raise Stop("a tensor slices it")
        number = symbolic(given) + sizes[dim] * bool(symbolic(given).is_negative)
        if not (number.is_nonnegative and (sizes[dim] - number).is_nonnegative):
            raise Stop("its slice may be cut off")
        return number

    start = edge(item.start, sympy.S.Zero)
    return start, edge(item.stop, sizes[dim]) - start


def _viewed(lifter: Lifter, view: fx.Node, x: Operand, dim: int) -> tuple[sympy.Expr, sympy.Expr]:
    """Returns the start and the width of a view of `x` that slices only the channels."""
    sizes, whole = shape(view), shape(x.node)
    if len(sizes) != len(whole) or any(a != b for at, (a, b) in enumerate(zip(sizes, whole, strict=True)) if at != dim):
        raise Stop("more than its channels are sliced")
    own = [fresh(size) for size in sizes]
    read = Read(view, tuple(own), 0)
    while read.node is not x.node:
        source = source_of(read.node)
        if source is None or storages(source) != storages(view) or lifter.cuts_gradient(read.node):
            raise Stop("it is written to through another tensor")
        read = Read(source, Step(read.node, source, 0).back(lifter, read.at), 0)
    number = lifter.integers.read
    starts = [number(position(at)) - number(position(run)) for at, run in zip(read.at, own, strict=True)]
    start = starts.pop(dim)
    if any(other != 0 for other in starts) or lifter.integers.parts(start):
        raise Stop("more than its channels are sliced")
    return start, sizes[dim]
