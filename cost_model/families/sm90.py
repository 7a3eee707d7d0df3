"""The tiles of the Gluon kernels for sm_90."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Sides, Tile, key_width, split_counts
from attnfuse.ir.plan import ONE_SWEEP, Pins, Plan, padded

NAME, PREFIX = "sm90", "gluon "  # the second heads the names of its timings in a profile
_RESERVED = 768  # bytes of shared memory for barriers and notes
_WIDEST_KEYS = 320  # channels of both products. With more, dk spills and its products run one at a time
# TFLOP/s in the inner loop and the steps that a job adds, by the most channels of k and v together. They were
# fitted on an H100; those of the backward hold while its rows stay in L2.
_FORWARD = {128: (503, 1.1), 256: (745, 1.0), 1024: (770, 1.2)}
_SHORT = Tile(Plan(64, 64, 4, 3, tma=True, family=NAME, buffers=2, resident=3), 420, 0.7)  # for heads of 64
_FUSED = {128: (610, 0.8), 256: (720, 2.5), 1024: (550, 2.0)}
_KEYS_ONLY = {128: (570, 0.8), ONE_SWEEP: (680, 1.5), 1024: (420, 3.0)}
_LATENT = 580, 4.0, 2.0  # and the latency of a step
_MISSES = 0.2  # by how much the backward slows once the rows of one item overflow L2
_LOADED = 0.75  # of a rate, if the program loads tiles: nothing fetches those ahead


def runs_on(device: Device) -> bool:
    return device.capability == 90 and not device.portable_only


def _serves(problem: Problem, device: Device) -> bool:
    """Its copies take whole lines of 16 bytes."""
    aligned = not (problem.channels | problem.value_channels | problem.second) % 8
    return runs_on(device) and problem.itemsize == 2 and aligned and problem.addressable


def _widths(problem: Problem, device: Device) -> tuple[int, int] | None:
    """Of the first product's tiles and of v's, if the persistent kernels serve."""
    widths = padded(problem.channels - problem.second), padded(problem.value_channels)
    fits = all(64 <= width <= 256 for width in widths) and key_width(problem) <= _WIDEST_KEYS
    return widths if fits and _serves(problem, device) and not problem.cached else None


def _allows(sides: Sides, plan: Plan) -> bool:
    return sides[0] in (None, plan.block_q) and sides[1] in (None, plan.block_kv)


def _first_that_fits(
    plans: Iterable[Plan], size: Callable[[Plan], int], rates: dict, problem: Problem, device: Device, sides: Sides
) -> list[Tile]:
    channels = key_width(problem) + padded(problem.value_channels)
    rate, overhead = next(found for most, found in rates.items() if channels <= most)
    rate *= _LOADED if problem.program_tiles and problem.program else 1
    fit = (plan for plan in plans if _allows(sides, plan) and size(plan) + _RESERVED <= device.shared_memory)
    return [Tile(plan, rate, overhead) for plan in fit][:1]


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
    both = key_width(problem) + widths[1]
    held = key_width(problem) + widths[1] * (widths[0] != widths[1])  # or the result leaves through q's buffer

    def size(plan: Plan) -> int:
        return 2 * (plan.buffers * plan.block_q * held + plan.stages * plan.block_kv * both)

    keys = (128, 64) if widths[1] <= 128 else (64,)
    plans = (_plan(128, block, *depths) for block in keys for depths in ((4, 2), (2, 2), (2, 1)))
    short = both == 128 and _allows(sides, _SHORT.plan) and not (problem.program or problem.summary)  # few registers
    return _first_that_fits(plans, size, _FORWARD, problem, device, sides) + [_SHORT] * short


def by_keys(problem: Problem, device: Device, pins: Pins, fused: bool) -> list[Tile]:
    """A fused pass needs dq to be two blocks of 64 x 64, and a third for a second product."""
    if (widths := _widths(problem, device)) is None:
        return []
    both = key_width(problem) + widths[1]
    rows = 128 if both == 128 else 64 if both <= ONE_SWEEP else 32
    if fused and (rows * widths[0] != 2 * 64 * 64 or key_width(problem) - widths[0] not in (0, 64) or rows < 64):
        return []
    if fused and 2 * problem.queries * (1 - problem.singles) < rows:  # its sums, in whole tiles, would dwarf dq
        return []

    def size(plan: Plan) -> int:
        tiles = (plan.buffers * plan.block_kv + plan.stages * rows) * both + fused * 2 * plan.block_kv * rows
        return 2 * tiles + 4 * (plan.stages * 2 * rows + fused * 2 * 64 * 64)

    plans = (_plan(rows, 128, *depths) for depths in ((2, 2), (2, 1)))
    streamed = problem.group * problem.queries * (2 * both + 4 * key_width(problem) * fused)
    slower = 1 + _MISSES * min(math.sqrt(streamed / device.l2), 1)
    found = _first_that_fits(plans, size, _FUSED if fused else _KEYS_ONLY, problem, device, pins.blocks.of("dkv"))
    return [tile._replace(rate=tile.rate / slower) for tile in found]


def _latent(problem: Problem, device: Device, sides: Sides, splits: Iterable[int]) -> list[Tile]:
    plan = Plan(64, 64, 8, 2, family=NAME)
    suits = problem.latent and padded(problem.value_channels) == 512 and problem.second <= 64 and _allows(sides, plan)
    return [Tile(replace(plan, splits=count), *_LATENT) for count in splits if suits and _serves(problem, device)]
