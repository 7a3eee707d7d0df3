"""Reads and writes the 8-bit formats. The portable kernels get their bytes, so any GPU serves."""

import triton
import triton.language as tl
from triton.language import target_info

from attnfuse.kernels.arguments import Env
from attnfuse.kernels.sequences import clamp

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def _has_e4m3() -> bool:
    return bool(_COMPILED and target_info.cuda_capability_geq(8, 9))


@triton.constexpr_function
def _product_type(bf16: bool, halves: bool) -> tl.dtype:
    return tl.bfloat16 if bf16 else tl.float16 if halves else tl.float32


@triton.jit
def decoded(byte: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """In fp16, which holds both formats exactly."""
    if E5M2:
        half = (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif _has_e4m3():
        half = byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        size = byte.to(tl.uint16) & 0x7F
        bits = tl.where(size == 0x7F, 0x7E00, (byte.to(tl.uint16) & 0x80) << 8 | size << 7)
        half = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half


@triton.jit
def encoded(x: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """The byte of the nearest finite number to one of fp32, with ties to even. NaN stays."""
    DROPPED: tl.constexpr = 21 if E5M2 else 20  # bits of the mantissa
    BIAS: tl.constexpr = 15 if E5M2 else 7
    ANCHOR: tl.constexpr = 2.0 ** (DROPPED + 1 - BIAS)  # fp32's steps from here are those of the subnormal numbers
    size = tl.minimum(tl.abs(x), 57344.0 if E5M2 else 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((BIAS - 127 << 23) + (1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    byte = tl.where(size < 2.0 ** (1 - BIAS), (size + ANCHOR).to(tl.int32, bitcast=True) & 0x7F, normal)
    return (tl.where(x != x, 0x7F, byte) | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def as_factor(q: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Queries in the type of the products. If they are `narrowed`, each row is divided by the second result."""
    unit = 1.0
    if q.dtype == tl.uint8:
        q = decoded(q, False).to(tl.float32).to(tl.bfloat16 if C.tile.bf16 else tl.float16)
    elif C.tile.narrowed:  # a power of two takes the largest just under 2 ** 15
        wide = q.to(tl.float32)
        exponent = clamp(tl.max(tl.abs(wide), 1)[:, None].to(tl.int32, bitcast=True) >> 23, 15, 254)
        q = (wide * (268 - exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
        unit = (exponent - 14 << 23).to(tl.float32, bitcast=True)
    return q, unit


@triton.jit
def dequantised(
    tile: tl.tensor,
    PART: tl.constexpr,
    CHANNELS: tl.constexpr,
    first: tl.tensor,
    at: tl.tuple,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The keys or values from `first` on, in the type of the products. `PART` names their descale."""
    if tile.dtype == tl.uint8:
        tile = decoded(tile, C.layout.v_e5m2 if PART == "v_descale" else C.layout.k_e5m2)
        # Without this, Triton lays out the bytes for the product first, and reads each of v's on its own. That spares
        # the wide tile a passage through shared memory, which pays for the few rows of a decode step on Hopper.
        if _COMPILED and (C.tile.block_q > 16 or C.tile.latent or not _has_e4m3()):
            tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tl.float16, False, 2)
        if C.layout.v_descale if PART == "v_descale" else C.layout.k_descale:
            # The zeros that pad the tile take the factors of its last key and channel.
            key = tl.minimum(first + tl.arange(0, tile.shape[0])[:, None], env.keys - 1)
            channel = tl.arange(0, tile.shape[1])[None, :]
            channel = tl.minimum(channel, CHANNELS - 1) if tile.shape[1] > CHANNELS else channel
            tile = tile.to(tl.float32) * PROGRAM(PART, channel, at, key, env, False)
        tile = tile.to(_product_type(C.tile.bf16, C.tile.halves))
    return tile
