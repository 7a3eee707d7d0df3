"""Keeps both runs of a reentrant checkpoint to the same dropout once Dynamo has stopped compiling a frame.

The runs are two graphs, one without gradients and one with. At its recompile limit Dynamo goes on using the graphs
that it has, and runs all else eagerly, which draws differently. So from then on, both runs are eager.
"""

import copy
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import fx

# For each frame, the number that autograd's next node would have got when a first run was last compiled.
_last_compiled: weakref.WeakKeyDictionary[CodeType, int] = weakref.WeakKeyDictionary()


def duplicate(module: fx.GraphModule) -> fx.GraphModule:
    """With graphs of its own, and the same tensors."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    twin.meta = dict(module.meta)
    for name, child in list(twin.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, duplicate(child))
    return twin


def _is_full(code: CodeType, limit: int, overall: int) -> bool:
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(code)
    if len(entries) < limit or len(entries) >= overall:
        return len(entries) >= overall
    owners = (entry.guard_manager.id_matched_objs.values() for entry in entries)  # each has a limit of its own
    return max(Counter(tuple(id(held()) for held in each) for each in owners).values()) >= limit


def in_step(compiled: Callable[..., Any], source: fx.GraphModule) -> Callable[..., Any]:
    """`compiled`, which is being made for Dynamo's present frame, or else its `source`."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    if translator is None or translator.one_graph:  # with fullgraph=True, the limit is an error
        return compiled
    code, config = translator.f_code, torch._dynamo.config
    limits = config.recompile_limit, config.accumulated_recompile_limit

    def run(*args: Any) -> Any:
        first = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()  # in a Function's forward
        node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
        second = node is not None and torch._C._autograd._top_saved_tensors_default_hooks(False) is None  # type: ignore[attr-defined]
        if not (first or second):
            return compiled(*args)
        now = torch.autograd._get_sequence_nr()
        began = node._sequence_nr() + 1 if second else now  # a checkpoint's node is made just before its first run
        if began > _last_compiled.get(code, -1) and _is_full(code, *limits):
            warnings.warn(
                f"attnfuse: {code.co_name} has reached torch._dynamo.config.recompile_limit, so under reentrant "
                "checkpointing it now runs uncompiled, to drop the same weights in both runs",
                stacklevel=1,
            )
            return source(*args)
        if first:
            _last_compiled[code] = now
        return compiled(*args)

    return run
