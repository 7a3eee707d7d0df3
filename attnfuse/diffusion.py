"""Provides `set_attention_backend("attnfuse")`, through diffusers' registry of attention backends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.functional import flash_attn_func, mla_dense_backward, scaled_dot_product_attention
from attnfuse.functional.arguments import quantises

_NAME = "attnfuse"
_precision: str | None = None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """Computes attention on [batch, tokens, heads, head_dim]. diffusers reads the argument names off this signature."""
    if return_lse:
        raise ValueError('attnfuse: return_lse must be False, as for the "native" backend')
    if isinstance(attn_mask, Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):  # as "native" reads it
        attn_mask = attn_mask[:, None, None]
    if _parallel_config is not None:
        from diffusers.models.attention_dispatch import _templated_context_parallel_attention as exchange

        if dropout_p or (attn_mask is not None and _parallel_config.context_parallel_config.ring_degree > 1):
            raise NotImplementedError("attnfuse: context parallelism takes no dropout, and its ring takes no mask")
        given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return exchange(*given, forward_op=_forward, backward_op=_backward, _parallel_config=_parallel_config)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision=_precision
    )
    return out.transpose(1, 2)


def _forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *rest: Any, _save_ctx: bool, **_: Any) -> Any:
    """Computes one rank's heads, or one step of the ring, inside an `autograd.Function` of diffusers."""
    scale, wants_lse = rest[2], rest[4]
    if mask is None:
        precision = None if any(ctx.needs_input_grad) else _precision
        out, lse, _unused = flash_attn_func(q, k, v, softmax_scale=scale, return_attn_probs=True, precision=precision)
    else:
        out, lse = _attend(q, k, v, mask, scale=scale), None
    if _save_ctx:
        ctx.save_for_backward(q, k, v, out, lse, mask)
        ctx.scale, ctx.in_a_ring = scale, wants_lse
    return (out, lse.mT) if wants_lse else out


def _backward(ctx: Any, grad: Tensor, **step: Tensor) -> Sequence[Tensor]:
    """Gives the gradients of `_forward`.

    A `step` of the ring has its own k and v, and the whole row's result and lse.
    """
    q, k, v, out, lse, mask = ctx.saved_tensors
    if mask is not None:  # the kernels that take a mask give no log-sum-exp
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(_attend(leaves[0], leaves[1], leaves[2], mask, scale=ctx.scale), leaves, grad)
    if ctx.in_a_ring and "key" not in step:
        raise NotImplementedError("attnfuse: this release of diffusers gives its ring's backward no keys; upgrade it")
    if ctx.in_a_ring:
        k, v, out, lse = step["key"], step["value"], step["out"], step["lse"].mT.contiguous()
    return mla_dense_backward(grad, q, k, v, out, lse, sm_scale=ctx.scale)


def register_diffusers(precision: str | None = None) -> None:
    """Lets diffusers' models take `set_attention_backend("attnfuse")`, and its `attention_backend` that name too.

    Their attention then goes through `attnfuse.functional.scaled_dot_product_attention`, with the masks and the results
    of the "native" backend. Under diffusers' context parallelism, an unmasked call runs on our kernels whatever its
    price. Registering changes no model that does not ask for it, and doing so again is harmless.

    Args:
        precision: `"fp8"` lets the backend [quantise](options.md#fp8), until the next call of this function.

    Raises:
        ImportError: If diffusers 0.35 or later is not installed.
    """
    global _precision
    _precision = precision if quantises(precision) else None
    try:
        from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
    except ImportError as error:
        raise ImportError("attnfuse.register_diffusers needs diffusers 0.35 or later: pip install diffusers") from error
    names: Any = AttentionBackendName
    if _NAME not in names._value2member_map_:  # an enumeration has no public way to grow
        member: Any = str.__new__(names, _NAME)
        vars(member).update(_name_=_NAME.upper(), _value_=_NAME, _sort_order_=len(names))
        type.__setattr__(names, member._name_, member)
        names._member_map_[member._name_] = names._value2member_map_[_NAME] = member
        names._member_names_.append(member._name_)
    _AttentionBackendRegistry.register(names(_NAME))(_attend)
    getattr(_AttentionBackendRegistry, "_supports_context_parallel", set[str]()).add(_NAME)  # since 0.36
