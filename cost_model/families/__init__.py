"""The families of kernels. Each offers tiles for the `forward` and for the pass `by_keys`, where it serves."""

from collections.abc import Callable
from typing import Any

from attnfuse.cost_model.families import fp8, portable, sm90
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.plan import Pins

FAMILIES: dict[str, Any] = {family.NAME: family for family in (portable, sm90, fp8)}


def filed_as(kernel: str, family: str) -> str:
    """The name of a kernel's timings in a profile."""
    return FAMILIES[family].PREFIX + kernel


def parse(filed: str) -> tuple[str, str]:
    """The kernel and the family."""
    family = next(family for family in (sm90, fp8, portable) if filed.startswith(family.PREFIX))
    return filed.removeprefix(family.PREFIX), family.NAME


def cheapest(price: Callable[[str, Problem], Any], problem: Problem, pins: Pins) -> Any:
    """The `price` of the pinned family if that serves, or else the least. None if none serves."""
    basis = problem.basis(pins)
    names = dict.fromkeys((portable.NAME, pins.family)) if pins.family else FAMILIES
    if not (found := {name: priced for name in names if (priced := price(name, basis))}):
        return None
    best = pins.family if pins.family in found else min(found, key=lambda name: found[name].pace)
    return found[best] if basis is problem else price(best, problem)
