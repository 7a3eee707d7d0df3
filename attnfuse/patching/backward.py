"""A compiled backward has no derivative and takes no batch. Where one is asked for, the original graph runs again."""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse.patching.checkpoints import saves_through_hooks

_SPARE = 2**20  # bytes of inputs that a call may hold for this, beyond those that its backward saves anyway
_GONE = "its inputs are gone by then, as under autocast or in a checkpoint"
_WRITTEN = "an input, a weight or a buffer was written to in the call or after it"
_OPAQUE = "its graph is not one plain step of autograd's, as when it keeps a tensor or holds a checkpoint"


def _versions(args: Sequence[Any]) -> list[int]:
    return [x._version for x in args if isinstance(x, Tensor) and not x.is_inference()]


def _producer(x: Tensor) -> Any:
    """A write to a view gives it another node, which still leads to that of its base."""
    return (x if x._base is None else x._base).grad_fn


def _past_aliases(edge: Any, known: Container[Any]) -> Any:
    """The compiled node may have been given `x[...]` for an input x."""
    while edge not in known and edge[0].name() == "AliasBackward0":
        (edge,) = edge[0].next_functions
    return edge


def _needs_plain_operators(grads: Sequence[Tensor | None]) -> bool:
    """As under `create_graph=True`, `is_grads_batched=True` or `torch.vmap`."""
    batched = (grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads)
    return torch.is_grad_enabled() or torch._C._are_functorch_transforms_active() or any(batched)


class Differentiable:
    """Runs `compiled`, which was made from `original`. `give_up` raises where a second run cannot be exact."""

    def __init__(
        self, compiled: Callable[..., Any], original: fx.GraphModule, is_fused: bool, give_up: Callable[[str], NoReturn]
    ) -> None:
        self._compiled, self._original, self._give_up = compiled, original, give_up
        self._is_fused = is_fused
        values = (node.meta.get("example_value") for node in original.graph.nodes)
        self._devices = {x.device for x in values if isinstance(x, Tensor)}
        kinds = {device.type for device in self._devices if torch.amp.is_autocast_available(device.type)}
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self._has_regions = any(isinstance(child, fx.GraphModule) for child in original.children())
        self._writes = False
        self._unsaved: list[int] | None = None
        self._functions: set[type] = set()  # AOTAutograd's, whose backward is now ours
        self._places: dict[int, int] = {}  # if there is one such function: which result each of its outputs is

    def __call__(self, *args: Any) -> Any:
        versions, results = _versions(args), self._compiled(*args)
        if not self._places:
            self._writes = _versions(args) != versions
            if not self._study(results):
                return results
        node = results[next(iter(self._places.values()))].grad_fn
        if getattr(node, "_forward_cls", None) in self._functions:
            # An input that is written to leads back to the node, so neither could be freed.
            node.attnfuse_inputs = None if self._writes or self._cost(args, node) > _SPARE else (args, versions)
        return results

    def _study(self, results: Sequence[Any]) -> bool:
        """Whether one compiled node gives all the results. If not, their nodes refuse what they cannot serve."""
        live = {at: x for at, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad}
        nodes = set(map(_producer, live.values())) - {None}
        functions = {node._forward_cls for node in nodes if hasattr(getattr(node, "_forward_cls", None), "_aot_id")}
        for function in functions - self._functions:
            self._functions.add(function)
            function.metadata.bw_donated_idxs = []  # PyTorch takes its None for some, under retain_graph
            function.backward = staticmethod(partial(self._backward, function.backward))
        if functions and not self._has_regions and len(nodes) == 1 and all(x.grad_fn in nodes for x in live.values()):
            self._places = {x.output_nr: at for at, x in live.items()}
        elif self._is_fused and not functions:
            for node in nodes:
                node.register_prehook(self._refuse)
        return bool(self._places)

    def _cost(self, args: Sequence[Any], node: Any) -> int:
        """The bytes that holding `args` until the backward would keep from being freed."""
        if saves_through_hooks():
            return sum(x.nbytes for x in args if isinstance(x, Tensor) and not isinstance(x, nn.Parameter))
        if self._unsaved is None:
            saved = {x.untyped_storage()._cdata for x in node.saved_tensors}
            tensors = ((at, x) for at, x in enumerate(args) if isinstance(x, Tensor))
            self._unsaved = [at for at, x in tensors if x.untyped_storage()._cdata not in saved]
        return sum(args[at].nbytes for at in self._unsaved if not args[at].is_leaf)

    def _refuse(self, _: object) -> None:
        if torch.is_grad_enabled():
            self._give_up(_OPAQUE)

    def _backward(self, compiled: Callable[..., Any], node: Any, *given: Any) -> Any:
        grads = given[0] if isinstance(given[0], list) else given  # PyTorch boxes them, in later releases
        if _needs_plain_operators(grads):
            return self._differentiate(node, grads)
        if not torch._C._autograd._get_current_graph_task_keep_graph():  # type: ignore[attr-defined]
            node.attnfuse_inputs = None
        del grads
        return compiled(node, *given)

    def _differentiate(self, node: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        if not self._places:
            self._give_up(_OPAQUE)
        if node.attnfuse_inputs is None:
            _ = node.saved_tensors  # which raises as in eager, if an earlier backward has freed them
            self._give_up(_WRITTEN if self._writes else _GONE)
        args, versions = node.attnfuse_inputs
        if _versions(args) != versions:
            self._give_up(_WRITTEN)
        with torch.enable_grad():  # on views, since one input may come from another, and is owed only its own part
            views = {at: x.view_as(x) for at, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
            results = self._replay([views.get(at, x) for at, x in enumerate(args)])
        pairs = [(results[at], grad) for number, at in self._places.items() if (grad := grads[number]) is not None]
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(views.values()), weights, create_graph=torch.is_grad_enabled(), allow_unused=True
        )
        by_edge = {get_gradient_edge(args[at])[:2]: grad for at, grad in zip(views, found, strict=True)}
        edges = (_past_aliases(edge, by_edge) for edge in node.next_functions if edge[0] is not None)
        return tuple(by_edge[next(edges)] if needed else None for needed in node.needs_input_grad)

    def _replay(self, args: list[Any]) -> Sequence[Any]:
        gpus = [device for device in self._devices if device.type == "cuda"]

        def draws() -> list[Tensor]:
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the others have no second derivative
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            before, results = draws(), self._original.forward(*args)
            if not all(map(torch.equal, before, draws())):
                self._give_up("it draws random numbers, as dropout does")
        return results
