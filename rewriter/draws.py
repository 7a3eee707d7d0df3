"""Keeps the graphs of a site with dropout to one way of drawing.

A reentrant checkpoint runs a compiled region without gradients, and then again with them. Those are two graphs, which
may be traced at different sizes. Both must drop the same weights, but our kernels, SDPA and the source each draw their
own. So once a site has been traced without gradients, its later graphs keep the way of its first.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import example
from attnfuse.rewriter.pricing import OURS
from attnfuse.rewriter.report import source_of


def _way(candidate: str) -> str:
    return "ours" if candidate in OURS else candidate


@dataclass
class Draws:
    """Sites on one line of source share this, and not all of them may be served in each way."""

    ways: list[str] = field(default_factory=list)  # in the order in which they were first chosen
    bound: bool = False

    def narrow(self, candidates: list[str]) -> list[str]:
        kept = ([name for name in candidates if _way(name) == way] for way in self.ways if self.bound)
        return next(filter(None, kept), candidates)

    def note(self, chosen: str) -> None:
        if _way(chosen) not in self.ways:
            self.ways.append(_way(chosen))


_sites: dict[Hashable, Draws] = {}


def of(match: Match, may_run_again: bool) -> Draws:
    draws = _sites.setdefault((source_of(match.anchor), match.dtype, example(match.result).device), Draws())
    draws.bound |= may_run_again
    return draws
