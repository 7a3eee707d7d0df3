"""Layers that trace to the same graph share one compiled function. Their weights and caches are its inputs.

PyTorch's own caches miss here, as a symbolic size is named after its source, and that holds the layer's number.

Each layer is still traced, because Dynamo's guards alone do not prove that two layers compute the same.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import SymInt, fx
from torch._C._dynamo.guards import GlobalStateGuard
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from attnfuse.rewriter.options import Options
from attnfuse.rewriter.report import Site

Built = tuple[Callable[..., Any], list[Site]]
_KEEP_NO_INPUTS = ("inductor", "aot_eager", "eager")  # another backend may build the weights into its result
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Unique(Exception):
    """The graph holds something that its description would miss."""


@dataclass(frozen=True)
class _Entry:
    built: Built
    state: GlobalStateGuard
    guards: str | None  # what compiling assumed of the symbolic sizes


class Shared:
    def __init__(self, options: Options) -> None:
        from torch._inductor import config

        tied = {"freezing": config.freezing, "triton.cudagraphs": config.triton.cudagraphs}  # to their inputs
        self._is_allowed = options.then in _KEEP_NO_INPUTS and not any(options.inductor.get(*x) for x in tied.items())
        self._entries: dict[Hashable, list[_Entry]] = {}

    def get(self, graph: fx.GraphModule, extra: Hashable, build: Callable[[], Built]) -> Built:
        """Returns what `build` gave for an equal graph and an equal `extra`, and calls it if there was none."""
        if not self._is_allowed:
            return build()
        try:
            key = _describe(graph), _modes(), extra
        except _Unique:
            return build()
        values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        sizes = [value for value in values if isinstance(value, SymInt)]
        hints, state = [size.node.hint for size in sizes], GlobalStateGuard()
        env = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
        assert env is not None
        for entry in self._entries.get(key, ()):
            if entry.state.check() and (not entry.guards or env.evaluate_guards_expression(entry.guards, hints)):
                if entry.guards:
                    bool(env.evaluate_guards_expression(entry.guards, sizes))  # deciding them adds them to this frame
                return entry.built
        built = build()
        guards = env.produce_guards_expression(sizes, guards=env.get_pruned_guards(sizes), ignore_static=False)
        self._entries.setdefault(key, []).append(_Entry(built, state, guards))
        return built


def _modes() -> Hashable:
    """Returns the global modes that compiling reads and that `GlobalStateGuard` does not cover."""
    from torch.nn.attention import _cur_sdpa_kernel_backends

    sdpa = tuple(backend.name for backend in _cur_sdpa_kernel_backends())
    return torch.is_inference_mode_enabled(), torch.get_float32_matmul_precision(), torch.get_default_device(), sdpa


def _describe(graph: fx.GraphModule) -> Hashable:
    """Returns a key that is equal for two graphs only if they compute the same from the same kind of inputs."""
    numbers = {node: at for at, node in enumerate(graph.graph.nodes)}
    symbols: dict[sympy.Symbol, sympy.Symbol] = {}
    storages: set[int] = set()

    def size(value: int | SymInt) -> Hashable:
        expr = value.node.expr if isinstance(value, SymInt) else sympy.Integer(value)
        if not expr.free_symbols <= symbols.keys():
            raise _Unique
        return expr.xreplace(symbols)

    def given(node: fx.Node) -> Hashable:
        value = node.meta.get("example_value")
        if isinstance(value, SymInt):
            return size(value)
        if not isinstance(value, FakeTensor) or value.layout != torch.strided:
            raise _Unique
        if (storage := value.untyped_storage()._cdata) in storages:  # inputs that overlap have guards of their own
            raise _Unique
        storages.add(storage)
        layout = tuple(map(size, (*value.shape, *value.stride(), value.storage_offset())))
        flags = value.requires_grad, value.is_inference(), value.is_conj(), value.is_neg()
        static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        return layout, value.dtype, value.device, flags, static, isinstance(value, torch.nn.Parameter)

    def argument(value: Any) -> Hashable:
        if isinstance(value, fx.Node):
            return numbers[value]
        if isinstance(value, slice):
            return slice, argument((value.start, value.stop, value.step))
        if isinstance(value, list | tuple | dict):
            return type(value), *map(argument, value.items() if isinstance(value, dict) else value)
        if not isinstance(value, _LITERALS):
            raise _Unique
        return repr(value)

    for node in graph.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("example_value"), SymInt):
            if value.node.hint is None:
                raise _Unique
            if value.node.expr.is_Symbol:
                symbols.setdefault(value.node.expr, sympy.Symbol(f"s{len(symbols)}", **value.node.expr.assumptions0))
    steps: list[Hashable] = []
    for node in numbers:
        value = node.meta.get("example_value")
        # A symbolic float is settled between Dynamo and the backend, graph by graph.
        if node.op in ("get_attr", "call_module") or isinstance(value, torch.SymFloat):
            raise _Unique
        if node.op == "placeholder":
            steps.append(given(node))
        else:
            steps.append((node.op, node.target, argument(node.args), argument(node.kwargs)))
    return tuple(steps)
