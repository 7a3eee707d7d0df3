"""The form of a site in which each query reads only the keys that it picks, and any window beside them.

Each query becomes an item of the batch, and its heads the rows. The graph lists the keys that its mask leaves visible,
each once, and the list addresses k and v as a block table would.

So a pick that is repeated in a mask counts once, whereas it counts each time where the source gathers k and v by the
picks. A window's keys may be another tensor's, joined by `cat`. Where the graph projects k and v from a latent, that is
absorbed, so all heads share each picked row.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from attnfuse.ir import picks
from attnfuse.ir.attention import Attention, Mask
from attnfuse.ir.build import apply, both, cast, rebuild, where
from attnfuse.ir.evaluate import visible
from attnfuse.ir.expr import CHANNEL, FALSE, KEY, QUERY, TRUE, Expr, const, index, make, transform
from attnfuse.ir.layout import Cache
from attnfuse.patterns import masks, picking
from attnfuse.patterns.axes import combine, extent, fresh, leaves, size_expr
from attnfuse.patterns.integers import Integers
from attnfuse.patterns.lists import COUNTS, KEYS, PICKS, Column, Lists
from attnfuse.patterns.match import Match, Matcher, number, numbered, order_of, swap
from attnfuse.patterns.nodes import Hints, Stop, example, measure, shape
from attnfuse.patterns.operands import Operand
from attnfuse.patterns.paging import Paged, Pages
from attnfuse.patterns.parts import Part
from attnfuse.patterns.roles import Roles

_INT, _SLOT = torch.int64, index(KEY)
_MOST_TERMS = 64


def forms(matcher: Matcher, match: Match) -> tuple[Match, ...]:
    """Returns the site's sparse forms, if its mask is made of picks: one for each form that it has as latent
    attention.
    """
    if not any(picking.may_be_written(matcher.memory, node, match.result) for node in match.tensors):
        return ()
    again = matcher.match(match.anchor, match.differentiable, kind=picking.Picking)
    if not isinstance(again, Match) or again.result is not match.result or again.mla is None:
        return ()
    found = []
    for form in filter(None, (again.mla.absorbed, again.mla.expanded or again)):
        with suppress(Stop):
            found.append(_by_picks(form, matcher.hints))
    return tuple(found)


def _unnumbered(expr: Expr, tensors: Sequence[Any], sizes: Sequence[sympy.Expr]) -> Expr:
    def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
        table = {"load": tensors, "size": sizes}.get(node.op)
        return make(node.op, args, node.dtype, node.value if table is None else table[node.value])

    return transform(expr, visit)


def _is_monotone(test: Expr, picked: Expr) -> bool:
    """Whether being picked can only show a key."""
    if test.op in ("and", "or"):
        return all(_is_monotone(arg, picked) for arg in test.args)
    return test is picked or picked not in test.nodes


def _picked_keys(picked: Expr, integers: Integers) -> tuple[Expr, Expr, sympy.Expr]:
    """Returns the key and the pick at each slot of a column, and the column's length."""

    def shifted(x: Expr) -> tuple[Expr, Expr]:
        """Splits `x` into a term that holds the key and a term that does not."""
        value = integers.read(x)
        keyed = [part for part in integers.parts(value) if KEY in part.axes]
        rest = (value - integers.read(keyed[0])).expand() if len(keyed) == 1 else value
        if len(keyed) != 1 or any(KEY in part.axes for part in integers.parts(rest)):
            raise Stop("its picks are not keys, or blocks of them")
        return keyed[0], integers.write(rest)

    sought, entry, length = picked.args
    (part, outer), block, inner = shifted(sought), 1, const(0)
    if part.op == "floordiv" and part.args[1].is_const and part.args[1].value > 0:
        block, (part, inner) = part.args[1].value, shifted(part.args[0])
    if part is not index(KEY) or KEY in entry.axes:
        raise Stop("its picks are not keys, or blocks of them")
    entry = swap(entry, CHANNEL, apply("floordiv", _INT, _SLOT, const(block)))
    within = apply("mod", _INT, _SLOT, const(block)) if block > 1 else const(0)
    key = combine(apply("sub", _INT, entry, outer), sympy.Integer(block), within)
    return apply("sub", _INT, key, inner), entry, block * integers.read(length)


def _alternatives(test: Expr) -> list[list[Expr]]:
    """Returns lists of tests, such that `test` holds exactly where all the tests of one list do."""
    if test.op not in ("and", "or"):
        return [] if test is FALSE else [[test]]
    a, b = map(_alternatives, test.args)
    if len(found := a + b if test.op == "or" else [x + y for x, y in product(a, b)]) > _MOST_TERMS:
        raise Stop("its mask has too many parts")
    return found


def _windows(test: Expr, keys: sympy.Expr, integers: Integers, hints: Hints) -> list[tuple[Expr, sympy.Expr]]:
    """Returns runs of keys, each as its first key and its length, outside of which `test` fails."""
    found = []
    for tests in _alternatives(test):
        bounds = [(const(0), size_expr(keys - 1)), *filter(None, (masks.interval(x, integers) for x in tests))]
        pairs = product(*(filter(None, side) for side in zip(*bounds, strict=True)))
        spans = [(low, (integers.read(high) - integers.read(low) + 1).expand()) for low, high in pairs]
        if not any(integers.is_nonnegative(-length) for _, length in spans):
            low, length = min((x for x in spans if not integers.parts(x[1])), key=lambda x: measure(x[1], hints))
            found.append((low, length if length.is_positive else Max(length, 1)))
    return list(dict.fromkeys(found))


def _columns(seen: Expr, picked: Expr, keys: sympy.Expr, integers: Integers, hints: Hints) -> list[Column]:
    """Returns columns that list all the keys that may be visible.

    A key that is not visible is listed as the count of keys.
    """
    end = size_expr(keys)

    def column(key: Expr, test: Expr, length: sympy.Expr, *more: Expr) -> Column:
        inside = apply("le", torch.bool, const(0), key), apply("lt", torch.bool, key, end)
        test = swap(test, index(KEY), integers.bounded(key, keys, False))
        return Column(cast(where(both(*inside, *more, test), key, end), torch.int32), length)

    (key, entry, length), others = _picked_keys(picked, integers), swap(seen, picked, FALSE)
    found = [column(key, swap(seen, picked, TRUE), length, apply("le", torch.bool, const(0), entry))]
    windows = _windows(others, keys, integers, hints)
    return found + [column(apply("add", _INT, first, _SLOT), others, length) for first, length in windows]


def _as_items(form: Match, varying: frozenset[int], slots: sympy.Expr) -> tuple[Roles, Callable[[Expr], Expr]]:
    """Returns the roles in which each query is an item of the batch, and a function that rewrites an expression for
    them.
    """
    old, shared = form.roles, [at for at in form.group if at not in varying]
    items = [*(axis for at, axis in enumerate(old.batch) if at not in shared), *old.query]
    batch = (*items, *(old.batch[at] for at in shared))
    places = {index(at): index(batch.index(axis)) for at, axis in enumerate(old.batch)}
    places[index(QUERY)] = reduce(
        lambda at, axis: combine(at, axis.size, index(batch.index(axis))), old.query, const(0)
    )
    roles = Roles(batch, (), fresh(slots), old.value_channel)
    return roles, lambda expr: transform(expr, lambda node, args: places.get(node) or rebuild(node, args))


def _at_most(size: sympy.Expr) -> int:
    bounds = size.args if isinstance(size, Min | sympy.Min) else (size,)
    return min((int(bound) for bound in bounds if bound.is_Integer), default=1 << 31)


def _as_a_cache(x: Operand, form: Match) -> Pages:
    if x.dtype not in (example(x.node).dtype, form.dtype) or not set(x.axes).issuperset(leaves(form.roles.key)):
        raise Stop("k or v is cast twice, or is the same for all keys")
    parts = x.parts or tuple(Part(n, sympy.S.Zero, run) for n, run in zip(shape(x.node), x.dims, strict=True))
    return Pages(x.node, parts, ((), form.roles.key), ())


def _by_picks(form: Match, hints: Hints) -> Match:
    paged = form.paged if form.paged and not form.paged.factors else None
    tables = (paged.tensors, paged.sizes) if paged else (form.tensors, form.sizes)
    keys, integers = extent(form.roles.key), Integers(form.roles.extent)
    dense = replace(form.attention, cache=paged and paged.cache).map(lambda expr: _unnumbered(expr, *tables))
    seen, found = visible(dense.mask), {x for expr in dense.expressions() for x in expr.find("picked")}
    if len(found) != 1 or any(expr.has("tally") for expr in dense.expressions()):
        raise Stop("its mask is not made of one list of picks")
    if dense.dropout or dense.muted or form.escapes or (len(form.terms) > 1 and not form.apart):
        raise Stop("the sparse kernel does not serve it")
    picked = found.pop()
    if picked not in seen.walk() or not _is_monotone(seen, picked):
        raise Stop("its picks do not decide which keys are hidden")
    columns, shown = _columns(seen, picked, keys, integers, hints), swap(dense.shown, picked, TRUE)
    if len(columns) > 1 and shown is not swap(dense.shown, picked, FALSE):
        raise Stop("being picked changes a key's logit")

    slots = sympy.Add(*(column.length for column in columns))
    roles, moved = _as_items(form, seen.axes, slots)
    axes = moved(seen).axes - {KEY}
    row = *(index(at) if at in axes else const(0) for at in range(len(roles.batch))), const(0)
    whole = dense.cache or Cache(size_expr(keys), const(0), index(KEY))
    whole = Cache(whole.capacity, moved(whole.page), moved(whole.slot), picked=True)
    key = cast(make("load", (*row, _SLOT), torch.int32, KEYS), _INT)
    shown = swap(moved(shown), index(KEY), key)
    cache = Cache(size_expr(slots), swap(whole.page, index(KEY), key), swap(whole.slot, index(KEY), key), picked=True)
    mask = Mask(upper=apply("sub", _INT, cast(make("load", row, torch.int32, COUNTS), _INT), const(1)))
    logits, sought, entry, length = shown, *map(moved, picked.args)
    if dense.repair:
        most = _at_most(integers.read(length))
        among = picks.is_among(sought, lambda place: make("load", (*row, place), torch.int32, PICKS), length, most)
        logits, cache = swap(moved(dense.logits), moved(picked), among), replace(cache, whole=whole)
    attention = replace(dense, logits=logits, mask=mask, shown=shown, plain=shown, cache=cache)
    attention = replace(
        attention, sink=dense.sink and moved(dense.sink), order=order_of(form.result, form.result_dims, roles)
    )

    own: tuple[list, list] = [], []
    entries = Column(cast(swap(entry, CHANNEL, _SLOT), torch.int32), integers.read(length))
    listed = [
        x._replace(keys=numbered(keys, *own))
        for x, keys in ((entries, entries.keys), *((x, moved(x.keys)) for x in columns))
    ]
    lists = Lists(tuple(listed[1:]), listed[0], keys, axes, *map(tuple, own))
    operands = [*(term.k for term in form.terms), *[form.v] * (not dense.latent)]
    held = paged.held if paged else tuple(_as_a_cache(x, form) for x in operands)
    return _with(form, roles, *number(attention), held, lists)


def _with(
    form: Match, roles: Roles, attention: Attention, tensors: tuple, sizes: tuple, held: tuple[Pages, ...], lists: Lists
) -> Match:
    assert attention.cache is not None
    paged = Paged(held, attention.cache, tensors, sizes)
    described = {"attention": replace(attention, cache=None), "tensors": tensors, "sizes": sizes}
    return replace(form, **described, roles=roles, packed=None, paged=paged, lists=lists, mla=None)  # type: ignore[arg-type]
