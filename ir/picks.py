"""Lists of the keys that each query picks. With each query as an item, such a list addresses k and v as a cache."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch

from attnfuse.ir.build import apply, cast, where
from attnfuse.ir.evaluate import run
from attnfuse.ir.expr import Expr, const

aten = torch.ops.aten
_INT = torch.int64


def in_order(keys: Any, call: Callable[..., Any] = run) -> Any:
    return call(getitem, call(aten.sort.default, keys), 0)


def listed(keys: Any, end: Any, length: Any, distinct: bool, call: Callable[..., Any] = run) -> tuple[Any, Any]:
    """The entries under `end` of each row of `keys`, moved to its front and followed by zeros, and their count.

    A row has this `length`. With `distinct`, they are sorted and taken once. Every operation goes through `call`.
    """
    keys = in_order(keys, call) if distinct else keys
    taken = call(aten.lt.Scalar, keys, end)
    if distinct:
        before = call(aten.slice.Tensor, call(aten.constant_pad_nd.default, keys, [1, 0], -1), -1, 0, length)
        taken = call(aten.logical_and.default, taken, call(aten.ne.Tensor, keys, before))
    counts = call(aten.cumsum.default, taken, -1)
    blank = call(aten.zeros_like.default, call(aten.constant_pad_nd.default, keys, [1, 0]))
    moved = call(aten.scatter.src, blank, -1, call(aten.mul.Tensor, counts, taken), keys)  # the others all go to 0
    return call(aten.slice.Tensor, moved, -1, 1), call(
        aten.to.dtype, call(aten.select.int, counts, -1, -1), torch.int32
    )


def is_among(number: Expr, entry: Callable[[Expr], Expr], length: Expr, most: int) -> Expr:
    """Builds a binary search for `number` in a sorted list.

    `entry` gives its entries, and its `length` is at most `most`.
    """
    last, place, number = apply("sub", _INT, length, const(1)), const(0), cast(number, _INT)
    for power in reversed(range((most - 1).bit_length())):
        probe = apply("minimum", _INT, apply("add", _INT, place, const(1 << power)), last)
        place = where(apply("le", torch.bool, cast(entry(probe), _INT), number), probe, place)
    return apply("eq", torch.bool, cast(entry(place), _INT), number)
