"""Applies `include` and `exclude` to a graph, which under Dynamo may be a small part of the model.

The model is found on Python's stack. Dynamo gives one graph to all equal blocks, so a guard keeps it from those on
which the globs decide otherwise.

A site belongs to the innermost module whose method runs it, however that method was called. A module with several paths
is covered under any of them, for all its calls. A compiled block is judged for each place that it is called from, so a
warm-up on its own does not bind its model.
"""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn

from attnfuse.patterns.sites import may_hold_an_anchor
from attnfuse.rewriter import owners
from attnfuse.rewriter.globs import Globs, paths_in
from attnfuse.rewriter.report import module_of

_REACH = 4  # steps from a compiled function to a model: through closures, arguments, containers and attributes
_SHARED = "attnfuse: include and exclude cannot tell the layers of a nested_compile_region apart, so all are left alone"
_CALL = nn.Module._call_impl.__code__
_last_models: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref, ...]] = weakref.WeakKeyDictionary()
_said: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _reached(value: object, steps: int = _REACH) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif steps:
        for inner in _parts(value):
            yield from _reached(inner, steps - 1)


def _parts(value: Any) -> Sequence[object]:
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*(cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith("empty>")), *named]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if inspect.ismodule(value) or isinstance(value, type):
        return []
    return list(vars(value).values()) if type(value).__dictoffset__ else []


def _models() -> list[nn.Module]:
    """Returns the modules at which paths may start: what `torch.compile` was given, and then each module that is
    calling that.
    """
    found: list[nn.Module] = []
    entered = False
    for frame in owners.frames():
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(torch._dynamo.eval_frame):
            given, entered = frame.f_locals, True
            found += [*_reached(given["fn"]), *_reached([*given["args"], *given["kwargs"].values()])]
        elif entered and (module := owners.module_in(frame)) is not None:
            found.append(module)
    found = [x._orig_mod if isinstance(x, torch._dynamo.OptimizedModule) else x for x in found]
    held = [x.module for x in found if isinstance(x, nn.DataParallel | nn.parallel.DistributedDataParallel)]
    return list(dict.fromkeys([*held, *found]))


class _Scope:
    """The models of the call at hand, in which these `modules` run, and the verdicts of the globs on them."""

    def __init__(self, globs: Globs, modules: Sequence[nn.Module], outermost: Sequence[nn.Module]) -> None:
        models = _models()
        if torch._C._current_graph_task_id() != -1:  # a checkpoint calls the block again, from outside of its model
            earlier = (ref() for module in modules for ref in _last_models.get(module, ()))
            models = list(dict.fromkeys([*models, *(model for model in earlier if model is not None)]))
        inside = {module for model in models for module in model.modules()}
        self.strays = [module for module in dict.fromkeys(outermost) if module not in inside]
        self.models = models + self.strays
        self.verdicts = globs.verdicts(self.models)
        _last_models.update(dict.fromkeys(modules, tuple(map(weakref.ref, self.models))))
        self._globs = globs

    def paths(self) -> dict[nn.Module, str]:
        """Returns each module's path, starting at the largest model that holds it."""
        named = sorted((list(model.named_modules()) for model in self.models), key=len)
        return {module: path for pairs in named for path, module in pairs}

    def check(self) -> None:
        """Warns of globs that match nothing, once for a model."""
        paths = self.paths()
        top = next((model for model in reversed(self.models) if not paths[model]), None)
        where = "the compiled function" if top is None else f"the {type(top).__name__} that runs compiled"
        said = set() if top is None else _said.setdefault(top, set())
        if (complaint := self._globs.complaint(paths_in(*self.models), where)) and complaint not in said:
            warnings.warn(complaint, stacklevel=2)
            said.add(complaint)


def _caller() -> nn.Module | None:
    """The module that has called a plain function, in which Dynamo begins a frame after a graph break."""
    return next((module for module in owners.running() if not isinstance(module, fx.GraphModule)), None)


def _callers() -> Hashable:
    """Tells apart the places that a block is called from, far more quickly than `_models` finds them."""
    methods = (frame for frame in owners.frames() if frame.f_code.co_varnames[:1] == ("self",))
    return tuple(weakref.ref(x.f_locals["self"]) if x.f_code is _CALL else id(x.f_code) for x in methods)


def _guard(globs: Globs, owner: owners.Owner | None, strays: Sequence[nn.Module], verdict: bool) -> None:
    from torch._dynamo.guards import GuardManagerType, install_guard
    from torch._dynamo.source import GlobalStateSource

    known: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, tuple[bool, Any]]] = weakref.WeakKeyDictionary()
    around = weakref.WeakSet(strays)

    def holds(other: object) -> bool:
        if not isinstance(other, nn.Module):
            return other is None and globs.allows("") == verdict
        place = _callers() if torch._C._current_graph_task_id() == -1 else ("again", _last_models.get(other))
        places = known.setdefault(other, {})
        if place not in places:
            scope = _Scope(globs, [other], [model for model in around if other in model.modules()] or [other])
            scope.check()
            places[place] = scope.verdicts[other], _last_models[other]
        allowed, _last_models[other] = places[place]
        return allowed == verdict

    source = owner and owner.source

    def include_and_exclude(builder: Any, guard: Any) -> None:
        why = [f"attnfuse: include and exclude {'allow' if verdict else 'rule out'} this module"]
        if source is None:
            builder.guard_manager.root.add_lambda_guard(lambda _: holds(_caller()), why, None)
        else:  # on a list, since Dynamo may skip the guards on a module that has not changed
            manager = builder.get_guard_manager_from_source(source)
            listed = manager.lambda_manager(lambda module: [module], "", [], GuardManagerType.GUARD_MANAGER)
            listed.add_lambda_guard(lambda modules: holds(*modules), why, None)

    install_guard(GlobalStateSource().make_guard(include_and_exclude))


def _in_shared_regions(graph: fx.GraphModule) -> set[fx.Node]:
    """The nodes that stand for several layers, under `nested_compile_region`."""
    calls = Counter(str(node.target) for node in graph.graph.find_nodes(op="get_attr") for _ in node.users)
    bodies = (getattr(graph, name, None) for name, count in calls.items() if count > 1)
    return {node for body in bodies if isinstance(body, fx.GraphModule) for node in owners.all_nodes(body)}


def read_paths(graph: fx.GraphModule, globs: Globs) -> dict[str, bool]:
    """The verdict on each path that a graph of a whole model names."""
    paths = {*map(module_of, owners.all_nodes(graph)), *paths_in(graph)} if globs else set()
    if complaint := globs.complaint(paths, "this graph"):
        warnings.warn(complaint, stacklevel=3)
    return globs.on_paths(paths)


def locate(graph: fx.GraphModule, globs: Globs) -> dict[str, bool]:
    """Gives each node its path in the model, and returns the verdict on each path. Empty unless Dynamo is waiting."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import tls

    if not globs or getattr(tls, "current_tx", None) is None:
        return {}
    if owners.start_noting():
        raise TensorifyScalarRestartAnalysis(restart_reason="attnfuse needs the module of each node")  # no other passes
    chains = {node: owners.owners(node) for node in owners.all_nodes(graph)}
    anchors, caller = [node for node in chains if node.op.startswith("call") and may_hold_an_anchor(node)], _caller()
    if not anchors:
        return {}
    outside = [] if caller is None else [caller]
    modules = {node: [owner.module for owner in chains[node]] or outside for node in anchors}
    scope = _Scope(globs, [x for node in anchors for x in modules[node]], [x for n in anchors for x in modules[n][-1:]])
    scope.check()
    paths, verdicts, guarded, shared = scope.paths(), {}, set(), _in_shared_regions(graph)
    for node, chain in chains.items():
        owner = next((owner for owner in chain if owner.module in paths), None)
        module = owner.module if owner else caller if caller in paths else None
        path, verdict = ("", globs.allows("")) if module is None else (paths[module], scope.verdicts[module])
        owners.set_path(node, path, module)
        if node in anchors:
            verdicts[path] = verdict
            if (source := owner and owner.source) not in guarded:
                guarded.add(source)
                _guard(globs, owner, scope.strays, verdict)
            if node in shared and len({v for m, v in scope.verdicts.items() if type(m) is type(module)}) > 1:
                warnings.warn(_SHARED, stacklevel=2)
                verdicts[path] = False
    return verdicts
