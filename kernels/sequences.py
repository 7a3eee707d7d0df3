"""Which queries and keys a program serves, in dense, varlen and cached layouts (`ir/layout.py`).

All that comes from data is clamped here, so that no address leaves its tensor.

A varlen batch is cut at 0, at each offset, and at the count of tokens. The first and last pieces belong to no
sequence: they meet nothing, and so get zeros. Piece `n` owns the tiles from `cut[n] * rows per token // block + n`
on, which leaves it enough, and lets a program find its piece in the offsets themselves.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout

FAN = tl.constexpr(32)  # cuts that one step of the search reads


class Sequence(NamedTuple):
    number: tl.tensor
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor


class Offsets(NamedTuple):
    base: tl.tensor
    stride: tl.tensor


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def cut(offsets: Offsets, piece: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    given = tl.load(offsets.base + (piece - 1).to(tl.int64) * offsets.stride, (piece > 0) & (piece <= sequences + 1), 0)
    return tl.where(piece > sequences + 1, tokens, clamp(given, 0, tokens))


@triton.jit
def find_piece(
    offsets: Offsets,
    tile: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    fan: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The piece that owns a tile, and the tile's number within it. Each token makes `rows` rows."""
    piece = tl.cast(0, tl.int32)
    left = piece + sequences + 2
    while left > 1:
        step = (left + FAN - 1) // FAN
        probe = fan * step
        begins = cut(offsets, piece + probe, sequences, tokens) * rows // BLOCK + piece + probe
        skipped = tl.max(tl.where((probe < left) & (begins <= tile), probe, 0))
        piece += skipped
        left = tl.minimum(step, left - skipped)
    return piece, tile - cut(offsets, piece, sequences, tokens) * rows // BLOCK - piece


@triton.jit
def span(offsets: Offsets, piece: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    first = cut(offsets, piece, sequences, tokens)
    return first, tl.maximum(cut(offsets, piece + 1, sequences, tokens) - first, 0)


@triton.jit
def tile_count(length: tl.tensor, layout: Layout, BLOCK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The tiles that the grid has for one item."""
    return length // BLOCK + layout.sequences + 2 if C.layout.varlen else tl.cdiv(length, BLOCK)


@triton.jit
def sequence_of(
    tile: tl.tensor,
    tensors: tl.tuple,
    extent: Extent,
    layout: Layout,
    BY_KEYS: tl.constexpr,
    C: tl.constexpr,
    fan: tl.tensor = None,
) -> tl.tuple:
    """The sequence of a tile of rows or of keys, the tile's number within it, and whether it holds anything.

    A Gluon kernel gives `fan`, the numbers under `FAN`, in a layout of its own.
    """
    queries, keys = extent.queries, extent.keys
    if C.layout.varlen:
        sequences = layout.sequences
        query_offsets = Offsets(tensors[C.layout.query_offsets], layout.query_stride)
        key_offsets = Offsets(tensors[C.layout.key_offsets], layout.key_stride)
        per_token = extent.rows // queries
        probes = tl.arange(0, FAN) if fan is None else fan
        if BY_KEYS:
            piece, tile = find_piece(key_offsets, tile, sequences, keys, 1, probes, C.tile.block_kv)
        else:
            piece, tile = find_piece(query_offsets, tile, sequences, queries, per_token, probes, C.tile.block_q)
        first_query, own_queries = span(query_offsets, piece, sequences, queries)
        if C.layout.cached:
            first_key, own_keys = 0, keys
        else:
            first_key, own_keys = span(key_offsets, piece, sequences, keys)
        real = (piece > 0) & (piece <= sequences)
        number = clamp(piece - 1, 0, sequences - 1)
        if BY_KEYS:
            sequence = Sequence(number, first_query, tl.where(real, own_queries, 0), first_key, own_keys)
            needed = (tile >= 0) & (tile < tl.cdiv(own_keys, C.tile.block_kv))
        else:
            sequence = Sequence(number, first_query, own_queries, first_key, tl.where(real, own_keys, 0))
            needed = (tile >= 0) & (tile < tl.cdiv(own_queries * per_token, C.tile.block_q))
        result = (sequence, tile, needed)
    else:
        result = (Sequence(0, 0, queries, 0, keys), tile, True)
    return result


@triton.jit
def cached_keys(at: tl.tuple, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The first place in use and the count of keys, where `env` counts the places."""
    first = clamp(PROGRAM("first", 0, at, 0, env, False), 0, env.keys) if C.layout.first else tl.cast(0, tl.int32)
    stop = clamp(PROGRAM("stop", 0, at, 0, env, False), first, env.keys) if C.layout.stop else env.keys
    return first, stop - first


@triton.jit
def row_id_of(
    item: tl.tensor, row: tl.tensor, sequence: Sequence, tokens: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """A row's number over all batch axes and queries, where each item has `tokens` queries and `rows` rows."""
    if C.layout.varlen and C.layout.row_axes:
        row = row // sequence.queries * tokens + row % sequence.queries
    return item.to(tl.int64) * rows + sequence.first_query + row


@triton.jit
def item_in(item: tl.tensor, sequence: Sequence, shape: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The item as `locate` takes it: in a varlen batch, its index on axis 0 is the sequence."""
    if C.layout.varlen:
        outer = sequence.number
        for axis in tl.static_range(1, len(shape)):
            if not (C.layout.row_axes >> axis) & 1:
                outer *= shape[axis]
        item += outer
    return item
