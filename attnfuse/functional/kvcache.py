"""flash-attn's function for decoding."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, caches, calls
from attnfuse.functional.arguments import autocast, bad
from attnfuse.functional.batches import DENSE, PAGED
from attnfuse.functional.calls import detached
from attnfuse.ir.conventions import LSE, OUT, Conventions
from attnfuse.runtime import eager
from attnfuse.runtime.append import append
from attnfuse.runtime.dispatch import uses_kernels
from attnfuse.runtime.eager import replayed


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: Any) -> None:
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        arguments.tensor(name, x, DENSE, (q.dtype,), q)
        arguments.shaped(name, x, (q.shape[0], k.shape[1], *cache.shape[2:]))
    if lengths is None:
        raise bad("cache_seqlens", "say where k and v are to be written", None)


def _check_rotary(q: Tensor, k: Tensor | None, cos: Any, sin: Any) -> None:
    if k is None:
        raise bad("k and v", "be given with rotary_cos and rotary_sin", None)
    dims = "positions", "rotary size / 2"
    arguments.tensor("rotary_cos", cos, dims, (q.dtype, torch.float32), q)
    arguments.tensor("rotary_sin", sin, dims, (cos.dtype,), q)
    arguments.shaped("rotary_sin", sin, cos.shape)
    if cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise bad("rotary_cos", f"have shape [at least 1, 1 to {q.shape[-1] // 2}]", list(cos.shape))


@replayed
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, then attends over the caches. No gradient flows through it.

    The caches are [rows, places, kv heads, size], or with a `block_table` [pages, page size, kv heads, size].
    A sequence's keys run from its `cache_leftpad` to the last new one. Rotary embedding turns new key i by the position
    `cache_seqlens` + i. It turns query i likewise if the call is causal or has a window, and otherwise by
    `cache_seqlens`. The rest is as in `flash_attn_func`.
    """
    dims = DENSE if block_table is None else PAGED
    arguments.ranked("k_cache", k_cache, dims)
    q, k, v = autocast(q, k_cache.dtype), autocast(k, k_cache.dtype), autocast(v, k_cache.dtype)
    arguments.operands(("q", "k_cache", "v_cache"), q, k_cache, v_cache, DENSE, dims)
    where = caches.places(q, k_cache, cache_seqlens, block_table, cache_batch_idx, cache_leftpad)
    if k is not None or v is not None:
        _check_new(q, k_cache, v_cache, k, v, where.lengths)
    if rotary_cos is not None or rotary_sin is not None:
        _check_rotary(q, k, rotary_cos, rotary_sin)
    arguments.slopes(alibi_slopes, q, q.shape[0])
    fixed, scale = arguments.scales(softmax_scale, q)
    conventions = Conventions(
        *arguments.scores(fixed, causal, window_size, softcap),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        splits=arguments.splits(num_splits),
        cached=True,
    )
    new, steps = 0 if k is None else k.shape[1], conventions.left >= 0 or conventions.right >= 0
    rotary = () if rotary_cos is None else (rotary_cos.shape[0], max(new, q.shape[1] if steps else 1))
    where, sizes = caches.checked(q, k_cache, where, conventions.left, new, *rotary)

    q, k_cache, v_cache = detached(q), detached(k_cache), detached(v_cache)
    if k is not None:
        turned = None if rotary_cos is None else eager.step(lambda q: q.new_empty(q.shape), q)
        read = detached(k), detached(v), q, detached(rotary_cos), detached(rotary_sin)
        flags = bool(rotary_interleaved), bool(steps), uses_kernels(q)
        append((k_cache, v_cache, turned, *read, where.lengths, where.rows, where.table), *flags)
        q = q if turned is None else turned
    captured = where if alibi_slopes is None and scale is None else where._replace(slopes=alibi_slopes, scale=scale)
    results = LSE if return_softmax_lse else OUT
    found = calls.attend([q, k_cache, v_cache], conventions, captured, sizes, results)
    return tuple(found) if return_softmax_lse else found[0]
