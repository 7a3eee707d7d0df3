"""Writes new keys and values into a cache, with rotary embedding of the keys and the queries, in one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnfuse.ir.plan import padded
from attnfuse.kernels.checks import require
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch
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
    strides: AppendStrides,
    tokens: int,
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
) -> None:
    """A program takes some heads of one token."""
    program = tl.program_id(0).to(tl.int64)
    sequence = program // TILES // tokens
    token = program // TILES % tokens
    head = program % TILES * HEADS + tl.arange(0, HEADS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    start = tl.load(lengths + sequence * strides.lengths[0]).to(tl.int64)

    place = start + token
    fits = (token < new) & (place >= 0) & (place < capacity)
    page = sequence
    slot = place
    if table is not None:
        page = tl.load(table + sequence * strides.table[0] + place // slots * strides.table[1], fits, -1).to(tl.int64)
        slot = place % slots
    if rows is not None:
        page = tl.load(rows + sequence * strides.rows[0]).to(tl.int64)
    written = fits & (page >= 0) & (page < pages) & (head < KV_HEADS)

    inside = written & (channel < CHANNELS)
    position = tl.maximum(tl.minimum(place, positions - 1), 0)
    source = _heads(k, strides.k, sequence, token, head)
    keys = _turned(source, strides.k[3], channel, inside, cos, sin, strides, position, HALF, INTERLEAVED)
    tl.store(_heads(k_cache, strides.k_cache, page, slot, head) + channel * strides.k_cache[3], keys, inside)

    inside = written & (channel < VALUE_CHANNELS)
    values = tl.load(_heads(v, strides.v, sequence, token, head) + channel * strides.v[3], inside, 0)
    tl.store(_heads(v_cache, strides.v_cache, page, slot, head) + channel * strides.v_cache[3], values, inside)

    if HALF > 0:
        inside = (token < queries) & (head < Q_HEADS) & (channel < CHANNELS)
        position = tl.maximum(tl.minimum(start + token * STEPS, positions - 1), 0)
        source = _heads(q, strides.q, sequence, token, head)
        asked = _turned(source, strides.q[3], channel, inside, cos, sin, strides, position, HALF, INTERLEAVED)
        tl.store(_heads(turned, strides.turned, sequence, token, head) + channel * strides.turned[3], asked, inside)

    require(fits | (token >= new), "attnfuse: cache_seqlens must be at least 0, and leave room in the cache for k")
    if table is not None:
        require((page >= 0) & (page < pages) | ~fits, "attnfuse: block_table must give each key a page of the cache")
    if rows is not None:
        require((page >= 0) & (page < pages) | ~fits, "attnfuse: cache_batch_idx must be a row of the cache")
    if HALF > 0:
        turns = (token < new) | (token < tl.where(STEPS > 0, queries, tl.minimum(queries, 1)))
        require((place < positions) | ~turns, "attnfuse: rotary_cos must have the position of each query and new key")


def append(steps: Steps, views: Sequence[Any], interleaved: bool, advances: bool) -> None:
    """`views` are the kernel's tensors. If it `advances`, each query stands one position after the last."""
    k_cache, _, turned, k, v, q, cos, *_, table = views
    (pages, slots, kv_heads, channels), (batch, queries, q_heads, _) = k_cache.shape, q.shape
    tokens, heads = (k.shape[1], kv_heads) if turned is None else (max(k.shape[1], queries), max(kv_heads, q_heads))
    width = padded(max(channels, v.shape[-1]))
    tile = min(triton.next_power_of_2(heads), max(1, _TILE // width))
    positions, half = (1, 0) if cos is None else cos.shape
    strides = AppendStrides(*((0,) if x is None else x.strides for x in views))
    sizes = tokens, k.shape[1], queries, pages, slots, slots * (1 if table is None else table.shape[1]), positions
    static = q_heads, kv_heads, channels, v.shape[-1], cdiv(heads, tile), tile, width, half, interleaved, int(advances)
    if programs := batch * tokens * cdiv(heads, tile):
        steps.launch(Launch(attnfuse_append, programs, tuple(views), (strides, *sizes, *static), asserts=True))
