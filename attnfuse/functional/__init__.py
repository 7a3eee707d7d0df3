"""flash-attn's functions and PyTorch's SDPA, with their arguments and conventions, and latent attention."""

from attnfuse.functional.batches import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from attnfuse.functional.indices import check_indices
from attnfuse.functional.kvcache import flash_attn_with_kvcache
from attnfuse.functional.merge import merge_attention_states
from attnfuse.functional.mla import mla_attention, mla_decode, mla_varlen_attention
from attnfuse.functional.mla_backward import mla_dense_backward, mla_varlen_backward
from attnfuse.functional.sdpa import scaled_dot_product_attention
from attnfuse.functional.sparse import flash_mla_sparse_fwd

__all__ = [
    "check_indices",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "merge_attention_states",
    "mla_attention",
    "mla_decode",
    "mla_dense_backward",
    "mla_varlen_attention",
    "mla_varlen_backward",
    "scaled_dot_product_attention",
]
