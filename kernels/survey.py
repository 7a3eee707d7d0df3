"""The summary of a mask that differs from row to row. Many programs look at its tiles; then a few list them."""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent
from attnfuse.kernels.summary import HEADER, begin_list, end_list, extend_list
from attnfuse.kernels.tiles import Band, band_tiles, hide, locate, row_bounds

HIDDEN, EDGE, CLEAR, FULL = map(tl.constexpr, range(4))  # the kinds of tile; only the band cuts a clear one
_CHUNK = tl.constexpr(32)  # tiles that are listed at a time


@triton.jit
def _uncut(tile: tl.tensor, band: Band) -> tl.tensor:
    """The kind of a tile in which the data hides nothing."""
    return tl.where((tile >= band.first_full) & (tile < band.last_full), FULL, CLEAR)


@triton.jit(do_not_specialize=["shares"])
def attnfuse_survey(
    Kinds: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    PROGRAM: tl.constexpr,
    shares: tl.tensor,
    SLAB: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`Kinds` is [items, row tiles, key tiles]. The key tiles of a row tile are dealt out to `shares` programs."""
    shape, queries, keys, rows = extent.shape, extent.queries, extent.keys, extent.rows
    env = Env(tensors, numbers, keys, queries)
    record, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    item, first_row = record // tl.cdiv(rows, C.tile.block_q), record % tl.cdiv(rows, C.tile.block_q) * C.tile.block_q
    whole = locate(item, tl.minimum(first_row + tl.arange(0, C.tile.block_q)[:, None], rows - 1), shape, queries, C)
    bounds = row_bounds(whole, env, PROGRAM, C)
    band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
    key_tiles = tl.cdiv(keys, C.tile.block_kv)
    Kinds += record.to(tl.int64) * key_tiles
    first_sure, last_sure = band.first, band.first  # the tiles in between need no look
    if C.mask.sure:
        first_sure = tl.cdiv(tl.max(PROGRAM("sure_lower", 0, whole, 0, env, False)).to(tl.int32), C.tile.block_kv)
        last_sure = (
            tl.minimum(tl.min(PROGRAM("sure_upper", 0, whole, 0, env, False)) + 1, keys).to(tl.int32) // C.tile.block_kv
        )
        first_sure = tl.maximum(first_sure, band.first)
        last_sure = tl.maximum(tl.minimum(last_sure, band.last), first_sure)
    for chunk in range(128 * share, key_tiles, 128 * shares):
        tiles = chunk + tl.arange(0, 128)
        sure = (tiles >= first_sure) & (tiles < last_sure)
        known = (tiles < key_tiles) & ((tiles < band.first) | (tiles >= band.last) | sure)
        tl.store(Kinds + tiles, tl.where(sure, _uncut(tiles, band), HIDDEN), known)

    column = tl.arange(0, C.tile.block_kv)[None, :]
    for place in range(band.first + share, band.last - (last_sure - first_sure), shares):
        tile = tl.where(place < first_sure, place, place + last_sure - first_sure)
        key = tl.multiple_of(tl.cast(tile, tl.int32) * C.tile.block_kv, C.tile.block_kv)
        marks = tl.zeros([SLAB, C.tile.block_kv], tl.int32)  # as those of `summary.mark`
        for slab in range(first_row, tl.minimum(first_row + C.tile.block_q, rows), SLAB):
            at = locate(item, tl.minimum(slab + tl.arange(0, SLAB)[:, None], rows - 1), shape, queries, C)
            marks |= hide(1, 0, at, key, column, row_bounds(at, env, PROGRAM, C), env, PROGRAM, C)
            marks |= tl.where(PROGRAM("clear", 0, at, key + column, env, C.mask.overhangs), 0, 1 << 16)
        counts = tl.sum(marks)
        kind = tl.where((counts >> 16 == 0) & (key + C.tile.block_kv <= keys), _uncut(tile, band), EDGE)
        tl.store(Kinds + tile, tl.where(counts & 0xFFFF == 0, HIDDEN, kind))


@triton.jit(do_not_specialize=["row_tiles", "key_tiles"])
def attnfuse_summary_of_survey(
    Summary: tl.tensor,
    Kinds: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    BY_KEYS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """It leaves room for so many `WORDS` of bits in each record."""
    records, listed = (key_tiles, row_tiles) if BY_KEYS else (row_tiles, key_tiles)
    item, record = (tl.program_id(0) // records).to(tl.int64), (tl.program_id(0) % records).to(tl.int64)
    Summary += tl.program_id(0).to(tl.int64) * (HEADER + listed + WORDS)
    Kinds += item * row_tiles * key_tiles + record * (1 if BY_KEYS else key_tiles)
    listing = begin_list(0)
    for chunk in range(0, listed, _CHUNK):
        tile = chunk + tl.arange(0, _CHUNK)
        kinds = tl.load(Kinds + tile.to(tl.int64) * (key_tiles if BY_KEYS else 1), tile < listed, HIDDEN)
        listing = extend_list(
            Summary, listing, tile, kinds != HIDDEN, kinds >= (FULL if BY_KEYS else CLEAR), kinds == FULL
        )
    end_list(Summary, listing)
