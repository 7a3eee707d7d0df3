"""The operator that writes new keys and values into a cache, and applies rotary embedding to them and to q."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.rewriter.operators import define
from attnfuse.rewriter.spec import launch, layouts


def _turn(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions].unsqueeze(2).to(wide) for table in (cos, sin))
    a, b = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    out = x.clone()
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


def _in_pytorch(tensors: tuple, interleaved: bool, steps: bool) -> None:
    k_cache, v_cache, turned, k, v, q, cos, sin, lengths, rows, table = tensors
    slots, start = k_cache.shape[1], lengths.long()[:, None]
    place = start + torch.arange(k.shape[1], device=k.device)
    if turned is not None:
        turned.copy_(_turn(q, cos, sin, start + steps * torch.arange(q.shape[1], device=q.device), interleaved))
        k = _turn(k, cos, sin, place, interleaved)
    if table is None:
        page = (torch.arange(len(k), device=k.device) if rows is None else rows)[:, None].expand(place.shape)
    else:
        page = table.gather(1, place // slots)
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache[page, place % slots] = new


def _append(*args: Any) -> None:
    tensors, (interleaved, steps, kernels) = args[:-3], args[-3:]
    if not kernels:
        return _in_pytorch(tensors, interleaved, steps)

    def prepare() -> Callable[..., None]:
        from attnfuse.kernels import append

        return append.prepare(tensors, interleaved, steps)

    device, dtypes = tensors[0].device, [None if x is None else x.dtype for x in tensors]
    key = "append", interleaved, steps, device, *dtypes, *layouts([x for x in tensors if x is not None])
    torch.autograd.graph.increment_version(tensors[:2])  # so that a backward which saved a cache raises
    return launch(key, prepare, device, *tensors)


# `turned` gets the turned q. If `steps`, each query stands one position after the last.
define(
    "append",
    "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!)? turned, Tensor k, Tensor v, Tensor q, Tensor? cos, "
    "Tensor? sin, Tensor lengths, Tensor? rows, Tensor? table, bool interleaved, bool steps, bool kernels) -> ()",
    _append,
    lambda *_: None,
)
operator = torch.ops.attnfuse.append.default
