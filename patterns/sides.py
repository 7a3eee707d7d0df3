"""What a site gives beside its product with the values: a factor of its rows, and their log-sum-exp."""

from typing import NamedTuple

import sympy
from torch import fx

from attnfuse.ir.expr import Expr
from attnfuse.patterns.axes import Run, leaves, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.nodes import arguments, aten_name, example
from attnfuse.patterns.normalisation import bare


class Factor(NamedTuple):
    """The graph multiplies the kernel's result by it."""

    expr: Expr
    tensors: tuple[fx.Node, ...]
    sizes: tuple[sympy.Expr, ...]


class LogSumExp(NamedTuple):
    node: fx.Node
    dims: tuple[Run, ...]


def log_sum_exp(lifter: Lifter, reader: fx.Node, logits: Expr, live: set[fx.Node]) -> LogSumExp | None:
    """If `reader` takes it of these logits, and nothing needs it before the site ends."""
    if aten_name(reader) != "logsumexp" or len((given := arguments(reader))["dim"]) != 1:
        return None
    source, memory = given["self"], lifter.memory
    if any(memory.position[user] <= lifter.end for user in reader.users if user in live):
        return None
    if lifter.cuts_gradient(reader) or (not lifter.differentiable and example(reader).requires_grad):
        return None
    version, dim = memory.last_write(source, memory.position[reader]), given["dim"][0] % example(source).ndim
    for (node, at, written), expr in lifter.done.items():
        runs = [leaves(i) for i in at if isinstance(i, tuple)]
        if node is source and written == version and bare(expr) is bare(logits) and len(runs) == len(at):
            others = [*runs[:dim], *[()] * given["keepdim"], *runs[dim + 1 :]]
            if set(runs[dim]) == set(leaves(lifter.key)) and len(set(used(runs))) == len(used(runs)):
                return LogSumExp(reader, tuple(others))
    return None
