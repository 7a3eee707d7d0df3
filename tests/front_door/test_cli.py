import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnfuse.tools.cli import main
from attnfuse.tools.models import load
from tests.models import build
from tests.support import GPU
from tests.traces import flash, launch, operator, text

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


@pytest.mark.repeat  # the wheel's test runs this command
def test_the_built_in_model(capsys):
    assert main(["compare", "--tokens", "64", "--dtype", "fp32"]) == 0
    out, err = capsys.readouterr()
    assert ("CPU route" in out) != GPU
    assert "2 looked at, 2 matched" in out
    assert "compiling with attnfuse" in err
    time, _, peak, difference, relative = re.search(r"^attnfuse +(\S+) +(\S+)x" + r" +(\S+)" * 3, out, re.M).groups()
    assert float(time) > 0 and float(peak) > 0 and float(difference) < 1e-4 and float(relative) < 1e-5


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


@pytest.mark.parametrize("as_script", [True, False])
def test_a_trace_is_read_without_torch(tmp_path, capsys, as_script):
    (script := tmp_path / "attnfuse").write_text("import sys\nfrom attnfuse.tools.cli import main\nsys.exit(main())\n")
    models = tmp_path / "models.py"
    models.write_text("import attnfuse\nattnfuse.register_perf_model('my::op', q=0, k=1, v=1, layout='BHND')\n")
    events = [flash(causal=True), *launch(1, 1, 7.0), operator("my::op", *[[1, 2, 8, 64]] * 2, start=20)]
    (path := tmp_path / "trace.json").write_text(text(events))
    argv = ["trace", str(path), "--models", str(models), "-o", str(tmp_path / "report.html")]

    done = python("-X", "importtime", *([script] if as_script else ["-m", "attnfuse"]), *argv)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "attnfuse.tools.traces.stream" in imported and "torch" not in imported
    assert main(argv) == 0 and done.stdout == capsys.readouterr().out and "1x2x8x64" in done.stdout


def test_any_other_program_gets_the_operators_by_importing():
    program = "import sys; del sys.argv[1:]; import attnfuse, torch; print(*torch._C._dispatch_get_all_op_names())"
    found = python("-c", program, "-m", "attnfuse").stdout.split()
    expected = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("attnfuse::")}
    assert {"attnfuse::flash", "attnfuse::backward", "attnfuse::attention"} <= expected <= set(found)


def test_running_out_of_memory_gets_one_line(capsys, monkeypatch):
    def load(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("attnfuse.tools.models.load", load)
    assert main(["compare"]) == 1
    assert capsys.readouterr().err == "attnfuse: out of memory; try a smaller --batch or --tokens\n"
