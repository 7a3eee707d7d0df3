"""A ragged batch over pages has no backward. Its forward runs all the same, and the error waits for a backward."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnfuse.functional import dispatch
from attnfuse.rewriter.operators import define
from attnfuse.rewriter.training import differentiable

ops = torch.ops.attnfuse


def attend(operands: list[Tensor], *rest: Any) -> list[Tensor]:
    """As `dispatch.attend`."""
    sources = [x for x in operands if x.requires_grad] if torch.is_grad_enabled() else []
    if not sources:
        return dispatch.attend(operands, *rest)
    return [ops.paged_result.default(x, sources) for x in dispatch.attend([x.detach() for x in operands], *rest)]


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.like = [(x.shape, x.dtype) for x in inputs[1]]


def _formula(ctx: Any, grad: Tensor) -> tuple:
    """An operator raises, since a compiler traces this whether or not a backward comes."""
    never = ops.paged_backward.default(grad)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.like]


def _refuse(_: Tensor) -> NoReturn:
    raise RuntimeError("attnfuse: there is no backward with a block_table; gather k and v from their pages first")


define("paged_result", "(Tensor x, Tensor[] sources) -> Tensor", lambda x, _: x.clone(), lambda x, _: x.clone())
define("paged_backward", "(Tensor grad) -> Tensor", _refuse, lambda grad: grad.new_empty(()))
differentiable("paged_result", _formula, _save)
