"""Prices the ways to share out one attention among ranks.

Ranks that chose differently would wait for each other for ever. So these rates are fixed, and no profile has a say.
"""

from attnfuse.cost_model import formulas
from attnfuse.cost_model.problem import Problem

_RATE = 600.0  # TFLOP/s
_LINK = 0.15  # TB/s into one rank: less than NVLink, and more than a network
_COLLECTIVE = 20.0  # µs


def price(share: Problem, received: int, collectives: int, trains: bool) -> float:
    """µs of the rank that has this `share` of the work. Gradients go back the way that the bytes came."""
    flops = formulas.total(formulas.FLOPS, share) + trains * formulas.total(formulas.BACKWARD_FLOPS, share)
    return flops / _RATE / 1e6 + (1 + trains) * (received / _LINK / 1e6 + collectives * _COLLECTIVE)
