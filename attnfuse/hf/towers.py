"""Towers that loop over their windows or images, unless their implementation has "flash" in its name.

Such a layer is known by its code. Under our name it runs a copy of that in which the question is answered yes, and so
makes one call with offsets.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import FunctionType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from attnfuse import compilers
from attnfuse.functional import flash_attn_varlen_func, indices
from attnfuse.hf import NAME, keywords
from attnfuse.hf.layer import Registered
from attnfuse.runtime.modes import PLAIN

_QUESTION = "is_flash_attention_requested"
_OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_MORE = "sliding_window", "softcap", "sinks", "position_bias", "indices"  # than one call with offsets serves
_converted: WeakSet[type] = WeakSet()


def _loops(forward: Any) -> bool:
    if not isinstance(forward, FunctionType):
        return False
    code = forward.__code__
    asks = {_QUESTION, "ALL_ATTENTION_FUNCTIONS", "config"} <= set(code.co_names)
    return asks and _OFFSETS[0] in keywords.strings(code) and _OFFSETS[0] not in code.co_varnames


def _with_offsets(forward: FunctionType) -> Callable[..., Any]:
    names = tuple("bool" if name == _QUESTION else name for name in forward.__code__.co_names)
    code = forward.__code__.replace(co_names=names)
    once = FunctionType(code, forward.__globals__, None, forward.__defaults__, forward.__closure__)
    once.__kwdefaults__ = forward.__kwdefaults__

    @wraps(forward)
    def either(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return forward(self, *args, **kwargs)
        return once(self, *args, **{name: x for name, x in kwargs.items() if name not in _OFFSETS})  # the text's

    return either


def _convert_layer(layer: Any) -> None:
    """Under a decorator, the `forward` lies in the closure of the innermost wrapper."""
    outer = vars(layer).get("forward")
    if layer in _converted or not isinstance(outer, FunctionType) or not _loops(forward := inspect.unwrap(outer)):
        return
    wrapper = inspect.unwrap(outer, stop=lambda x: vars(x)["__wrapped__"] is forward)
    cells = [cell for cell in getattr(wrapper, "__closure__", None) or () if cell.cell_contents is forward]
    if forward is outer:
        layer.forward = _with_offsets(forward)
    elif cells:
        cells[0].cell_contents = _with_offsets(forward)
    else:
        return
    _converted.add(layer)


@cache
def _convert(model: Any) -> None:
    """The layers that are defined beside a model, or beside a class that it derives from."""
    beside = [x for kind in model.__mro__ for x in list(vars(sys.modules.get(kind.__module__, sys)).values())]
    for layer in (kind for x in beside if isinstance(x, type) and issubclass(x, nn.Module) for kind in x.__mro__):
        _convert_layer(layer)


@cache
def watch() -> None:
    """Every model passes here when it is made, and when its implementation is set."""
    settle = PreTrainedModel.get_correct_attn_implementation

    @wraps(settle)
    def settled(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (name := settle(self, *args, **kwargs)) == NAME:
            _convert(self.__class__)
        return name

    PreTrainedModel.get_correct_attn_implementation = settled


@torch.compiler.assume_constant_result
def is_one(layer: Any) -> bool:
    return any(kind in _converted for kind in layer.__mro__)


def attend(each: Callable[..., Any], layer: Any, qkv: Sequence[Tensor], mask: Any, **given: Any) -> tuple[Tensor, Any]:
    """`each` is the attention function, for calls that go window by window. Their weights come as a list."""
    ends, _, longest, _ = [given.pop(name, None) for name in _OFFSETS]
    q, plain = qkv[0], mask is None and all(given.get(name) is None for name in _MORE)
    plain = plain and given.get("is_causal") is False and given.get("dropout", 0) < 1 and not compilers.sdpa_is_hooked()
    weighted = given["output_attentions"]
    if weighted or not (plain and type(q) in PLAIN and q.shape[0] == 1 and (q.dtype != torch.float64 or q.is_cpu)):
        parts = zip(*(x.split(ends.diff().tolist(), 2) for x in qkv), strict=True)
        outs, weights = zip(*[each(None, layer, *part, mask, **given) for part in parts], strict=True)
        return torch.cat(outs, 1), list(weights) if weighted else None
    dropout, scale, sinks, _ = [given.pop(name, None) for name in ("dropout", "scaling", "s_aux", "is_causal")]
    keywords.check(type(layer), given)
    longest = longest or (None if indices.wanted() else 0)  # at 0, the plan is made for the mean length
    (q, k, v), ends = [x[0].transpose(0, 1) for x in qkv], ends.to(q.device)
    more = {"s_aux": sinks, "precision": "fp8" if Registered.quantises else None}
    return flash_attn_varlen_func(q, k, v, ends, ends, longest, longest, dropout or 0.0, scale, **more)[None], None
