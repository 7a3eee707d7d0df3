"""Under selective activation checkpointing, a replaced site is saved if the source's own operators would be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.ir import operands, text
from attnfuse.runtime.library import ops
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


def extend_policy(body: fx.GraphModule, from_sdpa: bool, by_hand: bool) -> None:
    """`body` is a checkpointed region in which sites of these spellings were replaced."""
    if (make_contexts := body.meta.get(_KEY)) is None:
        return

    def extended(policy: Callable[..., Any]) -> Callable[..., Any]:
        def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            if op is ops.draw.default:  # a region that runs uncompiled, as under `then="eager"`, would draw anew
                return CheckpointPolicy.MUST_SAVE
            ours = op.namespace == "attnfuse" and op.overloadpacket.__name__ in (*FORWARDS, "mend")
            if not (ours or (by_hand and op in _FUSED)):
                return policy(context, op, *args, **kwargs)
            call = ours and text.loads(args[2])
            q, k, v = operands.factors(call, args[0][: call.leading], args[1]) if call else args[:3]
            asked = [(fused, (q, k, v)) for fused in _FUSED if from_sdpa] + [(aten.bmm.default, (q, k))] * by_hand
            answers = [policy(context, original, *given) for original, given in asked]
            return next((answer for answer in answers if answer in _SAVE), answers[0])

        return decide

    def contexts() -> Any:
        modes = make_contexts()
        for mode in modes:
            if hasattr(mode, "policy_fn"):
                mode.policy_fn = extended(mode.policy_fn)
        return modes

    body.meta[_KEY] = contexts
