"""One copy of a `forward` under Dynamo and our backend."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn

from attnfuse.patching.payoff import is_weighed, metered
from attnfuse.patching.sharing import Shared
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.options import parse
from attnfuse.rewriter.report import Report, Site, module_of

_WHILE_TRACING = {
    "recompile_limit": 64,  # training or not, with a mask or a cache or not, sizes of 1: more than Dynamo's 8
    "accumulated_recompile_limit": 4096,  # after a graph break, all layers meet in one function
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "optimize_ddp": False,  # gradients are ready layer by layer as it is
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # or a checkpoint inside that has one would run eagerly
}
_numbers = itertools.count()

Kind = tuple[Any, bool]  # the class's `forward`, or None for an instance's own; and whether all sizes are symbolic


class Settings:
    """The options of one `patch`, and the work that its modules share."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.parsed = options, parse(options)
        self.shared = Shared(self.parsed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self.options,)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def call_original(self: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs) if own is None else own(*args, **kwargs)


def clone(function: Any) -> FunctionType:
    """Dynamo keeps graphs and their count by code object, and which sizes vary by its name."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_numbers)}")
    made = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


class Frame:
    """It serves one module. Another that passed its guards could still differ, as in being the key of a table.

    Dynamo keeps its backend for as long as the code lives, so this holds the module only weakly.
    """

    def __init__(self, kind: Kind, module: nn.Module, path: str, settings: Settings) -> None:
        self._module, self._path, self._settings = weakref.ref(module), path, settings
        self.sites: list[Site] = []  # of every graph so far, with paths inside the module
        self.is_full = False  # Dynamo has reached its limit
        # One for each trace. After a graph break some are the user's own, and count against any torch.compile's limit.
        self._codes: list[CodeType] = []
        function, dynamic = kind
        # A clone of `forward` itself also keeps what follows a graph break apart from other instances.
        self._direct = (
            isinstance(function, FunctionType)
            and not torch._dynamo.trace_rules.check(function.__code__)
            and not hasattr(function, "_torchdynamo_orig_callable")
        )
        self._function = clone(function if self._direct else call_original)
        self._compiled = self._compile(dynamic or None)

    def run(self, module: nn.Module, own: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._direct:
            return self._compiled(module, *args, **kwargs)
        return self._compiled(module, own, *args, **kwargs)

    def release(self) -> None:
        for code in self._function.__code__, *self._codes:
            torch._dynamo.eval_frame.remove_from_cache(code)

    def _note(self, code: CodeType, compiled: bool) -> None:
        if compiled:
            self._codes.append(code)
        elif self._codes.count(code) >= _WHILE_TRACING["recompile_limit"]:
            self.is_full = True

    def _compile(self, dynamic: bool | None) -> Callable[..., Any]:
        """As `torch.compile`, with settings that hold only while one of these frames is being traced."""
        from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

        note = self._note
        # An integer of the module that changes, as a position in its cache does, becomes symbolic like a size.
        counters = {"allow_unspec_int_on_nn_module": not dynamic}

        class Configured(CatchErrorsWrapper):
            def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
                with compile_lock, torch._dynamo.config.patch(_WHILE_TRACING | counters):
                    result = super().__call__(frame, *args, **kwargs)
                note(frame.f_code, result.guarded_code is not None)
                return result

        context: Any = torch._dynamo.optimize(self._backend, dynamic=dynamic)
        if hasattr(context, "callback"):  # not if Dynamo is switched off
            context.callback.__class__ = Configured
        return context(self._function)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        def build() -> tuple[Callable[..., Any], list[Site]]:
            report = Report()
            compiled = Backend(self._settings.options, report)(graph, inputs)
            return compiled, [replace(s, module=s.module.removeprefix(self._path).lstrip(".")) for s in report.sites]

        paths = self._locate(graph, InstructionTranslator.current_tx().f_locals.get("self"))
        places = tuple((path, self._settings.parsed.allows(join(self._path, path))) for path in paths)
        compiled, sites = self._settings.shared.get(graph, places, build)
        self.sites += sites
        return metered(compiled, graph, sites) if is_weighed(self._settings.parsed) else compiled

    def _locate(self, graph: fx.GraphModule, traced: object) -> list[str]:
        """Gives each node its path in the whole model, for the report and the globs. Returns those in the module."""
        module = self._module()
        inside = dict(module.named_modules()) if module is not None else {}
        base = next((path for path, child in inside.items() if child is traced), "")
        paths = []
        for node in (n for g in graph.modules() if isinstance(g, fx.GraphModule) for n in g.graph.nodes):
            parts = module_of(node).split(".")  # which may start with the way through a wrapper
            tails = (join(base, *parts[start:]) for start in range(len(parts)))
            paths.append(next((tail for tail in tails if tail in inside), base))
            last = {"attnfuse": (join(self._path, paths[-1]), type(inside.get(paths[-1])))}
            node.meta["nn_module_stack"] = {**(node.meta.get("nn_module_stack") or {}), **last}
        return paths
