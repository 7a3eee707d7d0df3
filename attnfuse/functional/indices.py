"""The host's check of offsets, lengths and page numbers. It reads them, so on a GPU it runs only if it is asked for.

There the kernels assert the same (`kernels/checks.py`).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from attnfuse.functional.arguments import bad
from attnfuse.ir.conventions import Captured
from attnfuse.runtime import eager
from attnfuse.runtime.library import define
from attnfuse.runtime.modes import is_traced

_INDICES = Captured._fields.index("table") + 1  # so many of the first fields


class Limits(NamedTuple):
    """The sizes that a call's indices must keep to."""

    queries: int  # the tokens of q, if it is varlen; else those of each sequence
    keys: int  # the tokens of k, or the places of each sequence in a cache
    pages: int = 0  # or rows
    slots: int = 0
    left: int = -1  # how far back the window reaches
    new: int = 0  # keys that are about to be written
    positions: int = 0  # of the rotary tables
    turned: int = 0  # how many of those are read, from a sequence's length on
    longest_query: int = 1 << 31
    longest_key: int = 1 << 31


@contextmanager
def check_indices() -> Iterator[None]:
    """Within it, eager calls on a GPU raise a ValueError that names the first bad offset, length or page number.

    Each call then waits for the GPU, and `max_seqlen` is checked too. Outside it, a bad one fails a device-side
    assertion, after which the process cannot use the GPU.
    """
    token = eager.whole.set(True)
    try:
        yield
    finally:
        eager.whole.reset(token)


def wanted() -> bool:
    return not torch.compiler.is_compiling() and eager.whole.get()


def on_host(q: Tensor) -> bool:
    return not q.is_cuda or wanted()


def _within(name: str, at: Sequence[int], x: Any, low: Any, high: Any, why: str, *sizes: Any) -> None:
    """The `sizes` go into `why` only on failure, as printing a symbolic one would fix it."""
    if guard_or_false(x < low) or guard_or_false(x > high):
        raise bad(f"{name}{list(at) or ''}", f"be from {low} to {high} ({why.format(*sizes)})", x)


def length(x: Any, limits: Limits, at: Sequence[int] = ()) -> None:
    """One of `cache_seqlens`."""
    why = "{} new keys must fit in {} places" if limits.new else "the places of a sequence"
    _within("cache_seqlens", at, x, 0, limits.keys - limits.new, why, limits.new, limits.keys)
    if limits.turned:
        why = "rotary_cos has {} positions"
        _within("cache_seqlens", at, x, 0, limits.positions - limits.turned, why, limits.positions)


def _lengths(name: str, ends: list[int], tokens: int | None, longest: int) -> list[int]:
    if tokens is not None and (min(ends) < 0 or max(ends) > tokens):
        for at, end in enumerate(ends):
            _within(name, [at], end, 0, tokens, "the number of tokens")
    for at, (start, stop) in enumerate(pairwise(ends), 1):
        if not start <= stop <= start + longest:
            _within(name, [at], stop, start, start + longest, f"a sequence has 0 to {longest} tokens")
    return [stop - start for start, stop in pairwise(ends)]


def _check(given: Sequence[Tensor | None], limits: Limits, names: Sequence[str]) -> None:
    query_ends, key_ends, lengths, rows, leftpad, table = ([] if x is None else x.tolist() for x in given)
    count = len(lengths or rows or leftpad or table)
    queries, stops = [limits.queries] * count, [limits.keys] * count
    if query_ends:
        queries = _lengths(names[0], query_ends, limits.queries, min(limits.longest_query, limits.queries))
        stops = _lengths(names[1], key_ends, None if table else limits.keys, min(limits.longest_key, limits.keys))
    for at in range(count):
        first, stop = leftpad[at] if leftpad else 0, lengths[at] + limits.new if lengths else stops[at]
        if lengths:
            length(lengths[at], limits, [at])
        if leftpad and (stop or first < 0):  # a sequence of no keys is padding
            _within("cache_leftpad", [at], first, 0, stop, "the length")
        seen = max(first, stop - queries[at] - limits.left) if limits.left >= 0 else first
        if (start := min(seen if queries[at] else stop, stop - limits.new)) == stop:
            continue
        if rows:
            _within("cache_batch_idx", [at], rows[at], 0, limits.pages - 1, "the rows of the cache")
        if table:
            for entry in range(start // limits.slots, (stop - 1) // limits.slots + 1):
                if not 0 <= (page := table[at][entry]) < limits.pages:
                    _within("block_table", [at, entry], page, 0, limits.pages - 1, "the pages of the cache")


def checked(q: Tensor, where: Captured, limits: Limits, names: Sequence[str] = ("", "")) -> Captured:
    """For tensors `on_host`. `names` are those of the offsets. Using the result keeps the check in a graph."""
    given = list(where[:_INDICES])
    eager.spoil()
    if not (torch.compiler.is_compiling() or is_traced(q)):
        _check(given, limits, names)
        return where
    present = [at for at, x in enumerate(given) if x is not None]
    copies = torch.ops.attnfuse.checked.default(given, list(limits), names[0], names[1]) if present else []
    return where._replace(**{Captured._fields[at]: x for at, x in zip(present, copies, strict=True)})


def refuse_keys(name: str, lengths: Tensor) -> None:
    """For an empty k on a GPU, where no kernel runs that could assert this."""
    eager.spoil()
    torch._assert_async(~lengths.any(), f"attnfuse: {name} must give no sequence a key, as there is none")


def _checked(given: list[Tensor | None], limits: list[int], *names: str) -> list[Tensor]:
    _check(given, Limits(*limits), names)
    return [x.clone(memory_format=torch.contiguous_format) for x in given if x is not None]


def _covering(x: Tensor, tokens: int, name: str) -> Tensor:
    """A copy of offsets that start at 0, never decrease and end at `tokens`. Using it keeps the check in a graph."""
    ends = x.tolist()
    _lengths(name, ends, tokens, tokens)
    for at, end in ((0, 0), (len(ends) - 1, tokens)):
        if ends[at] != end:
            raise bad(f"{name}[{at}]", f"be {end}", ends[at])
    return x.clone(memory_format=torch.contiguous_format)


_ON_THE_HOST = torch.Tag.cudagraph_unsafe
define(
    "checked",
    "(Tensor?[] indices, SymInt[] limits, str query_name, str key_name) -> Tensor[]",
    _checked,
    lambda given, *_: [x.new_empty(x.shape) for x in given if x is not None],
    _ON_THE_HOST,
)
define(
    "covering",
    "(Tensor offsets, SymInt tokens, str name) -> Tensor",
    _covering,
    lambda x, *_: x.new_empty(x.shape),
    _ON_THE_HOST,
)
covering = torch.ops.attnfuse.covering.default
