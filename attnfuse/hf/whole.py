"""The mask of a whole sequence that is sharded among ranks.

transformers builds its mask for one shard. accelerate's hooks and DeepSpeed's Ulysses drop it, and then only the
layer's keywords tell what it was. Whatever raises here does so on every rank.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnfuse.hf import NAME, documents, models, sharing
from attnfuse.hf.layer import Shape
from attnfuse.hf.lazy import LazyMask
from attnfuse.hf.masks import can_read
from attnfuse.hf.notes import Notes, refusal
from attnfuse.hf.ranks import Ranks
from attnfuse.hf.visible import Visible
from attnfuse.runtime.modes import Shared, constant, once

_DEEPSPEEDS = "deepspeed.runtime.sequence_parallel.parallel_state_sp"
_UNSHARDED = (
    "attnfuse: under context parallelism every rank's position_ids count from 0, so each would attend to its own "
    "tokens alone; give the model position_ids, and put them among the buffers that are sharded"
)


class Whole(NamedTuple):
    visible: Visible
    shared: Shared
    notes: Notes
    positions: Tensor | None


@constant
def is_under_ulysses() -> bool:
    """DeepSpeed puts its own function in the place of ours. That hands us some heads of the whole sequence."""
    return str(getattr(ALL_ATTENTION_FUNCTIONS.get(NAME), "__module__", "")).startswith("deepspeed.")


def own_sinks(sink: Tensor, heads: int) -> Tensor:
    """Under Ulysses, those of the heads that this rank was handed."""
    if sink.ndim != 1 or sink.shape[0] <= heads:
        return sink
    state = sys.modules[_DEEPSPEEDS]
    return sink.chunk(state.get_sequence_parallel_world_size())[state.get_sequence_parallel_rank()]


def _is_causal(layer: Any) -> bool:
    """Only "sdpa" and flash attention read the attribute, so only a model that takes one of them keeps it true."""
    if not (
        models.means_is_causal(type(layer)) or models.takes_flash(type(layer), type(getattr(layer, "config", None)))
    ):
        raise refusal(f"{type(layer).__name__} has no mask, and does not tell whether it is causal")
    return bool(getattr(layer, "is_causal", False))


def _window(layer: Any, window: int | None) -> int | None:
    """That of a layer whose mask was dropped."""
    config, at = getattr(layer, "config", None), getattr(layer, "layer_idx", None)
    if kinds := getattr(config, "layer_types", None):
        kinds = kinds if at is None else kinds[at : at + 1]
    else:
        kinds = ["sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"]
    told = ("full_attention",) if window is None else models.SHARDABLE
    if any(kind not in told for kind in kinds):
        raise refusal(
            f"{type(layer).__name__}'s mask was dropped, and its keywords do not tell of its window or chunks"
        )
    return window


def _gathered(positions: Tensor, ranks: Ranks, shape: Shape, device: torch.device) -> Tensor:
    tokens = shape[2] // ranks.size
    if positions.ndim != 2 or positions.shape[1] != tokens:
        raise refusal(f"position_ids must be [batch, {tokens}], as the tokens are, and not {list(positions.shape)}")
    parts = ranks.stacked(positions.to(device))
    if ranks.size > 1:
        sharded = (parts != torch.arange(tokens, device=device)).any()
        if not can_read(sharded):
            torch._assert_async(sharded, _UNSHARDED)
        elif not sharded:
            raise ValueError(_UNSHARDED)
    return ranks.joined(parts)


def _by_documents(visible: Visible, positions: Tensor, dropped: bool) -> Visible:
    """transformers' mask starts one wherever a position is not the next. Flash attention waits for them to fall."""
    steps = positions.diff(prepend=positions[:, :1] - 1)
    starts = steps < 1 if dropped else steps != 1
    if can_read(starts) and not starts.any():
        return visible
    return visible.within(*documents.from_labels(starts.cumsum(1)))


def of(
    layer: Any,
    mask: Any,
    causal: bool | None,
    window: int | None,
    positions: Tensor | None,
    ranks: Ranks | None,
    shape: Shape,
    device: torch.device,
) -> Whole:
    """`shape` is that of the whole scores. With no `ranks`, the positions are whole already."""
    config, tokens = getattr(layer, "config", None), shape[2]
    if ranks:
        models.check_shardable(config)
        if models.attends_to_text(config) == "never":
            raise refusal(f"nothing says that the tokens of {type(layer).__name__} are sharded")
    if mask is None:
        causal, window = _is_causal(layer) if causal is None else bool(causal), _window(layer, window)
        reach = None if window is None else window - 1
        visible = Visible().banded(None if reach is None else -reach, 0 if causal else reach, tokens, tokens)
        notes, packs = Notes(tokens, True, tokens if causal else None, not causal), causal
    elif isinstance(mask, LazyMask) and mask.attnfuse_notes.sharded and mask.attnfuse_notes.queries == tokens:
        visible, notes = mask.visible, mask.attnfuse_notes
        packs = not notes.unsplit
        if packs and positions is None:
            raise refusal(f"{type(layer).__name__} does not hand on the position_ids, which tell where documents lie")
    else:
        raise refusal("a mask that is written out, or was made outside the context, covers only this rank's tokens")

    def work() -> Whole:
        if ranks and mask is None:
            ranks.check_even(shape[0], tokens // ranks.size, device)
        found = _gathered(positions, ranks, shape, device) if ranks and positions is not None else positions
        if found is None or not packs or found.ndim != 2:
            return Whole(visible, {}, notes, None if found is None else found.detach())
        return Whole(_by_documents(visible, found.to(device), mask is None), {}, notes, None)

    anchor = positions if mask is None else mask.token
    if anchor is None or torch.compiler.is_compiling():
        return work()
    shared: Shared = once(sharing.of(anchor, layer), (visible[:2], causal, shape[0], tokens), dict)
    return sharing.once_for(shared, [positions], work)
