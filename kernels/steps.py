"""What a pass does, as data: the buffers that it allocates, and its launches, whose pointers are views of those."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.ir.view import View, dense_strides
from attnfuse.kernels.launch import Launch, Tiled


class TorchStep(NamedTuple):
    """A step in PyTorch. `function` takes tensors for the views in `args`, and gives one for each of `results`."""

    function: Callable[..., Any]
    args: tuple
    results: list[View]


class Steps:
    """For tensors laid out as the `arguments` are. A view lies in an argument, a buffer or a `TorchStep`'s result."""

    def __init__(self, arguments: list[View], device: torch.device) -> None:
        self.device, self.arguments, self.roots = device, arguments, list(arguments)
        self.buffers: list[View] = []
        self.steps: list[Launch | TorchStep] = []
        self.results: list[View] = []

    def anew(self) -> "Steps":
        """Others for the same arguments."""
        return Steps(self.arguments, self.device)

    def _root(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        self.roots.append(View(tuple(shape), dense_strides(shape, order), dtype, len(self.roots)))
        return self.roots[-1]

    def buffer(
        self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None, zeros: bool = False
    ) -> View:
        """`order` holds its dimensions in memory, outermost first.

        `zeros` are written at this step and no earlier, since they push what the kernels before it read out of L2.
        """
        self.buffers.append(view := self._root(shape, dtype, order))
        if zeros:
            self.work(Tensor.zero_, view)
        return view

    def copy(self, x: View, dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        self.work(Tensor.copy_, copy := self.buffer(x.shape, dtype, order), x)
        return copy

    def launch(self, launch: Launch) -> None:
        self.steps.append(launch)

    def work(self, function: Callable[..., Any], *args: Any, like: Sequence[View] = ()) -> list[View]:
        """Its results are contiguous, and otherwise `like` these."""
        results = [self._root(x.shape, x.dtype) for x in like]
        self.steps.append(TorchStep(function, args, results))
        return results

    def allocate(self, view: View) -> Tensor:
        return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=self.device)

    def run(self, *tensors: Tensor) -> list[Tensor]:
        return on(self.device, self._run, tensors)

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        held = dict(enumerate(tensors)) | {view.root: self.allocate(view) for view in self.buffers}
        for step in self.steps:
            if isinstance(step, TorchStep):
                made = step.function(*self._real(step.args, held, False))
                held.update(zip([x.root for x in step.results], made if step.results else (), strict=True))
            else:
                step(*self._real(step.tensors, held, True))
        return [held[x.root] for x in self.results]

    def _real(self, args: tuple, held: dict[int, Tensor], as_pointers: bool) -> list[Any]:
        found: list[Any] = []
        for x in args:
            if isinstance(x, View):
                whole = x is self.roots[x.root] or (as_pointers and not x.offset)
                x = held[x.root] if whole else viewed(held[x.root], x)
            elif isinstance(x, Tiled):
                x = x.tiling.over(self._real((x.view,), held, True)[0])
            elif isinstance(x, tuple):
                x = getattr(type(x), "_make", tuple)(self._real(x, held, as_pointers))
            found.append(x)
        return found


def on(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    if device.type == "cuda" and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return function(*args)
    return function(*args)


def viewed(root: Tensor, view: View) -> Tensor:
    return root.as_strided(view.shape, view.strides, root.storage_offset() + view.offset)
