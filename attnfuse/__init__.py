"""A `torch.compile` backend that finds attention by its meaning and runs it in fused kernels."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnfuse import flash_attn_interface, functional, mlir, paddle, testing
    from attnfuse.api import backend, disable, enable, explain, rewrite
    from attnfuse.diffusion import register_diffusers
    from attnfuse.flash_attn import register_flash_attn
    from attnfuse.hf import register_transformers
    from attnfuse.patching import patch, unpatch
    from attnfuse.tools.traces.registry import register_perf_model

__all__ = [
    "backend",
    "disable",
    "enable",
    "explain",
    "flash_attn_interface",
    "functional",
    "mlir",
    "paddle",
    "patch",
    "register_diffusers",
    "register_flash_attn",
    "register_perf_model",
    "register_transformers",
    "rewrite",
    "testing",
    "unpatch",
]
# The module that defines each public name. Those not listed are modules themselves.
_HOMES = {
    "backend": "api",
    "enable": "api",
    "disable": "api",
    "explain": "api",
    "rewrite": "api",
    "patch": "patching",
    "unpatch": "patching",
    "register_diffusers": "diffusion",
    "register_flash_attn": "flash_attn",
    "register_transformers": "hf",
    "register_perf_model": "tools.traces.registry",
}


def _resolve(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _resolve


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _restore(kind: str, *args: Any) -> Any:
    """Rebuilds a part of a pickled patched model, and is the only name of ours in such a pickle.

    So it must stay here, and keep taking every argument that it has ever been given.
    """
    from attnfuse.patching import restore

    return restore(kind, *args)


def _import_all() -> None:
    for name in __all__:
        _resolve(name)
    importlib.import_module(f"{__name__}.flash_switch")


def _is_the_command() -> bool:
    """Returns whether this process was started as `attnfuse` or as `python -m attnfuse`."""
    started = sys.orig_argv[-len(sys.argv) :]  # without the interpreter and its options
    if not sys.argv or not started:
        return False
    if sys.argv[0] == "-m":  # until Python has found the module
        return started[0] in ("attnfuse", "-mattnfuse")
    return started == sys.argv and os.path.basename(started[0]) in ("attnfuse", "attnfuse.exe")


# Importing must register `torch.ops.attnfuse`, which a saved exported program needs to load, and Dynamo cannot trace
# a lazy import. Only the command waits: torch alone takes more memory than `attnfuse trace` may use.
if not _is_the_command():
    _import_all()
