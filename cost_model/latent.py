"""Prices for the projections of latent attention, and the formula that says on which side of it they belong."""

from typing import NamedTuple

import sympy

from attnfuse.cost_model import pytorch
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.devices import Device, Host

_WIDE_HEADS = sympy.Rational(3, 2)  # on a GPU, what a multiply-add over the latent costs against one over a plain head


class Matrices(NamedTuple):
    """`heads` weights of `inputs` x `outputs`."""

    heads: int
    inputs: int
    outputs: int


def gain(
    queries: sympy.Expr, keys: sympy.Expr, latent: sympy.Expr, head: sympy.Expr, rope: sympy.Expr, on_gpu: bool
) -> sympy.Expr:
    """A multiple of the multiply-adds that absorbing saves one head, whose k and v have `head` projected channels."""
    ratio = _WIDE_HEADS if on_gpu else sympy.S.One
    expanded = keys * latent * head + queries * keys * (head + rope)
    absorbed = queries * latent * head + queries * keys * (2 * latent + rope) * ratio
    return (ratio.q * (expanded - absorbed)).expand()


def project(rows: int, weights: Matrices, itemsize: int, device: Device) -> Cost:
    """One batched product, in which each weight meets `rows` vectors."""
    heads, inputs, outputs = weights
    arithmetic = 2 * heads * rows * inputs * outputs / pytorch.matmul_rate(itemsize, device) / 1e6
    moved = heads * (inputs + rows) * outputs * itemsize / device.bandwidth / 1e6
    time = max(arithmetic, moved) + device.launch
    return Cost(around=time, host=Host.MATMUL * device.is_gpu)
