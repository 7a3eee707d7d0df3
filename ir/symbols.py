"""Numbers that write down what is done with them, so that the same can be done again for other lengths.

A comparison becomes a guard. Whatever else reads the value, as a hash or an index does, pins it with a guard too. So
where the guards hold, the code that was traced would have taken the same course.

So code that writes steps may use a length only as Python's operators do. It must pass a length to a step in PyTorch as
an argument, and not in a closure.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

_compiled = lru_cache(maxsize=512)(compile)


class Trace:
    """The source of a function of the `inputs`. Constants get names, so that one source serves many traces."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.inputs = [Symbol(x, f"n{at}", self) for at, x in enumerate(numbers)]
        self._lines = [f"[{', '.join(x.name for x in self.inputs)}] = numbers"]
        self._constants: dict[str, Any] = {}
        self._names: dict[tuple, str] = {}
        self._known: dict[str, Any] = {}

    def spell(self, x: Any) -> str:
        if is_free(x):
            return x.name  # type: ignore[no-any-return]
        x = value_of(x)
        key = (type(x), x) if isinstance(x, int | float) else (id(x),)
        self._constants[name := self._names.setdefault(key, f"c{len(self._names)}")] = x
        return name

    def result(self, text: str, value: Any) -> "Symbol":
        if text not in self._known:
            self._known[text] = Symbol(value, name := f"v{len(self._lines)}", self)
            self._lines.append(f"{name} = {text}")
        return self._known[text]  # type: ignore[no-any-return]

    def guard(self, text: str, holds: bool) -> bool:
        if (line := f"if {'not ' * holds}({text}): return") not in self._known:
            self._known[line] = self._lines.append(line)  # type: ignore[func-returns-value]
        return holds

    def function(self, result: str) -> Callable[[Sequence[int]], Any]:
        """Compiles the trace to a function of the inputs, which returns `result`, or None where a guard fails."""
        source = "\n    ".join(["def traced(numbers):", *self._lines, f"return {result}"])
        exec(_compiled(source, "<attnfuse lengths>", "exec"), scope := dict(self._constants))
        return scope["traced"]  # type: ignore[no-any-return]


class Symbol:
    """A traced number.

    It is no `int`, whose value C code could read unnoticed, and may outlive its trace only if pinned.
    """

    __slots__ = "name", "trace", "value"

    def __init__(self, value: Any, name: str, trace: Trace) -> None:
        self.value, self.name = value, name
        self.trace: Trace | None = trace

    def pin(self) -> Any:
        if trace := self.trace:
            trace.guard(f"{self.name} == {trace.spell(self.value)}", True)
            self.trace = None
        return self.value

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value)) if self.trace else bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __neg__(self) -> Any:
        return call(operator.neg, self)

    def __ceil__(self) -> Any:
        return call(math.ceil, self)

    def bit_length(self) -> Any:
        return call(int.bit_length, self)


def is_free(x: Any) -> bool:
    return type(x) is Symbol and x.trace is not None


def value_of(x: Any) -> Any:
    """Returns a number's present value without leaving a guard."""
    return x.value if type(x) is Symbol else x


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of numbers as one traced step, where running its body on symbols would pin them."""
    if Symbol not in map(type, args):
        return function(*args)
    value, trace = function(*map(value_of, args)), next((x.trace for x in args if is_free(x)), None)
    return trace.result(f"{trace.spell(function)}({', '.join(map(trace.spell, args))})", value) if trace else value


def _operator(name: str, sign: str, swaps: bool, compares: bool) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        a, b = (other, self) if swaps else (self, other)
        value, trace = function(value_of(a), value_of(b)), self.trace or getattr(other, "trace", None)
        if trace is None:
            return value
        return (trace.guard if compares else trace.result)(f"{trace.spell(a)} {sign} {trace.spell(b)}", value)

    return method


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "lshift": "<<"}
for _name, _sign in _ARITHMETIC.items():
    setattr(Symbol, f"__{_name}__", _operator(_name, _sign, False, False))
    setattr(Symbol, f"__r{_name}__", _operator(_name, _sign, True, False))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Symbol, f"__{_name}__", _operator(_name, _sign, False, True))
