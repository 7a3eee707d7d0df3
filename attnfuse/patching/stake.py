"""The most that fusing could gain on an attention, from the operators of an eager call and with no trace."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.cost_model import profiles, pytorch
from attnfuse.cost_model.choose import offer
from attnfuse.cost_model.devices import Host
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Pins

_POINTWISE = 2  # eager's time for attention by hand, with its masks and scales, over that of its products and softmax
_PASSES = 3  # over k and v, which may have been repeated, gathered or projected for this call alone


class Stake(NamedTuple):
    time: float  # µs
    scores: int


UNKNOWN = Stake(math.inf, 0)


def _is_ordinary(x: Tensor) -> bool:
    return not x.is_nested and x.is_floating_point() and x.itemsize > 1 and x.numel() > 0


def idleness(operands: Sequence[Tensor], is_view: bool, flops: int) -> float:
    """Returns the µs by which the host takes longer over one eager operator than the GPU does, or 0 with no GPU."""
    dense = [x for x in operands if x.layout == torch.strided and not x.is_nested]
    if not dense or (device := profiles.of(dense[0].device)) is None or not device.is_gpu:
        return 0.0
    moved = 0 if is_view else sum(x.nbytes for x in dense)
    rate = pytorch.matmul_rate(2 if dense[0].itemsize <= 2 else 4, device)
    return Host.POINTWISE * device.host - max(moved / device.bandwidth, flops / rate) / 1e6


def by_hand(scores: Tensor, channels: int) -> Stake:
    if not (_is_ordinary(scores) and channels) or (device := profiles.of(scores.device)) is None:
        return UNKNOWN
    *batch, queries, keys = 1, 1, *scores.shape
    problem = Problem(math.prod(batch), 1, queries, keys, channels, channels, scores.itemsize, 1 - queries, keys - 1)
    usage = pytorch.Usage(repeats=True, training=torch.is_grad_enabled(), by_hand=True)
    return Stake(_POINTWISE * pytorch.price(problem, usage, device).time, scores.numel())


def of_sdpa(given: dict[str, Any]) -> Stake:
    """Returns the most that fusing could gain on an SDPA call, given the arguments of one of SDPA's operators."""
    q, k, v = (given[name] for name in ("query", "key", "value"))
    if not all(_is_ordinary(x) and x.ndim == 4 for x in (q, k, v)) or (device := profiles.of(q.device)) is None:
        return UNKNOWN
    (batch, heads, queries, channels), (_, kv_heads, keys, _) = q.shape, k.shape
    mask, causal = given.get("attn_mask", given.get("attn_bias")), given.get("is_causal", False)
    sizes = queries, keys, channels, v.shape[-1], q.itemsize, 1 - queries, 0 if causal else keys - 1
    problem, trains = Problem(batch * kv_heads, max(heads // kv_heads, 1), *sizes), torch.is_grad_enabled()
    usage = pytorch.Usage(causal, 0 if mask is None else mask.numel(), training=trains)
    time = pytorch.price(problem, usage, device).time
    if mask is None:  # nothing can be skipped, so only a faster kernel gains
        mine = offer(problem, device, Pins(), trains) if device.is_gpu else None
        time = max(time - mine.cost.time, 0.0) if mine else 0.0
    moved = _PASSES * (k.numel() + v.numel()) * k.itemsize
    return Stake(time + moved / device.bandwidth / 1e6, problem.scores)
