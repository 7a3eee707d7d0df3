"""Opt-in patching: only the modules that hold attention are compiled, in place."""

from typing import Any, TypeVar

from torch import nn

from attnfuse.patching.forward import ATTRIBUTE, Forward
from attnfuse.patching.frames import Settings
from attnfuse.patching.record import Patch, is_compiled
from attnfuse.rewriter.options import parse

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, **options: Any) -> Model:
    """Compiles the modules of `model` that hold attention, in place, and returns `model`.

    The next call runs as it did before, and shows which modules compute attention. From the call after it, the
    smallest module around each attention that does not return the probabilities runs compiled. A module that first
    runs on a later call is looked at then. If nothing can be patched, a warning says why.

    `options` are those of the backend. `print(model.attnfuse_patch)` shows what was patched, and with which kernels.

    Patching again with the same options keeps what is compiled, and looks at the other modules once more. Other
    options replace the earlier ones.
    """
    _check(model)
    parse(options)
    if is_compiled(model):
        raise TypeError("attnfuse: model is compiled already; patch the original, or compile with backend='attnfuse'")
    record = vars(model).get(ATTRIBUTE)
    if record is None or not record.serves(model, options):
        unpatch(model)
        record = vars(model)[ATTRIBUTE] = Patch(options)
    record.watch(model)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` on `model` and on every module inside it, and returns `model`.

    A model that is not patched stays as it is. So does the original of a shallow copy, with the modules they share.
    """
    _check(model)
    Patch.remove(model)
    return model


def restore(kind: str, *args: Any) -> Any:
    """A part of a pickled patch. The pickle then gives it its state, in Python's own types."""
    return Settings(*args) if kind == "settings" else object.__new__({"forward": Forward, "patch": Patch}[kind])


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        advice = "; pass the module inside it, such as a pipeline's unet" if hasattr(model, "components") else ""
        raise TypeError(f"attnfuse: model must be a torch.nn.Module, not {type(model).__name__}{advice}")
