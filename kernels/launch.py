"""One kernel launch, and how it addresses its operands."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from attnfuse.ir import symbols
from attnfuse.ir.fp8 import FP8
from attnfuse.ir.layout import copy_engine_steps
from attnfuse.ir.plan import padded
from attnfuse.ir.view import View
from attnfuse.kernels import direct, interpreter  # noqa: F401
from attnfuse.kernels.program import INTERPRETED


class TooLarge(OutOfResources):
    """The kernel of a launch does not fit the GPU, even with one stage. It has not started."""

    def __init__(self, required: int, limit: int, name: str, part: str = "") -> None:
        super().__init__(required, limit, name)
        self.part = part


def _as_bytes(x: Any) -> Any:
    """Before sm_89, Triton has no pointer to e4m3."""
    if isinstance(x, tuple):
        return getattr(type(x), "_make", tuple)(map(_as_bytes, x))
    return x.view(torch.uint8) if isinstance(x, torch.Tensor) and x.dtype in FP8 else x


class Launch:
    """The kernel's arguments are `tensors`, which hold views, and then the `fixed` ones.

    `part` names the plan that must shrink if it does not fit. With `asserts`, Triton keeps the kernel's assertions.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        tensors: tuple,
        fixed: tuple,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        asserts: bool = False,
        part: str = "rest",
    ) -> None:
        self.kernel, self.grid, self.tensors, self.fixed = kernel, (programs, 1, 1), tensors, fixed
        self.stages, self.part = stages, part
        self.options = {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}  # off from Triton 3.10 on
        self.options |= {"debug": True, "sanitize_overflow": False} if asserts else {}
        self.compiled: Any = None

    def __call__(self, *tensors: Any) -> None:
        """With real tensors and descriptors, of the first call's types and 16-byte alignment."""
        tensors = _as_bytes(tensors)
        if self.compiled is not None:
            direct.in_context(self.compiled[self.grid_now()], *tensors, *self.fixed)
        else:
            (self._interpret if INTERPRETED else self._compile)(*tensors)

    def grid_now(self) -> tuple:
        return self.grid

    def resized(self, grid: tuple, tensors: tuple, fixed: tuple) -> "Launch":
        """The same compiled kernel, for arguments that Triton would specialise it on alike."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), grid=grid, tensors=tensors, fixed=fixed)
        return other

    def direct(self) -> tuple[Callable[..., None], dict[int, direct.Map]] | None:
        """After the first call: see `direct.bind`."""
        blanks = {at: x.tiling.over(None) for at, x in enumerate(self.tensors) if isinstance(x, Tiled)}
        return None if self.compiled is None else direct.bind(self.compiled, self.grid, blanks, self.fixed)

    def _interpret(self, *tensors: Any) -> None:
        with np.errstate(all="ignore"):
            self.kernel[self.grid_now()](*tensors, *self.fixed)

    def _compile(self, *tensors: Any) -> None:
        args = *tensors, *self.fixed
        # What a score program loads takes shared memory too, by an amount that only the compiler knows.
        for stages in range(self.stages, 1, -1):
            with contextlib.suppress(OutOfResources):
                return self._start(args, stages)
        try:
            return self._start(args, 1)
        except OutOfResources as error:
            raise TooLarge(error.required, error.limit, error.name, self.part) from None

    def _start(self, args: tuple[Any, ...], stages: int) -> None:
        self.compiled = direct.in_context(self.kernel[self.grid_now()], *args, num_stages=stages, **self.options)


def stride_unit(*views: View) -> int:
    """The elements, up to 16 bytes of them, that divide every stride but the channels'."""
    steps = [step for x in views for step in x.broadcast_strides[:-1]]
    return int(symbols.call(math.gcd, 16 // min([x.dtype.itemsize for x in views]), *steps))


class Tiling(NamedTuple):
    """An operand as the copy engine sees it: [item offset, sequence, channels], whatever its batch axes.

    The first dimension steps by the greatest common divisor of the batch strides. A varlen one has two more
    in front, with which the engine also keeps a tile inside its sequence (`triton.tools.ragged_tma`).
    """

    shape: list[int]
    strides: list[int]
    block: list[int]
    steps: tuple[int, ...]  # the operand's strides, with those of the batch axes counted in that divisor
    layout: Any = None  # of a tile in shared memory, which a Gluon kernel must be told
    kind: type = TensorDescriptor  # Gluon has its own

    @staticmethod
    def of(x: View, block: Sequence[int], varlen: bool, whole_rows: bool = True) -> "Tiling | None":
        """None if the copy engine cannot address `x`."""
        if max(block) > 256 or (found := copy_engine_steps(x, whole_rows)) is None:
            return None
        unit, step, steps, extent = found
        if varlen:
            shape = [0x7FFF0000, 0x7FFF0000, extent, 1 << 30, x.shape[-1]]
            return Tiling(shape, [(1 << 34) - step, step, unit, step, 1], [1, 1, 1, *block], (*steps, 0, 0))
        return Tiling([extent, *x.shape[-2:]], [unit, step, 1], [1, *block], (*steps, 0, 0))

    def over(self, base: Any) -> Any:
        descriptor: Any = object.__new__(self.kind)  # its constructor repeats the checks above, at 3 µs a call
        descriptor.base, descriptor.shape, descriptor.strides = base, self.shape, self.strides
        descriptor.block_shape, descriptor.layout = self.block, self.layout
        return descriptor


class Tiled:
    """An argument that a kernel gets as a descriptor."""

    __slots__ = "view", "tiling"  # noqa: RUF023 (in the order of its arguments)

    def __init__(self, view: View, tiling: Tiling) -> None:
        self.view, self.tiling = view, tiling


class Addressed(NamedTuple):
    args: tuple  # one for each block that was given; those that have no operand are None
    strides: tuple
    tma: bool


def addressed(
    views: Sequence[View],
    blocks: Sequence[int],
    wanted: bool,
    varlen: bool,
) -> Addressed:
    """All by the copy engine if that is `wanted` and can, or all directly."""
    missing = (None,) * (len(blocks) - len(views))
    alike = all(x.dtype == views[0].dtype for x in views)  # a plan leaves no room for a wider tile
    if wanted and alike and not (varlen and INTERPRETED):
        found = [Tiling.of(x, (rows, padded(x.shape[-1])), varlen) for x, rows in zip(views, blocks, strict=False)]
        if len(tilings := [x for x in found if x]) == len(views):
            return Addressed((*map(Tiled, views, tilings), *missing), tuple([x.steps for x in tilings]), True)
    return Addressed((*views, *missing), tuple([x.broadcast_strides for x in views]), False)
