"""What export does before it needs torch-mlir."""

import sys

import pytest
import torch

from attnfuse.mlir import export
from attnfuse.tools.cli import main
from tests.support import causal, qkv


def test_without_the_extra_the_error_says_what_to_install(monkeypatch, capsys):
    for name in ["torch_mlir", *(name for name in sys.modules if name.startswith("torch_mlir."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=r"install attnfuse\[mlir\]"):
        export(causal, *qkv())
    assert main(["export"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "install attnfuse[mlir]" in line


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="output_type must be 'linalg-on-tensors' or 'torch', not 'tosa'"):
        export(causal, *qkv(), output_type="tosa")
    with pytest.raises(TypeError, match="must be a module or a function, not str"):
        export("gpt2", torch.ones(2))
