"""The description of one attention, from which its result, cost and kernel all follow.

Operands share their leading batch axes, which have size 1 where k or v is broadcast:

    q [*batch, queries, channels]    k [*batch, keys, channels]    v [*batch, keys, value channels]

Heads are batch axes like any other. Grouped-query attention is a batch axis along which k and v are broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import torch

from attnfuse.ir.build import apply
from attnfuse.ir.expr import QUERY, Expr, const, number
from attnfuse.ir.layout import Cache, Varlen

HIDDEN = -9984.0  # a key is hidden if its logit is known to be this low, whatever its score: -1e4, as bf16 holds it
SUNK = -5e3  # in a row whose best logit is this low, hidden keys and the source's rounding may matter
ABSORBING = -1e20  # adding a score to a constant this low leaves the constant
SCALES = 1e-6, 1e6  # between these, the kernels fold a factor of the logits into their exponential
ONE = const(1, torch.float64)

EmptyRows = Literal["none", "nan", "zero", "mean", "redo"]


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

    def count(self, op: str) -> int:
        """Returns how many captured tensors ("load") or sizes ("size") the mask reads.

        They come first among a description's.
        """
        return self._counts[op]

    @cached_property
    def _counts(self) -> dict[str, int]:
        return {op: len({node.value for part in self.parts for node in part.find(op)}) for op in ("load", "size")}

    @cached_property
    def addends(self) -> frozenset[int]:
        """The positions of the floating-point tensors that it reads."""
        return frozenset(x.value for part in self.parts for x in part.find("load") if x.dtype.is_floating_point)

    @cached_property
    def is_diagonal(self) -> bool:
        """Whether it is a band at fixed distances from the query, so that even the backward needs no summary."""
        return self.keep is None and all(map(_follows_the_query, self.parts))

    def needs_summary(self, by_keys: bool) -> bool:
        """Returns whether a pass needs a summary of visible tiles.

        Its programs hold keys if `by_keys`, and otherwise rows.
        """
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
class Descales:
    """k and v are held in 8 bits, and these are their factors in fp32 (`ir/fp8.py`). None stands for 1.

    An element times its factor is rounded to the type of the products. No factor varies within a group.
    """

    k: Expr | None = None
    v: Expr | None = None
    out: Expr | None = None  # a factor of v that the result takes in its place


@dataclass(frozen=True)
class Attention:
    """softmax(logits) @ v, where `logits` is a pointwise program of the score q . k."""

    logits: Expr  # the source's program, fills included
    mask: Mask
    shown: Expr  # the logit of a visible key
    plain: Expr  # the same, where the mask is clear
    empty_rows: (
        EmptyRows  # what a row with no visible key gives, if one can occur; "redo" evaluates `logits` for sunk rows
    )
    zero_if_empty: bool  # a row whose logits are all -inf gives zeros, as in SDPA, and not NaN
    sink: Expr | None  # a logit that joins the softmax and has no value
    order: tuple[int, ...]  # the result's batch and query dimensions in memory, outermost first
    dropout: Expr | None = None  # its probability; the seed is then the last captured tensor
    varlen: Varlen | None = None
    cache: Cache | None = None
    second: Second | None = None
    latent: bool = False  # v is k, or its leading channels, in the same memory
    shallow: bool = False  # large scores can take a row's visible keys down to the logits of its hidden ones
    muted: Expr | None = None  # of a shallow one: the hidden keys, if their weights are set to 0 after the softmax
    descales: Descales | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.logits, self.mask))

    def map(self, change: Callable[[Expr], Expr]) -> Attention:
        """Returns the description with `change` applied to each of its expressions, those of the mask first."""
        mask = _mapped(self.mask, change)
        return replace(_mapped(replace(self, mask=Mask()), change), mask=mask)

    @property
    def repair(self) -> Literal["mean", "redo"] | None:
        """How the rows are served for which skipping the hidden keys is not enough."""
        return "redo" if self.shallow or self.empty_rows == "redo" else "mean" if self.empty_rows == "mean" else None

    @property
    def is_picked(self) -> bool:
        return self.cache is not None and self.cache.picked

    @cached_property
    def repairing(self) -> Attention:
        """The description as the repair of rows sees it. Over a `whole` cache, no row has a visible key."""
        if self.cache is None or self.cache.whole is None:
            return self
        score = self.logits.find("score")[0]
        return replace(self, cache=self.cache.whole, mask=Mask(upper=const(-1)), shown=score, plain=score)

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return len(self.order) - 1

    def expressions(self) -> Iterator[Expr]:
        yield from (*self.mask.parts, self.logits, self.shown, self.plain)
        yield from filter(None, (self.sink, self.muted, self.dropout))
        if self.cache is not None:
            yield from self.cache.parts.values()
            yield from self.cache.whole.parts.values() if self.cache.whole else ()
        if self.descales is not None:
            yield from filter(None, vars(self.descales).values())

    @cached_property
    def leaves(self) -> tuple[Expr, ...]:
        """The leaves of the expressions whose values depend on the call."""
        nodes = dict.fromkeys(node for expr in self.expressions() for node in expr.walk())
        return tuple(node for node in nodes if node.op in ("load", "size", "value", "count"))

    def keys(self, v: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """The extent of the key axis, given the shape of v."""
        return v[-2] if self.cache is None else number(self.cache.capacity, sizes)

    def is_empty(self, q: Sequence[int], v: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether there is no score to compute, given the shapes of q and v."""
        return 0 in (*q, *v, self.keys(v, sizes), self.varlen and number(self.varlen.sequences, sizes))


def _mapped(record: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(record, Expr):
        return change(record)
    if not is_dataclass(record) or isinstance(record, type):
        return record
    return replace(record, **{field.name: _mapped(getattr(record, field.name), change) for field in fields(record)})


def _is_ordinary(factor: Expr) -> bool:
    return factor.op in ("value", "scale") or (factor.is_const and SCALES[0] < factor.value < SCALES[1])


@lru_cache(maxsize=1024)
def split_scale(expr: Expr) -> tuple[Expr, Expr]:
    """Factors `expr` as x * c, rounding aside, where c is one positive number, and returns (x, c)."""
    if expr.op == "cast" and expr.args[0].dtype.is_floating_point and expr.dtype.is_floating_point:
        return split_scale(expr.args[0])
    if expr.op in ("mul", "div") and _is_ordinary(factor := expr.args[1]):
        inner, scale = split_scale(expr.args[0])
        if expr.op == "mul" and scale is ONE and not factor.is_const:
            return inner, factor
        return inner, apply(expr.op, torch.promote_types(scale.dtype, factor.dtype), scale, factor)
    return expr, ONE
