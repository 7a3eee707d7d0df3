"""The operators that need no registering: PyTorch's, flash-attn's and ours."""

from functools import partial

from attnfuse.rewriter.names import FORWARDS, LABEL
from attnfuse.traces import labels
from attnfuse.traces.registry import Model, Reader

_forward = partial(Model, q=0, k=1, v=2)
_backward = partial(Model, q=1, k=2, v=3, backward=True)
_SDPA, _FLASH_ATTN = "aten::_scaled_dot_product_", "flash_attn::_flash_attn_"
_sdpa = partial(_forward, layout="BHND", diagonal="top_left")
_sdpa_backward = partial(_backward, layout="BHND", diagonal="top_left")
_flash, _flash_backward = partial(_forward, layout="BNHD"), partial(_backward, layout="BNHD")


def _varlen(offsets: int) -> dict:
    """Two tensors of offsets, then the two longest lengths."""
    return {"cu_seqlens_q": offsets, "max_seqlen_q": offsets + 2, "max_seqlen_k": offsets + 3}


def _window(left: int) -> dict:
    return {"window_left": left, "window_right": left + 1}


KNOWN: dict[str, Reader] = {
    # Unlike SDPA's other kernels, flash aligns a causal mask to the bottom right.
    f"{_SDPA}flash_attention": _forward(layout="BHND", dropout=3, causal=4),
    f"{_SDPA}flash_attention_backward": _backward(layout="BHND", dropout=10, causal=11),
    f"{_SDPA}efficient_attention": _sdpa(bias=3, dropout=5, causal=6),
    f"{_SDPA}efficient_attention_backward": _sdpa_backward(bias=4, dropout=9, causal=11),
    f"{_SDPA}cudnn_attention": _sdpa(bias=3, dropout=5, causal=6),
    f"{_SDPA}cudnn_attention_backward": _sdpa_backward(bias=8, dropout=13, causal=14),
    f"{_SDPA}flash_attention_for_cpu": _sdpa(dropout=3, causal=4, bias=5),
    f"{_SDPA}flash_attention_for_cpu_backward": _sdpa_backward(dropout=6, causal=7, bias=8),
    "aten::_flash_attention_forward": _flash(**_varlen(3), dropout=7, causal=8, **_window(11)),
    "aten::_flash_attention_backward": _flash_backward(**_varlen(6), dropout=10, causal=11, **_window(15)),
    f"{_FLASH_ATTN}forward": _flash(dropout=3, causal=5, **_window(6), softcap=8),
    f"{_FLASH_ATTN}backward": _flash_backward(dropout=9, causal=11, **_window(12), softcap=14),
    f"{_FLASH_ATTN}varlen_forward": _flash(
        **_varlen(3), dropout=7, causal=9, **_window(10), softcap=12, block_table=15
    ),
    f"{_FLASH_ATTN}varlen_backward": _flash_backward(**_varlen(9), dropout=13, causal=15, **_window(16), softcap=18),
    **{
        f"attnfuse::{name}{suffix}": labels.unlabelled
        for name in (*FORWARDS, "packed_qkv")
        for suffix in ("", "_train")
    },
    "attnfuse::backward": labels.unlabelled,
    "attnfuse::packed_qkv_backward": labels.unlabelled,
    LABEL: labels.read,
}
