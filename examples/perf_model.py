"""A performance model for FlashAttention-3's forward operator. docs/performance-models.md explains the numbers.

attnfuse trace trace.json --models examples/perf_model.py
"""

import attnfuse

attnfuse.register_perf_model(
    "flash_attn_3::_flash_attn_forward",
    q=0,
    k=1,
    v=2,
    layout="BNHD",
    cu_seqlens_q=7,
    max_seqlen_q=12,
    max_seqlen_k=13,
    block_table=14,
    causal=24,
    window_left=25,
    window_right=26,
    softcap=28,
)
