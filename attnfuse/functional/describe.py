"""The conventions of the functions, written once: a call's arguments as an `Attention`."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.cost_model.setting import Setting
from attnfuse.ir.attention import Attention, Mask, Second
from attnfuse.ir.build import apply, cast
from attnfuse.ir.expr import KEY, QUERY, Expr, const, count, index, make
from attnfuse.ir.layout import Cache, Ragged
from attnfuse.rewriter.spec import Spec

_INT = torch.int64


class Options(NamedTuple):
    scale: float | None = None
    left: int = -1  # the window, with -1 for no bound. Causal is a `right` of 0
    right: int = -1
    softcap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False
    splits: int = 0
    cached: bool = False  # k and v are [pages or rows, slots, heads, channels]
    top_left: bool = False  # the diagonal starts at the first key, and need not end at the last
    mla: bool = False  # if also cached, v is k


class Captured(NamedTuple):
    """Those that are given are the description's captured tensors, in this order."""

    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    lengths: Tensor | None = None
    rows: Tensor | None = None
    leftpad: Tensor | None = None
    table: Tensor | None = None
    slopes: Tensor | None = None  # [kv heads, group], perhaps after a batch dimension
    scale: Tensor | None = None  # in the place of the options'
    q_rope: Tensor | None = None  # the operands of a second product, in the layouts of q and k
    k_rope: Tensor | None = None
    seed: Tensor | None = None


def _size(position: int) -> Expr:
    return make("size", (), _INT, position)


def _add(a: Expr, b: Expr) -> Expr:
    return apply("add", _INT, a, b)


def _sub(a: Expr, b: Expr) -> Expr:
    return apply("sub", _INT, a, b)


def _mask(options: Options, shift: Expr) -> Mask:
    below = _sub(shift, const(options.left)) if options.left >= 0 else None
    above = _add(shift, const(options.right)) if options.right >= 0 else None
    return Mask(*(step and _add(index(QUERY), step) for step in (below, above)))


def _logits(options: Options, scale: Expr, dtype: torch.dtype, slope: Expr | None, shift: Expr) -> Expr:
    wide = torch.promote_types(dtype, torch.float32)
    logits = apply("mul", wide, make("score", (), wide), scale)
    if options.softcap:  # a tanh of 16 bits may be the GPU's fast one
        logits = apply("mul", wide, apply("tanh", dtype, logits), const(options.softcap, wide))
    if slope is not None:
        distance = cast(apply("abs", _INT, _sub(_add(index(QUERY), shift), index(KEY))), wide)
        logits = apply("sub", wide, logits, apply("mul", wide, cast(slope, wide), distance))
    return logits


def _cache(at: dict[str, int], page_size: int, first_size: int) -> Cache:
    def load(name: str, *indices: Expr) -> Expr:
        return make("load", indices or (index(0),), torch.int32, at[name])

    page, slot, stop = load("rows") if "rows" in at else index(0), index(KEY), None
    if "table" in at:
        page = load("table", index(0), apply("floordiv", _INT, index(KEY), const(page_size)))
        slot = apply("mod", _INT, index(KEY), const(page_size))
    if "lengths" in at:
        stop = _add(cast(load("lengths"), _INT), _size(first_size + 1))
    elif "key_offsets" in at:
        stop = _sub(cast(load("key_offsets", _add(index(0), const(1))), _INT), cast(load("key_offsets"), _INT))
    first = cast(load("leftpad"), _INT) if "leftpad" in at else None
    source = "block_table" if "table" in at else "cache_batch_idx" if "rows" in at else ""
    return Cache(_size(first_size), page, slot, first, stop, source)


@lru_cache(maxsize=1024)
def spec(
    options: Options, ranks: tuple[int | None, ...], dtype: torch.dtype, channels: int, rope: int, page_size: int
) -> str:
    """For operands [batch, kv heads, group, ...]. `ranks` are those of the `Captured`, or None for one not given.

    `channels` and `rope` are the head sizes of the two products. The sizes are: if ragged, the sequences and the
    longest query and key; then, if cached, the capacity, and with `lengths` the count of keys just appended.
    """
    given = {name: rank for name, rank in zip(Captured._fields, ranks, strict=True) if rank is not None}
    at = {name: position for position, name in enumerate(given)}
    shift = const(0) if options.top_left else _sub(count(KEY), count(QUERY))
    slope = ragged = None
    if "slopes" in at:
        slope = make("load", tuple(map(index, range(3 - given["slopes"], 3))), torch.float32, at["slopes"])
    if "query_offsets" in at:
        key_offsets = None if options.cached else at["key_offsets"]
        ragged = Ragged(at["query_offsets"], key_offsets, _size(0), _size(1), _size(2))
    cache = _cache(at, page_size, 3 if ragged else 0) if options.cached else None
    scale = (channels + rope) ** -0.5 if options.scale is None else options.scale
    wide, cap = torch.promote_types(dtype, torch.float32), options.softcap or 1
    factor = const(scale / cap, wide)
    if "scale" in at:
        factor = apply("mul", wide, make("load", (), wide, at["scale"]), const(1 / cap, wide))
    logits, mask = _logits(options, factor, dtype, slope, shift), _mask(options, shift)
    second = Second(at["q_rope"], at["k_rope"], const(rope), () if options.cached else (1,)) if rope else None
    layout = ragged, cache, second, options.mla and options.cached
    attention = Attention(logits, mask, logits, logits, "zero", True, None, (0, 3, 1, 2), options.dropout, *layout)
    # Decoding is mostly run in CUDA graphs, and the plan must not change between warm-up and capture.
    setting = Setting(
        cuda_graphs=options.cached,
        deterministic=options.deterministic,
        two_passes=options.deterministic,
        splits=options.splits,
    )
    return Spec(attention, (2,), setting).dumps()
