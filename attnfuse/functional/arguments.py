"""Checks of the functions' arguments that read no tensor's contents. They run before any launch or write."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfuse.cost_model.tiles import WIDEST_HEAD
from attnfuse.ir.fp8 import E4M3, FP8, working
from attnfuse.runtime import eager
from attnfuse.runtime.modes import is_traced, is_transformed

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_FAR = 1 << 28  # a window this wide hides nothing
_NUMBERS: Any = (float, int, torch.SymFloat, Real)
INDICES = torch.int32, torch.int64
Whole = (int, torch.SymInt)


def bad(name: str, expected: str, came: Any, error: type[Exception] = ValueError) -> Exception:
    return error(f"attnfuse: {name} must {expected}, not {came}")


def ranked(name: str, x: Any, dims: Sequence[str]) -> None:
    if not isinstance(x, Tensor):
        raise bad(name, "be a tensor", type(x).__name__, TypeError)
    if x.ndim != len(dims):
        raise bad(name, f"have shape [{', '.join(dims)}]", list(x.shape))


def tensor(name: str, x: Any, dims: Sequence[str], dtypes: Sequence[torch.dtype], q: Tensor) -> None:
    ranked(name, x, dims)
    if x.dtype not in dtypes:
        raise bad(name, f"have dtype {' or '.join(map(str, dtypes))}", x.dtype, TypeError)
    if x.device != q.device:
        raise bad(name, f"be on the queries' device, {q.device}", x.device)


def shaped(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise bad(name, f"have shape {list(shape)}", list(x.shape))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(n == 1 or n == size for n, size in zip(shape[::-1], to[::-1], strict=False))


def autocast(x: Any, dtype: torch.dtype | None = None) -> Any:
    """Casts `x` as autocast casts the operands of SDPA, but to `dtype` if that is given and has over 8 bits."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(x, Tensor) or x.dtype not in FLOATS:
        return x
    kind, dtype = x.device.type, None if dtype in FP8 else dtype
    if not torch.is_autocast_enabled(kind) or x.dtype == (wanted := dtype or torch.get_autocast_dtype(kind)):
        return x
    return eager.step(lambda x: x.to(wanted), x)


def operands(
    names: Sequence[str], q: Any, k: Any, v: Any, dims: Sequence[str], kv_dims: Sequence[str], fp8: bool = False
) -> None:
    """Checks the ranks, dtypes and shapes of q, k and v.

    With `fp8`, k and v may have 8 bits, and q too if all are e4m3.
    """
    ranked(names[0], q, dims)
    if q.dtype not in FLOATS and (q.dtype != torch.float64 or q.is_cuda) and not (fp8 and q.dtype == E4M3):
        kinds = "float16, bfloat16, float32 or float8_e4m3fn" if fp8 else "float16, bfloat16 or float32"
        raise bad(names[0], f"have dtype {kinds} (or float64, on a CPU)", q.dtype, TypeError)
    narrow = FP8 if fp8 and q.dtype in FLOATS else ()
    tensor(names[1], k, kv_dims, (q.dtype, *narrow), q)
    tensor(names[2], v, kv_dims, narrow if k.dtype in narrow else (q.dtype,), q)
    (heads, channels), keys, values = q.shape[-2:], k.shape, v.shape
    if keys[-1] != channels:
        raise bad(names[1], f"have the head size of {names[0]}, {channels}", keys[-1])
    if keys[-2] == 0 or heads % keys[-2] != 0:
        raise bad(names[1], f"have a number of heads that divides the {heads} of {names[0]}", keys[-2])
    if values[:-1] != keys[:-1]:
        raise bad(names[2], f"have shape {[*keys[:-1], values[-1]]}", list(values))
    for name, size in ((names[0], channels), (names[2], values[-1])):
        if not 0 < size <= WIDEST_HEAD:
            raise bad(name, f"have a head size from 1 to {WIDEST_HEAD}", size)


def quantises(precision: Any) -> bool:
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise bad("precision", "be None or 'fp8'", repr(precision))
    return precision is not None


def same_batch(names: Sequence[str], q: Tensor, k: Tensor) -> None:
    if k.shape[0] != q.shape[0]:
        raise bad(names[1], f"have the batch size of {names[0]}, {q.shape[0]}", k.shape[0])


def offsets(name: str, x: Any, q: Tensor) -> None:
    tensor(name, x, ("batch + 1",), INDICES, q)
    if x.shape[0] == 0:
        raise bad(name, "hold at least 1 offset", 0)


def whole(x: Any) -> Any:
    """Converts a NumPy integer to a Python int, and returns anything else as it is."""
    return int(x) if not isinstance(x, Whole) and isinstance(x, Integral) else x


def _item(x: Any) -> Any:
    """Returns the number in a tensor of one element, and anything else as it is."""
    if not isinstance(x, Tensor) or x.numel() != 1:
        return x
    eager.spoil()
    return x.detach().item()


def counted(name: str, given: Any, least: int = 0) -> int:
    count = whole(_item(given))
    if not isinstance(count, Whole) or count < least:
        raise bad(name, f"be an int from {least} up", repr(given))
    return count  # type: ignore[return-value]


def per_sequence(name: str, x: Any, q: Tensor, sequences: int) -> None:
    if x is not None:
        tensor(name, x, ("batch",), INDICES, q)
        shaped(name, x, (sequences,))


def longest(name: str, given: Any, bound: int) -> Any:
    """Returns a `max_seqlen` argument as a number.

    Reading a tensor would make the host wait, so `bound` stands for one.
    """
    if given is None or isinstance(given, Tensor):
        return bound
    if not isinstance(whole(given), Whole):
        raise bad(name, "be an int or a tensor", type(given).__name__, TypeError)
    return whole(given)


def block_table(called: str, table: Any, name: str, k: Tensor, q: Tensor, sequences: int) -> None:
    """Checks a block table's shape and the page size.

    `called` is the table's name in errors, and `name` is that of k.
    """
    tensor(called, table, ("batch", "pages per sequence"), INDICES, q)
    if table.shape[0] != sequences or table.shape[1] == 0:
        raise bad(called, f"have shape [{sequences}, at least 1]", list(table.shape))
    if k.shape[1] == 0:
        raise bad(name, "have a page size of at least 1", 0)


def slopes(x: Any, q: Tensor, sequences: int) -> None:
    if x is not None:
        each = isinstance(x, Tensor) and x.ndim > 1
        tensor("alibi_slopes", x, ("batch", "heads") if each else ("heads",), (torch.float32,), q)
        shaped("alibi_slopes", x, (sequences, q.shape[-2]) if each else (q.shape[-2],))


def number(name: str, x: Any, low: float = -math.inf, high: float = math.inf) -> float:
    value: Any = x if type(x) is float else _item(x)
    if not isinstance(value, _NUMBERS):
        raise bad(name, "be a number", type(x).__name__, TypeError)
    if not (low <= value < high and value > -math.inf):
        raise bad(name, "be finite" if low == -math.inf else f"be at least {low} and below {high}", x)
    return float(value)


def scale(name: str, x: Any) -> float | None:
    return None if x is None else number(name, x)


def scales(x: Any, q: Tensor) -> tuple[Any, Tensor | None]:
    """Returns `softmax_scale` as (a value for the host to read, None), or as (None, a tensor for the kernels to read).

    It takes the second form if the host cannot read it, or would have to wait.
    """
    if not isinstance(x, Tensor) or x.numel() != 1:
        return x, None
    if x.is_cpu and not (torch.compiler.is_compiling() or is_transformed() or is_traced(x.data)):
        return x, None
    wide = torch.promote_types(working(q.dtype), torch.float32)
    device, copy = q.device, torch.is_grad_enabled()  # a backward reads it again
    return None, eager.step(lambda x: x.detach().reshape(()).to(device, wide, copy=copy), x)


def scores(softmax_scale: Any, causal: bool, window: Any, softcap: Any) -> tuple[float | None, int, int, float]:
    """Checks the scale, the window and the soft cap, and returns them as the first four fields of `Conventions`."""
    if isinstance(window, Tensor):
        eager.spoil()
    window = (-1, -1) if window is None else window
    listed = isinstance(window, (tuple, list)) or (isinstance(window, (Tensor, np.ndarray)) and window.ndim > 0)
    sides = (
        [side if type(side) is int else -1 if side is None else whole(_item(side)) for side in window] if listed else []
    )
    if not (len(sides) == 2 and isinstance(sides[0], Whole) and isinstance(sides[1], Whole)):
        raise bad("window_size", "be two ints, (left, right)", window, TypeError)
    left, right = [side if 0 <= side < _FAR else -1 for side in sides]
    cap = number("softcap", softcap)  # on torch 2.11, `max` would fix a graph to its value
    return scale("softmax_scale", softmax_scale), left, 0 if causal else right, cap if cap > 0 else 0.0
