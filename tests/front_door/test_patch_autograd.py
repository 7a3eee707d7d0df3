"""What autograd offers for an eager module, it offers for a patched one."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnfuse
from attnfuse.patching import backward
from tests.front_door.patch_support import Attention, fused, ready, sample, stack
from tests.support import DEVICE, GPU

THEN = "inductor" if GPU else "aot_eager"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def with_gradients(fresh_state):
    with torch.enable_grad():
        yield


def pair(model, **options):
    return ready(model.to(DEVICE), **{"then": THEN} | options)


def agree(step, models):
    x = sample()
    assert_close(*(step(model, x.clone().requires_grad_()) for model in models), **CLOSE)


def trains(model, x):
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("way", ["retain_grad", "autograd.grad", "register_hook in the hook", "pre-hook"])
def test_a_tensor_that_a_hook_keeps_gets_its_gradient(way):
    def step(model, x):
        kept, grads = [], []
        if way == "pre-hook":
            handle = model.drop.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
        elif way == "register_hook in the hook":
            handle = model.qkv.register_forward_hook(lambda module, args, out: out.register_hook(grads.append) and None)
        else:
            handle = model.qkv.register_forward_hook(lambda module, args, out: kept.append(out))
        with handle:
            loss = model(x).square().sum()
        if way == "retain_grad":
            kept[0].retain_grad()
            loss.backward()
            return kept[0].grad, x.grad
        found = torch.autograd.grad(loss, [x, *kept])
        assert len(found) + len(grads) == 2
        return found, grads

    model = Attention()
    model.drop = nn.Tanh()
    models = pair(model)
    for each in (trains, step, trains):
        agree(each, models)
    assert all(site.kernel for site in models[0].attnfuse_patch.sites)


@pytest.mark.parametrize(
    ("where", "same"),
    [
        ("qkv", lambda x: x.float().contiguous()),
        ("qkv", lambda x: nn.functional.dropout(x, training=False).to(DEVICE)),
        ("qkv", lambda x: x.mul_(2)),
        ("drop", lambda x: x.float()),
    ],
    ids=["casts", "idle dropout", "in place", "the result"],
)
def test_a_kept_tensor_may_be_the_same_object_as_one_that_is_used(where, same):
    def step(model, x):
        kept = []
        with model.get_submodule(where).register_forward_hook(lambda module, args, out: kept.append(same(out))):
            return torch.autograd.grad(model(x).square().sum(), [x, *kept])

    models = pair(Attention())
    agree(step, models)
    assert fused(models[0])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_hook_may_ask_for_the_gradient_itself(frozen):
    def step(model, x):
        kept = []

        def hook(module, args, out):
            kept.append(out.requires_grad_())
            out.retain_grad()

        with model.qkv.register_forward_hook(hook):
            model(x.detach()).square().sum().backward()
        assert kept[0].grad is not None
        return kept[0].grad

    agree(step, pair(Attention().requires_grad_(not frozen)))


class Keeps(Attention):
    def __init__(self, what, region=False):
        super().__init__()
        self.what, self.region = what, region

    def attend(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        rotated, scaled = k.roll(1, -1), q * 0.5
        self.kept = {"rotated": rotated, "scaled": scaled}[self.what]
        return self.drop((scaled @ rotated.mT).softmax(-1) @ v) + scaled

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False) if self.region else self.attend(x)


@pytest.mark.parametrize(("what", "region"), [("rotated", False), ("scaled", False), ("rotated", True)])
def test_a_tensor_that_the_module_keeps_gets_its_gradient(what, region):
    """The fused operator would take q from before its scale."""
    models = pair(Keeps(what, region))
    with pytest.warns(UserWarning, match="would get no gradient") if region else nullcontext():
        agree(lambda model, x: torch.autograd.grad(model(x).square().sum(), [x, model.kept]), models)
    assert bool(fused(models[0])) != region


def test_a_reentrant_checkpoint_draws_alike_around_a_kept_tensor():
    def other_draws(graph, inputs):
        inner = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: (torch.rand(1, device=DEVICE), inner(*args))[1]

    model, outs = Keeps("rotated"), []
    model.drop.p = 0.5
    model, _ = pair(model, then=other_draws)
    model.register_forward_hook(lambda module, args, out: outs.append(out.detach()))
    checkpoint(model, sample().requires_grad_(), use_reentrant=True).sum().backward()
    assert_close(*outs)


@pytest.mark.filterwarnings("ignore:attnfuse. a patched Attention runs its attention uncompiled")
@pytest.mark.parametrize(
    ("where", "register"),
    [
        ("qkv", "register_full_backward_hook"),
        ("qkv", "register_full_backward_pre_hook"),
        ("qkv", "register_backward_hook"),
        ("", "register_backward_hook"),
    ],
)
def test_backward_hooks_see_what_they_see_in_eager(where, register):
    def step(model, x):
        seen = []
        with getattr(model.get_submodule(where), register)(lambda module, *grads: seen.append(grads)):
            found = trains(model, x)
        assert len(seen) == 1
        return found, seen

    models = pair(Attention())
    for each in (trains, step, trains):
        agree(each, models)


def penalty(model, x, context=nullcontext):
    with context():
        loss = model(x).float().square().sum()
    (grad,) = torch.autograd.grad(loss, x, create_graph=True)
    return grad, torch.autograd.grad(grad.square().mean(), [x, *model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("kernel", ["sdpa", "triton"])
def test_a_gradient_penalty_works_between_ordinary_steps(kernel):
    models = pair(stack(), kernel=kernel)
    for step in (trains, penalty, trains):
        agree(step, models)
    assert fused(models[0]) == {"0.attn", "1.attn"}


def test_second_derivatives_by_inputs_that_come_from_each_other():
    class Cross(nn.Module):
        def forward(self, q, k):
            return (q @ k.mT).softmax(-1) @ k, q.sin()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cross = Cross()

        def forward(self, x):
            return self.cross(x, x.cos())[0]

    def on_aliases(graph, inputs):
        inner = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: inner(*(x[...] for x in args))

    agree(penalty, pair(Model(), then=on_aliases))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_residual_in_place_neither_leaks_nor_stops_a_penalty(frozen):
    class Shifts(Attention):
        def forward(self, x):
            return super().forward(x.flip(-1))

    def add(model, x):
        h = x * 1
        h += model(h)
        return h

    def step(model, x):
        gone = [weakref.ref(add(model, given)) for given in (x, x.detach())]
        assert [ref() for ref in gone] == [None, None]
        (grad,) = torch.autograd.grad(add(model, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), x)

    agree(step, pair(Attention().requires_grad_(False) if frozen else Shifts()))


def test_a_penalty_where_a_view_of_an_input_is_returned():
    class Views(Attention):
        def forward(self, x):
            return super().forward(x), x.mT

    def step(model, x):
        out, view = model(x.sin())
        (grad,) = torch.autograd.grad((out * view.mT).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), x)

    agree(step, pair(Views()))


def test_a_penalty_where_the_module_turns_gradients_on():
    class Enables(Attention):
        def forward(self, x):
            fixed = x.cos()
            with torch.enable_grad():
                return super().forward(x * fixed)

    def step(model, x):
        with torch.no_grad():
            out = model(x)
        (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return grad, torch.autograd.grad(grad.square().mean(), x)

    agree(step, pair(Enables()))


def test_a_penalty_that_fails_in_a_deep_copy_leaves_the_others_compiled():
    model, _ = pair(Attention(dropout=0.5))
    trains(model, sample().requires_grad_())
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        penalty(twin, sample().requires_grad_())
    with pytest.warns(UserWarning, match="a second derivative"):
        penalty(twin, sample().requires_grad_())
    assert "Compiled" in model(sample().requires_grad_()).grad_fn.name()


def test_a_second_derivative_in_a_checkpoint():
    def step(model, x):
        (grad,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), x)

    agree(step, pair(Attention()))


def test_a_batch_of_backwards():
    def step(model, x):
        out = model(x)
        weights = torch.stack([out.detach(), out.detach().cos()])
        mapped = torch.vmap(lambda weight: torch.autograd.grad(out, x, weight, retain_graph=True))(weights)
        return mapped, torch.autograd.grad(out, x, weights, is_grads_batched=True)

    agree(step, pair(Attention(), kernel="triton"))


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class HoldsAFunction(Attention):
    def forward(self, x):
        return Double.apply(super().forward(x))


def normalised():
    model = Attention()
    model.drop = nn.BatchNorm1d(5)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Attention(dropout=0.5), "draws random numbers"),
        (normalised, "was written to"),
        (HoldsAFunction, "holds an autograd.Function"),
        (lambda: Keeps("rotated"), "keeps a tensor"),
    ],
)
def test_a_second_derivative_that_cannot_be_exact_raises_once(make, why):
    def step(model, x):
        torch.manual_seed(1)
        return penalty(model, x)

    models = pair(make())
    with pytest.raises(RuntimeError, match=f"attnfuse.*{why}.*Run the forward again"):
        step(models[0], sample().requires_grad_())
    with pytest.warns(UserWarning, match="a second derivative .* was asked"):
        agree(step, models)


def test_an_input_is_held_no_longer_than_eager_holds_it(monkeypatch):
    class Shifts(Attention):
        def forward(self, x):
            return super().forward(x.flip(-1))

    monkeypatch.setattr(backward, "_SPARE", 0)
    for make, saved in ((Attention, True), (Shifts, False)):
        model, _ = pair(make(), then="aot_eager")
        x = sample().requires_grad_() + 1
        out, x = model(x), weakref.ref(x.untyped_storage())
        gc.collect()
        assert (x() is not None) == saved
        out.sum().backward()
        assert x() is None
    with pytest.raises(RuntimeError, match="its inputs are gone"):
        penalty(nn.Sequential(nn.Tanh(), model), sample().requires_grad_())


def test_a_graph_can_be_retained_after_one_that_was_not():
    def twice(model, x):
        loss = model(x).square().sum()
        return [torch.autograd.grad(loss, x, retain_graph=keep) for keep in (True, False)]

    models = pair(Attention())
    for step in (trains, twice):
        agree(step, models)


def test_forward_mode_and_torch_func():
    def step(model, x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, torch.func.jvp(torch.func.grad(lambda x: model(x).square().sum()), (x,), (x.cos(),))

    agree(step, pair(Attention()))


def test_the_way_out_under_torch_compile():
    model = Attention().to(DEVICE)
    compiled = torch.compile(copy.deepcopy(model), backend=attnfuse.backend(kernel="reference", then="aot_eager"))
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        penalty(compiled, sample().requires_grad_())
    with torch.compiler.set_stance("force_eager"):
        agree(penalty, (compiled, model))
