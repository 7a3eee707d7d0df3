"""Keeps a compiler from drawing anew when it recomputes (`runtime/draws.py`)."""

import torch
from torch import fx
from torch._ops import OpOverload

from attnfuse.patterns.nodes import arguments, example, name
from attnfuse.runtime.draws import budget, has_backward, mark


def _draws(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return (
            torch.Tag.nondeterministic_seeded in node.target.tags
            and name(node) != "seed"
            and bool(arguments(node).get("dropout_p", 1))
        )
    if name(node) == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p") or any(node.args[4:5]))
    return node.op.startswith("call") and ("dropout" in name(node) or name(node) == "multi_head_attention_forward")


def keep(graph: fx.Graph) -> None:
    """Has the backward see the draws that the forward made. The graph is Dynamo's, or one of both passes."""
    results = (example(x) for output in graph.find_nodes(op="output") for x in output.all_input_nodes)
    if not (has_backward(graph) or any(getattr(x, "requires_grad", False) for x in results)):
        return
    for node in graph.nodes:
        if budget(node.meta) < 1 and _draws(node):
            if "recompute" not in node.meta:
                mark(node.meta, name(node) in ("draw", "inductor_seeds"))
            if name(node) == "inductor_seeds":  # torch 2.11 finds the generator by a keyword
                node.args, node.kwargs = node.args[:1], {"device": arguments(node)["device"]}
