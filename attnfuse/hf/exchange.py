"""Runs a layer whose q, k and v hold this rank's tokens, and whose mask is that of the whole sequence."""

import math

import torch
from torch import Tensor

from attnfuse.hf import calls
from attnfuse.hf.layer import Layer
from attnfuse.hf.ranks import Ranks
from attnfuse.hf.visible import Visible
from attnfuse.runtime.modes import Shared, once


def attend(layer: Layer, shared: Shared, ranks: Ranks) -> Tensor:
    """As `calls.attend`. An exchange of heads comes first, as it keeps less for the backward than a gather does."""
    return (_by_queries if layer.q.shape[1] % ranks.size else _by_heads)(layer, shared, ranks)


def _by_heads(layer: Layer, shared: Shared, ranks: Ranks) -> Tensor:
    """Each rank takes some heads of the whole sequence. Those of k and v are repeated until the ranks divide them."""
    q, k, v, visible, _, sink, numbers = layer

    def whole(x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        if (copies := ranks.size // math.gcd(int(x.shape[2]), ranks.size)) > 1:
            x = x.repeat_interleave(copies, 2)
        return ranks.joined(ranks.swapped(x.unflatten(2, (ranks.size, -1)).movedim(2, 0))).transpose(1, 2)

    if sink is not None and sink.shape[1] != 1:
        sink = sink.chunk(ranks.size, 1)[ranks.rank]
    out = calls.attend(Layer(whole(q), whole(k), whole(v), visible, None, sink, numbers), shared)
    return ranks.swapped(ranks.dealt(out)).movedim(0, 2).flatten(2, 3)


def _by_queries(layer: Layer, shared: Shared, ranks: Ranks) -> Tensor:
    """Each rank keeps its queries, and gathers k and v."""
    q, k, v, visible, _, sink, numbers = layer
    k, v = (ranks.gathered(x.transpose(1, 2)).transpose(1, 2) for x in (k, v))
    if torch.compiler.is_compiling():
        own = _own_rows(visible, k.shape[2], ranks, q.device)
    else:
        own, shared = once(shared, ranks, lambda: (_own_rows(visible, k.shape[2], ranks, q.device), {}))
    return calls.attend(Layer(q, k, v, own, None, sink, numbers), shared)


def _own_rows(visible: Visible, keys: int, ranks: Ranks, device: torch.device) -> Visible:
    """The band becomes a first and a last key for each query, by its true position."""
    at = ranks.dealt(torch.arange(keys, device=device)[None])[ranks.rank]
    first = torch.zeros_like(at) if visible.low is None else at + visible.low
    last = torch.full_like(at, keys - 1) if visible.high is None else at + visible.high
    own = Visible(present=visible.present).within(first.clamp(min=0), last.clamp(max=keys - 1))
    if visible.first is None or visible.last is None:
        return own
    return own.within(visible.first[:, 0, at[0], 0], visible.last[:, 0, at[0], 0])
