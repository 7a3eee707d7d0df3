"""PyTorch's `scaled_dot_product_attention`, in our kernels where that is predicted to be faster by the clock.

Whatever they do not serve goes to PyTorch's own function as it came, so that bad arguments get its errors.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from attnfuse import compilers, door
from attnfuse.cost_model.tiles import WIDEST_HEAD
from attnfuse.functional.arguments import FLOATS, autocast, broadcasts, quantises
from attnfuse.ir import describe
from attnfuse.ir.attention import Mask
from attnfuse.ir.build import apply
from attnfuse.ir.call import Call
from attnfuse.ir.describe import GROUP, Broadcast, Leaves, broadcast_of
from attnfuse.ir.expr import const
from attnfuse.ir.plan import Pins
from attnfuse.runtime import bind, dispatch, eager, modes
from attnfuse.runtime.dispatch import uses_kernels
from attnfuse.runtime.eager import replayed
from attnfuse.runtime.emit import compact

_SDPA = torch._C._nn.scaled_dot_product_attention
_NUMBERS = float, int, torch.SymFloat


@lru_cache(maxsize=256)
def _call(dtype: torch.dtype, numbers: tuple, mask: Broadcast, is_bias: bool, by_heads: bool, kernel: str) -> Call:
    """Describes an SDPA call. `numbers` are the scale, the dropout, whether it is causal, and whether it may quantise.

    A mask that `is_bias` is only added, and gets no summary of hidden tiles.
    """
    (scale, dropout, causal, quantises), wide = numbers, torch.promote_types(dtype, torch.float32)
    logits, load = describe.scaled(dtype, const(scale, wide)), Leaves().broadcast(mask)
    logits = apply("add", wide, logits, load) if load and is_bias else logits
    band = describe.band(None, const(0) if causal else None)
    attention = describe.attention(logits, band, const(dropout, torch.float64) if dropout else None)
    if load and load.dtype == torch.bool:
        attention = describe.keeping(attention, load)
    elif load:
        attention = attention if is_bias else describe.adding(attention, load, torch.finfo(dtype).min)
        attention = describe.hiding_as_added(attention, Mask(), None)
    attention = replace(attention, order=describe.BY_HEADS) if by_heads else attention
    pins = Pins(kernel, quantises=quantises, lengths="varying")
    return Call(attention, GROUP, pins, "heads", by_heads=((0, 1),) if load else (), seeded=False)


@modes.constant
def _text(*args: Any) -> str:
    return _call(*args).text


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _cast(query: Any, key: Any, value: Any, mask: Any) -> list[Any]:
    return [autocast(x) for x in (query, key, value, *([] if mask is None else [mask]))]


def _serves(tensors: Sequence[Any], dropout: Any, causal: Any, scale: Any, grouped: Any) -> bool:
    q, k, v, *masks = tensors
    if not all(type(x) in modes.PLAIN and not x.is_nested and x.layout == torch.strided for x in tensors):
        return False
    if not (isinstance(dropout, _NUMBERS) and 0 <= dropout < 1 and type(causal) is type(grouped) is bool):
        return False
    if not (scale is None or (isinstance(scale, _NUMBERS) and -math.inf < scale < math.inf)):
        return False
    if q.dtype not in FLOATS or not q.dtype == k.dtype == v.dtype or any(x.device != q.device for x in tensors):
        return False
    if min(q.ndim, k.ndim) < 2 + grouped or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        return False
    if not (q.numel() and v.numel() and max(q.shape[-1], v.shape[-1]) <= WIDEST_HEAD and uses_kernels(q)):
        return False
    shares = _heads(k) == 1 or _heads(k) == _heads(q) or (grouped and _heads(q) % _heads(k) == 0)
    if not (shares and k.ndim <= q.ndim and broadcasts(k.shape[:-3], q.shape[:-3])):
        return False
    scores, kinds = (*q.shape[:-1], k.shape[-2]), (torch.bool, torch.float32, q.dtype)
    return all(not causal and x.dtype in kinds and broadcasts(x.shape, scores) for x in masks)


def _at_rank_4(batch: Sequence[int], x: Tensor) -> Tensor:
    """Reshapes `x` to four dimensions, by broadcasting those before the heads to `batch` and merging them."""
    x = x[(None,) * (max(len(batch), 1) + 3 - x.ndim)]
    return x.expand(*batch, -1, -1, -1).flatten(0, -4) if batch else x


def _as_a_mask(batch: Sequence[int], keys: int, x: Tensor) -> Tensor:
    shared = all(n == 1 for n in x.shape[:-3])
    x = _at_rank_4((), x.flatten(0, -4) if x.ndim > 4 else x) if shared else _at_rank_4(batch, x)
    return compact(x).expand(-1, -1, -1, keys)


def _described(
    given: Sequence[Tensor], dropout: float, causal: bool, scale: float | None, precision: Any
) -> tuple[tuple, list[Tensor]]:
    """Returns the arguments of `_call` except for the kernel, and the call's tensors."""
    batch, keys, masks = tuple(given[0].shape[:-3]), given[1].shape[-2], given[3:]
    tensors = [
        x if len(batch) == 1 and x.shape[:-3] == batch else eager.view(partial(_at_rank_4, batch), x) for x in given[:3]
    ]
    tensors += [eager.view(partial(_as_a_mask, batch, keys), x) for x in masks]
    q, mask = tensors[0], tensors[3] if masks else None
    numbers = tuple([guard_scalar(x) for x in (guard_scalar(q.shape[3]) ** -0.5 if scale is None else scale, dropout)])
    is_bias = mask is not None and mask.is_floating_point() and (mask.requires_grad or guard_scalar(mask.shape[1] > 1))
    by_heads = guard_scalar(q.stride(1) > q.stride(2))  # as PyTorch's fused kernels do, the result follows q
    return (q.dtype, (*numbers, causal, quantises(precision)), broadcast_of(mask), is_bias, by_heads), tensors


def _shaped(leading: Sequence[int], out: Tensor) -> Tensor:
    out = out.transpose(1, 2)
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _posed(
    query: Any, key: Any, value: Any, mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any, precision: Any
) -> tuple[tuple, list[Tensor]] | None:
    """Describes an eager call as `_described` does, or returns None if our kernels cannot serve it."""
    given = _cast(query, key, value, mask)
    if modes.is_transformed() or modes.is_traced(query) or not _serves(given, dropout, causal, scale, grouped):
        return None
    return _described(given, dropout, causal, scale, precision)


def _is_faster(*args: Any) -> bool | None:
    """Returns whether our kernels are faster for an eager call, or None if they cannot serve it.

    Dropout is priced with a backward, since a run without gradients may be repeated with them, and must draw alike.
    """
    if not (posed := _posed(*args)):
        return None
    asked = _call(*posed[0], "auto").pinning(stands_in=True)
    return not dispatch.decide(
        asked.training if asked.attention.dropout else asked, posed[1], [], False
    ).call.in_pytorch


@replayed
def _uncompiled(query: Any, *rest: Any) -> Tensor | None:
    """Runs an eager call on our kernels, or returns None if PyTorch's function is to serve it."""
    if not (posed := _posed(query, *rest)):
        return None
    form, tensors = posed
    if (decided := dispatch.decide(_call(*form, "cheapest"), tensors, [], False)).call.in_pytorch:
        return None
    out = eager.view(partial(_shaped, query.shape[:-2]), dispatch.prepare(decided, tensors, [], False)(tensors)[0])
    return out if out.requires_grad else eager.view(Tensor.detach, out)  # autograd limits writes to a view


def _compiled(
    query: Any, key: Any, value: Any, mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any, precision: Any
) -> Tensor | None:
    """Puts a traced call into the graph as our operator, or returns None if PyTorch's function is to serve it."""
    given = _cast(query, key, value, mask)
    if compilers.wants_pytorch(quantises(precision)) or not _serves(given, dropout, causal, scale, grouped):
        return None
    form, tensors = _described(given, dropout, causal, scale, precision)
    return _shaped(query.shape[:-2], door.in_graph(_text(*form, "auto"), tensors, [])[0])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str | None = None,
) -> Tensor:
    """Computes `torch.nn.functional.scaled_dot_product_attention`, with its arguments, broadcasting and autocast.

    The cost model gives each call to our kernels or to PyTorch's own function, whichever is predicted to be faster by
    the clock. `sdpa_kernel` steers only the calls that go to PyTorch. `precision="fp8"` lets a call be
    [quantised](options.md#fp8).

    A bias gets its gradient, and the result has its heads before its tokens in memory if q does. Our kernels skip tiles
    of `False`, `-inf` or `finfo.min` in a boolean mask, or in a float one that the heads share. In them, a row that
    sees no key gives zeros, or the mean of v under `finfo.min`, as PyTorch does on a CPU. Their dropout has other draws
    than PyTorch's, and both runs of a checkpoint take the same path.

    Under `torch.compile` the choice is made once, as the graph is traced, and a call with gradients or dropout takes
    our kernels. The attnfuse backend and `torch.export` see PyTorch's function.
    """
    sdpa = _SDPA
    if precision is not None:
        quantises(precision)
    if F.scaled_dot_product_attention is not _SDPA and compilers.sdpa_is_hooked():
        sdpa = F.scaled_dot_product_attention
    elif is_dynamo_compiling():
        out = _compiled(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision)
        if out is not None:
            return out
    elif type(query) in modes.PLAIN and (query.is_cuda or uses_kernels(query)):
        try:  # Either verdict gives right results for any call, so similar calls share one under a short, quick key.
            kind, trains = attn_mask is None or attn_mask.dtype, dropout_p or query.requires_grad
            verdict = bind.table(
                (query.shape, key.numel().bit_length(), query.dtype, kind, is_causal, trains, precision)
            )
        except (AttributeError, RuntimeError, TypeError):  # an argument is nested, or of another type
            verdict = None
        if verdict and verdict.run is not False:
            args = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision
            verdict.run = verdict.run or modes.unrecorded(partial(_is_faster, *args))
            if verdict.run and (out := _uncompiled(*args)) is not None:
                return out
    return sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
