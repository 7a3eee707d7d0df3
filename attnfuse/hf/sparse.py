"""`indices`, by which a model lists the keys of each query, as [batch, queries, count]. One out of range is none."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.hf.layer import Layer, Shape
from attnfuse.hf.visible import Visible

_PASSES = 4  # over a picked key: it is read, written and read again, and the gather is not at full speed
_LAUNCHES = 1 << 28  # bytes that a GPU reads while the host queues the gather's dozen kernels


def selected(visible: Visible, indices: Tensor, shape: Shape) -> Visible:
    batch, _, queries, keys = shape
    if indices.ndim != 3 or indices.shape[:2] != (batch, queries):
        raise ValueError(f"attnfuse: indices must be [{batch}, {queries}, count], not {list(indices.shape)}")
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    chosen = places.new_zeros((batch, queries, keys + 1), dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]
    if visible.dense is None:
        return visible.with_dense(chosen)
    dense = visible.dense[..., :keys]
    return visible.with_dense(torch.where(chosen, dense, -math.inf) if dense.is_floating_point() else dense & chosen)


def pays_to_gather(layer: Layer, indices: Tensor) -> bool:
    """The interface gets each head's own keys and not their latent, so only a few queries have less to read."""
    batch, heads, keys, channels = layer.k.shape
    line = batch * heads * (channels + layer.v.shape[3]) * layer.k.element_size()
    spared = (keys - _PASSES * indices.shape[1] * indices.shape[2]) * line
    return layer.bias is None and indices.numel() > 0 and spared > _LAUNCHES * layer.k.is_cuda


def gathered(layer: Layer, indices: Tensor) -> Layer:
    """Each query as an item, with only its own keys. The layer's mask must be `selected` already."""
    q, k, v, visible, _, sink, numbers = layer
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    places = indices.clamp(0, keys - 1).sort().values.long()[:, None]

    def as_items(x: Tensor) -> Tensor:
        return x.expand(batch, -1, queries, *x.shape[3:]).transpose(1, 2).flatten(0, 1)

    def at_places(mask: Tensor) -> Tensor:
        return mask.take_along_dim(places, 3)

    seen, addend = places != F.pad(places, (1, 0), value=-1)[..., :-1], visible.addend
    rest = (visible if addend is None else visible.with_dense(None)).written_out(queries, keys, q.device)
    if rest is not None:
        seen = seen & at_places(rest)
    mask = seen if addend is None else torch.where(seen, at_places(addend), -math.inf)
    items = torch.arange(batch, device=q.device)[:, None, None]
    k, v = (x.transpose(1, 2)[items, places[:, 0]].flatten(0, 1).transpose(1, 2) for x in (k, v))
    q, mask, sink = (x if x is None else as_items(x)[:, :, None] for x in (q, mask, sink))  # type: ignore[assignment]
    return Layer(q, k, v, Visible(dense=mask), None, sink, numbers._replace(growing=False))
