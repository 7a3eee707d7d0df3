"""Adds nodes to a graph, each with its example value, and each only once however many sites ask for it."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._sympy.functions import FloorDiv

from attnfuse.ir.plan import LINE
from attnfuse.patterns.axes import Run, extent, leaves, used
from attnfuse.patterns.memory import local
from attnfuse.patterns.nodes import dim_order, example, hint, shape, symbolic, with_example

aten = torch.ops.aten
_IDLE_IF_NOTHING_CHANGES = (aten.to.dtype, aten.reshape.default, aten.expand.default, aten.narrow.default)
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}
_ROUNDINGS: dict[str, Callable[..., Any]] = {"CeilToInt": math.ceil, "FloorToInt": math.floor, "TruncToInt": math.trunc}


class Builder:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._made: dict[Hashable, fx.Node] = {}
        self._added: list[fx.Node] = []
        self._like: fx.Node | None = None
        self._sizes: dict[sympy.Expr, tuple[fx.Node, int | None]] = {}
        for node in graph.nodes:  # the first node that knows a size
            value = example(node)
            if isinstance(value, torch.SymInt):
                self._sizes.setdefault(symbolic(value), (node, None))
            elif isinstance(value, torch.Tensor) and not value.is_nested:
                for dim, size in enumerate(shape(node)):
                    self._sizes.setdefault(size, (node, dim))

    @contextmanager
    def before(self, node: fx.Node, like: fx.Node | None = None) -> Iterator[None]:
        """Adds nodes in front of `node`, with the origin of `like`. An error takes them all out again."""
        self._like, self._added = like or node, []
        try:
            with self.graph.inserting_before(node):
                yield
        except BaseException:
            for added in reversed(self._added):
                self.graph.erase_node(added)
            self._sizes = {size: known for size, known in self._sizes.items() if known[0] not in self._added}
            self.forget()
            raise

    def forget(self) -> None:
        """Stops reusing the nodes that were made so far. Call it when a tensor that they read has been written to."""
        self._made.clear()

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        key = target, repr((args, kwargs))
        if key not in self._made:
            self._made[key] = self.unshared(target, *args, **kwargs)
        return self._made[key]

    def unshared(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        assert self._like is not None
        values, named = fx.node.map_aggregate((args, kwargs), self._value)  # type: ignore[misc]
        like = local(example(self._like))
        with torch.no_grad(), (like._values if like.is_nested else like).fake_mode, enable_python_dispatcher():
            value = target(*values, **named)
        if target in _IDLE_IF_NOTHING_CHANGES or target is aten.permute.default:
            same = value.dtype == values[0].dtype and tuple(map(symbolic, value.shape)) == shape(args[0])
            if same and (target is not aten.permute.default or args[1] == sorted(args[1])):
                return args[0]
        node = self.graph.call_function(target, *fx.node.map_aggregate((args, kwargs), self._argument))  # type: ignore[misc]
        node.meta = with_example(self._like.meta, value)
        self._added.append(node)
        for dim, size in enumerate(shape(node) if isinstance(value, torch.Tensor) and not value.is_nested else ()):
            if not size.free_symbols <= self._sizes.keys():  # a DTensor's own part has symbols of its own
                self._sizes.setdefault(size, (node, dim))
        return node

    def on(self, device: torch.device, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        """Turns a number, or a scalar on the host, into a tensor on the device, with no copy and no sync."""
        if getattr(example(node), "device", None) == device:
            return node
        return self(aten.mul.Tensor, self(aten.ones.default, [], dtype=dtype, device=device), node)

    def arranged(self, node: fx.Node, dims: Sequence[Run], groups: Sequence[Run], full: Sequence[bool]) -> fx.Node:
        """Views a tensor that has the axes `dims` with one dimension for each of `groups`.

        A group that the tensor lacks gets size 1, unless it must be `full`.
        """
        held, wanted = used(dims), [leaves(group) for group in groups]
        flat = [axis for group in wanted for axis in group]
        node = self(aten.reshape.default, node, [axis.size for axis in held])
        node = self(aten.permute.default, node, [held.index(axis) for axis in flat if axis in held])
        kept = [group if whole or set(group) & set(held) else () for group, whole in zip(wanted, full, strict=True)]
        flat = [axis for group in kept for axis in group]
        if len(flat) > len(held):
            node = self(aten.reshape.default, node, [axis.size if axis in held else 1 for axis in flat])
            node = self(aten.expand.default, node, [axis.size for axis in flat])
        return self(aten.reshape.default, node, [extent(group) for group in kept])

    def innermost(self, node: fx.Node, dim: int) -> fx.Node:
        """Returns the same values with neighbours along `dim` side by side in memory, copying only if it must."""
        value = example(node)
        if hint(value.stride(dim)) == 1 or hint(value.shape[dim]) == 1:
            return node
        moved = self(aten.clone.default, self(aten.movedim.int, node, dim, -1), memory_format=torch.contiguous_format)
        return self(aten.movedim.int, moved, -1, dim)

    def laid_out(self, node: fx.Node, like: torch.Tensor, anew: bool = False) -> fx.Node:
        """Returns `node` with its dimensions in memory in the order of `like`'s.

        It copies if it must, or if told to by `anew`.
        """
        moved = self(aten.permute.default, node, order := dim_order(like))
        if example(moved).is_contiguous() and not anew:
            return node
        moved = self(aten.clone.default, moved, memory_format=torch.contiguous_format)
        return self(aten.permute.default, moved, [order.index(dim) for dim in range(like.ndim)])

    def in_lines(self, node: fx.Node, dim: int) -> fx.Node:
        """Returns a copy in which `dim` is innermost, and padded to a multiple of `LINE` elements.

        What is broadcast stays so.
        """
        sizes = list(shape(node))
        for at in (at for at, step in enumerate(example(node).stride()) if not hint(step)):
            node = self(aten.narrow.default, node, at, 0, 1)
        sizes[dim], length = LINE * FloorDiv(sizes[dim] + LINE - 1, LINE), sizes[dim]
        node = self(aten.constant_pad_nd.default, self(aten.movedim.int, node, dim, -1), [0, sizes[dim] - length])
        node = self(aten.movedim.int, self(aten.contiguous.default, node), -1, dim)
        return self(aten.expand.default, node, sizes)

    def _value(self, arg: Any) -> Any:
        return example(self._argument(arg))

    def _argument(self, arg: Any) -> Any:
        return self.size(arg) if isinstance(arg, sympy.Expr) else arg

    def size(self, size: sympy.Expr) -> fx.Node | int:
        """Returns a size as an int, or as a node that computes it from the graph's inputs."""
        if size.is_Integer:
            return int(size)
        if size in self._sizes and (size.is_Symbol or not size.free_symbols <= self._sizes.keys()):
            node, dim = self._sizes[size]
            return node if dim is None else self(aten.sym_size.int, node, dim)
        if rounding := _ROUNDINGS.get(type(size).__name__):
            return self(rounding, size.args[0])
        numerator, denominator = (size.args[0] if isinstance(size, sympy.floor) else size).as_numer_denom()
        if denominator != 1:
            return self(operator.floordiv, numerator, denominator)
        return reduce(lambda a, b: self(_ARITHMETIC[type(size).__name__], a, b), size.args)  # type: ignore[arg-type,return-value]
