"""flash-attn's function for decoding."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import append, arguments, dispatch, indices
from attnfuse.functional.arguments import INT32, Whole, autocast, bad
from attnfuse.functional.batches import DENSE, PAGED
from attnfuse.functional.describe import Captured, Options


def _check_places(q: Tensor, cache: Tensor, places: Captured) -> None:
    batch = q.shape[0]
    for name, x in (
        ("cache_seqlens", places.lengths),
        ("cache_batch_idx", places.rows),
        ("cache_leftpad", places.leftpad),
    ):
        if x is not None:
            arguments.tensor(name, x, ("batch",), INT32, q)
            arguments.shaped(name, x, (batch,))
    if places.table is not None:
        arguments.block_table(places.table, "k_cache", cache, q, batch)
        if places.rows is not None:
            raise bad("cache_batch_idx", "be None with a block_table", "a tensor")
    elif places.rows is None and cache.shape[0] < batch:
        raise bad("k_cache", f"have a row for each of the {batch} sequences of q", cache.shape[0])


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: Tensor | None) -> None:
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


def _check_indices(cache: Tensor, places: Captured, capacity: int, new: int, cos: Tensor | None, turned: int) -> None:
    lengths = places.lengths
    if lengths is not None:
        indices.within("cache_seqlens", lengths, 0, capacity - new, f"{new} new keys must fit in {capacity} places")
        if cos is not None:
            indices.within("cache_seqlens", lengths, 0, len(cos) - turned, f"rotary_cos has {len(cos)} positions")
    if places.leftpad is not None:
        indices.within("cache_leftpad", places.leftpad, 0, capacity if lengths is None else lengths, "the length")
    if places.rows is not None:
        indices.within("cache_batch_idx", places.rows, 0, len(cache) - 1, "the rows of the cache")
    if places.table is not None:
        stop = places.table.new_full(places.table.shape[:1], capacity) if lengths is None else lengths + new
        indices.pages(places.table, cache, places.leftpad, stop)


def _detached(x: Any) -> Any:
    return x.detach() if x is not None and x.requires_grad else x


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
    lengths: Any = cache_seqlens
    if isinstance(lengths, Whole):  # as data, a new length needs no new plan
        lengths = torch.full((q.shape[0],), lengths, dtype=torch.int32, device=q.device)
    captured = Captured(None, None, lengths, cache_batch_idx, cache_leftpad, block_table, alibi_slopes)
    _check_places(q, k_cache, captured)
    if k is not None or v is not None:
        _check_new(q, k_cache, v_cache, k, v, lengths)
    if rotary_cos is not None or rotary_sin is not None:
        _check_rotary(q, k, rotary_cos, rotary_sin)
    arguments.slopes(alibi_slopes, q, q.shape[0])
    if not isinstance(num_splits, Whole) or num_splits < 0:
        raise bad("num_splits", "be an int from 0 up", num_splits)
    options = Options(
        *arguments.scores(softmax_scale, causal, window_size, softcap),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        splits=num_splits,
        cached=True,
    )
    new, steps = 0 if k is None else k.shape[1], options.left >= 0 or options.right >= 0
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if indices.wanted():
        _check_indices(k_cache, captured, capacity, new, rotary_cos, max(new, q.shape[1] if steps else 1))

    q, k_cache, v_cache = _detached(q), _detached(k_cache), _detached(v_cache)
    if k is not None:
        turned = None if rotary_cos is None else q.new_empty(q.shape)
        read = _detached(k), _detached(v), q, _detached(rotary_cos), _detached(rotary_sin)
        flags = bool(rotary_interleaved), bool(steps), dispatch.uses_kernels(q)
        append.operator(k_cache, v_cache, turned, *read, lengths, cache_batch_idx, block_table, *flags)
        q = q if turned is None else turned
    sizes = [capacity] if lengths is None else [capacity, new]
    results = dispatch.LSE if return_softmax_lse else dispatch.OUT
    found = dispatch.attend([q, k_cache, v_cache], options, captured, sizes, results)
    return tuple(found) if return_softmax_lse else found[0]
