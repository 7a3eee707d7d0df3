"""Converts between a call's tensors and its operands, which are [*batch, sequence, channels]. A tensor may be a `View`.

In a layout other than "", the batch axes are (batch, kv heads, group), and the result is [batch, tokens, heads, size]:

    "tokens"  flash-attn's: [batch, tokens, heads, size], with no batch if varlen. A cache has pages and slots
    "heads"   SDPA's: [batch, heads, tokens, size]

Packed as "qkv" or "kv", k and v are the last two entries of a buffer's dimension -3, and any before them hold q. Packed
by "places", the last sizes give an offset, a shape and strides for each of the three, in a contiguous buffer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attnfuse.ir.call import Call, Summary
from attnfuse.ir.describe import BY_HEADS
from attnfuse.ir.view import View

Form = tuple[tuple[Any, ...], tuple[int, ...]]  # of a new tensor: its shape, and its dimensions' order in memory
_SWAPPED = 0, 2, 1, 3


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    captured: Sequence[Any]
    sizes: Sequence[Any]
    summaries: dict[Summary, Any]


def _split_heads(x: Any, dim: int, kv_heads: Any) -> Any:
    return x.unflatten(dim, (1, 1) if x.shape[dim] == 1 else (kv_heads, x.shape[dim] // kv_heads))


def _from_tokens(x: Any, kv_heads: Any, lead: bool) -> Any:
    """Arranges a tensor in flash-attn's layout as an operand. With `lead`, a batch axis of size 1 is put in front."""
    x = _split_heads(x.unsqueeze(0) if lead else x, -2, kv_heads)
    return x.permute((0, 2, 3, 1, 4) if x.ndim == 5 else (0, 3, 4, 1, 2, 5))


def _own_sizes(call: Call, sizes: Sequence[Any]) -> Sequence[Any]:
    return sizes[: -3 * (2 * call.attention.rank + 5)] if call.packed == "places" else sizes


def _unpacked(call: Call, leading: Sequence[Any], sizes: Sequence[Any]) -> Sequence[Any]:
    buffer = leading[-1]
    if call.packed == "places":
        rank, places = call.attention.rank + 2, sizes[len(_own_sizes(call, sizes)) :]
        each = (places[at : at + 2 * rank + 1] for at in range(0, len(places), 2 * rank + 1))
        return [buffer.as_strided(x[1 : rank + 1], x[rank + 1 :], buffer.storage_offset() + x[0]) for x in each]
    slots = buffer.shape[-3] - 2
    q = leading[0] if call.packed == "kv" else buffer.narrow(-3, 0, slots).flatten(-3, -2)
    return q, buffer.select(-3, slots), buffer.select(-3, slots + 1)


def factors(call: Call, leading: Sequence[Any], sizes: Sequence[Any]) -> Sequence[Any]:
    """Returns q, k and v, given the `call.leading` tensors.

    It finds their gradients in those tensors' gradients too.
    """
    q, k, v = _unpacked(call, leading, sizes) if call.packed else leading
    if call.layout == "heads":
        return [_split_heads(x, 1, k.shape[1]) for x in (q, k, v)]
    if call.layout == "tokens":
        lead = q.ndim == 3
        keyed = (_from_tokens(x, k.shape[-2], lead or call.attention.cache is not None) for x in (k, v))
        return [_from_tokens(q, k.shape[-2], lead), *keyed]
    return q, k, v


def with_groups(call: Call, captured: Sequence[Any], kv_heads: Any) -> list[Any]:
    """Returns the captured tensors, with any dimension of all query heads split into KV heads and a group."""
    dims = dict(call.by_heads)
    return [_split_heads(x, dims[at], kv_heads) if at in dims else x for at, x in enumerate(captured)]


def operands(call: Call, tensors: Sequence[Any], sizes: Sequence[Any]) -> Operands:
    q, k, v = factors(call, tensors[: call.leading], sizes)
    end = len(tensors) - len(call.summaries)
    captured = with_groups(call, tensors[call.leading : end], k.shape[1])
    if call.layout and (second := call.attention.second):
        captured[second.q] = rows(call, captured[second.q], k.shape[1])
        captured[second.k] = _from_tokens(captured[second.k], k.shape[1], captured[second.k].ndim + 1 < k.ndim)
    return Operands(q, k, v, captured, _own_sizes(call, sizes), dict(zip(call.summaries, tensors[end:], strict=True)))


def shapes(call: Call, tensors: Sequence[Any], sizes: Sequence[Any]) -> Sequence[View]:
    """Returns q, k and v as views without data."""
    return factors(call, [View.of(x) for x in tensors[: call.leading]], sizes)


def scores(call: Call, q: Any, v: Any, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the shape of the scores, (*batch, queries, keys)."""
    return *q.shape[:-1], call.attention.keys(v.shape, sizes)


def rows(call: Call, x: Any, kv_heads: Any) -> Any:
    """Arranges a tensor that has the result's layout in the way that the operand q is arranged."""
    return _from_tokens(x, kv_heads, x.ndim == 3) if call.layout else x


def _in_order(shape: Sequence[Any]) -> Form:
    return tuple(shape), tuple(range(len(shape)))


def result_form(call: Call, q: Any, v: Any) -> Form:
    if not call.layout:
        return (*q.shape[:-1], v.shape[-1]), (*call.attention.order, q.ndim - 1)
    batch, kv_heads, group, tokens, _ = q.shape
    shape = (batch, tokens, kv_heads * group, v.shape[-1])[call.attention.varlen is not None :]
    return (shape, _SWAPPED) if call.attention.order == BY_HEADS else _in_order(shape)


def as_result(call: Call, out: Any) -> Any:
    """Converts a tensor that is arranged as the operand q to the `result_form`."""
    shape, order = result_form(call, out, out)
    out = out.permute(0, 3, 1, 2, 4).reshape(shape) if call.layout else out
    if order == tuple(range(len(order))):
        return out.contiguous()
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def lse_shape(call: Call, q: Any) -> tuple[Any, ...]:
    """Returns the shape of the log-sum-exp. In memory, it is [*batch, queries] in every layout."""
    if not call.layout:
        return tuple(q.shape[:-1])
    return (q.shape[0], q.shape[1] * q.shape[2], q.shape[3])[call.attention.varlen is not None :]


def gradient_forms(call: Call, leading: Sequence[Any]) -> list[Form]:
    """Returns the shapes and memory orders of the gradients. The kernels sum those of k and v over the group alone."""
    if call.layout and (call.layout == "heads") != (call.attention.order == BY_HEADS):
        return [(tuple(x.shape), _SWAPPED) for x in leading]
    if call.layout or call.packed or call.backward_in_pytorch or call.attention.cache:
        return [_in_order(x.shape) for x in leading]
    q, _, v = leading
    keys = [*(1 if axis in call.group else size for axis, size in enumerate(q.shape[:-2])), v.shape[-2]]
    order = (*call.attention.order, q.ndim - 1)
    return [(tuple(shape), order) for shape in (q.shape, (*keys, q.shape[-1]), (*keys, v.shape[-1]))]


def as_given(call: Call, at: int, gradient: Any, shape: Sequence[int]) -> Any:
    """Reshapes the gradient of the captured tensor at position `at` to the shape in which the call was given that
    tensor.
    """
    second = call.attention.second
    if call.layout and second and at in (second.q, second.k):
        gradient = gradient.permute(0, 3, 1, 2, 4)
    return gradient.reshape(shape).contiguous()
