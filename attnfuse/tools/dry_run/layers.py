"""Finds the layers that repeat an earlier one, so that only one of each kind is traced.

Tracing and matching a layer take far longer than running it on fake tensors. So the model runs once, and two layers of
a list are twins if they have the same switches, get the same tensors beside those that the layer before them returned,
and call the same functions on the same shapes and numbers.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnfuse.tools.models import Workload


class Twin(NamedTuple):
    original: str  # the path of the layer that is traced in its place
    forward: Callable[..., Any]  # hands on what it gets


@dataclass
class _Call:
    inputs: dict[int | str, Any]
    steps: list[Hashable] = field(default_factory=list)
    output: Any = None


def _outline(value: Any, tensor: Callable[[Tensor], Hashable] = lambda x: (x.shape, x.dtype)) -> Any:
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, tuple | list):
        return tuple(_outline(part, tensor) for part in value)
    if isinstance(value, dict):
        return tuple((key, _outline(part, tensor)) for key, part in value.items())
    if isinstance(value, slice):
        return _outline((value.start, value.stop, value.step), tensor)
    return value if isinstance(value, int | float | str | torch.dtype) else type(value)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[nn.Module, list[_Call]] = {}
        self.open: list[_Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.open and (name := getattr(func, "__name__", "")) != "__get__":
            step = name, _outline((args, kwargs))
            for call in self.open:
                call.steps.append(step)
        return func(*args, **kwargs or {})

    def enter(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.open.append(_Call({**dict(enumerate(args)), **kwargs}))  # type: ignore[dict-item]
        self.calls.setdefault(layer, []).append(self.open[-1])

    def leave(self, layer: nn.Module, args: tuple, output: Any) -> None:
        self.open.pop().output = output


def _parts(output: Any) -> tuple:
    return output if type(output) is tuple else (output,)


def _hand_on(places: list[int | str | None], is_tuple: bool, /, *args: Any, **kwargs: Any) -> Any:
    found = [None if at is None else args[at] if isinstance(at, int) else kwargs[at] for at in places]
    return tuple(found) if is_tuple else found[0]


def _kind(layer: nn.Module, call: _Call, before: _Call) -> tuple[Hashable, Callable[..., Any]] | None:
    """Returns a key that is equal for twin layers, and a function that stands in for such a layer.

    It returns None for a layer that does more than update what the layer before it returned.
    """
    places = [
        next((at for at, given in call.inputs.items() if given is part and isinstance(part, Tensor)), None)
        for part in _parts(before.output)
    ]
    if not places or places[0] is None or _outline(call.output) != _outline(before.output):
        return None
    shared = _outline({at: given for at, given in call.inputs.items() if at not in places}, id)
    switches: Any = tuple(
        (path, type(module), *(item for item in vars(module).items() if isinstance(item[1], bool | str)))
        for path, module in layer.named_modules()
    )
    return (switches, shared, tuple(call.steps)), partial(_hand_on, places, type(call.output) is tuple)


def twins(workload: Workload) -> dict[str, Twin]:
    """Runs the workload, and returns the layers that repeat an earlier one, by their paths."""
    lists = {path: module for path, module in workload.model.named_modules() if isinstance(module, nn.ModuleList)}
    recorder = _Recorder()
    with ExitStack() as stack:
        for layer in {layer for layers in lists.values() for layer in layers if layer is not None}:
            stack.enter_context(layer.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(recorder.leave))
        with recorder:
            workload.model(*workload.args, **workload.kwargs)
    found: dict[str, Twin] = {}
    for path, layers in lists.items():
        if any(f"{path}.".startswith(f"{outer}.") for outer in found):
            continue
        calls, originals = [recorder.calls.get(layer, []) for layer in layers], dict[Hashable, str]()
        for at in range(1, len(layers)):
            if len(calls[at - 1]) == len(calls[at]) == 1 and (kind := _kind(layers[at], *calls[at], *calls[at - 1])):
                name = f"{path}.{at}"
                if (original := originals.setdefault(kind[0], name)) != name:
                    found[name] = Twin(original, kind[1])
    return found


@contextmanager
def skipping(model: nn.Module, found: dict[str, Twin]) -> Iterator[None]:
    with ExitStack() as stack:
        for path, twin in found.items():
            if "forward" in (attributes := vars(model.get_submodule(path))):
                stack.callback(attributes.update, forward=attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward")
            attributes["forward"] = twin.forward
        yield
