"""FlashMLA's sparse attention, in which each query lists its keys."""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, calls
from attnfuse.functional.arguments import INDICES, autocast, bad
from attnfuse.functional.mla import conventions_of, cut_cache
from attnfuse.functional.sequences import VARLEN
from attnfuse.ir.conventions import LSE
from attnfuse.runtime import lists


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends from q [queries, heads, D] over those rows of kv [keys, 1, D] that `indices` [queries, 1, k] lists.

    The first `d_v` channels of a key are also its value. An index that is negative or past the keys stands for no key,
    as do all from a query's `topk_length` [queries] on. An index that is repeated counts each time. `attn_sink` [heads]
    joins the softmax, and has no value. kv may be in FlashMLA's FP8 format, as `mla_decode` describes it.

    The result is (out [queries, heads, d_v], the largest logits, the lse). The last two are [queries, heads], leave
    out the sink, and are -inf and +inf for a query with no key. q, kv and the sink get gradients, unless kv is FP8.
    """
    q, kv = autocast(q), autocast(kv)
    for name, x in ("q", q), ("kv", kv):
        arguments.ranked(name, x, VARLEN)
    (queries, heads), keys = q.shape[:2], kv.shape[0]
    arguments.shaped("kv", kv, (keys, 1, kv.shape[2]))
    arguments.tensor("indices", indices, ("queries", "1", "k"), INDICES, q)
    arguments.shaped("indices", indices, (queries, 1, indices.shape[2]))
    arguments.per_sequence("topk_length", topk_length, q, queries)
    if attn_sink is not None:
        arguments.tensor("attn_sink", attn_sink, ("heads",), (*arguments.FLOATS, q.dtype), q)
        arguments.shaped("attn_sink", attn_sink, (heads,))
    if indices.shape[2] == 0:
        raise bad("indices", "have at least 1 entry for each query", 0)

    q_latent, latent, captured = cut_cache(("kv", "d_v"), q[:, None], kv[:, None], None, arguments.whole(d_v))
    if (in_bytes := captured.latent_descale is not None) and torch.is_grad_enabled() and q.requires_grad:
        raise bad("q", "need no gradient beside a kv of 8 bits", "one that does")
    table, lengths = lists.in_use(indices[:, 0], topk_length, keys, calls.uses_kernels(q))
    conventions = conventions_of(arguments.scale("sm_scale", sm_scale), False, False, cached=True)
    conventions = conventions._replace(picked=True, fp8=in_bytes)
    captured, sizes = captured._replace(lengths=lengths, table=table), [indices.shape[2], 0, *[keys] * in_bytes]
    out, lse, largest = _rows(calls.attend([q_latent, latent, latent], conventions, captured, sizes, LSE))
    empty = lse == -math.inf
    if attn_sink is not None:
        out = (out * (lse.masked_fill(empty, 0.0) - attn_sink).sigmoid()[..., None]).to(out.dtype)
    return out, largest, lse.masked_fill(empty, math.inf)


def _rows(found: Any) -> tuple[Tensor, Tensor, Tensor]:
    return found[0][:, 0], found[1][..., 0], found[2][..., 0]
