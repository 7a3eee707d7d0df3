"""The `torch.ops.attnfuse` operators that launch forward kernels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.cost_model import backward, ours
from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import empty_result
from attnfuse.ir.plan import Plan, summary_shape
from attnfuse.rewriter.flops import count_flops
from attnfuse.rewriter.label import is_profiling, label
from attnfuse.rewriter.names import FORWARDS
from attnfuse.rewriter.spec import (
    Spec,
    kernel_device,
    launch,
    launch_planned,
    layouts,
    loads,
    on_device,
    priced_anyhow,
    recall,
)

# `Library.define` and `impl` cost half as much for each call as `custom_op`.
library = torch.library.Library("attnfuse", "DEF")
OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] sizes, str spec"


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    library.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfuse::{name}", fake, lib=library)


def _nothing(attention: Attention, q: Tensor, v: Tensor, marks: tuple[Tensor, Tensor] | None) -> Tensor:
    if marks:
        marks[0].fill_(-math.inf)
    return empty_result(attention, q, v).zero_()


def _plan_forward(kernel: str, trains: bool, q: Tensor, v: Tensor, sizes: Sequence[int], spec: Spec) -> Any:
    from attnfuse.kernels.fitting import Forward

    problem = spec.problem(q.shape, v.shape, q.element_size(), sizes)
    if reason := ours.unfit(problem):
        raise ValueError(f"attnfuse: no tile holds heads of {q.shape[-1]} and {v.shape[-1]}: {reason}")
    kernels = ours.KERNELS if kernel == "cheapest" else (ours.runs_as(kernel, spec.record.latent),)
    priced = priced_anyhow(partial(ours.cheapest, kernels, problem, kernel_device(q.device)), spec.setting)
    plan = priced.plan
    if trains and problem.itemsize == 4:  # the backward must round a score alike
        back = priced_anyhow(partial(backward.price, problem, kernel_device(q.device)), spec.setting)
        plan = replace(plan, fma=plan.fma or bool(back and back.plan.dkv.fma))
    return Forward(spec.record, spec.group, sizes, spec.setting.blocks, {"": plan}, priced.kernel)


def forward(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    sizes: list[int],
    spec: str,
    summary: Tensor | None,
    marks: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    if is_profiling():
        label(q, v, sizes, spec, backward=False)
    device = q.device
    key = kernel, spec, device, q.dtype, marks is None, *layouts((q, k, v, *tensors)), *sizes
    if run := recall(key):
        return on_device(device, run, q, k, v, summary, tensors, marks)
    if (attention := loads(spec).record).is_empty(q.shape, v.shape, sizes):
        return _nothing(attention, q, v, marks)
    plan = partial(_plan_forward, kernel, marks is not None, q, v, sizes)
    return launch_planned(key, plan, spec, device, q, k, v, summary, tensors, marks)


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
        from attnfuse.kernels import prepare_summary

        return prepare_summary.summary(*_summary_layout(spec, shape, by_keys), tensors, sizes, device)  # type: ignore[call-arg]

    return launch((spec, by_keys, device, *layouts(tensors), *sizes, *shape), prepare, device, tensors)


def _summary_fake(
    tensors: list[Tensor], sizes: list[int], spec: str, shape: list[int], by_keys: bool, device: torch.device
) -> Tensor:
    size = math.prod(summary_shape(*_summary_layout(spec, shape, by_keys)))
    return torch.empty(size, dtype=torch.int32, device=device)


# These serve sites that need no gradient. They have no formula for one, which would add 15 µs to every call.
for _kernel in FORWARDS:
    define(_kernel, f"({OPERANDS}, Tensor? summary) -> Tensor", partial(forward, _kernel), forward_fake)
    count_flops(_kernel)
define(
    "summary",
    "(Tensor[] tensors, SymInt[] sizes, str spec, SymInt[] shape, bool by_keys, Device device) -> Tensor",
    _summary,
    _summary_fake,
)
