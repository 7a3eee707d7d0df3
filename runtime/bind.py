"""Binds a call to launches, for tensors that are laid out alike. One table keeps the most recent."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.cost_model import profiles
from attnfuse.cost_model.choose import Offer, planned
from attnfuse.cost_model.describe import problem_of
from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.layout import copy_engine_steps
from attnfuse.ir.plan import Pins, Plans
from attnfuse.ir.view import View

Begin = Callable[[Sequence[Tensor]], tuple[list[Tensor], Any]]  # gives results, and any `Steps` for later calls


class Bound:
    """Its first call settles the steps, and its second writes them as a function. Most lengths come often or once."""

    __slots__ = ("run",)

    def __init__(self) -> None:
        self.run: Any = None

    def __call__(self, *tensors: Tensor) -> Any:
        return self.run(*tensors)

    def _first(self, begin: Begin, *tensors: Tensor) -> list[Tensor]:
        if any(x.numel() and not x.data_ptr() for x in tensors):
            raise RuntimeError("attnfuse: the memory of one of its tensors has been freed")
        if len(devices := {x.device for x in tensors}) > 1:
            raise ValueError(f"attnfuse: an attention's tensors must be on one device, not {sorted(map(str, devices))}")
        results, steps = begin(tensors)
        if steps is not None:
            self.run = partial(self._second, steps)
        return results

    def _second(self, steps: Any, *tensors: Tensor) -> list[Tensor]:
        from attnfuse.kernels import straight

        self.run = steps.on_its_device(straight.write, steps)
        return self.run(*tensors)


@lru_cache(maxsize=4096)
def table(key: Hashable) -> Bound:
    """A new entry is empty."""
    return Bound()


def layouts(tensors: Sequence[Tensor]) -> list[tuple]:
    """All that a launch assumes of its tensors. An address is null where memory was freed, as a sharded weight's is."""
    return [(x.shape, x.stride(), x.dtype, x.device, (address := x.data_ptr()) and address % 16 + 1) for x in tensors]


def _bind(key: tuple, begin: Callable[..., Any], *args: Any) -> Bound:
    if (bound := table(key)).run is None:
        bound.run = partial(bound._first, partial(begin, *args))
    return bound


def _begin_unplanned(write: Callable[[Any], None], device: torch.device, tensors: Sequence[Tensor]) -> tuple:
    from attnfuse.kernels.steps import Steps

    write(steps := Steps(tensors, device))
    return steps.run(*tensors), steps


def unplanned(key: tuple, write: Callable[[Any], None], tensors: Sequence[Tensor], device: torch.device) -> Bound:
    """For work whose `Steps` have no plan to choose. `write` adds them, and `key` holds all else that it reads."""
    return _bind((*key, device, *layouts(tensors)), _begin_unplanned, write, device)


def _offer(call: Call, given: Any, pins: Pins, gradients: bool, device: torch.device, *read: View) -> Offer:
    """`read` are any operands beside the factors."""
    second = call.attention.second
    read = *given[:3], *read, *([given.captured[second.q], given.captured[second.k]] if second else ())
    problem = problem_of(call, given.q, given.v, given.sizes, all(map(copy_engine_steps, read)))
    return planned(problem, profiles.for_kernels(device), pins, gradients)


def _begin_forward(call: Call, sizes: Sequence[int], tensors: Sequence[Tensor]) -> tuple:
    from attnfuse.kernels import prepare_forward
    from attnfuse.kernels.fitting import Task
    from attnfuse.kernels.sm90.trust import begin
    from attnfuse.kernels.steps import Steps

    start = Steps(tensors, tensors[0].device)
    given = operands.operands(call, start.arguments, sizes)
    if call.attention.is_empty(given.q.shape, given.v.shape, sizes):
        prepare_forward.nothing(start, call, given)
        return start.run(*tensors), start

    def task(pins: Pins) -> Task:
        offer = _offer(call, given, pins, call.gradients and not call.backward_in_pytorch, start.device)

        def steps(plans: Plans, widest: int) -> Steps:
            own = given._replace(summaries=dict(given.summaries))
            prepare_forward.forward(made := start.anew(), call, own, offer.kernel, plans, widest)
            return made

        return Task(call, given[:3], {"forward": offer.plans["forward"]}, steps)

    return begin(task(call.pins), lambda: task(call.pinning(family="portable").pins), tensors)


def forward(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Bound:
    """It gives the call's results, and then what its backward needs."""
    return _bind((call.text, *sizes, *layouts(tensors)), _begin_forward, call, sizes)


def _begin_backward(
    call: Call, sizes: Sequence[int], count: int, wanted: list[int], tensors: Sequence[Tensor]
) -> tuple:
    from attnfuse.kernels import prepare_backward
    from attnfuse.kernels.fitting import Task
    from attnfuse.kernels.sm90.trust import begin
    from attnfuse.kernels.steps import Steps

    start = Steps(tensors, tensors[0].device)
    given = operands.operands(call, start.arguments[:count], sizes)
    if call.attention.is_empty(given.q.shape, given.v.shape, sizes):
        prepare_backward.nothing(start, call, wanted)
        return start.run(*tensors), start
    if torch.are_deterministic_algorithms_enabled():
        call = call.pinning(backward="two passes")
    saved, kv_heads = prepare_backward.Saved(*start.arguments[count:]), call.layout and given.k.shape[1]
    saved = saved._replace(out=operands.rows(call, saved.out, kv_heads), grad=operands.rows(call, saved.grad, kv_heads))

    def steps(plans: Plans, widest: int) -> Steps:
        made, own = start.anew(), given._replace(summaries=dict(given.summaries))
        grads = operands.factors(call, prepare_backward.gradients(made, call), sizes)
        prepare_backward.backward(made, call, own, saved, grads, wanted, plans, widest)
        return made

    def task(pins: Pins) -> Task:
        read = [saved.grad] * prepare_backward.reads_as_it_lies(saved.grad)
        plans = _offer(call, given, pins, True, start.device, *read).plans
        return Task(call, given[:3], {part: plans[part] for part in plans if part != "forward"}, steps)

    return begin(task(call.pins), lambda: task(call.pinning(family="portable").pins), tensors)


def backward(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], wanted: list[int], *saved: Tensor | None
) -> list[Tensor]:
    """The gradients of the leading tensors, then of the captured ones that are `wanted`. See `Saved` for the rest."""
    given = [*tensors, *[x for x in saved if x is not None]]
    flags = torch.are_deterministic_algorithms_enabled(), len(tensors), tuple(wanted)
    key = call.text, flags, *sizes, *layouts(given)
    return _bind(key, _begin_backward, call, sizes, len(tensors), wanted).run(*given)
