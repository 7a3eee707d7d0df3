"""Launch plans: what the cost model decides and the kernels obey."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

PASSES = "forward", "dkv", "dq"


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
        """Returns the queries and the keys of a tile in one of the `PASSES`."""
        rows, keys = _names(part)
        return getattr(self, rows), getattr(self, keys)

    def having(self, part: str, plan: "Plan") -> "BlockSizes":
        return replace(self, **dict(zip(_names(part), (plan.block_q, plan.block_kv), strict=True)))


def _names(part: str) -> tuple[str, str]:
    return ("block_q", "block_kv") if part == "forward" else (f"block_q_{part}", f"block_kv_{part}")


@dataclass(frozen=True)
class Pins:
    """What is settled of how a call runs. The rest is left to the cost model.

    `kernel` is the name of an operator, or "auto" for a choice that is yet to be made, or "sdpa" for PyTorch's SDPA
    wherever that is right, or "plain" for the reference in operators that a compiler and autograd can see.
    """

    kernel: str = "cheapest"
    family: str = ""  # "portable", or "sm90" or "fp8" wherever that serves
    blocks: BlockSizes = BlockSizes()
    splits: int = 0  # of the keys
    shares: int = 0  # of the rows, in the backward's pass over keys
    backward: Literal["", "two passes", "fused"] = ""  # the last, wherever a family has it
    reproducible: bool = False  # whether the backward must sum in a fixed order, as a `deterministic` one does too
    deterministic: bool = False
    cuda_graphs: bool = False  # known to be replayed, so that the host's time does not count
    stands_in: bool = False  # for an uncompiled call of SDPA, which may keep it, with gradients and dropout too
    quantises: bool = False  # whether operands of 16 bits may be rounded to 8 (`ir/quantise.py`). Never with gradients
    lengths: Literal["fixed", "varying", "growing"] = "fixed"  # if "growing", each step brings a new count of keys

    @property
    def in_order(self) -> bool:
        return self.reproducible or self.deterministic


@dataclass(frozen=True)
class Plan:
    block_q: int  # rows of a tile
    block_kv: int  # keys of a tile
    warps: int = 4
    stages: int = 2
    splits: int = 1  # programs that share the keys of one row tile; in a pass over keys, the rows of one key tile
    tma: bool = False  # load tiles with the copy engine, where it can address them
    section: int = 1  # batch items whose tiles run together, longest first
    family: str = "portable"  # or "sm90", whose kernels are warp-specialised: `warps` are those of the consumers
    buffers: int = 1  # in those, for the tile that a program holds; with 2 the next one loads meanwhile
    resident: int = 1  # its programs on one multiprocessor
    abreast: int = 0  # if its fused backward sums dq in a fixed order: the items of k whose jobs take turns
    fma: bool = False  # fp32 is multiplied without the tensor cores, whose three passes need a second copy of a tile
    fp8: bool = False  # both products take 8 bits

    def smaller(self) -> "Plan | None":
        """Returns the next plan to try if this one does not fit, or None if there is none."""
        if self.block_kv > self.block_q:
            return replace(self, block_kv=self.block_kv // 2)
        if self.block_q > SMALLEST_TILE:
            return replace(self, block_q=self.block_q // 2)
        return None if self.fma else replace(self, fma=True)

    @property
    def checks_apart(self) -> bool:
        """Whether checking indices takes a launch: there is no merge, and an assertion would serialise its `wgmma`."""
        return self.splits == 1 and self.block_q >= 64


Plans = Mapping[str, Plan]  # by pass. In a backward with none for "dq", the other adds to dq too


def padded(channels: int) -> int:
    """The width of the tile that holds a head of this size."""
    return max(16, 1 << (channels - 1).bit_length())


def leading(channels: int) -> int:
    """How many channels of q and k the first product takes. A second takes the rest, where padding would cost more."""
    half = padded(channels) // 2
    return half if half >= 128 and channels - half <= min(half // 2, 128) else channels


def pieces(channels: int) -> tuple[int, ...]:
    """The channels of the one or two tiles in which the Gluon kernels hold a head. A tile's width is a power of two."""
    half = padded(channels) // 2
    return (half, channels - half) if channels > WIDEST_PIECE or 2 * padded(channels - half) <= half else (channels,)


WIDEST_PIECE = 256  # of one product, and of one copy
SMALLEST_TILE = 16  # the least side of a product
LINE = 16  # elements. Triton loads a tile of a captured tensor in vectors only if its rows are whole lines
ONE_SWEEP = 320  # the most channels of gradients that a warpgroup of the Gluon backward holds
BITS_REACH = 4096  # positions in edge tiles for which a record of a summary may have the mask's bits
SUMMARY_HEADER = 4  # numbers before the list of tiles, in each record of a mask's summary
