"""Runs one module's `forward` through Dynamo and our backend."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from attnfuse.patching.checkpoints import saves_through_hooks
from attnfuse.patching.sharing import Shared
from attnfuse.patching.watch import tensors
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


class Settings:
    """The options of one `patch`, and the compiled graphs that its modules share."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.parsed = options, parse(options)
        self.shared = Shared(self.parsed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self.options,)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _call(self: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs) if own is None else own(*args, **kwargs)


def own_frame(function: Any = _call) -> FunctionType:
    """A clone, as Dynamo keeps graphs and their count by code object, and which sizes vary by its name."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_numbers)}")
    clone = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _compile(function: FunctionType, backend: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    """As `torch.compile`, with settings that hold only while one of these frames is being traced."""
    from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

    class Configured(CatchErrorsWrapper):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with compile_lock, torch._dynamo.config.patch(_WHILE_TRACING):
                return super().__call__(*args, **kwargs)

    context: Any = torch._dynamo.optimize(backend, dynamic=dynamic)
    if hasattr(context, "callback"):  # not if Dynamo is switched off
        context.callback.__class__ = Configured
    return context(function)


class Compiled:
    """Dynamo keeps its backend for as long as the code lives, so this holds the module only weakly."""

    def __init__(self, module: nn.Module, path: str, settings: Settings) -> None:
        self.module, self.path, self.settings = weakref.ref(module), path, settings
        self.sites: list[Site] = []  # of every graph so far
        self._entries: dict[tuple[Any, bool], tuple[FunctionType, Callable[..., Any], bool]] = {}
        self._checkpointed_sizes: list[torch.Size] | None = None
        self._warned = False

    def run(self, module: nn.Module, own: Callable[..., Any] | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(arg, Tensor) and arg.is_nested for arg in (*args, *kwargs.values())):
            self._warn("it gets nested tensors, as nn.TransformerEncoder makes unless enable_nested_tensor=False")
            return _call(module, own, *args, **kwargs)
        key = None if own else type(module).forward, saves_through_hooks() and self._sizes_changed((args, kwargs))
        _, compiled, direct = self._entries.get(key) or self._enter(key)
        try:
            result = compiled(module, *args, **kwargs) if direct else compiled(module, own, *args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        if not self.sites:
            self._warn("Dynamo traced no attention in it; TORCH_LOGS=graph_breaks may show why")
        return result

    def release(self) -> None:
        for clone, *_ in self._entries.values():
            torch._dynamo.eval_frame.remove_from_cache(clone.__code__)

    def _sizes_changed(self, arguments: Any) -> bool:
        """A graph for any size would also take the recomputation of a call that ran in a graph for fixed sizes.

        It saves other tensors, which is an error in a checkpoint. So there the two are kept in separate functions.
        """
        sizes = [tensor.shape for tensor in tensors(arguments)]
        self._checkpointed_sizes = self._checkpointed_sizes or sizes
        return sizes != self._checkpointed_sizes

    def _enter(self, key: tuple[Any, bool]) -> tuple[FunctionType, Callable[..., Any], bool]:
        function, dynamic = key
        # A clone of `forward` itself also keeps what follows a graph break apart from other instances.
        direct = isinstance(function, FunctionType) and not torch._dynamo.trace_rules.check(function.__code__)
        direct = direct and not hasattr(function, "_torchdynamo_orig_callable")
        clone = own_frame(function if direct else _call)
        self._entries[key] = clone, _compile(clone, self._backend, dynamic or None), direct
        return self._entries[key]

    def _warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            kind = type(self.module()).__name__
            warnings.warn(f"attnfuse: a patched {kind} runs its attention uncompiled: {why}", stacklevel=2)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        def build() -> tuple[Callable[..., Any], list[Site]]:
            report = Report()
            compiled = Backend(self.settings.options, report)(graph, inputs)
            return compiled, [replace(s, module=s.module.removeprefix(self.path).lstrip(".")) for s in report.sites]

        places = [(path, self.settings.parsed.allows(join(self.path, path))) for path in self._locate(graph)]
        compiled, sites = self.settings.shared.get(graph, tuple(places), build)
        self.sites += [replace(site, module=join(self.path, site.module)) for site in sites]
        return compiled

    def _locate(self, graph: fx.GraphModule) -> list[str]:
        """Gives each node its path in the whole model, for the report and the globs. Returns those in the module."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        module = self.module()
        assert module is not None
        inside, frame = dict(module.named_modules()), InstructionTranslator.current_tx().f_locals.get("self")
        base = next((path for path, child in inside.items() if child is frame), "")
        paths = []
        for node in (n for g in graph.modules() if isinstance(g, fx.GraphModule) for n in g.graph.nodes):
            parts = module_of(node).split(".")  # which may start with the way through a wrapper
            tails = (join(base, *parts[start:]) for start in range(len(parts)))
            paths.append(next((tail for tail in tails if tail in inside), base))
            last = {"attnfuse": (join(self.path, paths[-1]), type(inside[paths[-1]]))}
            node.meta["nn_module_stack"] = {**(node.meta.get("nn_module_stack") or {}), **last}
        return paths
