"""Our own operators, whose work is given by the label inside each call (`runtime/label.py`)."""

import math
from dataclasses import dataclass, fields
from typing import Any

from attnfuse.cost_model.problem import Problem
from attnfuse.tools.traces.arguments import Arguments, Unreadable
from attnfuse.tools.traces.shapes import Shape

_FIRST = 2  # the position of the problem's first field
_FEWEST = 21  # fields in a label. Those that it lacks have their defaults


@dataclass(frozen=True, kw_only=True)
class Labelled(Shape):
    """The shape of one of our own calls. Its work comes from `described`, and the other fields only name the row."""

    described: Problem

    @property
    def variant(self) -> str:
        problem = self.described
        words = {
            "varlen": problem.varlen,
            "cached": problem.cached,
            "masked": problem.summary,
            "latent": problem.latent,
            "fp8 keys": problem.fp8_kv and not problem.fp8_q,
        }
        extras = [word for word, applies in words.items() if applies]
        return ", ".join(extras if extras and super().variant == "full" else [super().variant, *extras])

    @property
    def assumptions(self) -> list[str]:
        notes = {
            "attnfuse's varlen and cached calls: lengths are data, and are taken to be what the cost model assumes.": (
                self.described.uneven
            ),
            "masked: keys that data hides are counted, though the kernels skip them.": self.described.summary,
        }
        return [note for note, applies in notes.items() if applies]

    def parts(self) -> list[Problem]:
        return self.described.parts()

    def problem(self) -> Problem:
        return self.described


def _problem(args: Arguments) -> Problem:
    if not _FEWEST <= len(args) - _FIRST <= len(fields(Problem)):
        raise Unreadable("it was recorded with another version of attnfuse")
    readers: dict[Any, Any] = {int: args.whole, bool: args.flag, float: args.number}
    given = zip(range(_FIRST, len(args)), fields(Problem), strict=False)
    values: list[Any] = [readers[field.type](at) or 0 for at, field in given]
    problem = Problem(*values)
    sizes = problem.items, problem.group, problem.queries, problem.keys, problem.value_channels, problem.sharing
    signed = any(value < 0 for name, value in vars(problem).items() if name not in ("low", "high"))
    if signed or 0 in sizes or problem.second >= problem.channels or problem.singles > 1:
        raise Unreadable("its label is damaged")
    return problem


def read(args: Arguments) -> Shape:
    problem, q = _problem(args), args.dims(0)
    rows, shift = problem.items * problem.group, problem.keys - problem.queries
    heads = math.prod(q[len(q) > 3 : -2])
    if not heads or rows % heads or heads % problem.group:
        heads = rows
    shift *= problem.high >= shift  # or else the band starts at the top left
    return Labelled(
        *(rows // heads, heads, heads // problem.group, problem.queries, problem.keys),
        *(problem.channels, problem.value_channels),
        dtype=args.dtype(0),
        backward=args.flag(1),
        left=shift - problem.low if problem.low > 1 - problem.queries else -1,
        right=problem.high - shift if problem.high < problem.keys - 1 else -1,
        bias=problem.program_tiles > 0 and not problem.summary,
        dropout=problem.dropout,
        described=problem,
    )


def unlabelled(_: Arguments) -> Shape:
    """Reads one of our calls as unreadable, which is all that is known of it until its label is found."""
    raise Unreadable("it has no queries or no keys")
