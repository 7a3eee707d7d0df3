"""Reads a transformers config as editors, shells and JSON tools save it, and says what is wrong with a bad one."""

import dataclasses
import json
import re
import tempfile
import traceback
from pathlib import Path
from typing import Any

from attnfuse.tools.errors import first_line


def read(name: str) -> Any:
    """Returns the config in this file or folder, or None if there is none, as for a name on the hub.

    The file may be UTF-8 or UTF-16, with or without a byte-order mark.
    """
    from transformers import CONFIG_MAPPING, AutoConfig

    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if not path.is_file():
        return None
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not a valid JSON file: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, not {json.dumps(values):.40}")
    with tempfile.TemporaryDirectory() as folder:  # transformers reads only plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(_typed(values, CONFIG_MAPPING)))
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise ValueError(cause(error).replace(folder, name)) from None
    config.name_or_path = name
    return config


def _typed(values: dict[str, Any], classes: Any, kind: Any = None) -> dict[str, Any]:
    """Gives each number the type of its config field.

    JSON tools write 32.0 for 32 or 1 for 1.0, which transformers refuses.
    """
    if isinstance(name := values.get("model_type"), str) and name in classes:
        kind = classes[name]
    if not dataclasses.is_dataclass(kind):
        return values
    typed, parts = dict(values), getattr(kind, "sub_configs", {})
    for field in dataclasses.fields(kind):
        value, allowed = values.get(field.name), set(re.findall(r"\b(?:int|float)\b", str(field.type)))
        if isinstance(value, dict) and field.name in parts:
            typed[field.name] = _typed(value, classes, parts[field.name])
        elif type(value) is float and value.is_integer() and allowed == {"int"}:
            typed[field.name] = int(value)
        elif type(value) is int and allowed == {"float"}:
            typed[field.name] = float(value)
    return typed


def cause(error: Exception) -> str:
    """Returns an error's cause in one line.

    A value that transformers does not check fails where it is used, so that line of code is quoted to name the field.
    """
    root = error
    while isinstance(root.__cause__, Exception):
        root = root.__cause__
    if isinstance(root, ArithmeticError | LookupError | RuntimeError | AssertionError | AttributeError):
        for frame in reversed(traceback.extract_tb(root.__traceback__)):
            field = r"\bself\.\w" if Path(frame.filename).name.startswith("configuration_") else r"\bconfig\.\w"
            if re.search(field, frame.line or ""):
                return f"{type(root).__name__}: {first_line(root)}, in `{frame.line}`"
        return f"{type(root).__name__}: {first_line(root)}"
    return first_line(error)
