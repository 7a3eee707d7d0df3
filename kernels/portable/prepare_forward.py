"""Turns a description, a plan and example tensors into a function that launches the forward kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import empty_result
from attnfuse.ir.plan import Plan, padded
from attnfuse.kernels import common, program
from attnfuse.kernels.arguments import Scratch
from attnfuse.kernels.checks import attnfuse_check
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch, Operands, broadcast_strides, stride_unit
from attnfuse.kernels.portable.forward import attnfuse_flash, attnfuse_merge, attnfuse_split_kv
from attnfuse.kernels.portable.repair import SPAN, attnfuse_repair

_REPAIR_PROGRAMS = 512  # enough to fill a GPU, and few enough to cost nothing when no row is marked
_MERGED = 2048  # numbers that a program of the merge reads
_OPERANDS = "q", "k", "v", "out", "q2", "k2"


def forward(
    kernel: str,
    attention: Attention,
    row_axes: Sequence[int],
    plan: Plan,
    operands: tuple[Tensor, Tensor, Tensor, Sequence[Tensor]],
    sizes: Sequence[int],
    small: Plan,
) -> Callable[..., Tensor]:
    """A function of (q, k, v, summary, captured tensors, marks to fill), for operands laid out as these are.

    `small` is the most that the repair may take.
    """
    hopper = common.hopper(plan)
    q, k, v, tensors = operands
    example = empty_result(attention, q, v)
    out_shape, out_strides, dtype, device = example.shape, example.stride(), q.dtype, q.device
    shape = (*q.shape[:-1], attention.keys(v.shape, sizes))
    extent, items, rows = common.extent(shape, row_axes)
    factors = q, k, *second = common.products(attention, q, k, tensors)
    static, parts = common.describe(attention, factors, v, shape[-1], row_axes, plan)
    split, repaired = plan.splits > 1, attention.repair is not None
    static = static.having(split=split, unit=stride_unit(q, k, v, example, *second))
    layout = common.layout(attention, k, tensors, sizes)
    parts |= {"logits": attention.logits if attention.repair == "redo" else None, "sink": attention.sink}
    code = program.write(parts, [x.shape for x in tensors], shape[-1])
    numbers = common.numbers(tensors, sizes)
    strides = common.by_operand(_OPERANDS, map(broadcast_strides, (q, k, v, example, *second)))

    persistent, examples = plan.gluon and kernel == "flash", (q, k, v, example, *second)
    height, varlen = 64 if persistent else plan.block_q, attention.ragged is not None
    blocks = height, plan.block_kv, plan.block_kv, height, height, plan.block_kv
    tma = plan.tma and not row_axes and not split and not attention.cache
    addressed = hopper.operands(examples, blocks, varlen) if persistent else Operands(examples, blocks, tma, varlen)
    records = common.summary_strides(attention.mask, shape, row_axes, plan)
    steps = common.by_operand(_OPERANDS, addressed.strides, summary=records)
    shared = min(plan.section, items) if kernel == "flash" else plan.splits
    fixed: tuple = numbers, steps, extent, layout, items, shared, code
    programs = items * common.tile_count(attention, rows, plan.block_q, sizes) * plan.splits
    checkers = common.checkers(attention, q, sizes)
    inside = 0 if split or plan.checks_apart else checkers
    counter: Callable[[], Tensor | None] = lambda: None  # noqa: E731
    if persistent:
        main, counter = hopper.flash(programs, fixed, static, plan, device)
    elif plan.gluon:
        main = hopper.latent(programs, fixed, static, examples)
    else:
        function = attnfuse_flash if kernel == "flash" else attnfuse_split_kv
        fixed = *fixed, static.having(tma=addressed.tma, checks=inside > 0)
        main = Launch(function, programs + inside, fixed, plan.warps, plan.stages).asserting(inside > 0)
    check = None
    if checkers and plan.checks_apart:
        check = Launch(attnfuse_check, checkers, (numbers, extent, layout, code, static), 4, 1).asserting()
        counter = lambda: torch.empty(1, dtype=torch.int32, device=device) if persistent else None  # noqa: E731
    all_splits, width = 1 << (plan.splits - 1).bit_length(), padded(v.shape[-1])
    channels = min(width, _MERGED // all_splits)
    joined = _MERGED // (all_splits * channels)
    merging = static.having(checks=checkers > 0)
    fixed = numbers, strides.out, extent, layout, plan.splits, code, joined, all_splits, channels, merging
    merges = items * cdiv(rows, joined) * (width // channels)
    merge = Launch(attnfuse_merge, merges + checkers, fixed, 4, 1).asserting(checkers > 0)
    partial_size = items * rows * plan.splits * (width + 4)

    side = common.small_tile(q, v, 16384, small)
    span = min(SPAN.value, cdiv(cdiv(rows * items, _REPAIR_PROGRAMS), side) * side)
    exact = common.unmasked(attention, static, min(side, plan.block_q), side)
    exact = exact.having(precision="ieee") if small.fma else exact
    repair = Launch(
        attnfuse_repair, items * cdiv(rows, span), (numbers, strides, extent, layout, span, code, exact), 4, 2
    )

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        listed: Tensor | None,
        tensors: Sequence[Tensor],
        marks: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        out = torch.empty_strided(out_shape, out_strides, dtype=dtype, device=device)
        unfit = torch.empty(items * rows, dtype=torch.int8, device=device) if repaired else None
        partial = torch.empty(partial_size, dtype=torch.float32, device=device) if split else None
        lse, stats = marks or (None, None)
        scratch, captured = Scratch(listed, unfit, partial, stats, lse, counter()), tuple(tensors)
        q, k, *second = common.products(attention, q, k, tensors)
        if check:
            check(scratch.counter, captured)
        main(*addressed(q, k, v, out, *second), scratch, captured)
        if split:
            merge(out, scratch, captured)
        if repaired:
            repair(q, k, v, out, *(second or (None, None)), scratch, captured)
        return out

    return run
