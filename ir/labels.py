"""Masks that ask for equal labels, as of packed documents. A query sees no key outside the span of its label."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from attnfuse.ir.attention import Mask
from attnfuse.ir.build import apply, terms
from attnfuse.ir.expr import KEY, Expr, index, make

LONG = 1 << 16  # keys from which a summary gains more by the spans than it takes to find them


class Labels(NamedTuple):
    of_the_query: Expr  # a load
    dim: int  # of its tensor, along which the keys lie
    alone: bool  # whether equal labels are all that the mask asks, beside its bounds

    def bounds(self, at: int) -> Mask:
        """Returns the bounds in the tensors `at` and `at + 1`, which are shaped like the labels."""
        return Mask(*(make("load", self.of_the_query.args, torch.int64, n) for n in (at, at + 1)))

    def narrowed(self, mask: Mask, at: int) -> Mask:
        """Returns the same mask, with those `bounds` too."""
        first, last = self.bounds(at).parts
        lower = apply("maximum", torch.int64, mask.lower, first) if mask.lower else first
        return replace(mask, lower=lower, upper=apply("minimum", torch.int64, mask.upper, last) if mask.upper else last)


@lru_cache(maxsize=256)
def of(mask: Mask) -> Labels | None:
    for test in terms(mask.keep, "and") if mask.keep else ():
        if test.op != "eq":
            continue
        row, column = sorted(test.args, key=lambda x: KEY in x.axes)
        if row.op == column.op == "load" and row.value == column.value and KEY not in row.axes:
            dims = [dim for dim, (a, b) in enumerate(zip(row.args, column.args, strict=True)) if a is not b]
            if len(dims) == 1 and column.args[dims[0]] is index(KEY) and not row.dtype.is_floating_point:
                return Labels(row, dims[0], mask.keep is mask.clear is test)
    return None


def _ends(ordered: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each label, its first and its last place in `ordered`."""
    return torch.searchsorted(ordered, labels), torch.searchsorted(ordered, labels, right=True) - 1


def spans(labels: torch.Tensor, dim: int) -> list[torch.Tensor]:
    """For each label, its first and its last place along `dim`. They need not lie in runs."""
    labels = labels.movedim(dim, -1).long().contiguous()
    ordered, places = labels.sort(stable=True)
    return [places.gather(-1, end).movedim(-1, dim) for end in _ends(ordered, labels)]


def runs(labels: torch.Tensor, dim: int) -> list[torch.Tensor]:
    """For each label, the first and the last place of its run of equal ones along `dim`."""
    labels = labels.movedim(dim, -1)
    number = (labels != labels.roll(1, -1)).cumsum(-1).contiguous()
    return [end.movedim(-1, dim) for end in _ends(number, number)]
