"""The file of a calibration. docs/internals.md describes the format."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from attnfuse.cost_model.devices import Calibration, Facts, Timing
from attnfuse.cost_model.problem import Problem

# Version 1 lacks the columns `bias`, `varlen`, `cached`, `fill` and `singles`, and is read as it is.
FORMAT, VERSION = "attnfuse-profile", 2
_LARGEST_FILE, _MOST_TIMINGS = 8 << 20, 2000  # of one family; a fit's time grows with their cube
_SIZE, _COUNT, _FLAG = (int, 1, 1 << 24), (int, 0, 1 << 40), (int, 0, 1)
# The kind and the range of each number.
_FACTS = {
    "capability": (int, 80, 999),
    "multiprocessors": (int, 1, 1 << 16),
    "shared_memory": (int, 48 << 10, 1 << 30),
    "l2": (int, 1, 1 << 40),
    "bandwidth": (float, 1e-3, 1e3),
    "matmul": (float, 0.1, 1e6),
    "host": (float, 0.1, 1e4),
}
_COLUMNS = {
    **dict.fromkeys(("items", "group", "queries", "keys"), _SIZE),
    **dict.fromkeys(("channels", "value_channels"), (int, 1, 1024)),
    "itemsize": (int, 2, 4),
    **dict.fromkeys(("low", "high"), (int, -(1 << 24), 1 << 24)),
    **dict.fromkeys(("program", "program_tiles", "summary"), _COUNT),
    "repair": _FLAG,
    "second": (int, 0, 1024),
    "sharing": _SIZE,
    "latent": _FLAG,
    "bias": (int, 0, 4),
    **dict.fromkeys(("varlen", "cached"), _FLAG),
    "fill": (float, 1e-6, 1),
    "singles": (float, 0, 1),
    "mask": _COUNT,
    "us": (float, 0.01, 1e9),
}
_NEEDED = [*(field.name for field in fields(Problem) if field.default is MISSING), "mask", "us"]


class ProfileError(ValueError):
    """The message is one line, and names the file."""


def dumps(calibration: Calibration, software: Mapping[str, str]) -> str:
    def row(timing: Timing) -> str:
        sizes = (round(kind(getattr(timing.problem, name)), 6) for name, (kind, *_) in list(_COLUMNS.items())[:-2])
        return json.dumps([*sizes, timing.mask, round(timing.time, 1)], separators=(",", ":"))

    head = {"format": FORMAT, "version": VERSION, "gpu": calibration.facts._asdict(), "software": dict(software)}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}," for key, value in (head | {"columns": list(_COLUMNS)}).items()]
    families = (
        f"{json.dumps(family)}: [\n" + ",\n".join(map(row, timings)) + "\n]"
        for family, timings in sorted(calibration.timings.items())
    )
    return "\n".join(["{", *lines, '"timings": {', ",\n".join(families), "}", "}\n"])


def _check(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if type(value) not in (int, kind) or not low <= value <= high:
        number = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {number} from {low:g} to {high:g}, not {value!r:.40}")
    return value


def _part(document: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(document.get(name), kind):
        raise ValueError(f"{name} is missing, or is not a JSON {'object' if kind is dict else 'list'}")
    return document[name]


def _facts(gpu: dict[str, Any]) -> Facts:
    name, sdpa = gpu.get("name"), gpu.get("sdpa")
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= 200:
        raise ValueError(f"gpu.name must be a short line of text, not {name!r:.40}")
    if sdpa not in ("cudnn", "flash"):
        raise ValueError(f"gpu.sdpa must be 'cudnn' or 'flash', not {sdpa!r:.40}")
    return Facts(name=name, sdpa=sdpa, **{key: _check(f"gpu.{key}", gpu.get(key), *_FACTS[key]) for key in _FACTS})


def _timing(columns: list[str], row: Any) -> Timing:
    if not isinstance(row, list) or len(row) != len(columns):
        raise ValueError(f"a timing must be a list of {len(columns)} numbers, not {row!r:.40}")
    given = {name: _check(name, value, *_COLUMNS[name]) for name, value in zip(columns, row, strict=True)}
    mask, time, problem = given.pop("mask"), given.pop("us"), Problem(**given)
    if problem.itemsize == 3 or problem.second >= problem.channels or problem.low > problem.high:
        raise ValueError(f"no attention has the sizes {row!r:.80}")
    return Timing(problem, mask, time)


def parse(data: bytes) -> Calibration:
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"it is not an attnfuse profile: it is larger than {_LARGEST_FILE >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        begun = FORMAT.encode() in data[:200]
        raise ValueError(
            "it is truncated or damaged" if begun else "it is not JSON" if data else "it is empty"
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it is not an attnfuse profile; `attnfuse calibrate` writes one")
    if _check("version", document.get("version"), *_SIZE) > VERSION:
        raise ValueError(f"its version is {document['version']}, and this attnfuse reads up to {VERSION}; upgrade it")
    facts, columns = _facts(_part(document, "gpu", dict)), _part(document, "columns", list)
    if not all(isinstance(name, str) and name in _COLUMNS for name in columns) or set(_NEEDED) - set(columns):
        raise ValueError(f"columns must be of {', '.join(_COLUMNS)}, and leave out only those from program to singles")
    timings = {}
    for family, rows in _part(document, "timings", dict).items():
        if not isinstance(rows, list) or len(rows) > _MOST_TIMINGS:
            raise ValueError(f"the timings of {family!r:.40} must be a list of at most {_MOST_TIMINGS}")
        timings[family] = [_timing(columns, row) for row in rows]
    return Calibration(facts, timings, hashlib.sha256(data).hexdigest()[:12])


def read(path: Path) -> Calibration:
    try:
        if path.exists() and not path.is_file():  # a pipe could keep a compile waiting
            raise ValueError("it is a folder" if path.is_dir() else "it is not a plain file")
        with path.open("rb") as file:
            return parse(file.read(_LARGEST_FILE + 1))
    except (ValueError, OSError) as error:
        raise ProfileError(f"cannot read the profile {path}: {getattr(error, 'strerror', None) or error}") from None
