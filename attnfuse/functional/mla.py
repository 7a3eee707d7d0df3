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
from attnfuse.ir.fp8 import E4M3, LATENT_GROUP
from attnfuse.runtime import eager
from attnfuse.runtime.eager import replayed

_BYTES = torch.uint8, E4M3


def conventions_of(
    scale: float | None, causal: bool, deterministic: bool, splits: int = 0, cached: bool = False
) -> Conventions:
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    return Conventions(
        scale, right=0 if causal else -1, deterministic=deterministic, splits=splits, cached=cached, mla=True
    )


def _with_heads(name: str, x: Any, dims: Sequence[str]) -> Tensor:
    """Adds a heads dimension of size 1 to a tensor that all the heads share, if it lacks one."""
    if isinstance(x, Tensor) and x.ndim == len(dims) - 1:
        return eager.step(lambda x: x.unsqueeze(-2), x)
    arguments.ranked(name, x, (*dims[:-2], "(1)", dims[-1]))
    return x  # type: ignore[no-any-return]


def _split(x: Tensor, first: Any) -> Sequence[Tensor]:
    """Splits the channels of `x` into the `first` ones, for the main product, and the rest, for the rope product."""
    return eager.step(lambda x: x.split([first, x.shape[-1] - first], -1), x)


def _check_rope(names: Sequence[str], q: Tensor, k: Tensor, rope: Tensor, heads: int, dims: Sequence[str]) -> None:
    """Checks the rope key's shape against q and k. `names` are the arguments' names for k and for the rope key."""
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
    precision: str | None = None,
) -> Any:
    """Computes MLA prefill on expanded keys and values, with gradients.

    q is [batch, queries, heads, D], k is [batch, keys, heads, D] and v is [batch, keys, heads, Dv]. `k_rope` [batch,
    keys, (1,) Dr] holds the last channels of every head's key, and k then has only the first D - Dr. The kernels never
    expand it, and its gradient is summed over the heads.

    The scale defaults to D ** -0.5, and `causal` is aligned bottom right. With `return_softmax_lse` the result is (out,
    lse [batch, heads, queries]).
    """
    conventions = conventions_of(arguments.scale("softmax_scale", softmax_scale), causal, deterministic)
    conventions = conventions._replace(quantises=arguments.quantises(precision))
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
    precision: str | None = None,
) -> Any:
    """Computes `mla_attention` on sequences that lie end to end, as [tokens, heads, head_dim].

    The offsets are [batch + 1], `k_rope` is [tokens, (1,) Dr], and the lse is [heads, tokens]. Tokens of no sequence
    get zeros.
    """
    conventions = conventions_of(arguments.scale("softmax_scale", softmax_scale), causal, deterministic)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    conventions = conventions._replace(quantises=arguments.quantises(precision))
    return _prefill(q, k, v, k_rope, sequences, conventions, return_softmax_lse)


def _cut(names: Sequence[str], q: Tensor, cache: Tensor, latent: Any) -> Sequence[Tensor]:
    """Splits a cache that holds both the latent and the rope key into those two."""
    channels = cache.shape[-1]
    if channels != q.shape[-1]:
        raise bad(names[0], f"have the head size of q, {q.shape[-1]}", channels)
    if not (isinstance(latent, Whole) and 0 < latent <= WIDEST_HEAD and 0 <= channels - latent <= WIDEST_SECOND):
        limits = f"an int from 1 to {WIDEST_HEAD} that leaves 0 to {WIDEST_SECOND} of the {channels} channels"
        raise bad(names[1], f"be the size of the latent, {limits}", repr(latent))
    return _split(cache, latent)


def _cut_bytes(names: Sequence[str], q: Tensor, cache: Tensor, latent: Any) -> Sequence[Tensor]:
    """Splits a cache in FlashMLA's FP8 format into the latent, the rope key and the scales."""
    if cache.dtype not in _BYTES or q.dtype != torch.bfloat16:
        raise bad(f"q and {names[0]}", f"be bfloat16 and one of {_BYTES}", f"{q.dtype} and {cache.dtype}", TypeError)
    whole = isinstance(latent, Whole) and latent % LATENT_GROUP == 0 and 0 < latent <= WIDEST_HEAD
    if not (whole and 0 <= q.shape[-1] - latent <= WIDEST_SECOND):
        limits = f"a multiple of {LATENT_GROUP} up to {WIDEST_HEAD} that leaves 0 to {WIDEST_SECOND} of q's channels"
        raise bad(names[1], f"be the size of the latent, {limits}", repr(latent))
    sizes = [latent, 4 * (latent // LATENT_GROUP), 2 * (q.shape[-1] - latent)]
    if cache.shape[-1] != sum(sizes):
        parts = f"{sizes[0]} of e4m3, {sizes[1]} of fp32 scales and {sizes[2]} of bf16 rope"
        raise bad(names[0], f"have {sum(sizes)} bytes for each token: {parts}", cache.shape[-1])
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()
    if cache.stride(-1) != 1 or any(step % 4 for step in (offset, *cache.stride()[:-1])):
        found = f"strides {cache.stride()} and an offset of {offset}"
        raise bad(names[0], "have each token's bytes together, from a multiple of 4 on", found)

    def cut(x: Tensor) -> Sequence[Tensor]:
        values, scales, rope = x.view(torch.uint8).split(sizes, -1)
        return values.view(E4M3), rope.view(torch.bfloat16), scales.view(torch.float32)

    return eager.step(cut, cache)  # type: ignore[no-any-return]


def cut_cache(
    names: Sequence[str], q: Tensor, cache: Tensor, rope: Tensor | None, latent: Any
) -> tuple[Tensor, Tensor, Captured]:
    """Returns the latent parts of q and of the cache, and a `Captured` with their rope parts and any scales.

    `names` are the arguments' names for the cache and for the size of the latent.
    """
    in_bytes, scales = cache.element_size() == 1, None
    if in_bytes and rope is not None:
        raise bad("rope_cache", "be None beside a k_cache of 8 bits, which holds the rope key too", "a tensor")
    if in_bytes:
        cache, rope, scales = _cut_bytes(names, q, cache, latent)
    elif rope is None:
        cache, rope = _cut(names, q, cache, latent)
    else:
        if latent is not None and latent != cache.shape[-1]:
            raise bad("head_dim_v", f"be None or the {cache.shape[-1]} channels of k_cache with a rope_cache", latent)
        _check_rope(("k_cache", "rope_cache"), q, cache, rope, cache.shape[-2], PAGED)
    q, q_rope = _split(q, cache.shape[-1])
    arguments.operands(("q", names[0], names[0]), q, cache, cache, DENSE, PAGED, in_bytes)
    captured = Captured(latent_descale=scales)
    return q, cache, captured._replace(q_rope=q_rope, k_rope=rope) if rope.shape[-1] else captured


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
    """Computes absorbed MLA from q [batch, queries, heads, R + Dr] over a latent cache, as FlashMLA does.

    It needs no metadata, does not write to the cache, and passes no gradient. R is 1 to 512, and Dr is 0 to 128.
    `k_cache` is [batch, slots, (1,) R + Dr], or with a `block_table` [pages, page size, (1,) R + Dr]. Its first
    R = `head_dim_v` channels are also the values. With a `rope_cache` for the last Dr, it holds only those R, and
    `head_dim_v` may be left out. The result is [batch, queries, heads, R], or (out, lse [batch, heads, queries]) with
    `return_softmax_lse`.

    **Pass the model's own scale.** The default is (R + Dr) ** -0.5, as in FlashMLA. For DeepSeek-V3 that is
    576 ** -0.5, but the model's scale is 192 ** -0.5 times YaRN's factor.

    A `k_cache` of uint8 or e4m3 is in FlashMLA's FP8 format, and needs a q in bf16. Each token holds its latent in
    e4m3, then one fp32 scale for each 128 channels of that, then its rope key in bf16. For DeepSeek that is
    512 + 16 + 128 = 656 bytes. The products are computed in bf16.
    """
    dims, latent = DENSE if block_table is None else PAGED, arguments.whole(head_dim_v)
    arguments.ranked("q", q, DENSE)
    k_cache = detached(_with_heads("k_cache", k_cache, dims))
    q = detached(autocast(q, torch.bfloat16 if k_cache.element_size() == 1 else k_cache.dtype))
    rope = None if rope_cache is None else detached(_with_heads("rope_cache", rope_cache, dims))
    q, k_cache, captured = cut_cache(("k_cache", "head_dim_v"), q, k_cache, rope, latent)
    where = caches.places(q, k_cache, q.shape[0], cache_seqlens, block_table)
    scale = arguments.scale("softmax_scale", softmax_scale)
    conventions = conventions_of(scale, causal, False, arguments.counted("num_splits", num_splits), cached=True)
    where, sizes = caches.checked(q, k_cache, where)
    captured = captured._replace(lengths=where.lengths, table=where.table)
    if captured.latent_descale is not None:
        conventions, sizes = conventions._replace(fp8=True), [*sizes, k_cache.shape[0]]
    results = LSE if return_softmax_lse else OUT
    found = calls.attend([q, k_cache, k_cache], conventions, captured, sizes, results)
    return tuple(found) if return_softmax_lse else found[0]
