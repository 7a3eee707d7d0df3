"""Which keys each query sees, in parts that take far less room than queries x keys."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Visible(NamedTuple):
    """A key is seen if every part that is given allows it. Tensors broadcast to [batch, heads, queries, keys]."""

    low: int | None = None  # low <= key - query <= high
    high: int | None = None
    first: Tensor | None = None  # int32, one for each row: first <= key <= last
    last: Tensor | None = None
    present: Tensor | None = None  # bool, one for each key
    dense: Tensor | None = None  # bool, or an addend that hides at finfo.min. It may run on past the keys

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.first, self.last, self.present, self.dense

    @property
    def is_plain(self) -> bool:
        """Whether SDPA needs no mask for it: all is seen, or it is causal from the top left."""
        return self.low is None and (self.high is None or self.high == 0) and all(x is None for x in self.tensors)

    @property
    def addend(self) -> Tensor | None:
        return self.dense if self.dense is not None and self.dense.is_floating_point() else None

    def banded(self, low: int | None, high: int | None, queries: int, keys: int) -> "Visible":
        """With this band, less the sides that cut off nothing."""
        low = None if low is None or low <= 1 - queries else low
        high = None if high is None or high >= keys - 1 else high
        return Visible(low, high, *self.tensors)

    def within(self, first: Tensor, last: Tensor) -> "Visible":
        """Narrowed by bounds of shape [batch, queries]."""
        first, last = first[:, None, :, None].int(), last[:, None, :, None].int()
        if self.first is not None and self.last is not None:
            first, last = torch.maximum(first, self.first), torch.minimum(last, self.last)
        return Visible(self.low, self.high, first, last, self.present, self.dense)

    def with_dense(self, dense: Tensor | None) -> "Visible":
        return Visible(self.low, self.high, self.first, self.last, self.present, dense)

    def moved(self, device: torch.device) -> "Visible":
        first, last, present, dense = (None if x is None else x.to(device) for x in self.tensors)
        return Visible(self.low, self.high, first, last, present, dense)

    def written_out(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """As one boolean tensor, or None if it has no parts."""
        query = torch.arange(queries, device=device)[None, None, :, None]
        key = torch.arange(keys, device=device)[None, None, None, :]
        tests = []
        if self.low is not None:
            tests.append(key >= query + self.low)
        if self.high is not None:
            tests.append(key <= query + self.high)
        if self.first is not None and self.last is not None:
            tests += [key >= self.first, key <= self.last]
        if self.present is not None:
            tests.append(self.present[..., :keys])
        if self.dense is not None:
            dense = self.dense[..., :keys]
            tests.append(dense > torch.finfo(dense.dtype).min if dense.is_floating_point() else dense)
        return reduce(torch.bitwise_and, tests) if tests else None
