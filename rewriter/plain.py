"""`mla_plain`: attention over a latent where our kernels cannot serve, as on a CPU.

It dissolves into PyTorch's own operators, which the next backend fuses and autograd differentiates.
"""

from torch import Tensor

from attnfuse.ir import evaluate
from attnfuse.rewriter.operators import OPERANDS, library
from attnfuse.rewriter.spec import loads


def _plain(q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[int], spec: str) -> Tensor:
    return evaluate.attend(loads(spec).record, q, k, v, tensors, sizes)


library.define(f"mla_plain({OPERANDS}) -> Tensor")
library.impl("mla_plain", _plain, "CompositeImplicitAutograd")
