"""Pointwise functions with PyTorch's meaning, for generated programs."""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env


@triton.jit
def uniform(PART: tl.constexpr, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    """A part of the program that is one number for the whole call, such as the logits' scale."""
    return PROGRAM(PART, 0, 0, 0, env, False)


@triton.jit
def floordiv(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton truncates where PyTorch floors."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), a // b - 1, a // b)


@triton.jit
def mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Within a few ulp of fp32. The series serves where the quotient would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    far = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -far, far))


@triton.jit
def peek(address: tl.tensor) -> tl.tensor:
    """Loads behind the compiler's back. Equal addresses then take one load, which may leave a loop.

    Given a load that feeds another's address, the pipeliner shares its stages between them, and then waits for all
    that is in flight at every step. The interpreter cannot run it.
    """
    DTYPE: tl.constexpr = address.dtype.element_ty
    if DTYPE.primitive_bitwidth == 64:
        value = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [address], tl.int64, True, 1)
    elif DTYPE.primitive_bitwidth == 32:
        value = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
    else:
        value = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [address], tl.int16, True, 1)
    return value.to(DTYPE, bitcast=True)


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, as accurate as a result rounded to fp16. The interpreter cannot run it."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
