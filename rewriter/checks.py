"""Keeps the range checks of the look-ups that the kernels have taken over, and in which they clamp an index.

A range is proved from the sizes where it can be. Otherwise the graph asserts it, once for all the layers.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes

from attnfuse.ir.build import apply, both, cast, rebuild
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr, const, index, make
from attnfuse.patterns import ranges, sites
from attnfuse.patterns.axes import size_expr
from attnfuse.patterns.match import Matcher
from attnfuse.patterns.memory import is_dtensor, local, storages
from attnfuse.patterns.nodes import FLEX, aten_name, example, is_assignment, measure, must_run, name, shape, written
from attnfuse.patterns.ranges import Demand
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.lowering import Shadow

aten = torch.ops.aten
_TRIED = 1 << 24  # indices that are worth computing at compile time
_CPU = torch.device("cpu")
# Whether the result rises with each operand.
_RISES = {"add": (True, True), "sub": (True, False), "neg": (False,), "cast": (True,)}
_RISES |= dict.fromkeys(("minimum", "maximum", "clamp_min", "clamp_max"), (True, True))

Limits = dict[bool, sympy.Expr]  # the highest index that is allowed under True, and the lowest under False


class _TooMany(Exception):
    """There are more than `_TRIED` indices, which is too many to compute at compile time."""


class _Sizes(dict):
    """The sizes of an `Evaluator`, for expressions that hold their sizes in sympy and not by position."""

    def __init__(self, value: Callable[[sympy.Expr], Any]) -> None:
        self.value = value

    def __missing__(self, size: sympy.Expr) -> Any:
        return self.value(size)


def _rises(expr: Expr) -> tuple[bool, ...]:
    if not all(x.dtype in (torch.int32, torch.int64) for x in (expr, *expr.args)):
        return ()
    if expr.op in ("mul", "floordiv") and expr.args[1].op in ("const", "size"):
        sign = sympy.sympify(expr.args[1].value).is_nonnegative
        return () if sign is None else (sign, True)
    return _RISES.get(expr.op, ())


class _Test:
    """Tests whether indices keep within their limits.

    The work is linear for sums, as in `table[position[:, None] - position]`.
    """

    def __init__(self, extents: Sequence[sympy.Expr], evaluate: Evaluator, most: float = math.inf) -> None:
        self.extents, self.evaluate, self.most = extents, evaluate, most

    def __call__(self, expr: Expr, limits: Limits) -> Any:
        tests = []
        for top, limit in limits.items():
            pair = cast(self._extreme(expr, expr.axes, top), torch.int64), size_expr(limit)
            tests.append(apply("le", torch.bool, *(pair if top else pair[::-1])))
        return self.evaluate.call(aten.reshape.default, self.evaluate(both(*tests)), [])

    def _extreme(self, expr: Expr, axes: frozenset[int], top: bool) -> Expr:
        """Returns the expression's greatest value along these axes if `top`, and otherwise its least."""
        if not (axes := axes & expr.axes):
            return expr
        if expr.op == "index":
            return size_expr(self.extents[expr.value] - 1) if top else const(0)
        if expr.op == "abs" and top:
            expr = apply("maximum", expr.dtype, expr.args[0], apply("neg", expr.dtype, expr.args[0]))
        if rises := _rises(expr):
            joins = expr.op in (("maximum", "clamp_min") if top else ("minimum", "clamp_max"))
            own = axes if joins or len(rises) == 1 else axes - (expr.args[0].axes & expr.args[1].axes)
            args = (self._extreme(arg, own, top == up) for arg, up in zip(expr.args, rises, strict=True))
            expr = rebuild(expr, tuple(args))
        return self._reduced(expr, axes & expr.axes, top) if axes & expr.axes else expr

    def _reduced(self, expr: Expr, axes: frozenset[int], top: bool) -> Expr:
        evaluate: Any = self.evaluate
        if self.most < math.inf and math.prod(evaluate.shape[axis] for axis in expr.axes) > self.most:
            raise _TooMany
        reduce, name = aten.amax.default if top else aten.amin.default, len(evaluate.tensors)
        evaluate.tensors[name] = evaluate.call(reduce, evaluate(expr), sorted(axes), True)
        at = (index(axis) if axis in expr.axes - axes else const(0) for axis in range(len(self.extents)))
        return make("load", tuple(at), expr.dtype, name)


def _computed(graph: fx.Graph, removable: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Returns what `Memory.live` does, less the nodes that are only asked for their shape, which a later pass
    removes.
    """
    found: set[fx.Node] = set()
    read = set().union(*(storages(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")))
    for node in reversed(graph.nodes):
        writes = any(not read.isdisjoint(storages(target)) for target in written(node))
        if node in found or writes or (must_run(node) and not removable(node)):
            sources = [source for source in node.all_input_nodes if not sites.reads_only_the_shape(node, source)]
            found.update([node], sources)
            read.update(*map(storages, sources))
    return found


class Checks:
    """Keeps the range checks of one graph. `guard` makes the graph depend on a condition of its sizes, if it can."""

    def __init__(self, shadow: Shadow, matcher: Matcher, guard: Callable[[sympy.Basic], bool] | None) -> None:
        self.shadow, self.matcher, self.guard = shadow, matcher, guard
        self._done: set[Hashable] = set()

    def keep(self, removable: Callable[[fx.Node], bool], add: Builder) -> None:
        """Adds the checks of the look-ups that nothing reads any more.

        Nodes that are `removable` have no side effect.
        """
        nodes = [node for node in self.matcher.memory.nodes if node in self.matcher.live and ranges.demands(node)]
        nodes = [node for node in nodes if not node.meta.get(FLEX)]  # it checks none, and skips those of hidden blocks
        computed = _computed(self.shadow.module.graph, removable) if nodes else set()
        for node in [node for node in nodes if self.shadow.carrier(node) not in computed]:
            for demand in ranges.demands(node):
                if 0 not in shape(demand.indices if is_assignment(node) else node):
                    self._keep(node, demand, add)

    def _keep(self, node: fx.Node, demand: Demand, add: Builder) -> None:
        memory, device = self.matcher.memory, example(demand.indices).device
        found = ranges.elements(memory, node, demand.indices)
        limits = {False: demand.allowed[0], True: demand.allowed[1]}
        if found:
            reach = ranges.reach(*found)
            slacks = {False: reach[0] - limits[False], True: limits[True] - reach[1]}
            limits = {top: limit for top, limit in limits.items() if not self._is_nonnegative(slacks[top], node)}
        loaded = list(dict.fromkeys(load.value for load in found[0].find("load"))) if found else []
        if not all(_is_plain(example(x), device) for x in loaded) or free_unbacked_symbols(example(demand.indices)):
            found = None
        sources = loaded if found else [demand.indices]
        versions = [memory.last_write(x, memory.position[node]) for x in sources]
        key = (found[0], *found[1]) if found else demand.indices, *limits.items(), *versions
        if not limits or key in self._done:
            return
        self._done.add(key)
        sizes = (*found[1], *limits.values(), *(size.value for size in found[0].find("size"))) if found else ()
        if found and not loaded and not free_unbacked_symbols(sizes):
            tried = self._tried(*found, limits)
            if tried and not any(size.free_symbols for size in sizes):
                return
            device = _CPU if tried is False else device  # the host then raises, and the GPU stays usable
        tensors: dict[Any, Any] = {x: self.shadow.real(x) for x in sources}
        add.forget()
        with add.before(self.shadow.real(node), self.shadow.real(demand.indices) if is_assignment(node) else None):
            if found:
                evaluate = Evaluator(found[1], tensors, _Sizes(lambda size: size), device, add)  # type: ignore[arg-type]
                holds = _Test(found[1], evaluate)(found[0], limits)
            else:
                holds = _all_within(add, tensors[demand.indices], demand.allowed)
            add.unshared(aten._assert_async.msg, holds, _message(node, demand))

    def _is_nonnegative(self, slack: sympy.Expr, node: fx.Node) -> bool:
        if (slack.xreplace(self.matcher.hints) >= 0) is not sympy.true:
            return False
        if slack.is_nonnegative or local(example(node)).fake_mode.shape_env.bound_sympy(slack).lower >= 0:
            return True
        return self.guard is not None and self.guard(slack >= 0)

    def _tried(self, expr: Expr, extents: Sequence[sympy.Expr], limits: Limits) -> bool | None:
        """Whether indices that read no tensor keep their limits at the sizes of this trace."""
        sizes: Any = _Sizes(lambda size: measure(size, self.matcher.hints))
        with contextlib.suppress(_TooMany), _disable_current_modes():
            evaluate = Evaluator([sizes[size] for size in extents], {}, sizes, _CPU)
            return bool(_Test(extents, evaluate, _TRIED)(expr, limits))
        return None


def _is_plain(value: Any, device: torch.device) -> bool:
    return isinstance(value, torch.Tensor) and value.device == device and not is_dtensor(value)


def _all_within(add: Builder, indices: fx.Node, allowed: ranges.Range) -> fx.Node:
    """Adds a test that the indices, as the graph holds them, are all `allowed`.

    Each rank tests its own part of a DTensor.
    """
    if is_dtensor(example(indices)):
        indices = add(_to_local, indices)
    above, below = add(aten.ge.Scalar, indices, allowed[0]), add(aten.le.Scalar, indices, allowed[1])
    return add(aten.all.default, add(aten.logical_and.default, above, below))


def _to_local(x: Any) -> torch.Tensor:
    return x.to_local()


def _message(node: fx.Node, demand: Demand) -> str:
    """Returns the message of a failed check. It goes into C++ and Triton source, so it holds no path."""
    size = demand.allowed[1] + 1
    limit = f"a dimension of size {size}" if size.is_Integer else "its tensor"
    called = aten_name(node) or name(node)
    return f"attnfuse: index out of bounds for {limit}, in a call of `{called}` that feeds attention"
