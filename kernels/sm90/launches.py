"""The launches of the Gluon kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnfuse.ir.derive import by_score
from attnfuse.ir.plan import ONE_SWEEP, Plan, padded
from attnfuse.ir.view import View
from attnfuse.kernels import common
from attnfuse.kernels.arguments import LaneStrides
from attnfuse.kernels.common import Attending
from attnfuse.kernels.families import Declined, declining
from attnfuse.kernels.launch import Addressed, Launch, Tiled, Tiling, addressed
from attnfuse.kernels.prepare_backward import BackwardPass
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sm90.backward import attnfuse_backward_gluon
from attnfuse.kernels.sm90.forward import attnfuse_flash_gluon
from attnfuse.kernels.sm90.latent import attnfuse_latent_gluon
from attnfuse.kernels.sm90.pipes import tile_layout
from attnfuse.kernels.sm90.sums import attnfuse_dq_from_sums
from attnfuse.kernels.sm90.tickets import attnfuse_clear
from attnfuse.kernels.static import Static

_REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
_INTERPRETED_PROGRAMS = 2
_failed: set[tuple] = set()  # Triton keeps no failure, and each new shape would wait seconds for it again


class _Launch(Launch):
    def _compile(self, *tensors: Any) -> None:
        variant = self.kernel, *self.fixed[-2:]  # its generated function and its `Static`
        if variant in _failed:
            raise Declined
        try:
            with declining():
                super()._compile(*tensors)
        except Declined:
            _failed.add(variant)
            raise


_tile_layout = cache(tile_layout)
_SUMS = gl.NVMMASharedLayout(0, 32, 2)


def _for_gluon(tiling: Tiling, layout: Any = None) -> Tiling:
    layout = layout or _tile_layout(tiling.block[-1], len(tiling.block))
    return Tiling(*tiling[:4], layout, tiling.kind if INTERPRETED else TensorDescriptor)


def _tiled(views: Sequence[View], blocks: Sequence[int], varlen: bool) -> Addressed:
    """The plan was made for inputs that the copy engine can address. A result may still span too many items."""
    if not (found := addressed(views, blocks, True, varlen, _for_gluon)).tma:
        raise Declined
    return found


@cache
def _multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _INTERPRETED_PROGRAMS


def _programs(one: Attending, tickets: int, plan: Plan) -> int:
    return min(tickets, _multiprocessors(one.steps.device) * plan.resident)


def _counter(one: Attending, clears: bool) -> View | None:
    """Of the tickets, if jobs are unequal. It need not be cleared if each program has only its first."""
    if not (one.attention.mask.parts or one.varlen):
        return None
    counter = one.steps.buffer([1], torch.int32)
    if clears:
        one.steps.launch(Launch(attnfuse_clear, 1, (counter,), (), 1))
    return counter


def _persistent(kernel: Any, programs: int, tensors: tuple, fixed: tuple, static: Static, plan: Plan) -> Launch:
    consumers = plan.warps // 4
    at_launch = _REGISTERS // (plan.resident * (consumers + 1)) // 8 * 8
    registers = min((at_launch * (consumers + 1) - 24) // consumers // 8 * 8, 240)
    spare = at_launch * (consumers + 1) - registers * consumers
    static = static.having(tma=True, stages=plan.stages, buffers=plan.buffers, registers=registers, spare=spare)
    return _Launch(kernel, programs, tensors, (*fixed, static), registers=at_launch)


def _latent(one: ForwardPass) -> None:
    main = addressed(one.operands, one.blocks, False, one.varlen)
    if one.checks_first:
        one.check()
    tensors, fixed = (*main.args, one.scratch, one.captured), (*one.fixed(main.strides), one.static)
    one.steps.launch(_Launch(attnfuse_latent_gluon, one.programs, tensors, fixed, registers=_REGISTERS // 3 // 8 * 8))


def forward(one: ForwardPass) -> None:
    if one.kernel != "flash":
        return _latent(one)
    keys, programs = one.plan.block_kv, _programs(one, one.programs, one.plan)
    main = _tiled(one.operands, (64, keys, keys, 64, 64, keys), one.varlen)
    counter = _counter(one, one.programs > programs and not one.checks_first)
    if one.checks_first:
        one.check(counter)
    tensors = *main.args, one.scratch._replace(counter=counter), one.captured
    one.steps.launch(
        _persistent(attnfuse_flash_gluon, programs, tensors, one.fixed(main.strides), one.static, one.plan)
    )


def by_keys(one: BackwardPass, plan: Plan, fused: bool) -> None:
    """A `fused` pass also gives dq, which it sums in the blocks of `sums.py`."""
    (static, code), (scratch, records) = one.static(plan), one.scratch_for("dkv", plan, None)
    rows, keys, attention, (q, k, v, grad) = plan.block_q, plan.block_kv, one.attention, one.inputs
    written = one.written(plan)
    threes = ((k, v, *one.second[1:]), keys), ((q, grad, *one.second[:1]), rows), (written, keys)
    lanes = [_tiled(views, [block] * 3, one.varlen) for views, block in threes]
    (schedule, tickets), strides = one.over_keys(plan), LaneStrides(*[lane.strides for lane in lanes], records)  # type: ignore[call-arg]
    # Under a window, jobs are equally long and start at different rows: one head's rows at a time fit in L2.
    alike = one.group if attention.mask.axes.isdisjoint(one.call.group) and attention.mask.lower is None else 1
    fixed: tuple = one.numbers, strides, one.extent, one.layout, *schedule, alike, code
    summed = sum(padded(x.shape[-1]) for x in written)  # two of these channels take a register
    busy = attention.dropout or not by_score(attention.shown).is_uniform
    bits = bool((summary := one.call.summary("dkv", plan)) and summary.bits)
    static = static.having(
        fused=fused, bits=bits, split=plan.splits > 1, slab=64 if summed <= (128 if busy else 256) else 32
    )
    row_tiles, programs = one.items * one.tile_count(one.shape[-2], rows), _programs(one, tickets, plan)
    size = row_tiles * rows * sum(padded(x.shape[-1]) for x in one.dq)
    total = one.steps.buffer([size], torch.float32, zeros=True) if fused else None
    sums = total and Tiled(total, _for_gluon(Tiling([size // 64, 64], [64, 1], [64, 64], ()), _SUMS))
    for sweep in [static] if summed <= ONE_SWEEP else [static.having(to_keys=False), static.having(to_values=False)]:
        counted = scratch._replace(counter=_counter(one, tickets > programs))
        tensors = *[x for lane in lanes for x in lane.args], sums, counted, one.captured
        one.steps.launch(_persistent(attnfuse_backward_gluon, programs, tensors, fixed, sweep, plan))
    one.sum_shares(plan, written)
    if fused:
        of_dq = common.by_operand(("dq", "dq2"), [x.broadcast_strides for x in one.dq])
        tensors = total, *(*one.dq, None)[:2], one.captured
        fixed = one.numbers, of_dq, one.extent, one.layout, code, static
        one.steps.launch(Launch(attnfuse_dq_from_sums, row_tiles, tensors, fixed))
