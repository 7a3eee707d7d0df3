"""Replaces each attention that `tm_tensor.attention` can express. The others stay as the source wrote them."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram

from attnfuse.ir.build import apply
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import FALSE, const
from attnfuse.mlir.express import Affine, Inexpressible, express
from attnfuse.mlir.stand_in import ATTENTION
from attnfuse.patterns.axes import extent
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import Hints, example, shape
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.propagate import example_values
from attnfuse.rewriter.replace import Replacer
from attnfuse.rewriter.report import Site
from attnfuse.rewriter.rewrite import Pass

aten = torch.ops.aten
OPERATOR = "tm_tensor.attention"


def rewrite(program: ExportedProgram) -> list[Site]:
    """Replaces the program's attention in place, and returns its sites."""
    module = program.graph_module
    inputs = [example(node) for node in module.graph.find_nodes(op="placeholder")]
    # The signature names the graph's outputs, and a site may be one.
    with module._set_replace_hook(program.graph_signature.get_replace_hook()), example_values(module, inputs):
        return _Pass(Options(), Context()).run(module)


class _Replacer(Replacer):
    def _operator(self, match: Match, decision: Decision, operands: Sequence[Any], tensors: list[fx.Node]) -> fx.Node:
        add, (q, k, v), form = self.add, operands, express(match.attention)
        evaluate = Evaluator(match.shape, tensors, match.sizes, example(q).device, add)
        q, mask, empty = _scaled(add, q, form, evaluate), None, None
        replaces = form.filled is not FALSE and (form.causal or not match.is_sdpa)  # SDPA adds its mask
        spoiled = None
        if replaces and any(shape(evaluate(form.filled))[at] != 1 for at in _rows(k)):
            k, spoiled = _without_nan(add, k, evaluate(form.filled), evaluate)
        if form.bias is not None:
            mask = evaluate.to(evaluate(form.bias), torch.promote_types(form.bias.dtype, torch.float32))
            if form.shallow:
                k, v, mask = _with_fills(add, k, v, mask, form, evaluate)
            elif replaces:
                k = _without_unseen(add, k, mask, form.lowest, evaluate)
            if match.attention.empty_rows != "none":
                q, mask, empty = _settled(add, q, k, mask, form.absorbs, evaluate)
            mask = evaluate.to(mask, match.dtype)
        out = _call(add, match, q, k, v, mask, form.causal)
        if spoiled is not None:
            out = add(aten.where.self, spoiled, evaluate.full(math.nan, match.dtype), out)
        if empty is None or match.attention.empty_rows == "mean":
            return out
        fill = evaluate.full(0.0 if match.attention.zero_if_empty else math.nan, match.dtype)
        return add(aten.where.self, empty, fill, out)


class _Pass(Pass):
    takes_over = False
    replacer = _Replacer
    asserts = False
    saves = False

    @staticmethod
    def choose(match: Match, options: Options, hints: Hints, context: Context) -> Decision:
        if match.reductions:
            return Decision(None, "its log-sum-exp or largest logit is used too")
        if not all(extent(term.channel).is_Integer for term in match.terms):
            return Decision(None, "its head size is dynamic")
        try:
            express(match.attention)
        except Inexpressible as why:
            return Decision(None, str(why))
        return Decision(OPERATOR, "its scores are only scaled, biased and masked")


def _scaled(add: Builder, q: fx.Node, form: Affine, evaluate: Evaluator) -> fx.Node:
    """Rescales q so that the operator's default scale is right. IREE cannot read any other from torch-mlir's text."""
    wide = form.scale.dtype
    factor = apply("mul", wide, form.scale, const(math.sqrt(shape(q)[-1]), wide))
    if factor.is_const and abs(factor.value - 1) <= 2 * torch.finfo(wide).eps:
        return q
    return evaluate.to(add(aten.mul.Tensor, evaluate.to(q, wide), evaluate(factor)), example(q).dtype)


def _rows(k: fx.Node) -> list[int]:
    """The dimensions of the scores along which a key is shared."""
    return [at for at, size in enumerate([*shape(k)[:-2], 1]) if size == 1]


def _without_nan(add: Builder, k: fx.Node, filled: fx.Node, evaluate: Evaluator) -> tuple[fx.Node, fx.Node]:
    """Returns a finite k, and which rows see a NaN in the original. The operator would spread that NaN past a fill."""
    dtype = example(k).dtype
    zero, one, most = (evaluate.full(x, dtype) for x in (0.0, 1.0, min(torch.finfo(dtype).max, 1e30)))
    is_nan = add(aten.ne.Tensor, k, k)
    marks = add(aten.amax.default, add(aten.where.self, is_nan, one, zero), [-1], True)
    seen = add(aten.where.self, filled, zero, add(aten.transpose.int, marks, -1, -2))
    finite = add(aten.maximum.default, add(aten.minimum.default, k, most), add(aten.neg.default, most))
    return add(aten.where.self, is_nan, zero, finite), add(
        aten.gt.Tensor, add(aten.amax.default, seen, [-1], True), zero
    )


def _with_fills(
    add: Builder, k: fx.Node, v: fx.Node, bias: fx.Node, form: Affine, evaluate: Evaluator
) -> tuple[fx.Node, fx.Node, fx.Node]:
    """Returns k, v and the bias for a fill that large scores can reach.

    The operator can only add, so a filled key becomes zeros.

    If some rows see a key and others have it filled, it comes twice: as it is for the first, and as zeros for the rest.
    """
    filled, never = evaluate(form.filled), evaluate.full(-math.inf, example(bias).dtype)
    live = add(aten.where.self, filled, never, bias)
    k = _without_unseen(add, k, live, form.lowest, evaluate)
    if all(shape(filled)[at] == 1 for at in _rows(k)):
        return k, v, bias
    halves = (live, add(aten.where.self, filled, bias, never))
    bias = add(aten.cat.default, [add(aten.expand.default, x, [*shape(x)[:-1], shape(k)[-2]]) for x in halves], -1)
    return add(aten.cat.default, [k, add(aten.zeros_like.default, k)], -2), add(aten.cat.default, [v, v], -2), bias


def _without_unseen(add: Builder, k: fx.Node, bias: fx.Node, lowest: float, evaluate: Evaluator) -> fx.Node:
    """Zeroes the keys that no row sees. A cache may hold NaN there, which a fill removes but a bias would keep."""
    best = add(aten.transpose.int, add(aten.amax.default, bias, _rows(k), True), -1, -2)
    unseen = add(aten.le.Tensor, best, evaluate.full(lowest, example(bias).dtype))
    return add(aten.where.self, unseen, evaluate.full(0.0, example(k).dtype), k)


def _settled(
    add: Builder, q: fx.Node, k: fx.Node, bias: fx.Node, absorbs: float, evaluate: Evaluator
) -> tuple[fx.Node, fx.Node, fx.Node]:
    """Returns q, a bias with a 0 in every row, and the rows whose bias was all -inf, which now give the mean of v.

    The operator gives NaN for a row of -inf, and so does IREE for a row of finfo.min. So each row is shifted by its
    best bias. Where that would have absorbed the scores, q is set to zero in its stead.
    """
    dtype = example(bias).dtype
    top = add(aten.amax.default, bias, [-1], True)
    empty = add(aten.eq.Tensor, top, evaluate.full(-math.inf, dtype))
    bias = add(aten.where.self, empty, evaluate.full(0.0, dtype), add(aten.sub.Tensor, bias, top))
    depth = add(aten.abs.default, top)
    norms = (add(aten.linalg_vector_norm.default, evaluate.to(x, dtype), 2, [-1], True) for x in (q, k))
    bound = add(aten.mul.Tensor, next(norms), add(aten.amax.default, next(norms), [-2], True))
    # Scores are mostly far below their bound, so it may span several of the steps between numbers at that depth.
    steps = 8 * 32 / absorbs * math.sqrt(shape(q)[-1])
    felt = add(aten.gt.Tensor, bound, add(aten.mul.Tensor, depth, evaluate.full(steps, dtype)))
    deep = add(aten.ge.Tensor, depth, evaluate.full(absorbs, dtype))
    absorbed = add(aten.logical_and.default, deep, add(aten.logical_not.default, felt))
    return add(aten.where.self, absorbed, evaluate.full(0.0, example(q).dtype), q), bias, empty


def _call(
    add: Builder, match: Match, q: fx.Node, k: fx.Node, v: fx.Node, mask: fx.Node | None, causal: bool
) -> fx.Node:
    """Adds the operator, with the batch axes folded into SDPA's batch and heads.

    A group's axes are the last of them.
    """
    (*batch, queries, _), keys = match.shape, shape(k)[-2]
    ungrouped = len(batch) - len(match.group)
    # torch-mlir must know the number of heads, so all dynamic axes go to the batch.
    cut = max([min(1, ungrouped), *(at + 1 for at, size in enumerate(batch) if not size.is_Integer)])

    def folded(node: fx.Node, sizes: Sequence[sympy.Expr], last: Sequence[sympy.Expr]) -> fx.Node:
        node = add(aten.expand.default, node, [*sizes, *last])
        return add(aten.reshape.default, node, [sympy.prod(sizes[:cut]), sympy.prod(sizes[cut:]), *last])

    grouped = bool(match.group) and cut <= ungrouped
    shared = [1 if grouped and at in match.group else size for at, size in enumerate(batch)]
    operands = [folded(x, sizes, shape(x)[-2:]) for x, sizes in ((q, batch), (k, shared), (v, shared))]
    if mask is not None:
        varies = [any(size != 1 for size in sizes) for sizes in (shape(mask)[:cut], shape(mask)[cut:-2])]
        mask = folded(mask, [size if varies[at >= cut] else 1 for at, size in enumerate(batch)], (queries, keys))
    out = add.unshared(ATTENTION, *operands, mask, causal, grouped)
    return add(aten.reshape.default, out, [*batch, queries, shape(v)[-1]])
