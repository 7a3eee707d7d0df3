"""A call as an `Attention`, for operands [batch, kv heads, group, length, channels]."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.functional import describe
from attnfuse.hf.call import Call, Numbers
from attnfuse.ir.attention import ABSORBING, Attention, Mask
from attnfuse.ir.build import apply, both, cast, where
from attnfuse.ir.evaluate import visible
from attnfuse.ir.expr import KEY, QUERY, Expr, const, index, make
from attnfuse.rewriter.spec import loads

GROUP = (2,)
_INT, _WIDE = torch.int64, torch.float32
Held = tuple[torch.dtype, bool, bool, bool, bool]  # a tensor's type, and whether it varies along each axis


class Form(NamedTuple):
    """All of a call but its sizes. The description's tensors and sizes are those that are given, in this order."""

    dtype: torch.dtype
    numbers: Numbers
    low: bool
    high: bool
    first: Held | None
    last: Held | None
    present: Held | None
    dense: Held | None
    bias: Held | None
    sink: Held | None


def _held(x: Tensor | None) -> Held | None:
    if x is None:
        return None
    batch, heads, queries, keys = x.shape
    return x.dtype, bool(batch != 1), bool(heads != 1), bool(queries != 1), bool(keys != 1)


def form_of(call: Call) -> Form:
    sides = call.visible.low is not None, call.visible.high is not None
    return Form(call.q.dtype, call.numbers, *sides, *map(_held, (*call.visible.tensors, call.bias, call.sink)))


def _loads(form: Form) -> list[Expr | None]:
    found: list[Expr | None] = []
    for held in form[4:]:
        if isinstance(held, tuple):
            dtype, batch, heads, *rest = held
            varies = zip((0, 1, 2, QUERY, KEY), (batch, heads, heads, *rest), strict=True)
            indices = tuple(index(axis) if moves else const(0) for axis, moves in varies)
            found.append(make("load", indices, dtype, len(found) - found.count(None)))
        else:
            found.append(None)
    return found


def _bound(pick: str, size: int | None, load: Expr | None) -> Expr | None:
    diagonal = None if size is None else apply("add", _INT, index(QUERY), make("size", (), _INT, size))
    listed = load and cast(load, _INT)
    return apply(pick, _INT, diagonal, listed) if diagonal and listed else diagonal or listed


@lru_cache(maxsize=256)
def attention(form: Form) -> Attention:
    first, last, present, dense, bias, sink = _loads(form)
    options = describe.Options(form.numbers.scale, softcap=form.numbers.softcap, dropout=form.numbers.dropout)
    base = loads(describe.spec(options, (None,) * len(describe.Captured._fields), form.dtype, 1, 0, 0)).record
    shown = plain = base.logits if bias is None else apply("add", _WIDE, base.logits, cast(bias, _WIDE))
    keep = clear = [x for x in (present, dense) if x is not None and x.dtype == torch.bool]
    lower = _bound("maximum", 0 if form.low else None, first)
    upper = _bound("minimum", int(form.low) if form.high else None, last)
    allowed = visible(Mask(lower, upper, both(*keep)))
    if dense is not None and dense.dtype.is_floating_point:
        addend = cast(dense, _WIDE)
        shown = apply("add", _WIDE, plain, addend)
        clear = [*keep, apply("eq", torch.bool, addend, const(0, _WIDE))]
        lowest = max(ABSORBING, torch.finfo(form.dtype if form.numbers.additive else dense.dtype).min)
        keep = [*keep, apply("lt", torch.bool, const(lowest, _WIDE), addend)]
    mask = Mask(lower, upper, both(*keep), both(*clear)) if keep else Mask(lower, upper)
    logits = shown
    if bias is not None:  # beside a bias, "sdpa" too hides a key by adding finfo.min
        logits = apply("add", _WIDE, shown, where(allowed, const(0, _WIDE), const(torch.finfo(_WIDE).min, _WIDE)))
    elif form.numbers.additive:
        logits = where(allowed, shown, const(-math.inf, _WIDE))
    dead = "redo" if form.numbers.additive else "zero"
    return replace(base, logits=logits, mask=mask, shown=shown, plain=plain, dead=dead, sink=sink and cast(sink, _WIDE))
