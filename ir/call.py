"""One attention as every entry point describes it: all that is known of it except its tensors and its lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from attnfuse.ir import text
from attnfuse.ir.attention import Attention, Mask
from attnfuse.ir.expr import KEY, QUERY
from attnfuse.ir.plan import BITS_REACH, SUMMARY_HEADER, Pins, Plan


@text.record
@dataclass(frozen=True)
class Summary:
    """Which tiles of this size a mask leaves visible. It has a record for each item and row tile, or key tile.

    It is stored flat, since under symbolic sizes a dimension that can be 1 would cost a guard.
    """

    mask: Mask
    row_axes: tuple[int, ...]  # the batch axes that lie along a tile's rows
    block_q: int
    block_kv: int
    by_keys: bool
    bits: bool = False  # whether it also has the mask itself, in edge tiles
    sure: Mask | None = None  # bounds within which the mask's `clear` is known to hold

    def covers(self, shape: Sequence[Any]) -> list[Any]:
        """Returns the scores' `shape`, with 1 for the batch axes that the summary need not tell apart."""
        axes = self.mask.axes.union(self.row_axes)
        return [*(size if axis in axes else 1 for axis, size in enumerate(shape[:-2])), *shape[-2:]]

    def records(self, shape: Sequence[Any]) -> list[Any]:
        """Returns the shape of the summary, for scores of this `shape`."""
        *batch, rows, keys = self.covers(shape)
        for axis in self.row_axes:
            rows, batch[axis] = rows * batch[axis], 1
        tiles = [(n + block - 1) // block for n, block in ((rows, self.block_q), (keys, self.block_kv))]
        records, listed = tiles[::-1] if self.by_keys else tiles
        return [*batch, records, SUMMARY_HEADER + listed + self.words]

    @property
    def words(self) -> int:
        """The number of words that the mask's bits take in each record."""
        held, streamed = (self.block_kv, self.block_q) if self.by_keys else (self.block_q, self.block_kv)
        return self.bits * BITS_REACH // streamed * 4 * held

    @cached_property
    def text(self) -> str:
        return text.dumps(self)


@text.record
@dataclass(frozen=True)
class Call:
    """One attention call. Its tensors travel in one list: q, k and v, the captured tensors, and then the `summaries`.

    Where q, k and v are `packed`, the buffers that hold them take their place. `operands.py` has the layouts.
    Its results are the output, then any `lse`, `largest` and `weights`. The output has v's dtype. That may be fp32
    beside 16-bit q and k, to spare it and v's gradient their rounding. The kernels then read v in q's dtype.
    Where v has 8 bits, the output has the type of the products (`fp8.working`).
    """

    attention: Attention
    group: tuple[int, ...] = ()  # the batch axes along which k and v are broadcast
    pins: Pins = field(default_factory=Pins)
    layout: Literal["", "tokens", "heads"] = ""
    packed: Literal["", "kv", "qkv", "places"] = ""
    by_heads: tuple[tuple[int, int], ...] = ()  # captured tensors with a dimension of all query heads, and which one
    lse: bool = False
    largest: bool = False  # beside the `lse` of a call with no sink: each row's best logit, with no gradient
    weights: bool = False  # written out, and negative where they are dropped
    gradients: bool = False  # whether a backward may follow
    seeded: bool = True  # under dropout, whether the seed is among the tensors yet
    summaries: tuple[Summary, ...] = ()

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        """The call as the text that an operator carries, which lets compile caches work across processes."""
        return text.dumps(self)

    @cached_property
    def exact(self) -> "Call":
        return self.pinning(quantises=False)

    @cached_property
    def training(self) -> "Call":
        return replace(self.exact, gradients=True)

    @property
    def leading(self) -> int:
        """How many tensors come before the captured ones."""
        return 3 if not self.packed else 2 if self.packed == "kv" else 1

    @property
    def in_pytorch(self) -> bool:
        return self.pins.kernel in ("sdpa", "reference", "plain")

    @property
    def backward_in_pytorch(self) -> bool:
        """Whether the backward must run in PyTorch's operators.

        The backward kernels read no cache but a picked one, whose sums have no fixed order. Varlen calls have no
        summaries.
        """
        attention = self.attention
        if attention.is_picked:
            return self.in_pytorch or self.pins.in_order
        return self.in_pytorch or bool(attention.cache or (attention.varlen and not attention.mask.is_diagonal))

    def pinning(self, **pins: Any) -> "Call":
        return replace(self, pins=replace(self.pins, **pins))

    def summary(self, part: str, plan: Plan, kernel: str = "flash") -> Summary | None:
        """Returns the summary that a pass needs under this plan, or None if it needs none."""
        mask, by_keys = self.attention.mask, part == "dkv"
        row_axes = self.group if (part, kernel) == ("forward", "split_kv") else ()
        if not mask.needs_summary(by_keys) or (by_keys and self.attention.is_picked):
            return None
        # Bits pay where the heads share a mask that differs in every element, and that the logits do not read anyway.
        shared = mask.axes - {QUERY, KEY} <= ({0} if self.attention.rank > 1 else set()) and not row_axes
        fine = mask.keep is not None and {QUERY, KEY} <= mask.keep.axes and not mask.addends
        bits = plan.family == "sm90" and plan.tma and shared and fine
        return Summary(mask, row_axes, plan.block_q, plan.block_kv, by_keys, bits)
