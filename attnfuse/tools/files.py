"""Writes text to a file, whole or not at all, and never over an input."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# How our reports and MLIR begin.
_OURS = re.compile(rb'{\s*"format": "attnfuse-report"|"(module","sites|operator","shape)"|#(map|loc)\d* = |module\b.*{')


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a new empty file beside the one that `path` names, and that file's real path."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".attnfuse-{secrets.token_hex(8)}.tmp")
    try:
        if final.exists() and not final.is_file():
            raise OSError("it is a folder" if final.is_dir() else "it is not a plain file")
        if final.exists() and not os.access(final, os.W_OK):
            raise OSError("it is read-only")
        draft.touch(exist_ok=False)
        yield draft, final
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def check(path: Path, inputs: Iterable[Path] = (), homes: Iterable[Path] | None = ()) -> None:
    """Raises now what `write` would raise after the slow work, and also if writing would replace an input.

    The inputs are `inputs`, and whatever may be a model's file in the folders `homes`, by any link. If `homes` is None,
    as for a factory, any data but an earlier output may be an input.
    """
    with _draft(path) as (_, final):
        if not final.exists():
            return
        if _among(final, inputs):
            raise OSError("it is the input")
        if is_foreign(final):
            if homes is None:
                raise OSError(
                    "it is no earlier output, and may be one of the model's files; remove it, or name another"
                )
            if _among(final, _files_under(homes)):
                raise OSError("it is one of the model's files")


def _among(path: Path, others: Iterable[Path]) -> bool:
    return any(os.path.exists(other) and path.samefile(other) for other in others)


def _files_under(folders: Iterable[Path]) -> Iterator[Path]:
    seen = set()
    for top in folders:
        for folder, inner, names in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                inner.clear()
            seen.add(real)
            yield from (Path(folder, name) for name in names)


def is_foreign(path: Path) -> bool:
    """Whether a file holds data that is no earlier report or export."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head or _OURS.match(head) or path.suffix.lower() in (".html", ".mlir"):
        return False
    marks = {".json": b"{[", ".csv": b",;\t"}.get(path.suffix.lower())
    return marks is None or path.name == "config.json" or any(mark in head for mark in marks)


def write(text: str, path: Path) -> None:
    with _draft(path) as (draft, final):
        if final.exists():
            draft.chmod(final.stat().st_mode)
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
