"""Corrects the prices of a site whose source is not the plain attention that it is priced as."""

import math

import sympy

from attnfuse.cost_model.contest import LEAVE, OURS
from attnfuse.ir.expr import KEY, QUERY
from attnfuse.patterns.axes import extent
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import Hints, example, measure
from attnfuse.rewriter.choose import Decision
from attnfuse.rewriter.drafts.sketch import Draft, size_in_bytes
from attnfuse.rewriter.pricing import Context
from attnfuse.runtime import switches

_FEW_ROWS = 16  # under this, a product is bound by reading its keys, and a compiler's loops read them once too
_WORTH_A_COPY = 2048  # rows for each key, at which a copy of k and v adds little to the products
_LARGEST_TILE = {**dict.fromkeys(OURS, 256), "sdpa": 512}  # of the kernels that skip hidden ones


def _rows_of_a_key(match: Match, hints: Hints) -> int:
    return measure(extent([*match.roles.query, *(match.roles.batch[at] for at in match.group)]), hints)


def _writes_a_mask(decision: Decision) -> bool:
    """Whether SDPA would be given a mask for every score that the source does not hold."""
    bias = decision.sdpa and decision.sdpa.bias
    held = bias and any({QUERY, KEY} <= load.axes for load in bias.find("load"))
    return bool(bias and {QUERY, KEY} <= bias.axes and not held)


def _reads_what_is_skipped(decision: Decision, draft: Draft) -> bool:
    """Whether a tile could hold keys that its rows skip in the source. A NaN among their values would reach those."""
    tile = _LARGEST_TILE.get(str(decision.kernel))
    return any(not tile or edge % tile != 0 for edge in draft.edges)


def extra_bytes(match: Match, draft: Draft | None) -> sympy.Expr:
    """The size of a copy that costs as much as what any rewrite of the site adds around its kernel."""
    scrubbed = size_in_bytes(match.v.node) // 2 + size_in_bytes(match.result) if match.scrubs else sympy.S.Zero
    return scrubbed + (draft.copied if draft else 0)


def wants_one_sdpa(decision: Decision, match: Match, draft: Draft | None, context: Context) -> bool:
    """Returns whether SDPA calls on chunks should become one call.

    They are priced as one, so it can never beat them by price.

    That call must be sure of a fused kernel: any other would write out all the scores.
    """
    prices, size = decision.choice.prices, extent(match.roles.value_channel)
    if not (draft and match.is_sdpa) or decision.kernel or prices.get("sdpa", math.inf) > prices.get(LEAVE, 0):
        return False
    learned = match.differentiable and any(getattr(example(node), "requires_grad", False) for node in match.tensors)
    usual = size.is_Integer and size == extent(match.terms[0].channel) and size % 8 == 0 and size <= 256
    return bool(usual and match.dtype.itemsize < 8 and not learned and context.sdpa == switches.ALL)


def reviewed(decision: Decision, match: Match, draft: Draft | None, hints: Hints) -> Decision:
    """Returns the decision, or a refusal if the site's real source makes it wrong or unprofitable.

    Under dropout, the choice must not depend on the sizes.
    """
    prices, reason = decision.choice.prices, None
    if decision.kernel and draft and _reads_what_is_skipped(decision, draft):
        reason = "its chunks skip parts of tiles, so one call could spread a NaN in v to more rows"
        return Decision(None, reason, decision.choice)
    if decision.kernel not in prices or LEAVE not in prices or match.attention.dropout:
        return decision
    assert decision.kernel is not None
    if match.is_disguised and _rows_of_a_key(match, hints) < _FEW_ROWS:
        reason = "its products are spelled otherwise, and each key serves too few queries for a kernel to gain"
    elif draft and draft.share < 1 and prices[decision.kernel] >= draft.share * prices[LEAVE]:
        reason = "no rewrite is predicted to be faster"
    elif draft and draft.rivalled and _rows_of_a_key(match, hints) < _WORTH_A_COPY:
        reason = "it has too few queries for a copy of its keys to pay"
    elif draft and draft.saves_memory and _writes_a_mask(decision):
        reason = "SDPA would need the whole mask, which its chunks avoid"
    return decision if reason is None else Decision(None, reason, decision.choice)
