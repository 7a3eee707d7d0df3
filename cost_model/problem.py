"""What the cost model needs to know of an attention: its sizes, its band, and the weight of its programs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from attnfuse.ir.attention import Attention, split_scale
from attnfuse.ir.expr import KEY, QUERY, Expr, number
from attnfuse.ir.ops import OPS
from attnfuse.ir.plan import leading

_DROPOUT_COST = 10
_CACHE_FILL = 0.55  # of all sequences of a cache but the longest. The best count of splits varies with its square root
_TYPICAL = 2048, 8192  # the lengths for which a plan is made that must not depend on the real ones
_LOAD_COST = 9  # of a tile from memory, in the units of `Op.cost`


@dataclass(frozen=True)
class Problem:
    """Users' traces hold these fields by position (`rewriter/label.py`): a new one goes last, with a default."""

    items: int  # points on the batch axes along which k and v vary
    group: int  # points on those along which they are broadcast
    queries: int
    keys: int
    channels: int  # of both products
    value_channels: int
    itemsize: int
    low: int  # visible keys lie in the band low <= key - query <= high
    high: int
    program: int = 0  # instructions for each score, beyond a constant scale
    program_tiles: int = 0  # tiles that the program loads beside each tile of scores
    summary: int = 0  # elements that the summary reads, if the mask needs one
    repair: bool = False
    dropout: bool = False
    ragged: bool = False
    cached: bool = False
    second: int = 0  # the channels of the second product
    sharing: int = 1  # the items that have one second key in common
    latent: bool = False  # one load serves as k and as v
    fill: float = 1.0  # the mean count of keys over the longest
    singles: float = 0.0  # the share of the items that have one query

    @property
    def uneven(self) -> bool:
        """Whether the lengths are data. `queries` and `keys` are then the longest."""
        return self.ragged or self.cached

    @property
    def scores(self) -> int:
        return self.items * self.group * self.queries * self.keys

    @property
    def edges(self) -> int:
        """How many sides of the band cut through the scores."""
        return (self.low > 1 - self.queries) + (self.high < self.keys - 1)

    def alone(self) -> "Problem":
        """What is left of the problem without all that the rest of the batch can change."""
        alone = replace(self, items=1, summary=min(self.summary, 1))
        if not self.uneven:
            return alone
        queries, keys = _TYPICAL if self.ragged else (self.queries, _TYPICAL[1])
        items = 32 if self.ragged else 8
        return replace(
            alone, items=items, queries=queries, keys=keys, low=1 - queries, high=keys - 1, fill=1, singles=0
        )

    def parts(self) -> list["Problem"]:
        """Even problems that together have about as much work."""
        if not self.uneven:
            return [self]
        found, even = [], replace(self, ragged=False, cached=False)
        for queries, share in ((self.queries, 1 - self.singles), (1, self.singles)):
            keys = max(round(self.fill * self.keys), min(queries, self.keys))
            shift = keys - queries - (self.keys - self.queries)  # the band keeps its place at the bottom right
            low = max(self.low + shift, 1 - queries) if self.low > 1 - self.queries else 1 - queries
            high = min(self.high + shift, keys - 1) if self.high < self.keys - 1 else keys - 1
            items: Any = share * self.items
            found.append(replace(even, items=items, queries=queries, keys=keys, low=low, high=high))
        return [part for part in found if part.items]


def elements(axes: frozenset[int], shape: Sequence[int]) -> int:
    """The size of an expression of these axes, written out."""
    return math.prod(shape[axis] for axis in axes)


def _value(expr: Expr, query: int, lengths: Sequence[int], sizes: Sequence[int]) -> int | None:
    if expr.op in ("const", "size"):
        return number(expr, sizes)
    if expr.op in ("count", "index"):
        return lengths[expr.value] if expr.op == "count" else query
    args = [_value(arg, query, lengths, sizes) for arg in expr.args]
    return None if expr.op == "load" or None in args else OPS[expr.op].python(*args)


def _diagonal(
    bound: Expr | None, lengths: Sequence[int], sizes: Sequence[int], pick: Callable[..., int], default: int
) -> int:
    if bound is None or not bound.axes <= {QUERY}:
        return default
    offsets = [
        (value - row) for row in (0, lengths[0] - 1) if (value := _value(bound, row, lengths, sizes)) is not None
    ]
    return pick(offsets) if offsets else default


@lru_cache(maxsize=256)
def _program(attention: Attention) -> tuple[int, int]:
    wide = [n for n in split_scale(attention.plain)[0].walk() if n.has("score") or KEY in n.axes]
    loads = [node for node in wide if node.op == "load"]
    arithmetic = sum(OPS[node.op].cost for node in wide if node.op in OPS and node.op != "cast")
    arithmetic += _DROPOUT_COST * (attention.dropout > 0)
    tiles = {n for e in (attention.shown, *attention.mask.parts) for n in e.find("load") if {QUERY, KEY} <= n.axes}
    return arithmetic + sum(_LOAD_COST if QUERY in load.axes else 2 for load in loads), len(tiles)


def _coarse(size: float) -> int:
    """Rounded up to four bits, and to at least 1, so that the steps of a server find their plans cached."""
    whole = max(math.ceil(size), 1)
    step = 1 << max(whole.bit_length() - 4, 0)
    return -(-whole // step) * step


def describe(
    attention: Attention,
    shape: Sequence[int],
    group: Sequence[int],
    channels: tuple[int, int],
    itemsize: int,
    sizes: Sequence[int],
) -> Problem:
    """`shape` is (*batch, queries, keys), and `channels` are those of q and v.

    What a mask hides by data is taken to be visible. That overprices only our own kernels, which skip it.
    """
    *batch, queries, keys = shape
    mask, cache, ragged = attention.mask, attention.cache, attention.ragged
    sequences, fill, singles = 1, 1.0, 0.0
    if ragged:  # taken to hold longest sequences and single tokens, as a step of a server does
        sequences, tokens, key_tokens = max(number(ragged.sequences, sizes), 1), queries, keys
        queries = _coarse(min(max(number(ragged.longest_query, sizes), tokens / sequences), tokens))
        keys = _coarse(min(max(number(ragged.longest_key, sizes), 0 if cache else keys / sequences), keys))
        singles = 1 - min(_coarse(max(tokens - sequences, 0) / max(queries - 1, 1)) / sequences, 1)
        fill = min(_coarse(key_tokens / sequences) / keys, 1)
    if cache:
        places = frozenset().union(*(expr.axes for expr in cache.parts.values())) - {KEY}
        fill = _CACHE_FILL + (1 - _CACHE_FILL) / max(sequences * elements(places, shape), 1)
    first = channels[0] if attention.second else leading(channels[0])
    total = channels[0] + (number(attention.second.channels, sizes) if attention.second else 0)
    return Problem(
        sequences * math.prod(size for axis, size in enumerate(batch) if axis not in group),
        math.prod(batch[axis] for axis in group),
        queries,
        keys,
        total,
        channels[1],
        itemsize,
        max(_diagonal(mask.lower, (queries, keys), sizes, min, -queries), 1 - queries),
        min(_diagonal(mask.upper, (queries, keys), sizes, max, keys), keys - 1),
        *_program(attention),
        summary=0 if mask.keep is None else elements(mask.keep.axes, shape),
        repair=attention.dead in ("mean", "redo"),
        dropout=attention.dropout > 0,
        fill=fill,
        singles=singles,
        ragged=bool(ragged),
        cached=bool(cache),
        second=total - first,
        sharing=math.prod(batch[axis] for axis in attention.second.shared) if attention.second else 1,
        latent=attention.latent and first == channels[1],
    )
