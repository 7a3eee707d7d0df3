"""`rewrite`, on graphs from every tracer."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import attnfuse
from tests.models import build, inputs
from tests.support import Spy, causal, qkv


class Layer(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.fused, self.project, self.softmax, self.dropout = fused, nn.Linear(16, 48), nn.Softmax(-1), nn.Dropout(0.3)

    def forward(self, x, keep):
        q, k, v = self.project(x).view(x.size(0), x.size(1), 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        if self.fused:
            out = F.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        else:
            out = self.dropout(self.softmax((q @ k.transpose(-1, -2) / 3).masked_fill(~keep[:, None, None], -1e9))) @ v
        return out.transpose(1, 2).reshape(x.shape)


def arguments(batch=2, length=5):
    return torch.randn(batch, length, 16), torch.arange(length) < torch.arange(batch)[:, None] + 2


DYNAMIC = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},) * 2
TRACERS = {
    "make_fx": lambda m, args: make_fx(m)(*args),
    "make_fx above autograd": lambda m, args: make_fx(m, pre_dispatch=True)(*args),
    "export": lambda m, args: torch.export.export(m, args).module(),
    "export, decomposed": lambda m, args: torch.export.export(m, args).run_decompositions().module(),
    "any size: make_fx": lambda m, args: make_fx(m, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*args),
    "any size: export": lambda m, args: torch.export.export(m, args, dynamic_shapes=DYNAMIC).module(),
    "any size: symbolic_trace": lambda m, args: fx.symbolic_trace(m),
}


@pytest.mark.parametrize("kernel", ["reference", "sdpa"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.crossed
def test_rewrite(tracer, fused, kernel):
    module, args = Layer(fused).eval(), arguments(3)
    graph = TRACERS[tracer](module, args)
    report = attnfuse.rewrite(graph, args, kernel=kernel, strict=True)
    assert [site.kernel for site in report.sites] == [kernel], report
    assert not [node for node in graph.graph.nodes if "softmax" in str(node.target)]
    for given in [args, *([arguments(4, 9)] if tracer.startswith("any size") else [])]:
        torch.testing.assert_close(graph(*given), module(*given))


def test_rewrite_inside_a_backend_of_your_own():
    reports = []

    def backend(module, example_inputs):
        reports.append(attnfuse.rewrite(module, example_inputs, kernel="reference"))
        return module.forward

    args = qkv()
    torch.testing.assert_close(torch.compile(causal, backend=backend)(*args), causal(*args))
    assert [site.kernel for site in reports[0].sites] == ["reference"]


def test_rewrite_of_a_dynamo_graph_after_its_compile_has_ended():
    spy, args = Spy(), qkv()
    torch.compile(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, backend=spy)(*args)
    (graph,) = spy.graphs
    order = [args["qkv".index(node.name.split("_")[1])] for node in graph.graph.find_nodes(op="placeholder")]
    assert attnfuse.rewrite(graph, order, kernel="reference").sites[0].kernel == "reference"
    torch.testing.assert_close(graph(*order)[0], (args[0] @ args[1].mT).softmax(-1) @ args[2])


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_exported_llama(implementation):
    model, given = build("llama", implementation), inputs("llama") | {"use_cache": False}
    graph = torch.export.export(model, (), given).module()
    report = attnfuse.rewrite(graph, tuple(given.values()), kernel="reference", strict=True)
    assert [(site.module, site.kernel) for site in report.sites] == [
        (f"model.layers.{n}.self_attn", "reference") for n in (0, 1)
    ]
    torch.testing.assert_close(graph(**given).logits, model(**given).logits, rtol=0, atol=1e-4)


def test_symbolic_trace_looks_inside_multihead_attention():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    model, x = Model().eval(), torch.randn(5, 3, 16)
    graph = fx.symbolic_trace(model)
    assert [site.kernel for site in attnfuse.rewrite(graph, [x], kernel="reference", strict=True).sites] == [
        "reference"
    ]
    torch.testing.assert_close(graph(x), model(x))


def test_symbolic_trace_refuses_inputs_that_break_what_the_rewrite_assumed():
    graph = fx.symbolic_trace(lambda q, k, v, bias: (q @ k.transpose(-1, -2) + bias).softmax(-1) @ v)
    attnfuse.rewrite(graph, (*qkv(), torch.randn(1, 1, 5, 7)), kernel="reference")
    with pytest.raises(RuntimeError, match="size"):
        graph(*qkv(), torch.randn(2, 3, 5, 7))


def test_a_graph_with_no_match_is_not_touched():
    args = qkv(nq=7)
    graph = fx.symbolic_trace(lambda q, k, v: (q @ k.transpose(-1, -2)).softmax(-2) @ v)
    code = graph.code
    assert not attnfuse.rewrite(graph, args, kernel="reference").sites[0].matched
    graph.recompile()
    assert graph.code == code


def test_a_declined_site_beside_a_fused_one_keeps_its_nodes():
    def fn(q, k, v):
        return (q @ k.mT).softmax(-1) @ v, torch.einsum("bhic,bhjc->bhij", q, k).softmax(-2) @ v

    spy = Spy()
    torch.compile(fn, backend=attnfuse.backend(kernel="reference", then=spy))(*qkv())
    assert [node.target for node in spy.nodes("einsum") + spy.nodes("softmax")] == [torch.einsum, "softmax"]


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        (lambda: (Layer(), arguments()), TypeError, "graph_module must be an fx.GraphModule, not Layer"),
        (lambda: (fx.symbolic_trace(Layer()), torch.zeros(2)), TypeError, "example_inputs must be a list or tuple"),
        (lambda: (fx.symbolic_trace(Layer()), arguments()[:1]), ValueError, "has 1 values, and the graph takes 2"),
    ],
)
def test_bad_arguments(args, error, words):
    with pytest.raises(error, match=words):
        attnfuse.rewrite(*args())
