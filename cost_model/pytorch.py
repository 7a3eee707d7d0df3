"""Prices for what PyTorch does without us: SDPA, and the products and softmax written out."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import MULTIPROCESSORS, Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import Plan, padded

# TFLOP/s in the inner loop for heads of up to 64, 128 and more. They pad a head to a multiple of 64, not a power of 2.
_RATES = {"cudnn": (540, 700, 680), "flash": (330, 350, 330), "efficient": (170, 200, 150), "fp32": (31, 46, 43)}
_RATES["flex"] = 420, 430, 350  # from the benchmarks' dense rows
_FLASH_3 = 0.9  # of cuDNN's time. It errs on the low side of what its authors publish
_AT_HOME = 1.8  # what the kernels written for sm_80 gain on ours, where ours have no better instructions than they
WRITTEN_OUT = "written out"
TRAINING_BY_HAND = 3.0  # forward and backward over the forward alone
_TRAINING = 3.2  # likewise, for SDPA on a CPU, and for the host's time and the copies around SDPA
_MASKING = 1.0, 2.0  # what reading a dense mask adds to a forward step, if its rows are aligned and if not
_DECODE_STEP = 0.85, 1.1, 2.0  # µs for 128 keys: with no mask, with an aligned one, with another
_REPEATING = 2.0, 1.2  # a copy's time over a plain read's, on a CPU and on a GPU
_MATMUL = {2: 700.0, 4: 50.0, 8: 50.0}
_SCORE_PASSES = 5.5, 10.0  # aligned and not: the products write and read the scores, and the softmax does both


@dataclass(frozen=True)
class Usage:
    """How SDPA is called, or how the source is written."""

    causal: bool = False
    mask: int = 0  # elements of the dense mask
    repeats: bool = False  # k and v are copied for each member of the group
    extra_passes: int = 0  # over q or the result
    novelty: float = 0.0  # the share of calls that bring lengths not seen before
    training: bool = False
    building: float = 0.0  # the share of writing the mask that falls to this call
    by_hand: bool = False  # two products and a softmax, and not SDPA
    flex: bool = False


@lru_cache(maxsize=1024)
def backend(problem: Problem, usage: Usage, device: Device) -> str:
    """The kernel that SDPA will run. Where PyTorch cannot be asked, this follows its rules."""
    if device.asks:
        return device.asks(problem, usage)
    masked, grouped = usage.mask > 0, problem.group > 1 and not usage.repeats
    widest = max(problem.channels, problem.value_channels)
    aligned = (problem.channels | problem.value_channels) * problem.itemsize % 16 == 0
    same = problem.channels == problem.value_channels
    if not device.is_gpu:
        return "flash" if same and not problem.dropout else "math"
    if problem.itemsize == 2 and widest <= 256:
        if device.sdpa == "cudnn" and aligned and (same or widest <= 192) and problem.keys > 1:
            return "cudnn"
        if same and not masked:
            return "flash"
    return "math" if grouped or not aligned or problem.itemsize == 8 else "efficient"


def repeats(problem: Problem, usage: Usage, device: Device) -> bool:
    """Whether SDPA runs a fused kernel only if k and v are copied for each member of the group."""
    fused = (backend(problem, replace(usage, repeats=copied), device) != "math" for copied in (False, True))
    return problem.group > 1 and list(fused) == [False, True]


def family(kernel: str, training: bool) -> str:
    """The name under which a profile files the times of one of SDPA's kernels, or of `WRITTEN_OUT`."""
    return f"pytorch {kernel}" + " training" * training


def _unaligned(problem: Problem) -> bool:
    """Whether rows of scores start off the 16 bytes that PyTorch's fastest kernels need."""
    return problem.keys % 8 != 0


def _dense(problem: Problem, causal: bool, repeated: bool) -> Problem:
    """The problem as PyTorch sees it: no band but the causal one, and perhaps no group."""
    items, group = (problem.items * problem.group, 1) if repeated else (problem.items, problem.group)
    sizes = problem.queries, problem.keys, problem.channels, problem.value_channels, problem.itemsize
    return Problem(items, group, *sizes, 1 - problem.queries, 0 if causal else problem.keys - 1)


def _copies(problem: Problem, repeated: bool, passes: int, device: Device) -> tuple[float, int]:
    """The time and the count of the kernels that repeat k and v, and that pass over q or the result."""
    head = (problem.channels + problem.value_channels) * problem.itemsize
    moved: float = passes * problem.items * problem.group * problem.queries * head
    if repeated:
        moved += _REPEATING[device.is_gpu] * problem.items * (1 + problem.group) * problem.keys * head
    count = 2 * repeated + passes
    return moved / device.bandwidth / 1e6 + count * device.follow, count


def matmul_rate(itemsize: int, device: Device) -> float:
    return device.speed * (_MATMUL[itemsize] * device.multiprocessors / MULTIPROCESSORS if device.is_gpu else 1)


def _written_out(problem: Problem, device: Device) -> float:
    """A group's k and v are repeated."""
    seen = _dense(problem, False, True)
    arithmetic = formulas.evaluate(formulas.FLOPS, seen) / matmul_rate(problem.itemsize, device) / 1e6
    operands = formulas.evaluate(formulas.BYTES, seen) / device.bandwidth / 1e6
    passes = _SCORE_PASSES[device.is_gpu and _unaligned(problem)]
    scores = passes * problem.scores * problem.itemsize / device.bandwidth / 1e6
    around = _copies(problem, problem.group > 1, 1, device)[0] + 3 * device.launch
    overlapped = scores / 2 * device.is_gpu
    return max(arithmetic, operands + overlapped) + scores - overlapped + around


def _on_cpu(problem: Problem, mask: int, device: Device) -> float:
    arithmetic = formulas.evaluate(formulas.FLOPS, problem) / device.speed / 1e6
    operands = formulas.evaluate(formulas.BYTES, problem) / device.bandwidth / 1e6
    return max(arithmetic, operands) * (1.1 if mask else 1.0) + device.launch


def _decode(problem: Problem, mask: int, device: Device) -> Estimate:
    """These kernels pack the group, and split the keys while whole splits find idle multiprocessors."""
    steps = math.ceil(problem.keys / 128)
    splits = max(min(device.multiprocessors // problem.items, steps // 2), 1)
    step = _DECODE_STEP[bool(mask) * (1 + _unaligned(problem))] * max(tiles.width(problem) / 128, 1) ** 0.7
    walk = math.ceil(problem.items / device.multiprocessors) * math.ceil(steps / splits) * step
    stream = formulas.evaluate(formulas.BYTES, problem) / device.bandwidth / 1e6
    time = (walk**4 + stream**4) ** 0.25 + device.launch * (1.7 + (splits > 1) + (mask > 0) / 2)
    return Estimate(time, Plan(16, 128, splits=splits), problem.group)


def _tiled(kernel: str, problem: Problem, mask: int, device: Device, products: float = 1) -> float:
    rates = _RATES["fp32" if problem.itemsize == 4 else kernel]
    rate: float = rates[(tiles.width(problem) > 64) + (tiles.width(problem) > 128)]
    rate *= 1 if device.has_wgmma or kernel in ("cudnn", "flex") else _AT_HOME
    rate /= 1 + bool(mask) * _MASKING[_unaligned(problem)] / products
    d, dv = (-(-size // 64) * 64 for size in (problem.channels, problem.value_channels))
    problem, rate = replace(problem, channels=d, value_channels=dv), rate * (padded(d) + padded(dv)) / (d + dv)
    side = 64 if kernel == "efficient" else 128
    return tiles.time(problem, Tile(Plan(side, side), rate, 1.4), 1, device, products)


def _backward(kernel: str, problem: Problem, mask: int, device: Device) -> float:
    """Each head's programs hold keys, and add to dq in fp32."""
    flipped = _dense(problem, False, True)
    flipped = replace(flipped, queries=problem.keys, keys=problem.queries, low=-problem.high, high=-problem.low)
    rows = flipped.items * (7 * problem.queries + (problem.group > 1) * 4 * problem.keys)
    sweeps = rows * problem.channels * problem.itemsize / device.bandwidth / 1e6
    return _tiled(kernel, flipped, mask, device, 3) + sweeps + (3 + (problem.group > 1)) * device.launch


def _formula(name: str, problem: Problem, mask: int, device: Device) -> Estimate:
    kernel, training = name.removeprefix("pytorch ").removesuffix(" training"), name.endswith(" training")
    if kernel in (WRITTEN_OUT, "math"):
        wide = replace(problem, itemsize=max(problem.itemsize, 4)) if kernel == "math" else problem
        time = _written_out(wide, device) + (kernel == "math") * _copies(wide, False, 1, device)[0]
        return Estimate(time * (TRAINING_BY_HAND if training else 1))
    if not device.is_gpu:
        return Estimate(_on_cpu(problem, mask, device) * (_TRAINING if training else 1))
    decodes = problem.queries == 1 and kernel != "efficient"
    forward = _decode(problem, mask, device) if decodes else Estimate(_tiled(kernel, problem, mask, device))
    return forward._replace(time=forward.time + _backward(kernel, problem, mask, device)) if training else forward


def _time(kernel: str, problem: Problem, usage: Usage, device: Device) -> Cost:
    name = family(kernel, usage.training)
    return corrected(_formula, name, problem, usage.mask, _formula(name, problem, usage.mask, device), device)


def _by_hand(problem: Problem, usage: Usage, device: Device) -> Cost:
    if not usage.repeats:  # the members of a group are then more rows of one product
        problem = replace(problem, group=1, queries=problem.group * problem.queries)
    cost = _time(WRITTEN_OUT, _dense(problem, False, False), replace(usage, mask=0), device)
    step = TRAINING_BY_HAND if usage.training else 1.0
    copies = min(step * _copies(problem, problem.group > 1, 0, device)[0], cost.time / 2)  # its timings include them
    host = 2 * Host.MATMUL + (2 + 2 * usage.repeats) * Host.POINTWISE
    return cost + Cost(-copies, copies, step * host * device.is_gpu)


def _as_foreign(kernel: str, problem: Problem) -> tuple[str, float, list[Problem]]:
    """The kernel whose formula prices it, its share of that time, and the even problems."""
    own, share = ("cudnn", _FLASH_3) if kernel == "flash 3" else (kernel, 1.0)
    return own, share, [replace(part, summary=0, repair=False, program_tiles=0) for part in problem.parts()]


def foreign_backward(kernel: str, problem: Problem, device: Device) -> Cost:
    own, share, parts = _as_foreign(kernel, problem)
    return Cost(share * sum(_backward(own, part, 0, device) for part in parts), host=2 * Host.SDPA * (_TRAINING - 1))


def foreign(kernel: str, problem: Problem, training: bool, device: Device) -> Cost:
    """A fused operator that takes the band as it is: "flash" 2, "flash 3", "cudnn", or "flex" under Inductor."""
    own, share, parts = _as_foreign(kernel, problem)
    time = sum(_formula(family(own, training), part, 0, device).time for part in parts)
    return Cost(share * time, host=(2 if kernel != "flex" else 1) * Host.SDPA * (_TRAINING if training else 1))


def price(problem: Problem, usage: Usage, device: Device) -> Cost:
    if usage.flex:
        return foreign("flex", problem, usage.training, device)
    if usage.by_hand:
        return _by_hand(problem, usage, device)
    kernel = backend(problem, usage, device)
    cost = _time(kernel, _dense(problem, usage.causal, usage.repeats), usage, device)
    copies, count = _copies(problem, usage.repeats, usage.extra_passes, device)
    step = _TRAINING if usage.training else 1
    mask = usage.building * (usage.mask * problem.itemsize / device.bandwidth / 1e6 + device.follow)
    host = (2 * Host.MATMUL + 3 * Host.POINTWISE if kernel == "math" else Host.SDPA) + count * Host.POINTWISE
    host += bool(usage.mask) * min(usage.building, 1) * Host.POINTWISE
    planning = (kernel == "cudnn") * usage.novelty * Host.CUDNN_PLAN * device.host
    around = Cost(around=step * (copies + planning) + mask, host=step * host * device.is_gpu)
    return cost * (1 + 0.5 * (problem.dropout and kernel != "math")) + around
