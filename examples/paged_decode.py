"""Fills a paged cache with prompts of unequal lengths, decodes a few steps, and checks each against PyTorch.

python examples/paged_decode.py
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnfuse.functional import flash_attn_with_kvcache

HEADS, KV_HEADS, SIZE, PAGE, PAGES_EACH = 8, 2, 64, 16, 4
PROMPTS, STEPS = (40, 7, 15), 4


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last query of one sequence, over all its keys."""
    q, k, v = (x.transpose(0, 1) for x in (q[-1:], k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    batch = len(PROMPTS)
    q, k, v = (torch.randn(batch, PAGE * PAGES_EACH, heads, SIZE).to(device) for heads in (HEADS, KV_HEADS, KV_HEADS))
    caches = torch.empty(2, batch * PAGES_EACH, PAGE, KV_HEADS, SIZE, device=device)  # unused slots may hold anything
    table = torch.randperm(batch * PAGES_EACH, dtype=torch.int32, device=device).view(batch, PAGES_EACH)

    for row, length in enumerate(PROMPTS):
        q_new, k_new, v_new = (x[row, None, :length] for x in (q, k, v))
        flash_attn_with_kvcache(
            q_new, *caches, k_new, v_new, cache_seqlens=0, block_table=table[row, None], causal=True
        )

    lengths = torch.tensor(PROMPTS, dtype=torch.int32, device=device)
    for step in range(STEPS):
        q_new, k_new, v_new = (x[torch.arange(batch, device=device), lengths, None] for x in (q, k, v))
        out = flash_attn_with_kvcache(q_new, *caches, k_new, v_new, cache_seqlens=lengths, block_table=table)
        lengths += 1
        want = torch.stack([plain(q[row, :n], k[row, :n], v[row, :n]) for row, n in enumerate(lengths.tolist())])
        torch.testing.assert_close(out, want, atol=1e-4, rtol=1e-4)
        print(f"step {step}: lengths {lengths.tolist()}, largest difference {(out - want).abs().max():.1e}")


if __name__ == "__main__":
    main()
