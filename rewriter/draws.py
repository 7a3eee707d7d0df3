"""Dropout's seed, and what keeps a compiler from drawing anew when it recomputes.

Below an `activation_memory_budget` of 1, PyTorch's partitioner repeats random operators in the backward with no regard
to their generator, unless they are marked as a checkpoint would mark them.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.patterns.nodes import arguments, name
from attnfuse.rewriter.operators import library

_SEEDED = torch.Tag.nondeterministic_seeded
_REGIONAL_BUDGET = "_region_activation_memory_budget"


def draw(like: Tensor) -> Tensor:
    """Drawn by PyTorch, it follows manual_seed, checkpoints and CUDA graphs."""
    return torch.randint(1 << 62, (), dtype=torch.int64, device=like.device)


def _budget(node: fx.Node) -> float:
    return node.meta.get("custom", {}).get(_REGIONAL_BUDGET, torch._functorch.config.activation_memory_budget)


def _mark(node: fx.Node) -> None:
    """A seed is saved. Anything else is recomputed from the generator's state, as is all under a budget of 0."""
    saved = _budget(node) and name(node) in ("draw", "inductor_seeds")
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.MUST_RECOMPUTE


def _draws(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return _SEEDED in node.target.tags and name(node) != "seed" and bool(arguments(node).get("dropout_p", 1))
    if name(node) == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p") or any(node.args[4:5]))
    return node.op.startswith("call") and ("dropout" in name(node) or name(node) == "multi_head_attention_forward")


def keep(graph: fx.Graph) -> None:
    """Has the backward see the draws that the forward made. The graph is Dynamo's, or one of both passes."""
    for node in graph.nodes:
        if _budget(node) < 1 and _draws(node):
            if "recompute" not in node.meta:
                _mark(node)
            if name(node) == "inductor_seeds":  # torch 2.11 finds the generator by a keyword
                node.args, node.kwargs = node.args[:1], {"device": arguments(node)["device"]}


def _seed(like: Tensor) -> Tensor:
    mode: Any = get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    seed = torch.ops.attnfuse.draw.default(like.detach(), len(nodes))
    if mode:
        _mark(next(node for node in reversed(nodes) if node.target is torch.ops.attnfuse.draw.default))
    return seed


# An operator, since Inductor has its own generator for `randint`, and one of a checkpoint's runs may be eager.
# Each call in a graph has another `number`, or torch 2.11 would merge those that share a tensor.
library.define("draw(Tensor like, int number) -> Tensor", tags=(_SEEDED, torch.Tag.pt2_compliant_tag))
library.impl("draw", lambda like, _: draw(like), "CompositeExplicitAutograd")
torch.library.register_fake("attnfuse::draw", lambda like, _: like.new_empty((), dtype=torch.int64), lib=library)
library.define("seed(Tensor like) -> Tensor", tags=(_SEEDED, torch.Tag.pt2_compliant_tag))
library.impl("seed", _seed, "CompositeImplicitAutograd")
