"""Runs the pass in every plain `torch.compile`.

It stands in for the object that calls Inductor, and is no pass of Inductor's: one of those would be skipped on a hit
in its caches, could add no guard, and could not wrap what is compiled.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from attnfuse.rewriter.backend import Backend

_WRAPPER: Any = torch._TorchCompileInductorWrapper
_backend: Backend | None = None
_plain: Any = None  # what `_call` has taken the place of, while it has


def _call(wrapper: Any, module: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    # Another library may have wrapped this function since. And Dynamo could not save our guards ahead of time.
    if _backend is None or torch._functorch.config.bundled_autograd_cache:
        return _plain(wrapper, module, inputs, **keywords)
    return _backend(module, inputs, inductor={**wrapper.config, **(keywords.get("config_patches") or {})})


def use(backend: Backend | None) -> None:
    """Sends every plain `torch.compile` to `backend`, or back to Inductor for None.

    What Dynamo has compiled is dropped.
    """
    global _backend, _plain
    if backend is None and _backend is None:
        return
    if _plain is None:
        _plain, _WRAPPER.__call__ = _WRAPPER.__call__, _call
    elif backend is None and _WRAPPER.__call__ is _call:
        _WRAPPER.__call__, _plain = _plain, None
    _backend = backend
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def serves(compiler: object) -> bool:
    """Returns whether `compiler`, a backend of Dynamo's, now runs our pass."""
    return _backend is not None and isinstance(compiler, _WRAPPER)
