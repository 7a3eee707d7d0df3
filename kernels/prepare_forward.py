"""The steps of a forward pass: a family's kernel, and the portable ones that come before and after it."""

import math
from dataclasses import replace

import torch

from attnfuse.ir import fp8, operands
from attnfuse.ir.call import Call
from attnfuse.ir.operands import Operands
from attnfuse.ir.plan import Plan, Plans, padded
from attnfuse.ir.view import View
from attnfuse.kernels import common
from attnfuse.kernels.arguments import Scratch
from attnfuse.kernels.checks import attnfuse_check
from attnfuse.kernels.common import SMALL, Attending, cdiv
from attnfuse.kernels.families import family
from attnfuse.kernels.launch import Launch, stride_unit
from attnfuse.kernels.portable.forward import attnfuse_merge
from attnfuse.kernels.portable.repair import SPAN, attnfuse_repair
from attnfuse.kernels.stats import write_largest
from attnfuse.kernels.steps import Steps

_REPAIR_PROGRAMS = 512  # enough to fill a GPU, and few enough to cost nothing when no row is marked
_MERGED = 2048  # numbers that a program of the merge reads
_OPERANDS = "q", "k", "v", "out", "q2", "k2"


class ForwardPass(Attending):
    """A family's `forward` takes one, and adds its launch. `marks` has the buffers that all passes of a call share."""

    def __init__(
        self, steps: Steps, call: Call, given: Operands, kernel: str, plan: Plan, out: View, marks: Scratch
    ) -> None:
        super().__init__(steps, call, given, call.group if kernel == "split_kv" else ())
        attention, plane = self.attention, self.extent.plane
        self.kernel, self.plan, self.out = kernel, plan, out
        self.operands = self.q, self.k, self.v, out, *self.second
        static, parts = self.constants(plan)
        wanted = call.summary("forward", plan, kernel)
        bits, unit = bool(wanted and wanted.bits), stride_unit(*self.operands)
        self.static = static.having(split=plan.splits > 1, unit=unit, bits=bits)
        self.static = self.static.having(k_e5m2=self.k.dtype == fp8.E5M2, v_e5m2=self.v.dtype == fp8.E5M2)
        redone = attention.logits if attention.repair == "redo" else None
        self.parts = {**parts, "logits": redone, "sink": attention.sink}
        self.code = self.program(self.parts)
        summary, self.records = self.summary(wanted)
        states = plane * plan.splits * (padded(self.v.shape[-1]) + 4)
        partial = steps.buffer([states], torch.float32) if plan.splits > 1 else None
        self.scratch = marks._replace(summary=summary, partial=partial)
        self.programs = self.items * self.tile_count(self.extent.rows, plan.block_q) * plan.splits
        self.checks_first = bool(self.checkers) and plan.checks_apart

    @property
    def blocks(self) -> tuple[int, ...]:
        """The rows of each operand's tile."""
        rows, keys = self.plan.block_q, self.plan.block_kv
        return rows, keys, keys, rows, rows, keys

    def fixed(self, strides: tuple) -> tuple:
        """The kernel's arguments after its tensors, but for its `Static`."""
        by_operand = common.by_operand(_OPERANDS, strides, summary=self.records)
        shared = min(self.plan.section, self.items) if self.kernel == "flash" else self.plan.splits
        return self.numbers, by_operand, self.extent, self.layout, self.items, shared, self.code

    def check(self, counter: View | None = None) -> None:
        """For a kernel that `checks_first`. It also clears a counter."""
        fixed = self.numbers, self.extent, self.layout, self.code, self.static
        self.steps.launch(Launch(attnfuse_check, self.checkers, (counter, self.captured), fixed, asserts=True))

    def merge(self) -> None:
        splits, width, checks = self.plan.splits, padded(self.v.shape[-1]), self.checkers > 0
        all_splits = 1 << (splits - 1).bit_length()
        channels = min(width, _MERGED // all_splits)
        joined = _MERGED // (all_splits * channels)
        fixed = self.numbers, self.out.broadcast_strides, self.extent, self.layout, splits, self.code
        constants = joined, all_splits, channels, self.static.having(checks=checks)
        programs = self.items * cdiv(self.extent.rows, joined) * (width // channels) + self.checkers
        tensors = self.out, self.scratch, self.captured
        self.steps.launch(Launch(attnfuse_merge, programs, tensors, (*fixed, *constants), asserts=checks))

    def repair(self, small: Plan) -> None:
        side = self.small_tile(16384, small)
        span = min(SPAN.value, cdiv(cdiv(self.extent.plane, _REPAIR_PROGRAMS), side) * side)
        static = common.unmasked(self.attention, self.static, min(side, self.plan.block_q), side)
        static = static.having(precision="ieee") if small.fma else static
        strides = common.by_operand(_OPERANDS, [x.broadcast_strides for x in self.operands])
        tensors = *(*self.operands, None, None)[:6], self.scratch, self.captured
        fixed = self.numbers, strides, self.extent, self.layout, span, self.code, static
        self.steps.launch(Launch(attnfuse_repair, self.items * cdiv(self.extent.rows, span), tensors, fixed, 4, 2))


def results(steps: Steps, call: Call, given: Operands, zeros: bool = False) -> tuple[View, tuple]:
    """Allocates a call's results. Gives the output as the kernels take it, and the rows' statistics and log-sum-exp."""
    shape, order = operands.result_form(call, given.q, given.v)
    steps.results.append(steps.buffer(shape, fp8.result_dtype(given.q.dtype, given.v.dtype), order, zeros))
    stats = lse = None
    if call.lse or call.gradients:
        lse = steps.buffer(operands.lse_shape(call, given.q), torch.float32)
        stats = steps.buffer([4 * lse.numel()], torch.float32)
        steps.results += [lse] * call.lse + [steps.buffer(lse.shape, torch.float32) for _ in range(call.largest)]
        steps.results += [stats] * call.gradients
    return operands.rows(call, steps.results[0], call.layout and given.k.shape[1]), (stats, lse)


def nothing(steps: Steps, call: Call, given: Operands) -> None:
    """For a call with no score to compute."""
    if lse := results(steps, call, given, zeros=True)[1][1]:
        for rows in (lse, *steps.results[2 : 2 + call.largest]):
            steps.work(torch.Tensor.fill_, rows, -math.inf)


def forward(steps: Steps, call: Call, given: Operands, kernel: str, plans: Plans, widest: int) -> None:
    """v is taken `widest` channels at a time."""
    out, (stats, lse) = results(steps, call, given)
    unfit = steps.buffer([math.prod(given.q.shape[:-1])], torch.int8) if call.attention.repair else None
    marks = Scratch(None, unfit, None, stats, lse, None)
    if given.v.dtype != given.q.dtype and not call.attention.descales:
        given = given._replace(v=steps.copy(given.v, given.q.dtype))
    for piece, cut in common.pieces(call, given.v, widest):
        one = ForwardPass(steps, piece, given._replace(v=cut(given.v)), kernel, plans["forward"], cut(out), marks)
        family(one.plan.family).forward(one)
        if one.plan.splits > 1:
            one.merge()
        if (whole := piece.attention.repairing) is not piece.attention:
            piece, plan = replace(piece, attention=whole), replace(one.plan, splits=1)
            one = ForwardPass(steps, piece, one.given, kernel, plan, one.out, marks)
        if call.attention.repair:
            one.repair(plans.get("rest", SMALL))
    if call.largest:
        steps.work(write_largest, steps.results[2], stats, lse)
