"""Launch plans: what the cost model decides and the kernels obey."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BlockSizes:
    """Tile sizes that must be used. None leaves one to the cost model."""

    block_q: int | None = None
    block_kv: int | None = None


@dataclass(frozen=True)
class Plan:
    block_q: int  # rows of a tile
    block_kv: int  # keys of a tile
    warps: int = 4
    stages: int = 2
    splits: int = 1  # programs that share the keys of one row tile
    tma: bool = False  # load tiles with the copy engine, where it can address them
    section: int = 1  # batch items whose tiles run together, longest first


def padded(channels: int) -> int:
    """The width of the tile that holds a head of this size."""
    return max(16, 1 << (channels - 1).bit_length())


SUMMARY_HEADER = 4  # numbers before the list of tiles, in each record of a mask's summary


def summary_shape(shape: Sequence[Any], packed: Sequence[int], block_q: int, block_kv: int) -> list[Any]:
    """The shape of the summary of a mask over `shape`, which is (*batch, queries, keys) and may be symbolic."""
    *batch, rows, keys = shape
    for axis in packed:
        rows, batch[axis] = rows * batch[axis], 1
    return [*batch, (rows + block_q - 1) // block_q, SUMMARY_HEADER + (keys + block_kv - 1) // block_kv]
