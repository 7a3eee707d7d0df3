"""Writes in place near a fused site, inside the graph and after it, give eager's values and gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnfuse
from attnfuse.functional import flash_attn_func, flash_attn_qkvpacked_func
from attnfuse.hf.interface import attention as layer
from tests.front_door.hf_support import take
from tests.patterns import latents
from tests.support import DEVICE, INF, Spy, gradients, qkv

sdpa = F.scaled_dot_product_attention


def attend(q, k, v, mask):
    """Eager saves neither q nor the mask nor the result."""
    return ((q / 4) @ k.mT + mask).softmax(-1) @ v


def operands():
    return *qkv(1, 2, 16, 16, device=DEVICE), torch.randn(16, 16, device=DEVICE)


def outcome(fn, args, write=None, learned=3):
    """The result and the arguments once `write` has run, then the gradients."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in args[:learned]]
        given = [x.clone() for x in (*leaves, *args[learned:])]
        out = fn(*given)
        if write:
            write(out, *given)
        return out, *given, *torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def assert_like_eager(fn, args, write=None, kernel="triton", then="aot_eager", learned=3, **settings):
    spy = Spy(then)
    fused = torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then=spy), fullgraph=True, **settings)
    torch.testing.assert_close(*(outcome(f, args, write, learned) for f in (fused, fn)), rtol=0, atol=2e-4)
    assert not spy.nodes("softmax")
    return spy


@torch.library.custom_op("attnfuse_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def through_out(out, *_):
    torch.mul(out.detach().flip(-1), 2, out=out.detach())


WRITES = {
    "a residual": lambda out, q, *_: out.add_(q),
    "a part of the result": lambda out, *_: out[0, 0].zero_(),
    "the result's data": lambda out, *_: out.data.mul_(2),
    "the result as out": through_out,
    "q": lambda out, q, *_: q.mul_(3),
    "q, detached": lambda out, q, *_: q.detach().mT.mul_(3),
    "the mask": lambda *args: args[-1].neg_(),
    "the mask's data": lambda *args: args[-1].data.neg_(),
    "the mask, by an operator": lambda *args: double_(args[-1]),
}


@pytest.mark.parametrize("kernel", ["triton", "sdpa"])
def test_a_write_to_one_of_two_outputs_that_are_views_of_the_result(kernel):
    def step(fn):
        def both(*args):
            out, also = fn(*args)
            out[0].mul_(2)
            return out + also.mT

        return outcome(both, args)

    def fn(*args):
        return (out := attend(*args)), out.mT

    args, fused = operands(), torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then="aot_eager"))
    torch.testing.assert_close(step(fused), step(fn), rtol=0, atol=2e-4)


def test_a_write_to_the_part_of_a_buffer_that_eager_does_not_save():
    def fn(buffer, mask):
        return attend(*buffer.unbind(), mask)

    *parts, mask = operands()
    assert_like_eager(fn, (torch.stack(parts), mask), lambda out, buffer, mask: buffer.data[0].mul_(2), learned=1)


@pytest.mark.parametrize("kernel", ["reference", "sdpa"])
def test_a_write_after_a_graph_that_runs_uncompiled(kernel):
    assert_like_eager(attend, operands(), lambda out, *_: out[0].mul_(2), kernel, "eager")


@pytest.mark.parametrize("kernel", ["triton", "sdpa"])
def test_a_write_through_a_view_in_the_graph_and_another_after_it(kernel):
    def fn(*args):
        (out := attend(*args)).transpose(0, -1).mul_(2)
        return out

    assert_like_eager(fn, operands(), lambda out, *_: out.mul_(2), kernel)


@pytest.mark.crossed
@pytest.mark.parametrize("kernel", ["triton", "sdpa", "reference"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_graph(write, kernel):
    assert_like_eager(attend, operands(), WRITES[write], kernel)


@pytest.mark.crossed
@pytest.mark.parametrize("inputs", [False, True])
@pytest.mark.parametrize("kernel", ["triton", "sdpa", "reference"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_the_graph(write, kernel, inputs):
    def fn(*args):
        args = args if inputs else [x.cos() for x in args]
        out = attend(*args)
        WRITES[write](out, *args)
        return out * args[0]

    assert_like_eager(fn, operands(), kernel=kernel)


def test_a_write_between_two_layers_that_share_a_mask():
    def fn(q, k, v, mask):
        first = attend(q, k, v, mask)
        return first + attend(q, k, v, mask.mul_(-2))

    assert_like_eager(fn, operands(), WRITES["the mask"])


def test_a_write_to_a_copy_that_the_kernel_makes_needless():
    assert_like_eager(lambda *args: attend(*args).clone().mul_(2), operands())


@pytest.mark.parametrize("at", [1, 2])
def test_an_input_that_is_given_other_data(at):
    def rebind(out, *args):
        args[at].data = args[at].detach() * 3

    assert_like_eager(attend, operands(), rebind)


def test_steps_that_inductor_drops_do_not_hide_a_write():
    def fn(q, k, v, mask):
        total = torch.zeros_like(q)
        total += attend(q, k, v, mask).mT.clone().mT * 1
        return torch.empty_like(q).copy_(total)

    def write(out, q, k, v, mask):
        return out.mul_(2), q.mul_(3), mask.neg_()

    assert_like_eager(fn, operands(), write, then="inductor")


def test_inductor_may_drop_any_step():
    def fn(q, k, v, mask):
        return torch.einsum("bhnd,->bhnd", torch.hstack([attend(q, k, v, torch.vstack([mask]))]), q.new_ones(()))

    def write(out, q, k, v, mask):
        return out.add_(3), mask.neg_()

    fused, args = torch.compile(fn, backend=attnfuse.backend(kernel="triton", strict=True)), operands()
    torch.testing.assert_close(*(outcome(f, args, write) for f in (fused, fn)), rtol=0, atol=2e-4)


def test_a_graph_that_turns_gradients_on_itself():
    args = [x.requires_grad_() for x in operands()]

    def turns_on(*args):
        with torch.enable_grad():
            return attend(*args)

    fused = torch.compile(turns_on, backend=attnfuse.backend(kernel="reference", then="aot_eager"))
    torch.testing.assert_close(*(torch.autograd.grad(f(*args), args, args[0]) for f in (fused, turns_on)))


def test_a_write_that_eager_refuses_is_not_missed_under_inductor():
    fused = torch.compile(lambda q, k, v: sdpa(q, k, v, enable_gqa=True), backend=attnfuse.backend(kernel="triton"))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        outcome(fused, qkv(1, 2, 16, 16, kv_heads=1, device=DEVICE), lambda out, q, k, v: k.mul_(2))


@pytest.mark.parametrize("place", ["inside", "behind", "after the graph"])
def test_a_write_and_a_checkpointed_region(place):
    def region(*args):
        return attend(*args).add_(args[0]) if place == "inside" else attend(*args)

    def fn(*args):
        out = checkpoint(region, *args, use_reentrant=False)
        return out.add_(args[0]) if place == "behind" else out

    assert_like_eager(fn, operands(), WRITES["a residual"] if place == "after the graph" else None)


def test_a_write_to_a_packed_buffer():
    def fn(x):
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return (q @ k.mT).softmax(-1) @ v

    args = [torch.randn(2, 5, 3, 2, 8, device=DEVICE)]
    assert assert_like_eager(fn, args, lambda out, x: x.zero_(), "packed_qkv").nodes("packed_qkv.train")


def test_writes_to_a_table_and_a_scale():
    def fn(q, k, v, table, scale):
        at = torch.arange(16, device=DEVICE)
        return (q @ k.mT * (scale + 1) + table[(at[:, None] - at).abs()]).softmax(-1) @ v

    args = *operands()[:3], torch.randn(16, device=DEVICE), torch.tensor(-0.5, device=DEVICE)
    assert_like_eager(fn, args, lambda out, q, k, v, table, scale: (table.neg_(), scale.add_(1)), learned=5)


def test_writes_around_absorbed_latent_attention():
    def fn(q, *rest):
        return latents.mla(latents.biased)(q * 1, *rest)

    def write(out, q, latent, rope, weight, bias):
        return out.mul_(2), q.neg_(), rope.neg_(), bias.neg_()

    assert assert_like_eager(fn, latents.arguments(), write, "mla", learned=5).nodes("mla.train")


def test_a_result_that_was_made_without_gradients():
    def frozen(q, k, v, mask):
        with torch.no_grad():
            return sdpa(q, k[:, :1], v[:, :1], mask, enable_gqa=True)

    assert_like_eager(frozen, operands(), WRITES["a residual"], "sdpa")
    assert_like_eager(lambda *args: frozen(*args).add_(args[0]), operands(), kernel="sdpa")


def test_a_graph_that_was_rewritten_without_gradients():
    def fn(q, k, v, mask):
        return ((q / 4) @ k.transpose(-1, -2) + mask).softmax(-1) @ v

    graph, args = torch.fx.symbolic_trace(fn), operands()
    assert attnfuse.rewrite(graph, args, kernel="flash").sites[0].kernel == "flash"

    def write(out, q, k, v, mask):
        return out.data.mul_(2), q.neg_(), mask.neg_()

    torch.testing.assert_close(*(outcome(f, args, write) for f in (graph, fn)), rtol=0, atol=2e-4)


def test_layers_between_projections_copy_only_their_mask_and_that_once():
    def fn(x, weight, mask):
        for _ in range(2):
            x = x + attend(*(x @ weight).chunk(3, -1), mask) @ weight[:, :8]
        return x

    args = operands()[0], torch.randn(8, 24, device=DEVICE) / 4, operands()[3]
    spy = assert_like_eager(fn, args, WRITES["the mask"], learned=2)
    assert [node.args[0].op for node in spy.nodes("attnfuse.copy")] == ["placeholder"] and not spy.nodes("clone")


def test_what_eager_saves_too_is_not_copied():
    def fn(q, k, v, hidden):
        return ((q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v).sin()

    assert not assert_like_eager(fn, [*operands()[:3], torch.arange(16, device=DEVICE) > 9]).nodes("attnfuse.copy")


def test_of_a_long_buffer_only_what_is_read_is_copied():
    def fn(q, k, v, buffer):
        return (q @ k.mT).masked_fill(buffer[:5, :7] == 0, -INF).softmax(-1) @ v @ k.mT

    args = *qkv(device=DEVICE), torch.ones(64, 64, device=DEVICE).tril()
    (copy,) = assert_like_eager(fn, args, lambda *args: args[-1].fill_(1)).nodes("attnfuse.copy")
    assert copy.meta["example_value"].shape == (5, 16)


def test_the_copy_keeps_a_broadcast_and_passes_opcheck():
    x = torch.randn(3, 1, 4).expand(3, 5, 4)
    assert torch.ops.attnfuse.copy(x).stride(1) == 0
    with torch.enable_grad():
        torch.library.opcheck(torch.ops.attnfuse.copy, (torch.randn(3, 4).mT.requires_grad_(),))


# ---------------------------------------------------------------- the functions and the transformers interface

DOORS = {
    "function": lambda q, k, v, mask: flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v))),
    "packed": lambda q, k, v, mask: flash_attn_qkvpacked_func(torch.stack([q, k, v], 2).transpose(1, 3).contiguous()),
    "transformers": lambda q, k, v, mask: layer(torch.nn.Identity(), q, k, v, None, is_causal=False)[0],
}
RUNS = {
    "eager": lambda fn: fn,
    "checkpointed": lambda fn: lambda *args: checkpoint(fn, *args, use_reentrant=False),
    "compiled": lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True),
}


@pytest.mark.crossed
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("door", DOORS)
def test_a_write_to_the_result_of_a_call(door, run, inside, monkeypatch):
    take("kernels", monkeypatch)

    def result(call, wrap):
        fn = wrap(lambda *args: call(*args).mul_(2).sin() if inside else call(*args))  # sin has the write recomputed
        return outcome(fn, args, None if inside else lambda out, *_: out.mul_(2))

    def plain(q, k, v, mask):
        return ((q @ k.mT * 8**-0.5).softmax(-1) @ v).transpose(1, 2)

    args, wrap = operands(), RUNS[run]
    want = result(plain, wrap if run == "checkpointed" else RUNS["eager"])
    torch.testing.assert_close(result(DOORS[door], wrap), want, rtol=0, atol=2e-4)


def test_a_graph_may_write_to_the_data_of_a_calls_operand():
    def fn(q, k, v, mask, write=True):
        out = DOORS["function"](q, k := k.clone(), v, mask).sin()
        k.data.mul_(1 + write)
        return out

    got, want = outcome(RUNS["compiled"](fn), args := operands()), outcome(lambda *x: fn(*x, write=False), args)
    torch.testing.assert_close(got, want, rtol=0, atol=2e-4)


@pytest.mark.parametrize("route", ["kernels", "pytorch"])
@pytest.mark.parametrize("run", ["eager", "compiled", "traced"])
def test_a_dense_mask_of_transformers_may_be_refilled(run, route, monkeypatch):
    take(route, monkeypatch)
    args, module = [*operands()[:3], torch.rand(1, 1, 16, 16, device=DEVICE) > 0.3], torch.nn.Identity()
    fn = RUNS.get(run, partial(torch.compile, backend="eager"))(
        lambda q, k, v, mask: layer(module, q, k, v, mask)[0].sin()
    )
    got = outcome(fn, args, lambda *args: args[-1].data.fill_(True))
    want = outcome(lambda *args: sdpa(*args).transpose(1, 2).sin(), args)
    torch.testing.assert_close(got[-3:], want[-3:], rtol=0, atol=2e-4)


@pytest.mark.parametrize("kernel", ["reference", "sdpa"])
def test_two_views_of_a_result_that_was_copied_into_another_layout(kernel):
    def fn(*args):
        out = attend(*args).transpose(1, 2).contiguous().transpose(1, 2)
        return out, out.mT

    args = *qkv(2, 4, 4, 4, 4), torch.randn(4, 4)  # equal sizes would hide views that are replayed on the wrong base
    fused = torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then="aot_eager", strict=True))
    with torch.enable_grad():
        torch.testing.assert_close(*(f(*(x.clone().requires_grad_() for x in args)) for f in (fused, fn)))


def test_a_write_to_a_result_that_a_selective_checkpoint_keeps():
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    fn = partial(checkpoint, attend, use_reentrant=False, context_fn=policy)
    args = [x.cpu() for x in operands()]
    assert_like_eager(lambda *x: fn(*x), args, lambda out, *_: out.detach().mul_(2), "sdpa", "eager")


def test_a_write_after_a_checkpoint_to_what_only_we_save_in_it():
    def fn(q, k, v, mask, run=lambda f, *x: checkpoint(f, *x, use_reentrant=False)):
        q = q.clone()
        out = run(attend, q, k, v, mask)
        return out + q.neg_()

    fused = torch.compile(fn, backend=attnfuse.backend(kernel="triton", then="aot_eager", strict=True), fullgraph=True)
    args = operands()
    torch.testing.assert_close(outcome(fused, args), outcome(partial(fn, run=lambda f, *x: f(*x)), args))


@pytest.mark.parametrize(("then", "viewed"), [("aot_eager", True), ("aot_eager", False), ("inductor", False)])
def test_a_result_that_sdpa_saves_too_is_not_copied_and_refuses_a_write(then, viewed):
    def fn(q, k, v):
        return sdpa(q, k, v).transpose(1, 2) if viewed else sdpa(q, k, v)

    args = operands()[:3]
    spy = assert_like_eager(fn, args, then=then)
    assert not spy.nodes("attnfuse.copy") and not spy.nodes("clone")
    fused = torch.compile(fn, backend=attnfuse.backend(kernel="triton", then=then))
    with torch.enable_grad():  # with no backward, a write does no harm
        torch.testing.assert_close(*(f(*(x.detach().requires_grad_() for x in args)).mul_(2) for f in (fn, fused)))
    for each in (fn, fused):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            outcome(each, args, WRITES["a part of the result"])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.clone(), lambda x: x):  # under which eager allows it
        found = [outcome(each, args, WRITES["a part of the result"]) for each in (fn, fused)]
    torch.testing.assert_close(*found, rtol=0, atol=2e-4)


@pytest.mark.parametrize("way", ["another output", "an input", "past a detached result"])
def test_a_write_to_sdpas_result_with_a_backward_that_comes_another_way(way):
    def fn(q, k, v, total):
        out = sdpa(q, k, v)
        if way == "an input":
            total.add_(out)
            return out, None
        return (out, 2 * q) if way == "another output" else (out.detach().mT, out.sum())

    def step(fn, writes):
        def loss(q, k, v):
            out, other = fn(q, k, v, total := torch.zeros_like(q))
            if writes:
                out.mul_(2)
            return total if other is None else other

        return outcome(loss, args)

    args, fused = operands()[:3], torch.compile(fn, backend=attnfuse.backend(kernel="triton", then="aot_eager"))
    torch.testing.assert_close(step(fused, True), step(fn, False), rtol=0, atol=2e-4)


def test_compiled_autograd_traces_the_refusal_of_a_write():
    args, fused = operands()[:3], attnfuse.backend(kernel="triton", then="aot_eager")
    want = outcome(sdpa, args)
    with torch.enable_grad():
        loss = torch.compile(lambda *x: sdpa(*x), backend=fused)(*(x.requires_grad_() for x in args)).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([x.grad for x in args], want[-3:], rtol=0, atol=2e-4)


@pytest.mark.parametrize("view", [lambda x: x[:, :1].expand(-1, 3, -1, -1), lambda x: x.unfold(2, 4, 2)])
def test_the_gradient_of_an_output_whose_elements_share_memory(view):
    def fn(q, k, v):
        return view(2 * sdpa(q, k, v))

    args, fused = operands()[:3], torch.compile(fn, backend=attnfuse.backend(kernel="triton"))
    torch.testing.assert_close(gradients(fused, args), gradients(fn, args), rtol=0, atol=2e-4)
