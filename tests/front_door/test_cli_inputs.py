"""The command reads configs as people save them, and never replaces a file that it may read."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from attnfuse.cost_model import profiles
from attnfuse.tools import configs
from attnfuse.tools.cli import main
from attnfuse.tools.models import load
from tests.models import build
from tests.traces import flash, text

CONFIG = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
CONFIG |= {"num_hidden_layers": 1, "vocab_size": 64, "rms_norm_eps": 1.0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A model's folder, a link into it, a hub cache, a factory, a profile and a trace."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("ATTNFUSE_PROFILES", "profiles")
    files = dict.fromkeys(("model/config.json", "hub/models--a--b/blobs/1f", "settings.json"), json.dumps(CONFIG))
    files |= {"model/model.safetensors.index.json": '{"weight_map": {}}', "model/pooling/config.json": "{}"}
    files |= {"model/model-1-of-2.safetensors": "\0\0", "mine.py": "make = None", "trace.json": text([flash()])}
    files |= {"blob": '{"vocab": {}}', "plugin.json": "{}", "profiles/mine.json": "{}"}
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("model/tokenizer.json").symlink_to("../blob")
    Path("link.json").symlink_to("model/config.json")
    Path("link.mlir").symlink_to("model/model-1-of-2.safetensors")
    Path("cached.json").symlink_to("hub/models--a--b/blobs/1f")
    shutil.copy(profiles.MEASURED["h100"], "profile.json")


@pytest.mark.parametrize(
    "command",
    [
        "explain model -o model/config.json",
        "explain model -o link.json",
        "explain model -o model/tokenizer.json",
        "explain model -o model/pooling/config.json",
        "explain model/config.json -o model/model.safetensors.index.json",
        "explain a/b -o cached.json",
        "explain mine:make -o settings.json",
        "explain --target profile.json -o profile.json",
        "export model -o model/model-1-of-2.safetensors",
        "export model -o link.mlir",
        "export a/b -o hub/models--a--b/blobs/1f",
        "export mine:make -o mine.py",
        "trace trace.json --models plugin.json -o plugin.json",
        "trace trace.json -o profiles/mine.json",
    ],
)
def test_an_input_is_not_replaced(folder, capsys, command):
    output = Path(command.split()[-1])
    before = output.read_bytes()
    assert main(command.split()) == 2
    assert f"cannot write {output}: it is " in capsys.readouterr().err and output.read_bytes() == before


def test_earlier_reports_and_other_files_are_replaced(folder):
    outputs = ["model/report.json", "model/report.csv", "model/report.html", "settings.json"]
    for tokens in (8, 16):
        assert main(["explain", "model", f"--tokens={tokens}", *(f"--output={name}" for name in outputs)]) == 0
        assert all(f"q{tokens} k{tokens}" in Path(name).read_text() for name in outputs)


SAVED = {
    "byte-order mark": json.dumps(CONFIG).encode("utf-8-sig"),
    "UTF-16": json.dumps(CONFIG, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "numbers": json.dumps(CONFIG | {"hidden_size": 32.0, "rms_norm_eps": 1}).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_config_reads_like_a_clean_one(folder, form):
    clean = configs.read("model").to_json_string()
    Path("model/config.json").write_bytes(SAVED[form])
    assert configs.read("model").to_json_string() == clean


def test_weights_load_beside_such_a_config(tmp_path):
    (model := build("bert")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((tmp_path / "config.json").read_text().encode("utf-16"))
    loaded = load(str(tmp_path), 1, 4, torch.device("cpu"), None).model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (json.dumps(CONFIG | {"hidden_size": "32"}), ["hidden_size", "expected int, got str"]),
        (json.dumps(CONFIG | {"hidden_size": 30}), ["(30) is not a multiple"]),
        (json.dumps(CONFIG | {"num_attention_heads": 0}), ["num_attention_heads", "by zero"]),
        (json.dumps(CONFIG | {"hidden_act": "swoosh"}), ["hidden_act", "swoosh"]),
        (json.dumps({"hidden_size": 32}), ["in model.", "model_type"]),
        ('{\n"hidden_size": 32\n"a": 1}', ["not a valid JSON", "line 3 column 1"]),
        ("[1]", ["must hold a JSON object"]),
    ],
)
def test_an_error_about_a_config_reaches_its_cause(folder, capsys, content, words):
    Path("model/config.json").write_text(content)
    assert main(["explain", "model"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in words), line
