"""The backward on the CPU route, from an output and a log-sum-exp that the caller gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import cpu, weights
from attnfuse.ir.attention import Attention
from attnfuse.ir.derive import by_score
from attnfuse.ir.evaluate import Evaluator, empty_gradients, product
from attnfuse.ir.expr import number
from attnfuse.rewriter.operators import OPERANDS, define
from attnfuse.rewriter.spec import loads
from attnfuse.rewriter.training import differentiable, no_second_derivative

_SCORES = 1 << 22  # written out at a time, unless one kv head has more


def _dense(attention: Attention, queried: Sequence[Tensor], keyed: Sequence[Tensor]) -> None:
    """Fills the gradients of a dense batch. Its logits must be the score times a constant."""
    shape = (*queried[0].shape[:-1], keyed[0].shape[-2])
    if 0 in shape:
        return
    attention, scale = weights.of_one_sequence(attention, shape, None), number(by_score(attention.shown), ())
    evaluate, heads = Evaluator(shape, (), (), queried[0].device), max(_SCORES * shape[1] // math.prod(shape), 1)
    for q, grad, out, lse, dq, k, v, dk, dv in zip(*(x.split(heads, 1) for x in (*queried, *keyed)), strict=True):
        found = (weights.logits_of(attention, q, k, evaluate) - lse).exp().masked_fill(lse.isinf(), 0.0)
        delta = (grad.to(found.dtype) * out).sum(-1, keepdim=True).masked_fill(lse.isinf(), 0.0)
        by_scores = found * (product(grad, v.mT) - delta) * scale
        dq.copy_(product(by_scores, k))
        dk.copy_(product(by_scores.mT, q).sum(2, keepdim=True))
        dv.copy_(product(found.mT, grad).sum(2, keepdim=True))


def _empty(q: Tensor, k: Tensor, v: Tensor, tensors: Any, sizes: Any, spec: str, *_: Any) -> list[Tensor]:
    return empty_gradients(*loads(spec)[:2], q, v)


def _gradients(
    q: Tensor, k: Tensor, v: Tensor, tensors: Any, sizes: Any, spec: str, grad: Tensor, out: Tensor, lse: Tensor
) -> list[Tensor]:
    attention = loads(spec).record
    dq, dk, dv = grads = [x.zero_() for x in _empty(q, k, v, tensors, sizes, spec)]

    def sequences(parts: Sequence[Tensor], offsets: int) -> Any:
        lengths = cpu.pieces(tensors[offsets], parts[0].shape[-2])
        return zip(*(x.split(lengths, -2)[1:-1] for x in parts), strict=True)

    queried, keyed = (q, grad, out, lse.unsqueeze(-1), dq), (k, v, dk, dv)
    pairs: Any = [(queried, keyed)]
    if ragged := attention.ragged:
        pairs = zip(sequences(queried, ragged.query_offsets), sequences(keyed, ragged.key_offsets), strict=True)
    with torch.autocast(q.device.type, enabled=False):
        for pair in pairs:
            _dense(attention, *pair)
    return grads


define("on_cpu_gradients", f"({OPERANDS}, Tensor grad, Tensor out, Tensor lse) -> Tensor[]", _gradients, _empty)
differentiable("on_cpu_gradients", no_second_derivative)
operator = torch.ops.attnfuse.on_cpu_gradients.default
