"""The operator that writes new keys and values into a cache, and applies rotary embedding to them and to q."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.fp8 import FP8, saturated
from attnfuse.runtime import bind, eager, modes, rotary
from attnfuse.runtime.library import define, ops


def _tokens(x: Tensor, offsets: Tensor | None) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
    """Returns, for the tokens that belong to a sequence, their first two indices, their sequence and their place in
    it.
    """
    if offsets is None:
        outer, inner = torch.ones(x.shape[:2], device=x.device).nonzero(as_tuple=True)
        return (outer, inner), outer, inner
    inner = torch.arange(int(offsets[0]), int(offsets[-1]), device=x.device)
    sequence = torch.repeat_interleave(offsets.diff().long())
    return (torch.zeros_like(inner), inner), sequence, inner - offsets[sequence]


def _in_pytorch(tensors: tuple, interleaved: bool, advances: bool) -> None:
    k_cache, v_cache, turned, k, v, q, cos, sin, lengths, rows, table, new_offsets, query_offsets, *rest = tensors
    turned_from, *descales = rest
    slots, start = k_cache.shape[1], lengths.long() - (0 if new_offsets is None else new_offsets.diff())
    at, sequence, number = _tokens(k, new_offsets)
    k, v, place, first = k[at], v[at], start[sequence] + number, start if turned_from is None else turned_from
    if turned is not None:
        k = rotary.turn(k, cos[position := first[sequence] + number], sin[position], interleaved)
        at, asking, number = _tokens(q, query_offsets)
        turned[at] = rotary.turn(q[at], cos[position := first[asking] + advances * number], sin[position], interleaved)
    page = table[sequence, place // slots] if table is not None else sequence if rows is None else rows[sequence]
    for cache, new, descale in zip((k_cache, v_cache), (k, v), descales, strict=True):
        if cache.dtype in FP8:
            new = saturated(new if descale is None else new / descale[sequence, :, None], cache.dtype)
        cache[page, place % slots] = new


def _write(bound: bind.Bound, *tensors: Tensor) -> None:
    torch.autograd.graph.increment_version(tensors[:2])  # so that a backward which saved a cache raises
    bound.run(*tensors)


def _launch(tensors: Sequence[Tensor | None], interleaved: bool, advances: bool) -> None:
    given, present = [x for x in tensors if x is not None], tuple([x is not None for x in tensors])

    def write(steps: Any, _: Any) -> None:
        from attnfuse.kernels import append

        views = iter(steps.arguments)
        append.append(steps, [next(views) if held else None for held in present], interleaved, advances)

    bound = bind.unplanned(("append", interleaved, advances, present), write, given, (), given[0].device)
    eager.step(partial(_write, bound), *given)


def _append(*args: Any) -> None:
    tensors, (interleaved, advances, kernels) = args[:-3], args[-3:]
    (_launch if kernels else _in_pytorch)(tensors, interleaved, advances)


def append(tensors: Sequence[Tensor | None], interleaved: bool, advances: bool, kernels: bool) -> None:
    """Runs the operator `append` on its `tensors`. If it `advances`, each query stands one position after the last."""
    if kernels and not torch.compiler.is_compiling() and modes.is_direct(tensors):
        return _launch(tensors, interleaved, advances)
    eager.spoil()
    ops.append.default(*tensors, interleaved, advances, kernels)


# `turned` gets the turned q. A tensor with offsets has one row for all sequences. With `new_offsets`, `lengths` count
# the new keys already. `turned_from` is the position of each sequence's first new key, if that is not its place.
define(
    "append",
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!)? turned, Tensor k, Tensor v, Tensor q, Tensor? cos, "
    "Tensor? sin, Tensor lengths, Tensor? rows, Tensor? table, Tensor? new_offsets, Tensor? query_offsets, "
    "Tensor? turned_from, Tensor? k_descale, Tensor? v_descale, bool interleaved, bool advances, bool kernels) -> ()",
    _append,
    lambda *_: None,
)
