"""What `attnfuse export` does with a loaded model."""

import inspect
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attnfuse.mlir.api import export
from attnfuse.tools.errors import ModelError, first_line
from attnfuse.tools.models import Workload


def run(workload: Workload, output_type: str, dynamic: bool) -> tuple[str, str]:
    """Exports the workload, and returns the module's text and the report with the signature of `main`."""
    model, args, kwargs = workload.model, workload.args, workload.kwargs
    try:
        with _quiet():
            shapes = _batch_and_length(workload) if dynamic else None
            exported = export(model, *args, output_type=output_type, dynamic_shapes=shapes, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the user's code, torch.export and torch-mlir each have their own
        cause = first_line(error).removeprefix("attnfuse: ")
        raise ModelError(f"cannot export {type(model).__name__}: {cause}") from None
    return str(exported), f"{exported.report}\n{_signature(workload, exported.module)}"


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the error that torch.export logs, and the graph that it prints, before it raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _batch_and_length(workload: Workload) -> Any:
    """Returns `dynamic_shapes` in which the first two dimensions of each input vary, unless the model fixes them."""
    inputs, shapes = (workload.args, workload.kwargs), torch.export.ShapesCollection()
    for tensor in (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)):
        shapes[tensor] = dict.fromkeys(range(min(2, tensor.ndim)), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(workload.model, *inputs)


def _signature(workload: Workload, module: Any) -> str:
    """Returns the signature of the module's `main`, with the argument names that MLIR lacks."""
    parameters = inspect.signature(workload.model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    given = [(names[at] if at < len(names) else f"args[{at}]", arg) for at, arg in enumerate(workload.args)]
    given += workload.kwargs.items()
    tensors = [name for name, arg in given for leaf in tree_leaves(arg) if isinstance(leaf, Tensor)]
    main = next(function for function in module.body.operations if function.sym_name.value == "main").type
    inputs = ", ".join(f"{name}: {kind}" for name, kind in zip(tensors, main.inputs, strict=False))
    return f"main({inputs}) -> {', '.join(map(str, main.results))}"
