"""Without gradients, a layer repeats what an earlier one with like arguments did, where nothing could tell.

A decode step is bound by the host, on which the interface's checks take longer than all of SDPA does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from attnfuse.hf import sharing
from attnfuse.hf.layer import Registered
from attnfuse.hf.lazy import LazyMask
from attnfuse.runtime import bind, switches
from attnfuse.runtime.checkpoints import may_be_checkpointed
from attnfuse.runtime.eager import SCALARS, casts
from attnfuse.runtime.modes import is_observed

Repeat = Callable[[Tensor, Tensor, Tensor], Tensor]
_SDPA = torch._C._nn.scaled_dot_product_attention


def find(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, args: tuple, kwargs: dict) -> tuple[Any, Any]:
    """All that the interface reads of a call, unless that is more than its arguments' layouts; and any `Repeat`."""
    if not type(q) is type(k) is type(v) is Tensor or q.is_neg() or k.is_neg() or v.is_neg() or q.is_meta:
        return None, None
    if is_observed() or may_be_checkpointed() or _active_collector.get() or F.scaled_dot_product_attention is not _SDPA:
        return None, None
    given = [*args, *kwargs.values(), Registered.quantises]
    try:
        like = (type(layer), torch.is_inference_mode_enabled(), *casts(), *kwargs, *bind.layouts((q, k, v)))
        if type(mask) is LazyMask and mask.written is None and not mask.copied:
            like += id(vars(layer).get("config")), *[x if type(x) in SCALARS else ref(x) for x in given]
            return like, sharing.joining(mask.token, layer, like)
    except (TypeError, RuntimeError):  # an argument has no identity or hash, or a tensor no strides
        return None, None
    given.append(getattr(layer, "is_causal", False))
    if mask is None and SCALARS.issuperset(map(type, given)):  # it holds from pass to pass, and so for no tensor
        like += *given, switches.now(), torch._C._get_deterministic_algorithms()
        return like, bind.table(like).run
    return None, None


def noter(like: Any, mask: Any) -> Callable[[Repeat], None]:
    if mask is None:
        return partial(setattr, bind.table(like), "run")
    return partial(sharing.latest(mask.token).__setitem__, like)
