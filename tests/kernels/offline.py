"""Compiles the portable kernels for a GPU that is not there, and prints what each uses. Run with `80` or `90`."""

import sys
from dataclasses import replace

import torch

import attnfuse
from attnfuse.cost_model import profiles
from tests.kernels import steer
from tests.kernels.no_gpu import pretend
from tests.support import attention, causal, gradients, grid, masked, qkv

CAPABILITY = int(sys.argv[1])
DEVICE = replace(profiles.target("h100" if CAPABILITY == 90 else "a100"), portable_only=True)
SIZES = (7, 64, 256, 512) if CAPABILITY == 80 else (256,)  # an A100 has the less shared memory
KEEP = torch.ones(2, 1, 1, 1024, dtype=torch.bool)
CASES = {
    "causal": (causal,),
    "padded": (masked(lambda i, j, keep: (j <= i) & keep, "min"), KEEP),
    "additive": (attention(lambda s, m: torch.tanh(s / 50) * 50 + m.to(s.dtype)), torch.zeros(2, 1, 1024, 1024)),
    "table": (attention(lambda s, t: s + t[(grid(s)[0] - grid(s)[1]) % 7].to(s.dtype)), torch.zeros(7)),
}


FORWARDS = CASES if CAPABILITY == 80 else ("causal", "additive")
pretend(CAPABILITY, DEVICE, lambda: label, optimised=lambda name: name in ("attnfuse_flash", "attnfuse_split_kv"))
with torch.no_grad():
    for name, dtype, d, kernel in [
        *((name, torch.bfloat16, 128, kernel) for name in FORWARDS for kernel in ("flash", "split_kv")),
        *(("causal", dtype, d, "flash") for dtype in (torch.float16, torch.float32) for d in SIZES),
    ]:
        label = f"{name} {dtype} {d} {kernel}"
        fn, *extras = CASES[name]
        queries = 1024 if kernel == "flash" else 1
        args = (
            *qkv(2, 8, queries, 1024, d, kv_heads=2, dtype=dtype),
            *(x[..., :queries, :] if x.ndim > 1 else x for x in extras),
        )
        attnfuse.explain(fn, kernel=kernel, strict=True, **{"triton.cudagraphs": True})(*args)
    label = "unaligned bias"
    bias = torch.zeros(8, 1123, 1123, dtype=torch.bfloat16)
    attnfuse.explain(attention(torch.add), kernel="flash")(*qkv(1, 8, 1123, 1123, 64, dtype=torch.bfloat16), bias)

table, lengths, offsets = (torch.zeros(shape, dtype=torch.int32) for shape in ((2, 8), 2, 3))
for d in (7, 72, 192) if CAPABILITY == 90 else (80,):
    q, k, v = (x.transpose(1, 2).contiguous() for x in qkv(2, 3, 1, 16, d, kv_heads=1, dtype=torch.bfloat16))
    label = f"paged {d}"
    attnfuse.functional.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, num_splits=1)
    label = f"contiguous {d}"
    with torch.no_grad():
        attnfuse.explain(attention(), kernel="split_kv")(*qkv(2, 3, 1, 50, d, kv_heads=1, dtype=torch.bfloat16))
label = "append"
attnfuse.functional.flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1], k[0, :, 0, :8], k[0, :, 0, :8], lengths)
ends = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "rotary_seqlens": lengths, "cache_seqlens": lengths}
new = k[0, :2], v[0, :2], None, k[0, :, 0, :2], k[0, :, 0, :2]
if CAPABILITY == 80:
    attnfuse.flash_attn_interface.flash_attn_with_kvcache(q[:, 0], k, v, *new, **ends, causal=True, attention_chunk=6)
    label = "backward alone"
    attnfuse.functional.mla_dense_backward(k, k, k, k, k, torch.zeros(2, 1, 16))
label = "varlen"
varlen = [x[0].transpose(0, 1) for x in qkv(1, 8, 8192, 8192, 64, dtype=torch.bfloat16)]
gradients(lambda *x: attnfuse.functional.flash_attn_varlen_func(*x, offsets, offsets, 4096, 4096, causal=True), varlen)

for name, two_passes in (*((("padded", True), ("table", True)) if CAPABILITY == 80 else ()), ("causal", False)):
    label = f"{name} backward"
    fn, *extras = CASES[name]
    if not two_passes:
        steer.pin(setattr, backward="fused")
    backend = attnfuse.backend(kernel="flash", strict=True, then="eager", **{"triton.cudagraphs": True})
    gradients(torch.compile(fn, backend=backend), (*qkv(2, 2, 1024, 1024, 128, dtype=torch.bfloat16), *extras))
