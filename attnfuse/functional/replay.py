"""Lets a call that is like earlier ones skip its checks, its views and the dispatcher, where nothing could tell."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse.functional import dispatch, indices
from attnfuse.rewriter import spec
from attnfuse.rewriter.label import is_profiling

Function = TypeVar("Function", bound=Callable[..., Any])
RECORDED = 16  # the call that is recorded, which takes as long as about eight others
_NEVER = -1
_SCALARS = {type(None), bool, int, float}
_C = torch._C


def _observed() -> bool:
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or is_profiling()
        or indices.checking()
    )


def _describe(values: tuple, key: list[Any]) -> list[Tensor] | None:
    """Adds to `key` all that checks and plans read of the arguments. Gives their tensors, or None if it cannot tell."""
    tensors, trains = [], torch.is_grad_enabled()
    for x in values:
        kind = type(x)
        if kind is Tensor:
            if trains and x.requires_grad:
                return None
            try:
                address = x.data_ptr()  # null where the memory was freed, as a sharded weight's is
                key += x.shape, x.stride(), x.dtype, x.device, address and address % 16 + 1, x.is_neg()
            except RuntimeError:  # it is sparse or nested
                return None
            tensors.append(x)
        elif kind in _SCALARS:
            key += kind, x
        elif (kind is tuple or kind is list) and len(x) == 2 and type(x[0]) is type(x[1]) is int:
            key += kind, *x
        else:
            return None
    return tensors


def _record(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The result, and what the table holds from now on."""
    from attnfuse.functional.recording import Recording

    values = [x.detach() if type(x) is Tensor else x for x in (*args, *kwargs.values())]
    recording = Recording([x for x in values if type(x) is Tensor])
    result = recording.watch(partial(fn, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))))
    repeat = recording.function(result)
    device = (result[0] if isinstance(result, tuple) else result).device
    return result, _NEVER if repeat is None else partial(spec.on_device, device, repeat)


def replayed(fn: Function) -> Function:
    """For a function whose work depends on no tensor's contents, and on no state but what `call` looks at."""
    names = list(inspect.signature(fn).parameters)
    lengths = names.index("cache_seqlens") if "cache_seqlens" in names else len(names)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _observed():
            return fn(*args, **kwargs)
        if type(args[lengths] if lengths < len(args) else kwargs.get("cache_seqlens")) is int:  # new at every step
            return fn(*args, **kwargs)
        casts = _C._is_any_autocast_enabled() and (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
        parts = [fn, casts, _C._get_deterministic_algorithms(), *kwargs]
        tensors = _describe((*args, *kwargs.values()), parts)
        if not tensors or not dispatch.uses_kernels(tensors[0]):
            return fn(*args, **kwargs)
        key = tuple(parts)
        known = spec.recall(key) or 0  # a count of calls, until it is a function
        if callable(known):
            result = known(*tensors)
            return fn(*args, **kwargs) if result is None else result
        if known == _NEVER or tensors[0].is_meta:
            return fn(*args, **kwargs)
        result, known = _record(fn, args, kwargs) if known + 1 >= RECORDED else (fn(*args, **kwargs), known + 1)
        spec.keep(key, known)
        return result

    call.__code__ = call.__code__.replace(co_name=fn.__name__)  # Dynamo counts compilations by code object
    return cast(Function, wraps(fn)(call))
