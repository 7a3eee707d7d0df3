"""The path that the eager entry points share. A `Call` runs at once, or enters Dynamo's graph as `attention`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from attnfuse.ir import text
from attnfuse.ir.call import Call
from attnfuse.rewriter import draws
from attnfuse.rewriter.traced import traced_call
from attnfuse.runtime import dispatch, modes
from attnfuse.runtime.library import CALL, define_composite, ops


def prepare(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> dispatch.Route:
    traced = modes.is_traced(tensors[0])
    return dispatch.prepare(dispatch.decide(call, tensors, sizes, traced), tensors, sizes, traced)


def attend(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
    results = prepare(call, tensors, sizes)(tensors)
    return [*results, dispatch.weights(call, tensors, sizes)] if call.weights else results


def in_graph(described: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Puts a call into Dynamo's graph.

    Compile caches key on that graph, so `described` holds all that shapes the call.
    """
    return ops.attention.default(tensors, sizes, described)


def _dissolve(tensors: list[Tensor], sizes: list[int], described: str) -> list[Tensor]:
    traced = modes.is_traced(tensors[0])  # not if the graph runs uncompiled
    decided = dispatch.decide(text.loads(described), tensors, sizes, traced)
    call = decided.call
    node = (
        traced_call("attention", tensors[0])
        if call.gradients and dispatch.is_opaque(call, tensors[0], traced)
        else None
    )
    masks = range(call.leading, call.leading + call.attention.mask.count("load"))
    tensors = [node.operand(x, at, at in masks) if node else x for at, x in enumerate(tensors)]
    out, *rest = dispatch.prepare(decided, tensors, sizes, traced)(tensors)
    mode: Any = get_proxy_mode()
    if mode and call.attention.dropout and not call.seeded:
        draws.keep(mode.tracer.graph)
    rest += [dispatch.weights(call, tensors, sizes)] if call.weights else []
    return [node.result(out) if node and not call.backward_in_pytorch else out, *rest]


define_composite("attention", f"({CALL}) -> Tensor[]", _dissolve)
