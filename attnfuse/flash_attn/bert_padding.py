"""Converts between padded batches and sequences that lie end to end, as flash-attn's module of this name does."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def __getattr__(name: str) -> Any:
    """Gives einops' `rearrange` and `repeat`, which programs import from this module."""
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
    """Removes the padding, keeping the tokens that either mask [batch, tokens] marks.

    It returns those tokens, their flat indices, the sequences' offsets, the longest length, and each sequence's count
    of tokens under `attention_mask` alone.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_unpadded(hidden_states, kept, kept.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Removes the padding from rows that each hold several sequences.

    Each row of `attention_mask_in_length` lists the lengths of that row's sequences, followed by zeros.
    """
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
