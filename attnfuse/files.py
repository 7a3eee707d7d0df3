"""Writes text to a file, whole or not at all."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A new empty file beside the one that `path` names, and that one."""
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


def check(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises now what `write` would raise after the slow work, or if it would replace one of `inputs`."""
    with _draft(path) as (_, final):
        if final.exists() and any(other.exists() and final.samefile(other) for other in inputs):
            raise OSError("it is the input")


def write(text: str, path: Path) -> None:
    with _draft(path) as (draft, final):
        if final.exists():
            draft.chmod(final.stat().st_mode)
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(final)
