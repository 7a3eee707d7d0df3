"""Takes over fused operators whose arguments are a description already: those of `flash.py` and of `jagged.py`."""

from dataclasses import replace
from typing import Any

from torch import fx

from attnfuse.patterns import sites
from attnfuse.patterns.nodes import Stop
from attnfuse.rewriter import described, flash, jagged
from attnfuse.rewriter.choose import choose_fused
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.report import Site, module_of, source_of


def is_one(node: fx.Node) -> bool:
    return flash.is_one(node) or sites.is_jagged(node)


def operator_of(node: fx.Node) -> Any:
    """Returns the operator that a checkpoint's policy is asked about for this node."""
    return jagged.OPERATOR if sites.is_jagged(node) else getattr(node.target, "default", node.target)


def take_over(node: fx.Node, options: Options, context: Context) -> Site:
    """Replaces a fused operator with ours if that is chosen, and returns its site. The node may be gone afterwards."""
    site = Site(module_of(node), source_of(node), True, None, "its module is ruled out by include or exclude")
    try:
        fused = flash.read(node) if flash.is_one(node) else jagged.read(node, context.sdpa)
    except Stop as stop:
        return replace(site, matched=False, reason=f"it is a fused operator already, and {stop}")
    if not options.allows(site.module):
        return site
    precision = None if fused.trains or fused.is_backward or context.open_ended else options.precision
    fused = fused._replace(
        call=described.under(fused.call, replace(options, target=None, precision=precision), context)
    )
    decision = choose_fused(fused, options, context)
    if decision.kernel and not options.target:
        fused.replace(fused.call)
    site = replace(site, kernel=decision.kernel, reason=decision.reason, precision=decision.precision)
    return replace(site, candidates=dict(decision.choice.prices))
