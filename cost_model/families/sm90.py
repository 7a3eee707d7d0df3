"""The tiles of the Gluon kernels for sm_90."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from attnfuse.cost_model import formulas
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Sides, Tile, key_width, split_counts
from attnfuse.ir.plan import ONE_SWEEP, WIDEST_PIECE, Pins, Plan, padded, pieces

NAME, PREFIX = "sm90", "gluon "  # the second heads the names of its timings in a profile
RESERVED = 768  # bytes of shared memory for barriers and notes
_NARROW = 16  # channels, up to which the portable kernels serve
# TFLOP/s in the inner loop and the steps that a job adds, by the most channels of k and v together. They were
# fitted on an H100; those of the backward hold while its rows stay in L2.
_FORWARD = {64: (335, 1.1), 96: (405, 1.1), 128: (560, 1.1), 160: (590, 1.1), 192: (640, 1.1), 256: (790, 1.0)}
_FORWARD |= {576: (840, 1.2), 1024: (425, 1.2)}
_SHORT = Tile(Plan(64, 64, 4, 3, tma=True, family=NAME, buffers=2, resident=3), 500, 0.7)  # for heads of 64
_WINDOW = 1024  # keys, up to which it also serves a program that gathers
_FUSED = {64: (400, 0.8), 96: (480, 0.8), 128: (625, 0.8), 192: (610, 1.5), 256: (720, 2.5), 1024: (550, 2.0)}
_KEYS_ONLY = {64: (340, 0.8), 96: (430, 0.8), 128: (570, 0.8), 192: (600, 1.5), 576: (690, 1.5), 1024: (310, 3.0)}
_LATENT = 580, 4.0, 2.0  # and the latency of a step
_MISSES = 0.2  # by how much the backward slows once the rows of one item overflow L2
_HOP, _ORDERED = 1.5, 0.98  # steps by which a job follows another in an ordered sum, and the share of the rate
_SUMMARY = 1.0  # steps for which a job waits to read its record
_PAGED = 0.87  # of a rate, over a cache
LOADED = 0.75  # of a rate, if the program loads tiles: nothing fetches those ahead


def runs_on(device: Device) -> bool:
    return device.capability == 90 and not device.portable_only


def can_copy(problem: Problem, device: Device) -> bool:
    """Its copies take whole lines of 16 bytes."""
    aligned = not (problem.channels | problem.value_channels | problem.second) * problem.kv_itemsize % 16
    return runs_on(device) and problem.itemsize == 2 and aligned and problem.addressable


def _serves(problem: Problem, device: Device) -> bool:
    return can_copy(problem, device) and not problem.fp8_kv


def _widths(problem: Problem, device: Device) -> tuple[list[int], list[int]] | None:
    """Of the pieces of k and of v, if the persistent kernels serve."""
    first = problem.channels - problem.second
    keys = (first, problem.second) if problem.second else pieces(first)
    fits = keys[0] <= WIDEST_PIECE and min(first, problem.value_channels) > _NARROW and _serves(problem, device)
    return (list(map(padded, keys)), list(map(padded, pieces(problem.value_channels)))) if fits else None


def allows(sides: Sides, plan: Plan) -> bool:
    return sides[0] in (None, plan.block_q) and sides[1] in (None, plan.block_kv)


def _first_that_fits(
    plans: Iterable[Plan], size: Callable[[Plan], int], rates: dict, problem: Problem, device: Device, sides: Sides
) -> list[Tile]:
    """The rates are those of the pieces. Prices count the channels as the portable kernels pad them."""
    channels = sum(map(sum, _widths(problem, device) or ()))
    rate, overhead = next(found for most, found in rates.items() if channels <= most)
    rate *= (key_width(problem) + padded(problem.value_channels)) / channels
    rate *= LOADED if problem.program_tiles > bool(problem.bias) and problem.program else 1
    rate *= _PAGED if problem.cached else 1
    overhead += _SUMMARY * bool(problem.summary)
    fit = (plan for plan in plans if allows(sides, plan) and size(plan) + RESERVED <= device.shared_memory)
    return [Tile(plan, rate, overhead) for plan in islice(fit, 1)]


def _plan(block_q: int, block_kv: int, stages: int, buffers: int) -> Plan:
    return Plan(block_q, block_kv, 8, stages, tma=True, family=NAME, buffers=buffers)


def forward(kernel: str, problem: Problem, device: Device, pins: Pins) -> list[Tile]:
    sides = pins.blocks.of("forward")
    if kernel == "flash":
        return _flash(problem, device, sides)
    return _latent(problem, device, sides, split_counts(problem, 64, 64, device, pins.splits))


def _flash(problem: Problem, device: Device, sides: Sides) -> list[Tile]:
    if (widths := _widths(problem, device)) is None:
        return []
    keys, values = widths
    values = values[:1] if sum(values) > WIDEST_PIECE else values  # the rest takes another launch
    apart = sum(width for width, own in zip(values, (*keys, 0), strict=False) if width != own)  # or it leaves as q came

    def size(plan: Plan) -> int:
        streamed = 2 * (sum(keys) + sum(values)) + plan.block_q * problem.bias
        return 2 * plan.buffers * plan.block_q * (sum(keys) + apart) + plan.stages * plan.block_kv * streamed

    blocks = (128, 64, 32) if sum(values) <= 128 else (64, 32)
    gathers = bool(problem.gathering and not problem.bias and problem.keys % 128)
    blocks = blocks[-2:] if gathers else blocks  # or it spills
    plans = (_plan(128, block, *depths) for block in blocks for depths in ((4, 2), (3, 2), (2, 2), (2, 1)))
    plain = not (problem.program or problem.summary or problem.cached)  # it has few registers
    short = _SHORT._replace(plan=replace(_SHORT.plan, block_kv=32), rate=_SHORT.rate * LOADED) if gathers else _SHORT
    window = problem.keys <= _WINDOW and not problem.cached
    suits = keys == values == [64] and allows(sides, short.plan) and (plain or (gathers and window))
    return _first_that_fits(plans, size, _FORWARD, problem, device, sides) + [short] * suits


def by_keys(problem: Problem, device: Device, pins: Pins, fused: bool) -> list[Tile]:
    """In a fused pass, all the blocks of dq but the last are equally wide."""
    if (widths := _widths(problem, device)) is None or problem.cached:
        return []
    keys, both = widths[0], sum(map(sum, widths))
    blocks = {min(width, 64) for width in keys}
    if fused and (both > ONE_SWEEP or keys[0] > 128 or sum(keys[1:]) > min(keys[0], 64)):
        return []

    def size(plan: Plan) -> int:
        rows, scores = plan.block_q, plan.block_q * plan.block_kv
        tiles = 2 * (plan.buffers * plan.block_kv + plan.stages * rows) * both
        handed = 4 * scores * (fused or both > ONE_SWEEP) + 512 * sum(blocks) * fused
        return tiles + handed + plan.stages * (8 * rows + scores * problem.bias)

    if both > ONE_SWEEP:
        plans = [_plan(rows, 64, stages, 1) for rows in (64, 32, 16) for stages in (4, 3, 2)]
    else:
        heights = (128, 64) if both <= 128 and len(blocks) == len(keys) else (64,)
        deep = ((3, 2), (3, 1) if problem.dropout else (2, 2), (2, 1))  # under dropout, a third stage gains 2%
        plans = [_plan(rows, 128, *depths) for rows in heights for depths in deep]
    if fused:  # its sums, in whole tiles, must not dwarf dq
        plans = [plan for plan in plans if 2 * problem.queries * (1 - problem.singles) >= plan.block_q]
    streamed = problem.group * problem.queries * (2 * both + 4 * sum(keys) * fused)
    slower = 1 + _MISSES * min(math.sqrt(streamed / device.l2), 1)
    found = _first_that_fits(plans, size, _FUSED if fused else _KEYS_ONLY, problem, device, pins.blocks.of("dkv"))
    if fused and pins.in_order:
        found = [_in_order(tile, problem, device) for tile in found]
    return [tile._replace(rate=tile.rate / slower) for tile in found]


def _in_order(tile: Tile, problem: Problem, device: Device) -> Tile:
    """A job starts late enough not to wait for that of the keys before, if those of other items come in between."""
    steps = problem.group * formulas.evaluate(formulas.PAIRS, problem) / problem.keys / tile.plan.block_q
    abreast = math.ceil(_HOP * device.multiprocessors / (steps + tile.overhead))
    return tile._replace(plan=replace(tile.plan, abreast=abreast), rate=tile.rate * _ORDERED)


def _latent(problem: Problem, device: Device, sides: Sides, splits: Iterable[int]) -> list[Tile]:
    plan = Plan(64, 64, 8, 2, family=NAME)
    suits = problem.latent and padded(problem.value_channels) == 512 and problem.second <= 64 and allows(sides, plan)
    return [Tile(replace(plan, splits=count), *_LATENT) for count in splits if suits and _serves(problem, device)]
