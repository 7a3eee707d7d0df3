"""The gradient of a call, as one node of autograd's graph, for every entry point and layout."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

from attnfuse.ir import operands
from attnfuse.ir.call import Call
from attnfuse.runtime import bind, modes, pytorch, results
from attnfuse.runtime.library import ops


class Recipe(NamedTuple):
    call: Call
    sizes: Sequence[int]
    forward: Callable[..., Sequence[Tensor]]  # the kernels or the operator, as a checkpoint's two runs may differ in


def operator_of(call: Call) -> Any:
    packet = getattr(ops, "cheapest" if call.pins.kernel == "sdpa" else call.pins.kernel)
    return packet.train if call.gradients else packet.default


def _pull(recipe: Recipe, tensors: Sequence[Tensor], wanted: list[int], *saved: Tensor | None) -> Sequence[Tensor]:
    call = recipe.call
    if torch.compiler.is_compiling() or call.backward_in_pytorch or not modes.is_direct((*tensors, *saved)):
        return ops.backward.default(tensors, recipe.sizes, call.text, wanted, *saved)
    return bind.backward(call, tensors, recipe.sizes, wanted, *saved)


def _is_batched(*grads: Tensor | None) -> bool:
    """Returns whether the backward is batched, as under `is_grads_batched=True` or in `vmap` over `autograd.grad`."""
    return not torch.compiler.is_compiling() and (
        modes.is_transformed() or any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in grads)
    )


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor) -> tuple[Tensor, ...]:
        found, ctx.recipe = recipe.forward(*tensors), recipe
        kept = (None, None) if recipe.call.backward_in_pytorch else (results.to_save(ctx, found[0]), found[-1])
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        if type(recipe.forward) is bind.Bound:  # only the operator returns what it has kept
            return tuple(found[:-1])
        ctx.mark_non_differentiable(found[-1])
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *more: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (*tensors, out, stats), recipe = ctx.saved_tensors, ctx.recipe
        call, sizes, grad_lse = recipe.call, recipe.sizes, more[0] if recipe.call.lse else None
        wanted = [at for at, needed in enumerate(ctx.needs_input_grad[1 + call.leading :]) if needed]
        if stats is not None:
            out = results.restored(ctx, out, lambda: operator_of(call)(tensors, sizes, call.text)[0])
        if grad is None:
            shape = operands.result_form(call, *operands.shapes(call, tensors, sizes)[::2])[0]
            grad = tensors[call.leading - 1].new_zeros(shape)
        if _is_batched(grad, grad_lse):
            grads = pytorch.differentiated(_plain(call), tensors, sizes, wanted, grad, grad_lse)
        elif torch.is_grad_enabled():
            grads = _Gradients.apply(recipe, wanted, out, stats, grad, grad_lse, *tensors)
        else:
            grads = _pull(recipe, tensors, wanted, out, stats, grad, grad_lse)
        return None, *_placed(call, tensors, wanted, grads)


attend = super(torch.autograd.Function, Attend).apply  # type: ignore[misc]  # less what serves `torch.func`


class AfterSdpa(torch.autograd.Function):
    """A copy of SDPA's result, which may be written to. A backward that is differentiated is the reference's."""

    @staticmethod
    def forward(ctx: Any, call: Call, sizes: Sequence[int], out: Tensor, *tensors: Tensor) -> Tensor:
        ctx.call, ctx.sizes = call, sizes
        ctx.save_for_backward(*tensors)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, needed = ctx.call, ctx.needs_input_grad[3:]
        if not torch.is_grad_enabled():
            return None, None, grad, *[None] * len(needed)
        tensors, wanted = ctx.saved_tensors, [at for at, x in enumerate(needed[call.leading :]) if x]
        grads = pytorch.differentiated(_plain(call), tensors, ctx.sizes, wanted, grad, None)
        return None, None, None, *_placed(call, tensors, wanted, grads)


def _placed(call: Call, tensors: Sequence[Tensor], wanted: list[int], grads: Sequence[Tensor]) -> list[Tensor | None]:
    if call.layout and not wanted:
        return [*grads, *[None] * (len(tensors) - len(grads))]
    found: list[Tensor | None] = [None] * len(tensors)
    for at, each in zip([*range(call.leading), *[call.leading + at for at in wanted]], grads, strict=True):
        found[at] = each if call.layout else each.sum_to_size(tensors[at].shape)
    return found


def _plain(call: Call) -> Call:
    return call.pinning(kernel="plain")


class _Gradients(torch.autograd.Function):
    """A backward under `create_graph=True`. Only if it is differentiated are the scores written out."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, wanted: list[int], out: Any, stats: Any, *given: Any) -> tuple[Tensor, ...]:
        ctx.recipe, ctx.wanted = recipe, wanted
        ctx.save_for_backward(*given)
        grads = _pull(recipe, given[2:], wanted, out, stats, *given[:2])
        lead = recipe.call.leading
        return *[x.sum_to_size(like.shape) for x, like in zip(grads[:lead], given[2:], strict=False)], *grads[lead:]

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        again, recipe = torch.is_grad_enabled(), ctx.recipe
        with torch.enable_grad():  # on views, since one tensor may come from another, and is owed only its own part
            given = [x.view_as(x) if x is not None and x.requires_grad else x for x in ctx.saved_tensors]
            grads = pytorch.differentiated(_plain(recipe.call), given[2:], recipe.sizes, ctx.wanted, *given[:2])
        live = [at for at, x in enumerate(given) if x is not None and x.requires_grad]
        pairs = [pair for pair in zip(grads, weights, strict=True) if pair[0].requires_grad]
        if not pairs:  # it had no score to compute
            return (None,) * (4 + len(given))
        outputs, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, [given[at] for at in live], weights, create_graph=again, allow_unused=True)
        return *[None] * 4, *map(dict(zip(live, found, strict=True)).get, range(len(given)))
