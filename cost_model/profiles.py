"""Finds the profile of a device: the user's calibration, else one that we ship, else an estimate."""

import os
import re
import warnings
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnfuse.cost_model import families, stored
from attnfuse.cost_model.devices import Device, Facts, matmul_estimate
from attnfuse.cost_model.families import sm90
from attnfuse.cost_model.stored import ProfileError

if TYPE_CHECKING:
    import torch

MEASURED = {name: Path(__file__).with_name("measured") / f"{name}.json" for name in ("h100", "h200")}
_FROM_DATA_SHEETS = {"a100": Facts("NVIDIA A100", 80, 108, 166912, 40 << 20, "flash", 1.8, matmul_estimate(80, 108))}
TARGETS = (*MEASURED, *_FROM_DATA_SHEETS)
ESTIMATED = "This GPU's profile is estimated, so its prices are rough; `attnfuse calibrate` measures one."
in_use: dict[
    int, Device | None
] = {}  # by the GPU's index. A process keeps to one, as compiled graphs rely on its plans


def _read(path: Path) -> Device:
    calibration = stored.read(path)
    timed = {families.parse(name)[1] for name in calibration.timings}
    if sm90.runs_on(Device.of(calibration.facts)) and sm90.NAME not in timed:
        calibration = replace(calibration, lender=_shipped("h100").calibration)
    return Device.of(calibration.facts, calibration)


@cache
def _shipped(name: str) -> Device:
    if name in _FROM_DATA_SHEETS:
        return Device.of(_FROM_DATA_SHEETS[name])
    return _read(MEASURED[name])


@lru_cache(maxsize=8)
def _unchanged(path: Path, *stamp: int) -> Device:
    return _read(path)


def target(name: str | os.PathLike[str]) -> Device:
    """One of `TARGETS`, or the profile in a file."""
    if name in TARGETS:
        return _shipped(name)
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        known = ", ".join(map(repr, TARGETS))
        raise ProfileError(f"target must be one of {known} or a profile's path, not {os.fspath(name)!r}")
    status = path.stat()
    return _unchanged(path, status.st_ino, status.st_mtime_ns, status.st_size)


def path_for(name: str) -> Path:
    """Where the calibration of the GPU with this name is kept."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("ATTNFUSE_PROFILES") or Path(caches) / "attnfuse")
    return folder / ("-".join(re.findall(r"[a-z0-9]+", name.lower()))[:200] + ".json")


def timed(name: str, multiprocessors: int | None) -> Device | None:
    """The profile that was measured on this kind of GPU, if there is one."""

    def suits(device: Device) -> bool:
        return device.name == name and multiprocessors in (None, device.multiprocessors)

    if os.path.exists(path := path_for(name)):
        try:
            if suits(device := target(path)):
                return device
            problem = f"the profile {path} is of {device.name} with {device.multiprocessors} multiprocessors"
        except ProfileError as error:
            problem = str(error)
        warnings.warn(f"attnfuse: {problem}. It is ignored; `attnfuse calibrate` replaces it", stacklevel=2)
    return next(filter(suits, map(_shipped, MEASURED)), None)


def estimate(index: int) -> Facts | None:
    """From a GPU's properties alone. None if our kernels do not run on it."""
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)
    if gpu.major < 8 or torch.version.hip:
        return None
    capability, count = 10 * gpu.major + gpu.minor, gpu.multi_processor_count
    bandwidth = 0.92 * 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8e9 or 0.25  # some report no clock
    sdpa = "cudnn" if gpu.major in (9, 10) else "flash"
    memory = gpu.shared_memory_per_block_optin, gpu.L2_cache_size
    return Facts(gpu.name, capability, count, *memory, sdpa, bandwidth, matmul_estimate(capability, count))


def running(device: Device, facts: Facts) -> Device:
    """What a kernel may use is for the GPU to say, not for a file."""
    return replace(device, shared_memory=facts.shared_memory, capability=facts.capability)


def _gpu(index: int) -> Device | None:
    if (facts := estimate(index)) is None:
        return None
    if (device := timed(facts.name, facts.multiprocessors)) is None:
        device = Device.of(facts, _shipped("h100").calibration if facts.capability == 90 else None)
    return running(device, facts)


def of(device: "torch.device") -> Device | None:
    """None for a device on which we can promise nothing."""
    import torch

    if device.type == "cpu":
        threads = torch.get_num_threads()
        # AMX's figure is an estimate. AVX-512's was measured on an AMD EPYC.
        gain = 8.0 if torch.cpu._is_amx_tile_supported() else 3.0 if torch.cpu._is_avx512_bf16_supported() else 1.0
        return Device("cpu", 0, 0.008 * min(threads, 8), 0.05 * threads, launch=2.0, bf16_gain=gain)
    if device.type != "cuda":
        return None
    if (index := device.index or 0) not in in_use:
        in_use[index] = _gpu(index)
    return in_use[index]


def for_kernels(device: "torch.device") -> Device:
    """The profile that plans our kernels."""
    return (of(device) if device.type == "cuda" else None) or interpreted()


@cache
def interpreted() -> Device:
    """The interpreter follows an H100's profile, so that tests see the plans that GPUs get. It cannot run Gluon."""
    return replace(target("h100"), portable_only=True)


def digests() -> tuple[str, ...]:
    """Of the profiles in use, for the keys of compile caches."""
    return tuple(sorted({gpu.calibration.digest for gpu in in_use.values() if gpu and gpu.calibration}))
