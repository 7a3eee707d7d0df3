"""The public function `export`, and the class of its result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnfuse.mlir import lowering
from attnfuse.mlir.program import capture, decompose
from attnfuse.mlir.report import ExportReport
from attnfuse.mlir.rewrite import rewrite
from attnfuse.rewriter.report import Report


class Export:
    """The result of `export`. It acts as the MLIR module: `str()` gives its text, and it has the module's attributes.

    Attributes:
        module: The `torch_mlir.ir.Module` itself, for functions that check the type.
        report: What became of each softmax or SDPA call. In `report.sites`, `kernel` is `"tm_tensor.attention"`, or
            `None` for a site that was decomposed, with the cause in `reason`. It prints as a table.
    """

    def __init__(self, module: Any, report: Report) -> None:
        self.module, self.report = module, report

    def __str__(self) -> str:
        return str(self.module)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)


def export(
    model: Callable[..., Any],
    /,
    *args: Any,
    output_type: str = "linalg-on-tensors",
    dynamic_shapes: Any = None,
    **kwargs: Any,
) -> Export:
    """Exports a model for inference as an MLIR module, with its attention as `tm_tensor.attention`.

    An attention that this operator cannot express is decomposed. The module's function `main` takes the tensors of
    `args` and then those of `kwargs`, in their order. It returns the tensors of the model's result, and then the new
    value of each input that the model writes to. Weights and other arguments become constants. The model is left as it
    was.

    The operator serves grouped heads, any scale that is the same for all keys of a row, and any mask or bias, which
    become one additive mask. It cannot replace a score. So a fill above -1e4 is decomposed, as is a fill that would not
    absorb a score beside a bias of data (above -2.7e8 in fp32). Under another finite fill that large logits could
    reach, such as -1e9, and that differs among the rows, each key is passed twice, which doubles the work. Fills of
    `-inf` or `finfo.min` cost nothing more. A row with no visible key gives what the source gives.

    Args:
        model: A module or a function that `torch.export` can trace.
        *args: Example positional inputs.
        output_type: `"linalg-on-tensors"`, or `"torch"`, the dialect in which the operator is spelled
            `torch.aten.scaled_dot_product_attention`.
        dynamic_shapes: The dimensions that may vary, as `torch.export.export` takes them. Each needs an example size
            of 2 or more, and the module does not check their ranges.
        **kwargs: Example keyword inputs.

    Returns:
        The module, with a report on its attention.

    Raises:
        ImportError: torch-mlir is not installed.
        ValueError: The model keeps state between calls, or calls an attnfuse function that has no MLIR form.
        RuntimeError: torch-mlir cannot lower one of the model's operators.
    """
    if not callable(model) or isinstance(model, type | torch.export.ExportedProgram):
        advice = "; pass its module()" if isinstance(model, torch.export.ExportedProgram) else ""
        raise TypeError(f"attnfuse: the model must be a module or a function, not {type(model).__name__}{advice}")
    if not isinstance(output_type, str) or output_type not in lowering.PIPELINES:
        known = " or ".join(map(repr, lowering.PIPELINES))
        raise ValueError(f"attnfuse: output_type must be {known}, not {output_type!r}")
    lowering.require()
    with torch.no_grad():
        program = capture(_as_module(model), args, kwargs, dynamic_shapes)
        report = ExportReport(rewrite(program))
        return Export(lowering.lower(decompose(program, lowering.decompositions()), output_type), report)


def _as_module(model: Callable[..., Any]) -> nn.Module:
    if isinstance(model, nn.Module):
        return getattr(model, "_orig_mod", model)
    module = nn.Module()
    module.forward = model  # with its own signature, which `dynamic_shapes` refers to
    return module
