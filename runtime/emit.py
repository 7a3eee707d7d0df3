"""Writes a call that our kernels have won as operators. Each goes through `apply`, which runs it or adds a node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse.cost_model.choose import Offer
from attnfuse.ir.call import Call
from attnfuse.ir.evaluate import run
from attnfuse.ir.plan import LINE
from attnfuse.runtime.library import ops


def planned(call: Call, operator: str, offer: Offer) -> Call:
    """Returns the call with the summaries that its plans need.

    Each is made for tiles of one size, and so pins that size.
    """
    blocks, summaries = call.pins.blocks, []
    for part, plan in offer.plans.items():
        if summary := call.summary(part, plan, offer.kernel):
            blocks = blocks.having(part, plan)
            summaries.append(summary)
    return replace(call.pinning(kernel=operator, blocks=blocks), summaries=tuple(dict.fromkeys(summaries)))


def summaries(
    call: Call,
    captured: Sequence[Any],
    sizes: Sequence[Any],
    shape: Sequence[Any],
    device: torch.device,
    apply: Callable[..., Any] = run,
) -> list[Any]:
    """Makes the call's summaries.

    They read only the mask's own tensors and sizes, so layers that share a mask share them.
    """
    if not call.summaries:
        return []
    mask = call.attention.mask
    read = [
        apply(torch.ops.aten.detach.default, x) if at in mask.addends else x
        for at, x in enumerate(captured[: mask.count("load")])
    ]
    own = list(sizes[: mask.count("size")])
    return [apply(ops.summary.default, read, own, x.text, x.covers(shape), device) for x in call.summaries]


def in_lines(x: Tensor) -> Tensor:
    """Pads a mask's rows to a multiple of `LINE` elements, because Triton then reads its tiles ten times faster."""
    keys = x.shape[3]
    if x.shape[2] != 1 and keys != 1 and not statically_known_true(keys % LINE == 0):
        x = F.pad(x, (0, (keys + LINE - 1) // LINE * LINE - keys))
    return x.contiguous()


def compact(x: Tensor) -> Tensor:
    """Returns a mask without the repeats that `expand` made, unless each of those is owed a gradient."""
    for dim in range(0 if x.requires_grad else 3):
        if statically_known_true(x.stride(dim) == 0):
            x = x.narrow(dim, 0, 1)
    return x
