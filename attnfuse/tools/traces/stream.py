"""The events of a trace file, one at a time. Only a window of its text is ever in memory."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

LARGEST = 4 << 20  # characters of one event, or of one value beside the events
DEEPEST = 64  # levels of lists and objects in one of them
_VERSION = 1
_SPACE = re.compile(r"[ \t\r\n]*")
_HALF_A_TOKEN = re.compile(r"[\w.+\\-]*\s*")
_TRUNCATED = "the trace is truncated; copy or export it again"
_FOREIGN = "not a PyTorch profiler trace"
_TOO_DEEP = f"an event is nested more than {DEEPEST} levels deep"
_TOO_LARGE = f"an event is larger than {LARGEST >> 20} MiB"


class TraceError(ValueError):
    """What is wrong with a trace, in one line that does not name the file."""


def _exceeds(value: Any, levels: int) -> bool:
    if not isinstance(value, list | dict):
        return False
    return not levels or any(_exceeds(x, levels - 1) for x in (value.values() if isinstance(value, dict) else value))


class _Window:
    """JSON text, read as punctuation and whole values."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line, self._ended = file, "", 0, 1, False
        self._decode = json.JSONDecoder(strict=False).raw_decode  # the profiler does not escape control characters

    def peek(self) -> str:
        """Returns the next character but for spaces, or "" at the end.

        Any value within the limits is then in the window.
        """
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > LARGEST:
                return self._text[self._at : self._at + 1]
            more = self._file.read(LARGEST)
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found:
            raise TraceError(_TRUNCATED)
        if found not in allowed:
            raise self.invalid(f"expected {' or '.join(map(repr, allowed))}")
        self._at += 1
        return found

    def invalid(self, cause: str) -> TraceError:
        line = self._line + self._text.count("\n", 0, self._at)
        return TraceError(f"not valid JSON at line {line}: {cause}")

    def value(self) -> Any:
        self.peek()
        text, start = self._text, self._at
        try:
            value, self._at = self._decode(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or _HALF_A_TOKEN.fullmatch(text, error.pos):
                raise TraceError(_TRUNCATED if self._ended else _TOO_LARGE) from None
            self._at = error.pos
            raise self.invalid(error.msg.lower()) from None
        except RecursionError:
            raise TraceError(_TOO_DEEP) from None
        except ValueError:
            raise self.invalid("a number has too many digits") from None
        if self._at - start > LARGEST:
            raise TraceError(_TOO_LARGE)
        if text.count("[", start, self._at) + text.count("{", start, self._at) > DEEPEST and _exceeds(value, DEEPEST):
            raise TraceError(_TOO_DEEP)
        return value

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member of a list or an object, for the caller to read it."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            yield


class Trace:
    """A trace file, which yields its events when iterated. `gpus` is complete only after that, as it may come last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gpus: list[dict[str, Any]] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as raw:
            try:
                data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace") as text:
                    yield from self._document(_Window(text))
            except EOFError:
                raise TraceError(_TRUNCATED) from None
            except (gzip.BadGzipFile, zlib.error) as error:
                raise TraceError(f"the gzip data is damaged ({error})") from None

    def _document(self, window: _Window) -> Iterator[dict[str, Any]]:
        first = window.peek()
        if first not in ("[", "{"):
            raise TraceError(f"{_FOREIGN}: it is not a JSON object or list" if first else "the file is empty")
        yield from _events(window) if first == "[" else self._object(window)
        if window.peek():
            raise window.invalid("more text follows the trace")

    def _object(self, window: _Window) -> Iterator[dict[str, Any]]:
        has_events = False
        for _ in window.members("{", "}"):
            key = window.value()
            window.take(":")
            if key == "traceEvents" and window.peek() == "[":
                has_events = True
                yield from _events(window)
                continue
            value = window.value()
            if key == "schemaVersion" and value != _VERSION:
                kind = "newer" if isinstance(value, int | float) and value > _VERSION else "unknown"
                raise TraceError(f"its schemaVersion, {value!r:.20}, is {kind}; this attnfuse reads version {_VERSION}")
            if key == "deviceProperties" and isinstance(value, list):
                self.gpus = [gpu for gpu in value if isinstance(gpu, dict)]
        if not has_events:
            raise TraceError(f"{_FOREIGN}: it has no list of traceEvents")


def _events(window: _Window) -> Iterator[dict[str, Any]]:
    for _ in window.members("[", "]"):
        event = window.value()
        if not isinstance(event, dict):
            raise TraceError(f"{_FOREIGN}: its events are not JSON objects")
        yield event
