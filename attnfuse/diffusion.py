"""`set_attention_backend("attnfuse")`, through diffusers' registry of attention backends."""

from typing import Any

from torch import Tensor

from attnfuse.functional import scaled_dot_product_attention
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
    """The operands and the result are [batch, tokens, heads, size]. diffusers reads these names off the signature."""
    if return_lse:
        raise ValueError('attnfuse: return_lse must be False, as for the "native" backend')
    if _parallel_config is not None:
        raise NotImplementedError('attnfuse: the backend would not see the other ranks\' keys; use "native"')
    if isinstance(attn_mask, Tensor) and attn_mask.shape == (query.shape[0], key.shape[1]):  # as "native" reads it
        attn_mask = attn_mask[:, None, None]
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision=_precision
    )
    return out.transpose(1, 2)


def register_diffusers(precision: str | None = None) -> None:
    """Lets diffusers' models take `set_attention_backend("attnfuse")`, and its `attention_backend` that name too.

    Their attention then goes through `attnfuse.functional.scaled_dot_product_attention`, with the masks and the results
    of the "native" backend. It changes no model that does not ask for it, and calling it again is harmless.

    Args:
        precision: `"fp8"` lets the backend [quantise](fp8.md), until the next call of this function.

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
