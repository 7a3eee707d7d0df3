"""`attnfuse run`: starts a program as it is, with attnfuse enabled in it and in the Pythons that it starts."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

SETTINGS = "ATTNFUSE_RUN"  # `site/sitecustomize.py` reads it too


def run(arguments: Sequence[str], options: Mapping[str, Any]) -> NoReturn:
    """This process becomes the program, which so gets its own signals, streams and exit status."""
    path = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = json.dumps({"options": dict(options), "process": os.getpid()})
    os.execve(
        sys.executable,
        [sys.executable, *arguments],
        os.environ | {"PYTHONPATH": os.pathsep.join(path), SETTINGS: settings},
    )
