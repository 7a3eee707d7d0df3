"""The table of `attnfuse trace`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnfuse.cost_model import backward, formulas, ours, profiles, pytorch
from attnfuse.cost_model.devices import ON_THE_GPU, Device
from attnfuse.tools.reports import Column, Roofline, Row, Table
from attnfuse.tools.traces.known import KNOWN, MATH
from attnfuse.tools.traces.registry import with_plugins
from attnfuse.tools.traces.shapes import Shape
from attnfuse.tools.traces.stream import Trace, TraceError
from attnfuse.tools.traces.ties import Group, Ties

_COLUMNS = [
    Column("operator", "Operator"),
    Column("shape", "BxHxNxD"),
    Column("dtype", "Dtype"),
    Column("variant", "Variant"),
    Column("calls", "Calls"),
    Column("flops", "FLOPs"),
    Column("bytes", "Bytes"),
    Column("total_us", "Total µs"),
    Column("kernel_us", "µs a call"),
    Column("tflops", "TFLOP/s"),
    Column("tbs", "TB/s"),
    Column("roofline_percent", "Roofline %"),
    Column("attnfuse_us", "attnfuse µs"),
]
_DEFAULT = "h100"
_MOST_NAMES = 40  # in one note


def _profile_of(gpu: dict[str, Any]) -> Device | None:
    name, count = str(gpu.get("name")), gpu.get("numSms")
    named = (profiles.target(word) for word in re.findall(r"[a-z0-9]+", name.lower()) if word in profiles.TARGETS)
    return profiles.timed(name, count) or next((one for one in named if count in (None, one.multiprocessors)), None)


def _device(gpus: list[dict[str, Any]], target: Device | None) -> tuple[Device, list[str]]:
    """Returns the GPU of the roofline and the predictions, and any notes that the reader needs about that choice."""
    if gpus and (device := _profile_of(gpus[0])):
        if target and target.name != device.name:
            return device, [f"The trace was recorded on {device.name}, so the target is not used."]
        return target or device, []
    why = f"There is no profile for {gpus[0].get('name')!s:.80}" if gpus else "The trace names no GPU"
    if target:
        return target, [f"{why}; the roofline and the predictions are for {target.name}."]
    device = profiles.target(_DEFAULT)
    return device, [f"{why}, so {device.name} is assumed. Pass --target for another."]


def _peak(itemsize: int, device: Device) -> float:
    return 2 * pytorch.matmul_rate(2, device) if itemsize == 1 else pytorch.matmul_rate(itemsize, device)


def _predicted(shape: Shape, device: Device) -> float | None:
    """Returns the predicted µs of our best kernel, or None where our kernels cannot serve."""
    if (shape.backward and shape.page) or ours.unfit(problem := shape.problem()):
        return None
    if shape.backward:
        return found.cost.time if (found := backward.price(problem, device, ON_THE_GPU)) else None
    return best.cost.time if (best := ours.cheapest(ours.KERNELS, problem, device, ON_THE_GPU)) else None


def _row(group: Group, device: Device) -> Row:
    shape, time = group.shape, group.time / group.timed if group.timed else None
    row: Row = dict.fromkeys(column.key for column in _COLUMNS)
    row.update(operator=group.name, calls=group.calls, total_us=time and group.time, kernel_us=time)
    if isinstance(shape, str):
        return row
    counts = (formulas.BACKWARD_FLOPS, formulas.BACKWARD_BYTES) if shape.backward else (formulas.FLOPS, formulas.BYTES)
    flops, moved = (round(sum(formulas.evaluate(count, part) for part in shape.parts())) for count in counts)
    row.update(shape=shape.sizes, dtype=shape.dtype, variant=shape.variant, flops=flops, bytes=moved)
    row.update(attnfuse_us=_predicted(shape, device))
    if time:
        least = max(flops / _peak(shape.itemsize, device), moved / device.bandwidth) / 1e6
        row.update(tflops=flops / time / 1e6, tbs=moved / time / 1e6, roofline_percent=100 * least / time)
    return row


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)


def _notes(groups: list[Group], ties: Ties) -> list[str]:
    notes, total = [], ties.gpu_time
    if not groups:
        notes.append("The trace holds no attention operator that has a performance model.")
    elif not total:
        notes.append("The trace holds no GPU kernels. For times, record with ProfilerActivity.CUDA.")
    else:
        time = sum(group.time for group in groups)
        notes.append(f"Attention takes {time:.1f} µs, {time / total:.1%} of the trace's kernel time.")
        if untimed := sum(group.calls - group.timed for group in groups):
            notes.append(f"Calls with no kernel in the trace, which the times leave out: {untimed}.")
    if ties.replays:
        notes.append("CUDA graphs were replayed. Their kernels belong to no operator, so record without them.")
    operators, kernels, time = ties.missed()
    if operators:
        notes.append(f"No performance model for {_listed(operators)}. The table leaves them out; see --models.")
    if kernels:
        notes.append(f"Kernels that are named like attention, but that no counted call launched: {_listed(kernels)}.")
    if time:
        notes.append(f"The attention that is left out takes another {time:.1f} µs, {time / total:.1%} of kernel time.")
    if any(group.name == MATH for group in groups):
        notes.append(f"{MATH} has no backward operator, so only its forward is counted.")
    for name, shape, *_ in groups:
        notes += [f"{name} has no FLOPs or bytes: {shape}."] if isinstance(shape, str) else shape.assumptions
    return list(dict.fromkeys(notes))


def table(path: Path, target: str | None = None, plugins: Sequence[Path] = ()) -> Table:
    """Builds the table, with a row for each operator and shape, slowest first.

    Bad input raises `ValueError` or `OSError`.
    """
    wanted = None if target is None else profiles.target(target)
    readers, trace = KNOWN | with_plugins(plugins), Trace(path)
    try:
        ties = Ties(trace, readers)
        groups = sorted(ties.groups(), key=lambda group: -group.time)
    except TraceError as error:
        raise ValueError(f"{path}: {error}") from None
    used = [gpu for gpu in trace.gpus if gpu.get("id") in list(ties.devices)]
    device, remarks = _device(used or trace.gpus, wanted)
    remarks += [profiles.ESTIMATED] * device.estimated
    itemsize = next((group.shape.itemsize for group in groups if isinstance(group.shape, Shape)), 2)
    roofline = Roofline(device.name, _peak(itemsize, device), device.bandwidth)
    rows = [_row(group, device) for group in groups]
    return Table("trace", f"Attention in {path.name}", _COLUMNS, rows, _notes(groups, ties) + remarks, roofline)
