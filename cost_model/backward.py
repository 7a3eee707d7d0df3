"""Plans and prices for our backward: separate passes for dk and dv and for dq, or one fused pass."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from attnfuse.cost_model import formulas, hopper, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import ON_THE_GPU, Setting
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import BackwardPlan, Plan


class Priced(NamedTuple):
    time: float
    plan: BackwardPlan


def _keys_pass(problem: Problem, tile: Tile, device: Device, products: float) -> float:
    """A program holds keys and walks over the queries of a whole group: the forward's problem, transposed."""
    flipped = replace(
        problem, group=1, queries=problem.keys, keys=problem.queries, low=-problem.high, high=-problem.low
    )
    plan = replace(tile.plan, block_q=tile.plan.block_kv, block_kv=tile.plan.block_q)
    overhead = tile.overhead / problem.group if plan.gluon else tile.overhead  # its copies run on into the next head
    once = tiles.time(flipped, tile._replace(plan=plan, overhead=overhead), 1, device, products) - device.launch
    return device.launch + problem.group * once


def _best(gluon: bool, problem: Problem, device: Device, setting: Setting) -> tuple[float, float, BackwardPlan] | None:
    """The GPU's time, the host's, and the plan."""
    basis = setting.basis(problem)

    def best(table: tiles.Table, part: str, products: float) -> tuple[float, float, Plan] | None:
        def times(sizes: Problem, tile: Tile) -> tuple[float, float]:
            if part == "_dq":
                gpu = tiles.time(sizes, tile, 1, device, products)
            else:
                gpu = _keys_pass(sizes, tile, device, products)
            return gpu, Host.LAUNCH + 1.5 * tile.plan.tma * Host.TMA

        if gluon and part == "_dkv":
            offered = hopper.backward(basis, device, setting.blocks.of(part), table is tiles.FUSED)
        else:
            offered = tiles.offer(table, basis, device, setting.blocks.of(part), part)
        tile = min(offered, key=lambda tile: setting.cost(*times(basis, tile), device), default=None)
        return tile and (*times(problem, tile), tiles.in_sections(tile.plan, problem, device, part))

    rows = formulas.evaluate(formulas.BYTES, problem) - formulas.evaluate(formulas.KV_BYTES, problem)
    sweep = device.launch + rows / device.bandwidth / 1e6  # over q and the result, as the delta kernel's is
    gpu, host = sweep + 2 * problem.repair * device.launch, Host.OPERATOR + (2 + 2 * problem.repair) * Host.LAUNCH
    options = []
    keys, queries = best(tiles.DKV, "_dkv", 2), best(tiles.DQ, "_dq", 1.5)
    if keys and queries:
        options.append((gpu + keys[0] + queries[0], host + keys[1] + queries[1], BackwardPlan(keys[2], queries[2])))
    if not setting.two_passes and (gluon or not problem.second) and (fused := best(tiles.FUSED, "_dkv", 2.5)):
        gpu, host = gpu + 2.5 * sweep, host + 2 * Host.POINTWISE  # dq is cleared in fp32, and then converted
        options.append((gpu + fused[0], host + fused[1], BackwardPlan(fused[2], None)))
    return min(options, key=lambda option: setting.cost(option[0], option[1], device), default=None)


def _formula(family: str, problem: Problem, mask: int, device: Device) -> Estimate | None:
    found = _best(hopper.parse(family)[1], problem, device, ON_THE_GPU)
    return found and Estimate(found[0], found[2].dkv)


@lru_cache(maxsize=4096)
def price(problem: Problem, device: Device, setting: Setting) -> Priced | None:
    """None if the pinned tiles do not fit."""
    return hopper.choose(lambda gluon, sizes: _price(gluon, sizes, device, setting), problem, setting)


def _price(gluon: bool, problem: Problem, device: Device, setting: Setting) -> Priced | None:
    if (found := _best(gluon, problem, device, setting)) is None:
        return None
    gpu, host, plan = found
    if plan.dq and plan.dq.fma != plan.dkv.fma:  # all passes must round a score alike
        plan = BackwardPlan(replace(plan.dkv, fma=True), replace(plan.dq, fma=True))
    gpu = corrected(_formula, hopper.family("backward", gluon), problem, 0, Estimate(gpu, plan.dkv), device)
    return Priced(setting.cost(gpu, host, device), plan)
