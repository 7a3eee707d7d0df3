"""The object that stands in for a patched module's `forward`.

A patched module gets two instance attributes: `forward`, and one that notices replicas. To notice copies, its class is
listed in `copyreg.dispatch_table` while it is patched.

A checkpoint's recomputation runs the way its first run did. So a `FlopCounterMode`, or a hook on all modules, that is
on only in the backward does not see the recomputation of a compiled call.
"""

import copy
import copyreg
import inspect
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from attnfuse import _restore
from attnfuse.patching.compiled import Compiled
from attnfuse.patching.frames import Settings, call_original, clone, join
from attnfuse.patching.payoff import Size, size_of
from attnfuse.patching.watch import ModuleCall, Sighting, Watcher
from attnfuse.runtime.checkpoints import Routes, in_backward, unobserved

if TYPE_CHECKING:
    from attnfuse.patching.record import Patch

ATTRIBUTE = "attnfuse_patch"
_KEPT = "module", "path", "previous", "settings", "stage"  # in a copy or a pickle
_REPLICATE = "_replicate_for_data_parallel"
_MODULE_GLOBALS = vars(nn.modules.module)
_COPY = (
    "attnfuse: a shallow copy of a patched module, such as a replica of nn.DataParallel, runs uncompiled; "
    "use copy.deepcopy or DistributedDataParallel"
)
_thread = threading.local()


class Stage(Enum):
    OFF = "off"
    WATCHED = "watched"
    COMPILED = "compiled"


def _is_observed() -> bool:
    """Whether something that must see every operator is at work in this thread."""
    modes = _get_current_dispatch_mode_stack()
    return not all(mode.ignore_compile_internals() for mode in modes) or forward_ad._current_level >= 0 or _is_traced()


def _is_traced() -> bool:
    """Returns whether a tracer or a `torch.func` transform has put its own tensors in the place of the real ones."""
    return (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._is_tracing()
        or is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _bound(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the class's `forward` bound to `module`, if it is a static method, a built-in or the like, and else
    None.
    """
    found = inspect.getattr_static(type(module), "forward")
    if isinstance(found, FunctionType):
        return None
    return found.__get__(module, type(module)) if hasattr(found, "__get__") else found


def _reduce(module: nn.Module) -> Any:
    """Reduces a module for `copy` and `pickle`. The module may itself be a shallow copy that has gone unnoticed."""
    forward = getattr(vars(module).get(_REPLICATE), "__self__", None)
    if isinstance(forward, Forward) and forward.module is not module:
        return forward.disown(module).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    reduced: Any = module.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if not isinstance(forward, Forward):
        return reduced
    if sys._getframe(1).f_code is copy.copy.__code__:
        return forward.disown, (copy._reconstruct(module, None, *reduced),)  # type: ignore[attr-defined]
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    return *reduced[:2], {name: value for name, value in reduced[2].items() if name != _REPLICATE}, *reduced[3:]


class _Reducer:
    """Makes `copy` and `pickle` send a class through `_reduce`, for as long as this object lives.

    An instance's own method would not do, because it could not tell which object it is called on.
    """

    def __init__(self, kind: type) -> None:
        if copyreg.dispatch_table.setdefault(kind, _reduce) is _reduce:  # type: ignore[attr-defined]
            weakref.finalize(self, copyreg.dispatch_table.pop, kind, None)  # type: ignore[attr-defined]


_reducers: weakref.WeakValueDictionary[type, _Reducer] = weakref.WeakValueDictionary()


class Forward:
    """Stands in for a module's `forward`. It is an object, not a closure, so that a copy or a pickle gets its own.

    A shallow copy would share it, and so run the weights of the original. So it is taken out of such copies.
    """

    # With no `__dict__`, `functools.wraps` copies none of this.
    __slots__ = ("__weakref__", *_KEPT, "bound", "compiled", "start", "patch", "routes", "reducer")
    __name__ = "forward"

    def __init__(self, module: nn.Module, path: str, settings: Settings) -> None:
        self.module, self.path, self.settings, self.stage = module, path, settings, Stage.OFF
        self.previous: Callable[..., Any] | None = None  # the instance's own `forward`, if it had one
        self.patch: weakref.ref[Patch] | None = None  # weak, so that copying one layer does not copy the model
        self._reset()

    def _reset(self) -> None:
        from torch._dynamo.eval_frame import skip_code

        skip_code(Forward.__call__.__code__)  # as a frame of its own, all models would share its recompile limit
        self.compiled: Compiled | None = None
        self.reducer: _Reducer | None = None
        self.bound, self.start, self.routes = _bound(self.module), clone(call_original), Routes()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, ("forward",), {name: getattr(self, name) for name in _KEPT} | {"stage": self.stage.value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        self.stage, self.patch = Stage(self.stage), getattr(self, "patch", None)
        self._reset()
        if self.stage is not Stage.OFF:
            self._watch_copies()

    def _watch_copies(self) -> None:
        kind = type(self.module)
        self.reducer = _reducers[kind] = _reducers.get(kind) or _Reducer(kind)
        vars(self.module)[_REPLICATE] = self._replicate_module

    def _replicate_module(self) -> nn.Module:
        asked = sys._getframe(1).f_locals.get("module")  # in `nn.parallel.replicate`
        source = asked if isinstance(asked, nn.Module) and self._is_shared_with(asked) else self.module
        return self.disown(type(source)._replicate_for_data_parallel(source))

    def disown(self, twin: nn.Module) -> nn.Module:
        """Removes all of the patch from a shallow copy, and returns that copy."""
        self.leave(twin)
        vars(twin).pop(ATTRIBUTE, None)
        self.settings.warn_once(_COPY)
        return twin

    @property
    def own(self) -> Callable[..., Any] | None:
        """The original `forward`, or None if that is the class's plain method."""
        return self.bound if self.previous is None else self.previous

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`, which `inspect.signature` looks for here."""
        return self.own or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        """The original's code object, which `torch.export` reads."""
        return self.__wrapped__.__code__

    @classmethod
    def of(cls, module: nn.Module) -> "Forward | None":
        """Returns the `Forward` that a module calls, even from inside wrappers that were put around it, or None."""
        forward: Any = vars(module).get("forward")
        while forward is not None and not isinstance(forward, cls):
            forward = getattr(forward, "__wrapped__", None)
        return forward

    def turn(self, stage: Stage) -> None:
        """Moves to another stage.

        If somebody has wrapped this object, it cannot be taken out, so it stays and passes calls on.
        """
        own = vars(self.module)
        if stage is not Stage.OFF and self.stage is Stage.OFF and Forward.of(self.module) is not self:
            self.previous, own["forward"] = own.get("forward"), self
        elif stage is Stage.OFF:
            self.leave(self.module)
            self.reducer = None
        if stage is not Stage.OFF:
            self._watch_copies()
        if stage is Stage.COMPILED and self.stage is not stage:
            self.routes.begin()
        if stage is not Stage.COMPILED and self.compiled is not None:
            self.compiled.release()
            self.compiled = None
        self.stage = stage

    def leave(self, module: nn.Module) -> None:
        """Takes this object out of `module`, which is its own module or a shallow copy of that."""
        own = vars(module)
        if getattr(own.get(_REPLICATE), "__self__", None) is self:
            del own[_REPLICATE]
        if own.get("forward") is not self:
            return
        if self.previous is None:
            del own["forward"]
        else:
            own["forward"] = self.previous

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A `torch.compile` of the user's gets the original: either it inlines this frame, or it begins at `start`.
        if torch.compiler.is_dynamo_compiling():
            return call_original(self.module, self.own, *args, **kwargs)
        if get_eval_frame_callback():
            return self.start(self.module, self.own, *args, **kwargs)
        caller = sys._getframe(1)
        twin: Any = caller.f_locals.get("self") if caller.f_globals is _MODULE_GLOBALS else self.module
        if twin is not self.module and self._is_shared_with(twin):
            return self.disown(twin).forward(*args, **kwargs)
        if self.stage is Stage.OFF:
            return self.__wrapped__(*args, **kwargs)
        watcher = getattr(_thread, "watcher", None)
        if self.stage is Stage.COMPILED:
            payoff = self.compiled and self.compiled.payoff
            if payoff and not watcher and payoff.skips((*args, *kwargs.values())):
                return self.__wrapped__(*args, **kwargs)
            return watcher.ignore(partial(self._run, args, kwargs)) if watcher else self._run(args, kwargs)
        original = partial(self.__wrapped__, *args, **kwargs)
        size = size_of((*args, *kwargs.values()))
        if watcher and not torch._C._are_functorch_transforms_active():
            return watcher.call(ModuleCall(self, size), original)
        return original() if in_backward() or _is_observed() else self._watch(size, original)

    def _is_shared_with(self, other: Any) -> bool:
        """Returns whether `other` is a copy of this module's `__dict__`, and not merely a module given its
        `forward`.
        """
        own = vars(other)
        return own.get("forward") is self and own.get("_forward_hooks") is self.module._forward_hooks

    def weigh(self, sightings: list[Sighting]) -> None:
        """Prepares to compile, and judges whether that pays, after a watched call has shown that the module holds
        attention.
        """
        self.compiled = Compiled(self.module, self.path, self.settings)
        calls = [call for each in sightings for call in each.calls if call.owner is self]
        if self.compiled.payoff:
            self.compiled.payoff.judge(calls[-1], [each for each in sightings if calls[-1] in each.calls])

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.compiled is None:
            self.compiled = Compiled(self.module, self.path, self.settings)
        if self.routes.repeats_a_direct_call() and not _is_traced():
            with unobserved():
                return self.compiled.run(self.own, args, kwargs)
        if self.routes.takes_detour(_is_observed() or self.compiled.declines(args, kwargs)):
            return self.__wrapped__(*args, **kwargs)
        return self.compiled.run(self.own, args, kwargs)

    def _watch(self, size: Size, original: Callable[[], Any]) -> Any:
        watcher: Watcher[Forward] = Watcher(bool(self.settings.parsed.globs))
        _thread.watcher = watcher
        try:
            with watcher:
                result = watcher.call(ModuleCall(self, size), original)
        finally:
            _thread.watcher = None
        escaped = _settle(watcher)
        if record := self.patch and self.patch():
            record.looked_at(self, escaped)
        return result


def _settle(watcher: Watcher[Forward]) -> bool:
    """Marks the modules that hold attention for compiling, and unpatches the rest.

    It returns whether some probabilities left the outermost module.
    """
    holders: dict[Forward, list[Forward]] = {}  # each with the modules around it
    escaped = False
    for attention in watcher.attentions():
        site = attention.site.owner
        path = next((path for path, module in site.module.named_modules() if module is attention.caller), "")
        if not site.settings.parsed.allows(join(site.path, path)):
            continue
        if (call := attention.holder()) is None:
            escaped = True
            continue
        *outer, holder = (each.owner for each in attention.calls[: attention.calls.index(call) + 1])
        # Without gradients, this layer's fast path computes the attention itself, and never calls the child.
        if outer and type(outer[-1].module).forward is nn.TransformerEncoderLayer.forward:
            holder = outer.pop()
        holders[holder] = outer
    for forward in watcher.ran:
        holds = forward in holders and not any(other in holders and other is not forward for other in holders[forward])
        if forward.stage is Stage.WATCHED:
            forward.turn(Stage.COMPILED if holds else Stage.OFF)
            if holds:
                forward.weigh(watcher.attentions())
    return escaped
