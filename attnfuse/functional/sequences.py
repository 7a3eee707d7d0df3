"""Attention over a dense batch, or over sequences whose keys lie between offsets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from attnfuse.functional import arguments, indices
from attnfuse.functional.indices import NAMES, NO_OTHERS, Limits, Names, Others
from attnfuse.functional.settings import DESCALES, Settings, read, run
from attnfuse.ir.conventions import Captured, Conventions
from attnfuse.runtime import eager

DENSE, VARLEN = ("batch", "tokens", "heads", "head size"), ("tokens", "heads", "head size")
PAGED = ("pages", "page size", "heads", "head size")
PARTS = 3  # of a sequence that is `cut_apart`
_UNMASKED = Conventions()


def count_of(name: str, offsets: Any, q: Tensor) -> int:
    arguments.offsets(name, offsets, q)
    return offsets.shape[0] - 1  # type: ignore[no-any-return]


def check_sequences(
    q: Tensor,
    k: Tensor,
    given: Sequence[Any],
    table: Tensor | None = None,
    names: Names = NAMES,
    conventions: Conventions = _UNMASKED,
    used: Others = NO_OTHERS,
    padded: bool = False,
) -> tuple[Captured, list[int]]:
    """Checks both offsets, both `max_seqlen`s and any block table, and returns them as a call's tensors and sizes.

    If `padded`, each sequence has an equal share of the tokens to lie in.
    """
    query_offsets, key_offsets = given[:2]
    count, room = count_of(names.query_offsets, query_offsets, q), k.shape[0]
    arguments.offsets(names.key_offsets, key_offsets, q)
    arguments.shaped(names.key_offsets, key_offsets, query_offsets.shape)
    arguments.per_sequence("seqused_q", used.used_queries, q, count)
    arguments.per_sequence("seqused_k", used.used_keys, q, count)
    if table is not None:
        arguments.block_table(names.table, table, "k", k, q, count)
        room = table.shape[1] * k.shape[1]
    queries = arguments.longest(names.longest_query, given[2], q.shape[0])
    keys = arguments.longest(names.longest_key, given[3], room)
    where = Captured(query_offsets, key_offsets, table=table)
    if indices.on_host(q):
        limits = Limits(q.shape[0], room, k.shape[0], k.shape[1], conventions.left, conventions.chunk)
        if padded:
            limits = limits._replace(longest_query=room // max(count, 1), longest_key=room // max(count, 1))
        elif indices.wanted():
            most = [bound if x is None else int(x) for x, bound in zip(given[2:], (queries, keys), strict=True)]
            limits = limits._replace(longest_query=most[0], longest_key=most[1])
        where = indices.checked(q, where, limits, names, used)
    elif guard_or_false(k.shape[0] == 0):
        indices.refuse_keys(names.key_offsets, key_offsets.diff())
    return where, [count, queries, keys] if table is None else [count, queries, keys, room]


def _cuts(offsets: Tensor, used: Tensor | None, of_keys: bool) -> Tensor:
    ends = offsets[1:]
    stops = ends if used is None else offsets[:-1] + used
    return torch.cat([offsets[:1], torch.stack([stops, stops if of_keys else ends, ends], 1).flatten()])


def cut_apart(query_offsets: Tensor, key_offsets: Tensor, used_queries: Tensor, used_keys: Tensor) -> Sequence[Tensor]:
    """Returns offsets that cut each sequence into three: its used part, its unused queries, and its unused keys.

    What is unused then meets nothing, so it costs no work and gets zeros, whatever it holds. A count that does not fit
    makes them decrease, which the kernels refuse.
    """
    return _cuts(query_offsets, used_queries, False), _cuts(key_offsets, used_keys, True)


def _step(function: Any, x: Tensor | None, *more: Tensor | None) -> Tensor | None:
    return None if x is None else eager.step(function, x, *[y for y in more if y is not None])


def only_used(where: Captured, used: Others) -> Captured:
    """Adapts every per-sequence tensor to sequences that are cut into three, as `cut_apart` describes.

    In a cache, `lengths` already say which keys are used, so the two other parts get a length of 0.
    """

    def spread(x: Tensor) -> Tensor:
        return x.repeat_interleave(PARTS, 0)

    each = where.slopes is not None and where.slopes.ndim > 1
    return where._replace(
        query_offsets=_step(lambda x, used=None: _cuts(x, used, False), where.query_offsets, used.used_queries),
        key_offsets=_step(lambda x, used=None: _cuts(x, used, True), where.key_offsets, used.used_keys),
        lengths=_step(lambda x: torch.nn.functional.pad(x[:, None], (0, PARTS - 1)).flatten(), where.lengths),
        rows=_step(spread, where.rows),
        table=_step(spread, where.table),
        totals=_step(spread, where.totals),
        slopes=_step(spread, where.slopes) if each else where.slopes,
        **{name: _step(spread, getattr(where, name)) for name in DESCALES},
    )


def attend(
    called: Sequence[str],
    tensors: list[Tensor],
    settings: Settings,
    sequences: Sequence[Any] = (),
    table: Tensor | None = None,
    names: Names = NAMES,
    used: Others = NO_OTHERS,
) -> Any:
    """Checks and runs a dense or varlen call.

    `called` are the names of q, k and v in errors, and `sequences` are both offsets and both `max_seqlen`s.
    """
    dims, packed = VARLEN if sequences else DENSE, called[1] if len(tensors) < 3 else ""
    q, k, v = (*tensors[:-1], *tensors[-1].unbind(-3)) if packed else tensors
    arguments.operands(called, q, k, v, dims, dims if table is None else PAGED, fp8=True)
    if not sequences:
        arguments.same_batch(called, q, k)
        return run(tensors, settings, *read(settings, q, v, q.shape[0], False), [], packed)
    count = count_of(names.query_offsets, sequences[0], q)
    conventions, captured = read(settings, q, v, count, table is not None)
    where, sizes = check_sequences(q, k, sequences, table, names, conventions, used)
    captured = captured._replace(query_offsets=where.query_offsets, key_offsets=where.key_offsets, table=where.table)
    if used.used_queries is None and used.used_keys is None:
        return run(tensors, settings, conventions, captured, sizes, packed)
    found = run(tensors, settings, conventions, only_used(captured, used), [PARTS * count, *sizes[1:]], packed)
    return (*found[:2], found[2][::PARTS]) if settings.return_attn_probs and conventions.dropout else found
