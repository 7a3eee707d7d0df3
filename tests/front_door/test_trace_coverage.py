"""All attention in a trace has a row or a note, and nothing else has either."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from attnfuse.tools import traces
from attnfuse.tools.traces.known import KNOWN
from tests.traces import flash, launch, operator, record, span, text

aten = torch.ops.aten


@pytest.fixture
def table(tmp_path):
    def read(events):
        (path := tmp_path / "trace.json").write_text(text(events))
        return traces.table(path)

    return read


def call(op, dtype="c10::Half", **values):
    return operator(op._schema.name, *(values.get(argument.name) for argument in op._schema.arguments), dtype=dtype)


def left_out(found):
    return " ".join(note for note in found.notes if re.search("No performance model|no counted call|left out", note))


def test_every_attention_operator_of_pytorch_is_known_or_named(table):
    names = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names() if re.match("aten::.*attent", name)}
    names -= {*KNOWN, "aten::scaled_dot_product_attention"}
    found = table([span("cpu_op", name, 10 * at, 5) for at, name in enumerate(names)])
    assert "aten::_native_multi_head_attention" in names and all(name in left_out(found) for name in names)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("family", ["cudnn", "efficient", "flash"])
def test_varlen_operators(table, family, direction):
    x, offsets = [1] * (family == "efficient") + [9, 2, 16], [3]
    values = dict.fromkeys(("query", "key", "value"), x) | dict.fromkeys(("cum_seq_q", "cu_seqlens_q"), offsets)
    values |= dict.fromkeys(("max_q", "max_k", "max_seqlen_q", "max_seqlen_k"), 5)
    op = getattr(aten, f"_{family}_attention_{direction}").default
    (row,) = table([call(op, **values, is_causal=True, custom_mask_type=1)]).rows
    assert (row["shape"], row["variant"]) == ("2x2x5x16", "causal, varlen 9")
    assert row["flops"] == (4 if direction == "forward" else 10) * 2 * 16 * (15 + 10)


@pytest.mark.parametrize(("kind", "window", "pairs"), [(0, None, 15), (1, None, 6), (2, None, 12), (2, 2, 6)])
def test_the_efficient_operators_masks(table, kind, window, pairs):
    q, k = [1, 3, 1, 8], [1, 5, 1, 8]
    for op, factor in (aten._efficient_attention_forward, 4), (aten._efficient_attention_backward, 10):
        (row,) = table([call(op.default, query=q, key=k, value=k, custom_mask_type=kind, window_size=window)]).rows
        assert row["flops"] == factor * 8 * pairs


@pytest.mark.parametrize(
    "name", ["_flash_attention_forward", "_flash_attention_forward_no_dropout_inplace", "_cudnn_attention_forward"]
)
def test_paged_operators(table, name):
    if not hasattr(aten, name) or "block_table" not in str(getattr(aten, name).default._schema):
        pytest.skip("this PyTorch has no such operator")
    pages, lengths = [8, 256, 2, 16], {"cum_seq_q": [3], "max_q": 5, "max_k": 300, "block_table": [2, 4]}
    (row,) = table([call(getattr(aten, name).default, query=[9, 2, 16], key=pages, value=pages, **lengths)]).rows
    assert (row["variant"], row["flops"]) == ("varlen 9, paged", 4 * 2 * 16 * 9 * 300)


@pytest.mark.parametrize("name", ["_scaled_dot_product_flash_attention", "_flash_attention_forward"])
def test_quantized_overloads(table, name):
    values = {name: [1, 4, 4, 16] for name in ("query", "key", "value")}
    values |= {f"{name}_descale": [1, 4] for name in "qkv"}
    (row,) = table([call(getattr(aten, name).quantized, "c10::Float8_e4m3fn", **values, is_causal=True)]).rows
    assert (row["variant"], row["flops"]) == ("causal", 4 * 4 * 16 * 10)


def kernel(name, correlation, start, time):
    ran, launched = launch(correlation, start, time)
    return ran | {"name": name}, launched


def test_what_is_left_out_is_named_with_its_time(table):
    flex = "triton_tem_fused_flex_attention_backward"
    found = table(
        [
            *(flash(), *kernel("void pytorch_flash::flash_fwd_kernel<Traits>(Params)", 1, 1, 10.0)),
            *(span("cpu_op", "flash_attn_3::fwd", 20, 5), *kernel("flash::FlashAttnFwdSm90", 2, 21, 20.0)),
            *(span("cpu_op", f"{flex}_3", 30, 5), *kernel(f"{flex}_3", 3, 31, 5.0)),
            *kernel("void cutlass::device_kernel<my::PagedAttention<64> >(int)", 4, 40, 15.0),
            *kernel("gemm", 5, 50, 50.0),
        ]
    )
    assert "10.0 µs, 10.0%" in found.notes[0]
    assert f"model for flash_attn_3::fwd, {flex}." in left_out(found)
    assert "launched: my::PagedAttention." in left_out(found) and "40.0 µs, 40.0%" in left_out(found)


def test_wrappers_parts_and_neighbours_get_no_note(table):
    wrappers = "torch_attn::_varlen_attn", "FlashAttnFunc", "aten::_native_multi_head_attention"
    others = "triton_poi_fused__scaled_dot_product_flash_attention_clone_3", "attnfuse::append", "attnfuse_summary"
    others += "triton_tem_fused__scaled_dot_product_cudnn_attention_mm_1", "aten::flatten", "reshape_and_cache_flash"
    events = [flash(start=1), span("cpu_op", "flash_attn_3::fwd", 2, 3), *kernel("fmha_kernel", 99, 3, 1.0)]
    events += [span("cpu_op", name, 0, 12) for name in wrappers]
    for at, name in enumerate(others, 2):
        events += [span("cpu_op", name, 10 * at, 5), *kernel(name, at, 10 * at + 1, 1.0)]
    found = table(events)
    assert len(found.rows) == 1 and not left_out(found)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_recorded_flex_fast_path_and_math(tmp_path):
    x, layer = torch.randn(1, 2, 8, 16), torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    y = x[0]
    flex_attention(x, x, x)

    def run():
        flex_attention(x, x, x), layer(y, y, y), F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    found = traces.table(record(tmp_path / "t.json", run))
    assert "model for FlexAttentionAutogradOp, aten::_native_multi_head_attention." in left_out(found)
    assert [(row["variant"], row["flops"]) for row in found.rows] == [("dropout", 4 * 2 * 8 * 8 * 16)]
    assert any("only its forward" in note for note in found.notes)
