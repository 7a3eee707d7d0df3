"""Keeps both runs of a reentrant checkpoint to the same dropout once Dynamo has stopped compiling a frame.

The runs are two graphs, one without gradients and one with. At its recompile limit Dynamo goes on using the graphs
that it has, and runs all else eagerly, which draws differently. So from then on, both runs are eager. A first run
that was compiled before then is owed a graph for its second, and gets one whatever the limit.
"""

import copy
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from itertools import takewhile
from types import CodeType
from typing import Any

import torch
from torch import fx

from attnfuse.rewriter import owners
from attnfuse.rewriter.checkpoints import uncompiled

_MARK = "attnfuse_keeps_room"
# For each frame, the number that autograd's next node would have got when a first run was last compiled.
_last_compiled: weakref.WeakKeyDictionary[CodeType, int] = weakref.WeakKeyDictionary()
_refusals: weakref.WeakKeyDictionary[CodeType, Any] = weakref.WeakKeyDictionary()  # Dynamo's answer at its limit


def duplicate(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy of a module that has graphs of its own, and the same tensors."""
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
    matched = (entry.guard_manager.id_matched_objs.values() for entry in entries)  # each has a limit of its own
    return max(Counter(tuple(id(held()) for held in each) for each in matched).values()) >= limit


def _first_run_began() -> int | None:
    """Returns autograd's sequence number at the start of a reentrant checkpoint's first run, if this is its second."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    if node is None or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:  # type: ignore[attr-defined]
        return None
    return node._sequence_nr() + 1


def _running() -> list[CodeType]:
    """The frames that Dynamo has compiled on the way to this graph: several after a graph break."""
    inside = takewhile(lambda frame: frame.f_code.co_name != "compile_wrapper", owners.frames())
    return [code for frame in inside if (code := torch._dynamo.utils.orig_code_map.get(frame.f_code))]


def _keep_room() -> None:
    """Has Dynamo compile the second runs that are owed. Frames with no compiled first run are none of our business."""
    from torch._C._dynamo.eval_frame import _FrameAction
    from torch._dynamo import convert_frame

    dynamo: Any = convert_frame
    convert = dynamo.ConvertFrame.__call__
    if hasattr(convert, _MARK):
        return

    @wraps(convert)
    def call(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:  # under Dynamo's lock
        code, began = frame.f_code, _first_run_began()
        if code not in _last_compiled:
            return convert(self, frame, *args, **kwargs)
        if not torch._dynamo.eval_frame._debug_get_cache_entry_list(code):  # as after a reset
            _refusals.pop(code, None)
        if began is not None and began <= _last_compiled[code]:
            exceeds, dynamo.exceeds_recompile_limit = dynamo.exceeds_recompile_limit, lambda *_: (False, "")
            try:
                return convert(self, frame, *args, **kwargs)
            finally:
                dynamo.exceeds_recompile_limit = exceeds
        result = _refusals.get(code) or convert(self, frame, *args, **kwargs)
        if result.frame_exec_strategy.cur_action == _FrameAction.RUN_ONLY:
            result = _refusals[code] = replace(result, apply_to_code=False)  # or it would never be asked again
        return result

    setattr(call, _MARK, True)
    dynamo.ConvertFrame.__call__ = call


def in_step(compiled: Callable[..., Any], source: fx.GraphModule) -> Callable[..., Any]:
    """Wraps `compiled`, which is being made for Dynamo's present frame, to run its `source` wherever the other run
    is eager.
    """
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    if translator is None or translator.one_graph:  # with fullgraph=True, the limit is an error
        return compiled
    _keep_room()
    uncompiled(source)
    traced, config = translator.f_code, torch._dynamo.config
    limits = config.recompile_limit, config.accumulated_recompile_limit

    def run(*args: Any) -> Any:
        first = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()  # in a Function's forward
        began = _first_run_began()
        if not first and began is None:
            return compiled(*args)
        now, codes = torch.autograd._get_sequence_nr(), _running() or [traced]
        is_new = (now if began is None else began) > _last_compiled.get(codes[0], -1)
        if is_new and (code := next((code for code in codes if _is_full(code, *limits)), None)):
            warnings.warn(
                f"attnfuse: {code.co_name} has reached torch._dynamo.config.recompile_limit, so under reentrant "
                "checkpointing it now runs uncompiled, to drop the same weights in both runs",
                stacklevel=1,
            )
            return source(*args)
        if first:
            _last_compiled.update(dict.fromkeys(codes, now))
        return compiled(*args)

    return run
