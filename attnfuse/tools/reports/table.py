"""What a report holds, whatever it is written as."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

Value = str | int | float | None
Row = dict[str, Value]
_PREFIXES = (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M")


class Column(NamedTuple):
    key: str  # in the rows, in JSON and in CSV
    heading: str  # for people


class Roofline(NamedTuple):
    name: str
    peak_tflops: float
    bandwidth_tbs: float


@dataclass(frozen=True)
class Table:
    """A report's contents. People see only the columns, while JSON and CSV also get any other keys of the rows.

    Rows with `flops` and `bytes` (of one call) and `tflops` are plotted, labelled by the first column and `shape`.
    """

    kind: str
    title: str
    columns: list[Column]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    roofline: Roofline | None = None

    def is_numeric(self, column: Column) -> bool:
        return not any(isinstance(row.get(column.key), str) for row in self.rows)


def printable(text: str) -> str:
    """Returns the text with control characters, and others that do not show as themselves, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown(value: Value) -> str:
    """Formats a value for people to read."""
    if isinstance(value, str):
        return printable(value)
    if value is None or not math.isfinite(value):
        return "-"
    if isinstance(value, int) and abs(value) >= 10**6:
        size, prefix = next(unit for unit in _PREFIXES if abs(value) >= unit[0] * 0.9995)
        return f"{shown(value / size)} {prefix}"
    return f"{value:.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
