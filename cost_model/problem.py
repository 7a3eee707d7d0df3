"""What the cost model needs to know of an attention: its sizes, its band, and the weight of its programs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from attnfuse.ir.attention import Attention, split_scale
from attnfuse.ir.expr import KEY, QUERY, Expr, number
from attnfuse.ir.ops import OPS

_DROPOUT_COST = 10
_LOAD_COST = 9  # of a tile from memory, in the units of `Op.cost`


@dataclass(frozen=True)
class Problem:
    items: int  # points on the batch axes along which k and v vary
    group: int  # points on those along which they are broadcast
    queries: int
    keys: int
    channels: int
    value_channels: int
    itemsize: int
    low: int  # visible keys lie in the band low <= key - query <= high
    high: int
    program: int = 0  # instructions for each score, beyond a constant scale
    program_tiles: int = 0  # tiles that the program loads beside each tile of scores
    summary: int = 0  # elements that the summary reads, if the mask needs one
    repair: bool = False
    dropout: bool = False

    @property
    def scores(self) -> int:
        return self.items * self.group * self.queries * self.keys

    @property
    def edges(self) -> int:
        """How many sides of the band cut through the scores."""
        return (self.low > 1 - self.queries) + (self.high < self.keys - 1)

    def alone(self) -> "Problem":
        """What is left of the problem without all that the rest of the batch can change."""
        return replace(self, items=1, summary=min(self.summary, 1))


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


def describe(
    attention: Attention,
    shape: Sequence[int],
    group: Sequence[int],
    channels: tuple[int, int],
    itemsize: int,
    sizes: Sequence[int],
) -> Problem:
    """`shape` is (*batch, queries, keys).

    What a mask hides by data is taken to be visible. That overprices only our own kernels, which skip it.
    """
    *batch, queries, keys = shape
    mask = attention.mask
    return Problem(
        math.prod(size for axis, size in enumerate(batch) if axis not in group),
        math.prod(batch[axis] for axis in group),
        queries,
        keys,
        *channels,
        itemsize,
        max(_diagonal(mask.lower, (queries, keys), sizes, min, -queries), 1 - queries),
        min(_diagonal(mask.upper, (queries, keys), sizes, max, keys), keys - 1),
        *_program(attention),
        summary=0 if mask.keep is None else elements(mask.keep.axes, shape),
        repair=attention.dead in ("mean", "redo"),
        dropout=attention.dropout > 0,
    )
