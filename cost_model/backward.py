"""Plans and prices for our backward: separate passes for dk and dv and for dq, or one fused pass."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import BackwardPlan


class Priced(NamedTuple):
    time: float
    plan: BackwardPlan


def _keys_pass(problem: Problem, tile: Tile, device: Device, products: float) -> float:
    """A program holds keys and walks over the queries of a whole group: the forward's problem, transposed."""
    flipped = replace(
        problem, group=1, queries=problem.keys, keys=problem.queries, low=-problem.high, high=-problem.low
    )
    plan = replace(tile.plan, block_q=tile.plan.block_kv, block_kv=tile.plan.block_q)
    once = tiles.time(flipped, tile._replace(plan=plan), 1, device, products) - device.launch
    return device.launch + problem.group * once


@lru_cache(maxsize=4096)
def price(problem: Problem, device: Device, setting: Setting) -> Priced | None:
    """None if the pinned tiles do not fit. Deterministic plans do not depend on the batch."""
    basis = replace(problem, items=1) if setting.deterministic else problem

    def best(table: tiles.Table, part: str, products: float) -> tuple[float, Tile] | None:
        def time(sizes: Problem, tile: Tile) -> float:
            if part == "_dq":
                gpu = tiles.time(sizes, tile, 1, device, products)
            else:
                gpu = _keys_pass(sizes, tile, device, products)
            return setting.cost(gpu, device.host_launch + 1.5 * tile.plan.tma * device.host_tma)

        offered = tiles.offer(table, basis, device, setting.blocks.of(part), part)
        tile = min(offered, key=lambda tile: time(basis, tile), default=None)
        return tile and (time(problem, tile), tile._replace(plan=tiles.in_sections(tile.plan, problem, device)))

    rows = formulas.evaluate(formulas.BYTES, problem) - formulas.evaluate(formulas.KV_BYTES, problem)
    sweep = device.launch + rows / device.bandwidth / 1e6  # over q and the result, as the delta kernel's is
    fixed = setting.cost(sweep + 2 * problem.repair * device.launch, device.host_operator + 2 * device.host_launch)
    options = []
    keys, queries = best(tiles.DKV, "_dkv", 2), best(tiles.DQ, "_dq", 1.5)
    if keys and queries:
        options.append(Priced(fixed + keys[0] + queries[0], BackwardPlan(keys[1].plan, queries[1].plan)))
    if not setting.two_passes and not problem.second and (fused := best(tiles.FUSED, "_dkv", 2.5)):
        around = setting.cost(2.5 * sweep, 2 * device.host_pointwise)  # dq is cleared in fp32, and then converted
        options.append(Priced(fixed + fused[0] + around, BackwardPlan(fused[1].plan, None)))
    return min(options, key=lambda option: option.time, default=None)
