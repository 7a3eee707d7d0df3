"""The operator that writes new keys and values into a cache, and applies rotary embedding to them and to q."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.runtime import bind, eager, modes
from attnfuse.runtime.library import define, ops


def _turn(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions].unsqueeze(2).to(wide) for table in (cos, sin))
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    out = x.clone()
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


def _in_pytorch(tensors: tuple, interleaved: bool, advances: bool) -> None:
    k_cache, v_cache, turned, k, v, q, cos, sin, lengths, rows, table = tensors
    slots, start = k_cache.shape[1], lengths.long()[:, None]
    place = start + torch.arange(k.shape[1], device=k.device)
    if turned is not None:
        turned.copy_(_turn(q, cos, sin, start + advances * torch.arange(q.shape[1], device=q.device), interleaved))
        k = _turn(k, cos, sin, place, interleaved)
    if table is None:
        page = (torch.arange(len(k), device=k.device) if rows is None else rows)[:, None].expand(place.shape)
    else:
        page = table.gather(1, place // slots)
    for cache, new in ((k_cache, k), (v_cache, v)):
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
    """`tensors` are the operator's. If it `advances`, each query stands one position after the last."""
    if kernels and not torch.compiler.is_compiling() and modes.is_direct(tensors):
        return _launch(tensors, interleaved, advances)
    eager.spoil()
    ops.append.default(*tensors, interleaved, advances, kernels)


# `turned` gets the turned q.
define(
    "append",
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!)? turned, Tensor k, Tensor v, Tensor q, Tensor? cos, "
    "Tensor? sin, Tensor lengths, Tensor? rows, Tensor? table, bool interleaved, bool advances, bool kernels) -> ()",
    _append,
    lambda *_: None,
)
