"""Trains a small block of hand-written attention on several processes: gloo on CPUs, nccl on GPUs.

torchrun --nproc-per-node 2 examples/train_distributed.py --parallel ddp|fsdp|tensor|sequence
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import attnfuse

WIDTH, HEAD, LENGTH, BATCH = 256, 32, 256, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # The number of heads is left open, since tensor parallelism gives each rank only some of them.
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        scores = q @ k.mT * HEAD**-0.5
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def distribute(model: nn.Module, how: str, mesh: DeviceMesh) -> nn.Module:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if how == "fsdp":
        return fully_shard(model, mesh=mesh)
    if how == "sequence":  # every rank has all the weights, and a part of the tokens
        return distribute_module(model, mesh)
    return parallelize_module(model, mesh, {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", choices=("ddp", "fsdp", "tensor", "sequence"), default="ddp")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--then", default="inductor", help="the backend that compiles the rest of the graph")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = distribute(Block().to(device), args.parallel, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    compiled = torch.compile(model, backend=attnfuse.backend(then=args.then))

    torch.manual_seed(1 + dist.get_rank() * (args.parallel in ("ddp", "fsdp")))  # the others share one batch
    x = torch.randn(BATCH, LENGTH, WIDTH, device=device)
    target = x.roll(1, 1)
    if args.parallel == "sequence":
        x, target = (distribute_tensor(each, mesh, [Shard(1)]) for each in (x, target))
    for step in range(args.steps):
        loss = (compiled(x) - target).square().mean()
        loss = loss.full_tensor() if args.parallel == "sequence" else loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        line = f"step {step} loss {loss.item():.4f}"  # every rank must wait for the sum
        if dist.get_rank() == 0:
            print(line)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
