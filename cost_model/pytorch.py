"""Prices for what PyTorch does without us: SDPA, and the products and softmax written out."""

from dataclasses import dataclass, replace

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.devices import H100, Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import Plan, padded

# TFLOP/s in the inner loop for heads of up to 64, 128 and more. They pad a head to a multiple of 64, not a power of 2.
_RATES = {"cudnn": (540, 700, 680), "flash": (330, 350, 330), "efficient": (170, 200, 150), "fp32": (31, 46, 43)}
TRAINING = {"gpu": 4.2, "cpu": 3.2}  # forward and backward over the forward alone, for SDPA
TRAINING_BY_HAND = 3.0
_MASKED = 2.0  # a dense mask halves the rate
_MATMUL = {2: 700.0, 4: 50.0, 8: 50.0}
_SCORE_PASSES = 5.5  # over the scores in memory: the products write and read them, and the softmax does both


@dataclass(frozen=True)
class Usage:
    """How SDPA is called, or how the source is written."""

    causal: bool = False
    mask: int = 0  # elements of the dense mask
    repeats: bool = False  # k and v are copied for each member of the group
    extra_passes: int = 0  # over q or the result
    novelty: float = 0.0  # the share of calls that bring lengths not seen before


def backend(problem: Problem, masked: bool, grouped: bool, device: Device) -> str:
    """The kernel that SDPA will run."""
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


def _dense(problem: Problem, usage: Usage) -> Problem:
    """The problem as PyTorch sees it: no band but the causal one, and perhaps no group."""
    problem = replace(problem, low=1 - problem.queries, high=0 if usage.causal else problem.keys - 1, program=0)
    problem = replace(problem, second=0, latent=False)
    return replace(problem, items=problem.items * problem.group, group=1) if usage.repeats else problem


def _copies(problem: Problem, usage: Usage, device: Device) -> tuple[float, int]:
    """The time and the count of the kernels around the attention itself."""
    head = (problem.channels + problem.value_channels) * problem.itemsize
    moved = usage.extra_passes * problem.items * problem.group * problem.queries * head
    if usage.repeats:
        moved += 2 * problem.items * (1 + problem.group) * problem.keys * head  # at half the rate of a plain read
    count = 2 * usage.repeats + usage.extra_passes
    return moved / device.bandwidth / 1e6 + count * device.launch, count


def matmul_rate(itemsize: int, device: Device) -> float:
    return device.speed * (_MATMUL[itemsize] * device.multiprocessors / H100.multiprocessors if device.is_gpu else 1)


def written_out(problem: Problem, usage: Usage, device: Device, setting: Setting) -> float:
    seen = _dense(problem, replace(usage, causal=False))
    arithmetic = formulas.evaluate(formulas.FLOPS, seen) / matmul_rate(problem.itemsize, device) / 1e6
    operands = formulas.evaluate(formulas.BYTES, seen) / device.bandwidth / 1e6
    scores = _SCORE_PASSES * problem.scores * problem.itemsize / device.bandwidth / 1e6
    copies, count = _copies(problem, replace(usage, extra_passes=usage.extra_passes + 1), device)
    time = max(arithmetic, operands + scores / 2) + scores / 2 + copies + 3 * device.launch
    if not device.is_gpu:
        return max(arithmetic, operands) + scores + copies + 3 * device.launch
    return setting.cost(time, 2 * device.host_matmul + (1 + count) * device.host_pointwise)


def sdpa(problem: Problem, usage: Usage, device: Device, setting: Setting) -> float:
    grouped = problem.group > 1 and not usage.repeats
    kernel = backend(problem, usage.mask > 0, grouped, device)
    if kernel == "math":  # which works in fp32 or wider, and repeats k and v itself
        wide = replace(problem, itemsize=max(problem.itemsize, 4))
        return written_out(
            wide, replace(usage, repeats=problem.group > 1, extra_passes=usage.extra_passes + 1), device, setting
        )
    seen = _dense(problem, usage)
    copies, count = _copies(problem, usage, device)
    mask = usage.mask * problem.itemsize / device.bandwidth / 1e6
    if not device.is_gpu:
        arithmetic = formulas.evaluate(formulas.FLOPS, seen) / device.speed / 1e6
        operands = formulas.evaluate(formulas.BYTES, seen) / device.bandwidth / 1e6
        return max(arithmetic, operands) * (1.1 if usage.mask else 1.0) + mask + copies + device.launch

    rates = _RATES["fp32" if problem.itemsize == 4 else kernel]
    rate = rates[(tiles.width(problem) > 64) + (tiles.width(problem) > 128)] / (_MASKED if usage.mask else 1)
    d, dv = (-(-size // 64) * 64 for size in (seen.channels, seen.value_channels))
    seen, rate = replace(seen, channels=d, value_channels=dv), rate * (padded(d) + padded(dv)) / (d + dv)
    if problem.queries == 1 and kernel != "efficient":  # these pack the group and split the keys
        stream = formulas.evaluate(formulas.BYTES, _dense(problem, usage)) / device.bandwidth / 1e6
        time = stream + 3 * device.launch + (2 * device.launch if usage.mask else 0)
    else:
        side = 64 if kernel == "efficient" else 128
        time = tiles.time(seen, Tile(Plan(side, side), rate, 1.4), 1, device)
    host = device.host_sdpa + count * device.host_pointwise
    time *= 1 + 0.5 * problem.dropout
    return setting.cost(time + mask + copies, host) + (kernel == "cudnn") * usage.novelty * device.host_cudnn_plan
