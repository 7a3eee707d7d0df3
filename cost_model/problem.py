"""What the cost model needs to know of an attention: its sizes, its band, and the weight of its programs."""

import math
from dataclasses import dataclass, replace
from typing import Any

DROPOUT_COST = 10  # in the units of `Op.cost`
LOAD_COST = 9  # of a tile from memory, in the same
GATHER_COST = 80  # likewise, if each of its elements has an address of its own
_TYPICAL = 2048, 8192  # the lengths for which a plan is made that must not depend on the real ones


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

    @property
    def gathering(self) -> int:
        """The part of `program` that it would save if it loaded the tiles that it gathers."""
        return min(self.program // GATHER_COST, self.program_tiles) * (GATHER_COST - LOAD_COST)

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


def _coarse(size: float) -> int:
    """Rounded up to four bits, and to at least 1, so that the steps of a server find their plans cached."""
    whole = max(math.ceil(size), 1)
    step = 1 << max(whole.bit_length() - 4, 0)
    return -(-whole // step) * step


def ragged_lengths(
    sequences: int, totals: tuple[int, int], longest: tuple[int, int], cached: bool
) -> tuple[int, int, float, float]:
    """A ragged batch's `queries`, `keys`, `fill` and `singles`. Of a cache, the total of keys is its capacity.

    The batch is taken to hold longest sequences and single tokens, as a step of a server does.
    """
    tokens, key_tokens = totals
    queries = _coarse(min(max(longest[0], tokens / sequences), tokens))
    keys = _coarse(min(max(longest[1], 0 if cached else key_tokens / sequences), key_tokens))
    singles = 1 - min(_coarse(max(tokens - sequences, 0) / max(queries - 1, 1)) / sequences, 1)
    return queries, keys, min(_coarse(key_tokens / sequences) / keys, 1), singles
