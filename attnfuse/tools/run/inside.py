"""What `attnfuse run` does in a program, once that has imported torch."""

import atexit
import json
import os
import sys
from contextlib import suppress

import attnfuse
from attnfuse.rewriter.report import Report
from attnfuse.tools.run import SETTINGS

_LAUNCHERS = {"torch.distributed.launcher", "accelerate.commands.launch"}  # Trainer imports the package of the second
_NOTHING = (
    "attnfuse: no graph with attention was compiled here, so there is no report. Code that is not compiled "
    'with Inductor is not fused, except in a model with attn_implementation="attnfuse"'
)


def _show(report: Report, process: int) -> None:
    """Prints the report at exit. Only the first rank does, and a child process only if it has compiled attention."""
    if os.environ.get("RANK", "0") != "0":
        return
    if report.sites:
        print(f"attnfuse:\n{report}", file=sys.stderr)
    elif process == os.getpid() and _LAUNCHERS.isdisjoint(sys.modules):
        print(_NOTHING, file=sys.stderr)


def start() -> None:
    settings = json.loads(os.environ[SETTINGS])
    atexit.register(_show, attnfuse.enable(**settings["options"]), settings["process"])


def register_transformers() -> None:
    with suppress(ImportError):  # it is too old
        attnfuse.register_transformers()
