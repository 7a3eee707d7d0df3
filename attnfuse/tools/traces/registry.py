"""Performance models: where an operator's arguments are. The formulas are the cost model's."""

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attnfuse.tools.traces.arguments import Arguments, Unreadable
from attnfuse.tools.traces.shapes import Shape

Reader = Callable[[Arguments], Shape]
registered: dict[str, Reader] = {}


@dataclass(frozen=True)
class Model:
    """The fields are the arguments of `register_perf_model`."""

    q: int
    k: int
    v: int
    layout: str
    kv_layout: str | None = None
    backward: bool = False
    causal: int | bool = False
    diagonal: str = "bottom_right"
    window_left: int | None = None
    window_right: int | None = None
    bias: int | None = None
    dropout: int | None = None
    softcap: int | None = None
    cu_seqlens_q: int | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    block_table: int | None = None

    def __post_init__(self) -> None:
        places: dict[int, str] = {}
        for name, value in vars(self).items():
            absent = (value is None and name not in ("q", "k", "v")) or (name == "causal" and type(value) is bool)
            if absent or name in ("layout", "kv_layout", "backward", "diagonal"):
                continue
            if type(value) is not int:
                raise TypeError(f"attnfuse: {name} must be the position of an argument, not {value!r}")
            if value < 0:
                raise ValueError(f"attnfuse: {name} must be a position from 0 up, not {value}")
            first = places.setdefault(value, name)
            if first != name and (first, name) not in (("k", "v"), ("max_seqlen_q", "max_seqlen_k")):
                raise ValueError(f"attnfuse: {first} and {name} cannot both be argument {value}")
        for name, layout in (("layout", self.layout), ("kv_layout", self.kv_layout or self.layout)):
            if not isinstance(layout, str) or sorted(layout) != sorted("BHND"):
                raise ValueError(f"attnfuse: {name} must be the letters B, H, N and D in some order, not {layout!r}")
        if type(self.backward) is not bool:
            raise TypeError(f"attnfuse: backward must be True or False, not {self.backward!r}")
        if self.diagonal not in ("bottom_right", "top_left"):
            raise ValueError(f"attnfuse: diagonal must be 'bottom_right' or 'top_left', not {self.diagonal!r}")

    def __call__(self, args: Arguments) -> Shape:
        q = _axes(args, "q", self.q, self.layout)
        k, v = (_axes(args, name, at, self.kv_layout or self.layout) for name, at in (("k", self.k), ("v", self.v)))
        offsets, table = args.dims(self.cu_seqlens_q), args.dims(self.block_table)
        if q["H"] % k["H"] or q["D"] != k["D"] or k["N"] != v["N"] or not (table or k["B"] in (1, q["B"])):
            raise Unreadable(f"q, k and v do not fit each other in the layout {self.layout}")
        sequences, queries, keys, tokens = q["B"], q["N"], k["N"], None
        if table:
            capacity = table[-1] * k["N"]
            keys = min(args.whole(self.max_seqlen_k) or capacity, capacity)
        if offsets:
            sequences, total = offsets[0] - 1, q["B"] * q["N"]
            queries, query_tokens = _varlen(sequences, total, args.whole(self.max_seqlen_q))
            total = sequences * keys if table else k["B"] * k["N"]
            keys, key_tokens = _varlen(sequences, total, keys if table else args.whole(self.max_seqlen_k))
            tokens = query_tokens, key_tokens
        if min(sequences, queries, keys) < 1:
            raise Unreadable("it has no queries or no keys")
        left, right = (_reach(args.whole(at)) for at in (self.window_left, self.window_right))
        causal = self.causal if isinstance(self.causal, bool) else args.flag(self.causal)
        return Shape(
            *(sequences, q["H"], k["H"], queries, keys, q["D"], v["D"]),
            dtype=args.dtype(self.q),
            backward=self.backward,
            tokens=tokens,
            page=k["N"] if table else 0,
            left=left,
            right=0 if causal else right,
            top_left=self.diagonal == "top_left",
            bias=bool(args.dims(self.bias)),
            dropout=args.number(self.dropout) > 0,
            softcap=args.number(self.softcap) > 0,
        )


def _axes(args: Arguments, name: str, at: int, layout: str) -> dict[str, int]:
    dims = args.dims(at)
    if len(dims) not in (3, 4) or 0 in dims:
        raise Unreadable(f"{name}, argument {at}, has the shape {dims}, which is empty or not {layout}")
    return {"B": 1} | dict(zip(layout if len(dims) == 4 else layout.replace("B", ""), dims, strict=True))


def _varlen(sequences: int, tokens: int, longest: int | None) -> tuple[int, int]:
    """Returns the longest length and the sum of all lengths of a varlen call.

    Callers may overstate the first, and pad the tensor beyond the second.
    """
    mean = -(-tokens // max(sequences, 1))
    longest = min(longest or mean, max(tokens - sequences + 1, mean))
    return longest, min(tokens, sequences * longest)


def _reach(side: int | None) -> int:
    return -1 if side is None else max(side, -1)


def register_perf_model(
    name: str,
    *,
    q: int,
    k: int,
    v: int,
    layout: str,
    kv_layout: str | None = None,
    backward: bool = False,
    causal: int | bool = False,
    diagonal: Literal["bottom_right", "top_left"] = "bottom_right",
    window_left: int | None = None,
    window_right: int | None = None,
    bias: int | None = None,
    dropout: int | None = None,
    softcap: int | None = None,
    cu_seqlens_q: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    block_table: int | None = None,
) -> None:
    """Teaches `attnfuse trace` the operator that traces call `name`, in place of any model that it had.

    Each integer is the position of an argument in the operator's schema, from 0. Leave out what the operator lacks.
    [Performance models](performance-models.md) has a worked example.

    Args:
        name: The name of the operator's `cpu_op` events.
        q: The queries.
        k: The keys. Fewer heads than q has mean GQA.
        v: The values, which may be the same argument as `k`.
        layout: The order of q's batch, heads, tokens and head_dim, as in `"BNHD"`. A tensor of three dimensions has
            no B.
        kv_layout: The layout of k and v, if it differs.
        backward: `True` for an operator that computes the gradients of q, k and v.
        causal: A boolean argument, or `True` for an operator that is always causal.
        diagonal: The corner of the scores to which a causal mask or a window is aligned.
        window_left: The number of keys that are seen before the diagonal. A negative value or `None` is no bound.
        window_right: The same after the diagonal.
        bias: A tensor that is added to the scores, or masks them.
        dropout: A number that turns dropout on when it is above 0. It changes only the prediction.
        softcap: A number that turns a soft cap on when it is above 0. It changes only the prediction.
        cu_seqlens_q: The offsets of the queries. A call that passes them is varlen.
        max_seqlen_q: The most queries in a sequence of a varlen call. Without it, the lengths are taken to be equal.
        max_seqlen_k: The same for the keys.
        block_table: A table of `[sequences, pages]`. In a call that passes it, B and N of k and v are pages and slots.
    """
    fields = dict(locals())
    if not isinstance(fields.pop("name"), str) or not name:
        raise TypeError(f"attnfuse: name must be the operator's name in a trace, such as 'my::attention', not {name!r}")
    registered[name] = Model(**fields)


def with_plugins(paths: Sequence[Path]) -> dict[str, Reader]:
    """Returns the registered models and those that these files add when run. The registry is left as it was."""
    before = dict(registered)
    try:
        for path in paths:
            try:
                runpy.run_path(str(path))
            except Exception as error:  # the user's code may raise anything
                cause = " ".join(str(error).removeprefix("attnfuse: ").split())
                raise ValueError(f"{path}: {type(error).__name__}: {cause}") from error
        return dict(registered)
    finally:
        registered.clear()
        registered.update(before)
