"""The time of a tiled attention kernel. A program takes `steps + overhead` steps, one for each key tile."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from attnfuse.cost_model import formulas
from attnfuse.cost_model.devices import MULTIPROCESSORS, Device
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Plan, padded


class Tile(NamedTuple):
    plan: Plan
    rate: float  # TFLOP/s in the inner loop
    overhead: float
    latency: float = 0.0  # µs of a step when its program runs alone, where that was measured


Sides = tuple[int | None, int | None]  # of a tile, where they are pinned
WIDEST_HEAD, WIDEST_SECOND = 512, 128
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)

_PROGRAM_STEP = 4.4e-6  # µs of one multiprocessor, for one instruction on one score
_ALONE = 1.5  # a program that has a multiprocessor to itself cannot hide its own latency
_TAIL = 0.32  # of the longest program, by which uneven work outlasts even work
_ROW_ROUNDS, _KEY_ROUNDS = 2.5, 0.95  # jobs for each program, in the sections of a persistent kernel
_STREAM = 0.027  # TB/s that one program reads


def key_width(problem: Problem) -> int:
    """The channels of both products, as tiles hold them."""
    return padded(problem.channels - problem.second) + (problem.second and padded(problem.second))


def width(problem: Problem) -> int:
    return max(key_width(problem), padded(problem.value_channels))


def split_counts(problem: Problem, block_q: int, block_kv: int, device: Device, pinned: int) -> Iterator[int]:
    row_tiles = formulas.total(formulas.ROW_TILES, problem, (block_q, block_kv, problem.group))
    pinned = min(pinned, _SPLITS[-1])
    most = (32 if problem.uneven else 4) * device.multiprocessors
    for splits in (pinned,) if pinned else _SPLITS:
        if splits in (1, pinned) or (splits * block_kv <= problem.keys and row_tiles * splits <= most):
            yield splits


def counts_tickets(plan: Plan, problem: Problem) -> bool:
    """Whether a persistent kernel needs a counter, which a launch of its own clears."""
    jobs = problem.items * problem.group * math.ceil(problem.queries / plan.block_q)
    return plan.family == "sm90" and plan.tma and (problem.varlen or jobs > MULTIPROCESSORS * plan.resident)


def _is_unequal(problem: Problem) -> bool:
    """Whether some jobs are longer than others."""
    return bool(problem.edges or problem.summary or problem.uneven)


def in_sections(plan: Plan, problem: Problem, device: Device, part: str = "forward") -> Plan:
    item_bytes = formulas.evaluate(formulas.KV_BYTES, problem) / max(problem.items, 1)
    room = device.l2 / (3 if problem.varlen else 12)  # a varlen batch has the keys of one sequence in use at a time
    items = room / max(item_bytes, 1)
    # A section of fewer jobs would end long after its quick ones.
    if plan.family == "sm90" and part == "dkv":
        unequal = _is_unequal(problem) and problem.low <= 1 - problem.queries
        jobs = plan.splits * math.ceil(problem.keys / plan.block_kv)
        items = _KEY_ROUNDS * device.multiprocessors / jobs if unequal else 1
        items = max(items, plan.abreast)
    elif plan.family == "sm90" and plan.tma and _is_unequal(problem):
        jobs = problem.group * math.ceil(problem.queries / plan.block_q)
        items = max(items, _ROW_ROUNDS * device.multiprocessors * plan.resident / jobs)
    return replace(plan, section=problem.group * math.ceil(items))


def time(problem: Problem, tile: Tile, packed: int, device: Device, products: float = 1) -> float:
    """The slowest of: the multiprocessors' work, the longest program's, and the memory traffic.

    `products` is the arithmetic of a step, over that of a forward step.
    """
    plan = tile.plan
    shape = plan.block_q, plan.block_kv, packed
    most = math.ceil(formulas.evaluate(formulas.MOST_STEPS, problem, shape) / plan.splits)
    channels = key_width(problem) + padded(problem.value_channels)
    rate = tile.rate * 1e6 * device.speed / MULTIPROCESSORS
    # A pass gathers once, whatever its products. In Gluon a gathered tile takes no longer than a loaded one.
    instructions = (problem.program - problem.gathering) * products + problem.gathering * (plan.family != "sm90")
    step = plan.block_q * plan.block_kv * (2 * channels / rate * products + instructions * _PROGRAM_STEP)
    if problem.uneven:
        return _uneven_time(problem, tile, packed, device, step, most)
    programs = formulas.evaluate(formulas.ROW_TILES, problem, shape) * plan.splits
    steps = formulas.mean_steps(problem, shape) / plan.splits
    waves = math.ceil(programs / device.multiprocessors)
    work = waves * (steps + tile.overhead) * step
    longest = (
        (most + tile.overhead) * (tile.latency or step * _ALONE) if programs <= device.multiprocessors else most * step
    )
    traffic = formulas.evaluate(formulas.BYTES, problem) / 1e6
    if plan.splits > 1:  # partial results are written, and read back
        traffic += 8 * problem.items * problem.group * problem.queries * problem.value_channels * plan.splits / 1e6
    # A last wave too small to fill the memory system takes as long as a full one would at its own pace.
    bandwidth = min(device.bandwidth, max(_STREAM, _STREAM * programs * programs / (waves * device.multiprocessors)))
    if programs <= device.multiprocessors:
        bandwidth = min(device.bandwidth, _STREAM * programs)
    return device.launch + max(work, longest, traffic / bandwidth + step)


def _uneven_time(problem: Problem, tile: Tile, packed: int, device: Device, step: float, most: int) -> float:
    """Programs of unequal length form no waves, and arithmetic and traffic overlap in part. Fitted to sweeps."""
    plan, work = tile.plan, 0.0
    shape = plan.block_q, plan.block_kv, packed
    for part in problem.parts():
        share = formulas.evaluate(formulas.ROW_TILES, part, shape) * plan.splits / device.multiprocessors
        steps = formulas.evaluate(formulas.STEPS, part, shape) / plan.splits + tile.overhead
        waves = part.queries * packed > plan.block_q or problem.latent  # tiles of one length, or one to a processor
        work += (math.ceil(share) if waves else share) * steps * step
    traffic = formulas.total(formulas.BYTES, problem) / 1e6 / device.bandwidth
    longest = 2 * device.launch + most * max(tile.latency or step * _ALONE, step)
    tail = _TAIL * longest * (problem.fill < 1 or problem.singles > 0)
    rows = sum(part.items * part.group * part.queries for part in problem.parts())
    merging = 5.5 * rows * problem.value_channels * plan.splits / 1e6 / device.bandwidth * (plan.splits > 1)
    return device.launch + _norm(_norm(work, traffic, 1.6) + tail, longest, 7) + merging


def _norm(a: float, b: float, power: float) -> float:
    return (a**power + b**power) ** (1 / power)
