"""The tiles of the portable kernels, and the shared memory that they take.

Rates and overheads were fitted to runs on an H100, but for the smallest tiles and the backward's widest heads, which
are estimates.
"""

from collections.abc import Iterator
from dataclasses import replace

from attnfuse.cost_model import formulas
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.tiles import WIDEST_HEAD, Sides, Tile, key_width, split_counts, width
from attnfuse.ir.plan import Pins, Plan, padded

NAME, PREFIX = "portable", ""


def _tile(block_q: int, block_kv: int, warps: int, stages: int, rate: float, overhead: float, tma: bool = True) -> Tile:
    return Tile(Plan(block_q, block_kv, warps, stages, tma=tma), rate, overhead)


# By bytes of an element, then by the widest head that the tiles serve.
Table = dict[int, dict[int, list[Tile]]]
FLASH: Table = {
    2: {
        32: [_tile(64, 64, 4, 3, 340, 3.2)],
        64: [_tile(64, 64, 4, 3, 477, 3.2), _tile(64, 32, 4, 3, 387, 3.1)],
        128: [_tile(128, 64, 4, 2, 615, 2.7), _tile(64, 64, 4, 3, 565, 2.6), _tile(64, 32, 4, 3, 485, 3.0)],
        192: [_tile(128, 64, 8, 3, 555, 2.7), _tile(64, 64, 4, 2, 505, 2.7), _tile(64, 32, 4, 2, 440, 4.0)],
        256: [_tile(128, 64, 8, 2, 600, 2.7), _tile(64, 32, 4, 2, 480, 4.0), _tile(32, 32, 4, 2, 170, 3.0)],
        512: [_tile(64, 32, 8, 2, 205, 3.0), _tile(32, 32, 4, 2, 170, 3.0), _tile(16, 16, 4, 2, 60, 3.0)],
    },
    4: {
        64: [_tile(128, 64, 8, 2, 55, 1.5), _tile(64, 64, 4, 2, 49, 1.5), _tile(32, 32, 4, 2, 35, 1.5, False)],
        128: [_tile(32, 32, 4, 2, 40, 1.5, False), _tile(16, 32, 4, 2, 31, 1.5, False)],
        256: [_tile(16, 32, 4, 2, 30, 1.5, False), _tile(16, 16, 4, 2, 20, 1.5, False)],
        512: [_tile(16, 16, 4, 1, 10, 1.5, False)],
    },
}
_FP32_BACKWARD = {
    64: [_tile(32, 32, 4, 2, 36, 1.5, False)],
    128: [_tile(32, 32, 4, 2, 33, 1.5, False), _tile(16, 32, 4, 2, 27, 1.5, False)],
    512: [_tile(16, 16, 4, 2, 12, 1.5, False)],
}
DKV: Table = {
    2: {
        64: [_tile(32, 64, 4, 3, 470, 3.0), _tile(64, 64, 4, 3, 480, 3.0)],
        128: [_tile(64, 64, 4, 2, 608, 0.7), _tile(32, 64, 4, 3, 547, 1.6)],
        192: [_tile(32, 64, 4, 3, 565, 1.6), _tile(32, 32, 4, 2, 195, 1.0)],
        256: [_tile(64, 64, 8, 2, 384, 0.7), _tile(32, 32, 4, 2, 40, 1.0)],  # the second spills
        512: [_tile(16, 32, 8, 2, 80, 1.0), _tile(16, 16, 4, 2, 50, 1.0)],
    },
    4: _FP32_BACKWARD,
}
DQ: Table = {
    2: {
        64: [_tile(64, 64, 4, 3, 650, 3.0), _tile(64, 32, 4, 3, 633, 5.8)],
        128: [_tile(128, 64, 8, 3, 800, 5.5), _tile(64, 64, 4, 2, 593, 0.6)],
        192: [_tile(128, 64, 8, 3, 700, 5.5), _tile(64, 32, 4, 3, 570, 5.0)],
        256: [_tile(128, 32, 8, 3, 668, 5.0), _tile(64, 64, 4, 2, 490, 1.0), _tile(32, 32, 4, 2, 170, 1.0)],
        512: [_tile(64, 16, 8, 3, 136, 1.0), _tile(32, 32, 8, 2, 100, 1.0), _tile(16, 16, 4, 2, 50, 1.0)],
    },
    4: _FP32_BACKWARD,
}
FUSED: Table = {
    2: {
        64: [_tile(64, 64, 4, 3, 363, 2.0)],
        128: [_tile(32, 64, 4, 3, 335, 1.0)],
        256: [_tile(32, 64, 8, 2, 195, 1.0)],
        512: [_tile(16, 16, 4, 2, 35, 1.0)],
    },
    4: _FP32_BACKWARD,
}
# For a latent of 512 in half precision. One program fills a multiprocessor's shared memory, or two of the second kind.
LATENT = [
    Tile(Plan(16, 64, 4, 3), 184, 5.0, 1.6),
    Tile(Plan(16, 32, 4, 3), 185, 7.0, 1.3),
    Tile(Plan(64, 64, 8, 2), 318, 4.5, 3.7),
]
# Where lengths are data: rows, warps, stages, then the share of `flash`'s rate, the overhead and the latency.
_UNEVEN = (
    (16, 4, 2, 0.62, 3.3, 1.64),
    (16, 4, 3, 0.56, 5.1, 1.19),
    (32, 4, 3, 0.22, 0.6, 1.65),
    (64, 4, 3, 0.52, 3.4, 1.10),
    (128, 8, 3, 0.60, 3.0, 1.02),  # pays by 6% for a lone chunk, and loses as much with decodes beside it
)
_BYTES = 900, 20.0, 0.6  # the rate, the overhead and the latency of a decode step over 8 bits
_WITHOUT_TMA = 0.93  # of the rate with it
_GATHERED = 0.6  # likewise, for keys that are read row by row from a cache, or widened from 8 bits
_HALVED, _FMA = 0.8, 0.25  # estimates of the same, for half of a tile, and for fp32 without the tensor cores


def forward(kernel: str, problem: Problem, device: Device, pins: Pins) -> list[Tile]:
    sides = pins.blocks.of("forward")
    if kernel == "flash":
        return offer(FLASH, problem, device, sides, "forward")
    return resolve(list(_split_tiles(problem, device, pins.splits)), problem, device, sides, "forward")


def by_keys(problem: Problem, device: Device, pins: Pins, fused: bool) -> list[Tile]:
    if fused and (problem.second or pins.in_order):
        return []
    return offer(FUSED if fused else DKV, problem, device, pins.blocks.of("dkv"), "dkv")


def by_rows(problem: Problem, device: Device, pins: Pins) -> list[Tile]:
    """Every family's second pass."""
    return offer(DQ, problem, device, pins.blocks.of("dq"), "dq")


def over_picks(problem: Problem) -> dict[str, Tile]:
    """The backward's, by pass. In one pass, dq and a key tile's dk must fit in registers together."""
    line = width(problem) * problem.itemsize
    if problem.itemsize == 2 and line > 256 and (rows := min(padded(problem.group * problem.queries), 128)) >= 64:
        return {part: Tile(Plan(rows, 64, rows // 16, 3), 3.0 * rows, 2.0) for part in ("dq", "dkv")}
    rows = min(padded(problem.group * problem.queries), 64 if line <= 512 else 32 if line <= 1280 else 16)
    plan = Plan(rows, 32 if line <= 1280 else 16, 8 if line > 256 else 4, 2)
    return {"dkv": Tile(plan, (2.5 if problem.itemsize == 2 else 0.5) * rows, 2.0)}


def _split_tiles(problem: Problem, device: Device, pinned: int) -> Iterator[Tile]:
    line = padded(width(problem)) * problem.itemsize
    fastest = measured(FLASH, problem)[0].rate * (1 if problem.itemsize == 2 else 0.75)
    tallest = max(16, min(64, 32768 // (line * problem.itemsize)))
    block_q, block_kv = min(padded(problem.group * problem.queries), tallest), max(16, min(64, 16384 // line))
    row_tiles = formulas.total(formulas.ROW_TILES, problem, (block_q, block_kv, problem.group))
    for splits in split_counts(problem, block_q, block_kv, device, pinned):
        if problem.latent and problem.itemsize == 2 and width(problem) >= 512:
            yield from (tile._replace(plan=replace(tile.plan, splits=splits)) for tile in LATENT)
        elif problem.fp8_kv and block_q == 16 and line <= 512:
            # Four such programs share a multiprocessor. A last wave that is half empty costs a third of the time.
            if pinned or splits == 1 or not 1 < row_tiles * splits / (4 * device.multiprocessors) < 1.8:
                yield Tile(Plan(16, block_kv, 2, 3, splits), *_BYTES)
        elif problem.uneven:
            heights = {16: (16,), 32: (32, min(64, tallest)), 64: (64, 128 if line <= 256 else 64)}[block_q]
            for rows, warps, stages, share, overhead, latency in (row for row in _UNEVEN if row[0] in heights):
                yield Tile(Plan(rows, block_kv, warps, stages, splits), fastest * share, overhead, latency)
        else:
            # A fourth stage keeps more bytes in flight, and leaves a smaller last wave when there are several.
            few = row_tiles * splits <= 2 * device.multiprocessors and line >= 256 and block_q == 16
            few |= block_q == 64 and row_tiles * splits > device.multiprocessors  # two programs then share each
            share = {16: 0.3, 32: 0.4, 64: 0.8}[block_q] if problem.itemsize == 2 else 0.8
            yield Tile(Plan(block_q, block_kv, 4, 3 if few else 4, splits), fastest * share, 1.5)


def shared_memory(problem: Problem, plan: Plan, device: Device, part: str = "forward", fused: bool = False) -> int:
    """For one of the passes. Fitted to what Triton allocates."""
    keys, values = key_width(problem), padded(problem.value_channels)
    back = part != "forward"
    both = keys + values * (back or not problem.latent)
    held, streamed = (plan.block_kv, plan.block_q) if part == "dkv" else (plan.block_q, plan.block_kv)
    size = held * (both if back else keys) + problem.program_tiles * held * streamed * (plan.stages - 1)
    if device.has_wgmma:  # tiles too short for its asynchronous products are read into registers, which frees a buffer
        size += max(plan.stages - (not back and held < 64 and problem.itemsize == 2), 1) * streamed * both
    elif device.tensor_memory and held >= 64:
        transposed = {"forward": 2 * values * problem.latent, "dkv": both, "dq": keys}[part]
        size += streamed * (plan.stages * both + transposed)
    else:
        size += max(plan.stages - 1, back) * streamed * both + _scratch(problem, plan, part, fused)
    return size * problem.itemsize


def _scratch(problem: Problem, plan: Plan, part: str, fused: bool) -> int:
    """Of `mma.sync`, whose factors pass through shared memory into registers. In fp32 each is cut in two for that."""
    rows, columns, keys, values = plan.block_q, plan.block_kv, key_width(problem), padded(problem.value_channels)
    widest, single = max(padded(problem.channels - problem.second), values), plan.stages == 1
    if plan.fma and problem.itemsize == 4:
        return columns * (keys * fused if part != "forward" else widest)
    if problem.itemsize == 2:
        if part != "forward":
            return max((1 + (part == "dkv")) * rows * columns, single * rows * widest, fused * columns * keys)
        return rows * columns + single * columns * widest * (1 + problem.latent)
    if part == "dkv":
        return (columns + rows * (rows != columns)) * widest + 2 * fused * columns * keys
    if part == "dq":
        return rows * (widest if single else keys + values)
    return rows * keys + columns * widest + 2 * rows * columns * (rows < 64 and not single)


def measured(table: Table, problem: Problem) -> list[Tile]:
    return next(
        found for widest, found in table[problem.itemsize].items() if min(width(problem), WIDEST_HEAD) <= widest
    )


def offer(table: Table, problem: Problem, device: Device, sides: Sides, part: str) -> list[Tile]:
    """The tiles of a table that suit a problem, with and without TMA."""
    found = []
    for tile in measured(table, problem):
        plan = tile.plan
        if part == "dkv":  # tiles that leave no register to spare spill under a program, or a mask that branches
            crowded = plan.block_q * plan.block_kv * width(problem) == 64 * 64 * 128 and plan.warps == 4
            busy = problem.program or problem.varlen or (problem.summary and not problem.program_tiles)
        else:
            crowded = plan.block_q * width(problem) >= 4096 * plan.warps and width(problem) <= 128
            busy = problem.program_tiles or problem.summary or problem.dropout
        if crowded and busy:
            continue
        if problem.cached or problem.fp8_kv:
            found += [tile._replace(plan=replace(plan, tma=False), rate=tile.rate * _GATHERED)] * (not crowded)
            continue
        if plan.tma and device.has_wgmma:
            found.append(tile)
        if not (crowded and plan.tma and device.has_wgmma):
            found.append(tile._replace(plan=replace(plan, tma=False), rate=tile.rate * _WITHOUT_TMA**plan.tma))
    return resolve(found, problem, device, sides, part, table is FUSED)


def resolve(
    offered: list[Tile],
    problem: Problem,
    device: Device,
    sides: Sides,
    part: str,
    fused: bool = False,
) -> list[Tile]:
    """The one place where pinned sizes meet the defaults: a size that is not pinned is the offered tile's own.

    A tile keeps as many of its stages as shared memory holds. If that is none, it shrinks, or is dropped if it is
    pinned. The very smallest is kept in any case, as a launch can still cut v.
    """
    plans = [replace(t.plan, block_q=sides[0] or t.plan.block_q, block_kv=sides[1] or t.plan.block_kv) for t in offered]
    exact = [tile for tile, plan in zip(offered, plans, strict=True) if tile.plan == plan]
    resized = [
        Tile(
            replace(plan, warps=8 if max(plan.block_q, plan.block_kv) >= 128 else plan.warps), 0.8 * t.rate, t.overhead
        )
        for t, plan in zip(offered, plans, strict=True)
    ]

    def fit(tile: Tile) -> Tile | None:
        for stages in range(tile.plan.stages, 0, -1):
            plan = replace(tile.plan, stages=stages)
            if shared_memory(problem, plan, device, part, fused) <= device.shared_memory:
                return tile._replace(plan=plan, rate=tile.rate * 0.8 ** (tile.plan.stages - stages))
        if any(sides) or device.has_wgmma:  # the tables have Hopper's smaller tiles, with their measured rates
            # A pin is refused only if its operands alone are too large. The rest is for the compiler to say.
            bare = shared_memory(problem, plan, replace(device, capability=90), part) <= device.shared_memory
            return tile._replace(plan=plan, rate=tile.rate * 0.8**tile.plan.stages) if bare else None
        if (smaller := tile.plan.smaller()) is None:
            return tile._replace(plan=plan)
        return fit(Tile(smaller, tile.rate * (_FMA if smaller.fma else _HALVED), tile.overhead))

    return [found for tile in exact or resized if (found := fit(tile))]
