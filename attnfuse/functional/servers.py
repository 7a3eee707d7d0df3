"""The keywords that FlashAttention-3 and its forks in vLLM and SGLang add, and the layouts that come with them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, caches, sequences
from attnfuse.functional.arguments import autocast, bad
from attnfuse.functional.caches import Places, Queries
from attnfuse.functional.indices import Names, Others
from attnfuse.functional.settings import Settings
from attnfuse.runtime import eager

_CALLED = "q", "k", "v"
_SAME = {"s_aux": "sinks", "q_v": "qv", "page_table": "block_table"}
_SETTINGS = Settings._fields[:-1]
_HINTS = "scheduler_metadata", "pack_gqa", "sm_margin", "fa_version", "ver"  # they steer its schedule, or pick a build
# FlashAttention-4's, which the servers pass as None to the others.
_LATER = (
    *("mask_mod", "score_mod", "aux_tensors", "aux_tensor_leading_dims", "block_sparse_tensors", "dynamic_causal"),
    *("output_scale", "gather_kv_indices", "gather_kv_valid_length", "sfq", "sfk", "sfv"),
    *("rel_bias", "rel_bias_prep_cache", "rel_bias_presheared"),
)


def sort(settings: Settings, given: dict[str, Any], known: Sequence[str] = ()) -> tuple[Settings, dict[str, Any]]:
    """Moves the keywords that are settings into `settings`, and returns that with the other keywords that are `known`.

    A value of None stands for the default.
    """
    found: dict[str, Any] = {}
    for name, x in given.items():
        own = _SAME.get(name, name)
        if own not in (*_SETTINGS, *known, *_HINTS, *_LATER):
            raise TypeError(f"attnfuse: got an unexpected keyword argument {name!r}")
        if name in _LATER and x is not None and x is not False:
            raise NotImplementedError(f"attnfuse: {name} is FlashAttention-4's, and is not served")
        if x is not None and own in found:
            raise TypeError(f"attnfuse: {name} is given under two of its names")
        if x is not None:
            found[own] = x
    if "num_splits" in found:  # servers give the most that they allow, not a count that suits the batch
        found["num_splits"] = 1 if arguments.counted("num_splits", found["num_splits"]) == 1 else 0
    settings = settings._replace(**{name: x for name, x in found.items() if name in _SETTINGS})
    return settings, {name: found.get(name) for name in known}


def operands(q: Any, k: Any, v: Any, settings: Settings, only_qv: Any) -> tuple[list[Any], Settings]:
    """Returns q, k and v with the settings. With `only_qv`, they are changed so that the score is qv times v alone."""
    if not only_qv:
        return [q, k, v], settings
    if settings.qv is None:
        raise bad("qv", "be given with only_qv", None)
    return [settings.qv, v, v], settings._replace(qv=None, k_descale=settings.v_descale)


def _by_rows(tensors: Sequence[Any], given: Sequence[Any], settings: Settings, rest: dict, names: Names) -> Any:
    """Runs a dense q as a varlen call, in which each row of the batch is one sequence."""
    arguments.ranked("q", q := tensors[0], sequences.DENSE)
    eager.spoil()
    rows, flat = q.shape[:2], settings._replace(out=None, qv=None if settings.qv is None else settings.qv.flatten(0, 1))
    offsets = torch.arange(rows[0] + 1, dtype=torch.int32, device=q.device) * rows[1]
    found = _laid_out([q.flatten(0, 1), *tensors[1:]], (offsets, given[1], rows[1], given[3]), flat, rest, names)
    out, *more = found if isinstance(found, tuple) else (found,)
    out = out.unflatten(0, rows)
    if settings.out is not None:
        arguments.tensor("out", settings.out, sequences.DENSE, (out.dtype,), q)
        arguments.shaped("out", settings.out, out.shape)
        out = settings.out.copy_(out)
    return (out, more[0].unflatten(1, rows).transpose(0, 1).contiguous(), *more[1:]) if more else out


def _laid_out(tensors: Sequence[Any], given: Sequence[Any], settings: Settings, rest: dict, names: Names) -> Any:
    query_offsets, key_offsets, *longest = given
    table, used_queries, used_keys = rest["block_table"], rest["seqused_q"], rest["seqused_k"]
    if query_offsets is None and (key_offsets is not None or used_queries is not None):
        if not (isinstance(tensors[0], Tensor) and tensors[0].ndim == 3):
            return _by_rows(tensors, given, settings, rest, names)
        raise bad(names.query_offsets, "be a tensor", "NoneType", TypeError)
    if key_offsets is not None and (table is None or used_keys is None):
        settings, cast = settings._replace(qv=autocast(settings.qv)), [autocast(x) for x in tensors]
        return sequences.attend(_CALLED, cast, settings, given, table, names, Others(used_queries, used_keys))
    if query_offsets is None and table is None and used_keys is None:
        return dense(tensors, settings)
    if table is None and isinstance(tensors[1], Tensor) and tensors[1].ndim == 3:
        raise bad(names.key_offsets, "be a tensor", "NoneType", TypeError)
    if used_keys is None and used_queries is not None:
        arguments.ranked("k", tensors[1], sequences.DENSE if table is None else sequences.PAGED)
        used_keys = tensors[1].shape[1] * (1 if table is None else table.shape[-1])
    queries = Queries(query_offsets, longest[0], longest[1], used_queries)
    return caches.attend(_CALLED, tensors, settings, Places(used_keys, table), queries, names=names)


def dense(tensors: Sequence[Any], settings: Settings) -> Any:
    return sequences.attend(_CALLED, [autocast(x) for x in tensors], settings._replace(qv=autocast(settings.qv)))


def varlen(q: Any, k: Any, v: Any, given: Sequence[Any], settings: Settings, more: dict[str, Any]) -> Any:
    """Runs a varlen call with the servers' keywords. `given` are both offsets and both `max_seqlen`s.

    A side with no offsets has a row for each sequence.
    """
    settings, rest = sort(settings, more, ("block_table", "seqused_q", "seqused_k", "only_qv"))
    tensors, settings = operands(q, k, v, settings, rest["only_qv"])
    table = "block_table" if more.get("page_table") is None else "page_table"
    return _laid_out(tensors, given, settings, rest, Names(lengths="seqused_k", table=table))
