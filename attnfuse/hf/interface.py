"""The attention interface: reads transformers' arguments as a `Layer`.

A compiled graph cannot look at its inputs. So it allows for padding under an all-ones mask and for documents in a batch
of one row, and it checks the offsets with an assertion on the device.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from attnfuse import compilers
from attnfuse.functional.arguments import broadcasts
from attnfuse.hf import (
    batching,
    calls,
    exchange,
    keywords,
    models,
    packing,
    plain,
    repeats,
    sharing,
    sparse,
    towers,
    whole,
)
from attnfuse.hf.layer import Layer, Numbers, Registered, Shape
from attnfuse.hf.lazy import LazyMask, goes_by_values, written_out
from attnfuse.hf.notes import Notes, altered, notes_of, refusal
from attnfuse.hf.ranks import of_the_context
from attnfuse.hf.visible import Visible
from attnfuse.ir.attention import ABSORBING
from attnfuse.patterns.memory import is_dtensor
from attnfuse.runtime.checkpoints import Routes, may_be_checkpointed
from attnfuse.runtime.emit import compact
from attnfuse.runtime.modes import Shared, once

_weighted: WeakKeyDictionary[torch.nn.Module, Routes] = WeakKeyDictionary()  # the calls that gave their weights


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With one dtype and one batch size."""
    a, b, c = q.shape, k.shape, v.shape
    if not len(a) == len(b) == len(c) == 4 or a[1] % b[1] or b[1] != c[1] or b[2] != c[2] or a[3] != b[3]:
        raise ValueError(
            "attnfuse: query, key and value must be [batch, heads, length, size], with key's heads dividing query's; "
            f"got {tuple(a)}, {tuple(b)} and {tuple(c)}"
        )
    device = "cuda" if q.is_cuda else q.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    elif not q.dtype == k.dtype == v.dtype:
        q, k = q.to(v.dtype), k.to(v.dtype)
    if not a[0] == b[0] == c[0]:
        batch = max(a[0], b[0], c[0])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    return q, k, v


def _broadcast(name: str, x: Tensor, shape: Shape) -> Tensor:
    """`x` at rank 4."""
    if not isinstance(x, Tensor):
        raise TypeError(f"attnfuse: {name} must be a tensor, not {type(x).__name__}")
    if not broadcasts(x.shape, shape):
        raise ValueError(f"attnfuse: {name} has the shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}")
    return compact(x if x.ndim == 4 else x[(None,) * (4 - x.ndim)])


def _implied(shape: Shape, causal: bool) -> Visible:
    """With no mask the diagonal starts at the top left, as under "sdpa", but a lone query comes after all keys."""
    _, _, queries, keys = shape
    return Visible().banded(None, 0 if causal and queries != 1 else None, queries, keys)


def _fitted(mask: Tensor, shape: Shape) -> Tensor:
    mask = _broadcast("attention_mask", mask, shape)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attnfuse: a 4-D attention_mask must be boolean or additive, not {mask.dtype}")
    return mask if mask.shape[3] == shape[3] else mask.expand(-1, -1, -1, shape[3])


def _given(mask: Tensor, shape: Shape, layer: Any) -> tuple[Visible, Tensor | None, Shared]:
    """A mask that is written out, and the bias that it holds if it is learned."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attnfuse: attention_mask must be a tensor, not {type(mask).__name__}")
    if mask.requires_grad and torch.is_grad_enabled():
        mask = _fitted(mask, shape)
        seen = mask > max(ABSORBING, torch.finfo(mask.dtype).min)
        return Visible(dense=seen | ~seen.any(-1, keepdim=True)), mask, {}
    shared = sharing.of(mask, layer)
    name = None if torch.compiler.is_compiling() else shape
    visible, shared = once(shared, name, lambda: (Visible(dense=_fitted(mask, shape).detach()), {}))
    return visible, None, shared


def _across_ranks(layer: Layer, asks_more: bool) -> Tensor:
    if asks_more or not (layer.suits_sdpa and layer.visible.is_plain and layer.bias is None):
        raise NotImplementedError(
            "attnfuse: on DTensors, and in cross-attention under context parallelism, only PyTorch's SDPA sees the "
            "other ranks' keys, and it takes no padding, window, documents, bias, soft cap, sinks or output_attentions"
        )
    return plain.sdpa(layer)


def _is_collecting() -> bool:
    return bool(names := _active_collector.get()) and any(name.endswith("attentions") for name in names)


def _wants_weights(asked: bool | None, layer: torch.nn.Module) -> bool:
    """Not every model hands the keyword on; then only the hooks that collect the weights know."""
    if torch.compiler.is_compiling():  # a layer that is compiled alone cannot ask
        return bool(asked) or (_active_collector.compiling and _is_collecting())
    wanted = bool(asked) or _is_collecting()
    if not may_be_checkpointed():
        return wanted
    if layer not in _weighted:
        _weighted[layer] = Routes()
    return _weighted[layer].takes_detour(wanted)  # the hooks are gone when a checkpoint must do again as it did


def _cuts_keys(window: Any, keys: int) -> bool:
    return not isinstance(window, int) or window < keys


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    """`_attention` has the other arguments."""
    like = None
    if kwargs.get("cu_seq_lens_q") is not None:
        if kwargs.get("write_index") is not None:
            return batching.attend(module, *_operands(query, key, value), *args, **kwargs), None
        if towers.is_one(type(module)):
            kwargs["output_attentions"] = _wants_weights(kwargs.get("output_attentions"), module)
            return towers.attend(_attention, module, _operands(query, key, value), attention_mask, **kwargs)
    if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
        like, repeat = repeats.find(module, query, key, value, attention_mask, args, kwargs)
        if repeat:
            return repeat(query, key, value), None
    return _attention(like, module, query, key, value, attention_mask, *args, **kwargs)


def _attention(
    like: tuple | None,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    /,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """A mask says all about causality and windows, as in eager attention. Where there is none, `is_causal` counts."""
    if not 0 <= dropout <= 1:
        raise ValueError(f"attnfuse: dropout must be from 0 to 1, not {dropout}")
    q, k, v = _operands(query, key, value)
    shape, mask, compiling = (*q.shape[:3], k.shape[2]), attention_mask, torch.compiler.is_compiling()

    shared: Shared | None = None
    bias, notes = None, notes_of(mask)
    ranks = of_the_context()
    if ranks and (is_dtensor(q) or shape[2] != shape[3]):
        ranks = None
    ulysses = mask is None and whole.is_under_ulysses() and shape[2] == shape[3]
    if ranks:
        shape = *shape[:2], shape[2] * ranks.size, shape[3] * ranks.size
    elif isinstance(mask, LazyMask) and (
        mask.attnfuse_notes.sharded or goes_by_values(mask, dropout) or mask.extent != (shape[0], 1, *shape[2:])
    ):
        notes, mask = altered(mask.attnfuse_notes), written_out(mask)
    if ranks or ulysses:
        asked = is_causal, sliding_window, position_ids
        visible, shared, notes, position_ids = whole.of(module, mask, *asked, ranks, shape, q.device)
    elif isinstance(mask, LazyMask):
        visible, shared = mask.visible, {} if compiling else sharing.of(mask.token, module)
    elif mask is not None:
        visible, bias, shared = _given(mask, shape, module)
    else:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", False) and models.means_is_causal(type(module))
        visible = _implied(shape, bool(is_causal))
        notes = Notes(shape[2], True, None if visible.high is None else shape[2], unsplit=True)
    others["position_ids"] = position_ids
    if sliding_window is not None and visible.low is None and visible.dense is None:
        others["sliding_window"] = sliding_window if _cuts_keys(sliding_window, shape[3]) else None
    keywords.check(type(module), others)

    growing, foreign = notes is not None and notes.growing, notes is None or notes.altered
    if notes is not None and notes.queries < shape[2]:  # a row that serves them all
        notes = Notes(shape[2], *notes[1:])
    offsets = cu_seq_lens_q, cu_seq_lens_k
    visible, shared = packing.split(module, visible, shared, notes, position_ids, offsets, shape, q)
    indices = indices if indices is not None and keywords.is_meant(type(module), "indices") else None
    if (ranks or ulysses) and (indices is not None or position_bias is not None):
        raise refusal("a position bias or the indices of keys cover only this rank's tokens")
    if indices is not None:
        visible, shared = sparse.selected(visible, indices, shape), {}

    if position_bias is not None:
        position_bias = _broadcast("position_bias", position_bias, shape)
        bias = position_bias if bias is None else bias + position_bias
    sink = sinks if sinks is not None and s_aux is None and keywords.is_meant(type(module), "sinks") else s_aux
    if sink is not None:
        sink = whole.own_sinks(sink, shape[1]) if ulysses else sink
        rows = 1 if ranks else shape[2]
        sink = _broadcast("sinks", sink[:, None, None] if sink.ndim == 1 else sink, (*shape[:2], rows, 1))
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    if isinstance(scale, Tensor):
        q, scale = (q * scale).to(q.dtype), 1.0
    additive = bias is not None or (foreign and visible.addend is not None)
    numbers = Numbers(float(scale), float(softcap or 0), float(dropout), growing, additive, Registered.quantises)
    layer = Layer(q, k, v, visible, bias, sink, numbers)

    weighted = _wants_weights(output_attentions, module)
    if ranks:
        if weighted or dropout == 1:
            raise refusal("no rank has the weights for output_attentions, or for a dropout of 1")
        return exchange.attend(layer, shared, ranks), None
    if compilers.sdpa_is_hooked() or is_dtensor(q):
        # A window that cuts nothing from this rank's keys may still cut the others'.
        return _across_ranks(layer, weighted or sliding_window is not None or cu_seq_lens_q is not None), None
    if weighted:
        return plain.written_out(layer)
    if dropout == 1:
        return plain.written_out(layer)[0], None
    if compilers.wants_pytorch(numbers.quantises):
        return plain.attend(layer), None
    if indices is not None and sparse.pays_to_gather(layer, indices):
        return calls.attend(sparse.gathered(layer, indices), {}).view(shape[0], shape[2], shape[1], -1), None
    as_given = like and q is query and k is key and v is value and mask is attention_mask and indices is None
    return calls.attend(layer, shared, repeats.noter(like, mask) if as_given else None), None
