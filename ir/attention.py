"""The description of one attention, from which its result, cost and kernel all follow.

Operands share their leading batch axes, which have size 1 where k or v is broadcast:

    q [*batch, queries, channels]    k [*batch, keys, channels]    v [*batch, keys, value channels]

Heads are batch axes like any other. Grouped-query attention is a batch axis along which k and v are broadcast.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch

from attnfuse.ir.expr import QUERY, Expr, make, number
from attnfuse.ir.layout import Cache, Ragged

HIDDEN = -9984.0  # a key is hidden if its logit is known to be this low, whatever its score: -1e4, as bf16 holds it
SUNK = -5e3  # in a row whose best logit is this low, hidden keys and the source's rounding may matter
ABSORBING = -1e20  # adding a score to a constant this low leaves the constant

Dead = Literal["none", "nan", "zero", "mean", "redo"]


@dataclass(frozen=True)
class Mask:
    """Which keys a row sees: those with `lower <= key <= upper` for which `keep` holds. None allows all."""

    lower: Expr | None = None
    upper: Expr | None = None
    keep: Expr | None = None
    clear: Expr | None = None  # implies `keep`; a tile where it holds throughout may use `Attention.plain`

    @property
    def parts(self) -> tuple[Expr, ...]:
        return tuple(part for part in (self.lower, self.upper, self.keep, self.clear) if part is not None)

    @cached_property
    def axes(self) -> frozenset[int]:
        return frozenset().union(*(part.axes for part in self.parts))

    @cached_property
    def is_diagonal(self) -> bool:
        """Whether it is a band at fixed distances from the query, so that even the backward needs no summary."""
        return self.keep is None and all(map(_follows_the_query, self.parts))

    def needs_summary(self, by_keys: bool) -> bool:
        """For a pass whose programs hold keys, or else rows."""
        return not self.is_diagonal if by_keys else self.keep is not None


def _follows_the_query(bound: Expr) -> bool:
    """Whether `bound` is the query plus something that does not depend on it."""
    moving = [at for at, arg in enumerate(bound.args) if QUERY in arg.axes]
    if (bound.op == "add" and len(moving) == 1) or (bound.op == "sub" and moving == [0]):
        return _follows_the_query(bound.args[moving[0]])
    return bound.op == "index" and bound.value == QUERY


@dataclass(frozen=True)
class Second:
    """A second product that adds to the score, as MLA's rope key does. Its operands are captured tensors.

    They have the dtype and the rank of q and k. The key may be broadcast along more axes than k, and shares its cache.
    """

    q: int  # the positions among the captured tensors
    k: int
    channels: Expr  # a `const` or `size` leaf
    shared: tuple[int, ...] = ()  # the batch axes along which its key is broadcast and k is not


@dataclass(frozen=True)
class Attention:
    """softmax(logits) @ v, where `logits` is a pointwise program of the score q . k."""

    logits: Expr  # the source's program, fills included
    mask: Mask
    shown: Expr  # the logit of a visible key
    plain: Expr  # the same, where the mask is clear
    dead: Dead  # what a row with no visible key gives, if one can occur; "redo" evaluates `logits` for sunk rows
    zero_if_empty: bool  # a row whose logits are all -inf gives zeros, as in SDPA, and not NaN
    sink: Expr | None  # a logit that joins the softmax and has no value
    order: tuple[int, ...]  # the result's batch and query dimensions in memory, outermost first
    dropout: float = 0.0  # its probability; the seed is then the last captured tensor
    ragged: Ragged | None = None
    cache: Cache | None = None
    second: Second | None = None
    latent: bool = False  # v is k, or its leading channels, in the same memory
    shallow: bool = False  # large scores can take a row's visible keys down to the logits of its hidden ones
    muted: Expr | None = None  # of a shallow one: the hidden keys, if their weights are set to 0 after the softmax

    @property
    def repair(self) -> Literal["mean", "redo"] | None:
        """How the rows are served for which skipping the hidden keys is not enough."""
        return "redo" if self.shallow or self.dead == "redo" else "mean" if self.dead == "mean" else None

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return len(self.order) - 1

    def expressions(self) -> Iterator[Expr]:
        yield from (*self.mask.parts, self.logits, self.shown, self.plain)
        yield from filter(None, (self.sink, self.muted))
        if self.cache is not None:
            yield from self.cache.parts.values()

    def keys(self, v: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """The extent of the key axis, given the shape of v."""
        return v[-2] if self.cache is None else number(self.cache.capacity, sizes)

    def is_empty(self, q: Sequence[int], v: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether there is no score to compute, given the shapes of q and v."""
        return 0 in (*q, *v, self.keys(v, sizes), self.ragged and number(self.ragged.sequences, sizes))


_RECORDS = {record.__name__: record for record in (Mask, Attention, Ragged, Cache, Second)}


def dumps(record: Attention | Mask) -> str:
    """A record as text, for an operator's argument. Equal records give equal text in every process."""
    numbers: dict[Expr, int] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, Expr):
            for node in item.walk():
                numbers.setdefault(node, len(numbers))
            return {"Expr": numbers[item]}
        if type(item).__name__ in _RECORDS:
            return {type(item).__name__: [encode(getattr(item, field.name)) for field in fields(item)]}
        return list(map(encode, item)) if isinstance(item, tuple) else item

    body = encode(record)
    nodes = [[n.op, str(n.dtype).removeprefix("torch."), n.value, *map(numbers.get, n.args)] for n in numbers]
    return json.dumps([nodes, body], separators=(",", ":"))


def loads(text: str) -> Any:
    """The record that `dumps` wrote."""
    table, body = json.loads(text)
    nodes: list[Expr] = []
    for op, dtype, value, *args in table:
        if not isinstance(value, int | float | None):  # values are written into kernel source
            raise ValueError(f"an attention description holds numbers only, not {value!r}")
        nodes.append(make(op, tuple(nodes[arg] for arg in args), getattr(torch, dtype), value))

    def decode(item: Any) -> Any:
        if isinstance(item, dict):
            ((name, inner),) = item.items()
            return nodes[inner] if name == "Expr" else _RECORDS[name](*map(decode, inner))
        return tuple(map(decode, item)) if isinstance(item, list) else item

    return decode(body)


def split_scale(expr: Expr) -> tuple[Expr, float]:
    """(x, c) with c > 0 and expr = x * c, rounding aside."""
    if expr.op == "cast" and expr.args[0].dtype.is_floating_point and expr.dtype.is_floating_point:
        return split_scale(expr.args[0])
    if expr.op in ("mul", "div") and expr.args[1].is_const and 1e-6 < expr.args[1].value < 1e6:
        (inner, scale), factor = split_scale(expr.args[0]), expr.args[1].value
        return inner, scale * factor if expr.op == "mul" else scale / factor
    return expr, 1.0
