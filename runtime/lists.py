"""Prepares the lists of keys that a caller of the sparse function gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import picks
from attnfuse.runtime import bind, modes


def _write(steps: Any, sizes: Sequence[int]) -> None:
    from attnfuse.kernels import lists

    lists.in_use(steps, sizes)


def in_use(indices: Tensor, lengths: Tensor | None, keys: int, kernels: bool) -> Sequence[Tensor]:
    """The entries of each row that name a key and lie within its length, moved to its front, and their count."""
    tensors = [indices] if lengths is None else [indices, lengths]
    if kernels and len(indices) and not torch.compiler.is_compiling() and modes.is_direct(tensors):
        return bind.unplanned(("lists",), _write, tensors, [keys], indices.device).run(*tensors)  # type: ignore[no-any-return]
    wanted = indices >= 0
    if lengths is not None:
        wanted = wanted & (torch.arange(indices.shape[1], device=indices.device) < lengths[:, None])
    return picks.listed(torch.where(wanted, indices, keys), keys, indices.shape[1], False)
