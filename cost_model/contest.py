"""Ranks a site's candidates, and says when the ranking is too close to trust."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from attnfuse.cost_model import ours
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import Device

LEAVE = "unchanged"  # the candidate that leaves the source alone
PACKED, MLA, SPARSE, INDEXER = "packed_qkv", "mla", "sparse", "indexer"
OURS = (PACKED, MLA, *ours.KERNELS, SPARSE)  # the earlier one wins a tie
_PYTORCH = LEAVE, "sdpa"
_SDPA_MARGIN, _MEASURED_MARGIN = 1.03, 1.015  # as `Device.margin`
_SLACK = 0.7  # µs by which a predicted price may be off, however small the call
_HOST_SLACK = 4.0  # likewise, for the host's time
_HOST_WEIGHT = 4  # µs of the GPU that are worth one of the host

Factors = tuple[tuple[str, float], ...]  # for each candidate that was timed, its kernels' time over the predicted one


@dataclass(frozen=True)
class Contest:
    """A price is the device's time, since a user may capture any call in a CUDA graph.

    Or the host may set the pace. So unless the call is `replayed`, no candidate takes the place of one that the host
    would be through with sooner, unless it saves the GPU several times as much.
    """

    costs: Mapping[str, Cost]
    allowed: tuple[str, ...]
    device: Device
    replayed: bool
    factors: Factors = field(default=())

    def _cost(self, name: str) -> tuple[Cost, bool]:
        """And whether it rests on a trial. That of one of our kernels corrects all of them."""
        cost = self.costs[name]
        for timed, factor in self.factors:
            if timed == name or (timed in OURS and name in OURS):
                return replace(cost, kernels=cost.kernels * factor, doubt=0.0), True
        return cost, False

    @property
    def prices(self) -> dict[str, float]:
        return {name: self._cost(name)[0].time for name in self.costs}

    @property
    def measured(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.factors)

    def _with_margin(self, name: str, time: float, timed: bool) -> float:
        if name in _PYTORCH:
            return time if name == LEAVE else time * _SDPA_MARGIN + _SLACK * (LEAVE in self.allowed)
        return time * _MEASURED_MARGIN if timed else time * self.device.margin + _SLACK

    def merits(self) -> dict[str, float]:
        """The least wins. Each of PyTorch's candidates, and then each of ours, challenges PyTorch's best so far."""
        found, holder, clock = dict.fromkeys(self.allowed, float("inf")), None, 0.0
        for name in (name for name in (*_PYTORCH, *OURS, INDEXER) if name in found and name in self.costs):
            cost, timed = self._cost(name)
            found[name], host = self._with_margin(name, cost.time, timed), cost.host * self.device.host
            saved = found[holder] - found[name] if holder else 0.0
            if holder and host - clock > max(min(_HOST_SLACK, saved), saved / _HOST_WEIGHT, 0) and not self.replayed:
                found[name] = max(found[name], found[holder] + host - clock)
            if name in _PYTORCH and (holder is None or found[name] < found[holder]):
                holder, clock = name, max(cost.time, host)
        return found

    @property
    def winner(self) -> str:
        merits = self.merits()
        return min(merits, key=merits.__getitem__)

    def rivals(self) -> tuple[str, ...]:
        """The winner and those that would beat it if both prices were off by their doubt. None if there are no such.

        Of our kernels only the best takes part, as each would have to be compiled.
        """
        merits, best = self.merits(), self.winner
        mine = min((name for name in merits if name in OURS), key=merits.__getitem__, default=None)

        def might_win(name: str) -> bool:
            signs = {name: -1, best: 1}
            costs = {n: replace(c, kernels=c.kernels + signs.get(n, 0) * c.doubt) for n, c in self.costs.items()}
            found = replace(self, costs=costs).merits()
            return found[name] < found[best]

        close = [name for name in (*_PYTORCH, mine) if name in merits and (name == best or might_win(name))]
        return tuple(close) if len(close) > 1 else ()  # type: ignore[arg-type]
