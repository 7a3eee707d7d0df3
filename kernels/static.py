"""What a kernel is compiled for. Triton's caches tell kernels apart by the `repr`, which must show every field."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import triton
import triton.language as tl

from attnfuse.ir.symbols import value_of


class _Constants:
    def __post_init__(self) -> None:
        if not triton.knobs.runtime.interpret:  # the compiler takes a bare attribute for a run-time value
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class TileStatic(_Constants):
    """The sizes of the tiles, and how they are multiplied and held."""

    block_q: int
    block_kv: int
    channels: int = 0
    value_channels: int = 0
    width: int = 0  # the channels, padded
    value_width: int = 0
    second: int = 0  # the channels of the second product, which `channels` leaves out
    second_width: int = 0
    value_second: int = 0  # those of a second piece of v, which `value_channels` then leaves out
    latent: bool = False  # the tile of k serves as v
    precision: str = "ieee"
    halves: bool = False  # the products take 16 bits, or 8
    bf16: bool = False
    narrowed: bool = False  # q comes in bf16 and is multiplied in fp16, to which 8 bits widen at a fifth of the cost
    fp8: bool = False  # both products take 8 bits
    quantised: bool = False  # and their operands have the scales of `ir/quantise.py`
    linear: bool = False  # and the logits are the score times a positive number
    stages: int = 0  # of a Gluon kernel: buffers for the tiles that stream by
    buffers: int = 0  # and for the tile that a program holds
    registers: int = 0  # of a consumer's thread
    spare: int = 0  # of a producer's
    overlaps: bool = False  # its forward does a tile's softmax while the values of the tile before are summed
    lazy: bool = False  # its forward raises a row's maximum only when the weights grow too large
    slab: int = 0  # the rows of a tile whose scores its backward holds at once


@dataclass(frozen=True, kw_only=True)
class MaskStatic(_Constants):
    """Which keys a row sees, and what becomes of a row that sees none."""

    lower: bool = False  # which parts of the mask exist
    upper: bool = False
    keep: bool = False
    sure: bool = False  # whether a survey has the bounds of `Summary.sure`
    diagonal: bool = False  # `Mask.is_diagonal`
    bits: bool = False  # the summary has those of `bits.py`
    overhangs: bool = True  # whether the last key tile may run past the keys
    overhangs_rows: bool = True  # and the last row tile past the queries
    one_loop: bool = False  # over full and edge tiles alike, with a branch
    muted: bool = False
    pivot: bool = False  # whether `ir/quantise.py` finds one
    repair: str = ""  # `Attention.repair`
    zero_if_empty: bool = False


@dataclass(frozen=True)
class LayoutStatic(_Constants):
    """Where the operands lie, and how they are addressed."""

    row_axes: int = 0  # bit a is set if batch axis a is one of them
    unit: int = 1  # elements that divide every stride but the channels'
    tma: bool = False
    tma_add: bool = False  # the copy engine also adds to dq
    varlen: bool = False
    query_offsets: int = 0  # their positions among the captured tensors
    key_offsets: int = 0
    cached: bool = False
    together: int = 1  # keys of a tile that lie in neighbouring slots of one page
    first: bool = False  # which ends of the cache are given
    stop: bool = False
    source: str = ""  # the argument that gives its pages
    bias: bool = False  # its tiles are fetched
    by_runs: bool = False  # a Gluon kernel has the copy engine fetch those, in all but a few tiles
    strip: bool = False  # from a strip of rows, as it goes by distance
    k_e5m2: bool = False  # of an operand in 8 bits: whether it has that format, and not e4m3
    v_e5m2: bool = False
    k_descale: bool = False  # which of the `Descales` there are
    v_descale: bool = False
    out_descale: bool = False


@dataclass(frozen=True)
class PassStatic(_Constants):
    """What one launch computes."""

    base2: bool = False  # whether the running maximum is kept in base 2, with the logits' scale folded in
    any_size: bool = False  # it is in base 2, and rows of large logits are not redone
    sink: bool = False
    dropout: bool = False
    unscaled: bool = False  # its scale is left out of the scores' gradients, and is part of the `constant_slope`
    split: bool = False  # programs share the keys of a row tile, or in a pass over keys the rows of a key tile
    checks: bool = False  # the grid ends in the programs of `checks.py`
    exact: bool = False  # a backward launch that serves only the repaired rows
    large: bool = False  # or only those of large logits
    constant_slope: bool = False  # whether d logit / d score is one number
    singular: bool = False  # the logit or its slope may be infinite or NaN on the zeros that pad a tile
    zero_sum: bool = True  # the gradients of a row's logits add up to 0
    fused: bool = False  # the dk and dv kernel also adds to dq
    ordered: bool = False  # and in the order of the keys
    sweep: int = -1  # the one piece of dk and of dv that a Gluon launch sums, if not all


@dataclass(frozen=True)
class Static:
    """The kernels call it `C`. No two of its parts have a field of the same name."""

    tile: TileStatic
    mask: MaskStatic = MaskStatic()
    layout: LayoutStatic = LayoutStatic()
    pass_: PassStatic = PassStatic()

    def having(self, **constants: Any) -> "Static":
        """A copy with these fields of its parts changed. It shares the other parts."""
        return _changed(self, **constants)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Triton asks for it at each launch."""
        return hash(repr(self))


@lru_cache(maxsize=4096, typed=True)
def _changed(static: Static, **constants: Any) -> Static:
    changes: dict[str, dict[str, Any]] = {}
    for name, value in constants.items():
        changes.setdefault(_PART_OF[name], {})[name] = value_of(value)  # no symbol may reach a later kernel
    return _unique(replace(static, **{part: replace(getattr(static, part), **new) for part, new in changes.items()}))


@lru_cache(maxsize=4096)
def _unique(static: Static) -> Static:
    """Equal ones are one object, which is quick to compare."""
    return static


_PART_OF = {field.name: part.name for part in fields(Static) for field in fields(part.type)}  # type: ignore[arg-type]
