"""Between padded batches and sequences that lie end to end, with the names and results of flash-attn's module."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def __getattr__(name: str) -> Any:
    """Programs import these two of einops from here."""
    if name in ("rearrange", "repeat"):
        return getattr(import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def _unpadded(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask [batch, tokens] keeps, their flat indices, their offsets and the longest length.

    The last result counts each sequence's tokens under `attention_mask` alone.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_unpadded(hidden_states, kept, kept.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the second lists the lengths of the sequences that lie in that row of the first, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
