"""The text that an operator carries, and the launchers that are prepared from it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.cost_model import profiles
from attnfuse.cost_model.describe import describe
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.ir import attention
from attnfuse.ir.plan import BlockSizes

_PREPARED_LIMIT = 4096


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:12]


@cache
def source_hash() -> str:
    """In every operator's text, so that no cache serves what another version of this package traced."""
    package, rooms = Path(__file__).resolve().parent.parent, ("ir", "cost_model", "kernels", "rewriter")
    return _digest(file for room in rooms for file in (package / room).rglob("*.py"))


def version_of(file: str) -> str:
    """`source_hash` for an operator that also runs the code in the folder of `file`."""
    return source_hash() + _digest(Path(file).parent.glob("*.py"))


class Spec(NamedTuple):
    """As text, it lets compile caches work across processes."""

    record: Any  # an `Attention`, or a `Mask` for a summary
    group: tuple[int, ...]
    setting: Setting

    def dumps(self) -> str:
        return f"{source_hash()}|{json.dumps([self.group, *astuple(self.setting)])}|{attention.dumps(self.record)}"

    def problem(self, q: Sequence[int], v: Sequence[int], itemsize: int, sizes: Sequence[int]) -> Problem:
        """For operands of these shapes."""
        shape = (*q[:-1], self.record.keys(v, sizes))
        return describe(self.record, shape, self.group, (q[-1], v[-1]), itemsize, sizes)


@lru_cache(maxsize=1024)
def loads(text: str) -> Spec:
    _, head, body = text.split("|")
    group, blocks, *flags = json.loads(head)
    return Spec(attention.loads(body), tuple(group), Setting(BlockSizes(*blocks), *flags))


def kernel_device(device: torch.device) -> Device:
    """The profile that picks tiles."""
    return (profiles.of(device) if device.type == "cuda" else None) or interpreted()


@cache
def interpreted() -> Device:
    """The interpreter follows an H100's profile, so that tests see the plans that GPUs get. It cannot run Gluon."""
    return replace(profiles.target("h100"), gluon=False)


_prepared: dict[tuple, Any] = {}


def layouts(tensors: Iterable[Tensor]) -> list[tuple]:
    """All that a prepared launch assumes of its tensors, beside their dtypes."""
    return [(x.shape, x.stride(), x.data_ptr() % 16) for x in tensors]


def recall(key: tuple) -> Any:
    return _prepared.get(key)


def keep(key: tuple, value: Any) -> Any:
    if len(_prepared) >= _PREPARED_LIMIT:  # a growing cache brings a new length at every step
        _prepared.clear()
    _prepared[key] = value
    return value


def on_device(device: torch.device, run: Callable[..., Any], *args: Any) -> Any:
    if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return run(*args)
    return run(*args)


def launch(key: tuple, prepare: Callable[[], Callable[..., Any]], device: torch.device, *args: Any) -> Any:
    """Calls the launcher for `key`, which `prepare` makes the first time."""
    if run := _prepared.get(key):
        return on_device(device, run, *args)
    result = on_device(device, run := prepare(), *args)
    keep(key, run)
    return result


def launch_planned(key: tuple, plan: Callable[[Spec], Any], text: str, device: torch.device, *args: Any) -> Any:
    """The same for a pass of `kernels/fitting.py`. Its first call may take other kernels or tiles than were planned."""
    if run := _prepared.get(key):
        return on_device(device, run, *args)
    from attnfuse.kernels.sm90.trust import begin

    spec = loads(text)
    portable = spec._replace(setting=replace(spec.setting, gluon=False))
    result, run = on_device(device, begin, lambda gluon: plan(spec if gluon else portable), args)
    keep(key, run)
    return result


def priced_anyhow(price: Callable[[Setting], Any], setting: Setting) -> Any:
    """At a launch, pinned tiles that do not fit give way. They may be those of a summary for another kernel."""
    return price(setting) or price(replace(setting, blocks=BlockSizes()))
