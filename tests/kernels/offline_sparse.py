"""Compiles the kernels of sparse attention for a GPU that is not there, and prints what each uses."""

from dataclasses import replace

import torch

import attnfuse
from attnfuse import functional as AF
from attnfuse.cost_model import profiles
from tests.kernels.no_gpu import pretend
from tests.patterns.test_indexers import arguments, usual

WANTED = "indexer", "picked", "gluon", "list"
small = replace(profiles.target("a100"), shared_memory=99 * 1024, capability=86)
for label, device, queries, d, dtype in (
    ("wide", small, 256, 256, torch.float32),
    ("step", profiles.target("h100"), 1, 128, torch.bfloat16),
    ("prompt", profiles.target("h100"), 256, 128, torch.bfloat16),
):
    pretend(device.capability, device, lambda: label, lambda name: name.endswith(WANTED))  # noqa: B023
    attnfuse.explain(usual, kernel="sparse", strict=True)(*arguments(1, queries, 64, 512, d, dtype))

label = "latent"
q, kv = (torch.zeros(256, heads, 576, dtype=torch.bfloat16, requires_grad=True) for heads in (128, 1))
AF.flash_mla_sparse_fwd(q, kv, torch.zeros(256, 1, 2048, dtype=torch.int32), 0.1)[0].sum().backward()
