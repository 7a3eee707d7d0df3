"""A sign of life during a command's long steps."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from attnfuse.runtime.waits import silenced


@contextmanager
def progress(label: str) -> Iterator[None]:
    """Shows on stderr that a long step is under way, and how long it took."""
    start, done, live = time.perf_counter(), threading.Event(), sys.stderr.isatty()

    def tick() -> None:
        while not done.wait(1 if live else 10):
            print(
                f"\r{label} {time.perf_counter() - start:.0f} s" if live else ".", end="", file=sys.stderr, flush=True
            )

    print(f"{label} ", end="", file=sys.stderr, flush=True)
    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        with silenced():
            yield
    finally:
        done.set()
        thread.join()
        print((f"\r{label}" if live else "") + f" {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)


class Bar:
    """A progress bar on stderr, with a line for each step.

    It is redrawn on a terminal, and elsewhere printed at every tenth.
    """

    _WIDTH = 30

    def __init__(self) -> None:
        self._live, self._shown = sys.stderr.isatty(), ("", -1)

    def show(self, label: str, share: float) -> None:
        share = min(share, 1.0)
        state = label, int(share * (100 if self._live else 10))
        if state == self._shown:
            return
        if label != self._shown[0]:
            self.close()
        self._shown, line = state, f"{label:10} [{'#' * int(share * self._WIDTH):{self._WIDTH}}] {share:4.0%}"
        print(f"\r{line}" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._live and self._shown[0]:
            print(file=sys.stderr)
        self._shown = "", -1
