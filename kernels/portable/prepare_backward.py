"""Turns a description, a plan and example tensors into a function that launches the backward kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.ir.attention import Attention
from attnfuse.ir.derive import by_score, derivative
from attnfuse.ir.evaluate import Evaluator, scatter
from attnfuse.ir.expr import KEY, QUERY, Expr
from attnfuse.ir.plan import ONE_SWEEP, BackwardPlan, Plan, padded
from attnfuse.kernels import common, program
from attnfuse.kernels.arguments import BackwardScratch, LaneStrides, Strides
from attnfuse.kernels.common import cdiv
from attnfuse.kernels.gradient import attnfuse_delta
from attnfuse.kernels.launch import Launch, Operands, broadcast_strides, stride_unit
from attnfuse.kernels.portable.backward import attnfuse_backward_dkv, attnfuse_backward_dq
from attnfuse.kernels.portable.captured import attnfuse_backward_captured
from attnfuse.kernels.portable.large import attnfuse_backward_large
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sm90.sums import attnfuse_dq_from_sums
from attnfuse.kernels.static import Static

_LARGE_PROGRAMS = 256  # enough to fill a GPU, and few enough to cost nothing when no row is large
_BY_KEYS = "q", "k", "v", "grad", "dk", "dv", "q2", "k2", "dk2"  # the operands of `_Cut.by_keys`
_BY_ROWS = "q", "k", "v", "grad", "dq", "q2", "k2", "dq2"


class Saved(NamedTuple):
    """The operands of a backward pass."""

    grad: Tensor
    grad_lse: Tensor | None
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    stats: Tensor
    by_keys: Tensor | None  # the summaries for the two passes
    by_rows: Tensor | None
    tensors: tuple[Tensor, ...]
    grads: list[Tensor]  # where dq, dk and dv go


class _Cut(NamedTuple):
    """Operands and gradients as the kernels take them, with a part for each product."""

    inputs: tuple[Tensor, Tensor, Tensor, Tensor]  # q, k, v and the result's gradient
    second: list[Tensor]  # q and k of a second product, or nothing
    dq: list[Tensor]
    dk: list[Tensor]  # the second is summed over the group alone, as the first is
    dv: Tensor

    @staticmethod
    def of(attention: Attention, saved: Saved) -> "_Cut":
        q, k, *second = common.products(attention, saved.q, saved.k, saved.tensors)
        dq, dk, dv = saved.grads
        if attention.second:
            grads = [dq, dk, *(x.new_empty(*x.shape[:-1], second[0].shape[-1]) for x in (dq, dk))]
        else:
            grads = common.products(attention, dq, dk, ())
        return _Cut((q, k, saved.v, saved.grad), second, grads[::2], grads[1::2], dv)

    def by_keys(self) -> tuple[Tensor, ...]:
        return *self.inputs, self.dk[0], self.dv, *self.second, *self.dk[1:]

    def in_threes(self) -> tuple[tuple[Tensor, ...], ...]:
        """For the Gluon kernel: what it holds, what streams by, and what it writes."""
        q, k, v, grad = self.inputs
        return (k, v, *self.second[1:]), (q, grad, *self.second[:1]), (self.dk[0], self.dv, *self.dk[1:])

    def by_rows(self) -> tuple[Tensor, ...]:
        return *self.inputs, self.dq[0], *self.second, *self.dq[1:]


def _singular(slope: Expr) -> bool:
    """Whether a zero can make it infinite or NaN. A logit that a score of 0 makes so has such a slope too."""
    return slope.has("exp", "log", "sqrt") or any(not node.args[1].is_const for node in slope.find("div"))


class _Passes:
    """Makes the launches of one backward."""

    def __init__(
        self, attention: Attention, group: Sequence[int], example: Saved, sizes: Sequence[int], small: Plan
    ) -> None:
        self.attention, self.example = attention, example
        self.shape = (*example.q.shape[:-1], example.k.shape[-2])
        self.extent, self.items, _ = common.extent(self.shape, ())
        self.group = math.prod(self.shape[axis] for axis in group)
        # Under a window, jobs are equally long and start at different rows: one head's rows at a time fit in L2.
        self.alike = self.group if attention.mask.axes.isdisjoint(group) and attention.mask.lower is None else 1
        self.numbers, self.shapes = common.numbers(example.tensors, sizes), [x.shape for x in example.tensors]
        self.cut = _Cut.of(attention, example)
        self.side = common.small_tile(example.q, example.v, 8192, small)
        self.small = Plan(self.side, self.side, 4, 1, section=self.items, fma=small.fma)
        self.unit = stride_unit(*self.cut.by_keys(), *self.cut.dq, example.out)
        self.layout, self.sizes = common.layout(attention, example.k, example.tensors, sizes), sizes
        self.varlen = attention.ragged is not None

    def _static(self, plan: Plan, exact: bool = False, large: bool = False, **parts: Expr) -> tuple[Static, object]:
        attention = self.attention
        factors = *self.cut.inputs[:2], *self.cut.second
        static, shared = common.describe(attention, factors, self.example.v, self.shape[-1], (), plan)
        slope = by_score(attention.logits if exact else attention.shown)
        static = static.having(constant_slope=slope.is_const, slope=slope.value if slope.is_const else 1.0)
        overhangs_rows = self.varlen or self.shape[-2] % plan.block_q != 0
        static = static.having(exact=exact, unit=self.unit, overhangs_rows=overhangs_rows, singular=_singular(slope))
        if exact:
            static = common.unmasked(attention, static, plan.block_q, plan.block_kv)
            shared = {"logits": attention.logits, "logits_slope": slope, "muted": attention.muted}
        if large:
            static, shared = static.having(large=True, one_loop=True), {**shared, "large": shared["shown"]}
        return static, program.write({"slope": slope, **shared, **parts}, self.shapes, self.shape[-1])

    def delta(self) -> Launch:
        strides = Strides(out=broadcast_strides(self.example.out), grad=broadcast_strides(self.example.grad))
        checkers = common.checkers(self.attention, self.example.q, self.sizes)  # there may have been no forward
        static = self._static(self.small)[0].having(checks=checkers > 0)
        fixed = strides, self.extent, self.layout, static
        return Launch(attnfuse_delta, self.row_tiles(self.side) + checkers, fixed, 4, 1).asserting(checkers > 0)

    def row_tiles(self, block: int) -> int:
        return self.items * cdiv(self.shape[-2], block)

    def _by_keys(self, plan: Plan) -> tuple[tuple, tuple[int, int, int], int]:
        """For a pass over keys: its summary's strides, (items of k, section, group), and its count of tiles."""
        listed = common.summary_strides(self.attention.mask, self.shape, (), plan, by_keys=True)
        shared = self.items // self.group
        tiles = shared * common.tile_count(self.attention, self.shape[-1], plan.block_kv, self.sizes)
        return listed, (shared, min(cdiv(plan.section, self.group), shared), self.group), tiles

    def dkv(self, plan: Plan, fused: bool, exact: bool = False) -> Callable[..., None]:
        """A `fused` pass also gives dq."""
        static, code = self._static(plan, exact)
        total = torch.empty_like(self.cut.dq[0], dtype=torch.float32) if fused else self.cut.dq[0]
        rows, keys = plan.block_q, plan.block_kv
        main = Operands(
            self.cut.by_keys(), (rows, keys, keys, rows, keys, keys, rows, keys, keys), plan.tma, self.varlen
        )
        sums = Operands([total], [rows], main.tma and not INTERPRETED, self.varlen)
        listed, schedule, programs = self._by_keys(plan)
        strides = common.by_operand(_BY_KEYS, main.strides, dq=sums.strides[0], summary=listed)
        static = static.having(tma=main.tma, fused=fused, tma_add=sums.tma)
        fixed = self.numbers, strides, self.extent, self.layout, *schedule, code, static
        launch = Launch(attnfuse_backward_dkv, programs, fixed, plan.warps, plan.stages)
        slope = by_score(self.attention.shown)

        def run(cut: _Cut, *rest: tuple) -> None:
            operands, dq = main(*cut.by_keys()), cut.dq[0]
            total = torch.zeros_like(dq, dtype=torch.float32) if fused else dq
            launch(*operands[:4], *(sums(total) if fused else [total]), *operands[4:], *rest)
            if fused:
                torch.mul(total, slope.value if slope.is_const else 1.0, out=dq)

        return run

    def gluon_dkv(self, plan: Plan, fused: bool) -> Callable[..., None]:
        hopper, cut = common.hopper(plan), self.cut
        static, code = self._static(plan)
        rows, keys, device = plan.block_q, plan.block_kv, cut.dv.device
        blocks = [keys] * 3, [rows] * 3, [keys] * 3
        addressed = [hopper.operands(*pair, self.varlen) for pair in zip(cut.in_threes(), blocks, strict=True)]
        listed, schedule, tickets = self._by_keys(plan)
        held, streamed, written = (each.strides for each in addressed)
        strides = LaneStrides(held, streamed, written, listed)
        fixed = self.numbers, strides, self.extent, self.layout, *schedule, self.alike, code
        summed = sum(padded(x.shape[-1]) for x in cut.in_threes()[2])  # two of these channels take a register
        busy = self.attention.dropout or not by_score(self.attention.shown).is_const
        static = static.having(fused=fused, slab=64 if summed <= (128 if busy else 256) else 32)
        apart = static.having(to_keys=False), static.having(to_values=False)
        sweeps = (static,) if summed <= ONE_SWEEP else apart
        launches = [hopper.backward(tickets, fixed, each, plan, device) for each in sweeps]
        row_tiles = self.items * common.tile_count(self.attention, self.shape[-2], rows, self.sizes)
        size = row_tiles * rows * sum(padded(x.shape[-1]) for x in cut.dq)
        summing = hopper.sums(size)
        dq_strides = common.by_operand(("dq", "dq2"), map(broadcast_strides, cut.dq))
        convert = Launch(attnfuse_dq_from_sums, row_tiles, (dq_strides, self.extent, self.layout, static), 4, 1)

        def run(cut: _Cut, scratch: BackwardScratch, tensors: tuple) -> None:
            sums = torch.zeros(size, dtype=torch.float32, device=device) if fused else None
            given = [x for each, three in zip(addressed, cut.in_threes(), strict=True) for x in each(*three)]
            for launch, counter in launches:
                counted = scratch._replace(counter=counter())
                launch(*given, None if sums is None else summing.over(sums), counted, tensors)
            if fused:
                convert(sums, *(*cut.dq, None)[:2], tensors)

        return run

    def dq(self, plan: Plan, exact: bool = False) -> Callable[..., None]:
        static, code = self._static(plan, exact)
        rows, keys = plan.block_q, plan.block_kv
        main = Operands(self.cut.by_rows(), (rows, keys, keys, rows, rows, rows, keys, rows), plan.tma, self.varlen)
        listed = common.summary_strides(self.attention.mask, self.shape, (), plan)
        strides = common.by_operand(_BY_ROWS, main.strides, summary=listed)
        schedule = self.items, min(plan.section, self.items)
        fixed = self.numbers, strides, self.extent, self.layout, *schedule, code, static.having(tma=main.tma)
        programs = self.items * common.tile_count(self.attention, self.shape[-2], rows, self.sizes)
        launch = Launch(attnfuse_backward_dq, programs, fixed, plan.warps, plan.stages)
        return lambda cut, *rest: launch(*main(*cut.by_rows()), *rest)

    def large(self) -> Callable[..., None] | None:
        """For the rows of large logits, if the forward leaves those to it."""
        static, code = self._static(self.small, large=True)
        if not static.pass_.any_size:
            return None
        by_rows = common.by_operand(_BY_ROWS, map(broadcast_strides, self.cut.by_rows()), summary=(0,))
        by_keys = common.by_operand(_BY_KEYS, map(broadcast_strides, self.cut.by_keys()), dq=by_rows.dq, summary=(0,))
        fixed = self.numbers, by_keys, by_rows, self.extent, self.layout, self.items, self.group, code, static
        launch = Launch(attnfuse_backward_large, min(self.row_tiles(self.side), _LARGE_PROGRAMS), fixed, 4, 1)

        def run(cut: _Cut, *rest: tuple) -> None:
            second = (*cut.second, cut.dq[1], cut.dk[1]) if cut.second else (None,) * 4
            launch(*cut.inputs, cut.dq[0], cut.dk[0], cut.dv, *second, *rest)

        return run

    def captured(self, load: Expr) -> Callable[..., Tensor]:
        """Gives the gradient of a load at full rank. Only one that varies with query and key has both dimensions."""
        *batch, queries, keys = self.shape
        sums = "keys" if KEY not in load.axes else "rows" if QUERY not in load.axes else ""
        whole = [*batch, cdiv(queries, self.side), cdiv(keys, self.side)]
        kept = [*(bool(sums) or axis in load.axes for axis in range(len(batch))), sums != "rows", sums != "keys"]
        own, summed = (
            tuple(n if keep == side else 1 for n, keep in zip(whole, kept, strict=True)) for side in (True, False)
        )
        logits = self.attention.logits
        static, code = self._static(self.small, logits=logits, load_slope=derivative(logits, load))
        operands = *self.cut.inputs, *self.cut.second
        strides = common.by_operand(("q", "k", "v", "grad", "q2", "k2"), map(broadcast_strides, operands))
        zero_sum = self.attention.sink is None and self.example.grad_lse is None
        static = static.having(overhangs=True, zero_sum=zero_sum, muted=self.attention.muted is not None)
        fixed = self.numbers, strides, self.extent, own, summed, code, sums, static
        launch = Launch(attnfuse_backward_captured, math.prod(own), fixed, 4, 2)
        size = [n if keep else 1 for n, keep in zip(self.shape, kept, strict=True)]

        def run(cut: _Cut, *rest: tuple) -> Tensor:
            total = torch.empty(size, dtype=torch.float32, device=cut.dv.device)
            launch(*cut.inputs, *(cut.second or (None, None)), total, *rest)
            return total

        return run


def backward(
    attention: Attention,
    group: Sequence[int],
    plan: BackwardPlan,
    example: Saved,
    sizes: Sequence[int],
    wanted: Sequence[int],
    ordered: bool,
    small: Plan,
) -> Callable[[Saved], list[Tensor]]:
    """A function that gives dq, dk, dv, and the gradients of the captured tensors at the positions `wanted`.

    `small` is the most that the kernels for repaired rows and for captured tensors may take.
    """
    small = replace(small, fma=small.fma or plan.dkv.fma)
    passes, fused = _Passes(attention, group, example, sizes, small), plan.dq is None
    shape, side, repaired = passes.shape, passes.side, attention.repair is not None
    delta = passes.delta()
    keys_pass = (passes.gluon_dkv if plan.dkv.gluon else passes.dkv)(plan.dkv, fused)
    rows_pass = plan.dq and passes.dq(plan.dq)
    exact_passes = (passes.dkv(passes.small, False, True), passes.dq(passes.small, True)) if repaired else None
    large_pass = passes.large()
    loads = {load: passes.captured(load) for load in attention.logits.find("load") if load.value in wanted}
    sink_loads = [load for load in attention.sink.find("load") if load.value in wanted] if attention.sink else []
    if attention.ragged and (loads or sink_loads):
        raise RuntimeError("attnfuse: a score program's tensors get no gradient in a varlen batch")
    marks = passes.row_tiles(side)
    passes.example = passes.cut = None  # type: ignore[assignment]  # the launches must not keep the examples alive

    def run(saved: Saved) -> list[Tensor]:
        cut, grads, dq = _Cut.of(attention, saved), list(saved.grads), saved.grads[0]
        deltas = torch.empty((2, *shape[:-1], 1), dtype=torch.float32, device=dq.device)
        todo = torch.empty(marks, dtype=torch.int8, device=dq.device) if repaired else None
        large = torch.empty(marks, dtype=torch.int8, device=dq.device) if large_pass else None
        offsets = saved.tensors if attention.ragged else ()
        delta(saved.out, saved.grad, saved.stats, deltas, saved.grad_lse, todo, large, offsets)
        keys_pass(cut, BackwardScratch(saved.stats, deltas, saved.by_keys), saved.tensors)
        if rows_pass:
            rows_pass(cut, BackwardScratch(saved.stats, deltas, saved.by_rows), saved.tensors)
        if exact_passes:
            exact_passes[0](cut, BackwardScratch(saved.stats, deltas, todo=todo), saved.tensors)
            exact_passes[1](cut, BackwardScratch(saved.stats, deltas, todo=todo), saved.tensors)
        if large_pass:
            large_pass(cut, BackwardScratch(saved.stats, deltas, todo=large), saved.tensors)
        if not wanted:
            return grads

        evaluate = Evaluator(shape, saved.tensors, sizes, dq.device)
        scratch = BackwardScratch(saved.stats, deltas)
        found = [(load, launch(cut, scratch, saved.tensors)) for load, launch in loads.items()]
        for load in sink_loads:
            assert attention.sink is not None
            dsink = -saved.stats.view(4, *shape[:-1], 1)[3] * deltas[1]
            found.append((load, dsink * evaluate(derivative(attention.sink, load))))
        second = {attention.second.q: cut.dq[1], attention.second.k: cut.dk[1]} if attention.second else {}
        for at in wanted:
            shares = [scatter(load, grad, evaluate, ordered) for load, grad in found if load.value == at]
            like = saved.tensors[at]
            shares += [second[at].sum_to_size(like.shape)] if at in second else []
            grads.append(sum(shares[1:], shares[0]).to(like.dtype) if shares else like.new_zeros(like.shape))
        return grads

    return run
