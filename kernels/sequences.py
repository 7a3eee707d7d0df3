"""Which queries and keys a program serves, in dense, ragged and cached layouts (`ir/layout.py`).

A *sequence* is (its number, first query, count of queries, first key, count of keys). All that comes from data is
clamped here, so that no address leaves its tensor.

A ragged batch is cut at 0, at each offset, and at the count of tokens. The first and last pieces belong to no
sequence: they meet nothing, and so get zeros. Piece `n` owns the tiles from `cut[n] * rows per token // block + n`
on, which leaves it enough, and lets a program find its piece in the offsets themselves.
"""

import triton
import triton.language as tl

FAN = tl.constexpr(32)  # cuts that one step of the search reads


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def cut(Offsets: tl.tuple, piece: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    given = tl.load(Offsets[0] + (piece - 1).to(tl.int64) * Offsets[1], (piece > 0) & (piece <= sequences + 1), 0)
    return tl.where(piece > sequences + 1, tokens, clamp(given, 0, tokens))


@triton.jit
def find_piece(
    Offsets: tl.tuple,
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
        begins = cut(Offsets, piece + probe, sequences, tokens) * rows // BLOCK + piece + probe
        skipped = tl.max(tl.where((probe < left) & (begins <= tile), probe, 0))
        piece += skipped
        left = tl.minimum(step, left - skipped)
    return piece, tile - cut(Offsets, piece, sequences, tokens) * rows // BLOCK - piece


@triton.jit
def span(Offsets: tl.tuple, piece: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    first = cut(Offsets, piece, sequences, tokens)
    return first, tl.maximum(cut(Offsets, piece + 1, sequences, tokens) - first, 0)


@triton.jit
def tile_count(length: tl.tensor, layout: tl.tuple, BLOCK: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The tiles that the grid has for one item. `layout` is (sequences, pages, slots, the strides of both offsets)."""
    return length // BLOCK + layout[0] + 2 if C.varlen else tl.cdiv(length, BLOCK)


@triton.jit
def sequence_of(
    tile: tl.tensor,
    tensors: tl.tuple,
    extent: tl.tuple,
    layout: tl.tuple,
    BY_KEYS: tl.constexpr,
    C: tl.constexpr,
    fan: tl.tensor = None,
) -> tl.tuple:
    """The sequence of a tile of rows or of keys, the tile's number within it, and whether it holds anything.

    A Gluon kernel gives `fan`, the numbers under `FAN`, in a layout of its own.
    """
    queries, keys = extent[1], extent[2]
    if C.varlen:
        sequences = layout[0]
        QueryOffsets, KeyOffsets = (tensors[C.query_offsets], layout[3]), (tensors[C.key_offsets], layout[4])
        per_token = extent[3] // queries
        probes = tl.arange(0, FAN) if fan is None else fan
        if BY_KEYS:
            piece, tile = find_piece(KeyOffsets, tile, sequences, keys, 1, probes, C.block_kv)
        else:
            piece, tile = find_piece(QueryOffsets, tile, sequences, queries, per_token, probes, C.block_q)
        first_query, own_queries = span(QueryOffsets, piece, sequences, queries)
        if C.cached:
            first_key, own_keys = 0, keys
        else:
            first_key, own_keys = span(KeyOffsets, piece, sequences, keys)
        real = (piece > 0) & (piece <= sequences)
        number = clamp(piece - 1, 0, sequences - 1)
        if BY_KEYS:
            sequence = (number, first_query, tl.where(real, own_queries, 0), first_key, own_keys)
            needed = (tile >= 0) & (tile < tl.cdiv(own_keys, C.block_kv))
        else:
            sequence = (number, first_query, own_queries, first_key, tl.where(real, own_keys, 0))
            needed = (tile >= 0) & (tile < tl.cdiv(own_queries * per_token, C.block_q))
        result = (sequence, tile, needed)
    else:
        result = ((0, 0, queries, 0, keys), tile, True)
    return result


@triton.jit
def cached_keys(at: tl.tuple, env: tl.tuple, PROGRAM: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The first place in use and the count of keys, where `env` counts the places."""
    first = clamp(PROGRAM("first", 0, at, 0, env, False), 0, env[2]) if C.first else tl.cast(0, tl.int32)
    stop = clamp(PROGRAM("stop", 0, at, 0, env, False), first, env[2]) if C.stop else env[2]
    return first, stop - first


@triton.jit
def slot_of(
    item: tl.tensor, row: tl.tensor, sequence: tl.tuple, tokens: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """A row's number over all batch axes and queries, where each item has `tokens` queries and `rows` rows."""
    if C.varlen and C.packed:
        row = row // sequence[2] * tokens + row % sequence[2]
    return item.to(tl.int64) * rows + sequence[1] + row


@triton.jit
def item_in(item: tl.tensor, sequence: tl.tuple, shape: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """The item as `locate` takes it: in a ragged batch, its index on axis 0 is the sequence."""
    if C.varlen:
        outer = sequence[0]
        for axis in tl.static_range(1, len(shape)):
            if not (C.packed >> axis) & 1:
                outer *= shape[axis]
        item += outer
    return item
