"""What `attnfuse.register_flash_attn` puts in the place of flash-attn's package."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import attnfuse
from attnfuse.flash_attn import bert_padding
from attnfuse.flash_attn.layers import rotary
from tests.front_door import loops

WIDE = "cpu", torch.float64


@pytest.fixture
def absent(monkeypatch):
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is installed")
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "flash_attn"]:
        del sys.modules[name]


def test_the_imports_work(absent):
    assert attnfuse.register_flash_attn() and attnfuse.register_flash_attn()
    import flash_attn.layers.rotary
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

    assert flash_attn.flash_attn_func is attnfuse.functional.flash_attn_func and flash_attn.layers.rotary is rotary
    assert flash_attn_varlen_qkvpacked_func is attnfuse.functional.flash_attn_varlen_qkvpacked_func
    assert unpad_input is bert_padding.unpad_input and importlib.util.find_spec("flash_attn")
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops"):
        importlib.import_module("flash_attn.ops")


def test_einops_is_handed_on(absent, monkeypatch):
    attnfuse.register_flash_attn()
    monkeypatch.setitem(sys.modules, "einops", SimpleNamespace(rearrange=print))
    from flash_attn.bert_padding import rearrange

    assert rearrange is print and not hasattr(bert_padding, "reduce")


@pytest.mark.parametrize("file", ["__init__.py", "cute.py"])
def test_a_real_one_is_never_hidden(absent, file, tmp_path, monkeypatch):
    """Neither one that fails to load, nor the namespace that FlashAttention-4 makes."""
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / file).write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    assert not attnfuse.register_flash_attn()
    with pytest.raises(OSError, match="undefined symbol"):
        importlib.import_module("flash_attn.cute")


def test_padding_comes_off_and_goes_back_on():
    x, keep = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    with torch.enable_grad():
        tokens, at, ends, longest, used = bert_padding.unpad_input(x, keep, torch.tensor([[0, 0, 0, 1], [0] * 4]))
        (back := bert_padding.pad_input(tokens, at, 2, 4)).sum().backward()
    assert (at.tolist(), ends.tolist(), longest, used.tolist()) == ([1, 2, 3, 4, 5, 6], [0, 3, 6], 3, [2, 3])
    assert ends.dtype == used.dtype == torch.int32
    assert torch.equal(back, x * x.grad) and x.grad[..., 0].tolist() == [[0, 1, 1, 1], [1, 1, 1, 0]]
    _, at, ends, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    )
    assert (at.tolist(), ends.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(sequences, cos, sin, starts, interleaved):
    rows = zip(sequences, starts, strict=True)
    return torch.stack([loops.turn(x, cos, sin, n + at, interleaved) for row, n in rows for at, x in enumerate(row)])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [2, [4, 0]])
@pytest.mark.parametrize("ragged", [False, True])
def test_rotary_in_place(interleaved, starts, ragged):
    (cos, sin), x = loops.angles(WIDE, 9, 3), loops.randn(WIDE, 8, 2, 8)
    given, each = (starts, [starts] * 2) if starts == 2 else (torch.tensor(starts), starts)
    ends, shape = (torch.tensor([0, 3, 8]), x.shape) if ragged else (None, (2, 4, 2, 8))

    def ours(x):
        written = x.clone().view(shape)
        out = rotary.apply_rotary_emb(written, cos, sin, interleaved, True, given, ends, 5)
        assert torch.equal(written, out)
        return out.view_as(x)

    want = loops.results(lambda x: turned(x.split([3, 5] if ragged else 4), cos, sin, each, interleaved), [x], True)
    torch.testing.assert_close(loops.results(ours, [x], True), want)
    pairs = rotary.apply_rotary_emb_torch(x[None], 0 * x[:, 0, :4], 1 + 0 * x[:, 0, :4], interleaved)
    assert torch.equal(pairs, rotary.rotate_half(x[None], interleaved))


@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_layer(form, scale_base):
    layer, x = rotary.RotaryEmbedding(4, 100, scale_base=scale_base), torch.randn(1, 5, 6, 8)
    position, share = torch.arange(7.0)[:, None], torch.tensor([0, 0.5])
    angle, decay = position * 100**-share, ((share + 0.4) / 1.4) ** ((position - 3) / 16) if scale_base else 1
    parts = x.split([4, 1, 1] if form == "grouped" else 2, 2)
    want = [
        turned(y, angle.cos() * by, angle.sin() * by, [2], False)
        for y, by in zip(parts, (decay, 1 / decay), strict=False)
    ]
    want = torch.cat([*want, parts[2][0]], 1)[None]
    if form == "q and kv":
        layer(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), seqlen_offset=2)
    else:
        layer(x if form == "grouped" else x.unflatten(2, (3, 2)), seqlen_offset=2, num_heads_q=4)
    torch.testing.assert_close(x, want)
    assert not layer.state_dict()


def test_a_position_beyond_the_tables():
    x, cos = torch.zeros(1, 4, 1, 4), torch.ones(5, 2)
    with pytest.raises(ValueError, match="cos must have the positions from 2 to 5"):
        rotary.apply_rotary_emb(x, cos, cos, seqlen_offsets=2)
    with pytest.raises(IndexError):
        rotary.apply_rotary_emb(x, cos, cos, seqlen_offsets=torch.tensor([-1]))
