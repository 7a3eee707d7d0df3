"""The time of a tiled attention kernel, and the tiles whose rates were measured.

A program takes `steps + overhead` steps, one for each key tile. Rates and overheads were fitted to runs on an H100.
"""

import math
from typing import NamedTuple

from attnfuse.cost_model import formulas
from attnfuse.cost_model.devices import H100, Device
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Plan, padded


class Tile(NamedTuple):
    plan: Plan
    rate: float  # TFLOP/s in the inner loop
    overhead: float


def _tile(block_q: int, block_kv: int, warps: int, stages: int, rate: float, overhead: float, tma: bool = True) -> Tile:
    return Tile(Plan(block_q, block_kv, warps, stages, tma=tma), rate, overhead)


# By bytes of an element, then by the widest head that the tiles serve. The last of each fits any GPU.
FLASH: dict[int, dict[int, list[Tile]]] = {
    2: {
        32: [_tile(64, 64, 4, 3, 340, 3.2)],
        64: [_tile(64, 64, 4, 3, 477, 3.2), _tile(64, 32, 4, 3, 387, 3.1)],
        128: [_tile(128, 64, 4, 2, 615, 2.7), _tile(64, 64, 4, 3, 565, 2.6), _tile(64, 32, 4, 3, 485, 3.0)],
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
WIDEST_HEAD = 512

_PROGRAM_STEP = 4.4e-6  # µs of one multiprocessor, for one instruction on one score
_ALONE = 1.5  # a program that has a multiprocessor to itself cannot hide its own latency
_STREAM = 0.027  # TB/s that one program reads


def width(problem: Problem) -> int:
    return max(padded(problem.channels), padded(problem.value_channels))


def shared_memory(problem: Problem, plan: Plan) -> int:
    key, value = padded(problem.channels), padded(problem.value_channels)
    extra = problem.program_tiles * plan.block_q * plan.block_kv * (plan.stages - 1)
    return (plan.block_q * key + plan.stages * plan.block_kv * (key + value) + extra) * problem.itemsize


def time(problem: Problem, tile: Tile, packed: int, device: Device) -> float:
    """The slowest of: the multiprocessors' work, the longest program's, and the memory traffic."""
    plan = tile.plan
    shape = plan.block_q, plan.block_kv, packed
    programs = formulas.evaluate(formulas.ROW_TILES, problem, shape) * plan.splits
    steps = formulas.evaluate(formulas.STEPS, problem, shape) / plan.splits
    most = math.ceil(formulas.evaluate(formulas.MOST_STEPS, problem, shape) / plan.splits)
    channels = padded(problem.channels) + padded(problem.value_channels)
    rate = tile.rate * 1e6 * device.speed / H100.multiprocessors
    step = plan.block_q * plan.block_kv * (2 * channels / rate + problem.program * _PROGRAM_STEP)
    waves = math.ceil(programs / device.multiprocessors)
    work = waves * (steps + tile.overhead) * step
    longest = (most + tile.overhead) * step * _ALONE if programs <= device.multiprocessors else most * step
    traffic = formulas.evaluate(formulas.BYTES, problem) / 1e6
    if plan.splits > 1:  # partial results are written, and read back
        traffic += 8 * problem.items * problem.group * problem.queries * problem.value_channels * plan.splits / 1e6
    # A last wave too small to fill the memory system takes as long as a full one would at its own pace.
    bandwidth = min(device.bandwidth, max(_STREAM, _STREAM * programs * programs / (waves * device.multiprocessors)))
    if programs <= device.multiprocessors:
        bandwidth = min(device.bandwidth, _STREAM * programs)
    return device.launch + max(work, longest, traffic / bandwidth + step)
