"""Operands that are held in 8 bits, and the factors that give their elements their values."""

from dataclasses import replace

import torch

from attnfuse.ir.attention import Attention, Descales
from attnfuse.ir.build import apply, rebuild
from attnfuse.ir.expr import CHANNEL, KEY, Expr, const, transform

E4M3, E5M2 = FP8 = torch.float8_e4m3fn, torch.float8_e5m2
LATENT_GROUP = 128  # channels that share a scale in FlashMLA's cache


def working(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the products, for queries of this `dtype`."""
    return torch.bfloat16 if dtype in FP8 else dtype


def result_dtype(q: torch.dtype, v: torch.dtype) -> torch.dtype:
    return working(q) if v in FP8 else v


def saturated(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    most = torch.finfo(dtype).max
    return x.float().clamp(-most, most).to(dtype)


def _is_folded(factor: Expr | None) -> bool:
    return factor is not None and KEY not in factor.axes and not factor.has("channel")


def descaled(attention: Attention, k: Expr | None, v: Expr | None) -> Attention:
    """Adds the factors of a k and a v in 8 bits.

    One that all keys and channels share moves to the score, or to the result.
    """
    if attention.second:  # whose product has no factor
        return replace(attention, descales=Descales(k, v))
    if k and _is_folded(k):
        factor, k = k, None

        def visit(node: Expr, args: tuple[Expr, ...]) -> Expr:
            return apply("mul", node.dtype, node, factor) if node.op == "score" else rebuild(node, args)

        attention = attention.map(lambda expr: transform(expr, visit))
    return replace(attention, descales=Descales(k, None, v) if _is_folded(v) else Descales(k, v))


def from_channel(factor: Expr | None, first: int) -> Expr | None:
    """Returns the factor for the piece of an operand that begins at the channel `first`."""
    moved = apply("add", CHANNEL.dtype, CHANNEL, const(first))
    return factor and transform(factor, lambda node, args: moved if node is CHANNEL else rebuild(node, args))
