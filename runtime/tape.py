"""The steps that an eager call took from its arguments to its results, and the straight-line code that repeats them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch._C._dynamo.guards import TensorGuards, _reinterpret_tensor  # type: ignore[attr-defined]

_MOST = 4  # replays of one tape


class Step(NamedTuple):
    function: Callable[..., Any]
    reads: list[int]  # numbers of tensors
    constants: tuple  # its arguments after those
    makes: int | range  # the number of the tensor that it returns, or those of the ones in its list


class Replay(NamedTuple):
    """Both functions take a call's arguments, with the values of its keywords last."""

    suits: Callable[[tuple, tuple], bool]  # it also takes the global state, and says whether `run` may serve
    run: Callable[[tuple], Any]


def _tensors(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result or ()


class Tape:
    """Tensors are numbered as they come: the arguments, and then the results of each step.

    If the call is `tracked` by autograd, its views must stay views, which share their base's count of writes.
    """

    def __init__(self, values: tuple, tracked: bool) -> None:
        self.tracked, self.repeatable, self.steps = tracked, True, list[Step]()
        self.held: list[Any] = list(values)  # so that no other object takes one's id
        self.numbers = {id(x): at for at, x in reversed([*enumerate(values)]) if isinstance(x, Tensor)}
        self.returned: int | list[int] = []
        self.replays: list[Replay] = []

    def _known(self, tensors: Sequence[Tensor]) -> list[int]:
        self.repeatable &= all(id(x) in self.numbers for x in tensors)
        return [self.numbers.get(id(x), 0) for x in tensors]

    def _hold(self, x: Tensor, number: int | None = None) -> int:
        self.numbers.setdefault(id(x), len(self.held) if number is None else number)
        self.held.append(x)
        return len(self.held) - 1

    def add(self, function: Callable[..., Any], tensors: Sequence[Tensor], result: Any) -> None:
        reads, first = self._known(tensors), len(self.held)
        for x in _tensors(result):
            self._hold(x)
        self.steps.append(
            Step(function, reads, (), first if isinstance(result, Tensor) else range(first, len(self.held)))
        )

    def add_views(self, function: Callable[..., Any], tensors: Sequence[Tensor], result: Any) -> None:
        """Notes a function with no effect but its results, each of which comes from the tensor in the same position."""
        pairs = list(zip(tensors, _tensors(result), strict=True))
        if not all(x is made or (not self.tracked and _is_alias_of(x, made)) for x, made in pairs):
            return self.add(function, tensors, result)
        for number, (x, made) in zip(self._known(tensors), pairs, strict=True):
            layout = tuple(made.shape), made.stride(), made.storage_offset() - x.storage_offset()
            if layout == (x.shape, x.stride(), 0):
                self._hold(made, number)
            else:
                self.steps.append(Step(_reinterpret_tensor, [number], layout, self._hold(made)))

    def finish(self, result: Any) -> bool:
        """Lets go of the call's tensors, and returns whether its steps can be repeated."""
        returned = self._known(_tensors(result))
        self.returned = returned[0] if isinstance(result, Tensor) else returned
        self.held, self.numbers = [], {}
        return self.repeatable and bool(returned)

    def replay(self, state: tuple, values: tuple) -> Replay:
        """Returns the code for a call that is like the one that was noted.

        Guards also tell apart what makes no difference to the steps, such as inference mode, so there may be several.
        """
        if (found := next((x for x in self.replays if x.suits(state, values)), None)) is None:
            self.replays = [found := self._written(state, values), *self.replays[: _MOST - 1]]
        return found

    def _written(self, state: tuple, values: tuple) -> Replay:
        constants: list[Any] = []

        def name(value: Any) -> str:
            constants.append(value)
            return f"c{len(constants) - 1}"

        unpacked = f"[{_listed(range(len(values)))}] = values"
        suits = [f"if len(values) != {len(values)} or state != {name(state)}: return False", unpacked]
        suits.append(f"return {' and '.join(_conditions(values, name))}")
        run = [unpacked]
        for function, reads, more, makes in self.steps:
            target = f"t{makes}" if isinstance(makes, int) else f"[{_listed(makes)}]" if makes else "_"
            run.append(f"{target} = {name(function)}({_listed(reads)}{', '.join(map(name, more))})")
        run.append(
            f"return t{self.returned}" if isinstance(self.returned, int) else f"return ({_listed(self.returned)})"
        )
        return Replay(*_maker(len(constants), "\n        ".join(suits), "\n        ".join(run))(*constants))


def _listed(numbers: Sequence[int]) -> str:
    return "".join(f"t{at}, " for at in numbers)


def _conditions(values: tuple, name: Callable[[Any], str]) -> list[str]:
    """Returns the conditions under which other arguments are like these.

    Dynamo's guards compare each tensor's dispatch keys, dtype, device, shape, strides and `requires_grad`, and fail if
    two of the tensors are one. They abort the process on a tensor that has no strides.
    """
    found, tensors = [], dict[int, int]()
    for at, x in enumerate(values):
        if isinstance(x, Tensor):
            if (first := tensors.setdefault(id(x), at)) != at:
                found.append(f"t{at} is t{first}")
            else:
                found.append(
                    f"type(t{at}) is {name(type(x))} and t{at}.layout is {name(x.layout)} and not t{at}.is_nested"
                )
        elif x is None or type(x) is bool:
            found.append(f"t{at} is {x}")
        elif isinstance(x, tuple | list):
            found.append(f"type(t{at}) is {name(type(x))} and len(t{at}) == {len(x)}")
            found += [f"type(t{at}[{i}]) is int and t{at}[{i}] == {name(n)}" for i, n in enumerate(x)]
        else:
            found.append(f"type(t{at}) is {name(type(x))} and t{at} == {name(x)}")
    distinct = list(tensors.values())
    guards = TensorGuards(*[values[at] for at in distinct], dynamic_dims_sizes=None, dynamic_dims_strides=None)
    found.append(f"{name(guards.check)}({_listed(distinct)})")
    for at in (at for at in distinct if values[at].numel()):  # its memory is there, and is aligned alike
        size, skew = values[at].itemsize, values[at].data_ptr() % 16
        found.append(f"(p := t{at}.data_ptr()) > {size} * t{at}.storage_offset() and p % 16 == {skew}")
    return found


@lru_cache(maxsize=256)
def _maker(constants: int, suits: str, run: str) -> Callable[..., tuple]:
    source = f"""def make({", ".join(f"c{at}" for at in range(constants))}):
    def suits(state, values):
        {suits}
    def run(values):
        {run}
    return suits, run"""
    exec(compile(source, "<attnfuse replay>", "exec"), scope := dict[str, Any]())
    return scope["make"]  # type: ignore[no-any-return]
