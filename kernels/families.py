"""Finds the module that launches a family's kernels. Each has a `forward`, and a `by_keys` for the backward."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton


class Declined(Exception):
    """A Gluon kernel does not compile, or is at fault. The portable kernels can serve."""


@cache
def warn_of_gluon(fault: str) -> None:
    """Once for each fault."""
    told = f"attnfuse: under Triton {triton.__version__} a Gluon kernel {fault}; a portable one runs, which is slower"
    warnings.warn(told, stacklevel=2)


@contextmanager
def declining() -> Iterator[None]:
    """Turns what keeps a Gluon kernel from compiling into a warning and `Declined`."""
    try:
        yield
    except (Declined, Warning, torch.AcceleratorError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "[CUDA]" in str(error):  # the driver's
            raise
        cause: BaseException = error
        while cause.__cause__:  # Triton wraps it once for each call on the way
            cause = cause.__cause__
        text = " ".join(str(getattr(cause, "error_message", None) or cause).split())
        warn_of_gluon(f"did not compile ({type(cause).__name__}: {text[:400]})")
        raise Declined from error


@cache
def family(name: str) -> Any:
    """It is imported only for a plan that names it, as other Tritons have other Gluons."""
    if name == "portable":
        return import_module("attnfuse.kernels.portable.launches")
    with declining():
        return import_module(f"attnfuse.kernels.{name}.launches")
