"""Plans a forward or a backward for the layouts of its tensors. Lengths may be symbols (`ir/symbols.py`)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attnfuse.cost_model import profiles
from attnfuse.cost_model.choose import Offer, planned
from attnfuse.cost_model.describe import problem_of
from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.layout import copy_engine_steps
from attnfuse.ir.plan import Plans
from attnfuse.ir.view import View
from attnfuse.kernels import prepare_backward, prepare_forward, prepare_picked
from attnfuse.kernels.fitting import Task
from attnfuse.kernels.steps import Steps

Tasks = Callable[[str], Task] | None  # by the family that it must have, if any. None if `start` has all the steps


def _offer(call: Call, given: Any, family: str, gradients: bool, start: Steps, *read: View) -> Offer:
    """Plans a pass for these operands. `read` are any that it reads beside q, k and v."""
    second, pins = call.attention.second, call.pinning(family=family).pins if family else call.pins
    read = *given[:3], *read, *([given.captured[second.q], given.captured[second.k]] if second else ())
    addressable = given.v.dtype == given.q.dtype and all(map(copy_engine_steps, read))
    problem = problem_of(call, given.q, given.v, given.sizes, addressable)
    return planned(problem, profiles.for_kernels(start.device), pins, gradients)


def forward(call: Call, start: Steps, sizes: Sequence[int]) -> Tasks:
    given = operands.operands(call, start.arguments, sizes)
    if call.attention.is_empty(given.q.shape, given.v.shape, sizes):
        return prepare_forward.nothing(start, call, given)  # type: ignore[func-returns-value]

    def steps(kernel: str, plans: Plans, widest: int) -> Steps:
        own = given._replace(summaries=dict(given.summaries))
        prepare_forward.forward(made := start.anew(), call, own, kernel, plans, widest)
        return made

    def task(family: str) -> Task:
        offer = _offer(call, given, family, call.gradients and not call.backward_in_pytorch, start)
        return Task(call, given[:3], {"forward": offer.plans["forward"]}, partial(steps, offer.kernel))

    return task


def backward(call: Call, count: int, wanted: Sequence[int], ordered: bool, start: Steps, sizes: Sequence[int]) -> Tasks:
    """Plans a backward.

    `count` of the tensors are the call's, and the rest are `Saved`. `ordered` sums are reproducible.
    """
    given = operands.operands(call, start.arguments[:count], sizes)
    if call.attention.is_empty(given.q.shape, given.v.shape, sizes):
        return prepare_backward.nothing(start, call, wanted)  # type: ignore[func-returns-value]
    if ordered and call.attention.is_picked:
        raise RuntimeError("attnfuse: deterministic algorithms must be switched on before a sparse attention's forward")
    call = call.pinning(reproducible=True) if ordered else call
    saved, kv_heads = prepare_backward.Saved(*start.arguments[count:]), call.layout and given.k.shape[1]
    saved = saved._replace(out=operands.rows(call, saved.out, kv_heads), grad=operands.rows(call, saved.grad, kv_heads))

    def steps(plans: Plans, widest: int) -> Steps:
        made, own = start.anew(), given._replace(summaries=dict(given.summaries))
        if call.attention.is_picked:
            prepare_picked.backward(made, call, count, sizes, saved, wanted, plans)
            return made
        grads = operands.factors(call, prepare_backward.gradients(made, call), sizes)
        prepare_backward.backward(made, call, own, saved, grads, wanted, plans, widest)
        return made

    def task(family: str) -> Task:
        read = [saved.grad] * prepare_backward.reads_as_it_lies(saved.grad)
        plans = _offer(call, given, family, True, start, *read).plans
        return Task(call, given[:3], {part: plans[part] for part in plans if part != "forward"}, steps)

    return task
