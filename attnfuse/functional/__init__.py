"""flash-attn's functions, with its names, arguments, layouts and conventions."""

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

__all__ = [
    "check_indices",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge_attention_states",
]
