"""Joins attention over parts of the keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.functional import arguments
from attnfuse.functional.arguments import bad

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _check(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> None:
    if len(outs) == 0 or len(lses) != len(outs):
        raise bad("outs and lses", "hold the same number of parts, at least 1", f"{len(outs)} and {len(lses)}")
    first = outs[0]
    tokens = ("tokens",) if isinstance(first, Tensor) and first.ndim == 3 else ("batch", "queries")
    for at in range(len(outs)):
        dtypes = (first.dtype,) if at else _FLOATS
        arguments.tensor(f"outs[{at}]", outs[at], (*tokens, "heads", "head size"), dtypes, first)
        arguments.shaped(f"outs[{at}]", outs[at], first.shape)
        arguments.tensor(f"lses[{at}]", lses[at], (*tokens[:-1], "heads", tokens[-1]), _FLOATS[2:], first)
        arguments.shaped(f"lses[{at}]", lses[at], (*first.shape[:-3], first.shape[-2], first.shape[-3]))


def merge_attention_states(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output and log-sum-exp over all the keys, given those over disjoint parts of the keys.

    Ring attention and shared-prefix attention need this. It is plain PyTorch, and differentiable. The parts come in
    lists, or stacked. Each is [batch, queries, heads, head_dim] with an lse of [batch, heads, queries], or [tokens,
    heads, head_dim] with [heads, tokens]. A row whose log-sum-exp is infinite saw no key and weighs nothing, whatever
    its output holds. We mark such a row with -inf, and flash-attn with +inf.
    """
    _check(outs, lses)
    lse = torch.stack(list(lses))
    empty = lse.isinf()
    none = empty.all(0)
    lse = lse.masked_fill(empty, -math.inf).masked_fill(none, 0.0)
    shares, skipped = lse.softmax(0).mT.unsqueeze(-1), empty.mT.unsqueeze(-1)
    out = outs[0].masked_fill(skipped[0], 0.0) * shares[0]
    for at in range(1, len(outs)):
        out = out + outs[at].masked_fill(skipped[at], 0.0) * shares[at]
    return out.to(outs[0].dtype).contiguous(), lse.logsumexp(0).masked_fill(none, -math.inf)
