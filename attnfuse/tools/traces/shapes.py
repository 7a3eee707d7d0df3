"""What one call computed, as far as a trace says, and the cost model's problems for it."""

from dataclasses import dataclass, replace
from itertools import pairwise

from attnfuse.cost_model.problem import DROPOUT_COST, LOAD_COST, Problem, varlen_lengths
from attnfuse.ir.plan import leading
from attnfuse.tools.traces.arguments import ITEMSIZES

_SOFTCAP_COST = 5  # a product and a tanh
_BIAS_COST = 2 + LOAD_COST  # a sum, and the scale, which is free only as the last step


@dataclass(frozen=True)
class Shape:
    sequences: int
    heads: int
    kv_heads: int
    queries: int  # of the longest sequence
    keys: int
    channels: int
    value_channels: int
    dtype: str
    backward: bool = False
    tokens: tuple[int, int] | None = None  # the queries and keys of all sequences, if their lengths differ
    page: int = 0  # the slots of a page, if k and v are paged
    left: int = -1  # the window, with -1 for no bound. Causal is a `right` of 0
    right: int = -1
    top_left: bool = False
    bias: bool = False
    dropout: bool = False
    softcap: bool = False

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def sizes(self) -> str:
        """The text B x H x N x D. Where two sizes differ, the second is that of k or v."""
        pairs = (self.heads, self.kv_heads), (self.queries, self.keys), (self.channels, self.value_channels)
        return "x".join([str(self.sequences), *(str(a) if a == b else f"{a}/{b}" for a, b in pairs)])

    @property
    def variant(self) -> str:
        causal = (self.left, self.right) == (-1, 0)
        words = {
            "causal": causal,
            f"window {self.left},{self.right}": not causal and max(self.left, self.right) >= 0,
            f"varlen {self.tokens and self.tokens[0]}": self.tokens,
            "paged": self.page,
            "bias": self.bias,
            "softcap": self.softcap,
            "dropout": self.dropout,
        }
        return ", ".join(word for word, applies in words.items() if applies) or "full"

    @property
    def assumptions(self) -> list[str]:
        notes = {
            "varlen: a trace has no offsets, so one sequence is taken to be the longest and the others equal. "
            "For self-attention that is the least work possible.": self.tokens,
            "paged: a trace has no cache lengths, so every sequence is taken to have the most keys. "
            "That is the most work possible.": self.page,
            "bias: keys that it hides are counted, and its own bytes are not.": self.bias,
        }
        return [note for note, applies in notes.items() if applies]

    def parts(self) -> list[Problem]:
        """Returns problems whose sequences have one length each, and which together do the call's work."""
        lengths = [(self.sequences, self.queries, self.keys)]
        if self.tokens and (others := self.sequences - 1):
            queries, longer = divmod(self.tokens[0] - self.queries, others)
            keys, wider = divmod(self.tokens[1] - self.keys, others)
            runs = pairwise(sorted({0, longer, wider, others}))
            lengths = [(1, self.queries, self.keys)]
            lengths += [(stop - at, queries + (at < longer), keys + (at < wider)) for at, stop in runs]
        return [self._even(*sizes) for sizes in lengths if all(sizes)]

    def _even(self, sequences: int, queries: int, keys: int) -> Problem:
        shift = 0 if self.top_left else keys - queries
        low = 1 - queries if self.left < 0 else max(shift - self.left, 1 - queries)
        high = keys - 1 if self.right < 0 else min(shift + self.right, keys - 1)
        items, group = sequences * self.kv_heads, self.heads // self.kv_heads
        return Problem(items, group, queries, keys, self.channels, self.value_channels, self.itemsize, low, high)

    def problem(self) -> Problem:
        """Returns the problem as `attnfuse.functional` would describe it.

        That code needs torch, so a test keeps the two equal.
        """
        queries, keys, fill, singles = self.queries, self.keys, 1.0, 0.0
        if self.tokens:
            totals = self.tokens[0], keys if self.page else self.tokens[1]
            queries, keys, fill, singles = varlen_lengths(self.sequences, totals, (queries, keys), bool(self.page))
        return replace(
            self._even(self.sequences, queries, keys),
            program=_SOFTCAP_COST * self.softcap + _BIAS_COST * self.bias + DROPOUT_COST * self.dropout,
            program_tiles=int(self.bias),
            bias=self.itemsize * (self.bias and not (self.tokens or self.page)),
            dropout=self.dropout,
            varlen=bool(self.tokens),
            cached=bool(self.page),
            second=self.channels - leading(self.channels),
            fill=1.0 if self.page else fill,
            singles=singles,
        )
