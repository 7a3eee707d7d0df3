"""Runs the first call for given tensor layouts.

Layouts whose numbers are of the same kinds share templates of steps.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.plan import padded
from attnfuse.ir.symbols import Trace
from attnfuse.ir.view import View
from attnfuse.kernels import straight
from attnfuse.kernels.families import Declined
from attnfuse.kernels.sm90 import trust
from attnfuse.kernels.steps import Steps, on
from attnfuse.kernels.straight import Run
from attnfuse.kernels.template import Template, template
from attnfuse.runtime.passes import Tasks
from attnfuse.runtime.waits import waiting

Prepare = Callable[[Steps, Sequence[int]], Tasks]  # gets empty steps, and the sizes
_MOST = 32  # templates that are tried for a call


def _begin(prepare: Prepare, sizes: Sequence[int], device: torch.device, tensors: Sequence[Tensor]) -> trust.Outcome:
    if any(x.numel() and not x.untyped_storage().data_ptr() for x in tensors):
        raise RuntimeError("attnfuse: the memory of one of its tensors has been freed")
    if len(devices := {x.device for x in tensors}) > 1:
        raise ValueError(f"attnfuse: an attention's tensors must be on one device, not {sorted(map(str, devices))}")
    start = Steps([View.of(x, at, x.data_ptr() % 16) for at, x in enumerate(tensors)], device)
    with waiting("preparing Triton kernels for a new kind of call; Triton caches what it compiles"):
        if (task := prepare(start, sizes)) is None:
            return start.run(*tensors), start
        return trust.begin(task(""), partial(task, "portable"), tensors)


def _second(bound: Any, steps: Steps, *tensors: Tensor) -> list[Tensor]:
    bound.run = on(steps.device, straight.function, *straight.write(steps), steps.run) or steps.run
    return bound.run(*tensors)  # type: ignore[no-any-return]


class Kin:
    """The templates of one kind of call. Its `numbers` are each tensor's shape and strides, and then the sizes.

    Those that have varied become symbols.
    """

    def __init__(self) -> None:
        self.templates: list[Template] = []
        self.numbers: Sequence[int] = ()  # of its first call
        self.varied: set[int] = set()
        self.misses = 0  # since a template last served

    def first_call(
        self, bound: Any, prepare: Prepare, numbers: Sequence[int], sizes: Sequence[int], device: Any, *tensors: Tensor
    ) -> list[Tensor]:
        """Runs a first call, and settles what `bound` runs from then on.

        Steps become one function only at their second call.
        """
        slow: Run = lambda *given: _begin(prepare, sizes, device, given)[0]  # noqa: E731
        for each in self.templates:
            if run := on(device, each, numbers, slow):
                bound.run, self.misses = run, 0
                return run(*tensors)
        results, steps = _begin(prepare, sizes, device, tensors)
        if steps is not None:
            bound.run = partial(_second, bound, steps)
            self._learn(prepare, numbers, steps)
        return results

    def _learn(self, prepare: Prepare, numbers: Sequence[int], steps: Steps) -> None:
        """Traces the steps into a template.

        That takes longer than planning, so it is done ever more seldom where it does not pay.
        """
        self.numbers = self.numbers or numbers
        self.varied.update(at for at, x in enumerate(numbers) if x != self.numbers[at])
        self.misses += bool(self.varied)
        if self.misses.bit_count() != 1:
            return
        trace = Trace(numbers)
        rest: Any = iter([x if at in self.varied else x.pin() for at, x in enumerate(trace.inputs)])
        views = [
            View(tuple(islice(rest, x.ndim)), tuple(islice(rest, x.ndim)), x.dtype, x.root, 0, x.skew)
            for x in steps.arguments
        ]
        traced = Steps(views, steps.device)
        with suppress(Declined, TypeError):  # the second, for what a symbol cannot do
            if tasks := prepare(traced, list(rest)):
                task = tasks("")
                traced = task.steps(task.plans, padded(task.factors[2].shape[-1]))
            if found := template(trace, traced, steps):
                self.templates = [found, *self.templates[: _MOST - 1]]
