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
    chunk: int = 0
    new: int = 0  # keys that are about to be written, to each sequence or with offsets to all
    positions: int = 0  # of the rotary tables
    advances: int = 0  # 1 if each query is turned by a position of its own
    longest_query: int = 1 << 31
    longest_key: int = 1 << 31


class Names(NamedTuple):
    """The names by which errors call those arguments that have different names in different functions."""

    query_offsets: str = "cu_seqlens_q"
    key_offsets: str = "cu_seqlens_k"
    longest_query: str = "max_seqlen_q"
    longest_key: str = "max_seqlen_k"
    lengths: str = "cache_seqlens"
    table: str = "block_table"


class Others(NamedTuple):
    """The index tensors that are checked, although the description of the attention does not read them."""

    used_queries: Tensor | None = None
    used_keys: Tensor | None = None
    new_offsets: Tensor | None = None  # with these, the lengths count the new keys already
    turned_from: Tensor | None = None


NAMES, NO_OTHERS = Names(), Others()


@contextmanager
def check_indices() -> Iterator[None]:
    """Makes eager calls on a GPU raise a ValueError that names the first bad offset, length or page number.

    Inside this context manager, each call waits for the GPU, and `max_seqlen` is checked too. Outside it, a bad index
    fails a device-side assertion that names the argument, and the process cannot use the GPU after that. On a CPU, and
    for an int `cache_seqlens`, a call always raises the ValueError, before it writes anything.

    | Argument | It must |
    | - | - |
    | `cu_seqlens` | Never decrease, and stay within the tokens. With a `block_table`, each sequence must fit its row |
    | `seqused_q`, `seqused_k` | Be from 0 to the sequence's tokens, or to its slots in a cache |
    | `cache_seqlens` | Be at least 0, and leave room in the cache for the new keys |
    | `rotary_cos`, `rotary_sin` | Have the position of each query and each new key |
    | `cache_leftpad` | Be from 0 to the length, new keys included. It may exceed a length of 0 |
    | `block_table`, `cache_batch_idx` | Name a page or a row of the cache for each key that is written or seen |

    Entries of a table that no query sees may hold anything, such as -1.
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
    """Raises unless `x` is from `low` to `high`.

    The `sizes` are formatted into `why` only on failure, because printing a symbolic size would fix its value.
    """
    if guard_or_false(x < low) or guard_or_false(x > high):
        raise bad(f"{name}{list(at) or ''}", f"be from {low} to {high} ({why.format(*sizes)})", x)


def _turnable(name: str, x: Any, limits: Limits, at: Sequence[int]) -> None:
    """Checks that the rotary tables have every position that a sequence reads, from position `x` on."""
    if limits.positions:
        read = max(limits.new, limits.queries if limits.advances else 1)
        _within(name, at, x, 0, limits.positions - read, "rotary_cos has {} positions", limits.positions)


def length(x: Any, limits: Limits, at: Sequence[int] = (), name: str = "cache_seqlens") -> None:
    """Checks one entry of `cache_seqlens` against the cache's capacity and the rotary tables."""
    why = "{} new keys must fit in {} places" if limits.new else "the places of a sequence"
    _within(name, at, x, 0, limits.keys - limits.new, why, limits.new, limits.keys)
    _turnable(name, x, limits, at)


def _lengths(name: str, ends: list[int], tokens: int | None, longest: int) -> list[int]:
    if tokens is not None and (min(ends) < 0 or max(ends) > tokens):
        for at, end in enumerate(ends):
            _within(name, [at], end, 0, tokens, "the number of tokens")
    for at, (start, stop) in enumerate(pairwise(ends), 1):
        if not start <= stop <= start + longest:
            _within(name, [at], stop, start, start + longest, f"a sequence has 0 to {longest} tokens")
    return [stop - start for start, stop in pairwise(ends)]


def _used(name: str, used: list[int], lengths: list[int]) -> list[int]:
    for at, x in enumerate(used):
        _within(name, [at], x, 0, lengths[at], "the tokens between its offsets")
    return used or lengths


def _check(given: Sequence[Tensor | None], limits: Limits, names: Names) -> None:
    listed = [[] if x is None else x.tolist() for x in given]
    query_ends, key_ends, lengths, rows, leftpad, table, used_queries, used_keys, new_ends, turned_from = listed
    count = len(lengths or rows or leftpad or table)
    queries, stops, news = [limits.queries] * count, [limits.keys] * count, [limits.new] * count
    if query_ends:
        longest = limits.queries if used_queries else min(limits.longest_query, limits.queries)
        queries = _used("seqused_q", used_queries, _lengths(names.query_offsets, query_ends, limits.queries, longest))
    if key_ends:
        longest = limits.keys if used_keys else min(limits.longest_key, limits.keys)
        stops = _used(
            "seqused_k", used_keys, _lengths(names.key_offsets, key_ends, None if table else limits.keys, longest)
        )
    if new_ends:
        news = _lengths("cu_seqlens_k_new", new_ends, limits.new, limits.new)
        lengths = [stop - new for stop, new in zip(lengths, news, strict=True)]
    for at, new in enumerate(news):
        first, stop = leftpad[at] if leftpad else 0, lengths[at] + new if lengths else stops[at]
        own = limits._replace(queries=queries[at], new=new)
        if lengths:
            length(lengths[at], own._replace(positions=0) if turned_from else own, [at], names.lengths)
        if turned_from:
            _turnable("rotary_seqlens", turned_from[at], own, [at])
        if leftpad and (stop or first < 0):  # a sequence of no keys is padding
            _within("cache_leftpad", [at], first, 0, stop, "the length")
        ahead = stop - first - queries[at]  # where the first query stands
        behind = max(
            ahead - limits.left if limits.left >= 0 else 0, ahead - ahead % limits.chunk if limits.chunk else 0
        )
        if (start := min(first + max(behind, 0) if queries[at] else stop, stop - new)) == stop:
            continue
        if rows:
            _within("cache_batch_idx", [at], rows[at], 0, limits.pages - 1, "the rows of the cache")
        if table:
            for entry in range(start // limits.slots, (stop - 1) // limits.slots + 1):
                if not 0 <= (page := table[at][entry]) < limits.pages:
                    _within(names.table, [at, entry], page, 0, limits.pages - 1, "the pages of the cache")


def checked(q: Tensor, where: Captured, limits: Limits, names: Names = NAMES, others: Others = NO_OTHERS) -> Captured:
    """Checks the indices on the host. In a graph, the caller must use the returned tensors, or the check is dropped."""
    given = [*where[:_INDICES], *others]
    eager.spoil()
    if not (torch.compiler.is_compiling() or is_traced(q)):
        _check(given, limits, names)
        return where
    present = [at for at, x in enumerate(given[:_INDICES]) if x is not None]
    copies = torch.ops.attnfuse.checked.default(given, list(limits), " ".join(names)) if present else []
    return where._replace(**{Captured._fields[at]: x for at, x in zip(present, copies, strict=False)})


def refuse_keys(name: str, lengths: Tensor) -> None:
    """Asserts that no sequence has a key. It serves an empty k on a GPU, where no kernel runs that could do so."""
    eager.spoil()
    torch._assert_async(~lengths.any(), f"attnfuse: {name} must give no sequence a key, as there is none")


def _checked(given: list[Tensor | None], limits: list[int], names: str) -> list[Tensor]:
    _check(given, Limits(*limits), Names(*names.split()))
    return [x.clone(memory_format=torch.contiguous_format) for x in given if x is not None]


def _covering(x: Tensor, tokens: int, name: str) -> Tensor:
    """Checks that the offsets start at 0, never decrease and end at `tokens`, and returns a copy of them.

    Using the copy keeps the check in a graph.
    """
    ends = x.tolist()
    _lengths(name, ends, tokens, tokens)
    for at, end in ((0, 0), (len(ends) - 1, tokens)):
        if ends[at] != end:
            raise bad(f"{name}[{at}]", f"be {end}", ends[at])
    return x.clone(memory_format=torch.contiguous_format)


_ON_THE_HOST = torch.Tag.cudagraph_unsafe
define(
    "checked",
    "(Tensor?[] indices, SymInt[] limits, str names) -> Tensor[]",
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
