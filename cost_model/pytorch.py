"""Prices for what PyTorch does without us: SDPA, and the products and softmax written out."""

from dataclasses import dataclass, replace

from attnfuse.cost_model import formulas, tiles
from attnfuse.cost_model.corrections import Estimate, corrected
from attnfuse.cost_model.devices import MULTIPROCESSORS, Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.cost_model.tiles import Tile
from attnfuse.ir.plan import Plan, padded

# TFLOP/s in the inner loop for heads of up to 64, 128 and more. They pad a head to a multiple of 64, not a power of 2.
_RATES = {"cudnn": (540, 700, 680), "flash": (330, 350, 330), "efficient": (170, 200, 150), "fp32": (31, 46, 43)}
_AT_HOME = 1.8  # what the kernels written for sm_80 gain on ours, where ours have no better instructions than they
WRITTEN_OUT = "written out"
TRAINING_BY_HAND = 3.0  # forward and backward over the forward alone
_MASKED = 2.0, 3.0  # by which a dense mask divides the rate, if its rows are aligned and if not
_REPEATING = 2.0, 1.2  # a copy's time over a plain read's, on a CPU and on a GPU
_MATMUL = {2: 700.0, 4: 50.0, 8: 50.0}
_SCORE_PASSES = 5.5, 10.0  # likewise: the products write and read the scores, and the softmax does both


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


def repeats(problem: Problem, masked: bool, device: Device) -> bool:
    """Whether SDPA runs a fused kernel only if k and v are copied for each member of the group."""
    fused = [backend(problem, masked, grouped, device) != "math" for grouped in (True, False)]
    return problem.group > 1 and fused == [False, True]


def family(kernel: str, training: bool) -> str:
    """The name under which a profile files the times of one of SDPA's kernels, or of `WRITTEN_OUT`."""
    return f"pytorch {kernel}" + " training" * training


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
    passes = _SCORE_PASSES[device.is_gpu and problem.keys % 8 != 0]
    scores = passes * problem.scores * problem.itemsize / device.bandwidth / 1e6
    around = _copies(problem, problem.group > 1, 1, device)[0] + 3 * device.launch
    overlapped = scores / 2 * device.is_gpu
    return max(arithmetic, operands + overlapped) + scores - overlapped + around


def _fused(kernel: str, problem: Problem, mask: int, device: Device) -> float:
    if not device.is_gpu:
        arithmetic = formulas.evaluate(formulas.FLOPS, problem) / device.speed / 1e6
        operands = formulas.evaluate(formulas.BYTES, problem) / device.bandwidth / 1e6
        return max(arithmetic, operands) * (1.1 if mask else 1.0) + device.launch
    if problem.queries == 1 and kernel != "efficient":  # these pack the group and split the keys
        stream = formulas.evaluate(formulas.BYTES, problem) / device.bandwidth / 1e6
        return stream + 3 * device.launch + (2 * device.launch if mask else 0)
    rates = _RATES["fp32" if problem.itemsize == 4 else kernel]
    rate = rates[(tiles.width(problem) > 64) + (tiles.width(problem) > 128)] / (
        _MASKED[problem.keys % 8 != 0] if mask else 1
    )
    rate *= 1 if device.hopper or kernel == "cudnn" else _AT_HOME
    d, dv = (-(-size // 64) * 64 for size in (problem.channels, problem.value_channels))
    problem, rate = replace(problem, channels=d, value_channels=dv), rate * (padded(d) + padded(dv)) / (d + dv)
    side = 64 if kernel == "efficient" else 128
    return tiles.time(problem, Tile(Plan(side, side), rate, 1.4), 1, device)


def _training(kernel: str, device: Device) -> float:
    """Forward and backward over the forward alone."""
    return TRAINING_BY_HAND if kernel in (WRITTEN_OUT, "math") else 4.2 if device.is_gpu else 3.2


def _formula(name: str, problem: Problem, mask: int, device: Device) -> Estimate:
    kernel = name.removeprefix("pytorch ").removesuffix(" training")
    if kernel == "math":  # which works in fp32 or wider
        wide = replace(problem, itemsize=max(problem.itemsize, 4))
        time = _written_out(wide, device) + _copies(wide, False, 1, device)[0]
    else:
        time = _written_out(problem, device) if kernel == WRITTEN_OUT else _fused(kernel, problem, mask, device)
    time *= _training(kernel, device) if name.endswith(" training") else 1
    return Estimate(time, packed=problem.group if problem.queries == 1 else 1)


def _time(kernel: str, problem: Problem, usage: Usage, device: Device) -> float:
    name = family(kernel, usage.training)
    return corrected(_formula, name, problem, usage.mask, _formula(name, problem, usage.mask, device), device)


def written_out(problem: Problem, usage: Usage, device: Device, setting: Setting) -> float:
    if not usage.repeats:  # the members of a group are then more rows of one product
        problem = replace(problem, group=1, queries=problem.group * problem.queries)
    time = _time(WRITTEN_OUT, _dense(problem, False, False), replace(usage, mask=0), device)
    host = 2 * Host.MATMUL + (2 + 2 * usage.repeats) * Host.POINTWISE
    return setting.cost(time, host * (TRAINING_BY_HAND if usage.training else 1), device) if device.is_gpu else time


def sdpa(problem: Problem, usage: Usage, device: Device, setting: Setting) -> float:
    kernel = backend(problem, usage.mask > 0, problem.group > 1 and not usage.repeats, device)
    time = _time(kernel, _dense(problem, usage.causal, usage.repeats), usage, device)
    copies, count = _copies(problem, usage.repeats, usage.extra_passes, device)
    step = _training(kernel, device) if usage.training else 1
    mask = usage.building * (usage.mask * problem.itemsize / device.bandwidth / 1e6 + device.follow)
    time = time * (1 + 0.5 * (problem.dropout and kernel != "math")) + step * copies + mask
    if not device.is_gpu:
        return time
    host = (2 * Host.MATMUL + 3 * Host.POINTWISE if kernel == "math" else Host.SDPA) + count * Host.POINTWISE
    planning = (kernel == "cudnn") * usage.novelty * Host.CUDNN_PLAN * device.host
    return setting.cost(time, step * host, device) + step * planning
