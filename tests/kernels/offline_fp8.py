"""Compiles the kernels that read or write 8 bits for a GPU that is not there, and prints what each uses."""

import torch

import attnfuse
from attnfuse import functional as AF
from attnfuse.cost_model import ours, profiles
from attnfuse.ir.fp8 import E4M3, E5M2
from tests.kernels import steer
from tests.kernels.no_gpu import pretend
from tests.support import masked, qkv


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


scale, lengths, table = torch.ones(2, 2), zeros(2, dtype=torch.int32), zeros(2, 64, dtype=torch.int32)
scales = {"k_descale": scale, "v_descale": scale}
for capability, name in (80, "a100"), (90, "h100"):
    wanted = ("split_kv", "append", "gluon", "queries", "keys", "blocks")
    pretend(capability, profiles.target(name), lambda: label, lambda name: name.endswith(wanted))  # noqa: B023
    steer.pin(setattr, family="fp8")
    label, new = f"paged {capability}", zeros(2, 1, 2, 128)
    k, v = zeros(8, 16, 2, 128, dtype=E4M3), zeros(8, 16, 2, 128, dtype=E5M2)
    AF.flash_attn_with_kvcache(zeros(2, 1, 8, 128), k, v, new, new, cache_seqlens=lengths, block_table=table, **scales)
label = "latent"
AF.mla_decode(zeros(2, 1, 16, 576), zeros(8, 64, 1, 656, dtype=torch.uint8), table, lengths, 512)

label, ours.KERNELS = "main e4m3", ("flash",)
q, k = zeros(2, 1024, 4, 128, dtype=E4M3), zeros(2, 1024, 2, 128, dtype=E4M3)
AF.flash_attn_func(q, k, k, causal=True, **scales)
label, offsets = "main quantised", zeros(3, dtype=torch.int32)
q, k = zeros(8192, 4, 128), zeros(8192, 2, 128)
AF.flash_attn_varlen_func(q, k, k, offsets, offsets, 4096, 4096, causal=True, precision="fp8")
label, documents = "pieces", masked(lambda i, j, doc: (j <= i) & (doc[i] == doc[j]))
with torch.no_grad():
    args = *qkv(1, 2, 1000, 1000, 192, dv=192, dtype=torch.bfloat16), torch.ones(1000).int()
    attnfuse.explain(documents, kernel="flash", precision="fp8", strict=True)(*args)
