"""Plans and prices for our own forward kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import formulas, hopper, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import ON_THE_GPU, Setting
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import BackwardPlan, Plan, padded

KERNELS = ("flash", "split_kv")
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
# Where lengths are data: rows, warps, stages, then the share of `flash`'s rate, the overhead and the latency.
_UNEVEN = (
    (16, 4, 2, 0.62, 3.3, 1.64),
    (16, 4, 3, 0.56, 5.1, 1.19),
    (32, 4, 3, 0.22, 0.6, 1.65),
    (64, 4, 3, 0.52, 3.4, 1.10),
    (128, 8, 3, 0.60, 3.0, 1.02),  # pays by 6% for a lone chunk, and loses as much with decodes beside it
)
# A decode step under a mask of data reads a static cache, of which our kernels skip at least this share on average.
_DECODING, _UNFILLED = 8, 0.12
_SUMMARY_RATE = 2e6  # elements in a µs


class Priced(NamedTuple):
    time: float
    plan: Plan
    kernel: str
    gpu: float  # the parts of `time`
    host: float


def runs_as(kernel: str, latent: bool) -> str:
    """Which of `KERNELS` an operator launches. `latent` is the description's."""
    return {"packed_qkv": "flash", "mla": "split_kv" if latent else "flash"}.get(kernel, kernel)


def unfit(problem: Problem) -> str | None:
    """Why our kernels cannot serve, if they cannot."""
    if problem.itemsize not in tiles.FLASH:
        return "the Triton kernels take fp16, bf16 and fp32"
    if max(problem.channels - problem.second, problem.value_channels) > tiles.WIDEST_HEAD:
        return f"the Triton kernels take heads of up to {tiles.WIDEST_HEAD}"
    if problem.second > tiles.WIDEST_SECOND:
        return f"the Triton kernels take a second product of up to {tiles.WIDEST_SECOND} channels"
    return None


def _splits(problem: Problem, block_q: int, block_kv: int, device: Device, pinned: int) -> Iterator[int]:
    row_tiles = formulas.total(formulas.ROW_TILES, problem, (block_q, block_kv, problem.group))
    most = (32 if problem.uneven else 4) * device.multiprocessors
    for splits in (pinned,) if pinned else _SPLITS:
        if splits in (1, pinned) or (splits * block_kv <= problem.keys and row_tiles * splits <= most):
            yield splits


def _split_tiles(problem: Problem, device: Device, pinned: int) -> Iterator[Tile]:
    line = padded(tiles.width(problem)) * problem.itemsize
    fastest = tiles.measured(tiles.FLASH, problem)[0].rate * (1 if problem.itemsize == 2 else 0.75)
    tallest = max(16, min(64, 32768 // (line * problem.itemsize)))
    block_q, block_kv = min(padded(problem.group * problem.queries), tallest), max(16, min(64, 16384 // line))
    row_tiles = formulas.total(formulas.ROW_TILES, problem, (block_q, block_kv, problem.group))
    for splits in _splits(problem, block_q, block_kv, device, pinned):
        if problem.latent and problem.itemsize == 2 and tiles.width(problem) >= 512:
            yield from (tile._replace(plan=replace(tile.plan, splits=splits)) for tile in tiles.LATENT)
        elif problem.uneven:
            heights = {16: (16,), 32: (32, min(64, tallest)), 64: (64, 128 if line <= 256 else 64)}[block_q]
            for rows, warps, stages, share, overhead, latency in (row for row in _UNEVEN if row[0] in heights):
                yield Tile(Plan(rows, block_kv, warps, stages, splits), fastest * share, overhead, latency)
        else:
            # A fourth stage keeps more bytes in flight, and leaves a smaller last wave when there are several.
            few = row_tiles * splits <= 2 * device.multiprocessors and line >= 256 and block_q == 16
            few |= block_q == 64 and row_tiles * splits > device.multiprocessors  # two programs then share each
            share = {16: 0.3, 32: 0.4, 64: 0.8}[block_q] if problem.itemsize == 2 else 0.8
            yield Tile(Plan(block_q, block_kv, 4, 3 if few else 4, splits), fastest * share, 1.5)


def _best_tile(kernel: str, gluon: bool, problem: Problem, device: Device, setting: Setting) -> Tile | None:
    pins, splits = setting.blocks.of(""), min(setting.splits, _SPLITS[-1])
    if kernel == "flash":
        options = hopper.flash(problem, device, pins) if gluon else tiles.offer(tiles.FLASH, problem, device, pins, "")
    elif gluon:
        options = hopper.latent(problem, device, pins, _splits(problem, 64, 64, device, splits))
    else:
        options = tiles.resolve(list(_split_tiles(problem, device, splits)), problem, device, pins, "")
    return min(options, key=lambda tile: setting.cost(*_times(kernel, problem, tile, device), device), default=None)


def _times(kernel: str, problem: Problem, tile: Tile, device: Device) -> tuple[float, float]:
    """The GPU's and the host's."""
    # The merge, the repair, and what clears the counter of tickets.
    followers = (tile.plan.splits > 1) + problem.repair + tiles.counts_tickets(tile.plan, problem)
    gpu = tiles.time(problem, tile, problem.group if kernel == "split_kv" else 1, device) + followers * device.launch
    return gpu, Host.OPERATOR + (1 + followers) * Host.LAUNCH + tile.plan.tma * Host.TMA


def _estimate(kernel: str, problem: Problem, tile: Tile, device: Device) -> Estimate:
    return Estimate(_times(kernel, problem, tile, device)[0], tile.plan, problem.group if kernel == "split_kv" else 1)


def _formula(family: str, problem: Problem, _: int, device: Device) -> Estimate | None:
    kernel, gluon = hopper.parse(family)
    tile = None if unfit(problem) else _best_tile(kernel, gluon, problem, device, ON_THE_GPU)
    return tile and _estimate(kernel, problem, tile, device)


@lru_cache(maxsize=4096)
def price(kernel: str, problem: Problem, device: Device, setting: Setting) -> Priced | None:
    """The cheapest plan for one of `KERNELS`. None if the pinned tiles do not fit."""
    return hopper.choose(lambda gluon, sizes: _price(kernel, gluon, sizes, device, setting), problem, setting)


def _price(kernel: str, gluon: bool, problem: Problem, device: Device, setting: Setting) -> Priced | None:
    tile = _best_tile(kernel, gluon, setting.basis(problem), device, setting)
    if tile is None:
        return None
    gpu = corrected(
        _formula, hopper.family(kernel, gluon), problem, 0, _estimate(kernel, problem, tile, device), device
    )
    host = _times(kernel, problem, tile, device)[1]
    # Unsplit and over many queries, it is `flash` without the copy engine and without the slowest tiles first.
    like_flash = kernel == "split_kv" and tile.plan.splits == 1 and problem.queries > 4 * tile.plan.block_q
    if (
        like_flash
        and not (problem.uneven or problem.latent)
        and (flash := _price("flash", False, problem, device, ON_THE_GPU))
    ):
        gpu = max(gpu, 1.03 * flash.time)
    if problem.summary and problem.queries <= _DECODING and not problem.uneven:
        gpu -= _UNFILLED * max(gpu - 3 * device.launch, 0)
    return Priced(setting.cost(gpu, host, device), tiles.in_sections(tile.plan, problem, device), kernel, gpu, host)


def cheapest(kernels: Sequence[str], problem: Problem, device: Device, setting: Setting) -> Priced | None:
    """The best of these kernels. Pinned splits rule out `flash`, and a deterministic choice ignores the batch."""
    basis = setting.basis(problem)
    names = ["split_kv"] if setting.splits > 1 and "split_kv" in kernels else kernels
    found = [priced for name in names if (priced := price(name, basis, device, setting))]

    def with_checks(priced: Priced) -> float:
        apart = problem.uneven and priced.plan.checks_apart and not tiles.counts_tickets(priced.plan, problem)
        return priced.time + apart * device.follow

    return price(min(found, key=with_checks).kernel, problem, device, setting) if found else None


def _is_surveyed(problem: Problem) -> bool:
    return problem.summary >= problem.queries * problem.keys > problem.keys


def _summary_formula(_: str, problem: Problem, mask: int, device: Device) -> Estimate:
    """A program walks along the keys, unless the mask differs between rows: then a survey comes first."""
    walk = device.launch if _is_surveyed(problem) else problem.keys / 1100
    return Estimate(device.launch + walk + problem.summary / _SUMMARY_RATE)


def _count_summaries(priced: Priced, back: BackwardPlan | None) -> int:
    """The pass for dq reads `flash`'s summary if their tiles are the same."""
    if back is None or back.dq is None:
        return 1 if back is None else 2
    same = (back.dq.block_q, back.dq.block_kv) == (priced.plan.block_q, priced.plan.block_kv)
    return 2 if same and priced.kernel == "flash" else 3


def with_summaries(
    priced: Priced, back: BackwardPlan | None, share: float, problem: Problem, device: Device, setting: Setting
) -> float:
    """The price of a kernel, and of a `share` of the summaries that it and its backward need of their mask."""
    if not problem.summary:
        return priced.time
    count = share * _count_summaries(priced, back)
    alone = corrected(_summary_formula, "summary", problem, 0, _summary_formula("", problem, 0, device), device)
    gpu, host = max(alone - device.launch + device.follow, 0), Host.OPERATOR + Host.LAUNCH * (1 + _is_surveyed(problem))
    return setting.cost(priced.gpu + count * gpu, priced.host + count * host, device)
