"""flash-attn's six functions for dense and varlen batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from attnfuse.functional import arguments, calls, indices
from attnfuse.functional.arguments import autocast, bad
from attnfuse.ir.conventions import LSE, OUT, WEIGHTS, Captured, Conventions
from attnfuse.runtime import draws, eager
from attnfuse.runtime.eager import replayed

DENSE, VARLEN = ("batch", "tokens", "heads", "head size"), ("tokens", "heads", "head size")
PAGED = ("pages", "page size", "heads", "head size")
_SEQUENCES = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_DENSE = Captured()


def check_sequences(
    q: Tensor,
    k: Tensor,
    given: Sequence[Any],
    table: Tensor | None = None,
    names: Sequence[str] = _SEQUENCES,
    left: int = -1,
    padded: bool = False,
) -> tuple[Captured, list[int]]:
    """Checks both offsets, both longest lengths and any block table. Gives what its call is told of them.

    If `padded`, each sequence has an equal share of the tokens to lie in.
    """
    query_offsets, key_offsets = given[:2]
    arguments.offsets(names[0], query_offsets, q)
    arguments.offsets(names[1], key_offsets, q)
    arguments.shaped(names[1], key_offsets, query_offsets.shape)
    count, room = query_offsets.shape[0] - 1, k.shape[0]
    if table is not None:
        arguments.block_table(table, "k", k, q, count)
        room = table.shape[1] * k.shape[1]
    queries, keys = arguments.longest(names[2], given[2], q.shape[0]), arguments.longest(names[3], given[3], room)
    where = Captured(query_offsets, key_offsets, table=table)
    if indices.on_host(q):
        limits = indices.Limits(q.shape[0], room, k.shape[0], k.shape[1], left)
        if padded:
            limits = limits._replace(longest_query=room // max(count, 1), longest_key=room // max(count, 1))
        elif indices.wanted():
            limits = limits._replace(longest_query=int(given[2]), longest_key=int(given[3]))
        where = indices.checked(q, where, limits, names)
    elif guard_or_false(k.shape[0] == 0):
        indices.refuse_keys(names[1], key_offsets.diff())
    return where, [count, queries, keys] if table is None else [count, queries, keys, room]


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty(0)


def _packed(name: str, x: Any, dims: Sequence[str]) -> Tensor:
    """`qkv` or `kv`."""
    arguments.ranked(name, x, (*dims[:-2], str(len(name)), *dims[-2:]))
    arguments.shaped(name, x, (*x.shape[:-3], len(name), *x.shape[-2:]))
    return autocast(x)


def _attend(
    names: Sequence[str],
    tensors: list[Tensor],
    settings: tuple,
    sequences: Sequence[Any] = (),
    table: Tensor | None = None,
    sequence_names: Sequence[str] = _SEQUENCES,
) -> Any:
    dropout, scale, causal, window, softcap, slopes, deterministic, probabilities = settings
    dims, packed = VARLEN if sequences else DENSE, names[1] if len(tensors) < 3 else ""
    q, k, v = (*tensors[:-1], *tensors[-1].unbind(-3)) if packed else tensors
    arguments.operands(names, q, k, v, dims, dims if table is None else PAGED)
    if not sequences:
        arguments.same_batch(names, q, k)
    fixed, scale = arguments.scales(scale, q)
    conventions = Conventions(
        *arguments.scores(fixed, causal, window, softcap),
        dropout=arguments.number("dropout_p", dropout, 0, 1),
        deterministic=bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        cached=table is not None,
    )
    where, sizes = (
        check_sequences(q, k, sequences, table, sequence_names, conventions.left) if sequences else (_DENSE, [])
    )
    arguments.slopes(slopes, q, sizes[0] if sequences else q.shape[0])
    if table is not None and conventions.dropout:
        raise bad("dropout_p", "be 0 with a block_table", dropout)
    seed = draws.seed(tensors[0]) if conventions.dropout else None
    captured = Captured(where[0], where[1], table=where.table, slopes=slopes, scale=scale, seed=seed)
    results = OUT if not probabilities else WEIGHTS if conventions.dropout else LSE
    found = calls.attend(tensors, conventions, captured, sizes, results, packed)
    return (
        found[0]
        if not probabilities
        else tuple(found)
        if conventions.dropout
        else (*found, eager.step(_nothing, found[0]))
    )


@replayed
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over q [batch, queries, heads, size] and k, v [batch, keys, kv heads, size].

    Query i stands at key p = i + keys - queries. `causal` hides the keys after p, `window_size` those outside
    p - left to p + right, and `alibi_slopes` takes slope * |p - key| from each score. A row with no key gives zeros.
    With `return_attn_probs` the result is (out, lse [batch, heads, queries], weights). The weights are negative where
    they were dropped, and an empty tensor without dropout.
    """
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(("q", "k", "v"), [autocast(q), autocast(k), autocast(v)], settings)


@replayed
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [batch, tokens, 3, heads, size], whose gradient is written in one piece."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(("qkv", "qkv", "qkv"), [_packed("qkv", qkv, DENSE)], settings)


@replayed
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv [batch, keys, 2, kv heads, size]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(("q", "kv", "kv"), [autocast(q), _packed("kv", kv, DENSE)], settings)


@replayed
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences that lie end to end, [tokens, heads, size], between offsets [batch + 1].

    Tokens of no sequence get zeros. The lse is [heads, tokens]. With a `block_table` [batch, pages per sequence],
    k and v are [pages, page size, kv heads, size], and a backward runs in PyTorch's operators.
    """
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(("q", "k", "v"), [autocast(q), autocast(k), autocast(v)], settings, sequences, block_table)


@replayed
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv [tokens, 3, heads, size]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    names = "cu_seqlens", "cu_seqlens", "max_seqlen", "max_seqlen"
    return _attend(("qkv", "qkv", "qkv"), [_packed("qkv", qkv, VARLEN)], settings, sequences, None, names)


@replayed
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv [tokens, 2, kv heads, size]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend(("q", "kv", "kv"), [autocast(q), _packed("kv", kv, VARLEN)], settings, sequences)
