"""Hands a decomposed program to torch-mlir. No other file imports it."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind

from attnfuse.mlir import stand_in, views
from attnfuse.mlir.program import graphs

aten = torch.ops.aten
_KEPT = ",".join(["aten.scaled_dot_product_attention", *views.STEPS])
_TO_TORCH = [
    "func.func(torch-match-quantized-custom-ops)",
    f"torchdynamo-export-to-torch-backend-pipeline{{backend-legal-ops={_KEPT}}}",
]
PIPELINES = {
    "linalg-on-tensors": [*_TO_TORCH, "torch-backend-to-linalg-on-tensors-backend-pipeline{allow-non-finites=true}"],
    "torch": _TO_TORCH,
}
_CHECKS = (aten._assert_scalar, aten._assert_tensor_metadata, aten._assert_async, aten.sym_constrain_range_for_size)


def require() -> None:
    try:
        importlib.import_module("torch_mlir.fx")
    except ImportError as error:
        raise ImportError(f"attnfuse: export needs torch-mlir; install attnfuse[mlir] ({error})") from error


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    from torch_mlir.extras.fx_decomp_util import get_decomposition_table

    # torch-mlir's own tanh GELU has 0.79772 for sqrt(2 / pi), which is 0.79788.
    return get_decomposition_table() | get_decompositions([aten.gelu.default])


def lower(program: ExportedProgram, output_type: str) -> Any:
    """Lowers the program to an MLIR module. It changes `program`, which cannot be used afterwards."""
    from torch_mlir.fx import export_and_import
    from torch_mlir.ir import MLIRError, UnitAttr
    from torch_mlir.passmanager import PassManager

    _keep_only_tensors(program)
    for graph in graphs(program):
        stand_in.to_sdpa(graph)
        views.spell_out(graph)
        for node in list(graph.nodes):
            if getattr(node.target, "overloadpacket", None) in _CHECKS:
                graph.erase_node(node)
        graph.eliminate_dead_code()
    weights = {name: _quickly_read(x) for name, x in (program.state_dict | program.constants).items()}
    program.state_dict.update(weights)  # torch-mlir looks for all buffers there, also those that are not persistent
    module = export_and_import(program, decomposition_table={})
    for function in module.body.operations:
        # As in torch.export, no dynamic size broadcasts. torch-mlir assumes otherwise of a program with frozen weights.
        function.attributes["torch.assume_strict_symbolic_shapes"] = UnitAttr.get(module.context)
    try:
        PassManager.parse(f"builtin.module({','.join(PIPELINES[output_type])})", module.context).run(module.operation)
    except MLIRError as error:
        cause = _cause(error, module)
        raise RuntimeError(f"attnfuse: torch-mlir cannot lower the model to {output_type}: {cause}") from error
    return module


def _cause(error: Any, module: Any) -> str:
    """Returns why lowering failed.

    The diagnostic often names only a constant, so the operators that are left are listed.
    """
    message = next((found.message for found in error.error_diagnostics), error.message)
    if "torch.constant" not in message and "torch.prim" not in message:
        return message
    text = module.operation.get_asm(large_elements_limit=1, large_resource_limit=1)
    left = sorted(set(re.findall(r"(?<=torch\.)(?:aten|prims)\.[\w.]+", text)))
    return f"it has no lowering for this use of {', '.join(left)}" if left else message


def _keep_only_tensors(program: ExportedProgram) -> None:
    """Takes the constants out of the arguments and results, and puts the inputs that were written to last."""
    graph, signature = program.graph, program.graph_signature
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            node.replace_all_uses_with(spec.arg.value)  # type: ignore[arg-type]
            graph.erase_node(node)
    output = graph.output_node()
    results = zip(output.args[0], signature.output_specs, strict=True)  # type: ignore[arg-type]
    ordered = sorted(results, key=lambda pair: pair[1].kind != OutputKind.USER_OUTPUT)
    output.args = (tuple(result for result, _ in ordered if isinstance(result, fx.Node)),)


def _quickly_read(weight: Any) -> Any:
    """Returns an alias of a weight whose `tolist` gives an array.

    torch-mlir reads a weight as `numpy.array(weight.tolist())`, which would otherwise take 40 bytes for each number.
    """
    if not isinstance(weight, Tensor):
        return weight
    alias, data = weight.detach(), weight.detach()
    alias.tolist = lambda: (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)  # type: ignore[method-assign,assignment,return-value]
    return alias
