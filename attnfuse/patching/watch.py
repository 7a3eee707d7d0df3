"""Watches the operators of one eager call, to learn which modules compute attention.

It only locates: whether a site is attention that can be fused is for the matcher to prove. Module hooks or a function
mode would turn torch.nn's fast paths off; a dispatch mode leaves the call as it is.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from attnfuse.patching.stake import UNKNOWN, Stake, by_hand, idleness, of_sdpa
from attnfuse.patterns.core import SOFTMAXES
from attnfuse.patterns.nodes import by_name
from attnfuse.patterns.products import PRODUCTS, SDPA
from attnfuse.rewriter.owners import running

Owner = TypeVar("Owner")
_WHOLE = SDPA | {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_WHOLE |= {"_scaled_dot_product_attention_math_for_mps", "_scaled_dot_product_fused_attention_overrideable"}
_UNBATCHED = {"mm", "addmm"}
_ENDS = {"linear", "topk", "sort", "argmax", "convolution", "embedding"}  # what comes out is neither of the two


@dataclass(eq=False)
class ModuleCall(Generic[Owner]):
    owner: Owner
    size: Any  # whatever its owner notes of its arguments
    returned: set["Sighting"] = field(default_factory=set)  # those whose probabilities are in its result
    idle: float = 0.0  # µs that the GPU is predicted to wait for the host in it; negative if the host waits


@dataclass(eq=False)
class Sighting:
    calls: tuple[ModuleCall, ...]  # those that enclose every step so far, outermost first
    site: ModuleCall  # the innermost at the softmax
    caller: nn.Module | None  # whose method runs the softmax, which need not be a `forward`
    stake: Stake
    by_hand: bool = False
    complete: bool = False

    def holder(self) -> ModuleCall | None:
        return next((call for call in reversed(self.calls) if self not in call.returned), None)


@dataclass(frozen=True)
class _Role:
    """What the values in a storage come from."""

    weight: bool = False  # parameters alone
    scores: tuple[ModuleCall, ...] = ()  # a product inside these calls
    when: int = 0  # the number of that product
    channels: int = 0  # about as many as it sums over
    probabilities: frozenset[Sighting] = frozenset()


_PLAIN, _WEIGHT = _Role(), _Role(weight=True)


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors([getattr(value, item.name, None) for item in fields(value)])


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _shared(one: tuple[ModuleCall, ...], other: tuple[ModuleCall, ...]) -> tuple[ModuleCall, ...]:
    return tuple(call for call, same in zip(one, other, strict=False) if call is same)


class Watcher(TorchDispatchMode, Generic[Owner]):
    """Finds attention among eager operators: a product, its softmax and a product with that, or one fused operator.

    A router's scores come from a weight matrix, so it is none.
    """

    supports_higher_order_operators = True

    def __init__(self, finds_callers: bool) -> None:
        super().__init__()
        self._finds_callers = finds_callers  # a look at a frame keeps its locals alive until it ends
        self.ran: dict[Owner, None] = {}
        self._found: list[Sighting] = []
        self._calls: tuple[ModuleCall, ...] = ()
        self._roles: WeakKeyDictionary[Any, _Role] = WeakKeyDictionary()
        self._products, self._blind = 0, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would give up on what is compiled inside

    def __enter__(self) -> "Watcher[Owner]":
        """The base class also saves and restores global flags, which calls that overlap in threads leave set."""
        _push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        _pop_mode()

    def attentions(self) -> list[Sighting]:
        return [attention for attention in self._found if attention.complete]

    def call(self, call: ModuleCall[Owner], run: Callable[[], Any]) -> Any:
        outer = self._calls
        self._calls, self.ran[call.owner] = (*outer, call), None
        try:
            result = run()
        finally:
            self._calls = outer
        call.returned.update(*(self._role(tensor).probabilities for tensor in tensors(result)))
        return result

    def ignore(self, run: Callable[[], Any]) -> Any:
        before, self._blind = self._blind, True
        try:
            return run()
        finally:
            self._blind = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._blind and isinstance(func, torch._ops.OpOverload):
            name, outputs = func.overloadpacket.__name__.removesuffix("_"), list(tensors(result))
            inputs, flops = list(tensors((args, kwargs))), 0
            if name in _WHOLE:
                stake = of_sdpa(by_name(func._schema, args, kwargs or {})) if name in SDPA else UNKNOWN
                self._whole(stake, outputs[1:] if name == "_native_multi_head_attention" else [])
                flops = stake.scores and 4 * stake.scores * inputs[0].shape[-1]
            else:
                self._mark(outputs, self._step(name, [self._role(tensor) for tensor in inputs], inputs))
                if name in PRODUCTS and inputs[-1].ndim > 1 and not inputs[-1].is_nested:
                    flops = 2 * outputs[0].numel() * inputs[-1].shape[-2]
            idle = idleness(inputs + outputs, func.is_view or name == "_unsafe_view", flops)
            for call in self._calls:
                call.idle += idle
        return result

    def _caller(self) -> nn.Module | None:
        return next(running(), None) if self._finds_callers else None

    def _whole(self, stake: Stake, probabilities: list[Tensor]) -> None:
        self._found.append(Sighting(self._calls, self._calls[-1], self._caller(), stake, complete=True))
        self._mark(probabilities, _Role(probabilities=frozenset(self._found[-1:])))

    def _step(self, name: str, roles: list[_Role], inputs: list[Tensor]) -> _Role:
        held = frozenset().union(*(role.probabilities for role in roles))
        if name in PRODUCTS:
            return self._product(name, roles, inputs, held)
        if not roles or name in _ENDS or name.endswith("_like") or name.startswith("new_"):
            return _PLAIN
        latest = max(roles, key=lambda role: role.when)
        if latest.scores and (name in SOFTMAXES or name == "exp"):
            calls, stake = _shared(latest.scores, self._calls), by_hand(inputs[0], latest.channels)
            self._found.append(Sighting(calls, self._calls[-1], self._caller(), stake, name == "exp"))
            return _Role(probabilities=frozenset(self._found[-1:]))
        if name == "sum":  # a denominator, which may divide after the second product
            held = frozenset(attention for attention in held if not attention.by_hand)
        return _Role(all(role.weight for role in roles), latest.scores, latest.when, latest.channels, held)

    def _product(self, name: str, roles: list[_Role], inputs: list[Tensor], held: frozenset[Sighting]) -> _Role:
        factors = list(zip(roles, inputs, strict=True))[-2:]
        if any(role.weight and (name in _UNBATCHED or tensor.ndim < 3) for role, tensor in factors):
            return _PLAIN
        waiting = [attention for attention in held if not attention.complete]
        for attention in held:
            attention.calls, attention.complete = _shared(attention.calls, self._calls), True
        self._products += 1
        channels = 0 if inputs[-1].is_nested else min(inputs[-1].shape[-2:], default=0)
        return _PLAIN if waiting else _Role(scores=self._calls, when=self._products, channels=channels)

    def _role(self, tensor: Tensor) -> _Role:
        if isinstance(tensor, nn.Parameter):
            return _WEIGHT
        storage = _storage(tensor)
        return _PLAIN if storage is None else self._roles.get(storage, _PLAIN)

    def _mark(self, outputs: list[Tensor], role: _Role) -> None:
        for storage in map(_storage, outputs):
            if storage is not None:
                self._roles[storage] = role
