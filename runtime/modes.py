"""What is at work around a call: tracers, modes, transforms and the profiler."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

T = TypeVar("T")
Shared = dict[Any, Any]  # what the layers of one forward pass have in common
PLAIN = Tensor, torch.nn.Parameter
_C = torch._C
is_profiling = _C._autograd._profiler_enabled


def constant(function: T) -> T:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(x: Tensor) -> bool:
    """Whether `x` may hold no data, or what is done to it goes into a graph that may get other strides."""
    return x.is_meta or type(x) not in PLAIN or _C._is_tracing() or get_proxy_mode() is not None


def is_transformed() -> bool:
    """Returns whether `torch.func` or forward-mode AD is at work, for which our operators have no rules."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()


def is_observed() -> bool:
    """Whether something could tell a launch from a call of the operator."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._is_tracing()
        or is_profiling()
        or forward_ad._current_level >= 0
        or _C._are_functorch_transforms_active()
    )


def is_direct(tensors: Iterable[Tensor | None]) -> bool:
    """Whether kernels may be launched on these with no operator."""
    for x in tensors:
        if x is not None and (type(x) not in PLAIN or x.is_meta or x.is_neg() or x._is_zerotensor()):
            return False
    return not is_observed()


def sdpa_is_replaced() -> bool:
    """One form of context parallelism replaces the function, which also reaches inside nn.MultiheadAttention."""
    owner = getattr(torch.nn.functional.scaled_dot_product_attention, "__module__", None) or ""
    return owner.startswith("torch.distributed")


def local_sdpa() -> Callable[..., Tensor]:
    """SDPA over the keys that it is given, and not those of other ranks too."""
    return (_C._nn if sdpa_is_replaced() else torch.nn.functional).scaled_dot_product_attention


def unrecorded(make: Callable[[], T]) -> T:
    """Calls `make` unseen by a selective checkpoint, which counts operators and would miss these in its
    recomputation.
    """
    if torch.compiler.is_compiling() or type(_get_current_dispatch_mode()).__module__ != checkpoint.__name__:
        return make()
    with _pop_mode_temporarily():
        return make()


def once(shared: Shared, key: Hashable, make: Callable[[], T]) -> T:
    if key not in shared:
        shared[key] = unrecorded(make)
    return shared[key]
