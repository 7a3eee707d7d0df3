"""Scenarios in 16 bits, at sizes for the Gluon kernels. With no GPU they shrink, and those run in the simulator."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, restore_flash_attention_impl, sdpa_kernel

from attnfuse.cost_model import exchange, ours
from tests.kernels import steer
from tests.rewriter.ranks import SEQUENCE, WHOLE, Compiled, by_documents, dealt_out, mesh_of, sdpa, whole
from tests.support import DEVICE, GPU, assert_as_exact, attention, causal, gradients, masked, qkv

DTYPE, LENGTH = (torch.bfloat16, 2048) if GPU else (torch.float16, 256)
aten = torch.ops.aten


@contextmanager
def in_our_kernels():
    """Both passes must run in them, and in Gluon where there is that."""
    gluon = not GPU or torch.cuda.get_device_capability()[0] == 9
    with pytest.MonkeyPatch.context() as patch:
        if gluon:
            steer.take_gluon(patch.setattr)
        price = ours.price  # with so few heads, the portable kernel that splits the keys would win
        patch.setattr(ours, "price", lambda kernel, *args: price(kernel, *args) if kernel == "flash" else None)
        passes = steer.plans(patch.setattr)
        yield
    found = [plans for plans in passes if not gluon or any(plan.family == "sm90" for plan in plans.values())]
    assert {"forward" in plans for plans in found} == {True, False}, passes


def operands(h, kv_heads, d, short=0):
    """As a projection lays them out."""
    found = qkv(1, h, LENGTH - short, LENGTH - short, d, kv_heads=kv_heads, dtype=DTYPE, device=DEVICE)
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in found]


def sharded(fn, way, reference=None, documents=False, kernel="triton", then="aot_eager", **sizes):
    mesh, args = mesh_of(dist.get_world_size()), operands(**sizes)
    args += [torch.arange(args[0].shape[2], device=DEVICE) * 10 // (3 * LENGTH)] * documents
    spread = [distribute_tensor(x, mesh, [SEQUENCE if x.ndim == 4 else WHOLE]) for x in args]
    compiled = Compiled(fn, kernel, then=then if GPU else "aot_eager")
    with (
        in_our_kernels(),
        implicit_replication(),
        nullcontext() if GPU else sdpa_kernel(SDPBackend.MATH),
        mock.patch.object(exchange, "_RATE", 1e-3),  # as at great lengths, it is the balance of the work that counts
    ):
        got = [whole(x) for x in gradients(lambda *given: compiled.run(*given).full_tensor(), spread)]
        compiled.assert_fused()
    assert way in compiled.report.sites[0].reason, compiled.report
    assert_as_exact(got, reference or fn, args)


def _flash_on_a_cpu(stack):
    """What a GPU has between SDPA and the operators that the switch replaces."""

    def scaled_dot_product_attention(
        q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
    ):
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]

    def forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        given = *(x.transpose(1, 2) for x in (q, k, v)), None, None, q.shape[2], k.shape[2], 0.0, is_causal, False
        out, lse, *unused = aten._flash_attention_forward(*given, scale=scale)
        return out.transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], *unused

    def backward(*args, scale=None):
        found = aten._flash_attention_backward(*(x.transpose(1, 2) for x in args[:5]), *args[5:], scale=scale)
        return tuple(x.transpose(1, 2) for x in found)

    library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
    stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention))
    library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")


def real_ring(compiles, **sizes):
    """`context_parallel` as users have it: causal, in the balanced order, under PyTorch's switch."""
    mesh, args = mesh_of(dist.get_world_size()), operands(**sizes)
    weight = torch.randn(args[0].shape).to(DEVICE, DTYPE)
    mine = [x.clone(memory_format=torch.contiguous_format) for x in (*args, weight)]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] > k.shape[1])

    compiled = Compiled(attend, "auto", fullgraph=False)
    with ExitStack() as stack:
        activate_flash_attention_impl("attnfuse")
        stack.callback(restore_flash_attention_impl)
        if not GPU:
            _flash_on_a_cpu(stack)
        stack.enter_context(in_our_kernels())
        stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
        stack.enter_context(dealt_out(mesh, mine, 2))
        got = gradients(compiled.run if compiles else attend, mine[:3], mine[3])
    if compiles:
        compiled.assert_kept("context parallelism" if GPU else "")
    assert_as_exact(context_parallel_unshard(mesh, got, [2] * 4), causal, args, weight)


window = masked(lambda i, j: (j <= i) & (i - j < LENGTH // 3))
packed = partial(sharded, attention(by_documents), documents=True)
OF_ONE = {
    "half_alone": partial(sharded, causal, "", h=4, kv_heads=2, d=128),
    "real_ring_alone": partial(real_ring, False, h=4, kv_heads=2, d=128),
}
OF_TWO = {
    "half_documents_by_heads": partial(packed, "exchange", h=8, kv_heads=2, d=128),
    "half_documents_by_queries": partial(packed, "gathers", h=3, kv_heads=1, d=64, short=1),
    "half_sdpa_in_inductor": partial(sharded, sdpa, "exchange", causal, then="inductor", h=4, kv_heads=4, d=64),
    "real_ring": partial(real_ring, False, h=4, kv_heads=2, d=128),
    "real_ring_compiled": partial(real_ring, True, h=2, kv_heads=2, d=64),
}
OF_FOUR = {
    "half_window_by_queries": partial(sharded, window, "gathers", h=2, kv_heads=1, d=128),
    "real_ring_of_four": partial(real_ring, False, h=4, kv_heads=2, d=128),
}
