"""The operators that need no registering: PyTorch's, flash-attn's and ours."""

from dataclasses import replace
from functools import partial

from attnfuse.runtime.names import FORWARDS, LABEL
from attnfuse.tools.traces import labels
from attnfuse.tools.traces.arguments import Arguments
from attnfuse.tools.traces.registry import Model, Reader
from attnfuse.tools.traces.shapes import Shape

_forward = partial(Model, q=0, k=1, v=2)
_backward = partial(Model, q=1, k=2, v=3, backward=True)
_SDPA, _FLASH_ATTN = "aten::_scaled_dot_product_", "flash_attn::_flash_attn_"
MATH = f"{_SDPA}attention_math"
_sdpa = partial(_forward, layout="BHND", diagonal="top_left")
_sdpa_backward = partial(_backward, layout="BHND", diagonal="top_left")
_flash, _flash_backward = partial(_forward, layout="BNHD"), partial(_backward, layout="BNHD")


def _varlen(offsets: int) -> dict:
    """Returns the positions of the varlen arguments, where two tensors of offsets are followed by the two
    `max_seqlen`s.
    """
    return {"cu_seqlens_q": offsets, "max_seqlen_q": offsets + 2, "max_seqlen_k": offsets + 3}


def _window(left: int) -> dict:
    return {"window_left": left, "window_right": left + 1}


def _overloads(*models: tuple[int, Reader]) -> Reader:
    """Returns a reader that picks a model by the number of arguments, since a trace names neither overload nor release.

    Each model comes with the fewest arguments that it serves.
    """
    return lambda args: next(model for fewest, model in models if len(args) >= fewest)(args)


def _cudnn(model: Model) -> Reader:
    """Returns a reader for a cuDNN operator, whose varlen tensors have the tokens before the heads."""
    varlen = replace(model, layout="BNHD")
    return lambda args: (varlen if args.dims(model.cu_seqlens_q) else model)(args)


def _efficient(model: Model, mask_type: int, window_size: int) -> Reader:
    """Returns a reader for an efficient-attention operator.

    Its mask type 1 is causal from the top left, and 2 from the bottom right. Its window counts the query's own key.
    """

    def read(args: Arguments) -> Shape:
        kind, window = args.whole(mask_type), args.whole(window_size) or 0
        return replace(model(args), left=max(window - 1, -1), right=0 if kind else -1, top_left=kind != 2)

    return read


_flash_forward = partial(_flash, **_varlen(3), dropout=7, causal=8)
_cudnn_forward = partial(_sdpa, bias=3, **_varlen(4), dropout=9, causal=10)

KNOWN: dict[str, Reader] = {
    # Unlike SDPA's other kernels, flash aligns a causal mask to the bottom right.
    f"{_SDPA}flash_attention": _overloads(
        (10, _forward(layout="BHND", dropout=6, causal=7)),  # quantized
        (0, _forward(layout="BHND", dropout=3, causal=4)),
    ),
    f"{_SDPA}flash_attention_backward": _backward(layout="BHND", dropout=10, causal=11),
    f"{_SDPA}efficient_attention": _sdpa(bias=3, dropout=5, causal=6),
    f"{_SDPA}efficient_attention_backward": _sdpa_backward(bias=4, dropout=9, causal=11),
    f"{_SDPA}cudnn_attention": _sdpa(bias=3, dropout=5, causal=6),
    f"{_SDPA}cudnn_attention_backward": _sdpa_backward(bias=8, dropout=13, causal=14),
    f"{_SDPA}flash_attention_for_cpu": _sdpa(dropout=3, causal=4, bias=5),
    f"{_SDPA}flash_attention_for_cpu_backward": _sdpa_backward(dropout=6, causal=7, bias=8),
    f"{_SDPA}fused_attention_overrideable": _sdpa(bias=3, dropout=4, causal=5),
    f"{_SDPA}fused_attention_overrideable_backward": _sdpa_backward(bias=4, dropout=12, causal=13),
    MATH: _sdpa(bias=3, dropout=4, causal=5),
    f"{MATH}_for_mps": _sdpa(bias=3, dropout=4, causal=5),
    "aten::_cudnn_attention_forward": _overloads(
        (15, _cudnn(_cudnn_forward(block_table=14))), (0, _cudnn(_cudnn_forward()))
    ),
    "aten::_cudnn_attention_backward": _cudnn(_sdpa_backward(bias=8, **_varlen(9), dropout=13, causal=14)),
    "aten::_efficient_attention_forward": _efficient(_flash(bias=3, **_varlen(4), dropout=8), 9, 13),
    "aten::_efficient_attention_backward": _efficient(_flash_backward(bias=4, **_varlen(6), dropout=11), 14, 18),
    "aten::_flash_attention_forward": _overloads(
        (18, _flash_forward(**_window(14))),  # quantized
        (16, _flash_forward(**_window(11), block_table=15)),
        (0, _flash_forward(**_window(11))),
    ),
    "aten::_flash_attention_forward_no_dropout_inplace": Model(
        1, 2, 3, "BNHD", **_varlen(4), dropout=8, causal=9, **_window(12), block_table=16
    ),
    "aten::_flash_attention_backward": _flash_backward(**_varlen(6), dropout=10, causal=11, **_window(15)),
    f"{_FLASH_ATTN}forward": _flash(dropout=3, causal=5, **_window(6), softcap=8),
    f"{_FLASH_ATTN}backward": _flash_backward(dropout=9, causal=11, **_window(12), softcap=14),
    f"{_FLASH_ATTN}varlen_forward": _flash(
        **_varlen(3), dropout=7, causal=9, **_window(10), softcap=12, block_table=15
    ),
    f"{_FLASH_ATTN}varlen_backward": _flash_backward(**_varlen(9), dropout=13, causal=15, **_window(16), softcap=18),
    # In stored traces, the overload `train` may be an operator of its own, and so may a packed call's backward.
    **{
        f"attnfuse::{name}{suffix}": labels.unlabelled
        for name in FORWARDS
        if name != "reference"
        for suffix in ("", "_train")
    },
    "attnfuse::backward": labels.unlabelled,
    "attnfuse::packed_qkv_backward": labels.unlabelled,
    LABEL: labels.read,
}
