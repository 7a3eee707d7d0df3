"""Small models for the tests of `attnfuse.patch`."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import attnfuse
from tests.support import DEVICE

QUICK = {"kernel": "reference", "then": "eager"}


class Attention(nn.Module):
    def __init__(self, spelling="softmax", returns_weights=False, dropout=0.0):
        super().__init__()
        self.qkv, self.drop = nn.Linear(8, 24), nn.Dropout(dropout)
        self.spelling, self.returns_weights = spelling, returns_weights

    def forward(self, x, scale=0.5):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.spelling == "sdpa":
            return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]
        scores = torch.einsum("...ic,...jc->...ij", q, k) * scale
        if self.spelling == "by hand":
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            return weights @ v / weights.sum(-1, keepdim=True)
        weights = scores.softmax(-1)
        out = self.drop(weights @ v)
        return {"out": out, "weights": [weights.mean(0)]} if self.returns_weights else out


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 3), nn.Linear(8, 24)

    def forward(self, x):
        return (self.gate(x).softmax(-1)[..., None, :] @ self.experts(x).unflatten(-1, (3, 8)))[..., 0, :]


class Block(nn.Module):
    def __init__(self, **kind):
        super().__init__()
        self.attn, self.mlp = Attention(**kind), Router()

    def forward(self, x):
        out = self.attn(x)
        return self.mlp(x + (out["out"] if isinstance(out, dict) else out))


def stack(layers=2, **kind):
    return nn.Sequential(*(Block(**kind) for _ in range(layers))).to(DEVICE)


def sample(length=5):
    return torch.randn(2, length, 8, device=DEVICE)


def ready(model, *args, **options):
    """The patched model after its first call, and a copy from before."""
    original = copy.deepcopy(model)
    assert attnfuse.patch(model, **QUICK | options) is model
    model(*args or [sample()])
    return model, original


def fused(model):
    return {site.module for site in model.attnfuse_patch.sites if site.kernel}
