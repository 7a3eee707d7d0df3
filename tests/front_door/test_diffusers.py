"""diffusers' models under `set_attention_backend("attnfuse")`."""

import pickle

import pytest
import torch

import attnfuse
from attnfuse.runtime import bind
from tests.front_door.hf_support import assert_close, take
from tests.support import DEVICE

diffusers = pytest.importorskip("diffusers")
_SIZES = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4}
_JOINT = _SIZES | {"joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}


def flux():
    model = diffusers.FluxTransformer2DModel(**_JOINT, num_single_layers=1, pooled_projection_dim=8)
    given = {"img_ids": torch.randn(12, 3), "txt_ids": torch.randn(5, 3), "pooled_projections": torch.randn(2, 8)}
    keep = torch.arange(17) >= torch.tensor([[0], [2]])
    return model, torch.randn(2, 12, 4), given | {"joint_attention_kwargs": {"attention_mask": keep.to(DEVICE)}}


def wan():
    model = diffusers.WanTransformer3DModel(**_SIZES, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8)
    return model, torch.randn(2, 4, 2, 4, 6), {}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(**_JOINT, out_channels=1)
    keep = torch.arange(5) < torch.tensor([[5], [2]])
    return model, torch.randn(2, 12, 4), {"encoder_hidden_states_mask": keep, "img_shapes": [(1, 3, 4)] * 2}


@pytest.mark.parametrize("build", [flux, wan, qwen_image])
def test_models(build, monkeypatch):
    take("kernels", monkeypatch)
    bind.forget()
    ran, forward = [], bind.forward
    monkeypatch.setattr(bind, "forward", lambda call, *args: ran.append(call) or forward(call, *args))
    model, x, given = build()
    given |= {"encoder_hidden_states": torch.randn(2, 5, 8), "timestep": torch.rand(2)}
    given = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in given.items()}
    model, x = model.to(DEVICE), x.to(DEVICE).requires_grad_()

    @torch.enable_grad()
    def step():
        out = model(x, **given).sample
        return out, *torch.autograd.grad(out.sin().sum(), x)

    want = step()
    for _ in range(2):
        attnfuse.register_diffusers()
    model.set_attention_backend("attnfuse")
    for got, exact in zip(step(), want, strict=True):
        assert_close(got, exact)
    assert ran and all(bool(call.attention.mask.keep) == (build is not wan) for call in ran)


def test_the_name_is_one_of_diffusers_own():
    from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend, dispatch_attention_fn

    attnfuse.register_diffusers()
    name, q = AttentionBackendName("attnfuse"), torch.randn(1, 3, 2, 8)
    assert pickle.loads(pickle.dumps(name)) is name and list(AttentionBackendName).count(name) == 1
    with attention_backend("attnfuse"), pytest.raises(NotImplementedError, match="no dropout"):
        dispatch_attention_fn(q, q, q, dropout_p=0.1, parallel_config=object())
