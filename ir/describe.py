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
    """The keys with low <= key - query <= high, and first <= key <= last."""

    def bound(pick: str, step: Expr | None, end: Expr | None) -> Expr | None:
        diagonal, end = step and plus(index(QUERY), step), end and cast(end, _INT)
        return apply(pick, _INT, diagonal, end) if diagonal and end else diagonal or end

    return Mask(bound("maximum", low, first), bound("minimum", high, last))


def window(left: Expr | None, right: Expr | None, diagonal: Expr, chunk: int = 0) -> Mask:
    """With a `chunk`, the keys are cut into runs of so many, and a query sees only into the run where it stands."""
    first = last = None
    if chunk:
        place = plus(index(QUERY), diagonal)
        first = minus(place, apply("mod", _INT, place, const(chunk)))
        last = plus(first, const(chunk - 1))
    return band(left and minus(diagonal, left), right and plus(diagonal, right), first, last)


def dealt(total: Expr, ranks: int, rank: int) -> Mask:
    """Causal, where a `total` of keys is dealt out among the ranks in turn, and these are the keys of one."""
    place = plus(index(QUERY), minus(total, count(QUERY)))
    return Mask(upper=apply("floordiv", _INT, minus(place, const(rank)), const(ranks)))


def alibi(slope: Expr, diagonal: Expr, wide: torch.dtype) -> Expr:
    """What is taken from a logit."""
    distance = cast(apply("abs", _INT, minus(plus(index(QUERY), diagonal), index(KEY))), wide)
    return apply("mul", wide, cast(slope, wide), distance)


def paged(capacity: Expr, table: int, dtype: torch.dtype, page_size: int) -> Cache:
    """`table` is the position of a block table among the captured tensors."""
    entry, slot = (apply(op, _INT, index(KEY), const(page_size)) for op in ("floordiv", "mod"))
    return Cache(capacity, make("load", (index(0), entry), dtype, table), slot, source="block_table")


def scaled(dtype: torch.dtype, scale: Expr, softcap: Expr | None = None) -> Expr:
    """The score times `scale`. Under a `softcap`, the scale is the one that has been divided by it."""
    wide = torch.promote_types(dtype, torch.float32)
    logits = apply("mul", wide, make("score", (), wide), scale)
    if softcap:  # a tanh of 16 bits may be the GPU's fast one
        logits = apply("mul", wide, apply("tanh", dtype, logits), softcap)
    return logits


def attention(logits: Expr, mask: Mask, dropout: Expr | None = None, sink: Expr | None = None) -> Attention:
    """A row with no key gives zeros, and the result lies token by token."""
    return Attention(logits, mask, logits, logits, "zero", True, sink and cast(sink, logits.dtype), BY_TOKENS, dropout)


def keeping(described: Attention, *tests: Expr) -> Attention:
    """With only those keys for which these hold too."""
    mask = described.mask
    keep, clear = (both(*filter(None, [part]), *tests) for part in (mask.keep, mask.clear))
    return replace(described, mask=replace(mask, keep=keep, clear=clear)) if tests else described


def adding(described: Attention, addend: Expr, lowest: float) -> Attention:
    """With an additive mask, which hides a key at `lowest`."""
    mask, wide = described.mask, described.shown.dtype
    shown = apply("add", wide, described.shown, addend)
    shows = apply("lt", torch.bool, const(max(ABSORBING, lowest), wide), cast(addend, wide))
    idle = apply("eq", torch.bool, cast(addend, wide), const(0, wide))
    keep, clear = (both(*filter(None, [part]), test) for part, test in ((mask.keep, shows), (mask.clear, idle)))
    return replace(described, logits=shown, shown=shown, mask=replace(mask, keep=keep, clear=clear))


def hiding_as_added(described: Attention, mask: Mask, finite: torch.dtype | None) -> Attention:
    """A row that sees no key gets what eager attention's additions give it, and not zeros.

    `mask` hides its keys by -inf, or else by adding a number of the type `finite` that absorbs their logits.
    """
    shown, seen = described.shown, visible(mask)
    if finite:
        logits = apply("add", shown.dtype, shown, where(seen, const(0, finite), const(SAFE_FILL, finite)))
    else:
        logits = where(seen, shown, const(-math.inf, shown.dtype))
    return replace(described, logits=logits, empty_rows="redo")
