"""The ranks among which PyTorch's `context_parallel` has dealt out the tokens, and what they exchange."""

import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse import compilers

_PYTORCHS = "torch.distributed.tensor.experimental._context_parallel._attention"


class Ranks(NamedTuple):
    """In the `balanced` order the tokens are cut into two parts for each rank, which takes one from either end.

    The tensors here have the batch first, and then the tokens.
    """

    group: str
    size: int
    rank: int
    balanced: bool

    def stacked(self, x: Tensor) -> Tensor:
        """That of every rank. Their gradients add up."""
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_gather_into_tensor(x.contiguous()[None], self.size, self.group))

    def swapped(self, x: Tensor) -> Tensor:
        """`x` has a part for each rank, and the result has one from each."""
        collectives, ones = torch.ops._c10d_functional, [1] * self.size
        return collectives.wait_tensor(collectives.all_to_all_single(x.contiguous(), ones, ones, self.group))

    def joined(self, parts: Tensor) -> Tensor:
        """The whole sequence in its true order, from the part of each rank."""
        if not self.balanced:
            return torch.cat(parts.unbind(), 1)
        early, late = parts.chunk(2, 2)
        return torch.cat([*early.unbind(), *late.unbind()[::-1]], 1)

    def dealt(self, whole: Tensor) -> Tensor:
        """The reverse of `joined`."""
        if not self.balanced:
            return whole.unflatten(1, (self.size, -1)).movedim(1, 0)
        parts = whole.unflatten(1, (2 * self.size, -1)).unbind(1)
        ends = [parts[at] for rank in range(self.size) for at in (rank, -1 - rank)]
        return torch.stack(ends).unflatten(0, (self.size, 2)).movedim(1, 2).flatten(2, 3)

    def gathered(self, x: Tensor) -> Tensor:
        return self.joined(self.stacked(x))

    def check_even(self, batch: int, tokens: int, device: torch.device | str) -> None:
        """Collectives of unlike sizes would hang. A graph does not wait for the answer, and so does not ask."""
        if not (torch.compiler.is_compiling() or compilers.is_faking()):
            found = self.stacked(torch.tensor([batch, tokens], device=device)).tolist()
            if any(each != [batch, tokens] for each in found) or (self.balanced and tokens % 2):
                raise ValueError(
                    f"attnfuse: under context parallelism the ranks have {found} rows and tokens; pad the sequence to "
                    f"a multiple of {2 * self.size}"
                )


def of_the_context() -> Ranks | None:
    """PyTorch keeps the mesh only in the function that it puts in the place of SDPA."""
    if not compilers.sdpa_is_hooked():
        return None
    hook: Any = F.scaled_dot_product_attention
    if "device_mesh" not in (names := hook.__code__.co_freevars):
        return None
    mesh = hook.__closure__[names.index("device_mesh")].cell_contents
    balanced = sys.modules[_PYTORCHS]._cp_options.enable_load_balance
    return Ranks(mesh.get_group().group_name, mesh.size(), mesh.get_local_rank(), balanced)
