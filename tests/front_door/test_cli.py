import json
import re

import pytest
import torch

from attnfuse.cli import main
from attnfuse.models import load
from tests.models import build
from tests.support import GPU


def test_the_built_in_model(capsys):
    assert main(["compare", "--tokens", "64", "--dtype", "fp32"]) == 0
    out, err = capsys.readouterr()
    assert ("CPU route" in out) != GPU
    assert "2 looked at, 2 matched" in out
    assert "compiling with attnfuse" in err
    time, _, peak, difference = re.search(r"^attnfuse +(\S+) +(\S+)x +(\S+) +(\S+)$", out, re.MULTILINE).groups()
    assert float(time) > 0 and float(peak) > 0 and float(difference) < 1e-4


@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
def test_a_folder_gets_inputs_that_its_model_takes(tmp_path, name):
    build(name).save_pretrained(tmp_path)
    workload = load(str(tmp_path), 3, 9, torch.device("cpu"), None)
    assert workload.model(**workload.kwargs).last_hidden_state.shape[0] == 3


def test_a_factory_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text("import torch\nmake = lambda: (torch.nn.Linear(3, 2), torch.ones(5, 3))\n")
    monkeypatch.chdir(tmp_path)
    workload = load("my_model:make", 1, None, torch.device("cpu"), None)
    assert workload.model(*workload.args).shape == (5, 2)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("./no/such/folder", "cannot load the model './no/such/folder'"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        ("json:make", "has no attribute 'make'"),
        ("os:getcwd", "must be a function that returns"),
    ],
)
def test_an_unknown_model_gets_one_line(capsys, model, words):
    assert main(["compare", model]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("argv", [["compare", "--tokens", "0"], ["compare", "--fast"], ["compair"], []])
def test_a_bad_argument_gets_one_line(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_trace_is_printed_and_written(tmp_path, capsys):
    args = {"Input Dims": [[1, 2, 8, 16]] * 3 + [[]] * 4, "Input type": ["c10::Half"] * 3 + ["Scalar"] * 4}
    args["Concrete Inputs"] = ["", "", "", "0.", "False", "False", ""]
    name = "aten::_scaled_dot_product_flash_attention"
    event = {"ph": "X", "cat": "cpu_op", "name": name, "pid": 1, "tid": 1, "ts": 0, "dur": 9, "args": args}
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [event]}))
    assert main(["trace", str(path), "-o", str(tmp_path / "a.json"), "-o", str(tmp_path / "a.csv")]) == 0
    assert name in capsys.readouterr().out and name in (tmp_path / "a.csv").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["rows"][0]["flops"] == 4 * 2 * 8 * 8 * 16


def test_a_missing_trace_gets_one_printable_line(tmp_path, capsys):
    assert main(["trace", str(tmp_path / "a\x1b[2J.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and "[2J.json" in line
