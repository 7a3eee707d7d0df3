"""The pointwise operations of an expression, on Python numbers and on tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes


class Op(NamedTuple):
    python: Callable[..., Any]
    tensor: Callable[..., Any]
    cost: int = 1  # rough count of GPU instructions


def _spreading_nan(pick: Callable[[float, float], float]) -> Callable[[float, float], float]:
    return lambda a, b: a + b if math.isnan(a) or math.isnan(b) else pick(a, b)


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.inf


def _log(x: float) -> float:
    return math.log(x) if x > 0 else -math.inf if x == 0 else math.nan


def _clamp_passes_ties() -> bool:
    """Returns whether this PyTorch's clamp passes the gradient at a tie, which a maximum or a minimum splits evenly.

    Older releases of PyTorch pass all of it. Newer ones pass none beside a number, and split it beside a tensor.
    """
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        step: Any = torch.zeros((), device="cpu", requires_grad=True).clamp(min=0).grad_fn
        return bool(step(torch.ones((), device="cpu")))  # not through the autograd engine, which would start CUDA


CLAMP_PASSES_TIES = _clamp_passes_ties()
_cut = torch.lt if CLAMP_PASSES_TIES else torch.le

OPS: dict[str, Op] = {
    "add": Op(operator.add, torch.add),
    "sub": Op(operator.sub, torch.sub),
    "mul": Op(operator.mul, torch.mul),
    "div": Op(_divide, torch.div, 2),
    "floordiv": Op(operator.floordiv, torch.floor_divide, 20),
    "mod": Op(operator.mod, torch.remainder, 20),
    "neg": Op(operator.neg, torch.neg),
    "abs": Op(abs, torch.abs),
    "minimum": Op(_spreading_nan(min), torch.minimum),
    "maximum": Op(_spreading_nan(max), torch.maximum),
    "clamp_max": Op(_spreading_nan(min), lambda x, limit: torch.where(_cut(limit, x), limit, x)),
    "clamp_min": Op(_spreading_nan(max), lambda x, limit: torch.where(_cut(x, limit), limit, x)),
    "exp": Op(math.exp, torch.exp, 4),
    "log": Op(_log, torch.log, 20),
    "sqrt": Op(math.sqrt, torch.sqrt, 4),
    "tanh": Op(math.tanh, torch.tanh, 4),
    "sigmoid": Op(lambda x: 1 / (1 + math.exp(-x)), torch.sigmoid, 8),
    "lt": Op(operator.lt, torch.lt),
    "le": Op(operator.le, torch.le),
    "eq": Op(operator.eq, torch.eq),
    "and": Op(operator.and_, torch.bitwise_and),
    "or": Op(operator.or_, torch.bitwise_or),
    "not": Op(operator.not_, torch.logical_not),
    "where": Op(lambda test, a, b: a if test else b, torch.where),
    "cast": Op(lambda x: x, lambda x: x),
    "scale": Op(lambda x: x, lambda x: x),  # one number, which a door has found to lie within `SCALES`
}
