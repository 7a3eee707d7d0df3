"""Mends Triton's interpreter where it departs from a GPU. Importing this module does so."""

from typing import Any

import numpy as np
import triton

from attnfuse.kernels.program import INTERPRETED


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
        product = np.matmul(a.data, b.data, dtype=np.float64) + total.data
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)

    InterpreterBuilder.create_dot = dot


if INTERPRETED:
    _mend_masks()
    _mend_products()
    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds()
