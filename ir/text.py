"""Records as text, for an operator's argument. Equal records give equal text in every process."""

import hashlib
import json
import os
from dataclasses import fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from attnfuse.ir.attention import Attention, Descales, Mask, Second
from attnfuse.ir.expr import Expr, make
from attnfuse.ir.layout import Cache, Varlen
from attnfuse.ir.plan import BlockSizes, Pins

Record = TypeVar("Record", bound=type)
_RECORDS: dict[str, type] = {
    x.__name__: x for x in (Mask, Attention, Varlen, Cache, Second, Descales, Pins, BlockSizes)
}


def record(kind: Record) -> Record:
    """Lets a dataclass be written and read."""
    _RECORDS[kind.__name__] = kind
    return kind


@cache
def source_hash() -> str:
    """Returns a hash of this package's source.

    It heads every text, so that no cache serves what another version traced.
    """
    folders = os.walk(Path(__file__).parent.parent, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def dumps(whole: Any) -> str:
    numbers: dict[Expr, int] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, Expr):
            for node in item.walk():
                numbers.setdefault(node, len(numbers))
            return {"Expr": numbers[item]}
        if type(item).__name__ in _RECORDS:
            return {type(item).__name__: [encode(getattr(item, field.name)) for field in fields(item)]}
        return list(map(encode, item)) if isinstance(item, tuple) else item

    body = encode(whole)
    nodes = [[n.op, str(n.dtype).removeprefix("torch."), n.value, *map(numbers.get, n.args)] for n in numbers]
    return json.dumps([source_hash(), nodes, body], separators=(",", ":"))


@lru_cache(maxsize=1024)
def loads(text: str) -> Any:
    _, table, body = json.loads(text)
    nodes: list[Expr] = []
    for op, dtype, value, *args in table:
        if not isinstance(value, int | float | None):  # values are written into kernel source
            raise ValueError(f"an attention description holds numbers only, not {value!r}")
        nodes.append(make(op, tuple(nodes[arg] for arg in args), getattr(torch, dtype), value))

    def decode(item: Any) -> Any:
        if isinstance(item, dict):
            ((name, inner),) = item.items()
            return nodes[inner] if name == "Expr" else _RECORDS[name](*map(decode, inner))
        return tuple(map(decode, item)) if isinstance(item, list) else item

    return decode(body)
