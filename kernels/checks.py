"""Device-side assertions on the offsets, lengths and pages that the functions are given.

They run in programs of their own, which join a launch that a call makes anyway. But ptxas serialises every `wgmma` of a
kernel that holds an assertion, so those kernels get none. Addresses are clamped all the same: other programs run on
until an assertion has stopped them.
"""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sequences import clamp

LANES = tl.constexpr(128)  # offsets that a program checks. More would take registers from the kernel that it joins
ENTRIES = tl.constexpr(512)  # of a block table, in one step

if INTERPRETED:  # which drops `device_assert`

    def require(holds: tl.tensor, MESSAGE: str) -> None:
        if not holds.handle.data.all():
            raise IndexError(MESSAGE)

else:

    @triton.jit
    def require(holds: tl.tensor, MESSAGE: tl.constexpr) -> None:
        tl.device_assert(holds, MESSAGE)


@triton.jit
def ends_of(Offsets: tl.tensor, stride: tl.tensor, at: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The lengths of these sequences, and whether each lies among the tokens."""
    start, stop = tl.load(Offsets + at.to(tl.int64) * stride), tl.load(Offsets + (at + 1).to(tl.int64) * stride)
    return stop - start, (start >= 0) & (start <= stop) & (stop <= tokens)


@triton.jit
def _check_cache(
    number: tl.tensor, env: Env, pages: tl.tensor, slots: tl.tensor, PROGRAM: tl.constexpr, C: tl.constexpr
) -> None:
    """One sequence's ends, and the pages of the keys that its queries see. `env` counts the places."""
    places, queries, zero = env.keys, env.queries, tl.cast(0, tl.int32)
    at = (number, zero, zero, zero)
    stop = PROGRAM("stop", 0, at, 0, env, False) if C.layout.stop else zero + places
    first = PROGRAM("first", 0, at, 0, env, False) if C.layout.first else zero
    if C.layout.stop and C.layout.varlen:
        fits = (stop >= 0) & (stop <= places)
        require(fits, "attnfuse: cu_seqlens_k, seqused_k or cache_seqlens must give a sequence 0 to its places of keys")
    elif C.layout.stop:
        require((stop >= 0) & (stop <= places), "attnfuse: cache_seqlens must be from 0 to the places of a sequence")
    if C.layout.first:
        require((first >= 0) & ((first <= stop) | (stop == 0)), "attnfuse: cache_leftpad must be from 0 to the length")
    start, end = clamp(first, 0, places), clamp(stop, 0, places)
    if C.mask.lower:
        start += clamp(
            PROGRAM("lower", 0, at, 0, Env(env.tensors, env.numbers, end - start, queries), False), 0, places
        )
    if (start < end) & (queries > 0):
        if C.layout.source == "cache_batch_idx":
            row = PROGRAM("page", 0, at, 0, env, False)
            require((row >= 0) & (row < pages), "attnfuse: cache_batch_idx must be a row of the cache")
        if C.layout.source == "block_table":
            last = (end - 1) // slots
            for entry in range(start // slots, last + 1, ENTRIES):
                page = PROGRAM("page", 0, at, tl.minimum(entry + tl.arange(0, ENTRIES), last) * slots, env, False)
                require((page >= 0) & (page < pages), "attnfuse: block_table must give each key a page of the cache")


@triton.jit
def check_indices(
    tensors: tl.tuple, numbers: tl.tuple, extent: Extent, layout: Layout, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Whether this is one of the `common.checkers` that end the grid. Each takes a cached sequence, or many offsets."""
    sequences = layout.sequences if C.layout.varlen else extent.shape[0]
    number = (
        tl.program_id(0) - tl.num_programs(0) + (sequences if C.layout.cached else (sequences + LANES - 1) // LANES)
    )
    if number >= 0:
        queries = extent.queries
        if C.layout.varlen:
            at = number if C.layout.cached else tl.minimum(number * LANES + tl.arange(0, LANES), sequences - 1)
            queries, inside = ends_of(tensors[C.layout.query_offsets], layout.query_stride, at, extent.queries)
            require(inside, "attnfuse: cu_seqlens_q must never decrease or leave the tokens, and seqused_q must fit")
            if not C.layout.cached:
                _keys, inside = ends_of(tensors[C.layout.key_offsets], layout.key_stride, at, extent.keys)
                require(
                    inside, "attnfuse: cu_seqlens_k must never decrease or leave the tokens, and seqused_k must fit"
                )
        if C.layout.cached:
            env = Env(tensors, numbers, extent.keys, queries)
            _check_cache(number, env, layout.pages, layout.slots, PROGRAM, C)
    return number >= 0


@triton.jit
def attnfuse_check(
    Counter: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Runs before a kernel that can hold no assertion. It also clears that one's `Counter`."""
    if Counter is not None:
        tl.store(Counter, 0)
    check_indices(tensors, numbers, extent, layout, PROGRAM, C)
