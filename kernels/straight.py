"""Writes `Steps` that have run once as one straight-line function, which only allocates and launches."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.view import View
from attnfuse.kernels import direct
from attnfuse.kernels.launch import Launch, Tiled
from attnfuse.kernels.steps import Steps, TorchStep, viewed

_ALIGNMENT = 512  # of a buffer in the one allocation that the kernels' own buffers share, as of any of PyTorch's
_compiled = lru_cache(maxsize=256)(compile)


def _views(args: Any) -> Iterator[View]:
    if isinstance(args, View):
        yield args
    elif isinstance(args, tuple | list):
        for x in args:
            yield from _views(x)


class _Writer:
    """Root n is the tensor `tn`, at the address `pn`. Constants get names, so that the source serves all sizes."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.names: dict[str, Any] = {"empty": torch.empty_strided, "device": steps.device, "viewed": viewed}
        self.names |= {"encoded": direct.encoded, "hooked": direct.hooked, "bytes": torch.uint8, "slow": steps.run}
        self.lines = ["if hooked(): return slow(*given)"]
        self._addressed: set[int] = set()

    def name(self, value: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def allocate(self) -> None:
        steps, shared, size = self.steps, [], 0
        tensors = [steps.results, *(step.args for step in steps.steps if isinstance(step, TorchStep))]
        seen = {view.root for view in _views(tensors)}
        for view in steps.buffers:
            if view.root in seen:
                made = f"empty({self.name(view.shape)}, {self.name(view.strides)}, dtype={self.name(view.dtype)}"
                self.lines.append(f"t{view.root} = {made}, device=device)")
            else:
                shared.append(f"p{view.root} = start + {self.name(size)}")
                self._addressed.add(view.root)
                size += -(-view.numel() * view.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if shared:
            self.lines += [f"scratch = empty({self.name((size,))}, (1,), dtype=bytes, device=device)"]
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

    def launch(self, step: Launch, start: Callable[..., None], maps: dict[int, direct.Map]) -> None:
        args = [
            f"*encoded({self.name(maps[at])}, {self.address(x.view)})" if isinstance(x, Tiled) else self.address(x)
            for at, x in enumerate(step.tensors)
        ]
        self.lines.append(f"{self.name(start)}({', '.join(args)})")


def write(steps: Steps) -> Callable[..., list[Tensor]]:
    """A function that does what `steps.run` does. It is that one if a kernel cannot be started directly."""
    writer = _Writer(steps)
    if steps.device.type == "cuda":
        writer.names |= {"current": torch._C._cuda_getDevice, "on": torch.cuda.device}
        writer.lines += [f"if current() != {steps.device.index}:", "    with on(device): return run(*given)"]
    writer.lines.append(f"[{', '.join(f't{at}' for at in range(len(steps.arguments)))}] = given")
    writer.allocate()
    for step in steps.steps:
        if isinstance(step, TorchStep):
            writer.work(step)
        elif found := step.direct():
            writer.launch(step, *found)
        else:
            return steps.run
    writer.lines.append(f"return [{', '.join(f't{x.root}' for x in steps.results)}]")
    exec(_compiled("\n    ".join(["def run(*given):", *writer.lines]), "<attnfuse steps>", "exec"), writer.names)
    return writer.names["run"]  # type: ignore[no-any-return]
