"""flash-attn's function for decoding."""

from typing import Any

from torch import Tensor

from attnfuse.functional import caches
from attnfuse.functional.caches import New, Places
from attnfuse.functional.settings import Settings
from attnfuse.runtime.eager import replayed

CALLED = "q", "k_cache", "v_cache"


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
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Writes k and v into the KV cache at `cache_seqlens`, then attends over the cache. No gradient flows through it.

    The caches are [rows, slots, kv heads, head_dim], or with a `block_table` [pages, page size, kv heads, head_dim].
    A sequence's keys run from its `cache_leftpad` to the last new one. Whatever unused slots and table entries hold,
    NaN included, never reaches the result. Those behind every query's window count as unused.

    Rotary embedding rotates new key i by the position `cache_seqlens` + i. It rotates query i likewise if the call is
    causal or has a window, and otherwise by `cache_seqlens`. The other arguments are as in `flash_attn_func`.

    The caches may be e4m3 or e5m2. New keys and values of a wider dtype are then rotated, divided by their descales,
    and rounded to the nearest finite number, so they saturate. Those that have the cache's dtype are not divided.
    """
    settings = Settings(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    settings = settings._replace(return_softmax_lse=return_softmax_lse, num_splits=num_splits)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    places = Places(cache_seqlens, block_table, cache_batch_idx, cache_leftpad)
    new = New(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    return caches.attend(CALLED, *caches.without_gradients((q, k_cache, v_cache), settings), places, new=new)
