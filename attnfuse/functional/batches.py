"""flash-attn's six functions for dense and varlen batches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnfuse.functional import arguments, servers
from attnfuse.functional.arguments import autocast
from attnfuse.functional.indices import Names
from attnfuse.functional.sequences import DENSE, VARLEN, attend
from attnfuse.functional.settings import DESCALES, Settings
from attnfuse.runtime.eager import replayed

_SELF = Names("cu_seqlens", "cu_seqlens", "max_seqlen", "max_seqlen")


def packed(name: str, x: Any, dims: Sequence[str]) -> Tensor:
    """Checks the shape of the packed argument `qkv` or `kv`, and returns it as autocast would cast it."""
    arguments.ranked(name, x, (*dims[:-2], str(len(name)), *dims[-2:]))
    arguments.shaped(name, x, (*x.shape[:-3], len(name), *x.shape[-2:]))
    return autocast(x)


def _with(given: tuple, more: dict[str, Any]) -> Settings:
    for name in more:
        if name not in (*DESCALES, "precision"):
            raise TypeError(f"attnfuse: got an unexpected keyword argument {name!r}")
    return Settings(*given, **more)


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
    **more: Any,
) -> Any:
    """Computes attention over q [batch, queries, heads, head_dim] and k, v [batch, keys, kv heads, head_dim].

    Query i stands at key p = i + keys - queries. `causal` hides the keys after p, and `window_size` those outside
    p - left to p + right. `alibi_slopes` takes slope * |p - key| from each score, after any `softcap`. A row with no
    key gives zeros. With `return_attn_probs` the result is (out, lse [batch, heads, queries], weights). The weights
    are negative where they were dropped, and are an empty tensor without dropout.

    `more` takes the keywords for [FP8](options.md#fp8): `q_descale`, `k_descale` and `v_descale` for operands in 8
    bits, and `precision="fp8"`, which lets 16-bit operands be quantised.
    """
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return attend(("q", "k", "v"), [autocast(q), autocast(k), autocast(v)], _with(settings, more))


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
    **more: Any,
) -> Any:
    """Computes `flash_attn_func` on qkv [batch, seqlen, 3, heads, head_dim], which it reads in place.

    If qkv is contiguous, its gradient is written in one piece.
    """
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return attend(("qkv", "qkv", "qkv"), [packed("qkv", qkv, DENSE)], _with(settings, more))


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
    **more: Any,
) -> Any:
    """Computes `flash_attn_func` with k and v packed as kv [batch, keys, 2, kv heads, head_dim]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return attend(("q", "kv", "kv"), [autocast(q), packed("kv", kv, DENSE)], _with(settings, more))


@replayed
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    **more: Any,
) -> Any:
    """Computes `flash_attn_func` on sequences that lie end to end, as [tokens, heads, head_dim].

    `cu_seqlens_q` and `cu_seqlens_k` [batch + 1] are their offsets, and tokens of no sequence get zeros. The lse is
    [heads, tokens]. With a `block_table` [batch, pages per sequence], k and v are [pages, page size, kv heads,
    head_dim], as for chunked prefill beside decodes. The backward then runs in PyTorch's operators.

    `more` takes the keywords that servers pass, such as `seqused_k`, `out`, `return_softmax_lse` and `s_aux`. The
    docstring of `attnfuse.flash_attn_interface` lists them.
    """
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    given = more if block_table is None else {**more, "block_table": block_table}
    return servers.varlen(q, k, v, sequences, Settings(*settings), given)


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
    **more: Any,
) -> Any:
    """Computes `flash_attn_varlen_func` with q, k and v packed as qkv [tokens, 3, heads, head_dim]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return attend(("qkv", "qkv", "qkv"), [packed("qkv", qkv, VARLEN)], _with(settings, more), sequences, None, _SELF)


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
    **more: Any,
) -> Any:
    """Computes `flash_attn_varlen_func` with k and v packed as kv [tokens, 2, kv heads, head_dim]."""
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attend(("q", "kv", "kv"), [autocast(q), packed("kv", kv, VARLEN)], _with(settings, more), sequences)
