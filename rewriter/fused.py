"""Somebody else's fused operator as a site: what a reader finds, and the prices of it and of ours in its place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from attnfuse.cost_model import backward, copies, pytorch
from attnfuse.cost_model.choose import Offer, offer
from attnfuse.cost_model.contest import LEAVE
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.describe import problem_of
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.view import View
from attnfuse.patterns.nodes import example, hint

_STATS = 15  # operators that make the rows' statistics of a log-sum-exp


class Fused(NamedTuple):
    node: fx.Node
    call: Call
    views: Sequence[View]  # q, k and v, as the call takes them
    sizes: Sequence[Any]  # numbers, or nodes of them
    kernel: Callable[[Problem, Device], str]  # the one that it runs, as `pytorch.foreign` names it
    replace: Callable[[Call], None]  # puts the call, with its options, in the node's place
    is_backward: bool = False
    steps: int = 0  # small operators that ours needs around it

    @property
    def device(self) -> torch.device:
        return next(x.device for x in tree_leaves(example(self.node)) if isinstance(x, torch.Tensor))

    @property
    def trains(self) -> bool:
        """Whether it is a forward that brings its own backward."""
        return any(getattr(x, "requires_grad", False) for x in tree_leaves(example(self.node)))

    def problem(self) -> Problem:
        call, sizes = self.call, [hint(example(size)) for size in self.sizes]
        q, _, v = operands.factors(call, [View(tuple(map(hint, x.shape)), x.strides, x.dtype) for x in self.views], ())
        return problem_of(call, q, v, sizes)

    def costs(self, device: Device) -> tuple[dict[str, Cost], Offer | None]:
        """Returns the operator's own cost and, if one of our kernels can serve, that of the best, with its offer."""
        problem, pins, steps = self.problem(), self.call.pins, self.steps + _STATS * self.is_backward
        kernel, around = self.kernel(problem, device), Cost(0, steps * device.follow, steps * Host.POINTWISE)
        mine = offer(problem, device, pins, self.trains or self.is_backward)
        if self.is_backward:
            back = backward.price(problem, device, pins) if mine else None
            theirs = pytorch.foreign_backward(kernel, problem, device)
            ours = back and back.cost + copies.join_gradients(problem, device)
        else:
            theirs, ours = pytorch.foreign(kernel, problem, self.trains, device), mine and mine.cost
        return {LEAVE: theirs} | ({mine.kernel: ours + around} if mine and ours else {}), mine
