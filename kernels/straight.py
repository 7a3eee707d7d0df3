"""Writes `Steps` that have run once as one straight-line function, which only allocates and launches."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

from attnfuse.ir.view import View
from attnfuse.kernels import direct
from attnfuse.kernels.launch import Launch, Tiled
from attnfuse.kernels.steps import Steps, TorchStep, viewed

Run = Callable[..., list[Tensor]]
_ALIGNMENT = 512  # of a buffer in the one allocation that the kernels' own buffers share, as of any of PyTorch's


class Straight(NamedTuple):
    """The source serves all sizes, which are among the constants."""

    source: str
    constants: list[Any]
    launches: list[Launch]


def _views(args: Any) -> Iterator[View]:
    if isinstance(args, View):
        yield args
    elif isinstance(args, tuple | list):
        for x in args:
            yield from _views(x)


class _Writer:
    """Root n is the tensor `tn`, at the address `pn`. Launch n starts with `sn`, and has the descriptors `mn`."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.constants, self.launches = steps, list[Any](), list[Launch]()
        self.lines = ["if hooked(): return slow(*given)"]
        self._addressed: set[int] = set()

    def name(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def allocate(self) -> None:
        steps, shared, size, empty = self.steps, [], 0, f"empty_{self.steps.device.type}"
        tensors = [steps.results, *(step.args for step in steps.steps if isinstance(step, TorchStep))]
        seen = {view.root for view in _views(tensors)}
        for view in steps.buffers:
            if view.root in seen:
                form = map(self.name, (view.shape, view.strides, view.dtype))
                self.lines.append(f"t{view.root} = {empty}({', '.join(form)})")
            else:
                shared.append(f"p{view.root} = start + {self.name(size)}")
                self._addressed.add(view.root)
                size += -(-view.numel() * view.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if shared:
            self.lines += [f"scratch = {empty}({self.name((size,))}, (1,), bytes)"]
            self.lines += ["start = scratch.data_ptr()", *shared]

    def address(self, x: Any) -> str:
        if isinstance(x, View):
            if x.root not in self._addressed:
                self._addressed.add(x.root)
                self.lines.append(f"p{x.root} = t{x.root}.data_ptr()")
            return f"p{x.root} + {self.name(x.offset * x.dtype.itemsize)}" if x.offset else f"p{x.root}"
        return "None" if x is None else f"({''.join(f'{self.address(part)}, ' for part in x)})"

    def tensor(self, x: Any) -> str:
        if isinstance(x, View):
            return f"t{x.root}" if x is self.steps.roots[x.root] else f"viewed(t{x.root}, {self.name(x)})"
        return f"({''.join(f'{self.tensor(part)}, ' for part in x)})" if isinstance(x, tuple) else self.name(x)

    def work(self, step: TorchStep) -> None:
        targets = "".join(f"t{x.root}, " for x in step.results)
        self.lines.append(f"{targets or '_'} = {self.name(step.function)}{self.tensor(step.args)}")

    def launch(self, step: Launch) -> None:
        n = len(self.launches)
        args = [
            f"*encoded(m{n}[{at}], {self.address(x.view)})" if isinstance(x, Tiled) else self.address(x)
            for at, x in enumerate(step.tensors)
        ]
        self.launches.append(step)
        self.lines.append(f"s{n}({', '.join(args)})")


def write(steps: Steps) -> Straight:
    writer = _Writer(steps)
    if steps.device.type == "cuda":
        index = steps.device.index
        writer.lines += [f"if current() != {index}:", f"    with on({index}): return run(*given)"]
    writer.lines.append(f"[{', '.join(f't{at}' for at in range(len(steps.arguments)))}] = given")
    writer.allocate()
    for step in steps.steps:
        writer.work(step) if isinstance(step, TorchStep) else writer.launch(step)
    writer.lines.append(f"return [{', '.join(f't{x.root}' for x in steps.results)}]")
    names = [f"c{n}" for n in range(len(writer.constants))] + [f"s{n}, m{n}" for n in range(len(writer.launches))]
    body = "\n        ".join(["def run(*given):", *writer.lines])
    return Straight(
        f"def make(slow, {', '.join(names)}):\n    {body}\n    return run", writer.constants, writer.launches
    )


@lru_cache(maxsize=256)
def _maker(source: str) -> Callable[..., Run]:
    # Inductor's way to allocate on the current device, which skips the dispatcher.
    scope: dict[str, Any] = {"empty_cuda": _empty_strided_cuda, "empty_cpu": _empty_strided_cpu}
    scope |= {"bytes": torch.uint8, "viewed": viewed}
    scope |= {"encoded": direct.encoded, "hooked": direct.hooked, "on": torch.cuda.device}
    scope["current"] = getattr(torch._C, "_cuda_getDevice", None)
    exec(compile(source, "<attnfuse steps>", "exec"), scope)
    return scope["make"]  # type: ignore[no-any-return]


def function(source: str, constants: Sequence[Any], launches: Sequence[Launch], slow: Run) -> Run | None:
    """It does what `slow` does, which it calls while a tool listens. None if a kernel cannot be started directly."""
    starts: list[Any] = []
    for launch in launches:
        if (found := launch.direct()) is None:
            return None
        starts += found
    return _maker(source)(slow, *constants, *starts)
