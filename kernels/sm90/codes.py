"""Weights in e4m3, made with no exponential.

The special function units would take as long for a tile's exponentials as the tensor cores do for both of its products.
So a weight's byte, or *code*, is its logarithm in eighths, as `ir/quantise.py` explains. It is made in the last bits of
a subnormal fp16, where one conversion rounds it, keeps it from going under 0, and passes NaN on.

Codes travel in words of 32 bits: across a branch or a loop, Triton would give each byte a register of its own.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from attnfuse.kernels.sm90.pipes import across, product_layout, zeros

UNIT = 2.0**-24  # the number of fp16 whose bits are the code 1
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.constexpr_function
def _factor_layout(columns: int) -> Any:
    return gl.DotOperandLayout(0, product_layout(columns, 8), 4)


@triton.jit
def _word(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    low, high = low.to(tl.float16).to(tl.uint16, bitcast=True), high.to(tl.float16).to(tl.uint16, bitcast=True)
    return (low.to(tl.uint32) | high.to(tl.uint32) << 16).to(tl.int32, bitcast=True)


@triton.jit
def _halves(word: tl.tensor) -> tl.tuple:
    return word.to(tl.int16).to(tl.float16, bitcast=True), (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def codes_of(x: tl.tensor) -> tl.tensor:
    """`x` has each code times `UNIT`. A word holds those of two neighbouring keys."""
    low, high = x.reshape(64, x.shape[1] // 2, 2).split()
    if _COMPILED:
        codes = tl.inline_asm_elementwise("cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)
    else:
        codes = _word(tl.where(low > 0, low, 0.0), tl.where(high > 0, high, 0.0))
        codes |= tl.where(low == low, 0, 0x7FFF) | tl.where(high == high, 0, 0x7FFF0000)
    return codes


@triton.jit
def sum_of(codes: tl.tensor) -> tl.tensor:
    """The parts of each row's sum, with the best weight as 1.

    Moved up by 7 bits, a code is that weight in fp16. A NaN may spoil its neighbour, which is in the same row.
    """
    words = codes << 7
    for _halved in tl.static_range(4):
        left, right = words.reshape(64, 2, words.shape[1] // 2).permute(0, 2, 1).split()
        if _COMPILED:
            words = tl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.int32, True, 1)
        else:
            words = _word(_halves(left)[0] + _halves(right)[0], _halves(left)[1] + _halves(right)[1])
    low, high = _halves(words)
    return gl.convert_layout(tl.join(low, high).to(tl.float32).reshape(64, 8), product_layout(8), assert_trivial=True)


@triton.jit
def packed(codes: tl.tensor) -> tl.tensor:
    """Four to a word, in the order of a block's keys."""
    low, high = codes.reshape(64, codes.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).split()
    if _COMPILED:
        words = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x6420;", "=r,r,r", [low, high], tl.int32, True, 1)
    else:
        words = low & 0xFF | low >> 8 & 0xFF00 | (high & 0xFF) << 16 | high >> 16 << 24
    return words


@triton.jit
def as_factor(words: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """What was `packed`, as the left factor of a product with so many columns."""
    KEYS: tl.constexpr = 16 * words.shape[1]
    words = tl.join(words, words)
    words = gl.convert_layout(tl.join(words, words).reshape(64, KEYS), _factor_layout(COLUMNS), assert_trivial=True)
    if _COMPILED:
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], tl.int8, True, 4)
    else:
        codes = (words >> 8 * (across(KEYS, _factor_layout(COLUMNS)) & 3)).to(tl.int8)
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def no_weights(C: tl.constexpr) -> tl.tensor:
    return packed(codes_of(zeros(C.tile.block_kv)))
