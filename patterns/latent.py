"""Finds the forms that a site can take as latent attention (MLA).

Expanded, its score is two products, and the second key is one that the heads share. Absorbed, the projections that make
k and v from a latent act on q and on the result, and the latent itself is both k and v.

projection may be `linear`, `matmul`, `addmm` or `einsum`, with a bias or a fixed scale, and its weights may be computed
in the graph. A cache may be paged, if one table serves the latent and the rope key.

A site stays expanded if the latent, the weights or the projection's result are overwritten before the attention ends,
since the absorbed form would read other values. It also does if the projection and the two products run in different
dtypes, since one kernel could not round as they do.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.attention import Attention
from attnfuse.patterns import pieces, projections, sites
from attnfuse.patterns.axes import Axis, Run, extent, fresh, leaves, position, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.memory import is_dtensor, storages
from attnfuse.patterns.nodes import AUTOCAST, Stop, aten_name, example, hint, is_assignment, written
from attnfuse.patterns.operands import Operand, Term
from attnfuse.patterns.origins import CATS, CUTS, source_of, trail
from attnfuse.patterns.projections import Projection

_SHARED = "the expanded k or v is used elsewhere too, as by a cache"


class Absorption(NamedTuple):
    k: Projection
    v: Projection
    spared: frozenset[fx.Node]  # the nodes that hold the expanded k and v


@dataclass(frozen=True, eq=False)
class Form:
    terms: tuple[Term, ...]
    v: Operand
    value_channel: Run
    latent: bool = False  # v is the first key
    absorption: Absorption | None = None

    @property
    def keyed(self) -> Run:
        """The axes of k and v."""
        return used(run for x in (self.v, *(term.k for term in self.terms)) for run in x.dims)


class Forms(NamedTuple):
    expanded: Form | None
    absorbed: Form | None
    reason: str  # why there is no absorbed one
    joins: bool = False  # whether the source joins k from two pieces, for this site alone


def forms(lifter: Lifter, source: Form, dtype: torch.dtype, live: set[fx.Node]) -> Forms:
    """Finds the expanded and the absorbed form of a site, as far as it has them. This may split axes."""
    if is_dtensor(example(lifter.consumer)) or len(source.terms) > 2:
        return Forms(None, None, "it runs on DTensors, or adds more than two products")
    apart, expanded, joins = None, None, False
    try:
        with lifter.addressing() as spine:
            with suppress(Stop):
                apart = _apart(lifter, source)
            if apart and (apart.latent or len(source.terms) == 2 or _is_shared(apart.terms[1], apart.terms[0])):
                expanded = apart
            if apart and len(source.terms) == 1 and pieces.joined(lifter, source.terms[0].k, source.terms[0].channel):
                joins = _made_from(lifter, [source.terms[0].k.node], spine, live) is not None
            if expanded and expanded.latent:
                raise Stop("it is absorbed already")
            if not expanded and extent(lifter.key) in map(extent, lifter.rows):
                raise Stop("it has as many queries as keys")
            absorbed = _absorbed(lifter, apart or source, dtype, spine, live)
            if apart and not expanded and not _spread(apart.terms[1]) <= _spread(absorbed.terms[0]):
                raise Stop("each head has its own rope key")
            return Forms(expanded, absorbed, "", joins)
    except Stop as stop:
        return Forms(expanded, None, str(stop), joins)


def objection(absorption: Absorption | None, attention: Attention, captured: Sequence[fx.Node]) -> str | None:
    """Returns why the described site cannot be absorbed after all, or None if it can."""
    assert absorption is not None
    empty = attention.empty_rows
    zeros = attention.muted or empty == "zero" or (empty == "redo" and attention.zero_if_empty)
    if absorption.v.biases and (zeros or attention.sink is not None or attention.dropout):
        return "v has a bias, and under a sink, dropout or a row of zeros the weights do not add up to 1"
    return None if absorption.spared.isdisjoint(captured) else _SHARED


def _spread(term: Term) -> set[Axis]:
    """The axes along which there are different keys."""
    return set(term.k.axes) - set(used([term.channel]))


def _is_shared(term: Term, other: Term) -> bool:
    """Whether each key of `term` serves several of `other`."""
    return _spread(term) < _spread(other)


def _apart(lifter: Lifter, source: Form) -> Form | None:
    """Returns the site with its terms apart, or None.

    The latent's term comes first, or else that of the key which heads do not share.
    """
    terms = source.terms if len(source.terms) == 2 else _taken_apart(lifter, source)
    for order in (terms, terms[::-1]):
        if _is_value(lifter, order[0].k, order[0].channel, source):
            return replace(source, terms=order, latent=True)
    if len(terms) == 1:
        return None
    first, second = terms
    narrower = (extent(second.channel) - extent(first.channel)).is_positive
    swap = _is_shared(first, second) or (_spread(first) == _spread(second) and narrower)
    return replace(source, terms=terms[::-1] if swap else terms)


def _taken_apart(lifter: Lifter, source: Form) -> tuple[Term, ...]:
    """Splits the product into two terms, if k is joined from two pieces or v is its leading channels."""
    (term,), leading = source.terms, extent(source.value_channel)
    found = pieces.joined(lifter, term.k, term.channel)
    edge = found[0].width if found else leading
    rest = extent(term.channel) - edge
    narrower = _width(source.v, source.value_channel) < _width(term.k, term.channel)
    if not (found or (narrower and _is_value(lifter, term.k, term.channel, source, leading=True))):
        return (term,)
    starts, runs = (sympy.S.Zero, edge), (fresh(edge), fresh(rest))

    def halves(x: Operand) -> list[Operand]:
        own = pieces.joined(lifter, x, term.channel)
        if own and own[0].width == edge:
            with suppress(Stop):
                return [pieces.follow(lifter, x, term.channel, *pair) for pair in zip(own, runs, strict=True)]
        return [pieces.sliced(x, term.channel, *pair) for pair in zip(starts, runs, strict=True)]

    return tuple(map(Term, halves(term.q), halves(term.k), runs))


def _width(x: Operand, channel: Run) -> int:
    """The count of channels in this trace."""
    return math.prod(
        hint(n) for n, run in zip(example(x.node).shape, x.dims, strict=True) if set(leaves(run)) & set(leaves(channel))
    )


def _is_value(lifter: Lifter, k: Operand, channel: Run, source: Form, leading: bool = False) -> bool:
    """Whether v is this key, or its `leading` channels."""
    if not leading and extent(channel) != extent(source.value_channel):
        return False
    with suppress(Stop):
        return _same(lifter, pieces.sliced(k, channel, sympy.S.Zero, source.value_channel), source.v)
    return False


def _same(lifter: Lifter, a: Operand, b: Operand) -> bool:
    """Whether both are the same elements of one tensor, at a time when that held the same values."""
    trails = [list(trail(lifter, x.node)) for x in (a, b)]
    common = set.intersection(*({x.node, *(s.source for s in steps)} for x, steps in zip((a, b), trails, strict=True)))

    def places(x: Operand, steps: list) -> set[Hashable]:
        at = x.at
        found: set[Hashable] = {(x.node, lifter.memory.last_write(x.node, lifter.end), *map(position, at))}
        with suppress(Stop):
            for step in steps:
                at = step.back(lifter, at)
                found.add((step.source, lifter.memory.last_write(step.source, step.time), *map(position, at)))
        return found

    return bool(common) and a.dtype == b.dtype and not places(a, trails[0]).isdisjoint(places(b, trails[1]))


def _absorbed(lifter: Lifter, form: Form, dtype: torch.dtype, spine: set[fx.Node], live: set[fx.Node]) -> Form:
    first, *rest = form.terms
    if first.k.parts:
        raise Stop("a piece of k is overwritten before the attention ends")
    summed = cache(fresh)
    k = projections.follow(lifter, first.k, first.channel, summed)
    v = projections.follow(lifter, form.v, form.value_channel, summed)
    if not _same(lifter, k.latent, v.latent):
        raise Stop("k and v are projected from different tensors")
    end = lifter.memory.nodes[lifter.end]
    dtypes = {first.k.dtype, form.v.dtype, *(example(node).dtype for node in (k.node, v.node, end))}
    if dtypes != {dtype} or end.meta.get(AUTOCAST) != lifter.consumer.meta.get(AUTOCAST):
        raise Stop("the projection and the two products do not all run in one dtype")
    spared = _made_from(lifter, [k.node, v.node], spine, live)
    kept = [*(term.q for term in form.terms), *(term.k for term in rest)]
    if spared is None or not spared.isdisjoint(x.node for x in kept):
        raise Stop(_SHARED)
    channel = tuple(axis for axis in k.latent.axes if axis not in used(first.k.dims))
    return Form((replace(first, k=k.latent, channel=channel), *rest), k.latent, channel, True, Absorption(k, v, spared))


def _made_from(
    lifter: Lifter, nodes: Iterable[fx.Node], spine: set[fx.Node], live: set[fx.Node]
) -> frozenset[fx.Node] | None:
    """Returns these nodes and those that carry their values to the site, or None if anything else needs them."""
    found, work = set(), list(nodes)
    while work:
        node = work.pop()
        if node in found or node in spine:
            continue
        if node.op in ("placeholder", "get_attr"):
            return None
        found.add(node)
        users = [user for user in sites.readers(node) if user in live and user not in spine]
        if not all(map(_carries, users)):
            return None
        work += users
        if targets := set().union(*map(storages, written(node))):
            work += [other for other in lifter.memory.nodes if not targets.isdisjoint(storages(other))]
    return frozenset(found)


def _carries(node: fx.Node) -> bool:
    moves = aten_name(node) in (*CATS, *CUTS, "copy", "slice_scatter", "add", "mul", "div")
    return moves or is_assignment(node) or source_of(node) is not None
