"""Tensors that have shapes and no data.

They claim to be on the CPU. Models and PyTorch take other paths for meta tensors, and a fake CUDA tensor cannot be
indexed or differentiated without a driver.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

aten = torch.ops.aten


class Fakes(FakeTensorMode):
    """A mode of fake tensors in which Python finds zeros wherever it reads data, as a loop over experts does."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.reads = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.nonzero.default:
            self.reads += 1
            with self:
                return torch.empty(0, args[0].ndim, dtype=torch.int64)
        if func is aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3):
            with self:  # PyTorch's own fake takes only bf16, unlike the operator
                return args[0].new_empty(args[0].shape[0], args[1].shape[2])
        try:
            return super().dispatch(func, types, args, kwargs or {})
        except DataDependentOutputException:
            if func is not aten._local_scalar_dense.default:
                raise
            self.reads += 1
            return False if args[0].dtype == torch.bool else 0.0 if args[0].is_floating_point() else 0


def blank(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Returns a fake stand-in for a tensor of any device.

    Call it under `Fakes`. `dtype` applies to floating-point tensors.
    """
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="cpu")
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad)


def hollow(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Replaces every tensor that the model holds with a fake one. Call it under `Fakes`."""
    for module in model.modules():
        stores: tuple[dict[str, Any], ...] = module._parameters, module._buffers, vars(module)
        for store in stores:
            store.update({name: blank(x, dtype) for name, x in store.items() if isinstance(x, Tensor)})
