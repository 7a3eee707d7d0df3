"""The backward of latent attention alone, with the conventions of TileOPs' `MLADenseBwdOp` and `MLAVarlenBwdOp`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import arguments, calls, indices
from attnfuse.functional.arguments import autocast
from attnfuse.functional.mla import conventions_of
from attnfuse.functional.sequences import DENSE, VARLEN, check_sequences
from attnfuse.ir.conventions import Captured


def _operands(do: Any, q: Any, k: Any, v: Any, o: Any, lse: Any, dims: Sequence[str]) -> list[Tensor]:
    """Checks the operands, and returns them in the order that `calls.gradients` takes."""
    do, q, k, v, o = [autocast(x) for x in (do, q, k, v, o)]
    arguments.operands(("q", "k", "v"), q, k, v, dims, dims)
    for name, x in (("do", do), ("o", o)):
        arguments.tensor(name, x, dims, (q.dtype,), q)
        arguments.shaped(name, x, (*q.shape[:-1], v.shape[-1]))
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    arguments.tensor("lse", lse, (*dims[:-3], "heads", "tokens"), (wide,), q)
    arguments.shaped("lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
    return [q, k, v, do, o, lse]


def mla_dense_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv, given the gradient `do` of the output `o` and the fp32 `lse` [batch, heads, queries].

    It follows TileOPs' `MLADenseBwdOp`. The operands are those of `mla_attention`, with the rope key joined to k, so
    the rope key's gradient is the last channels of dk, summed over the heads.

    `o` and `lse` are used as given. If they cover all the keys, then a part of the keys gets its own gradients and its
    share of dq, as in ring attention. The weights inherit the rounding of `lse`. A row whose lse is infinite saw no
    key, and passes no gradient.
    """
    operands = _operands(do, q, k, v, o, lse, DENSE)
    arguments.same_batch(("q", "k"), q, k)
    conventions = conventions_of(arguments.scale("sm_scale", sm_scale), is_causal, deterministic)
    dq, dk, dv = calls.gradients(operands, conventions, Captured(), [])
    return dq, dk, dv


def mla_varlen_backward(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    validate_inputs: bool = False,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `mla_dense_backward` on sequences that lie end to end, as [tokens, heads, head_dim].

    It follows TileOPs' `MLAVarlenBwdOp`, and the lse is [heads, tokens]. `validate_inputs` waits for the GPU, in
    compiled code too, and raises unless the offsets start at 0, never decrease and end at the count of tokens. Without
    it, tokens of no sequence get zeros.
    """
    operands, names = _operands(do, q, k, v, o, lse, VARLEN), indices.Names(key_offsets="cu_seqlens_kv")
    where, (sequences, *_) = check_sequences(q, k, (cu_seqlens_q, cu_seqlens_kv, q.shape[0], k.shape[0]), None, names)
    conventions = conventions_of(arguments.scale("sm_scale", sm_scale), is_causal, deterministic)
    if validate_inputs:
        cu_seqlens_q = indices.covering(cu_seqlens_q, q.shape[0], names[0])
        where = Captured(cu_seqlens_q, indices.covering(cu_seqlens_kv, k.shape[0], names[1]))
    sizes = [sequences, 0, 0]  # with no longest length given, the plan is made for the mean
    dq, dk, dv = calls.gradients(operands, conventions, where, sizes)
    return dq, dk, dv
