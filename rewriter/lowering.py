"""A shadow of a graph in which the nodes near attention are ATen operators.

Matching reads the shadow, so the graph itself changes only where a site is replaced. Nodes are lowered one at a time
and above autograd: tracing the whole graph again would drop a custom `autograd.Function`'s backward and break
checkpointing.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from attnfuse.patterns import descaling, disguises, flow, indexers, origins, projections, sides, sites
from attnfuse.patterns.axes import is_view
from attnfuse.patterns.lift import rule_name
from attnfuse.patterns.lookups import GATHERS
from attnfuse.patterns.memory import is_dtensor, is_exp_in_place, local, overwritten, storages
from attnfuse.patterns.nodes import (
    AUTOCAST,
    FLEX,
    SYMBOLIC,
    VALUE,
    aten_name,
    example,
    is_assignment,
    is_flex,
    is_known,
    must_run,
    name,
    symbolic,
    with_example,
    written,
)
from attnfuse.patterns.products import PRODUCTS, SDPA, factors
from attnfuse.rewriter import flex
from attnfuse.rewriter.composites import SPELLED_OUT

_MAKE_KEYS = {*origins.CATS, "copy", "slice_scatter"}


def _is_plain(value: Any) -> bool:
    value = local(value)
    if type(value) is FakeTensor:
        wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
        return value.layout == torch.strided and not value.is_nested and not wrapped
    return isinstance(value, (*SYMBOLIC, int, float, torch.dtype, torch.device, torch.Size))


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, tuple(map(symbolic, (*value.shape, *value.stride())))
    if isinstance(value, fx.GraphModule):
        return value
    return symbolic(value) if isinstance(value, SYMBOLIC) else repr(value)


def _is_graph(node: fx.Node) -> bool:
    return node.op == "get_attr" and not isinstance(example(node), torch.Tensor)


def _blank(value: Any) -> Any:
    """Returns an empty tensor like `value` in the present fake mode. Dynamo's example values belong to another one."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def _fake_mode(node: fx.Node) -> FakeTensorMode:
    return next(value for value in map(local, tree_leaves(example(node))) if isinstance(value, FakeTensor)).fake_mode


def _distributes(node: fx.Node, template: fx.GraphModule) -> bool:
    """Whether a template, which was traced on plain tensors, does with DTensors what its node does."""
    values, results = list(map(example, node.all_input_nodes)), tree_leaves(example(node))
    if not any(map(is_dtensor, (*values, *results))):
        return True
    if not any(map(is_dtensor, values)) or not all(map(is_dtensor, results)):
        return False
    if sum(part.op == "call_function" for part in template.graph.nodes) <= 1:
        return True
    try:
        found = tree_leaves(template(*(values[at] for at in template.meta["sources"])))
        return [x.placements for x in found] == [x.placements for x in results]
    except Exception:  # a part has no sharding rule, or makes a plain tensor
        return False


def autocast_regions(graph: fx.Graph) -> Iterator[tuple[fx.Node, tuple[tuple, ...]]]:
    """Yields each node with the arguments of the autocast regions that it lies in."""
    entered: dict[fx.Node, tuple] = {}
    for node in graph.nodes:
        if node.target is torch.amp.autocast_mode._enter_autocast:
            entered[node] = node.args
        elif node.target is torch.amp.autocast_mode._exit_autocast:
            entered.pop(node.all_input_nodes[0], None)
        yield node, tuple(entered.values())


class Shadow:
    """The shadow of one graph.

    `outer` holds the autocast regions around it, and with `indexing` it serves the indexers.
    """

    def __init__(self, module: fx.GraphModule, outer: tuple[tuple, ...] = (), indexing: bool = False) -> None:
        self.module = module
        self.graph = fx.Graph(owning_module=module)
        self.origin: dict[fx.Node, fx.Node] = {}  # shadow node -> the node that it is, or is a part of
        self.parts: dict[fx.Node, list[fx.Node]] = {}  # the reverse, for nodes that were lowered
        self._real: dict[fx.Node, fx.Node] = {}
        self._results: dict[fx.Node, Any] = {}
        self._lowered: dict[fx.Node, fx.Node] = {}
        self._templates: dict[Hashable, fx.GraphModule | None] = {}
        self._regions: dict[fx.Node, tuple[tuple, ...]] = {}
        self._writers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        self._names: dict[fx.Node, list[fx.Node]] = {}  # the nodes that stand for one tensor, as it is written to
        self._visited: set[tuple[fx.Node, str]] = set()
        self._sketched: dict[fx.Node, fx.Node] = {}  # each with the node in front of which it was added
        copies: dict[fx.Node, fx.Node] = {}
        for node, regions in autocast_regions(module.graph):
            copy = copies[node] = self.graph.node_copy(node, copies.__getitem__)
            self.origin[copy] = self._real[copy] = node
            self._regions[copy] = outer + regions
            for storage in set().union(*map(storages, written(node))):
                self._writers[storage].append(copy)
            if (target := overwritten(node)) is not None:  # later readers get their value from the write
                names = self._names[node] = self._names.setdefault(target, [target])
                names.append(node)
                copies.update(dict.fromkeys(names, copy))
        self.picks = self._lower_indexers() if indexing else []
        if not indexing:
            self._lower_attention()

    def _lower_indexers(self) -> list[fx.Node]:
        """Lowers the nodes around each indexer.

        Its sum over heads looks like a product whose factors are scores too.
        """
        wholes = [self.origin[self._lower(node)] for node in list(filter(indexers.may_be_one, self.graph.nodes))]
        anchors = [x for x in self.graph.nodes if self.origin[x] in wholes and name(x) in indexers.PICKS]
        for _ in range(2):
            sums = (x for x, role in self._visited if role == "scores" and rule_name(x) in (*PRODUCTS, *indexers.SUMS))
            self._spread(*(x for node in (*anchors, *sums) for x in node.all_input_nodes), roles=("scores",))
        for node in [user for anchor in anchors for result in anchor.users for user in result.users]:
            self._lower(node)
        return anchors

    def _lower_attention(self) -> None:
        for node in list(filter(sites.may_hold_an_anchor, self.graph.nodes)):
            self._lower(node)
        for node in list(filter(sites.may_hold_an_anchor, self.graph.nodes)):
            self._spread(node)
            if products := disguises.unmask(node):
                self._visited -= {(product, role) for product in products for role in ("scores", "weights")}
                self._spread(*products)
        self._spread_over_merges()

    def real(self, node: fx.Node) -> fx.Node:
        """The graph's node for a shadow node. If that is a part of a larger node, the parts replace the whole."""
        if node not in self._real and node in self._sketched:
            for source in node.all_input_nodes:
                self.real(source)
            with self.module.graph.inserting_before(self.real(self._sketched[node])):
                self._real[node] = self.module.graph.node_copy(node, self.real)
        if node not in self._real:
            whole = self.origin[node]
            with self.module.graph.inserting_before(whole):
                copies: dict[fx.Node, fx.Node] = {}
                for part in self.parts[whole]:
                    copies[part] = self.module.graph.node_copy(part, lambda n: copies.get(n) or self._real[n])
            results = fx.map_arg(self._results[whole], lambda n: copies.get(n) or self._real[n])
            for old, new in _outputs(whole, results):
                self.replace(old, new, final=False)
            self._real.update(copies)
            self.parts.pop(whole)
            self.module.graph.erase_node(whole)
        return self._real[node]

    def sketch(self, node: fx.Node, place: fx.Node, like: fx.Node) -> None:
        """Takes in a node that was added to the shadow in front of `place`. The graph gets it only from `real`."""
        self._sketched[node], self.origin[node] = place, self.origin[like]

    def carrier(self, node: fx.Node) -> fx.Node:
        """The graph's node that has a shadow node's value, or else the one that it is a part of."""
        return self._real.get(node) or self.origin[node]

    def replace(self, old: fx.Node, new: fx.Node | None, final: bool = True) -> None:
        """Makes the readers of the graph's node `old` read `new`. If `final`, a write by `old` goes too."""
        names = self._names.get(old, [old])
        targets = names[: names.index(old)] if new is not None and final else []
        for target in targets:
            target.replace_all_uses_with(old, lambda user: user > old)
        if new is not None:
            names[names.index(old)] = new
            self._names[new] = names
            old.replace_all_uses_with(new)
            new.meta = with_example(old.meta, example(old))  # later views and writes name the memory of that value
            self._real.update({shadow: new for shadow, real in self._real.items() if real is old})
        if targets or (old.target is operator.getitem and old not in self.parts):
            self.module.graph.erase_node(old)

    def adopt(self, node: fx.Node) -> fx.Node:
        """Lets a node that was added to the graph stand where a shadow node is expected."""
        self._real[node] = node
        return node

    def is_removable(self, node: fx.Node) -> bool:
        """Whether the parts of a graph's node show it to have no side effect, whatever its name suggests."""
        return node in self.parts and not any(must_run(part) for part in self.parts[node] if aten_name(part))

    def _spread(self, *starts: fx.Node, roles: Sequence[str] = ("scores", "weights")) -> None:
        """Lowers what matching may look through: back over the scores and operands, on over the weights and result."""
        work = [(node, role) for node in starts for role in roles]
        while work:
            node, role = work.pop()
            node = self._lower(node)
            if (node, role) in self._visited:
                continue
            self._visited.add((node, role))
            fused, product = aten_name(node) in SDPA, rule_name(node) in PRODUCTS
            if role in ("scores", "side"):
                work += [(user, "side") for user in node.users if sides.may_be_reduced(user)]
            if role in ("scores", "operand"):
                work += [(writer, role) for storage in storages(node) for writer in self._writers.get(storage, ())]
                if role == "scores" and (fused or product):
                    operands = node.all_input_nodes[:3] if fused else factors(node)
                    masks = [*node.args[3:], *node.kwargs.values()] if fused else node.all_input_nodes
                    work += [(n, "operand") for n in operands]
                    work += [(n, "scores") for n in masks if isinstance(n, fx.Node) and (fused or n not in operands)]
                elif role == "operand" and (held := descaling.held_sides(node)):
                    work += [(n, role if n in held else "scores") for n in node.all_input_nodes]
                elif sites.is_followed(node) and (role == "scores" or is_view(node) or _scales(node)):
                    work += [(n, role if getattr(example(n), "ndim", 0) else "scores") for n in node.all_input_nodes]
                elif role == "operand" and (source := origins.source_of(node)) is not None:
                    tables = node.all_input_nodes[1:] if aten_name(node) in GATHERS else []
                    work += [(source, role), *((table, "scores") for table in tables)]
                elif role == "operand" and (
                    aten_name(node) in _MAKE_KEYS or is_assignment(node) or projections.is_step(node)
                ):
                    work += [(n, role) for n in node.all_input_nodes]
            elif role == "weights" and (fused or product):
                work += [(node, "scores"), (node, "result")]
            elif role == "weights" and sites.is_followed(node):
                work += [(node, "scores"), *((user, role) for user in _takers(node))]
            elif role == "weights" and flow.is_step(node):
                work += [(user, role) for user in _takers(node)]
            elif role == "after" and aten_name(node) == "copy":
                work.append((node.all_input_nodes[0], "operand"))
            elif role == "result":
                work += [(user, "after") for user in node.users]
            elif role == "after" and (
                is_view(node) or rule_name(node).endswith("[0]") or aten_name(node) in ("div", "mul")
            ):
                work.append((node, "result"))

    def _spread_over_merges(self) -> None:
        """Lowers what may merge chunks of keys: all that follows an `exp` or a log-sum-exp, and what that reads."""
        exps = (x for x in self.graph.nodes if aten_name(x) in sites.EXPONENTIALS and sites.may_hold_an_anchor(x))
        sums = (x for x in self.graph.nodes if aten_name(x) == "logsumexp" and (x, "side") in self._visited)
        work = [(node, True) for node in (*exps, *sums)]
        seen = set()
        while work:
            node, onward = work.pop()
            if ((node := self._lower(node)), onward) not in seen:
                seen.add((node, onward))
                if flow.is_step(node) or (onward and sites.is_product(node)):
                    work += [(source, False) for source in node.all_input_nodes]
                if onward and (flow.is_step(node) or sites.is_product(node)):
                    work += [(user, True) for user in _takers(node)]

    def _lower(self, node: fx.Node) -> fx.Node:
        """The shadow node that stands for `node` from now on."""
        while node in self._lowered and self._lowered[node] is not node:
            node = self._lowered[node]
        if node in self._lowered:
            return node
        if node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list):
            self._lower(node.all_input_nodes[0])
            return self._lower(node) if self._lowered.setdefault(node, node) is not node else node
        self._lowered[node] = node
        with contextlib.ExitStack() as stack:
            for region in self._regions.get(node, ()):
                stack.enter_context(torch.autocast(*region))
            tensors = [value for value in tree_leaves(example(node)) if isinstance(value, torch.Tensor)]
            node.meta[AUTOCAST] = any(
                torch.amp.is_autocast_available(t.device.type) and torch.is_autocast_enabled(t.device.type)
                for t in tensors
            )
            if tensors and all(map(_is_plain, tensors)) and (template := self._template(node)):
                with torch.no_grad(), local(tensors[0]).fake_mode, enable_python_dispatcher():
                    if _distributes(node, template):
                        self._substitute(node, template)
        return self._lower(node)  # a call that does nothing leaves its argument, which may be yet to be lowered

    def _template(self, node: fx.Node) -> fx.GraphModule | None:
        atomic = isinstance(node.target, OpOverload) and node.target not in SPELLED_OUT
        if atomic or not node.op.startswith("call") or not is_known(node):
            return None
        if not isinstance(example(node), torch.Tensor) and any(u.target is not operator.getitem for u in node.users):
            return None
        if node.op == "call_module":
            self._expose_state(node)
        self._expose_sizes(node)
        sources = node.all_input_nodes
        mods = {x: self.module.get_submodule(str(x.target)) for x in sources if is_flex(node) and _is_graph(x)}
        values = [mods[x] if x in mods else example(x) for x in sources]
        if not all(x in mods or _is_plain(example(x)) for x in sources):
            return None
        layout = repr(fx.map_arg((node.args, node.kwargs), lambda n: f"%{sources.index(n)}"))
        key = node.op, node.target, layout, tuple(map(_signature, values)), self._regions[node]
        if key not in self._templates:
            self._templates[key] = self._trace(node, sources, values)
        return self._templates[key]

    def _expose_state(self, node: fx.Node) -> None:
        """Makes a module's parameters and buffers arguments of the node that calls it."""
        called, whole = self.module.get_submodule(str(node.target)), self.origin[node]
        mode = _fake_mode(node)
        state = {}
        for path, tensor in (*called.named_parameters(), *called.named_buffers()):
            with self.graph.inserting_before(node):
                part = state[path] = self.graph.get_attr(f"{node.target}.{path}")
            part.meta[VALUE], self.origin[part] = mode.from_tensor(tensor, static_shapes=True), whole
            self.parts.setdefault(whole, []).append(part)
        node.kwargs = {**node.kwargs, "attnfuse_state": state}

    def _expose_sizes(self, node: fx.Node) -> None:
        """Spells out an argument that is a whole shape, so that its symbols can be traced."""

        def spelled(source: fx.Node) -> Any:
            sizes, whole = example(source), self.origin[node]
            if not isinstance(sizes, torch.Size | tuple) or not all(isinstance(n, int | torch.SymInt) for n in sizes):
                return source
            found: list[Any] = list(sizes)
            for dim in (dim for dim, size in enumerate(sizes) if isinstance(size, torch.SymInt)):
                with self.graph.inserting_before(node):
                    part = found[dim] = self.graph.call_function(operator.getitem, (source, dim))
                part.meta[VALUE], self.origin[part], self._lowered[part] = sizes[dim], whole, part
                self.parts.setdefault(whole, []).append(part)
            return tuple(found)

        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), spelled)

    def _trace(self, node: fx.Node, sources: list[fx.Node], values: list[Any]) -> fx.GraphModule | None:
        traceable = [at for at, value in enumerate(values) if isinstance(value, (torch.Tensor, *SYMBOLIC))]

        def call(*traced: Any) -> Any:
            given = dict(zip(sources, values, strict=True)) | {
                sources[at]: x for at, x in zip(traceable, traced, strict=True)
            }
            filled: Any = fx.map_arg((node.args, node.kwargs), given.__getitem__)
            args, kwargs = filled
            if node.op == "call_method":
                return getattr(args[0], str(node.target))(*args[1:], **kwargs)
            if node.op == "call_module":
                kwargs = dict(kwargs)
                state = dict(kwargs.pop("attnfuse_state"))
                return torch.func.functional_call(
                    self.module.get_submodule(str(node.target)), state, tuple(args), kwargs
                )
            if node.target is torch.tensor and isinstance(args[0], (int, float, *SYMBOLIC)):
                return torch.full((), args[0], dtype=example(node).dtype, device=example(node).device)
            if is_exp_in_place(node):
                return args[0].exp_()
            assert callable(node.target)
            if is_flex(node):
                return flex.written_out(*args, **kwargs)
            return SPELLED_OUT.get(node.target, node.target)(*args, **kwargs)

        mode = detect_fake_mode() or _fake_mode(node)
        try:
            with torch.no_grad(), mode:
                traced = make_fx(call, pre_dispatch=True)(*(_blank(values[at]) for at in traceable))
        except Exception:  # a node that cannot be traced stays opaque, and matching says so if it stops there
            return None
        if traced.graph.find_nodes(op="get_attr"):
            return None
        traced.graph.eliminate_dead_code()
        traced.meta["sources"] = traceable
        return traced

    def _substitute(self, node: fx.Node, template: fx.GraphModule) -> None:
        whole, sources = self.origin[node], node.all_input_nodes
        placeholders = template.graph.find_nodes(op="placeholder")
        copies = {inner: sources[at] for inner, at in zip(placeholders, template.meta["sources"], strict=True)}
        returned = template.graph.output_node().args[0]
        parts = self.parts.setdefault(whole, [])
        for inner in (inner for inner in template.graph.nodes if inner.op == "call_function"):
            with self.graph.inserting_before(node):
                part = copies[inner] = self.graph.node_copy(inner, copies.__getitem__)
            args, kwargs = fx.map_arg((part.args, part.kwargs), example)
            # Running a part again shows which tensors share memory. The last has its value already.
            value = example(node) if inner is returned else args[0] if written(part) else inner.target(*args, **kwargs)
            part.meta = with_example(node.meta, value) | {FLEX: is_flex(node)}
            self.origin[part], self._lowered[part] = whole, part
            parts.append(part)
        results = self._results[whole] = fx.map_arg(returned, copies.__getitem__)
        for old, new in _outputs(node, results):
            if new is not None:
                old.replace_all_uses_with(new)
                self._lowered[old] = new
                if new in parts:
                    new.meta = with_example(new.meta, example(old))
                    self._real[new] = self._real[old]
            if old is not node:
                self.graph.erase_node(old)
        self.graph.erase_node(node)


def _outputs(node: fx.Node, results: Any) -> list[tuple[fx.Node, fx.Node | None]]:
    """The nodes that carry the results of `node`, each with its new source."""
    if isinstance(results, fx.Node):
        return [(node, results)]
    return [(user, results[user.args[1]]) for user in node.users]


def _takers(node: fx.Node) -> list[fx.Node]:
    """The readers of a node. For one that cuts it, those are the pieces."""
    return [x for user in node.users for x in (user.users if name(user) in origins.CUTS else [user])]


def _scales(node: fx.Node) -> bool:
    tensors = [n for n in node.all_input_nodes if getattr(example(n), "ndim", 0)]
    return aten_name(node) in ("mul", "div") and len(tensors) == 1
