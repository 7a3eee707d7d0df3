"""Captures a model as a graph of PyTorch's own operators, and decomposes that."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from attnfuse.ir import operands, text
from attnfuse.ir.build import where
from attnfuse.ir.evaluate import Evaluator, visible
from attnfuse.ir.expr import const
from attnfuse.runtime.names import FORWARDS


def graphs(program: ExportedProgram) -> Iterator[fx.Graph]:
    return (module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))


def capture(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """Exports the model. Calls of attnfuse's own operators are written out, to be matched like any other attention."""
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    if described := [op for op in _ours(program) if op.overloadpacket.__name__ in ("attention", *FORWARDS)]:
        program = program.run_decompositions({op: partial(_written_out, op) for op in described})
    if left := _ours(program):
        raise ValueError(f"attnfuse: the model calls {min(map(str, left))}, which has no MLIR form")
    return program


def _ours(program: ExportedProgram) -> set[OpOverload]:
    targets = {node.target for graph in graphs(program) for node in graph.nodes if node.op == "call_function"}
    return {op for op in targets if isinstance(op, OpOverload) and op.namespace == "attnfuse"}


def _written_out(op: OpOverload, tensors: list[Tensor], sizes: list[int], described: str) -> list[Tensor]:
    call = text.loads(described)
    attention, (q, k, v, captured, own, _) = call.attention, operands.operands(call, tensors, sizes)
    if attention.varlen or attention.cache or attention.dropout:
        raise ValueError("attnfuse: its own attention over a varlen batch, a KV cache or with dropout has no MLIR form")
    evaluate, score = Evaluator((*q.shape[:-1], k.shape[-2]), captured, own, q.device), q @ k.mT
    if second := attention.second:
        score = score + captured[second.q] @ captured[second.k].mT
    masked = where(visible(attention.mask), attention.shown, const(-math.inf, attention.shown.dtype))
    logits = evaluate(attention.logits if attention.repair else masked, score)
    if attention.sink is not None:
        logits = torch.cat([logits, evaluate(attention.sink).to(logits.dtype).expand(*score.shape[:-1], 1)], -1)
    weights = torch.ops.aten._safe_softmax(logits, -1) if attention.zero_if_empty else logits.softmax(-1)
    weights = weights if attention.sink is None else weights[..., :-1]
    results = [operands.as_result(call, weights.to(v.dtype) @ v)]  # later views count on the operator's layout
    results += [logits.logsumexp(-1).reshape(operands.lse_shape(call, q))] if call.lse else []
    results += [logits.amax(-1).reshape(operands.lse_shape(call, q))] if call.largest else []
    results += [weights.to(v.dtype).flatten(1, 2)] if call.weights else []
    return results + [q.new_empty(0)] * (op._overloadname == "train")  # which only a backward would read


def decompose(program: ExportedProgram, table: Mapping[OpOverload, Callable[..., Any]]) -> ExportedProgram:
    program = program.run_decompositions(dict(table))
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT and output.kind != OutputKind.USER_INPUT_MUTATION:
            raise ValueError(
                f"attnfuse: the model writes to its own {output.target!r}, and an export keeps no state; "
                "call eval(), or make that tensor an input and a result"
            )
    return program
