"""Says on standard error what a long wait is for. It imports no torch, since the command line uses it too."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_FIRST, _AGAIN = 2.0, 30.0  # seconds of waiting until the first line, and between later ones
_silencers: list[object] = []


@dataclass
class _Account:
    """The seconds that all the steps of one kind have taken so far, and the total at which the next line is due."""

    spent: float
    due: float


_accounts: dict[str, _Account] = {}


def _is_silent() -> bool:
    return bool(_silencers) or os.environ.get("ATTNFUSE_QUIET") == "1" or os.environ.get("RANK", "0") != "0"


@contextmanager
def silenced() -> Iterator[None]:
    """Keeps all waits in this process silent, for a caller that shows progress in its own way."""
    _silencers.append(token := object())
    try:
        yield
    finally:
        _silencers.remove(token)


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Prints `what` while the enclosed step runs, once steps of that name have taken a few seconds together.

    The steps are added up because a model's wait is often many short ones, such as one trace for each layer.
    """
    if _is_silent():
        yield
        return
    account = _accounts.setdefault(what, _Account(0.0, _FIRST))
    start, done = time.monotonic(), threading.Event()

    def spent() -> float:
        return account.spent + time.monotonic() - start

    def speak() -> None:
        while not done.wait(account.due - spent()):
            account.due = spent() + _AGAIN
            with suppress(OSError, ValueError, AttributeError):  # standard error may be closed, or None
                sys.stderr.write(f"attnfuse: {what} ({spent():.0f} s so far)\n")
                sys.stderr.flush()

    thread = threading.Thread(target=speak, name="attnfuse-waits", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        account.spent = spent()
