"""What the profiler recorded of a call's arguments. Scalars are text, which is parsed and never evaluated."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_LARGEST = 1 << 48  # elements of a tensor, and any other count
_DTYPES = {  # the profiler's name: torch's, and the bytes of an element
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Half": ("float16", 2),
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
}
ITEMSIZES = dict(_DTYPES.values())


class Unreadable(Exception):
    """A call's arguments do not say what it computed."""


class Arguments:
    """The recorded arguments of one call. A position of None reads as an argument that was not given."""

    def __init__(self, args: dict[str, Any]) -> None:
        self._args = args

    def __len__(self) -> int:
        dims = self._args.get("Input Dims")
        return len(dims) if isinstance(dims, list) else 0

    def _slot(self, key: str, at: int) -> Any:
        slots = self._args.get(key)
        if not isinstance(slots, list):
            raise Unreadable(f"the trace has no {key!r} for it; record with record_shapes=True")
        if at >= len(slots):
            raise Unreadable(f"it has {len(slots)} arguments, and so none at position {at}")
        return slots[at]

    def dims(self, at: int | None) -> list[int]:
        """Returns the shape of a tensor argument, or an empty list if the argument is no tensor."""
        dims = [] if at is None else self._slot("Input Dims", at)
        sound = isinstance(dims, list) and len(dims) <= 16 and all(type(size) is int and size >= 0 for size in dims)
        if not sound or math.prod(size or 1 for size in dims) > _LARGEST:
            raise Unreadable(f"argument {at} is not a tensor")
        return dims

    def dtype(self, at: int) -> str:
        """Returns the name that `torch` has for a tensor argument's dtype."""
        name = str(self._slot("Input type", at))
        if name not in _DTYPES:
            raise Unreadable(f"argument {at} is not a floating-point tensor, but {name!r:.40}")
        return _DTYPES[name][0]

    def _scalar(self, at: int | None, parse: Callable[[str], T], kind: str) -> T | None:
        if at is None:
            return None
        if self.dims(at):
            raise Unreadable(f"argument {at} should be {kind}, but is a tensor")
        text = self._slot("Concrete Inputs", at)
        try:
            value: Any = None if text == "" else parse(str(text))
            if value is None or abs(value) <= _LARGEST:
                return value
        except (ValueError, KeyError):
            pass
        raise Unreadable(f"argument {at} should be {kind}, but is {text!r:.40}")

    def flag(self, at: int | None) -> bool:
        return bool(self._scalar(at, {"True": True, "False": False}.__getitem__, "True or False"))

    def whole(self, at: int | None) -> int | None:
        return self._scalar(at, int, "an integer")

    def number(self, at: int | None) -> float:
        return self._scalar(at, float, "a number") or 0.0
