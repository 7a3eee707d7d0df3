"""The `torch.ops.attnfuse` operators that launch forward kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnfuse.cost_model import formulas, ours
from attnfuse.ir.evaluate import empty_result
from attnfuse.ir.plan import Plan, summary_shape
from attnfuse.rewriter.spec import kernel_device, launch, layouts, loads

# `Library.define` and `impl` cost half as much for each call as `custom_op`.
library = torch.library.Library("attnfuse", "DEF")
OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] sizes, str spec"


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    library.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfuse::{name}", fake, lib=library)


def count_flops(name: str, factor: Callable[[int, int], float] = lambda d, dv: 1) -> None:
    """For an operator whose arguments start with `OPERANDS`. `factor` is its work over the forward's."""

    def flops(q: Any, k: Any, v: Any, tensors: Any, sizes: list[int], spec: str, *_: Any, **__: Any) -> int:
        if not all(isinstance(size, int) for size in (*q, *v, *sizes)):  # symbolic: count the whole rectangle
            return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1]) * factor(1, 1)  # type: ignore[return-value]
        return round(formulas.evaluate(formulas.FLOPS, loads(spec).problem(q, v, 1, sizes)) * factor(q[-1], v[-1]))

    register_flop_formula(getattr(torch.ops.attnfuse, name))(flops)


def _prepare_forward(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, tensors: Sequence[Tensor], sizes: Sequence[int], text: str
) -> Callable[..., Tensor]:
    from attnfuse.kernels import prepare_forward

    spec = loads(text)
    if 0 in (*q.shape, *v.shape):
        return lambda q, k, v, *_: empty_result(spec.record, q, v).zero_()
    problem = spec.problem(q.shape, v.shape, q.element_size(), sizes)
    priced = None if ours.unfit(problem) else ours.price(kernel, problem, kernel_device(q.device), spec.setting)
    if priced is None:
        raise ValueError(f"attnfuse: no tile of {kernel} holds heads of {q.shape[-1]} and {v.shape[-1]} on this GPU")
    packed = spec.group if kernel == "split_kv" else ()
    return prepare_forward.forward(kernel, spec.record, packed, priced.plan, (q, k, v, tensors), sizes)


def forward(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    sizes: list[int],
    spec: str,
    summary: Tensor | None,
    stats: Tensor | None = None,
) -> Tensor:
    device = q.device
    key = kernel, spec, device, q.dtype, stats is None, *layouts((q, k, v, *tensors)), *sizes
    prepare = partial(_prepare_forward, kernel, q, k, v, tensors, sizes, spec)
    return launch(key, prepare, device, q, k, v, summary, tensors, stats)


def forward_fake(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, *_: Any
) -> Tensor:
    return empty_result(loads(spec).record, q, v)


def _summary_layout(spec: str, shape: list[int], by_keys: bool) -> tuple:
    mask, packed, setting = loads(spec)
    return mask, shape, packed, Plan(*setting.blocks.of("")), by_keys  # type: ignore[arg-type]


def _summary(
    tensors: list[Tensor], sizes: list[int], spec: str, shape: list[int], by_keys: bool, device: torch.device
) -> Tensor:
    def prepare() -> Callable[..., Tensor]:
        from attnfuse.kernels import prepare_forward

        return prepare_forward.summary(*_summary_layout(spec, shape, by_keys), tensors, sizes, device)  # type: ignore[call-arg]

    return launch((spec, by_keys, device, *layouts(tensors), *sizes, *shape), prepare, device, tensors)


def _summary_fake(
    tensors: list[Tensor], sizes: list[int], spec: str, shape: list[int], by_keys: bool, device: torch.device
) -> Tensor:
    size = math.prod(summary_shape(*_summary_layout(spec, shape, by_keys)))
    return torch.empty(size, dtype=torch.int32, device=device)


# These serve sites that need no gradient. They have no formula for one, which would add 15 µs to every call.
for _kernel in ours.KERNELS:
    define(_kernel, f"({OPERANDS}, Tensor? summary) -> Tensor", partial(forward, _kernel), forward_fake)
    count_flops(_kernel)
define(
    "summary",
    "(Tensor[] tensors, SymInt[] sizes, str spec, SymInt[] shape, bool by_keys, Device device) -> Tensor",
    _summary,
    _summary_fake,
)
