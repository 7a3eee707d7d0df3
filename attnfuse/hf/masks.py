"""The mask interface: reads transformers' mask functions as bands, documents and padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as library
from transformers.utils.import_utils import is_tracing

from attnfuse import compilers
from attnfuse.hf import documents, models
from attnfuse.hf.layer import Registered
from attnfuse.hf.lazy import lazy_mask
from attnfuse.hf.notes import Notes, noted, refusal
from attnfuse.hf.ranks import Ranks, of_the_context
from attnfuse.hf.visible import Visible
from attnfuse.runtime.emit import compact, in_lines
from attnfuse.runtime.modes import is_transformed

Term = tuple[str, Any]
_DYNAMO_READS_CLOSURES = torch.__version__ >= "2.14"  # it compares as a version
_FLASH_REFUSES_OVERLAYS = hasattr(library, "_raise_if_flash_attention_drops_overlays")

# A closure is known by its code, which all that one factory makes have in common.
_FACTORIES = {
    "and": ("and_masks", ()),
    "window": ("sliding_window_overlay", (1,)),
    "two-sided": ("sliding_window_bidirectional_overlay", (1,)),
    "chunks": ("chunked_overlay", (1, None)),
    "documents": ("packed_sequence_mask_function", (None,)),
    "positions": ("remap_positions_for_packed_sequence", (None, None)),
}
_CODES = [
    (kind, getattr(library, name)(*args).__code__)
    for kind, (name, args) in _FACTORIES.items()
    if hasattr(library, name)
]


def _reads_closures() -> bool:
    return _DYNAMO_READS_CLOSURES or not torch.compiler.is_dynamo_compiling()


def _terms(function: Callable[..., Any], positions: Tensor | None = None) -> list[Term]:
    """What `function` joins by `and`. `positions` stand in for the indices, from which they differ by document."""
    if function is library.bidirectional_mask_function:
        return []
    if function is library.causal_mask_function:
        return [("causal", None)]
    if not _reads_closures():
        return [("unknown", None)]
    code = getattr(function, "__code__", None)
    kinds = [kind for kind, known in _CODES if code is known]
    if not kinds or (positions is not None and kinds[0] in ("documents", "positions")):
        return [("unknown", None)]
    held = {name: function.__closure__[at].cell_contents for at, name in enumerate(code.co_freevars)}  # type: ignore[index, union-attr]
    if kinds[0] == "and":
        return [term for part in held["mask_functions"] for term in _terms(part, positions)]
    if kinds[0] == "positions":
        return [("positions", None), *_terms(held["mask_function"], held["position_ids"])]
    if kinds[0] == "chunks":
        return [("chunks", (held["chunk_size"], held["left_padding"], positions))]
    if kinds[0] == "documents":
        return [("documents", held["packed_sequence_mask"])]
    window = held["sliding_window"]
    return [(kinds[0] if isinstance(window, int) else "unknown", window)]


def _is_understood(kinds: list[str], overlaid: bool, cached: bool) -> bool:
    if "documents" in kinds:  # a model's own labels need not lie in runs
        return "unknown" not in kinds and not overlaid and not cached
    return "unknown" not in kinds and "positions" not in kinds


def _structure(terms: list[Term], queries: int, keys: int, q_offset: int, kv_offset: int) -> Visible:
    visible, shift, lows, highs = Visible(), q_offset - kv_offset, [], []
    for kind, value in terms:
        if kind == "causal":
            highs.append(0)
        elif kind == "window":
            lows.append(1 - value)
        elif kind == "two-sided":
            lows.append(-value)
            highs.append(value)
        elif kind == "documents":
            visible = visible.within(*documents.from_labels(value))
        elif kind == "chunks":
            size, padding, positions = value
            rows = torch.arange(queries, device=padding.device)
            first = rows + shift - ((rows + q_offset if positions is None else positions) - padding[:, None]) % size
            visible = visible.within(first, first + size - 1)
    return visible.banded(max(lows) + shift if lows else None, min(highs) + shift if highs else None, queries, keys)


def _eager_mask(given: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """In transformers 5.17, `eager_mask` copies its zero from the host, which a CUDA graph cannot capture."""
    seen = library.sdpa_mask(**given, allow_is_causal_skip=False)
    return torch.where(seen, torch.zeros((), dtype=dtype, device=seen.device), torch.finfo(dtype).min)


def _is_unpadded(attention_mask: Tensor | None, queries: int, keys: int) -> bool | Tensor:
    """As `flash_attention_mask` finds it, with no wait for the device. A lone query is spared the work."""
    if attention_mask is None:
        return True
    if queries == 1 or attention_mask.ndim != 2 or attention_mask.shape[1] < keys:
        return False
    return attention_mask[:, attention_mask.shape[1] - keys :].bool().all()


def _sharded_mask(given: dict[str, Any], dtype: torch.dtype, ranks: Ranks) -> Tensor:
    """transformers has looked for documents in this rank's positions alone, so the attention function looks again."""
    batch, tokens, padding, device = given["batch_size"], given["q_length"], given["attention_mask"], given["device"]
    terms = [term for term in _terms(given["mask_function"]) if term[0] not in ("documents", "positions")]
    kinds, length = [kind for kind, _ in terms], tokens * ranks.size
    if given["use_vmap"] or "unknown" in kinds or "chunks" in kinds:
        raise refusal("a mask may hold only causality, a window, padding and packed documents")
    if given["kv_length"] != tokens or (padding is not None and tuple(padding.shape[1:]) != (tokens,)):
        raise refusal("the keys and the attention_mask must be sharded as the queries are, and a cache must be empty")
    ranks.check_even(batch, tokens, device)
    visible, causal = _structure(terms, length, length, 0, 0), "causal" in kinds
    unpadded: bool | Tensor = True
    if padding is not None:
        present = ranks.gathered(padding.bool())
        unpadded = bool(present.all()) if can_read(present) else present.all()
        visible = visible if unpadded is True else Visible(visible.low, visible.high, present=present[:, None, None])
    notes = Notes(length, unpadded, length if causal else None, padding is not None or not causal, sharded=True)
    return lazy_mask(visible, (batch, 1, tokens, tokens), dtype, device, notes)


_sharded_mask_outside_the_graph = torch.compiler.disable(_sharded_mask)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = library.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """Has the values of `eager_mask`, which every model can take. It waits for the device as `sdpa_mask` does."""
    given: dict[str, Any] = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device}
    given |= {"q_offset": q_offset, "kv_offset": kv_offset, "attention_mask": attention_mask}
    given |= {"mask_function": mask_function, "use_vmap": use_vmap}
    if ranks := of_the_context():
        models.check_shardable(config)  # before any collective, as ranks may make a model's masks in different orders
        return (_sharded_mask if _reads_closures() else _sharded_mask_outside_the_graph)(given, dtype, ranks)
    # A step over a static cache: the mask is one row, and goes into a compiled graph as an input.
    static = q_length == 1 and not (allow_is_causal_skip or allow_is_bidirectional_skip)
    if static:
        return noted(_eager_mask(given, dtype), Notes(1, attention_mask is None))

    terms, shape = _terms(mask_function), (batch_size, 1, q_length, kv_length)
    kinds = [kind for kind, _ in terms]
    if isinstance(q_offset, Tensor) and can_read(q_offset):
        q_offset = int(q_offset)
    known = not isinstance(q_offset, Tensor) and not isinstance(kv_offset, Tensor)
    fresh = known and q_offset == 0 and kv_offset == 0
    causal = "causal" in kinds or (allow_is_causal_skip and "unknown" in kinds)
    refused = _FLASH_REFUSES_OVERLAYS and (use_vmap or ("unknown" in kinds and _reads_closures()))
    unsplit = (fresh or not known) and "documents" not in kinds and not refused
    filled = None if not causal else q_length + (q_offset - kv_offset if known else 0)

    def notes(unpadded: bool | Tensor | None = None) -> Notes:
        if unpadded is None:
            unpadded = _is_unpadded(attention_mask, q_length, kv_length)
        if not known and unpadded is not False:  # a graph learns only as it runs whether a static cache is empty
            unpadded = (q_offset + kv_offset == 0) & unpadded
        return Notes(q_length, unpadded, filled, unsplit, known and causal and not fresh)

    if compilers.is_exporting() or compilers.is_faking():
        return noted(_eager_mask(given, dtype), notes())
    flat = attention_mask is None or (attention_mask.ndim == 2 and attention_mask.shape[0] in (1, batch_size))
    if not (known and flat and _is_understood(kinds, use_vmap, not fresh or q_length != kv_length)):
        dense = library.sdpa_mask(**given, allow_is_causal_skip=False).bool()
        if not compilers.wants_pytorch(Registered.quantises):
            dense = in_lines(compact(dense))  # once, for all layers of a graph too
        return lazy_mask(Visible(dense=dense), shape, dtype, device, notes())

    visible, unpadded = _structure(terms, q_length, kv_length, q_offset, kv_offset), None
    if attention_mask is not None:
        present = library.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        present = present[:, kv_offset : kv_offset + kv_length].bool()
        reached = present if visible.high is None else present[:, : max(visible.high + q_length, 0)]
        if can_read(present) and reached.all():
            unpadded = True if reached.shape == present.shape else None
        else:
            unpadded = False if can_read(present) else None
            present = present[:, None, None].clone(memory_format=torch.contiguous_format)
            visible = Visible(visible.low, visible.high, visible.first, visible.last, present)
    if allow_is_bidirectional_skip and visible.is_plain and visible.high is None and not causal:
        return None
    return lazy_mask(visible, shape, dtype, device, notes(unpadded))


def can_read(x: Tensor) -> bool:
    return not (is_tracing(x) or x.is_meta or is_transformed())
