"""The opt-in check of offsets, lengths and page numbers, which reads them and so makes the host wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from attnfuse.functional.arguments import bad
from attnfuse.rewriter.operators import library

_checking = ContextVar("attnfuse.check_indices", default=False)
checking = _checking.get


@contextmanager
def check_indices() -> Iterator[None]:
    """Within it, eager calls raise a ValueError that names the first bad offset, length or page number.

    Each call then waits for the GPU. Outside it, bad ones give wrong values, but touch no memory outside the tensors.
    """
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


def wanted() -> bool:
    return not torch.compiler.is_compiling() and _checking.get()


def within(name: str, x: Tensor, low: Tensor | int, high: Tensor | int, why: str, used: Tensor | bool = True) -> None:
    wrong = (((x < low) | (x > high)) & used).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        first, last = (int(torch.as_tensor(end).expand(x.shape)[at]) for end in (low, high))
        raise bad(f"{name}{list(at)}", f"be from {first} to {last} ({why})", int(x[at]))


def offsets(name: str, x: Tensor, tokens: int | None, longest: int) -> None:
    x = x.long()
    if tokens is not None:
        within(name, x, 0, tokens, "the number of tokens")
    before = torch.cat([x[:1], x[:-1]])
    within(name, x, before, before + longest, f"a sequence has 0 to {longest} tokens")


def first_seen(stop: Tensor, queries: Tensor | int, left: int) -> Tensor:
    """The first place that a query sees, under a window that reaches `left` keys back."""
    return stop - queries - left if left >= 0 else torch.zeros_like(stop)


def pages(table: Tensor, k: Tensor, first: Tensor, stop: Tensor) -> None:
    """Only the entries that hold one of the places from `first` to before `stop` count."""
    size = k.shape[1]
    starts = torch.arange(table.shape[1], device=table.device) * size
    used = starts.maximum(first[:, None]) < (starts + size).minimum(stop[:, None])
    within("block_table", table, 0, k.shape[0] - 1, "the pages of the cache", used)


def _covering(x: Tensor, tokens: int, name: str) -> Tensor:
    """A copy of offsets that start at 0, never decrease and end at `tokens`. Using it keeps the check in a graph."""
    offsets(name, x, tokens, tokens)
    for at, end in ((0, 0), (len(x) - 1, tokens)):
        if x[at] != end:
            raise bad(f"{name}[{at}]", f"be {end}", int(x[at]))
    return x.clone(memory_format=torch.contiguous_format)


library.define(
    "covering(Tensor offsets, SymInt tokens, str name) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
library.impl("covering", _covering, "CompositeExplicitAutograd")
torch.library.register_fake("attnfuse::covering", lambda x, *_: x.new_empty(x.shape), lib=library)
covering = torch.ops.attnfuse.covering.default
