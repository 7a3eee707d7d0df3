"""The launches of the portable kernels that another family may replace."""

from collections.abc import Sequence

import torch

from attnfuse.ir.derive import by_score
from attnfuse.ir.evaluate import scalar
from attnfuse.ir.expr import Expr
from attnfuse.ir.plan import Plan
from attnfuse.kernels import common
from attnfuse.kernels.launch import Launch, addressed
from attnfuse.kernels.portable.backward import attnfuse_backward_dkv
from attnfuse.kernels.portable.forward import attnfuse_flash, attnfuse_split_kv
from attnfuse.kernels.prepare_backward import BY_KEYS, BackwardPass, constant_part
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.program import INTERPRETED


def forward(one: ForwardPass) -> None:
    plan = one.plan
    tma = plan.tma and not one.row_axes and plan.splits == 1 and not one.attention.cache
    main = addressed(one.operands, one.blocks, tma, one.varlen)
    if one.checks_first:
        one.check()
    inside = 0 if plan.splits > 1 or one.checks_first else one.checkers
    kernel = attnfuse_flash if one.kernel == "flash" else attnfuse_split_kv
    tensors = *main.args, one.scratch, one.captured
    fixed = *one.fixed(main.strides), one.static.having(tma=main.tma, checks=inside > 0)
    one.steps.launch(
        Launch(
            kernel, one.programs + inside, tensors, fixed, plan.warps, plan.stages, asserts=inside > 0, part="forward"
        )
    )


def _scaled(total: torch.Tensor, slope: Expr, captured: tuple, sizes: Sequence[int], dq: torch.Tensor) -> None:
    torch.mul(total, scalar(slope, captured, sizes), out=dq)


def by_keys(one: BackwardPass, plan: Plan, fused: bool) -> None:
    """A `fused` pass also gives dq."""
    (static, code), (scratch, records) = one.static(plan), one.scratch_for("dkv", plan)
    rows, keys, dq = plan.block_q, plan.block_kv, one.dq[0]
    order = sorted(range(dq.ndim), key=lambda dim: (dim == dq.ndim - 1, -dq.strides[dim]))
    total = one.steps.buffer(dq.shape, torch.float32, order, zeros=True) if fused else dq
    written = one.written(plan)
    operands = *one.inputs, *written[:2], *one.second, *written[2:]
    main = addressed(operands, (rows, keys, keys, rows, keys, keys, rows, keys, keys), plan.tma, one.varlen)
    sums = addressed([total], [rows], main.tma and not INTERPRETED, one.varlen)
    strides = common.by_operand(BY_KEYS, main.strides, dq=sums.strides[0], summary=records)
    static, (schedule, programs) = (
        static.having(tma=main.tma, fused=fused, tma_add=sums.tma, split=plan.splits > 1),
        one.over_keys(plan),
    )
    tensors = *main.args[:4], sums.args[0] if fused else total, *main.args[4:], scratch, one.captured
    fixed = one.numbers, strides, one.extent, one.layout, *schedule, code, static
    one.steps.launch(Launch(attnfuse_backward_dkv, programs, tensors, fixed, plan.warps, plan.stages, part="dkv"))
    one.sum_shares(plan, written)
    if fused:
        one.steps.work(_scaled, total, constant_part(by_score(one.attention.shown)), one.captured, one.given.sizes, dq)
