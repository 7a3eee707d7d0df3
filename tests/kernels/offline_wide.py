"""Compiles wide heads for the GPUs other than Hopper, and prints what each kernel uses."""

import torch

import attnfuse
from attnfuse.cost_model.devices import Device, Facts, matmul_estimate
from attnfuse.functional import flash_attn_func, mla_attention, mla_decode
from attnfuse.runtime import bind
from tests.kernels.no_gpu import pretend
from tests.support import attention, gradients, qkv

SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 100: 232448, 120: 101376}
HALF, FP32 = torch.bfloat16, torch.float32


def train(d, dv, dtype):
    args = [x.transpose(1, 2) for x in qkv(1, 4, 1024, 1024, d, dv=dv, kv_heads=2, dtype=dtype)]
    gradients(lambda *x: (flash_attn_func if d == dv else mla_attention)(*x, causal=True), args)


def learn_a_bias(d, dtype):
    backend = attnfuse.backend(kernel="flash", strict=True, then="eager")
    args = *qkv(1, 2, 256, 256, d, dtype=dtype), torch.zeros(2, 256, 256, dtype=dtype)
    gradients(torch.compile(attention(torch.add), backend=backend), args)


def decode(dtype):
    table, lengths = torch.zeros(8, 16, dtype=torch.int32), torch.zeros(8, dtype=torch.int32)
    mla_decode(torch.zeros(8, 1, 128, 640, dtype=dtype), torch.zeros(8, 64, 640, dtype=dtype), table, lengths, 512)


CASES = {
    80: [(train, 256, 256, FP32)],
    86: [(train, 128, 128, FP32), (decode, FP32)],
    89: [(train, 256, 256, HALF), (train, 64, 512, FP32)],
    100: [(train, 256, 256, HALF), (decode, HALF)],
    120: [(learn_a_bias, 512, HALF), (decode, HALF)],
}

for capability, cases in CASES.items():
    rate = matmul_estimate(capability, 100)
    facts = Facts("absent", capability, 100, SHARED_MEMORY[capability], 40 << 20, "flash", 1.0, rate)
    pretend(capability, Device.of(facts), lambda capability=capability: capability, optimised=lambda _: False)
    bind.forget()
    for case, *args in cases:
        case(*args)
