"""What a layer's model says of itself."""

import sys
from functools import cache
from typing import Any, Literal

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from attnfuse.hf.notes import refusal

SHARDABLE = "full_attention", "sliding_attention"  # the kinds of layer


@cache
def _supports(layer: type, config: type, flag: str) -> bool:
    beside = vars(sys.modules.get(layer.__module__, sys)).values()
    models: list[Any] = [x for x in beside if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    models = [model for model in models if model.__module__ == layer.__module__]
    models = [model for model in models if model.config_class is config] or models
    return any(getattr(model, flag) for model in models) or not models


@torch.compiler.assume_constant_result
def means_is_causal(layer: type) -> bool:
    """Eager attention never reads that attribute, so in a model that refuses "sdpa" it may hold anything."""
    return _supports(layer, object, "_supports_sdpa")


@torch.compiler.assume_constant_result
def takes_flash(layer: type, config: type) -> bool:
    return _supports(layer, config, "_supports_flash_attn")


def check_shardable(config: Any) -> None:
    if others := [kind for kind in getattr(config, "layer_types", None) or () if kind not in SHARDABLE]:
        raise refusal(f"the model's layers of {others[0]} would not see the other ranks' tokens")


def attends_to_text(config: Any) -> Literal["always", "maybe", "never"]:
    """Whether a layer's tokens are the ones that were packed. A model hands the same keywords to all of its parts."""
    part, words = getattr(config, "base_config_key", ""), hasattr(config, "vocab_size")
    signals = hasattr(config, "patch_size") or hasattr(config, "num_mel_bins")
    if part in ("vision_config", "audio_config") or (signals and not words):
        return "never"
    if signals or part not in ("", "text_config") or getattr(config, "is_encoder_decoder", False):
        return "maybe"
    return "maybe" if isinstance(config, PreTrainedConfig) and not words else "always"
