"""Launch plans: what the cost model decides and the kernels obey."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnfuse.ir.attention import Mask


@dataclass(frozen=True)
class BlockSizes:
    """Tile sizes that must be used. None leaves one to the cost model."""

    block_q: int | None = None
    block_kv: int | None = None
    block_q_dkv: int | None = None
    block_kv_dkv: int | None = None
    block_q_dq: int | None = None
    block_kv_dq: int | None = None

    def pinned(self) -> dict[str, int]:
        return {name: size for name, size in vars(self).items() if size is not None}

    def of(self, part: str) -> tuple[int | None, int | None]:
        """The sizes of one pass: "" for the forward, "_dkv" or "_dq"."""
        return getattr(self, f"block_q{part}"), getattr(self, f"block_kv{part}")


@dataclass(frozen=True)
class Plan:
    block_q: int  # rows of a tile
    block_kv: int  # keys of a tile
    warps: int = 4
    stages: int = 2
    splits: int = 1  # programs that share the keys of one row tile
    tma: bool = False  # load tiles with the copy engine, where it can address them
    section: int = 1  # batch items whose tiles run together, longest first
    gluon: bool = False  # Hopper's warp-specialised kernel, whose `warps` are those of its consumers
    buffers: int = 1  # in that kernel, for the tile that a program holds; with 2 the next one loads meanwhile
    resident: int = 1  # its programs on one multiprocessor
    fma: bool = False  # fp32 is multiplied without the tensor cores, whose three passes need a second copy of a tile

    def smaller(self) -> "Plan | None":
        """The next to try, if this one does not fit."""
        if self.block_kv > self.block_q:
            return replace(self, block_kv=self.block_kv // 2)
        if self.block_q > SMALLEST_TILE:
            return replace(self, block_q=self.block_q // 2)
        return None if self.fma else replace(self, fma=True)

    @property
    def checks_apart(self) -> bool:
        """Whether checking indices takes a launch: there is no merge, and an assertion would serialise its `wgmma`."""
        return self.splits == 1 and self.block_q >= 64


@dataclass(frozen=True)
class BackwardPlan:
    dkv: Plan
    dq: Plan | None  # None if the first pass also adds to dq, atomically


def padded(channels: int) -> int:
    """The width of the tile that holds a head of this size."""
    return max(16, 1 << (channels - 1).bit_length())


def leading(channels: int) -> int:
    """How many channels of q and k the first product takes. A second takes the rest, where padding would cost more."""
    half = padded(channels) // 2
    return half if half >= 128 and channels - half <= min(half // 2, 128) else channels


SMALLEST_TILE = 16  # the least side of a product
LINE = 16  # elements. Triton loads a tile of a captured tensor in vectors only if its rows are whole lines
ONE_SWEEP = 320  # the most channels of dk and dv together that the registers of the Gluon backward hold
SUMMARY_HEADER = 4  # numbers before the list of tiles, in each record of a mask's summary


def summary_shape(
    mask: "Mask", shape: Sequence[Any], packed: Sequence[int], plan: Plan, by_keys: bool = False
) -> list[Any]:
    """A mask's summary over `shape` = (*batch, queries, keys) has a record for each item and row tile, or key tile.

    It is stored flat, since under symbolic sizes a dimension that can be 1 would cost a guard.
    """
    *batch, rows, keys = shape
    for axis in packed:
        rows = rows * batch[axis]
    items = [size if axis in mask.axes and axis not in packed else 1 for axis, size in enumerate(batch)]
    row_tiles, key_tiles = ((n + block - 1) // block for n, block in ((rows, plan.block_q), (keys, plan.block_kv)))
    records, listed = (key_tiles, row_tiles) if by_keys else (row_tiles, key_tiles)
    return [*items, records, SUMMARY_HEADER + listed]
