"""Python imports this as it starts, under `attnfuse run`. It waits for the program's own imports.

So the program can still set `CUDA_VISIBLE_DEVICES` or `HF_HOME` before them, and a Python with no torch pays nothing.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

# Each function of `inside.py` runs once its module is imported.
_WAITING = {"torch": "start", "transformers.modeling_utils": "register_transformers"}
_imported: set[str] = set()


def _is_being_imported(name: str) -> bool:
    return name in sys.modules and name not in _imported


def _after(name: str) -> None:
    _imported.add(name)
    if not _is_being_imported("attnfuse") and importlib.util.find_spec("attnfuse"):
        for module in [module for module in _WAITING if module in _imported]:
            if step := _WAITING.pop(module, None):
                getattr(importlib.import_module("attnfuse.tools.run.inside"), step)()


def _load(name: str, execute: Callable[[Any], None], module: Any) -> None:
    execute(module)
    _after(name)


class _Watcher:
    """An import finder that finds nothing itself, and only notices when the awaited modules have been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("attnfuse", *_WAITING):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = partial(_load, name, spec.loader.exec_module)
        return spec


def _run_the_hidden_one() -> None:
    """Runs the user's own `sitecustomize`, which this file hides by standing earlier on the path."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "ATTNFUSE_RUN" in os.environ:
    sys.meta_path.insert(0, _Watcher())
_run_the_hidden_one()
