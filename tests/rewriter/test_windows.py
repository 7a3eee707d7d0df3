"""Attention in many small windows, with a learned scale and a learned bias that all of them share."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.kernels import prepare_backward
from attnfuse.rewriter import scales
from tests.support import DEVICE, assert_trains, call_of, qkv


def cosine(program):
    def fn(q, k, v, scale, bias):
        s = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
        return (program(s, scale.exp()) + 16 * bias.sigmoid()).softmax(-1) @ v

    return fn


PROGRAMS = {
    "times": (lambda s, scale: s * scale, 1),
    "divided": (lambda s, scale: 3 * s / scale, 1),
    "also unscaled": (lambda s, scale: s * scale + s.tanh(), 2),
    "after a bias": (lambda s, scale: (s + 1) * scale, 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_learned_scale_goes_to_the_queries(name, monkeypatch):
    monkeypatch.setattr(scales, "_FEWEST", 1)
    program, loads = PROGRAMS[name]
    learned = torch.randn(2, 1, 1, device=DEVICE), torch.randn(2, 5, 7, device=DEVICE)
    spy = assert_trains(cosine(program), *qkv(1, 2, device=DEVICE), *learned, kernel="flash")
    assert len(call_of(*spy.nodes("attnfuse.flash")).attention.logits.find("load")) == loads


@pytest.mark.parametrize(("dtype", "loads"), [(torch.bfloat16, 0), (torch.float32, 1)])
@torch.enable_grad()
def test_q_is_rounded_only_if_the_scores_are(dtype, loads):
    def fn(q, k, v, scale):
        return (q.to(dtype) @ k.to(dtype).mT * scale).softmax(-1).to(v.dtype) @ v

    args = torch.empty(3, 8, 8, 512, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    scale = torch.empty(8, 1, 1, device="meta", requires_grad=True)
    found, on_queries = [], scales.on_queries
    with mock.patch.object(scales, "on_queries", lambda *x: found.append(on_queries(*x)) or found[-1]):
        attnfuse.explain(fn, target="h100")(*args, scale)
    assert len(found[0].tensors) == loads


def test_the_gradient_of_a_shared_bias_is_shared_among_programs(monkeypatch):
    monkeypatch.setattr(prepare_backward, "_CAPTURED_STEPS", 2)

    def fn(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    assert_trains(fn, *qkv(7, 1, device=DEVICE), torch.randn(5, 7, device=DEVICE), kernel="flash")


def test_torchvisions_shifted_windows_are_worth_fusing():
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    with torch.device("meta"), torch.enable_grad():
        layer = swin.ShiftedWindowAttention(128, [7, 7], [3, 3], 4).bfloat16()
        (site,) = attnfuse.explain(layer, target="h100")(torch.empty(64, 56, 56, 128, dtype=torch.bfloat16)).sites
    assert site.kernel, site.candidates
