"""Turns a description, a plan and example tensors into a function that launches the kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse.ir.attention import Attention, Mask, split_scale
from attnfuse.ir.evaluate import empty_result
from attnfuse.ir.expr import KEY, QUERY
from attnfuse.ir.plan import Plan, padded, summary_shape
from attnfuse.kernels import program
from attnfuse.kernels.forward import attnfuse_flash, attnfuse_merge, attnfuse_split_kv
from attnfuse.kernels.launch import Launch, Tiling, broadcast_strides
from attnfuse.kernels.repair import SPAN, attnfuse_repair
from attnfuse.kernels.summary import attnfuse_summary
from attnfuse.kernels.tiles import Static

Forward = Callable[[Tensor, Tensor, Tensor, Tensor | None, Sequence[Tensor]], Tensor]
_REPAIR_PROGRAMS = 512  # enough to fill a GPU, and few enough to cost nothing when no row is marked


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _numbers(tensors: Sequence[Tensor], sizes: Sequence[int]) -> tuple[int, ...]:
    return (*(stride for tensor in tensors for stride in broadcast_strides(tensor)), *sizes)


def _frame(mask: Mask, shape: Sequence[int], packed: Sequence[int], plan: Plan) -> tuple[Static, tuple, int, int]:
    """For `shape` = (*batch, queries, keys): the static fields, the kernels' `extent`, the items and their rows."""
    *batch, queries, keys = shape
    items = math.prod(size for axis, size in enumerate(batch) if axis not in packed)
    rows = queries * math.prod(batch[axis] for axis in packed)
    static = Static(
        plan.block_q,
        plan.block_kv,
        packed=sum(1 << axis for axis in packed),
        lower=mask.lower is not None,
        upper=mask.upper is not None,
        keep=mask.keep is not None,
        ragged=keys % plan.block_kv != 0,
    )
    return static, (tuple(batch), queries, keys, rows), items, rows


def _mask_parts(mask: Mask) -> dict:
    return {"lower": mask.lower, "upper": mask.upper, "keep": mask.keep, "clear": mask.clear}


def summary(
    mask: Mask,
    shape: Sequence[int],
    packed: Sequence[int],
    plan: Plan,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    device: torch.device,
) -> Callable[[Sequence[Tensor]], Tensor]:
    """A function of the captured tensors that gives the mask's summary."""
    assert mask.keep is not None and mask.clear is not None
    static, extent, items, rows = _frame(mask, shape, packed, plan)
    per_row = not (mask.keep.axes | mask.clear.axes).isdisjoint((QUERY, *packed))
    tiles = min(32, max(2, 1024 // plan.block_kv)) if per_row else 32
    code = program.write(_mask_parts(mask), [tensor.ndim for tensor in tensors])
    fixed = _numbers(tensors, sizes), extent, code, tiles, 8 * per_row, static
    launch = Launch(attnfuse_summary, items * _cdiv(rows, plan.block_q), fixed, 8, 1)
    size = math.prod(summary_shape(mask, shape, packed, plan))

    def run(tensors: Sequence[Tensor]) -> Tensor:
        out = torch.empty(size, dtype=torch.int32, device=device)
        if 0 not in shape:
            launch(out, tuple(tensors))
        return out

    return run


def _one_loop(attention: Attention, static: Static) -> bool:
    """One loop saves a second pipeline's start. But loads under its branch are not pipelined: tiles are too slow."""
    keep = attention.mask.keep
    if keep is None:
        return bool(static.ragged or static.lower or static.upper)
    return attention.plain is attention.shown and not any({QUERY, KEY} <= load.axes for load in keep.find("load"))


def forward(
    kernel: str,
    attention: Attention,
    packed: Sequence[int],
    plan: Plan,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Sequence[Tensor]],
    sizes: Sequence[int],
) -> Forward:
    """A function of (q, k, v, summary, captured tensors), for operands laid out and aligned as these are."""
    q, k, v, _, tensors = operands
    example = empty_result(attention, q, v)
    out_shape, out_strides, dtype, device = example.shape, example.stride(), q.dtype, q.device
    shape = (*out_shape[:-1], k.shape[-2])
    static, extent, items, rows = _frame(attention.mask, shape, packed, plan)
    base2 = dtype != torch.float32
    (shown, shown_scale), (plain, plain_scale) = (
        split_scale(expr) if base2 else (expr, 1.0) for expr in (attention.shown, attention.plain)
    )
    repaired = attention.dead in ("mean", "redo")
    parts = {"shown": shown, "plain": plain, "logits": attention.logits if attention.dead == "redo" else None}
    parts |= _mask_parts(attention.mask) | {"sink": attention.sink}
    code = program.write(parts, [tensor.ndim for tensor in tensors])
    width, value_width = padded(q.shape[-1]), padded(v.shape[-1])
    static = replace(
        static,
        channels=q.shape[-1],
        value_channels=v.shape[-1],
        width=width,
        value_width=value_width,
        precision="tf32x3" if dtype == torch.float32 else "ieee",  # as accurate as fp32, on the tensor cores
        base2=base2,
        shown_scale=shown_scale,
        plain_scale=plain_scale,
        sink=attention.sink is not None,
        dead=attention.dead,
        zero_if_empty=attention.zero_if_empty,
        split=plan.splits > 1,
        one_loop=_one_loop(attention, static),
    )

    numbers, strides = _numbers(tensors, sizes), tuple(map(broadcast_strides, (q, k, v, example)))
    blocks = (plan.block_q, width), (plan.block_kv, width), (plan.block_kv, value_width), (plan.block_q, value_width)
    tilings = [t for t in map(Tiling.of, (q, k, v, example), blocks) if t] if plan.tma and not packed else []
    tma = len(tilings) == len(blocks) and plan.splits == 1
    records = summary_shape(attention.mask, shape, packed, plan) if static.keep else [1]
    listed = tuple(math.prod(records[dim + 1 :]) * (size > 1) for dim, size in enumerate(records))
    steps = (*([t.steps for t in tilings] if tma else strides), listed)
    function, schedule = (
        (attnfuse_flash, (items, min(plan.section, items)))
        if kernel == "flash"
        else (attnfuse_split_kv, (plan.splits,))
    )
    programs = items * _cdiv(rows, plan.block_q) * plan.splits
    fixed = numbers, steps, extent, *schedule, code, replace(static, tma=tma)
    main = Launch(function, programs, fixed, plan.warps, plan.stages)
    merge = Launch(attnfuse_merge, items * rows, (numbers, strides[3], extent, plan.splits, code, static), 4, 1)
    partial_size = items * rows * plan.splits * (value_width + 4)

    side = max(16, min(64, 16384 // (max(width, value_width) * q.element_size())))
    span = min(SPAN.value, _cdiv(_cdiv(rows * items, _REPAIR_PROGRAMS), side) * side)
    exact = replace(static, block_q=min(side, plan.block_q), block_kv=side, base2=False, ragged=True)
    exact = replace(exact, lower=False, upper=False, keep=False)
    repair = Launch(attnfuse_repair, items * _cdiv(rows, span), (numbers, strides, extent, span, code, exact), 4, 2)

    def run(q: Tensor, k: Tensor, v: Tensor, listed: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        out = torch.empty_strided(out_shape, out_strides, dtype=dtype, device=device)
        unfit = torch.empty(items * rows, dtype=torch.int8, device=device) if repaired else None
        partial = torch.empty(partial_size, dtype=torch.float32, device=device) if static.split else None
        extra, captured = (listed, unfit, partial), tuple(tensors)
        main(*(map(Tiling.over, tilings, (q, k, v, out)) if tma else (q, k, v, out)), extra, captured)
        if static.split:
            merge(out, extra, captured)
        if repaired:
            repair(q, k, v, out, unfit, captured)
        return out

    return run
