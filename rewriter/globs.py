"""What `include` and `exclude` cover: in a path, and in a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the options are parsed without torch
    from torch import nn

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}  # a glob may leave these out


def _spellings(path: str) -> set[str]:
    return {path, ".".join(part for part in path.split(".") if part not in _WRAPPERS)}


def _matches(glob: str, paths: Iterable[str]) -> set[str]:
    """Returns the paths that a glob matches. A glob that is itself a path, such as `a[0]`, means just that path."""
    glob = f"{glob}.".removeprefix("_orig_mod.")[:-1]
    spelled = [(path, spelling) for path in paths for spelling in _spellings(path)]
    same = {path for path, spelling in spelled if spelling == glob}
    return same or {path for path, spelling in spelled if fnmatchcase(spelling, glob)}


def _around(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


@dataclass(frozen=True)
class Globs:
    """The `include` and `exclude` options. A glob also covers what lies inside a module that it matches."""

    include: tuple[str, ...] | None
    exclude: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.include is not None or bool(self.exclude)

    def on_paths(self, paths: Iterable[str]) -> dict[str, bool]:
        """Returns whether each path is allowed. It serves where the modules themselves are not at hand."""
        around = {path: _around(path) for path in paths}
        known = {outer for each in around.values() for outer in each}

        def covered(globs: Iterable[str]) -> set[str]:
            matched = {path for glob in globs for path in _matches(glob, known)}
            return {path for path, each in around.items() if not matched.isdisjoint(each)}

        included, excluded = covered(self.include or ()), covered(self.exclude)
        return {path: (self.include is None or path in included) and path not in excluded for path in around}

    def allows(self, path: str) -> bool:
        return self.on_paths([path])[path]

    def verdicts(self, models: Sequence[nn.Module]) -> dict[nn.Module, bool]:
        """Whether each module of these models is allowed. One that has several paths is covered under any of them.

        Where one model holds another, a glob is read in the inner one only if it matches nothing in the outer.
        """
        named = {model: dict(model.named_modules(remove_duplicate=False)) for model in models}
        inside = {model: set(modules.values()) - {model} for model, modules in named.items()}

        def matched(glob: str) -> list[nn.Module]:
            found = {model: paths for model in named if (paths := _matches(glob, named[model]))}
            outermost = (model for model in found if not any(model in inside[other] for other in found))
            return [named[model][path] for model in outermost for path in found[model]]

        def covered(globs: Iterable[str]) -> set[nn.Module]:
            return {inner for glob in globs for module in matched(glob) for inner in module.modules()}

        included, excluded = covered(self.include or ()), covered(self.exclude)
        modules = (module for each in named.values() for module in each.values())
        return {module: (self.include is None or module in included) and module not in excluded for module in modules}

    def complaint(self, paths: Iterable[str], where: str) -> str | None:
        """Returns a warning about the globs that match none of these paths, or None if all match."""
        known = {outer for path in ("", *paths) for outer in _around(path)}
        given = ("include", self.include or ()), ("exclude", self.exclude)
        void = [f"{name}={glob!r}" for name, globs in given for glob in globs if not _matches(glob, known)]
        advice = "include and exclude take globs on the paths that named_modules() gives"
        return f"attnfuse: no module of {where} matches {' or '.join(void)}; {advice}" if void else None


def paths_in(*models: nn.Module) -> list[str]:
    return [path for model in models for path, _ in model.named_modules(remove_duplicate=False)]
