"""Takes `Steps` that have run to other lengths, with no planning and none of Triton's dispatch.

They are written once more with symbols for the lengths. The guards of that trace, and those of what Triton has
specialised the kernels on, say for which other lengths they are right.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from attnfuse.ir.symbols import Symbol, Trace, is_free, value_of
from attnfuse.ir.view import View
from attnfuse.kernels import straight
from attnfuse.kernels.launch import Launch, Tiled
from attnfuse.kernels.steps import Steps
from attnfuse.kernels.straight import Run

Template = Callable[[Sequence[int], Run], Run | None]  # of the numbers, and of what runs while a tool listens


class _Differs(Exception):
    """The traced steps are not those that ran, as where a plan had to shrink."""


def specialisation(n: Any) -> tuple[bool, ...]:
    """All that Triton compiles into a kernel of an integer argument."""
    return n == 1, n % 16 == 0, -(1 << 31) <= n < 1 << 31, n < 1 << 63


@cache
def _constexprs(kernel: Any) -> list[bool]:
    return ["constexpr" in str(x.annotation) for x in inspect.signature(kernel.fn).parameters.values()]


def _guard(argument: Any, is_constant: bool) -> None:
    if isinstance(argument, tuple):
        for x in argument:
            _guard(x, is_constant)
    elif isinstance(argument, View):
        bool(argument.misalignment)
    elif isinstance(argument, Symbol):
        argument.pin() if is_constant else specialisation(argument)


def _spelled(trace: Trace, traced: Any, ran: Any) -> str | None:
    """An expression for `traced`. None if that is `ran` at all lengths."""
    if is_free(traced) and traced.value == ran:
        return traced.name  # type: ignore[no-any-return]
    if type(traced := value_of(traced)) is not type(ran):
        raise _Differs
    if isinstance(ran, tuple | list) and len(ran) == len(traced):
        make, parts = type(ran), (traced, ran)
    elif isinstance(ran, View | Tiled):
        make, parts = type(ran), tuple([getattr(x, name) for name in ran.__slots__] for x in (traced, ran))  # type: ignore[assignment]
    elif isinstance(ran, Launch) and traced.kernel is ran.kernel and traced.options == ran.options:
        make, parts = ran.resized, tuple((x.grid, x.tensors, x.fixed) for x in (traced, ran))  # type: ignore[assignment]
    elif traced is ran or traced == ran:
        return None
    else:
        raise _Differs
    if not any(found := [_spelled(trace, *pair) for pair in zip(*parts, strict=True)]):
        return None
    listed = "".join(f"{text or trace.spell(x)}, " for text, x in zip(found, parts[1], strict=True))
    return f"[{listed}]" if make is list else f"({listed})" if make is tuple else f"{trace.spell(make)}({listed})"


def template(trace: Trace, traced: Steps, ran: Steps) -> Template | None:
    theirs, own = straight.write(traced), straight.write(ran)
    for launch in theirs.launches:
        for argument, is_constant in zip((*launch.tensors, *launch.fixed), _constexprs(launch.kernel), strict=True):
            _guard(argument, is_constant)
    try:
        parts = trace.function(_spelled(trace, tuple(theirs), tuple(own)) or trace.spell(own))
    except _Differs:
        return None
    return lambda numbers, slow: (found := parts(numbers)) and straight.function(*found, slow)  # type: ignore[call-arg]
