"""Plans and prices for our own forward kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import families, formulas, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.cost import FREE, Cost
from attnfuse.cost_model.devices import ON_THE_GPU, Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import Pins, Plan, Plans

KERNELS = ("flash", "split_kv")
# A decode step under a mask of data reads a static cache, of which our kernels skip at least this share on average.
_DECODING, _UNFILLED = 8, 0.12
_PEAK = 6.3  # TFLOP/s of one multiprocessor, in the fastest forward in 16 bits that was timed on an H100
_SUMMARY_RATE = 2e6  # elements in a µs


class PricedForward(NamedTuple):
    pace: float
    cost: Cost
    plan: Plan
    kernel: str


def runs_as(kernel: str, latent: bool) -> tuple[str, ...]:
    """Those of `KERNELS` that an operator may launch. `latent` is the description's."""
    if kernel in ("cheapest", "auto"):
        return KERNELS
    return (
        {"packed_qkv": "flash", "sparse": "split_kv", "mla": "split_kv" if latent else "flash"}.get(kernel, kernel),
    )


def unfit(problem: Problem) -> str | None:
    """Why our kernels cannot serve, if they cannot."""
    if problem.itemsize not in (2, 4):
        return "the Triton kernels take fp16, bf16 and fp32"
    if max(problem.channels - problem.second, problem.value_channels) > tiles.WIDEST_HEAD:
        return f"the Triton kernels take heads of up to {tiles.WIDEST_HEAD}"
    if problem.second > tiles.WIDEST_SECOND:
        return f"the Triton kernels take a second product of up to {tiles.WIDEST_SECOND} channels"
    return None


def _best_tile(kernel: str, family: str, problem: Problem, device: Device, pins: Pins) -> Tile | None:
    options = families.FAMILIES[family].forward(kernel, problem, device, pins)
    return min(options, key=lambda tile: device.pace(*_times(kernel, problem, tile, device), pins), default=None)


def _times(kernel: str, problem: Problem, tile: Tile, device: Device) -> tuple[float, float]:
    """The GPU's and the host's."""
    # The merge, the repair, and what clears the counter of tickets.
    followers = (tile.plan.splits > 1) + problem.repair + tiles.counts_tickets(tile.plan, problem)
    gpu = tiles.time(problem, tile, problem.group if kernel == "split_kv" else 1, device) + followers * device.launch
    before = families.fp8.preparing(problem, device) if tile.plan.fp8 else FREE
    return gpu + before.time, before.host + Host.OPERATOR + (1 + followers) * Host.LAUNCH + tile.plan.tma * Host.TMA


def _estimate(kernel: str, problem: Problem, tile: Tile, device: Device) -> Estimate:
    return Estimate(_times(kernel, problem, tile, device)[0], tile.plan, problem.group if kernel == "split_kv" else 1)


def _formula(filed: str, problem: Problem, _: int, device: Device) -> Estimate | None:
    kernel, family = families.parse(filed)
    tile = None if unfit(problem) else _best_tile(kernel, family, problem, device, ON_THE_GPU)
    return tile and _estimate(kernel, problem, tile, device)


@lru_cache(maxsize=4096)
def price(kernel: str, problem: Problem, device: Device, pins: Pins) -> PricedForward | None:
    """The cheapest plan for one of `KERNELS`. None if the pinned tiles do not fit."""
    return families.cheapest(lambda family, sizes: _price(kernel, family, sizes, device, pins), problem, pins)


def _price(kernel: str, family: str, problem: Problem, device: Device, pins: Pins) -> PricedForward | None:
    tile = _best_tile(kernel, family, problem.basis(pins), device, pins)
    if tile is None:
        return None
    estimate, host = _estimate(kernel, problem, tile, device), _times(kernel, problem, tile, device)[1]
    cost = corrected(_formula, families.filed_as(kernel, family), problem, 0, estimate, device) + Cost(host=host)
    if family == families.sm90.NAME:  # far from the timings, a correction may exceed what the matrix units can do
        least = formulas.total(formulas.FLOPS, problem) / (_PEAK * device.speed * device.multiprocessors * 1e6)
        cost = replace(cost, kernels=max(cost.kernels, least))
    # Unsplit and over many queries, it is `flash` without the copy engine and without the slowest tiles first.
    like_flash = kernel == "split_kv" and tile.plan.splits == 1 and problem.queries > 4 * tile.plan.block_q
    if (
        like_flash
        and not (problem.uneven or problem.latent)
        and (flash := _price("flash", "portable", problem, device, ON_THE_GPU))
    ):
        cost = replace(cost, kernels=max(cost.kernels, 1.03 * flash.cost.kernels))
    if problem.summary and problem.queries <= _DECODING and not problem.uneven:
        cost += Cost(around=-_UNFILLED * max(cost.kernels - 3 * device.launch, 0))
    return PricedForward(
        device.pace(cost.time, host, pins), cost, tiles.in_sections(tile.plan, problem, device), kernel
    )


def cheapest(kernels: Sequence[str], problem: Problem, device: Device, pins: Pins) -> PricedForward | None:
    """The best of these kernels. Pinned splits rule out `flash`, and a deterministic choice ignores the batch."""
    basis = problem.basis(pins)
    names = ["split_kv"] if pins.splits > 1 and "split_kv" in kernels else kernels
    found = [priced for name in names if (priced := price(name, basis, device, pins))]

    def with_checks(priced: PricedForward) -> float:
        apart = problem.uneven and priced.plan.checks_apart and not tiles.counts_tickets(priced.plan, problem)
        return priced.pace + apart * device.follow

    return price(min(found, key=with_checks).kernel, problem, device, pins) if found else None


def _is_surveyed(problem: Problem) -> bool:
    return problem.summary >= problem.queries * problem.keys > problem.keys


def _summary_formula(_: str, problem: Problem, mask: int, device: Device) -> Estimate:
    """A program walks along the keys, unless the mask differs between rows: then a survey comes first."""
    walk = device.launch if _is_surveyed(problem) else problem.keys / 1100
    return Estimate(device.launch + walk + problem.summary / _SUMMARY_RATE)


def _count_summaries(priced: PricedForward, back: Plans) -> int:
    """The pass for dq reads `flash`'s summary if their tiles are the same."""
    if "dq" not in back:
        return 1 + len(back)
    same = (back["dq"].block_q, back["dq"].block_kv) == (priced.plan.block_q, priced.plan.block_kv)
    return 2 if same and priced.kernel == "flash" else 3


def summaries(priced: PricedForward, back: Plans, problem: Problem, device: Device) -> Cost:
    """Those that a kernel and its backward need of their mask."""
    if not problem.summary:
        return FREE
    alone = corrected(_summary_formula, "summary", problem, 0, _summary_formula("", problem, 0, device), device).time
    host = Host.LAUNCH * (1 + _is_surveyed(problem))  # one that layers share has an operator, whose time they share too
    return Cost(around=max(alone - device.launch + device.follow, 0), host=host) * _count_summaries(priced, back)
