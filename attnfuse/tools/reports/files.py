"""Writes a report in the format that its file's name asks for."""

from collections.abc import Callable, Iterable
from pathlib import Path

from attnfuse.tools import files
from attnfuse.tools.reports.data import as_csv, as_json
from attnfuse.tools.reports.page import as_html
from attnfuse.tools.reports.table import Table

_FORMATS = {".json": as_json, ".csv": as_csv, ".html": as_html}


def _format(path: Path) -> Callable[[Table], str]:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"cannot write {path}: its name must end in .json, .csv or .html")
    return _FORMATS[path.suffix.lower()]


def check(path: Path, inputs: Iterable[Path] = (), homes: Iterable[Path] | None = ()) -> None:
    _format(path)
    files.check(path, inputs, homes)


def write(table: Table, path: Path) -> None:
    files.write(_format(path)(table), path)
