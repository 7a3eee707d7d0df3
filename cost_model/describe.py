"""Reads a `Problem` off a description and its sizes.

Keys that data hides are priced as visible. That overprices only our kernels, which skip them, so it never makes a site
slower than it was. If a share s of the tiles is visible, the choice may be up to 1 / s times as slow as the best.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from attnfuse.cost_model.problem import DROPOUT_COST, GATHER_COST, LOAD_COST, Problem, varlen_lengths
from attnfuse.ir.attention import Attention, Mask, split_scale
from attnfuse.ir.bias import bias_of
from attnfuse.ir.blocks import by_blocks, is_blocked
from attnfuse.ir.call import Call
from attnfuse.ir.expr import KEY, QUERY, Expr, index, number
from attnfuse.ir.operands import scores
from attnfuse.ir.ops import OPS
from attnfuse.ir.plan import leading

_SAMPLED = 32  # scores for each that the summary of a mask of blocks looks at, with the usual tiles
_CACHE_FILL = 0.55  # of all sequences of a cache but the longest. The best count of splits varies with its square root


def elements(axes: frozenset[int], shape: Sequence[int]) -> int:
    """The size of an expression of these axes, written out."""
    return math.prod(shape[axis] for axis in axes)


def _value(expr: Expr, query: int, lengths: Sequence[int], sizes: Sequence[int]) -> int | None:
    if expr.op in ("const", "size", "value"):
        return number(expr, sizes)
    if expr.op in ("count", "index"):
        return lengths[expr.value] if expr.op == "count" else query
    args = [_value(arg, query, lengths, sizes) for arg in expr.args]
    return None if expr.op == "load" or None in args else OPS[expr.op].python(*args)


def _diagonal(
    bound: Expr | None, lengths: Sequence[int], sizes: Sequence[int], pick: Callable[..., int], default: int
) -> int:
    if bound is None or not bound.axes <= {QUERY}:
        return default
    offsets = [
        (value - row) for row in (0, lengths[0] - 1) if (value := _value(bound, row, lengths, sizes)) is not None
    ]
    return pick(offsets) if offsets else default


def _load_cost(load: Expr) -> int:
    return 2 if QUERY not in load.axes else LOAD_COST if index(KEY) in load.args else GATHER_COST


def _cost(node: Expr) -> int:
    """A key is divided by a constant through a product. Of its bits, most are constants in a tile."""
    by = node.args[1].value if node.op in ("floordiv", "mod") and node.args[1].is_const else None
    if isinstance(by, int) and node.args[0] is index(KEY):
        return 0 if by.bit_count() == 1 else 2
    return OPS[node.op].cost if node.op in OPS and node.op != "cast" else 0


@lru_cache(maxsize=256)
def _program(attention: Attention) -> tuple[int, int]:
    wide = [n for n in split_scale(attention.plain)[0].walk() if n.has("score") or KEY in n.axes]
    loads = [node for node in wide if node.op == "load"]
    arithmetic = sum(map(_cost, wide))
    arithmetic += DROPOUT_COST * bool(attention.dropout)
    read = (n for e in (attention.shown, *attention.mask.parts) for n in e.find("load"))
    tiles = {n for n in read if {QUERY, KEY} <= n.axes and not is_blocked(n)}
    return arithmetic + sum(map(_load_cost, loads)), len(tiles)


def _looked_at(mask: Mask, shape: Sequence[int]) -> int:
    """By its summary."""
    if (coarse := by_blocks(mask)) and coarse.keep:
        return -(-elements(coarse.keep.axes, shape) // _SAMPLED)
    return elements(mask.keep.axes, shape) if mask.keep else 0


def describe(
    attention: Attention,
    shape: Sequence[int],
    group: Sequence[int],
    channels: tuple[int, int],
    itemsize: int,
    sizes: Sequence[int],
    addressable: bool = True,
) -> Problem:
    """`shape` is (*batch, queries, keys), and `channels` are those of q and v.

    What a mask hides by data is taken to be visible. That overprices only our own kernels, which skip it.
    """
    *batch, queries, keys = shape
    mask, cache, varlen = attention.mask, attention.cache, attention.varlen
    sequences, fill, singles = 1, 1.0, 0.0
    if varlen:
        sequences = max(number(varlen.sequences, sizes), 1)
        longest = number(varlen.longest_query, sizes), number(varlen.longest_key, sizes)
        queries, keys, fill, singles = varlen_lengths(sequences, (queries, keys), longest, bool(cache))
    if cache and not cache.picked:
        places = frozenset().union(*(expr.axes for expr in cache.parts.values())) - {KEY}
        fill = _CACHE_FILL + (1 - _CACHE_FILL) / max(sequences * elements(places, shape), 1)
    first = channels[0] if attention.second else leading(channels[0])
    total = channels[0] + (number(attention.second.channels, sizes) if attention.second else 0)
    return Problem(
        sequences * math.prod(size for axis, size in enumerate(batch) if axis not in group),
        math.prod(batch[axis] for axis in group),
        queries,
        keys,
        total,
        channels[1],
        max(itemsize, 2) if attention.descales else itemsize,
        max(_diagonal(mask.lower, (queries, keys), sizes, min, -queries), 1 - queries),
        min(_diagonal(mask.upper, (queries, keys), sizes, max, keys), keys - 1),
        *_program(attention),
        summary=_looked_at(mask, shape),
        repair=attention.repair is not None,
        dropout=bool(attention.dropout),
        fill=fill,
        singles=singles,
        varlen=bool(varlen),
        cached=bool(cache),
        second=total - first,
        sharing=math.prod(batch[axis] for axis in attention.second.shared) if attention.second else 1,
        latent=attention.latent and first == channels[1],
        addressable=addressable,
        bias=bias.dtype.itemsize if (bias := bias_of(attention, shape)) else 0,
        picked=attention.is_picked,
        fp8_kv=attention.descales is not None,
        fp8_q=attention.descales is not None and itemsize == 1,
    )


def problem_of(call: Call, q: Any, v: Any, sizes: Sequence[int], addressable: bool = True) -> Problem:
    """For operands that have these shapes and types."""
    shape, channels = scores(call, q, v, sizes), (q.shape[-1], v.shape[-1])
    return describe(call.attention, shape, call.group, channels, q.dtype.itemsize, sizes, addressable)
