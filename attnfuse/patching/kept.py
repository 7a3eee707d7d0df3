"""Handles tensors that leave a graph and are also used in it, such as those that a hook, a cache or the module keeps.

To autograd a compiled graph is one node, so no gradient would pass through them.
"""

import copy
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from attnfuse.patching.sharing import Built
from attnfuse.patterns.nodes import example, is_known, name, with_example, written
from attnfuse.rewriter.checkpoints import uncompiled
from attnfuse.rewriter.reruns import duplicate

BYPASSED = "a hook or the module keeps a tensor that would get no gradient from the fused operator"
# Each dropout, with the rank that its argument must have to come back as it is, or 0 for any.
_DROPOUTS = dict.fromkeys(("dropout", "dropout2d", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"), 0)
_DROPOUTS |= {"dropout1d": 3, "dropout3d": 5}


def _results(graph: fx.Graph) -> list[fx.Node]:
    results: list[fx.Node] = []
    fx.map_arg(graph.output_node().args, results.append)
    return results


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    waiting = [node]
    while waiting:
        new = set(waiting.pop().all_input_nodes) - found
        found |= new
        waiting += new
    return found


def _may_pass_gradients(node: fx.Node) -> bool:
    values = tree_leaves(example(node))
    return name(node) != "detach" and any(isinstance(x, Tensor) and x.is_floating_point() for x in values)


def _is_idle_dropout(node: fx.Node) -> bool:
    """Returns whether a node is a dropout that returns its own argument, although a trace of torch 2.11 shows a
    copy.
    """
    if name(node) not in _DROPOUTS or not is_known(node) or _DROPOUTS[name(node)] not in (0, example(node).ndim):
        return False
    given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    return given.get("p") == 0 or given.get("training", given.get("train", "alpha" not in name(node))) is False


def _unify(graph: fx.Graph) -> None:
    """Merges the nodes that stand for the same tensor. `x.float()` may return x itself, and `x.relu_()` always does."""
    stands_for: dict[int, int] = {}
    latest: dict[int, fx.Node] = {}

    def tensor(node: fx.Node) -> int:
        return stands_for.get(id(example(node)), id(example(node)))

    for node in list(graph.nodes):
        for source in node.all_input_nodes:
            node.replace_input_with(source, latest.get(tensor(source), source))
        if not isinstance(example(node), Tensor):
            continue
        if _is_idle_dropout(node):
            stands_for[id(example(node))] = tensor(node.all_input_nodes[0])
        if same := [x for x in node.all_input_nodes if tensor(x) == tensor(node)]:
            if written(node) or name(node) == "detach_":
                latest[tensor(node)] = node
            else:
                node.replace_all_uses_with(same[0])
                graph.erase_node(node)


class Kept:
    """The kept tensors of a graph.

    It is made on a copy of the graph before that is rewritten, and is true if there are any.

    A reentrant checkpoint first runs without gradients, and its two runs must draw alike. So where the graph
    `may_run_again`, every floating-point tensor counts.
    """

    def __init__(self, module: fx.GraphModule, may_run_again: bool) -> None:
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                _unify(each.graph)
                each.recompile()
        self._module, self._nodes = module, set(module.graph.nodes)
        self._counts: Callable[[Tensor], bool] = (
            Tensor.is_floating_point if may_run_again else lambda x: x.requires_grad
        )
        results = _results(module.graph)
        inner = list(filter(None, map(self._in_its_region, results)))
        self._places = [at for at, x in enumerate(results) if x.op != "placeholder" and self._is_used(x, results)]
        self._in_a_region = any(self._is_used(node, inner) for node in inner)

    def __bool__(self) -> bool:
        return bool(self._places) or self._in_a_region

    def shield(self) -> None:
        """Puts each kept tensor behind an operator that returns its argument, and that matching does not look
        through.
        """
        graph = self._module.graph
        for kept in {_results(graph)[at] for at in self._places}:
            with graph.inserting_after(kept):
                shield = graph.call_function(torch.ops.aten.resolve_neg.default, (kept,))
            shield.meta = with_example(kept.meta, example(kept))
            kept.replace_all_uses_with(shield)
            shield.args = (kept,)
            self._nodes.add(shield)
        self._module.recompile()

    def is_bypassed(self) -> bool:
        """Returns whether the rewritten graph may read from before a kept tensor, as from the base of a kept view."""
        results = _results(self._module.graph)
        # Their examples were made without gradients.
        new = [node for node in self._module.graph.nodes if node not in self._nodes and _may_pass_gradients(node)]
        for kept in (results[at] for at in self._places):
            before = _ancestors(kept)
            read = {x for node in new if node is not kept and node not in before for x in node.all_input_nodes}
            if any(map(self._has_gradient, read & before)):
                return True
        return self._in_a_region

    def _is_used(self, node: fx.Node, results: list[fx.Node]) -> bool:
        """Returns whether a result also passes a gradient inside the graph, or is returned twice and so comes back
        as two tensors.
        """
        users = (user for user in node.users if user.op != "output" and name(user) != "detach")
        used = results.count(node) > 1 or any(map(self._has_gradient, users))
        return isinstance(example(node), Tensor) and self._has_gradient(node) and used

    def _has_gradient(self, node: fx.Node) -> bool:
        """Returns whether a node may carry a gradient. A node with no value, such as an assignment, is taken to."""
        value = example(node)
        values: Iterable[object] = value if isinstance(value, list | tuple) else [value]
        return value is None or any(isinstance(x, Tensor) and self._counts(x) for x in values)

    def _in_its_region(self, node: fx.Node) -> fx.Node | None:
        """Returns the node inside a checkpoint that gives this result, or None if it comes from no checkpoint."""
        region, at = node.args if node.target is operator.getitem else (None, None)
        if not isinstance(region, fx.Node) or name(region) != "tag_activation_checkpoint":
            return None
        body: Any = self._module.get_submodule(str(region.all_input_nodes[0].target))
        return body.graph.output_node().args[0][at]


def keep(graph: fx.GraphModule, may_run_again: bool, rewrite: Callable[..., Built]) -> Built:
    """Fuses the graph if each kept tensor can stay on the gradient's way. `graph` itself does not change."""
    for shielded in (False, True):  # a shield on the probabilities would hide why their site is left alone
        module = copy.deepcopy(graph)
        kept = Kept(module, may_run_again)
        if shielded:
            kept.shield()
        compiled, sites = rewrite(module, then=lambda rewritten, *_, **__: uncompiled(duplicate(rewritten)))
        if not any(site.kernel for site in sites) or not kept.is_bypassed():
            return compiled, sites
    return uncompiled(duplicate(graph)), [
        replace(s, kernel=None, reason=BYPASSED, candidates={}) if s.kernel else s for s in sites
    ]
