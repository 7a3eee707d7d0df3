"""Dropout's seed, and what keeps a compiler from drawing anew when it recomputes.

Below an `activation_memory_budget` of 1, PyTorch's partitioner repeats random operators in the backward with no regard
to their generator, unless they are marked as a checkpoint would mark them.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.patterns.nodes import arguments
from attnfuse.rewriter.operators import library

_REGIONAL_BUDGET = "_region_activation_memory_budget"


def draw(like: Tensor) -> Tensor:
    """Drawn by PyTorch, it follows manual_seed, checkpoints and CUDA graphs."""
    return torch.randint(1 << 62, (), dtype=torch.int64, device=like.device)


def _budget(node: fx.Node) -> float:
    return node.meta.get("custom", {}).get(_REGIONAL_BUDGET, torch._functorch.config.activation_memory_budget)


def _mark(node: fx.Node) -> None:
    """A budget of 0 saves nothing but the generator's state, and that only for what it is told to recompute."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if _budget(node) else CheckpointPolicy.MUST_RECOMPUTE


def keep(node: fx.Node) -> None:
    """Has the backward see the draws that `node` made in the forward."""
    if _budget(node) < 1 and "recompute" not in node.meta:
        _mark(node)


def keep_all(graph: fx.Graph) -> None:
    """For a graph of ATen operators."""
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and arguments(node).get(
            "dropout_p", 1
        ):
            keep(node)


def _seed(like: Tensor) -> Tensor:
    seed = torch.ops.attnfuse.draw.default(like.detach())
    mode: Any = get_proxy_mode()
    if mode is not None:
        _mark(
            next(node for node in reversed(mode.tracer.graph.nodes) if node.target is torch.ops.attnfuse.draw.default)
        )
    return seed


# An operator, since Inductor has its own generator for `randint`, and one of a checkpoint's runs may be eager.
library.define("draw(Tensor like) -> Tensor", tags=(torch.Tag.nondeterministic_seeded, torch.Tag.pt2_compliant_tag))
library.impl("draw", draw, "CompositeExplicitAutograd")
torch.library.register_fake("attnfuse::draw", lambda like: like.new_empty((), dtype=torch.int64), lib=library)
library.define("seed(Tensor like) -> Tensor", tags=(torch.Tag.nondeterministic_seeded, torch.Tag.pt2_compliant_tag))
library.impl("seed", _seed, "CompositeImplicitAutograd")
