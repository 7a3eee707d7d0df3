"""The backward for rare rows: the repaired ones, over all keys, or in 16 bits those of large logits.

The ordinary kernels rebuild a weight from one number for each row, the best logit plus the log of the sum, in which a
large logit swallows the sum. A second number, or a branch, would cost them registers that they do not have. So they
leave such rows out, and this one launch adds their gradients. Where there are none, it ends after a look at the marks.
"""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Extent, Layout, Strides
from attnfuse.kernels.portable.backward import any_marked, attnfuse_backward_dkv, attnfuse_backward_dq
from attnfuse.kernels.sequences import tile_count


@triton.jit(do_not_specialize=["items"])
def attnfuse_backward_rare(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Grad: tl.tensor,
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    DQ2: tl.tensor,
    DK2: tl.tensor,
    scratch: BackwardScratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    dkv_strides: Strides,
    dq_strides: Strides,
    extent: Extent,
    layout: Layout,
    items: tl.tensor,
    group: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """The pass over keys and the pass over rows are the ordinary kernels."""
    # Without this, Triton 3.6 loses the 1s in their inner tuples on entering a loop.
    dkv_strides, dq_strides, extent = dkv_strides, dq_strides, extent
    if any_marked(scratch.todo, items * tl.cdiv(extent.queries, C.tile.block_q), 4096):
        first, step, shared = tl.program_id(0), tl.num_programs(0), items // group
        # fmt: off
        for ticket in range(first, shared * tile_count(extent.keys, layout, C.tile.block_kv, C), step):
            own = BackwardScratch(scratch.stats, scratch.delta, todo=scratch.todo, ticket=tl.cast(ticket, tl.int32))
            attnfuse_backward_dkv(
                Q, K, V, Grad, DQ, DK, DV, Q2, K2, DK2, own,
                tensors, numbers, dkv_strides, extent, layout, shared, 1, group, 1, PROGRAM, C,
            )
        for ticket in range(first, items * tile_count(extent.queries, layout, C.tile.block_q, C), step):
            own = BackwardScratch(scratch.stats, scratch.delta, todo=scratch.todo, ticket=tl.cast(ticket, tl.int32))
            attnfuse_backward_dq(
                Q, K, V, Grad, DQ, Q2, K2, DQ2, own,
                tensors, numbers, dq_strides, extent, layout, items, 1, PROGRAM, C,
            )
        # fmt: on
