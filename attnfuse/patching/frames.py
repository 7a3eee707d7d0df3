"""Compiles one private copy of a module's `forward`, with Dynamo and our backend."""

import copy
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NoReturn

import torch
from torch import fx, nn

from attnfuse import _restore
from attnfuse.patching.backward import Differentiable
from attnfuse.patching.kept import BYPASSED, Kept, keep
from attnfuse.patching.payoff import is_weighed, metered
from attnfuse.patching.sharing import Built, Shared
from attnfuse.patterns.nodes import example
from attnfuse.rewriter import owners
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.options import parse
from attnfuse.rewriter.report import Report, Site
from attnfuse.rewriter.reruns import duplicate
from attnfuse.runtime.waits import waiting

_WHILE_TRACING = {
    "recompile_limit": 64,  # training or not, with a mask or a cache or not, sizes of 1: more than Dynamo's 8
    "accumulated_recompile_limit": 4096,  # after a graph break, all layers meet in one function
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "optimize_ddp": False,  # gradients are ready layer by layer as it is
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # or a checkpoint inside that has one would run eagerly
}
_numbers = itertools.count()

# The class's `forward`, or None for an instance's own; whether all sizes are symbolic; whether it is in a checkpoint.
Kind = tuple[Any, bool, bool]


class Settings:
    """The options of one `patch`, and the work that its modules share."""

    def __init__(self, options: dict[str, Any], verdicts: dict[str, bool] | None = None) -> None:
        self.options, self.parsed = options, parse(options).resolved(verdicts or {})
        self.shared = Shared(self.parsed)
        self.needs_second_derivatives = False  # that the graphs cannot give
        self._said: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        """The copy shares the compiled graphs, and nothing that was learnt of how the original is used."""
        twin = object.__new__(Settings)
        vars(twin).update(vars(self), needs_second_derivatives=False, _said=set(self._said))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, ("settings", self.options, self.parsed.verdicts)

    def resolve(self, model: nn.Module) -> None:
        if globs := self.parsed.globs:
            verdicts, named = globs.verdicts([model]), model.named_modules(remove_duplicate=False)
            self.parsed = self.parsed.resolved({path: verdicts[module] for path, module in named})

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)

    def give_up(self, why: str) -> NoReturn:
        self.needs_second_derivatives = True
        raise RuntimeError(
            "attnfuse: a patched module that ran compiled has no second derivative (create_graph=True) and no batched "
            f"backward, since {why}. "
            "Run the forward again: from now on the original modules run wherever gradients are on. To avoid this "
            "error, call attnfuse.unpatch(model) first, or leave the module out with attnfuse.patch(model, exclude=...)"
        )


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def call_original(self: nn.Module, own: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    return type(self).forward(self, *args, **kwargs) if own is None else own(*args, **kwargs)


def clone(function: Any) -> FunctionType:
    """Copies a function under a new name. Dynamo keeps graphs by code object, and notes by name which sizes vary."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_numbers)}")
    made = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


class Frame:
    """The compiled `forward` of one module.

    Another module that passed its guards could still differ, as in being the key of a table.

    Dynamo keeps its backend for as long as the code lives, so this holds the module only weakly.
    """

    def __init__(self, kind: Kind, module: nn.Module, path: str, settings: Settings) -> None:
        self._module, self._path, self._settings = weakref.ref(module), path, settings
        self.sites: list[Site] = []  # of every graph so far, with paths inside the module
        self.is_full = False  # Dynamo has reached its limit
        self.unfused = ""  # why one of its graphs runs as it was traced
        # One for each trace. After a graph break some are the user's own, and count against any torch.compile's limit.
        self._codes: list[CodeType] = []
        function, dynamic, self._may_run_again = kind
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
        """Does what `torch.compile` does, with Dynamo settings that hold only while one of these frames is being
        traced.
        """
        from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

        owners.start_noting()
        note = self._note
        # An integer of the module that changes, as a position in its cache does, becomes symbolic like a size.
        counters = {"allow_unspec_int_on_nn_module": not dynamic}

        class Configured(CatchErrorsWrapper):
            def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
                # A backward that writes over what was saved for it could not serve `retain_graph=True`.
                intact = torch._functorch.config.patch(donated_buffer=False)
                said = waiting("compiling the patched modules, one layer at a time")
                with compile_lock, torch._dynamo.config.patch(_WHILE_TRACING | counters), intact, said:
                    result = super().__call__(frame, *args, **kwargs)
                note(frame.f_code, result.guarded_code is not None)
                return result

        context: Any = torch._dynamo.optimize(self._backend, dynamic=dynamic)
        if hasattr(context, "callback"):  # not if Dynamo is switched off
            context.callback.__class__ = Configured
        return context(self._function)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        paths = self._locate(graph)
        verdicts = {path: self._settings.parsed.allows(join(self._path, path)) for path in paths}
        extra = tuple(paths), tuple(verdicts.values()), self._may_run_again
        compiled, sites = self._settings.shared.get(graph, extra, lambda: self._build(graph, inputs, verdicts))
        if isinstance(compiled, Differentiable):
            compiled = partial(compiled, self._settings.give_up)
        self.sites += sites
        if any(site.reason == BYPASSED for site in sites):
            self.unfused = BYPASSED
        return metered(compiled, graph, sites) if is_weighed(self._settings.parsed) else compiled

    def _build(self, graph: fx.GraphModule, inputs: Sequence[Any], verdicts: dict[str, bool]) -> Built:
        def rewrite(module: fx.GraphModule, **options: Any) -> Built:
            report, whole = Report(), {join(self._path, path): verdict for path, verdict in verdicts.items()}
            compiled = Backend(self._settings.options | options, report, None, whole)(module, inputs)
            return compiled, [replace(s, module=s.module.removeprefix(self._path).lstrip(".")) for s in report.sites]

        results = map(example, graph.graph.output_node().all_input_nodes)
        trains = any(getattr(result, "requires_grad", False) for result in results)
        if not Kept(duplicate(graph), self._may_run_again):
            original = copy.deepcopy(graph) if trains else graph
            compiled, sites = rewrite(graph)
        else:  # it runs operator by operator, where autograd sees each tensor
            original, (compiled, sites) = graph, keep(graph, self._may_run_again, rewrite)
        if trains:
            compiled = Differentiable(compiled, original, any(site.kernel for site in sites))
        return compiled, sites

    def _locate(self, graph: fx.GraphModule) -> list[str]:
        """Gives each node its path in the whole model, for the report and the globs, and returns the paths within
        the module.
        """
        module = self._module()
        inside = {child: path for path, child in module.named_modules()} if module is not None else {}
        caller = next((child for child in owners.running() if child in inside), module)
        paths = []
        for node in owners.all_nodes(graph):
            child = next((owner.module for owner in owners.owners(node) if owner.module in inside), caller)
            paths.append("" if child is None else inside[child])
            owners.set_path(node, join(self._path, paths[-1]), child)
        return paths
