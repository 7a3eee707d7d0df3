"""Binds a call to launches, for tensors that are laid out alike. One table keeps the most recent."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.call import Call
from attnfuse.runtime.checkpoints import may_be_checkpointed

_loaded = cache(import_module)  # what needs the kernels is loaded at the first launch


class Bound:
    __slots__ = ("run",)

    def __init__(self) -> None:
        self.run: Any = None

    def __call__(self, *tensors: Tensor) -> Any:
        return self.run(*tensors)


@lru_cache(maxsize=4096)
def table(key: Hashable) -> Bound:
    """Returns the entry for `key` in the table of bound calls. A new entry is empty."""
    return Bound()


@lru_cache(maxsize=1024)
def _kin(key: Hashable) -> Any:
    return _loaded("attnfuse.runtime.kin").Kin()


def forget() -> None:
    """Empties the tables. Call it after changing how plans are made."""
    table.cache_clear()
    _kin.cache_clear()


@lru_cache(maxsize=4096)
def _kind(n: int) -> int:
    """Classifies a number by its count of bits and its alignment. Numbers of one kind mostly get the same kernels."""
    return 2 * n.bit_length() + (n % 16 == 0)


def layouts(tensors: Sequence[Tensor]) -> list[tuple]:
    """Returns all that a launch assumes of its tensors.

    Where memory was freed, as a sharded weight's is, a tensor's address is just its offset.
    """
    return [
        (x.shape, x.stride(), x.dtype, x.device, (at := x.data_ptr()) > x.storage_offset() * x.itemsize and at % 16 + 1)
        for x in tensors
    ]


def _first(bound: Bound, key: tuple, prepare: Any, sizes: Sequence[int], laid: list[tuple], device: Any) -> None:
    numbers = [n for x in laid for n in (*x[0], *x[1])] + list(sizes)
    kin = _kin((*key, *[(len(x[1]), x[2:]) for x in laid], *map(_kind, numbers)))
    bound.run = partial(kin.first_call, bound, prepare, numbers, sizes, device)


def unplanned(
    key: tuple, write: Callable[..., None], tensors: Sequence[Tensor], sizes: Sequence[int], device: torch.device
) -> Bound:
    """Binds work that has no plan to choose.

    `write` gets empty `Steps` and the sizes, and `key` holds all else that it reads.
    """
    if (bound := table((*key, device, *sizes, *(laid := layouts(tensors))))).run is None:
        _first(bound, (*key, device), write, sizes, laid, device)
    return bound


def forward(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Bound:
    """Binds a forward. The bound function returns the call's results, and then what its backward needs."""
    if not call.pins.quantises:
        return _forward(call, tensors, sizes)
    # A checkpoint's first run may have no gradients, and must still give what its second does.
    either = Bound()
    either.run = lambda *given: _forward(call.exact if may_be_checkpointed() else call, given, sizes).run(*given)
    return either


def _forward(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Bound:
    if (bound := table((call.text, *sizes, *(laid := layouts(tensors))))).run is None:
        prepare = partial(_loaded("attnfuse.runtime.passes").forward, call)
        _first(bound, (call.text,), prepare, sizes, laid, tensors[0].device)
    return bound


def backward(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], wanted: list[int], *saved: Tensor | None
) -> list[Tensor]:
    """Returns the gradients of the leading tensors, and then of the captured ones that are `wanted`.

    `Saved` describes the other arguments.
    """
    given = [*tensors, *[x for x in saved if x is not None]]
    flags = len(tensors), tuple(wanted), torch._C._get_deterministic_algorithms()
    if (bound := table((call.text, flags, *sizes, *(laid := layouts(given))))).run is None:
        prepare = partial(_loaded("attnfuse.runtime.passes").backward, call, *flags)
        _first(bound, (call.text, flags), prepare, sizes, laid, given[0].device)
    return bound.run(*given)  # type: ignore[no-any-return]
