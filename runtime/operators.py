"""The operators that run a `Call`, and what launches one with or without them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import fp8, labels, operands, text
from attnfuse.ir.call import Call
from attnfuse.runtime import bind, eager, modes, pytorch
from attnfuse.runtime.autograd import Attend, Recipe, attend, operator_of
from attnfuse.runtime.flops import count_flops
from attnfuse.runtime.label import label
from attnfuse.runtime.library import CALL, define, differentiable, library, ops
from attnfuse.runtime.names import FORWARDS


def launch(call: Call, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
    """Runs a call and returns its results, perhaps with more after them.

    Where nothing could tell, it skips the dispatcher.
    """
    if call.in_pytorch or not modes.is_direct(tensors):
        eager.spoil()
        return operator_of(call)(tensors, sizes, call.text)
    bound = bind.forward(call, tensors, sizes)
    return eager.step(partial(attend, Recipe(call, sizes, bound)) if call.gradients else bound, *tensors)


def _forward(tensors: list[Tensor], sizes: list[int], described: str) -> list[Tensor]:
    call = text.loads(described)
    if call.in_pytorch:
        found = [x.detach() for x in pytorch.Route(call, sizes)(tensors)]  # autograd refuses a write to a view of ours
        return found + [tensors[0].new_empty(0, dtype=torch.float32)] * call.gradients
    if modes.is_profiling():
        label(call, tensors, sizes, backward=False)
    return bind.forward(call, tensors, sizes).run(*tensors)


def _empty(form: operands.Form, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_permuted(*form, dtype=dtype or like.dtype, device=like.device)


def forward_fake(tensors: list[Tensor], sizes: list[int], described: str, *_: Any) -> list[Tensor]:
    call = text.loads(described)
    like = tensors[call.leading - 1]
    q, _, v = operands.shapes(call, tensors, sizes)  # type: ignore[assignment]
    dtype = fp8.result_dtype(q.dtype, v.dtype)
    rows, results = operands.lse_shape(call, q), [_empty(operands.result_form(call, q, v), like, dtype)]
    wide = torch.promote_types(dtype, torch.float32)
    results += [like.new_empty(rows, dtype=wide) for _ in range(call.lse + call.largest)]
    if call.gradients:
        results.append(like.new_empty(0 if call.in_pytorch else 4 * math.prod(rows), dtype=torch.float32))
    return results


def _train(operator: Any, keys: Any, tensors: list[Tensor], sizes: list[int], described: str) -> list[Tensor]:
    """Runs the overload `train` on the `Autograd` key. `register_autograd` would more than double the host's time."""

    def below(*given: Tensor) -> list[Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, list(given), sizes, described)

    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(Attend.apply(Recipe(text.loads(described), sizes, below), *tensors))
    return below(*tensors)


def _backward(
    tensors: list[Tensor], sizes: list[int], described: str, wanted: list[int], *saved: Tensor | None
) -> list[Tensor]:
    call = text.loads(described)
    if call.backward_in_pytorch:
        found = pytorch.gradients(call, tensors, sizes, wanted, *saved)
        return [x.copy_(grad) for x, grad in zip(_backward_fake(tensors, sizes, described, wanted), found, strict=True)]
    if modes.is_profiling():
        label(call, tensors, sizes, backward=True)
    return bind.backward(call, tensors, sizes, wanted, *saved)


def _backward_fake(tensors: list[Tensor], sizes: list[int], described: str, wanted: list[int], *_: Any) -> list[Tensor]:
    call = text.loads(described)
    captured = (tensors[call.leading + at] for at in wanted)
    forms = operands.gradient_forms(call, tensors[: call.leading])
    return [*map(_empty, forms, tensors), *(x.new_empty(x.shape) for x in captured)]


def _no_derivative(*_: Any) -> None:
    raise RuntimeError(
        "attnfuse has no second derivative of this backward. Compute the attention outside of torch.compile, as under "
        "torch.compiler.set_stance('force_eager'), and let autograd differentiate it"
    )


def _within_spans(tensors: list[Tensor], described: str, keys: int) -> tuple[list[Tensor], str]:
    """The same summary, for which the survey need not compare every query's label with every key's."""
    summary = text.loads(described)
    if not (found := labels.of(summary.mask)) or (held := tensors[found.of_the_query.value]).shape[found.dim] < keys:
        return tensors, described
    if held.numel() >= keys * keys > 1:  # it is as large as the mask, and sorting it would cost more than the survey
        return tensors, described
    sure, runs = (found.bounds(len(tensors) + 2), labels.runs(held, found.dim)) if found.alone else (None, [])
    narrowed = replace(summary, mask=found.narrowed(summary.mask, len(tensors)), sure=sure)
    return [*tensors, *labels.spans(held, found.dim), *runs], narrowed.text


def _bound_summary(
    tensors: list[Tensor], sizes: list[int], described: str, shape: Sequence[int], device: torch.device
) -> bind.Bound:
    rank = len(shape)

    def write(steps: Any, numbers: list[int]) -> None:
        from attnfuse.kernels.prepare_summary import summarise

        steps.results.append(summarise(steps, text.loads(described), numbers[:rank], steps.arguments, numbers[rank:]))

    return bind.unplanned((described, rank), write, tensors, [*shape, *sizes], device)


def _summary(tensors: list[Tensor], sizes: list[int], described: str, shape: list[int], device: torch.device) -> Tensor:
    if shape[-1] >= labels.LONG:
        tensors, described = _within_spans(tensors, described, shape[-1])
    return _bound_summary(tensors, sizes, described, shape, device).run(*tensors)[0]


def summary_step(
    tensors: list[Tensor], sizes: list[int], described: str, shape: list[int], device: torch.device
) -> Any:
    """Runs the operator `summary` as a step of an eager call. Where nothing could tell, it skips the dispatcher."""
    rest = sizes, described, shape, device
    if shape[-1] >= labels.LONG or not modes.is_direct(tensors):
        return eager.step(lambda *given: ops.summary.default(list(given), *rest), *tensors)
    return eager.step(_bound_summary(tensors, *rest), *tensors)[0]


def _summary_fake(tensors: Any, sizes: Any, described: str, shape: list[int], device: torch.device) -> Tensor:
    return torch.empty(math.prod(text.loads(described).records(shape)), dtype=torch.int32, device=device)


def _tensors(tensors: Sequence[Tensor], *rest: Any) -> Sequence[Tensor | None]:
    return *tensors, *rest[3:]


for _name in FORWARDS:  # the default overload has no autograd, which would add to the time of every call
    for _overload in (_name, f"{_name}.train"):
        define(
            _overload,
            f"({CALL}) -> Tensor[]",
            _forward,
            forward_fake,
            tensors=None if _name == "reference" else _tensors,
        )
    library.impl(f"{_name}.train", partial(_train, getattr(ops, _name).train), "Autograd", with_keyset=True)
    count_flops(_name)
# `stats` is what the forward has left for it, or else the log-sum-exp, for a call that has no `gradients` of its own.
_SAVED = "Tensor? out, Tensor? stats, Tensor grad, Tensor? grad_lse"
define("backward", f"({CALL}, int[] wanted, {_SAVED}) -> Tensor[]", _backward, _backward_fake, tensors=_tensors)
differentiable("backward", _no_derivative)
count_flops("backward", backward=True)
define("summary", f"({CALL}, SymInt[] shape, Device device) -> Tensor", _summary, _summary_fake)
