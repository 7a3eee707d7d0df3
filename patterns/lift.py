"""Follows a tensor back through the graph and gives one of its elements as an expression.

Whatever has no rule is *captured*: it stays in the graph, and the expression loads from it. While lifting, an
expression's leaves hold axes, sympy sizes and nodes in place of positions, and there are more kinds of node:

    product   an element of a product that could be the scores; its value is a `Product`
    attend    an element of the product with the values; its argument is the weight
    softmax   of the logit and, perhaps, a sink; its value says whether an empty row gives zeros
    dropout   of its argument; its value is the probability and the indices that have draws of their own
    rowmax, rowsum, rowlse, rowany   a reduction of its argument over the keys
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from attnfuse.ir.attention import HIDDEN
from attnfuse.ir.build import cast
from attnfuse.ir.expr import Expr, const, make
from attnfuse.ir.ops import OPS
from attnfuse.patterns.axes import (
    RESHAPES,
    Index,
    Run,
    broadcast,
    fresh,
    is_view,
    leaves,
    position,
    reshaped,
    size_expr,
    through_view,
    used,
)
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.memory import Memory, is_reshape_of, local, overwritten, storages
from attnfuse.patterns.nodes import (
    DISGUISED,
    FLEX,
    Stop,
    aten_name,
    example,
    hint,
    is_assignment,
    name,
    shape,
    symbolic,
    written,
)

SPINE = ("product", "attend")  # an expression with one of these depends on the scores
MAX_NODES = 256  # of one expression
_MAX_DEPTH = 100
_MAX_BIAS_COST = 24  # a bias that costs more for each score is computed once, in the graph
_LOAD_COST, _GATHER_COST = 6, 25
_MAX_TEST_NODES, _SHARERS = 32, 16


class Read(NamedTuple):
    """Elements of a node's tensor, as it is at a time."""

    node: fx.Node
    at: tuple[Index, ...]
    time: int


class Product(NamedTuple):
    q: Read
    k: Read
    channel: Run
    dtype: torch.dtype
    result: Read | None  # None inside a fused operator


Rule = Callable[["Lifter", fx.Node, Sequence[Index]], Expr]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers how to lift the ATen operators of these names, in place or not. A rule raises `Stop` to decline."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rule_name(node: fx.Node) -> str:
    if name(node) == "getitem" and node.args[1] == 0 and isinstance(node.args[0], fx.Node):
        return aten_name(node.args[0]) + "[0]"
    return "einsum" if node.meta.get(DISGUISED) else aten_name(node)


class Lifter:
    """Lifts one site: `anchor` normalises, `consumer` multiplies by the values, and the result is due at `end`."""

    def __init__(
        self,
        memory: Memory,
        anchor: fx.Node,
        consumer: fx.Node,
        weights: fx.Node | None,
        end: fx.Node,
        differentiable: bool,
        device: torch.device | None = None,  # that of `end`, if it is a tensor
    ):
        self.differentiable = differentiable and end not in memory.without_grad
        self.memory, self.anchor, self.consumer, self.weights = memory, anchor, consumer, weights
        self.end, self.device = memory.position[end], device or example(end).device
        self.integers = Integers(lambda axis: axis.size)
        self.key: Run = ()
        self.along: Index = ()  # how the keys index the normalised dimension, which may also hold a sink
        self.span = sympy.S.One  # the size of that dimension
        self.v: Read | None = None
        self.rows: list[Run] = []  # dimensions of the weights that the values lack
        self.value_channel: Run = ()
        self.spine: set[fx.Node] = set()
        self._flat_loads = True  # whether to capture a tensor where it has been flattened
        self._bytes = False  # whether tensors of 8 bits may be looked at
        self.stops: list[Stop] = []
        self.done: dict[tuple, Expr] = {}
        self._summed: dict[tuple, Run] = {}
        self._depth = 0

    def summed(self, node: fx.Node, label: Any, size: sympy.Expr) -> Run:
        """Returns the axis that `node` sums over, which is the same on every visit."""
        return leaves(self._summed.setdefault((node, label), fresh(size)))

    def inner_axes(self) -> Run:
        return leaves(axis for run in self._summed.values() for axis in run)

    @contextmanager
    def addressing(self) -> Iterator[set[fx.Node]]:
        """Sets the lifter up for the addresses of operands, and yields the site's spine, which a product behind a table
        must not join.

        k and v may each flatten a table, so it is not captured there: their addresses must compare equal.
        """
        spine, self._flat_loads = set(self.spine), False
        try:
            yield spine
        finally:
            self.spine, self._flat_loads = spine, True

    @contextmanager
    def reading_bytes(self) -> Iterator[None]:
        """Lets the lifter step through tensors of 8 bits.

        No expression can hold those, so none may be built meanwhile.
        """
        self._bytes = True
        try:
            yield
        finally:
            self._bytes = False

    def read(self, reader: fx.Node, node: fx.Node, at: Sequence[Index]) -> Read:
        sizes = shape(node)
        tidy = (() if n == 1 else i if isinstance(i, Expr) else leaves(i) for i, n in zip(at, sizes, strict=True))
        return Read(node, tuple(tidy), self.memory.position[reader])

    def input(self, reader: fx.Node, node: fx.Node, at: Sequence[Index]) -> Expr:
        return self.value(self.read(reader, node, at))

    def operand(self, reader: fx.Node, arg: Any, at: Sequence[Index], dtype: torch.dtype) -> Expr:
        """Lifts an argument of a pointwise node, tensor or number, broadcast and cast to `dtype`."""
        if isinstance(example(arg), torch.Tensor):
            return cast(self.input(reader, arg, broadcast(reader, arg, at)), dtype)
        if not isinstance(example(arg), torch.SymInt | torch.SymFloat):
            if not isinstance(example(arg), bool | int | float):
                raise Stop("one of its arguments is not a real number")
            return const(example(arg), dtype)
        if symbolic(arg).is_number:
            return const(float(symbolic(arg)) if dtype.is_floating_point else int(symbolic(arg)), dtype)
        if isinstance(example(arg), torch.SymInt):
            return cast(size_expr(symbolic(arg)), dtype)
        return cast(make("load", (), torch.float64 if dtype == torch.float64 else torch.float32, arg), dtype)

    def dropped(self, weights: Expr, probability: Any, at: Sequence[Index]) -> Expr:
        if not symbolic(probability).is_number or not 0 < symbolic(probability) < 1:
            raise Stop("its dropout's probability is not a fixed number between 0 and 1")
        return make("dropout", (weights,), weights.dtype, (float(symbolic(probability)), tuple(at)))

    def cuts_gradient(self, node: fx.Node) -> bool:
        """Whether looking through `node` would let a gradient pass that the source stops."""
        return self.differentiable and (aten_name(node) == "detach" or node in self.memory.without_grad)

    def value(self, read: Read) -> Expr:
        key = read.node, read.at, self.memory.last_write(read.node, read.time)
        if key not in self.done:
            self._depth += 1
            try:
                self.done[key] = self._follow_or_capture(read)
            finally:
                self._depth -= 1
        return self.done[key]

    def step(self, read: Read) -> tuple[fx.Node, int]:
        """The node that computed what is read, and the time at which it reads its own inputs."""
        self.check(read.node)
        self._check_autograd_sees_the_write(read)
        holder = self.memory.holder(read.node, read.time)
        if holder is not None:
            return holder, self.memory.position[holder]
        if is_view(read.node) and storages(read.node) == storages(read.node.all_input_nodes[0]):
            return read.node, read.time
        raise Stop("a part of it is overwritten in place")

    def _check_autograd_sees_the_write(self, read: Read) -> None:
        time = self.memory.last_write(read.node, read.time)
        if time > self.memory.position[read.node] and example(read.node).requires_grad:
            targets = map(example, written(self.memory.nodes[time]))
            if not all(getattr(target, "requires_grad", False) for target in targets):
                raise Stop("it is written to through `.data` or `detach()`, which its gradient does not follow")

    def _follow_or_capture(self, read: Read) -> Expr:
        try:
            expr = self._follow(read)
        except Stop as stop:
            stop.nodes = stop.nodes or (read.node,)
            self.stops.append(stop)
            return self.capture(read)
        if expr.has(*SPINE):
            self.spine.add(read.node)
        elif self._is_better_captured(read, expr) and self.can_capture(read):
            return self.capture(read)
        return expr

    def _follow(self, read: Read) -> Expr:
        if self._depth > _MAX_DEPTH:
            raise Stop(f"it lies more than {_MAX_DEPTH} steps from the softmax")
        if self.memory.holder(read.node, read.time) is None and (assigned := self._written(read)) is not None:
            return assigned
        node, time = self.step(read)
        value = example(node)
        constant = getattr(value, "constant", None)  # a DTensor has none
        if constant is not None and value.ndim == 0 and self.memory.last_write(node, len(self.memory.nodes)) < 0:
            return const(value.item(), value.dtype)
        if is_view(node):
            source, at = through_view(node, read.at)
            expr = self.value(self.read(node, source, at)._replace(time=time))
        elif rule_name(node) in RULES:
            expr = RULES[rule_name(node)](self, node, read.at)
        else:
            raise Stop(f"`{name(node)}` is not a step that attention is known to take")
        if self.cuts_gradient(node) and expr.op != "rowmax" and expr.dtype.is_floating_point:  # a shift has none
            floats = (leaf for leaf in expr.walk() if leaf.op in ("load", *SPINE) and leaf.dtype.is_floating_point)
            if any(floats):
                raise Stop("it stops the gradient of the scores")
        if expr.has(*SPINE):
            self.spine.add(node)
        return cast(expr, value.dtype)

    def _written(self, read: Read) -> Expr | None:
        """Lifts an element that was last written by an assignment, or through a view of another shape."""
        self.check(read.node)
        self._check_autograd_sees_the_write(read)
        time = self.memory.last_write(read.node, read.time)
        write = self.memory.nodes[time]
        target = write.args[0] if is_assignment(write) else overwritten(write)
        if not isinstance(target, fx.Node) or not is_reshape_of(read.node, target):
            return None
        place = read.at if shape(target) == shape(read.node) else reshaped(read.node, target, read.at)
        at = self.read(write, target, place).at
        if not is_assignment(write):
            return self.value(Read(write, at, time + 1))
        expr = RULES["setitem"](self, write, at)
        if expr.has(*SPINE):
            self.spine.add(write)
        return expr

    def _is_better_captured(self, read: Read, expr: Expr) -> bool:
        if self._flat_loads and expr.op == "load" and aten_name(read.node) in RESHAPES:  # for wider loads
            source = read.node.all_input_nodes[0]
            ranks = [sum(size != 1 for size in shape(node)) for node in (read.node, source)]
            if ranks[0] < ranks[1] and storages(source) == storages(read.node):
                return True
            if storages(source) == storages(read.node) and self._gathers(expr.args) > self._gathers(read.at):
                return True  # as in `table[index.view(-1)].view(n, n, -1)`
        if read.node.meta.get(FLEX):  # it would be written out for every score
            return False
        if self._is_a_shared_bias(read, expr):
            return True
        return len(expr.nodes) > MAX_NODES // 2 or (expr.dtype.is_floating_point and self._cost(expr) > _MAX_BIAS_COST)

    def _is_a_shared_bias(self, read: Read, expr: Expr) -> bool:
        """Whether many items would each work out a bias that is squashed, or chosen by long tests that hide no key."""
        scores, fills = example(self.anchor), [x.value for x in expr.args[1:] if x.is_const]
        squashed = expr.op in ("sigmoid", "tanh") and expr.has("load")
        chosen = expr.op == "where" and len(expr.nodes) > _MAX_TEST_NODES and HIDDEN < min(fills, default=0) < -1
        if not (isinstance(scores, torch.Tensor) and expr.dtype.is_floating_point and (squashed or chosen)):
            return False
        shared = _SHARERS * hint(example(read.node).numel()) <= hint(scores.numel())
        return shared and not set(used([expr])).isdisjoint(leaves(self.key))

    def _gathers(self, at: Sequence[Index]) -> bool:
        """Whether an index mixes the keys with another axis."""
        keys = set(leaves(self.key))
        return any(keys & (axes := set(used([i]))) and axes - keys for i in at)

    def _cost(self, expr: Expr) -> int:
        """Estimates the instructions that an expression takes for each score.

        Predicates are free, as they become the mask.
        """
        if expr.dtype == torch.bool or set(used([expr])).isdisjoint(self.key):
            return 0
        if expr.op == "load":
            indirect = any(arg.has("load") and self._cost(arg) for arg in expr.args)
            return _GATHER_COST if indirect else _LOAD_COST + sum(map(self._cost, expr.args))
        return (OPS[expr.op].cost if expr.op in OPS else 0) + sum(map(self._cost, expr.args))

    def check(self, node: fx.Node) -> None:
        value = local(example(node))
        if type(value) is not FakeTensor or torch._C._functorch.is_functorch_wrapped_tensor(value):
            raise Stop("it is a tensor subclass, or lies under a torch.func transform", node)
        if value.layout != torch.strided or value.is_nested or value.is_complex() or value.is_quantized:
            raise Stop("it is not a dense tensor of real numbers", node)
        narrow = value.is_floating_point() and value.element_size() == 1
        if (narrow and not self._bytes) or not self.memory.is_legible(node):
            raise Stop("it is held in 8 bits, or its shape is changed in place", node)

    def can_capture(self, read: Read) -> bool:
        """Whether the tensor is still as it was read when the result is due, and within the kernel's reach."""
        value = example(read.node)
        reachable = value.device == self.device or value.ndim == 0
        return reachable and self.memory.last_write(read.node, self.end) < read.time

    def capture(self, read: Read) -> Expr:
        self.check(read.node)
        if not self.can_capture(read):
            raise Stop("it is overwritten before the attention ends, or lies on another device", read.node)
        return make("load", tuple(map(position, read.at)), example(read.node).dtype, read.node)
