"""Reads the README and the pages under docs/."""

from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def tokens(text: str, *kinds: str) -> Iterator[Token]:
    for token in MarkdownIt().enable("table").parse(text):
        yield from (one for one in [token, *(token.children or [])] if one.type in kinds)


def language(block: Token) -> str:
    return next(iter(block.info.split()), "")


def blocks(text: str, wanted: str) -> list[Token]:
    return [block for block in tokens(text, "fence") if language(block) == wanted]


def script(text: str) -> str:
    """The Python blocks of a page, on the lines that they have there, so that a traceback can be looked up."""
    source = ""
    for block in blocks(text, "python"):
        source += "\n" * (block.map[0] + 1 - source.count("\n")) + block.content
    return source
