"""Writes new keys and values into a cache, with rotary embedding of the keys and the queries, in one launch.

For a cache of 8 bits they are divided by their descales, and saturate.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnfuse.ir.fp8 import E5M2
from attnfuse.ir.plan import padded
from attnfuse.kernels.checks import ends_of, require
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.fp8 import encoded
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.sequences import clamp
from attnfuse.kernels.steps import Steps

_TILE = 1024  # elements of one token's heads that a program takes


class AppendStrides(NamedTuple):
    """By tensor. Those that hold heads have four dimensions, of which the channels are the last."""

    k_cache: tuple
    v_cache: tuple
    turned: tuple
    k: tuple
    v: tuple
    q: tuple
    cos: tuple
    sin: tuple
    lengths: tuple
    rows: tuple
    table: tuple
    new_offsets: tuple
    query_offsets: tuple
    turned_from: tuple
    k_descale: tuple
    v_descale: tuple


class Token(NamedTuple):
    sequence: tl.tensor
    number: tl.tensor  # within that
    outer: tl.tensor  # its first two indices
    inner: tl.tensor
    real: tl.tensor  # whether there is such a token, and it belongs to a sequence


@triton.jit
def _heads(x: tl.tensor, strides: tl.tuple, outer: tl.tensor, inner: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x + outer * strides[0] + inner * strides[1] + head * strides[2]


@triton.jit
def _turned(
    heads: tl.tensor,
    step: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    strides: AppendStrides,
    position: tl.tensor,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Loads heads, with their first 2 * `HALF` channels turned in pairs."""
    x = tl.load(heads + channel * step, inside, 0)
    if HALF > 0:
        if INTERLEAVED:
            second = channel % 2 == 1
            pair = channel // 2
            partner = channel ^ 1
        else:
            second = channel >= HALF
            pair = channel % HALF
            partner = tl.where(second, channel - HALF, channel + HALF)
        turns = channel < 2 * HALF
        other = tl.load(heads + partner * step, inside & turns, 0).to(tl.float32)
        c = tl.load(cos + position * strides.cos[0] + pair * strides.cos[1], turns, 0).to(tl.float32)
        s = tl.load(sin + position * strides.sin[0] + pair * strides.sin[1], turns, 0).to(tl.float32)
        x = tl.where(turns, (x.to(tl.float32) * c + tl.where(second, other, -other) * s).to(x.dtype), x)
    return x


@triton.jit
def _as_held(
    x: tl.tensor,
    cache: tl.tensor,
    descale: tl.tensor,
    strides: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    written: tl.tensor,
    E5M2: tl.constexpr,
) -> tl.tensor:
    if cache.dtype.element_ty == tl.uint8:
        x = x.to(tl.float32)
        if descale is not None:
            x = tl.div_rn(x, tl.load(descale + sequence * strides[0] + head * strides[1], written, 1.0))
        x = encoded(x, E5M2)
    return x


@triton.jit
def _token(number: tl.tensor, offsets: tl.tensor, stride: tl.tensor, length: tl.tensor, sequences: tl.tensor) -> Token:
    """`length` is that of each sequence, or with `offsets` that of all together."""
    if offsets is None:
        sequence = tl.minimum(number // tl.maximum(length, 1), sequences - 1)
        place = number - sequence * length
        found = Token(sequence, place, sequence, place, place < length)
    else:
        sequence = number * 0
        left = sequence + sequences
        while left > 1:
            half = left // 2
            sequence += tl.where(tl.load(offsets + (sequence + half) * stride) <= number, half, 0)
            left -= half
        first, stop = tl.load(offsets + sequence * stride), tl.load(offsets + (sequence + 1) * stride)
        found = Token(sequence, number - first, 0, number, (first <= number) & (number < stop) & (number < length))
    return found


@triton.jit
def _starts(
    sequence: tl.tensor, lengths: tl.tensor, new_offsets: tl.tensor, turned_from: tl.tensor, strides: AppendStrides
) -> tl.tuple:
    """The place of its first new key, and the position by which that is turned."""
    place = tl.load(lengths + sequence * strides.lengths[0]).to(tl.int64)
    if new_offsets is not None:
        Ends = new_offsets + sequence * strides.new_offsets[0]
        place -= tl.load(Ends + strides.new_offsets[0]) - tl.load(Ends)
    position = place if turned_from is None else tl.load(turned_from + sequence * strides.turned_from[0]).to(tl.int64)
    return place, position


@triton.jit
def attnfuse_append(
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    turned: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    new_offsets: tl.tensor,
    query_offsets: tl.tensor,
    turned_from: tl.tensor,
    k_descale: tl.tensor,
    v_descale: tl.tensor,
    strides: AppendStrides,
    sequences: int,
    new: int,
    queries: int,
    pages: int,
    slots: int,
    capacity: int,
    positions: int,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    STEPS: tl.constexpr,
    K_E5M2: tl.constexpr,
    V_E5M2: tl.constexpr,
) -> None:
    """A program takes some heads of one new key, and of one query."""
    new_stride, query_stride = strides.new_offsets[0], strides.query_offsets[0]
    number = tl.program_id(0).to(tl.int64) // TILES
    head = tl.program_id(0).to(tl.int64) % TILES * HEADS + tl.arange(0, HEADS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :].to(tl.int64)

    key = _token(number, new_offsets, new_stride, new, sequences)
    place, position = _starts(key.sequence, lengths, new_offsets, turned_from, strides)
    place, position = place + key.number, position + key.number
    fits = key.real & (place >= 0) & (place < capacity)
    page = key.sequence
    slot = place
    if table is not None:
        page = tl.load(table + page * strides.table[0] + place // slots * strides.table[1], fits, -1).to(tl.int64)
        slot = place % slots
    if rows is not None:
        page = tl.load(rows + key.sequence * strides.rows[0]).to(tl.int64)
    written = fits & (page >= 0) & (page < pages) & (head < KV_HEADS)

    inside = written & (channel < CHANNELS)
    known = (position >= 0) & (position < positions) | ~key.real
    source, at = _heads(k, strides.k, key.outer, key.inner, head), clamp(position, 0, positions - 1)
    keys = _turned(source, strides.k[3], channel, inside, cos, sin, strides, at, HALF, INTERLEAVED)
    keys = _as_held(keys, k_cache, k_descale, strides.k_descale, key.sequence, head, written, K_E5M2)
    tl.store(_heads(k_cache, strides.k_cache, page, slot, head) + channel * strides.k_cache[3], keys, inside)

    inside = written & (channel < VALUE_CHANNELS)
    values = tl.load(_heads(v, strides.v, key.outer, key.inner, head) + channel * strides.v[3], inside, 0)
    values = _as_held(values, v_cache, v_descale, strides.v_descale, key.sequence, head, written, V_E5M2)
    tl.store(_heads(v_cache, strides.v_cache, page, slot, head) + channel * strides.v_cache[3], values, inside)

    if HALF > 0:
        query = _token(number, query_offsets, query_stride, queries, sequences)
        position = _starts(query.sequence, lengths, new_offsets, turned_from, strides)[1] + query.number * STEPS
        known &= (position >= 0) & (position < positions) | ~query.real
        inside = query.real & (head < Q_HEADS) & (channel < CHANNELS)
        source, at = _heads(q, strides.q, query.outer, query.inner, head), clamp(position, 0, positions - 1)
        asked = _turned(source, strides.q[3], channel, inside, cos, sin, strides, at, HALF, INTERLEAVED)
        target = _heads(turned, strides.turned, query.outer, query.inner, head)
        tl.store(target + channel * strides.turned[3], asked, inside)

    if new_offsets is not None:
        among = ends_of(new_offsets, new_stride, tl.minimum(number, sequences - 1), new)[1]
        require(among, "attnfuse: cu_seqlens_k_new must never decrease, and be from 0 to the number of tokens")
    require(fits | ~key.real, "attnfuse: cache_seqlens must be at least 0, and leave room in the cache for k")
    if table is not None:
        require((page >= 0) & (page < pages) | ~fits, "attnfuse: block_table must give each key a page of the cache")
    if rows is not None:
        require((page >= 0) & (page < pages) | ~fits, "attnfuse: cache_batch_idx must be a row of the cache")
    if HALF > 0:
        require(known, "attnfuse: rotary_cos must have the position of each query and new key")


def append(steps: Steps, views: Sequence[Any], interleaved: bool, advances: bool) -> None:
    """`views` are the kernel's tensors. If it `advances`, each query stands one position after the last."""
    k_cache, v_cache, turned, k, v, q, cos, _, lengths, _, table, new_offsets, *_ = views
    (pages, slots, kv_heads, channels), (batch, queries, q_heads, _) = k_cache.shape, q.shape
    sequences, tokens, heads = lengths.shape[0], k.shape[0] * k.shape[1], kv_heads
    if turned is not None:
        tokens, heads = max(tokens, batch * queries), max(heads, q_heads)
    tokens = tokens if new_offsets is None else max(tokens, sequences)  # each checks a pair of those
    width = padded(max(channels, v.shape[-1]))
    tile = min(triton.next_power_of_2(heads), max(1, _TILE // width))
    positions, half = (1, 0) if cos is None else cos.shape
    strides = AppendStrides(*((0,) if x is None else x.strides for x in views))
    sizes = sequences, k.shape[1], queries, pages, slots, slots * (1 if table is None else table.shape[1]), positions
    static = q_heads, kv_heads, channels, v.shape[-1], cdiv(heads, tile), tile, width, half, interleaved, int(advances)
    formats = k_cache.dtype == E5M2, v_cache.dtype == E5M2
    if sequences and (programs := tokens * cdiv(heads, tile)):
        steps.launch(
            Launch(attnfuse_append, programs, tuple(views), (strides, *sizes, *static, *formats), asserts=True)
        )
