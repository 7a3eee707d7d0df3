"""How products in 8 bits round: the scheme, and its model in PyTorch.

Each token has scales of its own, so a key changes only the rows that see it.

    q and k   are rotated, and rounded to int8. Before that, the `pivot` is taken from the keys
    v         is rounded to e4m3, under a power of two
    weights   take over that power, and are rounded to e4m3 in tiles of keys, the largest of each being 2 ** `LIFT`
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.ir import reference
from attnfuse.ir.attention import Attention
from attnfuse.ir.build import apply, both, terms
from attnfuse.ir.call import Call
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import KEY, QUERY, Expr, index
from attnfuse.ir.fp8 import E4M3, saturated
from attnfuse.ir.plan import leading, padded

TILE = 128  # keys
LIFT = 7  # one short of the most, as the largest logit is itself rounded
ROTATED = 128  # the most channels that one rotation mixes
POWERS = 40  # the largest exponent, of either sign, of a scale of v
LEAST = 2.0**-50  # of the scales of q and k, whose product must not vanish
SIGNS = 0x9E3779B1  # bit 31 of its product with a channel's square says whether the channel is negated


def serves(attention: Attention) -> bool:
    """Returns whether an attention may be quantised.

    Dropout rules that out, since a checkpoint's second run has gradients.
    """
    return not (attention.cache or attention.dropout or attention.latent)


def is_modelled(call: Call, dtype: torch.dtype) -> bool:
    """Returns whether the operator `reference` must round as products in 8 bits do, for a q of this `dtype`."""
    allowed = dtype == E4M3 or (call.pins.quantises and dtype.itemsize == 2 and not call.attention.descales)
    return allowed and call.pins.kernel == "reference" and serves(call.attention)


def held(channels: int) -> int:
    """The width of a tile of q or k. A product of 8 bits is at least 32 deep."""
    return max(padded(channels), 32)


@lru_cache(maxsize=1024)
def pivot(attention: Attention, group: tuple[int, ...]) -> Expr | None:
    """Returns a predicate whose first key is seen by every row that sees any, or None if the mask may have no such key.

    That key is subtracted from all keys, to remove their common part, and its score is added back exactly. A mean would
    let keys change rows that do not see them. Under windows, documents, a bias or a mask that is written out, no key is
    sure to be seen by all rows.
    """
    mask = attention.mask
    tests = [test for test in (terms(mask.keep, "and") if mask.keep else ()) if KEY in test.axes]
    found = both(*tests, *([apply("le", torch.bool, mask.lower, index(KEY))] if mask.lower else ()))
    may_hide = index(KEY) in attention.shown.nodes
    return None if may_hide or found.axes & {QUERY, *group} else found


def _rotated(x: Tensor) -> Tensor:
    """Rotates the channels by Hadamard's matrix, after some of them have changed their sign.

    That spreads outliers over the channels. After it, int8 has a quarter of e4m3's error, at the same rate.
    """
    x = F.pad(x, (0, held(x.shape[-1]) - x.shape[-1]))
    side = min(x.shape[-1], ROTATED)
    at = torch.arange(side, device=x.device)
    odd = sum((at[:, None] & at) >> bit for bit in range(7)) + (at * at * SIGNS >> 31)[:, None]
    return (x.unflatten(-1, (-1, side)) @ ((1 - 2 * (odd & 1)) * side**-0.5)).flatten(-2)


def _in_int8(pieces: Sequence[Tensor]) -> Tensor:
    x = torch.cat([_rotated(piece) for piece in pieces if piece.shape[-1]], -1)
    step = x.abs().amax(-1, keepdim=True).clamp(min=LEAST * 127) / 127
    return (x / step).round() * step


def _pivot_key(attention: Attention, group: tuple[int, ...], k: Tensor, evaluate: Evaluator) -> Tensor:
    if (test := pivot(attention, group)) is None:
        return torch.zeros_like(k[..., :1, :])
    first = evaluate(test).int().argmax(-1, keepdim=True)
    return k.take_along_dim(first, -2).nan_to_num(0.0, 0.0, 0.0)


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    tiles = F.pad(weights, (0, -weights.shape[-1] % TILE)).unflatten(-1, (-1, TILE))
    step = tiles.amax(-1, keepdim=True).clamp(min=torch.finfo(tiles.dtype).tiny * 2**LIFT) / 2**LIFT
    return reference.product(((tiles / step).to(E4M3).float() * step).flatten(-2)[..., : weights.shape[-1]], v)


def of_fp8(
    attention: Attention, qkv: Sequence[Tensor], evaluate: Evaluator, kept: Tensor | None, with_lse: bool
) -> reference.Results:
    """For operands that were e4m3 already, where only the weights are rounded."""
    weights, lse = reference.softmax(attention, qkv[0], qkv[1], evaluate, with_lse)
    return _weighted(weights, qkv[2]), lse


def of_halves(
    group: tuple[int, ...],
    attention: Attention,
    qkv: Sequence[Tensor],
    evaluate: Evaluator,
    kept: Tensor | None,
    with_lse: bool,
) -> reference.Results:
    """Models attention on 16-bit operands that are quantised.

    v's power of two joins its key's logit. What is rounded is then each key's share of the result, so a sink with small
    values does not drown the rest. Weights are rounded relative to the largest in their tile, so long tails of small
    weights do not underflow.
    """
    first = qkv[0].shape[-1] if attention.second else leading(qkv[0].shape[-1])
    q, k, v = (x.float() for x in (*reference.joined(attention, qkv[0], qkv[1], evaluate), qkv[2]))
    centre = _pivot_key(attention, group, k, evaluate)
    shift, (q, k) = (q * centre).sum(-1, keepdim=True), (_in_int8(x.tensor_split([first], -1)) for x in (q, k - centre))
    q, k = torch.cat([q, shift], -1), F.pad(k, (0, 1), value=1.0)
    weights, lse = reference.softmax(replace(attention, second=None), q, k, evaluate, with_lse)
    largest = v.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)
    step = (largest.log2().floor() - 7).clamp(-POWERS, POWERS).exp2()
    rounded = saturated(v / step + (v - v), E4M3).float()
    return _weighted(weights * step.mT, rounded).to(qkv[2].dtype), lse
