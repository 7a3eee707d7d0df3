"""Decides what becomes of the keywords that the attention function does not implement.

A model hands its attention whatever its own `forward` was given, so most of them mean nothing here. One matters if the
layer's eager attention reads it, if flash-attn would, or if the layer passes it in place of work that it does itself
under "eager" and "sdpa".
"""

import dis
import inspect
import sys
import warnings
from collections.abc import Iterator
from functools import cache, partial
from types import CellType, CodeType, MethodType
from typing import Any

import torch

_INERT = frozenset(
    {
        # for the loss, the outputs, the cache and other kinds of layer
        *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "return_dict", "seq_idx"),
        *("shift_labels", "use_cache", "image_sizes", "interpolate_pos_encoding"),
        # what a mask says already
        *("position_ids", "sliding_window"),
        # hints for flash-attn
        *("deterministic", "max_length_k", "max_length_q", "max_seqlen"),
    }
)
# Only the attention function can apply these, whatever the model's eager one does.
_REFUSED = frozenset(
    {
        *("alibi_slopes", "block_indices", "head_mask"),
        *("block_table", "cache_seqlens", "k_cache", "page_table", "read_index", "v_cache", "write_index"),
    }
)
# Of transformers' own implementations, only some models' eager ones read these.
_AMBIGUOUS = frozenset({"head_mask", "indices", "sinks"})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _operands(function: Any, *kinds: str) -> set[str]:
    """The names that its instructions of these kinds load."""
    found = [x.argval for x in _instructions(function.__code__) if any(kind in x.opname for kind in kinds)]
    return {x for item in found for x in (item if isinstance(item, tuple) else [item])}


def strings(code: CodeType) -> set[str]:
    """These include the keywords of its calls."""
    found = [x for item in code.co_consts for x in (item if isinstance(item, tuple | frozenset) else [item])]
    return {x for x in found if type(x) is str}.union(*(strings(x) for x in found if isinstance(x, CodeType)))


def _functions(items: Any) -> list[Any]:
    """Those written in Python, without their decorators and the arguments that are bound to them."""
    bare = (
        x.func if isinstance(x, partial) else x.__func__ if isinstance(x, MethodType | staticmethod) else x
        for x in items
    )
    return [x for x in map(inspect.unwrap, filter(inspect.isfunction, bare)) if inspect.isfunction(x)]


def _callees(function: Any, layer: type) -> list[Any]:
    outer = [cell.cell_contents for cell in function.__closure__ or () if CellType() != cell]
    names = _operands(function, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    return _functions([*outer, *(function.__globals__.get(name, getattr(layer, name, None)) for name in names)])


@cache
def _methods(layer: type) -> list[Any]:
    return _functions(x for owner in layer.__mro__ if owner is not torch.nn.Module for x in vars(owner).values())


def _is_attention(function: Any) -> bool:
    """A model's own, known by its signature: a module, the query, and at least k, v and a mask."""
    code = function.__code__
    is_own = not str(function.__module__).startswith(("transformers.integrations.", "attnfuse."))
    return is_own and code.co_argcount >= 5 and code.co_varnames[1].startswith("q")


def _eager(layer: type) -> list[Any]:
    """The attention functions that the layer falls back on, or else the eager ones that stand beside it."""
    called = [x for method in _methods(layer) for x in _callees(method, layer) if x not in _methods(layer)]
    modules = [vars(sys.modules.get(owner.__module__, sys)) for owner in layer.__mro__]
    beside = _functions(x for module in modules for name, x in module.items() if "eager_attention" in name)
    return [x for x in called if _is_attention(x)] or beside


def _read_by_eager(layer: type) -> set[str]:
    """Their parameters, and the strings that they, or whatever gets their keywords, may look up."""
    names: set[str] = set()
    functions = _eager(layer)
    for function in functions:
        spec, used = inspect.getfullargspec(function), _operands(function, "LOAD_FAST", "LOAD_DEREF")
        names |= {*spec.args, *spec.kwonlyargs} - (_INERT - used) | strings(function.__code__)
        if spec.varkw in used:
            functions += [x for x in dict.fromkeys(_callees(function, layer)) if x not in functions]
    return names


def _named(layer: type) -> set[str]:
    """These include the keywords that the layer passes by itself."""
    return set().union(*(strings(method.__code__) for method in _methods(layer)))


def _is_passed_instead(layer: type, name: str) -> bool:
    """Whether the layer names the keyword itself, and does something else under transformers' own implementations."""
    return name in (named := _named(layer)) and not named.isdisjoint(("eager", "sdpa"))


@cache
def _strays(layer: type) -> tuple[str, ...]:
    """Those of `_AMBIGUOUS` that the layer merely hands on, to implementations that all ignore them."""
    return tuple(sorted(_AMBIGUOUS - _named(layer) - _read_by_eager(layer))) if _eager(layer) else ()


@torch.compiler.assume_constant_result
def is_meant(layer: type, name: str) -> bool:
    """Whether a keyword is for the attention, as `indices` is in a sparse model, and not where it numbers samples."""
    return name not in _strays(layer)


@cache
def _matter(layer: type, names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    read = _REFUSED.difference(_strays(layer)) | _read_by_eager(layer)
    unknown = [name for name in names if name not in read | _INERT and not name.startswith("output_")]
    instead = [name for name in unknown if _is_passed_instead(layer, name)]
    if ignored := [name for name in unknown if name not in instead]:
        warnings.warn(
            f"attnfuse: ignoring {', '.join(ignored)} in the attention of {layer.__name__}: attnfuse does not know it, "
            "and the model's eager attention does not read it",
            stacklevel=2,
        )
    # With no eager function, the layer's own code may read anything that it passes.
    return tuple(name for name in names if name in read or (name in instead and not _eager(layer))), tuple(instead)


@torch.compiler.assume_constant_result
def _constant_matter(layer: type, names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that matter, and those that do if they hold a tensor. Any other that is not known warns once."""
    return _matter(layer, names)


def check(layer: type, keywords: dict[str, Any]) -> None:
    """Raises unless all of them can be left out."""
    needed, if_tensors = _constant_matter(layer, tuple([name for name, x in keywords.items() if x is not None]))
    if if_tensors:
        needed = (*needed, *[x for x in if_tensors if x not in needed and isinstance(keywords[x], torch.Tensor)])
    if needed:
        raise NotImplementedError(
            f"attnfuse: {layer.__name__} passes {', '.join(needed)} to its attention, which attnfuse does not "
            'implement; use attn_implementation="eager" with attnfuse.patch or torch.compile(backend="attnfuse")'
        )
