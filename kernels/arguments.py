"""The tuples that the host gives the kernels, and `Env`, which the kernels give a program.

Triton flattens a tuple into parameters, in the order of its fields. None and an empty tuple take no parameter.
No field may be called `type` or `values`, which its own tuples have. In Triton 3.6, `+` drops the names of the
tuples inside its right operand.
"""

from typing import Any, NamedTuple


class Extent(NamedTuple):
    shape: Any  # of the batch axes
    queries: Any
    keys: Any
    rows: Any  # of one item
    plane: Any  # the rows of all items


class Layout(NamedTuple):
    sequences: Any  # of a varlen batch
    pages: Any  # of a cache
    slots: Any
    query_stride: Any = None  # of a varlen batch's offsets
    key_stride: Any = None


class Strides(NamedTuple):
    """By operand. An absent one has an empty tuple: beside a None, Triton 3.6 would lose the others' 1s."""

    q: tuple = ()
    k: tuple = ()
    v: tuple = ()
    out: tuple = ()
    grad: tuple = ()
    dq: tuple = ()
    dk: tuple = ()
    dv: tuple = ()
    q2: tuple = ()
    k2: tuple = ()
    dq2: tuple = ()
    dk2: tuple = ()
    bias: tuple = ()
    scales: tuple = ()
    summary: tuple = ()


class LaneStrides(NamedTuple):
    """For the Gluon backward, which takes its operands in pieces."""

    held: tuple  # those of k, then of v
    streamed: tuple  # of q, then of the result's gradient
    written: tuple  # the gradients of the held ones
    bias: tuple
    summary: tuple


class Scratch(NamedTuple):
    """The buffers of a forward pass. Any may be None."""

    summary: Any
    unfit: Any  # marks for the repair
    partial: Any  # the states of the splits
    stats: Any  # for the backward; `gradient.py` describes the planes
    lse: Any
    counter: Any  # of a Gluon kernel's tickets
    row_scales: Any = None  # these two are those of `sm90/quantise.py`
    key_scales: Any = None


class BackwardScratch(NamedTuple):
    stats: Any
    delta: Any
    summary: Any = None
    todo: Any = None  # marks the row tiles that a pass for repaired or large rows serves
    counter: Any = None  # of a Gluon kernel's tickets
    ticket: Any = None  # stands for the program's number, in the pass for rare rows
    progress: Any = None  # of each job of an ordered sum


class Env(NamedTuple):
    tensors: Any  # the captured ones
    numbers: Any  # their strides, then the sizes
    keys: Any  # of the sequence
    queries: Any
    fetched: Any = 0  # the tile of a bias
