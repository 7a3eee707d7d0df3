"""A layer's attention as a `Call`."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from attnfuse import door
from attnfuse.hf.layer import Layer, Numbers
from attnfuse.ir import describe
from attnfuse.ir.build import apply
from attnfuse.ir.call import Call
from attnfuse.ir.describe import GROUP, Broadcast, Leaves, broadcast_of
from attnfuse.ir.expr import const
from attnfuse.ir.plan import Pins
from attnfuse.runtime.dispatch import repeater, uses_kernels
from attnfuse.runtime.modes import Shared, constant, once


@lru_cache(maxsize=256)
def _call(
    dtype: torch.dtype, given: tuple, band: tuple, held: tuple[Broadcast, ...], kernels: bool, replayed: bool
) -> Call:
    """A side of the `band` is None, or whether it is among the sizes; else it is 0. The tensors are a `Layer`'s."""
    numbers, leaves, wide = Numbers(*given), Leaves(), torch.promote_types(dtype, torch.float32)
    first, last, present, dense, bias, sink = map(leaves.broadcast, held)
    low, high = (None if side is None else leaves.size() if side else const(0) for side in band)
    cap = const(numbers.softcap, wide) if numbers.softcap else None
    logits = describe.scaled(dtype, const(numbers.scale / (numbers.softcap or 1), wide), cap)
    logits = logits if bias is None else apply("add", wide, logits, bias)
    dropout = const(numbers.dropout, torch.float64) if numbers.dropout else None
    attention = describe.attention(logits, describe.band(low, high, first, last), dropout, sink)
    attention = describe.keeping(attention, *(x for x in (present, dense) if x and x.dtype == torch.bool))
    allowed = attention.mask
    if dense and dense.dtype.is_floating_point:
        attention = describe.adding(attention, dense, torch.finfo(dtype if numbers.additive else dense.dtype).min)
    if numbers.additive:  # beside a bias, "sdpa" too hides a key by adding finfo.min
        finite = None if bias is None else dtype if dtype == torch.bfloat16 else wide
        attention = describe.hiding_as_added(attention, allowed, finite)
    pins = Pins(
        "auto" if kernels else "sdpa",
        cuda_graphs=replayed,
        quantises=numbers.quantises,
        lengths="growing" if numbers.growing else "varying",
    )
    return Call(attention, GROUP, pins, "heads", by_heads=tuple((at, 1) for at in range(leaves.tensors)), seeded=False)


@constant
def _text(*args: Any) -> str:
    return _call(*args).text


def _band(layer: Layer) -> tuple[tuple, list[int]]:
    """Its sides for `_call`, and the sizes."""
    sides = tuple([None if x is None else not statically_known_true(x == 0) for x in layer.visible[:2]])
    return sides, [x for x, listed in zip(layer.visible[:2], sides, strict=True) if listed]  # type: ignore[misc]


def attend(layer: Layer, shared: Shared, note: Callable[[Any], None] | None = None) -> Tensor:
    """The result as [batch, queries, heads, channels]. `shared` belongs to the layer's mask.

    `note` gets what repeats the call for another q, k and v.
    """
    q, k, v, visible, bias, sink, numbers = layer
    captured = *visible.tensors, bias, sink
    tensors = [q, k, v, *[x for x in captured if x is not None]]
    if torch.compiler.is_compiling():
        # transformers replays its compiled steps over a static cache in CUDA graphs.
        replayed, (band, sizes) = statically_known_true(q.shape[2] == 1) and not numbers.growing, _band(layer)
        given, held = tuple([guard_scalar(x) for x in numbers]), tuple([broadcast_of(x) for x in captured])
        return door.in_graph(_text(q.dtype, given, band, held, uses_kernels(q), replayed), tensors, sizes)[0]

    def prepare() -> Any:
        band, sizes = _band(layer)
        return door.prepare(
            _call(q.dtype, numbers, band, tuple(map(broadcast_of, captured)), uses_kernels(q), False), tensors, sizes
        )

    added = [None if x is None else (x.shape, x.dtype, x.requires_grad) for x in (bias, sink)]
    route = once(shared, (q.shape, v.shape, q.dtype, numbers, layer.trains, *added), prepare)
    if note is None or bias is not None or sink is not None or numbers.dropout:
        return route(tensors)[0]
    note(repeat := repeater(route, tensors))
    return repeat(q, k, v)
