"""The twin of `ir/dropout.py`. The seed is the last captured tensor."""

import triton
import triton.language as tl

from attnfuse.ir import dropout
from attnfuse.kernels.arguments import Env
from attnfuse.kernels.scalar import uniform

FIRST, SECOND = tl.constexpr(dropout.FIRST), tl.constexpr(dropout.SECOND)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), tl.cast(FIRST, tl.uint32), sanitize_overflow=False)
    return tl.mul(x ^ (x >> 15), tl.cast(SECOND, tl.uint32), sanitize_overflow=False)


@triton.jit
def kept(row_id: tl.tensor, key: tl.tensor, env: Env, PROGRAM: tl.constexpr) -> tl.tensor:
    """For rows by their `row_id`, in either orientation."""
    seed = tl.load(env.tensors[len(env.tensors) - 1])
    lots = mix((row_id + seed).to(tl.uint32)) ^ mix((key + (seed >> 32)).to(tl.uint32))
    return mix(lots) >= uniform("threshold", env, PROGRAM).to(tl.uint32)


@triton.jit
def meets_v(
    at: tl.tuple, row_id: tl.tensor, key: tl.tensor, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The weights that are neither dropped nor muted."""
    keep = kept(row_id, key, env, PROGRAM) if C.pass_.dropout else True
    return (PROGRAM("muted", 0, at, key, env, True) == 0) & keep if C.mask.muted else keep
