"""Copies that keep a later write from what a fused backward reads.

Ours reads q, k, v, the captured tensors and the result. The source's mostly reads the weights, and so lets the program
write to many of those.

A tensor that the graph writes to later gets a `clone`, which Inductor drops. An input or an output that eager would not
have saved gets one real copy for the whole graph. So does a returned result, unless the source saves its result too, as
fused SDPA and FlexAttention do, and it is the graph's only differentiable output and no differentiable input is
written. The backward then refuses a write, as the source's does.

A write through `.data` leaves no trace. Eager then combines the old weights with the new values, while we compute the
weights again from the new q and k, so neither gives the gradient of any function. Only a copy of q, k and v in every
call could keep the forward's gradient, and we make none.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.ir import text
from attnfuse.patterns.aliases import Aliases, Writer, saved_by_eager
from attnfuse.patterns.match import Match
from attnfuse.patterns.memory import storages
from attnfuse.patterns.nodes import example, hint, name, shape, symbolic, with_example, written
from attnfuse.rewriter.builder import Builder
from attnfuse.runtime.checkpoints import saves_through_hooks
from attnfuse.runtime.guards import copy
from attnfuse.runtime.library import ops

_SAVED = "attnfuse_saved"
_DOORS = "attnfuse_doors"
_INPUT = -1  # the door of a graph's inputs; those of its outputs are their positions


@dataclass(frozen=True)
class Copies:
    """The copies that one site needs. The site ends in the graph's node `end`."""

    aliases: Aliases
    match: Match
    end: fx.Node
    trains: bool  # in this trace
    open_ended: bool  # whether the graph may be differentiated even if not
    wrapped: bool  # whether the graph is called through `guarded`

    @cached_property
    def _sources(self) -> list[fx.Node]:
        terms = self.match.terms
        return list(dict.fromkeys([*(x.node for term in terms for x in (term.q, term.k)), self.match.v.node]))

    @cached_property
    def _refused(self) -> set[Hashable]:
        return saved_by_eager(self.end, [*self._sources, *self.match.tensors])

    @cached_property
    def _saved_output(self) -> int | None:
        """The one output of the whole graph that is the site's result, if the source saves that as we do.

        Every backward must come through it: one through another output might not need the result, or miss a write.
        """
        graph, result = self.end.graph, self.match.result
        if not (self.wrapped and self.trains and self.aliases.is_whole(graph)):
            return None
        given = {at: x for at, x in enumerate(graph.output_node().args[0]) if isinstance(x, fx.Node)}  # type: ignore[arg-type]
        places = [at for at, x in given.items() if storages(x) & storages(result)]
        if len(places) != 1 or places != [at for at, x in given.items() if _learns(x)] or _writes_to_learner(graph):
            return None
        return None if self.aliases.writer(result, self.end, self._refused) else places[0]

    def writer(self, operand: fx.Node) -> Writer | None:
        saves = self.match.differentiable and (self.trains or self.open_ended)
        if not (saves and isinstance(example(operand), Tensor) and self.aliases.writer(operand, self.end)):
            return None
        return self.aliases.writer_of_operand(operand, self.end, self._refused)

    def operand(self, add: Builder, node: fx.Node) -> fx.Node:
        """Returns an operand, copied if it may be written to later. The layers that share a mask share its copy."""
        return self._copy(add, node, self.writer(node))

    def result(self, add: Builder, node: fx.Node, saved: bool) -> fx.Node:
        """Returns `node`, which takes the place of the site's result, copied if need be.

        `saved` says whether a backward would read its memory.
        """
        writer = self.aliases.writer(self.match.result, self.end)
        if saved and writer and self._saved_output is not None:
            self.end.graph.output_node().meta.setdefault(_SAVED, []).append(self._saved_output)
            return node
        if saved and (self.trains or self.open_ended):
            node = self._copy(add, node, writer)
        if not (writer and "example_value" in self.end.meta):
            return node
        # How a compiled graph takes a write to an output depends on whether that is a view, so keep to the source.
        source = self.match.result
        if self.match.differentiable and (example(source)._is_view() or name(source) in ("matmul", "einsum")):
            return add(torch.ops.aten.view.default, node, list(shape(node)))
        if not example(node)._is_view():
            return node
        if (
            self.trains
        ):  # AOTAutograd would take an `_unsafe_view` for a base, and replay on it the views that led to it
            return add(torch.ops.aten.clone.default, node)
        return add(torch.ops.aten._unsafe_view.default, node, list(shape(node)))

    def note(self, operand: fx.Node) -> None:
        """Marks the input that is saved uncopied as q, k or v, where the source would have saved a view of it."""
        if self.trains and not self.match.is_sdpa:
            for node in operand.graph.find_nodes(op="placeholder"):
                if storages(node) & storages(operand):
                    node.meta[_SAVED] = True

    def size(self, sharers: int) -> sympy.Expr:
        """This site's share of the bytes that are copied at run time."""

        def size(nodes: Sequence[fx.Node]) -> sympy.Expr:
            return sympy.Add(*(_bytes(node) for node in nodes if self.writer(node) is Writer.CALLER))

        if not self.trains:
            return sympy.S.Zero
        escapes = self.aliases.writer(self.match.result, self.end) is Writer.CALLER and self._saved_output is None
        held = [node for node in self._sources if example(node).dtype == self.match.dtype]
        return size(held) + size(self.match.tensors) / sharers + int(escapes) * _bytes(self.match.result)

    def _copy(self, add: Builder, node: fx.Node, writer: Writer | None) -> fx.Node:
        if writer is Writer.CALLER:
            return add((ops.copy if self.trains else ops.copy_if_training).default, node)
        return add(torch.ops.aten.clone.default, node) if writer else node


def _learns(node: fx.Node) -> bool:
    return getattr(example(node), "requires_grad", False)


def _writes_to_learner(graph: fx.Graph) -> bool:
    """Returns whether the graph writes to an input through which a backward may then come."""
    inputs = set().union(*map(storages, graph.find_nodes(op="placeholder")))
    return any(_learns(x) and storages(x) & inputs for node in graph.nodes for x in written(node))


def keeps_its_result(node: fx.Node) -> bool:
    """Whether a node is our operator, with a backward that reads its result."""
    trains = getattr(node.target, "namespace", None) == "attnfuse" and str(node.target).endswith(".train")
    return trains and not text.loads(str(node.args[2])).backward_in_pytorch


def save_inputs_whole(node: fx.Node) -> None:
    """Has the inputs that an operator in an ATen graph reads saved for the backward as they are, and not as views.

    Inductor's views do not count writes with their base, so autograd would miss one that eager refuses too.
    """
    for source in node.all_input_nodes:
        views = []
        while getattr(source.target, "is_view", False) or source.target is operator.getitem:
            views.append(source)
            source = source.all_input_nodes[0]
        for view in views if source.op == "placeholder" else ():
            view.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def _base(node: fx.Node, views: tuple[Any, ...]) -> fx.Node:
    """The node whose memory this one is. The operators in `views` return their argument's without saying so."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = getattr(source.target, "is_view", False) or source.target in views
    return _base(source.all_input_nodes[0], views) if is_view else node


def _is_attention(node: fx.Node) -> bool:
    ours = getattr(node.target, "namespace", None) == "attnfuse" and node.target is not ops.copy.default
    return ours or str(node.target).startswith("aten._scaled_dot_product")


def _operands(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return [x for x in found if isinstance(example(x), Tensor)]


def _doors(graph: fx.Graph, *views: Any) -> dict[fx.Node, list[set[int]]]:
    """Returns, for each operand of each attention's backward, the inputs and outputs by which the caller reaches its
    memory.
    """
    late: set[fx.Node] = set()
    doors: dict[fx.Node, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if (node.op == "placeholder" and "tangents" in str(node.target)) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
        elif node.op == "placeholder":
            doors[node].add(_INPUT)
    for at, node in enumerate(tree_leaves(graph.output_node().args)):
        if isinstance(node, fx.Node) and node not in late:
            doors[_base(node, views)].add(at)
    readers = (node for node in graph.nodes if node in late and _is_attention(node))
    return {node: [doors[_base(x, views)] for x in _operands(node)] for node in readers}


def note_doors(graph: fx.Graph) -> None:
    """Notes the `_doors` of a graph of both passes, before a compiler drops the steps that change nothing."""
    for node, doors in _doors(graph).items():
        node.meta[_DOORS] = doors


def close_new_doors(graph: fx.Graph) -> None:
    """Puts a copy wherever a dropped step has let the caller at memory that an attention's backward reads."""
    inputs: dict[fx.Node, None] = {}
    outputs: set[int] = set()
    for node, doors in _doors(graph, torch.ops.aten._unsafe_view.default).items():
        for x, now, before in zip(_operands(node), doors, node.meta.pop(_DOORS, doors), strict=True):
            if _INPUT not in now:
                outputs |= now - before
            elif _INPUT not in before:
                inputs[x] = None

    @cache
    def copy_of(x: fx.Node) -> fx.Node:
        with graph.inserting_before(next(n for n in graph.nodes if n > x and n.op != "placeholder")):
            made = graph.call_function(ops.copy.default, (x,))
        with example(x).fake_mode:
            made.meta = with_example(x.meta, copy(example(x)))
        return made

    for x in inputs:
        for user in list(filter(_is_attention, x.users)):  # the forward too, or the copy might wait for the backward
            user.replace_input_with(x, copy_of(x))
    if outputs:
        leaves, layout = tree_flatten(graph.output_node().args)
        leaves = [copy_of(x) if at in outputs else x for at, x in enumerate(leaves)]
        graph.output_node().args = tree_unflatten(leaves, layout)


class _Saving(torch.autograd.Function):
    """Saves its result as the source does, so that autograd itself refuses a write, even where it is compiled."""

    @staticmethod
    def forward(ctx: Any, result: Tensor) -> Tensor:
        ctx.save_for_backward(alias := result.detach())  # no view, to which autograd would allow no write at all
        return alias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        _ = ctx.saved_tensors
        return grad


def _watched(result: Tensor) -> Tensor:
    """Returns the result in a form whose later writes autograd notices, or which they cannot harm.

    Inductor's views do not count writes with their base. Under hooks, such as a checkpoint's, eager counts none, so the
    result is cloned.
    """
    if not result.requires_grad:
        return result
    with torch.enable_grad():
        return result.clone() if saves_through_hooks() or type(result) is not Tensor else _Saving.apply(result)


def guarded(compiled: Callable[..., Any], inputs: Sequence[int], outputs: Sequence[int]) -> Callable[..., Any]:
    """Wraps `compiled` so that it gets views of these `inputs`, which a later `x.data = y` leaves as they are.

    Its backward refuses a write to these `outputs`, as the source's does.
    """

    def run(*args: Any) -> Any:
        given = list(args)
        if inputs:
            with torch.enable_grad():  # which the graph may do itself
                for at in inputs:
                    given[at] = given[at][...]
        results = compiled(*given)
        return tuple([_watched(x) if at in outputs else x for at, x in enumerate(results)]) if outputs else results

    return run if inputs or outputs else compiled


def saved_outputs(graph: fx.Graph) -> list[int]:
    return graph.output_node().meta.get(_SAVED, [])  # type: ignore[no-any-return]


def saved_inputs(graph: fx.Graph) -> list[int]:
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [at for at, node in inputs if node.meta.get(_SAVED) and _is_activation(example(node))]


def _is_activation(x: Any) -> bool:
    return type(x) is FakeTensor and not isinstance(x, torch.nn.Parameter)


def _bytes(node: fx.Node) -> sympy.Expr:
    x = example(node)
    return sympy.prod(symbolic(size) for size, step in zip(x.shape, x.stride(), strict=True) if hint(step)) * x.itemsize
