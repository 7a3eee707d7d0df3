"""The operators that need no registering: PyTorch's, flash-attn's and ours."""

import math
from functools import partial

from attnfuse.rewriter.operators import FORWARDS
from attnfuse.traces.arguments import Arguments, Unreadable
from attnfuse.traces.registry import Model, Reader
from attnfuse.traces.shapes import Shape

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


def _ours(backward: bool, args: Arguments) -> Shape:
    """The profiler records no strings, and so not the description. Plain operands are read; layouts are not."""
    q, k, v = map(args.dims, range(3))
    if not (2 <= len(q) == len(k) == len(v)) or 0 in (*q, *k, *v) or (q[0] == 1 and args.holds_vectors(3)):
        raise Unreadable("a trace does not hold the lengths of operands that may be varlen or cached")
    batch = q[0] if len(q) > 3 else 1
    heads = math.prod(q[:-2]) // batch
    group = math.prod(size for size, shared in zip(q[:-2], k, strict=False) if shared == 1)
    batch, heads = (batch, heads) if heads % group == 0 else (1, batch * heads)
    return Shape(batch, heads, heads // group, q[-2], k[-2], q[-1], v[-1], args.dtype(0), backward, mask_known=False)


def _packed(_: Arguments) -> Shape:
    raise Unreadable("a trace does not hold the shapes of q, k and v inside its buffers")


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
    **{f"attnfuse::{kernel}{suffix}": partial(_ours, False) for kernel in FORWARDS for suffix in ("", "_train")},
    "attnfuse::backward": partial(_ours, True),
    **{f"attnfuse::packed_qkv{suffix}": _packed for suffix in ("", "_train", "_backward")},
}
