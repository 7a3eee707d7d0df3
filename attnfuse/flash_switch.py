"""Puts our kernels under PyTorch's flash operators, for `activate_flash_attention_impl("attnfuse")`.

Flash SDPA and `varlen_attn` both reach these through the dispatcher. A forward of ours may meet a backward of
PyTorch's, or the reverse, so the log-sum-exp keeps their conventions, and dropout stays with them.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from attnfuse.functional import arguments, calls, sequences, servers
from attnfuse.functional.settings import Settings
from attnfuse.ir.conventions import Captured, Conventions
from attnfuse.runtime import eager
from attnfuse.runtime.eager import replayed


def _lies_by_heads(q: Tensor) -> bool:
    return q.ndim == 4 and q.stride(2) > q.stride(1)


def _like(given: Tensor, found: Tensor) -> Tensor:
    """Returns `found` with the strides of `empty_like(given)`, which compiled code relies on."""
    if found.stride() == given.stride():
        return found
    steps = zip(found.shape, found.stride(), (like := torch.empty_like(given)).stride(), strict=True)
    return found if all(size == 1 or ours == theirs for size, ours, theirs in steps) else like.copy_(found)


def _marked(lse: Tensor) -> Tensor:
    """Sets the log-sum-exp of rows with no key to +inf, as FlashAttention-2 has it."""
    return lse.nan_to_num_(math.nan, math.inf, math.inf)


def _unused(q: Tensor) -> tuple[Tensor, ...]:
    """Returns placeholders for the generator's state, its offset and the debug mask, which the operator must return."""
    return q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


@replayed
def _attend(q: Tensor, k: Tensor, v: Tensor, *given: Any, **more: Any) -> tuple[Tensor, Tensor]:
    *places, _, causal, _ = given
    window = more.pop("window_size_left", None), more.pop("window_size_right", None)
    settings = Settings(
        0.0, more.pop("scale", None), causal, window, return_softmax_lse=True, by_heads=_lies_by_heads(q)
    )
    out, lse = servers.varlen(q, k, v, places, settings, more)
    return out, lse if q.ndim == 4 and q.shape[1] <= k.shape[1] and not more else eager.step(_marked, lse)


def _forward(q: Tensor, *args: Any, **more: Any) -> tuple[Tensor, ...]:
    out, lse = _attend(q, *args, **more)
    return _like(q, out), lse, *_unused(q)


def _forward_into(out: Tensor, *args: Any, **more: Any) -> Tensor:
    return _attend(*args, **more, out=out)[1]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *given: Any,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    places, causal, dims = given[:4], given[5], sequences.DENSE if given[0] is None else sequences.VARLEN
    arguments.operands(("query", "key", "value"), q, k, v, dims, dims)
    for name, x in (("grad_out", grad), ("out", out)):
        arguments.tensor(name, x, dims, (q.dtype,), q)
        arguments.shaped(name, x, (*q.shape[:-1], v.shape[-1]))
    arguments.shaped("logsumexp", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
    conventions = Conventions(
        *arguments.scores(scale, causal, (window_size_left, window_size_right), 0.0),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        by_heads=_lies_by_heads(q),
    )
    where, sizes = (Captured(), []) if places[0] is None else sequences.check_sequences(q, k, places)
    return tuple(map(_like, (q, k, v), calls.gradients([q, k, v, grad, out, lse], conventions, where, sizes)))


# Each with the position of `dropout_p`, and that of `return_debug_mask` if it has one.
_OPERATORS: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    "_flash_attention_forward": (_forward, (7, 9)),
    "_flash_attention_forward_no_dropout_inplace": (_forward_into, (8, 10)),  # torch 2.11 has none
    "_flash_attention_backward": (_backward, (10,)),
}


def _kernel(name: str, theirs: Any, keys: Any, *args: Any, **more: Any) -> Any:
    ours, unserved = _OPERATORS[name]
    if not any(args[at] for at in unserved) and more.get("alibi_slopes") is None:
        with torch.no_grad(), torch._C._DisableAutocast():
            return ours(*args, **more)
    if theirs is None:
        raise NotImplementedError(f"attnfuse: aten::{name} takes no dropout, debug mask or alibi_slopes on this device")
    return theirs.call_boxed(keys, *args, **more)


class _Activated:
    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name in (name for name in _OPERATORS if hasattr(torch.ops.aten, name)):
            for key in ("CUDA", "CPU"):
                has_one = torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
                kernel = partial(_kernel, name, torch.library.get_kernel(f"aten::{name}", key) if has_one else None)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    self._library.impl(name, kernel, key, with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()


register_flash_attention_impl("attnfuse", register_fn=_Activated)
