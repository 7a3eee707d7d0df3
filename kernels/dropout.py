"""The twin of `ir/dropout.py`. The seed is the last captured tensor."""

import triton
import triton.language as tl

from attnfuse.ir import dropout
from attnfuse.kernels.arguments import Env
from attnfuse.kernels.scalar import uniform

ROW, KEY, EVEN, ODD, TWIN = map(tl.constexpr, (dropout.ROW, dropout.KEY, dropout.EVEN, dropout.ODD, dropout.TWIN))
_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def affine(x: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Modulo 2 ** 32."""
    product = tl.mul(x.to(tl.uint32), tl.cast(factor, tl.uint32), sanitize_overflow=False)
    return tl.add(product, tl.cast(addend, tl.uint32), sanitize_overflow=False)


@triton.jit
def dropped(
    weights: tl.tensor, row_id: tl.tensor, first: tl.tensor, column: tl.tensor, env: Env, PROGRAM: tl.constexpr
) -> tl.tensor:
    """With zeros for those that are dropped. Rows go by their `row_id`, in either orientation.

    The keys are `first + column`. Only in the columns, which are constants, can the compiler see the twins.
    """
    seed, threshold = tl.load(env.tensors[len(env.tensors) - 1]), uniform("threshold", env, PROGRAM).to(tl.uint32)
    place = affine(first + (column & -9), KEY, affine(row_id, ROW, seed))
    folded = place ^ (place >> 16) ^ (seed >> 32).to(tl.uint32)
    if _COMPILED:  # the compiler would make the twin of the two factors, with one more product
        lots = tl.inline_asm_elementwise(
            "mul.lo.u32 $0, $1, $2;", "=r,r,r", [folded, affine(folded, EVEN, ODD)], tl.uint32, True, 1
        )
    else:
        lots = affine(folded, affine(folded, EVEN, ODD), 0)
    lots = tl.where((column & 8) != 0, affine(lots, TWIN, 0), lots)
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
    first: tl.tensor,
    column: tl.tensor,
    env: Env,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """With zeros for those that are dropped or muted."""
    if C.pass_.dropout:
        weights = dropped(weights, row_id, first, column, env, PROGRAM)
    if C.mask.muted:
        weights = tl.where(PROGRAM("muted", 0, at, first + column, env, True) == 0, weights, 0.0)
    return weights
