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

from attnfuse.ir.build import where
from attnfuse.ir.evaluate import Evaluator, visible
from attnfuse.ir.expr import const
from attnfuse.rewriter.spec import loads

_OPERANDS = ["q", "k", "v", "tensors", "sizes", "spec"]


def graphs(program: ExportedProgram) -> Iterator[fx.Graph]:
    return (module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))


def capture(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """Calls of attnfuse's own operators are written out, to be matched like any other attention."""
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    if _ours(program):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd  # these dissolve into others
        program = program.run_decompositions(
            {op: partial(op._op_dk, composite) for op in _ours(program) if op.has_kernel_for_dispatch_key(composite)}
        )
        described = (op for op in _ours(program) if [a.name for a in op._schema.arguments[:6]] == _OPERANDS)
        program = program.run_decompositions({op: partial(_written_out, op) for op in described})
    if left := _ours(program):
        raise ValueError(f"attnfuse: the model calls {min(map(str, left))}, which has no MLIR form")
    return program


def _ours(program: ExportedProgram) -> set[OpOverload]:
    targets = {node.target for graph in graphs(program) for node in graph.nodes if node.op == "call_function"}
    return {op for op in targets if isinstance(op, OpOverload) and op.namespace == "attnfuse"}


def _written_out(
    op: OpOverload, q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, *rest: Any
) -> Tensor | tuple[Tensor, ...]:
    attention = loads(spec).record
    if attention.ragged or attention.cache or attention.dropout:
        raise ValueError("attnfuse: its own attention over a ragged batch, a KV cache or with dropout has no MLIR form")
    evaluate = Evaluator((*q.shape[:-1], k.shape[-2]), tensors, sizes, q.device)
    score = q @ k.mT
    if second := attention.second:
        score = score + tensors[second.q] @ tensors[second.k].mT
    masked = where(visible(attention.mask), attention.shown, const(-math.inf, attention.shown.dtype))
    logits = evaluate(attention.logits if attention.repair else masked, score)
    if attention.sink is not None:
        logits = torch.cat([logits, evaluate(attention.sink).to(logits.dtype).expand(*score.shape[:-1], 1)], -1)
    weights = torch.ops.aten._safe_softmax(logits, -1) if attention.zero_if_empty else logits.softmax(-1)
    weights = weights if attention.sink is None else weights[..., :-1]
    # Later views count on the operator's layout.
    order = [*attention.order, q.ndim - 1]
    out = (weights.to(v.dtype) @ v).permute(order).contiguous().permute([order.index(dim) for dim in range(q.ndim)])
    more = len(op._schema.returns) - 1  # the log-sum-exp, and then only what a backward would read
    return (out, *[logits.logsumexp(-1)] * more) if more else out


def decompose(program: ExportedProgram, table: Mapping[OpOverload, Callable[..., Any]]) -> ExportedProgram:
    program = program.run_decompositions(dict(table))
    for output in program.graph_signature.output_specs:
        if output.kind != OutputKind.USER_OUTPUT and output.kind != OutputKind.USER_INPUT_MUTATION:
            raise ValueError(
                f"attnfuse: the model writes to its own {output.target!r}, and an export keeps no state; "
                "call eval(), or make that tensor an input and a result"
            )
    return program
