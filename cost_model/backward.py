"""Plans and prices for our backward: separate passes for dk and dv and for dq, or one fused pass.

The fused pass takes five products a tile, and two passes take seven. The portable fused pass spills registers, so that
family mostly takes two. Profiles hold only backwards in which one program takes a key tile, so a plan that shares a
tile among programs gets the correction of the plan that does not.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import families, formulas, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import ON_THE_GPU, Device, Host
from attnfuse.cost_model.families import portable
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import Pins, Plan, Plans

_SHARES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_CHEAP = 16  # rows for each key, from which on a share of dk and dv costs little
_ROUNDS = 6  # of programs that share key tiles, at most. So their memory is bounded
# Fused jobs run item by item. Where each program gets few, and some are long, the last ends late by this much of one.
_FEW_ROUNDS, _LAST_JOB = 3, 0.45
_SUMMING = 1.5  # launches that the sum of the shares takes, beyond its traffic
_SHARED_DOUBT = 0.3  # of a price, times the share of the time that sharing is predicted to save


class PricedBackward(NamedTuple):
    pace: float
    cost: Cost
    plans: Plans


def _keys_pass(problem: Problem, tile: Tile, device: Device, products: float) -> float:
    """A program holds keys and walks over the queries of a whole group: the forward's problem, transposed."""
    flipped = replace(
        problem, group=1, queries=problem.keys, keys=problem.queries, low=-problem.high, high=-problem.low
    )
    plan, shares = (
        replace(tile.plan, block_q=tile.plan.block_kv, block_kv=tile.plan.block_q, splits=1),
        tile.plan.splits,
    )
    overhead = tile.overhead / problem.group if plan.family == "sm90" else tile.overhead  # it copies on ahead
    flipped, overhead = replace(flipped, items=problem.items * shares), overhead * shares
    once = tiles.time(flipped, tile._replace(plan=plan, overhead=overhead), 1, device, products) - device.launch
    rounds = flipped.items * math.ceil(problem.keys / plan.block_q) / device.multiprocessors
    if plan.family == "sm90" and products > 2 and problem.edges and 1 < rounds <= _FEW_ROUNDS:
        once *= 1 + _LAST_JOB / rounds
    written = shares * formulas.total(formulas.KV_BYTES, problem) / device.bandwidth / 1e6
    return device.launch + problem.group * once / shares + (shares > 1) * (_SUMMING * device.launch + 2 * written)


def _shared(offered: list[Tile], problem: Problem, device: Device, pins: Pins) -> list[Tile]:
    """With the counts of programs that might share a key tile.

    A deterministic plan must not depend on the batch. It has as many as cost little in a batch that needs none.
    """

    def counts(plan: Plan) -> Iterable[int]:
        programs = problem.items * math.ceil(problem.fill * problem.keys / plan.block_kv)
        steps = problem.group * math.ceil(problem.queries / plan.block_q)
        most = min(_ROUNDS * device.multiprocessors / programs, steps / 2)
        if pins.deterministic:
            most = 1 if problem.uneven else problem.group * problem.queries / (_CHEAP * problem.keys)
        if plan.abreast or pins.shares:
            return (1 if plan.abreast else pins.shares,)
        found = [count for count in _SHARES if count <= max(most, 1)]
        return found[-1:] if pins.deterministic else found

    return [tile._replace(plan=replace(tile.plan, splits=count)) for tile in offered for count in counts(tile.plan)]


def _best(family: str, problem: Problem, device: Device, pins: Pins) -> tuple[float, float, Plans] | None:
    """The GPU's time, the host's, and the plans."""
    basis = problem.basis(pins)

    def by_keys(fused: bool) -> list[Tile]:
        return _shared(families.FAMILIES[family].by_keys(basis, device, pins, fused), basis, device, pins)

    def best(offered: list[Tile], part: str, products: float) -> tuple[float, float, Plan] | None:
        def times(sizes: Problem, tile: Tile) -> tuple[float, float]:
            if part == "dq":
                gpu = tiles.time(sizes, tile, 1, device, products)
            else:
                gpu = _keys_pass(sizes, tile, device, products)
            return gpu, (1 + (tile.plan.splits > 1)) * Host.LAUNCH + 1.5 * tile.plan.tma * Host.TMA

        tile = min(offered, key=lambda tile: device.pace(*times(basis, tile), pins), default=None)
        return tile and (*times(problem, tile), tiles.in_sections(tile.plan, problem, device, part))

    rows = formulas.evaluate(formulas.BYTES, problem) - formulas.evaluate(formulas.KV_BYTES, problem)
    sweep = device.launch + rows / device.bandwidth / 1e6  # over q and the result, as the delta kernel's is
    gpu, host = sweep + 2 * problem.repair * device.launch, Host.OPERATOR + (2 + 2 * problem.repair) * Host.LAUNCH
    options = []
    keys = best(by_keys(False), "dkv", 2)
    if keys and (queries := best(portable.by_rows(basis, device, pins), "dq", 1.5)):
        options.append((gpu + keys[0] + queries[0], host + keys[1] + queries[1], {"dkv": keys[2], "dq": queries[2]}))
    may_fuse = pins.backward != "two passes" and not any(pins.blocks.of("dq"))
    if may_fuse and (fused := best(by_keys(True), "dkv", 2.5)):
        gpu, host = gpu + 2.5 * sweep, host + 2 * Host.POINTWISE  # dq is cleared in fp32, and then converted
        options = [*options * (pins.backward != "fused"), (gpu + fused[0], host + fused[1], {"dkv": fused[2]})]
    return min(options, key=lambda option: device.pace(option[0], option[1], pins), default=None)


def _formula(filed: str, problem: Problem, mask: int, device: Device) -> Estimate | None:
    found = _best(families.parse(filed)[1], problem, device, ON_THE_GPU)
    return found and Estimate(found[0], found[2]["dkv"])


def _over_picks(problem: Problem, device: Device, pins: Pins) -> PricedBackward:
    """An estimate. Each tile of rows adds to the gradients of all its keys, in fp32."""
    tile = (passes := portable.over_picks(problem))["dkv"]
    row_tiles = math.ceil(problem.group * problem.queries / tile.plan.block_q)
    added = row_tiles * formulas.total(formulas.KV_BYTES, problem) * 4 / problem.itemsize / device.bandwidth / 1e6
    gpu = tiles.time(problem, tile, problem.group, device, 2.5) + 2 * added + 4 * device.launch
    cost = Cost(gpu, host=Host.OPERATOR + 2 * Host.LAUNCH + 4 * Host.POINTWISE, doubt=gpu / 2)
    return PricedBackward(device.pace(gpu, cost.host, pins), cost, {part: x.plan for part, x in passes.items()})


@lru_cache(maxsize=4096)
def price(problem: Problem, device: Device, pins: Pins) -> PricedBackward | None:
    """None if the pinned tiles do not fit."""
    if problem.picked:
        return None if pins.in_order else _over_picks(problem, device, pins)
    return families.cheapest(lambda family, sizes: _price(family, sizes, device, pins), problem, pins)


def _price(family: str, problem: Problem, device: Device, pins: Pins) -> PricedBackward | None:
    if (found := _best(family, problem, device, pins)) is None:
        return None
    gpu, host, plans = found
    if any(plan.fma for plan in plans.values()):  # all passes must round a score alike
        plans = {part: replace(plan, fma=True) for part, plan in plans.items()}
    # Profiles hold the times of plans with no shares.
    whole = _best(family, problem, device, replace(pins, shares=1)) if plans["dkv"].splits > 1 else found
    estimate = Estimate(whole[0], whole[2]["dkv"]) if whole else Estimate(gpu, plans["dkv"])
    cost = corrected(_formula, families.filed_as("backward", family), problem, 0, estimate, device)
    cost = cost * (gpu / estimate.time) + Cost(doubt=_SHARED_DOUBT * (estimate.time - gpu) * gpu / estimate.time)
    return PricedBackward(device.pace(cost.time, host, pins), cost + Cost(host=host), plans)
