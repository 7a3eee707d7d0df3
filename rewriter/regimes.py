"""Under symbolic sizes: picks a candidate, and guards on the point where it stops being a good one.

All lengths are scaled up and down together, and the guard is on the count of scores. A regime ends only where its
choice has become clearly worse than another, so regimes overlap and there are few of them.
"""

from collections.abc import Callable, Sequence

import sympy

from attnfuse.patterns.nodes import Hints

_REGRET = 1.2
_TIE = 1.02
_NOISE = 3.0  # µs
_LONGEST = 1 << 18

Guard = Callable[[sympy.Basic], bool]  # has Dynamo compile again once a condition fails; False if it may not


def is_positive(
    gain: sympy.Expr, shape: Sequence[sympy.Expr], hints: Hints, guard: Guard | None
) -> tuple[bool, sympy.Basic]:
    """Returns whether a formula is positive, and the guard that keeps it so.

    With no guard, it answers for great lengths.
    """
    here = bool(gain.xreplace(hints) > 0)
    condition = gain > 0 if here else gain <= 0
    if not condition.free_symbols or (guard is not None and guard(condition)):
        return here, condition
    longest = dict.fromkeys(shape[-2].free_symbols | shape[-1].free_symbols, sympy.Integer(_LONGEST))
    return bool(gain.xreplace({**hints, **longest}) > 0), sympy.true


def pick(
    merit: Callable[[Hints], dict[str, float]],
    shape: Sequence[sympy.Expr],
    hints: Hints,
    guard: Guard | None,
    within: sympy.Basic = sympy.true,
) -> str:
    """Returns the best candidate by the prices of `merit`, and guards on the sizes at which it stays good.

    Only sizes `within` a condition that is guarded on already can occur.
    """
    here = merit(hints)
    best = min(here, key=here.__getitem__)
    scores = sympy.prod(shape)
    symbols = shape[-2].free_symbols | shape[-1].free_symbols or scores.free_symbols
    if not symbols or len(here) == 1:
        return best

    largest = max(int(hints[symbol]) for symbol in symbols)
    scales = [2.0**power for power in range(-18, 18) if not power or 2 <= largest * 2.0**power <= _LONGEST]
    points = [{**hints, **{s: sympy.Integer(max(2, int(hints[s] * scale))) for s in symbols}} for scale in scales]
    curve = [(int(scores.xreplace(point)), merit(point)) for point in points if within.xreplace(point)]

    def regret(name: str, prices: dict[str, float]) -> float:
        return prices[name] / (min(prices.values()) + _NOISE)

    bad = {name: [count for count, prices in curve if regret(name, prices) > _REGRET] for name in here}
    best = min((name for name in here if regret(name, here) <= _TIE), key=lambda name: (len(bad[name]), here[name]))
    now = int(scores.xreplace(hints))
    under, over = [count for count in bad[best] if count < now], [count for count in bad[best] if count > now]
    limits = [*([scores > max(under)] if under else []), *([scores < min(over)] if over else [])]
    if not limits or (guard is not None and guard(sympy.And(*limits))):
        return best
    return min(here, key=lambda name: max(regret(name, prices) for _, prices in curve))
