"""The steps of a backward pass: a family's kernel for dk and dv, and the portable ones around it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.ir import operands
from attnfuse.ir.attention import ONE
from attnfuse.ir.build import apply, cast
from attnfuse.ir.call import Call
from attnfuse.ir.derive import by_score, derivative, hidden_slope
from attnfuse.ir.evaluate import Evaluator, scatter
from attnfuse.ir.expr import KEY, QUERY, Expr
from attnfuse.ir.operands import Operands
from attnfuse.ir.plan import SMALLEST_TILE, Plan, Plans, padded
from attnfuse.ir.view import View, dense_strides
from attnfuse.kernels import common
from attnfuse.kernels.arguments import BackwardScratch, Strides
from attnfuse.kernels.common import SMALL, Attending, cdiv
from attnfuse.kernels.families import family
from attnfuse.kernels.gradient import COUNTERS, attnfuse_delta
from attnfuse.kernels.launch import Launch, addressed, stride_unit
from attnfuse.kernels.portable.backward import attnfuse_backward_dq
from attnfuse.kernels.portable.captured import attnfuse_backward_captured
from attnfuse.kernels.portable.empty import MOMENTS, SIDE, SPAN, attnfuse_empty_gradients, attnfuse_empty_moments
from attnfuse.kernels.portable.rare import attnfuse_backward_rare
from attnfuse.kernels.shares import attnfuse_sum_shares
from attnfuse.kernels.static import Static
from attnfuse.kernels.stats import ROWS, attnfuse_stats
from attnfuse.kernels.steps import Steps

_LARGE_PROGRAMS = 256  # enough to fill a GPU, and few enough to cost nothing when no row is large
_REPAIR_PROGRAMS = 1024  # the same for repaired rows, of which there may be many
_CAPTURED_PROGRAMS = 2048  # that share the gradient of a small table
_CAPTURED_STEPS = 8  # the tiles that pay for one of those
BY_KEYS = "q", "k", "v", "grad", "dk", "dv", "q2", "k2", "dk2"  # the names of `BackwardPass.by_keys`
_BY_ROWS = "q", "k", "v", "grad", "dq", "q2", "k2", "dq2"


class Saved(NamedTuple):
    """What a backward reads beside the operands."""

    out: View
    stats: View  # or just the log-sum-exp, if the call kept nothing for `gradients`
    grad: View
    grad_lse: View | None = None


def _singular(slope: Expr) -> bool:
    """Whether a zero can make it infinite or NaN. A logit that a score of 0 makes so has such a slope too."""
    return slope.has("exp", "log", "sqrt") or any(not node.args[1].is_uniform for node in slope.find("div"))


def constant_part(slope: Expr) -> Expr:
    """What the kernels leave out of the gradient of the scores, and apply to its sums."""
    return cast(slope if slope.is_uniform else ONE, torch.float32)


class Differentiating(Attending):
    """What the launches of any backward are compiled for."""

    unit = 1

    def static(
        self,
        plan: Plan,
        exact: bool = False,
        large: bool = False,
        fetched: Expr | None = None,
        unscaled: bool = False,
        **parts: Expr,
    ) -> tuple[Static, object]:
        """It, and the program."""
        attention, (static, shared) = self.attention, self.constants(plan)
        slope = by_score(attention.logits if exact else attention.shown)
        static = static.having(
            constant_slope=slope.is_uniform,
            singular=_singular(slope),
            overhangs_rows=self.varlen or self.shape[-2] % plan.block_q != 0,
            exact=exact,
            unit=self.unit,
        )
        if exact:
            static = common.unmasked(attention, static, plan.block_q, plan.block_kv)
            kept = {name: shared.get(name) for name in ("muted", "threshold", "kept_scale", "page", "slot")}
            shared = {"logits": attention.logits, "logits_slope": slope, **kept}
        if large:
            static, shared = static.having(large=True, one_loop=True), {**shared, "large": shared["shown"]}
        constant = constant_part(slope)
        if unscaled and (scale := attention.dropout and shared["kept_scale"]):
            static, constant = static.having(unscaled=True), apply("mul", torch.float32, constant, scale)
        return static, self.program({"slope": slope, "constant_slope": constant, **shared, **parts}, fetched)


class BackwardPass(Differentiating):
    """A family's `by_keys` takes one, and adds its launches. `dq` and `dk` have a part for each product."""

    def __init__(
        self, steps: Steps, call: Call, given: Operands, saved: Saved, grads: Sequence[View], small: Plan, fma: bool
    ) -> None:
        super().__init__(steps, call, given)
        attention, (dq, dk, self.dv), self.saved = self.attention, grads, saved
        if attention.second:  # its dk is summed over the group alone, as the first is
            order = (*attention.order, dq.ndim - 1) if call.layout else None
            shapes = ((*x.shape[:-1], self.second[0].shape[-1]) for x in (dq, dk))
            both = [dq, dk, *(steps.buffer(shape, dq.dtype, order) for shape in shapes)]
        else:
            both = common.products(attention, dq, dk, ())
        self.dq, self.dk, self.inputs = both[::2], both[1::2], (self.q, self.k, self.v, saved.grad)
        self.by_keys = *self.inputs, self.dk[0], self.dv, *self.second, *self.dk[1:]
        self.of_keys = self.dk[0], self.dv, *self.dk[1:]  # dk, dv and any second dk
        self.by_rows = *self.inputs, self.dq[0], *self.second, *self.dq[1:]
        self.group = math.prod([self.shape[axis] for axis in call.group])
        side = self.small_tile(8192, small)
        self.small = Plan(side, side, 4, 1, section=self.items, fma=small.fma or fma)
        self.unit = stride_unit(*self.by_keys, *self.dq, saved.out)
        self.marks = self.items * cdiv(self.shape[-2], side)  # a number for each small tile of rows
        self.scratch = BackwardScratch(saved.stats, steps.buffer((2, *self.shape[:-1], 1), torch.float32))
        self.todo = steps.buffer([self.marks], torch.int8) if attention.repair else None
        self.large = steps.buffer([self.marks], torch.int8) if self.constants(self.small)[0].pass_.any_size else None
        self.counters = steps.buffer([COUNTERS.value], torch.int32)

    def over_keys(self, plan: Plan) -> tuple[tuple[int, int, int, int], int]:
        """The schedule of a pass over keys, (shares of k's items, section, group, shares), and its tiles."""
        shared, shares = self.items // self.group, plan.splits
        tiles = shared * shares * self.tile_count(self.shape[-1], plan.block_kv)
        return (shared * shares, min(cdiv(plan.section, self.group), shared) * shares, self.group, shares), tiles

    def written(self, plan: Plan) -> tuple[View, ...]:
        """What a pass over keys writes: the gradients `of_keys`, or their shares."""
        if plan.splits == 1:
            return self.of_keys

        def shares(x: View) -> View:
            *batch, keys, channels = x.shape
            return self.steps.buffer((*batch, plan.splits, keys, cdiv(channels, 8) * 8), x.dtype).narrow(
                -1, 0, channels
            )

        return tuple(map(shares, self.of_keys))

    def sum_shares(self, plan: Plan, written: tuple[View, ...]) -> None:
        if plan.splits > 1:
            whole, static = self.of_keys, self.static(Plan(SMALLEST_TILE, SMALLEST_TILE))[0]
            strides = (tuple([x.broadcast_strides for x in views]) for views in (written, whole))
            fixed = *strides, self.extent, self.group, plan.splits, static.having(split=True)
            programs = self.items // self.group * cdiv(self.shape[-1], SMALLEST_TILE)
            self.steps.launch(Launch(attnfuse_sum_shares, programs, (written, whole), fixed))

    def scratch_for(self, part: str, plan: Plan) -> tuple[BackwardScratch, tuple[int, ...]]:
        """With the strides of its summary."""
        summary, records = self.summary(self.call.summary(part, plan))
        return self.scratch._replace(summary=summary), records

    def stats_from(self, lse: View) -> None:
        (static, code), plane = self.static(self.small), self.extent.plane
        tensors, fixed = (lse, self.saved.stats, self.captured), (self.numbers, plane, code, static)
        self.steps.launch(Launch(attnfuse_stats, cdiv(plane, ROWS.value), tensors, fixed))

    def delta(self, todo: View | None, large: View | None) -> None:
        """It clears the counters, and checks the offsets, as there may have been no forward."""
        out, stats, grad, grad_lse = self.saved
        marks = todo, large, self.counters
        tensors = out, grad, stats, self.scratch.delta, grad_lse, *marks, self.captured if self.varlen else ()
        strides, checks = Strides(out=out.broadcast_strides, grad=grad.broadcast_strides), self.checkers > 0
        fixed = strides, self.extent, self.layout, self.static(self.small)[0].having(checks=checks)
        self.steps.launch(Launch(attnfuse_delta, self.marks + self.checkers, tensors, fixed, asserts=checks))

    def over_rows(self, plan: Plan) -> None:
        (static, code), (scratch, records) = self.static(plan), self.scratch_for("dq", plan)
        rows, keys = plan.block_q, plan.block_kv
        main = addressed(self.by_rows, (rows, keys, keys, rows, rows, rows, keys, rows), plan.tma, self.varlen)
        strides = common.by_operand(_BY_ROWS, main.strides, summary=records)
        schedule = self.items, min(plan.section, self.items)
        fixed = self.numbers, strides, self.extent, self.layout, *schedule, code, static.having(tma=main.tma)
        programs, tensors = self.items * self.tile_count(self.shape[-2], rows), (*main.args, scratch, self.captured)
        self.steps.launch(Launch(attnfuse_backward_dq, programs, tensors, fixed, plan.warps, plan.stages, part="dq"))

    def rare_rows(self, todo: View, large: bool) -> None:
        static, code = self.static(self.small, exact=not large, large=large)
        by_rows = common.by_operand(_BY_ROWS, [x.broadcast_strides for x in self.by_rows], summary=(0,))
        by_keys = common.by_operand(BY_KEYS, [x.broadcast_strides for x in self.by_keys], dq=by_rows.dq, summary=(0,))
        second = (*self.second, self.dq[1], self.dk[1]) if self.second else (None,) * 4
        tensors = *self.inputs, self.dq[0], self.dk[0], self.dv, *second, self.scratch._replace(todo=todo)
        fixed = self.numbers, by_keys, by_rows, self.extent, self.layout, self.items, self.group, code, static
        programs = min(self.marks, _LARGE_PROGRAMS if large else _REPAIR_PROGRAMS)
        self.steps.launch(Launch(attnfuse_backward_rare, programs, (*tensors, self.captured), fixed))

    def empty_rows(self, todo: View, slope: Expr) -> None:
        """In closed form, for each product in turn."""
        static, code = self.static(self.small)[0], self.program({"hidden_slope": cast(slope, torch.float32)})
        scratch, shared, (queries, keys) = self.scratch._replace(todo=todo), self.items // self.group, self.shape[-2:]
        lefts, filled = cdiv(self.v.shape[-1], SIDE.value), slope.is_const and not slope.value
        spans = cdiv(keys, SPAN.value) + (0 if filled else self.group * cdiv(queries, SPAN.value))
        products = list(zip((self.q, *self.second[:1]), (self.k, *self.second[1:]), self.dq, self.dk, strict=True))
        for at, (q, k, dq, dk) in enumerate(products[:1] if filled else products):
            blocks, own = 0 if filled else cdiv(q.shape[-1], SIDE.value), static.having(channels=q.shape[-1])
            programs = shared * (self.group + 1) * lefts * max(blocks, 1)
            moments = self.steps.buffer([programs * MOMENTS.value], torch.float32)
            read, written = (q, k, self.v, self.saved.grad), (dk, self.dv, dq)
            strides = common.by_operand((*BY_KEYS[:6], "dq"), [x.broadcast_strides for x in (*read, *written)])
            fixed: tuple = strides, self.extent, self.group
            self.steps.launch(
                Launch(attnfuse_empty_moments, programs, (*read, moments, scratch), (*fixed, blocks, own))
            )
            tensors = *read[2:], dq, dk, None if at else self.dv, moments, scratch, self.captured
            programs, fixed = shared * spans * max(lefts, blocks), (self.numbers, *fixed, code, blocks, own)
            self.steps.launch(Launch(attnfuse_empty_gradients, programs, tensors, fixed))

    def _for_captured(self, roomy: bool) -> Plan:
        """Each step reads all four operands, so on a `roomy` GPU larger tiles pay."""
        width = padded(max(self.given.q.shape[-1], self.v.shape[-1]))
        if roomy and 64 <= width <= 128 and not self.second and self.shape[-2] > 64:
            return Plan(128, 64, 8, 2)
        return replace(self.small, stages=3 if roomy and width < 64 else 2)

    def of_load(self, load: Expr, roomy: bool) -> View:
        """The shares of a load's gradient, at full rank. Only one that varies with query and key has both of those."""
        (*batch, queries, keys), attention, plan = self.shape, self.attention, self._for_captured(roomy)
        sums = "keys" if KEY not in load.axes else "rows" if QUERY not in load.axes else ""
        whole = [*batch, cdiv(queries, plan.block_q), cdiv(keys, plan.block_kv)]
        kept = [*(bool(sums) or axis in load.axes for axis in range(len(batch))), sums != "rows", sums != "keys"]
        own, summed = (tuple(n if keep == x else 1 for n, keep in zip(whole, kept, strict=True)) for x in (True, False))
        static, code = self.static(plan, logits=attention.logits, load_slope=derivative(attention.logits, load))
        zero_sum = attention.sink is None and self.saved.grad_lse is None
        static = static.having(zero_sum=zero_sum, muted=attention.muted is not None)
        read = *self.inputs, *self.second
        strides = common.by_operand(("q", "k", "v", "grad", "q2", "k2"), [x.broadcast_strides for x in read])
        shares = 1 if sums else min(cdiv(_CAPTURED_PROGRAMS, math.prod(own)), cdiv(math.prod(summed), _CAPTURED_STEPS))
        sizes = [n if keep else 1 for n, keep in zip(self.shape, kept, strict=True)]
        total = self.steps.buffer([shares, *sizes], torch.float32)
        tensors = (
            *(*read, None, None)[:6],
            total,
            self.scratch,
            tuple(filter(None, (self.todo, self.large))),
            self.captured,
        )
        fixed = self.numbers, strides, self.extent, self.marks, own, summed, shares, code, sums, static
        self.steps.launch(
            Launch(attnfuse_backward_captured, shares * math.prod(own), tensors, fixed, plan.warps, plan.stages)
        )
        return total

    def run(self, plans: Plans) -> None:
        """Adds the steps that write dq, dk and dv."""
        todo, large = self.todo, self.large
        self.delta(todo, large)
        family(plans["dkv"].family).by_keys(self, plans["dkv"], "dq" not in plans)
        if "dq" in plans:
            self.over_rows(plans["dq"])
        if todo and (slope := hidden_slope(self.attention)):
            self.empty_rows(todo, slope)
        elif todo:
            self.rare_rows(todo, False)
        if large:
            self.rare_rows(large, True)

    def of_captured(self, wanted: Sequence[int], roomy: bool) -> list[View]:
        """Adds the steps for the gradients of the captured tensors at these positions."""
        attention, given = self.attention, self.steps.arguments[self.call.leading :]
        loads = [load for load in attention.logits.find("load") if load.value in wanted]
        if self.varlen and loads:
            raise RuntimeError("attnfuse: a score program's tensors get no gradient in a varlen batch")
        second = (self.dq[1], self.dk[1]) if attention.second else ()
        like, totals = [given[at] for at in wanted], tuple([self.of_load(x, roomy) for x in loads])
        known = self.call, self.shape, self.given.sizes, loads, [(at, given[at].shape) for at in wanted]
        return self.steps.work(scattered, *known, self.captured, totals, second, *self.scratch[:2], like=like)


def scattered(
    call: Call,
    shape: Sequence[int],
    sizes: Sequence[int],
    loads: Sequence[Expr],
    shapes: Sequence[tuple[int, Sequence[int]]],
    tensors: Sequence[Tensor],
    totals: Sequence[Tensor],
    second: Sequence[Tensor],
    stats: Tensor,
    delta: Tensor,
) -> list[Tensor]:
    """The gradients of the captured tensors, which are wanted at these positions and in these `shapes`."""
    attention, evaluate = call.attention, Evaluator(shape, tensors, sizes, stats.device)
    totals = [x[0] if len(x) == 1 else x.sum(0) for x in totals]
    found, grads, wanted = list(zip(loads, totals, strict=True)), [], dict(shapes)
    if attention.sink:
        dsink = -stats.view(4, *shape[:-1], 1)[3] * delta[1]
        found += [
            (x, dsink * evaluate(derivative(attention.sink, x)))
            for x in attention.sink.find("load")
            if x.value in wanted
        ]
    products = dict(zip((attention.second.q, attention.second.k), second, strict=False)) if attention.second else {}
    ordered = call.pins.deterministic or torch.are_deterministic_algorithms_enabled()
    for at, given in wanted.items():
        shares = [scatter(load, grad, evaluate, ordered) for load, grad in found if load.value == at]
        shares += [products[at].sum_to_size(tensors[at].shape)] if at in products else []
        total = sum(shares[1:], shares[0]).to(tensors[at].dtype) if shares else torch.zeros_like(tensors[at])
        grads.append(operands.as_given(call, at, total, given))
    return grads


def gradients(steps: Steps, call: Call, zeros: bool = False) -> list[View]:
    """Allocates those of the tensors that hold q, k and v."""
    leading = steps.arguments[: call.leading]
    forms = operands.gradient_forms(call, leading)
    steps.results += [
        steps.buffer(shape, x.dtype, order, zeros) for (shape, order), x in zip(forms, leading, strict=True)
    ]
    return list(steps.results)


def nothing(steps: Steps, call: Call, wanted: Sequence[int]) -> None:
    """For a call with no score to compute."""
    gradients(steps, call, zeros=True)
    like = (steps.arguments[call.leading + at] for at in wanted)
    steps.results += [steps.buffer(x.shape, x.dtype, zeros=True) for x in like]


def reads_as_it_lies(grad: View) -> bool:
    return grad.strides[-1] == 1 and grad.strides[-2] != 0


def backward(
    steps: Steps,
    call: Call,
    given: Operands,
    saved: Saved,
    grads: Sequence[View],
    wanted: Sequence[int],
    plans: Plans,
    widest: int,
) -> None:
    """`grads` are dq, dk and dv. v is taken `widest` channels at a time, and the pieces' other gradients add up."""
    (out, stats, grad, grad_lse), order = saved, (*call.attention.order, given.q.ndim - 1)
    if given.v.dtype != (dtype := given.q.dtype):
        given = given._replace(v=steps.copy(given.v, dtype))
    if grad.dtype != dtype or not reads_as_it_lies(grad):
        grad = steps.copy(grad, dtype, order)
    if grad_lse and grad_lse.strides != dense_strides(grad_lse.shape):
        grad_lse = steps.copy(grad_lse, grad_lse.dtype)
    lse = None
    if not call.gradients:
        lse = stats if stats.strides == dense_strides(stats.shape) else steps.copy(stats, stats.dtype)
        stats = steps.buffer([4 * lse.numel()], lse.dtype)
    sums: list[View] = []
    for piece, cut in common.pieces(call, given.v, widest):
        own = [steps.buffer(x.shape, x.dtype, order) for x in sums[:2]] or grads[:2]
        saved = Saved(cut(out), stats, cut(grad), None if sums else grad_lse)
        small, fma, operands = plans.get("rest", SMALL), plans["dkv"].fma, given._replace(v=cut(given.v))
        one = BackwardPass(steps, piece, operands, saved, (*own, cut(grads[2])), small, fma)
        if lse and not sums:
            one.stats_from(lse)
        one.run(plans)
        found = [*own, *(one.of_captured(wanted, plans["dkv"].family == "sm90" and small is SMALL) if wanted else ())]
        for total, part in zip(sums, found, strict=False):
            steps.work(Tensor.add_, total, part)
        sums = sums or found
    steps.results += sums[2:]
