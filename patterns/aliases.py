"""Which writes can reach a tensor after a site has read or made it: those of the graph, and those of its caller."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from attnfuse.patterns.memory import local, memory_of, overwritten, storages
from attnfuse.patterns.nodes import example, hint, name, shape, symbolic, written
from attnfuse.patterns.sites import reads_only_the_shape

# A compiler drops these where they change nothing, and then their result is their argument's memory.
_COPIES = {
    *("clone", "contiguous", "reshape", "reshape_as", "flatten", "ravel", "positive", "pos", "repeat", "tile"),
    *("to", "to_copy", "type", "type_as", "float", "half", "bfloat16", "double", "convert_element_type"),
    *("cat", "concat", "concatenate", "stack", "pad", "constant_pad_nd", "dropout", "view_copy", "alias_copy"),
}
_ASSIGNMENTS = {"copy", "setitem", "slice_scatter"}
_NEUTRAL = {
    **dict.fromkeys(("add", "iadd", "sub", "isub", "subtract"), 0),
    **dict.fromkeys(("mul", "imul", "multiply", "div", "divide", "truediv", "itruediv", "true_divide", "pow"), 1),
}


class Writer(Enum):
    GRAPH = "graph"
    CALLER = "caller"  # and perhaps the graph too


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), torch.Tensor) and not example(node).is_nested


def _same_count(a: fx.Node, b: fx.Node) -> bool:
    return math.prod(shape(a)) == math.prod(shape(b))


def _bodies(node: fx.Node) -> list[fx.Graph]:
    """The graphs that a higher-order operator runs in the forward pass."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return []
    names = [str(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    found = [getattr(node.graph.owning_module, target, None) for target in names]
    graphs = [body.graph for body in found if isinstance(body, fx.GraphModule)]
    return graphs[:1] if name(node) == "autograd_function_apply" else graphs


def saved_by_eager(result: fx.Node, sources: Sequence[fx.Node]) -> set[Hashable]:
    """The memory that autograd keeps for the steps from `sources` to `result`. It refuses later writes to that.

    One that it keeps for only some of the sources in it is left out: a write through `.data` may reach the others.
    """

    def places(values: Any) -> set[tuple[Hashable, int]]:
        given = [x for x in values if isinstance(x, torch.Tensor)]
        return {(storage, hint(local(x).storage_offset())) for x in given for storage in memory_of(x)}

    def steps(values: Any) -> list[Any]:
        return [x.grad_fn for x in tree_leaves(values) if isinstance(x, torch.Tensor)]

    found: set[tuple[Hashable, int]] = set()
    work, seen = steps(example(result)), {None, *steps(list(map(example, sources)))}
    for step in work:
        if step not in seen:
            seen.add(step)
            work += [earlier for earlier, _ in step.next_functions]
            saved = tree_leaves([getattr(step, field) for field in dir(step) if field.startswith("_raw_saved_")])
            found |= places([x.data for x in saved if x is not None])
    return {storage for storage, _ in found} - {storage for storage, _ in places(map(example, sources)) - found}


class Aliases:
    """Which tensors may share memory, in a whole graph with the regions inside it, before any site is replaced."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._clock = graph, 0
        self._times: dict[fx.Node, int] = {}
        self._checkpoints: set[fx.Graph] = set()
        self._writes: dict[Hashable, int] = {}  # the time of the last
        self._renewals: dict[Hashable, int] = {}  # of the last write that computes every element anew
        self._same: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._merged: dict[Hashable, set[Hashable]] = defaultdict(set)  # or the same once idle steps are dropped
        self._varying: set[Hashable] = set()  # what depends on the inputs' values
        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        self._inputs, self._outputs = _dtypes(inputs), _dtypes(graph.output_node().all_input_nodes)
        self._read(graph)

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._times

    def is_whole(self, graph: fx.Graph) -> bool:
        return graph is self._graph

    @property
    def exposed(self) -> list[Hashable]:
        """The memory of the graph's inputs and outputs."""
        return [*self._inputs, *self._outputs]

    def writer(self, tensor: fx.Node, site: fx.Node, refused: Iterable[Hashable] = ()) -> Writer | None:
        """Returns who may write to `tensor` after the node `site`.

        The caller may not write to the memory that is `refused`.
        """
        time, same = self._times[site], _reach(storages(tensor), self._same)
        writes = self._is_written(same, time)
        reachable = _reach(storages(tensor), self._merged).difference(() if writes else refused)
        for storage in reachable:
            returned = self._renewals.get(storage, -1) <= time and self._outputs.get(storage)
            dtypes = self._inputs.get(storage) or returned
            if dtypes and (storage in same or example(tensor).dtype in dtypes):
                return Writer.CALLER
        return Writer.GRAPH if writes else None

    def writer_of_operand(self, tensor: fx.Node, site: fx.Node, refused: Iterable[Hashable]) -> Writer | None:
        """Does what `writer` does, but knows that a checkpoint computes its saved tensors again, out of the caller's
        reach.
        """
        if site.graph not in self._checkpoints:
            return self.writer(tensor, site, refused)
        return Writer.GRAPH if self._is_written(_reach(storages(tensor), self._same), self._times[site]) else None

    def _is_written(self, memory: set[Hashable], after: int) -> bool:
        return any(self._writes.get(storage, -1) > after for storage in memory)

    def _read(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            self._clock += 1
            self._times.setdefault(node, self._clock)
            bodies = _bodies(node)
            for body in bodies:
                self._enter(node, body)
            passed = self._passed_on(node)
            targets = [] if bodies else written(node)
            for storage in set().union(*map(storages, targets)):
                self._writes[storage] = self._clock
            if not passed and (target := overwritten(node)) is not None and _computes(node, target):
                self._renewals.update(dict.fromkeys(storages(target), self._clock))
            made = storages(node).union(*map(storages, targets))
            for source in passed:
                _join(made, storages(source), self._merged)
            read = (x for x in node.all_input_nodes if not reads_only_the_shape(node, x))
            if not node.op.startswith("call") or any(map(self._varies, read)):
                self._varying |= made

    def _enter(self, node: fx.Node, body: fx.Graph) -> None:
        self._read(body)
        if name(node) == "tag_activation_checkpoint":
            self._checkpoints.add(body)
        given = [x for x in tree_leaves(node.args) if _is_tensor(x)]
        taken = list(filter(_is_tensor, body.find_nodes(op="placeholder")))
        returned = [example(x) for x in tree_leaves(body.output_node().args)]
        pairs = [(example(a), example(b)) for a, b in zip(reversed(given), reversed(taken), strict=False)]
        for a, b in (*pairs, *zip(tree_leaves(example(node)), returned, strict=False)):
            _join(memory_of(a), memory_of(b), self._same, self._merged)

    def _varies(self, node: fx.Node) -> bool:
        return not self._varying.isdisjoint(storages(node))

    def _passed_on(self, node: fx.Node) -> list[fx.Node]:
        """The arguments whose values a node may hand on unchanged."""
        called = name(node).strip("_") if node.op.startswith("call") else ""
        tensors = [x for x in node.all_input_nodes if _is_tensor(x) and not reads_only_the_shape(node, x)]
        if called in _ASSIGNMENTS:
            return [x for x in tensors[1:] if _same_count(x, tensors[0])]
        if not _is_tensor(node):
            return []
        if called in _COPIES:
            filled = [x for x in tensors if 0 not in shape(x)]
            return filled if len(set().union(*map(storages, filled))) == 1 else []
        if called in _NEUTRAL and all(x == _NEUTRAL[called] for x in node.args if isinstance(x, int | float)):
            varying = list(filter(self._varies, tensors))
            return [x for x in varying if len(varying) == 1 and _same_count(x, node)]
        return []


def _computes(node: fx.Node, target: fx.Node) -> bool:
    """Whether an in-place operator does arithmetic on all of a storage, and not on a view of a part of it."""
    value = local(example(target))
    whole = symbolic(value.untyped_storage().nbytes()) - symbolic(value.numel()) * value.element_size()
    return name(node).strip("_") in _NEUTRAL and whole.expand() == 0


def _dtypes(nodes: Iterable[fx.Node]) -> dict[Hashable, set[torch.dtype]]:
    found = defaultdict(set)
    for value in (x for node in nodes for x in tree_leaves(example(node))):
        for storage in memory_of(value):
            found[storage].add(value.dtype)
    return dict(found)


def _join(a: set[Hashable], b: set[Hashable], *relations: dict[Hashable, set[Hashable]]) -> None:
    for edges in relations:
        for these, those in ((a, b), (b, a)):
            for storage in these:
                edges[storage] |= those


def _reach(start: set[Hashable], edges: dict[Hashable, set[Hashable]]) -> set[Hashable]:
    found, work = set(start), list(start)
    while work:
        new = edges.get(work.pop(), set()) - found
        found |= new
        work += new
    return found
