"""`attnfuse.enable`, and `attnfuse run`. Inductor is a spy that runs the graph, unless a test needs the real one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import compile_fx

import attnfuse
from attnfuse.rewriter import everywhere, inductor
from attnfuse.rewriter.report import Report
from attnfuse.tools.cli import main
from attnfuse.tools.run import inside
from tests.front_door.hf_support import pair
from tests.support import DEVICE, causal, qkv

ROOT = Path(__file__).parents[2]


@pytest.fixture
def handed(monkeypatch):
    """Whether each graph that reaches Inductor holds a softmax, and its settings."""
    found = []

    def spy(module, inputs, config_patches=None, **_):
        found.append((any("softmax" in str(node.target) for node in module.graph.nodes), config_patches))
        return module.forward

    monkeypatch.setattr(compile_fx, "compile_fx", spy)
    monkeypatch.setattr(inductor, "compile_fx", spy)
    yield found
    attnfuse.disable()


def test_it_reaches_what_was_compiled_before_and_is_undone(handed):
    compiled, args = torch.compile(causal, options={"deterministic": True}), qkv()
    plain = compiled(*args)
    report = attnfuse.enable(kernel="reference")
    torch.testing.assert_close(compiled(*args), plain)
    attnfuse.disable()
    compiled(*args)
    assert [has_softmax for has_softmax, _ in handed] == [True, False, True]
    assert all(settings["deterministic"] for _, settings in handed)
    assert report.sites == attnfuse.explain(causal, kernel="reference")(*args).sites


def test_other_backends_and_libraries_keep_their_place(handed, monkeypatch):
    wrapper, calls = torch._TorchCompileInductorWrapper, []
    plain = wrapper.__call__
    monkeypatch.setattr(wrapper, "__call__", plain)  # so that both are put back
    monkeypatch.setattr(everywhere, "_plain", None)
    report = attnfuse.enable(kernel="reference")
    torch.compile(causal, backend="eager")(*qkv())
    assert not report.sites
    ours = wrapper.__call__
    wrapper.__call__ = lambda *args, **kwargs: calls.append(args) or ours(*args, **kwargs)
    attnfuse.disable()
    torch.compile(causal)(*qkv())
    report = attnfuse.enable(kernel="reference")
    torch.compile(causal)(*qkv())
    attnfuse.disable()
    torch.compile(causal)(*qkv())
    assert [has_softmax for has_softmax, _ in handed] == [True, False, True] and len(calls) == 3


@pytest.mark.parametrize(("options", "word"), [({"then": "eager"}, "then"), ({"target": "h100"}, "explain only")])
def test_options_that_it_does_not_take(options, word):
    with pytest.raises(ValueError, match=word):
        attnfuse.enable(**options)


def test_what_is_compiled_ahead_of_time_is_left_to_inductor(handed):
    report = attnfuse.enable(kernel="reference")
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        torch.compile(causal)(*qkv())
    assert handed[0][0] and not report.sites


def test_globs_and_the_transformers_interface(handed):
    (ours, eager), ids = pair("llama"), torch.randint(20, (1, 9), device=DEVICE)
    report = attnfuse.enable(kernel="reference", exclude="*.layers.0.*")
    torch.testing.assert_close(torch.compile(ours)(ids).logits, eager(ids).logits, rtol=1e-4, atol=1e-4)
    assert [site.kernel for site in report.sites] == [None, "reference"]


PROGRAM = """
import os, sys
assert "torch" not in sys.modules and os.environ["HIDDEN"] == "ran"

def work():
    {imports}
    from torch._inductor import compile_fx
    compile_fx.compile_fx = lambda module, *_, **__: module.forward
    x = torch.randn(2, 4, 8)
    attend = lambda x: (x @ x.mT).softmax(-1) @ x
    torch.testing.assert_close(torch.compile(attend)(x), attend(x))

if __name__ == "__main__":
    if sys.argv[1] == "child":
        import subprocess
        subprocess.run([sys.executable, __file__, "itself"])
    else:
        work()
    print(sys.argv[1:], list(sys._xoptions))
    sys.exit(3)
"""


@pytest.mark.parametrize(
    ("imports", "arguments"),
    [("import torch", ["program.py", "child", "-m", "--kernel"]), ("import attnfuse, torch", ["-m", "program", "-h"])],
)
def test_run(tmp_path, imports, arguments):
    (tmp_path / "program.py").write_text(PROGRAM.format(imports=imports))
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['HIDDEN'] = 'ran'")
    command = [sys.executable, "-Xgiven", "-m", "attnfuse", "run", "--kernel", "reference", *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 3 and f"{arguments[1 + (arguments[0] == '-m') :]} ['given']" in done.stdout, done.stderr
    assert done.stderr.count("1 looked at, 1 matched, 1 rewritten") == 1, done.stderr


@pytest.mark.parametrize(("module", "speaks"), [("accelerate.commands", True), ("accelerate.commands.launch", False)])
def test_run_says_that_nothing_was_compiled_unless_it_only_launched(module, speaks, monkeypatch, capsys):
    """Trainer imports the first module, and `accelerate launch` the second."""
    for name in inside._LAUNCHERS:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, module, sys)
    inside._show(Report(), os.getpid())
    assert ("no graph with attention" in capsys.readouterr().err) == speaks


@pytest.mark.parametrize(("arguments", "word"), [([], "needs a script"), (["-m"], "needs"), (["trl"], "no such file")])
def test_run_with_nothing_to_run(arguments, word, capsys):
    assert main(["run", *arguments]) == 2 and word in capsys.readouterr().err
