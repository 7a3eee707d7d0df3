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
    """Writes k and v into the caches at `cache_seqlens`, then attends over the caches. No gradient flows through it.

    The caches are [rows, places, kv heads, size], or with a `block_table` [pages, page size, kv heads, size].
    A sequence's keys run from its `cache_leftpad` to the last new one. Rotary embedding turns new key i by the position
    `cache_seqlens` + i. It turns query i likewise if the call is causal or has a window, and otherwise by
    `cache_seqlens`. The rest is as in `flash_attn_func`.

    The caches may be e4m3 or e5m2. New keys and values of 16 bits are then divided by their descales, and saturate.
    """
    settings = Settings(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    settings = settings._replace(return_softmax_lse=return_softmax_lse, num_splits=num_splits)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    places = Places(cache_seqlens, block_table, cache_batch_idx, cache_leftpad)
    new = New(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    return caches.attend(CALLED, *caches.without_gradients((q, k_cache, v_cache), settings), places, new=new)
