"""Gives example values to the nodes of a graph that did not come from Dynamo."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves, tree_map_only

from attnfuse.patterns.nodes import VALUE, example, name, shape
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.options import OptionError
from attnfuse.rewriter.rewrite import REGIONS


class _Propagator(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, mode: FakeTensorMode) -> None:
        super().__init__(module)
        self.mode, self.extra_traceback = mode, False

    def fake(self, value: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: self.mode.from_tensor(x, static_shapes=True), value)

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            value = self.fetch_attr(str(node.target))
            literal = isinstance(value, torch.Tensor) and all("lift_fresh" in name(user) for user in node.users)
            node.meta[VALUE] = value if isinstance(value, torch.nn.Module) else self.fake(value)
            return value if literal else node.meta[VALUE]  # a fake tensor remembers the value of a literal
        if node.op == "call_module" and node.target == "_guards_fn":  # export's own checks of its inputs
            return None
        with self.mode:
            node.meta[VALUE] = super().run_node(node)
        return node.meta[VALUE]

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        called = self.fetch_attr(target)
        state = self.fake({**dict(called.named_parameters()), **dict(called.named_buffers())})
        return torch.func.functional_call(called, state, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator) and target.__name__ in REGIONS:
            args = [_Propagator(arg, self.mode).call if isinstance(arg, fx.GraphModule) else arg for arg in args]
        return target(*args, **kwargs)

    def call(self, *args: Any) -> Any:
        return self.run(*args, enable_io_processing=False)


def _inputs(module: fx.GraphModule, given: Sequence[Any]) -> tuple[list[Any], FakeTensorMode, bool]:
    """Fake inputs, their mode, and whether the graph holds for any sizes."""
    placeholders = module.graph.find_nodes(op="placeholder")
    given = (
        list(given)
        if len(given) == len(placeholders) and not any(isinstance(x, dict | list | tuple) for x in given)
        else _flat(module, given)
    )
    recorded = [example(node) for node in placeholders]
    if any(isinstance(value, FakeTensor) for value in recorded):
        modes = {value.fake_mode for value in recorded if isinstance(value, FakeTensor)}
        symbolic = any(isinstance(n, torch.SymInt) for v in recorded for n in getattr(v, "shape", [v]))
        if len(modes) == 1 and (symbolic or len(given) != len(placeholders)):
            return (
                [x if v is None else v for v, x in zip(recorded, [*given, *recorded], strict=False)],
                modes.pop(),
                False,
            )
    required = sum(not node.args for node in placeholders)
    if not required <= len(given) <= len(placeholders):
        raise OptionError(f"attnfuse: example_inputs has {len(given)} values, and the graph takes {len(placeholders)}")
    mode = detect_fake_mode(given) or FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    any_size = not any(
        isinstance(value, torch.Tensor) for value in (*recorded, *filter(lambda x: isinstance(x, FakeTensor), given))
    )

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        dims = [DimDynamic.DYNAMIC if any_size else DimDynamic.STATIC] * tensor.ndim
        return (
            tensor
            if isinstance(tensor, FakeTensor)
            else mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dims))
        )

    return tree_map_only(torch.Tensor, fake, given), mode, any_size


def _flat(module: fx.GraphModule, given: Sequence[Any]) -> list[Any]:
    return tree_leaves(given) if hasattr(module.graph._codegen, "pytree_info") else list(given)


@contextmanager
def example_values(module: fx.GraphModule, given: Sequence[Any]) -> Iterator[None]:
    """Within the block, every node has an example value.

    A `symbolic_trace` graph holds for any sizes, so it gets symbolic ones. If it is changed, it also gets a check
    of what the rewrite took from the example inputs: ranks, dtypes, sizes of 1, and sizes that are equal.
    """
    if any("example_value" in node.meta for node in module.graph.nodes):
        yield
        return
    inputs, mode, any_size = _inputs(module, given)
    before = set(module.graph.nodes)
    try:
        with enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
            _Propagator(module, mode).call(*inputs)
        yield
        if any_size and set(module.graph.nodes) != before:
            _check_inputs(module)
    finally:
        for graph in (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)):
            for node in graph.nodes:
                node.meta.pop(VALUE, None)


@fx.node.has_side_effect
def check_input(tensor: torch.Tensor, sizes: list[int], dtype: torch.dtype) -> None:
    if list(tensor.shape) != list(sizes) or tensor.dtype != dtype:
        found = f"{tensor.dtype}{list(tensor.shape)}"
        raise RuntimeError(f"attnfuse rewrote this graph for an input of the size and type {dtype}{sizes}, not {found}")


def _check_inputs(module: fx.GraphModule) -> None:
    add = Builder(module.graph)
    placeholders = module.graph.find_nodes(op="placeholder")
    tensors = [node for node in placeholders if isinstance(example(node), torch.Tensor)]
    with add.before(placeholders[-1].next, like=tensors[0]):
        for node in tensors:
            add(check_input, node, list(shape(node)), example(node).dtype)
    module.recompile()
