"""Prices our kernels with all their passes, and picks between them and PyTorch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from attnfuse.cost_model import backward, copies, ours, pytorch
from attnfuse.cost_model.describe import describe, elements
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import sdpa
from attnfuse.ir.call import Call
from attnfuse.ir.plan import BlockSizes, Pins, Plans

LEAVE = "unchanged"  # the candidate that leaves the source alone
PACKED, MLA = "packed_qkv", "mla"
OURS = (PACKED, MLA, *ours.KERNELS)  # the earlier one wins a tie
_SDPA_MARGIN = 1.03  # as `Device.margin`, for SDPA
_LAYERS = 25  # of a typical model. They share a mask's summaries, and cuDNN's plan for a new length
_WRITING = 16  # operators of the reference, beyond those of plain attention
SETTLING = 3  # passes over a mask of data, to give its empty rows what the source gives
_DOUBT = 0.7  # µs by which a price of ours may be off, however small the call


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
    time: float
    kernel: str  # the one of `ours.KERNELS` that runs
    plans: Plans


@dataclass(frozen=True)
class Choice:
    winner: str
    prices: Mapping[str, float] = field(default_factory=dict)
    offer: Offer | None = None  # if one of ours has won
    repeats: bool = False  # whether SDPA gets k and v repeated, as its fused kernels here take no groups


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
    time, counted = back if back and (gradients if trains is None else trains) else (0.0, {})
    return Offer(time + ours.with_summaries(priced, counted, share, problem, device, pins), priced.kernel, plans)


def merits(prices: Mapping[str, float], device: Device, names: Iterable[str]) -> dict[str, float]:
    """The prices of these candidates, with the margins by which a rewrite must win."""
    margins = {LEAVE: 1.0, "sdpa": _SDPA_MARGIN}
    return {n: prices.get(n, math.inf) * margins.get(n, device.margin) + _DOUBT * (n not in margins) for n in names}


def pose(
    call: Call, shape: Sequence[int], channels: tuple[int, int], dtype: torch.dtype, sizes: Sequence[int]
) -> Posed:
    """`shape` is that of the scores. Growing lengths are rounded, so that a step seldom pays for pricing."""
    problem, form = (
        describe(call.attention, shape, call.group, channels, dtype.itemsize, sizes),
        sdpa.for_a_door(call.attention, dtype),
    )
    problem = problem.rounded() if call.pins.lengths == "growing" else problem
    mask = elements(form.bias.axes, (*shape[:-2], problem.queries, problem.keys)) if form and form.bias else 0
    return Posed(problem, dtype, mask)


def _pytorch(call: Call, posed: Posed, source: Circumstances, device: Device) -> tuple[float, bool]:
    """The price of a call in PyTorch's operators, and whether SDPA needs k and v repeated."""
    (problem, dtype, mask), attention, pins = posed, call.attention, call.pins
    form = sdpa.for_a_door(attention, dtype)
    wide = problem if form else replace(problem, itemsize=max(problem.itemsize, 4))  # as the reference multiplies
    written = pytorch.written_out(wide, pytorch.Usage(repeats=True, training=call.gradients), device, pins)
    if form is None:
        return written + _WRITING * Host.POINTWISE * device.host * (not source.traced), False
    loads = form.bias.find("load") if form.bias else []
    shared = not source.traced and all(load.value < attention.mask.count("load") for load in loads)
    building = (1 + SETTLING * bool(form.sinks_rows and attention.mask.addends)) * (3 / _LAYERS if shared else 1.0)
    novelty, repeats = (pins.lengths == "growing") / _LAYERS, pytorch.repeats(problem, mask > 0, device)
    usage = pytorch.Usage(form.causal, mask, repeats, 0, novelty, call.gradients, building)
    return pytorch.sdpa(problem, usage, device, pins) + written * source.learns_bias, repeats


def choose(call: Call, posed: Posed, source: Circumstances, device: Device) -> Choice:
    """For an eager door, whose source is a call of SDPA.

    PyTorch gets only what our kernels cannot serve if the call trains, as SDPA's backward is wrong for a row of large
    logits. So too under dropout: a checkpoint's two runs must drop the same weights, and our draws are not SDPA's.
    """
    problem, dropout = posed.problem, call.attention.dropout
    share = 1 if source.traced else 1 / _LAYERS
    theirs, repeats = _pytorch(call, posed, source, device)
    mine = offer(problem, device, call.pins, call.gradients, share=share)
    if mine is None or (dropout and not offer(problem, device, call.pins, True)):
        return Choice("sdpa", {"sdpa": theirs}, repeats=repeats)
    copying = share * copies.realign(source.masks, device, call.pins) + copies.realign(source.biases, device, call.pins)
    prices = {mine.kernel: mine.time + copying, "sdpa": theirs}
    merit = merits(prices, device, prices)
    only_ours = source.only_ours or call.gradients or dropout or call.pins.kernel != "auto"
    if only_ours or merit[mine.kernel] < merit["sdpa"]:
        return Choice(mine.kernel, prices, mine)
    return Choice("sdpa", prices, repeats=repeats)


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
