"""Plans and prices for our own kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import BlockSizes, Plan, padded

KERNELS = ("flash", "split_kv")
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_WITHOUT_TMA = 0.93  # of the rate with it
_SUMMARY_RATE = 2e6  # elements in a µs
_LAYERS = 4  # sites that are taken to share one summary


@dataclass(frozen=True)
class Setting:
    """The circumstances of a launch."""

    blocks: BlockSizes = BlockSizes()  # noqa: RUF009 (frozen)
    cuda_graphs: bool = False
    deterministic: bool = False

    def cost(self, gpu: float, host: float) -> float:
        """The host runs ahead of the GPU, so the slower of the two sets the pace."""
        return gpu if self.cuda_graphs else max(gpu, host) + 0.01 * min(gpu, host)


class Priced(NamedTuple):
    time: float
    plan: Plan


def unfit(problem: Problem) -> str | None:
    """Why our kernels cannot serve, if they cannot."""
    if problem.itemsize not in tiles.FLASH:
        return "the Triton kernels take fp16, bf16 and fp32"
    return (
        f"the Triton kernels take heads of up to {tiles.WIDEST_HEAD}"
        if tiles.width(problem) > tiles.WIDEST_HEAD
        else None
    )


def _measured(problem: Problem) -> list[Tile]:
    return next(found for widest, found in tiles.FLASH[problem.itemsize].items() if tiles.width(problem) <= widest)


def _flash_tiles(problem: Problem, device: Device) -> Iterator[Tile]:
    for tile in _measured(problem):
        crowded = tile.plan.block_q * tiles.width(problem) >= 4096 * tile.plan.warps  # no register to spare
        if crowded and (problem.program_tiles or problem.summary) and tiles.width(problem) <= 128:
            continue
        if tile.plan.tma and device.tma:
            yield tile
        if not (crowded and tile.plan.tma and device.tma):
            yield tile._replace(plan=replace(tile.plan, tma=False), rate=tile.rate * _WITHOUT_TMA**tile.plan.tma)


def _split_tiles(problem: Problem, device: Device) -> Iterator[Tile]:
    line = tiles.width(problem) * problem.itemsize
    fastest = _measured(problem)[0]
    block_q = min(padded(problem.group * problem.queries), max(16, min(64, 32768 // (line * problem.itemsize))))
    block_kv = max(16, min(64, 16384 // line))
    rate = fastest.rate * {16: 0.3, 32: 0.4, 64: 0.8}[block_q] if problem.itemsize == 2 else fastest.rate * 0.6
    row_tiles = formulas.evaluate(formulas.ROW_TILES, problem, (block_q, block_kv, problem.group))
    for splits in _SPLITS:
        if splits == 1 or (splits * block_kv <= problem.keys and row_tiles * splits <= 4 * device.multiprocessors):
            # A fourth stage keeps more bytes in flight, and leaves a smaller last wave when there are several.
            few = row_tiles * splits <= 2 * device.multiprocessors and line >= 256 and block_q == 16
            yield Tile(Plan(block_q, block_kv, 4, 3 if few else 4, splits), rate, 1.5)


def _pinned(tile: Tile, blocks: BlockSizes) -> Tile:
    plan = replace(
        tile.plan, block_q=blocks.block_q or tile.plan.block_q, block_kv=blocks.block_kv or tile.plan.block_kv
    )
    if plan == tile.plan:
        return tile
    return Tile(replace(plan, warps=8 if plan.block_q >= 128 else 4), 0.8 * tile.rate, tile.overhead)


def _fitted(tile: Tile, problem: Problem, device: Device) -> Tile | None:
    """The tile with as many of its stages as shared memory holds."""
    for stages in range(tile.plan.stages, 0, -1):
        plan = replace(tile.plan, stages=stages)
        if tiles.shared_memory(problem, plan) <= device.shared_memory:
            return tile._replace(plan=plan, rate=tile.rate * 0.8 ** (tile.plan.stages - stages))
    return None


@lru_cache(maxsize=4096)
def price(kernel: str, problem: Problem, device: Device, setting: Setting) -> Priced | None:
    """The cheapest plan for one of `KERNELS`. None if the pinned tiles do not fit."""
    basis = replace(problem, items=1, summary=min(problem.summary, 1)) if setting.deterministic else problem
    offered = (_flash_tiles if kernel == "flash" else _split_tiles)(basis, device)
    options = [fit for tile in offered if (fit := _fitted(_pinned(tile, setting.blocks), basis, device))]
    if not options:
        return None
    tile = min(options, key=lambda tile: _time(kernel, basis, tile, device, setting))
    item_bytes = formulas.evaluate(formulas.KV_BYTES, problem) / max(problem.items, 1)
    section = problem.group * math.ceil(device.l2 / 12 / max(item_bytes, 1))
    return Priced(_time(kernel, problem, tile, device, setting), replace(tile.plan, section=section))


def _time(kernel: str, problem: Problem, tile: Tile, device: Device, setting: Setting) -> float:
    followers = (tile.plan.splits > 1) + problem.repair  # the merge and the repair
    gpu = tiles.time(problem, tile, problem.group if kernel == "split_kv" else 1, device) + followers * device.launch
    host = device.host_operator + (1 + followers) * device.host_launch + tile.plan.tma * device.host_tma
    if problem.summary:
        gpu += (device.launch + problem.summary / _SUMMARY_RATE) / _LAYERS
        host += (device.host_operator + device.host_launch) / _LAYERS
    return setting.cost(gpu, host)
