"""Hands a graph to Inductor with its own attention patterns switched off.

They fuse some graphs wrongly, among them ones that we rightly decline. Inductor's only flag turns off all of its
patterns, so we hide the `exp` of every softmax from them, and put it back once they have run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from attnfuse.cost_model import profiles
from attnfuse.ir.text import source_hash
from attnfuse.patterns.nodes import example
from attnfuse.rewriter import copies, draws

_MARK = "attnfuse_hidden"


def _hide(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
        _retarget(node, torch.ops.prims.exp.default).meta[_MARK] = True


def _reveal(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.prims.exp.default):
        if node.meta.pop(_MARK, False):
            _retarget(node, torch.ops.aten.exp.default)


def _steer_partitioner(graph: fx.Graph) -> None:
    draws.keep(graph)
    for node in graph.nodes:
        if str(node.target).startswith("attnfuse.") and str(node.target).endswith(".train"):
            copies.save_inputs_whole(node)


def _retarget(node: fx.Node, target: Callable[..., Any]) -> fx.Node:
    """Replaces a node with a new one for another target, since a graph indexes its nodes by the target they were
    made with.
    """
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, node.args, node.kwargs)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    return new


class _Chain(CustomGraphPass):
    """Runs our step and the user's own passes, with theirs on the side where they see an ordinary graph."""

    def __init__(self, theirs: Any, hiding: bool) -> None:
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
        self.hiding = hiding

    def __call__(self, graph: fx.Graph) -> None:
        before = [*self.theirs, copies.note_doors, _hide]
        for step in before if self.hiding else [_reveal, copies.close_new_doors, *self.theirs, _steer_partitioner]:
            step(graph)

    def uuid(self) -> Any:
        ids = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self.theirs]
        return None if None in ids else (source_hash(), profiles.digests(), self.hiding, *ids)


def _may_overlap(x: Any) -> bool:
    """Whether some elements of an output may share memory. A gradient with those strides would lose all but one."""
    if not (isinstance(x, Tensor) and x.requires_grad and x.layout == torch.strided) or x._has_symbolic_sizes_strides:
        return False  # AOTAutograd guesses no strides for it
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    patches = dict(settings)
    for key, hiding in (("joint_custom_pre_pass", True), ("joint_custom_post_pass", False)):
        patches[key] = _Chain(settings.get(key, getattr(config, key)), hiding)
    # As from torch 2.14 on. Else the gradient of a result that lies token by token is first copied to lie head by head.
    alike = not any(_may_overlap(example(x)) for x in module.graph.output_node().all_input_nodes)
    with torch._functorch.config.patch(guess_tangent_strides_as_outputs=alike):
        return compile_fx(module, list(inputs), config_patches=patches)
