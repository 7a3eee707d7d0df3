"""What was found, what was done with it, and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath

from torch import fx

from attnfuse.cost_model.problem import Problem
from attnfuse.rewriter.owners import PATH

_DETOUR = re.compile(r"\.forward(\.__closure__\[\d+\]\.cell_contents|\.__wrapped__)+\.__self__")  # of a wrapped method
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # of a layer, in a module's path
_MOST_RUNS = 4
_VARIABLE = re.compile(r"\b[LG]\['[^']*'\](?:\[\d+\]|\.__self__|\.__closure__\[\d+\]\.cell_contents)*")
_STEP = re.compile(r"""\['(.*?)'\](?=$|[.[])|\["(.*?)"\](?=$|[.[])|\[(\d+)\]|\.([^.[]+)""")


@dataclass(frozen=True)
class Site:
    """One place in a graph that was looked at as possible attention, and what became of it."""

    module: str  # the path of the module that makes the call; empty at the top
    source: str  # file and line
    matched: bool  # whether it was understood as attention
    kernel: str | None  # None if it was left alone
    reason: str
    candidates: dict[str, float] = field(default_factory=dict)  # µs of the device's time
    _stopped_at: tuple[str, ...] = field(default=(), repr=False)
    _suspicious: bool = field(default=False, repr=False)  # not understood, though it looks like attention
    _problem: Problem | None = field(default=None, repr=False)  # of a site that was priced for a target
    _backward: bool = field(default=False, repr=False)  # whether the prices cover the backward
    measured: tuple[str, ...] = ()  # the candidates that were timed on the GPU. The other prices are predicted
    precision: str | None = None  # "fp8" if its products take 8 bits, at the sizes that were traced


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.sites:
            return "No softmax or SDPA call was found."
        timed = any(site.measured for site in self.sites)
        rows: list[tuple[str, ...]] = [
            ("module", "sites", "source", "kernel", "µs" if timed else "predicted µs", "reason")
        ]
        rows += [(label, str(len(group)), *_row(group[0])) for label, group in fold(self.sites)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        matched, fused = sum(site.matched for site in self.sites), sum(bool(site.kernel) for site in self.sites)
        lines += ["* measured on this GPU; the other times are predicted"] * timed
        return "\n".join([*lines, f"{len(self.sites)} looked at, {matched} matched, {fused} rewritten"])


def _row(site: Site) -> tuple[str, ...]:
    ranked = sorted(site.candidates.items(), key=lambda item: item[1])
    prices = " ".join(f"{name} {time:.0f}{'*' * (name in site.measured)}" for name, time in ranked)
    return PurePath(site.source).name or "-", outcome(site), prices or "-", site.reason


def outcome(site: Site) -> str:
    return site.kernel or ("left alone" if site.matched else "no match")


def fold(sites: Iterable[Site]) -> list[tuple[str, list[Site]]]:
    """Groups of sites that differ only in the numbers of their layers, each with a path that stands for all."""
    groups: dict[tuple, list[Site]] = defaultdict(list)
    for site in sites:
        reason = re.sub(r"^stopped at \w+", "", site.reason)  # nodes are numbered too
        groups[_NUMBER.sub("*", site.module), *_row(site)[:-1], reason, site._problem].append(site)
    kinds = Counter(key[:2] for key in groups)
    return [(_label([s.module for s in group], kinds[key[:2]] == 1), group) for key, group in groups.items()]


def fold_paths(paths: Iterable[str]) -> list[str]:
    """Merges the paths that differ only in the numbers of their layers, as in layers.{0-11}.attn."""
    groups: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        groups[_NUMBER.sub("*", path)].append(path)
    return [_label(group, False) for group in groups.values()]


def _label(paths: list[str], only_kind: bool) -> str:
    parts = []
    for names in map(set, zip(*(path.split(".") for path in paths), strict=True)):
        parts.append(names.pop() if len(names) == 1 else "*" if only_kind else _runs(sorted(map(int, names))))
    return ".".join(parts) or "-"


def _runs(numbers: list[int]) -> str:
    """Writes numbers as runs, as in {0-4,6-10,...,60}."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(words if len(words) <= _MOST_RUNS else [*words[:2], "...", words[-1]]) + "}"


def module_of(node: fx.Node) -> str:
    """The path, as `named_modules` gives it, of the module that runs a node."""
    stack = node.meta.get("nn_module_stack") or {}
    path = str(list(stack.values())[-1][0]) if stack else ""
    if PATH in stack or not _VARIABLE.search(path):
        return path
    path = _VARIABLE.sub("", path, 1)  # what is left of Dynamo's expression for the module
    while (shorter := re.sub(r"^getattr\((.*), ('.*?'|\".*?\")\)", r"\1[\2]", path)) != path:
        path = shorter
    parts = (next(filter(None, groups), "") for groups in _STEP.findall(_DETOUR.sub("", path)))
    return ".".join(part for part in parts if part not in ("", "__dict__", "_modules", "_orig_mod"))


def source_of(node: fx.Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""
