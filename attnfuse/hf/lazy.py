"""What a model holds in place of its mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext

from attnfuse.hf.notes import Notes, altered, noted, refusal
from attnfuse.hf.visible import Visible
from attnfuse.runtime.modes import unrecorded

_PROPERTIES = ["shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn", "is_cuda", "is_meta", "_base"]
_METHODS = ["size", "dim", "numel", "is_floating_point", "is_complex", "stride", "storage_offset", "get_device"]
# If Dynamo's questions wrote a mask out, its graph would be guarded on that, and fit no later mask.
_PROPERTIES += "grad", "is_leaf", "is_nested", "is_quantized", "is_sparse", "is_mkldnn"
_METHODS += "_is_view", "is_conj", "is_neg"
_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.is_floating_point,
)
_COPIES = Tensor.copy_, Tensor.clone, Tensor.cpu  # how the hooks that offload a checkpoint's arguments take them
# Writes through these leave no mark on its version.
_ALIASES = Tensor.data.__get__, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr  # type: ignore[attr-defined]


class LazyMask(Tensor):
    """Stands for the additive [batch, 1, queries, keys] mask of eager attention, and holds only its parts.

    Some models slice their mask, join it to another, or add it to scores of their own. It is written out for those.
    """

    visible: Visible
    extent: tuple[int, ...]  # its shape, which is slow to ask for through `__torch_function__`
    attnfuse_notes: Notes
    written: Tensor | None
    copied: bool  # its values are out of our sight, as in a copy on which a checkpointed layer may run again
    converted: dict[tuple[torch.dtype, torch.device], "LazyMask"]
    token: Tensor  # a plain tensor that stands for it in `sharing`

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NO_VALUES or (func is Tensor.untyped_storage and TracingContext.try_get()):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyMask) and args[0].written is None:
            mask = args[0]
            if func is Tensor.contiguous or func is Tensor.detach:
                return mask
            # As between the devices of one model, or in FSDP's mixed precision.
            if func is Tensor.to and not kwargs.get("copy"):
                like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*_values(args[1:]), **kwargs)
                if like.is_floating_point():
                    return _converted(mask, like.dtype, like.device)
        if func in _COPIES and isinstance(source := args[:2][-1], LazyMask):
            source.copied = True
        if func in _ALIASES:
            args[0].copied = True
        sliced = func is Tensor.__getitem__ and isinstance(args[0], LazyMask) and _is_intact(args[0])
        result = func(*_values(args), **{name: _values(value) for name, value in kwargs.items()})
        # What a model makes of its mask, such as the last rows of it, still lacks the documents.
        for source in args:
            if isinstance(source, LazyMask) and _has_the_keys(result, source):
                notes = source.attnfuse_notes
                return noted(result, notes if sliced else altered(notes))
        return result

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype})"


def _has_the_keys(result: Any, mask: LazyMask) -> bool:
    return isinstance(result, Tensor) and result.ndim == 4 and result.shape[3] == mask.extent[3]


def lazy_mask(
    visible: Visible, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, notes: Notes
) -> LazyMask:
    # NaN shows any read that gets past `__torch_function__`.
    token = torch.full((), math.nan, dtype=dtype, device=device)
    mask = token.expand(shape).as_subclass(LazyMask)
    mask.visible, mask.extent, mask.attnfuse_notes = visible, shape, notes
    mask.written, mask.copied, mask.converted, mask.token = None, False, {}, token
    return mask


def _converted(mask: LazyMask, dtype: torch.dtype, device: torch.device) -> LazyMask:
    if (dtype, device) == (mask.dtype, mask.device):
        return mask
    if (key := (dtype, device)) not in mask.converted:
        moved = mask.visible.moved(device)
        mask.converted[key] = lazy_mask(moved, mask.extent, dtype, device, mask.attnfuse_notes)
    return mask.converted[key]


def _additive(mask: LazyMask) -> Tensor:
    values = torch.zeros(mask.shape, dtype=mask.dtype, device=mask.device)
    seen = mask.visible.written_out(mask.shape[2], mask.shape[3], mask.device)
    return values if seen is None else values.masked_fill(~seen, torch.finfo(mask.dtype).min)


def written_out(mask: LazyMask) -> Tensor:
    if mask.attnfuse_notes.sharded:
        raise refusal("a model may not read or copy its mask, which has no values for the other ranks' keys")
    if mask.written is None:
        mask.written = unrecorded(lambda: _additive(mask))
    return mask.written


def _is_intact(mask: LazyMask) -> bool:
    """Whether the values that were written out are known to be as they were."""
    if mask.written is None:
        return True
    return not torch.compiler.is_compiling() and not mask.written.is_inference() and mask.written._version == 0


def goes_by_values(mask: LazyMask, dropout: float) -> bool:
    """Whether the model may have written to it, or the layer must do just what it will do again with a copy."""
    if torch.compiler.is_compiling():
        return mask.written is not None
    differs = dropout or mask.visible.present is not None  # in its draws, or in rows that see no key
    if differs and not torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True):
        mask.copied = True  # a reentrant checkpoint hands its arguments to the hooks only after the layer has run
    return mask.copied or not _is_intact(mask)


def _values(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)([_values(each) for each in item])
    return written_out(item) if isinstance(item, LazyMask) else item
