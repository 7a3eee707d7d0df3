"""The time of a tiled attention kernel, and the tiles whose rates were measured.

A program takes `steps + overhead` steps, one for each key tile. Rates and overheads were fitted to runs on an H100,
but for the smallest tiles and the backward's widest heads, which are estimates.
"""

import math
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


def _tile(block_q: int, block_kv: int, warps: int, stages: int, rate: float, overhead: float, tma: bool = True) -> Tile:
    return Tile(Plan(block_q, block_kv, warps, stages, tma=tma), rate, overhead)


# By bytes of an element, then by the widest head that the tiles serve.
Table = dict[int, dict[int, list[Tile]]]
FLASH: Table = {
    2: {
        32: [_tile(64, 64, 4, 3, 340, 3.2)],
        64: [_tile(64, 64, 4, 3, 477, 3.2), _tile(64, 32, 4, 3, 387, 3.1)],
        128: [_tile(128, 64, 4, 2, 615, 2.7), _tile(64, 64, 4, 3, 565, 2.6), _tile(64, 32, 4, 3, 485, 3.0)],
        192: [_tile(128, 64, 8, 3, 555, 2.7), _tile(64, 64, 4, 2, 505, 2.7), _tile(64, 32, 4, 2, 440, 4.0)],
        256: [_tile(128, 64, 8, 2, 600, 2.7), _tile(64, 32, 4, 2, 480, 4.0), _tile(32, 32, 4, 2, 170, 3.0)],
        512: [_tile(64, 32, 8, 2, 205, 3.0), _tile(32, 32, 4, 2, 170, 3.0), _tile(16, 16, 4, 2, 60, 3.0)],
    },
    4: {
        64: [_tile(128, 64, 8, 2, 55, 1.5), _tile(64, 64, 4, 2, 49, 1.5), _tile(32, 32, 4, 2, 35, 1.5, False)],
        128: [_tile(32, 32, 4, 2, 40, 1.5, False), _tile(16, 32, 4, 2, 31, 1.5, False)],
        256: [_tile(16, 32, 4, 2, 30, 1.5, False), _tile(16, 16, 4, 2, 20, 1.5, False)],
        512: [_tile(16, 16, 4, 1, 10, 1.5, False)],
    },
}
_FP32_BACKWARD = {
    64: [_tile(32, 32, 4, 2, 36, 1.5, False)],
    128: [_tile(32, 32, 4, 2, 33, 1.5, False), _tile(16, 32, 4, 2, 27, 1.5, False)],
    512: [_tile(16, 16, 4, 2, 12, 1.5, False)],
}
DKV: Table = {
    2: {
        64: [_tile(32, 64, 4, 3, 470, 3.0), _tile(64, 64, 4, 3, 480, 3.0)],
        128: [_tile(64, 64, 4, 2, 608, 0.7), _tile(32, 64, 4, 3, 547, 1.6)],
        192: [_tile(32, 64, 4, 3, 565, 1.6), _tile(32, 32, 4, 2, 195, 1.0)],
        256: [_tile(64, 64, 8, 2, 384, 0.7), _tile(32, 32, 4, 2, 40, 1.0)],  # the second spills
        512: [_tile(16, 32, 8, 2, 80, 1.0), _tile(16, 16, 4, 2, 50, 1.0)],
    },
    4: _FP32_BACKWARD,
}
DQ: Table = {
    2: {
        64: [_tile(64, 64, 4, 3, 650, 3.0), _tile(64, 32, 4, 3, 633, 5.8)],
        128: [_tile(128, 64, 8, 3, 800, 5.5), _tile(64, 64, 4, 2, 593, 0.6)],
        192: [_tile(128, 64, 8, 3, 700, 5.5), _tile(64, 32, 4, 3, 570, 5.0)],
        256: [_tile(128, 32, 8, 3, 668, 5.0), _tile(64, 64, 4, 2, 490, 1.0), _tile(32, 32, 4, 2, 170, 1.0)],
        512: [_tile(32, 32, 8, 2, 120, 1.0), _tile(16, 16, 4, 2, 50, 1.0)],
    },
    4: _FP32_BACKWARD,
}
FUSED: Table = {
    2: {
        64: [_tile(64, 64, 4, 3, 363, 2.0)],
        128: [_tile(32, 64, 4, 3, 335, 1.0)],
        256: [_tile(32, 64, 8, 2, 195, 1.0)],
        512: [_tile(16, 16, 4, 2, 35, 1.0)],
    },
    4: _FP32_BACKWARD,
}
# For a latent of 512 in half precision. One program fills a multiprocessor's shared memory, or two of the second kind.
LATENT = [
    Tile(Plan(16, 64, 4, 3), 184, 5.0, 1.6),
    Tile(Plan(16, 32, 4, 3), 185, 7.0, 1.3),
    Tile(Plan(64, 64, 8, 2), 318, 4.5, 3.7),
]
WIDEST_HEAD, WIDEST_SECOND = 512, 128

_PROGRAM_STEP = 4.4e-6  # µs of one multiprocessor, for one instruction on one score
_ALONE = 1.5  # a program that has a multiprocessor to itself cannot hide its own latency
_WITHOUT_TMA = 0.93  # of the rate with it
_GATHERED = 0.6  # likewise, for keys that are read row by row from a cache
_HALVED, _FMA = 0.8, 0.25  # estimates of the same, for half of a tile, and for fp32 without the tensor cores
_TAIL = 0.32  # of the longest program, by which uneven work outlasts even work
_ROW_ROUNDS, _KEY_ROUNDS = 2.5, 0.95  # jobs for each program, in the sections of a persistent kernel
_STREAM = 0.027  # TB/s that one program reads


def key_width(problem: Problem) -> int:
    """The channels of both products, as tiles hold them."""
    return padded(problem.channels - problem.second) + (problem.second and padded(problem.second))


def width(problem: Problem) -> int:
    return max(key_width(problem), padded(problem.value_channels))


def shared_memory(problem: Problem, plan: Plan, device: Device, part: str = "", fused: bool = False) -> int:
    """For the forward pass, or the backward's "_dkv" or "_dq". Fitted to what Triton allocates."""
    keys, values = key_width(problem), padded(problem.value_channels)
    both = keys + values * bool(part or not problem.latent)
    held, streamed = (plan.block_kv, plan.block_q) if part == "_dkv" else (plan.block_q, plan.block_kv)
    size = held * (both if part else keys) + problem.program_tiles * held * streamed * (plan.stages - 1)
    if device.hopper:  # tiles too short for its asynchronous products are read into registers, which frees a buffer
        size += max(plan.stages - (not part and held < 64 and problem.itemsize == 2), 1) * streamed * both
    elif device.tensor_memory and held >= 64:
        transposed = {"": 2 * values * problem.latent, "_dkv": both, "_dq": keys}[part]
        size += streamed * (plan.stages * both + transposed)
    else:
        size += max(plan.stages - 1, bool(part)) * streamed * both + _scratch(problem, plan, part, fused)
    return size * problem.itemsize


def _scratch(problem: Problem, plan: Plan, part: str, fused: bool) -> int:
    """Of `mma.sync`, whose factors pass through shared memory into registers. In fp32 each is cut in two for that."""
    rows, columns, keys, values = plan.block_q, plan.block_kv, key_width(problem), padded(problem.value_channels)
    widest, single = max(padded(problem.channels - problem.second), values), plan.stages == 1
    if plan.fma and problem.itemsize == 4:
        return columns * (keys * fused if part else widest)
    if problem.itemsize == 2:
        if part:
            return max((1 + (part == "_dkv")) * rows * columns, single * rows * widest, fused * columns * keys)
        return rows * columns + single * columns * widest * (1 + problem.latent)
    if part == "_dkv":
        return (columns + rows * (rows != columns)) * widest + 2 * fused * columns * keys
    if part == "_dq":
        return rows * (widest if single else keys + values)
    return rows * keys + columns * widest + 2 * rows * columns * (rows < 64 and not single)


def measured(table: Table, problem: Problem) -> list[Tile]:
    return next(
        found for widest, found in table[problem.itemsize].items() if min(width(problem), WIDEST_HEAD) <= widest
    )


def offer(table: Table, problem: Problem, device: Device, pins: tuple[int | None, int | None], part: str) -> list[Tile]:
    """The tiles of a table that suit a problem, with and without TMA."""
    found = []
    for tile in measured(table, problem):
        plan = tile.plan
        if part == "_dkv":  # tiles that leave no register to spare spill under a program, or a mask that branches
            crowded = plan.block_q * plan.block_kv * width(problem) == 64 * 64 * 128 and plan.warps == 4
            busy = problem.program or problem.ragged or (problem.summary and not problem.program_tiles)
        else:
            crowded = plan.block_q * width(problem) >= 4096 * plan.warps and width(problem) <= 128
            busy = problem.program_tiles or problem.summary or problem.dropout
        if crowded and busy:
            continue
        if problem.cached:
            found += [tile._replace(plan=replace(plan, tma=False), rate=tile.rate * _GATHERED)] * (not crowded)
            continue
        if plan.tma and device.hopper:
            found.append(tile)
        if not (crowded and plan.tma and device.hopper):
            found.append(tile._replace(plan=replace(plan, tma=False), rate=tile.rate * _WITHOUT_TMA**plan.tma))
    return resolve(found, problem, device, pins, part, table is FUSED)


def resolve(
    offered: list[Tile],
    problem: Problem,
    device: Device,
    pins: tuple[int | None, int | None],
    part: str,
    fused: bool = False,
) -> list[Tile]:
    """The one place where pinned sizes meet the defaults: a size that is not pinned is the offered tile's own.

    A tile keeps as many of its stages as shared memory holds. If that is none, it shrinks, or is dropped if it is
    pinned. The very smallest is kept in any case, as a launch can still cut v.
    """
    plans = [replace(t.plan, block_q=pins[0] or t.plan.block_q, block_kv=pins[1] or t.plan.block_kv) for t in offered]
    exact = [tile for tile, plan in zip(offered, plans, strict=True) if tile.plan == plan]
    resized = [
        Tile(
            replace(plan, warps=8 if max(plan.block_q, plan.block_kv) >= 128 else plan.warps), 0.8 * t.rate, t.overhead
        )
        for t, plan in zip(offered, plans, strict=True)
    ]

    def fit(tile: Tile) -> Tile | None:
        for stages in range(tile.plan.stages, 0, -1):
            plan = replace(tile.plan, stages=stages)
            if shared_memory(problem, plan, device, part, fused) <= device.shared_memory:
                return tile._replace(plan=plan, rate=tile.rate * 0.8 ** (tile.plan.stages - stages))
        if any(pins) or device.hopper:  # the tables have Hopper's smaller tiles, with their measured rates
            # A pin is refused only if its operands alone are too large. The rest is for the compiler to say.
            bare = shared_memory(problem, plan, replace(device, hopper=True), part) <= device.shared_memory
            return tile._replace(plan=plan, rate=tile.rate * 0.8**tile.plan.stages) if bare else None
        if (smaller := tile.plan.smaller()) is None:
            return tile._replace(plan=plan)
        return fit(Tile(smaller, tile.rate * (_FMA if smaller.fma else _HALVED), tile.overhead))

    return [found for tile in exact or resized if (found := fit(tile))]


def counts_tickets(plan: Plan, problem: Problem) -> bool:
    """Whether a persistent kernel needs a counter, which a launch of its own clears."""
    return plan.gluon and plan.tma and bool(problem.edges or problem.summary or problem.ragged)


def in_sections(plan: Plan, problem: Problem, device: Device, part: str = "") -> Plan:
    item_bytes = formulas.evaluate(formulas.KV_BYTES, problem) / max(problem.items, 1)
    room = device.l2 / (3 if problem.ragged else 12)  # a ragged batch has the keys of one sequence in use at a time
    items = room / max(item_bytes, 1)
    # A section of fewer jobs would end long after its quick ones.
    if plan.gluon and part == "_dkv":
        unequal = counts_tickets(plan, problem) and problem.low <= 1 - problem.queries
        items = _KEY_ROUNDS * device.multiprocessors / math.ceil(problem.keys / plan.block_kv) if unequal else 1
    elif counts_tickets(plan, problem):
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
    instructions = (problem.program - problem.gathering) * products + problem.gathering * (not plan.gluon)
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
