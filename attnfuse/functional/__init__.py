"""Drop-in functions for flash-attn 2 and for PyTorch's SDPA, and functions for multi-head latent attention (MLA).

The flash-attn functions keep that package's names, arguments, defaults and layouts. They differ in these ways:

| Subject | Here |
| - | - |
| Dtypes | fp16, bf16, fp32 and FP8 work, and fp64 on a CPU. Autocast casts as for SDPA, or to a cache's dtype |
| head_dim | It may be 1 to 512, and v's may differ from k's |
| Page size | It may be any from 1 up. `cache_leftpad` works with pages too |
| `max_seqlen` | It only guides the choice of tiles, and sizes `S_dmask`. A tensor given for it is not read |
| Offsets, lengths and tables | They may be int64 too. Tokens outside the offsets get zeros, and zero gradients |
| Log-sum-exp | It has a gradient, and is -inf for a row with no key |
| `S_dmask` | It holds the normalised weights `[batch, heads, queries, keys]`, negative where they were dropped |
| Dropout | It follows `torch.manual_seed`, with other draws |
| `deterministic` | It also makes a sequence's result independent of the rest of its batch |
| A write to the result before the backward | It is allowed, and costs a second forward |

`torch.use_deterministic_algorithms(True)` acts as `deterministic` does, and also on `flash_attn_with_kvcache`.

**New values.** A new `softmax_scale`, `window_size`, `softcap` or `dropout_p` compiles no kernel, unless it switches a
feature on or off, or the scale is not between 1e-6 and 1e6. Under `torch.compile`, a number that changes takes one more
graph, but Dynamo compiles for each value of an int that a module holds. Each may also be a tensor. The kernels read a
scale on the GPU, while the host reads the others, which breaks a compiled graph.

**Host time.** From the second eager call with the same shapes, strides and options, a call only allocates and launches.
An int `cache_seqlens`, a profiler, or a dispatch or function mode keeps it on the longer path.

**CPU tensors** run sequence by sequence in PyTorch's fused SDPA. A soft cap, dropout, a log-sum-exp or 16-bit ALiBi
writes the scores out, as do `mla_decode` and the two MLA backwards. With `TRITON_INTERPRET=1`, fp16 and fp32 tensors
run the kernels.

**FP8 operands.** A value is its element times its scale. `q_descale`, `k_descale` and `v_descale` are fp32 tensors of
shape `[batch, kv heads]`, and may be expanded from one number. A missing one is 1, and that of a wider operand is not
read. If q, k and v are all e4m3, the result is bf16. On Hopper, where there is no cache and it pays, both products then
take 8 bits, and the weights are rounded to e4m3. If only k and v are FP8 (e4m3 or e5m2), they are widened exactly, and
the result has q's dtype.

**Bad input.** A wrong rank, shape, dtype, device or ratio of heads raises before anything is launched or written.
`check_indices` describes what happens to an index that is out of range.
"""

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
