"""The steps of a backward over picked keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.operands import Operands
from attnfuse.ir.plan import Plan, Plans, padded
from attnfuse.ir.view import View, dense_strides
from attnfuse.kernels import common
from attnfuse.kernels.arguments import BackwardScratch
from attnfuse.kernels.common import SMALL, cdiv
from attnfuse.kernels.launch import Launch, stride_unit
from attnfuse.kernels.portable.picked import attnfuse_backward_picked, attnfuse_delta_picked
from attnfuse.kernels.portable.picked_passes import (
    LINE,
    Written,
    attnfuse_dkv_picked,
    attnfuse_dq_picked,
    attnfuse_scores_picked,
)
from attnfuse.kernels.prepare_backward import Differentiating, Saved, reads_as_it_lies, scattered
from attnfuse.kernels.steps import Steps

_WRITTEN = 1 << 28  # the most scores of a chunk of items
_DQ_SLICE, _KEY_SLICE = 256, 128  # channels


class _Launcher:
    """For the launches of one backward. Their operands go by the names of `Strides`."""

    def __init__(self, one: Differentiating, saved: Saved, sums: Operands, scratch: BackwardScratch) -> None:
        dq, dk, *second = common.products(one.attention, sums.q, sums.k, sums.captured)
        names = "q", "k", "v", "grad", "out", "dq", "dk", "dv", "q2", "k2", "dq2", "dk2"
        views = one.q, one.k, one.v, saved.grad, saved.out, dq, dk, sums.v, *one.second, *second
        self.one, self.views, self.unit = one, dict(zip(names, views, strict=False)), stride_unit(*views)
        self.strides = common.by_operand(names, [x.broadcast_strides for x in views])
        self.scratch = scratch

    def delta(self, grad_lse: View | None, plan: Plan) -> None:
        one = self.one
        tensors = self.views["out"], self.views["grad"], grad_lse, self.scratch
        fixed = self.strides, one.extent, one.static(plan)[0].having(unit=self.unit)
        one.steps.launch(Launch(attnfuse_delta_picked, one.items * cdiv(one.extent.rows, plan.block_q), tensors, fixed))

    def launch(
        self,
        kernel: Any,
        names: str,
        plan: Plan,
        part: str,
        count: int,
        held: tuple,
        given: tuple = (),
        exact: bool = False,
        large: bool = False,
    ) -> None:
        """Launches `count` programs for each row tile. `held` follow the operands, and `given` the layout."""
        one = self.one
        static, code = one.static(plan, exact, large)
        tensors = *map(self.views.get, names.split()), *held, one.captured
        static = static.having(unit=self.unit, overhangs=True)
        fixed = one.numbers, self.strides, one.extent, one.layout, *given, code, static
        programs = count * cdiv(one.extent.rows, plan.block_q)
        one.steps.launch(Launch(kernel, programs, tensors, fixed, plan.warps, plan.stages, part=part))

    def in_one_pass(self, plan: Plan, part: str, exact: bool = False, large: bool = False) -> None:
        names = "q k v grad dq dk dv q2 k2 dq2 dk2"
        self.launch(attnfuse_backward_picked, names, plan, part, self.one.items, (self.scratch,), (), exact, large)

    def in_three_passes(self, by_rows: Plan, by_keys: Plan) -> None:
        one, first = self.one, replace(by_rows, block_kv=2 * by_rows.block_kv, stages=by_rows.stages + 1)
        keys, channels, second = one.extent.keys, one.q.shape[-1], bool(one.second)
        scores = one.extent.rows * cdiv(keys, LINE.value) * LINE.value
        chunk = min(max(_WRITTEN // scores, 1), one.items)
        written = Written(*[one.steps.buffer([chunk * scores], one.dtype) for _ in Written._fields])
        of_dq, of_keys = min(padded(channels), _DQ_SLICE), min(padded(channels), _KEY_SLICE)
        of_v = 0 if one.static(by_keys)[0].tile.latent else cdiv(one.v.shape[-1], of_keys)
        for number in range(cdiv(one.items, chunk)):
            eldest, items = number * chunk, min(chunk, one.items - number * chunk)
            count, held = items * cdiv(keys, first.block_kv), (written, self.scratch)
            self.launch(attnfuse_scores_picked, "q k v grad q2 k2", first, "dq", count, held, (eldest,))
            count = items * (cdiv(channels, of_dq) + second)
            self.launch(attnfuse_dq_picked, "k dq k2 dq2", by_rows, "dq", count, (written,), (eldest, of_dq))
            count = items * (cdiv(channels, of_keys) + of_v + second)
            self.launch(
                attnfuse_dkv_picked, "q grad dk dv q2 dk2", by_keys, "dkv", count, (written,), (eldest, of_keys)
            )


def backward(
    steps: Steps, call: Call, count: int, sizes: Sequence[int], saved: Saved, wanted: Sequence[int], plans: Plans
) -> None:
    """`count` of the arguments are the call's. Of its captured tensors, only a second product and sinks may learn."""
    attention, tensors = call.attention, steps.arguments[:count]
    given, second = operands.operands(call, tensors, sizes), attention.second
    if saved.grad.dtype != given.q.dtype or not reads_as_it_lies(saved.grad):
        saved = saved._replace(grad=steps.copy(saved.grad, given.q.dtype))
    if saved.grad_lse and saved.grad_lse.strides != dense_strides(saved.grad_lse.shape):
        saved = saved._replace(grad_lse=steps.copy(saved.grad_lse, saved.grad_lse.dtype))

    held = list(tensors)
    by_rows, by_keys = ([0, 3 + second.q], [1, 2, 3 + second.k]) if second else ([0], [1, 2])
    for at in *by_rows, *by_keys:
        dtype = torch.float32 if at in by_keys else tensors[at].dtype
        held[at] = steps.buffer(tensors[at].shape, dtype, zeros=at in by_keys)
    one = Differentiating(steps, call, given, call.group)
    sums = operands.operands(call, held, sizes)
    scratch = BackwardScratch(saved.stats, steps.buffer((2, *one.shape[:-1], 1), torch.float32))
    launcher = _Launcher(one, saved, sums, scratch)
    side = one.small_tile(8192, plans.get("rest", SMALL))
    small = Plan(side, side, 8 if one.q.shape[-1] > 256 else 4, 1, fma=plans["dkv"].fma)
    launcher.delta(saved.grad_lse, small)
    if "dq" in plans:
        launcher.in_three_passes(plans["dq"], plans["dkv"])
        rare = small, "rest"
    else:
        launcher.in_one_pass(plans["dkv"], "dkv")
        rare = plans["dkv"], "dkv"
    if one.constants(small)[0].pass_.any_size:
        launcher.in_one_pass(*rare, large=True)
    if attention.repair:
        repairing = Differentiating(steps, replace(call, attention=attention.repairing), given, call.group)
        _Launcher(repairing, saved, sums, scratch).in_one_pass(*rare, exact=True)

    def result(at: int) -> View:
        if at in by_rows or at in by_keys:
            return held[at] if held[at].dtype == tensors[at].dtype else steps.copy(held[at], tensors[at].dtype)
        known: tuple = call, one.shape, given.sizes, [], [(at - 3, tensors[at].shape)]
        return steps.work(scattered, *known, one.captured, (), (), *scratch[:2], like=[tensors[at]])[0]

    steps.results += [result(at) for at in (0, 1, 2, *[3 + at for at in wanted])]
