import re
from dataclasses import fields

import pytest
import torch
from markdown.extensions.toc import slugify

from attnfuse.rewriter.options import KERNELS, Options
from tests.manual import checks
from tests.manual.pages import PAGES, ROOT, tokens


def test_every_export_and_operator_is_on_a_page():
    assert checks.undocumented(PAGES) == []


def test_pages_name_only_what_is_exported():
    assert checks.unknown(PAGES | checks.docstrings()) == []


def test_signatures_are_the_codes():
    assert checks.wrong_signatures(PAGES | checks.docstrings()) == []


@pytest.mark.parametrize("module", ["", ".functional", ".paddle", ".testing", ".mlir"])
def test_a_new_export_is_noticed(monkeypatch, module):
    name = f"attnfuse{module}"
    home = checks.exports()[name]
    monkeypatch.setattr(home, "novel", lambda: None, raising=False)
    monkeypatch.setattr(home, "__all__", [*home.__all__, "novel"])
    assert {f"{name}.novel is on no page", f"{name}.novel has no docstring"} <= set(checks.undocumented(PAGES))


def test_a_new_operator_is_noticed():
    with torch.library._scoped_library("attnfuse", "FRAGMENT") as library:
        library.define("flas(Tensor q) -> Tensor")  # a part of another's name does not count
        assert "attnfuse::flas is on no page" in checks.undocumented(PAGES)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Call `attnfuse.fuse`.", "attnfuse.fuse"),
        ("Call attnfuse.functional.flash_attn.", "attnfuse.functional.flash_attn"),
        ("`attnfuse.functional.dispatch` exists, but is private.", "attnfuse.functional.dispatch"),
        ("::: attnfuse.api.run_once", "attnfuse.api.run_once"),
        ("```python\nfrom attnfuse.testing import (\n    assert_fused,\n    Site,\n)\n```", "attnfuse.testing.Site"),
        ("`torch.ops.attnfuse.flash2`", "attnfuse::flash2"),
        ("`attnfuse::flash2`", "attnfuse::flash2"),
    ],
)
def test_a_name_that_is_not_exported_is_noticed(text, name):
    assert checks.unknown({"page": text}) == [f"page names {name}, which is not exported"]


@pytest.mark.parametrize(
    ("written", "right"),
    [
        ("attnfuse.rewrite(graph_module, example_inputs, **options)", True),
        ("rewrite(graph_module, example_inputs, kernel='triton')", True),
        ("testing.assert_fused(fn, q, k, v)", True),
        ("flash_attn_func(q: Tensor, k, v, dropout_p: float = 0.0, ...)", True),
        ("register_perf_model(name, *, q, k, v, ...)", True),
        ("attnfuse::rows_first_bmm(Tensor a, Tensor b)", True),
        ("torch.rewrite(anything)", True),
        ("attnfuse.rewrite(module, example_inputs, **options)", False),  # a name
        ("rewrite(example_inputs, graph_module)", False),  # the order
        ("rewrite(graph_module, **options)", False),  # one too few
        ("merge_attention_states(outs, lses, dim=0)", False),  # one too many
        ("flash_attn_func(q, k, v, dropout_p=0.1, ...)", False),  # a default
        ("flash_attn_func(q: int, ...)", False),  # a type
        ("register_perf_model(name, q, k, v, ...)", False),  # keywords only
        ("attnfuse::rows_first_bmm(Tensor a)", False),
    ],
)
@pytest.mark.parametrize("form", ["## `{}`", "| a |\n| - |\n| `{}` |", "```text\n{}\n```"])
def test_a_wrong_signature_is_noticed(form, written, right):
    assert len(checks.wrong_signatures({"page": form.format(written)})) == (not right)


def test_the_options_are_those_of_the_code():
    page = PAGES["docs/options.md"].partition("## Include and exclude")[0]
    listed = re.findall(r"`(\"?\w+\"?)`", " ".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    options = {option.name for option in fields(Options)} - {"inductor"}
    assert set(listed) == options | {f'"{kernel}"' for kernel in KERNELS}


def links(text):
    return {link.attrs["href"] for link in tokens(text, "link_open")} | {x.attrs["src"] for x in tokens(text, "image")}


def test_getting_started_links_to_every_page():
    linked = {f"docs/{link.partition('#')[0]}" for link in links(PAGES["docs/index.md"])}
    assert linked == PAGES.keys() - {"README.md", "docs/index.md"}


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_somewhere(name):
    """MkDocs checks the links of the other pages."""
    found = links((ROOT / name).read_text(encoding="utf-8"))
    assert name != "README.md" or {"docs/index.md", "CHANGELOG.md"} <= found
    for path, _, anchor in (link.partition("#") for link in found):
        assert (ROOT / path).exists()
        if anchor:
            assert anchor in {slugify(title, "-") for title in re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)}
