"""Three ways in which the manual can part from the code. Each check takes {page: text} and gives its complaints."""

import ast
import inspect
import re
from collections.abc import Iterator
from types import ModuleType

import torch

import attnfuse
from attnfuse.runtime.names import LABEL
from tests.manual.pages import language, script, tokens

INTERNAL = "docs/contributing.md"  # is for contributors, and its code may import from the rooms


def exports(module: ModuleType = attnfuse) -> dict[str, object]:
    """By full name."""
    found: dict[str, object] = {module.__name__: module}
    for name in module.__all__:
        value = getattr(module, name)
        found |= exports(value) if isinstance(value, ModuleType) else {f"{module.__name__}.{name}": value}
    return found


def operators() -> set[str]:
    return {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("attnfuse::")}


def docstrings() -> dict[str, str]:
    """They are pages too, once the reference is built."""
    return {f"the docstring of {name}": inspect.getdoc(value) or "" for name, value in exports().items()}


def _named_operators(text: str) -> set[str]:
    return {f"attnfuse::{name}" for name in re.findall(r"\b(?:attnfuse::|ops\.attnfuse\.)(\w+)", text)}


def undocumented(pages: dict[str, str]) -> list[str]:
    """A mention will do for an operator. An exported name needs an entry in the reference, and a docstring for it."""
    text = "\n".join(pages.values())
    entries = {*re.findall(r"^::: +(\S+)", text, re.MULTILINE), *_named_operators(text)}
    missing = [f"{name} is on no page" for name in sorted({*exports(), *operators()} - entries)]
    return missing + [f"{name} has no docstring" for name, value in exports().items() if not value.__doc__]


def unknown(pages: dict[str, str]) -> list[str]:
    known, complaints = {*exports(), *operators(), LABEL}, []
    for page, text in pages.items():
        imports = [node for node in ast.walk(ast.parse(script(text))) if isinstance(node, ast.ImportFrom)]
        ours = [node for node in imports if node.module.split(".")[0] == "attnfuse"]
        names = {*re.findall(r"(?<![\w./])attnfuse(?:\.\w+)+", text), *_named_operators(text)}
        imported = {f"{node.module}.{alias.name}" for node in ours for alias in node.names}
        names = names - {node.module for node in ours} if page == INTERNAL else names | imported
        complaints += [f"{page} names {name}, which is not exported" for name in sorted(names - known)]
    return complaints


def wrong_signatures(pages: dict[str, str]) -> list[str]:
    """In code that is not run, `function(...)` is taken for a signature. It may stop early, with `...`."""
    functions = {name: value for name, value in exports().items() if not isinstance(value, ModuleType)}
    complaints = []
    for page, text in pages.items():
        for name, written in _parentheses(text):
            meant = [value for full, value in functions.items() if f".{full}".endswith(f".{name}")]
            if meant and not any(_agrees(written, function) for function in meant):
                complaints.append(f"{page} has {name}({written}), but the code has {inspect.signature(meant[0])}")
            for operator in _named_operators(name) & operators():
                schema = str(getattr(torch.ops.attnfuse, operator.split("::")[1]).default._schema)
                if not schema.startswith(f"{operator}({written}) ->"):
                    complaints.append(f"{page} has {name}({written}), but the code has {schema}")
    return complaints


def _parentheses(text: str) -> Iterator[tuple[str, str]]:
    """Each name that stands before a parenthesis, and what that holds."""
    for token in tokens(text, "code_inline", "fence"):
        if language(token) == "python":
            continue
        code = " ".join(token.content.split())
        for opening in re.finditer(r"([\w.:]+)\(", code):
            depth = 1
            for at in range(opening.end(), len(code)):
                depth += (code[at] == "(") - (code[at] == ")")
                if not depth:
                    yield opening[1], code[opening.end() : at].strip(" ,")
                    break


def _agrees(written: str, function: object) -> bool:
    real = list(inspect.signature(function).parameters.values())
    cut, scope = written.endswith("..."), dict(vars(inspect.getmodule(function)))
    try:
        exec(f"def written({written.removesuffix('...')}): pass", scope)
    except (SyntaxError, NameError, AttributeError):
        return False
    shown = list(inspect.signature(scope["written"]).parameters.values())

    # `*args` and `**options` may be left out, or be given as what they take, as in `patch(model, strict=True)`.
    names = {one.name for one in real}
    for variadic in [one for one in real if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]:
        if not cut and not any(one.kind == variadic.kind for one in shown):
            by_keyword = variadic.kind == variadic.VAR_KEYWORD
            real.remove(variadic)
            shown = [one for one in shown if one.name in names or (one.default is one.empty) == by_keyword]
    if cut:
        real = real[: len(shown)]
    return len(shown) == len(real) and all(
        ours == (theirs.replace(annotation=ours.empty) if ours.annotation is ours.empty else theirs)
        for ours, theirs in zip(shown, real, strict=True)
    )
