"""Writes a matched site as a call of PyTorch's SDPA."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx

from attnfuse.ir.attention import ABSORBING, SUNK
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr
from attnfuse.ir.sdpa import ABSORBS, LARGEST_LOGIT, SAFE_FILL, SdpaForm, largest_score
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import example, hint, shape
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Decision, call_of

aten = torch.ops.aten


def call_sdpa(
    add: Builder, match: Match, decision: Decision, operands: Sequence[fx.Node], tensors: list[fx.Node]
) -> fx.Node:
    call, (q, k, v) = decision.sdpa, operands
    assert call is not None
    evaluate = Evaluator(match.shape, tensors, match.sizes, example(q).device, add)
    *batch, queries, _ = match.shape
    cut = _batch_axes(match, q, call.bias)

    def folded(node: fx.Node, sizes: Sequence[sympy.Expr]) -> fx.Node:
        """Reshapes a tensor to SDPA's [batch, heads, sequence, channels]."""
        node = add(aten.expand.default, node, [*sizes, *shape(node)[-2:]])
        return add(aten.reshape.default, node, [sympy.prod(sizes[:cut]), sympy.prod(sizes[cut:]), *shape(node)[-2:]])

    grouped = bool(match.group) and not decision.choice.repeats
    kv = [1 if grouped and at in match.group else size for at, size in enumerate(batch)]
    options = {"is_causal": call.causal, "scale": 1.0 if call.scales_q else call.scale.value, "enable_gqa": grouped}
    scaled = add(aten.to.dtype, add(aten.mul.Tensor, q, evaluate(call.scale)), match.dtype) if call.scales_q else q
    options["dropout_p"] = match.attention.dropout.value if match.attention.dropout else 0.0
    bias = None if call.bias is None else evaluate(call.bias)
    top = bias and add(aten.amax.default, add(aten.detach.default, bias), [-1], True)
    on_gpu, mask = example(q).is_cuda, None
    if call.bias is not None and bias is not None:
        varies = [not call.bias.axes.isdisjoint(axes) for axes in (range(cut), range(cut, len(batch)))]
        mask = bias if match.is_sdpa or match.differentiable else _settled(add, match, call, bias, top, evaluate)
        mask = add(aten.expand.default, mask, [*shape(mask)[:-1], match.shape[-1]])
        mask = folded(mask, [size if varies[at >= cut] else 1 for at, size in enumerate(batch)])
        mask = add.innermost(mask, -1)

    operands, broken, unfit = [scaled, k, v], None, None
    if decision.bounded:
        broken = _too_large(add, match, call, scaled, k, top)
    if match.differentiable:
        if decision.checked:
            sums = (add(aten.sum.default, x, dtype=torch.float32) for x in (q, k, v))
            finite = add(aten.isfinite.default, reduce(partial(add, aten.add.Tensor), sums))
            broken = _either(add, broken, add(aten.logical_not.default, finite))
        unfit = _either(add, broken, top and _unfit(add, match, decision, top))
        if broken:  # SDPA then must not see them: its backward would make NaN of a gradient of 0
            operands = [add(aten.masked_fill.Scalar, x, broken, 0.0) for x in operands]
    args = *map(folded, operands, (batch, kv, kv)), mask
    out = add.unshared(aten.scaled_dot_product_attention.default, *args, **options)
    if match.differentiable and on_gpu:
        out = add(torch.ops.attnfuse.steady_gradient.default, out)
    out = add(aten.reshape.default, out, [*batch, queries, shape(v)[-1]])
    if match.differentiable and call.nan_rows and top is not None:
        out = add(aten.masked_fill.Scalar, out, add(aten.eq.Scalar, top, -math.inf), math.nan)
    if decision.checked or broken or unfit:
        described = [q, k, v, *tensors], list(match.sizes), call_of(match, decision).text
        out = add.unshared(torch.ops.attnfuse.mend.default, *described, out, unfit, broken)
    return out


def _either(add: Builder, *tests: fx.Node | None) -> fx.Node | None:
    return reduce(partial(add, aten.bitwise_or.Tensor), given) if (given := list(filter(None, tests))) else None


def _between(add: Builder, low: float, x: fx.Node, high: float) -> fx.Node:
    return add(aten.bitwise_and.Tensor, add(aten.gt.Scalar, x, low), add(aten.lt.Scalar, x, high))


def _too_large(add: Builder, match: Match, call: SdpaForm, q: fx.Node, k: fx.Node, top: fx.Node | None) -> fx.Node:
    """Whether the logits may be too large for SDPA to give what the source gives. `top` is each row's best bias."""
    limit = LARGEST_LOGIT[match.dtype.itemsize]
    small = add(aten.le.Scalar, largest_score(q, k, add), limit / (1.0 if call.scales_q else call.scale.value))
    large = add(aten.logical_not.default, small)
    if top is None or (match.differentiable and not match.attention.shallow):
        return large
    # A row that lies far down may meet its hidden keys. Or `_settled` has taken its addend to absorb the scores.
    low = add(aten.any.default, _between(add, ABSORBING, add(aten.to.dtype, top, torch.float32), SUNK / 2))
    return add(aten.bitwise_or.Tensor if match.attention.shallow else aten.bitwise_and.Tensor, large, low)


def _unfit(add: Builder, match: Match, decision: Decision, top: fx.Node) -> fx.Node | None:
    """The rows whose bias spoils SDPA's gradient."""
    sunk = add(aten.le.Scalar, top, SUNK) if match.attention.empty_rows in ("mean", "redo") else None
    limit = LARGEST_LOGIT[match.dtype.itemsize]
    return _either(add, sunk, _between(add, limit, add(aten.abs.default, top), math.inf) if decision.bounded else None)


def _settled(add: Builder, match: Match, call: SdpaForm, bias: Any, top: Any, evaluate: Evaluator) -> fx.Node:
    """SDPA's mask, changed in the rows with no visible key so that they give what the source gives."""
    lowest = evaluate.full(-math.inf, match.dtype)
    empty = add(aten.eq.Tensor, top, lowest)
    adds_alike = match.dtype == torch.float32 and not example(match.result).is_cuda  # as the source does
    if call.sinks_rows and match.dtype in ABSORBS and not adds_alike:
        sunk = add(
            aten.bitwise_and.Tensor,
            add(aten.le.Scalar, top, min(ABSORBS[match.dtype], SUNK)),
            add(aten.logical_not.default, empty),
        )
        ties = add(aten.where.self, add(aten.eq.Tensor, bias, top), evaluate.full(SAFE_FILL, match.dtype), lowest)
        bias = add(aten.where.self, sunk, ties, bias)
    return add(aten.where.self, empty, evaluate.full(math.nan, match.dtype), bias) if call.nan_rows else bias


def _batch_axes(match: Match, q: fx.Node, bias: Expr | None) -> int:
    """How many batch axes become SDPA's batch, and not its heads: the cut that copies the least."""
    rank, value = len(match.roles.batch), example(q)

    def copies(cut: int) -> int:
        total = 0
        for axes in (range(cut), range(cut, rank)):
            total += any(
                hint(value.stride(a)) != hint(value.stride(a + 1)) * hint(value.shape[a + 1]) for a in axes[:-1]
            )
            total += 2 * (bias is not None and 0 < len(bias.axes & set(axes)) < len(axes))
        return total

    return min(range(rank - len(match.group) + 1), key=copies)
