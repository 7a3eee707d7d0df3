"""Never slower: entering compiled code takes time, so a call whose attention gains less than that runs uncompiled."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.cost_model.choose import LEAVE
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.report import Site
from attnfuse.runtime.checkpoints import may_be_checkpointed

_ENTRY = 120.0  # µs for the guards and wrappers: 100 to 115 for a ViT's and a Llama's attention, on one CPU core
_PATIENCE = 64  # calls until the next look, as a cache in an argument or in the module may be growing
_thread = threading.local()


def is_weighed(options: Options) -> bool:
    """Whether the user has left the choice to us."""
    return options.kernel == "auto" and options.then == "inductor" and not options.deterministic


def metered(compiled: Callable[..., Any], graph: fx.GraphModule, sites: Sequence[Site]) -> Callable[..., Any]:
    """`compiled`, which now also adds up what it is predicted to gain at the sizes of each call."""
    prices = [(site.candidates.get(LEAVE, math.inf), site.candidates[site.kernel]) for site in sites if site.kernel]
    gain = sum(before - after for before, after in prices)
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    hints = [(at, v.node.hint) for at, v in enumerate(values) if isinstance(v, torch.SymInt) and v.node.hint]

    def run(*args: Any) -> Any:
        growth = max([args[at] / hint for at, hint in hints], default=1.0)
        _thread.gain = getattr(_thread, "gain", 0.0) + gain * growth * max(growth, 1.0)
        return compiled(*args)

    return run


class Payoff:
    """One module's verdicts, each on calls of about one size, from the last of them that ran compiled."""

    def __init__(self) -> None:
        self._skips: dict[Hashable, int] = {}

    @property
    def declines_some(self) -> bool:
        return any(self._skips.values())

    def run(self, values: Sequence[Any], compiled: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        if may_be_checkpointed():
            return compiled()  # its two runs must be alike
        sizes = [(x.numel().bit_length(), x.dtype, x.device) for x in values if isinstance(x, Tensor)]
        key = torch.is_grad_enabled(), *sizes
        if self._skips.get(key):
            self._skips[key] -= 1
            return eager()
        _thread.gain = 0.0
        result = compiled()
        if _thread.gain < _ENTRY:
            self._skips[key] = _PATIENCE
        return result
