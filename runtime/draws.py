"""Dropout's seed.

Below an `activation_memory_budget` of 1, PyTorch's partitioner repeats random operators in the backward with no regard
to their generator, unless they are marked as a checkpoint would mark them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.runtime import eager
from attnfuse.runtime.library import define, define_composite, ops
from attnfuse.runtime.modes import is_traced

_SEEDED = torch.Tag.nondeterministic_seeded
_REGIONAL_BUDGET = "_region_activation_memory_budget"


def _draw(like: Tensor) -> Tensor:
    """Draws a seed with PyTorch's generator, so that it follows manual_seed, checkpoints and CUDA graphs."""
    return torch.randint(1 << 62, (), dtype=torch.int64, device=like.device)


def seed(like: Tensor) -> Tensor:
    return ops.seed.default(like) if torch.compiler.is_compiling() or is_traced(like) else eager.step(_draw, like)


def budget(meta: dict[str, Any]) -> float:
    """Returns the `activation_memory_budget` that holds for the node with this metadata."""
    return meta.get("custom", {}).get(_REGIONAL_BUDGET, torch._functorch.config.activation_memory_budget)


def has_backward(graph: Any) -> bool:
    """Returns whether a graph that AOTAutograd traces has a backward.

    In one with none, PyTorch refuses a marked draw.
    """
    return any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder"))


def mark(meta: dict[str, Any], is_seed: bool) -> None:
    """Marks a random node for the partitioner.

    A seed is saved, and anything else is recomputed from the generator's state.

    In a region with a budget of 0, a seed is recomputed too.
    """
    if saved := is_seed and meta.get("custom", {}).get(_REGIONAL_BUDGET) != 0:
        if budget(meta) == 0:  # which would save the inputs alone
            meta["memory_budget"] = 1e-9
    else:
        _keep_to_the_default_generator()
    meta["recompute"] = CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.MUST_RECOMPUTE


def _keep_to_the_default_generator() -> None:
    """Keeps recomputed draws on the default generator until this frame is compiled.

    On a GPU such a draw would otherwise get its own generator, which no outer checkpoint rewinds.
    """
    from torch._dynamo.symbolic_convert import tls

    config: Any = torch._functorch.config
    if (frame := getattr(tls, "current_tx", None)) and config.graphsafe_rng_functionalization:
        config.graphsafe_rng_functionalization = False
        frame.output.add_cleanup_hook(partial(setattr, config, "graphsafe_rng_functionalization", True))


def _seed(like: Tensor) -> Tensor:
    mode: Any = get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    drawn = ops.draw.default(like.detach(), len(nodes))
    if mode and has_backward(mode.tracer.graph):
        mark(next(node for node in reversed(nodes) if node.target is ops.draw.default).meta, True)
    return drawn


# An operator, since Inductor has its own generator for `randint`, and one of a checkpoint's runs may be eager.
# Each call in a graph has another `number`, or torch 2.11 would merge those that share a tensor.
define(
    "draw",
    "(Tensor like, int number) -> Tensor",
    lambda like, _: _draw(like),
    lambda like, _: like.new_empty((), dtype=torch.int64),
    _SEEDED,
    lambda like, _: [like],
)
define_composite("seed", "(Tensor like) -> Tensor", _seed, _SEEDED)
