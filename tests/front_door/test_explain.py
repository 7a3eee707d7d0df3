import json
import sys
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import attnfuse
from attnfuse.cost_model.contest import OURS
from attnfuse.rewriter.report import Report, Site
from attnfuse.tools.cli import main
from attnfuse.tools.dry_run import Request, sites, table
from attnfuse.tools.dry_run.fakes import Fakes
from attnfuse.tools.dry_run.layers import twins
from attnfuse.tools.dry_run.workloads import build
from attnfuse.tools.models import with_inputs

SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 64}
SMALL |= {"intermediate_size": 32, "num_hidden_layers": 4}


def config(folder, model_type, **values):
    (path := folder / "config.json").write_text(json.dumps({"model_type": model_type, **values}))
    return str(path)


class Layer(nn.Module):
    def __init__(self, window=None, routes=False):
        super().__init__()
        self.window, self.routes = window, routes

    def forward(self, x):
        at = torch.arange(x.shape[-2])
        mask = (at[:, None] - at).abs() < self.window if self.window else None
        x = F.scaled_dot_product_attention(x, x, x, mask)
        if self.routes:
            for expert in x.sum((1, 2, 3)).nonzero():
                x = x * expert.item()
        return x


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def windows():
    return Stack(Layer(window) for window in (None, 8, 8, None, 16, 8)), torch.randn(2, 4, 256, 64)


def experts():
    return Stack(Layer(routes=True) for _ in range(4)), torch.randn(2, 4, 256, 64)


def needs_data():
    return Stack([Layer(int(torch.arange(5).numpy().sum()))]), torch.randn(2, 4, 256, 64)


class Stripes(nn.Module):
    def forward(self, x):
        at = torch.arange(x.shape[-2])
        return F.scaled_dot_product_attention(x, x, x, (at[:, None] - at).abs() % 1024 < 16)


def many_launches():
    return Stripes(), torch.randn(1, 8, 900, 64)


def long():
    return Layer(), torch.randn(2, 16, 4096, 64)


def broken():
    return nn.Linear(3, 2), torch.ones(5, 4)


def no_attention():
    return nn.Linear(3, 2), torch.ones(5, 3)


@pytest.fixture
def here(monkeypatch):
    """The name by which the factories above are found."""
    monkeypatch.setitem(sys.modules, "factories", types.SimpleNamespace(**globals()))
    return "factories"


def test_a_70b_model_traces_two_of_its_layers(tmp_path, capsys):
    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672}
    path, out = config(tmp_path, "llama", **sizes, num_hidden_layers=80), tmp_path / "out.json"
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["calls_captured"]
    assert main(["explain", path, "--batch", "3", "--tokens", "2048", "-o", str(out)]) == 0
    assert 0 < graphs["calls_captured"] - before < 400  # a layer makes about 60 calls
    assert "80 looked at, 80 matched" in capsys.readouterr().out
    (row,) = json.loads(out.read_text())["rows"]
    assert (row["module"], row["sites"], row["heads"], row["kv_heads"]) == ("layers.*.self_attn", 80, 192, 24)
    assert row["flops"] == 192 * (2048 * 2049 // 2) * 4 * 128
    assert row["bytes"] == 2 * (192 + 24) * 2048 * 128 * 2
    assert row["predicted_us"] == row[f"{row['kernel']}_us"] < row["unchanged_us"]
    assert row["tflops"] == pytest.approx(row["flops"] / row["predicted_us"] / 1e6)


@pytest.mark.parametrize(
    ("model_type", "values", "asked"),
    [
        ("mistral", {"sliding_window": 24, "num_hidden_layers": 3}, Request(cache=40, tokens=1)),
        ("gpt_oss", {"sliding_window": 8, "num_local_experts": 4}, Request(tokens=32, train=True, dtype=torch.half)),
    ],
)
def test_the_sites_are_those_of_the_model_with_its_weights(tmp_path, model_type, values, asked):
    path, fakes = config(tmp_path, model_type, **SMALL | values), Fakes()
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(path), dtype=asked.dtype or torch.bfloat16
    )
    inputs = with_inputs(model.train(asked.train), 2, asked.tokens + (asked.cache or 0)).kwargs
    if asked.cache:
        cache = transformers.StaticCache(config=model.config, max_cache_len=asked.cache + 1)
        model(input_ids=inputs["input_ids"][:, :-1], past_key_values=cache, use_cache=True)
        inputs |= {"input_ids": inputs["input_ids"][:, -1:], "past_key_values": cache, "use_cache": True}
    with torch.set_grad_enabled(asked.train):
        want = attnfuse.explain(model, target="h100")(**inputs).sites
        workload = build(replace(asked, model=path), fakes)
        with fakes:
            got, _ = sites.find(workload, {"target": "h100"})
    assert sum(bool(site.candidates) for site in want) == model.config.num_hidden_layers
    got, want = ({site.module: replace(site, _stopped_at=()) for site in found} for found in (got, want))
    assert got == want


def test_layers_that_differ_in_a_number_are_no_twins(here):
    workload = build(Request(f"{here}:windows"), fakes := Fakes())
    with fakes:
        found = twins(workload)
    assert {path: twin.original for path, twin in found.items()} == {"layers.2": "layers.1", "layers.5": "layers.1"}
    rows = table(Request(f"{here}:windows")).rows
    assert [(row["module"], row["sites"]) for row in rows] == [
        ("layers.{0,3}", 2),
        ("layers.{1-2,5}", 3),
        ("layers.4", 1),
    ]


def test_every_layer_is_counted_after_a_graph_break(here):
    found = table(Request(f"{here}:experts"))
    assert [(row["module"], row["sites"]) for row in found.rows] == [("layers.*", 4)]
    assert "Graph breaks" in found.notes[-2] and "taken to be zero" in found.notes[-1]


def test_the_flags_reach_the_prices(here):
    def row(model="needs_data", **flags):
        return table(Request(f"{here}:{model}", dtype=torch.bfloat16, **flags)).rows[0]

    plain = row(kernel="flash")
    assert plain["kernel"] == "flash" and "window 19" in plain["shape"]
    assert row("many_launches")["kernel"] not in OURS and row("many_launches", cuda_graphs=True)["kernel"] in OURS
    a100, h100 = (table(Request(f"{here}:long", dtype=torch.bfloat16, target=gpu)).rows[0] for gpu in ("a100", "h100"))
    assert a100["flash_us"] > 1.5 * h100["flash_us"]


def test_a_model_without_attention(here, capsys):
    assert main(["explain", f"{here}:no_attention"]) == 0
    assert "No softmax or SDPA call was found." in capsys.readouterr().out


def test_alternating_layers_fold_in_a_printed_report():
    found = [Site(f"h.{at}.attn", "m.py:1", True, "flash", "why", {"flash": 5.0 + at % 2}) for at in range(12)]
    lines = str(Report(found)).splitlines()
    assert [line.split()[:2] for line in lines[1:-1]] == [["h.{0,2,...,10}.attn", "6"], ["h.{1,3,...,11}.attn", "6"]]


@pytest.mark.parametrize(
    ("text", "argv", "words"),
    [
        ("{", ["config.json"], "not a valid JSON"),
        ('{"model_type": "lama"}', ["config.json"], "lama"),
        ('{"model_type": "gpt2", "n_layer": 1}', ["config.json", "--tokens", "2000"], "at most 1024 tokens"),
        ('{"model_type": "bert", "num_hidden_layers": 1}', [".", "--cache", "9"], "decoder-only"),
        ("{}", ["config.json", "-o", "config.json"], "it is the input"),
        ("", ["other.json"], "no such file"),
        ("", ["--target", "h10"], "did you mean 'h100'"),
        ("", ["--cache", "9"], "--cache does not apply"),
        ("", ["factories:windows", "--batch", "9"], "--batch does not apply"),
        ("", ["factories:broken"], "same reduction dim"),
        ("", ["factories:broken", "-o", "out.txt"], ".json, .csv or .html"),
        ("", ["factories:broken", "-o", "no/out.csv"], "cannot write no/out.csv"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capfd, here, text, argv, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(text)
    assert main(["explain", *argv]) == 2
    out, err = capfd.readouterr()
    (line,) = err.splitlines()
    assert words in line and not out
