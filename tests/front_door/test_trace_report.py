import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from attnfuse import functional
from attnfuse.cost_model import backward, ours, profiles, pytorch
from attnfuse.cost_model.describe import problem_of
from attnfuse.cost_model.devices import ON_THE_GPU
from attnfuse.cost_model.problem import Problem
from attnfuse.ir.build import apply
from attnfuse.ir.conventions import OUT, Captured, Conventions
from attnfuse.ir.conventions import call as call_of
from attnfuse.ir.expr import KEY, QUERY, index, make
from attnfuse.tools import traces
from attnfuse.tools.traces.arguments import ITEMSIZES
from attnfuse.tools.traces.known import KNOWN
from attnfuse.tools.traces.shapes import Shape
from tests.traces import FLASH, H100, flash, launch, operator, record, span, text


@pytest.fixture
def table(tmp_path):
    def read(events, target=None, **header):
        path = tmp_path / "trace.json"
        path.write_text(text(events, **header))
        return traces.table(path, target)

    return read


def pairs(queries, keys, left=10**9, right=10**9):
    return sum(-left <= j - i - (keys - queries) <= right for i in range(queries) for j in range(keys))


def noted(table, words):
    return any(words in note for note in table.notes)


def test_a_call_gets_the_kernels_launched_inside_it_on_its_thread(table):
    inner = operator("aten::_flash_attention_forward", *[[2, 128, 4, 64]] * 3, *[None] * 12, start=1, length=9)
    events = [
        *(inner, flash(), *launch(1, 2, 3.0), *launch(1, 2.1, category="cuda_driver"), *launch(2, 4, 1.0, 4.0)),
        *launch(3, 5, 100.0, thread=2),
        *launch(4, 11, 200.0),
        *(flash(start=20), *launch(5, 21, 12.0, category="cuda_driver")),
        flash(start=30),
        *(flash(causal=True, start=3, thread=3), *launch(6, 1, 400.0, thread=3), *launch(7, 4, 80.0, thread=3)),
    ]
    found = table(events)
    assert [(r["operator"], r["variant"], r["calls"], r["total_us"], r["kernel_us"]) for r in found.rows] == [
        (FLASH, "causal", 1, 80, 80),
        (FLASH, "full", 3, 20, 10),
    ]
    assert noted(found, "100.0 µs, 12.5%") and noted(found, "leave out: 1.")


@pytest.mark.parametrize("queries", [1, 4096])  # bound by memory, and by arithmetic
def test_rates_and_the_prediction(table, queries):
    (row,) = table([flash((2, 8, queries, 128), (2, 2, 4096, 128)), *launch(1, 1, 500.0)]).rows
    flops, moved, device = 4 * 16 * queries * 4096 * 128, 4 * 128 * (16 * queries + 4 * 4096), profiles.target("h100")
    least = moved / device.bandwidth if queries == 1 else flops / pytorch.matmul_rate(2, device)
    assert (row["flops"], row["bytes"]) == (flops, moved)
    assert [row["tflops"], row["tbs"], row["roofline_percent"]] == pytest.approx(
        [flops / 5e8, moved / 5e8, least / 5e6]
    )
    problem = Problem(4, 4, queries, 4096, 128, 128, 2, 1 - queries, 4095)
    assert row["attnfuse_us"] == ours.cheapest(ours.KERNELS, problem, device, ON_THE_GPU).cost.time


def described(shape):
    """The problem with which the functions would be priced. They take no bias, so that is added to their program."""
    dtype, cached = getattr(torch, shape.dtype), bool(shape.page)
    window, programs = [min(side, 1) for side in (shape.left, shape.right)], (30.0 * shape.softcap, 0.1 * shape.dropout)
    conventions = Conventions(0.5, *window, *programs, cached=cached, top_left=shape.top_left)
    given, batch, (queries, keys), sizes = {}, shape.sequences, (shape.queries, shape.keys), []
    if shape.tokens:
        given |= {"query_offsets": (torch.int32, 1), "key_offsets": (torch.int32, 1)}
        batch, (queries, keys), sizes = 1, shape.tokens, [shape.sequences, shape.queries, shape.keys]
    if cached:
        given, sizes = given | {"table": (torch.int32, 2)}, [*sizes, shape.keys]
    sizes += [side for side in (shape.left, shape.right) if side > 0]
    held = tuple(map(given.get, Captured._fields))
    call = call_of(conventions, held, dtype, (0, shape.page), "", OUT, True)
    if shape.bias:
        plain = call.attention.plain
        logits = apply("add", plain.dtype, plain, make("load", (index(QUERY), index(KEY)), dtype, len(given)))
        call = replace(call, attention=replace(call.attention, logits=logits, shown=logits, plain=logits))
    q = batch, shape.kv_heads, shape.heads // shape.kv_heads, queries, shape.channels
    q, v = (torch.empty(x, dtype=dtype, device="meta") for x in (q, (keys, shape.value_channels)))
    problem = problem_of(call, q, v, sizes)
    return replace(problem, fill=1.0) if cached else problem  # a trace's caches are taken to be full


def test_a_shape_is_the_problem_of_the_real_functions():
    assert all(getattr(torch, name).itemsize == size for name, size in ITEMSIZES.items())
    pick = random.Random(0).choice
    for _ in range(500):
        sequences, (queries, keys) = pick([1, 3, 37]), (pick([1, 7, 128, 1000, 4099]) for _ in "qk")
        tokens = tuple(pick(range(n + sequences - 1, n * sequences + 1)) for n in (queries, keys))
        shape = Shape(
            *(sequences, 8, pick([1, 2, 8]), queries, keys, pick([40, 64, 192, 576]), pick([64, 128])),
            dtype=pick(["bfloat16", "float16", "float32"]),
            tokens=pick([None, tokens]),
            page=pick([0, 0, 16]),
            left=pick([-1, 0, 100]),
            right=pick([-1, 0, 9]),
            **{flag: pick([False, True]) for flag in ("top_left", "bias", "dropout", "softcap")},
        )
        assert shape.problem() == described(shape), shape


ATEN = [name for name in KNOWN if name.startswith("aten::") and hasattr(torch.ops.aten, name[6:])]


@pytest.mark.parametrize("name", ATEN)
def test_aten_operators_by_their_real_schemas(table, name):
    is_sdpa, is_backward = "scaled_dot" in name or "cudnn" in name, name.endswith("backward")
    q, k = ([2, 8, 5, 64], [2, 2, 9, 64]) if is_sdpa else ([2, 5, 8, 64], [2, 9, 2, 64])
    values = {"query": q, "key": k, "value": k, "is_causal": True, "custom_mask_type": 1, "dropout_p": 0.1}
    values["bias"] = values["attn_bias"] = values["attn_mask"] = [5, 9]
    names = [argument.name for argument in getattr(torch.ops.aten, name[6:]).default._schema.arguments]
    (row,) = table([operator(name, *map(values.get, names))]).rows
    bottom_right = "flash" in name and "cpu" not in name
    assert row["shape"] == "2x8/2x5/9x64"
    assert row["variant"] == ("causal, dropout" if bottom_right else "causal, bias, dropout")
    assert row["flops"] == (10 if is_backward else 4) * 16 * 64 * (pairs(5, 9, right=0) if bottom_right else 15)


_TAIL = "dropout scale causal left right softcap slopes"
FLASH_ATTN = {
    "forward": f"q k v {_TAIL} return_softmax",
    "backward": f"dout q k v out lse dq dk dv {_TAIL} deterministic rng",
    "varlen_forward": f"q k v cu_q cu_k max_q max_k {_TAIL} return_softmax table leftpad seqused",
    "varlen_backward": f"dout q k v out lse dq dk dv cu_q cu_k max_q max_k {_TAIL} deterministic rng",
}


def flash_attn(name, **values):
    values = {"dropout": "0.", "scale": 0.125, "causal": False, "left": -1, "right": -1, "softcap": "0."} | values
    return operator(f"flash_attn::_flash_attn_{name}", *map(values.get, FLASH_ATTN[name].split()))


@pytest.mark.parametrize("name", FLASH_ATTN)
def test_flash_attn_operators(table, name):
    if "varlen" in name:
        q, k, lengths = [25, 8, 64], [40, 2, 64], [(12, 20), (7, 10), (6, 10)]
    else:
        q, k, lengths = [3, 12, 8, 64], [3, 20, 2, 64], [(12, 20)] * 3
    call = flash_attn(name, q=q, k=k, v=k, cu_q=[4], max_q=12, max_k=20, left=5, right=2, softcap="30.", dropout=0.1)
    found = table([call])
    (row,) = found.rows
    assert row["shape"] == "3x8/2x12/20x64"
    assert row["variant"] == f"window 5,2{', varlen 25' * ('varlen' in name)}, softcap, dropout"
    assert row["flops"] == (10 if "backward" in name else 4) * 8 * 64 * sum(pairs(*each, 5, 2) for each in lengths)
    assert noted(found, "no offsets") == ("varlen" in name) and row["attnfuse_us"] > 0


def test_a_backward_is_priced_as_one(table):
    x = [2, 512, 4, 64]
    (row,) = table([flash_attn("backward", q=x, k=x, v=x, causal=True)]).rows
    assert row["bytes"] == 8 * 2 * 512 * 4 * 64 * 2
    assert (
        row["attnfuse_us"]
        == backward.price(Problem(8, 1, 512, 512, 64, 64, 2, -511, 0), profiles.target("h100"), ON_THE_GPU).cost.time
    )


def test_paged_keys_are_counted_by_length_and_not_by_the_pool(table):
    pool = [1000, 256, 2, 64]
    call = flash_attn("varlen_forward", q=[3, 8, 64], k=pool, v=pool, cu_q=[4], max_q=1, max_k=300, table=[3, 4])
    (row,) = table([call]).rows
    assert (row["variant"], row["flops"]) == ("varlen 3, paged", 4 * 3 * 8 * 300 * 64) and row["attnfuse_us"] > 0


def test_a_bias_costs_and_fp8_has_no_prediction(table):
    x, name = [4, 8, 1024, 64], "aten::_scaled_dot_product_cudnn_attention"
    calls = [operator(name, x, x, x, bias, False, 0, False, start=at) for at, bias in ((0, None), (20, [1024, 1024]))]
    plain, biased, fp8 = table([*calls, flash(dtype="c10::Float8_e4m3fn", start=40), *launch(1, 41, 0)]).rows
    assert biased["attnfuse_us"] > plain["attnfuse_us"]
    assert (fp8["bytes"], fp8["attnfuse_us"]) == (4 * 2 * 4 * 128 * 64, None)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (flash(causal="1 == 1"), "should be True or False, but is '1 == 1'"),
        (flash(causal=[3]), "but is a tensor"),
        (flash(k=(2, 3, 128, 64)), "do not fit"),
        (flash(q=(2, 4, 0, 64)), "empty"),
        (flash(q=(2, 4, 10**400, 64)), "not a tensor"),
        (flash(dtype="int"), "not a floating-point tensor"),
        (operator(FLASH, *[[2, 4, 8, 64]] * 3), "has 3 arguments"),
    ],
)
def test_unreadable_calls_keep_their_time(table, call, cause):
    found = table([call, *launch(1, 1, 7.0)])
    assert (found.rows[0]["kernel_us"], found.rows[0]["flops"]) == (7, None) and noted(found, cause)


@pytest.mark.parametrize(
    ("gpus", "target", "expected", "note"),
    [
        ([H100 | {"id": 1}, H100 | {"name": "NVIDIA H200"}], None, "h200", "Attention takes"),
        ([H100], "a100", "h100", "target is not used"),
        ([H100 | {"name": "NVIDIA H100 PCIe", "numSms": 114}], "a100", "a100", "no profile for NVIDIA H100 PCIe"),
        ([], None, "h100", "H100 80GB HBM3 is assumed"),
    ],
)
def test_the_device(table, gpus, target, expected, note):
    found = table([flash(), *launch(1, 1, 7.0)], target, deviceProperties=gpus)
    assert found.roofline.bandwidth_tbs == profiles.target(expected).bandwidth and noted(found, note)


def test_an_unknown_target(table):
    with pytest.raises(ValueError, match="h100"):
        table([flash()], "tpu")


def test_what_is_missed_is_named(table):
    replay = span("cuda_runtime", "cudaGraphLaunch", 0, 1, correlation=1)
    others = [span("cpu_op", name, 0, 1) for name in ("vllm::unified_attention", "aten::scaled_dot_product_attention")]
    found = table([*others, replay])
    assert not found.rows and noted(found, "model for vllm::unified_attention.") and noted(found, "CUDA graphs")


def test_a_recorded_trace_of_sdpa(tmp_path):
    x = torch.randn(1, 2, 10, 16, requires_grad=True)
    with torch.enable_grad():
        path = record(
            tmp_path / "t.json", lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        )
    found = traces.table(path)
    assert [(row["variant"], row["flops"]) for row in found.rows] == [("causal", n * 2 * 55 * 16) for n in (4, 10)]
    assert noted(found, "ProfilerActivity.CUDA")


def test_a_recorded_trace_of_ours(tmp_path):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k = (torch.randn(1, n, heads, 16, device=device, requires_grad=True) for n, heads in ((5, 2), (9, 1)))
    offsets = torch.tensor([0, 2, 5], dtype=torch.int32, device=device)

    packed = torch.randn(1, 6, 3, 1, 16, device=device, requires_grad=True)

    def run():
        functional.flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 3, 3)
        functional.flash_attn_func(q, k, k, window_size=(2, 1))
        with torch.enable_grad():
            functional.flash_attn_qkvpacked_func(packed, causal=True).sum().backward()

    found = traces.table(record(tmp_path / "t.json", run))
    assert {(row["operator"], row["shape"], row["variant"], row["calls"], row["flops"]) for row in found.rows} == {
        ("attnfuse::cheapest", "2x2x3x16", "varlen", 1, 4 * 4 * 9 * 16),
        ("attnfuse::cheapest", "1x2/1x5/9x16", "window 2,1", 1, 4 * 2 * pairs(5, 9, 2, 1) * 16),
        ("attnfuse::cheapest", "1x1x6x16", "causal", 1, 4 * 21 * 16),
        ("attnfuse::backward", "1x1x6x16", "causal", 1, 10 * 21 * 16),
    }
    assert noted(found, "lengths are data") and all(row["attnfuse_us"] > 0 for row in found.rows)
    assert all(bool(row["kernel_us"]) == (device == "cuda") for row in found.rows)


def test_each_call_of_ours_has_its_own_label_and_kernels(table):
    def call(start, *fields):
        label = operator("attnfuse::problem", [1, 1, 8, 64], False, *fields, start=start + 1, length=1)
        return [operator("attnfuse::flash", [1], start=start), label, *launch(start, start + 3, 90.0 - start)]

    full, causal, empty = (
        vars(Problem(1, n, 8, 8, 64, 64, 2, -7, high)).values() for n, high in ((1, 7), (1, 0), (0, 7))
    )
    found = table([*call(0, *full), *call(20, *causal), *call(40, *empty), *call(60, *full, 1)])
    assert [(row["variant"], row["total_us"]) for row in found.rows] == [
        ("full", 90),
        ("causal", 70),
        (None, 50),
        (None, 30),
    ]
    assert noted(found, "damaged") and noted(found, "another version")
