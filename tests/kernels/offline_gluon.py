"""Compiles each variant of the Gluon kernels for sm_90, and prints what it uses."""

import torch

import attnfuse
from attnfuse.cost_model import ours, profiles
from tests.kernels import steer
from tests.kernels.no_gpu import pretend
from tests.support import attention, causal, gradients, grid, masked, qkv

pretend(
    90, profiles.target("h100"), lambda: label, lambda name: name.endswith(("gluon", "sums", "shares", "bits", "bias"))
)
steer.pin(setattr, family="sm90", backward="fused", shares=1)


def train(fn, *args, **options):
    backend = attnfuse.backend(kernel="flash", strict=True, then="aot_eager", **options)
    gradients(torch.compile(fn, backend=backend, dynamic=False), args)


def operands(d, dv=None, length=1024):
    return qkv(2, 4, length, length, d, dv=dv, kv_heads=2, dtype=torch.bfloat16)


for d, dv in ((64, 64), (128, 128), (192, 128), (256, 256)):
    label = f"main {d}"
    train(causal, *operands(d, dv))
label = "mask of data"
train(
    masked(lambda i, j, doc: (j <= i) & (doc[i] == doc[j]), "min"), *operands(128, length=1000), torch.ones(1000).int()
)
label = "program in whole tiles"
table = torch.zeros(4, 7)
looked_up = attention(lambda s: torch.tanh(s) + table[:, (grid(s)[0] - grid(s)[1]).clamp(0, 6)].to(s.dtype))
train(looked_up, *operands(72), deterministic=True)

steer.pin(setattr, shares=2)
label, offsets = "varlen", torch.zeros(3, dtype=torch.int32)
varlen = [x[0].transpose(0, 1) for x in qkv(1, 16, 8192, 8192, 64, dtype=torch.bfloat16)]
gradients(lambda *x: attnfuse.functional.mla_varlen_attention(*x, offsets, offsets, 4096, 4096, causal=True), varlen)
label = "main latent"
q, cache = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((2, 1, 128, 576), (8, 64, 1, 576)))
attnfuse.functional.mla_decode(q, cache, torch.zeros(2, 4, dtype=torch.int32), offsets[:2], 512, num_splits=2)
label, ours.KERNELS = "paged", ("flash",)
q, pages = operands(128)[0].transpose(1, 2), torch.zeros(2, 64, dtype=torch.int32)
for size in 16, 64:
    cache = torch.zeros(8, size, 2, 128, dtype=torch.bfloat16)
    attnfuse.functional.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=offsets[:2], block_table=pages)
