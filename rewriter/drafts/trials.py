"""Tries the drafts of a graph, the largest first. One is kept only if all its sites are chosen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from torch import fx

from attnfuse.patterns.match import Match, Matcher
from attnfuse.patterns.nodes import Stop
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.copies import Copies
from attnfuse.rewriter.drafts import groups, mixtures, values
from attnfuse.rewriter.drafts.loops import Loops
from attnfuse.rewriter.drafts.sketch import Attempt, Draft, Sketcher
from attnfuse.rewriter.lowering import Shadow
from attnfuse.rewriter.report import Site, module_of

Chosen = list[tuple[Match, Decision, Copies]]


@dataclass
class Outcome:
    settled: dict[fx.Node, list[Site]] = field(default_factory=dict)  # by anchor. The others are sites by themselves
    remarks: dict[fx.Node, str] = field(default_factory=dict)  # why no draft holds an anchor
    kept: list[Draft] = field(default_factory=list)
    chosen: Chosen = field(default_factory=list)


def _attempts(shadow: Shadow, matcher: Matcher) -> Iterator[Attempt]:
    sketcher = Sketcher(shadow, matcher)
    yield from Loops(sketcher).attempts()
    for group in groups.find(sketcher):
        anchors = set(group.anchors)
        if anchors <= set(matcher.anchors) and not all(map(matcher.stands_alone, anchors)):
            ways = [mixtures.apart] if any(group.products.values()) else [values.together, mixtures.apart]
            yield from ((anchors, partial(way, sketcher, group)) for way in ways)


def try_all(
    shadow: Shadow, matcher: Matcher, judge: Callable[..., Site], count: int, allows: Callable[[str], bool]
) -> Outcome:
    """Tries all drafts.

    `judge` prices a site, and adds it to a list if it is chosen. `count` anchors share their masks.
    """
    outcome, refused = Outcome(), list[dict[fx.Node, list[Site]]]()
    for anchors, attempt in _attempts(shadow, matcher):
        if anchors & outcome.settled.keys() or not all(allows(module_of(anchor)) for anchor in anchors):
            continue
        try:
            draft = attempt()
        except Stop as stop:
            outcome.remarks = dict.fromkeys(anchors if str(stop) else (), str(stop)) | outcome.remarks
            continue
        chosen: Chosen = []
        found: dict[fx.Node, list[Site]] = {anchor: [] for anchor in anchors}
        sharers = max(1, count * len(draft.matches) // len(anchors))
        for match in draft.matches:
            found[match.anchor].append(judge(match, sharers, chosen, draft=draft))
        if len(chosen) == len(draft.matches):
            outcome.settled |= found
            outcome.kept.append(draft)
            outcome.chosen += chosen
        elif not all(map(matcher.stands_alone, anchors)):
            why = next(site.reason for each in found.values() for site in each if not site.kernel)
            refused.append({x: [replace(site, kernel=None, reason=why) for site in each] for x, each in found.items()})
    for found in refused:
        outcome.settled |= {} if found.keys() & outcome.settled.keys() else found
    return outcome
