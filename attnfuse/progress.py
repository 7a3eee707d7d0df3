"""A sign of life during a command's long steps."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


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
        yield
    finally:
        done.set()
        thread.join()
        print((f"\r{label}" if live else "") + f" {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)
