"""Between flash-attn's layouts, [..., tokens, heads, size], and the operators', [batch, kv heads, group, ...].

A `direct` view is one `as_strided`, which halves the host's time. It is for eager calls whose gradient does not
pass through it, since its backward is slow, and a compiler may change the strides under it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_traced(x: Tensor) -> bool:
    """Whether `x` may hold no data, or what is done to it goes into a graph that may get other strides."""
    return x.is_meta or type(x) is not Tensor or torch._C._is_tracing() or get_proxy_mode() is not None


def _by_heads(x: Tensor, heads: int, lead: bool, direct: bool) -> Tensor:
    """With `lead`, a batch axis of size 1 is put in front."""
    shape = (1, *x.shape) if lead else x.shape
    group = shape[-2] // heads
    if not direct:
        return x.view(*shape[:-2], heads, group, shape[-1]).movedim((-3, -2), (1, 2))
    steps = (0, *x.stride()) if lead else x.stride()
    return x.as_strided(
        (shape[0], heads, group, *shape[1:-2], shape[-1]),
        (steps[0], steps[-2] * group, steps[-2], *steps[1:-2], steps[-1]),
    )


def arranged(
    queried: Sequence[Tensor], keyed: Sequence[Tensor], cached: bool, direct: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Tensors laid out as q is, and as k is. The first of `keyed` has all the kv heads; another may have just one."""
    heads, ragged = keyed[0].shape[-2], queried[0].ndim == 3
    return (
        [_by_heads(x, heads, ragged, direct) for x in queried],
        [_by_heads(x, x.shape[-2], ragged or cached, direct) for x in keyed],
    )


def restored(out: Tensor, rank: int, direct: bool) -> Tensor:
    """An operator's result, which lies in memory as flash-attn's does."""
    batch, kv_heads, group, tokens, size = out.shape
    shape = (batch, tokens, kv_heads * group, size)[-rank:]
    if not direct:
        return out.permute(0, 3, 1, 2, 4).view(shape)
    return out.as_strided(shape, (tokens * shape[-2] * size, shape[-2] * size, size, 1)[-rank:])
