"""Lets the layers of one forward pass share what they work out from a tensor that each of them is given."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnfuse.runtime.checkpoints import in_backward
from attnfuse.runtime.modes import Shared, once

T = TypeVar("T")


class _ForwardPass(NamedTuple):
    state: tuple
    layers: set[int]
    shared: Shared
    tensor: weakref.ref[Tensor]  # takes the pass out of the table when it is freed


_passes: dict[int, _ForwardPass] = {}  # by id. A `WeakIdKeyDictionary` would add a tenth to a layer's time


def of(tensor: Tensor, layer: Any) -> Shared:
    """It may hold `tensor.detach()`, but not `tensor` or a view of it: then neither would be freed.

    A layer that comes again starts a new pass, unless a checkpoint recomputes it. The version alone would not do:
    inference tensors have none, and a CUDA graph must record the work, not its result.
    """
    if torch.compiler.is_compiling():
        return {}
    state = (
        tensor.is_inference() or tensor._version,
        id(getattr(layer, "config", None)),
        torch.is_inference_mode_enabled(),
    )
    found = _passes.get(key := id(tensor))
    if found is None or found.state != state or (id(layer) in found.layers and not in_backward()):
        found = _passes[key] = _ForwardPass(state, set(), {}, weakref.ref(tensor, partial(_passes.pop, key)))
    found.layers.add(id(layer))
    return found.shared


def latest(tensor: Tensor) -> Shared:
    """After `of`."""
    return _passes[id(tensor)].shared


def joining(tensor: Tensor, layer: Any, key: Hashable) -> Any:
    """What the pass that is under way holds under this key, if the layer is new to it. Then it joins."""
    found = _passes.get(id(tensor))
    if (held := (found.shared if found else {}).get(key)) is None or found is None or id(layer) in found.layers:
        return None
    found.layers.add(id(layer))
    return held


def once_for(shared: Shared, tensors: Sequence[Tensor | None], make: Callable[[], T]) -> T:
    """For these very tensors. One that is freed may hand its id on."""
    if torch.compiler.is_compiling():
        return make()
    key = tuple(map(id, tensors))
    if key in shared and any(held() is None for held in shared[key][0]):
        del shared[key]
    return once(shared, key, lambda: ([weakref.ref(x) for x in tensors if x is not None], make()))[1]
