"""Where the sequences lie, if q, k and v are not dense. The rest of a description holds for each sequence alone.

Offsets, lengths and page numbers are data. The kernels clamp them, so that bad ones cause no stray access, and assert
that they are in range. The exception is a cache with no `source`, whose pages the graph checks.
"""

import math
from dataclasses import dataclass

from attnfuse.ir import symbols
from attnfuse.ir.expr import KEY, Expr, const, index, make, transform
from attnfuse.ir.view import View


@dataclass(frozen=True)
class Varlen:
    """Sequences lie end to end along the queries. Batch axis 0 has size 1 in every operand, and indexes the sequence.

    The backward kernels need a diagonal mask. Tokens of no sequence get zeros, as results and as gradients.
    """

    query_offsets: int  # the position among the captured tensors of sequences + 1 offsets
    key_offsets: int | None  # None if the keys lie in a `Cache`
    sequences: Expr  # these three are `const` or `size` leaves
    longest_query: Expr  # the two lengths only guide the plan
    longest_key: Expr


@dataclass(frozen=True)
class Cache:
    """k and v are [*batch, pages, slots, channels], with size 1 on the batch axes that `page` and `slot` stand for.

    A sequence has `capacity` places. In `page` and `slot`, the index `KEY` is a place, and never leaves that range.
    Its keys are the places `first <= place < stop`, numbered from 0. No expression may vary within a group.
    """

    capacity: Expr  # a `const` or `size` leaf
    page: Expr
    slot: Expr
    first: Expr | None = None
    stop: Expr | None = None
    source: str = ""  # the argument of the functions that gives the pages: "block_table" or "cache_batch_idx"
    picked: bool = False  # each item lists keys that many others read too. The kernels then give gradients
    whole: "Cache | None" = None  # all the keys that it picks from. Repaired rows see those, and `logits` are theirs

    def together(self, block: int) -> int:
        """Returns the length of the runs that make up a tile of `block` keys, where a run lies in neighbouring slots
        of one page.
        """
        if self.slot is index(KEY):
            return 1 if KEY in self.page.axes else block
        if self.slot.op != "mod" or self.slot.args[0] is not index(KEY) or self.first is not None:
            return 1
        size, entry = self.slot.args[1], make("floordiv", self.slot.args, self.slot.dtype)
        rest = transform(self.page, lambda x, args: const(0) if x is entry else make(x.op, args, x.dtype, x.value))
        return math.gcd(size.value, block) if size.is_const and size.value > 0 and KEY not in rest.axes else 1

    @property
    def parts(self) -> dict[str, Expr]:
        named = {"page": self.page, "slot": self.slot, "first": self.first, "stop": self.stop}
        return {name: expr for name, expr in named.items() if expr is not None}


def copy_engine_steps(x: View, whole_rows: bool = True) -> tuple[int, int, list[int], int] | None:
    """Returns how Hopper's copy engine (TMA) addresses an operand as [item, sequence, channels], or None if it cannot.

    The result holds the strides of an item and of a row, those of the batch axes in items, and the count of items that
    they span. The engine can read rows that end anywhere, but writes only `whole_rows`, of a multiple of 16 bytes.
    """
    *batch, step, channel = x.broadcast_strides
    line = 16 // x.dtype.itemsize
    unit, step = symbols.call(math.gcd, *batch) or line, step if x.shape[-2] > 1 else line
    steps = [stride // unit for stride in batch]
    extent = 1 + sum([(size - 1) * stride for size, stride in zip(x.shape, steps, strict=False)])
    whole = not (x.misalignment or unit % line or step % line or (whole_rows and x.shape[-1] % line))
    near = extent < 1 << 31 and x.shape[-2] < 1 << 30
    return (unit, step, steps, extent) if whole and near and step and channel == 1 else None
