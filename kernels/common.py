"""What the launchers of all passes share: the fixed arguments that follow from a description and its operands."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton
from torch import Tensor

from attnfuse.ir import dropout
from attnfuse.ir.attention import Attention, Mask, split_scale
from attnfuse.ir.expr import KEY, QUERY, Expr, number
from attnfuse.ir.plan import Plan, leading, padded, summary_shape
from attnfuse.kernels.arguments import Extent, Layout, Strides
from attnfuse.kernels.checks import LANES
from attnfuse.kernels.launch import broadcast_strides
from attnfuse.kernels.static import LayoutStatic, MaskStatic, Static, TileStatic

Parts = dict[str, Expr | None]
SMALL = Plan(64, 64)  # the most that a kernel takes that seldom runs


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Declined(Exception):
    """A Gluon kernel cannot copy the tiles of these operands, or is at fault. The portable kernels can serve."""


@cache
def warn_of_gluon(fault: str) -> None:
    """Once for each fault."""
    told = f"attnfuse: under Triton {triton.__version__} a Gluon kernel {fault}; a portable one runs, which is slower"
    warnings.warn(told, stacklevel=2)


@contextmanager
def declining() -> Iterator[None]:
    """Turns what keeps a Gluon kernel from compiling into a warning and `Declined`."""
    try:
        yield
    except (Declined, Warning, torch.AcceleratorError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "[CUDA]" in str(error):  # the driver's
            raise
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps it once for each call on the way
            cause = cause.__cause__
        text = " ".join(str(getattr(cause, "error_message", None) or cause).split())
        warn_of_gluon(f"did not compile ({type(cause).__name__}: {text[:400]})")
        raise Declined from error


def hopper(plan: Plan) -> Any:
    """The module that launches a Gluon plan. It is imported only for one, as other Tritons have other Gluons."""
    with declining():
        return import_module("attnfuse.kernels.sm90.prepare") if plan.gluon else None


def numbers(tensors: Sequence[Tensor], sizes: Sequence[int]) -> tuple[int, ...]:
    return (*(stride for tensor in tensors for stride in broadcast_strides(tensor)), *sizes)


def extent(shape: Sequence[int], row_axes: Sequence[int]) -> tuple[Extent, int, int]:
    """For `shape` = (*batch, queries, keys): the kernels' `extent`, the count of items, and the rows of each."""
    *batch, queries, keys = shape
    items = math.prod(size for axis, size in enumerate(batch) if axis not in row_axes)
    rows = queries * math.prod(batch[axis] for axis in row_axes)
    return Extent(tuple(batch), queries, keys, rows, items * rows), items, rows


def layout(attention: Attention, k: Tensor, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Layout:
    pages, slots = k.shape[-3:-1] if attention.cache else (0, 0)
    if (varlen := attention.ragged) is None:
        return Layout(0, pages, slots)
    steps = (0 if at is None else tensors[at].stride(0) for at in (varlen.query_offsets, varlen.key_offsets))
    return Layout(number(varlen.sequences, sizes), pages, slots, *steps)


def by_operand(names: Sequence[str], strides: Iterable[tuple], **others: tuple) -> Strides:
    """The last `names`, those of a second product, may have no `strides`."""
    return Strides(**dict(zip(names, strides, strict=False)), **others)


def tile_count(attention: Attention, length: int, block: int, sizes: Sequence[int]) -> int:
    """The twin of `sequences.tile_count`."""
    return length // block + number(attention.ragged.sequences, sizes) + 2 if attention.ragged else cdiv(length, block)


def checkers(attention: Attention, q: Tensor, sizes: Sequence[int]) -> int:
    """How many programs check the offsets, lengths and pages of a call."""
    varlen, cache = attention.ragged, attention.cache
    sequences = number(varlen.sequences, sizes) if varlen else len(q)
    if cache:
        return sequences if cache.source or cache.first or cache.stop else 0
    return cdiv(sequences, LANES.value) if varlen else 0


def products(attention: Attention, q: Tensor, k: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """q and k, then those of a second product if there is one."""
    if attention.second:
        return [q, k, tensors[attention.second.q], tensors[attention.second.k]]
    first = leading(q.shape[-1])
    return [q, k] if first == q.shape[-1] else [q[..., :first], k[..., :first], q[..., first:], k[..., first:]]


def mask_parts(mask: Mask) -> Parts:
    return {"lower": mask.lower, "upper": mask.upper, "keep": mask.keep, "clear": mask.clear}


def mask_static(mask: Mask, shape: Sequence[int], row_axes: Sequence[int], plan: Plan) -> Static:
    masked = MaskStatic(
        lower=mask.lower is not None,
        upper=mask.upper is not None,
        keep=mask.keep is not None,
        overhangs=shape[-1] % plan.block_kv != 0,
    )
    return Static(TileStatic(plan.block_q, plan.block_kv), masked, LayoutStatic(sum(1 << axis for axis in row_axes)))


def summary_strides(
    mask: Mask, shape: Sequence[int], row_axes: Sequence[int], plan: Plan, by_keys: bool = False
) -> tuple:
    records = summary_shape(mask, shape, row_axes, plan, by_keys) if mask.needs_summary(by_keys) else [1]
    return tuple(math.prod(records[dim + 1 :]) * (size > 1) for dim, size in enumerate(records))


def _one_loop(attention: Attention, static: Static) -> bool:
    """One loop saves a second pipeline's start. But loads under its branch are not pipelined: tiles are too slow."""
    keep = attention.mask.keep
    if keep is None:
        return bool(static.mask.overhangs or static.mask.lower or static.mask.upper)
    return attention.plain is attention.shown and not any({QUERY, KEY} <= load.axes for load in keep.find("load"))


def describe(
    attention: Attention, factors: Sequence[Tensor], v: Tensor, keys: int, row_axes: Sequence[int], plan: Plan
) -> tuple[Static, Parts]:
    """The static fields and the program's parts that forward and backward kernels have alike."""
    q, second = factors[0], factors[2].shape[-1] if factors[2:] else 0
    static = mask_static(attention.mask, (*q.shape[:-1], keys), row_axes, plan)
    if varlen := attention.ragged:
        static = static.having(
            varlen=True, overhangs=True, query_offsets=varlen.query_offsets, key_offsets=varlen.key_offsets or 0
        )
    if cache := attention.cache:
        first, stop = cache.first is not None, cache.stop is not None
        static = static.having(together=cache.keeps_together(plan.block_kv), source=cache.source)
        static = static.having(
            cached=True, first=first, stop=stop, overhangs=bool(static.mask.overhangs) or first or stop
        )
    base2 = q.dtype != torch.float32
    (shown, shown_scale), (plain, plain_scale) = (
        split_scale(expr) if base2 else (expr, 1.0) for expr in (attention.shown, attention.plain)
    )
    any_size = base2 and attention.repair != "redo"
    if any_size and plain_scale != shown_scale:  # a row has one factor in all its tiles
        (shown, shown_scale), (plain, plain_scale) = (attention.shown, 1.0), (attention.plain, 1.0)
    static = static.having(
        channels=q.shape[-1],
        value_channels=v.shape[-1],
        width=padded(q.shape[-1]),
        value_width=padded(v.shape[-1]),
        second=second,
        second_width=padded(second),
        latent=attention.latent and q.shape[-1] == v.shape[-1],
        precision="tf32x3" if q.dtype == torch.float32 and not plan.fma else "ieee",  # both are as accurate as fp32
        base2=base2,
        shown_scale=shown_scale,
        plain_scale=plain_scale,
        any_size=any_size,
        sink=attention.sink is not None,
        repair=attention.repair or "",
        zero_if_empty=attention.zero_if_empty,
        dropout=dropout.threshold(attention.dropout),
        dropout_scale=1 / (1 - attention.dropout),
        one_loop=_one_loop(attention, static),
    )
    parts: Parts = {"shown": shown, "plain": plain, "muted": attention.muted, **mask_parts(attention.mask)}
    return static, parts | (cache.parts if cache else {})


def small_tile(q: Tensor, v: Tensor, budget: int, most: Plan) -> int:
    """The side of the tiles of a kernel that seldom runs: at most `budget` bytes of an operand."""
    return max(16, min(most.block_q, budget // (padded(max(q.shape[-1], v.shape[-1])) * q.element_size())))


def unmasked(attention: Attention, static: Static, block_q: int, block_kv: int) -> Static:
    """For the passes that serve repaired rows, over all keys."""
    muted = attention.muted is not None
    static = static.having(lower=False, upper=False, keep=False, overhangs=True, one_loop=True)
    return static.having(block_q=block_q, block_kv=block_kv, base2=False, any_size=False, muted=muted)
