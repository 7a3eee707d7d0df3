"""Decides which calls run compiled.

Entering compiled code takes time, so a call that would gain less stays uncompiled.
"""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from attnfuse.cost_model.contest import LEAVE
from attnfuse.patching.watch import ModuleCall, Sighting, Watcher
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.report import Site
from attnfuse.runtime.checkpoints import may_be_checkpointed

_ENTRY = 120.0  # µs for the guards and wrappers: 100 to 115 for a ViT's and a Llama's attention, on one CPU core
_PATIENCE = 256  # calls until the next look, as a cache in an argument or in the module may be growing
_MOST_PATIENCE = 2048  # it doubles up to this, since a look takes 3 ms
_SCORES = 1 << 24  # a call that may have more is compiled unseen, as it might not fit otherwise
_thread = threading.local()


class Size(NamedTuple):
    """The size of a call's arguments."""

    kind: Hashable  # equal for calls of about one size
    largest: int


def is_weighed(options: Options) -> bool:
    """Returns whether the options leave it to us whether to compile a call."""
    return options.kernel == "auto" and options.then == "inductor" and not options.deterministic


def metered(compiled: Callable[..., Any], graph: fx.GraphModule, sites: Sequence[Site]) -> Callable[..., Any]:
    """Wraps `compiled` so that each call also adds up what it is predicted to gain at that call's sizes."""
    prices = [(site.candidates.get(LEAVE, math.inf), site.candidates[site.kernel]) for site in sites if site.kernel]
    gain = sum(before - after for before, after in prices)
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    hints = [(at, v.node.hint) for at, v in enumerate(values) if isinstance(v, torch.SymInt) and v.node.hint]

    def run(*args: Any) -> Any:
        growth = max([args[at] / hint for at, hint in hints], default=1.0)
        _thread.gain = getattr(_thread, "gain", 0.0) + gain * growth * max(growth, 1.0)
        return compiled(*args)

    return run


def _count(x: Tensor) -> int:
    """Returns the number of elements, or 0 if a tracer gives a symbol or a tensor for it, which must not be read."""
    return count if type(count := x.numel()) is int else 0


def _kind(values: Sequence[Any]) -> Hashable:
    given = [(_count(x).bit_length(), x.dtype, x.is_cuda) for x in values if isinstance(x, Tensor)]
    return torch.is_grad_enabled(), *given


def size_of(values: Sequence[Any]) -> Size:
    return Size(_kind(values), max([_count(x) for x in values if isinstance(x, Tensor)], default=0))


class Payoff:
    """Holds one module's verdicts on whether to compile, each for calls of about one size.

    Nothing is compiled for them until an eager one has shown enough at stake. Then the graph's own prices decide.
    """

    def __init__(self) -> None:
        self._skips: dict[Hashable, int] = {}  # 0 for those that run compiled
        self._patience: dict[Hashable, int] = {}
        self._seen: tuple[int, int] | None = None  # the scores of the latest eager call, and its largest argument

    @property
    def declines_some(self) -> bool:
        return any(self._skips.values())

    def judge(self, call: ModuleCall, sightings: Sequence[Sighting]) -> None:
        """Notes a verdict after a watched eager call. Where the GPU waits for the host, faster kernels gain nothing."""
        self._seen = sum(x.stake.scores for x in sightings), call.size.largest
        stake = sum(x.stake.time for x in sightings)
        waits = call.idle > 0 and not torch.is_grad_enabled() and stake < math.inf
        self._note(call.size.kind, 0.0 if waits else stake)

    def skips(self, values: Sequence[Any]) -> bool:
        """Whether a verdict against compiling holds for a call with these arguments, which it counts."""
        if (left := self._skips.get(kind := _kind(values), 0)) < 2 or may_be_checkpointed():
            return False
        self._skips[kind] = left - 1
        return True

    def run(self, values: Sequence[Any], compiled: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        """Runs a call that `skips` has not turned away, eagerly under watch or compiled, and updates the verdict."""
        if may_be_checkpointed():
            return compiled()  # its two runs must be alike
        if self._skips.get(kind := _kind(values)) != 0 and self._fits_eagerly(size := size_of(values)):
            return self._look(size, eager)
        _thread.gain = 0.0
        result = compiled()
        self._note(kind, _thread.gain)
        return result

    def _fits_eagerly(self, size: Size) -> bool:
        """Returns whether a call of this size is safe to run uncompiled.

        Scores grow at most with the square of the arguments.
        """
        if size.kind in self._skips:
            return True
        return self._seen is not None and self._seen[0] * size.largest**2 <= _SCORES * self._seen[1] ** 2

    def _look(self, size: Size, eager: Callable[[], Any]) -> Any:
        with Watcher[None](False) as watcher:
            result = watcher.call(call := ModuleCall(None, size), eager)
        self.judge(call, watcher.attentions())
        return result

    def _note(self, kind: Hashable, gain: float) -> None:
        if gain < _ENTRY:
            self._skips[kind] = self._patience[kind] = min(2 * self._patience.get(kind, _PATIENCE // 2), _MOST_PATIENCE)
        elif self._skips.get(kind) != 0:  # as after a long prompt, whose cache the next calls read
            self._skips = {other: min(skips, 1) for other, skips in self._skips.items()} | {kind: 0}
