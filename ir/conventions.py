"""The conventions of flash-attn's functions, written once: their arguments as a `Call`."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.ir import describe, fp8
from attnfuse.ir.attention import Attention, Second
from attnfuse.ir.build import apply, cast
from attnfuse.ir.call import Call
from attnfuse.ir.describe import BOTTOM_RIGHT, GROUP, Leaves, minus, plus
from attnfuse.ir.expr import CHANNEL, KEY, Expr, const, index, make
from attnfuse.ir.layout import Cache, Varlen
from attnfuse.ir.plan import Pins

LATER = math.inf  # stands for a positive number that comes at run time
OUT, LSE, WEIGHTS = 1, 2, 3  # how many results are wanted


class Conventions(NamedTuple):
    scale: float | None = None
    left: int = -1  # the window, with -1 for no bound. Causal is a `right` of 0
    right: int = -1
    softcap: float = 0.0
    dropout: float = 0.0
    deterministic: bool = False
    splits: int = 0
    cached: bool = False  # k and v are [pages or rows, slots, heads, channels]
    top_left: bool = False  # the diagonal starts at the first key, and need not end at the last
    mla: bool = False  # if also cached, v is k. Else all heads share any second key
    chunk: int = 0  # as `describe.window` has it
    ranks: int = 1  # among which the keys of a causal call are dealt out, as `describe.dealt` has it
    rank: int = 0
    by_heads: bool = False  # the result and the gradients lie head by head in memory
    fp8: bool = False  # k and v have 8 bits
    quantises: bool = False  # as `Pins` has it
    picked: bool = False  # as `Cache` has it. The largest logits follow the log-sum-exp


class Captured(NamedTuple):
    """The optional tensors of a function.

    Those that are given become the description's captured tensors, in this order.
    """

    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    lengths: Tensor | None = None
    rows: Tensor | None = None
    leftpad: Tensor | None = None
    table: Tensor | None = None
    slopes: Tensor | None = None  # [heads], perhaps after a batch dimension
    sinks: Tensor | None = None  # [heads]
    totals: Tensor | None = None  # each sequence's keys on all ranks
    q_descale: Tensor | None = None  # these three are [batch, kv heads]
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    latent_descale: Tensor | None = None  # laid out as the cache is, with a number for each group of channels
    scale: Tensor | None = None  # in the place of the conventions'
    softcap: Tensor | None = None  # these two are a graph's, for numbers that vary
    dropout: Tensor | None = None
    q_rope: Tensor | None = None  # the operands of a second product, in the layouts of q and k
    k_rope: Tensor | None = None
    seed: Tensor | None = None


Held = tuple[torch.dtype, int] | None  # a captured tensor's type and rank


def _cache(held: dict[str, Any], page_size: int, leaves: Leaves) -> Cache:
    def load(name: str, at: Expr = index(0)) -> Expr:  # noqa: B008
        return make("load", (at,), held[name][0], list(held).index(name))

    cache = Cache(leaves.size(), index(0), index(KEY))
    if "rows" in held:
        cache = replace(cache, page=load("rows"), source="cache_batch_idx")
    if "table" in held:
        cache = describe.paged(cache.capacity, list(held).index("table"), held["table"][0], page_size)
    if "lengths" in held:
        cache = replace(cache, stop=plus(load("lengths"), leaves.size()))
    elif "key_offsets" in held:
        cache = replace(cache, stop=minus(load("key_offsets", plus(index(0), const(1))), load("key_offsets")))
    return replace(cache, first=cast(load("leftpad"), torch.int64)) if "leftpad" in held else cache


def _descaled(attention: Attention, at: dict[str, int], pages: Expr | None) -> Attention:
    """Adds the descales of FP8 operands to a description. `at` has the positions of the captured tensors."""
    if pages and (cache := attention.cache):
        page = apply("minimum", torch.int64, cast(cache.page, torch.int64), minus(pages, const(1)))
        group = apply("floordiv", torch.int64, CHANNEL, const(fp8.LATENT_GROUP))
        place = apply("maximum", torch.int64, page, const(0)), cache.slot, index(1), group
        return fp8.descaled(attention, *[make("load", place, torch.float32, at["latent_descale"])] * 2)
    q, k, v = (
        make("load", (index(0), index(1)), torch.float32, at[name]) if name in at else None
        for name in ("q_descale", "k_descale", "v_descale")
    )
    return fp8.descaled(attention, apply("mul", torch.float32, q, k) if q and k else q or k, v)


@lru_cache(maxsize=1024)
def call(
    conventions: tuple,
    captured: tuple[Held, ...],
    dtype: torch.dtype,
    widths: tuple,
    packed: Any,
    results: int,
    kernels: bool,
) -> Call:
    """Describes a function's arguments as a `Call`.

    `widths` are the size of a second product and of a page. A side of the window is -1, 0 or 1. The scale, which is
    divided by any cap, the cap and the dropout are each a constant or `LATER`.

    The sizes are: if varlen, the sequences and the longest query and key; if cached, the capacity, and with `lengths`
    the count of keys just appended; with a `latent_descale`, the pages; then the sides of the window that are above 0,
    and the uncaptured floats.
    """
    given, (rope, page_size), leaves = Conventions(*conventions), widths, Leaves()
    held = {name: each for name, each in zip(Captured._fields, captured, strict=True) if each}
    at, wide = {name: position for position, name in enumerate(held)}, torch.promote_types(dtype, torch.float32)
    varlen = None
    if "query_offsets" in at:
        key_offsets = None if given.cached else at["key_offsets"]
        varlen = Varlen(at["query_offsets"], key_offsets, leaves.size(), leaves.size(), leaves.size())
    cache = _cache(held, page_size, leaves) if given.cached else None
    cache = cache and replace(cache, picked=given.picked)
    pages = leaves.size() if "latent_descale" in at else None
    diagonal = const(0) if given.top_left else BOTTOM_RIGHT
    left, right = (None if side < 0 else leaves.size("value") if side else const(0) for side in given[1:3])

    def number(name: str) -> Expr:
        value, load = getattr(given, name), name in at and make("load", (), wide, at[name])
        if value != LATER:
            return load or const(value, wide)
        if not load:
            return leaves.size("value", wide)
        return load if name == "dropout" else apply("scale", wide, load)

    scale, cap, dropout = number("scale"), *(number(x) if getattr(given, x) else None for x in ("softcap", "dropout"))
    logits = describe.scaled(dtype, scale, cap)
    if "slopes" in at:
        slope = make("load", tuple(map(index, range(2 - held["slopes"][1], 3))), torch.float32, at["slopes"])
        logits = apply("sub", wide, logits, describe.alibi(slope, diagonal, wide))
    shared = (1,) if given.mla and not given.cached else ()
    second = Second(at["q_rope"], at["k_rope"], const(rope), shared) if rope else None
    mask = describe.window(left, right, diagonal, given.chunk)
    if "totals" in at:
        mask = describe.dealt(make("load", (index(0),), held["totals"][0], at["totals"]), given.ranks, given.rank)
    sink = make("load", (index(1), index(2)), held["sinks"][0], at["sinks"]) if "sinks" in at else None
    attention = describe.attention(logits, mask, dropout, sink)
    attention = replace(attention, varlen=varlen, cache=cache, second=second, latent=given.mla and given.cached)
    attention = replace(attention, order=describe.BY_HEADS) if given.by_heads else attention
    attention = _descaled(attention, at, pages) if given.fp8 else attention
    pins = Pins(
        "sdpa" if not kernels else "mla" if given.mla else "cheapest",
        splits=given.splits,
        deterministic=given.deterministic,
        cuda_graphs=given.cached,  # as decoding mostly is, and the plan must not change between warm-up and capture
        quantises=given.quantises,
        lengths="varying",
    )
    by_heads = tuple((at[name], -1) for name in ("slopes", "sinks") if name in at)
    return Call(attention, GROUP, pins, "tokens", packed, by_heads, results > OUT, given.picked, results > LSE)
