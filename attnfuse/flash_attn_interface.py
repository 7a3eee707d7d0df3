"""FlashAttention-3's functions, with its order of arguments and its results.

Layouts and conventions are those of `attnfuse.functional`. Both modules' `flash_attn_varlen_func` take the keywords
below, which vLLM 0.36 and SGLang 1.0 pass to their forks of FlashAttention-3. This module's `flash_attn_func` and
`flash_attn_with_kvcache` take them too, as far as their layouts allow.

| Keyword | Meaning |
| - | - |
| `seqused_q`, `seqused_k` | So many tokens of each sequence take part. The rest get zeros, and zero gradients |
| `block_table` or `page_table` | k and v are pages. `seqused_k` may give the lengths, in the place of `cu_seqlens_k` |
| No `cu_seqlens_q`, or no `cu_seqlens_k` | That side has a row for each sequence |
| `out` | The result is copied there, and that tensor is returned |
| `return_softmax_lse` | The result is `(out, lse)` |
| `s_aux` or `sinks` | Each head has a logit with no value. It counts in the lse, and gets its gradient |
| `attention_chunk` | A query sees only into its own run of so many keys. A new value compiles a kernel |
| `q_v` or `qv`, `only_qv` | Its product with v adds to the score, or is all of it. q may then have up to 128 channels |
| `cp_world_size`, `cp_rank` | The cache holds only the keys whose position is `cp_rank` modulo `cp_world_size` |
| `cp_tot_seqused_k` | It gives the lengths over all ranks, by which the causal mask goes |
| `num_splits` | 1 forbids splitting the keys. Any other number leaves the count to the cost model |
| `q_descale`, `k_descale`, `v_descale` | They are the scales of operands in FP8 |
| `precision` | `"fp8"` lets a call with no cache be [quantised](options.md#fp8). This keyword is our own |
| `scheduler_metadata`, `pack_gqa`, `fa_version`, `ver` | They are not read |
| `sm_margin` | It is not read. The Hopper kernels honour PyTorch's SM carve-out instead |

For results that do not depend on the rest of the batch, pass `deterministic=True`. FlashAttention-4's keywords, such
as `mask_mod` and `score_mod`, raise `NotImplementedError` unless they are None.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, batches, caches, kvcache, sequences, servers
from attnfuse.functional.arguments import bad
from attnfuse.functional.caches import New, Places, Queries
from attnfuse.functional.indices import Names
from attnfuse.functional.merge import merge_attention_states
from attnfuse.functional.settings import Settings
from attnfuse.runtime import eager
from attnfuse.runtime.eager import replayed

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _settings(scale: Any, causal: Any, window: Any, chunk: Any, softcap: Any, steady: Any, lse: Any) -> Settings:
    return Settings(0.0, scale, causal, window, softcap, None, steady, return_softmax_lse=lse, attention_chunk=chunk)


@replayed
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **more: Any,
) -> Any:
    """Computes attention over q [batch, queries, heads, head_dim] and k, v [batch, keys, kv heads, head_dim].

    The product of `qv` [batch, queries, heads, v's head_dim] with v adds to the score. `attention_chunk` cuts the keys
    into runs of so many, and a query sees only into its own. With `return_attn_probs` the result is (out, lse).
    """
    settings = _settings(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic, return_attn_probs)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    settings, rest = servers.sort(settings, {**more, "qv": qv, "num_splits": num_splits}, ("only_qv",))
    return servers.dense(*servers.operands(q, k, v, settings, rest["only_qv"]))


@replayed
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    precision: str | None = None,
) -> Any:
    """Computes `flash_attn_func` with q, k and v packed as qkv [batch, seqlen, 3, heads, head_dim].

    With `num_heads_q`, qkv may instead be [batch, seqlen, `num_heads_q` + 2 * kv heads, head_dim].
    """
    settings = _settings(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic, return_attn_probs)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, precision=precision)
    if not (isinstance(qkv, Tensor) and qkv.ndim == 4):
        return sequences.attend(("qkv", "qkv", "qkv"), [batches.packed("qkv", qkv, sequences.DENSE)], settings)
    heads = arguments.counted("num_heads_q", num_heads_q, 1)
    if (rest := qkv.shape[2] - heads) <= 0 or rest % 2:
        raise bad("num_heads_q", f"leave an even number of the {qkv.shape[2]} heads of qkv, for k and v", heads)
    return servers.dense(eager.step(lambda x: x.split([heads, rest // 2, rest // 2], 2), qkv), settings)


@replayed
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **more: Any,
) -> Any:
    """Computes `flash_attn_func` on sequences that lie end to end, as [tokens, heads, head_dim].

    The offsets are [batch + 1]. Only the first `seqused_q` queries and `seqused_k` keys of each sequence take part, and
    the rest get zeros.
    """
    settings = _settings(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic, return_attn_probs)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    given = {**more, "seqused_q": seqused_q, "seqused_k": seqused_k, "qv": qv, "num_splits": num_splits}
    return servers.varlen(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), settings, given)


@replayed
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    **more: Any,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, then attends over the caches. No gradient flows through it.

    With `cu_seqlens_q`, or `cu_seqlens_k_new`, the sequences of q, or of k and v, lie end to end. `rotary_seqlens`
    takes the place of `cache_seqlens` as the first position of the rotary embedding. With `return_softmax_lse` the
    result is (out, lse, and two empty tensors).
    """
    settings = _settings(softmax_scale, causal, window_size, attention_chunk, softcap, False, return_softmax_lse)
    settings = settings._replace(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    given = {**more, "qv": qv, "num_splits": num_splits, "page_table": page_table}
    settings, rest = servers.sort(settings, given, ("block_table", "only_qv", "max_seqlen_k"))
    if rest["only_qv"] and (k is not None or v is not None):
        raise bad("only_qv", "be False where k and v are appended", True)
    tensors, settings = caches.without_gradients(*servers.operands(q, k_cache, v_cache, settings, rest["only_qv"]))
    table, rows = rest["block_table"], cache_batch_idx
    if isinstance(table, Tensor) and rows is not None:
        arguments.tensor("cache_batch_idx", rows, ("batch",), arguments.INDICES, table)
        batch = tensors[0].shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        table, rows = eager.step(lambda x, at: x.index_select(0, at[:batch]), table, rows), None
    found = caches.attend(
        kvcache.CALLED,
        tensors,
        settings,
        Places(cache_seqlens, table, rows, cache_leftpad),
        Queries(cu_seqlens_q, max_seqlen_q, rest["max_seqlen_k"]),
        New(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens),
        Names(table="page_table"),
    )
    if not return_softmax_lse:
        return found
    return *found, *eager.step(lambda x: (x.new_empty(0), x.new_empty(0)), found[1])


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges partial results [splits, batch, queries, heads, head_dim], and returns (out, lse).

    Their log-sum-exps are [splits, batch, queries, heads].
    """
    dims = "splits", *sequences.DENSE
    arguments.ranked("out_partial", out_partial, dims)
    arguments.ranked("lse_partial", lse_partial, dims[:-1])
    arguments.shaped("lse_partial", lse_partial, out_partial.shape[:-1])
    merged, lse = merge_attention_states(out_partial, lse_partial.mT)
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse.mT
    arguments.tensor("out", out, dims[1:], (out_dtype or out_partial.dtype,), out_partial)
    arguments.shaped("out", out, merged.shape)
    return out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Returns an empty int32 tensor, because our kernels schedule themselves and never read `scheduler_metadata`."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
