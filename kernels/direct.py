"""Starts a compiled kernel through Triton's launcher in C, below the Python that wraps it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
from triton.backends.nvidia import driver as nvidia

RELEASE = ".".join(triton.__version__.split(".")[:2])
_KNOWN = "3.6", "3.7", "3.8", "3.9"
_UNUSED = (None,) * (RELEASE in ("3.8", "3.9"))  # the last argument of `make_tensordesc_arg`
_runtime = triton.knobs.runtime


def hooked() -> bool:
    """Whether a tool wants to hear of launches, which only Triton's own way tells it of."""
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def in_context(call: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For what encodes descriptors. That takes a CUDA context, which a thread lacks until its first work on the GPU."""
    try:
        return call(*args, **options)
    except RuntimeError as error:
        if "invalid device context" not in str(error):
            raise
    torch.cuda.set_device(torch.cuda.current_device())
    return call(*args, **options)


class _Address(int):
    """Stands for the tensor under a descriptor."""

    data_ptr = int.__int__


class Map:
    """A descriptor without its tensor."""

    def __init__(self, blank: Any, metadata: Any) -> None:
        self.blank, self.metadata = blank, metadata


@lru_cache(maxsize=4096)
def encoded(form: Map, address: int) -> Sequence[Any]:
    """The launcher's arguments for a descriptor. They hold nothing of the memory but its address."""
    descriptor = object.__new__(type(form.blank))
    vars(descriptor).update(vars(form.blank), base=_Address(address))
    return in_context(nvidia.make_tensordesc_arg, descriptor, form.metadata, *_UNUSED)


def starter(kernel: Any, grid: tuple[int, ...], fixed: tuple[Any, ...]) -> Callable[..., None]:
    launcher, driver = kernel.run, triton.runtime.driver.active
    launch, stream, device = launcher.launch, driver.get_current_stream, driver.get_current_device()
    if hasattr(launch, "__closure__"):  # the wrapper that encodes descriptors
        launch = launch.__closure__[launch.__code__.co_freevars.index("launcher")].cell_contents
    x, y, z = grid
    head = kernel.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    scratch, described = (None, None), (kernel.packed_metadata, None, None, None)  # with no hooks
    if RELEASE == "3.6":
        before = *head, *scratch, *described
        return lambda *args: launch(x, y, z, stream(device), *before, *args, *fixed)
    rest = *head, *described, *scratch, launcher.arg_annotations, launcher.kernel_signature
    return lambda *args: launch(x, y, z, stream(device), *rest, args + fixed)


def bind(
    kernel: Any, grid: tuple[int, ...], blanks: dict[int, Any], fixed: tuple[Any, ...]
) -> tuple[Callable[..., None], dict[int, Map]] | None:
    """What starts a compiled kernel on the current device, and the form of each descriptor by its position.

    That function takes the arguments that are not `fixed`: addresses, and descriptors already `encoded`. None if this
    kernel or this Triton needs Triton's own way.
    """
    launcher = kernel.run
    if RELEASE not in _KNOWN or type(launcher) is not nvidia.CudaLauncher:
        return None
    if launcher.global_scratch_size or launcher.profile_scratch_size or getattr(launcher, "gsan_enabled", False):
        return None
    metadata = getattr(kernel.metadata, "tensordesc_meta", None) or ()
    if len(blanks) != len(metadata):  # they are emulated
        return None
    maps = {at: Map(blank, data) for (at, blank), data in zip(blanks.items(), metadata, strict=True)}
    return starter(kernel, grid, fixed), maps
