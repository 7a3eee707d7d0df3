"""Masks that a table of blocks mostly decides, as a `BlockMask` does. Their summary need not look at every score."""

from functools import lru_cache

import torch

from attnfuse.ir.attention import Mask
from attnfuse.ir.build import apply, both, rebuild
from attnfuse.ir.expr import FALSE, KEY, QUERY, TRUE, Expr, const, count, index, transform
from attnfuse.ir.plan import SMALLEST_TILE

_AXES = frozenset((QUERY, KEY))


def is_blocked(expr: Expr) -> bool:
    """Returns whether the expression is constant within each square of the smallest tile size."""
    if expr.op == "floordiv" and expr.args[0].op == "index" and expr.args[1].is_const:
        return expr.axes.isdisjoint(_AXES) or expr.args[1].value % SMALLEST_TILE == 0
    return expr.value not in _AXES if expr.op == "index" else all(map(is_blocked, expr.args))


def _by_blocks(test: Expr, finer: Expr) -> Expr:
    """Returns the test with `finer` in the place of each term that varies within a block."""
    if test.op in ("and", "or"):
        return apply(test.op, torch.bool, *(_by_blocks(arg, finer) for arg in test.args))
    return test if is_blocked(test) else finer


@lru_cache(maxsize=256)
def by_blocks(mask: Mask) -> Mask | None:
    """Returns a coarser mask, which keeps the blocks where `mask` may keep a key and is clear where `mask` surely is.

    It returns None if the blocks do not decide both.
    """
    if mask.keep is None or mask.clear is None or mask.lower or mask.upper:
        return None
    keep, clear = _by_blocks(mask.keep, TRUE), _by_blocks(mask.clear, FALSE)
    return Mask(keep=keep, clear=clear) if keep.axes & clear.axes >= _AXES else None


@lru_cache(maxsize=256)
def sampled(mask: Mask, steps: tuple[int, int], overhangs: bool) -> Mask:
    """Samples a mask from `by_blocks` on a grid with these `steps` of queries and keys.

    If the grid `overhangs` the keys, its last key is not clear.
    """
    moved = {
        index(axis): apply("mul", torch.int64, index(axis), const(n))
        for axis, n in zip((QUERY, KEY), steps, strict=True)
    }
    keep, clear = (transform(x, lambda node, args: moved.get(node) or rebuild(node, args)) for x in mask.parts)
    inside = apply("lt", torch.bool, apply("add", torch.int64, index(KEY), const(1)), count(KEY))
    return Mask(keep=keep, clear=both(clear, inside) if overhangs else clear)
