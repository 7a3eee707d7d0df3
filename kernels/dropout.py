"""The twin of `ir/dropout.py`. The seed is the last captured tensor."""

import triton
import triton.language as tl

from attnfuse.ir import dropout
from attnfuse.kernels.arguments import Env
from attnfuse.kernels.scalar import uniform

FIRST, SECOND = tl.constexpr(dropout.FIRST), tl.constexpr(dropout.SECOND)
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def fold(x: tl.tensor) -> tl.tensor:
    return x ^ (x >> 16)


@triton.jit
def stir(x: tl.tensor) -> tl.tensor:
    """Of what has been folded, this is the mix. Folding distributes over xor, so rows and keys are folded apart."""
    x = tl.mul(x, tl.cast(FIRST, tl.uint32), sanitize_overflow=False)
    return tl.mul(x ^ (x >> 15), tl.cast(SECOND, tl.uint32), sanitize_overflow=False)


@triton.jit
def dropped(weights: tl.tensor, row_id: tl.tensor, key: tl.tensor, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    """With zeros for those that are dropped. Rows go by their `row_id`, in either orientation."""
    seed, threshold = tl.load(env.tensors[len(env.tensors) - 1]), uniform("threshold", env, PROGRAM).to(tl.uint32)
    lots = stir(fold(stir(fold((row_id + seed).to(tl.uint32)))) ^ fold(stir(fold((key + (seed >> 32)).to(tl.uint32)))))
    if _COMPILED:  # the compiler would hold a tile of comparisons, packed into the bits of registers
        weights = tl.inline_asm_elementwise(
            "{ .reg .pred kept; setp.ge.u32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }",
            "=f,f,r,r",
            [weights, lots, threshold],
            tl.float32,
            True,
            1,
        )
    else:
        weights = tl.where(lots >= threshold, weights, 0.0)
    return weights


@triton.jit
def meeting_v(
    weights: tl.tensor,
    at: tl.tuple,
    row_id: tl.tensor,
    key: tl.tensor,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """With zeros for those that are dropped or muted."""
    if C.pass_.dropout:
        weights = dropped(weights, row_id, key, env, PROGRAM)
    if C.mask.muted:
        weights = tl.where(PROGRAM("muted", 0, at, key, env, True) == 0, weights, 0.0)
    return weights
