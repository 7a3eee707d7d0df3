"""What calibration adds to the formulas: the factor by which measured times differ from them, near a problem."""

from collections.abc import Callable

from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem

Formula = Callable[[str, Problem, int, Device], float | None]


def factor(formula: Formula, family: str, problem: Problem, mask: int, device: Device) -> float:
    return 1.0
