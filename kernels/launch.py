"""One kernel launch with everything but its tensors fixed, so that repeating it costs the host little."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from attnfuse.ir.plan import padded
from attnfuse.kernels import direct
from attnfuse.kernels.program import INTERPRETED

# A list that gets each launch's function and tensors.
watcher: ContextVar[list[tuple[Any, tuple]] | None] = ContextVar("attnfuse.watcher", default=None)


def _mend_loop_bounds() -> None:
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _mend_masks() -> None:
    """The interpreter broadcasts a comparison of scalars in their type, which Triton 3.9 refuses as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original = InterpreterBuilder.create_splat

    def splat(builder: Any, kind: Any, x: Any) -> Any:
        return original(builder, kind, TensorHandle(x.data, triton.language.int1) if x.data.dtype == bool else x)

    InterpreterBuilder.create_splat = splat


def _mend_products() -> None:
    """NumPy rounds a score by its place in the tile. The backward must meet the forward's, as it does on a GPU."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_: Any, a: Any, b: Any, total: Any, *__: Any) -> Any:
        product = np.matmul(a.data, b.data, dtype=np.float64) + total.data
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)

    InterpreterBuilder.create_dot = dot


if INTERPRETED:
    _mend_masks()
    _mend_products()
    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds()


class TooLarge(OutOfResources):
    """The kernel of a `launch` does not fit the GPU, even with one stage. It has not started."""

    def __init__(self, required: int, limit: int, name: str, launch: Any = None) -> None:
        super().__init__(required, limit, name)
        self.launch = launch


class Launch:
    """Later calls must pass tensors of the first call's dtypes and 16-byte alignment, and descriptors like its own."""

    def __init__(
        self, kernel: Any, programs: int, fixed: tuple[Any, ...], warps: int, stages: int, registers: int | None = None
    ) -> None:
        self.kernel, self.grid, self.fixed, self.stages = kernel, (programs, 1, 1), fixed, stages
        self.options = {"num_warps": warps, "maxnreg": registers, "enable_fp_fusion": True}  # off from Triton 3.10 on
        self.run: Callable[..., Any] = self._interpret if INTERPRETED else self._compile

    def asserting(self, wanted: bool = True) -> "Launch":
        """Keeps the kernel's assertions, which Triton otherwise drops, and adds none for overflow."""
        self.options |= {"debug": True, "sanitize_overflow": False} if wanted else {}
        return self

    def __call__(self, *tensors: Any) -> None:
        self.run(*tensors)
        if (launches := watcher.get()) is not None:
            launches.append((self.run, tensors))

    def _interpret(self, *tensors: Any) -> None:
        with np.errstate(all="ignore"):
            self.kernel[self.grid](*tensors, *self.fixed)

    def _compile(self, *tensors: Any) -> None:
        args = *tensors, *self.fixed
        # What a score program loads takes shared memory too, by an amount that only the compiler knows.
        for stages in range(self.stages, 1, -1):
            with contextlib.suppress(OutOfResources):
                return self._start(args, stages)
        try:
            return self._start(args, 1)
        except OutOfResources as error:
            raise TooLarge(error.required, error.limit, error.name, self) from None

    def _start(self, args: tuple[Any, ...], stages: int) -> None:
        compiled = direct.in_context(self.kernel[self.grid], *args, num_stages=stages, **self.options)
        self.run = direct.bind(compiled, self.grid, args[: len(args) - len(self.fixed)], self.fixed)


def broadcast_strides(x: Tensor) -> tuple[int, ...]:
    return tuple(0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True))


def stride_unit(*tensors: Tensor) -> int:
    """The elements, up to 16 bytes of them, that divide every stride but the channels'."""
    return math.gcd(16 // tensors[0].element_size(), *(step for x in tensors for step in broadcast_strides(x)[:-1]))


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
    def of(x: Tensor, block: Sequence[int], varlen: bool) -> "Tiling | None":
        """None if the copy engine cannot address `x`."""
        *batch, step, channel = broadcast_strides(x)
        line = 16 // x.element_size()
        unit, step = math.gcd(*batch) or line, step if x.shape[-2] > 1 else line
        steps = [stride // unit for stride in batch]
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, steps, strict=False))
        if x.data_ptr() % 16 or unit % line or step % line or not step or channel != 1 or extent >= 1 << 31:
            return None
        if x.shape[-1] % line or max(block) > 256:
            return None
        if varlen:
            shape, strides = (
                [0x7FFF0000, 0x7FFF0000, extent, 1 << 30, x.shape[-1]],
                [(1 << 34) - step, step, unit, step, 1],
            )
            return Tiling(shape, strides, [1, 1, 1, *block], (*steps, 0, 0)) if x.shape[-2] < 1 << 30 else None
        return Tiling([extent, *x.shape[-2:]], [unit, step, 1], [1, *block], (*steps, 0, 0))

    def over(self, x: Tensor) -> Any:
        descriptor: Any = object.__new__(self.kind)  # its constructor repeats the checks above, at 3 µs a call
        descriptor.base, descriptor.shape, descriptor.strides = x, self.shape, self.strides
        descriptor.block_shape, descriptor.layout = self.block, self.layout
        return descriptor


class Operands:
    """How a kernel addresses its operands: all by the copy engine if that is `wanted` and can, or all directly.

    The kernel takes one for each of `blocks`; those that are missing at the end become None. For a Gluon kernel,
    `gluon` adds to a tiling what that needs.
    """

    def __init__(
        self,
        examples: Sequence[Tensor],
        blocks: Sequence[int],
        wanted: bool,
        varlen: bool,
        gluon: Callable[[Tiling], Tiling] | None = None,
    ) -> None:
        pairs = zip(examples, blocks, strict=False) if wanted and not (varlen and INTERPRETED and not gluon) else ()
        self.tilings = [tiling for x, rows in pairs if (tiling := Tiling.of(x, (rows, padded(x.shape[-1])), varlen))]
        if gluon:
            self.tilings = list(map(gluon, self.tilings))
        self.missing = [None] * (len(blocks) - len(examples))
        self.tma = len(self.tilings) == len(examples)
        self.strides = tuple(t.steps for t in self.tilings) if self.tma else tuple(map(broadcast_strides, examples))

    def __call__(self, *tensors: Tensor) -> tuple[Any, ...]:
        return *(map(Tiling.over, self.tilings, tensors) if self.tma else tensors), *self.missing
