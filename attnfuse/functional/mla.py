"""Multi-head latent attention: prefill on expanded keys and values, and decoding over the latent itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.cost_model.tiles import WIDEST_HEAD, WIDEST_SECOND
from attnfuse.functional import arguments, caches, calls
from attnfuse.functional.arguments import Whole, autocast, bad
from attnfuse.functional.calls import detached
from attnfuse.functional.sequences import DENSE, PAGED, VARLEN, check_sequences
from attnfuse.ir.conventions import LSE, OUT, Captured, Conventions
from attnfuse.runtime import eager
from attnfuse.runtime.eager import replayed


def conventions_of(
    scale: float | None, causal: bool, deterministic: bool, splits: int = 0, cached: bool = False
) -> Conventions:
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    return Conventions(
        scale, right=0 if causal else -1, deterministic=deterministic, splits=splits, cached=cached, mla=True
    )


def _with_heads(name: str, x: Any, dims: Sequence[str]) -> Tensor:
    """A tensor that all the heads share may lack their dimension."""
    if isinstance(x, Tensor) and x.ndim == len(dims) - 1:
        return eager.step(lambda x: x.unsqueeze(-2), x)
    arguments.ranked(name, x, (*dims[:-2], "(1)", dims[-1]))
    return x  # type: ignore[no-any-return]


def _split(x: Tensor, first: Any) -> Sequence[Tensor]:
    """The channels of the two products."""
    return eager.step(lambda x: x.split([first, x.shape[-1] - first], -1), x)


def _check_rope(names: Sequence[str], q: Tensor, k: Tensor, rope: Tensor, heads: int, dims: Sequence[str]) -> None:
    """`names` are those of k and of the rope key."""
    arguments.tensor(names[1], rope, dims, (q.dtype,), q)
    arguments.shaped(names[1], rope, (*k.shape[:-2], heads, rope.shape[-1]))
    if rope.shape[-1] > WIDEST_SECOND:
        raise bad(names[1], f"have at most {WIDEST_SECOND} channels", rope.shape[-1])
    if q.shape[-1] != k.shape[-1] + rope.shape[-1]:
        raise bad("q", f"have the channels of {names[0]} and {names[1]}, {k.shape[-1]} + {rope.shape[-1]}", q.shape[-1])


def _prefill(
    q: Any, k: Any, v: Any, k_rope: Any, sequences: Sequence[Any], conventions: Conventions, with_lse: bool
) -> Any:
    q, k, v, k_rope, dims = autocast(q), autocast(k), autocast(v), autocast(k_rope), VARLEN if sequences else DENSE
    q_nope, q_rope = q, None
    if k_rope is not None:
        arguments.ranked("q", q, dims)
        arguments.tensor("k", k, dims, (q.dtype,), q)
        k_rope = _with_heads("k_rope", k_rope, dims)
        _check_rope(("k", "k_rope"), q, k, k_rope, 1, dims)
        q_nope, q_rope = _split(q, k.shape[-1])
    arguments.operands(("q", "k", "v"), q_nope, k, v, dims, dims)
    if not sequences:
        arguments.same_batch(("q", "k"), q, k)
    where, sizes = check_sequences(q, k, sequences) if sequences else (Captured(), [])
    if k_rope is not None and not k_rope.shape[-1]:
        q_rope = k_rope = None
    captured = Captured(where.query_offsets, where.key_offsets, q_rope=q_rope, k_rope=k_rope)
    found = calls.attend([q_nope, k, v], conventions, captured, sizes, LSE if with_lse else OUT)
    return tuple(found) if with_lse else found[0]


@replayed
def mla_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    k_rope: Tensor | None = None,
    deterministic: bool = False,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over q [batch, queries, heads, D], k [batch, keys, heads, D] and v [batch, keys, heads, Dv].

    `k_rope` [batch, keys, (1,) Dr] holds the last channels of every head's key; k then has the first D - Dr only.
    The scale defaults to D ** -0.5, and `causal` is aligned bottom right. With `return_softmax_lse` the result is
    (out, lse [batch, heads, queries]).
    """
    conventions = conventions_of(arguments.scale("softmax_scale", softmax_scale), causal, deterministic)
    return _prefill(q, k, v, k_rope, (), conventions, return_softmax_lse)


@replayed
def mla_varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    k_rope: Tensor | None = None,
    deterministic: bool = False,
    return_softmax_lse: bool = False,
) -> Any:
    """`mla_attention` on sequences that lie end to end, [tokens, heads, size], between offsets [batch + 1].

    `k_rope` is [tokens, (1,) Dr], and the lse [heads, tokens]. Tokens of no sequence get zeros.
    """
    conventions = conventions_of(arguments.scale("softmax_scale", softmax_scale), causal, deterministic)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _prefill(q, k, v, k_rope, sequences, conventions, return_softmax_lse)


def _cut(q: Tensor, cache: Tensor, latent: Any) -> Sequence[Tensor]:
    """A joined cache's latent and rope key."""
    channels = cache.shape[-1]
    if channels != q.shape[-1]:
        raise bad("k_cache", f"have the head size of q, {q.shape[-1]}", channels)
    if not (isinstance(latent, Whole) and 0 < latent <= WIDEST_HEAD and 0 <= channels - latent <= WIDEST_SECOND):
        limits = f"an int from 1 to {WIDEST_HEAD} that leaves 0 to {WIDEST_SECOND} of the {channels} channels"
        raise bad("head_dim_v", f"be the size of the latent, {limits}", repr(latent))
    return _split(cache, latent)


@replayed
def mla_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    head_dim_v: int | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    rope_cache: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Absorbed attention from q [batch, queries, heads, R + Dr] over a latent cache. No gradient flows through it.

    `k_cache` is [batch, places, (1,) R + Dr], or with a `block_table` [pages, page size, (1,) R + Dr]. Its first
    R = `head_dim_v` channels are also the values. With a `rope_cache` for the last Dr, it holds those R only.
    The result is [batch, queries, heads, R], or (out, lse [batch, heads, queries]) with `return_softmax_lse`.
    The scale defaults to (R + Dr) ** -0.5, as in FlashMLA. A model's own is another: pass it.
    """
    dims, latent = DENSE if block_table is None else PAGED, arguments.whole(head_dim_v)
    arguments.ranked("q", q, DENSE)
    k_cache = detached(_with_heads("k_cache", k_cache, dims))
    q = detached(autocast(q, k_cache.dtype))
    if rope_cache is None:
        k_cache, rope = _cut(q, k_cache, latent)
    else:
        if latent is not None and latent != k_cache.shape[-1]:
            raise bad("head_dim_v", f"be None or the {k_cache.shape[-1]} channels of k_cache with a rope_cache", latent)
        rope = detached(_with_heads("rope_cache", rope_cache, dims))
        _check_rope(("k_cache", "rope_cache"), q, k_cache, rope, k_cache.shape[-2], dims)
    q, q_rope = _split(q, k_cache.shape[-1])
    arguments.operands(("q", "k_cache", "k_cache"), q, k_cache, k_cache, DENSE, dims)
    where = caches.places(q, k_cache, q.shape[0], cache_seqlens, block_table)
    scale = arguments.scale("softmax_scale", softmax_scale)
    conventions = conventions_of(scale, causal, False, arguments.counted("num_splits", num_splits), cached=True)
    where, sizes = caches.checked(q, k_cache, where)
    captured = where._replace(q_rope=q_rope, k_rope=rope) if rope.shape[-1] else where
    results = LSE if return_softmax_lse else OUT
    found = calls.attend([q, k_cache, k_cache], conventions, captured, sizes, results)
    return tuple(found) if return_softmax_lse else found[0]
