"""Lets a call of a function that is like an earlier one skip its checks and its look-ups, where nothing could tell.

The first call notes each `step` that it takes from its arguments to its results. Later ones take just those.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from attnfuse.runtime import bind, modes
from attnfuse.runtime.tape import Tape

Function = TypeVar("Function", bound=Callable[..., Any])
SCALARS = {type(None), bool, int, float, str}
_KINDS = "cuda", "cpu"  # of device
_LATEST = 3  # kinds of call that are tried before the table, as a model's layers have few
_C = torch._C
_tape: ContextVar[Tape | None] = ContextVar("attnfuse.tape", default=None)
whole = ContextVar("attnfuse.whole", default=False)  # while it is set, no call is repeated, and the host checks indices


def _noting() -> Tape | None:
    """`torch.compiler.is_compiling` would not do here, as it also holds while another thread compiles."""
    return None if torch.compiler.is_dynamo_compiling() else _tape.get()


def step(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Runs `function` and notes it as a step.

    It gives a tensor, several or none, and must hold no tensor and read no data.
    """
    result = function(*tensors)
    if tape := _noting():
        tape.add(function, tensors, result)
    return result


def view(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Runs a `step` that only rearranges each of the tensors, where it can without a copy.

    A repeated call may take a shorter way to the same memory, so nothing may write to an argument through a result.
    """
    result = function(*tensors)
    if tape := _noting():
        tape.add_views(function, tensors, result)
    return result


def spoil() -> None:
    """Says that the call at hand does more than take steps, as by reading data."""
    if tape := _noting():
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
            key += x.requires_grad, x.is_neg()
            tensors.append(x)
        elif (kind is tuple or kind is list) and len(x) == 2 and type(x[0]) is type(x[1]) is int:
            key += kind, *x
        else:
            return None
    try:
        key += bind.layouts(tensors)
    except RuntimeError:  # one is sparse or nested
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
    lengths = names.index("cache_seqlens") if "cache_seqlens" in names else sys.maxsize

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or modes.is_observed() or whole.get():
            return fn(*args, **kwargs)
        state = torch.is_grad_enabled(), _C._get_deterministic_algorithms(), *casts(), *kwargs
        values, latest = (*args, *kwargs.values()) if kwargs else args, bind.table(fn)
        for suits, run in latest.run or ():
            if suits(state, values):
                return run(values)
        if type(args[lengths] if lengths < len(args) else kwargs.get("cache_seqlens")) is int:  # new at every step
            return fn(*args, **kwargs)
        if not (tensors := _describe(values, parts := [fn, *state])):
            return fn(*args, **kwargs)
        if noted := (known := bind.table(tuple(parts))).run:
            latest.run = (replay := noted.replay(state, values)), *(latest.run or ())[: _LATEST - 1]
            return replay.run(values)
        token = _tape.set(tape := Tape(values, torch.is_grad_enabled() and any(x.requires_grad for x in tensors)))
        try:
            result = fn(*args, **kwargs)
        finally:
            _tape.reset(token)
        given = dict(zip(names, args, strict=False)) | kwargs
        reads_data = any(isinstance(given.get(name), Tensor) for name in flags)
        if tape.finish(result) and not reads_data:
            known.run = tape
        return result

    call.__code__ = call.__code__.replace(co_name=fn.__name__)  # Dynamo counts compilations by code object
    return cast(Function, wraps(fn)(call))
