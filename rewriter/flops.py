"""What `FlopCounterMode` counts for our operators: the products inside the band, at each sequence's own lengths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import register_flop_formula

from attnfuse.cost_model import formulas
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import const, number
from attnfuse.rewriter.spec import Spec, loads


def _lengths(attention: Attention, q: Sequence[int], keys: int, tensors: Sequence[Tensor], sizes: Any) -> list[Any]:
    """The counts of queries and keys of each sequence, or of each item of a cached batch."""
    ragged, cache, batch = attention.ragged, attention.cache, list(q[:-2])
    found = [torch.tensor(q[-2]), torch.tensor(keys)]
    if ragged:
        batch[0] = number(ragged.sequences, sizes)
        for side, at in enumerate((ragged.query_offsets, ragged.key_offsets)):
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


def _problems(spec: Spec, q: Sequence[int], v: Sequence[int], tensors: Sequence[Tensor], sizes: Any) -> list[Problem]:
    """Without the data, lengths are the cost model's guess."""
    attention, whole = spec.record, spec.problem(q, v, 1, sizes)
    if not whole.uneven or any(x.is_meta or is_fake(x) for x in tensors):
        return whole.parts()
    with _disable_current_modes():
        lengths = _lengths(attention, q, attention.keys(v, sizes), tensors, sizes)
    dense = spec._replace(record=replace(attention, ragged=None, cache=None))
    each = (dense.problem((*q[:-2], nq, q[-1]), (nk, v[-1]), 1, sizes) for nq, nk in lengths if nq > 0 and nk > 0)
    return [replace(problem, items=whole.items // len(lengths)) for problem in each]


def count_flops(name: str, backward: bool = False, operands: Callable[..., tuple] = lambda *args: args) -> None:
    """`operands` turns the operator's arguments into `OPERANDS`, where a shape may stand for q, k or v."""

    def flops(*args: Any, **_: Any) -> Any:
        q, _, v, tensors, sizes, text = operands(*args)[:6]
        q, v, spec = getattr(q, "shape", q), getattr(v, "shape", v), loads(text)
        if all(isinstance(size, int) for size in (*q, *v, *sizes)):
            formula = formulas.BACKWARD_FLOPS if backward else formulas.FLOPS
            return round(sum(formulas.evaluate(formula, part) for part in _problems(spec, q, v, tensors, sizes)))
        second = spec.record.second  # under symbolic sizes, the whole rectangle
        d, dv = q[-1] + (number(second.channels, sizes) if second else 0), v[-1]
        return 2 * math.prod(q[:-1]) * spec.record.keys(v, sizes) * (3 * d + 2 * dv if backward else d + dv)

    register_flop_formula(getattr(torch.ops.attnfuse, name), get_raw=True)(flops)
