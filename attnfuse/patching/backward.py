"""Gives a patched module second derivatives and batched backwards, which a compiled backward lacks.

Where one is asked for, the original graph runs again and is differentiated.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse.patterns.memory import memory_of
from attnfuse.patterns.nodes import name
from attnfuse.runtime.checkpoints import saves_through_hooks

GiveUp = Callable[[str], NoReturn]  # raises where a second run cannot be exact
_SPARE = 2**20  # bytes of inputs that a call may hold for this, beyond those that its backward saves anyway
_GONE = "its inputs are gone by then, as under autocast or in a checkpoint"
_WRITTEN = "an input, a weight or a buffer was written to in the call or after it"
_STEPWISE = "its graph runs operator by operator, as when it keeps a tensor or under then='eager'"
_VIEWS = "it returns several views of one tensor, or a view of one that it writes to"
_REGIONS = {"autograd_function_apply": "an autograd.Function", "tag_activation_checkpoint": "a checkpoint"}


def _versions(args: Sequence[Any]) -> list[int]:
    return [x._version for x in args if isinstance(x, Tensor) and not x.is_inference()]


def _producer(x: Tensor) -> Any:
    """Returns the autograd node of `x`'s base, since a write to a view gives the view another node."""
    return (x if x._base is None else x._base).grad_fn


def _past_aliases(edge: Any, known: Container[Any]) -> Any:
    """Follows an autograd edge past aliases, since the compiled node may have been given `x[...]` for an input x."""
    while edge not in known and edge[0].name() == "AliasBackward0":
        (edge,) = edge[0].next_functions
    return edge


def _needs_plain_operators(grads: Sequence[Tensor | None]) -> bool:
    """Returns whether this backward runs under `create_graph=True`, `is_grads_batched=True` or `torch.vmap`."""
    batched = (grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads)
    return torch.is_grad_enabled() or torch._C._are_functorch_transforms_active() or any(batched)


def _refuse(give_up: GiveUp, _: object) -> None:
    if torch.is_grad_enabled():
        give_up(_STEPWISE)


class _Pinned(torch.autograd.Function):
    """Gives the same memory with the history that the tensor has now. A view would follow it through later writes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def _held(x: Any, copied: bool) -> Any:
    """Returns what an autograd node keeps of its input `x`, for a second run.

    It cannot keep `x` itself: after `x += result`, x leads back to the node, and neither would be freed.
    """
    if not isinstance(x, Tensor) or (x.is_leaf and x.requires_grad):
        return x
    if copied:
        return x.clone()
    return _Pinned.apply(x) if x.requires_grad else x.detach()


def _edge(held: Tensor) -> Any:
    """Returns the autograd edge to which the gradient of a held input went at the time of the call."""
    return get_gradient_edge(held)[:2] if held.grad_fn is None else held.grad_fn.next_functions[0]


class Differentiable:
    """Runs `compiled`, which was made from `original`. Equal layers share it, also those of a model's deep copies."""

    def __init__(self, compiled: Callable[..., Any], original: fx.GraphModule, is_fused: bool) -> None:
        self._compiled, self._original = compiled, original
        self._is_fused = is_fused
        values = (node.meta.get("example_value") for node in original.graph.nodes)
        self._devices = {x.device for x in values if isinstance(x, Tensor)}
        kinds = {device.type for device in self._devices if torch.amp.is_autocast_available(device.type)}
        self._autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        bodies = (x for x in original.graph.find_nodes(op="get_attr") if x.target in dict(original.named_children()))
        regions = [_REGIONS.get(name(user), f"a call of {name(user)}") for body in bodies for user in body.users]
        self._region = f"it holds {regions[0]}" if regions else ""
        self._writes, self._with_gradients = False, True
        self._unsaved: list[int] | None = None
        self._functions: set[type] = set()  # AOTAutograd's, whose backward is now ours
        self._places: dict[int, int] = {}  # if there is one such function: which result each of its outputs is

    def __call__(self, give_up: GiveUp, *args: Any) -> Any:
        self._with_gradients = torch.is_grad_enabled()  # if not, the graph turns them on
        versions, results = _versions(args), self._compiled(*args)
        if not self._places:
            self._writes = _versions(args) != versions
            if not self._study(give_up, args, results):
                return results
        result = results[next(iter(self._places.values()))]
        if getattr(node := result.grad_fn, "_forward_cls", None) in self._functions:
            node.attnfuse_give_up = give_up
            node.attnfuse_inputs = None if self._writes else self._hold(args, node, result)
        return results

    def _study(self, give_up: GiveUp, args: Sequence[Any], results: Sequence[Any]) -> bool:
        """Hooks the results' autograd nodes, and returns whether one compiled node gives all the results.

        If not, the nodes refuse a backward that they cannot serve.
        """
        given = set() if self._writes else memory_of(args)  # a view of an input is taken outside of that node
        live = {at: x for at, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad}
        live = {at: x for at, x in live.items() if given.isdisjoint(memory_of(x))}
        nodes = set(map(_producer, live.values())) - {None}
        functions = {node._forward_cls for node in nodes if hasattr(getattr(node, "_forward_cls", None), "_aot_id")}
        for function in functions - self._functions:
            self._functions.add(function)
            function.metadata.bw_donated_idxs = []  # PyTorch takes its None for some, under retain_graph
            function.backward = staticmethod(partial(self._backward, function.backward))
        for node in nodes:
            if getattr(node, "_forward_cls", None) in functions:
                node.attnfuse_give_up = give_up
            elif self._is_fused and not functions:
                node.register_prehook(partial(_refuse, give_up))
        if functions and not self._region and len(nodes) == 1 and all(x.grad_fn in nodes for x in live.values()):
            self._places = {x.output_nr: at for at, x in live.items()}
        return bool(self._places)

    def _hold(self, args: Sequence[Any], node: Any, result: Tensor) -> tuple[list[Any], list[int]] | None:
        """Returns the inputs and their versions, or None if holding them until the backward would take too much
        memory.
        """
        tensors = {at: x for at, x in enumerate(args) if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)}
        if saves_through_hooks():
            extra = copied = list(tensors)
        else:
            if self._unsaved is None:
                saved = memory_of(node.saved_tensors)
                self._unsaved = [at for at, x in tensors.items() if saved.isdisjoint(memory_of(x))]
            extra, copied = [at for at in self._unsaved if not args[at].is_leaf], self._unsaved
        if (cost := sum(args[at].nbytes for at in extra)) > _SPARE:
            return None
        # The caller may write to what the backward does not save. Only activations and residuals are worth a copy.
        fits = cost + result.nbytes <= _SPARE
        copied = [at for at in copied if not args[at].is_leaf or (fits and args[at].shape == result.shape)]
        with torch.enable_grad():
            held = [_held(x, at in copied) for at, x in enumerate(args)]
        return held, _versions(held)

    def _backward(self, compiled: Callable[..., Any], node: Any, *given: Any) -> Any:
        grads = given[0] if isinstance(given[0], list) else given  # PyTorch boxes them, in later releases
        if _needs_plain_operators(grads):
            return self._differentiate(node, grads)
        if not torch._C._autograd._get_current_graph_task_keep_graph():  # type: ignore[attr-defined]
            node.attnfuse_inputs = None
        del grads
        return compiled(node, *given)

    def _differentiate(self, node: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        give_up: GiveUp = node.attnfuse_give_up
        if not self._places:
            give_up(self._region or _VIEWS)
        if node.attnfuse_inputs is None:
            _ = node.saved_tensors  # which raises as in eager, if an earlier backward has freed them
            give_up(_WRITTEN if self._writes else _GONE)
        args, versions = node.attnfuse_inputs
        if _versions(args) != versions:
            give_up(_WRITTEN)
        with torch.enable_grad():  # on views, since one input may come from another, and is owed only its own part
            views = {at: x.view_as(x) for at, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        results = self._replay(give_up, [views.get(at, x) for at, x in enumerate(args)])
        pairs = [(results[at], grad) for number, at in self._places.items() if (grad := grads[number]) is not None]
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(views.values()), weights, create_graph=torch.is_grad_enabled(), allow_unused=True
        )
        by_edge = {_edge(args[at]): grad for at, grad in zip(views, found, strict=True)}
        edges = (_past_aliases(edge, by_edge) for edge in node.next_functions if edge[0] is not None)
        return tuple(by_edge[next(edges)] if needed else None for needed in node.needs_input_grad)

    def _replay(self, give_up: GiveUp, args: list[Any]) -> Sequence[Any]:
        gpus = [device for device in self._devices if device.type == "cuda"]

        def draws() -> list[Tensor]:
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._with_gradients))
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the others have no second derivative
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            before, results = draws(), self._original.forward(*args)
            if not all(map(torch.equal, before, draws())):
                give_up("it draws random numbers, as dropout does")
        return results
