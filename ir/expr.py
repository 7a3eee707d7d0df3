"""Pointwise expressions of the score, the indices and captured values.

Leaves, with what `value` holds:

    score   the product of a query and a key
    const   a number
    index   a batch axis by position, `QUERY` or `KEY`
    size    a whole number known at run time, by position
    value   the same, or a positive float by its `bits`. One kernel serves all, where Triton would tell some sizes apart
    channel a channel of k or v, in one of the `Descales`
    count   how many queries or keys the sequence has: `QUERY` or `KEY`
    load    a captured tensor, by position; `args` index its dimensions

A floating-point operation reads its operands at fp32 or better and rounds its result to `dtype`, as PyTorch does.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

QUERY, KEY = -2, -1


@dataclass(frozen=True, eq=False)
class Expr:
    """One node. Nodes are interned by `make`, so equal trees are the same object."""

    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    value: Any = None

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        """Every node below this one once, operands first."""
        found: dict[Expr, None] = {}
        path = [(self, iter(self.args))]
        while path:
            if (arg := next(path[-1][1], None)) is None:
                found[path.pop()[0]] = None
            elif arg not in found:
                path.append((arg, iter(arg.args)))
        return tuple(found)[:-1]

    def walk(self) -> Iterator[Expr]:
        yield from self.nodes
        yield self

    def find(self, op: str) -> list[Expr]:
        return [node for node in self.walk() if node.op == op]

    def has(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.walk())

    @cached_property
    def axes(self) -> frozenset[Any]:
        """The indices that this expression depends on, the score's aside."""
        return frozenset(node.value for node in self.find("index"))

    @cached_property
    def is_uniform(self) -> bool:
        """Whether it is one number for the whole call."""
        return not self.has("score", "product", "index", "count", "channel")

    @property
    def is_const(self) -> bool:
        return self.op == "const"

    def __repr__(self) -> str:
        if self.op in ("const", "size", "index"):
            return {"const": "{}", "size": "<{}>", "index": "@{}"}[self.op].format(self.value)
        name = self.op if self.value is None else f"{self.op}:{self.value}"
        return f"{name}({', '.join(map(repr, self.args))})"


_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def make(op: str, args: tuple[Expr, ...], dtype: torch.dtype, value: Hashable = None) -> Expr:
    key = op, args, dtype, repr(value) if isinstance(value, float) else value  # NaN differs from itself
    found = _interned.get(key)
    return found if found is not None else _interned.setdefault(key, Expr(op, args, dtype, value))


def rounded(number: float, dtype: torch.dtype) -> float:
    """Returns `number` as `dtype` would hold it."""
    if dtype == torch.bool:
        return bool(number)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return (int(number) - limits.min) % 2**limits.bits + limits.min
    if dtype == torch.float64 or not math.isfinite(number):
        return float(number) + 0.0
    try:
        if dtype == torch.float16:
            return struct.unpack("<e", struct.pack("<e", number))[0] + 0.0
        (bits,) = struct.unpack("<I", struct.pack("<f", number))
    except OverflowError:
        return math.copysign(math.inf, number)
    if dtype == torch.bfloat16:
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return struct.unpack("<f", struct.pack("<I", bits))[0] + 0.0


def const(number: float, dtype: torch.dtype = torch.int64) -> Expr:
    return make("const", (), dtype, rounded(number, dtype))


def index(axis: Hashable) -> Expr:
    return make("index", (), torch.int64, axis)


def count(axis: int) -> Expr:
    return make("count", (), torch.int64, axis)


def number(leaf: Expr, sizes: Sequence[Any]) -> Any:
    """The number that a `const`, a `size` or a `value` stands for."""
    if leaf.is_const:
        return leaf.value
    size = sizes[leaf.value]
    return struct.unpack("<d", struct.pack("<q", size))[0] if leaf.dtype.is_floating_point else size


def bits(value: float) -> int:
    """Returns a float's bits as an int, so that it can travel among a call's sizes."""
    return struct.unpack("<q", struct.pack("<d", value))[0]


def transform(expr: Expr, visit: Callable[[Expr, tuple[Expr, ...]], Expr]) -> Expr:
    """Rebuilds a tree from the leaves up; `visit` gets each node and its rebuilt operands."""
    done: dict[Expr, Expr] = {}
    for node in expr.walk():
        done[node] = visit(node, tuple(done[arg] for arg in node.args))
    return done[expr]


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)
CHANNEL = make("channel", (), torch.int64)
