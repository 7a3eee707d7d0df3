"""What a graph must work out for a sparse site: each query's list of keys."""

from typing import NamedTuple

import sympy
from torch import fx

from attnfuse.ir.expr import Expr

# They stand among the site's tensors for the lists, their lengths, and the picks themselves in order.
KEYS, COUNTS, PICKS = LISTED = "keys", "counts", "picks"


class Column(NamedTuple):
    """A part of a list, in which the index `KEY` is the place."""

    keys: Expr
    length: sympy.Expr


class Lists(NamedTuple):
    columns: tuple[Column, ...]  # the visible keys, perhaps repeated, and `end` in the place of any other
    picks: Column
    end: sympy.Expr
    axes: frozenset[int]  # the batch axes along which they vary
    tensors: tuple[fx.Node, ...]  # that the columns read
    sizes: tuple[sympy.Expr, ...]
