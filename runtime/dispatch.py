"""Takes the call of an eager entry point to our kernels or to PyTorch's operators."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.cost_model import profiles
from attnfuse.cost_model.choose import Choice, Circumstances, Entries, Offer, Posed, enter, pose
from attnfuse.cost_model.cost import FREE
from attnfuse.cost_model.describe import describe
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import coarse
from attnfuse.ir import operands, reference
from attnfuse.ir.call import Call
from attnfuse.ir.evaluate import run
from attnfuse.ir.fp8 import E4M3
from attnfuse.ir.plan import LINE
from attnfuse.runtime import (
    bind,
    draws,
    eager,
    emit,
    guards,  # noqa: F401 (it registers operators)
    modes,
    pytorch,
    stand_ins,
    switches,
    trials,
)
from attnfuse.runtime.autograd import AfterSdpa
from attnfuse.runtime.library import ops
from attnfuse.runtime.operators import launch, summary_step

Route = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Decided(NamedTuple):
    call: Call  # as its operator gets it
    choice: Choice | None = None  # if it was priced


def uses_kernels(q: Tensor) -> bool:
    return q.is_cuda or (os.environ.get("TRITON_INTERPRET") == "1" and q.dtype in (E4M3, torch.float16, torch.float32))


def profile(where: torch.device, on: frozenset[str] | None = None) -> tuple[Device | None, bool]:
    """Returns the profile that prices the call, and whether our kernels are to run at any price, as in the
    interpreter.
    """
    if where.type != "cuda":
        return profiles.for_kernels(where) if where.type == "cpu" else None, True
    on = on or switches.now()  # under `sdpa_kernel`, nothing may take a mask
    return switches.live(where, on), on | {"cudnn"} != switches.ALL


def _example(size: Any) -> int:
    """Returns a symbolic size's value in this trace, with no guard.

    That is safe, as every choice is right at every size.
    """
    return size if isinstance(size, int) else int(size.node.hint or 1)


def _copied(x: Tensor) -> int:
    """The bytes that `in_lines` writes."""
    if x.ndim != 4 or 1 in (shape := list(map(_example, x.shape)))[2:]:
        return 0
    whole = shape[3] % LINE == 0 and [_example(step) for step in x.stride()[2:]] == [shape[3], 1]
    return 0 if whole else math.prod(shape) * x.element_size()


def priced(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], traced: bool, device: Device, only_ours: bool
) -> Decided:
    q, _, v = operands.shapes(call, tensors, sizes)
    *shape, d, dv = map(_example, (*operands.scores(call, q, v, sizes), q.shape[-1], v.shape[-1]))
    captured, masks = tensors[call.leading :] if call.layout == "heads" else (), call.attention.mask.count("load")
    copied, sizes = [_copied(x) for x in captured], list(map(_example, sizes))
    learns = call.gradients and any(x.requires_grad and x.shape[3] != 1 for x in captured)
    source = Circumstances(traced, sum(copied[:masks]), sum(copied[masks:]), learns, only_ours)
    key = call, pose(call, shape, (d, dv), q.dtype, sizes), source, device
    entries, decided, settled = _priced(*key)
    if not (device.asks and trials.is_allowed(tensors[0].device, call.pins.deterministic)):
        return decided
    if settled:
        return settled[0]
    unlike = call.attention.dropout or learns  # a trial drops no weights, and gives no bias a gradient
    if unlike or entries.usage.by_hand or not (rivals := entries.contest.rivals()):
        settled.append(decided)
        return decided
    lined = [None] * call.leading + [3 if size else None for size in copied]
    blanks = [
        stand_ins.blank([*map(_example, x.shape)], [*map(_example, x.stride())], x.dtype, dim)
        for x, dim in zip(tensors, lined, strict=True)
    ]
    subject = stand_ins.Subject(_ours(call, entries.mine), blanks, sizes)
    problem = describe(call.attention, shape, call.group, (d, dv), q.dtype.itemsize, sizes)
    question = trials.Question(entries.contest, subject, problem, {"sdpa": entries.usage}, tensors[0].device)
    if factors := trials.settle(question, rivals):
        settled.append(decided := _decided(call, entries.choice(factors)))
    return decided


@lru_cache(maxsize=256)
def _planned(call: Call, kernel: str, plans: tuple) -> Call:
    operator = call.pins.kernel
    if operator in ("auto", "cheapest"):  # with no summary, it can choose again at other sizes
        operator = kernel if call.attention.mask.keep else "cheapest"
    return replace(emit.planned(call, operator, Offer(FREE, kernel, dict(plans))), seeded=True)


def _ours(call: Call, offer: Offer | None) -> Call:
    return _planned(call, offer.kernel, tuple(offer.plans.items())) if offer else call.pinning(kernel="sdpa")


def _decided(call: Call, choice: Choice) -> Decided:
    return Decided(_ours(call, choice.offer), choice)


@lru_cache(maxsize=2048)
def _priced(call: Call, posed: Posed, source: Circumstances, device: Device) -> tuple[Entries, Decided, list[Decided]]:
    """Returns the candidates, the choice by their prices, and a list that takes the choice once any trial has been
    made.
    """
    entries = enter(call, posed, source, device)
    return entries, _decided(call, entries.choice()), []


def decide(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], traced: bool) -> Decided:
    """Chooses what runs an eager call. If `traced`, the tensors may hold no data."""
    if modes.is_transformed():
        return Decided(call.pinning(kernel="plain"))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        call = call.training
    if call.in_pytorch or call.layout == "tokens":
        return Decided(call)
    where = tensors[0].device  # a stand-in's choice outlives any `sdpa_kernel`
    device, only_ours = profile(where, switches.ALL) if call.pins.stands_in else profile(where)
    if device is None or not tensors[0].numel() or not tensors[2].numel():
        return Decided(call.pinning(kernel="sdpa"), Choice("sdpa", repeats=True))
    q, _, v = tensors[:3]
    if traced or call.pins.lengths != "growing" or q.shape[2] != 1:
        return priced(call, tensors, sizes, traced, device, only_ours)
    # A decode step is bound by the host. It has the price of the last one, unless its rounded length is another.
    learned = [x.requires_grad for x in tensors[3:]]
    known = bind.table((call.text, q.shape, *v.shape[1::2], coarse(v.shape[2]), device, only_ours, *sizes, *learned))
    known.run = known.run or priced(call, tensors, sizes, traced, device, only_ours)
    return known.run


def is_opaque(call: Call, first: Tensor, traced: bool) -> bool:
    """Returns whether a call runs as our operator.

    A traced call in PyTorch's operators does if it must look at the data.
    """
    if not call.in_pytorch or call.pins.kernel == "reference":
        return True
    if not traced or call.pins.kernel == "plain":
        return False
    return call.layout == "tokens" or (first.is_cpu and call.gradients and not call.attention.dropout)


def _compact(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else eager.step(Tensor.contiguous, x)


def _in_lines(x: Tensor) -> Tensor:
    return eager.view(emit.in_lines, x)  # type: ignore[no-any-return]


def _as_a_step(operator: Any, *args: Any) -> Any:
    return summary_step(*args) if operator is ops.summary.default else eager.view(operator, *args)


@dataclass(slots=True)
class Launcher:
    """The route through our operator, with the masks as it takes them."""

    call: Call
    sizes: Sequence[int]
    masks: list[Tensor]
    summaries: list[Tensor]

    def __call__(self, given: Sequence[Tensor], /) -> Sequence[Tensor]:
        call, masks = self.call, self.masks
        factors, rest, by_heads = given[: call.leading], given[call.leading + len(masks) :], call.layout == "heads"
        # Without a cache each element is read many times, so strided channels cost more than a copy.
        if not (call.in_pytorch or call.attention.cache):
            factors, rest = list(map(_compact, factors)), list(map(_in_lines, rest)) if by_heads else rest
        seed = [draws.seed(given[0])] if by_heads and call.attention.dropout else []
        return launch(call, [*factors, *masks, *rest, *seed, *self.summaries], self.sizes)[
            : 1 + call.lse + call.largest
        ]


def repeater(route: Route, tensors: Sequence[Tensor]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Returns a function that gives the output for another q, k and v that are laid out as these are.

    It serves a call of q, k, v and masks alone, with no gradient and no dropout, that nothing observes.
    """
    if type(route) is not Launcher or route.call.in_pytorch or any(x.stride(-1) != 1 for x in tensors[:3]):
        masks = tensors[3:]
        return lambda *qkv: route([*qkv, *masks])[0]
    rest = *route.masks, *route.summaries
    bound = bind.forward(route.call, [*tensors[:3], *rest], route.sizes)
    return lambda q, k, v: bound.run(q, k, v, *rest)[0]


def prepare(decided: Decided, tensors: Sequence[Tensor], sizes: Sequence[int], traced: bool) -> Route:
    """Returns what runs the call.

    That also serves other tensors that are laid out as these are, and have the same masks.
    """
    (call, choice), lead = decided, decided.call.leading
    if not is_opaque(call, tensors[0], traced):
        route = pytorch.Route(call, sizes, bool(choice and choice.repeats), traced)
        if traced or not call.gradients or call.lse or call.attention.dropout or call.pins.kernel != "sdpa":
            return route
        return lambda given: [AfterSdpa.apply(call, sizes, *route(given), *given)]
    end, by_heads = lead + call.attention.mask.count("load"), call.layout == "heads"
    masks, summaries = list(tensors[lead:end]), []
    if by_heads and not call.in_pytorch:
        masks = list(map(_in_lines, masks))
    if call.gradients and not traced:  # the caller may refill one before the backward
        pairs = zip(masks, tensors[lead:end], strict=True)
        masks = [eager.step(Tensor.clone, x) if x is given else x for x, given in pairs]
    if call.summaries:
        q, _, v = operands.shapes(call, tensors, sizes)
        shape = operands.scores(call, q, v, sizes)
        grouped = eager.view(lambda *given: operands.with_groups(call, given, shape[1]), *masks)
        summaries = emit.summaries(call, grouped, sizes, shape, tensors[0].device, run if traced else _as_a_step)
    if by_heads and call.attention.dropout and not call.seeded:
        call = replace(call, seeded=True)
    return Launcher(call, sizes, masks, summaries)


def weights(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    given = operands.operands(call, [x.detach() for x in tensors], sizes)
    return reference.signed_weights(call.attention, given).flatten(1, 2)
