"""What the steps of all passes share: the fixed arguments that follow from a description and its operands."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import methodcaller

import torch

from attnfuse.ir import dropout, fp8
from attnfuse.ir.attention import ONE, Attention, Mask, split_scale
from attnfuse.ir.build import cast
from attnfuse.ir.call import Call, Summary
from attnfuse.ir.expr import KEY, QUERY, Expr, number
from attnfuse.ir.operands import Operands, scores
from attnfuse.ir.plan import Plan, leading, padded
from attnfuse.ir.view import View
from attnfuse.kernels import program
from attnfuse.kernels.arguments import Extent, Layout, Strides
from attnfuse.kernels.checks import LANES
from attnfuse.kernels.static import LayoutStatic, MaskStatic, Static, TileStatic
from attnfuse.kernels.steps import Steps

Parts = Mapping[str, Expr | None]
SMALL = Plan(64, 64)  # the most that a kernel takes that seldom runs


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def extent(shape: Sequence[int], row_axes: Sequence[int]) -> Extent:
    """For `shape` = (*batch, queries, keys)."""
    *batch, queries, keys = shape
    rows = queries * math.prod([batch[axis] for axis in row_axes])
    return Extent(tuple(batch), queries, keys, rows, queries * math.prod(batch))


def by_operand(names: Sequence[str], strides: Iterable[tuple], **others: tuple) -> Strides:
    """The last `names`, those of a second product, may have no `strides`."""
    return Strides(**dict(zip(names, strides, strict=False)), **others)


def products(attention: Attention, q: View, k: View, tensors: Sequence[View]) -> list[View]:
    """q and k, then those of a second product if there is one."""
    if attention.second:
        return [q, k, tensors[attention.second.q], tensors[attention.second.k]]
    rest = q.shape[-1] - (first := leading(q.shape[-1]))
    return [x.narrow(-1, *part) for part in ((0, first), (first, rest)) for x in (q, k)] if rest else [q, k]


class Attending:
    """The operands of a forward or backward pass, and what all of its launches are told of them."""

    def __init__(self, steps: Steps, call: Call, given: Operands, row_axes: tuple[int, ...] = ()) -> None:
        self.steps, self.call, self.attention, self.given, self.row_axes = steps, call, call.attention, given, row_axes
        self.q, self.k, *self.second = products(call.attention, given.q, given.k, given.captured)
        self.v, self.captured, self.dtype = given.v, tuple(given.captured), fp8.working(given.q.dtype)
        self.shape = scores(call, given.q, given.v, given.sizes)
        self.extent = extent(self.shape, row_axes)
        self.items = self.extent.plane // self.extent.rows
        self.numbers = program.numbers(self.captured, given.sizes, call.attention.leaves)
        varlen, cache = call.attention.varlen, call.attention.cache
        self.varlen, sequences = varlen is not None, number(varlen.sequences, given.sizes) if varlen else 0
        offsets = (varlen.query_offsets, varlen.key_offsets) if varlen else ()
        strides = [0 if at is None else self.captured[at].strides[0] for at in offsets]
        self.layout = Layout(sequences, *(given.k.shape[-3:-1] if cache else (0, 0)), *strides)
        # So many programs check the offsets, lengths and pages.
        self.checkers = cdiv(sequences, LANES.value)
        if cache:
            self.checkers = (sequences or self.shape[0]) if cache.source or cache.first or cache.stop else 0

    def tile_count(self, length: int, block: int) -> int:
        """The twin of `sequences.tile_count`."""
        return length // block + self.layout.sequences + 2 if self.varlen else cdiv(length, block)

    def constants(self, plan: Plan) -> tuple[Static, Parts]:
        """The static fields and the program's parts that forward and backward kernels have alike."""
        channels = self.q.shape[-1], self.second[0].shape[-1] if self.second else 0, self.v.shape[-1]
        tile = plan.block_q, plan.block_kv, self.shape[-1] % plan.block_kv != 0
        return _constants(self.attention, self.dtype, channels, self.row_axes, *tile, plan.fma)

    def program(self, parts: Parts, fetched: Expr | None = None) -> object:
        return program.write(parts, self.captured, self.shape, fetched)

    def small_tile(self, budget: int, most: Plan) -> int:
        """The side of the tiles of a kernel that seldom runs: at most `budget` bytes of an operand."""
        line = padded(max(self.given.q.shape[-1], self.v.shape[-1])) * self.dtype.itemsize
        return max(16, min(most.block_q, budget // line))

    def summary(self, wanted: Summary | None) -> tuple[View | None, tuple[int, ...]]:
        """It and its strides. It is made here unless the call has brought one for these tiles."""
        from attnfuse.kernels.prepare_summary import summarise

        if wanted is None:
            return None, (0,)
        if wanted not in (held := self.given.summaries):
            held[wanted] = summarise(self.steps, wanted, self.shape, self.captured, self.given.sizes)
        records = wanted.records(self.shape)
        return held[wanted], tuple([math.prod(records[dim + 1 :]) * (size > 1) for dim, size in enumerate(records)])


def mask_parts(mask: Mask) -> Parts:
    return {"lower": mask.lower, "upper": mask.upper, "keep": mask.keep, "clear": mask.clear}


@lru_cache(maxsize=1024)
def mask_static(mask: Mask, overhangs: bool, row_axes: tuple[int, ...], block_q: int, block_kv: int) -> Static:
    lower, upper, keep = (part is not None for part in (mask.lower, mask.upper, mask.keep))
    masked = MaskStatic(lower=lower, upper=upper, keep=keep, diagonal=mask.is_diagonal, overhangs=overhangs)
    return Static(TileStatic(block_q, block_kv), masked, LayoutStatic(sum(1 << axis for axis in row_axes)))


def _one_loop(attention: Attention, static: Static) -> bool:
    """One loop saves a second pipeline's start. But loads under its branch are not pipelined: tiles are too slow."""
    keep = attention.mask.keep
    if keep is None:
        return bool(static.mask.overhangs or static.mask.lower or static.mask.upper)
    return attention.plain is attention.shown and not any({QUERY, KEY} <= load.axes for load in keep.find("load"))


@lru_cache(maxsize=1024)
def _constants(
    attention: Attention,
    dtype: torch.dtype,
    widths: tuple[int, int, int],
    row_axes: tuple[int, ...],
    block_q: int,
    block_kv: int,
    overhangs: bool,
    fma: bool,
) -> tuple[Static, Parts]:
    """`widths` are the channels of the two products and of v."""
    channels, second, value_channels = widths
    static = mask_static(attention.mask, overhangs, row_axes, block_q, block_kv)
    if varlen := attention.varlen:
        static = static.having(
            varlen=True, overhangs=True, query_offsets=varlen.query_offsets, key_offsets=varlen.key_offsets or 0
        )
    if cache := attention.cache:
        first, stop = cache.first is not None, cache.stop is not None
        static = static.having(together=cache.together(block_kv), source=cache.source)
        static = static.having(
            cached=True, first=first, stop=stop, overhangs=bool(static.mask.overhangs) or first or stop
        )
    base2 = dtype != torch.float32
    (shown, shown_scale), (plain, plain_scale) = (
        split_scale(expr) if base2 else (expr, ONE) for expr in (attention.shown, attention.plain)
    )
    any_size = base2 and attention.repair != "redo"
    if any_size and plain_scale is not shown_scale:  # a row has one factor in all its tiles
        (shown, shown_scale), (plain, plain_scale) = (attention.shown, ONE), (attention.plain, ONE)
    static = static.having(
        channels=channels,
        value_channels=value_channels,
        width=padded(channels),
        value_width=padded(value_channels),
        second=second,
        second_width=padded(second),
        latent=attention.latent and channels == value_channels,
        precision="tf32x3" if dtype == torch.float32 and not fma else "ieee",  # both are as accurate as fp32
        halves=base2,
        bf16=dtype == torch.bfloat16,
        base2=base2,
        any_size=any_size,
        sink=attention.sink is not None,
        repair=attention.repair or "",
        zero_if_empty=attention.zero_if_empty,
        dropout=attention.dropout is not None,
        one_loop=_one_loop(attention, static),
    )
    parts = {"shown": shown, "plain": plain, "muted": attention.muted, **mask_parts(attention.mask)}
    factors = {"shown_scale": shown_scale, "plain_scale": plain_scale, "kept_scale": ONE}
    if attention.dropout:
        parts["threshold"], factors["kept_scale"] = (
            dropout.threshold(attention.dropout),
            dropout.scale(attention.dropout),
        )
    if descales := attention.descales:
        static = static.having(**{f"{name}_descale": x is not None for name, x in vars(descales).items()})
        parts |= {f"{name}_descale": x for name, x in vars(descales).items()}
        if dtype == torch.bfloat16 and not (second or descales.k or descales.v):
            static = static.having(bf16=False, narrowed=True)
        parts["k2_descale"] = fp8.from_channel(descales.k, channels) if second else None
    return static, parts | {name: cast(x, torch.float32) for name, x in factors.items()} | (
        cache.parts if cache else {}
    )


def unmasked(attention: Attention, static: Static, block_q: int, block_kv: int) -> Static:
    """For the passes that serve repaired rows, over all keys."""
    muted = attention.muted is not None
    static = static.having(lower=False, upper=False, keep=False, overhangs=True, one_loop=True)
    return static.having(block_q=block_q, block_kv=block_kv, base2=False, any_size=False, muted=muted)


def pieces(call: Call, v: View, widest: int) -> list[tuple[Call, Callable[[View], View]]]:
    """A call for each piece of v, and what cuts that piece from a tensor of v's channels. They share their weights."""
    if (channels := v.shape[-1]) <= widest:
        return [(call, lambda x: x)]

    def piece(first: int) -> Call:
        descales = call.attention.descales
        descales = descales and replace(descales, v=fp8.from_channel(descales.v, first))
        return replace(call, attention=replace(call.attention, latent=False, descales=descales))

    return [
        (piece(at), methodcaller("narrow", -1, at, min(widest, channels - at))) for at in range(0, channels, widest)
    ]
