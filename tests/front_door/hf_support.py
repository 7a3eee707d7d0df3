"""What the tests of the transformers interface share."""

import copy

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import attnfuse
from attnfuse.cost_model import profiles
from attnfuse.runtime import dispatch
from tests import models
from tests.support import DEVICE

_TEXT = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 16, "vocab_size": 64}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_EXPERTS = _TEXT | {"num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}
_BART = {"d_model": 32, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16}
_BART |= {"decoder_ffn_dim": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_LLAMA4 = {"attention_chunk_size": 4, "intermediate_size_mlp": 16, "no_rope_layer_interval": 2}
_MORE = {
    "gpt_oss": ("GptOssForCausalLM", _EXPERTS | {"sliding_window": 6}),
    "llama4": ("Llama4ForCausalLM", _EXPERTS | _LLAMA4),
    "modernbert": ("ModernBertModel", _TEXT | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}),
    "bart": ("BartModel", _BART),
    "t5": ("T5Model", {"d_model": 32, "num_heads": 2, "num_layers": 1, "d_kv": 8, "d_ff": 16, "vocab_size": 64}),
}


def _build(name, implementation, changes):
    """Of the `changes`, the models here take only a count of heads. They need a layer of each kind."""
    if name not in _MORE:
        return models.build(name, implementation, **changes)
    cls = getattr(transformers, _MORE[name][0])
    sizes = copy.deepcopy(_MORE[name][1]) | {key: x for key, x in changes.items() if key == "num_key_value_heads"}
    model = cls._from_config(cls.config_class(**sizes), attn_implementation=implementation)
    for label, parameter in model.named_parameters():
        if parameter.ndim > 1 or "sinks" in label:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def pair(name, **changes):
    """One model under our attention and under eager's."""
    attnfuse.register_transformers()
    ours, eager = (_build(name, implementation, changes) for implementation in ("attnfuse", "eager"))
    ours.load_state_dict(eager.state_dict())
    return ours.to(DEVICE), eager.to(DEVICE)


def take(route, monkeypatch):
    """Sends every call to the "kernels" or to "pytorch", whatever their prices."""
    monkeypatch.setattr(
        dispatch, "profile", lambda where, *_: (profiles.for_kernels(where) if route == "kernels" else None, True)
    )
    return route


def assert_close(got, want, label=""):
    """For fp32, where a wrong mask or scale is off by a hundred times more."""
    assert got.shape == want.shape and (got - want).abs().max() <= 5e-5 * want.abs().max() + 1e-6, label


class Calls(TorchDispatchMode):
    """Records the operators that run, and the shapes of what they allocate."""

    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.names.append(str(func))
        if isinstance(out, torch.Tensor) and not func.is_view:
            self.shapes.append(tuple(out.shape))
        return out

    def count(self, word):
        return sum(word in name for name in self.names)
