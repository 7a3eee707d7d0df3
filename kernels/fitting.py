"""Finds launches that fit the GPU, where a plan asks more of it than the cost model foresaw.

Only the compiler knows what a kernel takes. One that is too large fails before it starts, and the pass begins again
with a smaller plan. That is safe, as a pass overwrites its results before it adds to them, and writes no operand.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import empty_result
from attnfuse.ir.plan import SMALLEST_TILE, BackwardPlan, BlockSizes, Plan, padded
from attnfuse.kernels.common import SMALL
from attnfuse.kernels.launch import Launch, TooLarge
from attnfuse.kernels.portable import prepare_backward, prepare_forward
from attnfuse.kernels.portable.backward import attnfuse_backward_dkv, attnfuse_backward_dq
from attnfuse.kernels.portable.forward import attnfuse_flash, attnfuse_split_kv
from attnfuse.kernels.portable.prepare_backward import Saved
from attnfuse.kernels.prepare_summary import summary

Run = Callable[..., Any]
_PARTS = {attnfuse_flash: "", attnfuse_split_kv: "", attnfuse_backward_dkv: "_dkv", attnfuse_backward_dq: "_dq"}
_REST = "rest"  # the kernels that seldom run


@dataclass(frozen=True)
class _Pass:
    """All that a launcher is made from, but its tensors. `plans` are by part, as in `BlockSizes.of`."""

    attention: Attention
    group: Sequence[int]
    sizes: Sequence[int]
    pinned: BlockSizes  # the tiles of the summaries that come with a call
    plans: Mapping[str, Plan | None]

    @property
    def gluon(self) -> bool:
        return any(plan and plan.gluon for plan in self.plans.values())

    def _summary(
        self, part: str, given: Tensor | None, q: Tensor, v: Tensor, tensors: Sequence[Tensor], row_axes: Sequence[int]
    ) -> Callable[[Sequence[Tensor]], Tensor] | None:
        """What makes a summary for this part's tiles, if it needs one and the `given` one is not it."""
        mask, plan, by_keys = self.attention.mask, self.plans[part], part == "_dkv"
        if plan is None or not mask.needs_summary(by_keys):
            return None
        if given is not None and self.pinned.of(part) == (plan.block_q, plan.block_kv):
            return None
        batch = [size if axis in mask.axes or axis in row_axes else 1 for axis, size in enumerate(q.shape[:-2])]
        shape = *batch, q.shape[-2], self.attention.keys(v.shape, self.sizes)
        return summary(mask, shape, row_axes, plan, by_keys, tensors, self.sizes, q.device)


@dataclass(frozen=True)
class Forward(_Pass):
    """Its arguments are those of a launcher from `prepare_forward`."""

    kernel: str

    def launcher(self, q: Tensor, k: Tensor, v: Tensor, listed: Tensor | None, tensors: list[Tensor], _: Any) -> Run:
        row_axes, plan = self.group if self.kernel == "split_kv" else (), self.plans[""]
        assert plan is not None
        rest = self.plans.get(_REST) or SMALL
        run = prepare_forward.forward(self.kernel, self.attention, row_axes, plan, (q, k, v, tensors), self.sizes, rest)
        if (listing := self._summary("", listed, q, v, tensors, row_axes)) is None:
            return run
        return lambda q, k, v, _, tensors, marks: run(q, k, v, listing(tensors), tensors, marks)

    def operands(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return q, v

    def halves(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[tuple]:
        return [(q, k, half, *rest) for half in _halves(v)]

    def join(self, results: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        out = empty_result(self.attention, q, v)
        for half, result in zip(_halves(out), results, strict=True):
            half.copy_(result)
        return out

    def elsewhere(self, *args: Any) -> tuple:
        """The same call, with tensors of its own to write."""
        return *args[:-1], args[-1] and tuple(map(torch.empty_like, args[-1]))

    def values(self, out: Tensor, *args: Any) -> list[Tensor]:
        """What a call gives its user."""
        return [out, args[-1][0]] if args[-1] else [out]


@dataclass(frozen=True)
class Backward(_Pass):
    """Its one argument is `Saved`."""

    wanted: Sequence[int]
    ordered: bool

    def launcher(self, saved: Saved) -> Run:
        keys_pass, rest = self.plans["_dkv"], self.plans.get(_REST) or SMALL
        assert keys_pass is not None
        plan = BackwardPlan(keys_pass, self.plans["_dq"])
        run = prepare_backward.backward(
            self.attention, self.group, plan, saved, self.sizes, self.wanted, self.ordered, rest
        )
        listings = {
            name: listing
            for name, part in (("by_keys", "_dkv"), ("by_rows", "_dq"))
            if (listing := self._summary(part, getattr(saved, name), saved.q, saved.v, saved.tensors, ()))
        }

        def summarise_and_run(saved: Saved) -> list[Tensor]:
            made: dict[str, Any] = {name: listing(saved.tensors) for name, listing in listings.items()}
            return run(saved._replace(**made))

        return summarise_and_run if listings else run

    def operands(self, saved: Saved) -> tuple[Tensor, Tensor]:
        return saved.q, saved.v

    def halves(self, saved: Saved) -> list[tuple]:
        """Each half of v makes an attention with the same weights, and their other gradients add up."""
        dq, dk, dv = saved.grads
        own = (saved.grad_lse, dq, dk), (None, torch.empty_like(dq), torch.empty_like(dk))
        cut = zip(own, *map(_halves, (saved.v, saved.out, saved.grad, dv)), strict=True)
        return [
            (saved._replace(grad=grad, grad_lse=grad_lse, v=v, out=out, grads=[dq, dk, dv]),)
            for (grad_lse, dq, dk), v, out, grad, dv in cut
        ]

    def join(self, results: list[list[Tensor]], saved: Saved) -> list[Tensor]:
        return [saved.grads[2] if at == 2 else a.add_(b) for at, (a, b) in enumerate(zip(*results, strict=True))]

    def elsewhere(self, saved: Saved) -> tuple:
        return (saved._replace(grads=list(map(torch.empty_like, saved.grads))),)

    def values(self, grads: list[Tensor], _: Saved) -> list[Tensor]:
        return grads


def _halves(x: Tensor) -> Sequence[Tensor]:
    return x.split(padded(x.shape[-1]) // 2, -1)


def _part(launch: Launch) -> str:
    return _PARTS[launch.kernel] if launch.kernel in _PARTS and not launch.fixed[-1].pass_.exact else _REST


def first_call(task: Forward | Backward, args: tuple) -> tuple[Any, Run]:
    """Its result, and the launcher for later ones. Where not even the smallest tiles fit, v is cut in two."""
    while True:
        run = task.launcher(*args)
        try:
            return run(*args), run
        except TooLarge as error:
            part = _part(error.launch)
            if plan := (task.plans.get(part) or SMALL).smaller():
                task = replace(task, plans={**task.plans, part: plan})
            elif task.operands(*args)[1].shape[-1] > SMALLEST_TILE:
                break
            else:
                raise

    task = replace(task, attention=replace(task.attention, latent=False))
    results, runs = zip(*(first_call(task, half) for half in task.halves(*args)), strict=True)

    def in_halves(*args: Any) -> Any:
        return task.join([run(*half) for run, half in zip(runs, task.halves(*args), strict=True)], *args)

    return task.join(list(results), *args), in_halves
