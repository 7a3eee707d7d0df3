"""The operators that have gradients: our kernels with their backward, the reference, and two guards around SDPA."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse.cost_model import backward as backward_cost
from attnfuse.ir import evaluate
from attnfuse.rewriter import results
from attnfuse.rewriter.flops import count_flops
from attnfuse.rewriter.label import is_profiling, label
from attnfuse.rewriter.names import FORWARDS
from attnfuse.rewriter.operators import OPERANDS, define, forward, forward_fake, library
from attnfuse.rewriter.spec import Spec, kernel_device, launch_planned, layouts, loads, priced_anyhow

ops = torch.ops.attnfuse


def differentiable(name: str, formula: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
    torch.library.register_autograd(f"attnfuse::{name}", formula, setup_context=save, lib=library)


@contextmanager
def autograd_on() -> Iterator[None]:
    """Inside an operator, autograd is otherwise switched off."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def no_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError(
        "attnfuse has no second derivative of its fused attention. Compute this attention in plain PyTorch, outside "
        "of torch.compile: with torch.compiler.set_stance('force_eager'), or with attn_implementation='eager' in "
        "transformers"
    )


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    """Saves the operands, then the further arguments but the first."""
    q, k, v, tensors, ctx.sizes, ctx.spec, *rest = inputs
    ctx.count = len(tensors)
    ctx.save_for_backward(q, k, v, *tensors, *rest[1:])


def _restore(ctx: Any) -> tuple[tuple, list[Tensor], list[int]]:
    """The `OPERANDS`, what else was saved, and the positions of the captured tensors that need a gradient."""
    q, k, v, *rest = ctx.saved_tensors
    wanted = [at for at, needed in enumerate(ctx.needs_input_grad[3]) if needed]
    return (q, k, v, rest[: ctx.count], ctx.sizes, ctx.spec), rest[ctx.count :], wanted


def _as_arguments(ctx: Any, operands: tuple, wanted: list[int], grads: Sequence[Tensor]) -> tuple:
    """The gradients, in the shape of the `OPERANDS`."""
    captured = dict(zip(wanted, grads[3:], strict=True))
    summed = (grad.sum_to_size(x.shape) for grad, x in zip(grads, operands[:3], strict=False))
    return *summed, [captured.get(at) for at in range(ctx.count)], None if ctx.sizes else [], None


def captured_gradients(tensors: list[Tensor], wanted: list[int]) -> list[Tensor]:
    return [tensors[at].new_zeros(tensors[at].shape) for at in wanted]


# ---------------------------------------------------------------- our kernels


def _new_marks(q: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, which is -inf if it sees no key, and what the backward needs of it."""
    rows = q.shape[:-1]
    return q.new_empty(rows, dtype=torch.float32), q.new_empty(4 * math.prod(rows), dtype=torch.float32)


def train(kernel: str, q: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    marks = _new_marks(q)
    return forward(kernel, q, *args[:-2], marks), *marks  # type: ignore[call-arg]


def train_fake(q: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return forward_fake(q, *args), *_new_marks(q)


def _save_trained(ctx: Any, inputs: tuple, output: tuple) -> None:
    _save(ctx, (*inputs[:6], None, *inputs[6:], results.to_save(ctx, output[0]), output[2]), None)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _train_formula(name: str, ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple:
    operands, (summary, by_keys, by_rows, saved, stats), wanted = _restore(ctx)
    out = results.restored(ctx, saved, lambda: getattr(ops, name)(*operands, summary, by_keys, by_rows)[0])
    grad = torch.zeros_like(out) if grad is None else grad

    def pull(*given: Any) -> list[Tensor]:
        return ops.backward(*given, wanted, grad, grad_lse, out, stats, by_keys, by_rows)

    grads = pull(*operands) if loads(ctx.spec).record.cache is None else _through_the_cache(pull, wanted, operands)
    return *_as_arguments(ctx, operands, wanted, grads), None, None, None


def _through_the_cache(pull: Callable[..., list[Tensor]], wanted: list[int], operands: tuple) -> list[Tensor]:
    """The backward kernels read no cache, so they get a gathered copy."""
    q, k, v, tensors, sizes, text = operands
    spec = loads(text)
    attention, cache = spec.record, spec.record.cache
    if attention.ragged or cache.first or cache.stop:
        raise RuntimeError("attnfuse has no backward for attention over a KV cache")
    shape = (*q.shape[:-1], attention.keys(v.shape, sizes))
    at = partial(evaluate.cache_indices, cache, evaluate=evaluate.Evaluator(shape, tensors, sizes, q.device))
    dense = spec._replace(record=replace(attention, cache=None)).dumps()
    second = attention.second and attention.second.k
    gathered = [x[at(x)] if position == second else x for position, x in enumerate(tensors)]
    grads = pull(q, k[at(k)], v[at(v)], gathered, sizes, dense)
    caches = [None, k, v, *(tensors[position] if position == second else None for position in wanted)]
    return [
        grad if x is None else x.new_zeros(x.shape).index_put_(at(x), grad, accumulate=True)
        for x, grad in zip(caches, grads, strict=True)
    ]


def _backward_fake(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, wanted: list[int], *_: Any
) -> list[Tensor]:
    return evaluate.empty_gradients(*loads(spec)[:2], q, v) + captured_gradients(tensors, wanted)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    sizes: list[int],
    text: str,
    wanted: list[int],
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    stats: Tensor,
    by_keys: Tensor | None,
    by_rows: Tensor | None,
    into: list[Tensor] | None = None,
) -> list[Tensor]:
    """dq, dk and dv, written `into` these if given, then the gradients of the captured tensors that are `wanted`."""
    from attnfuse.kernels.portable import prepare_backward

    if is_profiling():
        label(q, v, sizes, text, backward=True)
    grads = into or evaluate.empty_gradients(*loads(text)[:2], q, v)
    if loads(text).record.is_empty(q.shape, v.shape, sizes):
        return [x.zero_() for x in grads] + captured_gradients(tensors, wanted)
    if grad.stride(-1) != 1 or grad.stride(-2) == 0:
        grad = torch.empty_like(out).copy_(grad)
    grad_lse = grad_lse if grad_lse is None else grad_lse.clone(memory_format=torch.contiguous_format)
    saved = prepare_backward.Saved(grad, grad_lse, q, k, v, out, stats, by_keys, by_rows, tuple(tensors), grads)
    reproducible = torch.are_deterministic_algorithms_enabled()

    def plan(spec: Spec) -> Any:
        from attnfuse.kernels.fitting import Backward

        setting = replace(spec.setting, two_passes=spec.setting.two_passes or reproducible)
        problem = spec.problem(q.shape, v.shape, q.element_size(), sizes)
        found = priced_anyhow(partial(backward_cost.price, problem, kernel_device(q.device)), setting).plan
        plans, ordered = {"_dkv": found.dkv, "_dq": found.dq}, setting.deterministic or reproducible
        return Backward(spec.record, spec.group, sizes, setting.blocks, plans, wanted, ordered)

    flags = reproducible, grad_lse is None, tuple(wanted)
    key = text, q.device, q.dtype, flags, *layouts((q, k, v, grad, out, *grads, *tensors)), *sizes
    return launch_planned(key, plan, text, q.device, saved)


_SUMMARIES = "Tensor? by_keys, Tensor? by_rows"
TRAIN = f"Tensor? summary, {_SUMMARIES}) -> (Tensor out, Tensor lse, Tensor stats)"
BACKWARD = f"int[] wanted, Tensor grad, Tensor? grad_lse, Tensor out, Tensor stats, {_SUMMARIES}) -> Tensor[]"
for _kernel in FORWARDS:
    define(f"{_kernel}_train", f"({OPERANDS}, {TRAIN}", partial(train, _kernel), train_fake)
    differentiable(f"{_kernel}_train", partial(_train_formula, f"{_kernel}_train"), _save_trained)
    count_flops(f"{_kernel}_train")
define("backward", f"({OPERANDS}, {BACKWARD}", backward, _backward_fake)
differentiable("backward", no_second_derivative)
count_flops("backward", backward=True)


# ---------------------------------------------------------------- the reference


def _reference(q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str) -> Tensor:
    return evaluate.attend(loads(spec).record, q, k, v, tensors, sizes)


def _reference_backward_fake(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, wanted: list[int], grad: Tensor
) -> list[Tensor]:
    return captured_gradients([q, k, v], [0, 1, 2]) + captured_gradients(tensors, wanted)


def _reference_backward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str, wanted: list[int], grad: Tensor
) -> list[Tensor]:
    grads = _reference_backward_fake(q, k, v, tensors, sizes, spec, wanted, grad)
    attention = replace(loads(spec).record, dead="redo")  # an empty row's gradient depends on how it was emptied

    if not grad.any():
        return grads
    with autograd_on():
        leaves = [x.detach().requires_grad_() for x in (q, k, v, *(tensors[at] for at in wanted))]
        given = dict(zip(wanted, leaves[3:], strict=True))
        captured = [given.get(at, x) for at, x in enumerate(tensors)]
        out = evaluate.attend(attention, leaves[0], leaves[1], leaves[2], captured, sizes)
        found = torch.autograd.grad(out, leaves, grad, materialize_grads=True)
    return [target.copy_(source) for target, source in zip(grads, found, strict=True)]


def _reference_formula(ctx: Any, grad: Tensor) -> tuple:
    operands, _, wanted = _restore(ctx)
    return _as_arguments(ctx, operands, wanted, ops.reference_backward(*operands, wanted, grad))


define("reference", f"({OPERANDS}) -> Tensor", _reference, forward_fake)
differentiable("reference", _reference_formula, _save)
count_flops("reference")
define(
    "reference_backward",
    f"({OPERANDS}, int[] wanted, Tensor grad) -> Tensor[]",
    _reference_backward,
    _reference_backward_fake,
)
differentiable("reference_backward", no_second_derivative)


# ---------------------------------------------------------------- guards around SDPA


def _mend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    sizes: list[int],
    spec: str,
    out: Tensor,
    unfit: Tensor | None,
    broken: Tensor | None,
) -> Tensor:
    """SDPA's result on a CPU. If that is `broken`, or a NaN behind a fill may have spread in it, the reference's.

    In the `unfit` rows SDPA's gradient is wrong, so the reference's is taken. It costs nothing where theirs is zero.
    """
    if broken or (unfit is None and not out.sum(dtype=torch.float32).isfinite()):
        return _reference(q, k, v, tensors, sizes, spec)
    return forward_fake(q, k, v, tensors, sizes, spec).copy_(out)


def _mend_formula(ctx: Any, grad: Tensor) -> tuple:
    operands, (unfit, *_), wanted = _restore(ctx)  # a checkpoint gives its tensors only once
    grads = ops.reference_backward(*operands, wanted, torch.where(unfit, grad, 0.0))
    return *_as_arguments(ctx, operands, wanted, grads), torch.where(unfit, 0.0, grad), None, None


define("mend", f"({OPERANDS}, Tensor out, Tensor? unfit, Tensor? broken) -> Tensor", _mend, forward_fake)
differentiable("mend", _mend_formula, _save)


class _SteadyGradient(torch.autograd.Function):
    """On torch 2.11, cuDNN's backward gives garbage if its incoming gradient's strides change between calls."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.layout = out.shape, out.stride()
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        same = all(statically_known_true(a == b) for a, b in zip(grad.stride(), ctx.layout[1], strict=True))
        return grad if same else grad.new_empty_strided(*ctx.layout).copy_(grad)


library.define("steady_gradient(Tensor(a) out) -> Tensor(a)")
library.impl("steady_gradient", _SteadyGradient.apply, "CompositeImplicitAutograd")
