"""Builds descriptions from the words of the field, for operands [batch, kv heads, group, length, channels]."""

import math
from dataclasses import replace

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from attnfuse.ir.attention import ABSORBING, Attention, Mask
from attnfuse.ir.build import apply, both, cast, where
from attnfuse.ir.evaluate import visible
from attnfuse.ir.expr import KEY, QUERY, Expr, const, count, index, make
from attnfuse.ir.layout import Cache
from attnfuse.ir.sdpa import SAFE_FILL

GROUP = (2,)
BY_TOKENS, BY_HEADS = (0, 3, 1, 2), (0, 1, 2, 3)  # the orders of a result in memory
Broadcast = tuple | None  # a tensor's type, and whether it varies along each of [batch, heads, queries, keys]
_INT = torch.int64


class Leaves:
    """Numbers a description's captured tensors and sizes, in the order in which they are asked for."""

    def __init__(self) -> None:
        self.tensors = self.sizes = 0

    def tensor(self) -> int:
        self.tensors += 1
        return self.tensors - 1

    def load(self, dtype: torch.dtype, *indices: Expr) -> Expr:
        return make("load", indices, dtype, self.tensor())

    def broadcast(self, held: Broadcast) -> Expr | None:
        if held is None:
            return None
        dtype, batch, heads, *rest = held
        varies = zip((0, 1, 2, QUERY, KEY), (batch, heads, heads, *rest), strict=True)
        return self.load(dtype, *(index(axis) if moves else const(0) for axis, moves in varies))

    def size(self, op: str = "size", dtype: torch.dtype = _INT) -> Expr:
        self.sizes += 1
        return make(op, (), dtype, self.sizes - 1)


def broadcast_of(x: torch.Tensor | None) -> Broadcast:
    return None if x is None else (x.dtype, *[guard_scalar(size != 1) for size in x.shape])


def plus(a: Expr, b: Expr) -> Expr:
    return apply("add", _INT, cast(a, _INT), cast(b, _INT))


def minus(a: Expr, b: Expr) -> Expr:
    return apply("sub", _INT, cast(a, _INT), cast(b, _INT))


BOTTOM_RIGHT = minus(count(KEY), count(QUERY))  # the diagonal that ends at the last key


def band(low: Expr | None, high: Expr | None, first: Expr | None = None, last: Expr | None = None) -> Mask:
    """Returns the mask that shows the keys with low <= key - query <= high, and first <= key <= last."""

    def bound(pick: str, step: Expr | None, end: Expr | None) -> Expr | None:
        diagonal, end = step and plus(index(QUERY), step), end and cast(end, _INT)
        return apply(pick, _INT, diagonal, end) if diagonal and end else diagonal or end

    return Mask(bound("maximum", low, first), bound("minimum", high, last))


def window(left: Expr | None, right: Expr | None, diagonal: Expr, chunk: int = 0) -> Mask:
    """Returns the mask of a window around `diagonal`.

    With a `chunk`, a query also sees only into its own run of so many keys.
    """
    first = last = None
    if chunk:
        place = plus(index(QUERY), diagonal)
        first = minus(place, apply("mod", _INT, place, const(chunk)))
        last = plus(first, const(chunk - 1))
    return band(left and minus(diagonal, left), right and plus(diagonal, right), first, last)


def dealt(total: Expr, ranks: int, rank: int) -> Mask:
    """Returns one rank's causal mask, where a `total` of keys is dealt out among the ranks in turn."""
    place = plus(index(QUERY), minus(total, count(QUERY)))
    return Mask(upper=apply("floordiv", _INT, minus(place, const(rank)), const(ranks)))


def alibi(slope: Expr, diagonal: Expr, wide: torch.dtype) -> Expr:
    """Returns ALiBi's penalty, which is subtracted from a logit."""
    distance = cast(apply("abs", _INT, minus(plus(index(QUERY), diagonal), index(KEY))), wide)
    return apply("mul", wide, cast(slope, wide), distance)


def paged(capacity: Expr, table: int, dtype: torch.dtype, page_size: int) -> Cache:
    """Describes a paged cache. `table` is the position of its block table among the captured tensors."""
    entry, slot = (apply(op, _INT, index(KEY), const(page_size)) for op in ("floordiv", "mod"))
    return Cache(capacity, make("load", (index(0), entry), dtype, table), slot, source="block_table")


def scaled(dtype: torch.dtype, scale: Expr, softcap: Expr | None = None) -> Expr:
    """Returns the score times `scale`, under any `softcap`. The scale must already be divided by that cap."""
    wide = torch.promote_types(dtype, torch.float32)
    logits = apply("mul", wide, make("score", (), wide), scale)
    if softcap:  # a tanh of 16 bits may be the GPU's fast one
        logits = apply("mul", wide, apply("tanh", dtype, logits), softcap)
    return logits


def attention(logits: Expr, mask: Mask, dropout: Expr | None = None, sink: Expr | None = None) -> Attention:
    """Returns a description in which a row with no key gives zeros, and the result lies token by token."""
    return Attention(logits, mask, logits, logits, "zero", True, sink and cast(sink, logits.dtype), BY_TOKENS, dropout)


def keeping(described: Attention, *tests: Expr) -> Attention:
    """Returns the description with only those keys visible for which the `tests` hold too."""
    mask = described.mask
    keep, clear = (both(*filter(None, [part]), *tests) for part in (mask.keep, mask.clear))
    return replace(described, mask=replace(mask, keep=keep, clear=clear)) if tests else described


def adding(described: Attention, addend: Expr, lowest: float) -> Attention:
    """Returns the description with an additive mask, which hides a key where it is as low as `lowest`."""
    mask, wide = described.mask, described.shown.dtype
    shown = apply("add", wide, described.shown, addend)
    shows = apply("lt", torch.bool, const(max(ABSORBING, lowest), wide), cast(addend, wide))
    idle = apply("eq", torch.bool, cast(addend, wide), const(0, wide))
    keep, clear = (both(*filter(None, [part]), test) for part, test in ((mask.keep, shows), (mask.clear, idle)))
    return replace(described, logits=shown, shown=shown, mask=replace(mask, keep=keep, clear=clear))


def hiding_as_added(described: Attention, mask: Mask, finite: torch.dtype | None) -> Attention:
    """Makes a row that sees no key give what eager attention's additions would give it, and not zeros.

    `mask` hides its keys by -inf, or else by adding a number of the type `finite` that absorbs their logits.
    """
    shown, seen = described.shown, visible(mask)
    if finite:
        logits = apply("add", shown.dtype, shown, where(seen, const(0, finite), const(SAFE_FILL, finite)))
    else:
        logits = where(seen, shown, const(-math.inf, shown.dtype))
    return replace(described, logits=logits, empty_rows="redo")
