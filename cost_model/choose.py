"""Prices our kernels with all their passes, and picks between them and PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from attnfuse.cost_model import backward, copies, ours, pytorch
from attnfuse.cost_model.contest import Contest, Factors
from attnfuse.cost_model.cost import FREE, Cost
from attnfuse.cost_model.describe import describe, elements
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.pytorch import Usage
from attnfuse.ir import sdpa
from attnfuse.ir.call import Call
from attnfuse.ir.fp8 import working
from attnfuse.ir.plan import BlockSizes, Pins, Plans

_LAYERS = 25  # of a typical model. They share a mask's summaries, and cuDNN's plan for a new length
_WRITING = 16  # operators of the reference, beyond those of plain attention
SETTLING = 3  # passes over a mask of data, to give its empty rows what the source gives


class Circumstances(NamedTuple):
    """What is known of an eager door's call beside its description."""

    traced: bool  # into a graph, whose layers share nothing
    masks: int  # bytes of those, and of biases, that our kernels read from a copy
    biases: int
    learns_bias: bool
    only_ours: bool


class Posed(NamedTuple):
    """All that a choice takes from a call's sizes."""

    problem: Problem
    dtype: torch.dtype
    mask: int  # elements of the one that SDPA would need


class Offer(NamedTuple):
    cost: Cost
    kernel: str  # the one of `ours.KERNELS` that runs
    plans: Plans


@dataclass(frozen=True)
class Choice:
    winner: str
    prices: Mapping[str, float] = field(default_factory=dict)
    offer: Offer | None = None  # if one of ours has won
    repeats: bool = False  # whether SDPA gets k and v repeated, as its fused kernels here take no groups
    measured: tuple[str, ...] = ()  # the candidates whose prices come from a trial

    @property
    def in_fp8(self) -> bool:
        return self.offer is not None and any(plan.fp8 for plan in self.offer.plans.values())


def offer(
    problem: Problem, device: Device, pins: Pins, gradients: bool, trains: bool | None = None, share: float = 1.0
) -> Offer | None:
    """The best of the kernels that `pins` allow. None if they cannot serve.

    With `gradients` it has the plans of a backward. Its time counts if the call `trains`, as does a `share` of that of
    the summaries.
    """
    if ours.unfit(problem):
        return None
    priced = ours.cheapest(ours.runs_as(pins.kernel, problem.latent), problem, device, pins)
    back = backward.price(problem, device, pins) if priced and (gradients or trains) else None
    if not priced or (gradients and not back):
        return None
    later = back.plans if back and gradients else {}
    plans = {"forward": replace(priced.plan, fma=True) if later and later["dkv"].fma else priced.plan, **later}
    cost, counted = back[1:] if back and (gradients if trains is None else trains) else (FREE, {})
    return Offer(priced.cost + cost + ours.summaries(priced, counted, problem, device) * share, priced.kernel, plans)


def pose(
    call: Call, shape: Sequence[int], channels: tuple[int, int], dtype: torch.dtype, sizes: Sequence[int]
) -> Posed:
    """`shape` is that of the scores. Growing lengths are rounded, so that a step seldom pays for pricing."""
    problem, dtype = describe(call.attention, shape, call.group, channels, dtype.itemsize, sizes), working(dtype)
    form = sdpa.for_a_door(call.attention, dtype)
    problem = problem.rounded() if call.pins.lengths == "growing" else problem
    mask = elements(form.bias.axes, (*shape[:-2], problem.queries, problem.keys)) if form and form.bias else 0
    return Posed(problem, dtype, mask)


def _pytorch(call: Call, posed: Posed, source: Circumstances, device: Device) -> tuple[Cost, Usage]:
    """A call in PyTorch's operators."""
    (problem, dtype, mask), attention = posed, call.attention
    form, by_hand = sdpa.for_a_door(attention, dtype), Usage(repeats=True, training=call.gradients, by_hand=True)
    wide = problem if form else replace(problem, itemsize=max(problem.itemsize, 4))  # as the reference multiplies
    written = pytorch.price(wide, by_hand, device).aside()
    if form is None:
        return written + Cost(host=_WRITING * Host.POINTWISE * (not source.traced)), by_hand
    loads = form.bias.find("load") if form.bias else []
    shared = not source.traced and all(load.value < attention.mask.count("load") for load in loads)
    building = (1 + SETTLING * bool(form.sinks_rows and attention.mask.addends)) * (3 / _LAYERS if shared else 1.0)
    more = FREE
    if call.pins.stands_in:  # SDPA gets the mask as it is. For a boolean one it fills two scalars, and makes an addend
        building = any(load.dtype == torch.bool for load in loads)
        more = Cost(host=Host.PASSING_ON) + Cost(around=device.launch, host=Host.POINTWISE) * (2 * building)
    usage = Usage(form.causal, mask, False, 0, (call.pins.lengths == "growing") / _LAYERS, call.gradients, building)
    usage = replace(usage, repeats=pytorch.repeats(problem, usage, device))
    return pytorch.price(problem, usage, device) + written * source.learns_bias + more, usage


class Entries(NamedTuple):
    """The two candidates of an eager door, whose source is a call of SDPA."""

    contest: Contest
    mine: Offer | None
    usage: Usage

    def choice(self, factors: Factors = ()) -> Choice:
        contest = replace(self.contest, factors=factors)
        won, repeats = contest.winner != "sdpa", self.usage.repeats and not self.usage.by_hand
        return Choice(contest.winner, contest.prices, self.mine if won else None, repeats, contest.measured)


def enter(call: Call, posed: Posed, source: Circumstances, device: Device) -> Entries:
    """If the call trains, PyTorch gets only what our kernels cannot serve: SDPA's backward is wrong for large logits.

    So too under dropout, as a checkpoint's two runs must drop the same weights, and our draws are not SDPA's.
    Neither holds where the call `stands_in`.
    """
    problem, dropout, pins = posed.problem, call.attention.dropout, call.pins
    share = 1 if source.traced or pins.stands_in else 1 / _LAYERS
    theirs, usage = _pytorch(call, posed, source, device)
    mine = offer(problem, device, pins, call.gradients, share=share)
    if mine is None or (dropout and not offer(problem, device, pins, True)):
        return Entries(Contest({"sdpa": theirs}, ("sdpa",), device, pins.cuda_graphs), None, usage)
    masks, biases = (copies.realign(size, device, source.traced) for size in (source.masks, source.biases))
    copying = masks * share + biases + Cost(host=Host.STANDING_IN_BACKWARD) * (pins.stands_in and call.gradients)
    only_ours = source.only_ours or ((call.gradients or dropout) and not pins.stands_in) or pins.kernel != "auto"
    allowed = (mine.kernel,) if only_ours else ("sdpa", mine.kernel)
    costs = {mine.kernel: mine.cost + copying, "sdpa": theirs}
    device = replace(device, host=device.host * Host.BUSY) if pins.stands_in else device
    return Entries(Contest(costs, allowed, device, pins.cuda_graphs), mine, usage)


def planned(problem: Problem, device: Device, pins: Pins, gradients: bool) -> Offer:
    """For a launch. Pinned tiles that do not fit give way, as they may have been chosen for another GPU."""
    return _planned(problem if pins.lengths == "fixed" else problem.rounded(), device, pins, gradients)


@lru_cache(maxsize=4096)
def _planned(problem: Problem, device: Device, pins: Pins, gradients: bool) -> Offer:
    found = offer(problem, device, pins, gradients) or offer(
        problem, device, replace(pins, blocks=BlockSizes()), gradients
    )
    if found is None:
        heads = f"{problem.channels} and {problem.value_channels}"
        raise ValueError(f"attnfuse: no tile holds heads of {heads}: {ours.unfit(problem) or 'shared memory is short'}")
    return found
