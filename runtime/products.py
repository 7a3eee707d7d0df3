"""`rows_first_bmm`: a batched product whose result lies row by row, with the batch inside.

That is how a model wants the heads of an absorbed result. cuBLAS can write it so, where Inductor would add a copy.
"""

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnfuse.runtime.library import define


def _empty(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[1], a.shape[0], b.shape[2]).transpose(0, 1)


define("rows_first_bmm", "(Tensor a, Tensor b) -> Tensor", lambda a, b: torch.bmm(a, b, out=_empty(a, b)), _empty)
register_flop_formula(torch.ops.attnfuse.rows_first_bmm)(lambda a, b, **_: 2 * a[0] * a[1] * a[2] * b[2])
