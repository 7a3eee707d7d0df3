"""Where the Gluon kernels find the tiles of a bias (`ir/bias.py`), and the kernel that writes one out."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnfuse.ir import bias
from attnfuse.ir.expr import Expr
from attnfuse.ir.layout import copy_engine_steps
from attnfuse.ir.plan import LINE
from attnfuse.ir.view import View
from attnfuse.kernels.arguments import Env, Extent
from attnfuse.kernels.common import Attending, cdiv
from attnfuse.kernels.launch import Launch
from attnfuse.kernels.static import Static
from attnfuse.kernels.tiles import item_offset, locate

STRIP = tl.constexpr(bias.STRIP)
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


class Bias(NamedTuple):
    load: Expr
    view: View  # [*batch, rows, columns]
    strip: bool


@triton.jit
def bias_corner(
    at: tl.tuple, strides: tl.tuple, row: tl.tensor, key: tl.tensor, queries: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Of the tile that starts at this row and key."""
    if C.layout.strip:
        row, key = row % STRIP, key + ((queries - 1) // STRIP - row // STRIP) * STRIP
    return item_offset(at, strides, C).to(tl.int32), row, key


@triton.jit
def attnfuse_write_bias(
    Written: tl.tensor,
    tensors: tl.tuple,
    numbers: tl.tuple,
    extent: Extent,
    rows: tl.tensor,
    columns: tl.tensor,
    PROGRAM: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`extent` has the batch axes of `Written`, whose `columns` are whole lines."""
    shape, queries, keys = extent.shape, extent.queries, extent.keys
    rest, column = tl.program_id(0) // tl.cdiv(columns, _COLUMNS), tl.program_id(0) % tl.cdiv(columns, _COLUMNS)
    item, row = rest // tl.cdiv(rows, _ROWS), rest % tl.cdiv(rows, _ROWS)
    row, column = row * _ROWS + tl.arange(0, _ROWS)[:, None], column * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    query, key = row, column
    if C.layout.strip:  # where the diagonal enters the scores
        distance = column - row - (queries - 1) // STRIP * STRIP
        query, key = tl.maximum(-distance, 0), tl.maximum(distance, 0)
    at, env = locate(item, tl.minimum(query, queries - 1), shape, queries, C), Env(tensors, numbers, keys, queries)
    values = PROGRAM("written", 0, at, tl.minimum(key, keys - 1), env, False).to(Written.dtype.element_ty)
    tl.store(Written + (item.to(tl.int64) * rows + row) * columns + column, values, (row < rows) & (column < columns))


def prepare(one: Attending, static: Static) -> Bias | None:
    """Adds any step that writes it out. None if the program must load it, as where the tensor is only expanded."""
    if (load := bias.bias_of(one.attention, one.shape)) is None:
        return None
    if view := bias.in_place(load, one.captured[load.value], one.shape):
        if 0 in view.strides[-2:]:
            return None
        if copy_engine_steps(view, whole_rows=False):
            return Bias(load, view, False)
    *batch, rows, keys = bias.written_shape(load, one.shape)
    batch = [size if step else 1 for size, step in zip(batch, view.strides, strict=False)] if view else batch
    columns, strip = cdiv(keys, LINE) * LINE, bool(rows != one.shape[-2])
    written = one.steps.buffer((*batch, rows, columns), load.dtype)
    programs = math.prod(batch) * cdiv(rows, _ROWS.value) * cdiv(columns, _COLUMNS.value)
    fixed = one.numbers, one.extent._replace(shape=tuple(batch)), rows, columns, one.program({"written": load})
    one.steps.launch(
        Launch(attnfuse_write_bias, programs, (written, one.captured), (*fixed, static.having(strip=strip)))
    )
    return Bias(load, written, strip)
