"""What the tests of attention in several parts share."""

import torch

import attnfuse
from attnfuse.testing import assert_not_fused
from tests.support import Spy, assert_trains


def weights(q, k):
    return (q @ k.mT / 3).softmax(-1)


def assert_calls(count, fn, *args, kernel="reference"):
    """Values and gradients are eager's, from this many calls, and no product of the source is left."""
    spy = assert_trains(fn, *args, kernel=kernel, then="eager")
    assert len(spy.nodes(f"attnfuse.{kernel}")) == count
    assert not any(map(spy.nodes, ("matmul", "einsum", "linear", "tensordot", "amax")))


def assert_left(reason, fn, *args):
    sites = assert_not_fused(fn, *args, kernel="reference").sites
    assert any(reason in site.reason for site in sites), sites


def priced(fn, *shapes):
    """The sites of a call in bf16 on an H100."""
    args = [torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in shapes]
    return attnfuse.explain(fn, target="h100")(*args).sites


def compiled(fn, dynamic=False, **options):
    spy = Spy()
    return torch.compile(fn, backend=attnfuse.backend(then=spy, **options), dynamic=dynamic, fullgraph=True), spy
