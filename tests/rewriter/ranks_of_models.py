"""Scenarios of `attn_implementation="attnfuse"` on a sharded sequence, against one process under "eager".

Only they import transformers, which takes a rank some seconds.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental._context_parallel._attention import _cp_options

import attnfuse
from tests.rewriter.ranks import dealt_out, mesh_of
from tests.support import DEVICE, Spy, causal, qkv

LENGTH = 16
# The first row has a document that starts where a rank's part does, which no rank can see by itself.
PACKED = [[*range(4), *range(7), *range(5)], [*range(13), *range(3)]]


def _pair(name, **changes):
    from tests.front_door.hf_support import pair

    return [model.train() for model in pair(name, **changes)]


def _inputs(layout):
    ids, at = torch.randint(2, 64, (2, LENGTH)), torch.arange(LENGTH).repeat(2, 1)
    found = {"input_ids": ids, "position_ids": torch.tensor(PACKED) if layout == "packed" else at}
    if layout == "padded":
        found["attention_mask"] = torch.stack([at[0] >= 5, at[0] < 11]).long()
    return {name: x.to(DEVICE) for name, x in found.items()}


def _step(model, inputs, weight):
    out = model(**inputs, use_cache=False)[0]
    (out * weight).sum().backward()
    return out.detach() * (weight != 0)


def _assert_agree(ours, eager, inputs, shard, run=None):
    """`shard` is a context in which its tensors hold this rank's tokens."""
    from tests.front_door.hf_support import assert_close

    weight = torch.randn(eager(**inputs)[0].shape).to(DEVICE)
    weight *= inputs["attention_mask"][..., None] if "attention_mask" in inputs else 1
    want = _step(eager, inputs, weight)
    with shard([*inputs.values(), weight, want]):
        got, want = _step(ours if run is None else run, inputs, weight), want.clone()
    pairs = [
        (name, x.grad, eager.get_parameter(name).grad) for name, x in ours.named_parameters() if x.grad is not None
    ]
    assert len(pairs) == sum(x.grad is not None for x in eager.parameters())
    for _, grad, _ in pairs:
        dist.all_reduce(grad)
    for name, a, b in (("the result", got, want), *pairs):
        assert_close(a, b, name)


def _context(buffers):
    return dealt_out(mesh_of(dist.get_world_size()), buffers, 1)


def _drop_masks(model):
    """As accelerate's hooks do under context parallelism."""
    for module in (module for name, module in model.named_modules() if name.endswith("self_attn")):
        module.register_forward_pre_hook(
            lambda _, args, more: (args, more | {"attention_mask": None, "is_causal": True}), with_kwargs=True
        )


def in_context(name, layout, balanced=True, dropped=False, checkpoints=False, route=None, **changes):
    from tests.front_door.hf_support import take

    ours, eager = _pair(name, **changes)
    if dropped:
        _drop_masks(ours)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cp_options, "enable_load_balance", balanced)
        if route:
            take(route, patch)
        _assert_agree(ours, eager, _inputs(layout), _context)


def compiled(orders, **changes):
    """A graph that was made for one order of the tokens must not serve another."""
    (ours, eager), spy = _pair("mistral", num_hidden_layers=1, **changes), Spy("aot_eager")
    run = torch.compile(ours, backend=attnfuse.backend(then=spy, strict=True), dynamic=False)
    for balanced in orders:
        with mock.patch.object(_cp_options, "enable_load_balance", balanced):
            _assert_agree(ours, eager, _inputs("packed"), _context, run)
        for model in (ours, eager):
            model.zero_grad()
    assert spy.nodes("_c10d_functional") and spy.nodes("attnfuse.")


def compiled_for_another_mesh():
    """A graph that exchanges among some ranks must not serve others."""
    from attnfuse.hf.interface import attention
    from tests.front_door.hf_support import assert_close

    run = torch.compile(
        lambda *args: attention(module, *args, None, is_causal=True)[0], backend="aot_eager", fullgraph=True
    )
    module, square = torch.nn.Identity(), init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("rows", "columns"))
    for name in square.mesh_dim_names:
        torch.manual_seed(square.get_local_rank("rows" if name == "columns" else "columns"))  # the same within a group
        args = qkv(1, 2, 8, 8, 16, device=DEVICE)
        want = causal(*args).contiguous()
        with dealt_out(square[name], [*args, want], 2):
            assert_close(run(*args).transpose(1, 2), want)


def refusals():
    """No rank may be left waiting, so the ranks must still be in step after each."""
    from attnfuse.hf.masks import make_mask

    def refuses(model, why, error=NotImplementedError, sharded=("input_ids", "position_ids"), **more):
        inputs = {name: x for name, x in _inputs("plain").items() if name in sharded}
        with _context(list(inputs.values())), pytest.raises(error, match=why):
            model(**inputs, **more, use_cache=False)

    (llama, _), (chunked, _), own = _pair("llama"), _pair("llama4"), LENGTH // dist.get_world_size()
    refuses(llama, "count from 0", ValueError, ["input_ids"])
    refuses(llama, "written out", attention_mask=torch.ones(2, 1, own, own, dtype=torch.bool, device=DEVICE))
    refuses(llama, "sharded as the queries", attention_mask=torch.ones(2, LENGTH, device=DEVICE))
    refuses(llama, "output_attentions", output_attentions=True)
    refuses(chunked, "layers of chunked_attention")
    with _context([torch.zeros(1, LENGTH, device=DEVICE)]), pytest.raises(NotImplementedError, match="may hold only"):
        make_mask(2, own, own, mask_function=lambda b, h, i, j: j != i, device=DEVICE)
    refuses(_pair("t5")[0].encoder, "position bias", sharded=["input_ids"])
    with _context([torch.zeros(1, LENGTH, device=DEVICE)]), pytest.raises(ValueError, match="pad the sequence"):
        llama(torch.ones(1, 2 + 2 * dist.get_rank(), dtype=torch.long, device=DEVICE))


@contextmanager
def _ulysses(buffers):
    """What DeepSpeed does around the attention function, which it finds by the model's name for it."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    core, rank, ranks = functions["attnfuse"], dist.get_rank(), dist.get_world_size()

    def gather(x, dim):
        return torch.cat(all_gather_tensor_autograd(x.contiguous(), 0, dist.group.WORLD).chunk(ranks), dim)

    def swapped(x, gathered, cut):
        return gather(x, gathered).chunk(ranks, cut)[rank]

    def wrapper(module, q, k, v, mask, **more):
        if "position_ids" in more:
            more["position_ids"] = gather(more["position_ids"], 1)
        out, weights = core(module, *(swapped(x, 2, 1) for x in (q, k, v)), None, **more)
        return swapped(out, 2, 1), weights

    wrapper.__module__ = "deepspeed.runtime.sequence_parallel.ulysses_sp"
    state = SimpleNamespace(get_sequence_parallel_rank=lambda: rank, get_sequence_parallel_world_size=lambda: ranks)
    for x in buffers:
        x.set_(x.chunk(ranks, 1)[rank].clone())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deepspeed.runtime.sequence_parallel.parallel_state_sp", state)
        patch.setitem(functions._local_mapping, "attnfuse", wrapper)
        yield


def under_ulysses(name, layout, refused=None):
    ours, eager = _pair(name, num_key_value_heads=2)
    with pytest.raises(NotImplementedError, match=refused) if refused else nullcontext():
        _assert_agree(ours, eager, _inputs(layout), _ulysses)


OF_ONE = {"model_alone": partial(in_context, "mistral", "packed")}
OF_TWO = {
    "model_with_a_window_and_documents": partial(in_context, "mistral", "packed"),
    "model_with_sinks_and_padding": partial(in_context, "gpt_oss", "padded"),
    "model_with_a_cap_by_queries": partial(
        in_context, "gemma2", "packed", num_attention_heads=1, num_key_value_heads=1, sliding_window=3
    ),
    "model_in_plain_order": partial(in_context, "modernbert", "padded", False),
    "model_under_accelerate": partial(
        in_context, "mistral", "packed", dropped=True, route="pytorch", num_hidden_layers=1
    ),
    "model_that_checkpoints": partial(in_context, "llama", "packed", checkpoints=True),
    "model_compiled": partial(compiled, [True]),
    "model_compiled_by_queries": partial(compiled, [True, False], num_attention_heads=1, num_key_value_heads=1),
    "model_refusals": refusals,
    "model_with_sinks_under_ulysses": partial(under_ulysses, "gpt_oss", "plain"),
    "model_with_documents_under_ulysses": partial(under_ulysses, "mistral", "packed"),
    "model_with_chunks_under_ulysses": partial(under_ulysses, "llama4", "plain", "window or chunks"),
}
OF_FOUR = {
    "model_of_four": partial(in_context, "mistral", "padded", num_hidden_layers=1),
    "model_compiled_for_another_mesh": compiled_for_another_mesh,
}
