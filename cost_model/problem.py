"""What the cost model needs to know of an attention: its sizes, its band, and the weight of its programs."""

import math
from dataclasses import dataclass, replace
from typing import Any

from attnfuse.ir.plan import Pins

DROPOUT_COST = 7  # in the units of `Op.cost`
LOAD_COST = 9  # of a tile from memory, in the same
GATHER_COST = 80  # likewise, if each of its elements has an address of its own
_TYPICAL = 2048, 8192  # the lengths for which a plan is made that must not depend on the real ones
_FEW, _HEADS = 128, 256  # with more queries than the first, a deterministic plan is made for so many heads in all


@dataclass(frozen=True)
class Problem:
    """Users' traces hold these fields by position (`runtime/label.py`): a new one goes last, with a default."""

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
    varlen: bool = False
    cached: bool = False
    second: int = 0  # the channels of the second product
    sharing: int = 1  # the items that have one second key in common
    latent: bool = False  # one load serves as k and as v
    fill: float = 1.0  # the mean count of keys over the longest
    singles: float = 0.0  # the share of the items that have one query
    addressable: bool = True  # whether Hopper's copy engine can address the operands as they lie
    bias: int = 0  # bytes of an element of the one that Hopper's kernels fetch (`ir/bias.py`)
    fp8_kv: bool = False  # k and v are held in 8 bits. `itemsize` is that of the products, and of the result
    fp8_q: bool = False  # and so is q
    picked: bool = False  # as `Cache` has it

    @property
    def uneven(self) -> bool:
        """Whether the lengths are data. `queries` and `keys` are then the longest."""
        return self.varlen or self.cached

    @property
    def kv_itemsize(self) -> int:
        return 1 if self.fp8_kv else self.itemsize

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

    def basis(self, pins: Pins) -> "Problem":
        """What a plan is chosen for. A deterministic one must not depend on the rest of the batch."""
        problem = self if pins.lengths == "fixed" else self.rounded()
        return problem.alone() if pins.deterministic else problem

    def rounded(self) -> "Problem":
        """With lengths of four bits, so that a new one mostly finds its plan cached."""
        queries, keys = coarse(self.queries), coarse(self.keys)
        if self.varlen or (queries, keys) == (self.queries, self.keys):  # `varlen_lengths` has rounded those
            return self
        summary = self.summary * keys // self.keys
        summary = summary * queries // self.queries if self.summary >= self.queries * self.keys else summary
        return self._resized(queries, keys, summary=summary)

    def _resized(self, queries: int, keys: int, **others: Any) -> "Problem":
        shift = keys - queries - (self.keys - self.queries)  # the band keeps its place at the bottom right
        low = max(self.low + shift, 1 - queries) if self.low > 1 - self.queries else 1 - queries
        high = min(self.high + shift, keys - 1) if self.high < self.keys - 1 else keys - 1
        given: dict[str, Any] = vars(self) | {"queries": queries, "keys": keys, "low": low, "high": high, **others}
        return Problem(**given)

    def alone(self) -> "Problem":
        """What is left of the problem without all that the rest of the batch can change."""
        items = 1 if self.queries <= _FEW else math.ceil(_HEADS / self.group)
        alone = replace(self, items=items, summary=min(self.summary, 1))
        if not self.uneven:
            return alone
        queries, keys = _TYPICAL if self.varlen else (self.queries, _TYPICAL[1])
        items = 32 if self.varlen else 8
        return replace(
            alone, items=items, queries=queries, keys=keys, low=1 - queries, high=keys - 1, fill=1, singles=0
        )

    def parts(self) -> list["Problem"]:
        """Even problems that together have about as much work."""
        if not self.uneven:
            return [self]
        found = []
        for queries, share in ((self.queries, 1 - self.singles), (1, self.singles)):
            keys = max(round(self.fill * self.keys), min(queries, self.keys))
            found.append(self._resized(queries, keys, items=share * self.items, varlen=False, cached=False))
        return [part for part in found if part.items]


def coarse(size: float) -> int:
    """Rounded up to four bits, and to at least 1."""
    whole = max(math.ceil(size), 1)
    step = 1 << max(whole.bit_length() - 4, 0)
    return -(-whole // step) * step


def varlen_lengths(
    sequences: int, totals: tuple[int, int], longest: tuple[int, int], cached: bool
) -> tuple[int, int, float, float]:
    """A varlen batch's `queries`, `keys`, `fill` and `singles`. Of a cache, the total of keys is its capacity.

    The batch is taken to hold longest sequences and single tokens, as a step of a server does.
    """
    tokens, key_tokens = totals
    queries = coarse(min(max(longest[0], tokens / sequences), tokens))
    keys = coarse(min(max(longest[1], 0 if cached else key_tokens / sequences), key_tokens))
    singles = 1 - min(coarse(max(tokens - sequences, 0) / max(queries - 1, 1)) / sequences, 1)
    return queries, keys, min(coarse(key_tokens / sequences) / keys, 1), singles
