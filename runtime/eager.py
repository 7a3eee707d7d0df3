"""Lets a call of a function that is like an earlier one skip its checks and its look-ups, where nothing could tell.

The first call notes each `step` that it takes from its arguments to its results. Later ones take just those.
"""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from attnfuse.runtime import bind, modes

Function = TypeVar("Function", bound=Callable[..., Any])
SCALARS = {type(None), bool, int, float, str}
_KINDS = "cuda", "cpu"  # of device
_C = torch._C


class _Tape:
    """The steps of one call. Tensors are numbered as they come: the arguments, and then the results of each step."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.held, self.given, self.repeatable = list(tensors), len(tensors), True
        self.steps: list[tuple] = []

    def places(self, tensors: Sequence[Tensor]) -> list[int]:
        try:
            return list(map(list(map(id, self.held)).index, map(id, tensors)))
        except ValueError:
            self.repeatable = False
            return []

    def add(self, function: Callable[..., Any], tensors: Sequence[Tensor], result: Any) -> None:
        self.steps.append((function, self.places(tensors), isinstance(result, Tensor)))
        self.held += [result] if isinstance(result, Tensor) else result or ()

    def repeater(self, result: Any) -> Callable[[list[Tensor]], Any] | None:
        steps, single = self.steps, isinstance(result, Tensor)
        returned = self.places([result] if single else result or ())
        if not (self.repeatable and returned):
            return None

        def repeat(held: list[Tensor]) -> Any:
            for function, places, one in steps:
                made = function(*[held[at] for at in places])
                held += (made,) if one else made or ()
            return held[returned[0]] if single else tuple([held[at] for at in returned])

        if single and [step[1:] for step in steps] == [([*range(self.given)], False)] and returned == [self.given]:
            only = steps[0][0]
            return lambda held: only(*held)[0]
        return repeat


_tape: ContextVar[_Tape | None] = ContextVar("attnfuse.tape", default=None)
whole = ContextVar("attnfuse.whole", default=False)  # while it is set, no call is repeated, and the host checks indices


def step(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Runs `function` and notes it as a step.

    It gives a tensor, several or none, and must hold no tensor and read no data.
    """
    result = function(*tensors)
    if not torch.compiler.is_compiling() and (tape := _tape.get()):
        tape.add(function, tensors, result)
    return result


def spoil() -> None:
    """Says that the call at hand does more than take steps, as by reading data."""
    if not torch.compiler.is_compiling() and (tape := _tape.get()):
        tape.repeatable = False


def casts() -> Sequence[tuple]:
    """The state of autocast."""
    if not _C._is_any_autocast_enabled():
        return ()
    return [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _KINDS]


def _describe(values: tuple, key: list[Any]) -> list[Tensor] | None:
    """Adds to `key` all that checks and plans read of the arguments. Gives their tensors, or None if it cannot tell."""
    tensors = []
    for x in values:
        kind = type(x)
        if kind in SCALARS:
            key += kind, x
        elif kind in modes.PLAIN:
            try:
                address = x.data_ptr()
                key += x.shape, x.stride(), x.dtype, x.device, address and address % 16 + 1, x.requires_grad, x.is_neg()
            except RuntimeError:  # it is sparse or nested
                return None
            tensors.append(x)
        elif (kind is tuple or kind is list) and len(x) == 2 and type(x[0]) is type(x[1]) is int:
            key += kind, *x
        else:
            return None
    if len(set(ids := list(map(id, tensors)))) < len(ids):
        key += map(ids.index, ids)  # which of them are one
    return tensors


def replayed(fn: Function) -> Function:
    """Makes repeated calls of `fn` take only its noted steps.

    Its work must depend on no state but what `call` looks at.
    """
    names = list(parameters := inspect.signature(fn).parameters)
    flags = [name for name in names if isinstance(parameters[name].default, bool)]
    lengths = names.index("cache_seqlens") if "cache_seqlens" in names else len(names)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or modes.is_observed() or whole.get():
            return fn(*args, **kwargs)
        if type(args[lengths] if lengths < len(args) else kwargs.get("cache_seqlens")) is int:  # new at every step
            return fn(*args, **kwargs)
        parts = [fn, torch.is_grad_enabled(), _C._get_deterministic_algorithms(), *casts(), *kwargs]
        if not (tensors := _describe((*args, *kwargs.values()), parts)):
            return fn(*args, **kwargs)
        if (known := bind.table(tuple(parts))).run:
            return known.run(tensors)
        token = _tape.set(tape := _Tape(tensors))
        try:
            result = fn(*args, **kwargs)
        finally:
            _tape.reset(token)
        given = dict(zip(names, args, strict=False)) | kwargs
        if not any(isinstance(given.get(name), Tensor) for name in flags):  # whose truth is data
            known.run = tape.repeater(result)
        return result

    call.__code__ = call.__code__.replace(co_name=fn.__name__)  # Dynamo counts compilations by code object
    return cast(Function, wraps(fn)(call))
