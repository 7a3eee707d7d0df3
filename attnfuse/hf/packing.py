"""Cuts a packed row into documents where "flash_attention_2" does, which is in the attention function.

"eager" and "sdpa" do so in the mask. Each function here returns the `visible` that it was given if it cuts nothing.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnfuse.hf import documents, models, sharing
from attnfuse.hf.layer import Shape
from attnfuse.hf.masks import can_read
from attnfuse.hf.notes import Notes
from attnfuse.hf.sharing import once_for
from attnfuse.hf.visible import Visible
from attnfuse.runtime.checkpoints import Routes, in_backward, may_be_checkpointed
from attnfuse.runtime.modes import Shared, once

Offsets = tuple[Tensor | None, Tensor | None]  # of the queries and of the keys
_were_split: WeakKeyDictionary[torch.nn.Module, Routes] = WeakKeyDictionary()


def _within(visible: Visible, bounds: tuple[Tensor, Tensor], applies: bool | Tensor, shape: Shape) -> Visible:
    first, last = (x[:, x.shape[1] - shape[2] :] for x in bounds)
    if isinstance(applies, Tensor):
        applies = applies.to(first.device)
        first, last = torch.where(applies, first, 0), torch.where(applies, last, shape[3] - 1)
    return visible.within(first, last)


def _rises(offsets: Tensor, least: int, most: int) -> Tensor:
    return (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all() & (offsets[-1] >= least) & (offsets[-1] <= most)


def _by_offsets(visible: Visible, offsets: Offsets, notes: Notes, shape: Shape, strict: bool, q: Tensor) -> Visible:
    """Unless `strict`, offsets that count other tokens are for another part of the model."""
    (of_queries, of_keys), batch, queries, keys = offsets, shape[0], notes.queries, shape[3]
    if of_queries is None or of_keys is None:
        raise ValueError("attnfuse: cu_seq_lens_q and cu_seq_lens_k must be given together")
    if of_queries.ndim != 1 or of_queries.shape != of_keys.shape or len(of_keys) < 2 or of_keys.is_floating_point():
        raise ValueError(
            "attnfuse: cu_seq_lens_q and cu_seq_lens_k must each hold documents + 1 whole numbers; "
            f"got the shapes {tuple(of_queries.shape)} and {tuple(of_keys.shape)}"
        )
    applies, readable = notes.unpadded, can_read(of_queries) and can_read(q)
    if readable and not applies:
        return visible
    ends, key_ends = (x.cpu() if readable else x.to(q.device) for x in (of_queries, of_keys))
    causal = notes.filled is not None
    filled = keys if notes.filled is None or batch != 1 else notes.filled  # the rest of a static cache is empty
    rule = "attnfuse: {} must rise from 0, and must end at the count of tokens in this attention"
    checks = [
        (_rises(ends, batch * queries, batch * queries), strict, rule.format("cu_seq_lens_q")),
        # Cross-attention is given the offsets of its queries for both.
        (
            _rises(key_ends, batch * filled, batch * keys),
            strict and (causal or queries == keys),
            rule.format("cu_seq_lens_k"),
        ),
    ]
    if causal or visible.low is not None or visible.high is not None:
        behind = key_ends[1:] - ends[1:] - (ends[1:] - 1).clamp(min=0) // max(queries, 1) * (keys - queries)
        rule = "attnfuse: under a causal or sliding mask, cu_seq_lens_q and cu_seq_lens_k must be equal"
        checks.append((((behind == filled - queries) | (ends[1:] == 0)).all(), strict, rule + ", but for cached keys"))
    for holds, required, message in checks:
        if readable and not holds:
            if required:
                found = f"{ends.tolist()} and {key_ends.tolist()}"
                raise ValueError(f"{message}; got {found} for {batch * queries} queries and {batch * filled} keys")
            return visible
        if not readable and required:
            torch._assert_async(holds if isinstance(applies, bool) else holds | ~applies.to(q.device), message)
        elif not readable:
            applies = holds if isinstance(applies, bool) else holds & applies.to(q.device)
    if batch == 1 and len(of_keys) == 2:
        return visible
    bounds = documents.from_offsets(of_queries.to(q.device), of_keys.to(q.device), batch, queries, keys)
    return _within(visible, bounds, readable or applies, shape)


def _by_positions(visible: Visible, positions: Tensor, notes: Notes, shape: Shape, q: Tensor) -> Visible:
    """A document starts at each smallest position."""
    positions = positions.reshape(1, -1).to(q.device)
    starts, readable = positions == positions.min(), can_read(positions)
    if readable and not (starts[:, 1:].any() and notes.unpadded):
        return visible
    return _within(visible, documents.from_labels(starts.cumsum(1)), readable or notes.unpadded, shape)


def _with_own_work(visible: Visible) -> tuple[Visible, Shared]:
    return visible, {}


def _routes(layer: torch.nn.Module) -> Routes:
    if layer not in _were_split:
        _were_split[layer] = Routes()
    return _were_split[layer]


def split(
    layer: Any,
    visible: Visible,
    shared: Shared | None,
    notes: Notes | None,
    positions: Tensor | None,
    offsets: Offsets,
    shape: Shape,
    q: Tensor,
) -> tuple[Visible, Shared]:
    """`shared` is None if the layer has no mask, and `notes` if its mask is the caller's own, which says all."""
    whole, by_offsets = (visible, {} if shared is None else shared), offsets[0] is not None or offsets[1] is not None
    if not by_offsets and (shape[0] != 1 or positions is None or positions.ndim < 2 or positions.size(-1) < 2):
        return whole
    given, compiling = (
        [x for x in (offsets if by_offsets else [positions]) if x is not None],
        torch.compiler.is_compiling(),
    )
    checkpointed = not compiling and may_be_checkpointed()
    # A checkpoint may run again on a copy of its mask, which has no notes.
    if checkpointed and in_backward() and notes is None and _routes(layer).takes_detour(False):
        notes = Notes(shape[2], True, unsplit=True)

    def cut(notes: Notes) -> Visible:
        config = getattr(layer, "config", None)
        if (text := models.attends_to_text(config)) == "never":
            return visible
        if by_offsets:
            return _by_offsets(visible, offsets, notes, shape, text == "always", q)
        fits = given[0].shape[-1] == given[0].numel() == notes.queries
        fits = fits and (notes.filled is not None or notes.queries == shape[3])  # not cross-attention
        if not (fits and models.takes_flash(type(layer), type(config))):
            return visible
        return _by_positions(visible, given[0], notes, shape, q)

    found = whole
    if notes is not None and notes.unpadded is not False and (by_offsets or notes.unsplit):
        if shared is None:
            shared = {} if compiling else once(sharing.of(given[0], layer), (visible, shape), dict)
        narrowed = once_for(shared, given, lambda: None if (x := cut(notes)) is visible else _with_own_work(x))
        found = (visible, shared) if narrowed is None else narrowed
    if checkpointed and not in_backward():
        _routes(layer).takes_detour(found[0] is not visible)
    return found
