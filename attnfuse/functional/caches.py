"""Attention over a cache: where each sequence's keys lie, the checks of that, and the keys that are appended first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from attnfuse.functional import arguments, indices
from attnfuse.functional.arguments import Whole, autocast, bad
from attnfuse.functional.calls import detached
from attnfuse.functional.indices import NAMES, NO_OTHERS, Limits, Names, Others
from attnfuse.functional.sequences import DENSE, PAGED, PARTS, VARLEN, count_of, only_used
from attnfuse.functional.settings import DESCALES, Settings, read, run
from attnfuse.ir.conventions import Captured
from attnfuse.ir.fp8 import FP8, working
from attnfuse.ir.plan import WIDEST_PIECE
from attnfuse.runtime import eager
from attnfuse.runtime.append import append
from attnfuse.runtime.dispatch import uses_kernels


class Places(NamedTuple):
    lengths: Any = None
    table: Any = None
    rows: Any = None
    leftpad: Any = None


class Queries(NamedTuple):
    """The offsets and lengths of a q whose sequences lie end to end."""

    offsets: Any = None
    longest: Any = None
    longest_key: Any = None
    used: Any = None


class New(NamedTuple):
    """The keys and values to append to a cache, and the rotary embedding of those keys and of the queries."""

    k: Any = None
    v: Any = None
    cos: Any = None
    sin: Any = None
    interleaved: Any = True
    offsets: Any = None  # if their sequences lie end to end
    turned_from: Any = None  # the position of each sequence's first, if that is not its place
    counted: bool = False  # whether the lengths include them. Only with offsets


_DENSE, _NOTHING = Queries(), New()


def places(
    q: Tensor,
    cache: Tensor,
    batch: int,
    lengths: Any,
    table: Any,
    rows: Any = None,
    leftpad: Any = None,
    names: Names = NAMES,
) -> Captured:
    """Checks the shapes of the arguments that say where each sequence lies in the cache, and collects them.

    An int for `lengths` stays an int until `checked` makes a tensor of it.
    """
    lengths = arguments.whole(lengths)
    if isinstance(rows, Tensor) and rows.ndim == 1 and rows.shape[0] > batch:
        rows = eager.step(lambda x: x[:batch], rows)
    given = None if isinstance(lengths, Whole) else lengths
    for name, x in ((names.lengths, given), ("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
        arguments.per_sequence(name, x, q, batch)
    if table is not None:
        arguments.block_table(names.table, table, "k_cache", cache, q, batch)
        if rows is not None:
            raise bad("cache_batch_idx", "be None with a block_table", "a tensor")
    elif rows is None and cache.shape[0] < batch:
        raise bad("k_cache", f"have a row for each of the {batch} sequences of q", cache.shape[0])
    return Captured(lengths=lengths, rows=rows, leftpad=leftpad, table=table)


def _filled(length: Any, batch: int, q: Tensor) -> Tensor:
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def checked(
    q: Tensor,
    cache: Tensor,
    where: Captured,
    rest: Sequence[int] = (),
    names: Names = NAMES,
    others: Others = NO_OTHERS,
) -> tuple[Captured, list[int]]:
    """Checks the indices that the host can read, and returns them with the cache's sizes.

    `rest` are the fields of `Limits` that follow those which q and the cache give.
    """
    pages, slots = cache.shape[:2]
    capacity = slots * (1 if where.table is None else where.table.shape[1])
    limits = Limits(q.shape[-3], capacity, pages, slots, *rest)
    if isinstance(where.lengths, Whole):  # as data, a new length needs no new plan
        indices.length(where.lengths, limits)
        where = where._replace(lengths=_filled(where.lengths, q.shape[0], q))
    if indices.on_host(q):
        where = indices.checked(q, where, limits, names, others)
    elif where.lengths is not None and guard_or_false(pages * slots == 0):
        indices.refuse_keys(names.lengths, where.lengths)
    return where, [capacity] if where.lengths is None else [capacity, limits.new if others.new_offsets is None else 0]


def _new_dtypes(q: Tensor, cache: Tensor) -> tuple[torch.dtype, ...]:
    return (working(q.dtype), cache.dtype) if cache.dtype in FP8 else (q.dtype,)


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, new: New, batch: int, lengths: Any) -> None:
    for name, x, cache in (("k", new.k, k_cache), ("v", new.v, v_cache)):
        arguments.tensor(name, x, DENSE if new.offsets is None else VARLEN, _new_dtypes(q, cache), q)
        arguments.shaped(name, x, (batch, new.k.shape[-3], *cache.shape[2:])[-x.ndim :])
    if new.offsets is not None:
        arguments.offsets("cu_seqlens_k_new", new.offsets, q)
        arguments.shaped("cu_seqlens_k_new", new.offsets, (batch + 1,))
    if lengths is None:
        raise bad("cache_seqlens", "say where k and v are to be written", None)


def _as_angles(x: Any, q: Tensor) -> Any:
    """FlashAttention-3 has the rotary tables in q's dtype, be that e4m3."""
    return eager.step(Tensor.float, x) if isinstance(x, Tensor) and x.dtype == q.dtype and x.itemsize == 1 else x


def _check_rotary(q: Tensor, new: New, batch: int) -> None:
    if new.k is None:
        raise bad("k and v", "be given with rotary_cos and rotary_sin", None)
    dims, cos = ("positions", "rotary size / 2"), new.cos
    arguments.tensor("rotary_cos", cos, dims, (working(q.dtype), torch.float32), q)
    arguments.tensor("rotary_sin", new.sin, dims, (cos.dtype,), q)
    arguments.shaped("rotary_sin", new.sin, cos.shape)
    if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise bad("rotary_cos", f"have shape [at least 1, 1 to {q.shape[-1] // 2}]", list(cos.shape))
    arguments.per_sequence("rotary_seqlens", new.turned_from, q, batch)


def _as_a_row(x: Any) -> Any:
    return x if x is None or x.ndim == 4 else eager.step(lambda x: x.unsqueeze(0), x)


def _widened(x: Tensor) -> Tensor:
    return eager.step(Tensor.bfloat16, x) if x.dtype in FP8 else x


def _append(q: Tensor, caches: Sequence[Tensor], new: New, where: Captured, advances: bool) -> Tensor:
    """Writes the new keys and values into the caches, and returns q after any rotary embedding.

    New keys and values of 8 bits have been divided by their descales already.
    """
    flags = bool(new.interleaved), advances, uses_kernels(q)
    descales = [None if x.dtype in FP8 else by for x, by in ((new.k, where.k_descale), (new.v, where.v_descale))]
    k, v, q = _widened(new.k), _widened(new.v), q if new.cos is None else _widened(q)
    turned = None if new.cos is None else eager.step(lambda q: q.new_empty(q.shape), q)
    heads = [_as_a_row(detached(x)) for x in (turned, k, v, q)]
    at = where.lengths, where.rows, where.table, new.offsets, where.query_offsets, new.turned_from
    append((*caches, *heads, detached(new.cos), detached(new.sin), *at, *descales), *flags)
    return q if turned is None else turned


def attend(
    called: Sequence[str],
    tensors: Sequence[Any],
    settings: Settings,
    given: Places,
    queries: Queries = _DENSE,
    new: New = _NOTHING,
    names: Names = NAMES,
) -> Any:
    """Appends any new keys, and attends over the caches.

    `tensors` are q and both caches, and `called` are their names.
    """
    (q, k_cache, v_cache), varlen, dims = tensors, queries.offsets is not None, DENSE if given.table is None else PAGED
    arguments.ranked(called[1], k_cache, dims)
    q, k, v, qv = [autocast(x, k_cache.dtype) for x in (q, new.k, new.v, settings.qv)]
    arguments.operands(called, q, k_cache, v_cache, VARLEN if varlen else DENSE, dims, fp8=True)
    batch = count_of(names.query_offsets, queries.offsets, q) if varlen else q.shape[0]
    arguments.per_sequence("seqused_q", queries.used, q, batch)
    where = places(q, k_cache, batch, *given, names)._replace(query_offsets=queries.offsets)
    turns, appends = new.cos is not None or new.sin is not None, k is not None or v is not None
    new = New(k, v, *new[2:5], new.offsets if appends else None, new.turned_from if turns else None, new.counted)
    if appends:
        _check_new(q, k_cache, v_cache, new, batch, where.lengths)
    if turns:
        new = new._replace(cos=_as_angles(new.cos, q), sin=_as_angles(new.sin, q))
        _check_rotary(q, new, batch)
    settings = settings._replace(qv=qv)
    conventions, captured = read(settings, q, v_cache, batch, True)
    if k_cache is v_cache and k_cache.shape[-1] > WIDEST_PIECE:
        conventions = conventions._replace(mla=True)

    if isinstance(where.lengths, Whole) and (varlen or new.offsets is not None or new.turned_from is not None):
        where = where._replace(lengths=_filled(where.lengths, batch, q))
    if new.offsets is not None and not new.counted:
        before: Any = where.lengths
        where = where._replace(lengths=eager.step(lambda x, ends: x + ends.diff(), before, new.offsets))
    advances = bool(conventions.left >= 0 or conventions.right >= 0 or conventions.chunk > 0)
    rest = conventions.left, conventions.chunk, k.shape[-3] if appends else 0, new.cos.shape[0] if turns else 0
    others = Others(queries.used, None, new.offsets, new.turned_from)
    where, sizes = checked(q, k_cache, where, (*rest, int(advances)), names, others)
    if varlen:
        most = arguments.longest(names.longest_query, queries.longest, q.shape[0])
        sizes = [batch, most, arguments.longest(names.longest_key, queries.longest_key, sizes[0]), *sizes]

    captured = Captured(*[y if x is None else x for x, y in zip(captured, where, strict=True)])
    q = _append(q, (k_cache, v_cache), new, captured, advances) if appends else q
    if queries.used is not None:
        if where.table is None:
            captured = captured._replace(rows=eager.step(lambda x: torch.arange(len(x), device=x.device), queries.used))
        captured, sizes = only_used(captured, others), [PARTS * batch, *sizes[1:]]
    return run([q, k_cache, v_cache], settings, conventions, captured, sizes)


def without_gradients(tensors: Sequence[Any], settings: Settings) -> tuple[list[Any], Settings]:
    """Detaches the tensors and the settings that are about to be passed to `attend`."""
    names = "sinks", "qv", *DESCALES
    found = [detached(x) if isinstance(x, Tensor) else x for x in (*tensors, *[getattr(settings, x) for x in names])]
    return found[:3], settings._replace(**dict(zip(names, found[3:], strict=True)))
