"""Picks from a cross product of parameters a few cases that still have every value of every parameter."""

from collections import Counter


def covering(cases):
    """The positions of those cases, each of which is a set of (parameter, value). Values are used about evenly."""
    uses, picked, missing = Counter(), [], set().union(*cases)
    while missing:
        best = max(range(len(cases)), key=lambda at: (len(cases[at] & missing), -sum(uses[x] for x in cases[at])))
        picked.append(best)
        uses.update(cases[best])
        missing -= cases[best]
    return picked


def spare(items):
    """Those of pytest's items that are marked `crossed`, and that the others make up for."""
    tests = {}
    for item in items:
        if item.get_closest_marker("crossed"):
            tests.setdefault(item.function, []).append(item)
    left = set()
    for group in tests.values():
        cases = [{(name, repr(value)) for name, value in item.callspec.params.items()} for item in group]
        left |= set(group) - {group[at] for at in covering(cases)}
    return left
