"""What each process of test_distributed.py runs: `python -m tests.rewriter.group BACKEND RANK RANKS FOLDER NAME...`."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import tests.conftest  # noqa: F401 (it sets up the interpreter before Triton is imported)
from tests.rewriter.scenarios import BY_RANKS
from tests.support import GPU

PATIENCE = timedelta(seconds=120)  # with a rank that may be compiling
AFTER_A_FAILURE = timedelta(seconds=10)
# Gloo promises only a broadcast and an all-reduce of CUDA tensors. Functional collectives end in these operators too.
_STAGED = ["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_", "alltoall_base_"]
_STAGED += ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_"]
_STAGED += ["allreduce_coalesced_"]


def through_the_cpu(operator, *args, **options):
    """Each of them writes to its first argument, and returns its work last."""
    moved = tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), args)
    found = operator(*moved, **options)
    dist.Work.unbox(work := found[-1] if isinstance(found, tuple) else found).wait()
    for given, written in zip(tree_leaves(args[0]), tree_leaves(moved[0]), strict=True):
        given.data.copy_(written)
    return (args[0], work) if isinstance(found, tuple) else work


def main(backend, rank, ranks, folder, *names):
    """A rank ends if the others do not come out of a scenario with it, as their collectives would then be astray."""
    rank, ranks, errors = int(rank), int(ranks), {}
    store, library = dist.FileStore(f"{folder}/store", ranks), torch.library.Library("c10d", "IMPL")
    if GPU:
        torch.cuda.set_device(0)
        torch.cuda.init()
    if GPU and backend == "gloo":  # nccl refuses ranks that share a card, and a mesh would choose it over plain "gloo"
        backend = "cpu:gloo,cuda:gloo"
        for name in _STAGED:
            library.impl(name, partial(through_the_cpu, getattr(torch.ops.c10d, name).default), "CUDA")
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
    for name in names:
        torch._dynamo.reset()
        torch.manual_seed(0)
        try:
            BY_RANKS[ranks][name]()
            errors[name] = None
        except BaseException:  # pytest's failures are no exceptions
            errors[name] = traceback.format_exc()
        Path(folder, "new" + str(rank)).write_text(json.dumps(errors))
        Path(folder, "new" + str(rank)).replace(Path(folder, f"{rank}.json"))
        if GPU:
            torch.cuda.synchronize()  # after some errors the device is of no more use
            torch.cuda.empty_cache()
        store.set(f"{name} {rank}", "")
        store.wait([f"{name} {other}" for other in range(ranks)], AFTER_A_FAILURE if errors[name] else PATIENCE)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
