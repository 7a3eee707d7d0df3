"""The forms of a site: what absorbing gains, and the description that a kernel gets of each."""

from dataclasses import replace

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfuse.cost_model import latent
from attnfuse.ir import fp8
from attnfuse.ir.attention import Attention, Second
from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import KEY, QUERY, Expr, const, index, make, transform
from attnfuse.ir.plan import LINE
from attnfuse.patterns.axes import extent
from attnfuse.patterns.match import Match, Mla
from attnfuse.patterns.nodes import example, hint, symbolic

NO_GAIN = "absorbing does not pay at these lengths"


def gain(absorbed: Match, on_gpu: bool) -> sympy.Expr:
    """Returns a formula that is positive at the lengths where the absorbed form is cheaper than the expanded one."""
    assert absorbed.absorption is not None
    k, v, _ = absorbed.absorption
    roles, rope = absorbed.roles, sympy.Add(*(extent(term.channel) for term in absorbed.terms[1:]))
    distinct = {*k.weight.axes, *v.weight.axes, *k.latent.axes}  # along the other axes, rows share expanded keys
    queries = extent(axis for axis in (*roles.batch, *roles.query) if axis not in distinct)
    head = extent(k.channel) + extent(v.channel)
    return latent.gain(queries, extent(roles.key), extent(roles.value_channel), head, rope, on_gpu)


def remark(mla: Mla, form: Match | None, overruled: bool) -> str:
    """What the report adds about a site that takes this form. `overruled` says that the lengths did not decide."""
    if form and form.absorption:
        return "; absorbed"
    if not mla.expanded or mla.expanded.attention.latent or (mla.absorbed and overruled):
        return ""
    return f"; it stays expanded, as {mla.reason or NO_GAIN}"


def for_kernel(match: Match, paged: bool) -> Match:
    """Returns the site with everything added that its kernel must be told.

    The captured tensors that the graph does not hold yet follow `tensors`: what an absorbed bias adds to each row's
    scores, then q and k of the second product.
    """
    attention, tensors, sizes = match.attention, match.tensors, match.sizes
    if paged and match.paged:
        attention, tensors, sizes = replace(attention, cache=match.paged.cache), match.paged.tensors, match.paged.sizes
    count = len(tensors)
    if match.absorption:
        axes = [*((axis,) for axis in match.roles.batch), match.roles.query]
        heads = [not set(run).isdisjoint(match.absorption.v.weight.axes) for run in axes]
        attention = replace(attention, order=tuple(sorted(range(len(axes)), key=lambda at: not heads[at])))
        if match.absorption.k.biases:
            attention, count = _shifted(attention, count, torch.promote_types(match.dtype, torch.float32)), count + 1
    if paged and match.paged and match.paged.factors:
        attention = fp8.descaled(attention, *match.paged.factors)
    if match.apart and len(match.terms) == 2:
        width = extent(match.terms[1].channel)
        channels = const(int(width)) if width.is_Integer else make("size", (), torch.int64, len(sizes))
        lacks = (at for at, axis in enumerate(match.roles.batch) if axis not in match.terms[1].k.axes)
        shared = tuple(at for at in lacks if at not in match.group)
        attention = replace(attention, second=Second(count, count + 1, channels, shared))
        sizes = sizes if width.is_Integer else (*sizes, width)
    return replace(match, attention=attention, tensors=tensors, sizes=sizes, paged=match.paged if paged else None)


def _shifted(attention: Attention, tensor: int, dtype: torch.dtype) -> Attention:
    """Returns the description with a captured number for each row added to the score, before any step of its
    program.
    """
    shift = make("load", tuple(map(index, (*range(attention.rank), QUERY))), dtype, tensor)

    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        return apply("add", dtype, node, shift) if node.op == "score" else rebuild(node, args)

    return attention.map(lambda expr: transform(expr, visit))


def realigned(match: Match) -> dict[int, int]:
    """The captured tensors whose tiles must be read from a copy with rows of whole lines, and their keys' dimension.

    Read as they lie, element by element, they make a kernel ten times slower.
    """
    found = {}
    for load in (load for expr in match.attention.expressions() for load in expr.find("load")):
        if QUERY in load.axes and index(KEY) in load.args and load.value < len(match.tensors):
            value, dim = example(match.tensors[load.value]), load.args.index(index(KEY))
            steps = [step for at, step in enumerate(value.stride()) if at != dim and hint(value.shape[at]) > 1]
            whole = all(symbolic(n) % LINE == 0 for n in (value.shape[dim], *steps)) and hint(value.stride(dim)) == 1
            spread = [size for size, step in zip(value.shape, value.stride(), strict=True) if not hint(step)]
            # The copy takes the first entry along these: it may not exist, and would get the gradient of all.
            stays = free_unbacked_symbols(spread) or (value.requires_grad and 0 in map(hint, steps))
            if hint(value.stride(dim)) and not whole and not stays:
                found[load.value] = dim
    return found
