"""What calibration adds to the formulas: the factor by which measured times differ from them, near a problem.

A Gaussian process interpolates the logarithm of that factor between the timings of one family. Its features level off
with size, so beyond the timed problems the formulas set the trend.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import Calibration, Device
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Plan

_NOISE = 0.06  # of a timing, against the spread of the factors
_FEWEST = 8  # timings from which anything is concluded
_FURTHEST = math.log(20)
_UNTIMED, _BORROWED = 0.5, 0.2  # the doubt of a bare formula, and what the timings of another GPU add


class Estimate(NamedTuple):
    """A formula's time, and the tiles that it assumes."""

    time: float
    plan: Plan = Plan(128, 128)
    packed: int = 1  # members of a group that are rows of one tile


Formula = Callable[[str, Problem, int, Device], Estimate | None]  # of a family, a problem and the size of its mask


def _features(problem: Problem, mask: int, estimate: Estimate, device: Device) -> list[float]:
    """Each is scaled by how much it matters, as found by maximum likelihood on an H100's timings."""
    time, plan, packed = estimate
    tile, rows, width = (plan.block_q, plan.block_kv, packed), problem.queries * packed, tiles.width(problem)
    load = formulas.evaluate(formulas.ROW_TILES, problem, tile) * plan.splits / device.multiprocessors
    waves, row_tiles, unaligned = math.ceil(load), math.ceil(rows / plan.block_q), problem.keys % 8 != 0
    return [
        0.06 * math.log(time),
        5.0 / time,
        0.8 * formulas.evaluate(formulas.BYTES, problem) / device.bandwidth / 1e6 / time,
        0.5 * (problem.queries == 1),
        0.07 * math.log(problem.keys),
        0.15 * math.tanh(math.log(problem.keys / problem.queries)),
        0.1 * math.log(problem.group),
        0.5 * math.log(width),
        0.6 * problem.channels / width,
        0.4 * problem.itemsize,
        0.25 * problem.edges,
        0.25 * math.log1p(problem.program),
        0.5 * problem.program_tiles,
        0.15 * (problem.summary > 0),
        0.15 * problem.repair,
        0.4 * (problem.second > 0),
        1.0 * problem.latent,
        0.2 * unaligned,
        0.2 * (problem.keys % 2),
        0.05 * (problem.keys % plan.block_kv != 0),
        0.3 * (mask > 0),
        0.3 * (mask > 0 and unaligned),
        0.4 * (mask > 0) * (problem.keys % 2),
        0.3 * (mask >= problem.queries * problem.keys and problem.queries > 1),
        0.15 * math.sqrt(mask / problem.scores),
        0.1 * math.tanh(math.log(load) / 2),
        0.15 * min(load, 1),
        0.15 * load / waves,
        0.6 / waves,
        # How full the last wave is, if a multiprocessor runs 2, 3 or 4 programs at once.
        *(scale * waves / math.ceil(waves / at_once) / at_once for at_once, scale in ((2, 0.5), (3, 0.3), (4, 0.2))),
        0.15 * rows / row_tiles / plan.block_q,
        0.4 / row_tiles,
        0.8 / math.sqrt(formulas.mean_steps(problem, tile) / plan.splits),
        1.0 * math.log(plan.block_q),
        0.4 * math.log(plan.block_kv),
        0.5 * plan.stages,
        0.35 * (plan.splits > 1),
        0.3 * (problem.bias > 0 and plan.family == "sm90"),
        0.5 * problem.cached,
        0.5 * problem.varlen,
        0.5 * problem.fill,
        1.0 * problem.singles,
    ]


def _likeness(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Matérn's kernel of order 3/2."""
    distance = np.sqrt(np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0))
    return (1 + distance) * np.exp(-distance)


def _shelf(problem: Problem) -> int:
    """The common head sizes are fitted apart, so that a model waits only for the fit that it needs.

    So are uneven problems, which have a formula of their own.
    """
    if problem.uneven:
        return -1
    return width if problem.itemsize == 2 and (width := tiles.width(problem)) in (64, 128) else 0


class _Fit(NamedTuple):
    known: np.ndarray  # the features of the timings
    weights: np.ndarray
    mean: float
    amplitude: float  # by maximum likelihood


@lru_cache(maxsize=256)
def _fit(calibration: Calibration, formula: Formula, family: str, shelf: int) -> _Fit | None:
    device, timings = Device.of(calibration.facts), calibration.timings.get(family, ())
    near = [timing for timing in timings if _shelf(timing.problem) == shelf]
    points, logs = [], []
    alike = [timing for timing in timings if timing.problem.uneven == (shelf < 0)]
    for problem, mask, time in near if len(near) >= 8 * _FEWEST else alike:
        if estimate := formula(family, problem, mask, device):
            points.append(_features(problem, mask, estimate, device))
            logs.append(math.log(time / estimate.time))
    if len(points) < _FEWEST:
        return None
    known, values = np.array(points), np.clip(logs, -_FURTHEST, _FURTHEST)
    covariance = _likeness(known, known) + _NOISE**2 * np.eye(len(known))
    weights = np.linalg.solve(covariance, values - values.mean())
    return _Fit(known, weights, float(values.mean()), math.sqrt(abs((values - values.mean()) @ weights) / len(known)))


def corrected(formula: Formula, family: str, problem: Problem, mask: int, estimate: Estimate, device: Device) -> Cost:
    """The time of `estimate`, which is `formula`'s but perhaps for other tiles.

    The doubt is the deviation given the nearest timing alone. Left out in turn, 88% of an H100's timings lie within it.
    """
    calibration = device.calibration
    if calibration and calibration.lender and (estimate.plan.family != "portable" or problem.uneven):
        calibration = calibration.lender
    usable = calibration and problem.scores
    if not usable or (fit := _fit(calibration, formula, family, _shelf(problem))) is None:
        return Cost(estimate.time, doubt=_UNTIMED * estimate.time)
    likeness = _likeness(np.array([_features(problem, mask, estimate, device)]), fit.known)[0]
    time = estimate.time * math.exp(min(max(fit.mean + float(likeness @ fit.weights), -_FURTHEST), _FURTHEST))
    doubt = fit.amplitude * math.sqrt(1 - float(likeness.max()) ** 2 + _NOISE**2) + _BORROWED * device.estimated
    return Cost(time, doubt=min(doubt, _UNTIMED) * time)
