"""Compiles the kernels for a GPU that is not there, and prints what each uses. Run with the capability, as `90`."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnfuse
from attnfuse.cost_model import profiles, tiles
from attnfuse.functional import dispatch
from attnfuse.kernels.launch import Launch
from attnfuse.rewriter import choose, operators, training
from tests.support import attention, causal, gradients, grid, masked, qkv

CAPABILITY = int(sys.argv[1])
DEVICE = profiles.target("h100" if CAPABILITY == 90 else "a100")
SCALARS = 2  # loads of a sequence's length
KEEP = torch.ones(2, 1, 1, 1024, dtype=torch.bool)
CASES = {
    "causal": (causal,),
    "padded": (masked(lambda i, j, keep: (j <= i) & keep, "min"), KEEP),
    "additive": (attention(lambda s, m: torch.tanh(s / 50) * 50 + m.to(s.dtype)), torch.zeros(2, 1, 1024, 1024)),
    "table": (attention(lambda s, t: s + t[(grid(s)[0] - grid(s)[1]) % 7].to(s.dtype)), torch.zeros(7)),
}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def compile_only(self, args, stages):
    kernel = self.kernel.warmup(*args, grid=self.grid, num_stages=stages, **self.options)
    if kernel.metadata.shared > DEVICE.shared_memory:
        raise triton.runtime.errors.OutOfResources(kernel.metadata.shared, DEVICE.shared_memory, "shared memory")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    found = {"stack": int(re.search(r"STACK:(\d+)", usage)[1]), "tma": "cp.async.bulk" in ptx, "mma": "mma" in ptx}
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (\w+)", ptx)
    found["wide"] = ptx.count("ld.global.v4.b32") + sum(int(size, 0) == 16 for size in copies)
    found["narrow"] = len(re.findall(r"ld\.global\.(?:v\d\.)?b16|ld\.global\.v2", ptx))
    found["narrow"] += sum(int(size, 0) < 16 for size in copies) + max(ptx.count("ld.global.b32") - SCALARS, 0)
    print(json.dumps({"case": label, "kernel": kernel.name, **found}))


triton.runtime.driver.set_active(Driver())
Launch._start = compile_only
profiles.of = lambda _: replace(DEVICE)
operators.kernel_device = training.kernel_device = choose.kernel_device = lambda _: DEVICE
with torch.no_grad():
    for name, dtype, d, kernel in [
        *((name, torch.bfloat16, 128, kernel) for name in CASES for kernel in ("flash", "split_kv")),
        *(("causal", dtype, d, "flash") for dtype in (torch.float16, torch.float32) for d in (7, 64, 256, 512)),
    ]:
        label = f"{name} {dtype} {d} {kernel}"
        fn, *extras = CASES[name]
        queries = 1024 if kernel == "flash" else 1
        args = (
            *qkv(2, 8, queries, 1024, d, kv_heads=2, dtype=dtype),
            *(x[..., :queries, :] if x.ndim > 1 else x for x in extras),
        )
        attnfuse.explain(fn, kernel=kernel, strict=True, **{"triton.cudagraphs": True})(*args)
    if CAPABILITY == 80:  # where a summary's slabs of it would not fit
        label, wide = "mask of 8 bytes", torch.ones(1024, 1024, dtype=torch.int64)
        fn, args = masked(lambda i, j, keep: keep != 0, "min"), qkv(2, 8, 1024, 1024, 128, dtype=torch.bfloat16)
        attnfuse.explain(fn, kernel="flash", strict=True)(*args, wide)
    label = "unaligned bias"
    bias = torch.zeros(8, 1123, 1123, dtype=torch.bfloat16)
    attnfuse.explain(attention(torch.add), kernel="flash")(*qkv(1, 8, 1123, 1123, 64, dtype=torch.bfloat16), bias)

dispatch.uses_kernels = lambda _: True
table, lengths, offsets = (torch.zeros(shape, dtype=torch.int32) for shape in ((2, 8), 2, 3))
for d in (7, 72, 80, 96, 192) if CAPABILITY == 90 else (80,):
    q, k, v = (x.transpose(1, 2).contiguous() for x in qkv(2, 3, 1, 16, d, kv_heads=1, dtype=torch.bfloat16))
    label = f"paged {d}"
    attnfuse.functional.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, num_splits=1)
    label = f"contiguous {d}"
    with torch.no_grad():
        attnfuse.explain(attention(), kernel="split_kv")(*qkv(2, 3, 1, 50, d, kv_heads=1, dtype=torch.bfloat16))
label = "append"
attnfuse.functional.flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1], k[0, :, 0, :8], k[0, :, 0, :8], lengths)
label = "varlen"
ragged = [x[0].transpose(0, 1) for x in qkv(1, 8, 8192, 8192, 64, dtype=torch.bfloat16)]
gradients(lambda *x: attnfuse.functional.flash_attn_varlen_func(*x, offsets, offsets, 4096, 4096, causal=True), ragged)

for name, two_passes in (("padded", True), ("table", True), ("causal", False)):
    label = f"{name} backward"
    fn, *extras = CASES[name]
    if not two_passes:
        tiles.DQ[2][128] = [tile._replace(rate=1e-6) for tile in tiles.DQ[2][128]]
    backend = attnfuse.backend(kernel="flash", strict=True, then="eager", **{"triton.cudagraphs": True})
    gradients(torch.compile(fn, backend=backend), (*qkv(2, 2, 1024, 1024, 128, dtype=torch.bfloat16), *extras))
