"""The steps of a backward over picked keys."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.operands import Operands
from attnfuse.ir.plan import Plan
from attnfuse.ir.view import View, dense_strides
from attnfuse.kernels import common
from attnfuse.kernels.arguments import BackwardScratch
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.launch import Launch, stride_unit
from attnfuse.kernels.portable.picked import attnfuse_backward_picked
from attnfuse.kernels.prepare_backward import Differentiating, Saved, reads_as_it_lies, scattered
from attnfuse.kernels.steps import Steps

_OPERANDS = "q", "k", "v", "grad", "out", "dq", "dk", "dv", "q2", "k2", "dq2", "dk2"


def _launch(
    one: Differentiating, saved: Saved, sums: Operands, scratch: BackwardScratch, plan: Plan, rows: str = ""
) -> None:
    dq, dk, *second = common.products(one.attention, sums.q, sums.k, sums.captured)
    views = one.q, one.k, one.v, saved.grad, saved.out, dq, dk, sums.v, *one.second, *second
    static, code = one.static(plan, rows == "repaired", rows == "large")
    strides = common.by_operand(_OPERANDS, [x.broadcast_strides for x in views])
    tensors = *(*views, None, None, None, None)[:12], saved.grad_lse, scratch, one.captured
    fixed = one.numbers, strides, one.extent, one.layout, code, static.having(unit=stride_unit(*views), overhangs=True)
    programs = one.items * cdiv(one.extent.rows, plan.block_q)
    one.steps.launch(Launch(attnfuse_backward_picked, programs, tensors, fixed, plan.warps, plan.stages, part="dkv"))


def backward(
    steps: Steps, call: Call, count: int, sizes: Sequence[int], saved: Saved, wanted: Sequence[int], plan: Plan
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
    one, sums = Differentiating(steps, call, given, call.group), operands.operands(call, held, sizes)
    scratch = BackwardScratch(saved.stats, steps.buffer((2, *one.shape[:-1], 1), torch.float32))
    _launch(one, saved, sums, scratch, plan)
    if one.constants(plan)[0].pass_.any_size:
        _launch(one, saved, sums, scratch, plan, "large")
    if attention.repair:
        whole = Differentiating(steps, replace(call, attention=attention.repairing), given, call.group)
        _launch(whole, saved, sums, scratch, plan, "repaired")

    def result(at: int) -> View:
        if at in by_rows or at in by_keys:
            return held[at] if held[at].dtype == tensors[at].dtype else steps.copy(held[at], tensors[at].dtype)
        known: tuple = call, one.shape, given.sizes, [], [(at - 3, tensors[at].shape)]
        return steps.work(scattered, *known, one.captured, (), (), *scratch[:2], like=[tensors[at]])[0]

    steps.results += [result(at) for at in (0, 1, 2, *[3 + at for at in wanted])]
