"""A tensor's layout without its data, with the few view operations that arranging operands takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """Returns the strides of a dense tensor of this shape. `order` lists its dimensions in memory, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


class View:
    """A tensor's layout, with methods like a tensor's. Sizes may be symbolic.

    `root` numbers the tensor that it lies in, `offset` elements from that one's first, whose address is `skew` bytes
    past a multiple of 16.
    """

    __slots__ = "shape", "strides", "dtype", "root", "offset", "skew"  # noqa: RUF023 (in the order of its arguments)

    def __init__(
        self, shape: tuple, strides: tuple, dtype: torch.dtype, root: int = -1, offset: Any = 0, skew: int = 0
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.root, self.offset, self.skew = root, offset, skew

    @staticmethod
    def of(x: torch.Tensor, root: int = -1, skew: int = 0) -> "View":
        return View(tuple(x.shape), x.stride(), x.dtype, root, 0, skew)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def broadcast_strides(self) -> tuple[int, ...]:
        return tuple([0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def misalignment(self) -> int:
        return (self.skew + self.offset * self.dtype.itemsize) % 16

    def numel(self) -> Any:
        return math.prod(self.shape)

    def storage_offset(self) -> Any:
        return self.offset

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> "View":
        return View(tuple(shape), tuple(strides), self.dtype, self.root, offset, self.skew)

    def _with(self, dim: int, count: int, sizes: tuple, steps: tuple, shift: Any = 0) -> "View":
        """Returns a view with these `sizes` and `steps` in the place of `count` dimensions from `dim` on."""
        dim %= len(self.shape)
        shape = self.shape[:dim] + sizes + self.shape[dim + count :]
        strides = self.strides[:dim] + steps + self.strides[dim + count :]
        return View(shape, strides, self.dtype, self.root, self.offset + shift, self.skew)

    def narrow(self, dim: int, start: Any, length: Any) -> "View":
        return self._with(dim, 1, (length,), (self.strides[dim],), start * self.strides[dim])

    def select(self, dim: int, at: Any) -> "View":
        return self._with(dim, 1, (), (), at * self.strides[dim])

    def unsqueeze(self, dim: int) -> "View":
        return self._with(dim, 0, (1,), (0,))

    def unflatten(self, dim: int, sizes: tuple[Any, Any]) -> "View":
        return self._with(dim, 1, sizes, (self.strides[dim] * sizes[1], self.strides[dim]))

    def flatten(self, outer: int, inner: int) -> "View":
        """Merges two neighbouring dimensions, whose elements must be evenly spaced."""
        step = self.strides[outer if self.shape[inner] == 1 else inner]
        return self._with(outer, 2, (self.shape[outer] * self.shape[inner],), (step,))

    def permute(self, order: Sequence[int]) -> "View":
        return self.as_strided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order], self.offset)
