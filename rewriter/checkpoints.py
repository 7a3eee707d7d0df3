"""The checkpointed regions of Dynamo's graphs."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, noop_context_fn

from attnfuse.ir import operands, text
from attnfuse.patterns.nodes import name
from attnfuse.runtime.names import FORWARDS

aten = torch.ops.aten
_KEY = "_checkpoint_context_fn"
_SAVE = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_FUSED = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


def extend_policy(body: fx.GraphModule, from_sdpa: bool, by_hand: bool, others: Collection[Any]) -> None:
    """Has a selective policy save a replaced site if it would save the source's own operators.

    `body` is a region in which sites of these spellings were replaced, and calls of the fused operators `others`.
    """
    if (make_contexts := body.meta.get(_KEY)) is None:
        return

    def extended(policy: Callable[..., Any]) -> Callable[..., Any]:
        def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            ours = op.namespace == "attnfuse" and op.overloadpacket.__name__ in FORWARDS
            if not (ours or (by_hand and op in _FUSED)):
                return policy(context, op, *args, **kwargs)
            call = ours and text.loads(args[2])
            q, k, v = operands.factors(call, args[0][: call.leading], args[1]) if call else args[:3]
            asked = [(fused, (q, k, v)) for fused in _FUSED if from_sdpa] + [(aten.bmm.default, (q, k))] * by_hand
            asked += [(other, (q, k, v)) for other in others if ours]
            answers = [policy(context, original, *given) for original, given in asked]
            answers.append(policy(context, op, *args, **kwargs))  # which an earlier extension may save
            return next((answer for answer in answers if answer in _SAVE), answers[0])

        return decide

    def contexts() -> Any:
        modes = make_contexts()
        for mode in modes:
            if hasattr(mode, "policy_fn"):
                mode.policy_fn = extended(mode.policy_fn)
        return modes

    body.meta[_KEY] = contexts


def _checkpoint(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    options.update(use_reentrant=False, context_fn=body.meta.get(_KEY, noop_context_fn))
    return checkpoint(body, *args, **options)


def uncompiled(module: fx.GraphModule) -> Callable[..., Any]:
    """Makes a graph fit to run as it is. Dynamo's regions leave it to a compiler to draw alike in their second run."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if name(node) == "tag_activation_checkpoint":
                    with each.graph.inserting_before(node):
                        node.replace_all_uses_with(
                            each.graph.call_function(_checkpoint, node.args, node.kwargs), propagate_meta=True
                        )
                    each.graph.erase_node(node)
            each.recompile()
    return module.forward
