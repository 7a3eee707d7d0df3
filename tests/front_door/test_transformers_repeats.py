"""A layer whose arguments are like an earlier one's skips the interface's checks."""

import gc
import weakref

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import masking_utils as library

from attnfuse.hf import keywords
from attnfuse.hf.interface import attention
from attnfuse.hf.masks import make_mask
from tests.front_door.hf_support import Calls, assert_close, take
from tests.kernels import steer
from tests.support import DEVICE, qkv

LAYERS = [torch.nn.Identity() for _ in range(3)]


@pytest.fixture(params=["kernels", "pytorch"])
def checked(request, monkeypatch):
    """Gets an entry for each call that is not repeated."""
    calls, real = [], keywords.check
    steer.forget(monkeypatch.setattr)
    take(request.param, monkeypatch)
    monkeypatch.setattr(keywords, "check", lambda *args: calls.append(None) or real(*args))
    return calls


def operands(batch=2):
    return qkv(batch, 2, 12, 12, kv_heads=1, device=DEVICE)


def padded():
    present = torch.arange(12, device=DEVICE) < torch.tensor([[12], [7]], device=DEVICE)
    return make_mask(2, 12, 12, mask_function=library.causal_mask_function, attention_mask=present, device=DEVICE)


def afresh(*args, **options):
    with torch.enable_grad():
        return attention(torch.nn.Identity(), *args, **options)[0]


@pytest.mark.parametrize("make", [padded, lambda: None])
def test_later_layers_are_repeated(make, checked):
    mask, given = make(), [operands() for _ in LAYERS]
    found = [attention(layer, *args, mask, scaling=0.3)[0] for layer, args in zip(LAYERS, given, strict=True)]
    assert len(checked) == 1
    for got, args in zip(found, given, strict=True):
        assert_close(got, afresh(*args, make(), scaling=0.3))


@pytest.mark.parametrize("name", ["scaling", "softcap", "s_aux", "position_bias"])
@pytest.mark.parametrize("make", [padded, lambda: None])
def test_a_layer_with_other_values_is_not(make, name, checked):
    mask, args, held = make(), operands(), torch.zeros(2 if name == "s_aux" else (2, 12, 12), device=DEVICE)
    for at, layer in enumerate(LAYERS):
        options = {name: 0.5 + at if name in ("scaling", "softcap") else held.normal_()}
        assert_close(attention(layer, *args, mask, **options)[0], afresh(*args, make(), **options))


def test_other_positions_split_a_row_otherwise(checked):
    mask, args = make_mask(1, 12, 12, device=DEVICE), operands(1)
    for layer, length in zip(LAYERS, (12, 5, 4), strict=True):
        options = {"position_ids": torch.arange(12, device=DEVICE)[None] % length}
        assert_close(
            attention(layer, *args, mask, **options)[0], afresh(*args, make_mask(1, 12, 12, device=DEVICE), **options)
        )


def test_a_write_to_the_mask_is_seen(checked):
    mask, args = padded(), operands()
    attention(LAYERS[0], *args, mask)
    mask[..., 1] = torch.finfo(mask.dtype).min
    assert_close(attention(LAYERS[1], *args, mask)[0], afresh(*args, mask + 0))


def test_what_could_tell_gets_the_whole_call(checked):
    args, layer = operands(), torch.nn.Identity()
    attention(layer, *args, None)
    for context in (Calls(), torch.inference_mode(), sdpa_kernel(SDPBackend.MATH)):
        with context:
            attention(layer, *args, None)
    layer.is_causal = True
    assert_close(attention(layer, *args, None)[0], afresh(*args, None, is_causal=True))
    assert len(checked) == 6


def test_nothing_is_kept(checked):
    mask, args = padded(), operands()
    attention(LAYERS[0], *args, mask), attention(LAYERS[0], *args, None)
    held = weakref.ref(mask.token), weakref.ref(args[0].untyped_storage())
    del mask, args
    gc.collect()
    assert [x() for x in held] == [None, None]
