"""Gives rows with no visible key, and those of large logits, what the source gives them.

The forward kernels skip hidden keys, and mark the rows where that is not enough. Under a finite fill such a row is
the mean of v, which needs no scores. Otherwise it is computed again over all keys, with the source's own rounding.
"""

import triton
import triton.language as tl

from attnfuse.kernels.arguments import Env, Extent, Layout, Scratch, Strides
from attnfuse.kernels.fp8 import as_factor, dequantised
from attnfuse.kernels.memory import CacheExtent, Source, load_keys, load_rows, source_of, store_rows
from attnfuse.kernels.portable.forward import ForwardWork, visit
from attnfuse.kernels.softmax import RowStats, begin, finish
from attnfuse.kernels.tiles import locate

SPAN = tl.constexpr(1024)  # the most rows that one program looks after


@triton.jit
def mean_value(
    v_source: Source, cache: CacheExtent, at: tl.tuple, env: Env, PROGRAM: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    keys = env.keys
    total = tl.zeros([C.tile.block_kv, C.tile.value_width], tl.float32)
    for tile in tl.range(0, tl.cdiv(keys, C.tile.block_kv), num_stages=4):
        v = load_keys(
            v_source,
            tile * C.tile.block_kv,
            cache,
            at,
            env,
            C.tile.value_channels,
            C.tile.value_width,
            True,
            PROGRAM,
            C,
        )
        v = dequantised(v, "v_descale", C.tile.value_channels, tile * C.tile.block_kv, at, env, PROGRAM, C)
        total += v.to(tl.float32)
    mean = tl.sum(total, 0)[None, :] / keys
    return mean * PROGRAM("out_descale", 0, at, 0, env, False) if C.layout.out_descale else mean


@triton.jit
def keep_stats(scratch: Scratch, row_id: tl.tensor, wanted: tl.tensor, stats: RowStats, plane: tl.tensor) -> None:
    if scratch.stats is not None:
        Stats = scratch.stats
        tl.store(scratch.lse + row_id, stats.row_max + tl.log(stats.row_sum), wanted)
        tl.store(Stats + tl.cast(plane, tl.int64) + row_id, tl.log2(stats.row_sum), wanted & (stats.row_sum != 0))
        tl.store(Stats + 2 * tl.cast(plane, tl.int64) + row_id, stats.row_max, wanted)
        tl.store(Stats + 3 * tl.cast(plane, tl.int64) + row_id, stats.sink_weight, wanted)


@triton.jit(do_not_specialize=["span"])
def attnfuse_repair(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Out: tl.tensor,
    Q2: tl.tensor,
    K2: tl.tensor,
    scratch: Scratch,
    tensors: tl.tuple,
    numbers: tl.tuple,
    strides: Strides,
    extent: Extent,
    layout: Layout,
    span: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    shape, queries, keys, rows, plane = extent.shape, extent.queries, extent.keys, extent.rows, extent.plane
    item = tl.program_id(0) // tl.cdiv(rows, span)
    start = tl.program_id(0) % tl.cdiv(rows, span) * span
    stop = tl.minimum(start + span, rows)
    Unfit = scratch.unfit + item.to(tl.int64) * rows
    mine = start + tl.arange(0, SPAN)
    if tl.max(tl.load(Unfit + mine, mine < stop, 0)) != 0:
        corner = locate(item, tl.zeros([1, 1], tl.int32), shape, queries, C)
        k_source = source_of(K, corner, strides.k, 0, C)
        v_source = source_of(V, corner, strides.v, 0, C)
        env = Env(tensors, numbers, keys, queries)
        channel = tl.arange(0, C.tile.value_width)[None, :]
        cache = CacheExtent(keys, layout.pages, layout.slots, 0, keys)
        if C.mask.repair == "mean":
            mean = mean_value(v_source, cache, corner, env, PROGRAM, C)
        for first in range(start, stop, C.tile.block_q):
            row = first + tl.arange(0, C.tile.block_q)[:, None]
            unfit = tl.load(Unfit + row, row < stop, 0)
            at = locate(item, tl.minimum(row, rows - 1), shape, queries, C)
            row_id = item.to(tl.int64) * rows + row
            target = source_of(Out, at, strides.out, 0, C)
            if C.mask.repair == "mean":
                store_rows(target, at, channel, mean, unfit != 0, C)
                keep_stats(
                    scratch, row_id, unfit != 0, RowStats(0.0, tl.zeros(row.shape, tl.float32) + keys, 0.0), plane
                )
            elif tl.max(unfit) != 0:
                q = load_rows(source_of(Q, at, strides.q, 0, C), at, C.tile.channels, C.tile.width, C)
                if C.tile.second:
                    q2 = load_rows(source_of(Q2, at, strides.q2, 0, C), at, C.tile.second, C.tile.second_width, C)
                    k2_source = source_of(K2, corner, strides.k2, 0, C)
                else:
                    q2, k2_source = q, k_source
                factor, unit = as_factor(q, C)
                work = ForwardWork(
                    factor, as_factor(q2, C)[0], unit, k_source, k2_source, v_source, cache, at, row_id, 0, env
                )
                state = begin(C)
                for tile in range(0, tl.cdiv(keys, C.tile.block_kv)):
                    state = visit(state, tile, True, work, "logits", PROGRAM, C)
                out, _unfit, stats = finish(state, at, env, PROGRAM, C)
                store_rows(target, at, channel, out, unfit != 0, C)
                keep_stats(scratch, row_id, unfit != 0, stats, plane)
