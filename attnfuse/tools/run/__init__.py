"""`attnfuse run`: starts a program as it is, with attnfuse enabled in it and in the Pythons that it starts."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

SETTINGS = "ATTNFUSE_RUN"  # `site/sitecustomize.py` reads it too


def _flags() -> list[str]:
    """Returns the flags that this interpreter was started with, such as the -u that torchrun gives it."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):  # as in -m or -um
        flags[-1] = flags[-1][:-1]
    return [flag for flag in flags if flag != "-"]


def run(arguments: Sequence[str], options: Mapping[str, Any]) -> NoReturn:
    """Replaces this process with the program, which thus gets its own signals, streams and exit status."""
    path = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = json.dumps({"options": dict(options), "process": os.getpid()})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), SETTINGS: settings}
    os.execve(sys.executable, [sys.executable, *_flags(), *arguments], environment)
