"""`include` and `exclude` hold for the paths of the whole model, however it is compiled."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import attnfuse
from attnfuse.testing import assert_not_fused

X = torch.ones(1, 4, 4)


def attend(x, breaks=False):
    if breaks:
        torch._dynamo.graph_break()
    return (x @ x.transpose(1, 2)).softmax(-1) @ x


class Attention(nn.Module):
    def __init__(self, breaks=""):
        super().__init__()
        self.breaks = breaks

    def forward(self, x):
        if self.breaks == "in the module":
            torch._dynamo.graph_break()
        return attend(x, self.breaks == "in a function")

    def method(self, x):
        return (lambda: self.forward(x))()


class Model(nn.Module):
    def __init__(self, count=3, call=lambda attn, x: attn(x), **kind):
        super().__init__()
        self.blocks = nn.ModuleList(Block(call, **kind) for _ in range(count))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Block(nn.Module):
    def __init__(self, call, **kind):
        super().__init__()
        self.attn, self.call = Attention(**kind), call

    def forward(self, x):
        return self.call(self.attn, x)


class Runs:
    """Whether each attention that ran was fused, in their order."""

    def __init__(self):
        self.fused, self.graphs = [], 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        targets = [str(node.target) for node in graph.graph.nodes]
        fused = ["attnfuse" in target for target in targets if target == "softmax" or "attnfuse" in target]
        return lambda *args: (self.fused.extend(fused), graph(*args))[1]

    def backend(self, **globs):
        return attnfuse.backend(kernel="reference", then=self, **globs)


@pytest.mark.parametrize("way", ["compile()", "torch.compile", "forward"])
def test_blocks_that_are_compiled_one_by_one(way):
    """There are more of them than Dynamo compiles one function for."""
    model, runs = Model(10), Runs()
    backend = runs.backend(exclude=["blocks.1", "blocks.9.attn"])
    for at, block in enumerate(model.blocks):
        if way == "compile()":
            block.compile(backend=backend, fullgraph=True)
        elif way == "forward":
            block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        else:
            model.blocks[at] = torch.compile(block, backend=backend, fullgraph=True)
    for _ in range(2):
        model(X)
    assert (runs.fused, runs.graphs) == ([at not in (1, 9) for at in range(10)] * 2, 2)


def test_a_path_may_also_start_at_the_compiled_block():
    model, runs = Model(2), Runs()
    for block in model.blocks:
        block.compile(backend=runs.backend(exclude="attn"))
    model(X)
    assert runs.fused == [False, False]


def test_a_glob_that_matches_in_the_whole_model_is_not_also_read_in_its_parts():
    model, runs = nn.Sequential(*(nn.Sequential(Attention(), Attention()) for _ in range(2))), Runs()
    for block in (*model[0], *model[1]):
        block.compile(backend=runs.backend(include="0"))
    model(X)
    assert runs.fused == [True, True, False, False]


def test_a_verdict_holds_only_where_the_block_was_called_from():
    model, runs = nn.Sequential(Attention(), Attention()), Runs()
    for block in model:
        block.compile(backend=runs.backend(exclude="1"))
        with pytest.warns(UserWarning, match="no module of the Attention"):
            block(X)
    model(X)
    model[1](X)
    model(X)
    assert runs.fused == [True, True, True, False, True, True, False]


def test_a_block_is_recomputed_as_it_ran():
    class Checkpointed(Model):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=True)
            return x

    model, runs = Checkpointed(2), Runs()
    for block in model.blocks:
        block.compile(backend=runs.backend(include="blocks.0"))
    with torch.enable_grad():
        model(X.clone().requires_grad_()).sum().backward()
    assert runs.fused == [True, False, False, True]


@pytest.mark.parametrize(
    "kind",
    [
        {"breaks": "in the module"},
        {"breaks": "in a function"},
        {"call": lambda attn, x: attn.forward(x)},
        {"call": lambda attn, x: attn.method(x)},
    ],
    ids=["a break in the module", "a break in a function", "forward", "a method"],
)
def test_however_a_module_is_reached(kind):
    runs = Runs()
    torch.compile(Model(**kind), backend=runs.backend(exclude="blocks.1.attn"))(X)
    assert runs.fused == [True, False, True]


def test_a_function_that_calls_two_models_across_a_graph_break():
    one, other, runs = Model(1), nn.Sequential(Attention()), Runs()

    def both(x):
        x = one(x)
        torch._dynamo.graph_break()
        return other(x)

    torch.compile(both, backend=runs.backend(include="0"))(X)
    assert runs.fused == [False, True]


def test_layers_that_share_a_region_are_all_left_alone():
    class Region(Block):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return self.attn(x)

    model = nn.Sequential(Region(None), Region(None), Region(None))
    with pytest.warns(UserWarning, match="nested_compile_region"):
        assert_not_fused(model, X, exclude="1")


def test_a_path_may_start_inside_a_parallel_wrapper():
    model = nn.DataParallel(Model(2))
    model.device_ids = []  # it then calls its module, also where there are GPUs
    report = attnfuse.explain(model, kernel="reference", include=["blocks.0", "module.blocks.1"])(X)
    assert [site.kernel for site in report.sites] == ["reference"] * 2


KEYS = ["a[0]", "a0", "it's", 'say "x"', "a b", "*", "7", "_modules_", "class"]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd = nn.ModuleDict({key: Attention() for key in KEYS})
        self.wrapped, self.alias = checkpoint_wrapper(nn.Sequential(Attention())), self.odd["7"]

    def forward(self, x):
        for layer in self.odd.values():
            x = layer(x)
        return self.wrapped(x)


PATHS = [*(f"odd.{key}" for key in KEYS), "wrapped._checkpoint_wrapped_module.0"]


@pytest.mark.parametrize(
    ("globs", "want"),
    [
        (PATHS[::2], PATHS[::2]),
        (PATHS[1::2], PATHS[1::2]),
        (["alias", "wrapped.0", "_orig_mod.odd.a?"], ["odd.a0", "odd.7", PATHS[-1]]),
    ],
)
def test_any_path_of_named_modules(globs, want):
    report = attnfuse.explain(Odd(), kernel="reference", include=globs)(X)
    assert [site.module for site in report.sites if site.kernel] == want


def test_the_report_spells_paths_as_named_modules_does():
    assert [site.module for site in attnfuse.explain(Odd())(X).sites] == PATHS


def test_the_report_names_a_module_under_a_forward_that_was_wrapped():
    def wrapped(forward):
        return lambda x: forward(x)

    model = Model(2)
    for block in model.blocks:
        block.forward = wrapped(wrapped(block.forward))
    assert [site.module for site in attnfuse.explain(model)(X).sites] == ["blocks.0.attn", "blocks.1.attn"]


def test_a_graph_that_is_not_dynamos():
    model = nn.Sequential()
    for key in KEYS[:2]:
        model.add_module(key, Attention())
    graph = torch.fx.symbolic_trace(model)
    with pytest.warns(UserWarning, match="matches exclude='b';"):
        report = attnfuse.rewrite(graph, [X], kernel="reference", exclude=["a[0]", "b"])
    assert [site.module for site in report.sites if site.kernel] == ["a0"]


def test_a_glob_that_matches_nothing_is_warned_of_once():
    model = Model(2, breaks="in the module")
    with pytest.warns(UserWarning, match="no module of the Model .* matches include='block';") as caught:
        assert_not_fused(model, X, include="block")
    assert len(caught) == 1


def test_a_block_that_is_called_outside_of_its_model_is_warned_of():
    block = Model(1).blocks[0]
    block.compile(backend=Runs().backend(exclude="blocks.0"))
    with pytest.warns(UserWarning, match="no module of the Block"):
        block(X)


def test_the_first_graph_that_has_globs_is_traced_again(monkeypatch):
    from torch._dynamo.output_graph import SubgraphTracer

    create = SubgraphTracer.create_node
    monkeypatch.setattr(SubgraphTracer, "create_node", getattr(create, "__wrapped__", create))
    runs = Runs()
    options = {"kernel": "reference", "then": runs, "exclude": "blocks.0"}
    torch.compile(Model(2), backend=attnfuse.backend(), options=options)(X)
    assert (runs.fused, runs.graphs) == ([False, True], 1)
