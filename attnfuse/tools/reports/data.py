"""A report for programs: JSON and CSV."""

import csv
import io
import json
import math

from attnfuse.tools.reports.table import Row, Table, Value, printable

FORMAT, VERSION = "attnfuse-report", 1


def _keys(table: Table) -> list[str]:
    return list(dict.fromkeys([*(column.key for column in table.columns), *(key for row in table.rows for key in row)]))


def _finite(value: Value) -> Value:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _rows(table: Table) -> list[Row]:
    keys = _keys(table)
    return [{key: _finite(row.get(key)) for key in keys} for row in table.rows]


def as_json(table: Table) -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "kind": table.kind,
        "title": table.title,
        "columns": [column._asdict() for column in table.columns],
        "rows": _rows(table),
        "notes": table.notes,
        "roofline": table.roofline and table.roofline._asdict(),
    }
    return json.dumps(document, indent=2) + "\n"


def _cell(value: Value) -> Value:
    """Returns a value as a CSV cell. Text that a spreadsheet would take for a formula gets an apostrophe."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(table: Table) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, line) for line in (_keys(table), *(row.values() for row in _rows(table))))
    return out.getvalue()
