"""The tiles of Hopper's forward where both products take 8 bits, and the price of preparing its operands."""

import numpy as np

from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.families import sm90
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Tile, key_width
from attnfuse.ir.plan import Pins, Plan, padded

NAME, PREFIX = "fp8", "fp8 "
_TILE = 128
# TFLOP/s in the inner loop, for operands that are e4m3 and for those that are quantised, by the channels of k and v.
# They were fitted on an H100. In between, it is the time of a step that grows evenly.
_RATES: dict[int, tuple[float, float]] = {128: (655, 500), 256: (1060, 790), 512: (1300, 1230)}
_OVERHEAD = 1.5  # steps
_STREAMING = 0.72  # the share of the bandwidth that preparing gets


def forward(kernel: str, problem: Problem, device: Device, pins: Pins) -> list[Tile]:
    allowed = problem.fp8_q or (pins.quantises and not problem.fp8_kv)
    suits = kernel == "flash" and not (problem.cached or problem.dropout or problem.latent)
    sizes = problem.channels - problem.second, problem.value_channels
    if not (allowed and suits and sm90.can_copy(problem, device) and min(sizes) > 32 and max(sizes) <= 256):
        return []
    keys, values = key_width(problem) + 16 * (0 < problem.second <= 16), padded(problem.value_channels)
    steps = [channels / rates[not problem.fp8_q] for channels, rates in _RATES.items()]
    rate = (keys + values) / float(
        np.interp(keys + values, list(_RATES), steps, right=(keys + values) / 512 * steps[-1])
    )
    rate *= sm90.LOADED if problem.program_tiles > bool(problem.bias) and problem.program else 1
    for stages, buffers in (4, 2), (3, 2), (2, 2), (2, 1):
        plan = Plan(_TILE, _TILE, 8, stages, tma=True, family=sm90.NAME, buffers=buffers, fp8=True)
        size = _TILE * (buffers * (keys + 2 * values) + stages * (keys + values + _TILE * problem.bias))
        size += 6 * _TILE * (stages + 1) * (not problem.fp8_q)
        if size + sm90.RESERVED <= device.shared_memory and sm90.allows(pins.blocks.of("forward"), plan):
            return [Tile(plan, rate, _OVERHEAD + bool(problem.summary))]
    return []


def by_keys(problem: Problem, device: Device, pins: Pins, fused: bool) -> list[Tile]:
    return []


def preparing(problem: Problem, device: Device) -> Cost:
    """v is transposed in any case. Operands of 16 bits are all read, and written in 8."""
    size, launches = 2 * problem.keys * problem.fill * problem.value_channels, 1
    if not problem.fp8_q:
        tokens = problem.group * problem.queries * (1 - problem.singles) + problem.keys * problem.fill
        size, launches = 1.5 * size + tokens * (2 * problem.channels + key_width(problem)), 3
    time = problem.items * size / (_STREAMING * device.bandwidth * 1e6) + launches * device.launch
    return Cost(time, host=launches * Host.LAUNCH)
