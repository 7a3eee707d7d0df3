"""The backward for rows of large logits, in 16 bits.

The ordinary kernels rebuild a weight from one number for each row, the best logit plus the log of the sum, in which a
large logit swallows the sum. A second number, or a branch, would cost them registers that they do not have. So they
leave such rows out, and this one launch adds their gradients. Where there are none, it ends after a look at the marks.
"""

import triton
import triton.language as tl

from attnfuse.kernels.portable.backward import any_marked, attnfuse_backward_dkv, attnfuse_backward_dq
from attnfuse.kernels.sequences import tile_count


@triton.jit(do_not_specialize=["items"])
def attnfuse_backward_large(
    operands: tl.tuple,
    Extra: tl.tuple,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    items: tl.tensor,
    group: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`strides` are those of the pass over keys, and those of the pass over rows. Both are the ordinary kernels."""
    Q, K, V, Grad, DQ, DK, DV, Q2, K2, DQ2, DK2 = operands
    Stats, Delta, Marks = Extra
    strides, extent = strides, extent  # or Triton 3.6 loses the 1s in their inner tuples on entering a loop
    if any_marked(Marks, items * tl.cdiv(extent[1], C.block_q), 4096):
        first, step, shared = tl.program_id(0), tl.num_programs(0), items // group
        # fmt: off
        for ticket in range(first, shared * tile_count(extent[2], layout, C.block_kv, C), step):
            attnfuse_backward_dkv(
                Q, K, V, Grad, DQ, DK, DV, Q2, K2, DK2, (Stats, Delta, 0, Marks, tl.cast(ticket, tl.int32)),
                tensors, numbers, strides[0], extent, layout, shared, 1, group, PROGRAM, C,
            )
        for ticket in range(first, items * tile_count(extent[1], layout, C.block_q, C), step):
            attnfuse_backward_dq(
                Q, K, V, Grad, DQ, Q2, K2, DQ2, (Stats, Delta, 0, Marks, tl.cast(ticket, tl.int32)),
                tensors, numbers, strides[1], extent, layout, items, 1, PROGRAM, C,
            )
        # fmt: on
