"""How products in 8 bits round: the scheme, and its model in PyTorch.

Each token has scales of its own, so a key changes only the rows that see it.

    q and k   are rotated, and rounded to int8. Before that, the `pivot` is taken from the keys
    v         is rounded to e4m3, under a power of two if it is unusually large or small
    weights   take over that power, and are rounded to e4m3 in tiles of keys, the largest of each being 2 ** `LIFT`

Read as an integer, a byte of e4m3 is nearly eight times its number's logarithm. So a weight's byte is its logit, scaled
and rounded, as in Schraudolph's exponential. That errs by 3.1% in the
mean square, where the nearest number of e4m3 would by 2.7%.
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
LIFT = 8
BEST = 119.55  # rounds to the byte of 2 ** LIFT. The fraction makes the mean error 0
VALUE_LIFT = 3  # powers of two, which take ordinary values to the middle of e4m3's range
UNSCALED = -6, 4  # the exponents of a token's largest value, for which it needs no scale
ROTATED = 128  # the most channels that one rotation mixes
POWERS = 30  # the largest exponent, of either sign, of a scale of v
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


def _rounded(weights: Tensor, power: Tensor | float = 0.0) -> Tensor:
    """The weights times 2 ** `power`."""
    both = weights, torch.zeros_like(weights[..., :1, :]) + power
    tiles, power = (F.pad(x, (0, -x.shape[-1] % TILE)).unflatten(-1, (-1, TILE)) for x in both)
    best = tiles.amax(-1, keepdim=True).clamp(min=torch.finfo(tiles.dtype).tiny)
    logarithm = (tiles / best).log2() + power
    lift = logarithm.amax(-1, keepdim=True).ceil().nan_to_num(0.0, 0.0, 0.0)
    codes = (8 * (logarithm - lift) + BEST).round().clamp(min=0).to(torch.uint8)
    return (codes.view(E4M3).float() * (lift - LIFT).exp2() * best).flatten(-2)[..., : weights.shape[-1]]


def _weighted(weights: Tensor, lse: Tensor | None, v: Tensor, power: Tensor | float = 0.0) -> reference.Results:
    """A row's sum is that of its rounded weights, and of any sink's."""
    total = 1 + (_rounded(weights) - weights).sum(-1, keepdim=True)
    out = reference.product(_rounded(weights, power) / total, v)
    return out, None if lse is None else lse + total.log()[..., 0]


def of_fp8(
    attention: Attention, qkv: Sequence[Tensor], evaluate: Evaluator, kept: Tensor | None, with_lse: bool
) -> reference.Results:
    """For operands that were e4m3 already, where only the weights are rounded."""
    return _weighted(*reference.softmax(attention, qkv[0], qkv[1], evaluate, with_lse), qkv[2])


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
    k = 2 * (k / 2 - centre / 2).to(qkv[1].dtype).float() if pivot(attention, group) else k
    shift, (q, k) = (q * centre).sum(-1, keepdim=True), (_in_int8(x.tensor_split([first], -1)) for x in (q, k))
    q, k = torch.cat([q, shift], -1), F.pad(k, (0, 1), value=1.0)
    weights, lse = reference.softmax(replace(attention, second=None), q, k, evaluate, with_lse)
    largest = v.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)
    exponent = largest.frexp().exponent - 1
    power = (exponent - exponent.clamp(*UNSCALED)).clamp(-POWERS, POWERS).float()
    rounded = saturated(v * (VALUE_LIFT - power).exp2() + (v - v), E4M3).float() / 2**VALUE_LIFT
    out, lse = _weighted(weights, lse, rounded, power.mT)
    return out.to(qkv[2].dtype), lse
