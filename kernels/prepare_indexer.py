"""The step that makes a chunk of an indexer's scores."""

import math
from collections.abc import Sequence

import torch

from attnfuse.ir.attention import Mask
from attnfuse.ir.indexer import Indexer, tile
from attnfuse.ir.plan import padded
from attnfuse.kernels import common, program
from attnfuse.kernels.arguments import Strides
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch, stride_unit
from attnfuse.kernels.portable.indexer import Chunk, attnfuse_indexer
from attnfuse.kernels.steps import Steps


def scores(indexer: Indexer, steps: Steps, given: Sequence[int]) -> None:
    """`given` are the chunk's first row and its count of rows, and then the sizes."""
    (q, k, *captured), (first, rows, *sizes) = steps.arguments, given
    (*batch, heads, queries, channels), keys = q.shape, k.shape[-2]
    width = padded(channels)
    block_q, wide, block_kv = tile(queries, heads, width * q.dtype.itemsize, indexer.deterministic)
    static = common.mask_static(Mask(), True, (len(batch),), block_q * wide, block_kv)
    precision = "tf32x3" if q.dtype == torch.float32 else "ieee"
    static = static.having(channels=channels, width=width, precision=precision, unit=stride_unit(q, k))
    parts = {"term": indexer.term, "total": indexer.total, "needed": indexer.needed}
    out, shape = steps.buffer((*batch, 1, rows, keys), indexer.total.dtype), (*batch, 1, queries, keys)
    strides = Strides(q=q.broadcast_strides, k=k.broadcast_strides)
    fixed = program.numbers(captured, sizes), strides, common.extent(shape, ()), Chunk(first, rows, heads), wide
    programs = math.prod(batch) * cdiv(rows, block_q) * cdiv(keys, block_kv)
    code = program.write(parts, captured, shape)
    steps.launch(Launch(attnfuse_indexer, programs, (q, k, out, tuple(captured)), (*fixed, code, static), 4, 3))
    steps.results.append(out)
