"""Decides what becomes of the keywords that the attention function does not implement.

A model hands its attention whatever its own `forward` was given, so most of them mean nothing here.
"""

import inspect
import sys
import warnings
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

_INERT = frozenset(
    {
        # for the loss, the outputs, the cache and other kinds of layer
        *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "return_dict", "seq_idx"),
        *("shift_labels", "use_cache"),
        # hints for flash-attn
        *("deterministic", "max_length_k", "max_length_q", "max_seqlen"),
    }
)
# Only the attention function can apply these, whatever the model's eager one does.
_REFUSED = frozenset({"alibi_slopes", "block_indices", "block_table", "head_mask", "read_index", "write_index"})


def _read_by_eager(layer: type) -> set[str]:
    """The names that the eager attention functions beside the layer take, or may look up in their keywords."""
    names: set[str] = set()
    for owner in layer.__mro__:
        for name, function in vars(sys.modules.get(owner.__module__, sys)).items():
            if "eager_attention" in name and inspect.isfunction(function):
                names |= {*inspect.signature(function).parameters}
                names |= {x for x in inspect.unwrap(function).__code__.co_consts if isinstance(x, str)}
    return names


@cache
def _refusal(layer: type, names: tuple[str, ...]) -> str:
    unknown = [name for name in names if name not in _INERT and not name.startswith("output_")]
    if not unknown:
        return ""
    if needed := sorted({*unknown} & (_REFUSED | _read_by_eager(layer))):
        return (
            f"attnfuse: {layer.__name__} passes {', '.join(needed)} to its attention, which attnfuse does not "
            'implement; use attn_implementation="eager" with attnfuse.patch or torch.compile(backend="attnfuse")'
        )
    warnings.warn(
        f"attnfuse: ignoring {', '.join(unknown)} in the attention of {layer.__name__}: attnfuse does not know it, "
        "and the model's eager attention does not read it",
        stacklevel=2,
    )
    return ""


@torch.compiler.assume_constant_result
def refusal(layer: type, names: tuple[str, ...]) -> str:
    """Why these keywords cannot be left out, or "" if they can. Any that is not known to be harmless warns once."""
    return _refusal(layer, names)


@cache
def _means_is_causal(layer: type) -> bool:
    beside = vars(sys.modules.get(layer.__module__, sys)).values()
    models: list[Any] = [x for x in beside if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    own = [model._supports_sdpa for model in models if model.__module__ == layer.__module__]
    return any(own) or not own


@torch.compiler.assume_constant_result
def means_is_causal(layer: type) -> bool:
    """Eager attention never reads that attribute, so in a model that refuses "sdpa" it may hold anything."""
    return _means_is_causal(layer)
