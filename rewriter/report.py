"""What was found, what was done with it, and why."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath

from torch import fx


@dataclass(frozen=True)
class Site:
    """One softmax or SDPA call that was looked at."""

    module: str  # the path of the module that makes the call; empty at the top
    source: str  # file and line
    matched: bool  # whether it was understood as attention
    kernel: str | None  # None if it was left alone
    reason: str
    candidates: dict[str, float] = field(default_factory=dict)  # predicted µs
    _stopped_at: tuple[str, ...] = field(default=(), repr=False)
    _suspicious: bool = field(default=False, repr=False)  # not understood, though it looks like attention


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.sites:
            return "No softmax or SDPA call was found."
        rows = [("module", "sites", "source", "kernel", "predicted µs", "reason")]
        for (_, *rest), group in groupby(self.sites, _row):
            first, *others = group
            rows.append((_row(first)[0] if others else first.module or "-", str(1 + len(others)), *rest))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        matched, fused = sum(site.matched for site in self.sites), sum(bool(site.kernel) for site in self.sites)
        return "\n".join([*lines, f"{len(self.sites)} looked at, {matched} matched, {fused} rewritten"])


def _row(site: Site) -> tuple[str, ...]:
    """Layers that differ only in their number give the same row."""
    prices = " ".join(f"{name} {time:.0f}" for name, time in sorted(site.candidates.items(), key=lambda item: item[1]))
    kernel = site.kernel or ("left alone" if site.matched else "no match")
    module = re.sub(r"(?<![^.])\d+(?![^.])", "*", site.module) or "-"
    return module, PurePath(site.source).name or "-", kernel, prices or "-", site.reason


def module_of(node: fx.Node) -> str:
    """The path, as `named_modules` gives it, of the module that runs a node."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = str(stack[-1][0]) if stack else ""
    path = re.sub(r"^[LG]\['[^']*'\](\[\d+\]|\.__self__|\.__closure__\[\d+\]\.cell_contents)*", "", path)
    path = re.sub(r"getattr\((.*), '([^']*)'\)", r"\1.\2", path)
    parts = re.sub(r"\['?([^]']*)'?\]", r".\1", path).split(".")
    return ".".join(part for part in parts if part not in ("", "_modules", "_orig_mod"))


def source_of(node: fx.Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""
