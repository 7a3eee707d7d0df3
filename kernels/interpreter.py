"""Mends Triton's interpreter where it departs from a GPU. Importing this module does so."""

from typing import Any

import numpy as np
import torch
import triton

from attnfuse.ir.fp8 import E4M3, E5M2, FP8, saturated
from attnfuse.kernels.program import INTERPRETED

# NumPy lacks these, so the interpreter holds their bits.
_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (E4M3, torch.uint8), "fp8e5": (E5M2, torch.uint8)}


def numbers(data: np.ndarray, dtype: Any) -> np.ndarray:
    """What the interpreter's array of this Triton type stands for."""
    found = _AS_BITS.get(dtype.scalar.name)
    return torch.from_numpy(data.copy()).view(found[0]).float().numpy() if found else data


def _mend_roundings() -> None:
    """It truncates to bf16, and in 8 bits neither carries into the exponent nor saturates."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def convert(builder: Any, x: Any, kind: Any, *_: Any) -> Any:
        wide = TensorHandle(numbers(x.data, x.dtype), triton.language.float32)
        if (found := _AS_BITS.get(kind.scalar.name)) is None:
            return builder.cast_impl(wide, kind)
        given = torch.from_numpy(np.array(wide.data))
        narrow = saturated(given, found[0]) if found[0] in FP8 else given.to(found[0])
        return TensorHandle(narrow.view(found[1]).numpy(), kind.scalar)

    InterpreterBuilder.create_fp_to_fp = InterpreterBuilder.create_fp_ext = InterpreterBuilder.create_fp_trunc = convert


def _mend_loop_bounds() -> None:
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _mend_masks() -> None:
    """The interpreter broadcasts a comparison of scalars in their type, which Triton 3.9 refuses as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original = InterpreterBuilder.create_splat

    def splat(builder: Any, kind: Any, x: Any) -> Any:
        return original(builder, kind, TensorHandle(x.data, triton.language.int1) if x.data.dtype == bool else x)

    InterpreterBuilder.create_splat = splat


def _mend_products() -> None:
    """NumPy rounds a score by its place in the tile. The backward must meet the forward's, as it does on a GPU."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(_: Any, a: Any, b: Any, total: Any, *__: Any) -> Any:
        product = np.matmul(numbers(a.data, a.dtype), numbers(b.data, b.dtype), dtype=np.float64) + total.data
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)

    InterpreterBuilder.create_dot = dot


if INTERPRETED:
    _mend_masks()
    _mend_products()
    _mend_roundings()
    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds()
