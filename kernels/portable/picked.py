"""The backward over picked keys. A program holds a tile of rows, and adds its share of dk and dv where each key lies.

Any item may pick any key, so no program can own one, and the sums vary from run to run. As in `backward.py`, the rows
that were repaired or are large get a launch of their own, which adds to dq.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.kernels.arguments import BackwardScratch, Env, Extent, Layout, Strides
from attnfuse.kernels.gradient import Planes, RowTerms, row_terms, through_program, through_softmax, weights_of
from attnfuse.kernels.memory import CacheExtent, Source, cached_pointers, load_keys, load_rows, row_pointers, source_of
from attnfuse.kernels.scalar import uniform
from attnfuse.kernels.sequences import cached_keys
from attnfuse.kernels.tiles import Band, Bounds, band_tiles, hide, locate, row_bounds


class PickedRows(NamedTuple):
    """A tile of rows, and the keys that they pick."""

    row: tl.tensor
    row_id: tl.tensor
    valid: tl.tensor
    at: tl.tuple
    env: Env
    first_key: tl.tensor
    bounds: Bounds
    cache: CacheExtent
    band: Band


@triton.jit
def picked_rows(
    item: tl.tensor,
    tile: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> PickedRows:
    row = tile * C.tile.block_q + tl.arange(0, C.tile.block_q)[:, None]
    at = locate(item, tl.minimum(row, extent.rows - 1), extent.shape, extent.queries, C)
    first_key, keys = cached_keys(at, Env(tensors, numbers, extent.keys, extent.queries), PROGRAM, C)
    env = Env(tensors, numbers, keys, extent.queries)
    bounds = row_bounds(at, env, PROGRAM, C)
    cache = CacheExtent(extent.keys, layout.pages, layout.slots, tl.min(bounds.start), tl.max(bounds.stop))
    band = band_tiles(bounds, keys, C.tile.block_kv, C.mask.lower, C.mask.upper)
    return PickedRows(
        row, item.to(tl.int64) * extent.rows + row, row < extent.rows, at, env, first_key, bounds, cache, band
    )


@triton.jit
def key_pointers(
    source: Source,
    first: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    own: PickedRows,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The pointers of the tile of keys from `first` on, and which are in use."""
    key = tl.arange(0, C.tile.block_kv)[:, None]
    return cached_pointers(source, first, own.cache, own.at, own.env, key, channel, CHANNELS, 1, PROGRAM, C)


@triton.jit
def between_products(
    score: tl.tensor,
    dp: tl.tensor,
    terms: RowTerms,
    first: tl.tensor,
    own: PickedRows,
    PART: tl.constexpr,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """The factors of dv, and of dk and dq, for the keys from `first` on."""
    at, env, column = own.at, own.env, tl.arange(0, C.tile.block_kv)[None, :]
    logits = PROGRAM(PART, score, at, first + column, env, True).to(tl.float32)
    weights = hide(
        weights_of(logits, terms, env, PART, PROGRAM, C), 0.0, at, first, column, own.bounds, env, PROGRAM, C
    )
    weights = tl.where(terms.row_max != float("inf"), weights, 0.0)
    used, dlogits = through_softmax(weights, True, dp, terms.delta, at, own.row_id, first, column, env, PROGRAM, C)
    return used, through_program(dlogits, score, at, first + column, env, PART, PROGRAM, C)


@triton.jit
def attnfuse_delta_picked(
    Out: tl.tensor,
    Grad: tl.tensor,
    GradLse: tl.tensor,
    scratch: BackwardScratch,
    strides: Strides,
    extent: Extent,
    C: tl.constexpr,
) -> None:
    """As `attnfuse_delta`, where the heads of a group are rows."""
    rows, tiles = extent.rows, tl.cdiv(extent.rows, C.tile.block_q)
    item, row = (
        tl.program_id(0) // tiles,
        tl.program_id(0) % tiles * C.tile.block_q + tl.arange(0, C.tile.block_q)[:, None],
    )
    at, row_id = (
        locate(item, tl.minimum(row, rows - 1), extent.shape, extent.queries, C),
        item.to(tl.int64) * rows + row,
    )
    out = load_rows(source_of(Out, at, strides.out, 0, C), at, C.tile.value_channels, C.tile.value_width, C)
    grad = load_rows(source_of(Grad, at, strides.grad, 0, C), at, C.tile.value_channels, C.tile.value_width, C)
    delta = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)[:, None]
    if GradLse is not None:
        delta -= tl.load(GradLse + row_id, row < rows, 0.0)
    unfit = tl.load(scratch.stats + row_id, row < rows, 0.0) == float("inf")
    tl.store(scratch.delta + row_id, tl.where(unfit, 0.0, delta), row < rows)
    tl.store(scratch.delta + extent.plane + row_id, delta, row < rows)


@triton.jit
def _add_to_keys(
    target: Source,
    share: tl.tensor,
    first: tl.tensor,
    CHANNELS: tl.constexpr,
    own: PickedRows,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    pointers, inside = key_pointers(target, first, tl.arange(0, share.shape[1])[None, :], CHANNELS, own, PROGRAM, C)
    tl.atomic_add(pointers, share, inside, sem="relaxed")


@triton.jit
def _write_rows(
    target: Source, at: tl.tuple, dq: tl.tensor, wanted: tl.tensor, CHANNELS: tl.constexpr, C: tl.constexpr
) -> None:
    channel = tl.arange(0, dq.shape[1])[None, :]
    pointers, wanted = row_pointers(target, at, channel, C), wanted & (channel < CHANNELS)
    if C.pass_.exact or C.pass_.large:
        dq += tl.load(pointers, wanted, 0.0).to(tl.float32)
    tl.store(pointers, dq.to(target.base.dtype.element_ty), wanted)


@triton.jit
def attnfuse_backward_picked(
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
    strides: Strides,
    extent: Extent,
    layout: Layout,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """DK and DV are fp32, and start as zeros."""
    PART: tl.constexpr = "logits" if C.pass_.exact else "large" if C.pass_.large else "shown"
    tiles = tl.cdiv(extent.rows, C.tile.block_q)
    own = picked_rows(tl.program_id(0) // tiles, tl.program_id(0) % tiles, tensors, numbers, extent, layout, PROGRAM, C)
    at, env, first_key, cache = own.at, own.env, own.first_key, own.cache
    k_source, dk_target = source_of(K, at, strides.k, first_key, C), source_of(DK, at, strides.dk, first_key, C)
    v_source, dv_target = source_of(V, at, strides.v, first_key, C), source_of(DV, at, strides.dv, first_key, C)
    q_source, dq_target = source_of(Q, at, strides.q, 0, C), source_of(DQ, at, strides.dq, 0, C)
    grad_source = source_of(Grad, at, strides.grad, 0, C)
    if C.tile.second:
        q2_source, dq2_target = source_of(Q2, at, strides.q2, 0, C), source_of(DQ2, at, strides.dq2, 0, C)
        k2_source, dk2_target = (
            source_of(K2, at, strides.k2, first_key, C),
            source_of(DK2, at, strides.dk2, first_key, C),
        )

    planes = Planes(scratch.stats, scratch.delta, tl.cast(extent.plane, tl.int64))
    terms = row_terms(planes, own.row_id, own.valid, PART, C)

    if PART == "shown" or tl.min(terms.row_max) != float("inf"):
        q = load_rows(q_source, at, C.tile.channels, C.tile.width, C)
        grad = load_rows(grad_source, at, C.tile.value_channels, C.tile.value_width, C)
        q2 = load_rows(q2_source, at, C.tile.second, C.tile.second_width, C) if C.tile.second else q
        slope, kept_scale = uniform("constant_slope", env, PROGRAM), uniform("kept_scale", env, PROGRAM)
        dq, dq2 = tl.zeros(q.shape, tl.float32), tl.zeros(q2.shape, tl.float32)
        for number in range(own.band.first, own.band.last):
            first = tl.multiple_of(tl.cast(number, tl.int32) * C.tile.block_kv, C.tile.block_kv)
            k = load_keys(k_source, first, cache, at, env, C.tile.channels, C.tile.width, True, PROGRAM, C)
            score = tl.dot(q, k.T, input_precision=C.tile.precision)
            if C.tile.second:
                k2 = load_keys(k2_source, first, cache, at, env, C.tile.second, C.tile.second_width, True, PROGRAM, C)
                score = tl.dot(q2, k2.T, score, input_precision=C.tile.precision)
            if C.tile.latent:
                v = k
            else:
                v = load_keys(
                    v_source, first, cache, at, env, C.tile.value_channels, C.tile.value_width, True, PROGRAM, C
                )
            dp = tl.dot(grad, v.T, input_precision=C.tile.precision)
            used, dscore = between_products(score, dp, terms, first, own, PART, PROGRAM, C)
            dscore = dscore.to(q.dtype)
            dq = tl.dot(dscore, k, dq, input_precision=C.tile.precision)
            dk = tl.dot(dscore.T, q, input_precision=C.tile.precision) * slope
            dv = tl.dot(used.to(q.dtype).T, grad, input_precision=C.tile.precision) * kept_scale
            _add_to_keys(dk_target, dk + dv if C.tile.latent else dk, first, C.tile.channels, own, PROGRAM, C)
            if not C.tile.latent:
                _add_to_keys(dv_target, dv, first, C.tile.value_channels, own, PROGRAM, C)
            if C.tile.second:
                dq2 = tl.dot(dscore, k2, dq2, input_precision=C.tile.precision)
                dk2 = tl.dot(dscore.T, q2, input_precision=C.tile.precision) * slope
                _add_to_keys(dk2_target, dk2, first, C.tile.second, own, PROGRAM, C)
        _write_rows(dq_target, at, dq * slope, own.valid, C.tile.channels, C)
        if C.tile.second:
            _write_rows(dq2_target, at, dq2 * slope, own.valid, C.tile.second, C)
