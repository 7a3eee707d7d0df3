"""An indexer's scores. A program holds a tile of keys, and sums over the heads for a tile of queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Strides
from attnfuse.kernels.memory import load_rows, source_of
from attnfuse.kernels.tiles import locate


class Chunk(NamedTuple):
    first: tl.tensor  # query
    rows: tl.tensor
    heads: tl.tensor


@triton.jit
def attnfuse_indexer(
    Q: tl.tensor,
    K: tl.tensor,
    Out: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    chunk: Chunk,
    HEADS: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`extent` has one head, and `HEADS` of the real ones share a product. `Out` is dense, and holds the chunk."""
    QUERIES: tl.constexpr = C.tile.block_q // HEADS
    key_tiles, row_tiles = tl.cdiv(extent.keys, C.tile.block_kv), tl.cdiv(chunk.rows, QUERIES)
    key_tile, rest = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles  # neighbours share q, which is larger
    item, start = rest // row_tiles, rest % row_tiles * QUERIES
    key = key_tile * C.tile.block_kv + tl.arange(0, C.tile.block_kv)[None, :]
    row = start + tl.arange(0, QUERIES)[:, None]
    at = locate(item, chunk.first + tl.minimum(row, chunk.rows - 1), extent.shape, extent.queries, C)
    env, inside = Env(tensors, numbers, extent.keys, extent.queries), (row < chunk.rows) & (key < extent.keys)

    terms = tl.zeros([C.tile.block_q, C.tile.block_kv], tl.float32)
    if tl.max((inside & PROGRAM("needed", 0, at, key, env, True)).to(tl.int32)) != 0:
        batch = at[: len(at) - 2]
        keys = tl.minimum(key_tile * C.tile.block_kv + tl.arange(0, C.tile.block_kv)[:, None], extent.keys - 1)
        k_source, q_source = source_of(K, at, strides.k, 0, C), source_of(Q, at, strides.q, 0, C)
        k = load_rows(k_source, batch + (keys * 0, keys), C.tile.channels, C.tile.width, C)  # noqa: RUF005
        place = tl.arange(0, C.tile.block_q)[:, None]
        query = chunk.first + tl.minimum(start + place // HEADS, chunk.rows - 1)
        for first in range(0, chunk.heads, HEADS):
            head = tl.minimum(first + place % HEADS, chunk.heads - 1)
            own = batch + (head, query)  # noqa: RUF005
            q = load_rows(q_source, own, C.tile.channels, C.tile.width, C)
            term = PROGRAM("term", tl.dot(q, k.T, input_precision=C.tile.precision), own, key, env, True)
            terms += term if HEADS == 1 else tl.where(first + place % HEADS < chunk.heads, term, 0.0)
    summed = terms if HEADS == 1 else tl.sum(terms.reshape(QUERIES, HEADS, C.tile.block_kv), 1)
    total = PROGRAM("total", summed, at, key, env, True)
    tl.store(Out + (item.to(tl.int64) * chunk.rows + row) * extent.keys + key, total.to(Out.dtype.element_ty), inside)
