"""What a consumer of the Gluon forward reads beside a tile of keys: its note, the mask's bits and the bias."""

import triton
import triton.language as tl

from attnfuse.kernels.bits import load_words
from attnfuse.kernels.sm90.keys import ForwardGiven, ForwardPipes
from attnfuse.kernels.sm90.pipes import (
    Lane,
    product_layout,
    read_note,
)
from attnfuse.kernels.sm90.rows import (
    RowWork,
    narrow_columns,
    narrow_rows,
    no_words,
)


@triton.jit
def read_keys(
    pipes: ForwardPipes,
    slot: tl.tensor,
    tile: tl.tensor,
    work: RowWork,
    given: ForwardGiven,
    PART: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The note on a key tile, and the slot and the words of its bits. Those arrive while the scores are computed."""
    if C.mask.bits:
        note, edge = read_note(pipes.notes, slot, 2)
        words = no_words()
        if edge >= 0:
            summary, strides, listed = (
                given.scratch.summary,
                given.strides.summary,
                tl.cdiv(work.env.keys, C.tile.block_kv),
            )
            held, streamed = 64 * PART + narrow_rows(), narrow_columns()
            words = load_words(summary, work.at, tile, strides, listed, edge, held, streamed, C.tile.block_q, C)
        result = note, edge, words
    else:
        result = read_note(pipes.notes, slot, 1)[0], -1, 0
    return result


@triton.jit
def bias_in(k_lane: Lane, slot: tl.tensor, PART: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return k_lane.tiles[len(k_lane.tiles) - 1].index(slot).slice(64 * PART, 64).load(product_layout(C.tile.block_kv))
