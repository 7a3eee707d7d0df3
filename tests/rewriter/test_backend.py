import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.flop_counter import FlopCounterMode

import attnfuse
from attnfuse.rewriter import replace, rewrite
from tests.models import build, inputs
from tests.support import DEVICE, DTYPES, GPU, INF, Spy, attention, causal, masked, needs_gpu, qkv


@pytest.mark.skipif(GPU, reason="needs the package installed")
def test_the_name_alone_finds_the_backend(tmp_path):
    program = """
import sys, torch
fn = lambda q: (q @ q.mT).softmax(-1) @ q
torch.compile(fn, backend="attnfuse", options={"kernel": "reference", "then": "eager"})(torch.ones(2, 4, 8))
assert hasattr(torch.ops.attnfuse, "flash") and "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernal": "flash"}, "option 'kernal'; did you mean 'kernel'"),
        ({"max_autotun": True}, "did you mean 'max_autotune'"),
        ({"max_autotune": "yes"}, "max_autotune"),
        ({"kernel": "flsh"}, "kernel must be one of .*did you mean 'flash'"),
        ({"strict": "no"}, "strict must be one of False, True"),
        ({"then": "eagre"}, "then must be a backend.*did you mean 'eager'"),
        ({"target": "h100"}, "explain only"),
        ({"include": 3}, "include must be a glob"),
        ({"block_sizes": {"block_q": 48}}, "block_q must be one of 16, 32, 64, 128, 256, not 48"),
        ({"block_sizes": {"block_m": 64}}, "not 'block_m'"),
        ({"block_sizes": {"block_q_dq": 64}, "kernel": "sdpa"}, "does not use block_q_dq"),
        ({"block_sizes": 64}, "block_sizes must be a dict"),
    ],
)
def test_a_bad_option_gets_one_line(options, words):
    with pytest.raises(ValueError, match=words) as error:
        attnfuse.backend(**options)
    assert "\n" not in str(error.value)


def test_tiles_that_cannot_fit():
    with pytest.raises(ValueError, match=r"block_kv=256.*shared memory.*may be \[16, 32"):
        attnfuse.explain(causal, kernel="flash", block_sizes={"block_kv": 256})(*qkv(d=256, device=DEVICE))


@pytest.mark.skipif(GPU, reason="needs the interpreter")
def test_the_interpreter_refuses_bf16():
    with pytest.raises(ValueError, match="bf16 on a CPU"):
        attnfuse.explain(causal, kernel="triton")(*qkv(dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("sizes", "words"), [({"dtype": torch.float64}, "fp16, bf16 and fp32"), ({"d": 520}, "up to 512")]
)
def test_a_forced_kernel_that_cannot_serve_says_why(sizes, words):
    (site,) = attnfuse.explain(causal, kernel="flash")(*qkv(device=DEVICE, **sizes)).sites
    assert (site.matched, site.kernel) == (True, None)
    assert words in site.reason


def test_include_and_exclude():
    model, given = build("llama", num_hidden_layers=3), inputs("llama")
    report = attnfuse.explain(model, kernel="reference", include="model.layers.[01]", exclude=["*.0.self_attn"])(
        **given
    )
    assert [(site.module, site.kernel) for site in report.sites] == [
        ("model.layers.0.self_attn", None),
        ("model.layers.1.self_attn", "reference"),
        ("model.layers.2.self_attn", None),
    ]
    assert "modeling_llama.py:" in report.sites[0].source


def test_the_table_folds_identical_layers():
    lines = str(attnfuse.explain(build("llama"), target="h100")(**inputs("llama"))).splitlines()
    assert lines[1].split()[:2] == ["model.layers.*.self_attn", "2"]
    assert lines[2].startswith("2 looked at, 2 matched")


def test_explain_can_be_repeated_across_graph_breaks():
    def fn(q, k, v):
        torch._dynamo.graph_break()
        return causal(q, k, v)

    assert [len(attnfuse.explain(fn)(*qkv(nq=n)).sites) for n in range(2, 13)] == [1] * 11


def almost(q, k, v):
    return (q @ k.mT).softmax(-1).tril() @ v


def test_strict_raises_only_for_what_looks_like_attention():
    with pytest.raises(RuntimeError, match=r"test_backend.py:\d+: the weights are changed"):
        attnfuse.explain(almost, strict=True)(*qkv())
    assert not attnfuse.explain(nn.Sequential(nn.Linear(8, 4), nn.Softmax(-1)), strict=True)(qkv()[0]).sites[0].matched


@pytest.mark.parametrize(("owner", "step"), [(rewrite.Pass, "choose"), (replace.Replacer, "_as_source")])
def test_an_internal_error_costs_one_site_and_warns_once(monkeypatch, owner, step):
    working, calls = getattr(owner, step), []

    def broken(*args):
        calls.append(None)
        if len(calls) != 2:
            raise KeyError("planted")
        return working(*args)

    def fn(q, k, v):
        return causal(causal(causal(q, k, v), k, v), k, v)

    monkeypatch.setattr(owner, step, staticmethod(broken) if isinstance(vars(owner)[step], staticmethod) else broken)
    rewrite._warn_once.cache_clear()
    args, spy = qkv(), Spy()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got, report = attnfuse.api.run_once(fn, args, {}, {"kernel": "reference", "then": spy})
    torch.testing.assert_close(got, fn(*args))
    assert [site.kernel for site in report.sites] == [None, "reference", None]
    assert (len(spy.nodes("attnfuse")), len(spy.nodes("softmax"))) == (1, 2)
    assert "planted" in report.sites[0].reason
    assert sum("attnfuse" in str(warning.message) for warning in caught) == 1
    with pytest.raises(KeyError):
        attnfuse.explain(fn, kernel="reference", strict=True)(*args)


def test_both_branches_of_a_cond():
    def fn(flag, q, k, v):
        return torch.cond(flag, lambda *x: (x[0] @ x[1].mT).softmax(-1) @ x[2], lambda *x: causal(*x), (q, k, v))

    assert len(attnfuse.testing.assert_fused(fn, torch.tensor(False), *qkv()).sites) == 2


@pytest.mark.parametrize("kernel", ["auto", "reference"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_count_of_keys_that_depends_on_data(kernel):
    def fn(q, k, v):
        chosen = k[0, 0, :, 0] > 0
        return (q @ k[:, :, chosen].mT).softmax(-1) @ v[:, :, chosen]

    args = qkv()
    got, report = attnfuse.api.run_once(fn, args, {}, {"kernel": kernel, "strict": True})
    torch.testing.assert_close(got, fn(*args))
    assert report.sites[0].matched


@pytest.mark.parametrize(
    "transform", [torch.vmap, lambda fn: lambda q, k, v: torch.func.jvp(lambda x: fn(x, k, v), (q,), (q,))]
)
def test_torch_func_transforms_are_left_alone(transform):
    fn, args = transform(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), qkv()
    (site,) = attnfuse.testing.assert_not_fused(fn, *args).sites
    assert "torch.func" in site.reason


@torch.library.custom_op("attnfuse_tests::their_attention", mutates_args=())
def their_attention(q: torch.Tensor) -> torch.Tensor:
    return q + 1


def test_an_unknown_fused_operator_is_listed_and_untouched():
    their_attention.register_fake(torch.empty_like)
    (site,) = attnfuse.testing.assert_not_fused(lambda q: their_attention(q), qkv()[0]).sites
    assert "fused operator already" in site.reason


def test_grouped_heads_whose_counts_are_symbols():
    fn = lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)  # noqa: E731
    args = torch.randn(3, 4, 5, 16, device=DEVICE), *torch.randn(2, 3, 2, 20, 16, device=DEVICE)
    backend = attnfuse.backend(then="eager", kernel="split_kv", strict=True)
    torch.testing.assert_close(torch.compile(fn, backend=backend, dynamic=True)(*args), fn(*args))


def test_a_symbolic_scale_is_not_baked_in():
    class Scaled(nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT * self.scale / k.shape[2] ** 0.5).softmax(-1) @ v

    module, spy = Scaled(), Spy("aot_eager")
    fused = torch.compile(module, backend=attnfuse.backend(kernel="triton", then=spy, strict=True), dynamic=True)
    for module.scale, keys in ((0.5, 7), (-1.5, 11), (2.5, 13)):
        args = qkv(nk=keys, device=DEVICE)
        torch.testing.assert_close(fused(*args), module(*args))
    assert len(spy.graphs) == 1
    assert spy.nodes("attnfuse")


def test_regimes_bring_few_compiles():
    """Priced for an A100: short lengths go to our kernels, long ones stay with PyTorch's."""
    from attnfuse.rewriter.backend import Backend
    from attnfuse.rewriter.report import Report

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    report = Report()
    fused = torch.compile(fn, backend=Backend({"target": "a100", "then": lambda *_: lambda *_: [None]}, report))
    for n in (20, 33, 64, 100, 300, 900, 2000, 4000, 9000, 500, 21, 5000):
        args = [torch.empty(1, 8, n, 64, dtype=torch.bfloat16) for _ in range(3)]
        for x in args:
            torch._dynamo.mark_dynamic(x, 2)
        fused(*args)
    assert [site.kernel in ("flash", "split_kv") for site in report.sites] == [True, False]


def test_a_promised_range_of_lengths_is_not_narrowed():
    args = qkv(nq=40, nk=40)
    for x in args:
        torch._dynamo.mark_dynamic(x, 2, min=2, max=100_000)
    fn = masked(lambda i, j: (i - j).abs() < 4)
    assert attnfuse.explain(fn, target="h100")(*args).sites[0].kernel == "flash"


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        Counting.calls += bool(graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default))

    def uuid(self):
        return None


@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_inductors_own_patterns_stay_off_and_the_users_passes_run():
    def fn(q, k, v):
        return torch.matmul(q, k.transpose(-2, -1)).div(3.0).softmax(dim=-1).matmul(v)

    args = qkv(4, 2, 16, 16, 32)
    counters.clear()
    passes = {"joint_custom_pre_pass": Counting(), "joint_custom_post_pass": Counting()}
    torch.testing.assert_close(torch.compile(fn, backend=attnfuse.backend(exclude="*", **passes))(*args), fn(*args))
    assert (counters["inductor"]["fuse_attention"], Counting.calls) == (0, 2)
    torch.compile(fn)(*args)
    assert counters["inductor"]["fuse_attention"] == 1


def test_nan_behind_a_fill_stays_hidden_on_the_cpu_route():
    q, k, v = qkv()
    k[0, :, 5] = torch.nan
    attnfuse.testing.assert_fused(masked(lambda i, j: (j <= i + 1) & (j > i - 3)), q, k, v, kernel="sdpa")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("queries", [1, 128])
@pytest.mark.parametrize("built", ["in the graph", "outside"])
@pytest.mark.parametrize("fill", ["min", -1e15, -INF])
def test_the_sdpa_route_gives_the_sources_rows_with_no_visible_key(dtype, queries, built, fill):
    q, k, v = qkv(2, 4, queries, 256, 64, kv_heads=2, dtype=dtype, device=DEVICE)
    hide = (torch.arange(256) < torch.tensor([[100], [256]]))[:, None, None].to(DEVICE)
    value = torch.finfo(dtype).min if fill == "min" else torch.tensor(fill).to(dtype).item()

    def additive(hide):
        return torch.zeros_like(hide, dtype=dtype).masked_fill(hide, value)

    fn = attention(lambda s, m: s + (m if built == "outside" else additive(m)))
    args = q, k, v, additive(hide) if built == "outside" else hide
    got, report = attnfuse.api.run_once(fn, args, {}, {"kernel": "sdpa"})
    torch.testing.assert_close(got, fn(*args), rtol=0, atol=1e-5 + 4 * torch.finfo(dtype).eps, equal_nan=True)
    inexact = dtype == torch.float16 and (fill == "min" or built == "outside")
    assert report.sites[0].kernel == (None if inexact else "sdpa")


def test_matching_grows_linearly_with_the_layers(monkeypatch):
    """Counted in lifted nodes, not timed."""
    from attnfuse.patterns.lift import Lifter

    steps, follow = [], Lifter._follow
    monkeypatch.setattr(Lifter, "_follow", lambda self, read: steps.append(None) or follow(self, read))
    counts = []
    for layers in (2, 4, 6):
        steps.clear()
        attnfuse.explain(build("llama", num_hidden_layers=layers))(**inputs("llama"))
        counts.append(len(steps))
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0


def operator_calls(fn, *args, kernel):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("attnfuse"):
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    torch.compile(fn, backend=attnfuse.backend(kernel=kernel, then=lambda module, _: Recorder(module).run))(*args)
    return calls


@pytest.mark.parametrize("kernel", ["flash", "split_kv", "reference", "sdpa"])
def test_opcheck(kernel):
    device = "cpu" if kernel == "sdpa" else DEVICE
    fn = attention(lambda s, keep: s.masked_fill(~keep, -INF))
    calls = operator_calls(fn, *qkv(h=4, kv_heads=2, device=device), torch.arange(7, device=device) < 5, kernel=kernel)
    assert calls
    for target, args in calls:
        torch.library.opcheck(target, torch.fx.node.map_aggregate(args, lambda x: x))


def test_flops_are_counted():
    ((target, args),) = operator_calls(causal, *qkv(nq=7), kernel="reference")
    with FlopCounterMode(display=False) as counter:
        target(*args)
    assert counter.get_total_flops() == 2 * (2 * 3) * 28 * (8 + 8)


@needs_gpu
def test_cuda_graphs_follow_a_changing_mask():
    fn = masked(lambda i, j, keep: keep & (j <= i), "min")
    fused = torch.compile(fn, backend=attnfuse.backend(kernel="triton", strict=True), mode="reduce-overhead")
    counters.clear()
    for padding in (0, 30, 200, 100, 7):
        args = *qkv(2, 4, 256, 256, 64, dtype=torch.float16, device="cuda"), torch.arange(256, device="cuda") >= padding
        torch.testing.assert_close(fused(*args), fn(*args), rtol=0, atol=5e-3)
    assert not counters["inductor"]["cudagraph_skips"]
