"""Follows q, k and v further back than their own tensors: to what they were cut or gathered from."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from attnfuse.patterns.axes import Index, broadcast, combine, is_view, position, size_expr, through_view
from attnfuse.patterns.lift import Lifter, Read
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.memory import is_dtensor
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, shape, symbolic

PRODUCTS = {"mul", "div"}
CATS = {"cat", "concat", "concatenate"}
_AT_INDICES = {"tensor_split", "hsplit", "vsplit", "dsplit"}
CUTS = {"unbind", "split", "split_with_sizes", "chunk", *_AT_INDICES}
CUTS |= {"unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}


class Step(NamedTuple):
    """Each element of `node` is an element that `source` held at `time`, or in `descaling.py` stands for one."""

    node: fx.Node
    source: fx.Node
    time: int

    def back(self, lifter: Lifter, at: Sequence[Index]) -> tuple[Index, ...]:
        """Where in the source the element at `at` lies."""
        if is_view(self.node):
            at = through_view(self.node, at)[1]
        elif aten_name(self.node) in GATHERS:
            at = GATHERS[aten_name(self.node)](lifter, self.node, at)
        elif _is_piece(self.node):
            at = _through_cut(self.node, at)
        elif aten_name(self.node) in PRODUCTS:
            at = broadcast(self.node, self.source, at)
        return lifter.read(self.node, self.source, at).at

    def is_intact(self, lifter: Lifter) -> bool:
        """Whether the source still holds those elements when the attention ends."""
        return lifter.can_capture(Read(self.source, (), self.time))


def only_piece(node: fx.Node) -> fx.Node | None:
    """Returns the tensor that a `cat` copies, if its other pieces are empty, as those of a fresh cache are."""
    if aten_name(node) not in CATS:
        return None
    pieces = [piece for piece in arguments(node)["tensors"] if 0 not in shape(piece)]
    return pieces[0] if len(pieces) == 1 else None


def source_of(node: fx.Node) -> fx.Node | None:
    """The tensor whose elements `node` only picks or moves, if there is one."""
    if _is_piece(node):
        return node.all_input_nodes[0].all_input_nodes[0]
    return node.all_input_nodes[0] if is_view(node) or aten_name(node) in GATHERS else only_piece(node)


def trail(lifter: Lifter, node: fx.Node, when: int | None = None) -> Iterator[Step]:
    """The steps back from an operand, for as long as they keep its values, its dtype and its gradient."""
    read, dtype = Read(node, (), lifter.end if when is None else when), example(node).dtype
    while not is_dtensor(example(read.node)):
        try:
            node, time = lifter.step(read)
            if (source := source_of(node)) is None or lifter.cuts_gradient(node):
                return
            lifter.check(source)
        except Stop:
            return
        if example(source).dtype != dtype or (_is_piece(node) and lifter.cuts_gradient(node.all_input_nodes[0])):
            return
        yield Step(node, source, time)
        read = Read(source, (), time)


def _is_piece(node: fx.Node) -> bool:
    whole = node.args[0] if node.target is operator.getitem and isinstance(node.args[1], int) else None
    return isinstance(whole, fx.Node) and aten_name(whole) in CUTS


def _through_cut(node: fx.Node, at: Sequence[Index]) -> list[Index]:
    cut, number = node.all_input_nodes[0], node.args[1]
    assert isinstance(number, int)
    number, whole, result = number % len(example(cut)), shape(cut.all_input_nodes[0]), list(at)
    if aten_name(cut) == "unbind":
        result.insert(arguments(cut)["dim"] % len(whole), size_expr(sympy.Integer(number)))
        return result
    for dim in (dim for dim, size in enumerate(shape(node)) if size != whole[dim]):
        sizes = [symbolic(piece.shape[dim]) for piece in example(cut)]
        if aten_name(cut) in _AT_INDICES and (sympy.Add(*sizes) - whole[dim]).expand() != 0:
            raise Stop("its pieces may overlap")
        result[dim] = combine(position(at[dim]), sympy.S.One, size_expr(sympy.Add(*sizes[:number])))
    return result
