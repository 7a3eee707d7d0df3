"""Prices for an indexer's scores. `topk` costs both candidates alike, and is left out."""

from typing import NamedTuple

from attnfuse.cost_model import pytorch
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import Device, Host
from attnfuse.ir.indexer import tile
from attnfuse.ir.plan import padded

_SHARE = {
    2: 0.75,
    4: 0.08,
}  # of the rate of a large product in 16 bits, by the operands' bytes. That of fp32 is an estimate


class Sizes(NamedTuple):
    items: int
    heads: int
    queries: int
    keys: int
    channels: int

    @property
    def scores(self) -> int:
        return self.items * self.heads * self.queries * self.keys


def source(x: Sizes, itemsize: int, device: Device) -> Cost:
    """At its best: each head's scores are written once and read once."""
    time = 2 * x.scores * (x.channels / pytorch.matmul_rate(itemsize, device) + itemsize / device.bandwidth) / 1e6
    return Cost(around=time + 2 * device.launch, host=Host.MATMUL + 2 * Host.POINTWISE)


def ours(x: Sizes, itemsize: int, deterministic: bool, device: Device) -> Cost:
    """With no tile taken to be hidden."""
    width = padded(x.channels)
    queries, heads, keys = tile(x.queries, x.heads, width * itemsize, deterministic)
    programs = x.items * -(-x.queries // queries) * -(-x.keys // keys)
    work = max(programs, device.multiprocessors) * queries * keys * -(-x.heads // heads) * heads
    arithmetic = 2 * work * width / (_SHARE[itemsize] * pytorch.matmul_rate(2, device))
    moved = x.items * (x.keys * (4 * x.queries + x.channels * itemsize) + x.queries * x.heads * x.channels * itemsize)
    time = max(arithmetic, moved / device.bandwidth) / 1e6 + device.launch
    return Cost(kernels=time, host=Host.OPERATOR + Host.LAUNCH + 3 * Host.POINTWISE)  # it picks in Python
