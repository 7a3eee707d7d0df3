"""The operands of the Gluon kernels: in pieces, and as the copy engine takes them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnfuse.ir.plan import Plan, padded, pieces
from attnfuse.ir.view import View
from attnfuse.kernels.families import Declined
from attnfuse.kernels.launch import Addressed, Tiled, Tiling, addressed
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sm90.bias import Bias
from attnfuse.kernels.sm90.pipes import tile_layout
from attnfuse.kernels.sm90.sums import block_layout

_SHORTEST_RUN = 64  # rows. Starting more copies takes the producer as long as copying the rows itself does
_tile_layout = cache(tile_layout)


def cut(x: View, *second: View) -> list[View]:
    """An operand in pieces. One that has a `second` is in pieces already."""
    first, *rest = pieces(x.shape[-1])
    return [x, *second] if second or not rest else [x.narrow(-1, 0, first), x.narrow(-1, first, *rest)]


def two(given: Sequence[Any]) -> tuple:
    """As a kernel takes pieces."""
    return (*given, None, None)[:2]


def _described(x: View, tiling: Tiling | None) -> Tiled:
    """The plan was made for inputs that the copy engine can address. A result may still span too many items."""
    if tiling is None:
        raise Declined
    layout = tiling.layout or _tile_layout(tiling.block[-1], len(tiling.block), 8 * x.dtype.itemsize)
    return Tiled(x, Tiling(*tiling[:4], layout, tiling.kind if INTERPRETED else TensorDescriptor))


def tiled(views: Sequence[View], rows: int, varlen: bool, widths: Sequence[int] = ()) -> Addressed:
    sides = zip(views, widths or [padded(x.shape[-1]) for x in views], strict=True)
    found = [_described(x, Tiling.of(x, (rows, width), varlen)) for x, width in sides]
    return Addressed(tuple(found), tuple([x.tiling.steps for x in found]), True)


def of_keys(one: ForwardPass, views: Sequence[View], width: int = 0) -> tuple[Addressed, Addressed]:
    """The pieces of k or of v, for the copy engine and for the warps (`cache.py`). The first two may have a `width`."""
    widths = [width if width and at < 2 else padded(x.shape[-1]) for at, x in enumerate(views)]
    rows, none = one.plan.block_kv, Addressed((), ((),) * len(views), False)
    if not one.attention.cache:
        return tiled(views, rows, one.varlen, widths), none
    run = one.attention.cache.together(rows)
    by_runs = tiled(views, run, False, [min(x, 64) for x in widths]) if run >= _SHORTEST_RUN else none
    return by_runs, addressed(views, (rows,) * len(views), False, False)


def of_bias(bias: Bias | None, plan: Plan) -> tuple[Tiled | None, tuple]:
    """The kernel's argument, and its strides."""
    if bias is None:
        return None, ()
    found = _described(bias.view, Tiling.of(bias.view, (plan.block_q, plan.block_kv), False, whole_rows=False))
    return found, found.tiling.steps


def of_sums(total: View, dq: Sequence[View]) -> list[Tiled]:
    """For the first block of dq and, if that is narrower, the last."""
    widths = dict.fromkeys(min(padded(x.shape[-1]), 64) for x in dq)
    return [_described(total, Tiling([total.numel() // 64, 64], [64, 1], [x, 64], (), block_layout())) for x in widths]
