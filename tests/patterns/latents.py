"""Latent attention, put together from interchangeable spellings of its three steps."""

import re

import torch
import torch.nn.functional as F

from attnfuse.patterns.nodes import example, hint
from tests.support import DEVICE, call_of

B, H, R, DN, DR, DV, KEYS = 2, 3, 16, 12, 4, 10, 37


def arguments(queries=1, keys=KEYS, dtype=torch.float32, device=DEVICE, batch=B):
    """q, the latent, the rope key, and the projection's weight and bias."""
    shapes = (batch, H, queries, DN + DR), (batch, keys, R), (batch, keys, DR), (H * (DN + DV), R), (H * (DN + DV),)
    q, latent, rope, weight, bias = (torch.randn(shape) for shape in shapes)
    return [x.to(device, dtype) for x in (q, latent, rope, weight / 4, bias)]


def heads(x):
    return x.unflatten(-1, (H, -1)).transpose(1, 2)


def cut(kv):
    return heads(kv).split([DN, DV], -1)


def linear(latent, weight, bias):
    return cut(F.linear(latent, weight))


def biased(latent, weight, bias):
    return cut(F.linear(latent, weight, bias))


def cat(k, rope):
    return torch.cat([k, rope[:, None].expand(-1, H, -1, -1)], -1)


def copied(k, rope):
    whole = k.new_empty(*k.shape[:-1], DN + DR)
    whole[..., :DN].copy_(k)
    whole[..., DN:].copy_(rope[:, None])
    return whole


def by_hand(q, k, v):
    return (q @ k.mT * 0.3).softmax(-1) @ v


def mla(project=linear, join=cat, attend=by_hand):
    def fn(q, latent, rope, weight, bias):
        k, v = project(latent, weight, bias)
        return attend(q, join(k, rope), v)

    return fn


def described(spy):
    """The description of each site that was fused."""
    return [
        call_of(node).attention
        for node in spy.nodes("attnfuse")
        if not re.search("summary|bmm|copy|seed", str(node.target))
    ]


def expanded(spy, keys=KEYS, heads=H, sizes=(DN, DV, DN + DR, DN + DV)):
    """The nodes that hold a head's channels for every head and key."""

    def holds(node):
        value = example(node)
        steps = zip(value.shape, value.stride(), strict=True) if isinstance(value, torch.Tensor) else ()
        shape = [hint(size) for size, stride in steps if hint(stride)]
        return keys in shape and any(heads * n in shape or (heads in shape and n in shape) for n in sizes)

    return list(filter(holds, spy.nodes("")))
