"""FLOPs, bytes and work items as sympy expressions of a problem's sizes, and the same compiled to plain functions."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter

import sympy
from sympy import Max, Min, ceiling

from attnfuse.cost_model.problem import Problem

_SIZES = sympy.symbols("items group queries keys channels value_channels itemsize low high edges latent second sharing")
items, group, queries, keys, channels, value_channels, itemsize, low, high, edges, latent, second, sharing = _SIZES
_SIZES += (kv_itemsize := sympy.Symbol("kv_itemsize"),)
_sizes_of = attrgetter(*map(str, _SIZES))
block_q, block_kv, packed = _TILE = sympy.symbols("block_q block_kv packed")  # packed: group members that are rows


def _triangle(side: sympy.Expr) -> sympy.Expr:
    return Max(side, 0) * (Max(side, 0) + 1) / 2


def _at_or_under(diagonal: sympy.Expr) -> sympy.Expr:
    """The count of pairs with key - query <= diagonal."""
    rows = _triangle(diagonal + queries) - _triangle(diagonal)
    return rows - _triangle(diagonal + queries - keys) + _triangle(diagonal - keys)


PAIRS = Max(_at_or_under(high) - _at_or_under(low - 1), 0)  # of one head, inside the band
FLOPS = 2 * items * group * PAIRS * (channels + value_channels)
KEYS_IN_BAND = Max(Min(keys, high + queries) - Max(0, low), 0)
_KEY_BYTES = (channels - second + second / sharing + (1 - latent) * value_channels) * kv_itemsize  # for each item
KV_BYTES = items * KEYS_IN_BAND * _KEY_BYTES
BYTES = KV_BYTES + items * group * queries * (channels + value_channels) * itemsize
# The least that a backward needs: the scores again, and two products over the channels of each of k and v.
BACKWARD_FLOPS = 2 * items * group * PAIRS * (3 * channels + 2 * value_channels)
# It reads q, k, v, the result and its gradient, and writes three gradients: those of hidden keys too.
BACKWARD_BYTES = (
    KV_BYTES + items * keys * _KEY_BYTES + 2 * items * group * queries * (channels + value_channels) * itemsize
)

ROW_TILES = items * group / packed * ceiling(queries * packed / block_q)
_OVERHANG = edges * Min(block_q, queries) / 2  # keys that a tile visits beyond those of its average row
STEPS = Max(1, Min(ceiling(keys / block_kv), (PAIRS / queries + _OVERHANG) / block_kv + Max(0, 1 - edges)))
MOST_STEPS = Max(1, ceiling(Min(keys, high - low + block_q) / block_kv))


@cache
def _compiled(formula: sympy.Expr) -> Callable[..., float]:
    return sympy.lambdify((*_SIZES, *_TILE), formula, "math")


def evaluate(formula: sympy.Expr, problem: Problem, tile: tuple[int, int, int] = (1, 1, 1)) -> float:
    """`tile` is (block_q, block_kv, packed)."""
    return _compiled(formula)(*_sizes_of(problem), *tile)


def mean_steps(problem: Problem, tile: tuple[int, int, int]) -> float:
    """`STEPS`, but counted where there are so few row tiles that rounding to whole key tiles matters."""
    rows, columns, packed = tile
    if not problem.edges or packed > 1 or not rows < problem.queries <= 32 * rows:
        return evaluate(STEPS, problem, tile)
    firsts, total = range(0, problem.queries, rows), 0
    for first in firsts:
        stop = min(min(first + rows, problem.queries) + problem.high, problem.keys)
        total += max(-(-stop // columns) - max(first + problem.low, 0) // columns, 1)
    return total / len(firsts)


def total(formula: sympy.Expr, problem: Problem, tile: tuple[int, int, int] = (1, 1, 1)) -> float:
    """For a formula that grows with the items, over a problem that may be uneven."""
    return sum(evaluate(formula, part, tile) for part in problem.parts())
