from pathlib import Path

import pytest
import torch

import attnfuse
from attnfuse.tools import traces
from attnfuse.tools.cli import main
from attnfuse.tools.traces import registry
from tests.rewriter.flash_attn import three
from tests.traces import FLASH, flash, operator, record, text

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "perf_model.py"
MANUAL = (ROOT / "docs" / "performance-models.md").read_text()
BASE = {"q": 0, "k": 1, "v": 2, "layout": "BHND"}


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "registered", {})


def test_the_example(tmp_path, capsys):
    """Profiles a stand-in with the schema that the manual shows, so it needs neither flash-attn nor a GPU."""
    with torch.device("meta"):
        q, k = torch.zeros(2, 6, 4, 64).half(), torch.zeros(2, 10, 2, 64).half()
        offsets, pages = torch.tensor([0, 2, 6]), torch.zeros(2, 1)

    def run():
        attend = three._flash_attn_forward
        attend(q, k, k, causal=True)
        attend(q, k, k, window_size_left=2, window_size_right=1, softcap=30.0)
        attend(q[0], k, k, cu_seqlens_q=offsets, max_seqlen_q=4, max_seqlen_k=7, page_table=pages)

    path = record(tmp_path / "trace.json", run)
    per_pair = 4 * 4 * 64  # two products, of a multiply and an add, for 4 heads of 64
    assert [(row["shape"], row["variant"], row["flops"]) for row in traces.table(path, None, [EXAMPLE]).rows] == [
        ("2x4/2x6/10x64", "causal", per_pair * 2 * (5 + 6 + 7 + 8 + 9 + 10)),
        ("2x4/2x6/10x64", "window 2,1, softcap", per_pair * 2 * (5 * 4 + 3)),
        ("2x4/2x4/7x64", "varlen 6, paged", per_pair * 6 * 7),
    ]
    assert main(["trace", str(path), "--models", str(EXAMPLE)]) == 0
    assert "window 2,1" in capsys.readouterr().out
    assert not traces.table(path).rows


def test_the_manual_shows_the_example():
    assert EXAMPLE.read_text().split('"""')[-1].strip() in MANUAL


def test_layouts_constants_and_overriding(tmp_path):
    attnfuse.register_perf_model("my::op", q=1, k=0, v=0, layout="BHND", kv_layout="NBHD", causal=True)
    attnfuse.register_perf_model(FLASH, **BASE, backward=True)
    path = tmp_path / "trace.json"
    path.write_text(text([operator("my::op", [9, 3, 2, 32], [3, 4, 5, 32]), flash(start=20)]))
    mine, overridden = traces.table(path).rows
    assert (mine["shape"], mine["flops"]) == ("3x4/2x5/9x32", 4 * 12 * 35 * 32)
    assert overridden["flops"] == 10 * 8 * 128 * 128 * 64


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": torch.ops.aten.mm}, TypeError, "name must be"),
        ({"q": "query"}, TypeError, "q must be the position"),
        ({"v": None}, TypeError, "v must be the position"),
        ({"dropout": True}, TypeError, "dropout must be the position"),
        ({"window_left": -1}, ValueError, "from 0 up"),
        ({"causal": 1}, ValueError, "k and causal cannot both be argument 1"),
        ({"layout": "BSHD"}, ValueError, "layout must be the letters"),
        ({"kv_layout": "NHD"}, ValueError, "kv_layout must be the letters"),
        ({"backward": 3}, TypeError, "backward must be"),
        ({"diagonal": "upper"}, ValueError, "diagonal must be"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        attnfuse.register_perf_model(**{"name": "my::op"} | BASE | change)
    assert not registry.registered


@pytest.mark.parametrize(
    ("source", "cause"), [("def (", "SyntaxError"), ("raise KeyError('a\\nb')", "KeyError"), (None, "No such file")]
)
def test_a_bad_file_of_models_gets_one_line(tmp_path, source, cause):
    path = tmp_path / "models.py"
    if source:
        path.write_text(source)
    with pytest.raises(ValueError, match=rf"\A.*models\.py: .*{cause}.*\Z"):
        traces.table(tmp_path / "trace.json", None, [path])
