"""The record of one `patch`, which the model carries."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from attnfuse import _restore
from attnfuse.patching import generate
from attnfuse.patching.forward import ATTRIBUTE, Forward, Stage
from attnfuse.patching.frames import Settings, join
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.globs import paths_in
from attnfuse.rewriter.report import Report, Site, fold_paths

_SHARED = "attnfuse: the modules that a shallow copy shares with a patched model keep that model's options"


def is_compiled(module: nn.Module) -> bool:
    wrapped = isinstance(module, torch._dynamo.OptimizedModule | torch.jit.ScriptModule)
    return wrapped or module._compiled_call_impl is not None


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules that could hold attention, leaving out containers, torch.nn's own leaves and compiled
    modules.
    """
    if id(module) in seen or is_compiled(module):
        return
    seen.add(id(module))
    children, forward = list(module.named_children()), vars(module).get("forward", type(module).forward)
    leaf = not children and str(getattr(forward, "__module__", "")).startswith("torch.nn.")
    if not path or not (leaf or forward is nn.Module.forward):
        yield path, module
    for name, child in children:
        yield from _walk(child, join(path, name), seen)


def _is_inside(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(outer + "."))


def _lenders(model: nn.Module) -> set["Patch"]:
    """Returns the patches of other models, of whose modules this model holds shallow copies that share their
    children.
    """
    inside = set(model.modules())
    tables = {id(module._forward_hooks) for module in inside}
    records = {vars(module).get(ATTRIBUTE) for module in inside}
    records |= {forward.patch() for forward in map(Forward.of, inside) if forward and forward.patch}

    def lends(record: Patch) -> bool:
        top = record._forwards[""].module
        return top not in inside and any(x not in inside and id(x._forward_hooks) in tables for x in top.modules())

    return {record for record in records if record is not None and record._forwards and lends(record)}


def _borrowed(model: nn.Module) -> set[Forward]:
    return {forward for record in _lenders(model) for forward in record._forwards.values()}


def _unshared(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields what `_walk` does, without the modules that the original of a shallow copy has patched."""
    return _walk(model, "", {id(forward.module) for forward in _borrowed(model) if forward.stage is not Stage.OFF})


class Patch:
    """The record at `model.attnfuse_patch`. It prints what was patched, and its `modules` and `sites` are public."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._settings = Settings(options)
        self._forwards: dict[str, Forward] = {}
        self._warned = False
        self._generating = Report()  # the sites of the steps that `generate` compiles
        generate.follow()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, ("patch",), {"_settings": self._settings, "_forwards": self._forwards, "_warned": self._warned}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _generating=Report())
        generate.follow()
        for forward in self._forwards.values():
            forward.patch = weakref.ref(self)

    @property
    def modules(self) -> list[str]:
        """The paths of the patched modules."""
        return self._at(Stage.COMPILED)

    @property
    def sites(self) -> list[Site]:
        """An entry for each softmax or SDPA call in each graph that has been compiled."""
        own = (site for forward in self._forwards.values() if forward.compiled for site in forward.compiled.sites)
        return [*own, *self._generating.sites]

    def backend_for(self, model: nn.Module, part: nn.Module) -> Backend | None:
        """Returns a backend with this patch's options, or None unless all of `part` is patched and any globs start
        at `model`.
        """
        top = self._forwards[""].module
        if part not in top.modules() or (self._settings.parsed.globs and top is not model):
            return None
        return Backend(self._settings.options, self._generating)

    def __repr__(self) -> str:
        def listed(paths: list[str]) -> str:
            return ", ".join(fold_paths(paths)) if paths != [""] else "the model itself"

        count, waiting = len(self.modules), self._at(Stage.WATCHED)
        lines = [
            f"Patched {count} module{'s' * (count != 1)}: {listed(self.modules)}" if count else "Nothing is patched."
        ]
        if waiting := [path for path in waiting if not any(_is_inside(path, outer) for outer in waiting)]:
            lines.append(f"Not called yet: {listed(waiting)}")
        compiled = {path: self._forwards[path].compiled for path in self.modules}
        if idle := [path for path, one in compiled.items() if not (one and one.has_run)]:
            lines.append(f"To be compiled at the next call: {listed(idle)}")
        if small := [path for path, one in compiled.items() if one and one.payoff and one.payoff.declines_some]:
            lines.append(f"Run uncompiled at sizes where that is predicted to be faster: {listed(small)}")
        return "\n".join([*lines, str(Report(self.sites))] if self.sites else lines)

    def serves(self, model: nn.Module, options: dict[str, Any]) -> bool:
        """Returns whether this patch has these options, and still describes the model."""
        now = dict(_unshared(model))
        ours = {id(forward) for forward in self._forwards.values()}
        in_place = all(now.get(path) is forward.module for path, forward in self._forwards.items())
        alone = all(id(found) in ours for found in map(Forward.of, now.values()) if found and found.stage != Stage.OFF)
        return options == self._settings.options and in_place and alone

    def watch(self, model: nn.Module) -> None:
        self._settings.resolve(model)
        for path, module in _unshared(model):
            self._watch_one(path, module)
        inside = set(model.modules())
        shared = [x for x in _borrowed(model) if x.stage is not Stage.OFF and x.module in inside]
        if any(forward.settings.options != self._settings.options for forward in shared):
            self._settings.warn_once(_SHARED)
        self._warned = bool(shared)  # the attention may well be in those
        self._release_the_enclosed()

    def looked_at(self, top: Forward, escaped: bool) -> None:
        """Follows up a watched call of `top`: it watches the enclosing modules again, or warns that nothing was
        patched.
        """
        self._release_the_enclosed()
        model, globs = self._forwards[""].module, self._settings.parsed.globs
        if void := globs and globs.complaint(paths_in(model), f"the patched {type(model).__name__}"):
            self._settings.warn_once(void)
        around = [forward for path, forward in self._forwards.items() if _is_inside(top.path, path)]
        if escaped and around and all(forward.stage is not Stage.COMPILED for forward in around):
            for forward in [*around, top]:  # one of them may drop the probabilities
                self._watch_one(forward.path, forward.module)
            return
        hope = top.path and any(not _is_inside(top.path, path) for path in self._at(Stage.WATCHED))
        if self.modules or hope or void or self._warned:
            return
        self._warned = True
        why = "the call computed no attention"
        if escaped:
            why = "it returns its attention probabilities, as with need_weights=True or output_attentions=True"
        elif globs:
            why += " in a module that include and exclude allow"
        warnings.warn(f"attnfuse: nothing in {type(top.module).__name__} was patched: {why}", stacklevel=6)

    @staticmethod
    def remove(model: nn.Module) -> None:
        borrowed = _borrowed(model)
        for module in model.modules():
            record = vars(module).pop(ATTRIBUTE, None)
            for forward in filter(None, [*(record._forwards.values() if record else ()), Forward.of(module)]):
                if forward not in borrowed:
                    forward.turn(Stage.OFF)
                if forward.module is not module:
                    forward.leave(module)

    def _watch_one(self, path: str, module: nn.Module) -> None:
        forward = self._forwards.get(path)
        # One that is off may live on in a wrapper that we cannot see into. Put around that, it would call itself.
        if forward is None or (forward.stage is Stage.OFF and Forward.of(module) is not forward):
            forward = self._forwards[path] = Forward(module, path, self._settings)
            forward.patch = weakref.ref(self)
        if forward.stage is Stage.OFF:
            forward.turn(Stage.WATCHED)

    def _at(self, stage: Stage) -> list[str]:
        return [path for path, forward in self._forwards.items() if forward.stage is stage]

    def _release_the_enclosed(self) -> None:
        """Stops watching the modules that lie inside a compiled one, since they are traced with it."""
        compiled = self.modules
        for path in self._at(Stage.WATCHED):
            if any(_is_inside(path, outer) for outer in compiled):
                self._forwards[path].turn(Stage.OFF)
