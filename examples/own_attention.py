"""Trains a hand-written block with a sliding window, a soft cap and a learned bias.

python examples/own_attention.py
"""

import torch
from torch import Tensor, nn

import attnfuse

WIDTH, HEADS, WINDOW, CAP = 256, 4, 64, 30.0


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.slopes = nn.Parameter(torch.full((HEADS, 1, 1), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        distance = position[:, None] - position
        scores = CAP * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / CAP) - self.slopes * distance
        scores = scores.masked_fill((distance < 0) | (distance >= WINDOW), -torch.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def main() -> None:
    device, length = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 256)
    torch.manual_seed(0)
    model, x = Block().to(device), torch.randn(2, length, WIDTH, device=device)

    report = attnfuse.explain(model, target="h100")(x)
    print(f"On an H100:\n{report}\n")
    assert report.sites[0].matched

    compiled = torch.compile(model, backend="attnfuse")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(10):
        loss = nn.functional.mse_loss(compiled(x), x.roll(1, 1))  # learns to copy the token before
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
