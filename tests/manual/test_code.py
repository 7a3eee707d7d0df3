"""The code of the README, the docs and examples/ runs."""

import ast
import os
import re
import shlex

import pytest

from attnfuse.tools import cli
from tests.manual.pages import PAGES, ROOT, blocks, language, script, tokens
from tests.manual.runner import run

# Inductor takes about ten seconds for each graph, so by default only the README's go through it.
INDUCTOR = os.environ.get("MANUAL_INDUCTOR") == "1"
EXTRAS = {"docs/tools.md": "torch_mlir"}
# tests/rewriter/test_distributed.py runs the one that needs torchrun.
EXAMPLES = sorted({path.name for path in ROOT.glob("examples/*.py")} - {"train_distributed.py"})


def run_page(text, folder, inductor=False):
    (folder / "page.py").write_text(script(text), encoding="utf-8")
    return run(folder / "page.py", folder, inductor)


def commands(text):
    """The words of each command in a page's sh blocks."""
    for block in blocks(text, "sh"):
        for line in block.content.replace("\\\n", " ").splitlines():
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            for command in re.split(r"\0(?:&&|[|;>]+)\0", "\0".join(words)):
                yield command.split("\0")


def parse_commands(text):
    """Parses the `attnfuse` commands, and counts them."""
    ours = []
    for words in commands(text):
        while words and (words[0] in ("./run", "python", "-m") or re.match(r"\w+=", words[0])):
            words = words[1:]
        if words[:1] == ["attnfuse"]:
            ours.append(cli._parser().parse_args(words[1:]))
    return len(ours)


def escaped(text):
    """The lines of code that would be neither run nor parsed, as it is indented, or fenced as `py` or `bash`."""

    def is_code(block):
        if language(block):
            return language(block) not in ("python", "sh", "text", "json", "mermaid", "mlir")
        try:
            return bool(ast.parse(block.content).body)
        except SyntaxError:
            return bool(re.search(r"^(\./run )?attnfuse [a-z]", block.content, re.MULTILINE))

    return [block.map[0] + 1 for block in tokens(text, "fence", "code_block") if is_code(block)]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if script(text)])
def test_python_blocks(page, tmp_path):
    if page in EXTRAS:
        pytest.importorskip(EXTRAS[page])
    status, output = run_page(PAGES[page], tmp_path, INDUCTOR or page == "README.md")
    assert status == 0, output[-6000:]


@pytest.mark.parametrize("example", EXAMPLES)
def test_examples(example, tmp_path):
    status, output = run(ROOT / "examples" / example, tmp_path, INDUCTOR)
    assert status == 0, output[-6000:]
    assert f"examples/{example}" in PAGES["docs/index.md"]


def test_a_broken_block_fails_at_its_line(tmp_path):
    status, output = run_page("```python\nzero = 0\n```\n\n- A list\n\n  ```python\n  1 / zero\n  ```", tmp_path)
    assert status == 1 and "line 8" in output and "ZeroDivisionError" in output


@pytest.mark.parametrize("page", PAGES)
def test_no_code_escapes(page):
    assert escaped(PAGES[page]) == []


def test_code_that_escapes_is_noticed():
    assert escaped("    f(x)\n\n```py\nx = 1\n```\n\n    attnfuse trace x\n\nIt prints:\n\n    1 looked at") == [
        1,
        3,
        7,
    ]


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_paths_exist(page):
    parse_commands(PAGES[page])
    for path, test in re.findall(r"(?<![\w/.])((?:examples|tests)/[\w/]+\.py)(?:::(\w+))?", PAGES[page]):
        assert not test or f"def {test}(" in (ROOT / path).read_text()
        assert (ROOT / path).exists()


def test_a_wrong_command_fails():
    assert parse_commands("```sh\nA=1 ./run attnfuse compare \\\n gpt2 > log  # -x\ncd a && attnfuse trace b\n```") == 2
    with pytest.raises(SystemExit):
        parse_commands("```sh\npython -m attnfuse compare --length 8\n```")
