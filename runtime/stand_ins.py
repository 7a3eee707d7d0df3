"""Makes a candidate runnable on tensors of its own, so that a trial touches nothing of the user's."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.pytorch import Usage
from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.ir.evaluate import Evaluator, visible
from attnfuse.ir.plan import LINE
from attnfuse.runtime import emit
from attnfuse.runtime.modes import local_sdpa
from attnfuse.runtime.operators import launch

Run = Callable[[], Any]
_ORDINARY = 0.125  # as a slope, a bias, a scale or a divisor, it makes no logit large


class Blank(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spread: tuple[int, ...] = ()  # the dimensions along which it is broadcast

    def full(self, value: float, device: Any, spread: bool = False) -> Tensor:
        held = [1 if spread or dim in self.spread else size for dim, size in enumerate(self.shape)]
        return torch.full(held, torch.tensor(value).to(self.dtype).item(), dtype=self.dtype, device=device).expand(
            self.shape
        )


class Subject(NamedTuple):
    """A call of our kernels, with the plans that they would get."""

    call: Call
    tensors: Sequence[Blank]
    sizes: Sequence[int]


def blank(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, lined: int | None = None) -> Blank:
    """Describes a tensor of this layout without its data.

    The dimension `lined` is padded to a multiple of `LINE` elements.
    """
    sizes = (size + -size % LINE * (dim == lined) for dim, size in enumerate(shape))
    return Blank(tuple(sizes), dtype, tuple(dim for dim, step in enumerate(strides) if not step))


def _showing(subject: Subject, problem: Problem) -> int | None:
    """A value for all of a mask's data that leaves the keys visible, as their price assumes. None if there is none."""
    call, last = subject.call, problem.queries - 1
    if not call.attention.mask.count("load"):
        return 1

    def seen(value: int) -> float:
        given = operands.operands(
            replace(call, summaries=()), [x.full(value, "cpu", True) for x in subject.tensors], ()
        )
        shape = *given.q.shape[:-2], 1, problem.keys
        row = Evaluator(shape, given.captured, subject.sizes, torch.device("cpu"), corner=(last, 0))
        return float(row(visible(call.attention.mask)).float().mean()) * problem.keys

    band = min(last + problem.high, problem.keys - 1) - max(last + problem.low, 0) + 1
    count, value = max((seen(value), -value) for value in (0, 1, problem.keys))
    return -value if count > band / 2 else None


class StandIns:
    """Makes the runs of a trial, on tensors of its own. With `training`, each run includes the backward."""

    def __init__(self, subject: Subject, problem: Problem, training: bool, where: torch.device) -> None:
        self.subject, self.problem, self.training, self.where = subject, problem, training, where
        self.generator, self.dtype = torch.Generator(where), subject.tensors[0].dtype

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.where, generator=self.generator)

    def _step(self, attend: Callable[..., Tensor], *qkv: Tensor) -> Run:
        if not self.training:
            return partial(attend, *qkv)
        leaves = [x.detach().requires_grad_() for x in qkv]
        grad = torch.empty_like(attend(*leaves)).normal_(generator=self.generator)
        return lambda: torch.autograd.grad(attend(*leaves), leaves, grad)

    def ours(self) -> Run | None:
        """Returns a run of our kernels, or None if no made-up mask is like the real one."""
        call, blanks, sizes = self.subject
        if (shown := _showing(self.subject, self.problem)) is None:
            return None
        second, masks = call.attention.second, call.attention.mask.count("load")

        def captured(at: int, x: Blank) -> Tensor:
            if second and at in (second.q, second.k):
                return self._noise(*x.shape)
            return x.full(shown if at < masks else _ORDINARY, self.where)

        q, k = (self._noise(*x.shape) for x in blanks[:2])
        v = k[..., : blanks[2].shape[-1]] if call.attention.latent else self._noise(*blanks[2].shape)
        rest = [captured(*each) for each in enumerate(blanks[3:])]
        given = operands.operands(replace(call, summaries=()), [q, k, v, *rest], sizes)
        rest += emit.summaries(call, given.captured, sizes, operands.scores(call, given.q, given.v, sizes), self.where)
        return self._step(lambda *qkv: launch(call, [*qkv, *rest], sizes)[0], q, k, v)

    def pytorch(self, usage: Usage) -> Run:
        """Returns a run of PyTorch's kernels alone. The copies around them keep their predicted price."""
        problem, first = self.problem, self.subject.tensors[0].shape[0]
        batch = math.gcd(first, problem.items)
        heads = problem.items // batch * problem.group
        kv_heads = heads if usage.repeats else problem.items // batch
        q = self._noise(batch, heads, problem.queries, problem.channels)
        k, v = (self._noise(batch, kv_heads, problem.keys, d) for d in (problem.channels, problem.value_channels))
        if usage.by_hand:
            return self._step(
                lambda q, k, v: (q.reshape(batch, kv_heads, -1, q.shape[-1]) @ k.mT).softmax(-1) @ v, q, k, v
            )
        shapes = itertools.product((1, batch), (1, heads), (1, problem.queries), [problem.keys])
        shape = min(shapes, key=lambda shape: abs(math.prod(shape) - usage.mask))
        options: dict[str, Any] = {"is_causal": usage.causal, "enable_gqa": kv_heads != heads}
        mask = q.new_zeros(shape) if usage.mask else None
        return self._step(partial(local_sdpa(), attn_mask=mask, **options), q, k, v)
