"""One rank's share of a million packed tokens, forward and backward, beside the same documents on one GPU.

PyTorch's fake process group stands for eight GPUs, so the times leave out the network. Its all-to-all writes nothing,
and what memory happens to hold would change the work: NaNs are repaired, and zeros draw less power. So here it copies
what was sent, which also gives the step one right answer. The documents are on every rank, and pass through no
collective.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.timing import Measure, check, peak_mib, wall_clock

RANKS, HEADS, KV_HEADS = 8, 32, 8
LENGTHS = 32_772, 41_000, 57_300  # of the documents in an eighth of the tokens
BY_NUMBER, BY_START = ROWS = "documents by number", "documents by their first token"
_CHECKED = 64  # tokens


def attend(name: str, q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    """Of [batch, tokens, heads, channels]. `documents` has an entry for each token."""
    at = torch.arange(q.shape[1], device=q.device)
    same = documents[:, None] == documents if name == BY_NUMBER else at >= documents[:, None]
    k, v = (x[:, :, :, None].expand(-1, -1, -1, q.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (k, v))
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~(same & (at <= at[:, None])), -torch.inf)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2).contiguous()


def documents_of(name: str, lengths: list[int], device: str) -> Tensor:
    each = range(len(lengths)) if name == BY_NUMBER else [0, *accumulate(lengths[:-1])]
    return torch.tensor(each).repeat_interleave(torch.tensor(lengths)).to(device)


def fake_mesh(device: str, stack: ExitStack) -> Any:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    stack.callback(dist.destroy_process_group)
    stack.callback(_clear_sharding_prop_cache)  # it would hand back this mesh in place of a later, equal one
    theirs = torch.library.get_kernel("c10d::alltoall_base_", device.upper())

    def echo(keys: Any, received: Tensor, sent: Tensor, *args: Any) -> Any:
        work = theirs.call_boxed(keys, received, sent, *args)
        received.copy_(sent)
        return work

    library = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
    library.impl("alltoall_base_", echo, device.upper(), with_keyset=True)
    return init_device_mesh(device, (RANKS,))


def _echoed(x: Tensor) -> Tensor:
    """The whole sequence as this rank gets it: for the tokens of each rank, the heads that it sent there."""
    return x.unflatten(2, (RANKS, -1)).movedim(2, 1).flatten(1, 2)


def _check(name: str, given: list[Tensor], found: list[Tensor], start: int, end: int) -> None:
    """The last tokens of a document against fp32. No other queries see their keys, so all gradients are whole."""
    q, k, v, grad = (x[0, start:end].detach().float() for x in given)
    few = min(_CHECKED, end - start)
    with torch.enable_grad():
        q, k, v = (x.requires_grad_() for x in (q[-few:], k, v))
        scores = torch.einsum("ihgd,jhd->hgij", q.unflatten(1, (k.shape[1], -1)), k) * q.shape[-1] ** -0.5
        seen = torch.ones_like(scores[0, 0], dtype=torch.bool).tril(end - start - few)
        out = torch.einsum("hgij,jhd->ihgd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v).flatten(1, 2)
        wanted = out, *torch.autograd.grad(out, (q, k, v), grad[-few:])
    for label, got, want in zip(("result", "dq", "dk", "dv"), found, wanted, strict=True):
        check(f"{name}'s {label}", got[0, end - few : end], want[-few:], 2e-2)


def step(
    name: str,
    lengths: tuple[int, ...] = LENGTHS,
    channels: int = 128,
    device: str = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    backend: Any = "attnfuse",
) -> Measure:
    """One GPU has all heads of one of each document, and a rank an eighth of the heads of eight of each: equal work.

    The fake group lasts until the step has been timed.
    """
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.experimental import implicit_replication

    stack = ExitStack()
    mesh, packed = fake_mesh(device, stack), sorted(lengths * RANKS)  # so that documents run across the ranks
    shapes = [(1, sum(lengths), heads, channels) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    given = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    compiled = torch.compile(partial(attend, name), backend=backend, dynamic=False, fullgraph=True)

    @torch.enable_grad()
    def run(spread: Callable[[Tensor], Tensor], documents: Tensor) -> list[Tensor]:
        *leaves, grad = map(spread, given)
        with implicit_replication():
            out = compiled(*(x.requires_grad_() for x in leaves), documents)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    runs = {
        "sharded": partial(run, lambda x: DTensor.from_local(x, mesh, [Shard(1)]), documents_of(name, packed, device)),
        "one GPU": partial(run, Tensor.detach, documents_of(name, list(lengths), device)),
    }
    _check("one GPU", given, runs["one GPU"](), sum(lengths[:-1]), sum(lengths))
    found = [_echoed(x.redistribute(placements=[Shard(1)]).to_local()) for x in runs["sharded"]()]
    ends, echoed = [0, *accumulate(packed)], list(map(_echoed, given))
    across = next(at for at, end in enumerate(ends[1:]) if ends[at] // sum(lengths) != (end - 1) // sum(lengths))
    for at in (across, len(packed) - 1):
        _check("sharded", echoed, found, ends[at], ends[at + 1])
    flops = 14 * channels * HEADS * sum(n * (n + 1) // 2 for n in lengths)

    def measure() -> dict[str, float]:
        with stack:
            times = wall_clock(runs, 3, 1)
            memory = {"sharded MiB": peak_mib(runs["sharded"])} if device == "cuda" else {}
        rates = {f"{label} TFLOP/s": flops / time / 1e6 for label, time in times.items()}
        return {label: time / 1e3 for label, time in times.items()} | rates | memory

    return measure
