"""What `FlopCounterMode` counts for our operators: the products inside the band, at each sequence's own lengths."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import register_flop_formula

from attnfuse.cost_model import formulas
from attnfuse.cost_model.describe import describe, problem_of
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import text
from attnfuse.ir.attention import Attention
from attnfuse.ir.call import Call
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import const, number
from attnfuse.ir.operands import shapes
from attnfuse.ir.view import View
from attnfuse.runtime.library import ops


def _lengths(attention: Attention, q: Sequence[int], keys: int, tensors: Sequence[Tensor], sizes: Any) -> list[Any]:
    """The counts of queries and keys of each sequence, or of each item of a cached batch."""
    varlen, cache, batch = attention.varlen, attention.cache, list(q[:-2])
    found = [torch.tensor(q[-2]), torch.tensor(keys)]
    if varlen:
        batch[0] = number(varlen.sequences, sizes)
        for side, at in enumerate((varlen.query_offsets, varlen.key_offsets)):
            if at is not None:
                ends = tensors[at].cpu().clamp(0, int(found[side]))
                found[side] = ends.diff().view(-1, *[1] * (len(batch) + 1))
    if cache and (cache.first or cache.stop):
        evaluate = Evaluator((*batch, 1, 1), tensors, sizes, tensors[0].device)
        first, stop = (
            evaluate(end).cpu().clamp(0, keys) for end in (cache.first or const(0), cache.stop or const(keys))
        )
        found[1] = stop - first
    return torch.stack(torch.broadcast_tensors(*found), -1).view(-1, 2).tolist()


def _problems(call: Call, q: View, v: View, captured: Sequence[Tensor], sizes: Any) -> list[Problem]:
    """Returns the problems whose FLOPs add up to the call's.

    Where there is no data, the lengths are the cost model's guess.
    """
    attention, whole = call.attention, problem_of(call, q, v, sizes)
    if not whole.uneven or any(x.is_meta or is_fake(x) for x in captured):
        return whole.parts()
    with _disable_current_modes():
        lengths = _lengths(attention, q.shape, attention.keys(v.shape, sizes), captured, sizes)
    dense, channels = replace(attention, varlen=None, cache=None), (q.shape[-1], v.shape[-1])
    each = (
        describe(dense, (*q.shape[:-2], *pair), call.group, channels, 1, sizes) for pair in lengths if min(pair) > 0
    )
    return [replace(problem, items=whole.items // len(lengths)) for problem in each]


def count_flops(name: str, backward: bool = False) -> None:
    def flops(tensors: Sequence[Tensor], sizes: Any, described: str, *_: Any, **__: Any) -> Any:
        call = text.loads(described)
        (q, _k, v), second = shapes(call, tensors, sizes), call.attention.second
        if all(isinstance(size, int) for size in (*q.shape, *v.shape, *sizes)):
            formula = formulas.BACKWARD_FLOPS if backward else formulas.FLOPS
            parts = _problems(call, q, v, tensors[call.leading :], sizes)
            return round(sum(formulas.evaluate(formula, part) for part in parts))
        d, dv = q.shape[-1] + (number(second.channels, sizes) if second else 0), v.shape[-1]
        scores = math.prod(q.shape[:-1]) * call.attention.keys(v.shape, sizes)  # under symbolic sizes, all of them
        return 2 * scores * (3 * d + 2 * dv if backward else d + dv)

    register_flop_formula(getattr(ops, name), get_raw=True)(flops)
