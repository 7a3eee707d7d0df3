"""`attnfuse.patch` on plain modules. A patched model's first call is eager, so results are checked on later ones."""

import copy
import copyreg
import functools
import gc
import inspect
import io
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnfuse
from attnfuse.cost_model import profiles
from attnfuse.patching import frames, payoff, stake, watch
from tests.front_door.patch_support import QUICK, Attention, Block, Router, fused, ready, sample, stack
from tests.support import DEVICE, GPU, Spy, needs_gpu


def attributes(model):
    return [(path, type(module), dict(vars(module))) for path, module in model.named_modules()]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kind", "holder"),
    [
        ({}, "0.attn"),
        ({"spelling": "sdpa"}, "0.attn"),
        ({"spelling": "by hand"}, "0.attn"),
        ({"returns_weights": True}, "0"),
    ],
)
def test_the_smallest_module_that_keeps_the_probabilities_is_patched(kind, holder, context):
    model, x = stack(1, **kind), sample()
    with context():
        model, original = ready(model)
        assert_close(model(x), original(x))
    assert model.attnfuse_patch.modules == [holder]
    assert [path for path, module in model.named_modules() if "forward" in vars(module)] == [holder]
    assert fused(model) == {"0.attn"}


def test_the_model_itself_may_be_the_attention():
    (model, original), x = ready(Attention().to(DEVICE)), sample()
    assert_close(model(x, scale=2.0), original(x, scale=2.0))
    assert fused(model) == {""}
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    assert "the model itself" in str(model.attnfuse_patch)


def test_the_first_call_is_exactly_one_call():
    model, x, calls = stack(dropout=0.5), sample(), []
    model.append(nn.BatchNorm1d(5, device=DEVICE))
    original = copy.deepcopy(model)
    model[0].attn.qkv.register_forward_hook(lambda *_: calls.append(1))
    results = []
    for each in (attnfuse.patch(model, **QUICK), original):
        torch.manual_seed(1)
        results.append((each(x), torch.rand(3, device=DEVICE), each.state_dict()))
    assert_close(*results, rtol=0, atol=0)
    assert calls == [1]


def test_a_first_call_that_fails_does_not_count():
    model = attnfuse.patch(stack(), **QUICK)
    with pytest.raises(RuntimeError):
        model(sample()[..., :3])
    model(sample())
    assert model.attnfuse_patch.modules == ["0.attn", "1.attn"]


def test_first_calls_that_overlap_in_threads():
    model, x = attnfuse.patch(stack(1), **QUICK), sample()
    entered, gates = threading.Semaphore(0), [threading.Event(), threading.Event()]
    waits = iter(gates)

    def pause(*_):
        gate = next(waits)
        entered.release()
        gate.wait(30)

    with model[0].register_forward_pre_hook(pause), ThreadPoolExecutor(2) as pool:
        calls = []
        for _ in gates:
            calls.append(pool.submit(model, x))
            assert entered.acquire(timeout=30)
        for gate, call in zip(gates, calls, strict=True):
            gate.set()
            call.result()
    assert model.attnfuse_patch.modules == ["0.attn"]
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.late, self.leaky = Attention(), Block(), Attention(returns_weights=True)

    def forward(self, x, more=0):
        x = self.always(x)
        return x if not more else self.late(x) if more == 1 else self.leaky(x)["out"]


def test_modules_that_first_run_later_are_patched_then():
    (model, original), x = ready(Branches().to(DEVICE)), sample()
    assert "Not called yet: late, leaky" in str(model.attnfuse_patch)
    for more, modules in ((1, ["always", "late.attn"]), (2, ["always", "late.attn"]), (2, ["", "always", "late.attn"])):
        assert_close(model(x, more), original(x, more))
        assert model.attnfuse_patch.modules == modules
    assert_close(model(x, 2), original(x, 2))
    assert "leaky" in fused(model)


@pytest.mark.parametrize(
    ("make", "options", "why"),
    [
        (Router, {}, "computed no attention"),
        (lambda: nn.Linear(8, 8), {}, "computed no attention"),
        (lambda: Attention(returns_weights=True), {}, "returns its attention probabilities"),
        (stack, {"include": "decoder"}, "include and exclude"),
    ],
)
def test_a_warning_says_why_nothing_was_patched(make, options, why):
    model = attnfuse.patch(make().to(DEVICE), **options)
    with pytest.warns(UserWarning, match=why):
        model(sample())
    model(sample())
    assert str(model.attnfuse_patch) == "Nothing is patched."


def test_globs_are_on_the_paths_of_the_whole_model():
    model, _ = ready(stack(3, returns_weights=True), include=["1.attn", "2"], exclude="2.attn")
    model(sample())
    assert (model.attnfuse_patch.modules, fused(model)) == (["1"], {"1.attn"})


def test_globs_take_any_path_of_a_module():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.odd = nn.ModuleDict({key: Attention() for key in ("a[0]", "a0", "it's")})
            self.method, self.alias = Method(), self.odd["it's"]

        def forward(self, x):
            return self.method.attend(sum(layer(x) for layer in self.odd.values()))

    class Method(nn.Module):
        def attend(self, x):
            return (x @ x.mT).softmax(-1) @ x

    for options, want in (
        ({"exclude": ["odd.a[0]", "alias", "method"]}, {"odd.a0"}),
        ({"include": ["odd.a[0]", "method"]}, {"odd.a[0]", "method"}),
    ):
        model, _ = ready(Model().to(DEVICE), **options)
        model(sample())
        assert fused(model) == want


def test_a_glob_that_matches_nothing_is_warned_of():
    with pytest.warns(UserWarning, match="matches exclude='2';"):
        ready(stack(), exclude=["1", "2"])


def test_bad_arguments_fail_at_once_and_change_nothing():
    model = stack()
    before = attributes(model)
    for options, words in (({"kernal": "flash"}, "did you mean 'kernel'"), ({"target": "h100"}, "explain only")):
        with pytest.raises(ValueError, match=words):
            attnfuse.patch(model, **options)
    with pytest.raises(TypeError, match="compiled already"):
        attnfuse.patch(torch.compile(stack(), backend="eager"))
    for function in (attnfuse.patch, attnfuse.unpatch):
        with pytest.raises(TypeError, match="not function"):
            function(lambda x: x)
    assert attributes(model) == before


@pytest.mark.parametrize("calls", [0, 2])
def test_unpatch_restores_exactly(calls):
    model, other = stack(), stack()
    model[0].attn.forward = functools.partial(Attention.forward, model[0].attn, scale=3.0)
    x, config = sample(), torch._dynamo.config.get_config_copy()
    before, want = (attributes(model), attributes(other), dict(vars(Attention))), model(x)
    attnfuse.patch(model, **QUICK)
    for _ in range(calls):
        assert_close(model(x), want)
    assert len(fused(model)) == calls
    assert torch._dynamo.config.get_config_copy() == config
    assert attributes(other) == before[1]
    assert attnfuse.unpatch(attnfuse.unpatch(model)) is model
    assert (attributes(model), attributes(other), dict(vars(Attention))) == before


def test_a_wrapper_put_around_a_patched_forward_outlives_unpatch():
    spy, x = Spy(), sample()
    model, original = ready(Attention().to(DEVICE), then=spy)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: 2 * inner(x))
    assert_close(model(x), 2 * original(x))
    assert_close(attnfuse.unpatch(model)(x[:1]), 2 * original(x[:1]))
    assert len(spy.graphs) == 1


def test_patching_again_around_a_closure_over_the_patched_forward():
    model, x = stack(1), sample()
    want, inner = 2 * model(x), attnfuse.patch(model, **QUICK).forward
    model.forward = lambda x: 2 * inner(x)
    for _ in range(2):
        assert_close(model(x), want)
        attnfuse.patch(model, **QUICK)


def test_patching_twice():
    spy, x = Spy(), sample()
    model, original = ready(stack(), then=spy)
    for _ in range(2):
        assert_close(model(x), original(x))
        attnfuse.patch(model, **QUICK | {"then": spy})
    assert len(spy.graphs) == 2
    attnfuse.patch(model, kernel="sdpa", then="eager")
    for _ in range(2):
        assert_close(model(x), original(x))
    assert [site.kernel for site in model.attnfuse_patch.sites] == ["sdpa", "sdpa"]
    assert attributes(attnfuse.unpatch(model))[2][2].keys() == attributes(original)[2][2].keys()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("calls", [0, 2])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, calls):
    model, other, x = attnfuse.patch(stack(), **QUICK), stack(), sample()
    results = [model(x) for _ in range(calls)]
    twin = duplicate(model)
    twin.load_state_dict(other.state_dict())
    for _ in range(2):
        assert_close(twin(x), other(x))
    assert fused(twin) == {"0.attn", "1.attn"}
    attnfuse.unpatch(twin)
    assert_close([model(x) for _ in range(calls)], results)
    assert len(model.attnfuse_patch.modules) == calls


def test_a_pickle_holds_one_name_of_ours():
    names = set()

    class Lists(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    model, _ = ready(stack(), exclude="1")
    data = pickle.dumps(model)
    assert Lists(io.BytesIO(data)).load().attnfuse_patch.modules == ["0.attn"]
    assert {name for name in names if name.startswith("attnfuse")} == {"attnfuse._restore"}
    assert "builtins.getattr" not in names  # as for a method of ours


@pytest.mark.parametrize("release", [1, 2])
def test_pickles_of_earlier_releases_load(release):
    """Each holds two encoder layers, patched with exclude="1": before the first call, and after the second."""
    x = torch.randn(2, 5, 4)
    for model in torch.load(Path(__file__).with_name(f"patched-{release}.pt"), weights_only=False):
        want = attnfuse.unpatch(copy.deepcopy(model))(x)
        for _ in range(2):
            assert_close(model(x), want)
        assert fused(model) == {"0.self_attn"}
        with pytest.warns(UserWarning, match="shallow copy"):
            assert copy.copy(model[0]).forward is not model[0].forward


def by_hand(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def replica(module):
    return module._replicate_for_data_parallel()


@pytest.mark.parametrize("calls", [0, 2])
@pytest.mark.parametrize(
    ("duplicate", "call"), [(copy.copy, "forward"), (replica, "forward"), (replica, "__call__"), (by_hand, "__call__")]
)
def test_a_shallow_copy_runs_its_own_weights(duplicate, call, calls):
    model, other, x = Attention().to(DEVICE), Attention().to(DEVICE), sample()
    want = model(x)
    attnfuse.patch(model, **QUICK)
    for _ in range(calls):
        model(x)
    with pytest.warns(UserWarning, match="shallow copy") as caught:
        for twin in (duplicate(model), duplicate(duplicate(model))):
            twin._modules = other._modules
            assert_close(getattr(twin, call)(x), other(x))
    assert len(caught) == 1
    assert_close(model(x), want)
    assert model.attnfuse_patch.modules == [""]


@pytest.mark.filterwarnings("ignore:attnfuse. a shallow copy")
@pytest.mark.parametrize("duplicate", [copy.copy, replica, by_hand])
def test_a_shallow_copy_is_freed_without_the_collector(duplicate):
    twin = duplicate(ready(Attention().to(DEVICE))[0])
    twin(sample())
    gone = weakref.ref(twin)
    del twin
    assert gone() is None


@pytest.mark.filterwarnings("ignore:attnfuse. a shallow copy")
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled, replica])
def test_a_copy_of_a_twin_that_was_made_by_hand(duplicate):
    (model, _), other, x = ready(Attention().to(DEVICE)), Attention().to(DEVICE), sample()
    twin = by_hand(model)
    twin._modules = other._modules
    assert_close(duplicate(twin).forward(x), other(x))


def test_unpatch_lets_go_of_the_class():
    model, _ = ready(type("Own", (Attention,), {})().to(DEVICE))
    assert type(model) in copyreg.dispatch_table
    assert type(attnfuse.unpatch(model)) not in copyreg.dispatch_table


@pytest.mark.filterwarnings("ignore:attnfuse. a shallow copy")
@pytest.mark.parametrize("duplicate", [copy.copy, by_hand])
@pytest.mark.parametrize(("make", "path"), [(Attention, ""), (stack, ""), (stack, "0")])
def test_patching_a_shallow_copy_leaves_the_original_patched(make, path, duplicate):
    model, _ = ready(make().to(DEVICE))
    before, part = model.attnfuse_patch.modules, model.get_submodule(path)
    attnfuse.unpatch(duplicate(part))
    twin = attnfuse.patch(duplicate(part), **QUICK)
    if make is Attention:
        twin(sample())
        assert twin.attnfuse_patch.modules == [""]
    else:
        with pytest.warns(UserWarning, match="keep that model's options"):
            attnfuse.patch(twin, kernel="sdpa")
    attnfuse.unpatch(twin)
    assert model.attnfuse_patch.modules == before


@needs_gpu
def test_data_parallel_trains_its_replicas():
    (model, original), x = ready(stack()), sample()
    with torch.enable_grad(), pytest.warns(UserWarning, match="DataParallel"):
        replicas = nn.parallel.replicate(model, [0])
        assert_close(
            *(torch.autograd.grad(f(x).sum(), m.parameters()) for f, m in ((*replicas, model), [original] * 2))
        )


def test_a_module_that_is_given_a_patched_forward_is_no_copy():
    (model, original), other, x = ready(Attention().to(DEVICE)), Attention().to(DEVICE), sample()
    other.forward = model.forward
    assert_close(other(x), original(x))


def test_weights_and_children_that_are_swapped_take_effect():
    (model, original), other, x = ready(stack(1)), stack(1), sample()
    model(x)
    assert_close(torch.func.functional_call(model, dict(other.named_parameters()), x), other(x))
    for change in (
        lambda attn: setattr(attn, "qkv", copy.deepcopy(other[0].attn.qkv)),
        lambda attn: nn.utils.parametrize.register_parametrization(attn.qkv, "weight", nn.Tanh()),
        lambda attn: setattr(attn.qkv, "forward", lambda x: x.repeat(1, 1, 3)),
        lambda attn: setattr(attn, "drop", nn.Tanh()),
    ):
        for each in (model, original):
            change(each[0].attn)
        assert_close(model(x), original(x))


def test_unpatch_frees_a_shallow_copy_from_its_original():
    (model, original), x = ready(Attention().to(DEVICE)), sample()
    twin = attnfuse.unpatch(by_hand(model))
    twin.spelling = original.spelling = "sdpa"
    assert_close(twin(x), original(x))


@pytest.mark.parametrize(
    "forward",
    [staticmethod(lambda x: (x @ x.mT).softmax(-1) @ x), classmethod(lambda cls, x: x.sin()), torch.sigmoid],
    ids=["static", "of the class", "built in"],
)
def test_a_forward_that_is_no_plain_method(forward):
    odd = type("Odd", (nn.Module,), {"forward": forward})()
    (model, original), x = ready(nn.Sequential(Attention(), odd).to(DEVICE)), sample()
    assert_close(model(x), original(x))
    assert len(fused(model)) == 1 + isinstance(forward, staticmethod)


def test_a_patched_model_can_be_freed():
    model, _ = ready(stack(1), then="aot_eager")
    model(sample())
    weight = weakref.ref(model[0].attn.qkv.weight)
    del model
    gc.collect()
    assert weight() is None


def test_hooks_and_casts_that_come_later_take_effect():
    (model, original), x = ready(stack(1)), sample()
    model(x)
    for each in (model, original):
        each[0].attn.qkv.register_forward_hook(lambda module, args, out: 3 * out)
        each[0].attn.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    assert_close(model(x), original(x))
    assert_close(model.double()(x.double()), original.double()(x.double()))


def test_a_hook_on_all_modules_takes_effect():
    (model, original), x = ready(stack(1)), sample()
    model(x)
    hook = nn.modules.module.register_module_forward_hook(lambda module, args, out: 2 * out)
    with hook, pytest.warns(UserWarning, match="hooks on all modules"):
        assert_close(model(x), original(x))


@pytest.mark.parametrize("calls", [0, 2])
def test_a_later_compile_or_export_sees_the_whole_model(calls):
    model, x, spy = stack(), sample(), Spy()
    want = model(x)
    attnfuse.patch(model, **QUICK)
    for _ in range(calls):
        model(x)
    assert_close(torch.compile(model, backend=attnfuse.backend(**QUICK | {"then": spy}), fullgraph=True)(x), want)
    assert (len(spy.graphs), len(spy.nodes("attnfuse.reference"))) == (1, 2)
    assert_close(torch.export.export(model, (x,)).module()(x), want)


def test_transforms_and_counters_see_the_original():
    (model, original), x = ready(stack(1)), sample()
    assert_close(torch.vmap(model)(x[None]), original(x)[None])
    counts = []
    for each in (model, original):
        with FlopCounterMode(display=False) as counter:
            each(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    model(x)
    assert fused(model) == {"0.attn"}


def other_draws(graph, inputs):
    """Inductor draws other dropout masks than eager, and this backend stands for that."""
    inner = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return lambda *args: (torch.rand(1, device=DEVICE), inner(*args))[1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("lengths", "way"), [([5], "once"), ([5, 5, 7], "once"), ([5, 5], "twice in a region"), ([5, 5], "in a thread")]
)
def test_a_checkpoint_recomputes_each_call_the_way_it_ran(reentrant, lengths, way):
    def plain(function, x):
        return function(x)

    def gradients(run):
        model = attnfuse.patch(copy.deepcopy(original), kernel="reference", then=other_draws)
        torch.manual_seed(1)
        inputs = [sample(length).requires_grad_() for length in lengths]

        def region(x):
            if way != "twice in a region":
                return model(x).sin()
            if run is plain and x is inputs[0]:  # the first checkpoint runs uncompiled to its end
                return Attention.forward(model, model(x)).sin()
            return model(model(x)).sin()

        @torch.enable_grad()
        def step(batches):
            sum(run(region, x).sum() for x in batches).backward()

        if way == "in a thread":
            step(inputs[:1])
            with ThreadPoolExecutor(1) as pool:
                pool.submit(step, inputs[1:]).result()
        else:
            step(inputs)
        assert len(fused(model)) == (len(lengths) > 1)
        return [x.grad for x in (*inputs, *model.parameters())]

    original = Attention(dropout=0.5).to(DEVICE)
    assert_close(gradients(functools.partial(checkpoint, use_reentrant=reentrant)), gradients(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_follows_a_call_that_had_to_run_eagerly(reentrant):
    model, _ = ready(Attention(dropout=0.5).to(DEVICE), then=other_draws)
    results = []
    for run in (functools.partial(checkpoint, use_reentrant=reentrant), Attention.__call__):
        torch.manual_seed(1)
        inputs, loss = [sample().requires_grad_() for _ in range(3)], 0
        with torch.enable_grad():
            for x, mode in zip(inputs, (nullcontext(), FlopCounterMode(display=False), nullcontext()), strict=True):
                with mode:
                    loss = loss + run(model, x).sin().sum()
            loss.backward()
        results.append([x.grad for x in inputs])
    assert_close(*results)
    assert fused(model) == {""}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_counter_around_the_backward_alone_changes_no_draw(reentrant):
    (model, _), grads = ready(Attention(dropout=0.5).to(DEVICE), then=other_draws), []
    for context in FlopCounterMode(display=False), nullcontext():
        torch.manual_seed(1)
        with torch.enable_grad():
            x = sample().requires_grad_()
            loss = checkpoint(model, x, use_reentrant=reentrant).sin().sum()
        with context:
            loss.backward()
        grads.append(x.grad)
    assert_close(*grads)


def test_a_compile_in_another_thread_is_not_taken_for_a_trace_of_this_call():
    calls, entered, gate = [], threading.Event(), threading.Event()

    def counted(graph, inputs):
        return lambda *args: (calls.append(1), graph(*args))[1]

    def paused(graph, inputs):
        with BaseTorchDispatchMode():
            entered.set()
            gate.wait(30)
        return graph

    (model, _), x = ready(Attention().to(DEVICE), then=counted), sample()
    model(x)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(torch.compile(lambda x: x.sin(), backend=paused), x)
        assert entered.wait(30)
        model(x)
        gate.set()
        other.result()
    assert calls == [1, 1]


def test_a_checkpoint_that_is_debugged_does_not_widen_the_patch():
    class Debugged(Block):
        def forward(self, x):
            return checkpoint(self.attn, x, use_reentrant=False, debug=True)

    with torch.enable_grad():
        (model, original), x = ready(Debugged().to(DEVICE)), sample()
        assert_close(model(x), original(x))
    assert model.attnfuse_patch.modules == ["attn"]


@pytest.fixture
def compiles(monkeypatch):
    graphs, backend = [], frames.Backend
    monkeypatch.setattr(frames, "Backend", lambda *args: graphs.append(1) or backend(*args))
    return graphs


def test_equal_layers_compile_once_and_others_do_not_share(compiles):
    model = stack(3)
    model[2].attn.forward = functools.partial(Attention.forward, model[2].attn, scale=3.0)
    model, original = ready(model, kernel="auto", then="inductor" if GPU else "aot_eager")
    x, results = sample(), []
    with torch.enable_grad():
        for each in (model, original):
            results.append(torch.autograd.grad(each(x.requires_grad_()).sum(), [x, *each.parameters()]))
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert (len(compiles), len(model.attnfuse_patch.sites)) == (2, 3)


GAINS = {}


def steer(module, args, out):
    return out * GAINS[module]


def test_layers_that_differ_only_in_who_they_are(monkeypatch):
    """Dynamo's guards do not tell these two apart."""
    model, x = stack(), sample()
    for gain, block in enumerate(model, 2):
        monkeypatch.setitem(GAINS, block.attn.qkv, gain)
        block.attn.qkv.register_forward_hook(steer)
    want = model(x)
    attnfuse.patch(model, **QUICK)(x)
    assert_close(model(x), want)
    assert len(fused(model)) == 2


class Counts(Attention):
    def __init__(self):
        super().__init__()
        self.position = 0

    def forward(self, x):
        self.position += 1
        return super().forward(x) + self.position


def test_a_counter_in_the_module_does_not_compile_for_each_value():
    (model, original), x = ready(Counts().to(DEVICE)), sample()
    original(x)
    for _ in range(4):
        assert_close(model(x), original(x))
    assert [site.kernel for site in model.attnfuse_patch.sites] == ["reference"] * 2


def test_a_shared_graph_brings_its_guards(compiles, monkeypatch):
    backend = frames.Backend

    def guarding(*args):
        def compile_graph(graph, inputs):
            sizes = [size for size in inputs if isinstance(size, torch.SymInt)]
            short, inner = bool(sizes and sizes[0] < 10), backend(*args)(graph, inputs)
            return lambda *given: (seen.append(short), inner(*given))[1]

        return compile_graph

    monkeypatch.setattr(frames, "Backend", guarding)
    (model, _), seen = ready(stack()), []
    for length in (5, 6, 7, 12):
        model(sample(length))
    assert (seen[2:], len(compiles)) == ([True] * 4 + [False] * 2, 3)


@pytest.fixture
def lengths(monkeypatch):
    """Those of the calls that ran compiled, where Inductor would have got the graph."""
    lengths = []

    def compile_graph(graph, inputs, settings):
        return lambda *args: (out := graph(*args), lengths.append(out[0].shape[1]))[0]

    monkeypatch.setattr("attnfuse.rewriter.inductor.compile_graph", compile_graph)
    return lengths


def test_only_calls_that_gain_run_compiled(lengths):
    long = 8192 if GPU else 1024
    model, original = ready(Attention().to(DEVICE), kernel="auto", then="inductor")
    for length in (5, 9, 5):
        model(sample(length))
    assert not model.attnfuse_patch.sites and "Run uncompiled at sizes" in str(model.attnfuse_patch)
    for length in (long, long, long, 5):
        x = sample(length)
        assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)
    assert lengths == [long] * (3 if GPU else 2)  # the first is looked at, unless it is too long for that


def test_a_long_call_after_a_short_one_never_runs_eagerly(lengths):
    model, _ = ready(Attention().to(DEVICE), kernel="auto", then="inductor")
    model(sample(4096))
    assert lengths == [4096]


def test_a_first_call_that_would_gain_is_the_only_look(lengths):
    x = sample(8192 if GPU else 1024)
    ready(Attention().to(DEVICE), x, kernel="auto", then="inductor")[0](x)
    assert lengths == [x.shape[1]]


@pytest.mark.parametrize(
    ("batch", "queries", "masked", "gains"), [(1, 512, 0, 0), (1, 1, 0, 0), (16, 1, 1, 1), (16, 2048, 1, 1)]
)
def test_what_is_at_stake_on_an_h100(batch, queries, masked, gains, monkeypatch):
    """Llama 3.2 1B's heads, which transformers repeats under a mask."""
    monkeypatch.setattr(profiles, "of", lambda _: profiles.target("h100"))
    keys, meta = 2048 if masked else 512, {"dtype": torch.bfloat16, "device": "meta"}
    q, k = torch.empty(batch, 32, queries, 64, **meta), torch.empty(batch, 32 if masked else 8, keys, 64, **meta)
    mask = torch.empty(batch, 1, queries, keys, **meta) if masked else None
    found = stake.of_sdpa(
        {"query": q, "key": k, "value": k, "attn_mask": mask, "is_causal": queries > 1 and not masked}
    )
    assert (found.time > payoff._ENTRY) == gains


@pytest.mark.parametrize(("batch", "tokens", "waits"), [(16, 1, True), (256, 1, False), (4, 2048, False)])
def test_whether_an_h100_waits_for_the_host(batch, tokens, waits, monkeypatch):
    def layer(x, weight, cache):
        q = (x @ weight).view(batch, tokens, 32, 64).transpose(1, 2)
        for _ in range(16):  # as many steps as a rotary embedding and a cache take
            q = q * 2
        return torch.ops.aten._scaled_dot_product_flash_attention(q, cache.clone(), cache)

    monkeypatch.setattr(profiles, "of", lambda _: profiles.target("h100"))
    shapes = (batch, tokens, 2048), (2048, 2048), (batch, 32, 2048 if tokens > 1 else 1024, 64)
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    with watch.Watcher(False) as watcher:
        watcher.call(call := watch.ModuleCall(None, None), lambda: layer(*args))
    assert (call.idle > 0) == waits


def test_a_cache_that_grows_out_of_sight_is_noticed(lengths):
    class Remembers(Attention):
        def forward(self, x):
            return super().forward(torch.cat([self.past, x], 1))

    model, long = Remembers().to(DEVICE).eval(), 8192 if GPU else 1024
    model.past = sample(4)
    model, _ = ready(model, kernel="auto", then="inductor")
    for _ in range(payoff._PATIENCE):
        model(sample(1))
    model.past = sample(long - 1)
    for _ in range(3):
        model(sample(1))
    assert lengths == [long, long]


def test_a_checkpoint_is_never_weighed(lengths):
    model, _ = ready(Attention().to(DEVICE).eval(), kernel="auto", then="inductor")
    with torch.enable_grad():
        for _ in range(2):
            checkpoint(model, sample().requires_grad_(), use_reentrant=True).sum().backward()
    assert lengths == [5] * 4


def test_a_graph_break_loses_no_layer():
    class Breaks(Attention):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x, self.number)

    model, x = nn.Sequential(*(Breaks() for _ in range(10))).to(DEVICE), sample()
    for number, layer in enumerate(model):
        layer.number = number
    model, original = ready(model)
    assert_close(model(x), original(x))
    assert len(fused(model)) == 10


def test_unpatch_leaves_no_graphs_on_functions_that_others_compile():
    class Breaks(Attention):
        def forward(self, x):
            return self.inner(x)

        def inner(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return super().forward(x)

    (model, original), x, spy = ready(nn.Sequential(Breaks(), Breaks()).to(DEVICE)), sample(), Spy()
    model(x)
    attnfuse.unpatch(model)
    with torch._dynamo.config.patch(recompile_limit=2):
        torch.compile(original[0], backend=spy)(x)
    assert len(spy.graphs) == 2


def test_a_module_that_cannot_be_traced_is_warned_of():
    class Opaque(Attention):
        forward = torch.compiler.disable(Attention.forward)

    (model, original), x = ready(Opaque().to(DEVICE)), sample()
    with pytest.warns(UserWarning, match="runs its attention uncompiled"):
        assert_close(model(x), original(x))


def test_attention_that_cannot_be_fused_is_warned_of():
    class Keeps(Attention):
        def forward(self, x):
            self.weights = (x @ x.mT).softmax(-1)
            return self.weights @ x

    model, _ = ready(Keeps().to(DEVICE))
    with pytest.warns(UserWarning, match="unfused: its scores or weights are used elsewhere"):
        model(sample())


def test_the_recompile_limit_is_warned_of_and_costs_no_other_layer(monkeypatch):
    monkeypatch.setitem(frames._WHILE_TRACING, "recompile_limit", 1)
    (model, _), x = ready(stack()), sample()
    model[0](x)
    with pytest.warns(UserWarning, match="compiled too often"):
        model[0](x[:1])
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    model[1](x[:1])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1


@pytest.mark.parametrize("training_first", [False, True])
def test_an_encoder_layer_is_fused_on_its_fast_path_and_off_it(training_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, device=DEVICE)
    (model, original), x = ready(layer.train(training_first)), sample()
    for count, training in enumerate((False, True), 1):
        assert_close(model.train(training)(x), original.train(training)(x), rtol=1e-4, atol=1e-5)
        assert [site.kernel for site in model.attnfuse_patch.sites] == ["reference"] * count


def test_nested_tensors_keep_pytorchs_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=DEVICE)
    x, padding = sample(), torch.arange(5, device=DEVICE) >= torch.tensor([[5], [3]], device=DEVICE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested")
        model, original = ready(nn.TransformerEncoder(layer, 1).eval(), x, None, padding)
        with pytest.warns(UserWarning, match="enable_nested_tensor=False"):
            assert_close(model(x, None, padding), original(x, None, padding))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("need_weights", "holder"), [(False, "attn"), (True, "")])
def test_multihead_attention(training, need_weights, holder):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attn = nn.MultiheadAttention(8, 2, batch_first=True, device=DEVICE)

        def forward(self, x):
            return self.attn(x, x, x, need_weights=need_weights)[0]

    (model, original), x = ready(Model().train(training)), sample()
    assert_close(model(x), original(x))
    assert (model.attnfuse_patch.modules, fused(model)) == ([holder], {"attn"})


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("calls", [0, 2])
def test_a_tracer_keeps_its_sizes(calls):
    class Bare(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    model, (x, longer) = attnfuse.patch(nn.Sequential(Bare())), (torch.randn(2, n, 16, device=DEVICE) for n in (8, 90))
    for _ in range(calls):
        model(x)
    exported = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim("n")},))
    for traced in (exported.module(), torch.jit.trace(model, x, check_trace=False)):
        assert_close(traced(longer), Bare()(longer))
