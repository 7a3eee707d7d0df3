"""Lets the layers of one forward pass share what they work out from a tensor that each of them is given."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
Shared = dict[Any, Any]


class _Pass(NamedTuple):
    state: tuple
    layers: set[int]
    shared: Shared


_passes = WeakIdKeyDictionary()


def of(tensor: Tensor, layer: Any) -> Shared:
    """It may hold `tensor.detach()`, but not `tensor` or a view of it: then neither would be freed.

    A layer that comes again starts a new pass. The version alone would not do: inference tensors have none, and a CUDA
    graph must record the work, not its result.
    """
    if torch.compiler.is_compiling():
        return {}
    state = (
        tensor.is_inference() or tensor._version,
        id(getattr(layer, "config", None)),
        torch.is_inference_mode_enabled(),
    )
    found = _passes.get(tensor)
    if found is None or found.state != state or id(layer) in found.layers:
        found = _passes[tensor] = _Pass(state, set(), {})
    found.layers.add(id(layer))
    return found.shared


def once(shared: Shared, key: Hashable, make: Callable[[], T]) -> T:
    if key not in shared:
        shared[key] = make()
    return shared[key]
