"""The `torch.ops.attnfuse` operators. Each takes its description as text, so compile caches work across processes."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnfuse.cost_model import devices, formulas, ours
from attnfuse.cost_model.ours import Setting
from attnfuse.cost_model.problem import Problem, describe
from attnfuse.ir import attention as text
from attnfuse.ir import evaluate
from attnfuse.ir.plan import BlockSizes, Plan, summary_shape

_PREPARED_LIMIT = 2048


@cache
def source_hash() -> str:
    """In every operator's text, so that no cache serves what another version of this package traced."""
    package = Path(__file__).resolve().parent.parent
    files = sorted(
        file for room in ("ir", "cost_model", "kernels", "rewriter") for file in (package / room).glob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Spec(NamedTuple):
    record: Any  # an `Attention`, or a `Mask` for the summary
    group: tuple[int, ...]
    setting: Setting

    def dumps(self) -> str:
        return f"{source_hash()}|{json.dumps([self.group, *astuple(self.setting)])}|{text.dumps(self.record)}"


@lru_cache(maxsize=1024)
def _loads(spec: str) -> Spec:
    _, head, body = spec.split("|")
    group, blocks, *flags = json.loads(head)
    return Spec(text.loads(body), tuple(group), Setting(BlockSizes(*blocks), *flags))


def kernel_device(device: torch.device) -> devices.Device:
    """The profile that picks tiles. The interpreter follows an H100's, so that tests see the plans that GPUs get."""
    return (devices.profile(device) if device.type == "cuda" else None) or devices.H100


def _problem(
    spec: Spec, q: Sequence[int], k: Sequence[int], v: Sequence[int], itemsize: int, sizes: Sequence[int]
) -> Problem:
    return describe(spec.record, (*q[:-1], k[-2]), spec.group, (q[-1], v[-1]), itemsize, sizes)


def _prepare_forward(kernel: str, *args: Any) -> Callable[..., Tensor]:
    from attnfuse.kernels import prepare

    *operands, sizes, spec = args
    (q, k, v, *_), spec = operands, _loads(spec)
    if 0 in (*q.shape, *v.shape):
        return lambda q, k, v, *_: evaluate.empty_result(spec.record, q, v).zero_()
    problem = _problem(spec, q.shape, k.shape, v.shape, q.element_size(), sizes)
    priced = ours.price(kernel, problem, kernel_device(q.device), spec.setting)
    if priced is None or ours.unfit(problem):
        raise ValueError(f"attnfuse: no tile of {kernel} holds heads of {q.shape[-1]} and {v.shape[-1]} on this GPU")
    return prepare.forward(
        kernel, spec.record, spec.group if kernel == "split_kv" else (), priced.plan, args[:5], sizes
    )


_prepared: dict[tuple, Callable[..., Any]] = {}


def _remember(key: tuple, function: Callable[..., Any]) -> Callable[..., Any]:
    if len(_prepared) >= _PREPARED_LIMIT:  # a growing cache brings a new length at every step
        _prepared.clear()
    _prepared[key] = function
    return function


def _on(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return function(*args)
    return function(*args)


def _forward(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    summary: Tensor | None,
    tensors: list[Tensor],
    sizes: list[int],
    spec: str,
) -> Tensor:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v, tensors):
        raise RuntimeError("attnfuse: this graph was rewritten for inference; run it under torch.no_grad()")
    device = q.device
    layouts = [(x.shape, x.stride(), x.data_ptr() % 16) for x in (q, k, v, *tensors)]
    key = kernel, spec, device, q.dtype, *layouts, *sizes
    run = _prepared.get(key) or _remember(key, _prepare_forward(kernel, q, k, v, summary, tensors, sizes, spec))
    return _on(device, run, q, k, v, summary, tensors)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, tensors: list[Tensor], sizes: list[int], spec: str
) -> Tensor:
    return evaluate.attend(_loads(spec).record, q, k, v, tensors, sizes)


def _unless_nan(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, tensors: list[Tensor], sizes: list[int], spec: str
) -> Tensor:
    """SDPA's result on a CPU, unless a NaN at a hidden key may have spread in it: then the reference's."""
    if out.sum(dtype=torch.promote_types(out.dtype, torch.float32)).isnan():
        return _reference(q, k, v, None, tensors, sizes, spec)
    return evaluate.empty_result(_loads(spec).record, q, v).copy_(out)


def _forward_fake(
    q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, tensors: list[Tensor], sizes: list[int], spec: str
) -> Tensor:
    return evaluate.empty_result(_loads(spec).record, q, v)


def _summary_fake(tensors: list[Tensor], sizes: list[int], shape: list[int], device: torch.device, spec: str) -> Tensor:
    mask, packed, setting = _loads(spec)
    size = math.prod(summary_shape(mask, shape, packed, Plan(*astuple(setting.blocks))))
    return torch.empty(size, dtype=torch.int32, device=device)


def _prepare_summary(
    tensors: list[Tensor], sizes: list[int], shape: list[int], device: torch.device, spec: str
) -> Callable[..., Tensor]:
    from attnfuse.kernels import prepare

    mask, packed, setting = _loads(spec)
    return prepare.summary(mask, shape, packed, Plan(*astuple(setting.blocks)), tensors, sizes, device)


def _summary(tensors: list[Tensor], sizes: list[int], shape: list[int], device: torch.device, spec: str) -> Tensor:
    key = spec, device, *[(x.shape, x.stride(), x.data_ptr() % 16) for x in tensors], *sizes, *shape
    run = _prepared.get(key) or _remember(key, _prepare_summary(tensors, sizes, shape, device, spec))
    return _on(device, run, tensors)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    q, k, v, _, tensors, ctx.sizes, ctx.spec = inputs
    ctx.save_for_backward(q, k, v, *tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    """For a graph that was rewritten for inference and is then differentiated. It writes the scores out."""
    attention = _loads(ctx.spec).record
    saved = ctx.saved_tensors
    with torch.enable_grad():
        q, k, v, *tensors = inputs = [x.view_as(x) for x in saved]
        out = evaluate.attend(replace(attention, dead="redo"), q, k, v, tensors, ctx.sizes)
        wanted = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=torch.is_grad_enabled(), allow_unused=True))
    grads = [next(found) if x.requires_grad else None for x in inputs]
    return *grads[:3], None, grads[3:], None if ctx.sizes else [], None


def _flops(q: Any, k: Any, v: Any, summary: Any, tensors: Any, sizes: list[int], spec: str, **_: Any) -> int:
    if not all(isinstance(size, int) for size in (*q, *k, *v, *sizes)):  # symbolic: count the whole rectangle
        return 2 * torch.Size(q[:-1]).numel() * k[-2] * (q[-1] + v[-1])
    return int(formulas.evaluate(formulas.FLOPS, _problem(_loads(spec), q, k, v, 1, sizes)))


# `extra` is the mask's summary for a kernel, and SDPA's result for `unless_nan`.
# `Library.define` and `impl` cost half as much for each call as `custom_op`.
_library = torch.library.Library("attnfuse", "DEF")
_SIGNATURE = "(Tensor q, Tensor k, Tensor v, Tensor? extra, Tensor[] tensors, SymInt[] sizes, str spec) -> Tensor"
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {kernel: partial(_forward, kernel) for kernel in ours.KERNELS}
for _name, _function in (_FUNCTIONS | {"reference": _reference, "unless_nan": _unless_nan}).items():
    _library.define(_name + _SIGNATURE, tags=_TAGS)
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfuse::{_name}", _forward_fake, lib=_library)
    if _name not in ours.KERNELS:  # a formula written in Python would add 15 µs to every call
        torch.library.register_autograd(f"attnfuse::{_name}", _backward, setup_context=_save, lib=_library)
    register_flop_formula(getattr(torch.ops.attnfuse, _name))(_flops)
_library.define(
    "summary(Tensor[] tensors, SymInt[] sizes, SymInt[] shape, Device device, str spec) -> Tensor", tags=_TAGS
)
_library.impl("summary", _summary, "CompositeExplicitAutograd")
torch.library.register_fake("attnfuse::summary", _summary_fake, lib=_library)
